"""Encodes a large batch in slices, on many threads.

Each round runs `_encode_slices`, `_sum_slices` and `_join_slices`. Between them, the call reserves
memory and can be cancelled. Sizes are in bytes for packed texts, and in characters for strings.
"""

import math
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from tokenport.batch import slices
from tokenport.batch.slices import EncodeJob, Slice, SliceResult
from tokenport.batch.strings import PACKING_PADDING, get_pack_kernel
from tokenport.batch.texts import MAX_CHAR_BYTES, PADDING, Texts
from tokenport.engines.cpu.block import DONE, ROUND_TOKEN_COUNT, TOKEN_TOTAL, UNIT_TOTAL, WORD_TOTAL
from tokenport.engines.cpu.encode import EncodeSetup, Workspace, encode_slice
from tokenport.engines.cpu.workspace import borrow_workspace, idle_workspaces, run_slice
from tokenport.jit import I64, U8, inline_function, kernel
from tokenport.jit.intrinsics import call_kernel, copy_span
from tokenport.jit.native import load_struct
from tokenport.jit.parallel import CONTINUE, STOP, ParallelKernel, Task, get_partition
from tokenport.jit.struct_ref import StructRef
from tokenport.jit.utf8 import is_continuation
from tokenport.kernels.boundaries import find_next_boundary
from tokenport.kernels.buffers import Tokens, slice_tokens
from tokenport.kernels.lookups import find_floor_index
from tokenport.kernels.rows import UNLIMITED
from tokenport.kernels.segment import OFFSET_UNIT_MASK
from tokenport.runtime.supervision import release_memory, reserve_memory
from tokenport.runtime.threads import Threads

MIN_SIZE_PER_THREAD = 1 << 15
_MAX_MEAN_SLICE_SIZE, _MIN_SLICES_PER_THREAD, _MAX_ROUND_SLICES_PER_THREAD = 1 << 15, 4, 64
_ROUND_BYTES = 2 << 20  # The most that a round writes to one workspace, for ordinary text.
# A slice's record: the fields of `Slice`; its totals; the address of a `Tokens` and its first index
# there; and the tokens before it, and the units and words that its first text had before it.
BEGIN, END, FIRST_TEXT, END_TEXT, TOKEN_COUNT, UNIT_COUNT, WORD_COUNT, ADDRESS, SOURCE = range(9)
TOKENS_BEFORE, UNITS_BEFORE, WORDS_BEFORE, RECORD_LENGTH = range(9, 13)
DEFERRED = -1  # The TOKEN_COUNT of a slice left to `run_slice`: a full buffer, or invalid text.
_NOT_FOUND, _SEARCH_CHARS = -1, 64
_NO_TOKENS = slices.allocate_tokens(np.empty, 0, False)
_EMPTY: Any = np.empty(0)
_get_encode_kernel = cache(encode_slice.get_address)


class SlicedBatch(NamedTuple):
    setup_address: int
    encode_kernel: int
    pack_kernel: int
    string_index: I64  # empty if `data` has the packed texts
    data: U8
    offsets: I64
    token_limit: int
    has_spans: int
    has_words: int
    slice_count: int
    size_unit: int  # the last `n` slices cover about `n * n * size_unit`: threads finish together
    records: I64
    slice_starts: I64  # token starts from `first_text + 2 * slice_index`; then offsets, likewise
    workspaces: I64  # each thread's workspace address; then each one's token count in this round
    max_round_tokens: int  # a round ends when one thread has more


@inline_function
def _get_nominal_begin(batch: SlicedBatch, slice_index: int) -> int:
    remaining = batch.slice_count - slice_index
    return max(int(batch.offsets[len(batch.offsets) - 1]) - remaining**2 * batch.size_unit, 0)


