"""Runs the general pipeline on the misses that no batched kernel encodes."""

from tokenport.engines.cpu import block
from tokenport.jit import I32, U8, kernel
from tokenport.jit.struct_ref import StructRef
from tokenport.kernels.buffers import BUFFER_FULL, slice_tokens
from tokenport.kernels.segment import OFFSET_UNIT_MASK, encode_segment
from tokenport.kernels.tables import Pipeline


@kernel
def encode_fallback_segments(
    tables: StructRef[Pipeline], segments: StructRef[block.PendingSegments], text: U8, indexes: I32
) -> int:
    """Stores the results of the pending entries `indexes`. Returns DONE or a *_FULL status."""
    pipeline, pending = tables.value, segments.value
    used_count = pending.counters[block.USED_TOKEN_COUNT]
    for list_index in range(len(indexes)):
        index = indexes[list_index]
        segment = text[pending.starts[index] : pending.stops[index]]
        flags = pending.encode_flags[index]
        tokens = block.get_pending_tokens(pending, (flags & OFFSET_UNIT_MASK) != 0)
        out = slice_tokens(tokens, used_count, len(tokens.ids) - block.TOKEN_PADDING)
        # A segment that is longer than either buffer is not attempted.
        counts = BUFFER_FULL if len(segment) > len(pending.scratch) else len(segment), 0, 0
        if 0 <= counts[0] <= len(out.ids):
            counts = encode_segment(pipeline, segment, flags, pending.scratch, out)
        if counts[0] == BUFFER_FULL:
            pending.counters[block.REQUIRED_SIZE] = len(segment)
            return block.SCRATCH_FULL
        if counts[0] > len(out.ids):
            pending.counters[block.REQUIRED_SIZE] = used_count + counts[0]
            return block.PENDING_TOKENS_FULL
        block.store_result(pending, index, used_count, counts)
        used_count += counts[0]
    return block.DONE
