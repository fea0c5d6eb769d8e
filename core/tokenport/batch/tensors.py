"""Builds a batch's tensors from flat tokens: plans the rows, checks them, allocates and fills."""

from typing import Any

import numpy as np

from tokenport.batch.inputs import Inputs
from tokenport.batch.resolved import PAD_TO_LONGEST, ResolvedOptions, round_up
from tokenport.batch.slices import SliceResult
from tokenport.errors import InvalidRequestError, LimitError
from tokenport.jit import I64, kernel
from tokenport.jit.parallel import CONTINUE, ParallelKernel, Task, get_partition
from tokenport.kernels import rows
from tokenport.kernels.rows import NO_TRUNCATION, RAGGED, PlannedRows, RowPlan, Samples, Tensors
from tokenport.results import Batch
from tokenport.runtime.supervision import check_cancelled, reserve_memory
from tokenport.runtime.threads import Threads

_EMPTY_TENSORS = dict.fromkeys(Tensors._fields[:7], np.zeros(0, np.int32))
_COARSE_ESTIMATE_THRESHOLD = 1 << 16
_MIN_ELEMENTS_PER_THREAD, _MAX_ELEMENTS_PER_TASK = 1 << 14, 1 << 20
_MAX_UNRESERVED_SAMPLES, _PLAN_BYTES_PER_SAMPLE = 1 << 15, 25


@kernel
def _plan_rows(
    layout: rows.RowLayout, samples: Samples, starts: I64, plan: RowPlan
) -> tuple[int, int, int]:
    """Fills `plan`, with prefix sums. Returns the total rows and elements, and the widest row."""
    plan.rows[0] = plan.elements[0] = max_width = 0
    for index in range(samples.sample_count):
        rows.plan_sample(index, layout, samples, starts, plan)
        plan.rows[index + 1] += plan.rows[index]
        plan.elements[index + 1] += plan.elements[index]
        max_width = max(max_width, plan.widths[index])
    return plan.rows[samples.sample_count], plan.elements[samples.sample_count], max_width


@ParallelKernel
def _fill_partition(task: Task, planned: PlannedRows, out: Tensors, start: int, size: int) -> int:
    """Writes this task's part of the `size` elements from `start`."""
    begin, end = get_partition(size, task)
    rows.fill_elements(planned, out, rows.ElementRange(start + begin, start + end, 0, 1))
    return CONTINUE


@kernel
def _describe_rows(plan: RowPlan, row_offsets: I64, row_samples: I64) -> None:
    for row in range(len(row_samples)):
        rows.write_row_metadata(row, plan, row_offsets, row_samples)


def plan_rows(
    layout: rows.RowLayout, samples: Samples, starts: I64, reports_truncation: bool
) -> tuple[RowPlan, int, int, int]:
    if (count := samples.sample_count) > _MAX_UNRESERVED_SAMPLES:
        reserve_memory(_PLAN_BYTES_PER_SAMPLE * count)
    sums = np.empty(count + 1, np.int64), np.empty(count + 1, np.int64)
    plan = RowPlan(*sums, np.empty(count, np.int64), np.empty(count * reports_truncation, np.uint8))
    return plan, *_plan_rows.run(layout, samples, starts, plan)


