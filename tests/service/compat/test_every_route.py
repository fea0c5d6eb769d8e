"""Invariants of all protocols: API keys, limits, metrics, schemas and no status 500."""

import json
import random

import httpx
import jsonschema
import pytest

from tests.service.compat.support import SMOL, make_message
from tests.support.chat_requests import MESSAGES, RESPONSES
from tokenport_service import app

ROUTES = [route for route in app.ROUTES if route.tag != "Tokenport"]
INFER = "/v2/models/gpt2/infer"
CHAT = {
    "messages": [
        make_message("developer", [{"type": "text", "text": "a"}]),
        make_message("assistant", "b", tool_calls=[{"function": {"name": "f", "arguments": "{}"}}]),
    ],
    "tools": [{"function": {"name": "f"}}],
    "chat_template_kwargs": {"a": 1},
}
EDGE_VALUES = [None, True, 0, -1, 2**63, 1.5, "", "a", [], [[]], [None], [1, "a"], {}, {"a": []}]


def make_infer_body(texts):
    return {
        "inputs": [{"name": "texts", "datatype": "BYTES", "shape": [len(texts)], "data": texts}]
    }


def get_route_path(route, model):
    return route.path.replace("{model:path}", model)


@pytest.mark.parametrize("route", ROUTES, ids=lambda route: route.path)
def test_missing_key_and_oversized_or_malformed_bodies_are_rejected(restricted_server, route):
    path = get_route_path(route, "gpt2")
    assert httpx.post(restricted_server.url + path, json={}, trust_env=False).status_code == 401
    assert restricted_server.client.post(path, content=b" " * 20_001).status_code == 413
    for body in (b"{", b'{"prompt": "\\ud800"}', b'{"prompt": "\xff"}'):
        response = restricted_server.client.post(path, content=body)
        assert response.status_code == 400


@pytest.mark.parametrize(
    ("path", "body", "flag"),
    [
        ("/tokenize", {"prompt": ["a"] * 5}, "--max-texts"),
        ("/tokenize", {"inputs": ["a"] * 5}, "--max-texts"),
        ("/tokenize", {"content": ["a"] * 5}, "--max-texts"),
        ("/v1/completions/render", {"prompt": [[1]] * 5}, "--max-texts"),
        (INFER, make_infer_body(["a"] * 5), "--max-texts"),
        ("/tokenize", {"inputs": "a " * 500}, "--max-reply-bytes"),
        ("/tokenize", {"content": "a " * 1500, "with_pieces": True}, "--max-reply-bytes"),
    ],
)
def test_limit_error_names_flag(restricted_server, path, body, flag):
    response = restricted_server.post(path, **body)
    assert response.status_code == 413
    assert flag in response.text


def test_token_metric_counts_each_request_once(restricted_server):
    before = restricted_server.read_metric("tokens_total")
    restricted_server.json(INFER, **make_infer_body(["a b"]))
    restricted_server.json("/tokenize", inputs="a b c")
    restricted_server.json(
        "/detokenize", tokens=[64, 50256]
    )  # decoded with and without its special token
    assert restricted_server.read_metric("tokens_total") - before == 7


@pytest.mark.parametrize("route", ROUTES, ids=lambda route: route.path)
def test_examples_and_responses_match_schemas(smol_server, route):
    document = smol_server.client.get("/openapi.json").json()
    operation = document["paths"][route.path.replace(":path", "")]["post"]

    def validate_schema(instance, description):
        schema = description["content"]["application/json"]["schema"]
        jsonschema.validate(instance, schema | {"components": document["components"]})

    assert route.examples
    for example in route.examples.values():
        validate_schema(example, operation["requestBody"])
        validate_schema(
            smol_server.json(get_route_path(route, SMOL), **example), operation["responses"]["200"]
        )
    error_response = smol_server.client.post(get_route_path(route, SMOL), content=b"{")
    validate_schema(error_response.json(), operation["responses"]["400"])


def mutate_value(value, rng):
    """A copy of `value` with one member, at any depth, replaced by one of EDGE_VALUES."""
    if not value or not isinstance(value, dict | list) or rng.random() < 0.15:
        return rng.choice(EDGE_VALUES)
    copy = value.copy()
    key = rng.choice(list(value) if isinstance(value, dict) else range(len(value)))
    copy[key] = mutate_value(value[key], rng)
    return copy


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/tokenize", {"prompt": ["a"], "return_token_strs": True}),
        ("/tokenize", {"content": ["a", 1], "with_pieces": True}),
        ("/tokenize", {"inputs": ["a"]}),
        ("/detokenize", {"tokens": [[1]]}),
        ("/decode", {"ids": [1]}),
        ("/v1/completions/render", {"prompt": [[1]], "truncate_prompt_tokens": 1}),
        ("/v1/chat/completions/render", CHAT),
        ("/v1/encode", CHAT),
        ("/v1/encode", CHAT | {"truncation": "messages", "max_length": 500}),
        ("/v1/messages/render", MESSAGES["a result and text"]),
        ("/v1/messages/count_tokens", MESSAGES["a tool added"]),
        ("/v1/responses/render", RESPONSES["other tools"]),
        ("/v1/responses/render", RESPONSES["a call with text"]),
        (INFER, {**make_infer_body(["a"]), "outputs": [{"name": "tokens"}]}),
        (INFER, {**make_infer_body(["a", "b"]), "parameters": {"is_split_into_words": True}}),
    ],
)
def test_mutated_requests_cause_no_server_error(multi_model_server, path, body):
    rng, body = random.Random(0), {"model": "gpt2", **body}
    assert multi_model_server.post(path, **body).status_code == 200
    for _ in range(150):
        content = json.dumps(mutate_value(body, rng))
        response = multi_model_server.client.post(
            path, content=content, headers={"content-type": "application/json"}
        )
        assert response.status_code < 500, content
