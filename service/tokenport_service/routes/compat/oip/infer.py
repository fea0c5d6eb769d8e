"""The Open Inference Protocol's `infer` route, with the binary tensor extension."""

from typing import Any

from tokenport import EncodeOptions, InvalidRequestError, Tokenizer
from tokenport_service.errors import Failure, NotFoundError, validate_boolean
from tokenport_service.http.route import Job, Request
from tokenport_service.models import Models, ServedModel, dump_token_string
from tokenport_service.operations.encode import Encode
from tokenport_service.routes import RouteGroup
from tokenport_service.routes.compat.common import CompatSchema, get_compat_status
from tokenport_service.routes.compat.oip.inputs import HEADER_LENGTH, InferRequest, read_inputs
from tokenport_service.scheduling.cost import PYTHON_OBJECT_COST
from tokenport_service.wire.json import writer
from tokenport_service.wire.json.numbers import dump_numbers
from tokenport_service.wire.prefixed_strings import pack_string
from tokenport_service.wire.response import Buffer, Response, view_as_bytes

TAG = "Open Inference Protocol"
MODEL_VERSION = "1"
BINARY = "application/octet-stream"
DATATYPES = {1: "BOOL", 4: "INT32", 8: "INT64"}  # by item size
OPTIONS = frozenset({*EncodeOptions.model_fields, "return_tokens"})
RESERVED_PARAMETERS = {"binary_data_output", "content_type", "headers", "priority", "timeout"}
RESERVED_PARAMETERS |= {"sequence_id", "sequence_start", "sequence_end"}
# Each output's datatype and shape under the default parameters, and the options that it implies.
OUTPUTS: dict[str, tuple[str, list[int], dict[str, bool]]] = {
    "input_ids": ("INT64", [-1, -1], {}),
    "attention_mask": ("INT64", [-1, -1], {"return_attention_mask": True}),
    "token_type_ids": ("INT64", [-1, -1], {"return_token_type_ids": True}),
    "special_tokens_mask": ("INT64", [-1, -1], {"return_special_tokens_mask": True}),
    "sequence_ids": ("INT64", [-1, -1], {"return_sequence_ids": True}),
    "word_ids": ("INT64", [-1, -1], {"return_word_ids": True}),
    "offset_mapping": ("INT64", [-1, -1, 2], {"return_offsets_mapping": True}),
    "tokens": ("BYTES", [-1, -1], {"return_tokens": True}),
    "overflow_to_sample_mapping": ("INT64", [-1], {"return_overflowing_tokens": True}),
    "truncated": ("BOOL", [-1], {"truncation": True}),
    "row_offsets": ("INT64", [-1], {"padding": False}),
}
_EXAMPLE_INPUT = {"name": "texts", "datatype": "BYTES", "shape": [2], "data": ["Hi", "né ok"]}
_EXAMPLES = {"Two texts": {"inputs": [_EXAMPLE_INPUT]}}


class OutputTensor(CompatSchema):
    name: str
    datatype: str
    shape: list[int]
    data: list[Any] | None = None
    parameters: dict[str, int] | None = None


class InferReply(CompatSchema):
    id: str | None = None
    model_name: str
    model_version: str
    outputs: list[OutputTensor]


class InferError(CompatSchema):
    error: str


def build_error(failure: Failure) -> Response:
    return writer.build_json_response({"error": failure.message}, get_compat_status(failure))


ROUTES = RouteGroup(tag=TAG, build_error=build_error, error_schema=InferError, binary_type=BINARY)


@ROUTES.add("/v2/models/{model:path}/infer", InferRequest, InferReply, _EXAMPLES)
def parse_infer(request: Request) -> Job:
    """Encode the inputs `texts` and `text_pairs`.

    The model name in the path may contain slashes, and may be followed by `/versions/1`.
    """
    name = parse_model_name(request.models, request.path_params["model"])
    model = request.select_model(name)
    header, texts, pairs = read_inputs(request, model)
    options = _build_options(header)
    with_tokens = validate_boolean(options.pop("return_tokens", False), "return_tokens")

    def serialize(tensors: dict[str, Any]) -> Response:
        if with_tokens:
            tensors["tokens"] = tensors["input_ids"]
        return _build_response(model, name, header, tensors, request.settings.max_reply_bytes)

    operation = Encode(model, texts, pairs, options)
    return Job(operation, serialize, PYTHON_OBJECT_COST if with_tokens else 1)


