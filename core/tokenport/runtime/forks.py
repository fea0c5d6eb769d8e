"""One-time initialization that is safe in a program that forks, as data loaders do.

A child has only the thread that forked. If another thread were initializing, its locks, and those
of Numba and of the modules that it was importing, would never be released in the child.
"""

# Fork hooks run in reverse order. Ours must run first, as initialization may need this one's lock.
import concurrent.futures.thread  # noqa: F401
import os
import threading
from collections.abc import Callable
from typing import Any

compile_lock = threading.RLock()
"""Is held while a kernel is compiled or loaded. A fork waits for it."""

_builders: dict[tuple[int, str], int] = {}
"""The thread that is building each lazy property, by the owner's id and the property's name."""
_builders_changed = threading.Condition(threading.Lock())


def _lock_all() -> None:
    _builders_changed.acquire()
    _builders_changed.wait_for(lambda: set(_builders.values()) <= {threading.get_ident()})
    compile_lock.acquire()


def _unlock_all() -> None:
    compile_lock.release()
    _builders_changed.release()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_lock_all, after_in_parent=_unlock_all, after_in_child=_unlock_all)


class lazy_property[T]:
    """A `functools.cached_property` that is built once. It blocks only its readers, and a fork."""

    def __init__(self, build: Callable[[Any], T]) -> None:
        self._build, self.__doc__ = build, build.__doc__

    def __get__(self, owner: Any, owner_type: type | None = None) -> T:
        if owner is None:
            return self  # type: ignore[return-value]
        key = id(owner), (name := self._build.__name__)
        with _builders_changed:
            _builders_changed.wait_for(lambda: key not in _builders)
            _builders[key] = threading.get_ident()
        try:
            value: T = vars(owner)[name] if name in vars(owner) else self._build(owner)
            vars(owner)[name] = value
            return value
        finally:
            with _builders_changed:
                del _builders[key]
                _builders_changed.notify_all()
