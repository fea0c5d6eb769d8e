"""What the batched kernels share: concatenating the misses, and storing each one's result."""

from typing import NamedTuple

from tokenport.engines.cpu import block
from tokenport.engines.cpu.block import USED_TOKEN_COUNT, PendingSegments, append_positions
from tokenport.jit import I32, I64, U8, inline_function, vectors
from tokenport.jit.intrinsics import copy_span, count_trailing_zeros, load_byte_pair
from tokenport.jit.utf8 import is_continuation
from tokenport.jit.vectors import cast_lanes, load_vector, select_lanes, store_vector, to_bit_mask
from tokenport.kernels import batched
from tokenport.kernels.batched import FOUR_BYTE_LEADS, IS_SEPARATOR, SEPARATOR, AddedTokenFilter
from tokenport.kernels.offsets import BYTES, NO_OFFSETS, trim_span
from tokenport.kernels.tables import Pipeline

BATCH_CAPACITY = 3 * block.TEXT_BLOCK_BYTES + 256  # A byte may add a marker and a separator.
PAIR_LOOKUP_LENGTH = 3
_MAX_SEGMENT_BYTES = 1 << 12


class MissBatch(NamedTuple):
    pending_indexes: I32  # for each segment; ASCII segments come first
    non_ascii: I32  # the other segments, until they are appended to `pending_indexes`
    needs_fallback: U8  # for each segment
    text: U8  # the segments, with a SEPARATOR before and after each
    char_codes: I32  # for each byte that starts a character: its index in a character table
    char_starts: I32  # for each character: its first byte
    char_entries: I64  # for each character: its entry in that table
    char_counts: I32  # for each byte: the characters that start at or before it
    symbols: I64
    marks: U8  # for each symbol: the flags of `kernels.batched`
    byte_starts: I32  # for each symbol: its first byte
    indexes: I32  # a list of symbols, for the current pass
    separators: I32  # another
    # For BPE. Unigram reuses the first two as scratch.
    runs: I64
    best_pairs: I32  # for each run: the key of its next merge
    active_runs: I32  # the runs that have one
    lane_minima: I32  # for each of 64 runs: eight candidates for that key
    pair_ranks: I32  # for each symbol: the rank of merging it with the next, or NO_PAIR
    pair_lookups: I32
    # Unigram's lattice.
    edges: I64
    sorted_edges: I64
    edge_counts: I32  # for each symbol: the edges that start there


@inline_function
def _append_segments(
    batch: MissBatch, pending: PendingSegments, text: U8, indexes: I32, size: int
) -> int:
    for index in range(len(indexes)):
        start, stop = pending.starts[indexes[index]], pending.stops[indexes[index]]
        for position in range(start, stop, 64):
            store_vector(batch.text, size + position - start, load_vector(text, position, 64))
        size += stop - start + 1
        batch.text[size - 1] = SEPARATOR
    return size


@inline_function
def concatenate_misses(
    batch: MissBatch,
    pending: PendingSegments,
    text: U8,
    misses: I32,
    fallback_count: int,
    encode_flags: int,
) -> tuple[int, int, int, int]:
    """Fills `batch.text`. A miss that is too long or has other flags goes to `pending.fallbacks`.

    Returns the segment count, the new `fallback_count`, and the bytes of the ASCII part and of all.
    """
    ascii_count = other_count = 0
    for miss_index in range(len(misses)):
        index = misses[miss_index]
        start, length = pending.starts[index], pending.stops[index] - pending.starts[index]
        is_fallback = (length > _MAX_SEGMENT_BYTES) | (pending.encode_flags[index] != encode_flags)
        high_bytes = to_bit_mask(load_vector(text, start, 64) >= 0x80) | (1 << 62)
        is_ascii = count_trailing_zeros(high_bytes) >= length
        batch.pending_indexes[ascii_count] = batch.non_ascii[other_count] = index
        pending.fallbacks[fallback_count] = index
        ascii_count += is_ascii & (not is_fallback)
        other_count += not (is_ascii | is_fallback)
        fallback_count += is_fallback
    batch.text[0] = SEPARATOR
    ascii_size = _append_segments(batch, pending, text, batch.pending_indexes[:ascii_count], 1)
    size = _append_segments(batch, pending, text, batch.non_ascii[:other_count], ascii_size)
    copy_span(batch.non_ascii[:other_count], batch.pending_indexes[ascii_count:])
    return ascii_count + other_count, fallback_count, ascii_size, size


@inline_function
def list_chars(batch: MissBatch, size: int) -> int:
    """Fills `char_starts`, followed by `size`. Returns the number of characters."""
    count = 0
    for base in range(0, size, 64):
        starts = to_bit_mask((load_vector(batch.text, base, 64) & 0xC0) != 0x80)
        count = append_positions(batch.char_starts, count, starts, base, size)
    batch.char_starts[count] = size
    return count


