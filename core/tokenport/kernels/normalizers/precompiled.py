"""SentencePiece's Precompiled normalizer, as the reference applies it.

If any key is a prefix of a grapheme under six bytes, the shortest such key's value replaces the
whole grapheme. Otherwise its characters are looked up one at a time.

`stage.char_map` has the flags below. `stage.table` is a trie of the keys, whose values point to
`length, codes...` in `stage.data`.
"""

from tokenport.jit import I64, inline_function
from tokenport.jit.utf8 import count_char_bytes
from tokenport.kernels.buffers import BUFFER_FULL, ORIGIN, SOURCE_SHIFT, UNCHANGED, realign_chars
from tokenport.kernels.lookups import CODE_MASK, NOT_FOUND, ROOT, find_longest_match, look_up_char
from tokenport.kernels.tables import Stage

MAX_GRAPHEME_BYTES = 5
STARTS_KEY = 1
# Properties for the grapheme rules of UAX #29, except regional indicators, which change no result.
CONTROL, ATTACHES, PREPEND = 1 << 1, 1 << 2, 1 << 3
EMOJI_EXTEND, CONJUNCT_EXTEND = 1 << 4, 1 << 5
PICTOGRAPH, JOINER, CONSONANT, LINKER = 1 << 6, 1 << 7, 1 << 8, 1 << 9
# A character joins the previous one if that ends with a join type that this one follows.
# The join types are the carriage return and Hangul's leading, vowel and trailing jamo.
ENDS_SHIFT, FOLLOWS_SHIFT, JOIN_TYPES_MASK = 10, 14, 0b1111
GRAPHEME_BREAK = -1
BARRIER = "\x01"  # In a converted model, one Precompiled inserts this and a later one deletes it.


@inline_function
def advance_grapheme(previous: int, flags: int, state: int) -> int:
    """The next `state` if a character with `flags` joins one with `previous`, or GRAPHEME_BREAK.

    `state` is 0 for a new grapheme. It records an open emoji or conjunct, and whether it is linked.
    """
    state |= previous & (PICTOGRAPH | CONSONANT)
    follows = (previous >> ENDS_SHIFT) & (flags >> FOLLOWS_SHIFT) & JOIN_TYPES_MASK
    is_linked = (state & JOINER and flags & PICTOGRAPH) or (state & LINKER and flags & CONSONANT)
    is_attached = flags & ATTACHES or previous & PREPEND or is_linked
    if not follows and ((previous | flags) & CONTROL or not is_attached):
        return GRAPHEME_BREAK
    next_state = 0
    if state & PICTOGRAPH:
        next_state |= JOINER if flags & JOINER else PICTOGRAPH * ((flags & EMOJI_EXTEND) != 0)
    if state & CONSONANT and flags & (CONJUNCT_EXTEND | LINKER):
        next_state |= CONSONANT | ((state | flags) & LINKER)
    return next_state


@inline_function
def _find_grapheme_end(stage: Stage, chars: I64, start: int) -> int:
    previous, state = look_up_char(stage.char_map, chars[start] & CODE_MASK), 0
    for position in range(start + 1, len(chars)):
        flags = look_up_char(stage.char_map, chars[position] & CODE_MASK)
        previous, state = flags, advance_grapheme(previous, flags, state)
        if state == GRAPHEME_BREAK:
            return position
    return len(chars)


@inline_function
def _find_replacement(stage: Stage, chars: I64) -> int:
    """No key in the trie is a prefix of another, so the longest match is also the shortest."""
    if not (look_up_char(stage.char_map, chars[0] & CODE_MASK) & STARTS_KEY):
        return NOT_FOUND
    return find_longest_match(stage.table, ROOT, chars, 0)[0]


@inline_function
def _is_short(grapheme: I64) -> bool:
    byte_count = 0
    for index in range(min(len(grapheme), MAX_GRAPHEME_BYTES + 1)):
        byte_count += count_char_bytes(grapheme[index] & CODE_MASK)
    return byte_count <= MAX_GRAPHEME_BYTES


@inline_function
def apply_precompiled(stage: Stage, chars: I64, out: I64) -> int:
    start = grapheme_end = count = deleted_count = 0
    is_changed = False
    while start < len(chars):
        stop = start + 1
        if start == grapheme_end:
            grapheme_end = _find_grapheme_end(stage, chars, start)
            if _is_short(chars[start:grapheme_end]):
                stop = grapheme_end
        pointer = _find_replacement(stage, chars[start:stop])
        length = 1 if pointer == NOT_FOUND else stage.data[pointer]
        if count + length > len(out):
            return BUFFER_FULL
        if pointer == NOT_FOUND:
            out[count] = chars[start] & CODE_MASK
            start, count = start + 1, count + 1
            continue
        replaced_count = stop - start
        for offset in range(length):
            change = (offset >= replaced_count) << SOURCE_SHIFT
            out[count + offset] = stage.data[pointer + 1 + offset] | change
        start, count, is_changed = stop, count + length, True
        if count == 0:
            deleted_count = stop  # The reference ignores leading deletions, which shifts offsets.
        elif length < replaced_count:
            out[count - 1] += (length - replaced_count) << SOURCE_SHIFT
    if not is_changed:
        return UNCHANGED
    if count:
        # That shift decides whether Metaspace sees the start of the text, which changes ids.
        chars[deleted_count] |= chars[0] & ORIGIN
        realign_chars(chars, deleted_count, out[:count])
    return count
