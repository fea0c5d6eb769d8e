"""Reads a request's body into one buffer, within its limits."""

from collections.abc import Callable, Iterable, Mapping

import numpy as np
from numpy.typing import NDArray
from starlette.types import Receive, Send

from tokenport import LimitError
from tokenport.batch.texts import PADDING
from tokenport_service import errors
from tokenport_service.scheduling.admission import MIN_UPLOAD_BYTES_PER_SECOND, Reservation
from tokenport_service.settings import Settings
from tokenport_service.wire.inflate import WINDOW_BITS
from tokenport_service.wire.response import Buffer, Response

MAX_UNQUEUED_BODY_BYTES = 16 << 10  # Such a body takes no more memory than its connection.
MAX_READ_BYTES = 1 << 20  # For one read of the socket: about 0.25 ms of the event loop.
EXTENSION_NAME = "tokenport.server"

Allocator = Callable[[int], NDArray[np.uint8]]
Headers = Mapping[bytes, bytes]  # Names are in lower case.


class ServerExtension:
    """The ASGI extension of `server.exchange`. These defaults are for every other ASGI server."""

    upload: "Upload | None" = None  # If the application sets it, the server reads into it directly.

    def __init__(self, header_lines: Iterable[tuple[bytes, bytes]] = ()) -> None:
        self.headers: Headers = join_repeated_headers(header_lines)
        self.waiting_count = 0  # Connections that waited for the event loop when the request came.
        self.is_request_complete = False  # If set, `take_body` returns the whole body.

    def try_send(self, send: Send, response: Response) -> bool:
        """Sends a copy of `response`, unless that would have to wait or middleware wraps `send`."""
        return False

    def can_buffer(self, byte_count: int) -> bool:
        """Whether the connection may hold an unread response of this size, with no reservation."""
        return False

    def take_body(self) -> bytes:
        raise NotImplementedError

    async def ensure_task(self) -> None:
        """Must be awaited before anything except `receive` and `send`, which need no task."""


def join_repeated_headers(lines: Iterable[tuple[bytes, bytes]]) -> dict[bytes, bytes]:
    values: dict[bytes, list[bytes]] = {}
    for name, value in lines:
        values.setdefault(name, []).append(value)
    return {name: b",".join(dict.fromkeys(each)) for name, each in values.items()}


def parse_content_encoding(header: bytes) -> bytes | None:
    if (encoding := header.lower()) not in (*WINDOW_BITS, b"", b"identity"):
        raise errors.UnsupportedMediaError("must be gzip, deflate or identity", "Content-Encoding")
    return encoding if encoding in WINDOW_BITS else None


def check_body_size(byte_count: int, settings: Settings) -> None:
    if byte_count > settings.max_body_bytes:
        limit = f"the limit is {settings.max_body_bytes} (--max-body-bytes)"
        raise LimitError(f"the body has {byte_count} bytes or more, and {limit}; split the request")


class Upload:
    """A body that is still arriving. `size` is its Content-Length, or 0 if it is chunked."""

    _buffer: bytearray | memoryview | None = None
    _filled_bytes, is_evicted = 0, False

    def __init__(self, size: int, reservation: Reservation, settings: Settings) -> None:
        self._size, self._reservation, self._settings = size, reservation, settings

    async def read(self, server: ServerExtension, receive: Receive, allocate: Allocator) -> Buffer:
        self._enqueue(size := self._size)
        try:
            if size > MAX_UNQUEUED_BODY_BYTES:
                self._ensure_buffer(allocate)  # Here, a failed allocation gets an error response.
                server.upload = self
            while (message := await receive())["type"] == "http.request":
                chunk: bytes = message.get("body", b"")
                has_more, start = message.get("more_body"), self._filled_bytes
                if not (size or self.is_evicted):
                    self._enqueue(start + len(chunk))
                self.record_read(len(chunk))  # Also if evicted: the rest is skipped by count.
                if not has_more:
                    self._reservation.end_transfer()
                if self.is_evicted:
                    raise errors.RequestTimeoutError("the upload was too slow during an overload")
                if not (has_more or start):
                    return chunk
                buffer, end = self._ensure_buffer(allocate), self._filled_bytes
                buffer[start:end] = chunk  # A bytearray grows in place.
                if not has_more:  # Past `end`, a previous request's bytes may remain.
                    return memoryview(buffer)[:end] if end < size else buffer
                del buffer  # Eviction must free it.
            raise errors.ClientDisconnectedError("client disconnected")
        finally:
            self._buffer = None

    def get_buffer(self, discard_buffer: memoryview) -> memoryview:
        """Returns the target of the next socket read: `discard_buffer` after an eviction."""
        start, buffer = self._filled_bytes, self._buffer
        if buffer is None:
            return discard_buffer[: self._size - start]
        return memoryview(buffer)[start : start + MAX_READ_BYTES]

    def record_read(self, byte_count: int) -> bool:
        """Returns whether the body is complete."""
        self._filled_bytes += byte_count
        self._reservation.extend_transfer_deadline(byte_count, MIN_UPLOAD_BYTES_PER_SECOND)
        return self._filled_bytes == self._size

    def _enqueue(self, body_bytes: int) -> None:
        check_body_size(body_bytes, self._settings)
        if body_bytes > MAX_UNQUEUED_BODY_BYTES:
            is_new = not self._reservation.is_counted
            self._reservation.enqueue(body_bytes)
            if is_new:
                self._reservation.begin_transfer(self._evict)

    def _ensure_buffer(self, allocate: Allocator) -> bytearray | memoryview:
        size, buffer = self._size, self._buffer
        if buffer is None:  # With padding after it, the texts of a binary body need no copy.
            self._buffer = buffer = allocate(size + PADDING).data[:size] if size else bytearray()
        return buffer

    def _evict(self) -> None:
        self.is_evicted, self._buffer = True, None
        self._reservation.release()
