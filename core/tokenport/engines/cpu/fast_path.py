"""The fast path for the commonest call: a small batch of texts in, and their ids out.

After a kernel has evicted the CPU caches, each Python call and each new array costs most of a
microsecond, and the general path has forty. This one runs the same kernels in one workspace. It
declines any call that could fail or use a second thread. Its tokens are in a shared workspace, so
`_fill_rows` copies them into the template, whereas `host._wrap_tokens` needs no copy.
"""

from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any, NamedTuple

import numpy as np
from numpy import empty  # CPython caches no attribute of a module that has `__getattr__`.

from tokenport.batch.resolved import ResolvedOptions
from tokenport.batch.strings import index_strings, pack_strings
from tokenport.batch.texts import Texts
from tokenport.engines.cpu.block import DONE
from tokenport.engines.cpu.encode import Workspace, encode_slice
from tokenport.engines.cpu.engine import MIN_PARALLEL_SIZE, CpuEngine
from tokenport.engines.cpu.workspace import MAX_FAST_PATH_TEXTS, borrow_workspace, idle_workspaces
from tokenport.jit import I32, I64, U8, bulk_kernel, kernel
from tokenport.jit.intrinsics import call_kernel, copy_span
from tokenport.jit.struct_ref import StructRef
from tokenport.kernels.buffers import Tokens
from tokenport.kernels.rows import UNLIMITED
from tokenport.options import NO_LIMIT
from tokenport.results import Batch

# The result's size as `build_batch` counts it: ids and a mask, and two sums for each row.
_TOKEN_BYTES, _ROW_BYTES = 8, 16
_MAX_CHAR_LIMIT = 250_000  # At four bytes each, they fit a workspace's `slice_text`.
_INT32, _INT64 = np.dtype(np.int32), np.dtype(np.int64)
_NO_MASK = np.empty(0, _INT32)
_Resolver = Callable[..., ResolvedOptions]


class _FastPlan(NamedTuple):
    setup_address: int
    template: I32  # token ids, and one negative entry for the text
    max_result_bytes: int
    char_limit: int
    pack_kernel: int
    encode_kernel: int
    texts_kernel: int


