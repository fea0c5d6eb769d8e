"""Recorded vLLM and llama.cpp requests get the recorded responses, except for DIFFERENCES."""

import json

from tests.service.compat.support import SMOL, load_reference, require_data_file

COMPARED_FIELDS = {
    *("count", "max_model_len", "tokens", "token_strs", "prompt", "content"),
    *("token_ids", "token_offsets", "features", "model"),
}
DIGITS = "Stops:\n\n1. Pier"
# The differences that docs/protocols.md lists, with Tokenport's status.
DIFFERENCES = [
    ("vllm", {"prompt": ["a", "b"]}, 200),
    ("vllm", {"tokens": [378, 99999, 378]}, 400),
    ("llama.cpp", {"content": 5}, 400),
    ("llama.cpp", {"tokens": [99999]}, 400),
    ("vllm", {"prompt": DIGITS, "return_token_strs": True}, 200),
]


def read_recordings():
    return map(json.loads, require_data_file("peer-replies.jsonl").read_bytes().splitlines())


def test_responses_match_recordings(smol_server):
    differences = []
    for recorded in read_recordings():
        request, expected = recorded["request"], recorded["reply"]
        if "chat_template" in request and recorded["status"] == 200:
            continue  # See the next test.
        response = smol_server.post(recorded["path"], **request)
        if response.status_code != recorded["status"] or not is_equivalent(
            response.json(), expected
        ):
            differences.append((recorded["server"], request, response.status_code))
    assert differences == DIFFERENCES


def is_equivalent(actual, expected):
    if isinstance(expected, list):
        return all(is_equivalent(*pair) for pair in zip(actual, expected, strict=True))
    if "error" in expected:
        same_type = expected["error"]["type"] in (actual["error"]["type"], "Bad Request")
        same_code = actual["error"]["code"] == expected["error"]["code"]
        return same_type and same_code and actual["error"].keys() == expected["error"].keys()
    assert COMPARED_FIELDS & expected.keys()
    return all(actual[field] == expected[field] for field in COMPARED_FIELDS & expected.keys())


def test_template_input_matches_vllm_recording(multi_model_server):
    """One recorded request has a template that prints its input. The server has the same one."""
    (recorded,) = (
        r for r in read_recordings() if "chat_template" in r["request"] and r["status"] == 200
    )
    request = recorded["request"] | {"model": "gpt2"}
    assert multi_model_server.post("/tokenize", **request).status_code == 400
    del request["chat_template"]
    prompt = multi_model_server.json("/apply-template", **request)["prompt"]
    assert load_reference(SMOL).encode(prompt).ids == recorded["reply"]["tokens"]


def test_ids_follow_the_file_where_transformers_does_not(smol_server):
    assert smol_server.json("/tokenize", prompt=DIGITS)["tokens"] == [
        1393,
        2600,
        42,
        1116,
        33,
        30,
        15157,
    ]
