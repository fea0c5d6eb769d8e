"""Pools workspaces, and encodes a slice in one. They hold no tokenizer state, so all share them."""

from typing import Any

import numpy as np

from tokenport.batch import slices
from tokenport.batch.slices import EncodeJob, Slice, SliceResult, allocate_tokens
from tokenport.batch.texts import Texts
from tokenport.engines.cpu import block
from tokenport.engines.cpu.batched.miss_batch import BATCH_CAPACITY, PAIR_LOOKUP_LENGTH, MissBatch
from tokenport.engines.cpu.block import LIST_CAPACITY, TEXT_BLOCK_BYTES, PendingSegments
from tokenport.engines.cpu.encode import EncodeSetup, Workspace, encode_slice
from tokenport.engines.cpu.memo_access import DUPLICATE_TABLE_LENGTH, MAX_PENDING_HIT_TOKENS
from tokenport.errors import LimitError
from tokenport.jit import I32, I64, U8
from tokenport.jit.struct_ref import StructRef
from tokenport.kernels.buffers import Tokens, slice_tokens
from tokenport.kernels.segment import OFFSET_UNIT_MASK, SCRATCH_PADDING
from tokenport.runtime.heap import Arena
from tokenport.runtime.supervision import reserve_memory, resize_reservation
from tokenport.runtime.threads import SINGLE_THREAD

MAX_FAST_PATH_TEXTS = 1 << 13
_PENDING_TOKEN_COUNT = MAX_PENDING_HIT_TOKENS + BATCH_CAPACITY + TEXT_BLOCK_BYTES
_SLICE_TOKEN_COUNT = 3 << 16
_MIN_SHRUNK_TOKENS = 1 << 16  # Their buffers are shrunk in place, which is faster than a copy.
_ARENA_BYTES = 56 << 20  # Ordinary text touches a few MB of it.
_MAX_SEGMENT_BYTES = 16 << 20
_MAX_SCRATCH_BYTES = 512 << 20  # Enough for 4 MiB of U+FDFA, which normalizes to 18 characters.
_SCRATCH_PER_BYTE = 3  # A character, its copy after a rewrite, and a symbol or link in the model.
_DTYPES = {U8: np.uint8, I32: np.int32, I64: np.int64}
_EMPTY: I32 = np.zeros(0, np.int32)
# The arrays whose length is not the default of their struct.
_ARRAY_LENGTHS = {
    "keys": 4 * LIST_CAPACITY,
    "last_by_hash": DUPLICATE_TABLE_LENGTH,
    "counters": block.REQUIRED_SIZE + 1,
    "scratch": 1 << 17,
    "pair_lookups": PAIR_LOOKUP_LENGTH * BATCH_CAPACITY,
    "lane_minima": 64 * 8,
    **dict.fromkeys(("edges", "sorted_edges"), 8 * TEXT_BLOCK_BYTES),
    "progress": block.MAY_HAVE_ADDED_TOKEN + 1,
    "masks": 2 * block.MASK_COUNT,
    "lists": block.LISTS_LENGTH,
    "slice_text": 1 << 20,
    "string_index": 2 * MAX_FAST_PATH_TEXTS + 1,
    **dict.fromkeys(("text_offsets", "text_token_starts"), MAX_FAST_PATH_TEXTS + 1),
}
idle_workspaces: list[StructRef[Workspace]] = []
"""A stack, so that the most recently used is reused. It grows to the peak number of threads."""


def borrow_workspace() -> StructRef[Workspace]:
    """The caller appends the result to `idle_workspaces` afterwards."""
    try:
        return idle_workspaces.pop()
    except IndexError:
        return _create_workspace()


def _create_workspace() -> StructRef[Workspace]:
    allocate = Arena(_ARENA_BYTES).allocate_array

    def allocate_fields(struct: Any, default_length: int) -> dict[str, Any]:
        return {
            name: allocate(_ARRAY_LENGTHS.get(name, default_length), _DTYPES[annotation])
            for name, annotation in struct.__annotations__.items()
            if annotation in _DTYPES
        }

    fields = allocate_fields(PendingSegments, LIST_CAPACITY)
    fields["tokens"] = allocate_tokens(allocate, _PENDING_TOKEN_COUNT, True)
    pending = PendingSegments(**fields)
    miss_batch = StructRef(MissBatch(**allocate_fields(MissBatch, BATCH_CAPACITY)))
    fields = allocate_fields(Workspace, LIST_CAPACITY)
    tokens = allocate_tokens(allocate, block.ROUND_TOKEN_COUNT + _SLICE_TOKEN_COUNT, True)
    fields |= {"round_tokens": tokens, "round_tokens_address": StructRef(tokens)}
    fields |= {"pending": pending, "pending_address": StructRef(pending)}
    return StructRef(Workspace(**fields, miss_batch_address=miss_batch))


