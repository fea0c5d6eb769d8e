"""Serializes chunks and TEI's tokens: JSON objects that quote a span of the input text.

A Python object for each would cost more than tokenizing. Each inline function writes to `out` at
`position`, and returns the position after its output. `out` is allocated for the worst case.
"""

from typing import NamedTuple

import numpy as np

from tokenport import Batch, ChunkTable, Texts
from tokenport.jit import I32, I64, U8, bulk_kernel, inline_function, kernel
from tokenport.jit.vectors import load_vector, store_vector
from tokenport_service.errors import build_response_limit_error
from tokenport_service.wire.json.numbers import close_list, run_writer, write_byte, write_number
from tokenport_service.wire.json.parsers import VECTOR_BYTES, count_unescaped_bytes
from tokenport_service.wire.json.writer import JsonFragment

_OPEN, _CLOSE_OBJECT, _COMMA, _QUOTE, _BACKSLASH, _SPACE, _LINE_FEED, _LETTER_N = b'[},"\\ \nn'
_U00, _HEX_DIGITS = (np.frombuffer(text, np.uint8) for text in (b"\\u00", b"0123456789abcdef"))
_MAX_ESCAPE_BYTES = len(r"\u0000")

_CHUNK_KEYS = b'{"text":"', b'","start":', b'"end":', b'"count":'
_CHUNK_TEXT, _CHUNK_START, _END, _COUNT = (np.frombuffer(key, np.uint8) for key in _CHUNK_KEYS)
_MIN_CHUNK_BYTES = len(b"".join(_CHUNK_KEYS) + b"0,0,0}")
_MAX_CHUNK_BYTES = _MIN_CHUNK_BYTES + 3 * 9 + 1  # ten-digit numbers, and a comma

_TOKEN_KEYS = b'{"id":', b'"text":"', b'","special":false,"start":', b'"stop":'
_ID, _TOKEN_TEXT, _TOKEN_START, _STOP = (np.frombuffer(key, np.uint8) for key in _TOKEN_KEYS)
_MIN_TOKEN_BYTES = len(b"".join(_TOKEN_KEYS) + b"0,0,0},")
_MAX_TOKEN_BYTES = _MIN_TOKEN_BYTES + 3 * 9 + 2 * 3  # ten-digit numbers, and a widened span


class TemplateTokens(NamedTuple):
    """The tokens that the model's template adds. `ids[i]` is `json[offsets[i]:offsets[i + 1]]`."""

    ids: I64
    json: U8
    offsets: I64


def dump_chunks(table: ChunkTable, max_bytes: int) -> JsonFragment:
    """A list of chunk objects for each text."""
    text_bytes, escape_count = _measure_chunks.run(table.data, table.byte_ranges)
    if text_bytes + escape_count + len(table.counts) * _MIN_CHUNK_BYTES > max_bytes:
        raise build_response_limit_error(max_bytes)
    capacity = text_bytes + (_MAX_ESCAPE_BYTES - 1) * escape_count
    capacity += len(table.counts) * _MAX_CHUNK_BYTES + 3 * len(table.row_offsets)
    return JsonFragment([run_writer(_write_chunks, capacity, *table)])


def dump_tei_tokens(
    batch: Batch, texts: Texts, template: TemplateTokens, max_bytes: int
) -> memoryview:
    """A list of token objects for each text. `batch` must be unpadded, with byte offsets."""
    ids, spans, row_offsets = batch["input_ids"], batch["offset_mapping"], batch["row_offsets"]
    text_bytes = _sum_span_lengths.run(spans)  # Each byte token of a character repeats its text.
    if len(ids) * _MIN_TOKEN_BYTES + text_bytes > max_bytes:
        raise build_response_limit_error(max_bytes)
    capacity = len(ids) * _MAX_TOKEN_BYTES + _MAX_ESCAPE_BYTES * text_bytes
    capacity += len(texts) * (len(template.json) + 3)
    tensors = ids, spans, batch["special_tokens_mask"], row_offsets
    return run_writer(_write_tei_tokens, capacity, *tensors, texts.data, texts.offsets, template)


@inline_function
def _write_bytes(out: U8, position: int, source: U8) -> int:
    for index in range(len(source)):
        out[position + index] = source[index]
    return position + len(source)


@inline_function
def _write_number_field(out: U8, position: int, key: U8, number: int, digits: I64) -> int:
    return write_number(out, _write_bytes(out, position, key), number, digits)


