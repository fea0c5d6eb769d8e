"""What a tokenizer returns."""

from itertools import pairwise
from typing import Any, NamedTuple, NoReturn

import numpy as np
from numpy.typing import NDArray

from tokenport.errors import InvalidRequestError, TokenportError
from tokenport.runtime.extras import require_extra

_MAX_LIST_OFFSET = 2**31 - 1


class Batch(dict[str, Any]):
    """Arrays by name, as in a binary response. `device` says where they were computed."""

    __slots__ = ("device",)
    device: str
    NON_TOKEN_FIELDS = (
        *("row_offsets", "overflow_to_sample_mapping", "truncated", "image_spans"),
        *("dropped_messages", "dropped_message_indices"),
    )

    def get_row_offsets(self) -> Any:
        """Where each row begins in the flattened `input_ids`, and where the last one ends."""
        if "row_offsets" in self:
            return self["row_offsets"]
        row_count, width = self["input_ids"].shape
        return np.arange(row_count + 1) * width

    def rows(self, name: str = "input_ids") -> list[Any]:
        """A view of each row of a per-token array, with its padding if it has any."""
        if name not in self:
            raise InvalidRequestError(f"this batch has only {', '.join(self)}", name)
        if name in self.NON_TOKEN_FIELDS:
            raise InvalidRequestError("has no value for each token, so it has no rows", name)
        array = self[name]
        if "row_offsets" not in self:
            return list(array)
        return [array[start:stop] for start, stop in pairwise(self["row_offsets"].tolist())]

    def to_arrow(self) -> Any:
        """A `pyarrow.Table` with a list column for each per-token array, which it shares."""
        with require_extra("arrow", "Making an Arrow table"):
            import pyarrow as pa
        # `get` copies a CuPy array to the host.
        arrays = {n: a.get() if hasattr(a, "get") else a for n, a in self.items()}
        bounds = arrays.pop("row_offsets") if "row_offsets" in self else self.get_row_offsets()
        is_large = bounds[-1] > _MAX_LIST_OFFSET
        list_type = pa.LargeListArray if is_large else pa.ListArray
        offsets = _to_arrow_array(pa, bounds.astype(np.int64 if is_large else np.int32))
        for name, array in arrays.items():
            if isinstance(array, list):
                arrays[name] = pa.array(array, pa.list_(pa.int64()))
                continue
            if name == "image_spans":  # Each row gets a list of its spans, without the row index.
                starts, array = array[:, 0].searchsorted(np.arange(len(bounds))), array[:, 1:]
            values = pa.array(array) if array.dtype == bool else _to_arrow_array(pa, array)
            if name in ("offset_mapping", "image_spans"):
                values = pa.FixedSizeListArray.from_arrays(values, array.shape[-1])
            if name == "image_spans":
                values = pa.ListArray.from_arrays(starts, values)
            is_per_row = name in self.NON_TOKEN_FIELDS
            arrays[name] = values if is_per_row else list_type.from_arrays(offsets, values)
        return pa.Table.from_arrays(list(arrays.values()), list(arrays))


def _to_arrow_array(pa: Any, array: NDArray[Any]) -> Any:
    """`pa.array` would import pandas, which takes a quarter of a second."""
    buffers = [None, pa.py_buffer(np.ascontiguousarray(array).reshape(-1))]
    return pa.Array.from_buffers(pa.from_numpy_dtype(array.dtype), array.size, buffers)


class _NoLengthError(TokenportError, TypeError):
    """A TypeError, which `list` and other callers that only need a length hint ignore."""


class BatchOfOne(Batch):
    """The batch of a bare string, which has no `len`.

    Text splitters take `len(tokenizer.encode(text))` for its tokens, and other code takes a dict's
    length for its keys. Either answer would silently mislead one of them.
    """

    __slots__ = ()

    def __len__(self) -> NoReturn:
        raise _NoLengthError(
            "encode(text) gives a dict of arrays, so its len() is not a number of tokens; "
            "`tokenizer.encode(text, add_special_tokens=False)['input_ids']` has a text's ids, "
            "which LlamaIndex's `tokenizer` must return, and whose len() is LangChain's "
            "`length_function`; or split with `tokenizer.chunk`, or take len(batch.keys())"
        )

    def __bool__(self) -> bool:
        return bool(self.keys())

    def __repr__(self) -> str:
        """Pretty printers call `len` on any object that inherits `dict.__repr__`."""
        return dict.__repr__(self)


class Counts(NamedTuple):
    counts: NDArray[np.int64]
    """Each text's or pair's length before truncation, with template tokens."""
    windows: NDArray[np.int64] | None
    """If windows are requested, the row count of each; 0 where `encode` would reject it."""
    device: str


class Chunk(NamedTuple):
    """A part of a text with at most `max_length` tokens."""

    text: str
    start: int
    end: int
    count: int  # type: ignore[assignment]
    """The tokens of `text` when it is encoded alone, after any prompt."""


class ChunkTable(NamedTuple):
    """The chunks of a batch as arrays, with no Python object for any of them."""

    row_offsets: NDArray[np.int64]
    """The chunks of text `i` are those from `row_offsets[i]` to `row_offsets[i + 1]`."""
    starts: NDArray[np.int64]
    ends: NDArray[np.int64]
    counts: NDArray[np.int64]
    data: NDArray[np.uint8]
    """The UTF-8 of all texts."""
    byte_ranges: NDArray[np.int64]
    """Where each chunk begins and ends in `data`."""


class Usage(NamedTuple):
    """Running totals since the tokenizer was loaded."""

    memo_lookups: int = 0
    memo_misses: int = 0
    reference_bytes: int = 0
    gpu_failures: int = 0
