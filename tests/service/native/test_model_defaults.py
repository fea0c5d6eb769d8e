"""A request with no options gives what the model expects, on every protocol."""

import pytest

from tests.service.server_process import ServerProcess
from tests.support.model_directories import (
    make_added_token,
    make_byte_level_tokenizer,
    make_llama_tokenizer,
    write_model,
)
from tests.support.prompts import write_prompted_model

RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"
HELLO = [{"role": "user", "content": "a"}]
A, END = 64, "<|endoftext|>"


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    root = tmp_path_factory.mktemp("models")
    write_model(
        root / "tools",
        make_byte_level_tokenizer(),
        tokenizer_config={
            "added_tokens_decoder": {
                258: make_added_token("<tool_call>"),
                276: make_added_token("<eot>", special=True),
            },
            "eot_token": "<eot>",
            "model_max_length": 1e30,
            "split_special_tokens": True,
        },
        config={"model_type": "gpt2", "max_position_embeddings": 4096, "vocab_size": 270},
        chat_template={"chat_template": "{{ messages[0].content + eot_token + eos_token }}"},
    )
    settings = {
        "tokenizer_class": "LlamaTokenizer",
        "chat_template": {"default": "b", "tool_use": "a"},
    }
    write_model(root / "llama", make_llama_tokenizer(legacy=True), tokenizer_config=settings)
    with ServerProcess(
        f"--model=reranker={RERANKER}",
        f"--model=embedder={EMBEDDER}",
        f"--model=tools={root / 'tools'}",
        f"--model=llama={root / 'llama'}",
        f"--model=rebuilt={root / 'llama'}",
        f"--model=prompted={write_prompted_model(root / 'prompted')}",
        "--as-transformers=rebuilt",
        "--max-length=llama=2",
    ) as server:
        yield server


def encode_ids(server, model, *texts, **options):
    return server.json(model=model, texts=texts, **options)["input_ids"]


def test_pairs_have_type_ids_if_model_uses_them(server):
    pair, types = {"texts": ["a"], "text_pairs": ["b"]}, [0, 0, 0, 1, 1]
    assert server.json(model="reranker", **pair)["token_type_ids"] == [types]
    assert server.tensors(model="reranker", **pair)["token_type_ids"].tolist() == types
    assert "token_type_ids" in server.json(model="reranker", **pair, return_token_type_ids=None)
    assert "token_type_ids" not in server.json(model="tools", **pair)
    inputs = [{"name": n, "datatype": "BYTES", "shape": [1], "data": t} for n, t in pair.items()]
    outputs = server.json("/v2/models/reranker/infer", inputs=inputs)["outputs"]
    assert {output["name"]: output["data"] for output in outputs}["token_type_ids"] == types


@pytest.mark.parametrize(("model", "length"), [("embedder", 256), ("tools", 4096), ("llama", 2)])
def test_every_route_uses_model_max_length(model, length, server):
    assert len(encode_ids(server, model, "a " * 5000, truncation=True)[0]) == length
    assert server.client.get("/info", params={"model": model}).json()["max_input_length"] == length
    assert server.json("/tokenize", model=model, prompt="a")["max_model_len"] == length


def test_model_list_has_special_tokens_of_tokenizer_class(server):
    cards = {card["id"]: card for card in server.client.get("/v1/models").json()["data"]}
    expected = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"}
    assert cards["llama"]["special_tokens"] == expected
    assert cards["tools"]["special_tokens"]["eot_token"] == "<eot>"


def test_token_defined_only_in_config_round_trips(server):
    assert encode_ids(server, "tools", "a<tool_call>") == [[A, 258]]
    assert server.json("/v1/decode", model="tools", ids=[[A, 258]])["texts"] == ["a<tool_call>"]


def test_split_special_tokens_defaults_to_config(server):
    assert len(encode_ids(server, "tools", "<eot>")[0]) == 5
    assert encode_ids(server, "tools", "<eot>", split_special_tokens=False) == [[276]]


def test_native_routes_apply_the_default_prompt(server):
    (card,) = (c for c in server.client.get("/v1/models").json()["data"] if c["id"] == "prompted")
    assert card["prompts"] == {"query": "q: ", "passage": "passage: ", "document": ""}
    assert card["default_prompt_name"] == "query"
    for options, text in (({}, "q: a"), ({"prompt_name": "passage"}, "passage: a")):
        (ids,) = encode_ids(server, "prompted", text, prompt="")
        assert encode_ids(server, "prompted", "a", **options) == [ids]
        body = {"model": "prompted", "texts": "a", **options}
        assert server.json("/v1/count", **body)["counts"] == [len(ids)]
        chunks = server.json("/v1/chunk", **body, max_length=20)["chunks"]
        assert chunks == [[{"text": "a", "start": 0, "end": 1, "count": len(ids)}]]


def test_other_servers_routes_and_chat_have_no_default_prompt(server):
    for body in ({"prompt": "a"}, {"content": "a"}, {"content": ["a"]}, {"messages": HELLO}):
        assert server.json("/tokenize", model="prompted", **body)["tokens"] == [A]
    assert server.json("/tokenize", model="prompted", inputs="a")[0][0]["id"] == A
    (rendered,) = server.json("/v1/completions/render", model="prompted", prompt="a")
    assert rendered["token_ids"] == [A]
    assert server.json(model="prompted", messages=HELLO)["input_ids"] == [[A]]


def test_tei_offsets_include_the_named_prompt(server):
    prompted = server.json("/tokenize", model="prompted", inputs=["a", "é"], prompt_name="query")
    assert prompted == server.json("/tokenize", model="prompted", inputs=["q: a", "q: é"])


def test_llama_pads_left(server):
    assert encode_ids(server, "llama", "a", "a a", padding=True) == [[2, 6], [6, 6]]


def test_as_transformers_flag_rebuilds_pipeline(server):
    assert encode_ids(server, "llama", "<s>a") == [[1, 6]]
    assert encode_ids(server, "rebuilt", "<s>a") == [[1, 4]]


def test_configured_templates_are_selected_and_receive_special_tokens(server):
    def render_prompt(model, **fields):
        return server.json("/apply-template", model=model, messages=HELLO, **fields)["prompt"]

    assert render_prompt("tools") == f"a<eot>{END}"
    tools = [{"type": "function", "function": {"name": "f"}}]
    assert (render_prompt("llama"), render_prompt("llama", tools=tools)) == ("b", "a")


def test_unassigned_ids_within_vocab_size_decode_to_empty_text(server):
    assert server.json("/v1/decode", model="tools", ids=[[A, 269, A]])["texts"] == ["aa"]
    assert server.post("/v1/decode", model="tools", ids=[[270]]).status_code == 422


def test_render_accepts_ids_after_vocabulary_gap(server):
    (rendered,) = server.json("/v1/completions/render", model="tools", prompt=[A, 276])
    assert rendered["token_ids"] == [A, 276]
    assert server.post("/v1/completions/render", model="tools", prompt=[277]).status_code == 400
