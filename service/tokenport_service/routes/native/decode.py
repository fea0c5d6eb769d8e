"""`/v1/decode`."""

from typing import Annotated, Any

from pydantic import Field

from tokenport import InvalidRequestError, StreamStep
from tokenport_service.errors import UnsupportedMediaError, validate_boolean
from tokenport_service.http.route import Job, Request
from tokenport_service.operations.decode import Decode, DecodeStep
from tokenport_service.routes import RouteGroup
from tokenport_service.routes.native import bodies
from tokenport_service.wire.json.parsers import ParsedIds, parse_ids
from tokenport_service.wire.json.writer import build_json_response, dump_list, dump_strings
from tokenport_service.wire.response import JSON, Response

Ids = list[Annotated[int, Field(ge=0)]]


class DecodeRequest(bodies.NativeRequest):
    ids: list[Ids]
    """With `stream`: each stream's new ids."""
    skip_special_tokens: bool = True
    stream: bool = False
    """Return only the text that later ids cannot change, and the states to continue from."""
    states: list[str | None] | None = None
    """With `stream`: each stream's state from the previous response. Null starts a stream."""
    prompt_ids: list[Ids | None] | None = None
    """With `stream`: for each new stream, the ids that precede its text."""
    stop: str | list[str] = Field(default_factory=list)
    """With `stream`: a stream ends before the first of these strings."""
    stop_token_ids: Ids = Field(default_factory=list)
    """With `stream`: a stream ends before the first of these ids."""
    include_stop_str_in_output: bool = False
    """With `stream`: the text includes the stop string or the stop token."""
    flush: bool = False
    """With `stream`: end the streams, and return all buffered text."""


class DecodeReply(bodies.NativeSchema):
    texts: list[str]
    states: list[str | None] = Field(default_factory=list)
    """With `stream`. Null after `flush`."""
    stopped: list[str | int | None] = Field(default_factory=list)
    """With `stream`: the stop string or stop token id that has ended each stream."""


FIELDS = frozenset(DecodeRequest.model_fields)
_STREAM_FIELDS = sorted(FIELDS - {"model", "ids", "skip_special_tokens", "stream"})
_FIELD_PARSERS = {"ids": parse_ids, "prompt_ids": parse_ids}
_ROWS_REQUIRED = "required, as a list of lists of token ids"
EXAMPLES = {
    "One row": {"ids": [[101, 7592, 102]]},
    "The start of a stream": {"ids": [[7592]], "stream": True, "stop": ["\n\n"]},
}
ROUTES = RouteGroup()


@ROUTES.add("/v1/decode", DecodeRequest, DecodeReply, EXAMPLES)
def parse_decode(request: Request) -> Job:
    """Decode lists of ids to text, in one call or as streams."""
    if bodies.is_safetensors(request.headers.get(b"content-type", JSON)):
        raise UnsupportedMediaError("must be application/json on this route", "Content-Type")
    fields = bodies.validate_field_names(request.read_json(_FIELD_PARSERS), FIELDS)
    model, rows = request.select_model(fields.get("model")), _get_rows(fields, "ids")
    skips_special = validate_boolean(fields.get("skip_special_tokens", True), "skip_special_tokens")
    options = {name: fields[name] for name in _STREAM_FIELDS if name in fields}
    max_bytes = request.settings.max_reply_bytes

    def serialize(texts: list[str], **stream_fields: Any) -> Response:
        return build_json_response({"texts": dump_strings(texts, max_bytes), **stream_fields})

    if not validate_boolean(fields.get("stream", False), "stream"):
        for name, value in options.items():
            if value is not False and value != []:
                raise InvalidRequestError("requires `stream: true`", name)
        return Job(Decode(model, rows, skips_special), serialize)

    def serialize_step(step: StreamStep) -> Response:
        states, stopped = dump_list(step.states, max_bytes), dump_list(step.stopped, max_bytes)
        return serialize(step.texts, states=states, stopped=stopped)

    for name in ("include_stop_str_in_output", "flush"):
        validate_boolean(options.get(name, False), name)
    if "prompt_ids" in options:
        options["prompt_ids"] = _get_rows(fields, "prompt_ids")
    operation = DecodeStep(model, rows, options | {"skip_special_tokens": skips_special})
    for name, value in (("ids", rows), ("prompt_ids", options.get("prompt_ids"))):
        # The library would read a flat list as one id per stream, which a client may not intend.
        if type(value) is list and int in map(type, value):
            raise InvalidRequestError(_ROWS_REQUIRED, name)
    return Job(operation, serialize_step)


def _get_rows(fields: dict[str, Any], name: str) -> Any:
    value = fields.get(name)
    if type(value) is ParsedIds and value.is_nested:
        return value.rows
    if type(value) is not list:
        raise InvalidRequestError(_ROWS_REQUIRED, name)
    return value
