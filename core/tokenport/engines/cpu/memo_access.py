"""The CPU's passes over the memo, whose layout and write protocol are in `kernels.memo`.

`probe_segments` looks up a block's segments of up to 15 bytes, by the first half of their keys. The
others, and those that it does not resolve, are pending: `look_up_pending` finds some in the memo,
and `insert_entries` adds the rest once encoded.
Without offsets, a segment too long for a key is stored too: its key is a hash, and its text is
spilled before its tokens so that a reader can compare it.
"""

from tokenport.engines.cpu import block as blocks
from tokenport.engines.cpu.block import USED_TOKEN_COUNT, PendingSegments, TextBlock, store_result
from tokenport.jit import I32, U8, inline_function, intrinsics, rows, vectors
from tokenport.jit.blocks import (
    BLOCK_BYTES,
    Block,
    are_blocks_equal,
    hash_block,
    hash_eight_blocks,
    load_block,
    store_block,
)
from tokenport.jit.intrinsics import fence_acquire, fence_release, load_atomic, store_atomic
from tokenport.jit.rows import ROW_BYTES, ROW_COUNT
from tokenport.jit.vectors import Vector, bitcast_vector, load_vector, store_vector
from tokenport.kernels import memo as memos
from tokenport.kernels.buffers import Tokens, slice_tokens
from tokenport.kernels.lookups import LOW_HALF
from tokenport.kernels.memo import BLOCK_INTS, HEADER_OFFSET, MAX_KEY_BYTES, TOKENS_OFFSET, Memo

PENDING = 1 << (memos.EPOCH_SHIFT - 1)  # No slot's header has this bit.
_IS_CANDIDATE = 1 << memos.UNITS_SHIFT  # With PENDING: the slot has no readable inline tokens.
DUPLICATE_TABLE_LENGTH = 1 << 12
MAX_PENDING_HIT_TOKENS = 1 << 16  # The batched kernels need the rest of `pending.tokens`.
_MAX_LONG_SEGMENT_BYTES, _IS_LONG = 4 * BLOCK_BYTES, 0x10
# The probe prefetches this many slots before it reads the previous ones. A load takes up to 200 ns.
_PROBE_LENGTH, _RING_MASK, _INSERT_GROUP_LENGTH = 64, 127, 128
# Epochs must never wrap around. They last five years at the highest write rate.
_MAX_EPOCH = (memos.IS_SPILLED >> memos.EPOCH_SHIFT) - (1 << 20)


@inline_function
def _load_header_limit(memo: Memo) -> int:
    """A header at or above the result is spilled, or belongs to a write that has not ended."""
    epoch = load_atomic(memo.state, memos.WRITE_EPOCH)
    fence_acquire()
    return int((epoch << memos.EPOCH_SHIFT) | PENDING)


@inline_function
def _scale_to_slots(memo: Memo, hashes: Vector) -> Vector:
    pairs = bitcast_vector(hashes, 64)  # Widening the lanes would need slower shuffles.
    odd_slots = memos.scale_to_slot(memo, pairs >> 32) << 32
    return bitcast_vector(memos.scale_to_slot(memo, pairs & LOW_HALF) | odd_slots, 32)


@inline_function
def _build_keys(memo: Memo, block: TextBlock, text: U8, first: int, flags: int) -> None:
    """A segment of ROW_BYTES or more gets the key of an empty one, which no slot has."""
    starts, ring_index = block.boundaries[first:], first & _RING_MASK
    lengths = load_vector(starts, 1, ROW_COUNT) - load_vector(starts, 0, ROW_COUNT)
    lengths = vectors.select_lanes(lengths < ROW_BYTES, lengths, 0)
    texts = rows.gather_rows(text, starts)
    keys = rows.truncate_rows(texts, lengths, (texts & 0) | ~flags)
    store_vector(block.keys, 4 * ring_index, keys)
    store_vector(block.slot_indexes, ring_index, _scale_to_slots(memo, rows.hash_rows(keys)))


