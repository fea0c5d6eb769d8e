"""`/tokenize`, `/decode` and `/info` of Hugging Face's text-embeddings-inference (TEI)."""

import json
from functools import cache
from typing import Any

import numpy as np
from fastapi import APIRouter

from tokenport import Batch, Texts, __version__
from tokenport_service.errors import Failure, MalformedBodyError
from tokenport_service.http.route import ErrorReply, Job, Request
from tokenport_service.models import ServedModel
from tokenport_service.operations.encode import Encode
from tokenport_service.routes import RouteGroup
from tokenport_service.routes.compat import common
from tokenport_service.routes.status import CurrentGateway, check_ready, describe_503
from tokenport_service.scheduling.cost import PYTHON_OBJECT_COST
from tokenport_service.wire.json.parsers import parse_ids
from tokenport_service.wire.json.records import TemplateTokens, dump_tei_tokens
from tokenport_service.wire.json.writer import build_json_response, dump_strings
from tokenport_service.wire.response import Response

_EMPTY_REASON = "must not be empty or have an empty item"
ERROR_TYPES = {429: "Overloaded", 500: "Backend", 503: "Unhealthy"}
router = APIRouter(tags=["TEI"])
router.get("/ping", name="ready", responses=describe_503(ErrorReply))(check_ready)


class InputsRequest(common.CompatRequest):
    """TEI."""

    inputs: str | common.Strings
    add_special_tokens: bool = True
    prompt_name: str | None = None
    """A prompt of the model to prefix to each text. Offsets then refer to both together."""


class Token(common.CompatSchema):
    """TEI. `start` and `stop` are UTF-8 byte offsets, and null for template tokens."""

    id: int
    text: str
    special: bool
    start: int | None
    stop: int | None


class IdsRequest(common.CompatRequest):
    ids: common.IdsToDecode
    skip_special_tokens: bool = True


class TeiError(common.CompatSchema):
    error: str
    error_type: str


class EmptyInputError(MalformedBodyError):
    """TEI reports this with its own `error_type`."""


def build_error(failure: Failure) -> Response:
    is_empty = failure.error_class is EmptyInputError
    error_type = "Empty" if is_empty else ERROR_TYPES.get(failure.status, "Validation")
    return build_json_response({"error": failure.message, "error_type": error_type}, failure.status)


ROUTES = RouteGroup(tag="TEI", build_error=build_error, error_schema=TeiError)


def parse_tokenize(request: Request, body: dict[str, Any]) -> Job:
    fields = InputsRequest.model_validate(body)
    model = common.select_any_model(request, fields.model)
    strings = [fields.inputs] if isinstance(fields.inputs, str) else fields.inputs
    if not strings or not all(strings):
        raise EmptyInputError(_EMPTY_REASON, "inputs")
    options = common.NO_PROMPT | {
        "add_special_tokens": fields.add_special_tokens,
        "split_special_tokens": False,
        "return_attention_mask": False,
        "return_special_tokens_mask": True,
        "return_offsets_mapping": True,
        "offset_unit": "byte",
    }
    texts, max_bytes = Texts.from_strings(strings, "inputs"), request.settings.max_reply_bytes
    if fields.prompt_name is not None:
        call = model.tokenizer.prepare(texts, None, {"prompt_name": fields.prompt_name})
        texts = call.build_inputs().texts.pack()

    def serialize(batch: Batch) -> Response:
        return Response((dump_tei_tokens(batch, texts, _get_template_tokens(model), max_bytes),))

    return Job(Encode(model, texts, None, options), serialize, PYTHON_OBJECT_COST // 4)


@cache
def _get_template_tokens(model: ServedModel) -> TemplateTokens:
    ids = model.tokenizer.encode("", device="cpu", prompt="")["input_ids"].tolist()
    json_objects = [
        json.dumps({"id": token_id, "text": text, "special": True, "start": None, "stop": None})
        for token_id, text in zip(ids, model.tokenizer.tokens(ids), strict=True)
    ]
    packed = Texts.from_strings(json_objects)
    return TemplateTokens(np.array(ids, np.int64), packed.data, packed.offsets)


@ROUTES.add("/decode", IdsRequest, list[str], {"Ids": {"ids": [1996, 2000]}})
def parse_decode(request: Request) -> Job:
    """Decode a list of ids, or each of several lists."""
    fields = IdsRequest.model_validate(request.read_json({"ids": parse_ids}))
    model = common.select_any_model(request, fields.model)
    operation = common.build_decode(model, fields.ids, "ids", fields.skip_special_tokens)
    rows, max_bytes = operation.rows, request.settings.max_reply_bytes
    if (0 in np.diff(rows["row_offsets"])) if isinstance(rows, dict) else ([] in rows):
        raise EmptyInputError(_EMPTY_REASON, "ids")
    return Job(operation, lambda texts: build_json_response(dump_strings(texts, max_bytes)))


@router.get("/info", name="info")
async def get_info(gateway: CurrentGateway, model: str | None = None) -> dict[str, Any]:
    """A model (by default the fallback or first one) and the limits, under TEI's names.

    TEI's clients require the fields that describe weights. No weights are loaded, so
    `model_dtype` and `model_type` have TEI's defaults.
    """
    served = gateway.models.find_model(model, default=next(iter(gateway.models)))
    return {
        "model_id": served.id,
        "model_sha": served.tokenizer.info.revision,
        "model_dtype": "float32",
        "served_model_name": served.id,
        "model_type": {"embedding": {"pooling": "cls"}},
        "max_concurrent_requests": 512,
        "max_input_length": common.get_max_model_len(served),
        "max_batch_tokens": gateway.settings.max_body_bytes,
        "max_batch_requests": None,
        "max_client_batch_size": gateway.settings.max_texts,
        "auto_truncate": False,
        "tokenization_workers": gateway.thread_count,
        "version": __version__,
        "sha": None,
        "docker_label": None,
    }
