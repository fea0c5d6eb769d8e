"""A batch of texts as one buffer of valid UTF-8. Kernels rely on that validity."""

from collections.abc import Callable, Sequence
from typing import Any, Self

import numpy as np

from tokenport.batch import strings
from tokenport.batch.arrays import concatenate_bytes
from tokenport.batch.strings import MAX_CHAR_BYTES, PACKING_PADDING, PADDING, pack_in_parallel
from tokenport.batch.validation import validate_buffer
from tokenport.errors import InvalidRequestError, InvalidTextError, LimitError
from tokenport.jit import I64, U8
from tokenport.runtime.supervision import release_memory, reserve_memory
from tokenport.runtime.threads import SINGLE_THREAD, Threads

__all__ = ["MAX_CHAR_BYTES", "PADDING", "Texts", "UnpackedTexts"]

MAX_TEXT_BYTES = 1 << 30
_MAX_SAFE_CHARS = MAX_TEXT_BYTES // MAX_CHAR_BYTES
_RESERVATION_THRESHOLD = 1 << 18


class Texts:
    """Text `i` is `data[offsets[i]:offsets[i + 1]]`."""

    __slots__ = ("data", "gpu_data", "offsets", "size")

    def __init__(
        self, data: Any, offsets: Any, field: str = "texts", threads: Threads = SINGLE_THREAD
    ) -> None:
        """Validates `data`, which ends with PADDING extra bytes. It is kept and must not change."""
        data, offsets = np.frombuffer(data, np.uint8), np.array(offsets, np.int64)
        validate_buffer(data, offsets, field, threads)
        self._set_arrays(data, offsets)

    def _set_arrays(self, data: U8, offsets: I64) -> None:
        self.data, self.offsets, self.size = data, offsets, len(data) - PADDING
        self.gpu_data: Any = None
        """A copy of `data`, made by `Tokenizer.upload`."""
        if self.size > MAX_TEXT_BYTES:
            _check_max_length(offsets)

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def __getitem__(self, index: int) -> str:
        index = range(len(self))[index]
        return str(self.data[self.offsets[index] : self.offsets[index + 1]].data, "utf-8")

    @classmethod
    def from_unchecked(cls, data: U8, offsets: I64) -> Self:
        """For data that is valid by construction, such as a kernel's output."""
        texts = object.__new__(cls)
        texts._set_arrays(data, offsets)
        return texts

    @staticmethod
    def from_strings(texts: Sequence[Any], field: str = "texts") -> "Texts":
        return UnpackedTexts(texts, field).pack()

    @classmethod
    def from_utf8(cls, data: Any, offsets: Any, field: str = "texts") -> Self:
        padded = concatenate_bytes([np.frombuffer(data, np.uint8)], PADDING, SINGLE_THREAD)
        return cls(padded, offsets, field)

    def pack(self, threads: Threads = SINGLE_THREAD, allocate: Any = None) -> Self:
        return self

    def concatenate(self, other: "Texts", threads: Threads) -> "Texts":
        reserve_memory(self.offsets.nbytes + other.offsets.nbytes)
        data = concatenate_bytes([self.data[: self.size], other.data], 0, threads)
        offsets = np.concatenate([self.offsets[:-1], other.offsets + self.size])
        return self.from_unchecked(data, offsets)


class UnpackedTexts:
    """Texts that are still Python strings. Their `offsets` and `size` count characters.

    A large batch is packed a slice at a time, so that the encoding thread has it in its CPU cache.
    """

    __slots__ = ("_field", "_strings", "size", "string_index")

    def __init__(self, texts: Sequence[Any], field: str) -> None:
        if len(texts) > _RESERVATION_THRESHOLD // 8:
            reserve_memory(24 * len(texts))
        # The tuple keeps the strings alive, and no other thread can modify it.
        self._strings, self._field = tuple(texts), field
        self.string_index = np.empty(2 * (count := len(self._strings)) + 1, np.int64)
        self.size = size = strings.index_strings.run(id(self._strings), count, self.string_index)
        if size < 0:
            type_name = type(self._strings[~size]).__name__
            raise InvalidRequestError(f"must be a string, not {type_name}", f"{field}[{~size}]")
        if size > _MAX_SAFE_CHARS and _check_max_length(self.offsets) > _MAX_SAFE_CHARS:
            self.pack()  # Only its bytes show whether such a text is over the limit.

    def __len__(self) -> int:
        return len(self._strings)

    @property
    def offsets(self) -> I64:
        return self.string_index[: len(self._strings) + 1]

    def pack(
        self, threads: Threads = SINGLE_THREAD, allocate: Callable[[int], U8] | None = None
    ) -> Texts:
        """`allocate(byte_count)` provides the result's `data`."""
        is_large = self.size > _RESERVATION_THRESHOLD
        # Two parallel passes are faster than one serial pass from three threads up.
        is_parallel = allocate or (is_large and threads.get_count(3) == 3)
        if is_parallel and (arrays := pack_in_parallel(self.string_index, threads, allocate)):
            return Texts.from_unchecked(*arrays)
        if not is_large:
            return self._pack_range(0, len(self._strings), 0, self.size, 1)
        reserve_memory(MAX_CHAR_BYTES * self.size)
        texts = self._pack_range(0, len(self._strings), 0, self.size, 1)
        release_memory(MAX_CHAR_BYTES * self.size - texts.size)
        return texts

    def pack_slice(self, begin: int, end: int, first_text: int, end_text: int) -> Texts:
        """Packs a `Slice`. Text 0 is its part, possibly empty, of a text that began before it."""
        return self._pack_range(max(first_text - 1, 0), end_text, begin, end, 2 - (first_text > 0))

    def _pack_range(self, first: int, last: int, begin: int, end: int, zero_count: int) -> Texts:
        """The offsets start with `zero_count` zeros. Unwritten pages of `data` use no memory."""
        offsets = np.zeros(zero_count + last - first, np.int64)
        data = np.empty(MAX_CHAR_BYTES * (end - begin) + PACKING_PADDING + PADDING, np.uint8)
        ends = offsets[zero_count:]
        if (size := strings.pack_strings.run(self.string_index, first, begin, end, ends, data)) < 0:
            reason = "holds a lone surrogate, which is not Unicode text"
            raise InvalidTextError(reason, f"{self._field}[{~size}]")
        return Texts.from_unchecked(data[: size + PADDING], offsets)


def _check_max_length(offsets: I64) -> int:
    lengths = np.diff(offsets)
    if (max_length := int(lengths.max())) > MAX_TEXT_BYTES:
        reason = f"text {lengths.argmax()} has at least {max_length} bytes"
        raise LimitError(f"{reason}, over the limit of {MAX_TEXT_BYTES} bytes; split it")
    return max_length
