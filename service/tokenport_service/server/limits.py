"""Bounds the number of a worker's connections, and what they buffer outside any reservation."""

import resource
from collections import OrderedDict
from time import monotonic
from typing import Protocol

from tokenport_service.settings import Settings

# Connections and their buffers each get 1/MEMORY_DIVISOR of a worker's part of `max_memory`.
MEMORY_DIVISOR = 32
# The charge for a connection, which includes the first FREE_BUFFER_BYTES that it buffers.
CONNECTION_BYTES, FREE_BUFFER_BYTES = 8 << 10, 4 << 10


class Evictable(Protocol):
    buffered_bytes: int

    def has_admitted_request(self) -> bool: ...
    def evict(self, limit_name: str) -> None: ...


class ConnectionLimits:
    def __init__(self, settings: Settings) -> None:
        self.max_bytes = (settings.max_memory or 0) // (settings.workers or 1) // MEMORY_DIVISOR
        self._max_count = settings.max_connections or self.max_bytes // CONNECTION_BYTES
        if (max_file_count := resource.getrlimit(resource.RLIMIT_NOFILE)[0]) > 0:
            self._max_count = min(self._max_count, max_file_count * 3 // 4)
        self.connections: OrderedDict[Evictable, None] = OrderedDict()  # Least recently used first.
        self._buffering_since: dict[Evictable, float] = {}
        self.total_bytes = 0

    def add_connection(self, connection: Evictable) -> None:
        self.connections[connection] = None
        if len(self.connections) > self._max_count:
            # This ends at the latest with the new connection, which has no request.
            while (oldest := next(iter(self.connections))).has_admitted_request():
                self.connections.move_to_end(oldest)
            oldest.evict(f"the limit of {self._max_count} connections (--max-connections)")

    def remove_connection(self, connection: Evictable) -> None:
        self.connections.pop(connection, None)
        self.set_buffered_bytes(connection, 0)

    def set_buffered_bytes(self, connection: Evictable, byte_count: int) -> None:
        """Over the limit, evicts the connections with the largest product of bytes and time."""
        byte_count, since = max(byte_count - FREE_BUFFER_BYTES, 0), self._buffering_since
        self.total_bytes += byte_count - connection.buffered_bytes
        connection.buffered_bytes, now = byte_count, monotonic()
        if not byte_count:
            since.pop(connection, None)
            return
        since.setdefault(connection, now)
        while self.total_bytes > self.max_bytes:
            largest = max(since, key=lambda each: each.buffered_bytes * (now - since[each]))
            largest.evict(f"the limit of {self.max_bytes} bytes for connections (--max-memory)")
