"""Serializes integer tensors as JSON, without the GIL and without a Python object per row.

orjson holds the GIL for as long as tokenizing takes, and needs an array for each ragged row.
Each inline function writes to `out` at `position`, and returns the position after its output.
"""

from typing import Any

import numpy as np
import orjson
from numpy.typing import NDArray

from tokenport import Batch
from tokenport.jit import I32, I64, U8, Kernel, inline_function, kernel
from tokenport.jit.intrinsics import store_word
from tokenport.jit.vectors import bitcast_vector, cast_lanes, load_vector, store_vector, to_bit_mask
from tokenport.runtime.supervision import release_memory, reserve_memory
from tokenport_service.errors import build_response_limit_error
from tokenport_service.wire.json import writer
from tokenport_service.wire.json.writer import JsonFragment, TokenDumper
from tokenport_service.wire.response import Response

OPEN, CLOSE, COMMA, MINUS, ZERO = b"[],-0"
# More bytes than are written between two capacity checks: eight numbers, and two list ends.
OUTPUT_PADDING = 80
_ZERO_AND_COMMA, _LENGTH_SHIFT = int.from_bytes(b"0,", "little"), 56
_KERNEL_THRESHOLD = 256  # Up to this many numbers, orjson is faster than allocating the buffers.
_MAX_ORJSON_COUNT, _ORJSON_BYTES_PER_NUMBER = 1 << 11, 32  # The same for a single flat list.
_MEASURE_THRESHOLD = 1 << 18  # Above this many, memory is reserved for their actual width.

# DIGITS has a word for each of these texts, whose top byte is its length: a number's thousands, a
# later group of three digits, and a number below 1000. Then, for each count of thousands, it has
# the difference between a number and the index of its last group.
_TEXTS = [b"", *(b"%d" % thousands for thousands in range(1, 1000))]
_TEXTS += [pattern % group for pattern in (b"%03d,", b"%d,") for group in range(1000)]
_WORDS = [int.from_bytes(text, "little") | len(text) << _LENGTH_SHIFT for text in _TEXTS]
_GROUPS_START, _DIFFERENCES_START = 1000, len(_WORDS)
DIGITS = np.array([*_WORDS, 2000, *range(0, -999_000, -1000)], np.int64)


def build_batch_response(
    batch: Batch, max_bytes: int, dump_token: TokenDumper | None, prompts: list[str] | None
) -> Response:
    """Has `batch` in nested lists, `tokens` if there is `dump_token`, and any `prompts`."""
    document = batch.copy()
    ids, row_offsets = document["input_ids"], document.pop("row_offsets", ())
    if 0 < ids.size <= _KERNEL_THRESHOLD and len(row_offsets) <= 2 and not (dump_token or prompts):
        for name, tensor in document.items() if len(row_offsets) else ():  # It has a single row.
            if name not in Batch.NON_TOKEN_FIELDS:
                document[name] = [tensor.tolist()]
        return Response([orjson.dumps(document, None, orjson.OPT_SERIALIZE_NUMPY)])
    row_offsets = batch.get_row_offsets()
    for name, tensor in document.items():
        if name not in Batch.NON_TOKEN_FIELDS:
            flat = tensor.reshape(ids.size, *tensor.shape[ids.ndim :])
            document[name] = dump_rows(flat, row_offsets, max_bytes)
    if dump_token:
        document["tokens"] = writer.dump_tokens(ids.reshape(-1), dump_token, max_bytes, row_offsets)
    if prompts is not None:
        document["prompts"] = writer.dump_strings(prompts, max_bytes)
    return writer.build_json_response(document)


def dump_numbers(values: NDArray[Any], max_bytes: int) -> Any:
    """A value for `dump_json`: the list of `values`, which has shape [n] or [n, 2]."""
    if values.size <= _KERNEL_THRESHOLD:
        return values
    if values.size <= _MAX_ORJSON_COUNT:
        reserve_memory(_ORJSON_BYTES_PER_NUMBER * values.size)
        return orjson.Fragment(orjson.dumps(values, None, orjson.OPT_SERIALIZE_NUMPY))
    return JsonFragment([dump_rows(values, np.array([0, len(values)]), max_bytes).buffers[0][1:-1]])


