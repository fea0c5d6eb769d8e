"""Lets a server count a call's memory, and cancel the call, while it runs.

A call's memory depends on its text, so no estimate is both safe and tight. Code reports each
allocation that grows with the input instead. Without a supervisor, that costs one lookup.
"""

from collections.abc import Callable
from contextvars import ContextVar

supervisor: ContextVar[Callable[[int], None] | None] = ContextVar("supervisor", default=None)
"""Receives each change in reserved bytes, on any of the call's threads. It may block or raise."""


def reserve_memory(byte_count: int) -> None:
    """Precedes an allocation. The bytes count until they are released or the request ends."""
    if (report := supervisor.get()) is not None:
        report(byte_count)


def release_memory(byte_count: int) -> None:
    if (report := supervisor.get()) is not None:
        report(-byte_count)


def resize_reservation(reserved_bytes: int, actual_bytes: int) -> None:
    """Replaces an estimate by the actual size, which may be smaller or larger."""
    reserve_memory(actual_bytes - reserved_bytes)


def check_cancelled() -> None:
    """Lets the supervisor raise, or delay the thread, between the steps of a long call."""
    reserve_memory(0)


class MemoryScope:
    """A context that releases, on exit, the memory that was reserved inside it."""

    def __enter__(self) -> None:
        self._report = report = supervisor.get()
        if report is not None:
            self._changes = changes = list[int]()  # Several threads may append at once.

            def record_change(byte_count: int) -> None:
                report(byte_count)
                changes.append(byte_count)

            self._token = supervisor.set(record_change)

    def __exit__(self, *_: object) -> None:
        if self._report is not None:
            supervisor.reset(self._token)
            if (byte_count := sum(self._changes)) > 0:
                self._report(-byte_count)
