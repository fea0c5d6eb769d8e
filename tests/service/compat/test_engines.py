"""The routes of vLLM, SGLang and llama.cpp."""

import json

import pytest

from tests.service.compat.support import (
    MINILM,
    SMOL,
    load_reference,
    load_short_tricky_texts,
    make_message,
    require_data_file,
)
from tokenport import Tokenizer
from tokenport_service.routes.compat.llama_cpp import dump_piece

TEXT = "Café 🦀 opens at 06:40."
QUESTION = make_message("user", "Which ferry?")
CHAT_ROUTES = ["/tokenize", "/v1/tokenize", "/v1/chat/completions/render", "/apply-template"]


def test_special_token_default_depends_on_protocol(multi_model_server):
    ids = load_reference(MINILM).encode(TEXT).ids

    def tokenize(**body):
        return multi_model_server.json("/tokenize", model=MINILM, **body)["tokens"]

    assert tokenize(prompt=TEXT) == tokenize(content=TEXT, add_special=True) == ids
    assert tokenize(content=TEXT) == tokenize(prompt=TEXT, add_special_tokens=False) == ids[1:-1]
    assert tokenize(content=[TEXT, 7, TEXT], add_special=True) == [*ids, 7, *ids[1:-1]]
    assert tokenize(content=[7, TEXT], add_special=True) == [7, *ids[1:-1]]
    assert tokenize(content=[]) == []
    chat = {"model": "t5", "messages": [QUESTION]}
    chat_ids = multi_model_server.json("/tokenize", **chat)["tokens"]
    assert multi_model_server.json("/v1/chat/completions/render", **chat)["token_ids"] == chat_ids
    assert multi_model_server.json("/tokenize", **chat, add_special_tokens=True)["tokens"] == [
        *chat_ids,
        1,
    ]


@pytest.mark.parametrize("texts", [[], [""], [TEXT], load_short_tricky_texts()])
def test_sglang_batch_matches_reference(smol_server, texts):
    expected = load_reference(SMOL).encode_batch(texts)
    assert smol_server.json("/v1/tokenize", model="any", prompt=texts, return_token_strs=True) == {
        "count": [len(row) for row in expected],
        "max_model_len": 8192,
        "tokens": [row.ids for row in expected],
        "token_strs": [row.tokens for row in expected],
    }


def test_detokenize_returns_key_of_each_protocol(smol_server):
    full_text = "<|im_start|> The<|im_end|>"
    response = smol_server.json("/detokenize", model="default", tokens=[1, 378, 2])
    assert response == {"prompt": full_text, "content": full_text, "text": " The"}
    assert (
        smol_server.json("/detokenize", tokens=[1, 378, 2], skip_special_tokens=False)["text"]
        == full_text
    )
    assert smol_server.json("/v1/detokenize", model="any", tokens=[[1, 378], []]) == {
        "text": [" The", ""]
    }
    assert smol_server.json("/detokenize") == {"prompt": "", "content": "", "text": ""}

    assert smol_server.post("/detokenize", tokens=[99999]).json()["param"] == "tokens"


@pytest.mark.parametrize("model", [MINILM, "gpt2", "t5"])
def test_detokenize_skips_every_special_token(multi_model_server, model):
    decode = load_reference(model).decode
    for special in load_reference(model).get_added_tokens_decoder():
        ids = [2000, special, 2001]
        response = multi_model_server.json("/detokenize", model=model, tokens=ids)
        assert (response["prompt"], response["text"]) == (decode(ids, False), decode(ids, True))


def join_pieces(pieces):
    return b"".join(p.encode() if isinstance(p, str) else bytes(p) for p in pieces)


def test_concatenated_pieces_equal_input(smol_server, multi_model_server):
    text = "".join(load_short_tricky_texts())
    tokens = multi_model_server.json("/tokenize", model="gpt2", content=text, with_pieces=True)[
        "tokens"
    ]
    assert join_pieces(token["piece"] for token in tokens) == text.encode()
    for model in (MINILM, "t5"):
        response = multi_model_server.json(
            "/tokenize", model=model, content="a ferryman", with_pieces=True
        )
        assert join_pieces(token["piece"] for token in response["tokens"]) == b" a ferryman"


