"""Where a chunk may end, and the strength of each such boundary.

A boundary is the position after a character that is not whitespace (as `str.isspace` defines it).
The whitespace after it and the characters before it decide its strength. These are not the
tokenizer's safe boundaries. A chunk splits a grapheme cluster (UAX #29) only if that does not fit.
"""

from functools import cache
from typing import NamedTuple

import numpy as np

from tokenport.compiler.arrays import build_char_map
from tokenport.compiler.unicode_tables import cache_on_disk, find_grapheme_flags, find_regex_chars
from tokenport.jit import I32, I64, U8, inline_function, kernel
from tokenport.jit.intrinsics import count_trailing_zeros, find_highest_bit, load_byte_pair
from tokenport.jit.utf8 import is_continuation, read_char, read_previous_char
from tokenport.jit.vectors import load_vector, to_bit_mask
from tokenport.kernels.lookups import look_up_char
from tokenport.kernels.normalizers import precompiled

# The strengths, weakest first. A CLAUSE ends with a comma that needs no space after it, as in
# Chinese. A STOP is a full stop that may belong to an abbreviation.
CHARACTER, GRAPHEME, TOKEN, CLAUSE, WORD, STOP, SENTENCE, LINE, PARAGRAPH, HEADING = range(10)
NO_BOUNDARY = 0
"""Position 0 has no character before it, so it is never a boundary."""
INSIDE_CLUSTER, INSIDE_BLOCK, STARTS_HEADING, TOKEN_COUNT_MASK = 0x80, 0x40, 0x20, 0x1F

LF, _CR, SPACE, _PERIOD = b"\n\r ."
_RARE_WHITESPACE = tuple(map(ord, "\x85\xa0\u1680\u2028\u2029\u202f\u205f\u3000"))
_STOPS = tuple(map(ord, ".!?…։؟۔।॥።"))
_UNSPACED_STOPS = tuple(map(ord, "。！？｡။។"))
_UNSPACED_COMMAS = tuple(map(ord, "，、；：､၊"))
_CLOSERS = tuple(map(ord, "\"')]*»”’」』）》"))
_MAX_CLOSERS = 4

# By a character's last byte and the one before it: the strongest boundary that it can cause.
_MAX_STRENGTHS: U8 = np.zeros((256, 256), np.uint8)
for _strength, _codes in (
    (WORD, (*range(0x1C, SPACE + 1), *range(0x2000, 0x200B), *_RARE_WHITESPACE, *_UNSPACED_COMMAS)),
    (SENTENCE, _STOPS + _UNSPACED_STOPS + _CLOSERS),
    (HEADING, range(_CR + 1)),
):
    for _code in _codes:
        _MAX_STRENGTHS[tuple(reversed(chr(_code).encode()[-2:]))] = _strength
_MAX_STRENGTHS = _MAX_STRENGTHS.ravel()


class MarkedText(NamedTuple):
    """The text `data[begin:end]`, which neither starts nor ends with whitespace."""

    data: U8
    begin: int
    end: int
    marks: U8
    """For each position: the number of tokens that end there, and the flags above."""
    marked_end: int
    """The last position for which `marks` has more than the flags that `markdown` sets."""
    grapheme_table: I32


@cache
@cache_on_disk
def load_grapheme_table() -> I32:
    """Also attaches the few combining marks that UAX #29 does not, such as Myanmar's U+102C."""
    return build_char_map(find_grapheme_flags() | precompiled.ATTACHES * find_regex_chars(r"\p{M}"))


@kernel
def mark_clusters(table: I32, data: U8, begins: I64, ends: I64, marks: U8) -> None:
    """Sets INSIDE_CLUSTER in `marks`, for the positions in each range."""
    for index in range(len(begins)):
        position, previous_flags, state = begins[index], precompiled.CONTROL, 0
        is_unpaired = marks[position] >= INSIDE_CLUSTER  # It may start inside a flag.
        while position < ends[index]:
            code, size = read_char(data, position)
            flags = look_up_char(table, code)
            # Since Unicode 18, a linker joins the next consonant even if none precedes it.
            state = max(state, 0) | precompiled.CONSONANT | (previous_flags & precompiled.LINKER)
            state = precompiled.advance_grapheme(previous_flags, flags, state)
            is_indicator = 0x1F1E6 <= code <= 0x1F1FF  # Regional indicators pair into flags.
            if state != precompiled.GRAPHEME_BREAK or (is_indicator and is_unpaired):
                marks[position] |= INSIDE_CLUSTER
            is_unpaired = is_indicator and not is_unpaired
            position, previous_flags = position + size, flags


@inline_function
def _is_whitespace(code: int) -> bool:
    if code < 0x80:
        return 0x09 <= code <= 0x0D or 0x1C <= code <= SPACE
    return code <= 0x3000 and (0x2000 <= code <= 0x200A or code in _RARE_WHITESPACE)


@inline_function
def is_after_unspaced(data: U8, position: int) -> bool:
    """Whether the character before `position` is in a script without spaces between words."""
    code = read_previous_char(data, position)
    return (
        0x0E00 <= code <= 0x109F  # Thai, Lao, Tibetan and Myanmar
        or 0x1780 <= code <= 0x17FF  # Khmer
        or 0x2E80 <= code <= 0x9FFF  # Han and kana
        or 0xFF00 <= code <= 0xFF9F  # Their wide and narrow forms
    )


@inline_function
def find_byte(data: U8, byte: int, position: int, end: int) -> int:
    """The first position of `byte` from `position` on, or else `end`."""
    for base in range(position, end, 32):
        matches = to_bit_mask(load_vector(data, base, 32) == byte)
        if matches:
            return int(min(base + count_trailing_zeros(matches), end))
    return end


