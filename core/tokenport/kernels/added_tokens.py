"""Finds added tokens by leftmost-longest match.

`stage.table` is a trie of their texts, whose values index (id, flags) pairs in `stage.data`.
"""

from tokenport.jit import I64, inline_function
from tokenport.kernels.buffers import NO_ADDED_TOKEN, PreToken, write_pre_token
from tokenport.kernels.lookups import CODE_MASK, ROOT, find_longest_match, look_up_char
from tokenport.kernels.tables import Stage

STARTS_TOKEN, WHITESPACE, WORD_CHAR = 1, 2, 4  # Flags of a character in `stage.char_map`.
SPECIAL, SINGLE_WORD, LSTRIP, RSTRIP = 1, 2, 4, 8  # Flags of a token.


@inline_function
def _has_flag(stage: Stage, char: int, flag: int) -> bool:
    return (look_up_char(stage.char_map, char & CODE_MASK) & flag) != 0


@inline_function
def split_added_tokens(
    stage: Stage, scratch: I64, pre_token: PreToken, top: int, skip_special: bool
) -> int:
    """Splits `pre_token` into added tokens, tagged with their ids, and the text between them.

    Writes those pre-tokens at `scratch[top:]`, and returns the new `top` or BUFFER_FULL.
    """
    begin, end, tag = pre_token
    consumed = position = begin
    while position < end:
        start = stop = position
        if _has_flag(stage, scratch[position], STARTS_TOKEN):
            index, stop = find_longest_match(stage.table, ROOT, scratch[:end], position)
        position = max(stop, position + 1)  # A rejected match is not searched again from inside.
        if stop == start:
            continue
        token_id, flags = stage.data[2 * index], stage.data[2 * index + 1]
        if skip_special and flags & SPECIAL:
            continue
        if flags & SINGLE_WORD and (
            (start > begin and _has_flag(stage, scratch[start - 1], WORD_CHAR))
            or (stop < end and _has_flag(stage, scratch[stop], WORD_CHAR))
        ):
            continue
        if flags & LSTRIP:
            while start > consumed and _has_flag(stage, scratch[start - 1], WHITESPACE):
                start -= 1
        while flags & RSTRIP and stop < end and _has_flag(stage, scratch[stop], WHITESPACE):
            stop += 1
        if consumed < start:
            top = write_pre_token(scratch, top, consumed, start, tag)
        top = write_pre_token(scratch, top, start, stop, token_id)
        position, consumed, tag = stop, stop, NO_ADDED_TOKEN
    return write_pre_token(scratch, top, consumed, end, tag) if consumed < end else top
