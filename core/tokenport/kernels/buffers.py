"""The scratch memory and the output of a segment.

`scratch` is a stack of int64, on which stages push new characters or lists of pre-tokens. Each
character there (`char`, `chars`) is aligned: its code point is in the low bits, and above them is
its alignment, the index of the segment's character that it came from.
"""

from typing import NamedTuple

from tokenport.jit import I32, I64, inline_function
from tokenport.kernels.lookups import CODE_MASK, pack_pair, unpack_pair

ORIGIN = 1 << 22  # A flag in the alignment: the character counts as the first of its text.
SOURCE_SHIFT = 32
# Tags. A CONTINUED pre-token began in the previous segment, so no prefix or left strip applies.
NO_ADDED_TOKEN, CONTINUED = -1, -2
PRE_TOKEN_INTS = 2
BUFFER_FULL, UNCHANGED = -1, -2  # Returned instead of a count.


class PreToken(NamedTuple):
    """The characters `scratch[begin:end]`."""

    begin: int
    end: int
    tag: int  # An added token's id, NO_ADDED_TOKEN or CONTINUED.


class Tokens(NamedTuple):
    """`spans` has a start and a stop for each token. It and `word_ids` are empty if not needed."""

    ids: I32
    spans: I32
    word_ids: I32


@inline_function
def copy_alignment(code: int, char: int) -> int:
    """The code point `code` with the alignment of `char`."""
    return code | (char & ~CODE_MASK)


@inline_function
def copy_elements(source: I64, target: I64) -> None:
    """Copies `source` to the start of `target`. They may overlap if `target` begins first."""
    for index in range(len(source)):
        target[index] = source[index]


@inline_function
def read_pre_token(scratch: I64, index: int) -> PreToken:
    begin, end = unpack_pair(scratch[index])
    return PreToken(begin, end, scratch[index + 1])


@inline_function
def write_pre_token(scratch: I64, top: int, begin: int, end: int, tag: int) -> int:
    """Returns the new `top`, or BUFFER_FULL if `scratch` is full or `top` is BUFFER_FULL."""
    if top == BUFFER_FULL or top + PRE_TOKEN_INTS > len(scratch):
        return BUFFER_FULL
    scratch[top], scratch[top + 1] = pack_pair(begin, end), tag
    return top + PRE_TOKEN_INTS


@inline_function
def extend_last_pre_token(scratch: I64, top: int, char_count: int) -> None:
    scratch[top - PRE_TOKEN_INTS] += pack_pair(0, char_count)


@inline_function
def write_token(out: Tokens, count: int, token_id: int, first_char: int, last_char: int) -> int:
    """Returns `count + 1` even if `out` is full, so that the caller learns the required size."""
    if count < len(out.ids):
        out.ids[count] = token_id
        if len(out.spans):
            out.spans[2 * count] = first_char >> SOURCE_SHIFT
            out.spans[2 * count + 1] = (last_char >> SOURCE_SHIFT) + 1
    return count + 1


@inline_function
def slice_tokens(tokens: Tokens, start: int, stop: int) -> Tokens:
    with_offsets = len(tokens.spans) > 0
    first, last = start * with_offsets, stop * with_offsets
    spans = tokens.spans[2 * first : 2 * last]
    return Tokens(tokens.ids[start:stop], spans, tokens.word_ids[first:last])


@inline_function
def copy_shifted_tokens(
    source: Tokens, start: int, count: int, out: Tokens, offset: int, word_id: int
) -> None:
    """Copies `count` tokens from `start` to `out`, adding the segment's `offset` and `word_id`."""
    for index in range(count):
        out.ids[index] = source.ids[start + index]
        if len(out.spans):
            out.word_ids[index] = word_id + source.word_ids[start + index]
            out.spans[2 * index] = offset + source.spans[2 * (start + index)]
            out.spans[2 * index + 1] = offset + source.spans[2 * (start + index) + 1]


@inline_function
def realign_chars(chars: I64, position: int, out: I64) -> None:
    """Gives each of `out` an alignment from `chars[position:]`, as the reference does.

    On entry, each of `out` has a length change instead: 1 if it is inserted, 0 if it replaces the
    next of `chars`, and -k if it also consumes k more.
    """
    for index in range(len(out)):
        change = out[index] >> SOURCE_SHIFT
        source = max(position - 1, 0) if change > 0 else position
        out[index] = copy_alignment(out[index] & CODE_MASK, chars[source])
        position += 1 - min(change, 1)
