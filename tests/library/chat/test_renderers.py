"""Renderer selection, and the renderers' behaviour that the recorded requests do not cover."""

import gc
import json
import random
import weakref
from dataclasses import replace

import pytest

from tests.support.chat_models import create_model_directory, get_data_file
from tests.support.chat_requests import (
    ANSWER,
    CALL_MESSAGE,
    CONTINUE,
    PIER,
    QUESTION,
    TOOLS,
    make_call,
    make_message,
    make_result,
    make_tool,
)
from tests.support.loading import make_byte_tokenizer
from tokenport import InvalidRequestError, LimitError, Resources, Tokenizer, supervisor
from tokenport.chat import Chat
from tokenport.loading.model import load_model


def create_tokenizer(**metadata):
    model = load_model(make_byte_tokenizer())
    resources = Resources(device="cpu", memo_bytes=1 << 16)
    return Tokenizer(model._replace(info=replace(model.info, **metadata)), resources)


def create_template_tokenizer(source, **metadata):
    return create_tokenizer(chat_templates={"default": source}, **metadata)


def make_random_schema(rng, depth=0):
    choices = {
        "type": ["object", "object", "string", "integer", "array", ["integer", "null"], "odd"],
        "description": ["One", "Two\nlines", 5],
        "title": ["Title"],
        "enum": [["a", 1], []],
        "default": ["a", 1.5, None, {"é": [True]}],
        "nullable": [True, False],
        "examples": [["a", 1], []],
        "required": [["a"]],
    }
    schema = {key: rng.choice(values) for key, values in choices.items() if rng.random() < 0.5}
    if depth < 3:
        inner = [make_random_schema(rng, depth + 1) for _ in range(2)]
        nested = {"properties": dict(zip("ba", inner, strict=True)), "items": inner[0]}
        schema |= rng.choice([nested, nested, {"oneOf": inner}])
    return schema


def test_harmony_tool_declarations_equal_openai_harmony(chat_model, monkeypatch):
    harmony = pytest.importorskip("openai_harmony")
    ranks = get_data_file("formats/o200k_base.tiktoken")
    monkeypatch.setenv("TIKTOKEN_ENCODINGS_BASE", str(ranks.parent))  # Else it would download them.
    encoding, rng = harmony.load_harmony_encoding("HarmonyGptOss"), random.Random(0)
    for _ in range(300):
        schema = make_random_schema(rng) | {"type": "object"}
        description = rng.choice(["", "One\r\nTwo\n", "\n\nOne\r"])
        content = harmony.DeveloperContent.new().with_function_tools(
            [harmony.ToolDescription.new("f", description, schema)]
        )
        message = harmony.Message.from_role_and_content(harmony.Role.DEVELOPER, content)
        (prompt,) = chat_model("gpt-oss").render_chat(
            [QUESTION], tools=[make_tool("f", schema, description=description)]
        )
        assert encoding.decode(encoding.render(message)) in prompt


@pytest.mark.parametrize(
    ("model", "end"),
    [("gpt-oss", "<|return|>"), ("deepseek-v4", "<｜end▁of▁sentence｜>"), ("mistral-v7", "</s>")],
)
def test_continued_message_omits_the_end_token(model, end, chat_model):
    messages = [QUESTION, make_message("assistant", "At dawn")]
    (complete,) = chat_model(model).render_chat(messages, add_generation_prompt=False)
    (continued,) = chat_model(model).render_chat(messages, **CONTINUE)
    assert complete == continued + end and continued.endswith("At dawn")


def test_harmony_repeated_function_name_counts_towards_the_size_limit(chat_model):
    caller = make_message("assistant", None, tool_calls=[make_call(name="f" * 100_000)])
    with pytest.raises(LimitError, match="characters"):
        chat_model("gpt-oss").render_chat([QUESTION, caller, *[make_result()] * 2000])


def test_renderer_of_a_bare_vocabulary_is_detected_from_its_tokens():
    tokenizer = Tokenizer.load(get_data_file("tokenizers/deepseek-v4/tokenizer.json"), device="cpu")
    (prompt,) = tokenizer.render_chat(
        [make_message("user", "Hi")], chat_template_kwargs={"thinking": False}
    )
    assert prompt == "<｜begin▁of▁sentence｜><｜User｜>Hi<｜Assistant｜></think>"


