"""The CPU's main loop. For each text block: split, look up, encode the misses, and gather."""

from typing import NamedTuple

from tokenport.engines.cpu import block as blocks
from tokenport.engines.cpu import memo_access
from tokenport.engines.cpu.block import DONE, TEXT_INDEX, TOKEN_TOTAL, PendingSegments, TextBlock
from tokenport.engines.cpu.scan import split_block
from tokenport.jit import I32, I64, U8, inline_function, kernel
from tokenport.jit.intrinsics import atomic_add, call_kernel
from tokenport.jit.struct_ref import StructRef
from tokenport.jit.vectors import compute_prefix_sums, interleave_lanes, load_vector, store_vector
from tokenport.kernels import memo as memos
from tokenport.kernels.batched import ScanTables
from tokenport.kernels.buffers import Tokens
from tokenport.kernels.lookups import CODE_MASK
from tokenport.kernels.tables import BoundaryTables

LOOKUP_COUNT, MISS_COUNT = range(2)  # Indexes in `EncodeSetup.usage`.
_MAX_BATCH_MISSES = 512  # The arrays of a larger `MissBatch` would not stay in the L2 cache.


class EncodeSetup(NamedTuple):
    """A tokenizer for one set of encode flags. Addresses are of `StructRef`s and kernels."""

    scan: ScanTables
    boundaries: BoundaryTables
    memo: memos.Memo
    usage: I64
    encode_flags: int
    start_flag: int  # STARTS_TEXT, or 0 to encode a text's first segment like any other
    pipeline_address: int
    fallback_kernel: int
    batched_address: int
    batched_kernel: int  # 0 if all misses go to the fallback kernel


class Workspace(NamedTuple):
    """One thread's buffers."""

    progress: I64
    boundary_flags: U8
    masks: I64
    lists: I32
    pending: PendingSegments
    pending_address: int
    miss_batch_address: int
    packed_tokens: I32
    # The input and output of the fast path, or of the current round of a large batch.
    slice_text: U8
    round_tokens: Tokens
    round_tokens_address: int
    string_index: I64
    text_offsets: I64
    text_token_starts: I64


@inline_function
def _append_few_ids(source: I32, start: int, stop: int, ids: I32, count: int) -> int:
    store_vector(ids, count, load_vector(source, start, 16))
    if stop - start > 16:
        _append_ids(source, start, stop, ids, count)
    return count + stop - start


@inline_function
def _append_ids(source: I32, start: int, stop: int, ids: I32, count: int) -> int:
    store_vector(ids, count, load_vector(source, start, 32))
    for index in range(start + 32, stop, 32):
        store_vector(ids, count + index - start, load_vector(source, index, 32))
    return count + stop - start


@inline_function
def _gather_ids(
    block: TextBlock, pending: PendingSegments, first: int, end: int, index: int, ids: I32
) -> int:
    """Appends the ids of segments `first` to `end` to `ids`: runs of hits, and pending segments.

    `index` is the first pending entry at or after `first`. Returns the first at or after `end`.
    """
    count, start = block.progress[TOKEN_TOTAL], block.hit_starts[first]
    while pending.segment_indexes[index] < end:
        segment_index, original = pending.segment_indexes[index], pending.originals[index]
        count = _append_ids(block.hits, start, block.hit_starts[segment_index], ids, count)
        start, length = pending.token_starts[original], pending.token_counts[original]
        count = _append_few_ids(pending.tokens.ids, start, start + length, ids, count)
        index, start = index + 1, block.hit_starts[segment_index + 1]
    block.progress[TOKEN_TOTAL] = _append_ids(block.hits, start, block.hit_starts[end], ids, count)
    return index


@inline_function
def _write_hit(hits: I32, start: int, out: Tokens, count: int, unit: int, word_id: int) -> None:
    tokens = load_vector(hits, start, 8)
    store_vector(out.ids, count, tokens & CODE_MASK)
    spans = interleave_lanes(tokens >> memos.START_SHIFT, tokens >> memos.STOP_SHIFT)
    store_vector(out.spans, 2 * count, (spans & memos.MAX_KEY_BYTES) + unit)
    if len(out.word_ids):
        increments = tokens >> memos.NEXT_WORD_SHIFT
        store_vector(out.word_ids, count, compute_prefix_sums(increments) + word_id)


