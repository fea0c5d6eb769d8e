"""`/tokenize` and `/detokenize`, which several protocols define at the same path."""

import re
from collections.abc import Callable
from functools import cache
from typing import Any

from pydantic import Field

from tokenport import InvalidRequestError
from tokenport_service.http.route import ErrorBuilder, Job, Request
from tokenport_service.models import ServedModel
from tokenport_service.routes import RouteGroup
from tokenport_service.routes.compat import common, llama_cpp, tei, vllm
from tokenport_service.wire.json import writer
from tokenport_service.wire.json.parsers import parse_ids
from tokenport_service.wire.response import Response

# The body's input key identifies the client's protocol.
PROTOCOLS: dict[str, tuple[Callable[[Request, dict[str, Any]], Job], ErrorBuilder]] = {
    "messages": (vllm.parse_tokenize, vllm.build_error),
    "prompt": (vllm.parse_tokenize, vllm.build_error),
    "inputs": (tei.parse_tokenize, tei.build_error),
    "content": (llama_cpp.parse_tokenize, llama_cpp.build_error),
}
_TOKENIZE_EXAMPLES = {
    "vLLM and SGLang": {"prompt": "The ferry leaves at dawn."},
    "TEI": {"inputs": ["The ferry leaves at dawn."]},
    "llama.cpp": {"content": "The ferry leaves at dawn.", "with_pieces": True},
}
_SGLANG_EXAMPLES = {"Two prompts": {"prompt": ["The ferry leaves", "at dawn."]}}
_ID_EXAMPLES = {"Ids": {"tokens": [1996, 2000]}}
_TAG = "vLLM, SGLang, TEI and llama.cpp"
ROUTES = RouteGroup(tag=_TAG, build_error=vllm.build_error, error_schema=vllm.EngineError)
VllmRequest = vllm.PromptRequest | vllm.ChatRequest


class DetokenizeRequest(common.CompatRequest):
    tokens: common.IdsToDecode = Field(default_factory=list)
    skip_special_tokens: bool = True
    """Applies to `text` only."""


class DetokenizeReply(common.CompatSchema):
    prompt: str | None = None
    """For vLLM's clients, with special tokens. Absent if `tokens` is nested."""
    content: str | None = None
    """The same, for llama.cpp's clients."""
    text: str | list[str]
    """For SGLang's clients."""


@ROUTES.add(
    "/tokenize",
    VllmRequest | tei.InputsRequest | llama_cpp.ContentRequest,
    vllm.TokenizeReply | list[list[tei.Token]] | llama_cpp.ContentReply,
    _TOKENIZE_EXAMPLES,
    error_schema=vllm.EngineError | tei.TeiError,
)
def parse_tokenize(request: Request) -> Job:
    """Tokenize as vLLM, SGLang, TEI or llama.cpp does.

    The input key selects the protocol: `prompt` or `messages` (vLLM, SGLang), `inputs` (TEI) or
    `content` (llama.cpp).
    """
    body = request.read_json()
    keys = [key for key in PROTOCOLS if key in body]
    # llama.cpp returns no tokens for a body without input, but a misspelled key must be an error.
    if not keys and body.keys() <= llama_cpp.ContentRequest.model_fields.keys():
        keys = ["content"]
    if len(keys) != 1 and keys != ["messages", "prompt"]:
        raise InvalidRequestError("send exactly one of prompt, messages, inputs and content")
    parse, request.build_error = PROTOCOLS[keys[0]]
    return parse(request, body)


@ROUTES.add("/v1/tokenize", VllmRequest, vllm.TokenizeReply, _SGLANG_EXAMPLES, tag="SGLang")
def parse_sglang_tokenize(request: Request) -> Job:
    """Tokenize as SGLang does."""
    return vllm.parse_tokenize(request, request.read_json(), checks_name=False)


@ROUTES.add("/detokenize", DetokenizeRequest, DetokenizeReply, _ID_EXAMPLES)
def parse_detokenize(request: Request, checks_name: bool = True) -> Job:
    """Detokenize as vLLM, SGLang and llama.cpp do.

    Their requests are identical, so the response has the key of each.
    """
    fields = DetokenizeRequest.model_validate(request.read_json({"tokens": parse_ids}))
    select_model = common.select_named_model if checks_name else common.select_any_model
    model, max_bytes = select_model(request, fields.model), request.settings.max_reply_bytes
    decode = common.build_decode(model, fields.tokens, "tokens", fields.skip_special_tokens)

    def serialize_nested(texts: list[str]) -> Response:
        return writer.build_json_response({"text": writer.dump_strings(texts, max_bytes)})

    def serialize(texts: list[str]) -> Response:
        """`texts[0]` retains special tokens. If it may have any, `text` is decoded separately."""
        prompt = text = writer.dump_string(texts[0], max_bytes)
        is_long = len(texts[0]) > writer.CHAR_BATCH_SIZE  # The search would hold the GIL.
        if fields.skip_special_tokens and (is_long or _compile_prefixes(model).search(texts[0])):
            text = writer.dump_string(decode.run()[0], max_bytes)
        return writer.build_json_response({"prompt": prompt, "content": prompt, "text": text})

    if decode.is_nested:
        return Job(decode, serialize_nested)
    return Job(common.build_decode(model, fields.tokens, "tokens", False), serialize, cost_factor=2)


@ROUTES.add("/v1/detokenize", DetokenizeRequest, DetokenizeReply, _ID_EXAMPLES, tag="SGLang")
def parse_sglang_detokenize(request: Request) -> Job:
    """Detokenize as SGLang does."""
    return parse_detokenize(request, checks_name=False)


@cache
def _compile_prefixes(model: ServedModel) -> re.Pattern[str]:
    """A pattern that matches the first characters of every decoded special token."""
    rows = [[token_id] for token_id in model.tokenizer.special_token_ids.values()]
    texts = model.tokenizer.decode(rows, skip_special_tokens=False)
    prefixes = {re.escape(text.strip()[:4].partition("\ufffd")[0]) for text in texts}
    return re.compile("|".join(prefixes or ["(?!)"]))
