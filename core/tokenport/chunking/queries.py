"""Exact token counts for a kernel that cannot tokenize: it queries them, and is run again.

Until a query is answered, the kernel uses an estimate and increments ESTIMATE_COUNT. So one run
queries all that it will probably need, and a result that incremented no such count is exact.
"""

from typing import NamedTuple

import numpy as np

from tokenport.chunking.sections import CONTEXT_BYTES, Sections, find_section, interpolate_sum
from tokenport.jit import I64, inline_function
from tokenport.runtime.supervision import reserve_memory

QUERY_COUNT, ANSWER_COUNT, ESTIMATE_COUNT = range(3)
"""The indexes of `CountQueries.counters`."""
_SLOTS_PER_QUERY = 2
BYTES_PER_QUERY = 8 * (3 + _SLOTS_PER_QUERY)


class CountQueries(NamedTuple):
    """Byte ranges for `RangeEncoder.count_tokens`. The first ANSWER_COUNT have `counts`."""

    begins: I64
    ends: I64
    counts: I64
    slots: I64
    """A hash table from a range to its index plus one. 0 is an empty slot."""
    counters: I64


def allocate_queries(min_capacity: int) -> CountQueries:
    capacity = 1 << min_capacity.bit_length()
    reserve_memory(BYTES_PER_QUERY * capacity)
    begins, ends, counts = np.empty((3, capacity), np.int64)
    slots = np.zeros(_SLOTS_PER_QUERY * capacity, np.int64)
    return CountQueries(begins, ends, counts, slots, np.zeros(3, np.int64))


@inline_function
def _get_count(sections: Sections, queries: CountQueries, begin: int, end: int) -> int:
    """Returns the range's answered count, or else adds a query and returns an estimate."""
    counters, mask = queries.counters, len(queries.slots) - 1
    slot = ((begin * 40503 + end * 65599) >> 4) & mask
    while queries.slots[slot]:
        index = queries.slots[slot] - 1
        if queries.begins[index] == begin and queries.ends[index] == end:
            if index < counters[ANSWER_COUNT]:
                return int(queries.counts[index])
            break
        slot = (slot + 1) & mask
    counters[ESTIMATE_COUNT] += 1
    index = counters[QUERY_COUNT]
    if not queries.slots[slot] and index < len(queries.begins):
        queries.begins[index], queries.ends[index] = begin, end
        queries.slots[slot] = counters[QUERY_COUNT] = index + 1
    begin_sum = interpolate_sum(sections, max(begin, ~begin), 0)
    return int(interpolate_sum(sections, end - 1, 0) - begin_sum + 1)


@inline_function
def count_tokens(
    sections: Sections, queries: CountQueries, begin: int, end: int, has_prompt: int
) -> int:
    """As `RangeEncoder.count_tokens`, for a range of one text. Queries only its two edges."""
    first, last, head = find_section(sections, begin), find_section(sections, end - 1), 0
    if has_prompt or not begin == sections.begins[first] == sections.origins[first]:
        first += sections.ends[first] - begin < CONTEXT_BYTES
        head_end = end if first >= last else sections.ends[first]
        head = _get_count(sections, queries, ~begin if has_prompt else begin, head_end)
        if first >= last:
            return head
        first += 1
    if end == sections.ends[last]:
        return int(head + sections.sums[last + 1] - sections.sums[first])
    tail = _get_count(sections, queries, sections.origins[last], end)
    tail -= sections.context_counts[last]
    return int(head + sections.sums[last] - sections.sums[first] + tail)
