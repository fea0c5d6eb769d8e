"""Estimates the bytes that a filter or a string method may allocate, before it runs.

A filter and a method of the same name do the same work, so one table serves both. An operation that
is not in the table may be slow or grow with any argument, and is limited to small inputs.
"""

import re
from collections.abc import Callable
from math import prod
from typing import Any

from tokenport.chat.sandbox.limiter import OBJECT_BYTES, build_limit_error, get_limiter

_MAX_UNLISTED_SIZE, _MAX_COMPARISONS = 1 << 16, 1 << 31
_LINE_ENDS = "\n\r\v\f\x1c\x1d\x1e\x85\u2028\u2029"
_NUMBER = re.compile(r"\d+")
_WIDTH = re.compile(r"%(?:\(.{0,256}?\))?[-+ #\d.*]+|:[^{}]{0,256}[{}]", re.DOTALL)


def estimate_cost(name: str, subject: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> int:
    if estimator := _ESTIMATORS.get(name):
        return estimator(subject, *args, **kwargs)
    values = (_estimate_size(subject), *args, *kwargs.values())
    sizes = [abs(value) if isinstance(value, int) else _estimate_size(value) for value in values]
    if max(sizes) > _MAX_UNLISTED_SIZE:
        raise build_limit_error(f"passes over {_MAX_UNLISTED_SIZE} characters to `{name}`")
    return get_limiter().check_size(prod(size or 1 for size in sizes))


def estimate_format(pattern: Any, /, *args: Any, **kwargs: Any) -> int:
    """For `%` and `format`: any field may print any argument, at any width that is specified."""
    limiter, values, max_width = get_limiter(), (args, kwargs), 0
    pattern = pattern.decode("latin-1") if isinstance(pattern, bytes) else _to_string(pattern)
    size = limiter.check_size(_estimate_size(values))
    field_count = pattern.count("%") + pattern.count("{")
    limiter.check_size(field_count * size)
    for field in limiter.iterate_with_deadline(_WIDTH.finditer(pattern)):
        is_width_argument = "*" in field[0] or field[0].endswith("{")
        numbers = _NUMBER.findall(field[0] + (str(values) if is_width_argument else ""))
        max_width = max([max_width, *(int(number.lstrip("0")[:12] or 0) for number in numbers)])
    return limiter.check_size(len(pattern) + field_count * (size + max_width))


def estimate_join(items: Any, separator: Any) -> int:
    length = _estimate_size(items) + len(items) * len(_to_string(separator))
    return get_limiter().check_size(length) + OBJECT_BYTES * len(items)


def _estimate_size(subject: Any, /, *_: Any, **__: Any) -> int:
    return get_limiter().estimate_size(subject)


def _to_string(value: Any) -> Any:
    if isinstance(value, (str, bytes)):
        return value
    get_limiter().reserve_bytes(get_limiter().check_size(_estimate_size(value)))
    return str(value)


def _estimate_search(subject: Any, /, chars: Any = None, *_: Any) -> int:
    """A search from the right, or for any of `chars`, may compare every pair of characters."""
    if chars is not None and _estimate_size(subject) * _estimate_size(chars) > _MAX_COMPARISONS:
        raise build_limit_error(f"needs over {_MAX_COMPARISONS} comparisons to search a text")
    return _estimate_size(subject)


def _estimate_split(subject: Any, /, sep: Any = None, maxsplit: int = -1) -> int:
    piece_count = subject.count(sep) if sep else len(subject) // 2
    piece_count = min(piece_count, maxsplit) if maxsplit > 0 else piece_count
    return _estimate_search(subject, sep) + OBJECT_BYTES * piece_count


def _estimate_indent(subject: Any, /, width: Any = 4, *_: Any, **__: Any) -> int:
    text = str(_to_string(subject))
    line_count = 1 + sum(map(text.count, _LINE_ENDS))
    growth = line_count * (width if isinstance(width, int) else _estimate_size(width))
    return get_limiter().check_size(len(text) + growth) + OBJECT_BYTES * line_count


def _estimate_replace(subject: Any, /, old: Any, new: Any, count: Any = None) -> int:
    text = _to_string(subject)
    return get_limiter().check_size(len(text) + text.count(_to_string(old)) * len(_to_string(new)))


def _estimate_padding(subject: Any, /, width: int = 80, *_: Any) -> int:
    return get_limiter().check_size(max(_estimate_size(subject), width))


_ESTIMATORS_BY_NAMES: dict[str, Callable[..., int]] = {
    "abs attr count d default endswith find first float index int items last length random "
    "startswith isalnum isalpha isascii isdecimal isdigit islower isnumeric isspace "
    "isupper": lambda *_, **__: 0,
    "capitalize casefold e escape forceescape lower partition removeprefix": _estimate_size,
    "removesuffix safe string swapcase truncate upper": _estimate_size,
    "title wordcount": lambda subject, *_, **__: OBJECT_BYTES * _estimate_size(subject),
    "lstrip rfind rindex rpartition rstrip strip trim": _estimate_search,
    "rsplit split": _estimate_split,
    "indent splitlines": _estimate_indent,
    "replace": _estimate_replace,
    "center ljust rjust zfill": _estimate_padding,
    "format format_map": estimate_format,
}
_ESTIMATORS = {name: f for names, f in _ESTIMATORS_BY_NAMES.items() for name in names.split()}
