"""Columns of Arrow, pandas, Polars and `datasets` as texts, with no Python string for any row."""

import sys
from importlib import import_module
from typing import Any, Protocol

import numpy as np

from tokenport.batch.arrays import concatenate_bytes
from tokenport.batch.texts import PADDING, Texts
from tokenport.errors import InvalidRequestError
from tokenport.runtime.extras import require_extra
from tokenport.runtime.threads import Threads

_MIN_MEAN_CHUNK_ROWS = 100
"""Arrow joins smaller chunks faster than a loop in Python does."""


class _ArrowArray(Protocol):
    def __arrow_c_array__(self, requested_schema: Any = None) -> Any: ...


class _ArrowStream(Protocol):
    def __arrow_c_stream__(self, requested_schema: Any = None) -> Any: ...


type Column = _ArrowArray | _ArrowStream
"""Any object with the Arrow C interface."""


def to_arrow_column(value: Any, field: str) -> Any:
    """A `pyarrow.ChunkedArray`, or None if `value` is not a column."""
    if isinstance(value, (list, tuple)):  # The common case, which needs none of the checks below.
        return None
    datasets = sys.modules.get("datasets")
    # `import_module` waits if another thread is still importing pandas, as pyarrow may.
    pandas = sys.modules.get("pandas") and import_module("pandas")
    if isinstance(value, getattr(datasets, "Column", ())):
        value = _read_dataset_column(value)
    elif pandas and isinstance(value, pandas.Index | pandas.api.extensions.ExtensionArray):
        value = pandas.Series(value)  # Only a Series has the Arrow interface.
    is_stream = hasattr(value, "__arrow_c_stream__")
    if not (is_stream or hasattr(value, "__arrow_c_array__")):
        return None
    with require_extra("arrow", "Reading a column"):
        import pyarrow as pa
    try:
        if isinstance(value, pa.ChunkedArray):
            return value
        return pa.chunked_array(value if is_stream else [pa.array(value)])
    except (pa.ArrowException, UnicodeError):
        # A pandas column of arbitrary objects. Arrow's message would quote them.
        Texts.from_strings(list(value), field)
        raise InvalidRequestError("must be a column of strings", field) from None


def _read_dataset_column(column: Any) -> Any:
    """A `datasets.Column` has no C interface, but its dataset gives Arrow tables."""
    source, name = column.source, column.column_name
    if isinstance(source, type(column)):
        import pyarrow.compute

        outer = _read_dataset_column(source)
        return outer and pyarrow.compute.struct_field(outer, [name])
    if source.format["type"] == "custom":  # Its transform makes the values, row by row.
        return None
    return source.with_format("arrow", columns=[name])[:][name]


def read_column_texts(column: Any, field: str, threads: Threads) -> Texts:
    import pyarrow as pa

    dtype = column.type
    if pa.types.is_dictionary(dtype):  # Arrow cannot decode a dictionary of views.
        dtype = dtype.value_type
        if dtype == pa.string_view():
            column = column.cast(pa.dictionary(column.type.index_type, pa.large_string()))
    if not len(column):
        return Texts.from_strings(())
    if dtype not in (pa.string(), pa.large_string(), pa.string_view(), pa.null()):
        advice = "; give one of its columns" if pa.types.is_struct(dtype) else ""
        raise InvalidRequestError(f"must be a column of strings, not of {dtype}{advice}", field)
    column = _reject_nulls(column.cast(pa.large_string()), "a string", field)
    if len(column) < _MIN_MEAN_CHUNK_ROWS * (column.num_chunks - 1):
        column = pa.chunked_array([column.combine_chunks()])
    sources, ends, size = [], [np.zeros(1, np.int64)], 0
    for array in filter(len, column.chunks):
        _, offsets, data = array.buffers()
        bounds = np.frombuffer(offsets, np.int64, len(array) + 1, 8 * array.offset)
        sources.append(np.frombuffer(data, np.uint8)[bounds[0] : bounds[-1]])
        ends.append(bounds[1:] + (size - bounds[0]))
        size += len(sources[-1])
    return Texts(concatenate_bytes(sources, PADDING, threads), np.concatenate(ends), field, threads)


def flatten_word_column(column: Any, field: str) -> tuple[Any, list[int]]:
    """A column of the words of all rows, and how many each row has."""
    import pyarrow as pa
    import pyarrow.compute

    if not len(column):
        return column, []
    lists = pa.ListType, pa.LargeListType, pa.FixedSizeListType, pa.ListViewType
    if not isinstance(column.type, (*lists, pa.LargeListViewType)):
        reason = "with is_split_into_words, must be a column of lists of words"
        raise InvalidRequestError(f"{reason}, not of {column.type}", field)
    lengths = _reject_nulls(pyarrow.compute.list_value_length(column), "a list of words", field)
    return pyarrow.compute.list_flatten(column), lengths.to_pylist()


def _reject_nulls(column: Any, expected: str, field: str) -> Any:
    if column.null_count:
        row = column.is_null().index(True).as_py()
        raise InvalidRequestError(f"must be {expected}, not null", f"{field}[{row}]")
    return column
