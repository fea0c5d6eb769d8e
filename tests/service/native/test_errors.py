"""Invalid input gets the documented status, and a message that names the cause."""

import gzip
import json

import numpy as np
import pytest
import safetensors.numpy

from tests.service.fuzzing import fuzz_requests
from tests.service.server_process import SAFETENSORS, build_binary_request

CHAT = [{"role": "user", "content": "hi"}]
WINDOWS = {"return_overflowing_tokens": True}


def assert_rejected(response, status, cause):
    assert response.status_code == status, response.text
    assert response.headers["content-type"] == "application/json"
    assert set(response.json()["error"]) == {"type", "message"}
    assert cause in response.json()["error"]["message"]


@pytest.mark.parametrize(
    ("fields", "status", "cause"),
    [
        ({"model": None}, 422, "bert, gpt2"),
        ({"model": ["bert"]}, 422, "model"),
        ({"model": "openai-community/gpt2"}, 404, "bert, gpt2"),
        ({"texts": None}, 422, "texts"),
        ({"texts": 5}, 422, "texts"),
        ({"texts": {"a": "b"}, "padding": True}, 422, "texts"),
        ({"texts": ["a", None], "padding": True}, 422, "texts[1]"),
        ({"texts": ["a", "\ud800"]}, 400, "surrogate"),
        ({"texts": ["a", "b"], "text_pairs": ["c"]}, 422, "text_pairs"),
        ({"max_lenght": 8}, 422, "did you mean max_length"),
        ({"self": 1}, 422, "self: unknown field"),
        ({"max_length": "8", "padding": True}, 422, "max_length"),
        ({"max_length": [8]}, 422, "max_length"),
        ({"max_length": 2**70}, 422, "max_length"),
        ({"add_special_tokens": 1}, 422, "add_special_tokens"),
        ({"return_tokens": "yes"}, 422, "return_tokens"),
        ({"max_length": 4, "stride": 2, **WINDOWS}, 422, "stride"),
        ({"text_pairs": "b", **WINDOWS}, 422, "only_"),
        ({"device": "gpu"}, 422, "device"),
        ({"messages": CHAT}, 422, "cannot be combined with texts"),
        ({"tools": [{"type": "function"}]}, 422, "messages"),
        ({"texts": None, "messages": "hi"}, 422, "messages"),
        ({"texts": None, "messages": CHAT, "model": "gpt2"}, 422, "--chat-template"),
        ({"texts": None, "messages": CHAT, "chat_template": "x"}, 422, "unknown field"),
    ],
)
@pytest.mark.parametrize("path", ["/v1/encode", "/v1/count"])
def test_invalid_fields_are_rejected(server, path, fields, status, cause):
    body = json.dumps({"model": "bert", "texts": "a", **fields})
    assert_rejected(server.client.post(path, content=body), status, cause)


@pytest.mark.parametrize("ids", [None, "1", [1], [[30522]], [[-1]], [[1.5]], [[True]], [[2**63]]])
def test_invalid_ids_are_rejected(server, ids):
    assert_rejected(server.post("/v1/decode", model="bert", ids=ids), 422, "ids")


@pytest.mark.parametrize(
    ("content", "headers", "status", "cause"),
    [
        (b"", {}, 400, "JSON"),
        (b'{"texts": "a",}', {}, 400, "column"),
        (b'{"texts": "\xff"}', {}, 400, "UTF-8"),
        ('{"texts": "a"}'.encode("utf-16"), {}, 400, "UTF-8"),
        (b"[" * 100_000, {}, 400, "JSON"),
        (b'["a"]', {}, 422, "object"),
        (b"{}", {"content-type": "text/plain"}, 415, "application/json"),
        (b"{}", {"content-encoding": "br"}, 415, "gzip"),
        (b"{}", {"content-encoding": "gzip"}, 400, "Content-Encoding"),
        (gzip.compress(b"{}")[:-1], {"content-encoding": "gzip"}, 400, "truncated"),
        (gzip.compress(b"{}") + b"x", {"content-encoding": "gzip"}, 400, "data after the"),
        (b"", {"content-type": SAFETENSORS}, 400, "safetensors"),
        (build_binary_request(["a"])[:-1], {"content-type": SAFETENSORS}, 400, "data_offsets"),
        (build_binary_request(["a"]) + b"x", {"content-type": SAFETENSORS}, 400, "after the last"),
    ],
    ids=lambda value: "body" if isinstance(value, bytes) else None,
)
def test_malformed_bodies_are_rejected(server, content, headers, status, cause):
    response = server.client.post("/v1/encode", content=content, headers=headers)
    assert_rejected(response, status, cause)


@pytest.mark.parametrize(
    ("changes", "status", "cause"),
    [
        ({"texts_offsets": np.array([0, 1, 3])}, 400, "texts"),  # inside a character
        ({"texts_offsets": np.array([0, 3, 2])}, 400, "offsets"),
        ({"texts_offsets": np.array([0, 9])}, 400, "offsets"),
        ({"texts_offsets": np.array([], np.int64)}, 400, "offsets"),
        ({"texts_offsets": np.array([0, 3], np.int32)}, 400, "I64"),
        ({"texts_offsets": np.array([[0, 3]])}, 400, "one dimension"),
        ({"text_pairs_offsets": np.array([0])}, 422, "text_pairs"),
        ({"weights": np.array([0])}, 422, "weights"),
    ],
)
def test_invalid_tensors_are_rejected(server, changes, status, cause):
    tensors = {"texts": np.frombuffer("éa".encode(), np.uint8), "texts_offsets": np.array([0, 3])}
    body = safetensors.numpy.save(tensors | changes, {"options": '{"model": "bert"}'})
    response = server.client.post("/v1/encode", content=body, headers={"content-type": SAFETENSORS})
    assert_rejected(response, status, cause)


def test_return_tokens_is_rejected_with_safetensors(server):
    body = {"model": "bert", "texts": "a", "return_tokens": True}
    response = server.client.post("/v1/encode", json=body, headers={"accept": SAFETENSORS})
    assert_rejected(response, 422, "return_tokens")


def test_response_over_one_gibibyte_is_rejected(server):
    response = server.post(
        "/v1/encode", model="bert", texts=[""] * 1000, padding="max_length", max_length=2**31 - 1
    )
    assert_rejected(response, 413, "limit")


def test_unknown_route_and_wrong_method_are_rejected(server):
    assert_rejected(server.client.get("/v1/nothing"), 404, "/docs")
    assert_rejected(server.client.get("/v1/encode"), 405, "POST")
    assert_rejected(server.client.post("/v1/models"), 405, "/docs")
    assert server.client.post("/v1/models").headers["allow"].startswith("GET")


def test_mutated_requests_cause_no_server_error(server):
    statuses = fuzz_requests(server, "bert", cases=1500)
    assert {200, 400, 422} <= set(statuses) <= {200, 400, 404, 413, 422}
