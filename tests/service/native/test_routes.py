"""Correct results in every wire format. The library's own tests cover models and options."""

import codecs
import gzip
import json
import zlib
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise

import numpy as np
import pytest
import safetensors.numpy

from tests.service.server_process import SAFETENSORS, build_binary_request

ALL_OUTPUTS = dict.fromkeys(
    [
        "return_token_type_ids",
        "return_special_tokens_mask",
        "return_offsets_mapping",
        "return_sequence_ids",
        "return_word_ids",
    ],
    True,
)
HELLO = {"input_ids": [[101, 7592, 102]], "attention_mask": [[1, 1, 1]]}


def to_lists(tensors):
    offsets = tensors.pop("row_offsets", None)
    return {
        name: tensor.tolist()
        if offsets is None or name in ("truncated", "overflow_to_sample_mapping")
        else [tensor[a:b].tolist() for a, b in pairwise(offsets)]
        for name, tensor in tensors.items()
    }


def test_single_text_returns_ids_mask_and_headers(server):
    response = server.post("/v1/encode", model="bert", texts="Hello")
    assert response.json() == HELLO
    assert response.headers["x-tokenport-device"] == "cpu"
    assert response.headers["content-length"] == str(len(response.content))


@pytest.mark.parametrize("model", ["bert", "gpt2"])
def test_json_response_matches_reference(server, references, tricky_texts, model):
    expected = references[model].encode_batch(tricky_texts)
    response = server.json(model=model, texts=tricky_texts, return_tokens=True, **ALL_OUTPUTS)
    assert response["input_ids"] == [row.ids for row in expected]
    assert response["tokens"] == [row.tokens for row in expected]
    assert response["special_tokens_mask"] == [row.special_tokens_mask for row in expected]
    assert response["offset_mapping"] == [list(map(list, row.offsets)) for row in expected]


@pytest.mark.parametrize("row_count", [0, 1, 3, 130])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"padding": True, "padding_side": "left", "dtype": "int64"},
        {"max_length": 6},
        {"max_length": 8, "padding": "max_length"},
        {"max_length": 8, "stride": 2, "return_overflowing_tokens": True},
    ],
)
def test_json_and_safetensors_agree_in_both_directions(server, tricky_texts, row_count, options):
    texts, options = tricky_texts[::-1][:row_count], {"model": "bert", **ALL_OUTPUTS, **options}
    expected = server.json(texts=texts, **options)
    assert to_lists(server.tensors(texts=texts, **options)) == expected
    body, headers = build_binary_request(texts, **options), {"content-type": SAFETENSORS}
    assert server.client.post("/v1/encode", content=body, headers=headers).json() == expected
    response = server.client.post(
        "/v1/encode", content=body, headers=headers | {"accept": SAFETENSORS}
    )
    assert to_lists(safetensors.numpy.load(response.content)) == expected


def test_safetensors_pairs_match_reference(server, references):
    body = build_binary_request(
        ["né", ""], ["ok", "go on"], model="bert", return_token_type_ids=True
    )
    response = server.client.post("/v1/encode", content=body, headers={"content-type": SAFETENSORS})
    expected = references["bert"].encode_batch([("né", "ok"), ("", "go on")])
    assert response.json()["input_ids"] == [row.ids for row in expected]
    assert response.json()["token_type_ids"] == [row.type_ids for row in expected]


def test_tensors_are_aligned(server):
    body = {"model": "bert", "texts": ["a", "b c", "d"], "max_length": 3}
    content = server.client.post("/v1/encode", json=body, headers={"accept": SAFETENSORS}).content
    start = 8 + int.from_bytes(content[:8], "little")
    widths = {"I64": 8, "I32": 4, "BOOL": 1}
    entries = json.loads(content[8:start]).values()
    assert {entry["dtype"] for entry in entries} == set(widths)
    assert all((start + e["data_offsets"][0]) % widths[e["dtype"]] == 0 for e in entries)


