"""Packs Python strings into one buffer of UTF-8.

Only `index_strings` needs the GIL. Characters are immutable, so any thread may read them while
their string is alive. A string's `width` is its bytes per character (1, 2 or 4), or 0 for ASCII.
"""

from collections.abc import Callable
from functools import cache

import numpy as np

from tokenport.jit import I64, U8, gil_kernel, inline_function, kernel, vectors
from tokenport.jit.cpython import get_string_layout, get_tuple_item
from tokenport.jit.intrinsics import call_kernel, copy_span, prefetch, view_memory
from tokenport.jit.parallel import CONTINUE, STOP, ParallelKernel, Task, get_partition
from tokenport.jit.shuffles import VECTOR_BYTES, append_masked_bytes
from tokenport.jit.utf8 import encode_char
from tokenport.jit.vectors import bitcast_vector, cast_lanes, load_vector, select_lanes, to_bit_mask
from tokenport.kernels.lookups import find_floor_index
from tokenport.runtime.supervision import reserve_memory
from tokenport.runtime.threads import Threads

PADDING = 64
"""Kernels load whole vectors, so this many bytes, of any value, follow the last text."""
PACKING_PADDING = 2 * VECTOR_BYTES
"""`pack_strings` may overwrite this many bytes after the text."""
MAX_CHAR_BYTES = 4

_WIDTH_BITS, _WIDTH_MASK, _ASCII = 3, 7, 0
_VECTOR_CHARS, _HALF_VECTOR_CHARS = 32, 16
_SURROGATE_MASK, _SURROGATE = 0x1FF800, 0xD800
_CACHE_LINE_BYTES, _PREFETCHED_BYTES, _PREFETCHED_STRINGS = 64, 1024, 8
_BLOCK_CHARS = 1 << 14
_BLOCK_BYTES = MAX_CHAR_BYTES * _BLOCK_CHARS + PACKING_PADDING


@gil_kernel
def index_strings(tuple_address: int, count: int, string_index: I64) -> int:
    """Writes `count + 1` character offsets to `string_index`, then each address and width.

    Returns the number of characters, or `~index` if the item at `index` is not a string.
    """
    string_index[0] = char_count = 0
    for index in range(count):
        upcoming = get_tuple_item(tuple_address, min(index + _PREFETCHED_STRINGS, count - 1))
        prefetch(view_memory(upcoming, 1), 0)
        length, address, width = get_string_layout(get_tuple_item(tuple_address, index))
        if length < 0:
            return ~index
        string_index[index + 1] = char_count = char_count + length
        string_index[count + 1 + index] = (address << _WIDTH_BITS) | width
    return char_count


@inline_function
def _append_half_vector(chars: U8, width: int, index: int, data: U8, size: int) -> int:
    """Encodes each character into a lane of four bytes, and drops the unused ones, set to 0xFF."""
    if width == 1:
        codes = cast_lanes(load_vector(chars, index, _HALF_VECTOR_CHARS), 32)
    else:
        codes = cast_lanes(bitcast_vector(load_vector(chars, 2 * index, 32), 16), 32)
    last, middle = codes & 0x3F, (codes >> 6) & 0x3F
    two = middle | (last << 8) | 0xFFFF80C0
    three = (codes >> 12) | (middle << 8) | (last << 16) | 0xFF8080E0
    lanes = select_lanes(codes < 0x80, codes | 0xFFFFFF00, select_lanes(codes < 0x800, two, three))
    encoded = bitcast_vector(lanes, 8)
    return int(append_masked_bytes(data, size, encoded, to_bit_mask(encoded != 0xFF)))


@inline_function
def _append_vectors(chars: U8, width: int, data: U8, size: int) -> int:
    """As `_append_narrow`, for a multiple of `_VECTOR_CHARS` characters."""
    for index in range(0, len(chars) >> (width - 1), _VECTOR_CHARS):
        prefetch(chars, min(width * index + _PREFETCHED_BYTES, len(chars) - 1))
        if width == 1:
            codes = cast_lanes(load_vector(chars, index, _VECTOR_CHARS), 16)
        else:
            codes = bitcast_vector(load_vector(chars, 2 * index, 64), 16)
        if not to_bit_mask(codes >= 0x80):
            vectors.store_vector(data, size, cast_lanes(codes, 8))
            size += _VECTOR_CHARS
        elif to_bit_mask((codes & _SURROGATE_MASK) == _SURROGATE):
            return -1
        else:
            size = _append_half_vector(chars, width, index, data, size)
            size = _append_half_vector(chars, width, index + _HALF_VECTOR_CHARS, data, size)
    return size


@inline_function
def _append_narrow(chars: U8, width: int, data: U8, size: int) -> int:
    """Writes `chars` of width 1 or 2 at `data[size]`. Returns the new size; -1 at a surrogate."""
    tail_start = len(chars) & -(_VECTOR_CHARS * width)
    size = _append_vectors(chars[:tail_start], width, data, size)
    if size < 0 or tail_start == len(chars):
        return size
    # Nothing may be read past a string, so its tail is padded with NULs at the end of `data`.
    tail = data[len(data) - VECTOR_BYTES :]
    vectors.store_zeros(tail, 0, VECTOR_BYTES)
    copy_span(chars[tail_start:], tail)
    size = _append_vectors(tail[: _VECTOR_CHARS * width], width, data, size)
    return size if size < 0 else size - _VECTOR_CHARS + ((len(chars) - tail_start) >> (width - 1))


