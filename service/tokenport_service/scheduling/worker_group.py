"""The state that the workers of one server share, in memory that they inherit by forking."""

import mmap
import threading
from collections.abc import Callable
from pathlib import Path
from time import monotonic

from tokenport import available_cores, thread_limit

SHORTAGE_SECONDS = 0.25  # How long a worker that lacked memory counts as waiting for it.


class WorkerGroup:
    """Each array has an element for each worker, which only that worker writes while it lives."""

    directory: Path | None = None  # Has the socket of the process that owns the GPU, if any.
    index = 0  # Of the worker that this process is.

    def __init__(self, worker_count: int = 1) -> None:
        self.worker_count, self._core_count = worker_count, available_cores()
        self._arrays: list[memoryview[float]] = []
        self.heartbeat_times, self.startup_failures = self.allocate_array(), self.allocate_array()
        self.reserved_bytes, self.untracked_bytes = self.allocate_array(), self.allocate_array()
        self.loop_utilizations, self.job_counts = self.allocate_array(), self.allocate_array()
        self.closed_connection_counts = self.allocate_array()
        self.shortage_times = self.allocate_array()
        self.gpu_owner_process_id = self.allocate_rows(1).cast("B").cast("q")
        self._lock = threading.Lock()

    def allocate_rows(self, row_length: int) -> "memoryview[float]":
        """A row for each worker. A single worker's is private: another ASGI server may fork it."""
        flags = mmap.MAP_SHARED if self.worker_count > 1 else mmap.MAP_PRIVATE
        return memoryview(mmap.mmap(-1, 8 * row_length * self.worker_count, flags)).cast("d")

    def allocate_array(self) -> "memoryview[float]":
        """An element for each worker, which `reset_worker` sets to 0 when that worker dies."""
        self._arrays.append(self.allocate_rows(1))
        return self._arrays[-1]

    def reset_worker(self, index: int) -> None:
        for array in self._arrays:
            array[index] = 0

    def count_closed_connection(self) -> None:
        self.closed_connection_counts[self.index] += 1

    def run_job[T](self, job: Callable[[float], T], max_cost: float) -> T:
        """Calls `job(max_cost)`. All running jobs divide the cores that no other loop uses."""
        with self._lock:
            self.job_counts[self.index] += 1
        try:
            core_count = self._core_count - self.sum_others(self.loop_utilizations)
            thread_limit.set(max(int(core_count // sum(self.job_counts)), 1))
            return job(max_cost)
        finally:
            with self._lock:
                self.job_counts[self.index] -= 1

    def reserve_memory(self, own_bytes: int, added_bytes: int, max_bytes: int) -> int:
        """Publishes `own_bytes + added_bytes` if that fits. Returns the other workers' total.

        Writing before reading keeps two workers from both reserving the same bytes.
        """
        self.reserved_bytes[self.index] = own_bytes + added_bytes
        other_bytes = self.sum_others(self.reserved_bytes)
        if own_bytes + added_bytes + other_bytes > max_bytes:
            self.reserved_bytes[self.index] = own_bytes
        return other_bytes

    def has_shortage(self, end_index: int | None = None) -> bool:
        """Whether any worker before `end_index` is waiting for memory."""
        return monotonic() - max(self.shortage_times[:end_index], default=0) < SHORTAGE_SECONDS

    def sum_others(self, array: "memoryview[float]") -> int:
        return round(sum(array) - array[self.index])
