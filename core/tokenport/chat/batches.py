"""Reads the arguments that have a value for each conversation, as lists or as Arrow columns."""

import json
from itertools import islice
from typing import Any

from numpy import ndarray

from tokenport.batch.columns import to_arrow_column
from tokenport.errors import InvalidRequestError


def read_conversations(messages: Any) -> tuple[list[Any], bool]:
    """Returns the conversations, and whether `messages` is a batch of them."""
    if (rows := _read_column(messages, "messages")) is not None:
        return rows, True
    is_batch = isinstance(messages, list) and bool(messages) and isinstance(messages[0], list)
    return messages if is_batch else [messages], is_batch


def read_row_values(value: Any, row_count: int, field: str) -> list[Any]:
    """`value` is a list for all conversations, or has a list, an array or None for each."""
    value = list(value) if isinstance(value, ndarray) and value.ndim == 2 else value
    if (rows := _read_column(value, field)) is not None:
        value = rows
    elif not (isinstance(value, list) and value and isinstance(value[0], list | ndarray | None)):
        return [value] * row_count
    if len(value) != row_count:
        raise InvalidRequestError(f"has {len(value)} rows for {row_count} conversations", field)
    return list(value)


def _read_column(value: Any, field: str) -> list[Any] | None:
    """Returns None unless `value` is a column. A row that is a string is parsed as JSON."""
    if isinstance(value, list | None) or (column := to_arrow_column(value, field)) is None:
        return None
    rows = [row for chunk in column.chunks for row in _convert_array(chunk)]
    for index, row in enumerate(rows):
        try:
            rows[index] = json.loads(row or "null") if isinstance(row, str) else row
        except (ValueError, RecursionError):
            raise InvalidRequestError("must be a list, or its JSON", f"{field}[{index}]") from None
    return rows


def _convert_array(array: Any) -> list[Any]:
    """As `to_pylist`, but omits null members: a struct has the members of all its rows."""
    import pyarrow as pa

    if isinstance(array, pa.StructArray) and array.type.num_fields:
        values: list[Any] = [{} if is_valid else None for is_valid in array.is_valid().to_pylist()]
        for name, child in zip(array.type.names, array.flatten(), strict=True):
            for value, member in zip(values, _convert_array(child), strict=True):
                if member is not None:
                    value[name] = member
        return values
    if isinstance(array, pa.ListArray | pa.LargeListArray) and not isinstance(array, pa.MapArray):
        items, lengths = iter(_convert_array(array.flatten())), array.value_lengths().to_pylist()
        return [None if length is None else list(islice(items, length)) for length in lengths]
    values = array.to_pylist(maps_as_pydicts="lossy" if isinstance(array, pa.MapArray) else None)
    is_json = isinstance(array.type, pa.JsonType)
    return [text and json.loads(text) for text in values] if is_json else values