@inline_function
def _append_wide(chars: U8, data: U8, size: int) -> int:
    """The same for width 4. One emoji gives a whole string that width, so ASCII uses vectors."""
    for first in range(0, len(chars), VECTOR_BYTES):
        if first + VECTOR_BYTES <= len(chars):
            codes = bitcast_vector(load_vector(chars, first, 64), 32)
            if not to_bit_mask(codes >= 0x80):
                vectors.store_vector(data, size, cast_lanes(codes, 8))
                size += _HALF_VECTOR_CHARS
                continue
        for position in range(first, min(first + VECTOR_BYTES, len(chars)), 4):
            code = chars[position] | (chars[position + 1] << 8) | (chars[position + 2] << 16)
            if (code & _SURROGATE_MASK) == _SURROGATE:
                return -1
            encoded, length = encode_char(code)
            for offset in range(4):
                data[size + offset] = encoded >> (8 * offset)
            size += length
    return size


@inline_function
def _get_chars(string_index: I64, index: int, begin: int, end: int) -> tuple[U8, int]:
    """The memory of string `index` within the batch's characters [begin, end), and its width."""
    entry = string_index[len(string_index) // 2 + 1 + index]
    width, first = entry & _WIDTH_MASK, string_index[index]
    start, stop = max(begin - first, 0), min(end, string_index[index + 1]) - first
    stride = max(width, 1)
    return view_memory((entry >> _WIDTH_BITS) + stride * start, stride * (stop - start)), width


@kernel
def pack_strings(string_index: I64, first: int, begin: int, end: int, ends: I64, data: U8) -> int:
    """Writes `len(ends)` strings from `first` on to `data`, clipped to the characters [begin, end).

    `data` needs MAX_CHAR_BYTES for each character, plus PACKING_PADDING. `ends` gets each string's
    end in `data`. Returns the bytes written, or `~index` if string `index` has a surrogate.
    """
    size = 0
    for index in range(first, first + len(ends)):
        if index + 1 < first + len(ends):
            next_chars = _get_chars(string_index, index + 1, begin, end)[0]
            for position in range(0, min(len(next_chars), _PREFETCHED_BYTES), _CACHE_LINE_BYTES):
                prefetch(next_chars, position)
        chars, width = _get_chars(string_index, index, begin, end)
        if width == _ASCII:
            copy_span(chars, data[size:])
            size += len(chars)
        elif width == 4:
            size = _append_wide(chars, data, size)
        else:
            size = _append_narrow(chars, width, data, size)
        if size < 0:
            return ~index
        ends[index - first] = size
    return size


get_pack_kernel = cache(pack_strings.get_address)


def pack_in_parallel(
    string_index: I64, threads: Threads, allocate: Callable[[int], U8] | None
) -> tuple[U8, I64] | None:
    """The `data` and `offsets` of `Texts`, or None if a string has a surrogate.

    The first pass measures each task's range of characters, and the second writes it.
    """
    text_count = len(string_index) // 2
    count = threads.get_count(int(string_index[text_count]) // (4 * _BLOCK_CHARS))
    # A block for each thread, because `pack_strings` writes past the end of its text.
    scratch = threads.allocate_array(count * _BLOCK_BYTES, np.uint8)
    offsets, sizes = np.zeros(text_count + 1, np.int64), np.zeros(count, np.int64)
    shared = get_pack_kernel(), string_index, scratch, offsets
    _pack_partition.run(count, count, *shared, sizes, scratch[:0])
    if sizes.min() < 0:
        return None
    ends = sizes.cumsum()
    reserve_memory(byte_count := int(ends[-1]) + PADDING)
    data = allocate(byte_count) if allocate else threads.allocate_array(byte_count, np.uint8)
    _pack_partition.run(count, count, *shared, ends - sizes, data)
    return data[:byte_count], offsets


@ParallelKernel
def _pack_partition(
    task: Task, pack_kernel: int, strings: I64, scratch: U8, offsets: I64, positions: I64, data: U8
) -> int:
    """Packs the task's characters, a block at a time through its thread's part of `scratch`.

    Unless `data` is empty, writes it from `positions[task_index]` on, and the strings' ends to
    `offsets`. That position is replaced by the end, or by -1 at a surrogate.
    """
    task_index, _, thread_index = task
    char_offsets, position = strings[: len(offsets)], positions[task_index]
    block = scratch[_BLOCK_BYTES * thread_index : _BLOCK_BYTES * (thread_index + 1)]
    low, high = get_partition(char_offsets[len(offsets) - 1], task)
    for begin in range(low, high, _BLOCK_CHARS):
        end = min(begin + _BLOCK_CHARS, high)
        first, last = find_floor_index(char_offsets, begin), find_floor_index(char_offsets, end)
        ends = offsets[first + 1 : last + 1]
        size = call_kernel(pack_kernel, (strings, first, begin, end, ends, block))
        if size >= 0 and last + 1 < len(offsets):  # The next block stores this string's end.
            unused = positions[task_index : task_index + 1]
            tail = call_kernel(pack_kernel, (strings, last, begin, end, unused, block[size:]))
            size = size + tail if tail >= 0 else tail
        if size < 0:
            positions[task_index] = -1
            return STOP
        if len(data):
            copy_span(block[:size], data[position:])
            for index in range(len(ends)):
                ends[index] += position
        position += size
    positions[task_index] = position
    return CONTINUE
