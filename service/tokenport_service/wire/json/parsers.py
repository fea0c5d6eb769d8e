"""Field parsers: kernels that parse JSON texts or token ids directly into flat arrays.

A general parser would hold the GIL to make a Python object of each text or id, and an id would then
take twenty times its JSON size. For any other value, valid or not, a field parser returns None and
the general parser decides. An "end" is the position after a value's last byte.
"""

from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from tokenport import InvalidTextError, Texts
from tokenport.batch.texts import PADDING
from tokenport.jit import I32, I64, U8, inline_function, kernel
from tokenport.jit.intrinsics import count_trailing_zeros, store_word
from tokenport.jit.utf8 import encode_char
from tokenport.jit.vectors import load_vector, store_vector, to_bit_mask
from tokenport.runtime.supervision import release_memory, reserve_memory

QUOTE, BACKSLASH, OPEN, CLOSE, COMMA, ZERO, NINE, _LETTER_U = b'"\\[],09u'
VECTOR_BYTES = 64
_FAILED = -1
_MAX_ID_DIGITS = 9
_HIGH_SURROGATE, _LOW_SURROGATE, _SURROGATES_END = 0xD800, 0xDC00, 0xE000

# At `byte`: its value after a backslash, or 0. At `256 + byte`: its hexadecimal value, or -1.
_ESCAPES = np.array([0] * 256 + [-1] * 256, np.int64)
_ESCAPES[list(b'"\\/bfnrt')] = list(b'"\\/\b\f\n\r\t')
_ESCAPES[[256 + digit for digit in b"0123456789abcdefABCDEF"]] = [*range(16), *range(10, 16)]


class ParsedTexts(NamedTuple):
    texts: Texts
    is_list: bool


class ParsedIds(NamedTuple):
    rows: dict[str, Any]  # flat `input_ids` and `row_offsets`, as in an unpadded batch
    is_nested: bool


