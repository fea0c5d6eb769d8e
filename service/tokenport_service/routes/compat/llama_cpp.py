"""llama.cpp's `/tokenize` and `/apply-template`."""

from functools import partial
from typing import Annotated, Any

import numpy as np
import orjson

from tokenport import Tokenizer
from tokenport.runtime.supervision import reserve_memory
from tokenport_service.http.route import Job, Request
from tokenport_service.models import ServedModel
from tokenport_service.operations.chat import RenderChat
from tokenport_service.operations.encode import Encode
from tokenport_service.routes import RouteGroup
from tokenport_service.routes.compat import common, vllm
from tokenport_service.scheduling.cost import PYTHON_OBJECT_COST, Operation
from tokenport_service.wire.json.numbers import dump_numbers
from tokenport_service.wire.json.writer import build_json_response, dump_string, dump_tokens
from tokenport_service.wire.response import Response

ERROR_TYPES = {400: "invalid_request_error", 401: "authentication_error", 404: "not_found_error"}
build_error = partial(vllm.build_error, types=ERROR_TYPES)
ROUTES = RouteGroup(tag="llama.cpp", build_error=build_error, error_schema=vllm.EngineError)


class ContentRequest(common.CompatRequest):
    """llama.cpp."""

    content: str | Annotated[list[str | int], common.FAIL_FAST] = ""
    """A list is one sequence: its strings are tokenized, and its ids are copied."""
    add_special: bool = False
    parse_special: bool = True
    """Recognize special tokens that are written in the text."""
    with_pieces: bool = False


class Piece(common.CompatSchema):
    id: int
    piece: str | list[int]
    """The token's text, or its bytes if they are not valid UTF-8."""


class ContentReply(common.CompatSchema):
    """llama.cpp."""

    tokens: list[int] | list[Piece]


class PromptReply(common.CompatSchema):
    prompt: str


def parse_tokenize(request: Request, body: dict[str, Any]) -> Job:
    fields, max_bytes = ContentRequest.model_validate(body), request.settings.max_reply_bytes
    model = common.select_any_model(request, fields.model)

    def serialize(ids: Any) -> Response:
        if not fields.with_pieces:
            return build_json_response({"tokens": dump_numbers(ids, max_bytes)})
        dump_token = model.get_token_serializer(dump_piece)
        return build_json_response({"tokens": dump_tokens(ids, dump_token, max_bytes)})

    options = {"add_special_tokens": fields.add_special, "return_attention_mask": False}
    options |= {"split_special_tokens": not fields.parse_special, **common.NO_PROMPT}
    cost_factor = PYTHON_OBJECT_COST if fields.with_pieces else 1
    if isinstance(fields.content, list):
        return Job(EncodeMixed(model, fields.content, options), serialize, cost_factor)
    operation = Encode(model, fields.content, None, options)
    return Job(operation, lambda batch: serialize(batch["input_ids"]), cost_factor)


class EncodeMixed(Operation[Any]):
    """Encodes strings and ids as one sequence. Only a leading string gets template tokens."""

    def __init__(self, model: ServedModel, items: list[Any], options: dict[str, Any]) -> None:
        model.check_count(len(items), "content")
        self.model, self._ids = model, [item for item in items if type(item) is int]
        common.check_ids(model, self._ids, "content")
        is_text = np.array([type(item) is str for item in items], bool)
        self._preceding_text_counts = np.cumsum(is_text)[~is_text]  # for each of `_ids`
        texts, leading_count = [item for item in items if type(item) is str], int(is_text[:1].sum())
        head = Encode(model, texts[:leading_count], None, options)
        tail = Encode(model, texts[leading_count:], None, options | {"add_special_tokens": False})
        self._head, self._tail = head, tail
        self._batches: Any = None, None
        self.text_count = len(texts)

    def run(self) -> Any:
        batches: Any = self._batches[0] or self._head.run(), self._batches[1] or self._tail.run()
        self.cost = self._head.cost + self._tail.cost + self.text_count + len(self._ids)
        if None in batches:
            self._batches = batches
            return None
        self.token_count = self._head.token_count + self._tail.token_count
        self.device = batches[1].device
        reserve_memory(9 * self.token_count)
        ids = np.concatenate([batch["input_ids"] for batch in batches])
        ends = np.concatenate([[0], *(np.diff(batch["row_offsets"]) for batch in batches)]).cumsum()
        return np.insert(ids, ends[self._preceding_text_counts], self._ids)


def dump_piece(tokenizer: Tokenizer, token_id: int) -> bytes:
    (token_bytes,) = tokenizer.token_bytes([token_id])
    text = token_bytes.decode(errors="ignore")
    piece = text if text.encode() == token_bytes else list(token_bytes)
    return b'{"id":%d,"piece":%b}' % (token_id, orjson.dumps(piece))


@ROUTES.add("/apply-template", vllm.ConversationRequest, PromptReply, vllm.CHAT_EXAMPLES)
def parse_apply_template(request: Request) -> Job:
    """Render a conversation with the model's chat template.

    The text omits the first token if `/tokenize` with `add_special` would add it.
    """
    body, max_bytes = vllm.reject_media(request.read_json()), request.settings.max_reply_bytes
    model = common.select_any_model(request, vllm.ConversationRequest.model_validate(body).model)
    render = RenderChat(model, len(request.body), lambda: model.chat.render_as_llama_cpp(body))
    return Job(render, lambda text: build_json_response({"prompt": dump_string(text, max_bytes)}))
