"""One process's event loop: it takes connections, serves them, and drains on a signal."""

import asyncio
import gc
import signal
import socket
import sys
from functools import partial
from itertools import islice
from time import monotonic, thread_time
from typing import Any

import uvicorn

from tokenport import thread_limit
from tokenport_service.app import build_app
from tokenport_service.models import Models
from tokenport_service.scheduling.worker_group import WorkerGroup
from tokenport_service.server.connection import Connection
from tokenport_service.server.loop_scheduler import ACCEPTS_PER_ITERATION, LoopScheduler
from tokenport_service.server.processes import STOP_SIGNALS
from tokenport_service.server.supervisor import HEARTBEAT_SECONDS, receive_descriptors
from tokenport_service.settings import Settings

BACKLOG = 2048
GIL_SWITCH_SECONDS = 0.001  # The event loop waits this long for the GIL, many times for each probe.
_UVICORN_OPTIONS: dict[str, Any] = {"interface": "asgi3", "lifespan": "on", "ws": "none"}
_UVICORN_OPTIONS |= {"log_config": None, "proxy_headers": False, "server_header": False}


class Worker(uvicorn.Server):
    """Accepts from a listening socket."""

    def __init__(self, settings: Settings, models: Models, group: WorkerGroup) -> None:
        self.gateway, app = build_app(settings, models, group)
        self.group, scheduler = group, LoopScheduler(settings, group.count_closed_connection)
        create_connection: Any = partial(Connection, settings, scheduler)
        config = uvicorn.Config(app, http=create_connection, backlog=BACKLOG, **_UVICORN_OPTIONS)
        config.timeout_graceful_shutdown = settings.shutdown_seconds
        super().__init__(config)

    def warm_up(self) -> None:
        self.gateway.warm_up()
        gc.collect()
        gc.freeze()  # Numba leaves many objects, which every full collection would traverse.
        gc.set_threshold(20_000)  # At the default, collections dominate the parsing of many lists.

    def serve_socket(self, source: socket.socket) -> None:
        sys.setswitchinterval(GIL_SWITCH_SECONDS)
        if signal.SIGHUP in STOP_SIGNALS:
            signal.signal(signal.SIGHUP, self.handle_exit)
        self.run([source])

    async def startup(self, sockets: Any = None) -> None:
        await super().startup(sockets + [sockets[0].dup() for _ in range(1, ACCEPTS_PER_ITERATION)])

    def handle_exit(self, sig: int, frame: Any) -> None:
        """In uvicorn's lame duck mode, each connection is closed after its next response."""
        if sig != signal.SIGINT and self.gateway.is_ready:
            self.config.timeout_lame_duck = self.gateway.settings.drain_seconds
        self.gateway.is_draining = True
        # Ctrl-C reaches a supervised worker twice, which must not count as a forced exit.
        is_repeated = sig == signal.SIGHUP or self.group.worker_count > 1
        super().handle_exit(signal.SIGTERM if is_repeated else sig, frame)


class SupervisedWorker(Worker):
    """Receives connections from the supervisor's `Dispatcher`. It is built before the fork."""

    def warm_up(self) -> None:
        self.gateway.metrics.select_row()
        super().warm_up()
        self.gateway.metrics.record_gauges()

    async def startup(self, sockets: Any = None) -> None:
        thread_limit.set(1)  # For requests on the event loop, since other cores have workers too.
        await uvicorn.Server.startup(self, [])
        self._channel, self._loop = sockets[0], asyncio.get_running_loop()
        self._loop.add_reader(self._channel, self._receive_connections)
        self._send_heartbeat(thread_time())

    async def shutdown(self, sockets: Any = None) -> None:
        self._loop.call_later(self.config.timeout_lame_duck, self._stop_receiving)
        await super().shutdown()

    def _stop_receiving(self) -> None:
        self._loop.remove_reader(self._channel)
        self._timer.cancel()

    def _send_heartbeat(self, previous_cpu_seconds: float) -> None:
        group, now, cpu_seconds = self.group, monotonic(), thread_time()
        elapsed = now - group.heartbeat_times[group.index]
        group.loop_utilizations[group.index] = (cpu_seconds - previous_cpu_seconds) / elapsed
        group.heartbeat_times[group.index] = now
        self._timer = self._loop.call_later(HEARTBEAT_SECONDS, self._send_heartbeat, cpu_seconds)
        self.gateway.admission.publish_memory()

    def _receive_connections(self) -> None:
        connection_class: Any = self.config.http_protocol_class
        create_protocol = partial(connection_class, self.config, self.server_state)
        for descriptors in islice(receive_descriptors(self._channel), ACCEPTS_PER_ITERATION):
            if not descriptors:
                self.group.count_closed_connection()
            for descriptor in descriptors:
                accepted = socket.socket(fileno=descriptor)
                connect = self._loop.connect_accepted_socket(create_protocol, accepted)
                task: asyncio.Task[Any] = self._loop.create_task(connect)
                self.server_state.tasks.add(task)
                task.add_done_callback(self.server_state.tasks.discard)