@inline_function
def look_up_chars(batch: MissBatch, table: I64, first: int, end: int) -> None:
    """Decodes characters `first` to `end` from UTF-8, and fills `char_entries` from `table`."""
    for position in range(batch.char_starts[first], batch.char_starts[end], 16):
        lead = cast_lanes(load_vector(batch.text, position, 16), 32)
        second = cast_lanes(load_vector(batch.text, position + 1, 16), 32) & 0x3F
        third = cast_lanes(load_vector(batch.text, position + 2, 16), 32) & 0x3F
        two_bytes, four_bytes = ((lead & 0x1F) << 6) | second, (lead & 0x0F) + FOUR_BYTE_LEADS
        long_codes = select_lanes(lead < 0xF0, ((two_bytes << 6) & 0xFFFF) | third, four_bytes)
        codes = select_lanes(lead < 0xE0, select_lanes(lead < 0x80, lead, two_bytes), long_codes)
        store_vector(batch.char_codes, position, codes)
    for index in range(first, end):
        batch.char_entries[index] = table[batch.char_codes[batch.char_starts[index]]]


@inline_function
def list_marked(batch: MissBatch, symbol_count: int, mark: int, indexes: I32) -> int:
    """Writes the symbols that have `mark` to `indexes`, and returns their number."""
    count = 0
    for base in range(0, symbol_count, 64):
        mask = to_bit_mask((load_vector(batch.marks, base, 64) & mark) != 0)
        count = append_positions(indexes, count, mask, base, symbol_count)
    return count


@inline_function
def mark_fallbacks(batch: MissBatch, symbol_count: int, segment_count: int, marks: int) -> None:
    """Fills `needs_fallback` from `marks`. A separator's mark applies to the previous segment."""
    for segment in range(0, segment_count, 64):
        vectors.store_zeros(batch.needs_fallback, segment, 64)
    count, segment = list_marked(batch, symbol_count, marks, batch.indexes), 0
    if count:
        list_marked(batch, symbol_count, IS_SEPARATOR, batch.separators)
    for index in range(count):
        while batch.separators[segment + 1] < batch.indexes[index]:
            segment += 1
        batch.needs_fallback[segment] = 1


@inline_function
def mark_added_tokens(token_filter: AddedTokenFilter, batch: MissBatch, size: int) -> None:
    """Sets `needs_fallback` for the segments that may contain an added token."""
    count, segment, contexts = 0, -1, token_filter.context_filter
    for position in range(size - 1):
        batch.indexes[count] = position
        count += token_filter.byte_pairs[load_byte_pair(batch.text, position)]
    for index in range(count):
        position = batch.indexes[index]
        if batch.text[position] == SEPARATOR:
            segment += 1
        else:
            is_match = batched.may_contain_context(contexts, batch.text, position + 1)
            batch.needs_fallback[segment] |= is_match


@inline_function
def _write_offsets(
    pipeline: Pipeline, batch: MissBatch, pending: PendingSegments, first: int, last: int, unit: int
) -> tuple[int, int]:
    """Writes spans and word ids between two separators. Returns the segment's units and words."""
    used_count, (ids, spans, word_ids) = pending.counters[USED_TOKEN_COUNT], pending.tokens
    byte_starts, char_counts, indexes = batch.byte_starts, batch.char_counts, batch.indexes
    origin = stop = byte_starts[indexes[first]] + 1
    chars_before, word_id = char_counts[origin - 1], -1
    for token in range(first + 1, last):
        start, stop = byte_starts[indexes[token]], byte_starts[indexes[token + 1]]
        target = used_count + token
        word_id += (batch.marks[indexes[token]] & batched.STARTS_PRE_TOKEN) != 0
        word_ids[target] = word_id
        spans[2 * target] = char_counts[start] - 1 - chars_before
        spans[2 * target + 1] = char_counts[max(stop - 1, start)] - chars_before
        if len(pipeline.trim_counts):
            trim_span(pipeline, spans, target, pipeline.trim_counts[ids[target]], False)
        if unit == BYTES:  # UTF16 equals CHARS here: characters above U+FFFF are fallbacks.
            for side in range(2 * target, 2 * target + 2):
                spans[side] = batch.char_starts[chars_before + spans[side]] - origin
    return stop - origin if unit == BYTES else char_counts[stop - 1] - chars_before, word_id + 1


@inline_function
def store_results(
    pipeline: Pipeline,
    batch: MissBatch,
    pending: PendingSegments,
    token_count: int,
    fallback_count: int,
    unit: int,
) -> int:
    """Stores each segment's result or appends it to `fallbacks`. Returns the new `fallback_count`.

    `batch.indexes` lists the first symbol of each token, and `pending.tokens` must have their ids.
    A separator counts as a token.
    """
    separator_count = char_count = 0
    for token in range(token_count):
        batch.separators[separator_count] = token
        separator_count += (batch.marks[batch.indexes[token]] & IS_SEPARATOR) != 0
    if unit != NO_OFFSETS:
        for position in range(batch.byte_starts[batch.indexes[token_count - 1]] + 1):
            char_count += not is_continuation(batch.text[position])
            batch.char_counts[position] = char_count
    used_count = pending.counters[USED_TOKEN_COUNT]
    for segment in range(separator_count - 1):
        index = pending.fallbacks[fallback_count] = batch.pending_indexes[segment]
        fallback_count += batch.needs_fallback[segment]
        first, last, counts = batch.separators[segment], batch.separators[segment + 1], (0, 0)
        if unit != NO_OFFSETS and not batch.needs_fallback[segment]:
            counts = _write_offsets(pipeline, batch, pending, first, last, unit)
        block.store_result(pending, index, used_count + first + 1, (last - first - 1, *counts))
    pending.counters[USED_TOKEN_COUNT] = used_count + token_count
    return fallback_count
