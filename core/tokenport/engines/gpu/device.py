"""The operations that the GPU engine needs from a device, and its device and host memory."""

import os
import threading
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import numpy as np

from tokenport.errors import DeviceError
from tokenport.jit import U8

STREAM_COUNT = 3
ALIGNMENT = 256
MIN_BUDGET_BYTES, MIN_BLOCK_BYTES = 1 << 20, 1 << 16

StreamTask = Callable[[], None]


class HostPool:
    """Reuses blocks of page-locked memory, as locking pages takes longer than filling them.

    Beyond `max_idle_bytes`, the blocks that have been idle longest are freed. A block is released
    when its array is collected, which can interrupt any thread anywhere. So there is no lock: loops
    work on copies, and an idle block belongs to the thread that pops it.
    """

    def __init__(self, allocate_block: Callable[[int], Any], max_idle_bytes: int) -> None:
        self._allocate_block, self._max_idle_bytes = allocate_block, max_idle_bytes
        # By address: each block and its size, and the weak reference to its array while it is used.
        self._idle: dict[int, tuple[Any, int]] = {}
        self._used: dict[int, tuple[Any, int]] = {}
        self._references: dict[int, object] = {}

    def allocate(self, count: int, dtype: Any = np.uint8) -> Any:
        """An uninitialized array, whose block is reused once all its views are gone."""
        address, block, size = self._acquire_block(count * np.dtype(dtype).itemsize)
        self._used[address] = block, size
        array = np.frombuffer(block, dtype, count)
        self._references[address] = weakref.ref(array, lambda _: self._release_block(address))
        return array

    def find_block(self, array: U8) -> tuple[Any, int] | None:
        """The block that holds `array`, and the array's byte offset in it."""
        array_address = array.ctypes.data
        for address, (block, size) in self._used.copy().items():
            if address <= array_address < address + size:
                return block, array_address - address
        return None

    def discard_block(self, array: U8) -> None:
        """Prevents the reuse of the block that holds `array`."""
        if location := self.find_block(array):
            self._used[array.ctypes.data - location[1]] = location[0], 0

    def _acquire_block(self, byte_count: int) -> tuple[int, Any, int]:
        byte_count = max(byte_count, MIN_BLOCK_BYTES)
        for address, (block, size) in reversed(self._idle.copy().items()):
            if byte_count <= size <= 2 * byte_count and self._idle.pop(address, None) is not None:
                return address, block, size
        granularity = 1 << (byte_count.bit_length() - 3)
        block = self._allocate_block(size := -(-byte_count // granularity) * granularity)
        return np.frombuffer(block, np.uint8).ctypes.data, block, size

    def _release_block(self, address: int) -> None:
        del self._references[address]
        block, size = self._used.pop(address)
        if not 0 < size <= self._max_idle_bytes:
            return
        self._idle[address], idle_bytes = (block, size), 0
        for idle_address, (_, idle_size) in reversed(self._idle.copy().items()):
            if (idle_bytes := idle_bytes + idle_size) > self._max_idle_bytes:
                self._idle.pop(idle_address, None)


class AlignedArena:
    """Divides a region of memory into aligned arrays."""

    def __init__(self, memory: Any) -> None:
        self.free_memory = memory

    def allocate(self, count: int, dtype: Any) -> Any:
        byte_count = count * np.dtype(dtype).itemsize
        array = self.free_memory[:byte_count].view(dtype)
        self.free_memory = self.free_memory[-(-byte_count // ALIGNMENT) * ALIGNMENT :]
        return array


class Device(ABC):
    """The memory budget is allocated once: a region for each stream, and one for output tokens.

    Operations are asynchronous, and need `lock`. A `stream` of None is the caller's current one.
    """

    name: str

    def __init__(self, budget_bytes: int) -> None:
        if budget_bytes < MIN_BUDGET_BYTES:
            raise DeviceError(f"gpu_memory is {budget_bytes}; the minimum is {MIN_BUDGET_BYTES}")
        region_bytes = budget_bytes // (STREAM_COUNT + 1) // ALIGNMENT * ALIGNMENT
        self.output_memory = self.allocate(region_bytes, np.uint8)
        self.stream_memory = [self.allocate(region_bytes, np.uint8) for _ in range(STREAM_COUNT)]
        self.host_pool = HostPool(self.allocate_pinned, max_idle_bytes=budget_bytes)
        self.lock = threading.Lock()
        self.sleeps_in_wait = False
        """Whether `wait` blocks instead of spinning, which frees a core but adds latency."""
        self._process_id = os.getpid()

    def is_inherited(self) -> bool:
        """A device is unusable in a process that was forked after it was opened."""
        return os.getpid() != self._process_id

    def is_lost(self) -> bool:
        """After an error such as a bad address, CUDA fails every call until the process ends."""
        try:
            with self.lock, self.activate():
                self.copy(self.output_memory[:1], np.empty(1, np.uint8), 0)
        except Exception:
            return True
        return False

    def upload(self, array: Any) -> Any:
        """A device copy of a contiguous host array, outside the budget, in the caller's stream."""
        target = self.allocate(array.shape, array.dtype)
        self.copy(array, target, None)
        return target

    @abstractmethod
    def activate(self) -> AbstractContextManager[Any]:
        """Makes the device current for this thread. On exit it waits, also after an error."""

    @abstractmethod
    def allocate(self, shape: Any, dtype: Any) -> Any:
        """An uninitialized device array."""

    @abstractmethod
    def allocate_pinned(self, byte_count: int) -> Any:
        """A buffer of page-locked host memory."""

    @abstractmethod
    def pin_memory(self, array: Any) -> AbstractContextManager[Any]:
        """Keeps an existing host array page-locked."""

    @abstractmethod
    def copy(self, source: Any, target: Any, stream: int | None) -> None:
        """Copies all of `source` to the start of `target`, each on the host or the device.

        A page-locked `source` must stay unchanged until the next `wait`.
        """

    @abstractmethod
    def bind_pass(
        self, body: Callable[..., None], max_count: int, count: Any, args: Any, stream: int | None
    ) -> StreamTask:
        """The operation calls `body` for each index below `count[0]`, or else `max_count`."""

    @abstractmethod
    def clear_array(self, array: Any, stream: int) -> None: ...

    @abstractmethod
    def scan_array(self, array: Any, scratch: Any, stream: int) -> None:
        """Replaces each element by the sum up to and including it."""

    @abstractmethod
    def capture_graph(self, operation: StreamTask, stream: int) -> StreamTask:
        """Records what `operation` puts in `stream`. The result replays that as one launch."""

    @abstractmethod
    def wait(self) -> None:
        """Returns when all operations so far have finished."""
