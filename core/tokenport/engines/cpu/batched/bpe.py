"""BPE for a `MissBatch`, with the merge rule and the tables of `kernels.models.merging`.

A run is a sequence of symbols that no merge crosses. Merged alone, a run waits for memory at each
merge and mispredicts its loops. Runs are independent, so each round here merges one pair of every
run: the waits overlap, and no branch depends on a run.
"""

from tokenport.engines.cpu.batched import miss_batch
from tokenport.engines.cpu.batched.miss_batch import PAIR_LOOKUP_LENGTH, MissBatch, list_marked
from tokenport.engines.cpu.block import USED_TOKEN_COUNT, PendingSegments, append_positions
from tokenport.jit import I32, I64, U8, inline_function, intrinsics, kernel, vectors
from tokenport.jit.blocks import find_block_minima
from tokenport.jit.intrinsics import count_trailing_zeros, load_word, select_branchless
from tokenport.jit.struct_ref import StructRef
from tokenport.jit.vectors import Vector, load_vector, make_lane_indexes, min_lanes, store_vector
from tokenport.kernels import batched
from tokenport.kernels.batched import CLASS_SHIFT, MAX_RUN_LENGTH, NO_PAIR, BatchedBpeTables
from tokenport.kernels.lookups import CODE_BITS, CODE_MASK
from tokenport.kernels.models.bpe import hash_pair
from tokenport.kernels.models.bpe_symbols import BYTE_AFTER, BYTE_BEFORE, SYMBOL_MASK, TOP_SHIFT
from tokenport.kernels.segment import OFFSET_UNIT_MASK
from tokenport.kernels.tables import BpeTables, Pipeline

# A run is its first symbol's index, above a mask of the symbols that are not yet merged away.
_START_SHIFT, _ALIVE_MASK = MAX_RUN_LENGTH, (1 << MAX_RUN_LENGTH) - 1
# A pair lookup: its index in `BpeTables.pairs`, its right symbol, and its index in `pair_ranks`.
_PAIR_INDEX, _RIGHT_SYMBOL, _RANK_INDEX = range(PAIR_LOOKUP_LENGTH)
_CONTINUATION_MARKS = (batched.ALIVE << 8) | (batched.ALIVE << 16)


@inline_function
def _prefetch_pair(
    bpe: BpeTables, batch: MissBatch, index: int, left: int, right: int, rank_index: int
) -> None:
    """Starts lookup `index`, for the symbols `left` and `right`. Symbol 0 pairs with nothing."""
    row, lookup = left >> CODE_BITS, batch.pair_lookups[PAIR_LOOKUP_LENGTH * index :]
    # Most long tokens start no pair. They read entry 0, which is cached and matches nothing.
    lookup[_PAIR_INDEX] = pair_index = select_branchless(row != 0, row + (right & CODE_MASK), 0)
    lookup[_RIGHT_SYMBOL], lookup[_RANK_INDEX] = right & CODE_MASK, rank_index
    intrinsics.prefetch(bpe.pairs, pair_index)


@inline_function
def _read_pair_ranks(bpe: BpeTables, batch: MissBatch, lookup_count: int) -> None:
    """Completes the lookups. A rank is the merged symbol above POSITION_BITS, or NO_PAIR."""
    for index in range(lookup_count):
        lookup = batch.pair_lookups[PAIR_LOOKUP_LENGTH * index :]
        entry = bpe.pairs[lookup[_PAIR_INDEX]]
        is_pair = ((entry >> TOP_SHIFT) & CODE_MASK) == lookup[_RIGHT_SYMBOL]
        rank = select_branchless(is_pair, (entry & CODE_MASK) << batched.POSITION_BITS, NO_PAIR)
        batch.pair_ranks[lookup[_RANK_INDEX]] = rank


@inline_function
def _read_byte(tables: BatchedBpeTables, batch: MissBatch, position: int, state: int) -> int:
    pair = intrinsics.load_byte_pair(batch.text, position)
    entry = tables.bytes[pair & 0xFF]
    transition = state + (entry >> CLASS_SHIFT)
    batch.symbols[position], batch.marks[position] = entry & SYMBOL_MASK, tables.marks[transition]
    batch.pair_ranks[position] = tables.byte_pairs[pair]
    return int(tables.transitions[transition])


