"""Health probes, metrics and the model list. A route's `name` determines its `operationId`."""

import time
from datetime import UTC, datetime
from typing import Annotated, Any, Literal

from fastapi import APIRouter, Depends, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest

from tokenport_service.errors import NotReadyError
from tokenport_service.http.gateway import Gateway
from tokenport_service.http.route import ErrorReply
from tokenport_service.models import ServedModel
from tokenport_service.routes.native.bodies import NativeSchema

START_TIME = int(time.time())
_PLAIN_TEXT: dict[Any, Any] = {200: {"content": {"text/plain": {}}}}
router = APIRouter(tags=["Status"])


class ModelCard(NativeSchema):
    id: str
    display_name: str  # Anthropic's SDK requires this, `type`, `lifecycle` and `created_at`.
    parent: str | None
    """The served model's name, if `id` is another name for it."""
    object: Literal["model"] = "model"
    type: Literal["model"] = "model"
    lifecycle: Literal["active"] = "active"
    created_at: datetime
    created: int
    """The server's start time, in seconds since 1970."""
    owned_by: str = "tokenport"
    root: str
    """The source that the model was loaded from."""
    revision: str | None
    """The commit, if the source is on the hub."""
    content_hash: str
    """The SHA-256 of the served pipeline."""
    fingerprint: str
    """A hash of all that determines ids: the pipeline, defaults, templates and their variables."""
    vocab_size: int
    max_length: int | None
    max_model_len: int | None
    """`max_length`, under vLLM's name."""
    pad_token_id: int
    special_tokens: dict[str, str]
    """By role, as in `AutoTokenizer`: `{"bos_token": "<s>"}`."""
    special_token_ids: dict[str, int]
    """Every special token in the vocabulary."""
    padding_side: str
    truncation_side: str
    prompts: dict[str, str]
    """The prefixes of an embedding model, by `prompt_name`."""
    default_prompt_name: str | None
    has_chat_template: bool
    devices: list[str]
    engine: Literal["kernels", "reference"]
    """`reference`: served exactly but slowly, by the `tokenizers` library."""
    fallback_reason: str | None
    """Why the engine is `reference`."""


class ModelList(NativeSchema):
    object: Literal["list"] = "list"
    data: list[ModelCard]


class Status(NativeSchema):
    status: Literal["ok"] = "ok"


async def _get_gateway(request: Request) -> Gateway:
    gateway: Gateway = request.app.state.gateway
    gateway.models.check_loaded()
    return gateway


CurrentGateway = Annotated[Gateway, Depends(_get_gateway)]


def describe_503(schema: type, cause: str = "Warming up or shutting down") -> dict[Any, Any]:
    """A route's `responses` in OpenAPI."""
    return {503: {"model": schema, "description": cause}}


@router.get("/health", name="health", responses=describe_503(ErrorReply, "The GPU was lost"))
async def check_health(request: Request) -> Status:
    """The process is alive, and has not lost its GPU."""
    if any(model.tokenizer.has_lost_gpu for model in request.app.state.gateway.models):
        raise NotReadyError("the GPU was lost; restart the server to recover it")
    return Status()


@router.get("/ready", name="ready", responses=describe_503(ErrorReply))
async def check_ready(gateway: CurrentGateway) -> Status:
    """The models are loaded, the kernels are warm, and the server is not shutting down."""
    if not gateway.is_ready:
        raise NotReadyError("shutting down" if gateway.is_draining else "warming up the kernels")
    return Status()


@router.get("/metrics", name="metrics", response_class=Response, responses=_PLAIN_TEXT)
async def get_metrics(gateway: CurrentGateway) -> Response:
    """Prometheus metrics, summed over all workers."""
    gateway.metrics.record_gauges()
    return Response(generate_latest(gateway.metrics), media_type=CONTENT_TYPE_LATEST)


@router.get("/v1/models", name="models")
async def list_models(gateway: CurrentGateway) -> ModelList:
    """The served models, and then their aliases."""
    return ModelList(data=[_build_model_card(*item) for item in gateway.models.by_name.items()])


@router.get("/v1/models/{model:path}", name="model")
async def get_model(gateway: CurrentGateway, model: str) -> ModelCard:
    """One model. Its name may contain slashes."""
    return _build_model_card(model, gateway.models.find_model(model))


def _build_model_card(name: str, model: ServedModel) -> ModelCard:
    tokenizer, info, reason = model.tokenizer, model.tokenizer.info, model.tokenizer.fallback_reason
    card = {key: value for key, value in vars(info).items() if key in ModelCard.model_fields}
    card |= {"root": info.source, "content_hash": info.digest, "max_model_len": info.max_length}
    card |= {"id": name, "display_name": name, "parent": None if name == model.id else model.id}
    card |= {"created": START_TIME, "created_at": datetime.fromtimestamp(START_TIME, UTC)}
    card |= {"fingerprint": model.fingerprint, "has_chat_template": model.chat.is_available}
    card |= {"special_token_ids": tokenizer.special_token_ids, "devices": list(tokenizer.devices)}
    return ModelCard(**card, engine="reference" if reason else "kernels", fallback_reason=reason)
