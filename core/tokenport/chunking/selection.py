"""The kernel that selects each text's chunks, in order, as far as the known counts allow."""

from typing import NamedTuple

from tokenport.chunking import boundaries
from tokenport.chunking.boundaries import NO_BOUNDARY, TOKEN, WORD, MarkedText, skip_whitespace
from tokenport.chunking.queries import ESTIMATE_COUNT, CountQueries, count_tokens
from tokenport.chunking.sections import Sections, estimate_position, find_section
from tokenport.jit import I32, I64, U8, inline_function, kernel

MAX_LOOKAHEAD = 256
_FIRST_STEP_BYTES = 8
_LONG_SECTION = 8
"""In units of `Sections.spacing`."""
_MAX_WORD_BYTES = 48
_LONG_WHITESPACE_BYTES, _MARK_AHEAD_BYTES = 256, 1 << 14


class ChunkLimits(NamedTuple):
    """In tokens of the text, without the template's and `RangeEncoder.prompt_count`."""

    max_tokens: int
    min_tokens: int
    """A chunk with this many is half full."""
    stride: int
    has_prompt: int


class ChunkSearch(NamedTuple):
    """The arrays from `begins` on have an element for each text."""

    data: U8
    marks: U8
    """`MarkedText.marks`."""
    grapheme_table: I32
    limits: ChunkLimits
    sections: Sections
    queries: CountQueries
    begins: I64
    ends: I64
    starts: I64
    """Where the next chunk starts."""
    covered: I64
    """Where the previous chunk ended."""
    marked_ends: I64
    """How far `marks` is filled in."""
    required_ends: I64
    """How far `marks` must be filled in before the next run."""
    lookaheads: I64
    """How many chunks to select on estimates in one run. It adapts to how many proved right."""


@inline_function
def _require_marks(state: ChunkSearch, index: int, end: int) -> None:
    """Marks cost more than all counts, so they are computed on demand."""
    if state.marked_ends[index] < end:
        # Marks influence the chunks, and the batch decides which estimates are made.
        if not state.queries.counters[ESTIMATE_COUNT]:
            end = min(end + _MARK_AHEAD_BYTES, state.ends[index])
            state.required_ends[index] = state.sections.ends[find_section(state.sections, end - 1)]
            if state.required_ends[index] - end >= _MARK_AHEAD_BYTES:
                state.required_ends[index] = boundaries.find_char_start(state.data, end)
        state.queries.counters[ESTIMATE_COUNT] += 1


@inline_function
def _count_range(state: ChunkSearch, text: MarkedText, begin: int, end: int, is_chunk: bool) -> int:
    """`count_tokens`, but where there are marks, they give the estimate for a pending count."""
    estimate_count = state.queries.counters[ESTIMATE_COUNT]
    has_prompt = is_chunk * state.limits.has_prompt
    token_count = count_tokens(state.sections, state.queries, begin, end, has_prompt)
    if end <= text.marked_end and state.queries.counters[ESTIMATE_COUNT] > estimate_count:
        token_count = 0
        for position in range(begin + 1, end + 1):
            token_count += text.marks[position] & boundaries.TOKEN_COUNT_MASK
    return token_count


@inline_function
def _skip_tokens(text: MarkedText, position: int, token_count: int) -> int:
    """The position `token_count` tokens later by the marks, or the end of the marks."""
    while token_count > 0 and position < text.marked_end:
        position += 1
        token_count -= text.marks[position] & boundaries.TOKEN_COUNT_MASK
    return position


