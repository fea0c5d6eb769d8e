"""`/v1/encode` and `/v1/count`. The schemas are for OpenAPI; the library validates the options."""

from collections.abc import Callable
from functools import partial
from typing import Annotated, Any, Literal

from pydantic import Field

from tokenport import Batch, Counts, EncodeOptions, InvalidRequestError, LimitError
from tokenport_service.errors import validate_boolean
from tokenport_service.http.route import Job, Request
from tokenport_service.models import dump_token_string
from tokenport_service.operations.chat import CountChat, EncodeChat
from tokenport_service.operations.encode import Count, Encode
from tokenport_service.routes import RouteGroup
from tokenport_service.routes.compat.common import IdRows, Ids, Span
from tokenport_service.routes.native import bodies
from tokenport_service.scheduling.cost import MAX_EVENT_LOOP_COST, PYTHON_OBJECT_COST, Operation
from tokenport_service.wire.json.numbers import build_batch_response
from tokenport_service.wire.json.writer import build_json_response
from tokenport_service.wire.response import Response
from tokenport_service.wire.safetensors import SAFETENSORS, build_safetensors_response

Rows = list[list[int]]
ImageSpan = Annotated[list[int], Field(min_length=3, max_length=3)]
TextInput = str | list[str] | list[list[str]]
Truncation = bool | Literal["longest_first", "only_first", "only_second", "messages"]
Tools = Annotated[list[dict[str, Any]], Field(fail_fast=True)]
OperationFactory = Callable[..., Operation[Any]]


class ChatInputs(bodies.NativeSchema):
    messages: list[dict[str, Any]] | list[list[dict[str, Any]]] | None = None
    """Instead of `texts`: a conversation, or a list of them, rendered in the model's format."""
    tools: Tools | Annotated[list[Tools | None], Field(fail_fast=True)] | None = None
    """With `messages`: the tools that the model may call, or a list for each conversation."""
    chat_template_kwargs: dict[str, Any] | None = None
    """With `messages`: additional template variables."""
    add_generation_prompt: bool = True
    """With `messages`: end with the opening of the assistant's turn."""
    continue_final_message: bool = False
    """With `messages`: leave the last message open. Requires `add_generation_prompt: false`."""
    return_assistant_tokens_mask: bool = False
    """With `messages`: add `assistant_masks`, which is 1 on the tokens that the model samples."""
    required_prefix_token_ids: Ids | IdRows | None = None
    """With `messages`: the last prompt and its sampled ids, with which the result starts."""
    drop_tool_calls: bool = False
    """With `truncation: "messages"`: also drop the last turn's oldest tool calls and results."""


class TextInputs(bodies.NativeRequest):
    texts: TextInput | None = None
    """Required unless `messages` is given. One string is a batch of one."""
    text_pairs: TextInput | None = None
    """Second texts, one each. A single string on either side is paired with all on the other."""


class EncodeRequest(EncodeOptions, ChatInputs, TextInputs):
    """Texts, and options named as in a `transformers` tokenizer call."""

    add_special_tokens: bool = Field(default_factory=lambda: True)
    """Apply the model's template. Default: true, but false with `messages`."""
    split_special_tokens: bool | None = None
    """Tokenize special tokens written in a text as ordinary text. Default: the model's, else
    false. With `messages` it is true, and applies to all text but the assistant's."""
    truncation: Truncation | None = None  # type: ignore[assignment]
    """Default: true if `max_length` is given or windows are requested, else false. `messages`
    drops a conversation's oldest turns."""
    return_prompts: bool = False
    """With `messages`: add `prompts`, the texts that offsets refer to. JSON responses only."""
    return_tokens: bool = False
    """Add `tokens`, the vocabulary strings. JSON responses only."""


class EncodeReply(bodies.NativeSchema):
    """Rows are ragged unless padded."""

    input_ids: Rows
    attention_mask: Rows = Field(default_factory=list)
    token_type_ids: Rows = Field(default_factory=list)
    special_tokens_mask: Rows = Field(default_factory=list)
    sequence_ids: Rows = Field(default_factory=list)
    word_ids: Rows = Field(default_factory=list)
    assistant_masks: Rows = Field(default_factory=list)
    offset_mapping: list[list[Span]] = Field(default_factory=list)
    overflow_to_sample_mapping: list[int] = Field(default_factory=list)
    """With windows: the index of each row's text."""
    truncated: list[bool] = Field(default_factory=list)
    """When truncating without windows: whether each text was truncated."""
    dropped_messages: list[int] = Field(default_factory=list)
    """With `truncation: "messages"`: how many were dropped from each conversation."""
    dropped_message_indices: Rows = Field(default_factory=list)
    image_spans: list[ImageSpan] = Field(default_factory=list)
    """With images: the row, the first token and the token count of each that a row has."""
    prompts: list[str] = Field(default_factory=list)
    tokens: list[list[str | None]] = Field(default_factory=list)


class CountReply(bodies.NativeSchema):
    counts: list[int]
    """The untruncated length of each text or pair, with template tokens."""
    windows: list[int] = Field(default_factory=list)
    """When windows are requested: the number of rows for each text."""
    dropped_messages: list[int] = Field(default_factory=list)
    """With `truncation: "messages"`: how many were dropped from each before it was counted."""
    dropped_message_indices: Rows = Field(default_factory=list)


