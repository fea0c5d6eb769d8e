"""`/v1/decode` with `stream`. The library's own tests cover models and step boundaries."""

from itertools import zip_longest

import pytest


def decode_step(server, ids, **fields):
    return server.json("/v1/decode", model="gpt2", stream=True, ids=ids, **fields)


def test_concatenated_stream_output_equals_text(server, references):
    texts = ["Owl 🦉 at 海", "The sea is calm. STOP here", "It ends in ST"]
    rows = [references["gpt2"].encode(text).ids for text in texts]
    responses = [{"states": None}]
    for column in zip_longest(*rows):
        ids = [[] if token is None else [token] for token in column]
        responses.append(decode_step(server, ids, states=responses[-1]["states"], stop=["STOP"]))
    last = decode_step(server, [[]] * 3, states=responses[-1]["states"], stop=["STOP"], flush=True)
    assert last == {"texts": ["", "", "ST"], "states": [None] * 3, "stopped": [None, "STOP", None]}
    joined = map("".join, zip(*(response["texts"] for response in responses[1:]), strict=True))
    assert list(joined) == [texts[0], "The sea is calm. ", "It ends in "]


@pytest.mark.parametrize(("includes", "text"), [(False, "The sea"), (True, "The sea is")])
def test_stop_token_id_ends_the_stream(server, includes, text):
    options = {"stop_token_ids": [318], "include_stop_str_in_output": includes}
    first = decode_step(server, [[464, 5417, 318, 9480], [464]], **options)
    assert (first["texts"], first["stopped"]) == ([text, "The"], [318, None])
    second = decode_step(server, [[9480], [9480]], states=first["states"], **options)
    assert (second["texts"], second["stopped"]) == (["", " calm"], [318, None])


@pytest.mark.parametrize("repeats", [1, 50_000])
def test_prompt_may_end_inside_character(server, references, repeats):
    *prompt, last = references["gpt2"].encode(" 🦉").ids * repeats
    response = decode_step(server, [[last], [last] * repeats], prompt_ids=[prompt, []])
    assert response["texts"] == ["🦉", "\ufffd" * repeats]


@pytest.mark.parametrize(
    ("fields", "status", "field"),
    [
        ({"states": ["forged"]}, 422, "states[0]"),
        ({"states": ["A" * 100_000]}, 422, "states[0]"),
        ({"states": [None, None]}, 422, "states"),
        ({"states": {"a": 1}}, 422, "states"),
        ({"stop_token_ids": [60_000]}, 422, "stop_token_ids"),
        ({"stop_token_ids": 1}, 422, "stop_token_ids"),
        ({"stop_token_ids": [1] * 257}, 413, "stop_token_ids"),
        ({"include_stop_str_in_output": "no"}, 422, "include_stop_str_in_output"),
        ({"ids": [1]}, 422, "ids"),
        ({"ids": [[60_000]]}, 422, "ids[0]"),
        ({"prompt_ids": [[60_000]]}, 422, "prompt_ids[0]"),
        ({"prompt_ids": [1]}, 422, "prompt_ids"),
        ({"prompt_ids": []}, 422, "prompt_ids"),
        ({"stop": [""]}, 422, "stop[0]"),
        ({"stop": {"a": 1}}, 422, "stop"),
        ({"stop": ["a" * 257]}, 413, "stop[0]"),
        ({"flush": 1}, 422, "flush"),
        ({"stream": False, "stop": "a"}, 422, "stop"),
    ],
)
def test_invalid_stream_request_error_names_field(server, fields, status, field):
    response = server.post("/v1/decode", **{"model": "gpt2", "stream": True, "ids": [[1]]} | fields)
    assert response.status_code == status
    assert response.json()["error"]["message"].startswith(f"{field}: ")