@inline_function
def _write_pending(
    pending: PendingSegments, index: int, out: Tokens, count: int, unit: int, word_id: int
) -> None:
    (ids, spans, word_ids), start = pending.tokens, pending.token_starts[index]
    for offset in range(0, pending.token_counts[index], 8):
        source, target = start + offset, count + offset
        store_vector(out.ids, target, load_vector(ids, source, 8))
        store_vector(out.spans, 2 * target, load_vector(spans, 2 * source, 16) + unit)
        if len(out.word_ids):
            store_vector(out.word_ids, target, load_vector(word_ids, source, 8) + word_id)


@inline_function
def _gather_with_offsets(
    block: TextBlock, pending: PendingSegments, first: int, end: int, index: int, out: Tokens
) -> int:
    """As `_gather_ids`, and also writes spans, and word ids unless `out.word_ids` is empty."""
    progress, count = block.progress, block.progress[TOKEN_TOTAL]
    unit, word_id = progress[blocks.UNIT_TOTAL], progress[blocks.WORD_TOTAL]
    while True:
        next_pending = pending.segment_indexes[index]
        for segment_index in range(first, min(next_pending, end)):
            token_count, unit_count, word_count = memos.unpack_header(block.headers[segment_index])
            _write_hit(block.hits, block.hit_starts[segment_index], out, count, unit, word_id)
            count, unit, word_id = count + token_count, unit + unit_count, word_id + word_count
        if next_pending >= end:
            break
        original = pending.originals[index]
        _write_pending(pending, original, out, count, unit, word_id)
        count, unit = count + pending.token_counts[original], unit + pending.unit_counts[original]
        first, index, word_id = next_pending + 1, index + 1, word_id + pending.word_counts[original]
    progress[TOKEN_TOTAL] = count
    progress[blocks.UNIT_TOTAL], progress[blocks.WORD_TOTAL] = unit, word_id
    return index


@inline_function
def _estimate_bytes(token_count: int) -> int:
    return min(5 * max(token_count, 0) + 16, blocks.TEXT_BLOCK_BYTES)


@inline_function
def _count_text_tokens(progress: I64, starts: I64) -> int:
    text_index = progress[TEXT_INDEX]
    return int(progress[TOKEN_TOTAL] - (starts[text_index - 1] if text_index else 0))


@inline_function
def _encode_misses(setup: EncodeSetup, workspace: Workspace, text: U8, miss_count: int) -> int:
    pipeline, pending = setup.pipeline_address, workspace.pending_address
    indexes, fallback_count = workspace.pending.misses[:miss_count], 0
    if setup.batched_kernel:
        addresses = pipeline, setup.batched_address, pending, workspace.miss_batch_address
        may_have_added_token = workspace.progress[blocks.MAY_HAVE_ADDED_TOKEN]
        batch_length = miss_count // (miss_count // _MAX_BATCH_MISSES + 1) + 1
        for first in range(0, miss_count, batch_length):
            misses = indexes[first : first + batch_length]
            arguments = text, misses, fallback_count, setup.encode_flags, may_have_added_token
            fallback_count = call_kernel(setup.batched_kernel, addresses + arguments)
        indexes = workspace.pending.fallbacks[:fallback_count]
    if not len(indexes):
        return DONE
    return int(call_kernel(setup.fallback_kernel, (pipeline, pending, text, indexes)))


