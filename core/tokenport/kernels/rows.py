"""Lays tokens out in rows: truncation, overflow windows, the template and padding.

A sample is a text or a pair. `plan_sample` computes its sizes, and `fill_elements` writes the
tensors. An element is an index into a flattened tensor.
"""

from typing import NamedTuple

import numpy as np

from tokenport.jit import I32, I64, U8, inline_function
from tokenport.kernels.buffers import Tokens
from tokenport.kernels.lookups import find_floor_index

NO_TRUNCATION, LONGEST_FIRST, ONLY_FIRST, ONLY_SECOND = range(4)
FIRST_TEXT, SECOND_TEXT = -1, -2  # In a template, these replace a token id.
UNLIMITED = 1 << 40
RAGGED = -1


class RowLayout(NamedTuple):
    template: I32  # For each component: a token id, FIRST_TEXT or SECOND_TEXT; then its type id.
    special_count: int
    first_copies: int
    second_copies: int
    strategy: int
    max_text_tokens: int  # Per row, without the template's tokens.
    max_first_length: int
    has_windows: int
    stride: int
    truncates_left: int
    pads_left: int
    pad_id: int


class Samples(NamedTuple):
    """Sample `i` is sequence `i * first_stride`; a pair adds `second_start + i * second_stride`."""

    sample_count: int
    first_stride: int
    second_start: int  # 0 if the samples are not pairs.
    second_stride: int
    # For each first text, or empty: how many of its leading tokens every window repeats.
    prompt_counts: I64 = np.zeros(0, np.int64)


class RowPlan(NamedTuple):
    """`plan_sample` writes counts at `sample + 1`, which prefix sums then turn into starts."""

    rows: I64
    elements: I64
    widths: I64  # The sample's longest row, or UNLIMITED if it cannot be laid out.
    truncated: U8


class TokenRange(NamedTuple):
    """The tokens of one text, of which a row has at most `truncated_length`."""

    start: int
    length: int
    truncated_length: int
    prompt_start: int  # A row's first `prompt_count` tokens are replaced by those from here.
    prompt_count: int


class PlannedRows(NamedTuple):
    layout: RowLayout
    samples: Samples
    starts: I64  # Each sequence's first token.
    plan: RowPlan
    tokens: Tokens


class Tensors(NamedTuple):
    """The per-token tensors, empty if not requested. Kernels see int64 as pairs of int32."""

    input_ids: I32
    attention_mask: I32
    token_type_ids: I32
    special_tokens_mask: I32
    sequence_ids: I32
    word_ids: I32
    offset_mapping: I32
    is_int64: int
    width: int  # The padded row length, or RAGGED.
    first_element: int  # The element at index 0, if these tensors are a part of the result.


class ElementRange(NamedTuple):
    """One thread writes the elements in `range(begin, end)` that are `lane` modulo `lane_count`."""

    begin: int
    end: int
    lane: int
    lane_count: int  # A power of two.


