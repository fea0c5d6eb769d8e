"""vLLM's and SGLang's `/tokenize`, `/tokenizer_info` and errors. One response serves both."""

from functools import partial
from typing import Any

import fastapi

from tokenport import Batch, InvalidRequestError
from tokenport_service.errors import Failure
from tokenport_service.http.route import ErrorReply, Job, Request
from tokenport_service.models import dump_token_string
from tokenport_service.operations.chat import EncodeChat
from tokenport_service.operations.encode import Encode
from tokenport_service.routes.compat import common
from tokenport_service.routes.status import CurrentGateway
from tokenport_service.scheduling.cost import PYTHON_OBJECT_COST, Operation
from tokenport_service.wire.json.numbers import dump_numbers, dump_rows
from tokenport_service.wire.json.writer import build_json_response, dump_tokens
from tokenport_service.wire.response import Response

ERROR_TYPES = {400: "BadRequestError", 404: "NotFoundError"}
# Inputs that the model would receive in addition to the text. Ignoring them would give wrong ids.
MEDIA_FIELDS = {"audio_data", "image_data", "multi_modal_data", "prompt_embeds", "video_data"}
EXAMPLE_MESSAGES = [{"role": "user", "content": "When is the ferry?"}]
CHAT_EXAMPLES = {"A question": {"messages": EXAMPLE_MESSAGES}}
router = fastapi.APIRouter(tags=["vLLM"])


class PromptRequest(common.CompatRequest):
    """vLLM and SGLang."""

    prompt: str | common.Strings
    add_special_tokens: bool = True
    return_token_strs: bool = False


class ConversationRequest(common.TemplateRequest):
    messages: common.Objects
    """OpenAI chat messages. Images must be data URLs."""
    documents: common.Objects | None = None
    reasoning_effort: str | None = None
    """A template variable. It also sets `enable_thinking`: false for `none`, else true."""
    add_generation_prompt: bool | None = None
    """Default: true, unless the final message is continued."""
    continue_final_message: bool = False
    chat_template: str | None = None
    """Rejected: only `--chat-template` supplies a template."""


class ContinuedConversation(ConversationRequest):
    required_prefix_token_ids: common.Ids | None = None
    """The last prompt and its sampled ids, with which the result starts."""


class ChatRequest(ContinuedConversation):
    """vLLM and SGLang."""

    add_special_tokens: bool = False
    return_token_strs: bool = False


class TokenizeReply(common.CompatSchema):
    """vLLM and SGLang. For a list of prompts, each field but `max_model_len` is a list."""

    count: int | list[int]
    max_model_len: int
    tokens: list[int] | list[list[int]]
    token_strs: list[str] | list[list[str]] | None


class EngineErrorDetail(common.CompatSchema):
    message: str
    type: str
    param: str | None
    code: int


class EngineError(EngineErrorDetail):
    """vLLM and llama.cpp clients read `error`; SGLang clients read the top-level fields."""

    object: str
    error: EngineErrorDetail


def build_error(failure: Failure, types: dict[int, str] = ERROR_TYPES) -> Response:
    code = common.get_compat_status(failure)
    error_type = types.get(code, failure.type)
    detail = {"message": failure.message, "type": error_type, "param": failure.field, "code": code}
    return build_json_response({"error": detail, "object": "error", **detail}, code)


def parse_tokenize(request: Request, body: dict[str, Any], checks_name: bool = True) -> Job:
    schema = ChatRequest if "messages" in body else PromptRequest
    fields = schema.model_validate(reject_media(body))
    select_model = common.select_named_model if checks_name else common.select_any_model
    model, max_bytes = select_model(request, fields.model), request.settings.max_reply_bytes
    options = {"add_special_tokens": fields.add_special_tokens, "return_attention_mask": False}
    is_batch = isinstance(fields, PromptRequest) and type(fields.prompt) is list
    if isinstance(fields, ChatRequest):
        prepare = partial(model.chat.prepare_as_vllm, body, "chat", options)
        operation: Operation[Batch] = EncodeChat(model, len(request.body), prepare)
    else:
        operation = Encode(model, fields.prompt, None, options | common.NO_PROMPT)

    def serialize(batch: Batch) -> Response:
        ids, offsets = batch["input_ids"], batch["row_offsets"] if is_batch else None
        if offsets is None:
            count, tokens = len(ids), dump_numbers(ids, max_bytes)
        else:
            count, tokens = offsets[1:] - offsets[:-1], dump_rows(ids, offsets, max_bytes)
        length = common.get_max_model_len(model)
        document = {"count": count, "max_model_len": length, "tokens": tokens, "token_strs": None}
        if fields.return_token_strs:
            dump_token = model.get_token_serializer(dump_token_string)
            document["token_strs"] = dump_tokens(ids, dump_token, max_bytes, offsets)
        return build_json_response(document)

    return Job(operation, serialize, PYTHON_OBJECT_COST if fields.return_token_strs else 1)


def reject_media(body: dict[str, Any]) -> dict[str, Any]:
    """Returns `body`, unless one of its `MEDIA_FIELDS` is set."""
    for field in MEDIA_FIELDS.intersection(body):
        if body[field]:
            reason = "is not supported; send text, and images as parts of messages"
            raise InvalidRequestError(reason, field)
    return body


@router.get("/tokenizer_info", name="tokenizer_info", responses={401: {"model": ErrorReply}})
async def get_tokenizer_info(
    gateway: CurrentGateway, request: fastapi.Request, model: str | None = None
) -> dict[str, Any]:
    """A model's settings, special tokens and chat template. Default: the fallback or first one."""
    gateway.check_key(dict(request.headers.raw))  # A template may contain a private prompt.
    served = gateway.models.find_model(model, default=next(iter(gateway.models)))
    info = served.tokenizer.info
    configured = {
        name: value.get("content", value) if isinstance(value, dict) else value
        for name, value in info.tokenizer_config.items()
        if not name.endswith("_file") and name != "added_tokens_decoder"
    }
    return configured | {
        "eos_token": None,  # lm-eval requires this key.
        **info.special_tokens,
        "model_max_length": common.get_max_model_len(served),
        "tokenizer_class": info.tokenizer_class or "TokenizersBackend",
        "chat_template": served.chat.template,
    }
