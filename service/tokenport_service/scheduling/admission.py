"""Admission control. Each worker has an `Admission`, and each request a `Reservation` in it.

There are two limits. A worker's queue bounds the bodies that are being uploaded, or are in a thread
pool (`Reservation.enqueue`). The memory budget, which all workers share, bounds every allocation
that requests report as they run (`Reservation.supervise_call`). A request that does not fit now
gets OverloadedError (429), and one that could never fit gets LimitError (413).
"""

import os
import threading
from collections.abc import Callable
from contextlib import suppress
from contextvars import Context
from time import monotonic

import numpy as np
import psutil

from tokenport import LimitError, LoadError, supervisor, thread_limit
from tokenport.runtime.heap import trim_heap
from tokenport_service.errors import OverloadedError
from tokenport_service.scheduling.worker_group import WorkerGroup
from tokenport_service.settings import MIB

QUEUE_OVERHEAD_BYTES = 64 << 10  # Added to each queued body, which also bounds tiny requests.
# Requests up to these sizes are small. 1/DIVISOR of the queue and of the budget is only for them.
MAX_SMALL_QUEUE_BYTES, SMALL_QUEUE_DIVISOR = MIB, 8
MAX_SMALL_MEMORY_BYTES, SMALL_MEMORY_DIVISOR = 8 * MIB, 32
COMMIT_THRESHOLD_BYTES = 2 * MIB  # Smaller changes accumulate, so short requests take no lock.
# The budget excludes this much for each worker, and 1/MARGIN_DIVISOR of --max-memory. That covers
# unreported allocations, heap fragmentation and the 1/16 that `server.limits` allows connections.
WORKER_MARGIN_BYTES, MARGIN_DIVISOR = 32 * MIB, 12
MAX_HEAP_BLOCK_BYTES = 31 * MIB  # glibc does not adapt its thresholds to blocks over 32 MiB.
MEMORY_TIMEOUT_SECONDS = 10
FREE_DELAY_SECONDS = 1  # How long memory may stay resident after its reservation is released.
# A transfer that is GRACE_SECONDS behind its minimum rate is evicted if its memory is needed.
# The upload rate is lower, because an overloaded server itself slows uploads.
GRACE_SECONDS, MIN_SEND_BYTES_PER_SECOND, MIN_UPLOAD_BYTES_PER_SECOND = 3, 8 * MIB, 256 << 10


class DeadlineExceededError(BaseException):
    """`Reservation.deadline` has passed. It is no `Exception`, so library code cannot catch it."""


class Admission:
    """The totals of one worker's reservations, which `lock` guards."""

    budget_bytes = request_count = reserved_bytes = _idle_bytes = _previous_freed_bytes = 0
    untracked_bytes = 0
    """Resident memory beyond the idle size and all reservations, at the last `trim_and_measure`."""
    freed_bytes = 0
    """Released since the last `trim_and_measure`, so the allocator may still retain it."""
    backlog_end_time = 0.0
    """Until this time the event loop counts as backlogged, and pool threads are throttled."""
    waiter: "Reservation | None" = None
    """Only one request may wait for memory: two that each hold some could deadlock."""

    def __init__(self, max_queue_bytes: int, group: WorkerGroup | None = None) -> None:
        self.max_queue_bytes, self.group = max_queue_bytes, group or WorkerGroup()
        self.queued_bytes = {False: 0, True: 0}  # The key is whether the requests are large.
        self.transfers: dict[Reservation, Callable[[], object]] = {}  # How to evict each.
        self.lock = threading.RLock()
        self.memory_released = threading.Condition(self.lock)

    def set_memory_limit(self, max_bytes: int) -> None:
        """Sets `budget_bytes` to `max_bytes` less the margins and all processes' idle memory."""
        # Freeing a mapped block raises glibc's mmap threshold to its size, and the trim threshold
        # to twice that. Bodies and tensors then reuse heap pages, without a page fault for each.
        np.empty(MAX_HEAP_BLOCK_BYTES, np.uint8)
        self._idle_bytes = idle_bytes = psutil.Process().memory_info().rss
        if (worker_count := self.group.worker_count) > 1:
            idle_bytes = worker_count * psutil.Process().memory_full_info().uss
            idle_bytes += psutil.Process(os.getppid()).memory_info().rss
            with suppress(psutil.Error):  # The GPU's owner exits at once if it finds no GPU.
                if owner_process_id := self.group.gpu_owner_process_id[0]:
                    idle_bytes += psutil.Process(owner_process_id).memory_full_info().uss
        margin_bytes = max_bytes // MARGIN_DIVISOR + worker_count * WORKER_MARGIN_BYTES
        self.budget_bytes = max_bytes - margin_bytes - idle_bytes
        if self.budget_bytes < WORKER_MARGIN_BYTES:
            usage = f"the idle server uses {idle_bytes >> 20} MiB"
            reason = f"a limit of {max_bytes >> 20} MiB leaves too little for requests"
            raise LoadError(f"--max-memory: {usage}, so {reason}; raise it or lower --workers")

    def publish_memory(self) -> None:
        """Publishes this worker's memory to `group`, after reclaiming some if a worker needs it."""
        with self.lock, suppress(OSError):
            if self.group.has_shortage():
                self.evict_slow_transfers()
                self.trim_and_measure()
            self.group.untracked_bytes[self.group.index] = self._measure_untracked_bytes()
            self.group.reserved_bytes[self.group.index] = self.reserved_bytes

    def trim_if_idle(self) -> None:
        """Trims the heap if it retains freed memory, and none was freed since the last call."""
        with self.lock:
            if 0 < self.freed_bytes == self._previous_freed_bytes:
                self.trim_and_measure()
            self._previous_freed_bytes = self.freed_bytes

    def trim_and_measure(self) -> None:
        """Returns free heap pages to the system, which takes milliseconds."""
        trim_heap()
        with suppress(OSError):
            self.untracked_bytes = self._measure_untracked_bytes()
        self.freed_bytes = 0

    def evict_slow_transfers(self, only_uploads: bool = False) -> None:
        for reservation, evict in list(self.transfers.items()):
            is_late = monotonic() > reservation.transfer_deadline
            if is_late and (reservation.queued_bytes or not only_uploads):
                self.transfers.pop(reservation, None)
                evict()

    def _measure_untracked_bytes(self) -> int:
        """Raises OSError if the process is out of file descriptors."""
        resident_bytes: int = psutil.Process().memory_info().rss
        return max(resident_bytes - self._idle_bytes - self.reserved_bytes, 0)