@inline_function
def _find_begin(batch: SlicedBatch, slice_index: int, data: U8, ends: I64) -> tuple[int, int]:
    """The first safe boundary in a slice's nominal range or _NOT_FOUND, and the next text."""
    position = _get_nominal_begin(batch, slice_index)
    if slice_index == 0 or slice_index == batch.slice_count:
        return position, len(batch.offsets) - 1 if slice_index else 0
    text_index = find_floor_index(batch.offsets, position - 1) + 1
    limit = _get_nominal_begin(batch, slice_index + 1)
    boundary = min(batch.offsets[text_index], limit)
    tables = load_struct(batch.setup_address, EncodeSetup).boundaries
    # A text that may stop at `token_limit` must be read from its start.
    if batch.token_limit == UNLIMITED and not len(batch.string_index):
        boundary = find_next_boundary(tables, data, position, boundary)
    elif batch.token_limit == UNLIMITED:
        for begin in range(position - 1, boundary - 1, _SEARCH_CHARS):
            end = min(begin + _SEARCH_CHARS + 1, boundary)
            arguments = batch.string_index, text_index - 1, begin, end, ends[:1], data
            size = call_kernel(batch.pack_kernel, arguments)  # Negative after a surrogate.
            byte_count = find_next_boundary(tables, data, 1, size)
            if byte_count < size:
                boundary = begin
                for index in range(byte_count):
                    boundary += not is_continuation(data[index])
                break
    return boundary if boundary < limit else _NOT_FOUND, text_index


