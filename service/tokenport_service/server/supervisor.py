"""The parent of several workers: it passes them connections, and replaces processes that die.

If workers accepted for themselves, a few long-lived connections would be divided by chance, or with
`SO_REUSEPORT` by a hash: twelve connections would leave four of twelve workers idle.
"""

import math
import os
import signal
import socket
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from itertools import chain
from multiprocessing.connection import wait
from multiprocessing.process import BaseProcess
from time import monotonic, sleep

from tokenport_service import logger
from tokenport_service.scheduling.worker_group import WorkerGroup
from tokenport_service.server import processes
from tokenport_service.settings import Settings

# A worker whose last heartbeat is older than UNRESPONSIVE_SECONDS gets no connections, and loses
# those that it has not received. After HEARTBEAT_TIMEOUT_SECONDS it is killed.
HEARTBEAT_SECONDS, UNRESPONSIVE_SECONDS, HEARTBEAT_TIMEOUT_SECONDS = 0.1, 0.5, 30
MAX_RESTART_DELAY_SECONDS = 60
_RETRY_SECONDS = 0.001


def receive_descriptors(channel: socket.socket) -> Iterator[list[int]]:
    """Yields a list for each queued message, which is empty if descriptors have run out."""
    with suppress(BlockingIOError):
        while True:
            yield socket.recv_fds(channel, 1, 1)[1]


class Dispatcher:
    """Accepts connections, and passes each to the responsive worker that has the fewest."""

    def __init__(self, listener: socket.socket, group: WorkerGroup) -> None:
        self._listener, self._group, self._sent_counts = listener, group, [0] * group.worker_count
        # The sending and the receiving end for each worker. They outlive the worker's process.
        self._channels = [socket.socketpair(type=socket.SOCK_DGRAM) for _ in self._sent_counts]
        for channel in chain(*self._channels):
            channel.setblocking(False)
        self._pending: deque[int] = deque()

    def reset_worker(self, index: int) -> socket.socket:
        """Returns the channel from which the new worker `index` is to receive."""
        self._reclaim_connections(index)
        self._group.reset_worker(index)
        self._sent_counts[index] = 0
        return self._channels[index][1]

    def dispatch_connections(self) -> None:
        """Returns after `HEARTBEAT_SECONDS`."""
        now, responsive_indexes = monotonic(), []
        for index, heartbeat_time in enumerate(self._group.heartbeat_times):
            if now - heartbeat_time < UNRESPONSIVE_SECONDS:
                responsive_indexes.append(index)
            else:
                self._reclaim_connections(index)
        if not responsive_indexes:
            return sleep(HEARTBEAT_SECONDS)
        while (timeout_seconds := now + HEARTBEAT_SECONDS - monotonic()) > 0:
            try:
                if not self._pending:
                    self._pending.append(self._listener.accept()[0].detach())
                index = min(responsive_indexes, key=self._count_connections)
                socket.send_fds(self._channels[index][0], [b"\0"], [self._pending[0]])
            except OSError:  # The backlog is empty, or the channel is full.
                sleep(_RETRY_SECONDS) if self._pending else wait([self._listener], timeout_seconds)
            else:
                socket.close(self._pending.popleft())
                self._sent_counts[index] += 1

    def close_sockets(self, keep: socket.socket | None = None) -> None:
        """A child must not hold the port, or a connection that another worker will close."""
        for each in chain([self._listener], *self._channels):
            if each is not keep:
                each.close()
        while self._pending:
            socket.close(self._pending.pop())

    def _count_connections(self, index: int) -> float:
        return self._sent_counts[index] - self._group.closed_connection_counts[index]

    def _reclaim_connections(self, index: int) -> None:
        for descriptors in receive_descriptors(self._channels[index][1]):
            self._pending += descriptors
            self._sent_counts[index] -= 1


class Supervisor:
    _auxiliary: BaseProcess | None = None  # The process that owns the GPU.
    _auxiliary_start_time, _restart_delay_seconds = 0.0, 1

    def __init__(
        self,
        group: WorkerGroup,
        listener: socket.socket,
        run_worker: Callable[[socket.socket], None],
        run_auxiliary: Callable[[], None] | None,
    ) -> None:
        """`run_worker` gets its channel. `run_auxiliary` is restarted unless it returns."""
        self._group, self._dispatcher = group, Dispatcher(listener, group)
        self._run_worker, self._run_auxiliary = run_worker, run_auxiliary
        self._signals: list[int] = []
        processes.handle_stop_signals(lambda number, _: self._signals.append(number))
        self._workers = [self._start_worker(index) for index in range(group.worker_count)]

    def run(self, settings: Settings, on_ready: Callable[[], None]) -> int:
        """Returns the exit status, after a signal or a worker's failure to start."""
        # The first worker to be ready would otherwise get every long-lived connection.
        while self._check_processes() and not all(self._group.heartbeat_times):
            sleep(HEARTBEAT_SECONDS / 5)
        if is_ready := all(self._group.heartbeat_times):
            on_ready()
            while self._check_processes():
                self._dispatcher.dispatch_connections()
        is_draining = is_ready and bool(self._signals) and signal.SIGINT not in self._signals
        drain_end_time = monotonic() + settings.drain_seconds * is_draining
        for worker in self._workers:
            if worker.pid and worker.is_alive():
                os.kill(worker.pid, signal.SIGTERM if is_draining else signal.SIGINT)
        while monotonic() < drain_end_time - HEARTBEAT_SECONDS:
            self._dispatcher.dispatch_connections()
        self._dispatcher.close_sockets()
        processes.stop_processes(self._workers, settings.shutdown_seconds + 2)
        processes.stop_processes([self._auxiliary] if self._auxiliary else [], 1)
        return 0 if self._signals else processes.STARTUP_FAILURE

    def _check_processes(self) -> bool:
        """Replaces those that have died or hang. Returns whether the server is to continue."""
        if self._signals:
            return False
        for index, worker in enumerate(self._workers):
            heartbeat_time = self._group.heartbeat_times[index] or math.inf  # 0 while it starts.
            if monotonic() - heartbeat_time > HEARTBEAT_TIMEOUT_SECONDS:
                worker.kill()
            if worker.exitcode == processes.STARTUP_FAILURE:
                return False
            if worker.exitcode is not None:
                logger.warning("worker %d exited with status %d", worker.pid, worker.exitcode)
                self._workers[index] = self._start_worker(index)
        if self._auxiliary and (status := self._auxiliary.exitcode):
            has_run_long = monotonic() - self._auxiliary_start_time > MAX_RESTART_DELAY_SECONDS
            delay = 1 if has_run_long else self._restart_delay_seconds
            logger.warning("the GPU process exited with status %d; restart in %d s", status, delay)
            self._auxiliary, self._auxiliary_start_time = None, monotonic() + delay
            self._restart_delay_seconds = min(2 * delay, MAX_RESTART_DELAY_SECONDS)
        must_start = not self._auxiliary and monotonic() >= self._auxiliary_start_time
        if must_start and (run_auxiliary := self._run_auxiliary):
            self._auxiliary_start_time = monotonic()
            self._auxiliary = processes.start_process(self._dispatcher.close_sockets, run_auxiliary)
        return True

    def _start_worker(self, index: int) -> BaseProcess:
        self._group.index, channel = index, self._dispatcher.reset_worker(index)
        close_sockets = partial(self._dispatcher.close_sockets, keep=channel)
        return processes.start_process(close_sockets, partial(self._run_worker, channel))
