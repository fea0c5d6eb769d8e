"""The options of a chunk call, and its result as arrays or as Python objects."""

from itertools import chain, pairwise, repeat
from typing import Any

import numpy as np

from tokenport.batch.tensors import build_prompt_error
from tokenport.chunking.search import find_chunks
from tokenport.chunking.sections import RangeEncoder, group_items
from tokenport.chunking.selection import ChunkLimits
from tokenport.engines.cpu.engine import CpuEngine
from tokenport.engines.encoder import Encoder
from tokenport.errors import LimitError
from tokenport.jit import I64, U8, kernel
from tokenport.jit.intrinsics import count_set_bits
from tokenport.jit.vectors import load_vector, to_bit_mask
from tokenport.kernels.segment import SPLITS_SPECIAL
from tokenport.options import NO_LIMIT, ChunkOptions, parse_options
from tokenport.results import Chunk, ChunkTable
from tokenport.runtime.supervision import MemoryScope, reserve_memory
from tokenport.runtime.threads import SINGLE_THREAD, Threads

_MIN_BYTES_PER_THREAD, _MAX_GROUP_BYTES = 1 << 18, 1 << 20
# For each chunk: in the result, in arrays while they are sorted, and as a Python object.
_RESULT_BYTES, _ARRAY_BYTES, _OBJECT_BYTES = 24, 96, 320


def build_chunks(encoder: Encoder, texts: Any, options: dict[str, Any]) -> list[list[Chunk]]:
    texts = (texts,) if isinstance(texts, str) else texts
    table = locate_chunks(encoder, texts, options)
    begins, ends = table.byte_ranges.T
    reserve_memory(4 * int((ends - begins).sum()) + _OBJECT_BYTES * len(begins))
    starts, stops = table.starts.tolist(), table.ends.tolist()
    if isinstance(texts, list | tuple) and options.get("offset_unit") in (None, "char"):
        rows = np.repeat(np.arange(len(texts)), np.diff(table.row_offsets)).tolist()
        strings = map(str.__getitem__, map(texts.__getitem__, rows), map(slice, starts, stops))
    else:
        views = map(table.data.data.__getitem__, map(slice, begins.tolist(), ends.tolist()))
        strings = map(str, views, repeat("utf-8"))
    # `Chunk(...)` would run Python code for each chunk.
    fields = zip(strings, starts, stops, table.counts.tolist(), strict=True)
    chunks: list[Any] = list(map(tuple.__new__, repeat(Chunk), fields))
    return [chunks[first:last] for first, last in pairwise(table.row_offsets.tolist())]


