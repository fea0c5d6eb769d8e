"""Divides texts into sections at safe boundaries, and counts each section's tokens once.

The tokens on one side of a safe boundary do not depend on the other side. So any range of a text
has the tokens of the sections inside it, plus those of the partial section at each edge.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from tokenport.batch.prompt import gather_ranges
from tokenport.batch.slices import EncodeJob, SliceResult
from tokenport.chunking import boundaries
from tokenport.chunking.boundaries import LF, TOKEN_COUNT_MASK, find_byte
from tokenport.compiler.pipeline import CompiledTokenizer
from tokenport.engines.host import Engine
from tokenport.jit import I32, I64, U8, inline_function, kernel
from tokenport.kernels.boundaries import find_next_boundary
from tokenport.kernels.offsets import BYTES
from tokenport.kernels.rows import UNLIMITED
from tokenport.kernels.tables import BoundaryTables
from tokenport.runtime.supervision import MemoryScope, reserve_memory

CONTEXT_BYTES = 2
"""The bytes before a boundary that may decide whether it is safe."""
_BYTES_PER_SECTION, _GRID_SHIFT = 128, 6
_MAX_BATCH_BYTES = 1 << 20


class RangeEncoder(NamedTuple):
    """Encodes ranges of `data`, each as a separate text, in batches of limited size."""

    data: U8
    engine: Engine
    compiled: CompiledTokenizer | None
    """None if the reference library serves the model. Then no boundary is known to be safe."""
    encode_flags: int
    max_bytes: int
    """The engine's limit for one call."""
    prompt: str
    prompt_count: int  # Approximate, because it depends on the text that follows.

    def count_tokens(self, begins: I64, ends: I64) -> I64:
        """A range given by `~begin` follows the prompt, and its count excludes `prompt_count`."""
        counts = np.empty(len(begins), np.int64)
        for group, result in self._encode_groups(begins, ends, with_offsets=False):
            np.subtract(result.starts[1:], result.starts[:-1], out=counts[group])
        return counts - self.prompt_count * (begins < 0) if self.prompt else counts

    def mark_token_ends(self, begins: I64, ends: I64, marks: U8) -> None:
        """Sets `marks[position]` to the number of tokens that end at `position`."""
        for group, result in self._encode_groups(begins, ends, with_offsets=True):
            _mark_token_ends.run(result.tokens.spans, result.starts, begins[group], marks)

    def _encode_groups(
        self, begins: I64, ends: I64, with_offsets: bool
    ) -> Iterator[tuple[slice, SliceResult]]:
        flags = self.encode_flags | (BYTES if with_offsets else 0)
        offsets = np.zeros(len(begins) + 1, np.int64)
        (ends - np.maximum(begins, ~begins) + len(self.prompt.encode())).cumsum(out=offsets[1:])
        for group in group_items(offsets, min(self.max_bytes, _MAX_BATCH_BYTES)):
            with MemoryScope():
                texts = gather_ranges(self.data, begins[group], ends[group], self.prompt)
                job = EncodeJob(texts, flags, False, UNLIMITED, counts_only=not with_offsets)
                result = self.engine.encode(job)
            yield group, result


def group_items(offsets: I64, max_size: int) -> Iterator[slice]:
    """Groups the items between `offsets`. A group spans at most `max_size`, or has one item."""
    first = 0
    while first < len(offsets) - 1:
        end = int(offsets.searchsorted(offsets[first] + max_size, "right")) - 1
        yield slice(first, first := max(end, first + 1))


@kernel
def _mark_token_ends(spans: I32, row_offsets: I64, begins: I64, marks: U8) -> None:
    """Writes token counts at `marks[begins[row] + end]`, for the end of each of `spans`.

    A token that shares its last character with the next token is counted at the end of that one.
    """
    for row in range(len(begins)):
        token_count = 0
        for token in range(row_offsets[row], row_offsets[row + 1]):
            end, token_count = spans[2 * token + 1], token_count + 1
            if token + 1 == row_offsets[row + 1] or spans[2 * token + 2] >= end:
                marks[begins[row] + end] &= boundaries.INSIDE_BLOCK | boundaries.STARTS_HEADING
                marks[begins[row] + end] |= min(token_count, TOKEN_COUNT_MASK)
                token_count = 0


