import base64
import json

import anthropic
import openai
import pytest

from tests.service.server_process import ServerProcess
from tests.support.data import DATA_DIRECTORY
from tests.support.images import (
    create_image_file,
    create_recorded_model,
    create_small_model,
    make_size_part,
    make_url_part,
    to_data_url,
)
from tokenport.chat.images.files import compute_hash

RENDER = "/v1/chat/completions/render"
ENGINE_NAMES = {"qwen3.5": "m/qwen35", "gemma-4": "m/gemma4"}
PNG = create_image_file(96, 64)  # 6 tokens
TEXT = {"type": "text", "text": "A"}
MESSAGES = [{"role": "user", "content": [TEXT, make_url_part(PNG)]}]
SOURCE = {"type": "base64", "media_type": "image/png", "data": base64.b64encode(PNG).decode()}
ANTHROPIC_MESSAGES = [{"role": "user", "content": [TEXT, {"type": "image", "source": SOURCE}]}]
INPUT_PARTS = [
    {"type": "input_text", "text": "A"},
    {"type": "input_image", "image_url": to_data_url(PNG)},
]
INPUT = [{"role": "user", "content": INPUT_PARTS}]


@pytest.fixture(scope="module")
def vision_server(tmp_path_factory):
    directory = create_small_model(tmp_path_factory.mktemp("vision"))
    flags = [f"--model=small={directory}", "--engine-model-name=small=org/small"]
    if DATA_DIRECTORY and (DATA_DIRECTORY / "vision").is_dir():
        for name, engine_name in ENGINE_NAMES.items():
            flags.append(f"--model={name}={create_recorded_model(name, directory)}")
            flags.append(f"--engine-model-name={name}={engine_name}")
    with ServerProcess(*flags, "--memo-bytes=0") as server:
        yield server


@pytest.mark.parametrize("name", ENGINE_NAMES)
def test_responses_equal_those_recorded_from_vllm(vision_server, name):
    if not DATA_DIRECTORY or not (DATA_DIRECTORY / "vision").is_dir():
        pytest.skip("TOKENPORT_TEST_DATA has no vision directory")
    lines = (DATA_DIRECTORY / "vision" / name / "vllm-replies.jsonl").read_text().splitlines()
    assert len(lines) == 10
    for case in map(json.loads, lines):
        response = vision_server.post(RENDER, model=name, **case["request"])
        assert response.status_code == case["status"], case["case"]
        if case["status"] == 200:
            assert {key: response.json()[key] for key in case["reply"]} == case["reply"]


def test_every_api_gives_the_same_ids_and_features(vision_server):
    chat = vision_server.json(RENDER, model="small", messages=MESSAGES, return_token_offsets=True)
    assert chat["token_offsets"] is None
    assert chat["features"]["mm_hashes"] == {"image": [compute_hash(PNG, True, "org/small")]}
    placeholder = {"offset": 7, "length": 6, "is_embed": None}
    assert chat["features"]["mm_placeholders"] == {"image": [placeholder]}
    other = vision_server.json("/v1/messages/render", model="small", messages=ANTHROPIC_MESSAGES)
    assert (other["token_ids"], other["features"]) == (chat["token_ids"], chat["features"])
    other = vision_server.json("/v1/responses/render", model="small", input=INPUT)
    assert other["token_ids"][1:] == chat["token_ids"]  # After the tokenizer's first token.
    assert other["features"]["mm_hashes"] == chat["features"]["mm_hashes"]
    body = {"model": "small", "messages": MESSAGES}
    assert vision_server.json("/tokenize", **body)["tokens"] == chat["token_ids"]
    assert vision_server.json("/v1/count", **body) == {"counts": [14]}
    assert vision_server.json("/apply-template", **body)["prompt"].count("<|image_pad|>") == 1


