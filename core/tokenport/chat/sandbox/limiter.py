"""The limits on the time, memory and nesting depth of one render.

Time: the clock is read at each loop iteration and each call. No single operation can take long,
because no value may be larger than the longest prompt. A value's size is about its printed length,
with shared items counted each time, so it bounds the cost of printing, comparing and hashing.

Memory: the limiter keeps a reference to each value that a template creates, and sees from the
reference count when the template has dropped it. A string that is rebuilt many times counts once.
"""

from collections.abc import ItemsView, Iterable, Iterator, KeysView, Sequence, ValuesView
from contextvars import ContextVar
from gc import get_referents
from itertools import chain
from sys import getrefcount, getsizeof
from time import monotonic, thread_time
from types import MethodType
from typing import Any

from tokenport.chat.sandbox.json_size import SCRATCH, measure_json
from tokenport.errors import InvalidRequestError, LimitError, TokenportError
from tokenport.runtime.supervision import reserve_memory

MAX_SECONDS = 10.0
MAX_PROMPT_CHARACTERS = 1 << 25
MAX_BYTES = 1 << 30
MAX_INTEGER_BITS = 1 << 14
# The interpreter's own limit on depth varies with its version and with the thread's stack size.
MAX_DEPTH = 128  # For the containers of a conversation, and for a template's calls.
MAX_VALUE_DEPTH = 2 * MAX_DEPTH  # For a template's values, which may contain a conversation's.
MAX_UNTRACKED_LENGTH = 256  # A string up to this long counts only as part of its container.
UNRESERVED_BYTES = 1 << 20  # A render may use this much before it reports to the supervisor.
OBJECT_BYTES, _ENTRY_BYTES = 64, 200

_CHECK_INTERVAL_SECONDS = 1e-3
_CONTAINERS = (list, dict, tuple, set, KeysView, ValuesView, ItemsView)
_SAMPLE_ENTRY: tuple[list[None]] = ([],)
_DROPPED_REFCOUNT = getrefcount(_SAMPLE_ENTRY[0])  # Of a value that only its entry refers to.

_active_limiter: ContextVar["RenderLimiter"] = ContextVar("limiter")
get_limiter = _active_limiter.get