@inline_function
def _search_boundary(
    state: ChunkSearch, text: MarkedText, strength: int, fixed: int, low: int, high: int, guess: int
) -> tuple[int, int]:
    """The boundary in (low, high) that gives the longest range that fits, and the range's tokens.

    The boundary has at least `strength`. A chunk runs from `fixed` to it; an overlap (where
    `fixed == high`) from it to `fixed`. The search is exponential from `guess`, and then binary.
    """
    is_overlap, step = fixed == high, 1 if strength == TOKEN else _FIRST_STEP_BYTES
    max_tokens = state.limits.stride if is_overlap else state.limits.max_tokens
    best, best_count, position = NO_BOUNDARY, 0, min(max(guess, low + 1), high - 1)
    while low + 1 < high:
        boundary, goes_up = boundaries.find_last_boundary(text, strength, low, position), True
        if boundary != NO_BOUNDARY:
            begin = skip_whitespace(text.data, boundary, fixed) if is_overlap else fixed
            token_count = _count_range(state, text, begin, max(boundary, fixed), not is_overlap)
            if strength == TOKEN and token_count == max_tokens:
                return boundary, token_count
            fits = token_count <= max_tokens
            if fits:
                best, best_count = boundary, token_count
            goes_up = fits != is_overlap
        if goes_up:
            low, position = position, min(position + step, (position + high) // 2)
        else:
            high, position = boundary, max(boundary - step, (low + boundary) // 2)
        step = min(2 * step, high - low)
    return best, best_count


@inline_function
def find_word_end(data: U8, position: int, text_end: int) -> int:
    """A prefix of a word may have more tokens than the word, so its count is no upper bound."""
    for end in range(position, position + _MAX_WORD_BYTES):
        if end == text_end or data[end] <= boundaries.SPACE:
            return end
    return position


@inline_function
def _find_upper_end(
    state: ChunkSearch, text: MarkedText, start: int, guess: int
) -> tuple[int, int]:
    """An end soon after `guess` that exceeds `max_tokens`, or else `text.end`; and its tokens."""
    sections, position, step = state.sections, guess, state.sections.spacing
    while True:
        end = sections.ends[find_section(sections, position)]  # Needs no query.
        if end - position > _LONG_SECTION * sections.spacing:
            end = boundaries.find_char_start(text.data, position + sections.spacing)
            end = find_word_end(text.data, end, text.end)
        token_count = _count_range(state, text, start, end, True)
        if token_count > state.limits.max_tokens or end == text.end:
            return end, token_count
        position, step = min(end + step, text.end - 1), 2 * step


@inline_function
def _estimate_end(state: ChunkSearch, text: MarkedText, start: int, covered: int) -> int:
    """The last position within `max_tokens` of `start`, or -1 if more marks are needed first.

    Interpolation in a long section can be off by any factor, and each count there is expensive.
    """
    sections, max_tokens, last = state.sections, state.limits.max_tokens, text.end - 1
    if start < text.marked_end:
        overlap_tokens = _count_range(state, text, start, covered, True) if start < covered else 0
        position = _skip_tokens(text, max(start, covered), max_tokens - overlap_tokens + 1)
        if position < text.marked_end or position == text.end:
            return position - 1
    position = estimate_position(sections, start, max_tokens, start, last)
    for index in (find_section(sections, start), find_section(sections, position)):
        if sections.ends[index] - sections.begins[index] > _LONG_SECTION * sections.spacing:
            return -1 if start > text.begin or position < last else position
    return position


@inline_function
def _find_overlap(
    state: ChunkSearch, text: MarkedText, index: int, start: int, end: int, count: int, weakest: int
) -> int:
    """The boundary before the overlap of [start, end), which has `count` tokens; or else `end`."""
    if end <= text.marked_end:
        guess = _skip_tokens(text, start, count - state.limits.stride)
    else:
        guess = estimate_position(state.sections, end - 1, -state.limits.stride, start, end - 1)
    for strength in (boundaries.SENTENCE, boundaries.STOP, weakest):
        _require_marks(state, index, end if strength == TOKEN else 0)
        boundary = _search_boundary(state, text, strength, end, start, end, guess)[0]
        if boundary != NO_BOUNDARY:
            return boundary
    return end


@inline_function
def _select_chunk(state: ChunkSearch, index: int, start: int, covered: int) -> tuple[int, int, int]:
    """The chunk's end (or NO_BOUNDARY) and tokens, and the boundary before the next chunk."""
    begin, end, marked_end = state.begins[index], state.ends[index], state.marked_ends[index]
    text = MarkedText(state.data, begin, end, state.marks, marked_end, state.grapheme_table)
    max_tokens, min_tokens, stride, _ = state.limits
    guess = _estimate_end(state, text, start, covered)
    if guess < 0:
        _require_marks(state, index, max(2 * text.marked_end - start, start + 1))
        return NO_BOUNDARY, 0, covered
    upper, count = _find_upper_end(state, text, start, guess)
    if count <= max_tokens:
        return upper, count, upper
    scan_end = upper + _LONG_WHITESPACE_BYTES
    if skip_whitespace(text.data, upper, min(scan_end, text.end)) >= scan_end:
        # Only a chunk that can end at long whitespace scans it, not all that overlap before it.
        word_end = boundaries.skip_whitespace_back(text.data, upper, start)
        upper = word_end if _count_range(state, text, start, word_end, True) > max_tokens else upper
    # A chunk with an overlap splits no cluster, since that may fit without the overlap.
    weakest = boundaries.GRAPHEME if start < covered else boundaries.CHARACTER
    for strength in range(boundaries.HEADING, weakest - 1, -1):
        if strength == TOKEN:
            _require_marks(state, index, upper)
        # Above WORD, boundaries are far apart, and the last one nearly always fits.
        low, first_guess = max(covered, start), upper if strength > WORD else guess
        end, count = _search_boundary(state, text, strength, start, low, upper, first_guess)
        if end <= covered:
            continue
        next_mark = text.marks[skip_whitespace(text.data, end, text.end) + 1]
        precedes_block = strength <= WORD and (next_mark & boundaries.INSIDE_BLOCK) != 0
        if count >= min_tokens or strength < TOKEN or precedes_block:
            is_unspaced = boundaries.is_after_unspaced(text.data, end)
            splits_word = strength <= TOKEN and (precedes_block or not is_unspaced)
            if splits_word and start < covered < skip_whitespace(text.data, covered, text.end):
                break  # The word or block may fit in a chunk without the overlap.
            if not stride:
                return end, count, end
            min_strength = TOKEN if strength < WORD or is_unspaced else WORD
            return end, count, _find_overlap(state, text, index, start, end, count, min_strength)
    return NO_BOUNDARY, 0, covered


@kernel
def select_chunks(
    state: ChunkSearch, indexes: I64, max_bytes: int, begins: I64, ends: I64, counts: I64
) -> int:
    """Selects the next chunks of the texts at `indexes`, and returns how many it wrote.

    A chunk is written, and `state` advanced, only while no estimate was used for that text.
    Later chunks only add the queries that they need. Stops when `begins` is full, or
    after `max_bytes` of chunks, which a large stride multiplies. Returns `~position` if the
    character at `position` alone exceeds `max_tokens`.
    """
    counters, chunk_count = state.queries.counters, 0
    for item in range(len(indexes)):
        index, first_chunk, counters[ESTIMATE_COUNT] = indexes[item], chunk_count, 0
        start, covered, lookahead = state.starts[index], state.covered[index], 0
        while start < state.ends[index] and chunk_count < len(begins) and max_bytes > 0:
            end, token_count, boundary = _select_chunk(state, index, start, covered)
            next_start = skip_whitespace(state.data, boundary, state.ends[index])
            if end != NO_BOUNDARY:
                covered, max_bytes = end, max_bytes - (max(end, next_start) - start)
            elif start >= covered:  # Otherwise the chunk is selected again, without its overlap.
                if counters[ESTIMATE_COUNT]:
                    break
                return int(~start)
            if not counters[ESTIMATE_COUNT]:
                state.starts[index], state.covered[index] = next_start, covered
                begins[chunk_count], ends[chunk_count] = start, end
                counts[chunk_count] = token_count
                chunk_count += end != NO_BOUNDARY
            else:
                lookahead += 1
                if lookahead >= state.lookaheads[index]:
                    break
            start = next_start
        if chunk_count > first_chunk:
            lookahead = max(2 * (chunk_count - first_chunk), state.lookaheads[index] // 2)
            state.lookaheads[index] = min(lookahead, MAX_LOOKAHEAD)
    return chunk_count
