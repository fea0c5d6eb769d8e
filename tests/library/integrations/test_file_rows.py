"""`encode_files` with conversations and `append_eos`, and what a rerun may reuse."""

import json
from dataclasses import replace
from functools import partial

import psutil
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.support.loading import load_shared_model
from tokenport import InvalidRequestError, Tokenizer, TokenportError, encode_files
from tokenport.integrations.files import job

EOS, EOS_ID = "<|endoftext|>", 50256
TEMPLATE = (
    "{% if tools %}{{ tools | tojson }}{% endif %}{% for m in messages %}{{ m.role }}:"
    "{% if m.role == 'assistant' %}{% generation %}{{ m.content }}"
    "{{ m.get('tool_calls') | tojson }}"
    "{% endgeneration %}{% else %}{{ m.content }}{% endif %}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}assistant:{% endif %}"
)
USER, ASSISTANT = {"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}


def load_gpt2(**changes):
    tokenizer = load_shared_model("gpt2")[0]
    model = tokenizer.model._replace(info=replace(tokenizer.info, **changes))
    return Tokenizer(model, tokenizer.resources.model_copy(update={"memo_bytes": 0}))


@pytest.fixture(scope="module")
def tokenizer():
    return load_gpt2(chat_templates={"default": TEMPLATE})


@pytest.fixture
def encode_rows(tokenizer, tmp_path):
    def encode(rows, name="a.jsonl", tokenizer=tokenizer, **options):
        if not (file := tmp_path / name).exists():
            if file.suffix == ".parquet":
                pq.write_table(pa.Table.from_pylist(rows), file)
            else:
                lines = "\n\n".join(map(json.dumps, rows))
                file.write_text(json.dumps(rows) if file.suffix == ".json" else lines)
        encode_files(tokenizer, file, tmp_path / "out", **options)
        return pq.read_table(tmp_path / "out").to_pydict()

    return encode


def make_tool(**parameters):
    return {"type": "function", "function": {"name": "f", "parameters": parameters}}


def assert_chats_equal(actual, rows, tokenizer):
    for index, row in enumerate(rows):
        expected = tokenizer.encode_chat(
            **row, add_generation_prompt=False, return_assistant_tokens_mask=True
        )
        assert actual["input_ids"][index] == expected["input_ids"].tolist()
        assert actual["assistant_masks"][index] == expected["assistant_masks"].tolist()
        assert any(actual["assistant_masks"][index])


@pytest.mark.parametrize("name", ["a.jsonl", "a.json", "a.parquet"])
@pytest.mark.parametrize("part_bytes", [20, 1000])
def test_conversations_get_their_own_tools(encode_rows, tokenizer, name, part_bytes):
    call = {"type": "function", "function": {"name": "f", "arguments": {"a": 1}}}
    rows = [
        {"messages": [USER, ASSISTANT], "tools": None},
        {"messages": [USER, ASSISTANT], "tools": [make_tool(a=1)]},
        {"messages": [USER | {"content": EOS}, ASSISTANT], "tools": [make_tool(b=2)]},
    ]
    if name != "a.parquet":
        rows.append({"messages": [USER, ASSISTANT | {"tool_calls": [call]}]})
    options = {"column": "messages", "return_assistant_tokens_mask": True, "drop": ["tools"]}
    actual = encode_rows(rows, name, part_bytes=part_bytes, **options)
    assert list(actual) == ["messages", "input_ids", "assistant_masks"]
    assert_chats_equal(actual, rows, tokenizer)


@pytest.mark.parametrize("convert_tools", [list, json.dumps])
def test_json_keeps_key_order_and_integers(encode_rows, tokenizer, convert_tools):
    tools = make_tool(a=1, b=0.5), make_tool(b=1, a=0.5)
    rows = [{"messages": [USER, ASSISTANT], "tools": [tool]} for tool in tools]
    converted = [row | {"tools": convert_tools(row["tools"])} for row in rows]
    actual = encode_rows(converted, column="messages", return_assistant_tokens_mask=True)
    assert actual["messages"] == [[USER, ASSISTANT]] * 2
    assert_chats_equal(actual, rows, tokenizer)


@pytest.mark.parametrize("name", ["a.jsonl", "a.parquet"])
def test_conversation_has_no_generation_prompt(encode_rows, tokenizer, name):
    actual = encode_rows([{"text": [USER]}], name, append_eos=True)
    assert tokenizer.decode(actual["input_ids"], False) == [f"user:Hi{EOS}"]
    assert list(actual) == ["text", "input_ids"]


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"text": [USER, {"content": "a"}]}, r"text\[1\].role: must be a string"),
        ({"text": [USER], "tools": [1]}, "tools"),
        ({"text": None}, "text"),
        ({"text": "a"}, "text"),
    ],
)
def test_bad_conversation_is_named(encode_rows, row, message):
    with pytest.raises(TokenportError, match=f"a.jsonl, line 5: {message}"):
        encode_rows([{"text": [USER]}] * 2 + [row, {"text": [USER]}])


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, [[64, 275, 269, EOS_ID], [64, EOS_ID], [EOS_ID]]),
        ({"max_length": 2}, [[64, EOS_ID], [64, EOS_ID], [EOS_ID]]),
        (
            {"max_length": 3, "padding": "max_length", "pad_token_id": 0},
            [[64, 275, EOS_ID], [64, EOS_ID, 0], [EOS_ID, 0, 0]],
        ),
        (
            {"pair_column": "text"},
            [[64, 275, 269] * 2 + [EOS_ID], [64, EOS_ID] * 2, [EOS_ID]],
        ),
    ],
)
def test_append_eos_ends_each_row_once(encode_rows, options, expected):
    rows = [{"text": text} for text in ("a b c", f"a{EOS}", "")]
    assert encode_rows(rows, append_eos=True, **options)["input_ids"] == expected


