"""How many threads one call uses."""

import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextvars import ContextVar, copy_context
from typing import Any, NamedTuple

import numpy as np

from tokenport.runtime.heap import allocate_reusable_array

thread_limit: ContextVar[int | None] = ContextVar("thread_limit", default=None)
"""The most threads that a call in this context uses, if that is below its tokenizer's `threads`."""


class Threads(NamedTuple):
    count: int  # type: ignore[assignment]

    def get_count(self, max_count: int) -> int:
        """The threads for work that can occupy `max_count` of them. The caller is included."""
        count = min(self.count, max_count, thread_limit.get() or self.count)
        if count > 1 and hasattr(os, "sched_getaffinity"):
            return min(count, len(os.sched_getaffinity(0)))
        return max(count, 1)

    def allocate_array(self, shape: int | tuple[int, ...], dtype: Any) -> Any:
        """An uninitialized array for these threads to write."""
        return (allocate_reusable_array if self.count > 1 else np.empty)(shape, dtype)

    def map_items[T, R](self, function: Callable[[T], R], items: Sequence[T]) -> list[R]:
        """Runs Python code in the caller's context, on threads that end before it returns.

        Of several exceptions, that of the first item is raised.
        """
        if (count := self.get_count(len(items))) == 1:
            return list(map(function, items))
        context = copy_context()
        context.run(thread_limit.set, self.get_count(self.count) // count)
        with ThreadPoolExecutor(count, "tokenport") as pool:
            return list(pool.map(lambda item: context.copy().run(function, item), items))


SINGLE_THREAD = Threads(1)