def _replace_pending(workspace: StructRef[Workspace], **arrays: Any) -> StructRef[Workspace]:
    pending = workspace.value.pending._replace(**arrays)
    return StructRef(workspace.value._replace(pending=pending, pending_address=StructRef(pending)))


def _compute_scratch_length(segment_bytes: int, failed_length: int) -> int:
    """The length of `scratch` for the next attempt at a segment. Raises `LimitError` at a limit."""
    if segment_bytes > _MAX_SEGMENT_BYTES:
        problem = f"and the limit is {_MAX_SEGMENT_BYTES} bytes"
    elif failed_length >= _MAX_SCRATCH_BYTES // 8:
        problem = f"and needs more scratch memory than the limit of {_MAX_SCRATCH_BYTES} bytes"
    else:
        increment = max(_SCRATCH_PER_BYTE * segment_bytes + SCRATCH_PADDING, failed_length)
        return min(failed_length + increment, _MAX_SCRATCH_BYTES // 8)
    message = f"a segment of {segment_bytes} bytes has no word boundary, {problem}"
    raise LimitError(f"{message}; split the text or insert spaces", "texts")


def run_slice(
    setup: StructRef[EncodeSetup], job: EncodeJob, texts: Texts, text_slice: Slice
) -> SliceResult:
    """Runs `encode_slice`, and enlarges each buffer that is full, for this call only.

    `texts` is `job.texts`, or a part of them, packed. The result's memory stays reserved.
    """
    _, encode_flags, with_word_ids, token_limit, _ = job
    begin, end, first_text, end_text = text_slice
    starts = np.empty(end_text - first_text + 1, np.int64)
    # A token for each byte, plus a prefix, is too few only if a normalizer lengthens the text.
    capacity = min(end - begin, len(starts) * (token_limit + TEXT_BLOCK_BYTES))
    capacity += 2 * len(starts) + block.TOKEN_PADDING
    with_offsets = (encode_flags & OFFSET_UNIT_MASK) != 0
    token_bytes = 16 if with_offsets else 4
    reserve_memory(reserved_bytes := token_bytes * capacity)
    if with_offsets:
        tokens = allocate_tokens(np.empty, capacity, True)
    else:
        tokens = Tokens(np.empty(capacity, np.int32), _EMPTY, _EMPTY)
    borrowed = workspace = borrow_workspace()
    try:
        resume, scratch_bytes = False, 0
        while True:
            out = tokens._replace(word_ids=_EMPTY) if with_offsets and not with_word_ids else tokens
            status = encode_slice.run(
                setup, workspace, texts.data, texts.offsets, begin, end, first_text,
                token_limit, out, starts, resume,
            )  # fmt: skip
            totals = workspace.value.progress[block.TOKEN_TOTAL : block.WORD_TOTAL + 1]
            count, unit_count, word_count = totals.tolist()
            if status == block.DONE:
                break
            resume, required = True, int(workspace.value.pending.counters[block.REQUIRED_SIZE])
            if status == block.SCRATCH_FULL:
                length = _compute_scratch_length(required, len(workspace.value.pending.scratch))
                resize_reservation(scratch_bytes, 8 * length)
                scratch_bytes = 8 * length
                workspace = _replace_pending(workspace, scratch=np.empty(length, np.int64))
                continue
            length = required + required // 8 + _PENDING_TOKEN_COUNT
            if status == block.PENDING_TOKENS_FULL:
                reserve_memory(token_bytes * length)
                reserved_bytes += token_bytes * length
                larger = allocate_tokens(np.empty, length, with_offsets)
                workspace = _replace_pending(workspace, tokens=larger)
                # With more tokens than bytes, the output would be full in the next attempt.
                if required <= end - begin:
                    continue
                length += count
            length = max(length, 2 * len(tokens.ids))
            reserve_memory(token_bytes * length)
            reserved_bytes += token_bytes * length
            tokens = slices.grow_tokens(tokens, count, length, with_offsets, SINGLE_THREAD)
    finally:
        idle_workspaces.append(borrowed)
    if count >= _MIN_SHRUNK_TOKENS:  # The arrays own their memory, and have no views yet.
        for array, length in zip(tokens, (count, 2 * count, count), strict=True):
            array.resize(min(length, len(array)), refcheck=False)
    resize_reservation(reserved_bytes + scratch_bytes, token_bytes * count)
    return SliceResult(slice_tokens(tokens, 0, count), starts, unit_count, word_count)