@ParallelKernel
def _encode_slices(task: Task, batch: SlicedBatch, first_slice: int) -> int:
    """Finds one slice's boundaries, appends its tokens to the thread's, and fills its record."""
    task_index, _, thread_index = task
    slice_index, address = first_slice + task_index, batch.workspaces[thread_index]
    record = batch.records[RECORD_LENGTH * slice_index :]
    workspace = load_struct(address, Workspace)
    data, offsets = workspace.slice_text if len(batch.string_index) else batch.data, batch.offsets
    begin, first_text = _find_begin(batch, slice_index, data, record[END:])
    if begin == _NOT_FOUND:
        return CONTINUE  # A previous slice covers this one's range.
    end, end_text, next_index = _NOT_FOUND, 0, slice_index
    while end == _NOT_FOUND:
        next_index += 1
        end, end_text = _find_begin(batch, next_index, data, record[END:])
    record[BEGIN], record[END], record[FIRST_TEXT] = begin, end, first_text
    record[END_TEXT], record[TOKEN_COUNT] = end_text, DEFERRED
    first_index, end_index = first_text + 2 * slice_index, end_text + 2 * slice_index + 1
    if len(batch.string_index):
        if MAX_CHAR_BYTES * (end - begin) + PACKING_PADDING + PADDING > len(data):
            return CONTINUE
        # Entry 0 is the end of the text that began before the slice, if there is one.
        offsets = batch.slice_starts[len(batch.slice_starts) // 2 :][first_index:end_index]
        skipped, offsets[0] = int(first_text == 0), 0
        packing = batch.string_index, first_text - 1 + skipped, begin, end, offsets[skipped:], data
        begin, end, first_text = 0, call_kernel(batch.pack_kernel, packing), 0
        if end < 0:
            return CONTINUE
    token_counts, progress = batch.workspaces[len(batch.workspaces) // 2 :], workspace.progress
    source, capacity = token_counts[thread_index], len(workspace.round_tokens.ids)
    ids, spans, words = slice_tokens(workspace.round_tokens, source, capacity)
    out = Tokens(ids, spans[: len(spans) * batch.has_spans], words[: len(words) * batch.has_words])
    starts, limit = batch.slice_starts[first_index:end_index], batch.token_limit
    call = batch.setup_address, address, data, offsets, begin, end, first_text, limit, out, starts
    if call_kernel(batch.encode_kernel, (*call, 0)) == DONE:
        record[TOKEN_COUNT], record[UNIT_COUNT] = progress[TOKEN_TOTAL], progress[UNIT_TOTAL]
        record[WORD_COUNT], record[SOURCE] = progress[WORD_TOTAL], source
        record[ADDRESS] = workspace.round_tokens_address
        token_counts[thread_index] += record[TOKEN_COUNT]
    return STOP if token_counts[thread_index] > batch.max_round_tokens else CONTINUE


@kernel
def _sum_slices(batch: SlicedBatch, first_slice: int, end_slice: int) -> tuple[int, int]:
    """Fills the *_BEFORE fields. Returns the token total or DEFERRED, and the position reached."""
    for index in range(len(batch.workspaces) // 2, len(batch.workspaces)):
        batch.workspaces[index] = 0
    position = 0
    for index in range(first_slice, end_slice):
        record = batch.records[RECORD_LENGTH * index :]
        if record[TOKEN_COUNT] == DEFERRED:
            return DEFERRED, 0
        position, continues = max(position, record[END]), record[FIRST_TEXT] == record[END_TEXT]
        next_record = record[RECORD_LENGTH:]
        next_record[TOKENS_BEFORE] = record[TOKENS_BEFORE] + record[TOKEN_COUNT]
        next_record[UNITS_BEFORE] = record[UNITS_BEFORE] * continues + record[UNIT_COUNT]
        next_record[WORDS_BEFORE] = record[WORDS_BEFORE] * continues + record[WORD_COUNT]
    return batch.records[RECORD_LENGTH * end_slice + TOKENS_BEFORE], position


@ParallelKernel
def _join_slices(
    task: Task, batch: SlicedBatch, first_slice: int, end_slice: int, tokens: Tokens, starts: I64
) -> int:
    """Copies slices to `tokens` and `starts`, shifting the offsets of a text that they continue.

    Each task writes one contiguous range, so that threads fault on different huge pages.
    """
    base = batch.records[RECORD_LENGTH * first_slice + TOKENS_BEFORE]
    token_count = batch.records[RECORD_LENGTH * end_slice + TOKENS_BEFORE] - base
    low, high = get_partition(token_count + 1, task)
    for slice_index in range(first_slice, end_slice):
        record = batch.records[RECORD_LENGTH * slice_index :]
        target, slice_starts = record[TOKENS_BEFORE], batch.slice_starts[2 * slice_index :]
        if not low <= target - base < high:
            continue
        for index in range(record[FIRST_TEXT], record[END_TEXT]):
            starts[index] = target + slice_starts[index]
        if not len(tokens.ids) or not record[TOKEN_COUNT]:
            continue
        source, end = load_struct(record[ADDRESS], Tokens), record[SOURCE] + record[TOKEN_COUNT]
        ids, spans, word_ids = slice_tokens(source, record[SOURCE], end)
        copy_span(ids, tokens.ids[target:])
        continued_count = slice_starts[record[FIRST_TEXT]]
        unit_count, word_count = record[UNITS_BEFORE], record[WORDS_BEFORE]
        for index in range(len(spans) * batch.has_spans):
            shift = unit_count if index < 2 * continued_count else 0
            tokens.spans[2 * target + index] = spans[index] + shift
        for index in range(len(word_ids) * batch.has_words):
            shift = word_count if index < continued_count else 0
            tokens.word_ids[target + index] = word_ids[index] + shift
    return CONTINUE


def _estimate_capacity(token_count: int, position: int, size: int) -> int:
    """Projects the `token_count` before `position` to `size`, with headroom that saves a copy.

    Unwritten pages count against data and overcommit limits, so dense text gets less headroom.
    """
    density = token_count / position
    density = min(2 * density, max(1.125 * density, 1), MAX_CHAR_BYTES)
    return token_count + max(int(density * (size - position)), token_count // 2)


def encode_in_rounds(
    setup: StructRef[EncodeSetup], job: EncodeJob, threads: Threads, thread_count: int
) -> SliceResult:
    texts, encode_flags, with_word_ids, token_limit, counts_only = job
    size, offsets, with_offsets = texts.size, texts.offsets, (encode_flags & OFFSET_UNIT_MASK) != 0
    token_bytes = 16 if with_offsets else 4
    mean_size = min(size // (_MIN_SLICES_PER_THREAD * thread_count), _MAX_MEAN_SLICE_SIZE)
    size_unit = mean_size**2 // size + 1
    slice_count = math.isqrt((size - 1) // size_unit) + 1
    scratch_bytes = 16 * len(offsets) + min(token_bytes * size, _ROUND_BYTES * thread_count)
    reserve_memory(scratch_bytes + 8 * len(offsets))
    starts, tokens, token_count, first = np.empty(len(offsets), np.int64), _NO_TOKENS, 0, 0
    records = np.zeros((slice_count + 1, RECORD_LENGTH), np.int64)
    index, data = (_EMPTY, texts.data) if isinstance(texts, Texts) else (texts.string_index, _EMPTY)
    workspaces = [borrow_workspace() for _ in range(thread_count)]
    try:
        batch = SlicedBatch(
            setup, _get_encode_kernel(), get_pack_kernel(), index, data, offsets,
            token_limit, with_offsets, with_word_ids, slice_count, size_unit, records,
            np.empty(2 * (len(offsets) + 2 * slice_count), np.int64),
            np.array(workspaces + [0] * thread_count), 4 * ROUND_TOKEN_COUNT // token_bytes,
        )  # fmt: skip
        while first < slice_count:
            if first:
                thread_count = threads.get_count(len(workspaces))
            task_count = min(slice_count - first, _MAX_ROUND_SLICES_PER_THREAD * thread_count)
            end = first + _encode_slices.run(task_count, thread_count, batch, first)
            (total, position), deferred = _sum_slices.run(batch, first, end), []
            if total == DEFERRED:
                deferred = _encode_deferred_slices(setup, batch, job, threads)
                total, position = _sum_slices.run(batch, first, end)
            reserve_memory(0 if counts_only else token_bytes * (total - token_count))
            if total > len(tokens.ids) and not counts_only:
                capacity = total if position == size else _estimate_capacity(total, position, size)
                if token_count:
                    reserve_memory(token_bytes * token_count)
                tokens = slices.grow_tokens(tokens, token_count, capacity, with_offsets, threads)
            _join_slices.run(thread_count, thread_count, batch, first, end, tokens, starts)
            first, token_count = end, total
            if deferred:
                release_memory(token_bytes * sum(len(ref.value.ids) for ref in deferred))
    finally:
        idle_workspaces.extend(reversed(workspaces))  # Each thread gets the same one next time.
    release_memory(scratch_bytes)
    starts[-1] = token_count
    if token_count < len(tokens.ids):
        tokens = slice_tokens(tokens, 0, token_count)
    return SliceResult(tokens, starts, 0, 0)


def _encode_deferred_slices(
    setup: StructRef[EncodeSetup], batch: SlicedBatch, job: EncodeJob, threads: Threads
) -> list[StructRef[Tokens]]:
    """Completes the DEFERRED records, and returns their tokens, whose memory stays reserved."""

    def encode(text_slice: Slice) -> SliceResult:
        if isinstance(job.texts, Texts):
            return run_slice(setup, job, job.texts, text_slice)
        reserve_memory(packed_bytes := MAX_CHAR_BYTES * (text_slice.end - text_slice.begin))
        texts = job.texts.pack_slice(*text_slice)
        result = run_slice(setup, job, texts, Slice(0, texts.size, 1, len(texts)))
        release_memory(packed_bytes)
        return result

    records, deferred = batch.records, []
    indexes = np.flatnonzero(records[:, TOKEN_COUNT] == DEFERRED).tolist()
    text_slices = list(map(Slice._make, records[indexes, :TOKEN_COUNT].tolist()))
    results = threads.map_items(encode, text_slices)
    for index, (tokens, starts, unit_count, word_count) in zip(indexes, results, strict=True):
        batch.slice_starts[records[index, FIRST_TEXT] + 2 * index :][: len(starts)] = starts
        deferred.append(address := StructRef(tokens))
        records[index, TOKEN_COUNT:SOURCE] = len(tokens.ids), unit_count, word_count, address
    return deferred