def parse_texts(source: U8, start: int, max_rows: int) -> tuple[ParsedTexts, int] | None:
    """Parses the string, or list of 1 to `max_rows` strings, at `start`. Also returns its end."""
    # No text is longer than its JSON, which is at least `"",`. Unwritten pages use no memory.
    max_bytes = len(source) - start
    max_rows = min(max_bytes // 3 + 1, max_rows)
    reserve_memory(max_bytes + 8 * max_rows)
    data, offsets = np.empty(max_bytes + PADDING, np.uint8), np.empty(max_rows + 1, np.int64)
    end, row_count = _read_strings.run(source, start, _ESCAPES, data, offsets)
    byte_count = int(offsets[row_count])
    release_memory(max_bytes - byte_count + 8 * (max_rows - row_count))
    if end != _FAILED:
        with suppress(InvalidTextError):
            texts = Texts(data[: byte_count + PADDING], offsets[: row_count + 1])
            return ParsedTexts(texts, bool(source[start] == OPEN)), end
    return None


def parse_ids(source: U8, start: int, max_rows: int) -> tuple[ParsedIds, int] | None:
    """Parses the list of ids, or of up to `max_rows` lists, at `start`. Also returns its end."""
    json_bytes = len(source) - start
    max_ids, max_rows = json_bytes // 2 + 1, min(json_bytes // 3 + 1, max_rows)
    reserve_memory(4 * max_ids + 8 * max_rows)
    ids, offsets = np.empty(max_ids, np.int32), np.empty(max_rows + 1, np.int64)
    end, row_count, is_nested = _read_id_rows.run(source, start, ids, offsets)
    id_count = int(offsets[row_count])
    release_memory(4 * (max_ids - id_count) + 8 * (max_rows - row_count))
    if end == _FAILED or not (id_count or is_nested):  # `[]` may mean no rows, or no ids.
        return None
    rows = {"input_ids": ids[:id_count], "row_offsets": offsets[: row_count + 1]}
    return ParsedIds(rows, bool(is_nested)), end


@inline_function
def _peek_byte(source: U8, position: int) -> int:
    return source[position] if 0 <= position < len(source) else 0


@inline_function
def _skip_whitespace(source: U8, position: int) -> int:
    while position < len(source) and source[position] in (0x20, 0x0A, 0x0D, 0x09):
        position += 1
    return position


@inline_function
def _find_special_bytes(source: U8, position: int) -> int:
    """A bit mask of the quotes, backslashes and control bytes in the vector at `position`."""
    vector = load_vector(source, position, VECTOR_BYTES)
    return int(to_bit_mask((vector == QUOTE) | (vector == BACKSLASH) | (vector < 0x20)))


@inline_function
def count_unescaped_bytes(source: U8, position: int) -> int:
    """How many of the `VECTOR_BYTES` bytes at `position` precede the first that JSON escapes."""
    mask = _find_special_bytes(source, position)
    return int(count_trailing_zeros(mask)) if mask else VECTOR_BYTES


@inline_function
def _read_code_unit(source: U8, start: int, escapes: I64) -> int:
    r"""The value of the `\uXXXX` at `start`, or a negative number if there is none."""
    if start + 6 > len(source) or source[start] != BACKSLASH or source[start + 1] != _LETTER_U:
        return -1
    code_unit = 0
    for position in range(start + 2, start + 6):
        code_unit = (code_unit << 4) | escapes[256 + source[position]]
    return code_unit


@inline_function
def _read_escape(source: U8, start: int, escapes: I64) -> tuple[int, int]:
    """The code point of the escape sequence at `start` (negative if it is invalid), and its end."""
    if start + 1 < len(source) and escapes[source[start + 1]]:
        return escapes[source[start + 1]], start + 2
    first = _read_code_unit(source, start, escapes)
    if not _HIGH_SURROGATE <= first < _SURROGATES_END:
        return first, start + 6
    second = _read_code_unit(source, start + 6, escapes)
    if not first < _LOW_SURROGATE <= second < _SURROGATES_END:
        return -1, start
    return 0x10000 + ((first - _HIGH_SURROGATE) << 10) + (second - _LOW_SURROGATE), start + 12


@inline_function
def _read_string(source: U8, position: int, escapes: I64, data: U8, length: int) -> tuple[int, int]:
    """Appends the string at `position` to `data[:length]`. Returns its end and the new length."""
    if position >= len(source) or source[position] != QUOTE:
        return _FAILED, 0
    position += 1
    while position < len(source):
        while position + VECTOR_BYTES < len(source) and source[position] != BACKSLASH:
            store_vector(data, length, load_vector(source, position, VECTOR_BYTES))
            mask = _find_special_bytes(source, position)
            if mask:  # A branch, so that the next load does not depend on this one.
                run_length = count_trailing_zeros(mask)
                position, length = position + run_length, length + run_length
                break
            position, length = position + VECTOR_BYTES, length + VECTOR_BYTES
        byte = source[position]
        if byte == BACKSLASH:
            code_point, position = _read_escape(source, position, escapes)
            if code_point < 0:
                break
            word, char_length = encode_char(code_point)
            store_word(data, length, word)
            length += char_length
        elif byte == QUOTE:
            return position + 1, length
        elif byte < 0x20:
            break
        else:
            data[length] = byte
            position, length = position + 1, length + 1
    return _FAILED, 0


@kernel
def _read_strings(source: U8, start: int, escapes: I64, data: U8, offsets: I64) -> tuple[int, int]:
    """Unescapes the string or non-empty list of strings at `start` into `data` and `offsets`.

    Returns its end and the string count, or `_FAILED` for another value or if `offsets` is full.
    `data` must hold `len(source) - start + PADDING` bytes. UTF-8 is not validated.
    """
    is_list = _peek_byte(source, start) == OPEN
    offsets[0], count, position = 0, 0, start + is_list
    while True:
        position = _skip_whitespace(source, position)
        position, length = _read_string(source, position, escapes, data, offsets[count])
        if position == _FAILED or count + 1 == len(offsets):
            return _FAILED, 0
        count += 1
        offsets[count] = length
        if not is_list:
            return position, count
        position = _skip_whitespace(source, position)
        if _peek_byte(source, position) != COMMA:
            return (position + 1, count) if _peek_byte(source, position) == CLOSE else (_FAILED, 0)
        position += 1


@inline_function
def _read_id_row(source: U8, position: int, ids: I32, count: int) -> tuple[int, int]:
    """Appends the list at `position` to `ids[:count]`. Returns its end and the new count."""
    if _peek_byte(source, position) != OPEN:
        return _FAILED, 0
    start = _skip_whitespace(source, position + 1)
    if _peek_byte(source, start) == CLOSE:
        return start + 1, count
    while True:
        start = position = _skip_whitespace(source, position + 1)
        token_id = 0
        while ZERO <= _peek_byte(source, position) <= NINE and position - start < _MAX_ID_DIGITS:
            token_id, position = 10 * token_id + source[position] - ZERO, position + 1
        if position == start or (source[start] == ZERO and position > start + 1):
            return _FAILED, 0
        ids[count], count, position = token_id, count + 1, _skip_whitespace(source, position)
        if _peek_byte(source, position) != COMMA:
            return (position + 1, count) if _peek_byte(source, position) == CLOSE else (_FAILED, 0)


@kernel
def _read_id_rows(source: U8, position: int, ids: I32, offsets: I64) -> tuple[int, int, int]:
    """Parses the flat or nested list of ids at `position` into `ids` and the row `offsets`.

    Returns its end, the row count and whether it is nested. The end is `_FAILED` for another value
    or if `offsets` is full. `ids` must hold one id per two bytes of `source[position:]`.
    """
    offsets[0] = row = 0
    first_item = _skip_whitespace(source, position + 1)
    if _peek_byte(source, position) != OPEN or _peek_byte(source, first_item) != OPEN:
        position, offsets[1] = _read_id_row(source, position, ids, 0)
        return position, 1, 0
    while row + 1 < len(offsets):
        position = _skip_whitespace(source, position + 1)
        position, offsets[row + 1] = _read_id_row(source, position, ids, offsets[row])
        if position == _FAILED:
            break
        position, row = _skip_whitespace(source, position), row + 1
        if _peek_byte(source, position) != COMMA:
            return (position + 1 if _peek_byte(source, position) == CLOSE else _FAILED), row, 1
    return _FAILED, 0, 0