@inline_function
def find_char_start(data: U8, position: int) -> int:
    while is_continuation(data[position]):
        position -= 1
    return position


@inline_function
def skip_whitespace(data: U8, position: int, end: int) -> int:
    while position < end:
        code, size = read_char(data, position)
        if not _is_whitespace(code):
            break
        position += size
    return position


@inline_function
def skip_whitespace_back(data: U8, position: int, begin: int) -> int:
    while position > begin and _is_whitespace(read_previous_char(data, position)):
        position = find_char_start(data, position - 1)
    return position


@inline_function
def _is_letter(byte: int) -> bool:
    return 0x61 <= (byte | 0x20) <= 0x7A


@inline_function
def _may_be_abbreviation(text: MarkedText, period: int, next_start: int) -> bool:
    """As in "e.g. this", "No. 5", "Dr. Who" and "U.S. Army". Both integers are positions."""
    data, start = text.data, period
    if 0x61 <= data[next_start] <= 0x7A or 0x30 <= data[next_start] <= 0x39:
        return True
    while start > max(text.begin, period - 3) and _is_letter(data[start - 1]):
        start -= 1
    return 0 < period - start < 3 and data[start] < 0x61


@inline_function
def _get_strength(text: MarkedText, boundary: int, min_break_count: int) -> int:
    """`boundary` must be before `text.end`. The result assumes that it splits no cluster."""
    data = text.data
    if text.marks[boundary] & INSIDE_BLOCK:
        return GRAPHEME
    next_start, break_count = skip_whitespace(data, boundary, text.end), 0
    for position in range(boundary, next_start):
        byte = data[position]
        break_count += byte == LF or (byte == _CR and data[position + 1] != LF)
    if break_count >= min_break_count:
        if text.marks[next_start] & STARTS_HEADING:
            return HEADING
        return LINE if break_count == 1 else PARAGRAPH
    last = find_char_start(data, boundary - 1)
    code = read_char(data, last)[0]
    if next_start > boundary and _is_letter(data[last]):  # The common case, before slow ones.
        return WORD
    for _ in range(_MAX_CLOSERS):
        if last == text.begin or code not in _CLOSERS:
            break
        last = find_char_start(data, last - 1)
        code = read_char(data, last)[0]
    if next_start > boundary:
        if code == _PERIOD and _may_be_abbreviation(text, last, next_start):
            return STOP
        return SENTENCE if code in _STOPS or code in _UNSPACED_STOPS else WORD
    if code in _UNSPACED_STOPS or code in _UNSPACED_COMMAS:
        next_code = read_char(data, boundary)[0]
        if next_code not in _CLOSERS and next_code not in _UNSPACED_STOPS:
            return SENTENCE if code in _UNSPACED_STOPS else CLAUSE
    return TOKEN if text.marks[boundary] & TOKEN_COUNT_MASK else GRAPHEME


@inline_function
def _is_inside_cluster(text: MarkedText, position: int) -> bool:
    """Needs no marks beside whitespace or punctuation, where the two characters decide it."""
    if (text.data[position - 1] | text.data[position]) < 0x80:
        return False
    if text.marks[position] & INSIDE_CLUSTER:
        return True
    previous_flags = look_up_char(text.grapheme_table, read_previous_char(text.data, position))
    flags = look_up_char(text.grapheme_table, read_char(text.data, position)[0])
    return precompiled.advance_grapheme(previous_flags, flags, 0) != precompiled.GRAPHEME_BREAK


@inline_function
def _skip_weak_bytes(text: MarkedText, min_strength: int, low: int, position: int) -> int:
    """Moves `position` back, to about `low`, over bytes in no boundary of `min_strength`."""
    data, marks = text.data, text.marks
    while min_strength >= LINE and position > max(low, 32):
        first = position - 31
        matches = to_bit_mask(load_vector(data, first, 32) < _CR + 1) * (min_strength != HEADING)
        if min_strength == PARAGRAPH:  # A second line break never follows printable ASCII.
            matches &= to_bit_mask(load_vector(data, first - 1, 32) - (SPACE + 1) >= 0x7F - SPACE)
        matches |= to_bit_mask((load_vector(marks, first, 32) & STARTS_HEADING) != 0)
        if matches:
            return int(first + find_highest_bit(matches))
        position = first
    while position - 1 > low and _MAX_STRENGTHS[load_byte_pair(data, position - 2)] < min_strength:
        position -= 1
    return find_char_start(data, position)


@inline_function
def find_last_boundary(text: MarkedText, min_strength: int, low: int, high: int) -> int:
    """The last boundary in (low, high] that has at least `min_strength`, or NO_BOUNDARY."""
    # Wrapped text has line breaks anywhere, so a single one is not a SENTENCE boundary.
    data, min_break_count = text.data, 2 if min_strength == SENTENCE else 1
    position = skip_whitespace(data, find_char_start(data, high), text.end)
    while position > low:
        if min_strength >= CLAUSE:
            position = _skip_weak_bytes(text, min_strength, low, position)
        position = skip_whitespace_back(data, position, low)
        if position <= low:
            break
        if min_strength == CHARACTER:
            return position
        if _get_strength(text, position, min_break_count) >= min_strength:
            # A combining mark after a space is in one cluster with that space.
            next_start = skip_whitespace(data, position, text.end)
            if not (_is_inside_cluster(text, position) or _is_inside_cluster(text, next_start)):
                return position
        position = find_char_start(data, position - 1)
    return NO_BOUNDARY