@inline_function
def _read_ascii(tables: BatchedBpeTables, batch: MissBatch, size: int) -> None:
    """Writes a symbol, its marks and its pair's rank for each of the first `size` bytes."""
    for position in range(0, size, 16):
        store_vector(batch.byte_starts, position, make_lane_indexes(16, 32) + position)
    # Each transition waits for the previous one, so the two halves of the text are interleaved.
    middle, first_state, second_state = size >> 1, 0, 0
    while middle and batch.text[middle - 1] != batched.SEPARATOR:
        middle -= 1
    for position in range(middle):
        first_state = _read_byte(tables, batch, position, first_state)
        second_state = _read_byte(tables, batch, middle + position, second_state)
    for position in range(2 * middle, size):
        second_state = _read_byte(tables, batch, position, second_state)


@inline_function
def _read_chars(
    tables: BatchedBpeTables, bpe: BpeTables, batch: MissBatch, first: int, end: int
) -> int:
    """Appends the symbols and marks of characters `first` to `end`. Returns the symbol count.

    A character is one symbol if it is a token and has no merge conflict, else one for each byte.
    """
    miss_batch.look_up_chars(batch, tables.chars, first, end)
    text, state = batch.text, 0
    for index in range(first, end):  # This replaces each entry's class by its marks.
        start, entry = batch.char_starts[index], batch.char_entries[index]
        conflict_row = (entry >> batched.CONFLICTS_SHIFT) & batched.CONFLICT_ROW_MASK
        conflicts = bpe.merge_conflicts[conflict_row << 8 :]
        before, after = text[start - 1], text[batch.char_starts[index + 1]]
        conflict = (conflicts[before] & BYTE_BEFORE) | (conflicts[after] & BYTE_AFTER)
        transition = state + (entry >> CLASS_SHIFT)
        symbol = select_branchless(conflict != 0, 0, entry & SYMBOL_MASK)
        batch.char_entries[index] = symbol | (tables.marks[transition] << CLASS_SHIFT)
        state = tables.transitions[transition]
    count = stop = first
    for index in range(first, end):
        start, stop, entry = stop, batch.char_starts[index + 1], batch.char_entries[index]
        symbol, lead_symbol = entry & SYMBOL_MASK, tables.bytes[text[start]] & SYMBOL_MASK
        batch.symbols[count] = select_branchless(symbol != 0, symbol, lead_symbol)
        batch.symbols[count + 1] = tables.bytes[text[start + 1]]
        batch.symbols[count + 2] = tables.bytes[text[start + 2]]
        intrinsics.store_word(batch.marks, count, (entry >> CLASS_SHIFT) | _CONTINUATION_MARKS)
        store_vector(batch.byte_starts, count, make_lane_indexes(4, 32) + start)
        count += select_branchless(symbol != 0, 1, stop - start)
    return count


@inline_function
def _rank_pairs(bpe: BpeTables, batch: MissBatch, first: int, end: int) -> None:
    """Fills `pair_ranks`, and splits runs where no token spans two symbols, to keep them short."""
    left = 0
    for index in range(first, end):
        right = batch.symbols[index]
        bit = hash_pair(left & CODE_MASK, right & CODE_MASK, len(bpe.pair_filter))
        may_merge = ((bpe.pair_filter[bit >> 3] >> (bit & 7)) & 1) != 0
        left = select_branchless(may_merge, left, 0)
        _prefetch_pair(bpe, batch, index - first, left, right, index - 1)
        batch.marks[index] |= select_branchless(may_merge, 0, batched.STARTS_RUN)
        left = right
    _read_pair_ranks(bpe, batch, end - first)


