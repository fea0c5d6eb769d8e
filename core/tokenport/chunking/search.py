"""Finds chunks in rounds: `select_chunks` runs, and the tokenizer answers its queries."""

from collections.abc import Iterator

import numpy as np

from tokenport.chunking import boundaries
from tokenport.chunking.markdown import mark_blocks
from tokenport.chunking.queries import ANSWER_COUNT, BYTES_PER_QUERY, CountQueries, allocate_queries
from tokenport.chunking.sections import RangeEncoder, build_sections
from tokenport.chunking.selection import MAX_LOOKAHEAD, ChunkLimits, ChunkSearch, select_chunks
from tokenport.errors import InvalidRequestError
from tokenport.jit import I64, U8, kernel
from tokenport.runtime.supervision import check_cancelled, release_memory, reserve_memory

_MAX_ROUND_CHUNKS, _MAX_ROUND_BYTES, _MAX_INITIAL_QUERIES = 1 << 13, 1 << 21, 1 << 15
_BYTES_PER_TEXT, _MIN_LOOKAHEAD = 128, 4
# Shorter sections cost more to find and count, but shorten the edges that are counted again.
_MIN_SPACING, _MAX_SPACING = 8, 256


def find_chunks(
    encoder: RangeEncoder, offsets: I64, first_text: int, limits: ChunkLimits
) -> Iterator[I64]:
    """Yields the begins, ends and token counts of each round, as rows of one reused array.

    `offsets` divide `encoder.data` into texts. `first_text` is the first one's index, for errors.
    """
    data, max_tokens = encoder.data, limits.max_tokens
    begins, ends = offsets[:-1].copy(), offsets[1:].copy()
    _trim_texts.run(data, begins, ends)
    begins, ends = begins[has_text := begins < ends], ends[has_text]
    if not (text_count := len(begins)):
        return
    size, spacing = int(ends[-1]), min(max(3 * max_tokens // 4, _MIN_SPACING), _MAX_SPACING)
    # A chunk that ends with a section needs no query there. An overlap needs several regardless.
    min_length = spacing if limits.stride else max(spacing // 6, _MIN_SPACING)
    sections = build_sections(encoder, begins, ends, spacing, min_length)
    reserve_memory(size + _BYTES_PER_TEXT * text_count)
    marks, table = np.zeros(size + 1, np.uint8), boundaries.load_grapheme_table()
    mark_blocks(encoder, begins, ends, max_tokens, marks)
    # Lookahead saves rounds, but wastes queries unless sections are short and end at lines.
    lookahead = MAX_LOOKAHEAD // (1 if min_length < spacing else text_count)
    lookahead = max(lookahead * (2 * spacing * len(sections.begins) > size), _MIN_LOOKAHEAD)
    progress = begins, ends, *np.array([begins] * 4), np.full(text_count, lookahead)
    queries = allocate_queries(min(64 + 2 * size // spacing, _MAX_INITIAL_QUERIES))
    state = ChunkSearch(data, marks, table, limits, sections, queries, *progress)
    chunks, indexes = np.empty((3, min(size, _MAX_ROUND_CHUNKS)), np.int64), np.arange(text_count)
    while len(indexes):
        check_cancelled()
        count = select_chunks.run(state, indexes, min(2 * size, _MAX_ROUND_BYTES), *chunks)
        if count < 0:
            index = int(offsets.searchsorted(~count, "right")) - 1
            reason = f"the character at byte {~count - offsets[index]} takes more than the "
            reason += f"{max_tokens} tokens that max_length leaves for text; raise max_length"
            raise InvalidRequestError(reason, f"texts[{first_text + index}]")
        if count:
            yield chunks[:, :count]
        state = state._replace(queries=_answer_queries(encoder, state))
        indexes = indexes[state.starts[indexes] < ends[indexes]]
        if len(unmarked := indexes[state.marked_ends[indexes] < state.required_ends[indexes]]):
            _fill_marks(encoder, state, unmarked)


def _answer_queries(encoder: RangeEncoder, state: ChunkSearch) -> CountQueries:
    """Replaces a full table by an empty one, with capacity to repeat the queries still needed."""
    query_count, answer_count, _ = (queries := state.queries).counters.tolist()
    if query_count == len(queries.ends):
        is_unfinished = queries.ends > state.starts[state.ends.searchsorted(queries.ends)]
        release_memory(BYTES_PER_QUERY * query_count)
        return allocate_queries(max(4 * int(is_unfinished.sum()), query_count - 1))
    if query_count > answer_count:
        new = slice(answer_count, query_count)
        queries.counts[new] = encoder.count_tokens(queries.begins[new], queries.ends[new])
        queries.counters[ANSWER_COUNT] = query_count
    return queries


def _fill_marks(encoder: RangeEncoder, state: ChunkSearch, indexes: I64) -> None:
    starts, ends = state.starts[indexes], state.required_ends[indexes]
    encoder.mark_token_ends(np.maximum(state.marked_ends[indexes], starts), ends, state.marks)
    state.marked_ends[indexes] = ends
    # The character at each end decides whether that end is inside a cluster.
    ends = np.minimum(ends + 1, state.ends[indexes])
    boundaries.mark_clusters.run(state.grapheme_table, state.data, starts, ends, state.marks)


@kernel
def _trim_texts(data: U8, begins: I64, ends: I64) -> None:
    """Moves `begins` and `ends` inwards past whitespace, until they meet at the latest."""
    for index in range(len(begins)):
        begins[index] = boundaries.skip_whitespace(data, begins[index], ends[index])
        ends[index] = boundaries.skip_whitespace_back(data, ends[index], begins[index])
