"""Open Inference Protocol strings: a 4-byte little-endian length, then that many bytes."""

import numpy as np

from tokenport.jit import I64, U8, kernel
from tokenport.jit.intrinsics import copy_span
from tokenport.runtime.supervision import reserve_memory


def pack_string(string: str) -> bytes:
    data = string.encode()
    return len(data).to_bytes(4, "little") + data


def unpack_strings(packed: memoryview, count: int) -> tuple[U8, I64] | None:
    """The concatenated bytes and offsets of `count` strings; None unless they fill `packed`."""
    if len(packed) < 4 * count:
        return None
    reserve_memory(len(packed) + 4 * count)
    data, offsets = np.empty(len(packed) - 4 * count, np.uint8), np.empty(count + 1, np.int64)
    is_valid = _unpack_strings.run(np.frombuffer(packed, np.uint8), data, offsets)
    return (data, offsets) if is_valid else None


@kernel
def _unpack_strings(packed: U8, data: U8, offsets: I64) -> bool:
    """Fills `data` and `offsets` from `packed`. Returns whether the lengths sum to `len(data)`.

    `packed` must be longer than `data` by 4 bytes per string, which keeps every read in bounds.
    """
    end = offsets[0] = 0
    for index in range(len(offsets) - 1):
        start, length = end + 4 * index + 4, 0
        for byte_index in range(4):
            length |= packed[start - 4 + byte_index] << (8 * byte_index)
        if length > len(data) - end:
            return False
        copy_span(packed[start : start + length], data[end:])
        end = offsets[index + 1] = end + length
    return end == len(data)
