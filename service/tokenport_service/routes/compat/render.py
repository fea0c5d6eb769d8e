"""vLLM's render routes, which return a generation request's prompt ids, and OpenAI's counts."""

import random
from array import array
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import pairwise
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import Field

from tokenport import Batch, InvalidRequestError
from tokenport.chat import ChatApi
from tokenport.runtime.supervision import reserve_memory
from tokenport_service.errors import Failure
from tokenport_service.http.route import Job, Request
from tokenport_service.models import ServedModel
from tokenport_service.operations.chat import EncodeChat
from tokenport_service.operations.encode import Encode
from tokenport_service.routes import RouteGroup
from tokenport_service.routes.compat import anthropic, common, vllm
from tokenport_service.scheduling.cost import PYTHON_OBJECT_COST, Operation
from tokenport_service.wire.json.numbers import dump_numbers
from tokenport_service.wire.json.writer import build_json_response, dump_list
from tokenport_service.wire.response import Response

_COST_PER_PROMPT = 512  # of serializing its object, without the ids
_EXAMPLES = {"A prompt": {"prompt": "The ferry leaves at dawn.", "max_tokens": 16}}
_RESPONSES_EXAMPLES = {"A question": {"input": vllm.EXAMPLE_MESSAGES}}
ROUTES = RouteGroup(tag="vLLM", build_error=vllm.build_error, error_schema=vllm.EngineError)


class RenderOptions(common.CompatRequest):
    add_special_tokens: bool = True
    return_token_offsets: bool | None = False
    """Character positions in the prompt, or in the rendered conversation."""
    truncate_prompt_tokens: Annotated[int, Field(ge=1, lt=2**31)] | Literal[-1] | None = None
    """Keep this many tokens; -1 means one fewer than the model's maximum length."""
    truncation_side: Literal["left", "right"] | None = None
    """Default: `left`, which keeps the last tokens."""


class CompletionRenderRequest(RenderOptions):
    """An OpenAI completion request. Its generation settings are ignored."""

    prompt: str | common.Strings | common.Ids | common.IdRows
    suffix: Literal[""] | None = None
    """Rejected, as by vLLM."""


class ChatRenderRequest(RenderOptions, vllm.ContinuedConversation):
    """An OpenAI chat request. Its generation settings are ignored."""

    add_special_tokens: bool = False


class ResponsesRenderRequest(common.TemplateRequest):
    """An OpenAI Responses request. Its generation settings are ignored."""

    input: str | common.Objects
    instructions: str | None = None
    reasoning: dict[str, Any] | None = None
    truncation: Literal["auto", "disabled"] = "disabled"
    """`auto` keeps the last tokens, up to one fewer than the model's maximum length."""


class RenderedPrompt(common.CompatSchema):
    request_id: str
    model: str
    token_ids: list[int]
    token_offsets: list[common.Span] | None
    features: dict[str, Any] | None
    """With images: `mm_hashes` and `mm_placeholders`, each with a list under `image`."""


class RenderedChat(RenderedPrompt):
    input_ids: list[int]
    """The same as `token_ids`, for SGLang's clients."""


class InputTokens(anthropic.TokenCount):
    object: Literal["response.input_tokens"]


@ROUTES.add("/v1/completions/render", CompletionRenderRequest, list[RenderedPrompt], _EXAMPLES)
def parse_completion(request: Request) -> Job:
    """The ids of each prompt of a completion request."""
    fields = CompletionRenderRequest.model_validate(vllm.reject_media(request.read_json()))
    model = common.select_named_model(request, fields.model)
    prompt: Any = fields.prompt
    if not prompt:
        raise InvalidRequestError("must not be empty", "prompt")
    prompts = [prompt] if isinstance(prompt, str) or isinstance(prompt[0], int) else prompt
    model.check_count(len(prompts), "prompt")
    options = _build_options(model, fields) | common.NO_PROMPT
    if isinstance(prompts[0], str):
        operation: Operation[Batch] = Encode(model, prompts, None, options)
    else:
        operation = CopyIds(model, prompts, options)
    operation.cost += _COST_PER_PROMPT * len(prompts)
    max_bytes = request.settings.max_reply_bytes
    dump_prompts = partial(_dump_completion_prompts, fields.model or model.id, max_bytes)
    return Job(operation, lambda b: build_json_response(dump_list(dump_prompts(b), max_bytes)))


@ROUTES.add("/v1/chat/completions/render", ChatRenderRequest, RenderedChat, vllm.CHAT_EXAMPLES)
def parse_chat(request: Request) -> Job:
    """The ids of a chat request's prompt."""
    body = vllm.reject_media(request.read_json())
    return _build_chat_job(request, body, "chat", ChatRenderRequest.model_validate(body))


@ROUTES.add("/v1/messages/render", anthropic.MessagesRequest, RenderedPrompt, anthropic.EXAMPLES)
def parse_messages(request: Request) -> Job:
    """The ids of the prompt of a request in Anthropic's format."""
    body = request.read_json()
    model_name = anthropic.MessagesRequest.model_validate(body).model
    options = RenderOptions(model=model_name, add_special_tokens=False)
    return _build_chat_job(request, body, "anthropic", options)


@ROUTES.add("/v1/responses/render", ResponsesRenderRequest, RenderedPrompt, _RESPONSES_EXAMPLES)
def parse_responses(request: Request) -> Job:
    """The ids of a Responses request's prompt."""
    body, request.build_error = request.read_json(), _build_responses_error
    fields = ResponsesRenderRequest.model_validate(body)
    max_length: Literal[-1] | None = -1 if fields.truncation == "auto" else None
    options = RenderOptions(model=fields.model, truncate_prompt_tokens=max_length)
    return _build_chat_job(request, body, "responses", options)