@inline_function
def _mark_late_starts(batch: MissBatch, symbol_count: int) -> None:
    """Marks the pre-token starts that the automaton recognized one symbol late."""
    batch.marks[symbol_count] = 0
    for index in range(0, symbol_count, 64):
        marks = load_vector(batch.marks, index, 64)
        next_marks = load_vector(batch.marks, index + 1, 64)
        is_start = (next_marks & batched.PREVIOUS_STARTS_PRE_TOKEN) != 0
        start_marks = marks | (batched.STARTS_PRE_TOKEN | batched.STARTS_RUN)
        store_vector(batch.marks, index, vectors.select_lanes(is_start, start_marks, marks))


@inline_function
def _list_ranges(batch: MissBatch, symbol_count: int, mark: int) -> int:
    """Counts the ranges that start with `mark`, for `_get_range`. They exclude the separators."""
    count = 0
    for base in range(0, symbol_count, 64):
        marks = load_vector(batch.marks, base, 64) & (mark | batched.IS_SEPARATOR)
        mask = vectors.to_bit_mask(marks == mark)
        count = append_positions(batch.indexes, count, mask, base, symbol_count)
    batch.indexes[count] = symbol_count
    return count


@inline_function
def _get_range(batch: MissBatch, index: int) -> tuple[int, int]:
    stop = batch.indexes[index + 1]
    return batch.indexes[index], stop - ((batch.marks[stop - 1] & batched.IS_SEPARATOR) != 0)


@inline_function
def _mark_unmerged_words(word_filter: I64, batch: MissBatch, symbol_count: int) -> None:
    """Marks as a fallback each pre-token that may be one token regardless of the merges."""
    for index in range(_list_ranges(batch, symbol_count, batched.STARTS_PRE_TOKEN)):
        first, end = _get_range(batch, index)
        start, stop = batch.byte_starts[first], batch.byte_starts[end]
        mask = -1 if stop - start >= 8 else ~(-1 << (8 * (stop - start)))
        head, tail = load_word(batch.text, start), load_word(batch.text, max(stop - 8, start))
        if batched.may_contain_word(word_filter, head & mask, tail & mask):
            batch.marks[first] |= batched.NEEDS_FALLBACK


@inline_function
def _list_runs(batch: MissBatch, symbol_count: int) -> int:
    """Fills `runs` with those of two or more symbols, and counts them. Long runs are fallbacks."""
    count = 0
    for index in range(_list_ranges(batch, symbol_count, batched.STARTS_RUN)):
        start, stop = _get_range(batch, index)
        if stop - start > MAX_RUN_LENGTH:
            batch.marks[start] |= batched.NEEDS_FALLBACK
            continue
        batch.runs[count] = (start << _START_SHIFT) | ((1 << (stop - start)) - 1)
        count += stop - start > 1
    return count


@inline_function
def _load_keys(lane_keys: I32, ranks: I32, pair_count: int) -> Vector:
    """Eight keys, one of which is the lowest among the first 16 of `pair_count` pairs."""
    positions = lane_keys[16 * pair_count :]
    low = load_vector(ranks, 0, 8) | load_vector(positions, 0, 8)
    return min_lanes(low, load_vector(ranks, 8, 8) | load_vector(positions, 8, 8))


@inline_function
def _select_pairs(lane_keys: I32, batch: MissBatch, run_count: int) -> int:
    """Finds each run's lowest rank, the leftmost on a tie. Fills and counts `active_runs`."""
    count = 0
    for base in range(0, run_count, 64):
        runs, mask = batch.runs[base:run_count][:64], 0
        for index in range(len(runs)):
            ranks = batch.pair_ranks[runs[index] >> _START_SHIFT :]
            pair_count = intrinsics.find_highest_bit(runs[index] & _ALIVE_MASK)
            keys, first = _load_keys(lane_keys, ranks, pair_count), 16
            while first < pair_count:
                next_keys = _load_keys(lane_keys, ranks[first:], pair_count - first)
                keys, first = min_lanes(keys, next_keys + first), first + 16
            store_vector(batch.lane_minima, 8 * index, keys)
        for index in range(0, len(runs), 8):
            keys = find_block_minima(batch.lane_minima[8 * index :])
            store_vector(batch.best_pairs, base + index, keys)
            mask |= vectors.to_bit_mask(keys < NO_PAIR) << index
        count = append_positions(batch.active_runs, count, mask, base, run_count)
    return count