class Reservation:
    """One request's queue slot, memory and deadlines, from its headers to its last sent byte."""

    def __init__(self, admission: Admission) -> None:
        # Stages run in `context`. Later requests may reuse it, so it is no copy of this request's.
        self._admission, self.context = admission, Context()
        self.context.run(supervisor.set, self.supervise_call)
        self.context.run(thread_limit.set, thread_limit.get())
        self.reserved_bytes = self.queued_bytes = self.uncommitted_bytes = 0
        self.deadline = self.transfer_deadline = self.cpu_seconds = 0.0  # 0 means no deadline.
        self.may_wait = False  # Whether it may block for memory: a medium, long or slow job may.
        self.is_counted = False  # Whether it is in `request_count`.
        self.cancellation: tuple[type[Exception], str] | None = None
        self.on_checkpoint: Callable[[int], None] | None = None  # Set while it is in a thread pool.

    def enqueue(self, body_bytes: int) -> None:
        """Reserves queue capacity and memory for a body, or for one that grew to `body_bytes`.

        Large and small requests have separate capacities, and one that is alone in its own fits.
        If its capacity is full, evicts slow uploads; if it is still full, raises OverloadedError.
        """
        admission, required_bytes = self._admission, body_bytes + QUEUE_OVERHEAD_BYTES
        with admission.lock:
            if (added_bytes := required_bytes - self.queued_bytes) <= 0:
                return self._commit_memory(0)
            self._dequeue()
            capacity = admission.max_queue_bytes // SMALL_QUEUE_DIVISOR
            if is_large := required_bytes > MAX_SMALL_QUEUE_BYTES:
                capacity = admission.max_queue_bytes - capacity
            max_other_bytes = max(capacity - required_bytes, 0)
            if admission.queued_bytes[is_large] > max_other_bytes:
                admission.evict_slow_transfers(only_uploads=True)
            if admission.queued_bytes[is_large] > max_other_bytes:
                limit = f"{admission.max_queue_bytes} bytes (--max-queue-bytes)"
                raise OverloadedError(f"the queue of {limit} is full; retry in a second")
            admission.queued_bytes[is_large] += required_bytes
            self.queued_bytes = required_bytes
            self._commit_memory(added_bytes)

    def supervise_call(self, byte_delta: int) -> None:
        """The `tokenport.supervisor` callback, and the only code that decodes its signed sizes.

        `reserve_memory(n)` arrives as n, `release_memory(n)` as -n, and `check_cancelled()` as 0.
        """
        if self.on_checkpoint:
            self.on_checkpoint(byte_delta)
        if byte_delta >= 0:  # A release never raises.
            if self.cancellation:
                raise self.cancellation[0](self.cancellation[1])
            if self.deadline and monotonic() > self.deadline:
                raise DeadlineExceededError
        self.uncommitted_bytes += byte_delta
        if not -COMMIT_THRESHOLD_BYTES < self.uncommitted_bytes < COMMIT_THRESHOLD_BYTES:
            with self._admission.lock:
                self._commit_memory(0)

    def roll_back_memory(self, previous_bytes: int) -> None:
        """Undoes all changes since `reserved_bytes + uncommitted_bytes` was `previous_bytes`."""
        self.uncommitted_bytes = previous_bytes - self.reserved_bytes

    def cancel(self, error_type: type[Exception], message: str) -> None:
        """Makes the next `supervise_call` raise, on each of the request's threads."""
        self.cancellation = self.cancellation or (error_type, message)

    def resize_to_response(self, response_bytes: int) -> None:
        """Leaves the queue, and sets the reserved memory to `response_bytes`."""
        with self._admission.lock:
            self._dequeue()
            self.uncommitted_bytes = 0
            self._commit_memory(response_bytes - self.reserved_bytes)

    def begin_transfer(self, evict: Callable[[], object]) -> None:
        """`evict` may be called on any thread, and must release this reservation soon."""
        self.transfer_deadline = monotonic() + GRACE_SECONDS
        self._admission.transfers[self] = evict

    def extend_transfer_deadline(self, byte_count: int, min_bytes_per_second: int) -> None:
        """Adds `byte_count / min_bytes_per_second`, up to `GRACE_SECONDS` from now."""
        deadline = self.transfer_deadline + byte_count / min_bytes_per_second
        self.transfer_deadline = min(deadline, monotonic() + GRACE_SECONDS)

    def end_transfer(self) -> None:
        """When this returns, the transfer's `evict` has run or never will."""
        with self._admission.lock:
            self._admission.transfers.pop(self, None)

    def release(self) -> None:
        if self.is_counted or self.queued_bytes:
            with self._admission.lock:
                self.end_transfer()
                self.resize_to_response(0)
                self._admission.request_count -= self.is_counted
                self.is_counted = False

    def _dequeue(self) -> None:
        self._admission.queued_bytes[self.queued_bytes > MAX_SMALL_QUEUE_BYTES] -= self.queued_bytes
        self.queued_bytes = 0

    def _commit_memory(self, byte_delta: int) -> None:
        """Adds `byte_delta` and `uncommitted_bytes` to the totals. The caller holds the lock."""
        admission = self._admission
        byte_delta, self.uncommitted_bytes = byte_delta + self.uncommitted_bytes, 0
        if byte_delta > 0:
            self._wait_for_memory(byte_delta)
        byte_delta = max(byte_delta, -self.reserved_bytes)
        self.reserved_bytes += byte_delta
        admission.reserved_bytes += byte_delta
        admission.group.reserved_bytes[admission.group.index] = admission.reserved_bytes
        admission.freed_bytes -= min(byte_delta, 0)
        admission.request_count += not self.is_counted
        self.is_counted = True
        if byte_delta < 0 and admission.waiter:
            admission.memory_released.notify_all()

    def _wait_for_memory(self, byte_count: int) -> None:
        """Returns when `byte_count` more bytes fit the budget, or raises.

        It first trims the heap, then evicts slow transfers, and then waits if `may_wait` is set and
        neither this worker nor one with a lower index has a waiter. Raises LimitError if it would
        not fit even alone, and OverloadedError if it cannot wait or the wait times out.
        Untracked memory counts only against large requests, so it cannot lock out small ones.
        """
        admission, start_time = self._admission, monotonic()
        group, limit, last_contention_time = admission.group, admission.budget_bytes, start_time
        if is_large := self.reserved_bytes + byte_count > MAX_SMALL_MEMORY_BYTES:
            limit -= limit // SMALL_MEMORY_DIVISOR
        if self.reserved_bytes + byte_count > limit:
            raise _build_memory_limit_error(limit)
        while True:
            other_worker_bytes = group.reserve_memory(admission.reserved_bytes, byte_count, limit)
            # The most that this worker may already hold, for `byte_count` to fit.
            allowed_bytes = limit - byte_count - other_worker_bytes
            allowed_bytes -= group.sum_others(group.untracked_bytes) * is_large
            retained_bytes = admission.untracked_bytes + admission.freed_bytes
            if admission.reserved_bytes + retained_bytes <= allowed_bytes:
                return
            # Trimming may block the event loop, so it is done there only if much has been freed.
            if self.may_wait or admission.freed_bytes > limit // SMALL_MEMORY_DIVISOR:
                admission.trim_and_measure()
            allowed_bytes -= admission.untracked_bytes * is_large
            if admission.reserved_bytes > allowed_bytes:
                admission.evict_slow_transfers()
            if admission.reserved_bytes <= allowed_bytes:
                return
            group.shortage_times[group.index] = now = monotonic()
            total_bytes = admission.reserved_bytes + other_worker_bytes
            if total_bytes - self.reserved_bytes >= MAX_SMALL_MEMORY_BYTES:
                last_contention_time = now
            elif now - last_contention_time > FREE_DELAY_SECONDS:  # No request can free enough.
                raise _build_memory_limit_error(allowed_bytes + byte_count)
            may_wait = self.may_wait and now - start_time < MEMORY_TIMEOUT_SECONDS
            # Of two workers that need to wait, the one with the higher index rejects its request.
            may_wait &= not group.has_shortage(end_index=group.index)
            if not may_wait or self.cancellation or admission.waiter not in (None, self):
                raise OverloadedError("memory is in use (--max-memory); retry in a second")
            admission.waiter = self
            admission.memory_released.wait(0.1)
            admission.waiter = None


def _build_memory_limit_error(max_bytes: int) -> LimitError:
    reason = f"the request needs more than the limit of {max_bytes} bytes of memory (--max-memory)"
    return LimitError(f"{reason}; send less input, or request fewer outputs")