def parse_model_name(models: Models, path: str) -> str:
    name, separator, version = path.rpartition("/versions/")
    if not separator or path in models.by_name:
        return path
    if version != MODEL_VERSION:
        raise NotFoundError(f"the only version of a model is {MODEL_VERSION}", "version")
    return name


def _build_options(header: InferRequest) -> dict[str, Any]:
    """A parameter overrides the option that a requested output implies, unless it is false."""
    defaults = {"padding": True, "dtype": "int64", "return_attention_mask": not header.outputs}
    provided: dict[str, Any] = {}
    for name, value in (header.parameters or {}).items():
        if name in OPTIONS:
            provided |= {} if value is None else {name: value}
        elif name not in RESERVED_PARAMETERS and not name.startswith("triton_"):
            raise InvalidRequestError(f"{name[:80]} is not an option of /v1/encode", "parameters")
    for output in header.outputs or ():
        if output.name not in OUTPUTS:
            reason = f"{output.name[:80]} is not one of {', '.join(OUTPUTS)}"
            raise InvalidRequestError(reason, "outputs")
        _, _, implied = OUTPUTS[output.name]
        for name, value in implied.items():
            defaults[name] = value
            if provided.get(name) is False:
                del provided[name]
    return defaults | provided


def _select_outputs(header: InferRequest, tensors: dict[str, Any]) -> dict[str, bool]:
    """Maps each output's name, in response order, to whether it is sent as binary data."""
    default_binary = (header.parameters or {}).get("binary_data_output", False)
    default_binary = validate_boolean(default_binary, "binary_data_output")
    if not header.outputs:
        return dict.fromkeys(tensors, default_binary)
    selected = {}
    for output in header.outputs:
        if output.name not in tensors:
            conflict = "padding" if output.name == "row_offsets" else "windows"
            raise InvalidRequestError(f"there is no {output.name} with {conflict}", "outputs")
        is_binary = output.parameters.binary_data if output.parameters else None
        selected[output.name] = default_binary if is_binary is None else is_binary
    return selected


def _build_response(
    model: ServedModel, name: str, header: InferRequest, tensors: dict[str, Any], max_bytes: int
) -> Response:
    document: dict[str, Any] = {"model_name": name, "model_version": MODEL_VERSION}
    if header.id is not None:
        document["id"] = header.id
    document["outputs"] = outputs = []
    binary_data: list[Buffer] = []
    for key, is_binary in _select_outputs(header, tensors).items():
        tensor, is_text = tensors[key], key == "tokens"
        flat, datatype = tensor.reshape(-1), "BYTES" if is_text else DATATYPES[tensor.itemsize]
        output = {"name": key, "datatype": datatype, "shape": tensor.shape}
        if is_binary:
            packed = writer.join_tokens(flat, model.get_token_serializer(_pack_token), b"")
            data = writer.collect_buffers(packed, max_bytes) if is_text else [view_as_bytes(tensor)]
            output["parameters"] = {"binary_data_size": sum(map(len, data))}
            binary_data += data or [b""]
        elif is_text:
            dump_token = model.get_token_serializer(dump_token_string)
            output["data"] = writer.dump_tokens(flat, dump_token, max_bytes)
        else:
            output["data"] = flat if datatype == "BOOL" else dump_numbers(flat, max_bytes)
        outputs.append(output)
    if not binary_data:
        return writer.build_json_response(document)
    json_buffers = writer.dump_json(document)
    json_bytes = sum(map(len, json_buffers))
    padding = b" " * (-json_bytes % 8)  # aligns the tensors, so that a client need not copy them
    response = Response([*json_buffers, padding, *binary_data], BINARY.encode())
    response.header_lines += b"%b: %d\r\n" % (HEADER_LENGTH, json_bytes + len(padding))
    return response


def _pack_token(tokenizer: Tokenizer, token_id: int) -> bytes:
    return pack_string(tokenizer.tokens([token_id])[0] or "")