def test_sdks_count_tokens_with_images(vision_server):
    with anthropic.Anthropic(base_url=vision_server.url, api_key="unused") as client:
        result = client.messages.count_tokens(model="small", messages=ANTHROPIC_MESSAGES)
        assert result.input_tokens == 14
    with openai.OpenAI(base_url=f"{vision_server.url}/v1", api_key="unused") as client:
        assert client.responses.input_tokens.count(model="small", input=INPUT).input_tokens == 15


def test_image_in_an_anthropic_tool_result_becomes_a_user_message(vision_server):
    result = {
        "type": "tool_result",
        "tool_use_id": "c",
        "content": ANTHROPIC_MESSAGES[0]["content"],
    }
    messages = [{"role": "user", "content": [result]}]
    actual = vision_server.json("/v1/messages/render", model="small", messages=messages)
    messages = [{"role": "tool", "content": "A"}, {"role": "user", "content": [make_url_part(PNG)]}]
    assert (
        actual["token_ids"]
        == vision_server.json(RENDER, model="small", messages=messages)["token_ids"]
    )


@pytest.mark.parametrize("width", [64, 6400])
@pytest.mark.parametrize("max_length", [None, 7])
def test_image_spans_are_equal_in_json_and_safetensors(vision_server, width, max_length):
    messages = [
        [{"role": "user", "content": [text, make_size_part(width, 64)]}] for text in ("ABC", "A")
    ]
    body = {"model": "small", "messages": messages, "max_length": max_length}
    body |= {"padding": True, "padding_side": "left"}
    expected = [] if max_length else [[0, 9, width // 16], [1, 9, width // 16]]
    assert vision_server.json(**body, return_tokens=True)["image_spans"] == expected
    assert vision_server.json(**body)["image_spans"] == expected
    spans = vision_server.tensors(**body)["image_spans"]
    assert (spans.shape, spans.tolist()) == ((len(expected), 3), expected)


URL_BLOCK = {"type": "image", "source": {"type": "url", "url": "https://example.invalid/a.png"}}
URL_RESULT = {"type": "tool_result", "tool_use_id": "c", "content": [TEXT, URL_BLOCK]}
URL_OUTPUT = {
    "type": "function_call_output",
    "output": [{"type": "input_image", "image_url": "https://example.invalid/a.png"}],
}


@pytest.mark.parametrize(
    ("path", "body", "expected"),
    [
        (RENDER, {"mm_payload": "tensors"}, "mm_payload: "),
        (RENDER, {"mm_payload": "metadata"}, "mm_payload: "),
        (RENDER, {"return_mm_kwargs": True}, "return_mm_kwargs: "),
        (RENDER, {"mm_processor_kwargs": {"max_pixels": 1}}, "mm_processor_kwargs: "),
        (RENDER, {"truncate_prompt_tokens": 6}, "truncate_prompt_tokens: would split or drop 1"),
        (
            RENDER,
            {"messages": [{"role": "user", "content": [make_size_part(9, 9)]}]},
            "messages[0].content[0]: needs a data URL",
        ),
        (
            "/v1/messages/count_tokens",
            {"system": "S", "messages": [{"role": "user", "content": [URL_RESULT]}]},
            "messages[0].content[0].content[1]: URLs are never fetched",
        ),
        (
            "/v1/responses/render",
            {"instructions": "S", "input": [URL_OUTPUT]},
            "input[0].output[0]: URLs are never fetched",
        ),
    ],
)
def test_errors_name_the_field_that_the_caller_sent(vision_server, path, body, expected):
    response = vision_server.post(path, **{"model": "small", "messages": MESSAGES, **body})
    assert response.status_code == 400
    assert response.json()["error"]["message"].startswith(expected)


def test_render_truncates_text_around_an_image(vision_server):
    body = {"messages": MESSAGES, "truncate_prompt_tokens": 8, "mm_payload": "none"}
    rendered = vision_server.json(RENDER, model="small", return_mm_kwargs=True, **body)
    assert len(rendered["token_ids"]) == 8
    assert rendered["features"]["mm_placeholders"]["image"][0]["offset"] == 1