def test_byte_fallback_pieces_are_bytes():
    file = require_data_file("tokenizers/mistral-v3/tokenizer.json")
    tokenizer = Tokenizer.load(file, device="cpu")
    ids = tokenizer.encode("a 𓀀\n", add_special_tokens=False)["input_ids"].tolist()
    pieces = [json.loads(dump_piece(tokenizer, token))["piece"] for token in ids]
    assert join_pieces(pieces) == " a 𓀀\n".encode()


def test_render_accepts_every_prompt_type(multi_model_server):
    def render_ids(prompt, **body):
        body |= {"model": MINILM, "prompt": prompt, "stream": True, "temperature": 0.5}
        return [
            rendered_prompt["token_ids"]
            for rendered_prompt in multi_model_server.json("/v1/completions/render", **body)
        ]

    long_text = "ferry " * 1000
    assert render_ids(long_text) == [load_reference(MINILM).encode(long_text).ids]
    assert render_ids(["a", "b c"]) == [[101, 1037, 102], [101, 1038, 1039, 102]]
    assert render_ids([5, 6]) == render_ids([[5, 6]]) == [[5, 6]]
    assert render_ids("a b c", truncate_prompt_tokens=3) == [[101, 1039, 102]]
    assert render_ids("a b c", truncate_prompt_tokens=3, truncation_side="right") == [
        [101, 1037, 102]
    ]
    assert render_ids([5, 6, 7], truncate_prompt_tokens=2) == [[6, 7]]
    assert render_ids([5, 6, 7], truncate_prompt_tokens=2, truncation_side="right") == [[5, 6]]
    assert len(render_ids(long_text, truncate_prompt_tokens=-1)[0]) == 255


def test_all_chat_routes_return_same_ids(smol_server):
    chat = {"messages": [make_message("system", TEXT * 30), QUESTION]}
    expected = load_reference(SMOL).encode(smol_server.json("/apply-template", **chat)["prompt"])
    rendered = smol_server.json("/v1/chat/completions/render", **chat, return_token_offsets=True)
    assert rendered["token_ids"] == smol_server.json("/tokenize", **chat)["tokens"] == expected.ids
    assert list(map(tuple, rendered["token_offsets"])) == expected.offsets
    assert smol_server.json("/v1/encode", **chat)["input_ids"] == [expected.ids]
    assert smol_server.json("/v1/count", **chat)["counts"] == [len(expected)]
    continued = smol_server.json("/apply-template", **chat, continue_final_message=True)
    assert continued["prompt"].endswith("user\nWhich ferry?")


def test_messages_and_tools_are_normalized_as_by_vllm(multi_model_server):
    def make_call(arguments):
        return {"type": "function", "function": {"name": "f", "arguments": arguments}, "id": "1"}

    def make_normalized_call(arguments):
        return {"id": "1", "function": {"arguments": arguments, "name": "f"}, "type": "function"}

    messages = [
        make_message("system", "One."),
        make_message("user", ["a", {"type": "text", "text": "b"}], unknown=1, name="x"),
        make_message("developer", "Two."),
        make_message("assistant", None, tool_calls=[]),
        make_message(
            "assistant", "", tool_calls=[make_call(a) for a in (f'{{"n":{10**30}}}', "", "{", "[]")]
        ),
    ]
    tools = [{"function": {"strict": True, "unknown": 1, "name": "f"}}]
    expected_messages = [
        make_message("system", "One.\n\nTwo."),
        make_message("user", "a\nb", name="x"),
        make_message("assistant", ""),
        make_message(
            "assistant",
            "",
            tool_calls=[make_normalized_call(a) for a in ({"n": 10**30}, {}, {}, {})],
        ),
    ]
    function = {"name": "f", "description": None, "parameters": None, "strict": True}
    expected = [expected_messages, [{"type": "function", "function": function}]]
    response = multi_model_server.json(
        "/apply-template", model="gpt2", messages=messages, tools=tools
    )
    assert response["prompt"] == "\n".join(map(json.dumps, expected))
    response = multi_model_server.json(
        "/apply-template", model="gpt2", messages=[QUESTION], tools=[]
    )
    assert response["prompt"].endswith("\nnull")