@inline_function
def _encode_block(
    setup: EncodeSetup,
    workspace: Workspace,
    block: TextBlock,
    text: U8,
    text_count: int,
    starts_text: bool,
    out: Tokens,
) -> int:
    """Looks up each segment of `block` in the memo, and encodes the misses.

    Returns DONE if `out` has capacity for all tokens, else the status of the buffer that is full.
    """
    memo, pending, flags = setup.memo, workspace.pending, setup.encode_flags
    segment_count = block.text_end_segments[text_count - 1]
    tokens = blocks.get_pending_tokens(pending, len(out.spans) > 0)
    memo_access.probe_segments(memo, block, text, segment_count, flags)
    if setup.start_flag:  # The probe looked up each text's first segment without this flag.
        if starts_text:
            block.headers[0] = memo_access.PENDING | setup.start_flag
        for index in range(text_count - 1):
            block.headers[block.text_end_segments[index]] = memo_access.PENDING | setup.start_flag
    count, candidate_count = memo_access.list_pending(
        memo, block, pending, text, segment_count, flags
    )
    pending.segment_indexes[count] = segment_count  # A sentinel for gathering.
    memo_access.look_up_pending(memo, pending, text, candidate_count, tokens)
    miss_count, with_duplicates = memo_access.list_misses(pending, count)
    if miss_count:
        status = _encode_misses(setup, workspace, text, miss_count)
        if status != DONE:
            return status
        memo_access.insert_entries(memo, pending, text, miss_count, tokens, workspace.packed_tokens)
    required = block.progress[TOKEN_TOTAL] + block.hit_starts[segment_count] + blocks.TOKEN_PADDING
    for index in range(count):
        skipped = block.hit_starts[pending.segment_indexes[index] :]
        required += pending.token_counts[pending.originals[index]] - (skipped[1] - skipped[0])
    if required > len(out.ids):
        pending.counters[blocks.REQUIRED_SIZE] = required
        return blocks.OUTPUT_FULL
    atomic_add(setup.usage, LOOKUP_COUNT, segment_count)
    atomic_add(setup.usage, MISS_COUNT, with_duplicates)
    return DONE


@kernel
def encode_slice(
    setup_ref: StructRef[EncodeSetup],
    workspace_ref: StructRef[Workspace],
    text: U8,
    offsets: I64,
    begin: int,
    end: int,
    first_text: int,
    token_limit: int,
    out: Tokens,
    starts: I64,
    resume: bool,
) -> int:
    """Encodes `text[begin:end]`, which starts and ends at safe boundaries, into `out`.

    `starts[n]` receives the first token of text `first_text + n`, and its last entry the total. A
    text may be left unfinished once it has `token_limit` tokens. Returns DONE, or a *_FULL status
    after which a call with `resume` continues from the workspace's `progress`.
    """
    setup, workspace = setup_ref.value, workspace_ref.value
    pending, progress, masks = workspace.pending, workspace.progress, workspace.masks
    block = blocks.get_text_block(progress, workspace.boundary_flags, masks, workspace.lists)
    # Text 0 is the remainder of a text that began before the slice, so text `n` ends at `ends[n]`.
    ends, status = offsets[first_text : first_text + len(starts)], DONE
    if not resume:
        progress[TEXT_INDEX], progress[blocks.POSITION] = 0, begin
        progress[TOKEN_TOTAL] = progress[blocks.UNIT_TOTAL] = progress[blocks.WORD_TOTAL] = 0
    while progress[TEXT_INDEX] < len(starts):
        text_index, base = progress[TEXT_INDEX], progress[blocks.POSITION]
        remaining_count = token_limit - _count_text_tokens(progress, starts)
        max_bytes = _estimate_bytes(remaining_count), _estimate_bytes(token_limit)
        text_count = split_block(
            setup.scan, setup.boundaries, block, text, ends[text_index:], base, end, max_bytes
        )
        starts_text = text_index > 0 and base == ends[text_index - 1]
        status = _encode_block(setup, workspace, block, text[base:], text_count, starts_text, out)
        if status != DONE:
            break

        first = next_pending = 0
        for index in range(text_count):
            stop = block.text_end_segments[index]
            if len(out.spans):
                next_pending = _gather_with_offsets(block, pending, first, stop, next_pending, out)
            else:
                next_pending = _gather_ids(block, pending, first, stop, next_pending, out.ids)
            position = progress[blocks.POSITION] = base + block.boundaries[stop]
            text_end = min(ends[text_index], end)
            if position < text_end and _count_text_tokens(progress, starts) < token_limit:
                break
            starts[text_index], text_index, first = progress[TOKEN_TOTAL], text_index + 1, stop
            progress[TEXT_INDEX], progress[blocks.POSITION] = text_index, text_end
            if text_index < len(starts):  # The caller reads the last text's totals.
                progress[blocks.UNIT_TOTAL] = progress[blocks.WORD_TOTAL] = 0
    return status
