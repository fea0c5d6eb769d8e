"""Kernels that find the extent of JSON values without parsing or validating them."""

from tokenport.jit import U8, inline_function, kernel
from tokenport_service.wire.json.parsers import VECTOR_BYTES, count_unescaped_bytes

QUOTE, BACKSLASH, COMMA, OPEN, CLOSE, OPEN_OBJECT, CLOSE_OBJECT = b'"\\,[]{}'
ZERO, NINE, INFINITY, NAN = b"09IN"
_LONG_DIGIT_RUN = 19  # An integer with this many digits may not fit in 64 bits.


@inline_function
def _skip_string(source: U8, position: int, stop: int) -> int:
    position += 1
    while position < stop and source[position] != QUOTE:
        position += 1 + (source[position] == BACKSLASH)
        run_length = VECTOR_BYTES
        while run_length == VECTOR_BYTES and position + VECTOR_BYTES <= stop:
            run_length = count_unescaped_bytes(source, position)
            position += run_length
    return min(position + 1, stop)


@kernel
def find_string_end(source: U8, start: int) -> int:
    """The position after the string whose opening quote is at `start`, or `len(source)`."""
    return _skip_string(source, start, len(source))


@kernel
def scan_members(source: U8, start: int, min_end: int, stop: int) -> tuple[int, int, int, int, int]:
    """Scans a container's members from `start` until one ends at or after `min_end`, or it closes.

    Only members that end before `stop` count. Returns the position of the comma or bracket after
    the last (-1 if there is none), upper bounds on their value and container counts at any depth,
    their maximum depth, and whether they may hold a number that only the `json` module preserves.
    """
    result, position, stop = (-1, 0, 0, 0, 0), start, min(stop, len(source))
    depth = max_depth = value_count = container_count = digit_count = needs_stdlib_parser = 0
    while position < stop:
        byte = source[position]
        digit_count = digit_count + 1 if ZERO <= byte <= NINE else 0
        if byte == QUOTE:
            position = _skip_string(source, position, stop) - 1
        elif byte in (OPEN, OPEN_OBJECT):
            depth, container_count = depth + 1, container_count + 1
            max_depth = max(max_depth, depth)
        elif byte in (COMMA, CLOSE, CLOSE_OBJECT):
            value_count += 1
            if not depth:
                result = (position, value_count, container_count, max_depth, needs_stdlib_parser)
                if byte != COMMA or position >= min_end:
                    break
            depth -= byte != COMMA
        elif digit_count == _LONG_DIGIT_RUN or byte in (INFINITY, NAN):
            needs_stdlib_parser = 1
        position += 1
    return result


@kernel
def has_long_number(source: U8) -> bool:
    """Whether `source` has `_LONG_DIGIT_RUN` consecutive digits, in a string or not."""
    for position in range(0, len(source), _LONG_DIGIT_RUN):  # Any such run covers a position.
        start = end = position
        while end < min(len(source), position + _LONG_DIGIT_RUN) and ZERO <= source[end] <= NINE:
            end += 1
        while end > position and start and ZERO <= source[start - 1] <= NINE:
            start -= 1
        if end - start >= _LONG_DIGIT_RUN:
            return True
    return False
