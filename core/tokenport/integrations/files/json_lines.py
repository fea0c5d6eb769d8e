"""Parses JSON Lines into an Arrow table without changing any value.

Python's parser decides the types. Arrow's is several times faster, but its own inference changes
values, so it only reads blocks that match the types found so far.
"""

import io
import re
from collections.abc import Collection, Iterator
from json import JSONDecodeError, JSONDecoder
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.json

from tokenport.integrations.files import column_types

_FIRST_BLOCK_BYTES, _BLOCK_BYTES = 1 << 16, 1 << 20
_MAX_SPARSE_COLUMNS = 1000
# May give false negatives, but never matches inside a string.
_NULL_MEMBER = re.compile(rb'":(?<=\w":) ?null')
# Stands for an object with a duplicate key, which is an error unless its column is dropped.
_AMBIGUOUS = object()
_DECODER = JSONDecoder(
    object_pairs_hook=lambda pairs: value if len(value := dict(pairs)) == len(pairs) else _AMBIGUOUS
)
ERROR_REASONS = {
    UnicodeDecodeError: "is not UTF-8; save the file in that encoding",
    UnicodeEncodeError: "has a string with a lone surrogate",
    RecursionError: "is nested too deeply",
}


class BadLineError(Exception):
    def __init__(self, reason: str, index: int) -> None:
        self.reason, self.index = reason, index


def parse_lines(content: bytes, dropped: Collection[str]) -> Any:
    """The columns in `dropped` are null, whatever the lines have there."""
    tables, schema, begin, line_index = [], pa.schema([]), 0, 0
    while begin < len(content):
        end = content.find(b"\n", begin + (_BLOCK_BYTES if begin else _FIRST_BLOCK_BYTES)) + 1
        block = content[begin : end or None]
        lines = split_lines(block)
        table = _parse_with_arrow(block, schema)
        if table is None or len(table) != len(lines) - sum(map(bytes.isspace, lines)):
            table = _parse_with_python(lines, line_index, schema.names, dropped)
            schema = column_types.merge_schemas([schema, table.schema])
        tables.append(table.drop_columns([name for name in table.column_names if name in dropped]))
        begin, line_index = begin + len(block), line_index + len(lines)
    schema = column_types.widen_schema(schema, tables)
    tables = [column_types.cast_table(table, schema) for table in tables]
    return pa.concat_tables(tables or [schema.empty_table()])


def split_lines(content: bytes) -> list[bytes]:
    """Keeps the line breaks. `readlines` is faster, but does not split at a carriage return."""
    return content.splitlines(True) if b"\r" in content else io.BytesIO(content).readlines()


def _parse_with_arrow(block: bytes, schema: Any) -> Any:
    """None unless the result certainly has the values of `block`."""
    # As `uint64`, 64-bit hashes are exact, whereas a decimal would accept strings too.
    fields = [f.with_type(pa.uint64()) if pa.types.is_decimal(f.type) else f for f in schema]
    schema = pa.schema(fields)
    reading = pyarrow.json.ReadOptions(use_threads=False, block_size=len(block) + 1)
    parsing = pyarrow.json.ParseOptions(explicit_schema=schema, unexpected_field_behavior="error")
    try:
        table = pyarrow.json.read_json(pa.BufferReader(block), reading, parsing)
    except pa.ArrowException:
        return None
    arrays = [each for column in table.columns for each in _walk_arrays(column)]
    if not arrays or any(map(_may_be_inexact, arrays)):
        return None
    # Arrow reads a missing key as null, which only a top-level key may become.
    structs = [each for each in arrays if pa.types.is_struct(each.type)]
    nested_count = sum(f.null_count - s.null_count for s in structs for f in s.flatten())
    null_count = nested_count + sum(column.null_count for column in table.columns)
    return None if nested_count and null_count != len(_NULL_MEMBER.findall(block)) else table


def _walk_arrays(array: Any) -> Iterator[Any]:
    yield array
    if pa.types.is_list(array.type):
        yield from _walk_arrays(pc.list_flatten(array))
    elif pa.types.is_struct(array.type):
        for child in array.flatten():
            yield from _walk_arrays(child)


def _may_be_inexact(array: Any) -> bool:
    """Arrow reads a large integer as a float, and a string as a decimal."""
    if pa.types.is_floating(array.type):
        return bool((pc.max(pc.abs(array)).as_py() or 0) >= column_types.MAX_EXACT_FLOAT)
    return bool(pa.types.is_decimal(array.type))


def _parse_with_python(
    lines: list[bytes], first_index: int, known_names: list[str], dropped: Collection[str]
) -> Any:
    rows = {i: _parse_line(line, i) for i, line in enumerate(lines, first_index) if line.strip()}
    # Every row has a cell for each column, so new keys in every line would take quadratic memory.
    names, limit = dict.fromkeys(known_names), max(_MAX_SPARSE_COLUMNS, len(known_names))
    for index, row in rows.items():
        names.update(row)
        if len(names) > (limit := max(limit, 2 * len(row))):
            reason = f"raises the number of distinct keys to {len(names)}, and the limit is {limit}"
            raise BadLineError(f"{reason}; nest the keys that vary in one object", index)
    try:
        return _build_table(list(rows.values()), list(names), dropped)
    except (ValueError, RecursionError):
        for index, row in rows.items():
            try:
                _build_table([row], list(row), dropped)
            except (ValueError, RecursionError) as error:
                reason = ERROR_REASONS.get(type(error), "has an object with a duplicate key")
                raise BadLineError(reason, index) from None
        raise


def _build_table(rows: list[dict[str, Any]], names: list[str], dropped: Collection[str]) -> Any:
    """A dropped column has its type too, which lets Arrow read the next block."""
    arrays = {}
    for name in names:
        values = [row.get(name) for row in rows]
        stored = [None] * len(rows) if name in dropped else values
        arrays[name] = column_types.build_array(stored, column_types.infer_type(values))
    return pa.table(arrays)


def _parse_line(line: bytes, index: int) -> dict[str, Any]:
    try:
        row = _DECODER.decode(line.rstrip().decode())
    except (ValueError, RecursionError) as error:
        detail = f"{error.msg}: column {error.colno}" if type(error) is JSONDecodeError else error
        reason = ERROR_REASONS.get(type(error), f"is not one JSON object ({detail})")
        raise BadLineError(reason, index) from None
    if not isinstance(row, dict):
        raise BadLineError("is not one JSON object with distinct keys", index)
    return row
