"""An HTTP/1.1 connection for uvicorn's server, with limits on slow clients.

Uvicorn's own class doubles the time of a short request, and never times out a client. This one uses
only uvicorn's `ServerState`. Uvicorn calls `retire` and `shutdown`, and httptools calls `on_*`.
"""

import asyncio
import math
from collections import deque
from functools import lru_cache
from time import monotonic
from typing import Any
from urllib.parse import unquote

import httptools

from tokenport import TokenportError
from tokenport_service import errors
from tokenport_service.errors import MalformedBodyError
from tokenport_service.http.route import build_error_response, build_native_error
from tokenport_service.http.upload import MAX_UNQUEUED_BODY_BYTES, Upload, join_repeated_headers
from tokenport_service.server.exchange import Exchange, format_headers, format_status
from tokenport_service.server.limits import FREE_BUFFER_BYTES
from tokenport_service.server.loop_scheduler import BACKLOG_THRESHOLD, IDLE_THRESHOLD, LoopScheduler
from tokenport_service.settings import Settings

MAX_HEADER_BYTES, MAX_HEADER_COUNT, MAX_UNREAD_BYTES = 64 << 10, 128, 256 << 10
MAX_LENGTH_DIGITS = 100  # The parser allows any number of leading zeros, but `int` does not.
# The parser cannot pause, so it is fed up to the first CR after this many bytes. That bounds the
# pipelined requests that are parsed ahead. Past its time slice, it gets at most MAX_PARSED_BYTES.
PARSE_BYTES, MAX_PARSED_BYTES = 512, 64 << 10
EXCHANGE_BYTES, HEADER_BYTES = 2 << 10, 136  # The overhead of a parsed request, and of a header.
MIN_PROGRESS_BYTES = 64 << 10  # An upload that delivers less in `stall_seconds` has stalled.
LAST_REQUEST_SECONDS = 1
# All rejected uploads together get one read in DISCARD_SECONDS. Past the count, they are aborted.
DISCARD_SECONDS, MAX_DISCARDING_COUNT = 0.002, 256
_ASGI = {"version": "3.0", "spec_version": "2.3"}


