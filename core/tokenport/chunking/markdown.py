"""Finds Markdown blocks: headings with the next word, and fenced code with its headings."""

import numpy as np

from tokenport.chunking import boundaries
from tokenport.chunking.boundaries import LF, SPACE, find_byte, skip_whitespace
from tokenport.chunking.sections import RangeEncoder
from tokenport.chunking.selection import find_word_end
from tokenport.jit import I64, U8, inline_function, kernel
from tokenport.jit.utf8 import read_char
from tokenport.runtime.supervision import reserve_memory

_HASH, _BACKTICK, _TILDE, _EQUALS, _HYPHEN, _ZERO, _NINE = b"#`~=-09"
_BULLETS, _NUMBER_SUFFIXES = tuple(b"-+*"), tuple(b".)")
_MAX_HEADING_LEVEL, _MIN_RUN_LENGTH, _MIN_BLOCK_BYTES, _MEMORY_PER_BLOCK = 6, 3, 3, 80


def mark_blocks(encoder: RangeEncoder, begins: I64, ends: I64, max_tokens: int, marks: U8) -> None:
    """Flags headings, and blocks that fit a chunk, in `marks`."""
    rows = np.empty((len(marks) // _MIN_BLOCK_BYTES, 2), np.int64)  # Unwritten pages use no memory.
    if len(rows := rows[: _list_blocks.run(encoder.data, begins, ends, marks, rows)]):
        reserve_memory(_MEMORY_PER_BLOCK * len(rows))
        starts = ~rows[:, 0] if encoder.prompt else rows[:, 0].copy()
        counts = encoder.count_tokens(starts, rows[:, 1])
        _mark_ranges.run(rows[counts <= max_tokens], marks)


@kernel
def _mark_ranges(ranges: I64, marks: U8) -> None:
    for index in range(0, len(ranges), 2):
        for position in range(ranges[index] + 1, ranges[index + 1]):
            marks[position] = boundaries.INSIDE_BLOCK


@inline_function
def _count_repeats(data: U8, start: int, end: int) -> int:
    position = start + 1
    while position < end and data[position] == data[start]:
        position += 1
    return position - start


@inline_function
def _skip_underline(data: U8, start: int, line_end: int, end: int) -> int:
    """The end of the line that underlines `data[start:line_end]`, or else `line_end`."""
    first = line_end + 1
    if first >= end or data[first] not in (_EQUALS, _HYPHEN, _TILDE):
        return line_end
    length, underline_end = _count_repeats(data, first, end), find_byte(data, LF, first, end)
    # Tildes open a fence, unless they span the title as in reStructuredText.
    min_length = max(line_end - start - 1, 4) if data[first] == _TILDE else _MIN_RUN_LENGTH
    is_alone = skip_whitespace(data, first + length, underline_end) == underline_end
    return underline_end if is_alone and length >= min_length else line_end


@inline_function
def _skip_list_markers(data: U8, start: int, line_end: int) -> int:
    """The position after any list markers at `start`, such as `- ` and `12. `."""
    while True:
        last = start
        while last < line_end and _ZERO <= data[last] <= _NINE:
            last += 1
        is_marker = data[last] in _BULLETS if last == start else data[last] in _NUMBER_SUFFIXES
        if not is_marker or not last + 1 < skip_whitespace(data, last + 1, line_end) < line_end:
            return start
        start = skip_whitespace(data, last + 1, line_end)


@kernel
def _list_blocks(data: U8, begins: I64, ends: I64, marks: U8, out: I64) -> int:
    """Writes each block's begin and end to `out`, and returns their count. Blocks may be nested."""
    count = 0
    for text in range(len(begins)):
        # Outside fenced code, any lines from `begin` to `start` are headings.
        begin, start, end, fence_byte, fence_length = begins[text], begins[text], ends[text], 0, 0
        starts_paragraph, follows_heading, follows_comment = True, False, False
        while start < end:
            line_end, block_end, is_heading = find_byte(data, LF, start, end), 0, False
            run_start = start if fence_length else _skip_list_markers(data, start, line_end)
            byte, run_length = data[run_start], _count_repeats(data, run_start, line_end)
            run_end, is_comment = run_start + run_length, data[start] == _HASH
            is_fence = byte in (_BACKTICK, _TILDE) and run_length >= _MIN_RUN_LENGTH
            if fence_length:
                is_fence = byte == fence_byte and run_length >= fence_length
                if is_fence and skip_whitespace(data, run_end, line_end) == line_end:
                    fence_length, block_end = 0, run_end
            elif is_fence and find_byte(data, _BACKTICK, run_end, line_end) == line_end:
                fence_byte, fence_length = byte, run_length
            elif start == begins[text] or data[start - 1] == LF:
                is_heading = is_comment and run_length <= _MAX_HEADING_LEVEL
                is_heading &= run_end == end or data[run_end] <= SPACE
                if starts_paragraph and not is_heading:
                    title_end, line_end = line_end, _skip_underline(data, start, line_end, end)
                    is_heading = line_end > title_end
            if is_heading and begin == start and not follows_comment:
                marks[start] = boundaries.STARTS_HEADING
            if follows_heading and not is_heading:
                block_end = find_word_end(data, start + read_char(data, start)[1], end)
            if block_end:
                out[2 * count], out[2 * count + 1], count = begin, block_end, count + 1
            start, follows_heading = skip_whitespace(data, line_end, end), is_heading
            begin = begin if is_heading or fence_length else start
            starts_paragraph = is_heading or start > line_end + 1
            follows_comment = is_comment and not starts_paragraph  # As `#---` in source code.
    return count