@inline_function
def _copy_hits(memo: Memo, block: TextBlock, first: int, limit: int, count: int) -> tuple[int, int]:
    """Appends the tokens of eight slots to `hits`. Returns the new `count`, and the mismatches."""
    slots = block.slot_indexes[first & _RING_MASK :]
    keys = bitcast_vector(load_vector(block.keys, 4 * (first & _RING_MASK), 32), 8)
    mismatches = vectors.to_bit_mask(rows.or_rows(rows.gather_rows(memo.slots, slots) ^ keys) != 0)
    for offset in range(ROW_COUNT):
        slot = slots[offset]
        tokens = load_block(memo.slots, slot + TOKENS_OFFSET)
        fence_acquire()
        header = min(load_atomic(memo.slots, slot + HEADER_OFFSET), limit + _IS_CANDIDATE)
        store_block(block.hits, count, tokens)
        block.hit_starts[first + offset], block.headers[first + offset] = count, header
        count += header & memos.TOKEN_COUNT_MASK
    return count, mismatches


@inline_function
def probe_segments(memo: Memo, block: TextBlock, text: U8, segment_count: int, flags: int) -> None:
    """Fills `mismatch_masks`, `headers`, `hit_starts` and `hits`. No branch depends on the text."""
    vectors.store_zeros(block.boundaries, segment_count + 1, 16)  # These pad the last eight.
    header_limit, token_count, end = _load_header_limit(memo), 0, segment_count + 1
    for first in range(0, end + _PROBE_LENGTH, _PROBE_LENGTH):
        for index in range(first, min(first + _PROBE_LENGTH, end), ROW_COUNT):
            _build_keys(memo, block, text, index, flags)
        for index in range(first, min(first + _PROBE_LENGTH, end), ROW_COUNT):
            for offset in range(ROW_COUNT):
                intrinsics.prefetch(memo.slots, block.slot_indexes[(index & _RING_MASK) + offset])
        previous, mask = max(first - _PROBE_LENGTH, 0), 0
        for index in range(previous, min(first, end), ROW_COUNT):
            token_count, mismatches = _copy_hits(memo, block, index, header_limit, token_count)
            mask |= mismatches << (index - previous)
        block.mismatch_masks[previous // _PROBE_LENGTH] = mask


@inline_function
def _count_spilled_blocks(segment_bytes: int) -> int:
    return (segment_bytes + BLOCK_BYTES - 1) // BLOCK_BYTES if segment_bytes > MAX_KEY_BYTES else 0


@inline_function
def _load_segment_block(segment: U8, index: int) -> Block:
    """The last block overlaps the previous one, so as to end with `segment`."""
    block: Block = load_block(segment, min(BLOCK_BYTES * index, len(segment) - BLOCK_BYTES))
    return block


@inline_function
def _build_long_key(segment: U8, flags: int) -> Block:
    first = hash_block(load_block(segment, 0))
    last = hash_block(load_block(segment, len(segment) - BLOCK_BYTES))
    return first, last, 0, (~(flags | _IS_LONG) << 56) | len(segment)


@inline_function
def list_pending(
    memo: Memo, block: TextBlock, pending: PendingSegments, text: U8, segment_count: int, flags: int
) -> tuple[int, int]:
    """Lists the mismatches and PENDING segments. Returns their number, and the candidates'."""
    count = candidate_count = 0
    for first in range(0, segment_count, _PROBE_LENGTH):
        mask = vectors.to_bit_mask((load_vector(block.headers, first, 64) & PENDING) != 0)
        mask |= block.mismatch_masks[first // _PROBE_LENGTH]
        count = blocks.append_positions(pending.segment_indexes, count, mask, first, segment_count)
    for index in range(count):
        segment_index = pending.segment_indexes[index]
        start, stop = block.boundaries[segment_index], block.boundaries[segment_index + 1]
        header = block.headers[segment_index]
        marks = intrinsics.select_branchless((header & PENDING) != 0, header, 0)
        segment_flags = flags | (marks & memos.TOKEN_COUNT_MASK)
        key = memos.build_key(memo, text, start, stop - start, segment_flags)
        if stop - start > MAX_KEY_BYTES:
            key = _build_long_key(text[start:stop], segment_flags)
        store_block(pending.keys, 4 * index, key)
        pending.starts[index], pending.stops[index] = start, stop
        pending.encode_flags[index], pending.candidates[candidate_count] = segment_flags, index
        candidate_count += (marks != 0) | (stop - start >= ROW_BYTES)
    for first in range(0, count, 8):
        slots = _scale_to_slots(memo, hash_eight_blocks(pending.keys[4 * first :]))
        store_vector(pending.slot_indexes, first, slots)
        store_vector(pending.originals, first, vectors.make_lane_indexes(8, 32) + first)
        store_vector(pending.token_counts, first, slots | memos.ABSENT)
    return count, candidate_count


@inline_function
def _prefetch_slots(memo: Memo, pending: PendingSegments, indexes: I32) -> None:
    for list_index in range(len(indexes)):
        intrinsics.prefetch(memo.slots, pending.slot_indexes[indexes[list_index]])


@inline_function
def _read_slot(
    memo: Memo, pending: PendingSegments, index: int, text: U8, limit: int, out: Tokens, start: int
) -> int:
    """Copies to `out[start:]` the tokens of the slot that had the key of pending entry `index`.

    Returns their number, or 0 without a result if they were overwritten or are another segment's.
    """
    slot = pending.slot_indexes[index]
    inline_tokens = load_block(memo.slots, slot + TOKENS_OFFSET)
    spill_total = load_atomic(memo.slots, slot + memos.SPILL_TOTAL_OFFSET)
    spill_index = memo.slots[slot + memos.SPILL_INDEX_OFFSET]
    fence_acquire()
    header = load_atomic(memo.slots, slot + HEADER_OFFSET)
    if (header & ~memos.IS_SPILLED) >= limit:
        return 0
    count, unit_count, word_count = memos.unpack_header(header)
    store_block(out.ids, start, inline_tokens)
    if header & memos.IS_SPILLED:
        segment, is_equal = text[pending.starts[index] : pending.stops[index]], True
        for block_index in range(_count_spilled_blocks(len(segment))):
            spilled = load_block(memo.spill, spill_index)
            is_equal &= are_blocks_equal(spilled, _load_segment_block(segment, block_index))
            spill_index += BLOCK_INTS
        for offset in range(0, count, 16):
            store_vector(out.ids, start + offset, load_vector(memo.spill, spill_index + offset, 16))
        fence_acquire()
        if not (is_equal and memos.is_spill_valid(memo, spill_total)):
            return 0
    if len(out.spans):
        memos.unpack_tokens(out.ids[start : start + count], out, start, 0, 0)
    store_result(pending, index, start, (count, unit_count, word_count))
    return count


@inline_function
def look_up_pending(
    memo: Memo, pending: PendingSegments, text: U8, count: int, out: Tokens
) -> None:
    """Copies the hits among `count` candidates to `out`. Other entries' counts stay ABSENT."""
    _prefetch_slots(memo, pending, pending.candidates[:count])
    header_limit, used_count = _load_header_limit(memo), 0
    for candidate in range(count):
        index = pending.candidates[candidate]
        key, slot = load_block(pending.keys, 4 * index), pending.slot_indexes[index]
        if memos.contains_key(memo, slot, key) and used_count < MAX_PENDING_HIT_TOKENS:
            used_count += _read_slot(memo, pending, index, text, header_limit, out, used_count)
    pending.counters[USED_TOKEN_COUNT] = used_count


@inline_function
def list_misses(pending: PendingSegments, count: int) -> tuple[int, int]:
    """Fills `misses` from `count` entries. Returns their number without duplicates, and with."""
    total = miss_count = 0
    for index in range(count):
        pending.misses[total] = index
        total += pending.token_counts[index] == memos.ABSENT
    for miss_index in range(total):
        index = pending.misses[miss_index]
        key, slot = load_block(pending.keys, 4 * index), pending.slot_indexes[index]
        bucket = (slot // memos.SLOT_INTS) & (DUPLICATE_TABLE_LENGTH - 1)
        # A value left by a previous block is harmless: it must be below `index` and have `key`.
        last = min(pending.last_by_hash[bucket], index)
        is_duplicate = are_blocks_equal(load_block(pending.keys, 4 * last), key) & (last < index)
        is_duplicate &= pending.stops[index] - pending.starts[index] <= MAX_KEY_BYTES
        original = intrinsics.select_branchless(is_duplicate, pending.originals[last], index)
        pending.last_by_hash[bucket] = pending.originals[index] = original
        pending.misses[miss_count] = index
        miss_count += not is_duplicate
    return miss_count, total


@inline_function
def _pack_tokens(tokens: Tokens, packed: I32) -> bool:
    """False if a word has no token: the memo's format has one bit for the word id's increment."""
    word_id = increments = 0
    for index in range(len(tokens.ids)):
        start, stop = tokens.spans[2 * index], tokens.spans[2 * index + 1]
        increment, word_id = tokens.word_ids[index] - word_id, tokens.word_ids[index]
        span = (start << memos.START_SHIFT) | (stop << memos.STOP_SHIFT)
        packed[index] = tokens.ids[index] | span | (increment << memos.NEXT_WORD_SHIFT)
        increments |= increment
    return increments <= 1


@inline_function
def _spill_entry(memo: Memo, segment: U8, tokens: I32, count: int) -> tuple[int, int]:
    """Appends an entry to the spill ring. Returns the previous SPILL_TOTAL, and its index."""
    total, block_count = memo.state[memos.SPILL_TOTAL], _count_spilled_blocks(len(segment))
    start = total % (len(memo.spill) - memos.SPILL_PADDING)
    length = BLOCK_INTS * block_count + ((count + BLOCK_INTS - 1) & -BLOCK_INTS)
    store_atomic(memo.state, memos.SPILL_TOTAL, total + length)
    fence_release()
    for index in range(block_count):
        store_block(memo.spill, start + BLOCK_INTS * index, _load_segment_block(segment, index))
    for index in range(0, count, BLOCK_INTS):
        store_block(memo.spill, start + BLOCK_INTS * block_count + index, load_block(tokens, index))
    return total, start


@inline_function
def insert_entries(
    memo: Memo, pending: PendingSegments, text: U8, miss_count: int, source: Tokens, packed: I32
) -> None:
    """Stores the misses, whose tokens are in `source`. Each evicts the entry in its slot.

    Does nothing while another thread is writing: a frequent segment will be missed again.
    """
    state, is_disabled = memo.state, len(memo.spill) == memos.SPILL_PADDING
    is_disabled = is_disabled or load_atomic(state, memos.WRITE_EPOCH) >= _MAX_EPOCH
    if is_disabled or intrinsics.atomic_or(state, memos.WRITER_COUNT, 1):
        return
    fence_acquire()
    epoch, with_offsets = state[memos.WRITE_EPOCH] + 1, len(source.spans) > 0
    max_bytes = MAX_KEY_BYTES if with_offsets else _MAX_LONG_SEGMENT_BYTES
    for miss_index in range(miss_count):
        if miss_index % _INSERT_GROUP_LENGTH == 0:
            _prefetch_slots(
                memo, pending, pending.misses[miss_index:miss_count][:_INSERT_GROUP_LENGTH]
            )
        index = pending.misses[miss_index]
        start, count = pending.token_starts[index], pending.token_counts[index]
        segment, tokens = text[pending.starts[index] : pending.stops[index]], source.ids[start:]
        if count > memos.TOKEN_COUNT_MASK or len(segment) > max_bytes:
            continue
        header, slot = (epoch << memos.EPOCH_SHIFT) | count, pending.slot_indexes[index]
        if with_offsets:
            unit_count, word_count = pending.unit_counts[index], pending.word_counts[index]
            unpacked, tokens = slice_tokens(source, start, start + count), packed
            if word_count > memos.LENGTH_MASK or not _pack_tokens(unpacked, packed):
                continue
            header |= (unit_count << memos.UNITS_SHIFT) | (word_count << memos.WORDS_SHIFT)
        first, second, third, _ = load_block(tokens, 0)
        if count > memos.MAX_INLINE_TOKENS or len(segment) > MAX_KEY_BYTES:
            first, second = _spill_entry(memo, segment, tokens, count)
            header |= memos.IS_SPILLED
        store_atomic(memo.slots, slot + HEADER_OFFSET, header)
        fence_release()
        store_block(memo.slots, slot, load_block(pending.keys, 4 * index))
        store_block(memo.slots, slot + TOKENS_OFFSET, (first, second, third, header))
    fence_release()
    store_atomic(state, memos.WRITE_EPOCH, epoch)
    fence_release()
    store_atomic(state, memos.WRITER_COUNT, 0)