def dump_rows(values: NDArray[Any], row_offsets: I64, max_bytes: int) -> JsonFragment:
    """A list for each row of `values`, which has shape [n] or [n, 2] and must fit in int32."""
    max_width = len("-2147483648,")
    if values.size > _MEASURE_THRESHOLD:
        max_width = 1 + max(len(str(values.min())), len(str(values.max())))
    capacity = min((max_width + values.ndim - 1) * values.size + 3 * len(row_offsets), max_bytes)
    if 2 * values.size > max_bytes:
        raise build_response_limit_error(max_bytes)
    reserve_memory(copy_bytes := 0 if values.itemsize == 4 else 4 * values.size)
    numbers = np.ascontiguousarray(values, np.int32)
    text = run_writer(_write_rows, capacity, numbers, values.ndim - 1, row_offsets)
    if not 0 < len(text) <= max_bytes:
        raise build_response_limit_error(max_bytes)
    release_memory(copy_bytes)
    return JsonFragment([text])


def run_writer(write: Kernel[..., int], capacity: int, *arguments: Any) -> memoryview:
    """Returns the output of `write(*arguments, DIGITS, out)`, which returns its length."""
    reserve_memory(capacity)
    out = np.empty(capacity + 2 * OUTPUT_PADDING, np.uint8)
    length = write.run(*arguments, DIGITS, out)
    release_memory(capacity - length)  # Unwritten pages use no memory.
    return out.data[:length]


@inline_function
def write_byte(out: U8, position: int, byte: int) -> int:
    out[position] = byte
    return position + 1


@inline_function
def _write_digits(out: U8, position: int, table_entry: int) -> int:
    store_word(out, position, table_entry)
    return position + (table_entry >> _LENGTH_SHIFT)


@inline_function
def _write_six_digits(out: U8, position: int, number: int, digits: I64) -> int:
    """Writes a `number` below 10**6 and a comma, without a branch."""
    thousands = (number * 4_294_968) >> 32
    last_group = digits[number + digits[_DIFFERENCES_START + thousands]]
    return _write_digits(out, _write_digits(out, position, digits[thousands]), last_group)


@inline_function
def write_number(out: U8, position: int, number: int, digits: I64) -> int:
    """Writes any 32-bit `number` and a comma. `digits` is `DIGITS`."""
    if number < 0:
        position, number = write_byte(out, position, MINUS), -number
    if number < 10**6:
        return _write_six_digits(out, position, number, digits)
    position = _write_six_digits(out, position, number // 10**6, digits)
    position = _write_digits(out, position - 1, digits[_GROUPS_START + number // 1000 % 1000])
    return _write_digits(out, position - 1, digits[_GROUPS_START + number % 1000])


@inline_function
def _write_eight_numbers(out: U8, position: int, numbers: I32, digits: I64) -> int:
    """Writes the first eight `numbers`, which are below 10**6, each with a comma."""
    vector = load_vector(numbers, 0, 8)
    if not to_bit_mask(vector >= 10):  # single digits, as in masks and type ids
        store_vector(out, position, bitcast_vector(cast_lanes(vector, 16) | _ZERO_AND_COMMA, 8))
        return position + 16
    for index in range(8):
        position = _write_six_digits(out, position, numbers[index], digits)
    return position


@inline_function
def close_list(out: U8, position: int) -> int:
    """Writes `],`, over the comma after the list's last item if there is one."""
    if out[position - 1] == COMMA:
        position -= 1
    out[position], out[position + 1] = CLOSE, COMMA
    return position + 2


@kernel
def _write_rows(values: I32, has_pairs: int, row_offsets: I64, digits: I64, out: U8) -> int:
    """Writes the rows of `values` to `out` as nested lists; with `has_pairs`, two values per item.

    Returns the length, or 0 if the output reaches the last `OUTPUT_PADDING` bytes of `out`.
    """
    capacity, position = len(out) - OUTPUT_PADDING, write_byte(out, 0, OPEN)
    for row in range(len(row_offsets) - 1):
        if position > capacity:
            return 0
        position = write_byte(out, position, OPEN)
        index, end = row_offsets[row], row_offsets[row + 1]
        while index < end:
            if position > capacity:
                return 0
            if has_pairs:
                first, second = values[2 * index], values[2 * index + 1]
                position = write_number(out, write_byte(out, position, OPEN), first, digits)
                position = write_number(out, position, second, digits)
                out[position - 1], out[position] = CLOSE, COMMA
                position, index = position + 1, index + 1
            elif index + 8 <= end and not to_bit_mask(load_vector(values, index, 8) >= 10**6):
                position = _write_eight_numbers(out, position, values[index:], digits)
                index += 8
            else:
                position, index = write_number(out, position, values[index], digits), index + 1
        position = close_list(out, position)
    return close_list(out, position) - 1