def test_mistral_file_takes_precedence_over_tokenizer_json_for_chats(chat_model, tmp_path):
    directory = create_model_directory("mistral-v3", tmp_path)
    (directory / "tokenizer.json").symlink_to(get_data_file("tokenizers/mistral-v3/tokenizer.json"))
    actual, expected = Tokenizer.load(directory, device="cpu"), chat_model("mistral-v3")
    assert (
        actual.encode(" Which")["input_ids"].tolist()
        != expected.encode(" Which")["input_ids"].tolist()
    )
    assert (
        actual.encode_chat([QUESTION])["input_ids"].tolist()
        == expected.encode_chat([QUESTION])["input_ids"].tolist()
    )


def test_provided_template_overrides_the_renderer(chat_model):
    assert Chat(chat_model("gpt-oss").encoder, "mine").prepare([QUESTION], {}).texts == ["mine"]
    named = create_tokenizer(chat_templates={"rag": "R", "tool_use": "T"})
    assert named.render_chat([QUESTION], tools=TOOLS) == ["T"]
    assert Chat(named.encoder, "rag").prepare([QUESTION], {}).texts == ["R"]
    with pytest.raises(InvalidRequestError, match="only rag, tool_use"):
        named.render_chat([QUESTION])


def test_invalid_template_fails_only_requests_that_select_it():
    tokenizer = create_tokenizer(chat_templates={"default": "fine", "tool_use": "\n{% for %}"})
    assert "line 2" in Chat(tokenizer.encoder).warm_up()
    assert tokenizer.render_chat([QUESTION]) == ["fine"]
    with pytest.raises(InvalidRequestError, match=r"does not compile.*line 2"):
        tokenizer.render_chat([QUESTION], tools=TOOLS)


def test_model_with_an_unsupported_vllm_renderer_is_rejected_on_vllm_routes():
    tokenizer = create_template_tokenizer("text", architectures=("KimiK3ForConditionalGeneration",))
    assert tokenizer.render_chat([QUESTION]) == ["text"]
    with pytest.raises(InvalidRequestError, match="KimiK3"):
        Chat(tokenizer.encoder).prepare_as_vllm({"messages": [QUESTION]}, "chat", {})
    assert Chat(tokenizer.encoder, "default").prepare_as_vllm(
        {"messages": [QUESTION]}, "chat", {}
    ).texts == ["text"]


def test_arguments_are_converted_to_the_type_that_the_template_supports(chat_model):
    as_object = make_message("assistant", None, tool_calls=[make_call(arguments={"n": 2**64})])
    as_string = make_message(
        "assistant", None, tool_calls=[make_call(arguments=json.dumps({"n": 2**64}))]
    )
    for model in ("qwen2.5", "deepseek-r1"):
        first, second = chat_model(model).render_chat(
            [[QUESTION, as_object], [QUESTION, as_string]]
        )
        assert first == second and '{"n": 18446744073709551616}' in first


def test_string_content_is_converted_for_a_parts_only_template():
    source = "{% for m in messages %}{% for p in m.content %}{{ p.text }}{% endfor %}{% endfor %}"
    assert create_template_tokenizer(source).render_chat([ANSWER, CALL_MESSAGE]) == [
        ANSWER["content"]
    ]


def test_error_field_includes_the_conversation_index():
    with pytest.raises(InvalidRequestError) as error:
        create_template_tokenizer("text").encode_chat(
            [[QUESTION], [QUESTION, make_message("user", 5)]]
        )
    assert error.value.field == "messages[1][1].content"


def test_batch_reserves_memory_for_the_tools_in_each_prompt():
    reservations, tools = [], [make_tool("f", description="x" * 100_000)]
    token = supervisor.set(reservations.append)
    try:
        prompts = create_template_tokenizer("{{ tools }}").render_chat(
            [[QUESTION]] * 50, tools=tools
        )
    finally:
        supervisor.reset(token)
    assert sum(reservations) >= sum(map(len, prompts)) > 5_000_000


def nest_lists(depth):
    value = []
    for _ in range(depth - 1):
        value = [value]
    return value