def locate_chunks(encoder: Encoder, raw_texts: Any, options: dict[str, Any]) -> ChunkTable:
    parsed = parse_options(ChunkOptions, options)
    encode_options = parsed.model_dump(exclude_none=True, exclude={"offset_unit"})
    # Windows have the same rules for `max_length` and `stride`.
    call = encoder.prepare(raw_texts, None, encode_options | {"return_overflowing_tokens": True})
    engine, resources = encoder.engines.host.engine, encoder.resources
    compiled = engine.compiled if isinstance(engine, CpuEngine) else None
    threads = encoder.engines.host.threads if compiled else SINGLE_THREAD
    texts, layout = call.inputs.texts.pack(threads), call.resolved.layout
    max_bytes = NO_LIMIT if compiled else resources.max_reference_bytes
    if texts.size > max_bytes:
        call.count()  # Raises the reference engine's LimitError.
    special_count, copies = layout.special_count, max(layout.first_copies, 1)
    half_length = -(-(layout.max_text_tokens + special_count) // 2)
    prompt, prompt_count = call.resolved.prompt, 0
    if prompt:  # Whitespace at its end usually becomes part of the text's first token.
        bare = {"prompt": prompt.rstrip(), "prompt_name": None, "add_special_tokens": False}
        prompt_count = int(encoder.prepare("", None, encode_options | bare).count().counts[0])
    max_tokens = layout.max_text_tokens // copies - prompt_count
    if prompt and max_tokens <= parsed.stride:
        raise build_prompt_error(layout, prompt_count)
    min_tokens = -((special_count - half_length) // copies) - prompt_count
    limits = ChunkLimits(max_tokens, min_tokens, parsed.stride, bool(prompt))
    flags = call.resolved.encode_flags & SPLITS_SPECIAL
    ranges = RangeEncoder(texts.data, engine, compiled, flags, max_bytes, prompt, prompt_count)
    chunks = _find_all_chunks(ranges, texts.offsets, limits, threads, resources.max_result_bytes)
    begins, ends, counts = chunks.take(chunks[0].argsort(kind="stable"), axis=1)
    row_offsets, byte_ranges = begins.searchsorted(texts.offsets), np.stack([begins, ends], 1)
    text_starts = texts.offsets[:-1].repeat(np.diff(row_offsets))
    starts, stops = begins - text_starts, ends - text_starts
    for offsets in (starts, stops) if parsed.offset_unit != "byte" else ():
        _convert_offsets.run(texts.data, text_starts, parsed.offset_unit == "utf16", offsets)
    counts = special_count + (prompt_count + counts) * layout.first_copies
    return ChunkTable(row_offsets, starts, stops, counts, texts.data, byte_ranges)


def _find_all_chunks(
    encoder: RangeEncoder, offsets: I64, limits: ChunkLimits, threads: Threads, max_bytes: int
) -> I64:
    """Three rows, in no order: each chunk's begin and end in bytes, and its token count."""
    result_bytes, size = 0, int(offsets[-1])
    reserve_memory(16 * (len(offsets) - 1))

    def find_group_chunks(group: slice) -> list[I64]:
        nonlocal result_bytes
        base, tables = offsets[group.start], []
        group_encoder = encoder._replace(data=encoder.data[base:])
        group_offsets = offsets[group.start : group.stop + 1] - base
        with MemoryScope():
            for chunks in find_chunks(group_encoder, group_offsets, group.start, limits):
                size = int((chunks[1] - chunks[0]).sum()) + _RESULT_BYTES * chunks.shape[1]
                result_bytes += size
                if result_bytes > max_bytes:
                    reason = f"the chunks would take at least {result_bytes} bytes, over the limit "
                    reason += f"of {max_bytes}; send fewer texts, or ask for a smaller stride"
                    raise LimitError(reason)
                reserve_memory(_ARRAY_BYTES * chunks.shape[1])
                tables.append(chunks + np.array([[base], [base], [0]]))
        reserve_memory(_ARRAY_BYTES * sum(table.shape[1] for table in tables))
        return tables

    group_bytes = size // threads.get_count(size // _MIN_BYTES_PER_THREAD)
    group_bytes //= group_bytes // _MAX_GROUP_BYTES + 1
    tables = threads.map_items(find_group_chunks, list(group_items(offsets, group_bytes)))
    return np.concatenate([np.empty((3, 0), np.int64), *chain.from_iterable(tables)], axis=1)


@kernel
def _convert_offsets(data: U8, text_starts: I64, is_utf16: int, offsets: I64) -> None:
    """Converts each chunk's offset in its text, in place, from bytes to characters or UTF-16."""
    position = unit_count = 0
    for chunk in range(len(offsets)):
        if position <= text_starts[chunk]:
            position, unit_count = text_starts[chunk], 0
        end = text_starts[chunk] + offsets[chunk]
        for base in range(position, end, 32):
            block, mask = load_vector(data, base, 32), (1 << min(end - base, 32)) - 1
            unit_count += count_set_bits(to_bit_mask((block & 0xC0) != 0x80) & mask)
            unit_count += count_set_bits(to_bit_mask(block >= 0xF0) & mask) * is_utf16
        position, offsets[chunk] = end, unit_count
