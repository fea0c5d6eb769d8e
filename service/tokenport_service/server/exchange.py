"""One request and its response, as ASGI's `receive` and `send`.

An asyncio task costs more than tokenizing a short text. So the application's coroutine is started
and resumed directly in the socket's callbacks, and gets a task only at `ensure_task`.
"""

import asyncio
import types
from collections.abc import Generator, Iterable
from functools import lru_cache
from http import HTTPStatus
from typing import Any, Protocol

from starlette.types import ASGIApp, Message, Scope, Send

from tokenport_service import logger
from tokenport_service.errors import RequestTimeoutError
from tokenport_service.http.upload import EXTENSION_NAME, Headers, ServerExtension
from tokenport_service.server.loop_scheduler import LoopScheduler
from tokenport_service.wire.response import Buffer, Response

# A rejected body up to this size is skipped. A larger one costs more than a new connection.
MAX_SKIPPED_BYTES = 256 << 10
MAX_COPIED_BYTES, MAX_BUFFERED_BYTES = 4 << 10, 512 << 10
_PHRASES = {status.value: status.phrase.encode() for status in HTTPStatus}
_WAIT_FOR_CLIENT = object()


def format_headers(headers: Iterable[tuple[bytes, bytes]]) -> bytes:
    return b"".join(b"%b: %b\r\n" % (name, value) for name, value in headers)


@lru_cache(maxsize=16)
def format_status(status: int, keeps_alive: bool, *default_headers: tuple[bytes, bytes]) -> bytes:
    """The start of a response's head: the status line, and the server's own headers."""
    lines = format_headers(default_headers) + b"connection: close\r\n" * (not keeps_alive)
    return b"HTTP/1.1 %d %b\r\n%b" % (status, _PHRASES.get(status, b""), lines)


class ExchangeOwner(Protocol):
    """What an `Exchange` uses of its connection."""

    transport: asyncio.Transport
    scheduler: LoopScheduler
    server_state: Any
    is_lost: bool
    is_read_paused: bool
    is_write_paused: bool
    unsent_copy_bytes: int

    def update_reading(self) -> None: ...
    def finish_exchange(self) -> None: ...