@pytest.mark.parametrize("field", ["messages", "tools", "chat_template_kwargs"])
def test_nesting_limit_is_128_levels(field):
    def render(depth):
        entry = QUESTION | {"extra": nest_lists(depth - 2)}
        value = {"entry": entry} if field == "chat_template_kwargs" else [entry]
        return tokenizer.render_chat(**{"messages": [QUESTION], field: value})[0]

    tokenizer = create_template_tokenizer("{{ messages }}{{ tools | tojson }}{{ entry }}")
    assert "[" * 126 + "]" * 126 in render(128)
    with pytest.raises(InvalidRequestError, match=f"{field}: .* nested over 128 levels"):
        render(129)


def test_message_that_contains_itself_is_rejected():
    message = dict(QUESTION)
    message["extra"] = [message, message]
    with pytest.raises(InvalidRequestError, match="nested over 128 levels"):
        create_template_tokenizer("{{ messages }}").render_chat([message])


@pytest.mark.parametrize("depth", [200, 2000, 90_000])
def test_deeply_nested_arguments_are_rejected(depth):
    function = {"name": "f", "arguments": '{"a":' + "[" * depth + "]" * depth + "}"}
    message = {"role": "assistant", "tool_calls": [{"type": "function", "function": function}]}
    chat = Chat(create_template_tokenizer("{{ messages }}").encoder)
    with pytest.raises(InvalidRequestError, match="nested over 128 levels"):
        chat.prepare_as_vllm({"messages": [QUESTION, message]}, "chat", {})


def test_deeply_nested_tool_input_and_call_id_are_rejected():
    deep = nest_lists(2000)
    chat = Chat(create_template_tokenizer("{{ messages }}").encoder)
    blocks = [{"type": "tool_use", "input": {"a": deep}}]
    with pytest.raises(InvalidRequestError):
        chat.prepare_as_vllm({"messages": [make_message("assistant", blocks)]}, "anthropic", {})
    with pytest.raises(InvalidRequestError):
        chat.prepare(
            [QUESTION, make_result(call_id=deep), QUESTION],
            {"truncation": "messages", "max_length": 9},
        )


def test_tokenizer_is_freed_without_garbage_collection_after_a_chat():
    tokenizer = create_template_tokenizer("text")
    gc.disable()
    try:
        tokenizer.encode_chat([QUESTION])
        references = [weakref.ref(tokenizer), weakref.ref(tokenizer.encoder)]
        del tokenizer
        assert [reference() for reference in references] == [None, None]
    finally:
        gc.enable()


KIMI = {"auto_map": {"AutoTokenizer": ["tokenization_kimi.TikTokenTokenizer", None]}}
BOOKING = {
    "type": "object",
    "$defs": {"Car": {"type": "object", "description": "A car", "properties": {"plate": PIER}}},
    "properties": {
        "seats": {"type": "integer", "minimum": 1, "maximum": 9, "default": 1},
        "deck": {"type": "string", "enum": ["upper", "lower"], "default": "upper"},
        "car": {"anyOf": [{"$ref": "#/$defs/Car"}, {"type": "null"}]},
        "piers": {"type": "array", "items": PIER},
    },
    "required": ["seats"],
    "additionalProperties": False,
}
DECLARED = """# Tools

## functions
namespace functions {
// A car
interface Car {
  // Where <from>
  plate?: string
}
// Book.
type book = (_: {
  // maximum: 9, minimum: 1
  // Default: 1
  seats: number,
  car?: Car | null,
  // Default: "upper"
  deck?: "upper" | "lower",
  piers?: Array<
    // Where <from>
    string
  >,
  [k: string]: never
}) => any;
type now = (_: {}) => any;
}
"""


def test_kimi_tools_are_declared_in_typescript_or_else_as_sorted_json():
    kimi = create_template_tokenizer(
        "{{ tools_ts_str or tools | tojson }}{{ thinking }}", tokenizer_config=KIMI
    )
    tools = [make_tool("book", BOOKING, description="Book."), make_tool("now")]
    assert kimi.render_chat([QUESTION], tools=tools) == [DECLARED + "True"]
    unsupported = [make_tool("f", {"type": "object", "properties": {"a": {"oneOf": []}}})]
    assert kimi.render_chat([QUESTION], tools=unsupported) == [
        json.dumps(unsupported, sort_keys=True) + "True"
    ]