class FastPath:
    def __init__(
        self, engine: CpuEngine | None, resolve: _Resolver, max_result_bytes: int, serial_size: int
    ) -> None:
        """No call under `serial_size` characters would use a second thread or the GPU."""
        char_limit = min(max(serial_size, MIN_PARALLEL_SIZE), _MAX_CHAR_LIMIT)
        limits = min(max_result_bytes, NO_LIMIT), char_limit
        build_plan = partial(_build_plan, engine, resolve, limits)
        self._get_plan = lru_cache(256, typed=True)(build_plan)

    def encode(self, texts: list[Any] | Texts, options: dict[str, Any]) -> Batch | None:
        """Returns None if the call needs the general path."""
        try:
            plan, has_mask = self._get_plan(**options)
            if plan is None or (row_count := len(texts)) > MAX_FAST_PATH_TEXTS:
                return None
            # Sampling eight strings saves a large batch a second pass over all of them.
            sample = row_count > 64 and isinstance(texts, list) and texts[:: row_count // 8]
            if sample and sum(map(len, sample)) * row_count > 16 * MIN_PARALLEL_SIZE:
                return None
        except TypeError:
            return None
        workspace, count = borrow_workspace(), -1
        try:
            if not isinstance(texts, list):
                if texts.size < MIN_PARALLEL_SIZE:
                    count = _encode_texts.run(plan, workspace, texts.data, texts.offsets)
            elif len(strings := tuple(texts)) == row_count:  # Another thread may modify the list.
                length = index_strings.run(id(strings), row_count, workspace.value.string_index)
                count = _encode_strings.run(plan, workspace, row_count, length)
            if count < 0:
                return None
            ids, row_offsets = empty(count, _INT32), empty(row_count + 1, _INT64)
            mask = empty(count, _INT32) if has_mask else _NO_MASK
            _fill_rows.run(plan, workspace, ids, mask, row_offsets)
        finally:
            idle_workspaces.append(workspace)
        if has_mask:
            batch = Batch(input_ids=ids, attention_mask=mask, row_offsets=row_offsets)
        else:
            batch = Batch(input_ids=ids, row_offsets=row_offsets)
        batch.device = "cpu"
        return batch


def _build_plan(
    engine: CpuEngine | None, resolve: _Resolver, limits: tuple[int, int], /, **options: Any
) -> tuple[StructRef[_FastPlan] | None, bool]:
    """The plan, or None if `options` need the general path; and whether they ask for a mask."""
    resolved = resolve(False, **options)
    if engine is None or resolved.device == "gpu" or resolved.options.is_split_into_words:
        return None, False
    if not resolved.has_simple_rows or "offset_mapping" in resolved.tensor_names:
        return None, False
    setup, template = engine.get_setup(resolved.encode_flags, False), resolved.layout.template
    kernels = pack_strings.get_address(), encode_slice.get_address(), _encode_texts.get_address()
    plan = _FastPlan(setup, template[::2].copy(), *limits, *kernels)
    return StructRef(plan), "attention_mask" in resolved.tensor_names


@kernel
def _encode_strings(
    plan: StructRef[_FastPlan], workspace: StructRef[Workspace], row_count: int, length: int
) -> int:
    """As `_encode_texts`, for the `length` characters of the workspace's `string_index`."""
    if not 0 <= length < plan.value.char_limit:
        return -1
    index, data = workspace.value.string_index[: 2 * row_count + 1], workspace.value.slice_text
    offsets = workspace.value.text_offsets[: row_count + 1]
    if call_kernel(plan.value.pack_kernel, (index, 0, 0, length, offsets[1:], data)) < 0:
        return -1
    return int(call_kernel(plan.value.texts_kernel, (plan, workspace, data, offsets)))


@kernel
def _encode_texts(
    plan_ref: StructRef[_FastPlan], workspace_ref: StructRef[Workspace], data: U8, offsets: I64
) -> int:
    """Encodes packed texts to the workspace's `round_tokens`.

    Returns the result's token count, template included, or -1 if the general path is needed.
    """
    plan, workspace, row_count = plan_ref.value, workspace_ref.value, len(offsets) - 1
    size, starts = offsets[row_count], workspace.text_token_starts[: row_count + 1]
    (ids, spans, _), refs = workspace.round_tokens, (plan.setup_address, workspace_ref)
    out = Tokens(ids, spans[:0], spans[:0])
    arguments = *refs, data, offsets, 0, size, 0, UNLIMITED, out, starts, 0
    if call_kernel(plan.encode_kernel, arguments) != DONE:
        return -1
    count = starts[row_count] + row_count * (len(plan.template) - 1)
    return count if _TOKEN_BYTES * count + _ROW_BYTES * len(starts) <= plan.max_result_bytes else -1


@bulk_kernel
def _fill_rows(
    plan: StructRef[_FastPlan], workspace: StructRef[Workspace], ids: I32, mask: I32, starts: I64
) -> None:
    """Copies each text's ids from `workspace` into the template, and writes the row `starts`."""
    template, count = plan.value.template, 0
    source, source_starts = workspace.value.round_tokens.ids, workspace.value.text_token_starts
    for index in range(len(mask)):
        mask[index] = 1
    if len(template) == 1:
        copy_span(source[: len(ids)], ids)
        copy_span(source_starts[: len(starts)], starts)
        return
    starts[0] = 0
    for row in range(len(starts) - 1):
        text_ids = source[source_starts[row] : source_starts[row + 1]]
        for index in range(len(template)):
            if template[index] < 0:
                copy_span(text_ids, ids[count:])
                count += len(text_ids)
            else:
                ids[count], count = template[index], count + 1
        starts[row + 1] = count