@ROUTES.add("/v1/chat/completions/input_tokens", ChatRenderRequest, InputTokens, vllm.CHAT_EXAMPLES)
def parse_chat_count(request: Request) -> Job:
    """The number of ids that `/v1/chat/completions/render` returns."""
    return replace(parse_chat(request), serialize=_serialize_count)


@ROUTES.add("/v1/responses/input_tokens", ResponsesRenderRequest, InputTokens, _RESPONSES_EXAMPLES)
def parse_responses_count(request: Request) -> Job:
    """The number of ids that `/v1/responses/render` returns."""
    return replace(parse_responses(request), serialize=_serialize_count)


def _build_responses_error(failure: Failure) -> Response:
    """The limits and the encoder, which all chat APIs share, name the field `messages`."""
    if failure.field == "messages":
        message = failure.message.replace("messages", "input", 1)
        failure = failure._replace(field="input", message=message)
    return vllm.build_error(failure)


def _serialize_count(batch: Batch) -> Response:
    count = len(batch["input_ids"])
    return build_json_response({"object": "response.input_tokens", "input_tokens": count})


def _build_chat_job(request: Request, body: Any, api: ChatApi, fields: RenderOptions) -> Job:
    model = common.select_named_model(request, fields.model)
    prepare = partial(model.chat.prepare_as_vllm, body, api, _build_options(model, fields))
    operation, name = EncodeChat(model, len(request.body), prepare), fields.model or model.id

    def serialize(batch: Batch) -> Response:
        request_id = f"{'resp' if api == 'responses' else 'chatcmpl'}-{random.getrandbits(64):016x}"
        ids, offsets = batch["input_ids"], batch.get("offset_mapping")
        prompt = _dump_prompt(request_id, name, ids, offsets, request.settings.max_reply_bytes)
        if operation.call and (images := operation.call.images):
            features = _dump_features(body, images, batch["image_spans"].tolist())
            prompt |= {"token_offsets": None, "features": features}
        if api == "chat":
            prompt["input_ids"] = prompt["token_ids"]
        return build_json_response(prompt)

    return Job(operation, serialize)


def _dump_features(body: Any, images: list[Any], spans: list[list[int]]) -> dict[str, Any]:
    field = "return_mm_kwargs" if body.get("mm_payload") is None else "mm_payload"
    if body.get(field) not in (None, False, "none"):
        raise InvalidRequestError('tensors are never built; send mm_payload "none"', field)
    if len(spans) < len(images):
        field = "truncation" if "input" in body else "truncate_prompt_tokens"
        raise InvalidRequestError(f"would split or drop {len(images) - len(spans)} images", field)
    masks = (image.ids == image.marker_id for image in images)
    placeholders = [
        {"offset": offset, "length": length, "is_embed": None if mask.all() else mask}
        for (_, offset, length), mask in zip(spans, masks, strict=True)
    ]
    features = dict.fromkeys(("kwargs_data", "kwargs_refs", "mm_metadata"))
    features["mm_hashes"] = {"image": [image.hash for image in images]}
    return features | {"mm_placeholders": {"image": placeholders}}


def _build_options(model: ServedModel, fields: RenderOptions) -> dict[str, Any]:
    options: dict[str, Any] = {
        "add_special_tokens": fields.add_special_tokens,
        "return_attention_mask": False,
        "return_offsets_mapping": bool(fields.return_token_offsets),
    }
    if (max_length := fields.truncate_prompt_tokens) == -1:  # vLLM reserves one output token.
        max_length = (limit := model.tokenizer.info.max_length) and max(limit - 1, 1)
    if max_length:
        options.update(max_length=max_length, truncation_side=fields.truncation_side or "left")
    return options


class CopyIds(Operation[Batch]):
    """Validates and truncates prompts that are already token ids."""

    def __init__(self, model: ServedModel, prompts: list[list[int]], options: Any) -> None:
        self.model, self._prompts, length = model, prompts, options.get("max_length")
        truncates_left = options.get("truncation_side") == "left"
        self._range = slice(-length, None) if truncates_left else slice(length)
        self.cost = PYTHON_OBJECT_COST * sum(map(len, prompts))

    def run(self) -> Batch:
        ids, row_offsets = array("i"), array("q", [0])
        for prompt in self._prompts:
            reserve_memory(12 * len(prompt))
            common.check_ids(self.model, prompt, "prompt")
            ids.fromlist(prompt[self._range])
            row_offsets.append(len(ids))
        return Batch(input_ids=np.asarray(ids), row_offsets=np.asarray(row_offsets))


def _dump_completion_prompts(model_name: str, max_bytes: int, batch: Batch) -> Iterator[Any]:
    ids, offsets, number = batch["input_ids"], batch.get("offset_mapping"), random.getrandbits(64)
    for index, (start, end) in enumerate(pairwise(batch["row_offsets"].data)):
        row = ids[start:end], None if offsets is None else offsets[start:end]
        yield _dump_prompt(f"cmpl-{number:016x}-{index}", model_name, *row, max_bytes)


def _dump_prompt(request_id: str, model_name: str, ids: Any, offsets: Any, max_bytes: int) -> Any:
    """Returns a `RenderedPrompt` for `dump_json`. `offsets` may be None."""
    if not len(ids):
        raise InvalidRequestError("each prompt must have at least one token", "prompt")
    return {
        "request_id": request_id,
        "model": model_name,
        "token_ids": dump_numbers(ids, max_bytes),
        "token_offsets": None if offsets is None else dump_numbers(offsets, max_bytes),
        "features": None,
    }
