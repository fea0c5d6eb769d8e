"""The served models. All are loaded at start-up: no request can name a file or a download."""

import json
import operator
import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import cache, lru_cache, partial
from pathlib import Path
from typing import Any

import orjson

import tokenport
from tokenport import InvalidRequestError, LimitError, LoadError, Resources, Tokenizer
from tokenport.chat import Chat, read_variables
from tokenport.loading.model import Model, load_model
from tokenport_service import logger
from tokenport_service.errors import NotFoundError, NotReadyError
from tokenport_service.settings import Settings

# Below this, the switch to a thread that can wait for the GPU costs more than the GPU saves.
MIN_GPU_BYTES = 1 << 18
_MAX_CACHED_TOKEN_COUNT = 1 << 15
_MAX_FALLBACK_NAME_CHARS = 1024  # A response may repeat the name for each prompt.

TokenSerializer = Callable[[Tokenizer, int], bytes]  # Gives the JSON for a token id.
RunLoaders = Callable[[list[Callable[[], Model]]], Iterable[Model]]
_call_each: RunLoaders = partial(map, operator.call)


class ServedModel:
    def __init__(self, name: str, model: Model, settings: Settings, names: list[str]) -> None:
        self.id, self._max_texts = name, settings.max_texts
        logger.info("loading %s", name)
        shared_names = {"device", "threads", "gpu_memory", "max_reference_bytes", "memo_bytes"}
        shared = settings.model_dump(include=shared_names)
        resources = Resources(max_result_bytes=settings.max_reply_bytes, **shared)
        self.tokenizer = Tokenizer(model, resources, MIN_GPU_BYTES)
        if reason := self.tokenizer.fallback_reason:
            logger.warning("%s is served by the slower reference library: %s", name, reason)
        engine_names = _parse_per_model("--engine-model-name", settings.engine_model_name, names)
        self.fingerprint, variables = model.info.fingerprint, model.info.chat_template_kwargs
        template = "default" if model.info.has_template_override else None
        encoder, engine_name = self.tokenizer.encoder, engine_names.get(name, "")
        self.chat = Chat(encoder, template, variables, "--chat-template", engine_name)

    def load_shared_state(self) -> None:
        """Builds the decoding table and the chat renderer, for forked workers to share.

        It must not write to the memo, whose huge pages a worker would copy as small ones.
        """
        self.tokenizer.decode([])
        with suppress(tokenport.TokenportError):  # `warm_up` logs it.
            self.chat.prepare([{"role": "user", "content": "Hi"}], {"split_special_tokens": False})

    def warm_up(self) -> None:
        self.tokenizer.warm_up()
        if reason := self.chat.warm_up():
            logger.warning("%s may reject chat requests: %s", self.id, reason)

    def check_count(self, count: int, field: str) -> None:
        if count > self._max_texts:
            reason = f"{count} items exceed the limit of {self._max_texts} (--max-texts)"
            raise LimitError(f"{reason}; split the request", field)

    @cache  # noqa: B019 (A model lives as long as the process.)
    def get_token_serializer(self, serialize: TokenSerializer) -> Callable[[int], bytes]:
        """Returns `serialize` bound to this model's tokenizer, with a cache."""
        return lru_cache(_MAX_CACHED_TOKEN_COUNT)(partial(serialize, self.tokenizer))


def dump_token_string(tokenizer: Tokenizer, token_id: int) -> bytes:
    return bytes(memoryview(orjson.dumps(tokenizer.tokens([token_id])[0])))  # orjson overallocates.


class Models:
    def __init__(self, models: dict[str, Model], settings: Settings) -> None:
        names = list(models)
        self._models = {name: ServedModel(name, models[name], settings, names) for name in names}
        targets = _resolve_names(settings, names) if models else {}
        self.by_name = {name: self._models[target] for name, target in targets.items()}
        self.single_model = next(iter(self)) if len(models) == 1 else None
        self.fallback_model = self.by_name.get(settings.fallback_model)

    def __iter__(self) -> Iterator[ServedModel]:
        return iter(self._models.values())

    def get_tokenizers(self) -> dict[str, Tokenizer]:
        return {model.id: model.tokenizer for model in self}

    def has_gpu(self) -> bool:
        return any("gpu" in model.tokenizer.devices for model in self)

    def check_loaded(self) -> None:
        if not self._models:
            raise NotReadyError("the models are loading; retry when /ready answers 200")

    def find_model(self, name: object, default: ServedModel | None = None) -> ServedModel:
        """`name` is a model's or an alias. None selects the fallback, only or `default` model."""
        if name is None and (model := self.single_model or self.fallback_model or default):
            return model
        if isinstance(name, str) and name in self.by_name:
            return self.by_name[name]
        if isinstance(name, str) and self.fallback_model and len(name) <= _MAX_FALLBACK_NAME_CHARS:
            return self.fallback_model
        served = ", ".join(self.by_name)
        if isinstance(name, str):
            raise NotFoundError(f"{name[:200]!r} is not served; use one of: {served}", "model")
        raise InvalidRequestError(f"give the name of one of the served models: {served}", "model")