def test_content_parts_and_developer_role_reach_supporting_template(multi_model_server):
    def render_prompt(**body):
        messages = [
            make_message("developer", "a"),
            make_message("user", ["b", "c"]),
            make_message("tool", ["d", "e"]),
        ]
        return multi_model_server.json("/apply-template", model="t5", messages=messages, **body)[
            "prompt"
        ]

    base_prompt = "dev[a]user[b][c]tool(d\ne)"
    assert render_prompt(chat_template_kwargs={"add_generation_prompt": False}) == base_prompt
    assert render_prompt(reasoning_effort="none", documents=[{}]) == base_prompt + "noneFalse[{}]"
    thinking = {"enable_thinking": 1}
    assert (
        render_prompt(reasoning_effort="low", chat_template_kwargs=thinking) == base_prompt + "low1"
    )


def make_tool_call_request(*arguments):
    calls = [{"function": {"name": "f", "arguments": text}} for text in arguments]
    return {"messages": [make_message("assistant", "", tool_calls=calls)]}


def test_value_count_in_tool_arguments_is_limited(multi_model_server):
    response = multi_model_server.post(
        "/apply-template", model="gpt2", **make_tool_call_request(*["[]," * 800_000] * 3)
    )
    assert response.status_code == 413
    assert "values" in response.text


@pytest.mark.parametrize("path", CHAT_ROUTES)
@pytest.mark.parametrize(
    ("body", "param"),
    [
        (
            {"messages": [make_message("user", ["a", {"type": "image_url"}])]},
            "messages[0].content[1]",
        ),
        (
            {"messages": [make_message("user", [{"type": "input_audio"}])]},
            "messages[0].content[0].type",
        ),
        ({"messages": [make_message("assistant", None, audio={"id": "1"})]}, "messages[0].audio"),
        ({"image_data": ["picture.png"]}, "image_data"),
        ({"messages": []}, "messages"),
        ({"messages": [make_message(["user"], "a")]}, "messages[0].role"),
        (
            {"messages": [make_message("assistant", "", tool_calls=[{}])]},
            "messages[0].tool_calls[0].function",
        ),
        ({"messages": [make_message("assistant", "", tool_calls="f")]}, "messages[0].tool_calls"),
        (
            {"messages": [make_message("assistant", "", tool_calls=[1])]},
            "messages[0].tool_calls[0]",
        ),
        (
            {"messages": [make_message("assistant", "", tool_calls=[{"type": "custom"}])]},
            "messages[0].tool_calls[0].type",
        ),
        (make_tool_call_request('{"a": "\\ud800"}'), "messages"),
        ({"tools": [{"type": "web_search"}]}, "tools[0].type"),
        ({"chat_template": "x"}, "chat_template"),
        ({"chat_template_kwargs": {"chat_template": "x"}}, "chat_template"),
        ({"model": MINILM}, "messages"),
        ({"model": None}, "model"),
    ],
)
def test_invalid_chat_error_names_field(multi_model_server, path, body, param):
    response = multi_model_server.post(path, **{"model": "gpt2", "messages": [QUESTION], **body})
    assert (response.status_code, response.json()["error"]["param"]) == (400, param)


@pytest.mark.parametrize(
    ("path", "body", "status"),
    [
        ("/tokenize", {"promt": "a"}, 400),
        ("/tokenize", {"prompt": "a", "content": "a"}, 400),
        ("/tokenize", {"prompt": [1]}, 400),
        ("/tokenize", {"content": [49152]}, 400),
        ("/tokenize", {"prompt": "a", "model": "other"}, 404),
        ("/detokenize", {"tokens": [True]}, 400),
        ("/detokenize", {"tokens": [2**63]}, 400),
        ("/v1/completions/render", {"prompt": [-1]}, 400),
        ("/v1/completions/render", {"prompt": ["a", ""]}, 400),
        ("/v1/completions/render", {"prompt": [[]]}, 400),
        ("/v1/completions/render", {"prompt": "a", "prompt_embeds": "AAAA"}, 400),
        ("/v1/completions/render", {"prompt": "a", "suffix": "b"}, 400),
    ],
)
def test_error_has_vllm_and_sglang_fields(smol_server, path, body, status):
    response = smol_server.post(path, **body)
    flat = response.json()
    nested = flat.pop("error")
    assert response.status_code == nested["code"] == status
    assert flat == {"object": "error", **nested}


def test_llama_cpp_ignores_model_name_with_single_model(smol_server):
    assert smol_server.json("/tokenize", content="The", model="other") == {"tokens": [504]}
    assert (
        smol_server.post("/tokenize", content=5).json()["error"]["type"] == "invalid_request_error"
    )
