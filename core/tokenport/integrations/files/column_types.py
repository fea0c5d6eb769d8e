"""Arrow types that store values unchanged. A column that has no such type is stored as JSON."""

import json
from collections.abc import Iterable
from itertools import chain
from typing import Any

import pyarrow as pa

JSON = pa.json_()
MAX_EXACT_FLOAT = 2**53
_MAX_DEPTH = 32  # Parquet readers limit the depth of a schema.
_SCALAR_TYPES = {type(None): pa.null(), str: pa.string(), bool: pa.bool_()}
# `default` accepts integral decimals, and raises ValueError for other values that JSON lacks.
dump_json = json.JSONEncoder(ensure_ascii=False, default=lambda value: int(str(value))).encode


def infer_type(values: list[Any], depth: int = 0) -> Any:
    """The type of a column with these parsed JSON values."""
    values = [value for value in values if value is not None]
    classes = set(map(type, values)) or {type(None)}
    if classes <= {int, float}:
        magnitude = max((abs(value) for value in values if type(value) is int), default=0)
        if float in classes:
            return pa.float64() if magnitude <= MAX_EXACT_FLOAT else JSON
        return pa.int64() if magnitude < 2**63 else pa.decimal128(38) if magnitude < 1e37 else JSON
    if classes == {list} and depth < _MAX_DEPTH:
        return _make_list_type(infer_type(list(chain.from_iterable(values)), depth + 1))
    if classes == {dict} and depth < _MAX_DEPTH:
        keys = values[0].keys()
        if all(value.keys() == keys for value in values):
            fields = {key: infer_type([value[key] for value in values], depth + 1) for key in keys}
            return _make_struct_type(fields)
    return _SCALAR_TYPES.get(classes.pop(), JSON) if len(classes) == 1 else JSON


def _make_list_type(item_type: Any) -> Any:
    return JSON if item_type == JSON else pa.list_(item_type)


def _make_struct_type(fields: dict[str, Any]) -> Any:
    """Parquet cannot store a struct without fields."""
    return pa.struct(fields) if fields and JSON not in fields.values() else JSON


def merge_types(left: Any, right: Any) -> Any:
    """A type for the values of both. Integers may still be too large for it: see `widen_schema`."""
    if left == right or pa.null() in (left, right):
        return right if left == pa.null() else left
    if pa.types.is_struct(left) and pa.types.is_struct(right):
        names = left.names if {*left.names} == {*right.names} else []
        return _make_struct_type({n: merge_types(left[n].type, right[n].type) for n in names})
    if pa.types.is_dictionary(left) or pa.types.is_dictionary(right):
        value_types = (t.value_type if pa.types.is_dictionary(t) else t for t in (left, right))
        return merge_types(*value_types)
    if hasattr(left, "value_type") and hasattr(right, "value_type"):
        return _make_list_type(merge_types(left.value_type, right.value_type))
    types = [pa.large_string() if each == pa.string_view() else each for each in (left, right)]
    try:
        schemas = [pa.schema({"": each}) for each in types]
        merged = pa.unify_schemas(schemas, promote_options="permissive").types[0]
    except pa.ArrowException:
        return JSON
    return JSON if pa.types.is_floating(merged) and any(map(pa.types.is_decimal, types)) else merged


def merge_schemas(schemas: list[Any]) -> Any:
    if schemas and all(schema == schemas[0] for schema in schemas):
        return schemas[0]
    types: dict[str, Any] = {}
    for field in chain.from_iterable(schemas):
        types[field.name] = merge_types(types.get(field.name, field.type), field.type)
    return pa.schema(types)


def widen_schema(schema: Any, tables: Iterable[Any]) -> Any:
    """Changes a column to JSON if a cast would change one of its values in `tables`."""
    for table in tables:
        for field, column in zip(table.schema, table.columns, strict=True):
            index = schema.get_field_index(field.name)
            try:
                if schema[index].type != JSON:
                    _cast_column(column, schema[index].type)
            except pa.ArrowInvalid:
                schema = schema.set(index, pa.field(field.name, JSON))
    return schema


def build_array(values: list[Any], data_type: Any) -> Any:
    if data_type == JSON:
        values = [None if value is None else dump_json(value) for value in values]
    return pa.array(values, data_type)


def _has_null_type(data_type: Any) -> bool:
    child_types = (data_type.field(index).type for index in range(data_type.num_fields))
    return data_type == pa.null() or any(map(_has_null_type, child_types))


def _cast_column(column: Any, data_type: Any) -> Any:
    if column.type == data_type:
        return column
    if data_type == JSON or _has_null_type(column.type):  # Arrow's cast corrupts lists of nulls.
        return build_array(column.to_pylist(), data_type)
    return column.cast(data_type)


def cast_table(table: Any, schema: Any) -> Any:
    """Columns that `table` lacks are null."""
    columns, nulls = dict(zip(table.column_names, table.columns, strict=True)), pa.nulls(len(table))
    arrays = [_cast_column(columns.get(field.name, nulls), field.type) for field in schema]
    return pa.Table.from_arrays(arrays, schema=schema)
