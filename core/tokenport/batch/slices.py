"""An engine's input and output, and the slices that a large batch is split into."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from tokenport.batch.arrays import copy_array
from tokenport.batch.texts import Texts, UnpackedTexts
from tokenport.jit import I64, U8, kernel
from tokenport.kernels.boundaries import find_next_boundary
from tokenport.kernels.buffers import Tokens, slice_tokens
from tokenport.kernels.tables import BoundaryTables
from tokenport.runtime.threads import Threads

Allocator = Callable[[int, Any], Any]
"""Returns an array of a length and a dtype, on either device."""


class EncodeJob(NamedTuple):
    texts: Texts | UnpackedTexts
    encode_flags: int
    with_word_ids: bool
    """If false, tokens with spans still have a `word_ids` array, with undefined values."""
    token_limit: int
    """Encoding of a text may stop once it has this many tokens."""
    counts_only: bool = False
    """Only `starts` is needed, so the result may have no tokens."""


class Slice(NamedTuple):
    """A range of a batch between two safe boundaries, and the texts that start in it."""

    begin: int
    end: int
    first_text: int
    end_text: int


class SliceResult(NamedTuple):
    """A slice's tokens. Those before `starts[0]` continue a text from a previous slice."""

    tokens: Tokens
    starts: I64
    """The first token of each of the slice's texts, and the end."""
    unit_count: int
    word_count: int
    """With `unit_count`: the words and offset units of the last text's part in this slice."""


def get_full_slice(texts: Texts | UnpackedTexts) -> Slice:
    return Slice(0, texts.size, 0, len(texts.offsets) - 1)


def split_slice(texts: Texts, tables: BoundaryTables | None, span: Slice, size: int) -> list[Slice]:
    """Splits `span` into slices of about `size` bytes. Without `tables`, no text is split."""
    slices, begin, first_text = [], span.begin, span.first_text
    while (end := begin + size) < span.end:
        next_text = int(np.searchsorted(texts.offsets, end))
        text_end = min(int(texts.offsets[next_text]), span.end)
        end = text_end if tables is None else _find_boundary.run(tables, texts.data, end, text_end)
        if end == span.end:
            break
        slices.append(Slice(begin, end, first_text, next_text))
        begin, first_text = end, next_text
    return [*slices, Slice(begin, span.end, first_text, span.end_text)]


@kernel
def _find_boundary(tables: BoundaryTables, text: U8, position: int, end: int) -> int:
    return find_next_boundary(tables, text, position, end)


def allocate_tokens(allocate: Allocator, count: int, with_offsets: bool) -> Tokens:
    ids, span_count = allocate(count, np.int32), count * with_offsets
    return Tokens(ids, allocate(2 * span_count, np.int32), allocate(span_count, np.int32))


def grow_tokens(
    tokens: Tokens, token_count: int, capacity: int, with_offsets: bool, threads: Threads
) -> Tokens:
    grown = allocate_tokens(threads.allocate_array, capacity, with_offsets)
    if token_count:
        for source, target in zip(slice_tokens(tokens, 0, token_count), grown, strict=True):
            copy_array(source, target, threads)
    return grown