@pytest.mark.parametrize("add_special_tokens", [True, False])
def test_append_eos_with_a_template_that_has_it(encode_rows, add_special_tokens):
    t5 = load_shared_model("t5-small")[0]
    options = {"tokenizer": t5, "append_eos": True, "add_special_tokens": add_special_tokens}
    assert encode_rows([{"text": "the"}], **options)["input_ids"] == [[8, 1]]


def test_append_eos_needs_an_end_token(encode_rows):
    with pytest.raises(InvalidRequestError, match=r"append_eos: .* no eos_token"):
        encode_rows([{"text": "a"}], tokenizer=load_gpt2(special_tokens={}), append_eos=True)


def test_rerun_rejects_another_chat_template_or_mask_option(encode_rows):
    rows = [{"text": [USER, ASSISTANT]}]
    encode_rows(rows)
    with pytest.raises(InvalidRequestError, match="another model"):
        encode_rows(rows, tokenizer=load_gpt2(chat_templates={"default": TEMPLATE + "."}))
    with pytest.raises(InvalidRequestError, match=r"options \(return_assistant_tokens_mask\)"):
        encode_rows(rows, return_assistant_tokens_mask=True)


def test_rerun_of_texts_depends_on_the_end_token_but_not_the_chat_template(encode_rows):
    encode = partial(encode_rows, [{"text": "a"}], append_eos=True)
    assert encode() == encode(tokenizer=load_gpt2(chat_templates={}))
    with pytest.raises(InvalidRequestError, match="another model"):
        encode(tokenizer=load_gpt2(special_tokens={"eos_token": "!"}))


@pytest.mark.parametrize("part_bytes", [1, 1000])
def test_first_row_decides_between_texts_and_conversations(encode_rows, part_bytes):
    with pytest.raises(TokenportError, match=r"line 3: text: must be a .*string"):
        encode_rows([{"text": "a"}, {"text": [USER]}], part_bytes=part_bytes)


def test_worker_processes_report_errors_and_exit(encode_rows, tokenizer, tmp_path, monkeypatch):
    monkeypatch.setattr(job, "_MIN_WORKER_BYTES", 1)
    monkeypatch.setattr(job.PartEncoder, "write_part", None)  # Only workers have the method.
    pooled = Tokenizer(tokenizer.model, tokenizer.resources.model_copy(update={"threads": 2}))
    rows = [{"messages": [USER | {"content": str(index)}, ASSISTANT]} for index in range(5)]
    options = {"column": "messages", "return_assistant_tokens_mask": True, "part_bytes": 1}
    with pytest.raises(InvalidRequestError, match=r"a\.json, row 6: messages"):
        encode_rows([*rows, {"messages": [{}]}], "a.json", pooled, **options)
    assert not any(job.workers.__name__ in child.cmdline() for child in psutil.Process().children())
    assert_chats_equal(pq.read_table(tmp_path / "out").to_pydict(), rows, tokenizer)


def test_rerun_rejects_a_default_prompt_but_not_an_unused_one(encode_rows):
    rows, prompts = [{"text": "a"}], {"query": "query: "}
    templates = {"chat_templates": {"default": TEMPLATE}, "prompts": prompts}
    assert encode_rows(rows) == encode_rows(rows, tokenizer=load_gpt2(**templates))
    with pytest.raises(InvalidRequestError, match=r"other options \(prompt\)"):
        encode_rows(rows, tokenizer=load_gpt2(**templates, default_prompt_name="query"))