class RowWriter:
    """Allocates and fills tensors on the CPU. `export_array` converts a host array for a result."""

    device = "cpu"

    def __init__(self, threads: Threads) -> None:
        self.threads = threads
        self.allocate_result: Any = threads.allocate_array
        self.export_array: Any = np.asarray

    def fill_rows(self, planned: PlannedRows, out: Tensors, element_count: int, /) -> None:
        thread_count = self.threads.get_count(element_count // _MIN_ELEMENTS_PER_THREAD)
        for start in range(0, element_count, max_size := thread_count * _MAX_ELEMENTS_PER_TASK):
            check_cancelled()
            size = min(max_size, element_count - start)
            _fill_partition.run(thread_count, thread_count, planned, out, start, size)


def build_batch(
    writer: RowWriter, resolved: ResolvedOptions, inputs: Inputs, flat: SliceResult, max_bytes: int
) -> Batch:
    layout, samples, starts = resolved.layout, inputs.samples, flat.starts
    plan, row_count, element_count, max_width = plan_rows(
        layout, samples, starts, resolved.reports_truncation
    )
    width = resolved.width if row_count else min(resolved.width, 0)
    if max_width == rows.UNLIMITED or PAD_TO_LONGEST < width < max_width:
        raise _build_row_error(resolved, samples, starts, int(plan.widths.argmax()))
    if width == PAD_TO_LONGEST:
        width = round_up(max_width, resolved.pad_multiple)
    if width != RAGGED:
        element_count = row_count * width
    elif row_count * max_width >= 1 << 63:  # The kernel's sum may have overflowed.
        element_count = row_count * max_width

    names, dtype = resolved.tensor_names, resolved.dtype
    element_bytes = dtype.itemsize * (len(names) + ("offset_mapping" in names))
    if (size := element_count * element_bytes + 16 * row_count) > max_bytes:
        raise LimitError(
            f"the result would be {size} bytes ({row_count} rows), over the limit of {max_bytes}; "
            "send fewer texts, or ask for less padding, a smaller stride or fewer tensors"
        )
    reserve_memory(size)
    batch, shape = Batch(), (element_count,) if width == RAGGED else (row_count, width)
    batch.device = writer.device
    for name in names:
        batch[name] = writer.allocate_result(shape + (2,) * (name == "offset_mapping"), dtype)
    out = Tensors._make((*(_EMPTY_TENSORS | batch).values(), dtype.itemsize == 8, width, 0))
    writer.fill_rows(PlannedRows(layout, samples, starts, plan, flat.tokens), out, element_count)

    row_offsets = plan.elements
    if layout.has_windows:
        row_offsets = np.zeros((row_count + 1) * (width == RAGGED), np.int64)
        _describe_rows.run(plan, row_offsets, row_samples := np.empty(row_count, np.int64))
        batch["overflow_to_sample_mapping"] = writer.export_array(row_samples)
    if resolved.reports_truncation:
        batch["truncated"] = writer.export_array(plan.truncated).view(np.bool_)
    if width == RAGGED:
        batch["row_offsets"] = writer.export_array(row_offsets)
    return batch


def get_sequence_lengths(samples: Samples, starts: Any) -> tuple[Any, Any]:
    """The token counts of each sample's first and second text."""
    lengths, indexes = np.diff(starts), np.arange(samples.sample_count, like=starts)
    firsts = lengths[indexes * samples.first_stride]
    if not samples.second_start:
        return firsts, 0 * firsts
    return firsts, lengths[samples.second_start + indexes * samples.second_stride]


def group_words(inputs: Inputs, result: SliceResult) -> SliceResult:
    """Joins the texts that are words of one sequence, and sets each token's word id."""
    if (offsets := inputs.word_offsets) is None:
        return result
    if len(result.tokens.word_ids):
        word_ids = np.arange(len(inputs.texts)) - np.repeat(offsets[:-1], np.diff(offsets))
        result.tokens.word_ids[:] = np.repeat(word_ids.astype(np.int32), np.diff(result.starts))
    return result._replace(starts=result.starts[offsets])


def build_prompt_error(layout: rows.RowLayout, prompt_count: int) -> Exception:
    reason = f"{layout.max_text_tokens + layout.special_count} must be more than the prompt's "
    reason += f"{prompt_count} tokens plus stride ({layout.stride}), the template and any pair"
    return InvalidRequestError(reason, "max_length")


def _build_row_error(
    resolved: ResolvedOptions, samples: Samples, starts: I64, index: int
) -> Exception:
    """For the sample at `index`, which does not fit in a row."""
    layout = resolved.layout
    max_length = layout.max_text_tokens + layout.special_count
    if len(samples.prompt_counts) and layout.strategy != rows.ONLY_SECOND:
        return build_prompt_error(layout, samples.prompt_counts[index * samples.first_stride])
    if layout.strategy in (NO_TRUNCATION, rows.LONGEST_FIRST):
        first, second = (int(lengths[index]) for lengths in get_sequence_lengths(samples, starts))
        first = min(first, layout.max_first_length)
        length = layout.special_count + first * layout.first_copies + second * layout.second_copies
        reason = f"has {length} tokens, more than max_length ({max_length}); set truncation to true"
        return InvalidRequestError(f"{reason} or raise max_length", f"texts[{index}]")
    intact, truncated, remedy = "text_pairs", "texts", "use another truncation"
    if layout.strategy == rows.ONLY_SECOND:
        intact, truncated = truncated, intact
        remedy = "set max_first_length" if samples.second_start else remedy
    required = f"more than stride ({layout.stride}) tokens" if layout.stride else "a token"
    return InvalidRequestError(
        f"is not shortened by truncation `{resolved.options.truncation}`, and with it max_length "
        f"({max_length}) cannot hold {required} of {truncated}; raise max_length or {remedy}",
        f"{intact}[{index}]",
    )


def estimate_max_tokens(resolved: ResolvedOptions, inputs: Inputs) -> int:
    """An upper estimate of the tokens that a call reads or returns, made before any is encoded.

    Each byte, or character of a string, counts as a token. Padding, windows and pairing one text
    with many can multiply that. The estimate is for scheduling; limits use exact sizes.
    """
    layout, width, multiple = resolved.layout, resolved.width, resolved.pad_multiple
    samples, size, special_count = inputs.samples, inputs.texts.size, layout.special_count
    count, prompt_size = samples.sample_count, len(resolved.prompt.encode())
    size += count * prompt_size
    if not layout.has_windows:
        if width == RAGGED and not samples.second_start:
            return size + special_count * count
        if count <= 1:
            return max(size + special_count + multiple, width)
        coarse_estimate = count * round_up(layout.max_text_tokens + special_count, multiple)
        if layout.strategy != NO_TRUNCATION and coarse_estimate <= _COARSE_ESTIMATE_THRESHOLD:
            return max(size, coarse_estimate)
    starts = inputs.texts.offsets
    if inputs.word_offsets is not None:
        starts = starts[inputs.word_offsets]
    firsts, seconds = get_sequence_lengths(samples, starts)
    firsts = np.minimum(firsts + prompt_size, layout.max_first_length)
    lengths, row_counts = firsts + seconds, np.ones(count)
    if layout.has_windows:
        slides_second = samples.second_start and layout.strategy != rows.ONLY_FIRST
        sliding, fixed = (seconds, firsts) if slides_second else (firsts, seconds)
        repeated = fixed + layout.stride + (0 if slides_second else prompt_size)
        row_counts += sliding // np.maximum(layout.max_text_tokens - repeated, 1)
    if layout.strategy != NO_TRUNCATION:
        lengths = np.minimum(lengths, layout.max_text_tokens)
    lengths = lengths + special_count
    if width == PAD_TO_LONGEST:
        width = round_up(int(lengths.max(initial=0)), multiple)
    return max(size, int((row_counts * (lengths if width == RAGGED else width)).sum()))
