"""Converts a `Batch` to the lists or tensors that `transformers` returns."""

from itertools import pairwise
from typing import Any

import numpy as np

from tokenport.errors import InvalidRequestError
from tokenport.integrations.transformers.plans import CallPlan
from tokenport.jit import I32, I64, gil_kernel
from tokenport.jit.cpython import add_reference, store_list, view_list_items
from tokenport.results import Batch

_SHARED_INTS_THRESHOLD = 128


@gil_kernel
def fill_lists(values: I32, bounds: I64, integers: int, rows: int) -> bool:
    """Sets `rows[i]` to `[integers[value] for value in values[bounds[i]:bounds[i + 1]]]`.

    `integers` and `rows` are addresses of lists. Returns False, with `rows` unchanged, if a value
    is not an index of `integers`.
    """
    objects = view_list_items(integers)
    for position in range(len(values)):
        if not 0 <= values[position] < len(objects):
            return False
    for index in range(len(bounds) - 1):
        begin, end = bounds[index], bounds[index + 1]
        row = view_list_items(store_list(rows, index, end - begin))
        for position in range(end - begin):
            row[position] = add_reference(objects[values[begin + position]])
    return True


def to_lists(batch: Batch, plan: CallPlan, integers: list[int]) -> dict[str, Any]:
    bounds, data = batch.get_row_offsets(), dict[str, Any]()
    for name in plan.tensors:
        if name not in batch:
            constant = [plan.constants[name]]
            data[name] = [constant * len(row) for row in data["input_ids"]]
        elif name == "offset_mapping":
            spans = list(zip(*batch[name].reshape(-1, 2).T.tolist(), strict=True))
            data[name] = [spans[begin:end] for begin, end in pairwise(bounds.tolist())]
        else:
            data[name] = _build_rows(batch[name].astype(np.int32, copy=False), bounds, integers)
    return data


def build_single_result(batch: Batch, plan: CallPlan, integers: list[int]) -> dict[str, Any]:
    """Builds flat lists, or tensors of one row, from the ids of one text and `plan.constants`."""
    ids = batch["input_ids"]
    count = len(ids)
    if plan.tensor_type is not None:
        rows = np.empty((len(plan.tensors), 1, count), np.int64)
        for index, name in enumerate(plan.tensors):
            rows[index] = plan.constants.get(name, ids)
        return _convert_arrays(dict(zip(plan.tensors, rows, strict=True)), plan)
    is_short = count <= _SHARED_INTS_THRESHOLD
    row = ids.tolist() if is_short else _build_rows(ids, batch["row_offsets"], integers)[0]
    data = {"input_ids": row}
    for name, constant in plan.constants.items():
        data[name] = [constant] * count
    return data


def _build_rows(values: I32, bounds: I64, integers: list[int]) -> list[Any]:
    rows = [None] * (len(bounds) - 1)
    if not fill_lists.run(values, bounds, id(integers), id(rows)):
        raise InvalidRequestError("the template has an id outside the vocabulary")
    return rows


def to_tensors(batch: Batch, plan: CallPlan) -> dict[str, Any] | None:
    """Returns None unless all rows have the same length."""
    data = {name: batch[name] for name in plan.tensors}
    if (bounds := batch.get("row_offsets")) is not None:
        row_count, width = len(bounds) - 1, bounds[1]
        if row_count > 1 and (np.diff(bounds) != width).any():
            return None
        data = {key: flat.reshape(row_count, width, *flat.shape[1:]) for key, flat in data.items()}
    return _convert_arrays(data, plan) if batch["input_ids"].size else None


def _convert_arrays(arrays: dict[str, Any], plan: CallPlan) -> dict[str, Any]:
    if plan.tensor_type == "np":
        return arrays
    import torch

    return {name: torch.from_numpy(array) for name, array in arrays.items()}
