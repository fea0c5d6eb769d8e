"""Keeps each iteration of the event loop short, by queueing the connections that do not fit in it.

A health probe on a new connection needs about four iterations. If each served every readable
connection, the probe's latency would grow with the number of clients.
"""

import asyncio
import re
from collections import deque
from collections.abc import Callable
from time import monotonic

from tokenport_service import logger
from tokenport_service.server.limits import FREE_BUFFER_BYTES, ConnectionLimits
from tokenport_service.settings import Settings

# An iteration may use the rest of one time slice, and one more. A callback at the end of every
# iteration would be exact, but would cost a short request a tenth of its time.
TIME_SLICE_SECONDS, DEFERRED_WORK_SECONDS = 0.001, 0.00025
# The loop accepts one connection per iteration from each descriptor of the listener, so it gets
# this many. A probe may be among the unaccepted, so accepting has priority for MAX_ACCEPT_SECONDS.
ACCEPTS_PER_ITERATION, MAX_ACCEPT_SECONDS = 32, 0.015
READ_BUFFER_BYTES, LARGE_READ_BUFFER_BYTES = 64 << 10, 256 << 10
BACKLOG_THRESHOLD = 32  # With a longer queue, a connection reads into `small_read_buffer`.
IDLE_THRESHOLD = 4  # With a shorter one, `large_read_buffer` takes most requests in one read.
MAX_PROBES_PER_ITERATION = MAX_BATCH_SIZE = 8
_match_probe = re.compile(rb"GET \S{0,200}/(health|ready|live|ping)[ ?]").match


class LoopScheduler:
    """The state that a worker's connections share. Each must copy from the buffers at once."""

    discarding_count = 0  # Connections that are skipping a rejected upload.
    _slice_end_time, _is_scheduled, _accept_count, _probe_count = 0.0, False, 0, 0

    def __init__(self, settings: Settings, on_connection_lost: Callable[[], None]) -> None:
        self.limits, self.on_connection_lost = ConnectionLimits(settings), on_connection_lost
        self.large_read_buffer = memoryview(bytearray(LARGE_READ_BUFFER_BYTES))
        self.read_buffer = self.large_read_buffer[:READ_BUFFER_BYTES]
        self.small_read_buffer = self.large_read_buffer[:FREE_BUFFER_BYTES]
        self.queue: deque[Callable[[], None]] = deque()
        self._upload_queue: deque[Callable[[], None]] = deque()
        self._queues = [self.queue, self._upload_queue]  # They alternate: uploads queue per read.
        self.granted_connections: set[object] = set()
        self.batch: list[Callable[[], None]] = []  # While it runs, writes are appended to it.
        self.is_running_batch = False

    def record_accept(self) -> None:
        self._accept_count += 1
        self._schedule_iteration()

    def has_time(self) -> bool:
        """Whether a time slice is running. Each iteration may start one."""
        if monotonic() < self._slice_end_time:
            return True
        if self._is_scheduled:
            return False
        self._slice_end_time = monotonic() + TIME_SLICE_SECONDS
        self._schedule_iteration()
        return True

    def charge_deferred_work(self) -> None:
        """Shortens this time slice for a read or a task that will run after it."""
        self._slice_end_time -= DEFERRED_WORK_SECONDS

    def grant_read(self, connection: object) -> None:
        """Lets a dequeued connection with an incomplete request read once in this iteration."""
        self.granted_connections.add(connection)
        self.charge_deferred_work()

    def may_skip_queue(self, connection: object, head: bytes) -> bool:
        if connection in self.granted_connections:
            self.granted_connections.remove(connection)
            return True
        self._probe_count += (is_probe := bool(_match_probe(head)))
        return is_probe and self._probe_count <= MAX_PROBES_PER_ITERATION

    def enqueue(self, callback: Callable[[], None], is_upload: bool = False) -> None:
        """Queued callbacks run first in the next iterations."""
        (self._upload_queue if is_upload else self.queue).append(callback)
        self._schedule_iteration()

    def add_to_batch(self, callback: Callable[[], None]) -> bool:
        """Returns whether `callback` is deferred until this iteration's other reads are done.

        Short requests are faster if they run consecutively, with no system call between them.
        """
        if self.queue or len(self.batch) == MAX_BATCH_SIZE or len(self.limits.connections) == 1:
            return False
        if not self.batch:
            asyncio.get_running_loop().call_soon(self._run_batch)
        self.batch.append(callback)
        return True

    def _run_batch(self) -> None:
        self.is_running_batch = True
        for callback in self.batch:
            try:
                callback()
            except Exception:  # The other connections must still get their responses.
                logger.exception("a batched request failed unexpectedly")
        self.batch, self.is_running_batch = [], False

    def _schedule_iteration(self) -> None:
        if not self._is_scheduled:
            self._is_scheduled = True
            asyncio.get_running_loop().call_soon(self._run_iteration)

    def _run_iteration(self) -> None:
        has_unaccepted = self._accept_count >= ACCEPTS_PER_ITERATION
        self._is_scheduled, self._accept_count, self._probe_count = False, 0, 0
        self.granted_connections.clear()
        if has_unaccepted and monotonic() < self._slice_end_time + MAX_ACCEPT_SECONDS:
            return self._schedule_iteration()
        while any(self._queues) and self.has_time():
            self._queues.reverse()
            (self._queues[0] or self._queues[1]).popleft()()