def read_models(settings: Settings, run_loaders: RunLoaders = _call_each) -> dict[str, Model]:
    """`run_loaders` gets a picklable function for each model, and gives their results in order."""
    sources: dict[str, str] = {}
    for explicit_name, source in map(_split_name, settings.model):
        if (name := explicit_name or source) in sources:
            raise LoadError(f"--model: two models are named {name}; give each its own NAME=")
        sources[name] = source
    names = list(sources)
    paths = _parse_per_model("--chat-template", settings.chat_template, names)
    templates = {name: {"default": _read_template(path)} for name, path in paths.items()}
    variables = _parse_template_variables(settings, names)
    _resolve_names(settings, names)  # So that its errors come before any download.
    lengths = _parse_per_model("--max-length", settings.max_length, names)
    if unknown := set(settings.as_transformers) - {*names, "*"}:
        raise LoadError(f"--as-transformers: {min(unknown)} is not one of: {', '.join(names)}")
    loaders: list[Callable[[], Model]] = []
    for name, source in sources.items():
        length = int(lengths[name]) if name in lengths else None
        is_listed = not {name, "*"}.isdisjoint(settings.as_transformers)
        loaders.append(partial(load_model, source, max_length=length, as_transformers=is_listed))
    models = dict(zip(names, run_loaders(loaders), strict=True))
    for name, model in models.items():
        info = replace(model.info, chat_template_kwargs=variables.get(name, {}))
        if name in templates:
            info = replace(info, chat_templates=templates[name], has_template_override=True)
        models[name] = model._replace(info=info)
    return models


def _parse_per_model(flag: str, arguments: tuple[str, ...], names: list[str]) -> dict[str, str]:
    """Parses `[MODEL=]VALUE` arguments. A value without a model is the default for all `names`."""
    values = dict(map(_split_name, arguments))
    if unknown := values.keys() - {*names, None}:
        raise LoadError(f"{flag}: {unknown.pop()} is not one of: {', '.join(names)}")
    return {name: value for name in names if (value := values.get(name, values.get(None)))}


def _resolve_names(settings: Settings, names: list[str]) -> dict[str, str]:
    """Maps each of `names`, and each alias, to one of `names`. Also checks `--fallback-model`."""
    targets, served = {name: name for name in names}, ", ".join(names)
    for argument in settings.alias:
        alias, _, name = argument.partition("=")
        if not alias or name not in names:
            raise LoadError(f"--alias: {argument} must be NAME=MODEL, with MODEL one of: {served}")
        if targets.setdefault(alias, name) != name:
            raise LoadError(f"--alias: {alias} is already a name of the model {targets[alias]}")
    if settings.fallback_model and settings.fallback_model not in targets:
        raise LoadError(f"--fallback-model: {settings.fallback_model} is not one of: {served}")
    return targets


def _parse_template_variables(settings: Settings, names: list[str]) -> dict[str, dict[str, Any]]:
    flag = "--default-chat-template-kwargs"
    documents = _parse_per_model(flag, settings.default_chat_template_kwargs, names)
    try:
        return {name: read_variables(json.loads(text)) for name, text in documents.items()}
    except InvalidRequestError as error:
        raise LoadError(f"{flag}: {error.reason}") from None
    except (ValueError, RecursionError) as error:
        raise LoadError(f"{flag}: not JSON: {error}") from None


def _split_name(argument: str) -> tuple[str | None, str]:
    """Splits `[NAME=]VALUE`. A JSON object, or a path that exists, may itself contain `=`."""
    name, equals, value = argument.partition("=")
    if not equals or argument.startswith("{") or os.path.exists(argument):  # noqa: PTH110
        return None, argument
    if not name or not value:
        raise LoadError(f"{argument}: NAME=VALUE needs both a name and a value")
    return name, value


def _read_template(path: str) -> str:
    try:
        return Path(path).read_text(encoding="utf-8-sig")
    except (OSError, UnicodeDecodeError) as error:
        raise LoadError(f"--chat-template: cannot read {path}: {error}") from None
