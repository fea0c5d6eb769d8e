"""Trims whitespace from a segment's spans, and converts them to the requested offset unit."""

from tokenport.jit import I32, I64, inline_function
from tokenport.jit.utf8 import count_char_bytes
from tokenport.kernels.lookups import CODE_MASK, look_up_char, pack_pair, unpack_pair
from tokenport.kernels.tables import IS_TRIMMED, Pipeline

NO_OFFSETS, CHARS, BYTES, UTF16 = 0, 1, 2, 3


@inline_function
def count_edge_whitespace(char_flags: I32, chars: I64) -> int:
    """An added token's leading and trailing whitespace, packed as in `Pipeline.trim_counts`."""
    start, end = 0, len(chars)
    while start < len(chars) and look_up_char(char_flags, chars[start] & CODE_MASK) & IS_TRIMMED:
        start += 1
    while end > 0 and look_up_char(char_flags, chars[end - 1] & CODE_MASK) & IS_TRIMMED:
        end -= 1
    return pack_pair(start, len(chars) - end)


@inline_function
def trim_span(pipeline: Pipeline, spans: I32, index: int, counts: int, starts_text: bool) -> None:
    """Removes the packed whitespace `counts` from span `index`, as `trim_offsets` does."""
    leading, trailing = unpack_pair(counts)
    start, stop = spans[2 * index], spans[2 * index + 1]
    is_first = starts_text and (index == 0 or start == 0)
    if not (is_first and leading == 1 and pipeline.keeps_prefix_space):
        start = min(start + leading, stop)
    if stop >= trailing or not starts_text:
        stop = max(stop - trailing, start)
    spans[2 * index], spans[2 * index + 1] = start, stop


@inline_function
def convert_spans(chars: I64, unit: int, spans: I32) -> int:
    """Converts `spans` from indexes to `unit`. Overwrites `chars`, and returns their length."""
    length = 0
    for index in range(len(chars)):
        code = chars[index] & CODE_MASK
        chars[index] = length
        length += count_char_bytes(code) if unit == BYTES else 1 + (code >= 0x10000)
    for index in range(len(spans)):
        spans[index] = chars[spans[index]] if spans[index] < len(chars) else length
    return length