class Sections(NamedTuple):
    begins: I64
    ends: I64
    origins: I64
    """Where a count must start for the section to be encoded as it is within its text.

    That is before its begin if the model treats a start specially, as by inserting a space.
    """
    context_counts: I64
    """The tokens from the origin to the begin."""
    sums: I64
    """The tokens of all previous sections."""
    grid: I64
    """For each `2 ** _GRID_SHIFT` bytes: the first section that ends after their start."""
    spacing: int
    """The target length in bytes. Sections are shorter at line breaks, and may be longer."""


def build_sections(
    encoder: RangeEncoder, begins: I64, ends: I64, spacing: int, min_length: int
) -> Sections:
    """Sections have about `spacing` bytes, or end at the first line break after `min_length`."""
    origins, size = begins, int(ends[-1])
    if compiled := encoder.compiled:  # Otherwise each text is one section.
        out = np.empty((3, len(begins) + size // min_length), np.int64)  # Mostly unwritten pages.
        tables, context = compiled.boundaries, CONTEXT_BYTES * compiled.pipeline.depends_on_start
        arguments = tables, encoder.data, begins, ends, spacing, min_length, context, out
        origins, begins, ends = out[:, : _split_texts.run(*arguments)]
    reserve_memory(_BYTES_PER_SECTION * len(begins) + 16 * (size >> _GRID_SHIFT))
    context_counts, sums = np.zeros(len(begins), np.int64), np.zeros(len(begins) + 1, np.int64)
    if len(indexes := (origins < begins).nonzero()[0]):
        context_counts[indexes] = encoder.count_tokens(origins[indexes], begins[indexes])
    np.cumsum(encoder.count_tokens(origins, ends) - context_counts, out=sums[1:])
    grid = np.bincount(-(-ends >> _GRID_SHIFT)).cumsum()
    return Sections(begins, ends, origins, context_counts, sums, grid, spacing)


@kernel
def _split_texts(
    tables: BoundaryTables, data: U8, begins: I64, ends: I64,
    spacing: int, min_length: int, context: int, out: I64,
) -> int:  # fmt: skip
    """Splits each text at safe boundaries, and returns the section count.

    `out` gets three rows: origins (`context` bytes before a boundary), begins and ends.
    """
    count, width = 0, len(out) // 3
    for text in range(len(begins)):
        origin = begin = begins[text]
        while begin < ends[text]:
            end = find_byte(data, LF, begin + min_length, min(begin + spacing, ends[text]))
            end = find_next_boundary(tables, data, end, ends[text])
            out[count], out[width + count], out[2 * width + count] = origin, begin, end
            if end < ends[text]:
                origin = boundaries.find_char_start(data, end - context)
            begin, count = end, count + 1
    return count


@inline_function
def find_section(sections: Sections, position: int) -> int:
    index = sections.grid[position >> _GRID_SHIFT]
    while sections.ends[index] <= position:
        index += 1
    return int(index)


@inline_function
def interpolate_sum(sections: Sections, position: int, base: int) -> float:
    """Estimates the tokens before `position` minus `base`, by interpolation in its section."""
    index = find_section(sections, position)
    begin, begin_sum = sections.begins[index], sections.sums[index]
    fraction = (position - begin) / (sections.ends[index] - begin)
    return float(begin_sum - base + fraction * (sections.sums[index + 1] - begin_sum))


@inline_function
def estimate_position(sections: Sections, start: int, token_count: int, low: int, high: int) -> int:
    """The position `token_count` tokens from `start` (back if negative), within [low, high]."""
    sums, index = sections.sums, find_section(sections, start)
    base = sums[index]  # Otherwise the rounding errors would depend on the preceding texts.
    target = interpolate_sum(sections, start, base) + token_count
    while sums[index + 1] - base <= target and sections.ends[index] <= high:
        index += 1
    while sums[index] - base > target and sections.begins[index] > low:
        index -= 1
    begin, section_count = sections.begins[index], max(sums[index + 1] - sums[index], 1)
    fraction = min((target - (sums[index] - base)) / section_count, 1.0)
    return int(min(max(begin + int(fraction * (sections.ends[index] - begin)), low), high))