@pytest.mark.parametrize(
    ("accept", "expected"),
    [
        ("*/*", "application/json"),
        (f"{SAFETENSORS}, application/json;q=0.5", SAFETENSORS),
        (f"application/json, {SAFETENSORS}; q=0.9", "application/json"),
        (f"{SAFETENSORS};q=0", "application/json"),
        (SAFETENSORS.upper(), SAFETENSORS),
    ],
)
def test_accept_header_selects_media_type(server, accept, expected):
    body = {"model": "bert", "texts": "a"}
    response = server.client.post("/v1/encode", json=body, headers={"accept": accept})
    assert response.headers["content-type"] == expected


BODY = b'{"model": "bert",\r\n "texts": "Hello"}\r\n'


@pytest.mark.parametrize(
    ("content", "headers"),
    [
        (BODY, {}),
        (BODY, {"content-type": "Application/JSON; charset=UTF-8"}),
        (codecs.BOM_UTF8 + BODY, {}),
        ([BODY[:9], BODY[9:]], {}),
        (gzip.compress(BODY), {"content-encoding": "gzip"}),
        (zlib.compress(BODY + b" " * 3_000_000), {"content-encoding": "deflate"}),
        (b'{"model": "bert", "texts": "Hello", "messages": null, "text_pairs": null}', {}),
    ],
    ids=["bare", "charset", "bom", "chunked", "gzip", "deflate", "nulls"],
)
def test_common_body_encodings_are_accepted(server, content, headers):
    assert server.client.post("/v1/encode", content=content, headers=headers).json() == HELLO


def test_concurrent_requests_of_all_sizes_match_reference(server, references, tricky_texts):
    """The sizes select the event loop and each of the two thread pools."""
    ids = [row.ids for row in references["gpt2"].encode_batch(tricky_texts)]
    repeats = [1, 40, 400] * 3
    with ThreadPoolExecutor(len(repeats)) as pool:
        responses = pool.map(lambda n: server.json(model="gpt2", texts=tricky_texts * n), repeats)
    assert all(r["input_ids"] == ids * n for r, n in zip(responses, repeats, strict=True))


def test_small_request_can_have_large_response(server):
    response = server.tensors(
        model="bert", texts="Hello", padding="max_length", max_length=3_000_000
    )
    assert response["input_ids"].shape == (1, 3_000_000)
    assert np.trim_zeros(response["input_ids"][0]).tolist() == [101, 7592, 102]


def test_long_row_returns_all_token_strings(server):
    response = server.json(model="bert", texts=["a " * 70_000, ""], return_tokens=True)
    assert response["tokens"] == [["[CLS]", *["a"] * 70_000, "[SEP]"], ["[CLS]", "[SEP]"]]


def test_count_returns_lengths_and_window_counts(server):
    request = {"model": "bert", "texts": ["a b c d e f g", ""], "max_length": 6}
    assert server.json("/v1/count", **request) == {"counts": [9, 2]}
    windows = server.json("/v1/count", **request, return_overflowing_tokens=True, stride=1)
    assert windows == {"counts": [9, 2], "windows": [2, 1]}


def test_decode_honours_skip_special_tokens(server):
    request = {"model": "bert", "ids": [[101, 7592, 102], []]}
    assert server.json("/v1/decode", **request) == {"texts": ["hello", ""]}
    with_special_tokens = server.json("/v1/decode", **request, skip_special_tokens=False)
    assert with_special_tokens == {"texts": ["[CLS] hello [SEP]", ""]}


def test_messages_get_special_tokens_from_chat_template(server):
    chat = {
        "model": "bert",
        "messages": [{"role": "user", "content": "Hello"}],
        "chat_template_kwargs": {"ending": "[SEP]"},
    }
    assert server.json(**chat)["input_ids"] == [[101, 5310, 1024, 7592, 102]]
    assert server.json("/v1/count", **chat) == {"counts": [5]}
    assert server.json("/v1/count", **chat, add_special_tokens=True) == {"counts": [7]}


def test_model_list_describes_each_model(server):
    bert, gpt2 = server.client.get("/v1/models").json()["data"]
    assert (bert["id"], bert["vocab_size"], bert["max_length"]) == ("bert", 30522, 512)
    assert (bert["special_token_ids"]["[CLS]"], bert["devices"]) == (101, ["cpu"])
    assert (gpt2["pad_token_id"], gpt2["engine"]) == (50256, "kernels")
    assert (bert["has_chat_template"], gpt2["has_chat_template"]) == (True, False)
