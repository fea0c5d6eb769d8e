"""Validates texts that arrive as a buffer of UTF-8 and its offsets."""

import numpy as np

from tokenport.batch.strings import MAX_CHAR_BYTES, PADDING
from tokenport.errors import InvalidTextError
from tokenport.jit import I64, U8, inline_function, kernel
from tokenport.jit.intrinsics import count_trailing_zeros
from tokenport.jit.parallel import CONTINUE, ParallelKernel, Task, get_partition
from tokenport.jit.shuffles import VECTOR_BYTES
from tokenport.jit.utf8 import is_continuation
from tokenport.jit.vectors import load_vector, to_bit_mask
from tokenport.runtime.threads import Threads

_MIN_BYTES_PER_THREAD = 1 << 17
_VALID = -1


def validate_buffer(data: U8, offsets: I64, field: str, threads: Threads) -> None:
    if (size := len(data) - PADDING) < 0:
        raise InvalidTextError(f"must end with {PADDING} padding bytes; use Texts.from_utf8", field)
    if offsets.ndim != 1 or not len(offsets) or offsets[0] != 0 or offsets[-1] != size:
        reason = f"must start at 0 and end at the {size} bytes of {field}"
        raise InvalidTextError(reason, f"{field}_offsets")
    if (index := _find_invalid_offset.run(data, size, offsets)) != _VALID:
        if offsets[index] < offsets[index - 1]:
            raise InvalidTextError("is below the offset before it", f"{field}_offsets[{index}]")
        reason = "not valid UTF-8, as it ends inside a character"
        raise InvalidTextError(reason, f"{field}[{index - 1}]")
    results = np.empty(count := threads.get_count(size // _MIN_BYTES_PER_THREAD), np.int64)
    _validate_partition.run(count, count, data, size, results)
    if (position := min(results.tolist())) <= size:
        position = _find_invalid_char(data[:size], position)
        index = int(np.searchsorted(offsets, position, "right")) - 1
        reason = f"not valid UTF-8 at byte {position - offsets[index]}"
        raise InvalidTextError(reason, f"{field}[{index}]")


def _find_invalid_char(text: U8, position: int) -> int:
    """Its start. `text` must be valid up to the last character that starts before `position`."""
    start = max(position - 1, 0)
    while start and is_continuation(text[start]):
        start -= 1
    sample = text[start : position + MAX_CHAR_BYTES].tobytes()
    replaced = sample.decode(errors="surrogateescape").encode(errors="replace")
    return start + next(index for index, byte in enumerate(sample) if byte != replaced[index])


@inline_function
def _find_invalid_byte(data: U8, size: int) -> int:
    """A position in or just after the first invalid character of `data[:size]`, or _VALID."""
    carry = 0  # A bit for each continuation byte that the previous block still requires.
    for position in range(0, size, VECTOR_BYTES):
        block = load_vector(data, position, 64)
        if not (to_bit_mask(block >= 0x80) | carry):
            continue
        in_text = -1 if size - position >= VECTOR_BYTES else (1 << (size - position)) - 1
        # The lead bytes of characters with at least two, three and four bytes.
        two = to_bit_mask(block >= 0xC0) & in_text
        three, four = to_bit_mask(block >= 0xE0) & in_text, to_bit_mask(block >= 0xF0) & in_text
        required = carry | (two << 1) | (three << 2) | (four << 3)
        carry = ((two >> 63) & 1) | ((three >> 62) & 3) | ((four >> 61) & 7)
        # Overlong forms, surrogates, and code points above U+10FFFF.
        second = load_vector(data, position + 1, 64)
        banned = (block >= 0xF5) | ((block & 0xFE) == 0xC0)
        banned = banned | ((block == 0xE0) & (second < 0xA0)) | ((block == 0xED) & (second >= 0xA0))
        banned = banned | ((block == 0xF0) & (second < 0x90)) | ((block == 0xF4) & (second >= 0x90))
        continuations = to_bit_mask((block & 0xC0) == 0x80) & in_text
        errors = (continuations ^ required) | (to_bit_mask(banned) & in_text)
        if errors:
            return int(position + count_trailing_zeros(errors))
    return size if carry else _VALID


@ParallelKernel
def _validate_partition(task: Task, data: U8, size: int, results: I64) -> int:
    """A task's result is a position in or just after its first invalid character, or `size + 1`."""
    begin, end = get_partition(size, task)
    for _ in range(MAX_CHAR_BYTES - 1):
        begin += 0 < begin < size and is_continuation(data[begin])
        end += end < size and is_continuation(data[end])
    position = _find_invalid_byte(data[begin:], end - begin)
    results[task.task_index] = size + 1 if position == _VALID else begin + position
    return CONTINUE


@kernel
def _find_invalid_offset(data: U8, size: int, offsets: I64) -> int:
    """The index of an offset that is out of order or inside a character, or _VALID."""
    for index in range(1, len(offsets)):
        if offsets[index] < offsets[index - 1]:
            return index
    for index in range(1, len(offsets)):
        if offsets[index] < size and is_continuation(data[offsets[index]]):
            return index
    return _VALID
