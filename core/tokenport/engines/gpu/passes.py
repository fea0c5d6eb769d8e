"""The GPU kernels. Each pass is a function of an index, and its indexes may run in any order.

Positions count from the start of the launch's text. An array that is scanned afterwards is written
at `index + 1`, so that its prefix sums give each element's start. `Program` orders the passes.
"""

from typing import NamedTuple

import numpy as np

from tokenport.jit import I32, I64, U8, inline_function, intrinsics
from tokenport.jit.intrinsics import WARP_SIZE, atomic_or, count_set_bits, count_trailing_zeros
from tokenport.kernels import memo
from tokenport.kernels.boundaries import TILE_BYTES, find_segment_ends
from tokenport.kernels.buffers import Tokens, copy_shifted_tokens, slice_tokens
from tokenport.kernels.lookups import find_floor_index
from tokenport.kernels.memo import Memo
from tokenport.kernels.rows import ElementRange, PlannedRows, Tensors, fill_elements
from tokenport.kernels.segment import SCRATCH_PADDING, encode_segment
from tokenport.kernels.tables import BoundaryTables, Pipeline

# Indexes into `LaunchWorkspace.header`. The host sets these, and the rest to 0.
TEXT_BYTES, ENTRY_COUNT, TILE_COUNT, OUTPUT_START, OUTPUT_END = range(5)
# The passes set these. LAST_UNITS and LAST_WORDS are the lengths of the launch's last text.
SEGMENT_COUNT, VALID_SCHEDULES, HAS_FALLBACK, LAST_UNITS, LAST_WORDS, HEADER_LENGTH = range(5, 11)
# In an entry: the text has a segment that the device cannot encode, so its tokens are invalid.
FALLBACK_FLAG = 1 << 32
# Misses are counted for each stripe of segments, so that few threads contend for a counter.
STRIPE_SHIFT = 10
ELEMENTS_PER_WARP = 512

# The maximum segment length of each size class of misses. One GPU thread encodes a segment, a
# hundred times slower than a CPU core, so longer ones fall back to the host.
MAX_LENGTHS = np.append(np.arange(4, 8) << np.arange(4)[:, None], 64 << np.arange(8))
CLASS_COUNT = len(MAX_LENGTHS)
CLASS_OF_LENGTH = np.searchsorted(MAX_LENGTHS, np.arange(MAX_LENGTHS[-1] + 2)).astype(np.uint8)
# Schedule `k` gives each warp about `_MIN_WARP_BYTES << k` bytes of text.
SCHEDULE_COUNT, _MIN_WARP_BYTES = 24, 16
_SCHEDULE_ROW = CLASS_COUNT + 1
SCHEDULES_LENGTH = SCHEDULE_COUNT * 3 * _SCHEDULE_ROW


class Schedule(NamedTuple):
    """For each size class: its first warp, its first scratch index, and its threads per warp."""

    first_warps: I64
    first_scratch: I64
    lane_counts: I64


@inline_function
def get_schedule(schedules: I64, schedule_index: int) -> Schedule:
    rows = schedules[schedule_index * 3 * _SCHEDULE_ROW :]
    return Schedule(rows[:_SCHEDULE_ROW], rows[_SCHEDULE_ROW:], rows[2 * _SCHEDULE_ROW :])


@inline_function
def compute_block_length(max_length: int, scratch_per_byte: int) -> int:
    """The length of one scratch block, in which `WARP_SIZE` threads interleave their arrays."""
    return WARP_SIZE * (max_length * scratch_per_byte + SCRATCH_PADDING)


class DeviceTables(NamedTuple):
    """The read-only data of one model and one set of encode flags."""

    pipeline: Pipeline
    boundaries: BoundaryTables
    memo: Memo
    class_of_length: U8
    max_lengths: I64
    encode_flags: int
    text_start_flag: int