class Exchange(ServerExtension):
    # Only a request that waits for its client or for a thread uses these.
    is_stalled = _has_checked_expect = False
    _wake_event: asyncio.Event | None = None  # It exists if there is a task.

    def __init__(
        self, owner: ExchangeOwner, scope: Scope, headers: Headers, keeps_alive: bool, size: int
    ) -> None:
        self._connection, self._scope, self.keeps_alive = owner, scope, keeps_alive
        self.head_bytes, self.waiting_count = size, len(owner.scheduler.queue)
        self.is_started = self.is_request_complete = self.has_read_body = False
        self.is_response_started = self.is_response_complete = self._has_delivered_end = False
        self.chunks: list[bytes] = []
        self.headers, self.unread_bytes, self._unsent = headers, 0, b""

    @property
    def is_admitted(self) -> bool:
        """Whether the application, not the connection, accounts for all the request's memory."""
        has_body = self.is_request_complete or self.upload is not None
        return self.is_started and has_body and not self._connection.unsent_copy_bytes

    def start(self, app: ASGIApp) -> None:
        self.is_started, self._scope["extensions"] = True, {EXTENSION_NAME: self}
        self._coroutine: Any = app(self._scope, self.receive, self.send)
        self._resume()

    def wake(self) -> None:
        """Makes a waiting `receive` or `send` check its condition again."""
        if self._wake_event:
            self._wake_event.set()
        elif self._is_suspended:
            self._resume()

    async def ensure_task(self) -> None:
        if not self._wake_event:
            await asyncio.sleep(0)  # `_resume` sees this yield, and creates the task.

    def take_body(self) -> bytes:
        """Returns the bytes that have arrived since the last call."""
        body, self._has_delivered_end = b"".join(self.chunks), self.is_request_complete
        self.chunks, self.unread_bytes, self.has_read_body = [], 0, True
        if self._connection.is_read_paused:
            self._connection.update_reading()
        return body

    def count_missing_bytes(self) -> int:
        """Returns the body's bytes that are yet to be parsed, or 0 if that is unknown."""
        size = 0 if self.is_started else int(self.headers.get(b"content-length", 0))
        return max(size - self.unread_bytes, 0)

    async def receive(self) -> Message:
        while not (self._connection.is_lost or self.is_response_complete):
            if self.chunks or self.is_request_complete != self._has_delivered_end:
                has_more, body = not self.is_request_complete, self.take_body()
                return {"type": "http.request", "body": body, "more_body": has_more}
            if self.is_stalled:
                raise RequestTimeoutError("the upload stalled (--stall-seconds), or was evicted")
            if not (self._has_checked_expect or self.is_request_complete):
                self._has_checked_expect = True
                expects_continue = self.headers.get(b"expect", b"").lower() == b"100-continue"
                if expects_continue and self._scope["http_version"] == "1.1":
                    self._connection.transport.write(b"HTTP/1.1 100 Continue\r\n\r\n")
            await self._wait_for_client()
        return {"type": "http.disconnect"}

    async def send(self, message: Message) -> None:
        connection = self._connection
        if message["type"] == "http.response.start":
            status_lines = self._start_response(message["status"])
            self._unsent = status_lines + format_headers(message["headers"]) + b"\r\n"
            return
        while connection.is_write_paused and not connection.is_lost:
            await self._wait_for_client()
        body = b"" if self._scope["method"] == "HEAD" else message.get("body", b"")
        self.is_response_complete = not message.get("more_body")
        if len(self._unsent) + len(body) < MAX_COPIED_BYTES:
            self._unsent += body
            if not self.is_response_complete:
                return  # These bytes share a system call with the next buffer.
            body = b""
        self._write(body)

    def can_buffer(self, byte_count: int) -> bool:
        limits = self._connection.scheduler.limits  # At half of the limit, none is evicted yet.
        return byte_count <= min(MAX_BUFFERED_BYTES, limits.max_bytes // 2 - limits.total_bytes)

    def try_send(self, send: Send, response: Response) -> bool:
        if send != self.send or self._connection.is_write_paused or self._scope["method"] == "HEAD":
            return False
        status_lines, self.is_response_complete = self._start_response(response.status), True
        self._unsent = b"".join((status_lines, response.header_lines, b"\r\n", *response.buffers))
        if self.keeps_alive and (scheduler := self._connection.scheduler).is_running_batch:
            scheduler.batch.append(self._write)
        else:
            self._write()
        return True

    def _write(self, body: Buffer = b"") -> None:
        prefix, self._unsent = self._unsent, b""
        if not (connection := self._connection).is_lost:
            connection.transport.writelines((prefix, body) if body else (prefix,))
            if connection.is_write_paused and type(body) is bytes:  # A reservation counts a view.
                connection.unsent_copy_bytes = len(prefix) + len(body)
                connection.update_reading()

    def _start_response(self, status: int) -> bytes:
        """Returns the start of the head. The rest must include `Content-Length`."""
        state, self.is_response_started = self._connection.server_state, True
        if not self.is_request_complete:
            is_short = 0 < int(self.headers.get(b"content-length", 0)) <= MAX_SKIPPED_BYTES
            self.keeps_alive &= is_short and not (self.is_stalled or self.headers.get(b"expect"))
        self.keeps_alive &= not state.lame_duck
        return format_status(status, self.keeps_alive, *state.default_headers)

    @types.coroutine
    def _wait_for_client(self) -> Generator[Any, None, None]:
        if self._wake_event is None:
            yield _WAIT_FOR_CLIENT
        else:
            self._wake_event.clear()
            yield from self._wake_event.wait().__await__()

    def _resume(self) -> None:
        self._is_suspended: bool = False
        try:
            self._is_suspended = self._coroutine.send(None) is _WAIT_FOR_CLIENT
        except StopIteration:
            return self._finish(None)
        except Exception as error:
            return self._finish(error)
        if not self._is_suspended:
            self._wake_event = asyncio.Event()
            self._connection.scheduler.charge_deferred_work()
            task = asyncio.get_running_loop().create_task(self._coroutine)
            self._connection.server_state.tasks.add(task)
            task.add_done_callback(self._finish_task)

    def _finish_task(self, task: asyncio.Task[None]) -> None:
        self._connection.server_state.tasks.discard(task)
        self._finish(None if task.cancelled() else task.exception())

    def _finish(self, error: BaseException | None) -> None:
        del self._coroutine, self._scope["extensions"]  # Both are reference cycles.
        self.chunks, self.unread_bytes = [], 0
        if error:
            logger.error("a request failed unexpectedly", exc_info=error)
        self._connection.finish_exchange()