@inline_function
def _write_escaped(out: U8, position: int, text: U8) -> int:
    """Writes the UTF-8 `text` as the contents of a JSON string."""
    index = 0
    while index < len(text):
        if index + VECTOR_BYTES <= len(text):
            store_vector(out, position, load_vector(text, index, VECTOR_BYTES))
            run_length = count_unescaped_bytes(text, index)
            position, index = position + run_length, index + run_length
            if run_length:
                continue
        byte, index = text[index], index + 1
        if byte in (_QUOTE, _BACKSLASH, _LINE_FEED):
            position = write_byte(out, position, _BACKSLASH)
            position = write_byte(out, position, _LETTER_N if byte < _SPACE else byte)
        elif byte < _SPACE:
            position = write_byte(out, _write_bytes(out, position, _U00), _HEX_DIGITS[byte >> 4])
            position = write_byte(out, position, _HEX_DIGITS[byte & 15])
        else:
            position = write_byte(out, position, byte)
    return position


@bulk_kernel
def _measure_chunks(data: U8, ranges: I64) -> tuple[int, int]:
    """The byte count of the (start, end) `ranges` of `data`, and how many bytes need escaping."""
    byte_count = escape_count = 0
    for index in range(0, len(ranges), 2):
        text = data[ranges[index] : ranges[index + 1]]
        byte_count += len(text)
        for position in range(len(text)):
            byte = text[position]
            escape_count += (byte < _SPACE) | (byte == _QUOTE) | (byte == _BACKSLASH)
    return byte_count, escape_count


@kernel
def _write_chunks(
    rows: I64, starts: I64, ends: I64, counts: I64, data: U8, ranges: I64, digits: I64, out: U8
) -> int:
    """Writes a `ChunkTable`, given as its six fields, to `out`. Returns the length."""
    position = write_byte(out, 0, _OPEN)
    for row in range(len(rows) - 1):
        position = write_byte(out, position, _OPEN)
        for chunk in range(rows[row], rows[row + 1]):
            text = data[ranges[2 * chunk] : ranges[2 * chunk + 1]]
            position = _write_escaped(out, _write_bytes(out, position, _CHUNK_TEXT), text)
            position = _write_number_field(out, position, _CHUNK_START, starts[chunk], digits)
            position = _write_number_field(out, position, _END, ends[chunk], digits)
            position = _write_number_field(out, position, _COUNT, counts[chunk], digits)
            out[position - 1] = _CLOSE_OBJECT  # replaces the number's comma
            position = write_byte(out, position, _COMMA)
        position = close_list(out, position)
    return close_list(out, position) - 1


@kernel
def _sum_span_lengths(spans: I32) -> int:
    """The total length of the (start, stop) pairs in `spans`. A reversed pair counts as 0."""
    total = 0
    for index in range(0, len(spans), 2):
        total += max(spans[index + 1] - spans[index], 0)
    return total


@inline_function
def _write_span(out: U8, position: int, text: U8, start: int, stop: int) -> int:
    """Writes `text[start:stop]`, widened to complete characters so that the output is UTF-8."""
    stop = min(stop, len(text))
    while start < stop and (text[start] & 0xC0) == 0x80:
        start -= 1
    while start < stop < len(text) and (text[stop] & 0xC0) == 0x80:
        stop += 1
    return _write_escaped(out, position, text[start:stop]) if start < stop else position


@inline_function
def _write_template_token(out: U8, position: int, token_id: int, template: TemplateTokens) -> int:
    for index in range(len(template.ids)):
        if template.ids[index] == token_id:
            start, end = template.offsets[index], template.offsets[index + 1]
            return _write_bytes(out, position, template.json[start:end])
    return position


@kernel
def _write_tei_tokens(
    ids: I32,
    spans: I32,
    is_special: I32,
    row_offsets: I64,
    data: U8,
    text_offsets: I64,
    template: TemplateTokens,
    digits: I64,
    out: U8,
) -> int:
    """Writes each row's tokens to `out`, and returns the length.

    `spans` holds each token's byte range within its row's text, which is stored in `data`.
    Every id that `is_special` marks must be in `template`.
    """
    position = write_byte(out, 0, _OPEN)
    for row in range(len(row_offsets) - 1):
        text = data[text_offsets[row] : text_offsets[row + 1]]
        position = write_byte(out, position, _OPEN)
        for index in range(row_offsets[row], row_offsets[row + 1]):
            if is_special[index]:
                position = _write_template_token(out, position, ids[index], template)
            else:
                start, stop = spans[2 * index], spans[2 * index + 1]
                position = _write_number_field(out, position, _ID, ids[index], digits)
                position = _write_bytes(out, position, _TOKEN_TEXT)
                position = _write_span(out, position, text, start, stop)
                position = _write_number_field(out, position, _TOKEN_START, start, digits)
                position = _write_number_field(out, position, _STOP, stop, digits)
                out[position - 1] = _CLOSE_OBJECT  # replaces the number's comma
            position = write_byte(out, position, _COMMA)
        position = close_list(out, position)
    return close_list(out, position) - 1
