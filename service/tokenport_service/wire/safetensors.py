"""Reads and writes safetensors without copying tensors, which the `safetensors` library does."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal

import numpy as np
import orjson
from numpy.typing import NDArray
from pydantic import BaseModel, Field, NonNegativeInt, ValidationError

from tokenport import InvalidRequestError, Texts
from tokenport.batch.texts import PADDING
from tokenport.options import convert_validation_error
from tokenport_service.errors import MalformedBodyError
from tokenport_service.wire.json.reader import JsonReader
from tokenport_service.wire.response import Buffer, Response, view_as_bytes

SAFETENSORS = b"application/x-safetensors"
TEXT_FIELDS = ("texts", "text_pairs")
_RESPONSE_DTYPES = {1: "BOOL", 4: "I32", 8: "I64"}  # by item size
_REQUEST_DTYPES = dict.fromkeys(TEXT_FIELDS, "U8") | {f"{f}_offsets": "I64" for f in TEXT_FIELDS}


class TensorEntry(BaseModel, strict=True):
    dtype: Literal["U8", "I64"]
    shape: Annotated[list[NonNegativeInt], Field(min_length=1, max_length=1)]
    data_offsets: Annotated[list[NonNegativeInt], Field(min_length=2, max_length=2)]


def build_safetensors_response(tensors: Mapping[str, NDArray[Any]]) -> Response:
    """Pads the header and orders `tensors` by descending item size, so that each is aligned."""
    header, buffers, end = {}, [], 0
    arrays = (item for item in tensors.items() if not isinstance(item[1], list))  # JSON has those.
    for name, tensor in sorted(arrays, key=lambda item: -item[1].itemsize):
        start, end, dtype = end, end + tensor.nbytes, _RESPONSE_DTYPES[tensor.itemsize]
        header[name] = {"dtype": dtype, "shape": tensor.shape, "data_offsets": (start, end)}
        buffers.append(tensor.tobytes() if tensor.nbytes < 4096 else view_as_bytes(tensor))
    text = orjson.dumps(header)
    text += b" " * (-len(text) % 8)
    return Response([len(text).to_bytes(8, "little") + text, *buffers], SAFETENSORS)


def read_safetensors_request(body: Buffer, reader: JsonReader) -> dict[str, Any]:
    """Returns the fields of the equivalent JSON request, with the text fields as `Texts`."""
    header_end = 8 + int.from_bytes(body[:8], "little")
    if header_end > len(body):
        raise _make_error(f"the header ends at byte {header_end}, but the body has {len(body)}")
    header = reader.read(body[8:header_end], "the safetensors header")
    metadata = header.pop("__metadata__", None) or {}
    if not isinstance(metadata, dict) or not all(isinstance(v, str) for v in metadata.values()):
        raise _make_error("__metadata__ must map names to strings")
    tensors = _read_tensors(header, memoryview(body)[header_end:])
    fields = reader.read(metadata.get("options", "{}").encode(), "the metadata's `options`")
    fields = {name: value for name, value in fields.items() if value is not None}
    for field in TEXT_FIELDS:
        data, offsets = tensors.get(field), tensors.get(f"{field}_offsets")
        if data is None and offsets is None:
            continue
        if data is None or offsets is None:
            raise InvalidRequestError(f"send both tensors, `{field}` and `{field}_offsets`", field)
        if field in fields:
            raise InvalidRequestError("is both a tensor and in `options`; send it once", field)
        if isinstance(body, memoryview) and isinstance(array := body.obj, np.ndarray):
            # A large body is stored in an array with padding after it, so it needs no copy.
            start = data.ctypes.data - array.ctypes.data if len(data) else 0
            fields[field] = Texts(array[start : start + len(data) + PADDING], offsets, field)
        else:
            fields[field] = Texts.from_utf8(data, offsets, field)
    return fields


def _read_tensors(header: dict[str, Any], data: memoryview) -> dict[str, NDArray[Any]]:
    entries = {name: _validate_entry(name, entry) for name, entry in header.items()}
    tensors, position = {}, 0
    for name, entry in sorted(entries.items(), key=lambda item: item[1].data_offsets):
        dtype = np.dtype("u1" if entry.dtype == "U8" else "<i8")
        start, position = position, position + entry.shape[0] * dtype.itemsize
        if entry.data_offsets != [start, position] or position > len(data):
            expected = f"[{start}, {position}] within {len(data)} bytes of data"
            raise _make_error(f"{name}: data_offsets are {entry.data_offsets}; expected {expected}")
        # The format does not guarantee alignment. Only a misaligned I64 tensor is copied.
        tensors[name] = np.require(np.frombuffer(data[start:position], dtype), requirements="A")
    if position != len(data):
        raise _make_error(f"there are {len(data) - position} bytes after the last tensor")
    return tensors


def _validate_entry(name: str, entry: Any) -> TensorEntry:
    if name not in _REQUEST_DTYPES:
        raise InvalidRequestError(f"unknown tensor; use {', '.join(_REQUEST_DTYPES)}", name[:80])
    requirement = f"{name} must be {_REQUEST_DTYPES[name]} with one dimension"
    try:
        parsed = TensorEntry.model_validate(entry)
    except ValidationError as error:
        raise _make_error(f"{requirement} ({convert_validation_error(error)})") from None
    if parsed.dtype != _REQUEST_DTYPES[name]:
        raise _make_error(f"{requirement}, not {parsed.dtype}")
    return parsed


def _make_error(reason: str) -> MalformedBodyError:
    return MalformedBodyError(f"the body is not a safetensors request: {reason}")