class LaunchWorkspace(NamedTuple):
    """The device memory of one launch. Arrays have worst-case lengths; `header` has the counts."""

    header: I64
    entries: I64
    """Positions: 0 for a text that began in an earlier launch, each text's start, and the end.
    `locate_texts` replaces each by its token index."""
    text: U8
    # These three start as zeros.
    text_start_masks: I64
    fallback_flags: U8
    miss_starts: I32
    """By size class, then stripe."""
    # For each tile. Bit `k` of a mask stands for the tile's byte `k`.
    segment_end_masks: I64
    first_segments_of_tiles: I64
    first_segments_of_entries: I64
    # For each segment. Units and words are empty unless offsets are computed.
    segment_starts: I32
    locations: I32
    """A memo slot. For a miss, the complement of its index in its stripe and size class."""
    token_starts: I32
    unit_starts: I32
    word_starts: I32
    misses: I32
    """Segment indexes, sorted by size class."""
    miss_tokens: Tokens
    schedules: I64
    scratch: I64
    output: Tokens
    stripe_count: int
    max_segment_bytes: int
    max_warp_count: int


@inline_function
def _get_encode_flags(tables: DeviceTables, workspace: LaunchWorkspace, position: int) -> int:
    mask = workspace.text_start_masks[position // TILE_BYTES]
    starts_text = (mask >> (position % TILE_BYTES)) & 1
    return int(tables.encode_flags | (tables.text_start_flag * starts_text))


@inline_function
def _get_miss_counter(tables: DeviceTables, workspace: LaunchWorkspace, segment: int) -> int:
    length = workspace.segment_starts[segment + 1] - workspace.segment_starts[segment]
    return int(tables.class_of_length[length] * workspace.stripe_count + (segment >> STRIPE_SHIFT))


@inline_function
def _write_totals(workspace: LaunchWorkspace, segment: int, totals: tuple[int, int, int]) -> None:
    workspace.token_starts[segment + 1] = totals[0]
    if len(workspace.unit_starts):
        workspace.unit_starts[segment + 1] = totals[1]
        workspace.word_starts[segment + 1] = totals[2]


@inline_function
def _mark_fallback(workspace: LaunchWorkspace, segment: int) -> None:
    """Gives the segment no tokens, and flags its text for the host."""
    entries = workspace.entries[: workspace.header[ENTRY_COUNT]]
    workspace.fallback_flags[find_floor_index(entries, workspace.segment_starts[segment])] = 1
    _write_totals(workspace, segment, (0, 0, 0))


@inline_function
def mark_texts(entry: int, tables: DeviceTables, workspace: LaunchWorkspace) -> None:
    """Sets the bit of the text's first byte in `text_start_masks`."""
    if entry > 0:
        tile, bit = divmod(workspace.entries[entry], TILE_BYTES)
        atomic_or(workspace.text_start_masks, tile, 1 << bit)


@inline_function
def mark_boundaries(tile: int, tables: DeviceTables, workspace: LaunchWorkspace) -> None:
    """Writes the tile's `segment_end_masks`, and its segment count for the following scan."""
    masks, text_bytes = workspace.text_start_masks, workspace.header[TEXT_BYTES]
    text_starts = masks[tile] | (masks[tile + 1] << TILE_BYTES) | (tile == 0)
    start = tile * TILE_BYTES
    mask = find_segment_ends(tables.boundaries, workspace.text, start, text_bytes, text_starts)
    workspace.segment_end_masks[tile] = mask
    workspace.first_segments_of_tiles[tile + 1] = count_set_bits(mask)
    if tile == 0:
        workspace.first_segments_of_tiles[0] = workspace.segment_starts[0] = 0
        _write_totals(workspace, -1, (0, 0, 0))


@inline_function
def list_segments(tile: int, tables: DeviceTables, workspace: LaunchWorkspace) -> None:
    """Expands the tile's mask into `segment_starts`. The last tile sets SEGMENT_COUNT."""
    mask, first_segments = workspace.segment_end_masks[tile], workspace.first_segments_of_tiles
    for segment in range(first_segments[tile], first_segments[tile + 1]):
        workspace.segment_starts[segment + 1] = tile * TILE_BYTES + 1 + count_trailing_zeros(mask)
        mask &= mask - 1
    if tile + 1 == workspace.header[TILE_COUNT]:
        workspace.header[SEGMENT_COUNT] = first_segments[tile + 1]


@inline_function
def look_up_segments(segment: int, tables: DeviceTables, workspace: LaunchWorkspace) -> None:
    """Writes a memo hit's slot and totals, or counts the miss in its size class and stripe."""
    start = workspace.segment_starts[segment]
    length = workspace.segment_starts[segment + 1] - start
    flags = _get_encode_flags(tables, workspace, start)
    key = memo.build_key(tables.memo, workspace.text, start, length, flags)
    slot = memo.find_slot(tables.memo, memo.compute_slot_index(tables.memo, key), key)
    if slot != memo.ABSENT:
        workspace.locations[segment] = slot
        _write_totals(workspace, segment, memo.read_slot_counts(tables.memo, slot))
    elif length > workspace.max_segment_bytes:
        workspace.locations[segment] = 0
        _mark_fallback(workspace, segment)
    else:
        counter = _get_miss_counter(tables, workspace, segment)
        workspace.locations[segment] = ~intrinsics.atomic_add(workspace.miss_starts, counter + 1, 1)


@inline_function
def list_misses(segment: int, tables: DeviceTables, workspace: LaunchWorkspace) -> None:
    """Completes the counting sort of the misses by size class, from the scanned `miss_starts`."""
    if workspace.locations[segment] < 0:
        first = workspace.miss_starts[_get_miss_counter(tables, workspace, segment)]
        workspace.misses[first + ~workspace.locations[segment]] = segment


@inline_function
def schedule_misses(schedule_index: int, tables: DeviceTables, workspace: LaunchWorkspace) -> None:
    """Computes one candidate schedule, and marks it as valid if its warps and scratch fit.

    Class `c` has the misses from `miss_starts[c * stripe_count]` on. With few bytes per warp, long
    segments get warps that are partly idle: those diverge less, and so finish sooner.
    """
    schedule = get_schedule(workspace.schedules, schedule_index)
    miss_starts, stripe_count = workspace.miss_starts, workspace.stripe_count
    warp_bytes, per_byte = _MIN_WARP_BYTES << schedule_index, tables.pipeline.scratch_per_byte
    warp_count = scratch_length = 0
    for size_class in range(CLASS_COUNT):
        first_stripe, max_length = size_class * stripe_count, tables.max_lengths[size_class]
        miss_count = miss_starts[first_stripe + stripe_count] - miss_starts[first_stripe]
        misses_per_warp = warp_bytes >> intrinsics.find_highest_bit(max_length)
        shift = intrinsics.find_highest_bit(max(misses_per_warp, 1))
        class_warps = (miss_count + (1 << shift) - 1) >> shift
        lane_count = min(1 << shift, WARP_SIZE)
        schedule.first_warps[size_class] = warp_count
        schedule.first_scratch[size_class] = scratch_length
        schedule.lane_counts[size_class] = lane_count
        block_count = (class_warps * lane_count + WARP_SIZE - 1) // WARP_SIZE
        warp_count += class_warps
        scratch_length += block_count * compute_block_length(max_length, per_byte)
    schedule.first_warps[CLASS_COUNT] = warp_count
    if warp_count <= workspace.max_warp_count and scratch_length <= len(workspace.scratch):
        atomic_or(workspace.header, VALID_SCHEDULES, 1 << schedule_index)


@inline_function
def encode_misses(thread: int, tables: DeviceTables, workspace: LaunchWorkspace) -> None:
    """Runs the general pipeline on the misses, by the valid schedule with the most warps.

    A miss stores its tokens in `miss_tokens`, at its position plus its segment index. So it has
    capacity for one token more than its bytes. One that overflows this or its scratch falls back.
    A thread may take several misses of one size class. The longest segments get the first warps.
    """
    schedule_index = count_trailing_zeros(workspace.header[VALID_SCHEDULES])
    schedule = get_schedule(workspace.schedules, schedule_index)
    warp, lane = schedule.first_warps[CLASS_COUNT] - 1 - thread // WARP_SIZE, thread % WARP_SIZE
    if warp < 0:
        return
    size_class = find_floor_index(schedule.first_warps, warp)
    first_warp, lane_count = schedule.first_warps[size_class], schedule.lane_counts[size_class]
    if lane >= lane_count:
        return
    member = (warp - first_warp) * lane_count + lane
    member_count = (schedule.first_warps[size_class + 1] - first_warp) * lane_count
    max_length = tables.max_lengths[size_class]
    block_length = compute_block_length(max_length, tables.pipeline.scratch_per_byte)
    block_start = schedule.first_scratch[size_class] + member // WARP_SIZE * block_length
    block = workspace.scratch[block_start:][:block_length]
    scratch = intrinsics.view_lane(block, member % WARP_SIZE)
    miss_starts = workspace.miss_starts[size_class * workspace.stripe_count :]
    for miss in range(miss_starts[0] + member, miss_starts[workspace.stripe_count], member_count):
        segment = workspace.misses[miss]
        start, end = workspace.segment_starts[segment], workspace.segment_starts[segment + 1]
        tokens = slice_tokens(workspace.miss_tokens, start + segment, end + segment + 1)
        flags = _get_encode_flags(tables, workspace, start)
        totals = encode_segment(tables.pipeline, workspace.text[start:end], flags, scratch, tokens)
        if 0 <= totals[0] <= len(tokens.ids):
            _write_totals(workspace, segment, totals)
        else:
            _mark_fallback(workspace, segment)


@inline_function
def locate_texts(entry: int, tables: DeviceTables, workspace: LaunchWorkspace) -> None:
    """Replaces the entry's position by its token index, from the scanned `token_starts`."""
    tile, bit = divmod(workspace.entries[entry], TILE_BYTES)
    previous_ends = workspace.segment_end_masks[tile] & ((1 << bit) - 1)
    segment = workspace.first_segments_of_tiles[tile] + count_set_bits(previous_ends)
    workspace.first_segments_of_entries[entry] = segment
    workspace.entries[entry] = workspace.token_starts[segment]
    if workspace.fallback_flags[entry]:
        workspace.entries[entry] |= FALLBACK_FLAG
        atomic_or(workspace.header, HAS_FALLBACK, 1)


@inline_function
def gather_tokens(segment: int, tables: DeviceTables, workspace: LaunchWorkspace) -> None:
    """Copies the segment's tokens to `output`, unless they would pass OUTPUT_END."""
    header, unit, word = workspace.header, 0, 0
    if len(workspace.unit_starts):
        first_segments = workspace.first_segments_of_entries[: header[ENTRY_COUNT]]
        first = first_segments[find_floor_index(first_segments, segment)]
        units, words = workspace.unit_starts, workspace.word_starts
        unit, word = units[segment] - units[first], words[segment] - words[first]
        if segment + 1 == header[SEGMENT_COUNT]:
            header[LAST_UNITS] = units[segment + 1] - units[first]
            header[LAST_WORDS] = words[segment + 1] - words[first]
    start = header[OUTPUT_START] + workspace.token_starts[segment]
    end = header[OUTPUT_START] + workspace.token_starts[segment + 1]
    if start == end or end > header[OUTPUT_END]:
        return
    slot = workspace.locations[segment]
    if slot >= 0:
        memo.copy_tokens(tables.memo, slot, workspace.output, start, unit, word)
    else:
        source_index = workspace.segment_starts[segment] + segment
        target = slice_tokens(workspace.output, start, end)
        copy_shifted_tokens(workspace.miss_tokens, source_index, end - start, target, unit, word)


@inline_function
def shift_tokens(index: int, tokens: Tokens, unit_count: int, word_count: int) -> None:
    """Adds the length of the part of their text that earlier launches encoded."""
    tokens.spans[2 * index] += unit_count
    tokens.spans[2 * index + 1] += unit_count
    tokens.word_ids[index] += word_count


@inline_function
def fill_rows(thread: int, rows: PlannedRows, out: Tensors, element_count: int) -> None:
    """Each warp fills ELEMENTS_PER_WARP elements of `out`, with its threads interleaved."""
    begin = thread // WARP_SIZE * ELEMENTS_PER_WARP
    end = min(begin + ELEMENTS_PER_WARP, element_count)
    fill_elements(rows, out, ElementRange(begin, end, thread % WARP_SIZE, WARP_SIZE))


_SEGMENT_PASSES = mark_texts, mark_boundaries, list_segments, look_up_segments
_MISS_PASSES = list_misses, schedule_misses, encode_misses
ALL = *_SEGMENT_PASSES, *_MISS_PASSES, locate_texts, gather_tokens, shift_tokens, fill_rows