@inline_function
def _truncate_lengths(layout: RowLayout, first: int, second: int) -> tuple[int, int]:
    limit = layout.max_text_tokens
    if first + second <= limit or layout.strategy == NO_TRUNCATION:
        return first, second
    if layout.strategy == ONLY_FIRST:
        return limit - second, second
    if layout.strategy == ONLY_SECOND:
        return first, limit - first
    shorter = min(first, second, limit // 2)
    return (shorter, limit - shorter) if first <= second else (limit - shorter, shorter)


@inline_function
def get_token_ranges(
    layout: RowLayout, samples: Samples, starts: I64, sample: int
) -> tuple[TokenRange, TokenRange]:
    """The sample's first and second text. `starts` has each sequence's first token."""
    sequence = sample * samples.first_stride
    start, length = starts[sequence], starts[sequence + 1] - starts[sequence]
    prompt_start = start
    if length > layout.max_first_length:
        start += (length - layout.max_first_length) * layout.truncates_left
        length = layout.max_first_length
    second_start = second_length = 0
    if samples.second_start:
        sequence = samples.second_start + sample * samples.second_stride
        second_start, second_length = starts[sequence], starts[sequence + 1] - starts[sequence]
    limit, second_limit = _truncate_lengths(layout, length, second_length)
    prompt_counts = samples.prompt_counts
    prompt_count = prompt_counts[sample * samples.first_stride] if len(prompt_counts) else 0
    first = TokenRange(start, length, limit, prompt_start, min(prompt_count, length))
    return first, TokenRange(second_start, second_length, second_limit, 0, 0)


@inline_function
def get_window(layout: RowLayout, text: TokenRange, window: int) -> tuple[int, int]:
    """The start and length of `text` in row `window`. An untruncated text is in every row."""
    if text.truncated_length == text.length:
        return text.start, text.length
    skipped = window * (text.truncated_length - text.prompt_count - layout.stride)
    length = min(text.truncated_length, text.length - skipped)
    offset = text.length - skipped - length if layout.truncates_left else skipped
    return text.start + offset, length


@inline_function
def compute_row_length(layout: RowLayout, first: TokenRange, second: TokenRange, row: int) -> int:
    length = layout.special_count + layout.first_copies * get_window(layout, first, row)[1]
    return length + layout.second_copies * get_window(layout, second, row)[1]


@inline_function
def _count_rows(layout: RowLayout, first: TokenRange, second: TokenRange) -> int:
    """0 if the sample cannot be laid out."""
    if first.length + second.length <= layout.max_text_tokens:
        return 1
    if layout.strategy == LONGEST_FIRST and not layout.has_windows:
        return 1
    _, length, truncated_length, _, prompt_count = (
        second if layout.strategy == ONLY_SECOND else first
    )
    advance = truncated_length - prompt_count - layout.stride
    if layout.strategy == NO_TRUNCATION or advance <= 0:
        return 0
    return 1 + (length - truncated_length + advance - 1) // advance if layout.has_windows else 1


@inline_function
def plan_sample(
    sample: int, layout: RowLayout, samples: Samples, starts: I64, plan: RowPlan
) -> None:
    """Writes the sample's row count, unpadded element count, width and truncation to `plan`."""
    first, second = get_token_ranges(layout, samples, starts, sample)
    row_count = _count_rows(layout, first, second)
    width = element_count = compute_row_length(layout, first, second, 0)
    if row_count > 1:  # Only the last window can be shorter.
        last_length = compute_row_length(layout, first, second, row_count - 1)
        element_count = (row_count - 1) * width + last_length
    plan.rows[sample + 1], plan.elements[sample + 1] = row_count, element_count
    plan.widths[sample] = width if row_count else UNLIMITED
    if len(plan.truncated):
        sequence = sample * samples.first_stride
        is_truncated = first.truncated_length < starts[sequence + 1] - starts[sequence]
        plan.truncated[sample] = is_truncated or second.truncated_length < second.length


class _Indexes(NamedTuple):
    """The tensor indexes `start + k * stride` for `k` in `range(length)`."""

    start: int
    length: int
    stride: int
    is_int64: int


@inline_function
def _clip_range(
    out: Tensors, owned: ElementRange, element: int, length: int
) -> tuple[int, _Indexes]:
    """Intersects `length` elements with `owned`. Also returns how many precede the first match."""
    first = max(element, owned.begin)
    first += (owned.lane - first) & (owned.lane_count - 1)
    count = (min(element + length, owned.end) - first + owned.lane_count - 1) // owned.lane_count
    target = _Indexes(first - out.first_element, count, owned.lane_count, out.is_int64)
    return first - element, target


@inline_function
def _write_value(tensor: I32, is_int64: int, index: int, value: int) -> None:
    if is_int64:
        tensor[2 * index], tensor[2 * index + 1] = value, value >> 32
    else:
        tensor[index] = value


@inline_function
def _fill_constant(tensor: I32, target: _Indexes, value: int) -> None:
    if len(tensor):
        for index in range(target.length):
            _write_value(tensor, target.is_int64, target.start + index * target.stride, value)


@inline_function
def _copy_values(tensor: I32, target: _Indexes, values: I32, start: int) -> None:
    if len(tensor):
        for index in range(target.length):
            offset = index * target.stride
            _write_value(tensor, target.is_int64, target.start + offset, values[start + offset])


@inline_function
def _write_special(out: Tensors, target: _Indexes, token_id: int, type_id: int) -> None:
    """Writes a template token or padding."""
    _fill_constant(out.input_ids, target, token_id)
    _fill_constant(out.token_type_ids, target, type_id)
    _fill_constant(out.special_tokens_mask, target, 1)
    _fill_constant(out.sequence_ids, target, -1)
    _fill_constant(out.word_ids, target, -1)
    for side in range(2):
        sides = _Indexes(2 * target.start + side, target.length, 2 * target.stride, out.is_int64)
        _fill_constant(out.offset_mapping, sides, 0)


@inline_function
def _write_text(
    out: Tensors, target: _Indexes, tokens: Tokens, start: int, sequence_id: int, type_id: int
) -> None:
    _copy_values(out.input_ids, target, tokens.ids, start)
    _fill_constant(out.token_type_ids, target, type_id)
    _fill_constant(out.special_tokens_mask, target, 0)
    _fill_constant(out.sequence_ids, target, sequence_id)
    _copy_values(out.word_ids, target, tokens.word_ids, start)
    if len(out.offset_mapping):
        for index in range(target.length):
            source = 2 * (start + index * target.stride)
            element = 2 * (target.start + index * target.stride)
            _write_value(out.offset_mapping, out.is_int64, element, tokens.spans[source])
            _write_value(out.offset_mapping, out.is_int64, element + 1, tokens.spans[source + 1])


@inline_function
def fill_elements(rows: PlannedRows, out: Tensors, owned: ElementRange) -> None:
    """Writes the `owned` elements of each tensor in `out`. `rows.plan` must hold prefix sums."""
    layout, samples, starts, plan, tokens = rows
    _, target = _clip_range(out, owned, owned.begin, owned.end - owned.begin)
    _fill_constant(out.attention_mask, target, 1)
    sample_starts, scale = (plan.elements, 1) if out.width == RAGGED else (plan.rows, out.width)
    element, sample = owned.begin, -1
    while element < owned.end:
        if sample_starts[sample + 1] * scale <= element:
            sample += 1
            if sample_starts[sample + 1] * scale <= element:  # The first row, or after empty rows.
                sample = find_floor_index(sample_starts, element // scale)
        first, second = get_token_ranges(layout, samples, starts, sample)
        offset = element - sample_starts[sample] * scale
        width = plan.widths[sample] if out.width == RAGGED else out.width
        window = offset // width if offset else 0
        element += window * width - offset  # The start of the row.
        length = compute_row_length(layout, first, second, window)
        padding = 0 if out.width == RAGGED else out.width - length
        row_end = element + length + padding
        if padding:
            padding_start = element if layout.pads_left else element + length
            _, target = _clip_range(out, owned, padding_start, padding)
            _write_special(out, target, layout.pad_id, 0)
            _fill_constant(out.attention_mask, target, 0)
            element += padding * layout.pads_left
        for index in range(0, len(layout.template), 2):
            source, type_id = layout.template[index], layout.template[index + 1]
            if source >= 0:
                _write_special(out, _clip_range(out, owned, element, 1)[1], source, type_id)
                element += 1
            else:
                text = first if source == FIRST_TEXT else second
                start, length = get_window(layout, text, window)
                skipped, target = _clip_range(out, owned, element, length)
                _write_text(out, target, tokens, start + skipped, FIRST_TEXT - source, type_id)
                if text.prompt_count:
                    skipped, target = _clip_range(out, owned, element, text.prompt_count)
                    _write_text(out, target, tokens, text.prompt_start + skipped, 0, type_id)
                element += length
        element = row_end


@inline_function
def write_row_metadata(row: int, plan: RowPlan, row_offsets: I64, row_samples: I64) -> None:
    """With overflow windows: writes the row's sample, and its start in ragged tensors."""
    sample = find_floor_index(plan.rows, row)
    row_samples[row] = sample
    if len(row_offsets):
        row_offsets[row] = plan.elements[sample] + (row - plan.rows[sample]) * plan.widths[sample]
        if row + 1 == len(row_samples):
            row_offsets[row + 1] = plan.elements[sample + 1]