class Connection(asyncio.BufferedProtocol):
    def __init__(
        self, settings: Settings, scheduler: LoopScheduler, config: Any, server_state: Any, **_: Any
    ) -> None:
        self._settings, self.scheduler, self._app = settings, scheduler, config.loaded_app
        self.server_state, self._loop = server_state, asyncio.get_running_loop()
        self._parser = httptools.HttpRequestParser(self)
        self._exchanges: deque[Exchange] = deque()  # The first is being served, the rest pipelined.
        self._incoming: Exchange | None = None  # The one whose body is arriving.
        self._upload: Upload | None = None  # Set if the current read bypasses the parser.
        self.is_lost = self.is_write_paused = self.is_read_paused = False
        self._is_throttled = self._is_discarding = self._is_in_head = self._has_served = False
        self._head_bytes = self._unsent_bytes = self._progress_bytes = 0
        self._unparsed, self.buffered_bytes, self.unsent_copy_bytes = b"", 0, 0
        self._reset_head()

    def has_admitted_request(self) -> bool:
        return bool(self._exchanges) and self._exchanges[0].is_admitted

    def connection_made(self, transport: Any) -> None:
        self.transport: asyncio.Transport = transport
        transport.set_write_buffer_limits(0)  # An unsent view keeps its whole tensor alive.
        self.server_state.connections.add(self)
        self.scheduler.record_accept()
        self._progress_time = monotonic()
        self._check_timeouts()
        self.scheduler.limits.add_connection(self)

    def connection_lost(self, error: Exception | None) -> None:
        self.is_lost = True
        self.scheduler.on_connection_lost()
        self.scheduler.discarding_count -= self._is_discarding
        self.scheduler.limits.remove_connection(self)
        self.server_state.connections.discard(self)
        self._timer.cancel()
        self._wake_exchange()
        # Reference cycles would keep the input until the next garbage collection.
        self._incoming, self._unparsed = None, b""
        if not (self._exchanges and self._exchanges[0].is_started):
            self._exchanges.clear()
        del self._parser, self._timer

    def get_buffer(self, size_hint: int) -> memoryview:
        scheduler, incoming, self._upload = self.scheduler, self._incoming, None
        if self._is_discarding:
            return scheduler.large_read_buffer
        # A direct read must wait until the application has taken all previous chunks.
        if incoming and incoming.upload and not incoming.chunks:
            self._upload = incoming.upload
            return incoming.upload.get_buffer(scheduler.large_read_buffer)
        if len(scheduler.queue) < IDLE_THRESHOLD and not self._exchanges:
            return scheduler.large_read_buffer
        if len(scheduler.queue) > BACKLOG_THRESHOLD and self not in scheduler.granted_connections:
            return scheduler.small_read_buffer
        return scheduler.read_buffer

    def buffer_updated(self, byte_count: int) -> None:
        scheduler = self.scheduler
        if self._is_discarding:
            self._is_throttled = True
            self.update_reading()
            self._loop.call_later(scheduler.discarding_count * DISCARD_SECONDS, self._discard_more)
        elif self._upload:
            self._record_upload_read(self._upload, byte_count)
        else:
            self._unparsed = data = scheduler.large_read_buffer[:byte_count].tobytes()
            head = b"" if self._exchanges else data
            if scheduler.has_time() or scheduler.may_skip_queue(self, head):
                self._process_input(byte_count < FREE_BUFFER_BYTES and data.startswith(b"POST"))
            else:
                self._join_queue()

    def eof_received(self) -> bool:
        """A half-closed connection stays open only for a response that has started."""
        if not (self._exchanges and self._exchanges[0].is_response_started):
            return False
        self._exchanges[0].keeps_alive = False
        return True

    def pause_writing(self) -> None:
        self.is_write_paused = True

    def resume_writing(self) -> None:
        self.is_write_paused, self.unsent_copy_bytes, self._progress_time = False, 0, monotonic()
        if self._exchanges and not self._exchanges[0].is_started:
            return self._join_queue()
        self._loop.call_soon(self._wake_exchange)
        self.update_reading()

    def retire(self, within: float) -> None:
        """Draining needs no action: responses read `lame_duck`, and close their connections."""

    def shutdown(self) -> None:
        self.server_state.lame_duck = True
        expects_request = self._is_throttled or self._is_in_head or not self._has_served
        self._loop.call_later(LAST_REQUEST_SECONDS * expects_request, self._close_when_idle)

    def evict(self, limit_name: str) -> None:
        """An idle connection gets the error too, since a request may be in flight."""
        self.scheduler.limits.remove_connection(self)
        self._write_error(errors.OverloadedError(f"the worker is at {limit_name}; retry later"))
        self.transport.abort()

    def on_message_begin(self) -> None:
        self._is_in_head, self._progress_time = True, monotonic()
        self.scheduler.limits.connections.move_to_end(self)

    def on_url(self, url: bytes) -> None:
        self._url += url

    def on_header(self, name: bytes, value: bytes) -> None:
        if len(self._headers) == MAX_HEADER_COUNT:
            raise MalformedBodyError(f"the headers are over the limit of {MAX_HEADER_COUNT} fields")
        self._headers.append((name.lower(), value.rstrip()))

    def on_headers_complete(self) -> None:
        head_bytes = EXCHANGE_BYTES + self._head_bytes + HEADER_BYTES * len(lines := self._headers)
        self._is_in_head, self._head_bytes, parser = False, 0, self._parser
        if parser.should_upgrade():
            return
        headers, version = dict(lines), parser.get_http_version()
        if len(headers) < len(lines) or b"host" not in headers or b"transfer-encoding" in headers:
            headers = _validate_headers(lines, version)
        if len(headers.get(b"content-length", b"")) > MAX_LENGTH_DIGITS:
            raise MalformedBodyError(f"has over {MAX_LENGTH_DIGITS} digits", "Content-Length")
        scope = _build_scope(parser.get_method(), self._url, version).copy()
        scope["headers"] = lines
        self._reset_head()  # Trailers are collected, and never read.
        keeps_alive = version == "1.1" and parser.should_keep_alive()
        self._incoming = Exchange(self, scope, headers, keeps_alive, head_bytes)
        self._exchanges.append(self._incoming)

    def on_body(self, body: bytes) -> None:
        self._head_bytes, self._progress_bytes = 0, self._progress_bytes + len(body)
        if (exchange := self._incoming) and not exchange.is_response_complete:
            exchange.chunks.append(body)
            exchange.unread_bytes += len(body)

    def on_message_complete(self) -> None:
        if self._incoming:
            if self._headers:
                self._reset_head()
            self._incoming.is_request_complete = True
            self._incoming = None

    def update_reading(self) -> None:
        """Pauses or resumes reading, and reports the buffered bytes that no reservation counts."""
        if self.transport.is_closing():
            return
        unread = self._incoming.unread_bytes if self._incoming else 0
        has_backlog = bool(self._unparsed) or len(self._exchanges) > 1 or unread > MAX_UNREAD_BYTES
        if (must_pause := self._is_throttled or has_backlog) != self.is_read_paused:
            self.is_read_paused = must_pause
            (self.transport.pause_reading if must_pause else self.transport.resume_reading)()
        byte_count = len(self._unparsed) + self.unsent_copy_bytes + unread
        byte_count += self._head_bytes + HEADER_BYTES * len(self._headers)
        for exchange in self._exchanges:
            if not exchange.is_admitted:
                byte_count += exchange.head_bytes + MAX_UNQUEUED_BODY_BYTES * exchange.has_read_body
                byte_count += exchange.unread_bytes * exchange.is_request_complete
        if byte_count > FREE_BUFFER_BYTES or self.buffered_bytes:
            self.scheduler.limits.set_buffered_bytes(self, byte_count)

    def finish_exchange(self) -> None:
        """Called when the application has returned from the first exchange."""
        exchange = self._exchanges.popleft()
        self._has_served, self._progress_time = True, monotonic()
        if self.is_lost:
            self._exchanges.clear()
        elif not exchange.is_response_complete:
            self.transport.abort()
        elif not exchange.keeps_alive:
            self._close(has_unread_input=not exchange.is_request_complete)
        elif self._exchanges or self._unparsed:
            self._join_queue()  # Otherwise pipelined requests could monopolize the event loop.
        if self.is_read_paused or self.buffered_bytes:
            self.update_reading()

    def _reset_head(self) -> None:
        self._url = b""
        self._headers: list[tuple[bytes, bytes]] = []

    def _record_upload_read(self, upload: Upload, byte_count: int) -> None:
        self._progress_bytes += byte_count
        if upload.record_read(byte_count):  # The parser has not seen the body, so it is replaced.
            self._parser, self._head_bytes = httptools.HttpRequestParser(self), 0
            self.on_message_complete()
        elif upload.is_evicted and self._incoming:
            self._incoming.is_stalled = True
        if not self.scheduler.has_time():
            self._join_queue()
        elif upload.is_evicted or not self._incoming:
            self._wake_exchange()

    def _process_input(self, may_batch: bool = False) -> None:
        exchanges = self._exchanges
        while (data := self._unparsed) and (not exchanges or exchanges[0] is self._incoming):
            self._unparsed, body_bytes = b"", exchanges[0].count_missing_bytes() if exchanges else 0
            if len(data) > PARSE_BYTES and (end := data.find(b"\r", body_bytes + PARSE_BYTES)) > 0:
                data, self._unparsed = data[:end], data[end:]
            self._head_bytes += len(data)
            try:
                self._parser.feed_data(data)
            except httptools.HttpParserUpgrade as upgrade:
                self._decline_upgrade(data[upgrade.args[0] :])
            except httptools.HttpParserError as error:
                if isinstance(error.__context__, TokenportError):
                    return self._reject(error.__context__.with_traceback(None))
                return self._reject(MalformedBodyError("the request is not valid HTTP/1.1"))
            if self._head_bytes > MAX_HEADER_BYTES:
                reason = f"the headers are over the limit of {MAX_HEADER_BYTES} bytes"
                return self._reject(MalformedBodyError(reason))
            if len(self._unparsed) > MAX_PARSED_BYTES and not self.scheduler.has_time():
                return self._join_queue()  # A chunked body may take a callback for each byte.
        may_batch = may_batch and len(exchanges) == 1 and not (self._incoming or self._unparsed)
        if may_batch and self.scheduler.add_to_batch(self._run_batched_request):
            return
        self._wake_exchange()
        if exchanges or self._head_bytes or self.buffered_bytes:
            self.update_reading()

    def _run_batched_request(self) -> None:
        if not self.transport.is_closing():  # It may have been evicted since it was read.
            self._process_input() if self.scheduler.has_time() else self._join_queue()

    def _wake_exchange(self) -> None:
        if self._exchanges:
            if (exchange := self._exchanges[0]).is_started:
                exchange.wake()
            elif not (self.is_lost or self.is_write_paused):
                exchange.start(self._app)

    def _join_queue(self) -> None:
        if not self._is_throttled:
            self.scheduler.enqueue(self._resume_reading, is_upload=self._upload is not None)
            self._is_throttled = True
            self.update_reading()

    def _resume_reading(self) -> None:
        self._is_throttled = False
        if not self.transport.is_closing():
            self._process_input()
            if self._incoming or self._is_in_head:
                self.scheduler.grant_read(self)
            self.update_reading()

    def _discard_more(self) -> None:
        if self.scheduler.discarding_count > MAX_DISCARDING_COUNT:
            self.transport.abort()  # By now the client has had time to read its error.
        self._is_throttled = False
        self.update_reading()

    def _decline_upgrade(self, rest: bytes) -> None:
        """Parses the request again without `Upgrade` (Java sends it), or its body would be lost."""
        headers, parser = [line for line in self._headers if line[0] != b"upgrade"], self._parser
        if len(headers) == len(self._headers):
            return self._reject(MalformedBodyError("CONNECT is not supported"))
        version = parser.get_http_version().encode()
        first_line = b"%b %b HTTP/%b\r\n" % (parser.get_method(), self._url, version)
        self._parser = httptools.HttpRequestParser(self)
        self._unparsed = first_line + format_headers(headers) + b"\r\n" + rest + self._unparsed
        self._reset_head()

    def _reject(self, error: TokenportError) -> None:
        """Closes the connection with `error`, or after the response to a complete request."""
        self._unparsed, self._head_bytes, exchanges = b"", 0, self._exchanges
        self._reset_head()
        if self._incoming and exchanges and not exchanges[-1].is_started:
            exchanges.pop()
            self._incoming = None
        if exchanges and exchanges[-1].is_request_complete:
            exchanges[-1].keeps_alive = False
            self._wake_exchange()
        else:
            self._write_error(error)
            self._is_in_head = True  # This gives the client `stall_seconds` to read the error.
            self.transport.close() if exchanges else self._close(has_unread_input=True)
        self.update_reading()

    def _write_error(self, error: TokenportError) -> None:
        is_responding = self._exchanges and self._exchanges[0].is_response_started
        if not (is_responding or self._is_discarding or self.transport.is_closing()):
            response = build_error_response(errors.to_failure(error), build_native_error)
            head = format_status(response.status, False, *self.server_state.default_headers)
            self.transport.writelines((head, response.header_lines, b"\r\n", *response.buffers))

    def _close(self, has_unread_input: bool) -> None:
        """Unread input is discarded first, since a TCP reset would lose the client its response."""
        self._exchanges.clear()
        self._unparsed = b""
        if not has_unread_input:
            return self.transport.close()
        self._is_discarding = True
        self.scheduler.discarding_count += 1
        self.transport.write_eof()

    def _close_when_idle(self) -> None:
        if not self._exchanges:
            return self.transport.close()
        self._exchanges[0].keeps_alive = False

    def _check_timeouts(self) -> None:
        """Runs periodically, which is cheaper than a timer for each request."""
        settings, now, incoming = self._settings, monotonic(), self._incoming
        unsent = self.transport.get_write_buffer_size()
        is_delayed = self.is_read_paused and not (unsent or self._is_discarding)  # By this server.
        if unsent != self._unsent_bytes or is_delayed or self._progress_bytes >= MIN_PROGRESS_BYTES:
            self._unsent_bytes, self._progress_bytes, self._progress_time = unsent, 0, now
        if unsent or incoming or (self._is_in_head and not self._exchanges):
            timeout_seconds = settings.stall_seconds
        else:
            timeout_seconds = math.inf if self._exchanges else settings.keep_alive_seconds
        self._timer = self._loop.call_later(settings.stall_seconds / 4, self._check_timeouts)
        if now - self._progress_time <= timeout_seconds:
            return
        if not incoming or unsent or incoming.is_response_complete or incoming.is_stalled:
            return self.transport.abort()
        incoming.is_stalled = True
        self._wake_exchange()


def _validate_headers(lines: list[tuple[bytes, bytes]], version: str) -> dict[bytes, bytes]:
    if any(name == b"transfer-encoding" and value.lower() != b"chunked" for name, value in lines):
        raise errors.UnsupportedTransferCodingError("must be chunked", "Transfer-Encoding")
    host_count = sum(name == b"host" for name, _ in lines)
    if host_count != 1 and (host_count or version == "1.1"):
        raise MalformedBodyError(f"must be sent once, not {host_count} times", "Host")
    return join_repeated_headers(lines)


@lru_cache(maxsize=16)
def _build_scope(method: bytes, url: bytes, version: str) -> dict[str, Any]:
    """The part of an ASGI scope that the request line determines. The caller must copy it."""
    path, _, query = url.partition(b"?")
    if not path.startswith(b"/"):
        path = httptools.parse_url(url).path or b"/"
    scope = {"type": "http", "asgi": _ASGI, "http_version": version, "method": method.decode()}
    return scope | {"path": unquote(path) if b"%" in path else path.decode(), "query_string": query}
