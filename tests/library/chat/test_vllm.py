"""Ids against those of vLLM's Python render server, recorded by `tests.heavy.record_vllm`."""

import json
from datetime import datetime
from unittest.mock import Mock

import pytest

from tests.support.chat_models import MODELS
from tests.support.chat_requests import CHATS, RECORDED, REJECTED, ROUTES, compute_fingerprint
from tokenport import InvalidRequestError
from tokenport.chat import Chat
from tokenport.chat.renderers import harmony
from tokenport.chat.sandbox import environment

APIS = dict(zip(ROUTES, ("chat", "anthropic", "responses"), strict=True))
RECORDINGS = json.loads(RECORDED.read_text())


@pytest.fixture
def recorded(model, monkeypatch):
    clock = Mock(now=lambda: datetime.fromisoformat(RECORDINGS[model]["date"]))
    for module in (harmony, environment):
        monkeypatch.setattr(module, "datetime", clock)
    return RECORDINGS[model]


@pytest.mark.parametrize("model", MODELS)
def test_ids_equal_vllms(model, chat_model, recorded):
    chat, actual, expected = Chat(chat_model(model).encoder), {}, {}
    assert chat.warm_up() is None
    for path, requests in ROUTES.items():
        for name, request in requests.items():
            original = json.dumps(request)
            try:
                ids = chat.prepare_as_vllm(request, APIS[path], {}).encode()["input_ids"]
                result = compute_fingerprint(ids.tolist())
            except InvalidRequestError as error:
                result = str(error)
            assert json.dumps(request) == original
            if recorded[path][name] != REJECTED:  # Then no ids can miss the engine's cache.
                actual[path, name], expected[path, name] = result, recorded[path][name]
    assert actual == expected
    assert len(expected) >= 25


@pytest.mark.parametrize(
    "model", ["gpt-oss", "deepseek-v4", "deepseek-v3.2", "mistral-v7", "qwen3"]
)
def test_native_ids_equal_vllms_for_standard_openai_messages(model, chat_model, recorded):
    for name in ("turns", "developer first", "a call without tools", "empty arguments", "no calls"):
        if (model, name) == ("qwen3", "a call without tools"):
            continue  # The template prints an `arguments` string unchanged, and vLLM parses it.
        if model == "gpt-oss" and name in ("a call without tools", "empty arguments"):
            continue  # vLLM writes the header of a result in another order than OpenAI does.
        variables = {"reasoning_effort": "high"} if model == "deepseek-v4" else {}  # vLLM's default
        batch = chat_model(model).encode_chat(**CHATS[name], chat_template_kwargs=variables)
        ids = batch["input_ids"].tolist()
        assert compute_fingerprint(ids) == recorded["/v1/chat/completions/render"][name], name
