"""Reads an Open Inference Protocol request: a JSON header, then optional binary tensors."""

from itertools import chain
from math import prod
from typing import Annotated, Any, Literal

from pydantic import Field, ValidationError

from tokenport import InvalidRequestError, Texts
from tokenport.runtime.supervision import reserve_memory
from tokenport_service.errors import MalformedBodyError
from tokenport_service.http.route import Request
from tokenport_service.models import ServedModel
from tokenport_service.routes.compat.common import FAIL_FAST, CompatSchema
from tokenport_service.wire.prefixed_strings import unpack_strings

HEADER_LENGTH = b"inference-header-content-length"
# Up to these sizes, a Python loop is faster than allocating and validating the kernel's arrays.
_KERNEL_THRESHOLD_TEXTS, _KERNEL_THRESHOLD_BYTES = 32, 16 << 10
UInt32 = Annotated[int, Field(ge=0, lt=2**32)]


class InputParameters(CompatSchema):
    binary_data_size: UInt32 | None = None


class InputTensor(CompatSchema):
    name: Literal["texts", "text_pairs"]
    datatype: Literal["BYTES"]
    shape: Annotated[list[UInt32], Field(max_length=2)]
    """`[texts]` or `[texts, 1]`; with `is_split_into_words`, `[texts, words]`."""
    parameters: InputParameters | None = None
    data: list[Any] | None = None


class OutputParameters(CompatSchema):
    binary_data: bool | None = None


class RequestedOutput(CompatSchema):
    name: str
    parameters: OutputParameters | None = None


class InferRequest(CompatSchema):
    id: str | None = None
    parameters: dict[str, Any] | None = None
    """The options of `/v1/encode`. `padding` defaults to true and `dtype` to `int64`."""
    inputs: Annotated[list[InputTensor], Field(min_length=1, max_length=2), FAIL_FAST]
    outputs: Annotated[list[RequestedOutput], Field(max_length=32), FAIL_FAST] | None = None
    """Listing an output enables it. Default: the outputs that `parameters` enables."""


def read_inputs(request: Request, model: ServedModel) -> tuple[InferRequest, Any, Any]:
    """Returns the request's header, its texts, and its pairs or None."""
    header_bytes = _get_header_length(request)
    binary = memoryview(request.body)[header_bytes:]
    if header_bytes == 0 and HEADER_LENGTH in request.headers:
        # The raw form: the body is one text, and every output is binary.
        header = InferRequest.model_construct(inputs=[], parameters={"binary_data_output": True})
        return header, _decode_text(binary, "texts", 0), None
    fields = request.reader.read(request.body[:header_bytes] if binary else request.body)
    try:
        header = InferRequest.model_validate(fields)
    except ValidationError as error:
        detail = error.errors(include_input=False)[0]
        raise InvalidRequestError(detail["msg"], ".".join(map(str, detail["loc"]))) from None
    has_words = (header.parameters or {}).get("is_split_into_words") is True
    inputs: dict[str, Any] = {}
    for tensor in header.inputs:
        name, shape = tensor.name, tensor.shape
        if name in inputs:
            raise InvalidRequestError(f"{name} is given twice", "inputs")
        if len(shape) == 2 and min(shape) > 1 and not has_words:
            raise InvalidRequestError(f"the shape must be [texts] or [texts, 1], not {shape}", name)
        model.check_count(max([prod(shape), *shape]), name)
        size = tensor.parameters.binary_data_size if tensor.parameters else None
        if (size is None) == (tensor.data is None):
            raise InvalidRequestError("send either data or binary_data_size", name)
        if size is None:
            strings = _read_json_strings(tensor)
        elif size > len(binary):
            reason = f"binary_data_size is {size}, but the body has only {len(binary)} bytes left"
            raise InvalidRequestError(reason, name)
        else:
            strings, binary = _read_binary_strings(tensor, binary[:size], has_words), binary[size:]
        inputs[name] = _group_words(strings, shape) if has_words else strings
    if binary:
        raise InvalidRequestError(f"the body has {len(binary)} bytes that belong to no input")
    if "texts" not in inputs:
        raise InvalidRequestError("texts is required", "inputs")
    return header, inputs["texts"], inputs.get("text_pairs")


def _get_header_length(request: Request) -> int:
    value, body_bytes = request.headers.get(HEADER_LENGTH), len(request.body)
    if value is None:
        return body_bytes
    if not value.isdigit() or len(value) > 18 or int(value) > body_bytes:
        raise InvalidRequestError(f"must be 0 to {body_bytes}", "Inference-Header-Content-Length")
    return int(value)


def _read_json_strings(tensor: InputTensor) -> Any:
    """Returns one element as a string, so that it pairs with every text of the other input."""
    strings = tensor.data or []
    if strings and isinstance(strings[0], list) and all(type(row) is list for row in strings):
        strings = list(chain.from_iterable(strings))
    if len(strings) != prod(tensor.shape):
        raise InvalidRequestError(f"{len(strings)} strings do not fill {tensor.shape}", tensor.name)
    return strings[0] if len(strings) == 1 and isinstance(strings[0], str) else strings


def _read_binary_strings(tensor: InputTensor, packed: memoryview, has_words: bool) -> Any:
    """Returns one element as a string too. Many texts are returned as `Texts`."""
    count, size = prod(tensor.shape), len(packed)
    is_small = count <= _KERNEL_THRESHOLD_TEXTS and size <= _KERNEL_THRESHOLD_BYTES
    if has_words or count == 1 or is_small:
        strings, end = [], 0
        for index in range(count):
            start = end + 4
            end = start + int.from_bytes(packed[end:start], "little")
            if end > size:
                break
            strings.append(_decode_text(packed[start:end], tensor.name, index))
        if end == size:
            return strings[0] if count == 1 else strings
    elif unpacked := unpack_strings(packed, count):
        return Texts.from_utf8(*unpacked, tensor.name)
    raise InvalidRequestError(f"its {size} bytes are not {count} prefixed strings", tensor.name)


def _decode_text(data: memoryview, field: str, index: int) -> str:
    reserve_memory(4 * len(data) + 64)
    try:
        return str(data, "utf-8")
    except UnicodeDecodeError as error:
        raise MalformedBodyError(f"not UTF-8 at byte {error.start}", f"{field}[{index}]") from None


def _group_words(words: str | list[str], shape: list[int]) -> list[list[str]]:
    words = [words] if isinstance(words, str) else words
    row_count, width = shape if len(shape) == 2 else (1, len(words))
    return [words[row * width : (row + 1) * width] for row in range(row_count)]
