"""Allocates arrays from mapped pages or reused blocks, and returns freed memory to the system."""

import ctypes
import itertools
import math
import mmap
import os
import platform
import threading
import weakref
from collections.abc import Callable
from contextlib import suppress
from typing import Any, cast

import numpy as np

_HUGE_PAGE_BYTES, _CACHE_LINE_BYTES = 2 << 20, 64


class Arena:
    """Allocates zeroed arrays, aligned to cache lines, from one mapping that lives as long as any.

    Unwritten pages use no memory. Huge pages suit random access, where TLB misses dominate.
    Memory from `malloc` has often been touched as small pages, and would stay so.
    """

    def __init__(self, size: int, huge_pages: bool = False) -> None:
        pages = mmap.mmap(-1, size + _HUGE_PAGE_BYTES, access=mmap.ACCESS_COPY)
        start = -np.frombuffer(pages, np.uint8).ctypes.data % _HUGE_PAGE_BYTES
        self._free = np.frombuffer(pages, np.uint8, size, start)
        if huge_pages:
            with suppress(AttributeError, OSError):  # Only some builds of Linux have them.
                pages.madvise(mmap.MADV_HUGEPAGE, start, size)

    def allocate_array(self, count: int, dtype: Any) -> Any:
        array = np.frombuffer(self._free, dtype, count)
        self._free = self._free[-(-array.nbytes // _CACHE_LINE_BYTES) * _CACHE_LINE_BYTES :]
        return array


def copy_to_huge_pages(array: Any) -> Any:
    copy = Arena(array.nbytes, huge_pages=True).allocate_array(len(array), array.dtype)
    copy[:] = array
    return copy


def map_arrays[T](function: Callable[[Any], Any], value: T) -> T:
    """A copy of nested tuples, with each array replaced by `function(array)`."""
    if isinstance(value, tuple):
        members = (map_arrays(function, member) for member in value)
        return cast(T, getattr(value, "_make", tuple)(members))
    return cast(T, function(value)) if isinstance(value, np.ndarray) else value


_MIN_BLOCK_BYTES, _MAX_TOTAL_BYTES, _MAX_BLOCK_COUNT = 1 << 17, 1 << 29, 32
_RETENTION_SECONDS = 5

# Each recent block and the array that uses it. A key is never repeated, so `pop` needs no lock.
_blocks: dict[int, tuple[Any, weakref.ref[Any]]] = {}
_keys = itertools.count()
_timer_lock = threading.Lock()
"""Is held from the start of a timer until it expires."""


def allocate_reusable_array(shape: int | tuple[int, ...], dtype: Any) -> Any:
    """As `np.empty`, in the memory of a recently dropped array if one fits.

    Page faults on new memory, and the TLB shootdowns when it is freed, serialize threads.
    """
    count = math.prod(shape) if isinstance(shape, tuple) else shape
    byte_count = count * np.dtype(dtype).itemsize
    if not _MIN_BLOCK_BYTES <= byte_count <= _MAX_TOTAL_BYTES // 2:
        return np.empty(shape, dtype)
    blocks = _blocks.copy().items()
    for key, (block, user) in reversed(blocks):
        if byte_count <= len(block) < 2 * byte_count and user() is None and _blocks.pop(key, None):
            break
    else:
        block = np.empty(byte_count + byte_count // 8, np.uint8).data
        total_bytes = len(block)
        for index, (key, (other_block, _)) in enumerate(reversed(blocks)):
            total_bytes += len(other_block)
            if total_bytes > _MAX_TOTAL_BYTES or index >= _MAX_BLOCK_COUNT:
                _blocks.pop(key, None)
    array = np.frombuffer(block, dtype, count)  # Every view keeps this array alive, as its base.
    _blocks[next(_keys)] = block, weakref.ref(array)
    if _timer_lock.acquire(blocking=False):
        timer = threading.Timer(_RETENTION_SECONDS, _expire_blocks)
        timer.name, timer.daemon = "tokenport-retention", True
        try:
            timer.start()
        except RuntimeError:  # At interpreter shutdown, or at the limit of threads.
            _expire_blocks()
    return array if shape is count else array.reshape(shape)


def _expire_blocks() -> None:
    """In this order, a block that was added without starting a timer is always cleared."""
    with suppress(RuntimeError):  # It is not held.
        _timer_lock.release()
    _blocks.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_expire_blocks)


def trim_heap() -> None:
    """Frees reusable blocks, and the free memory that glibc keeps below its last used block."""
    _blocks.clear()
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)
