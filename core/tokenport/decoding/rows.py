"""Reads the ids that callers pass: lists, tensors, and what `encode` returns."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from tokenport.errors import InvalidRequestError
from tokenport.jit import I32, I64, gil_kernel, inline_function
from tokenport.jit.cpython import get_int_value, get_list_length, view_list_items
from tokenport.runtime.supervision import reserve_memory

ID_LIMIT = 1 << 31
_ID_BATCH_SIZE = 1 << 16


@dataclass(slots=True)
class FlatRows:
    """Concatenated rows. Both arrays are contiguous, and `offsets` are valid indexes of `ids`."""

    ids: I32
    offsets: I64

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def __getitem__(self, index: int) -> I32:
        return self.ids[self.offsets[index] : self.offsets[index + 1]]


IdRows = list[Any] | FlatRows


def read_rows(value: Any, drops_padding: bool, field: str = "ids") -> IdRows:
    """The rows of a list are returned unvalidated, for `read_row`."""
    mask = None
    if isinstance(value, Mapping) and "input_ids" in value:
        if "row_offsets" in value:
            return _read_flat_rows(value["input_ids"], value["row_offsets"], field)
        value, mask = value["input_ids"], value.get("attention_mask") if drops_padding else None
    if isinstance(value, list | tuple):
        return list(value)
    matrix = _to_numpy(value)
    if matrix is not None and matrix.ndim and (matrix.dtype == object or not len(matrix)):
        return list(matrix)
    if matrix is None or matrix.ndim != 2:
        raise InvalidRequestError("must be a list of lists of token ids", field)
    if (mask := _to_numpy(mask)) is not None and mask.shape == matrix.shape:
        reserve_memory(matrix.size + matrix.nbytes)
        is_token = mask != 0
        return _read_flat_rows(matrix[is_token], np.append(0, is_token.sum(axis=1).cumsum()), field)
    return _read_flat_rows(matrix.reshape(-1), np.arange(len(matrix) + 1) * matrix.shape[1], field)


def read_row(row: Any, field: str) -> I32:
    """Converts `row` without loss. Its ids are not yet checked against the vocabulary."""
    if not isinstance(row, list | tuple):
        if (row := _to_numpy(row)) is None or row.ndim != 1:
            raise InvalidRequestError("must be a list of token ids", field)
        if row.dtype != object:
            return _to_int32(row, field)
    reserve_memory(4 * len(row))
    ids = np.empty(len(row), np.int32)
    for begin in range(0, len(ids), _ID_BATCH_SIZE):
        batch = ids[begin : begin + _ID_BATCH_SIZE]
        if not _read_ids_kernel.run(id(row), begin, batch):
            batch[:] = [_to_id(value, field) for value in row[begin : begin + _ID_BATCH_SIZE]]
    return ids


@inline_function
def read_ids(row: int, begin: int, ids: I32) -> bool:
    """Fills `ids` from the list `row[begin:]`. Fails unless each is an `int` in [0, ID_LIMIT)."""
    if begin + len(ids) > get_list_length(row):
        return False
    items = view_list_items(row)
    for index in range(len(ids)):
        token_id = get_int_value(items[begin + index])
        if not 0 <= token_id < ID_LIMIT:
            return False
        ids[index] = token_id
    return True


_read_ids_kernel = gil_kernel(read_ids)


def to_row(ids: Any) -> Any:
    """Wraps a scalar id, which a stream accepts in place of a row."""
    if isinstance(ids, int | np.integer):
        return [ids]
    return [ids.item()] if getattr(ids, "ndim", None) == 0 else ids


def _to_id(value: Any, field: str) -> int:
    if type(value) is not int and not isinstance(value, np.integer):
        raise InvalidRequestError("token ids must be integers", field)
    if not 0 <= value < ID_LIMIT:
        raise InvalidRequestError(f"{value} is not in the vocabulary", field)
    return int(value)


def _to_numpy(value: Any) -> Any:
    """Converts a tensor of any library, on any device. Returns None for anything else."""
    if isinstance(value, np.ndarray):
        return value
    if hasattr(value, "cpu"):  # Only the latest PyTorch copies to the host through DLPack.
        return np.asarray(value.cpu())
    return np.from_dlpack(value, device="cpu") if hasattr(value, "__dlpack__") else None


def _read_flat_rows(ids: Any, offsets: Any, field: str) -> FlatRows:
    ids = read_row(ids, field) if isinstance(ids, list | tuple) else _to_numpy(ids)
    offsets = np.array(offsets) if isinstance(offsets, list | tuple) else _to_numpy(offsets)
    if ids is None or ids.ndim != 1:
        raise InvalidRequestError("with row_offsets, input_ids must be flat", field)
    if (
        offsets is None
        or (offsets.ndim, offsets.dtype.kind) not in ((1, "i"), (1, "u"))
        or not (len(offsets) and offsets[0] >= 0 and offsets[-1] <= len(ids))
        or (offsets[1:] < offsets[:-1]).any()
    ):
        raise InvalidRequestError(f"row_offsets must be sorted integers in [0, {len(ids)}]", field)
    return FlatRows(_to_int32(ids, field, offsets), offsets.astype(np.int64))


def _to_int32(ids: Any, field: str, row_offsets: Any = None) -> I32:
    """Returns a contiguous array. With `row_offsets`, an error names the row of the id."""
    if ids.dtype != np.int32 and ids.size:
        if ids.dtype.kind not in "iu":
            raise InvalidRequestError("token ids must be integers", field)
        if (is_negative := ids.min() < 0) or ids.max() >= ID_LIMIT:
            index = ids.argmin() if is_negative else ids.argmax()
            if row_offsets is not None:
                field += f"[{row_offsets.searchsorted(index, 'right') - 1}]"
            raise InvalidRequestError(f"{ids[index]} is not in the vocabulary", field)
    if ids.dtype != np.int32 or not ids.flags.c_contiguous:
        reserve_memory(4 * ids.size)
    return np.ascontiguousarray(ids, np.int32)