class RenderLimiter:
    """The context of one render. Converts its unexpected exceptions to `InvalidRequestError`."""

    def __init__(self, seconds: float) -> None:
        self._deadline, self.call_depth = thread_time() + seconds, 0
        self.next_check = monotonic() + min(seconds, _CHECK_INTERVAL_SECONDS)
        self._tracked: dict[int, tuple[Any, int, int, int]] = {}  # id: value, bytes, size, depth
        self._outputs: dict[int, list[str]] = {}
        self._free_bytes, self._reserved_bytes, self._added_bytes = UNRESERVED_BYTES, 0, 0
        self._supervisor_error: BaseException | None = None

    def __enter__(self) -> "RenderLimiter":
        self._token = _active_limiter.set(self)
        return self

    def __exit__(self, error_type: object, error: BaseException | None, traceback: object) -> None:
        _active_limiter.reset(self._token)
        supervisor_error, self._supervisor_error = self._supervisor_error, None
        if error is None:
            if self._reserved_bytes:  # Only the live values, such as the prompt, stay reserved.
                live_bytes = self._sweep_values() - self._added_bytes
                self._report_bytes(min(0, live_bytes - self._reserved_bytes))
        elif error is not supervisor_error and isinstance(error, Exception):
            self._tracked.clear()
            if not isinstance(error, (TokenportError, MemoryError)):
                reason = f"the chat template rejected the conversation: {str(error)[:300]}"
                raise InvalidRequestError(reason, "messages") from None

    def check_deadline(self) -> None:
        if monotonic() > self.next_check:
            self.check_limits()

    def check_limits(self) -> None:
        """Checks CPU time, cancellation and memory. Must be called once `next_check` has passed."""
        if thread_time() > self._deadline:
            raise build_limit_error("ran past its time limit; send fewer messages or tools")
        self._report_bytes(0)
        self._free_bytes -= UNRESERVED_BYTES  # For the untracked strings since the last check.
        self.reserve_bytes(0)
        self.next_check = monotonic() + _CHECK_INTERVAL_SECONDS

    def iterate_with_deadline[T](self, items: Iterable[T]) -> Iterator[T]:
        for item in items:
            if monotonic() > self.next_check:
                self.check_limits()
            yield item

    def _report_bytes(self, change: int) -> None:
        """Reports a signed `change` to the supervisor, whose exceptions `__exit__` lets through."""
        try:
            reserve_memory(change)
        except BaseException as error:
            self._supervisor_error = error
            raise

    def reserve_bytes(self, byte_count: int) -> None:
        """Must precede an operation that may allocate `byte_count` bytes."""
        if byte_count <= self._free_bytes:
            return
        if (live_bytes := self._sweep_values()) + byte_count > MAX_BYTES:
            required = live_bytes + byte_count
            raise build_limit_error(f"needs {required} bytes, over the limit of {MAX_BYTES}")
        headroom = max(byte_count, live_bytes // 4)
        self._report_bytes(live_bytes + headroom - self._reserved_bytes)
        self._free_bytes, self._reserved_bytes = headroom + UNRESERVED_BYTES, live_bytes + headroom

    def add_bytes(self, byte_count: int) -> None:
        """Must precede an allocation of `byte_count` bytes that lasts until the render ends."""
        self._added_bytes += byte_count
        self._free_bytes -= byte_count
        if self._free_bytes < 0:
            self.check_limits()

    def check_size(self, size: int) -> int:
        if size > MAX_PROMPT_CHARACTERS:  # `size` itself may have too many digits to print.
            raise build_limit_error(f"creates over {MAX_PROMPT_CHARACTERS} characters")
        return size

    def check_bits(self, bit_count: int) -> int:
        if bit_count > MAX_INTEGER_BITS:
            raise build_limit_error(f"uses an integer of over {MAX_INTEGER_BITS} bits")
        return bit_count

    def register_value[T](self, value: T, byte_count: int, size: int = 0, depth: int = 0) -> T:
        """Counts `byte_count` bytes for as long as `value` is in use."""
        self._tracked[id(value)] = (value, byte_count + _ENTRY_BYTES, size, depth)
        self._free_bytes -= byte_count + _ENTRY_BYTES
        if self._free_bytes < 0:
            self.reserve_bytes(0)
        return value

    def track_value[T](self, value: T) -> T:
        """Counts a new value that is no larger than the values that it was created from."""
        if isinstance(value, (str, bytes)):
            if len(value) <= MAX_UNTRACKED_LENGTH:
                return value
            self.check_size(len(value))
        return value if id(value) in self._tracked else self.register_value(value, getsizeof(value))

    def measure_value[T](self, value: T) -> T:
        """As `track_value`, for a value that may repeat its items, so that its size is unknown."""
        self.check_size(self.estimate_size(value))
        return self.track_value(value)

    def estimate_size(self, value: Any) -> int:
        """Returns about the printed length of `value`. Registers a container, to cache that."""
        if isinstance(value, (str, bytes)):
            return len(value) + 4
        if isinstance(value, int):
            return self.check_bits(value.bit_length()) // 3 + 4
        if not isinstance(value, _CONTAINERS):
            return self.estimate_size(value.__self__) if type(value) is MethodType else OBJECT_BYTES
        if (entry := self._tracked.get(id(value))) and entry[2]:
            return entry[2]
        size, byte_count, depth = 4, getsizeof(value), 1
        items = chain(value, value.values()) if isinstance(value, dict) else value
        for item in self.iterate_with_deadline(items):
            size += (item_size := self.estimate_size(item))
            if (entry := self._tracked.get(id(item))) is None:
                byte_count += item_size + OBJECT_BYTES
            elif entry[3] >= depth:
                depth = entry[3] + 1
        if depth > MAX_VALUE_DEPTH:  # CPython hashes tuples recursively, with no stack check.
            raise build_limit_error(f"nests over {MAX_VALUE_DEPTH} values")
        self.register_value(value, byte_count, size, depth)
        return size

    def get_depth(self, value: Any) -> int:
        """Returns the nesting depth of `value`, which must have been passed to `estimate_size`."""
        return entry[3] if (entry := self._tracked.get(id(value))) else 0

    def open_output(self) -> list[str]:
        """Returns a list for a template to append to, which is counted until `close_output`."""
        pieces: list[str] = []
        self._outputs[id(pieces)] = pieces
        return pieces

    def close_output(self, pieces: list[str]) -> str:
        self._outputs.pop(id(pieces), None)
        return self.join_strings(pieces)

    def join_strings(self, pieces: Sequence[str]) -> str:
        if (length := sum(map(len, pieces))) <= MAX_UNTRACKED_LENGTH:
            return "".join(pieces)
        if 4 * self.check_size(length) > self._free_bytes:
            self.reserve_bytes(length if all(map(str.isascii, pieces)) else 4 * length)
        joined = "".join(pieces)
        return self.register_value(joined, getsizeof(joined))

    def append_string(self, values: dict[str, Any], key: str, suffix: str) -> None:
        """`values[key] += suffix`, without a copy if nothing else refers to that string."""
        if id(values[key]) not in self._tracked or getrefcount(values[key]) > _DROPPED_REFCOUNT + 1:
            values[key] = self.join_strings((values[key], suffix))
            return
        self.check_size(len(values[key]) + len(suffix))
        self.reserve_bytes(4 * len(suffix))
        text = values.pop(key)
        self._free_bytes += self._tracked.pop(id(text))[1]
        text += suffix  # CPython grows the only reference in place.
        values[key] = self.register_value(text, getsizeof(text))

    def _sweep_values(self) -> int:
        """Frees the values that the template has dropped, and returns the bytes of the others."""
        live_bytes, tracked = self._added_bytes, self._tracked
        for key in reversed(list(tracked)):  # A container is newer than its items, and frees them.
            if getrefcount(tracked[key][0]) <= _DROPPED_REFCOUNT:
                del tracked[key]
            else:
                live_bytes += tracked[key][1]
        for pieces in self._outputs.values():
            length = min(self.check_size(sum(map(len, pieces))), MAX_UNTRACKED_LENGTH * len(pieces))
            live_bytes += _ENTRY_BYTES + OBJECT_BYTES * len(pieces) + length
        return live_bytes


def check_depth(value: Any, field: str) -> None:
    """Rejects a list or object `value` that has over `MAX_DEPTH` levels, or contains itself."""
    if measure_json.run(id(value), SCRATCH) >= 0:
        return
    containers, classes = {id(value): value}, (dict, list, tuple)
    for _ in range(MAX_DEPTH):
        items = get_referents(*containers.values())  # A whole level, without a loop in Python.
        containers = {id(v): v for v in items if type(v) is not str and isinstance(v, classes)}
        if not containers:
            return
    raise build_depth_error(field)


def build_depth_error(field: str) -> InvalidRequestError:
    return InvalidRequestError(f"lists and objects are nested over {MAX_DEPTH} levels deep", field)


def build_limit_error(predicate: str) -> LimitError:
    return LimitError(f"the chat template {predicate}", "messages")