CHAT_FIELDS = frozenset(ChatInputs.model_fields)
FIELDS = frozenset(EncodeRequest.model_fields)
MAX_CONVERSATIONS = 1 << 16  # Each takes as long as a hundred short texts.
EXAMPLES = {
    "One text": {"texts": "Hello, world!"},
    "Padded pairs": {
        "texts": "Who wrote it?",
        "text_pairs": ["She wrote it.", "Nobody knows who did."],
        "padding": True,
    },
    "A conversation within a budget": {
        "messages": [{"role": "user", "content": "Which ferry leaves first?"}],
        "truncation": "messages",
        "max_length": 512,
    },
    "Windows with offsets": {
        "texts": ["A long document is cut into windows that overlap."],
        "max_length": 8,
        "stride": 2,
        "return_overflowing_tokens": True,
        "return_offsets_mapping": True,
    },
}
ROUTES = RouteGroup(binary_type=SAFETENSORS.decode())


@ROUTES.add("/v1/encode", EncodeRequest, EncodeReply, EXAMPLES)
def parse_encode(request: Request) -> Job:
    """Tokenize texts, pairs or a conversation.

    The response is JSON, or a safetensors file for `Accept: application/x-safetensors`. The request
    may be safetensors too: `texts` (U8) and `texts_offsets` (I64), likewise `text_pairs`, with the
    other fields as a JSON object in the metadata key `options`.
    """
    fields = bodies.read_text_request(request, FIELDS)
    with_tokens = "return_tokens" in fields and _pop_boolean(fields, "return_tokens")
    with_prompts = "return_prompts" in fields and _pop_boolean(fields, "return_prompts")
    if with_prompts and "messages" not in fields:
        raise InvalidRequestError("requires messages", "return_prompts")
    operation: Any = _build_operation(request, fields, Encode, EncodeChat)
    if bodies.is_safetensors_preferred(request.headers.get(b"accept", b"")):
        if with_tokens or with_prompts:
            reason = "safetensors cannot hold strings; send `Accept: application/json`"
            raise InvalidRequestError(reason, "return_tokens" if with_tokens else "return_prompts")
        return Job(operation, build_safetensors_response)
    dump_token = operation.model.get_token_serializer(dump_token_string) if with_tokens else None

    def serialize(batch: Batch) -> Response:
        prompts = operation.call.texts if with_prompts else None
        return build_batch_response(batch, request.settings.max_reply_bytes, dump_token, prompts)

    return Job(operation, serialize, PYTHON_OBJECT_COST if with_tokens else 1)


@ROUTES.add("/v1/count", EncodeRequest, CountReply, EXAMPLES)
def parse_count(request: Request) -> Job:
    """Count tokens and windows without building rows.

    Takes the same request as `/v1/encode`. A long text is never an error here.
    """
    fields = bodies.read_text_request(request, FIELDS)
    for name in ("return_tokens", "return_prompts"):
        _pop_boolean(fields, name)
    is_binary = bodies.is_safetensors_preferred(request.headers.get(b"accept", b""))

    def serialize(counts: Counts) -> Response:
        tensors = {k: v for k, v in counts._asdict().items() if k != "device" and v is not None}
        return build_safetensors_response(tensors) if is_binary else build_json_response(tensors)

    return Job(_build_operation(request, fields, Count, CountChat), serialize)


def _pop_boolean(fields: dict[str, Any], name: str) -> bool:
    return validate_boolean(fields.pop(name, False), name)


def _build_operation(
    request: Request, fields: dict[str, Any], on_texts: OperationFactory, on_chat: OperationFactory
) -> Operation[Any]:
    """Pops the model and the inputs from `fields`. The remaining fields are the options."""
    model = request.select_model(fields.pop("model", None))
    texts, pairs = fields.pop("texts", None), fields.pop("text_pairs", None)
    if (messages := fields.pop("messages", None)) is not None:
        if texts is not None or pairs is not None or fields.get("is_split_into_words"):
            reason = "cannot be combined with texts, text_pairs or is_split_into_words"
            raise InvalidRequestError(reason, "messages")
        if type(messages) is list and messages and type(messages[0]) is list:
            model.check_count(len(messages), "messages")
            if len(messages) > MAX_CONVERSATIONS:
                reason = f"{len(messages)} conversations are over the limit of {MAX_CONVERSATIONS}"
                raise LimitError(f"{reason}; send several requests", "messages")
        operation = on_chat(model, len(request.body), partial(model.chat.prepare, messages, fields))
        if fields.get("device") == "gpu":  # The event loop must not wait for the device.
            operation.cost = max(operation.cost, MAX_EVENT_LOOP_COST + 1)
        return operation
    if fields and not CHAT_FIELDS.isdisjoint(fields):
        chat_fields = {name: fields.pop(name) for name in CHAT_FIELDS.intersection(fields)}
        chat = ChatInputs.model_validate(chat_fields)
        if any(value for name, value in chat if name != "add_generation_prompt"):
            raise InvalidRequestError("required, because the request has chat options", "messages")
    if texts is None:
        reason = "required, as a string or a list of strings; or send messages"
        raise InvalidRequestError(reason, "texts")
    return on_texts(model, texts, pairs, fields)
