"""The state of a text block: up to 64 KiB of text that goes through all passes together."""

from typing import NamedTuple

from tokenport.jit import I32, I64, U8, inline_function
from tokenport.jit.shuffles import append_bit_positions
from tokenport.kernels.buffers import Tokens
from tokenport.kernels.memo import MAX_INLINE_TOKENS

TEXT_BLOCK_BYTES = 1 << 16
# Tokens and lists are written in whole vectors, so their arrays need padding at the end.
TOKEN_PADDING, LIST_CAPACITY = 32, TEXT_BLOCK_BYTES + 192
LISTS_LENGTH, MASK_COUNT = (10 + MAX_INLINE_TOKENS) * LIST_CAPACITY, LIST_CAPACITY // 64
ROUND_TOKEN_COUNT = 1 << 18  # A round ends when one thread has this many ids: a few milliseconds.
# Kernel statuses. After a *_FULL one, the caller enlarges that buffer and resumes.
DONE, SCRATCH_FULL, PENDING_TOKENS_FULL, OUTPUT_FULL = range(4)
# Indexes in `TextBlock.progress`, from which a kernel resumes. Units (of offsets) and words are
# counted from the current text's start. Most blocks have no added token, and skip all searches.
TEXT_INDEX, POSITION, TOKEN_TOTAL, UNIT_TOTAL, WORD_TOTAL, MAY_HAVE_ADDED_TOKEN = range(6)
# Indexes in `PendingSegments.counters`. REQUIRED_SIZE accompanies a *_FULL status.
USED_TOKEN_COUNT, REQUIRED_SIZE = range(2)


class TextBlock(NamedTuple):
    """All positions are relative to the block's start."""

    progress: I64
    boundary_flags: U8  # a tile (64 bytes) of zeros, then the flags of each byte with the next
    boundary_masks: I64  # for each tile: bit `k` is set if a segment ends with byte `k`
    mismatch_masks: I64  # for each 64 segments: bit `k` is set if a slot has another key
    segments_before: I32  # for each tile
    token_checks: I32  # the bytes that have NEEDS_ADDED_TOKEN_CHECK
    char_checks: I32  # the bytes that have NEEDS_CHAR_CHECK
    text_ends: I32  # for each text: the byte after its last
    text_end_segments: I32  # for each text: the segment after its last
    boundaries: I32  # segment `i` is the bytes from `boundaries[i]` to `boundaries[i + 1]`
    slot_indexes: I32  # a ring buffer with the memo slot of each of `keys`
    headers: I32  # for each segment: its slot's header, or PENDING plus extra encode flags
    hit_starts: I32  # for each segment: its first token in `hits`; then the end
    keys: I32  # a ring buffer with the first halves of the keys whose slots are being prefetched
    hits: I32  # the concatenated tokens of the segments' slots, in the memo's format


class PendingSegments(NamedTuple):
    """The segments that the probe did not resolve, in text order, and their tokens."""

    segment_indexes: I32
    starts: I32
    stops: I32
    encode_flags: I32
    keys: I64
    slot_indexes: I32
    originals: I32  # the entry that has this one's result: itself, unless it is a duplicate
    token_starts: I32
    token_counts: I32
    unit_counts: I32
    word_counts: I32
    # The arrays above have one entry for each pending segment.
    candidates: I32  # the entries that may be in the memo
    misses: I32  # the entries that are not in the memo, without duplicates
    fallbacks: I32  # the misses that are left to the general pipeline
    last_by_hash: I32  # the last miss that had each hash, to find duplicates
    counters: I64
    tokens: Tokens  # spans and word ids are relative to the segment's start
    scratch: I64


@inline_function
def get_text_block(progress: I64, boundary_flags: U8, masks: I64, lists: I32) -> TextBlock:
    """Divides `lists` at constant offsets, so that one register addresses all of them."""
    size = LIST_CAPACITY
    return TextBlock(
        progress,
        boundary_flags,
        masks[:MASK_COUNT],
        masks[MASK_COUNT:],
        lists[:size],
        lists[size : 2 * size],
        lists[2 * size : 3 * size],
        lists[3 * size : 4 * size],
        lists[4 * size : 5 * size],
        lists[5 * size : 6 * size],
        lists[6 * size : 7 * size],
        lists[7 * size : 8 * size],
        lists[8 * size : 9 * size],
        lists[9 * size : 10 * size],
        lists[10 * size :],
    )


@inline_function
def append_positions(positions: I32, count: int, mask: int, base: int, end: int) -> int:
    """Appends `base` plus the index of each bit of `mask`, where that is below `end`."""
    valid_bits = -1 if end - base >= 64 else ~(-1 << (end - base))
    return int(append_bit_positions(positions, count, mask & valid_bits, base))


@inline_function
def get_pending_tokens(pending: PendingSegments, with_offsets: bool) -> Tokens:
    ids, spans, word_ids = pending.tokens
    return Tokens(ids, spans[: len(spans) * with_offsets], word_ids[: len(word_ids) * with_offsets])


@inline_function
def store_result(
    pending: PendingSegments, index: int, token_start: int, counts: tuple[int, int, int]
) -> None:
    pending.token_starts[index] = token_start
    pending.token_counts[index], pending.unit_counts[index], pending.word_counts[index] = counts