@inline_function
def _merge_pair(bpe: BpeTables, batch: MissBatch, index: int) -> None:
    """Moves active run `index` to `runs[index]`, merges its best pair, and starts two lookups."""
    source = batch.active_runs[index]
    run, left = batch.runs[source], batch.best_pairs[source] & ((1 << batched.POSITION_BITS) - 1)
    start = run >> _START_SHIFT
    symbols = batch.symbols[start:]
    alive_before, alive_after = run & ((1 << left) - 1), run & _ALIVE_MASK & (-2 << left)
    right = count_trailing_zeros(alive_after)
    alive_after &= alive_after - 1
    merged = bpe.pairs[(symbols[left] >> CODE_BITS) + (symbols[right] & CODE_MASK)] & SYMBOL_MASK
    symbols[left], symbols[right], batch.runs[index] = merged, 0, run ^ (1 << right)
    # At a run's edge, the removed symbol replaces the missing neighbour, which saves a branch.
    before = select_branchless(alive_before != 0, intrinsics.find_highest_bit(alive_before), right)
    after = select_branchless(alive_after != 0, count_trailing_zeros(alive_after), right)
    _prefetch_pair(bpe, batch, 2 * index, symbols[before], merged, start + before)
    merged = select_branchless(alive_after != 0, merged, 0)
    _prefetch_pair(bpe, batch, 2 * index + 1, merged, symbols[after], start + left)
    batch.marks[start + right], batch.pair_ranks[start + right] = 0, NO_PAIR


@kernel
def encode_batched_bpe(
    pipeline_ref: StructRef[Pipeline],
    tables_ref: StructRef[BatchedBpeTables],
    pending_ref: StructRef[PendingSegments],
    batch_ref: StructRef[MissBatch],
    text: U8,
    misses: I32,
    fallback_count: int,
    flags: int,
    may_have_added_token: bool,
) -> int:
    """Encodes the pending entries `misses` and stores their results, equal to `encode_segment`'s.

    Appends those that it cannot encode to `pending.fallbacks`. Returns the new `fallback_count`.
    """
    pipeline, tables, pending = pipeline_ref.value, tables_ref.value, pending_ref.value
    batch, bpe = batch_ref.value, pipeline.model.bpe
    counts = miss_batch.concatenate_misses(batch, pending, text, misses, fallback_count, flags)
    segment_count, fallback_count, ascii_size, size = counts
    _read_ascii(tables, batch, ascii_size)
    symbol_count = _read_chars(tables, bpe, batch, ascii_size, miss_batch.list_chars(batch, size))
    _rank_pairs(bpe, batch, ascii_size, symbol_count)
    _mark_late_starts(batch, symbol_count)
    if len(bpe.word_trie):
        _mark_unmerged_words(bpe.word_filter, batch, symbol_count)
    run_count = _list_runs(batch, symbol_count)
    miss_batch.mark_fallbacks(batch, symbol_count, segment_count, batched.NEEDS_FALLBACK)
    if may_have_added_token:
        miss_batch.mark_added_tokens(tables.added_token_filter, batch, size)
    while run_count:
        run_count = _select_pairs(tables.lane_keys, batch, run_count)
        for index in range(run_count):
            _merge_pair(bpe, batch, index)
        _read_pair_ranks(bpe, batch, 2 * run_count)

    token_count = list_marked(batch, symbol_count, batched.ALIVE, batch.indexes)
    ids, is_id = pending.tokens.ids[pending.counters[USED_TOKEN_COUNT] :], bpe.has_sequential_ids
    for index in range(token_count):
        symbol_id = batch.symbols[batch.indexes[index]] & CODE_MASK
        ids[index] = symbol_id - 1 if is_id else (bpe.symbols[symbol_id] >> TOP_SHIFT) & CODE_MASK
    unit = flags & OFFSET_UNIT_MASK
    return miss_batch.store_results(pipeline, batch, pending, token_count, fallback_count, unit)
