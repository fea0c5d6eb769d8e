"""The built-in renderers against their vendors' templates and encoders."""

import json

import pytest
from mistral_common.protocol.instruct.request import ChatCompletionRequest
from mistral_common.tokens.tokenizers.mistral import MistralTokenizer

from tests.support.chat_models import MISTRAL_FILES, create_model_directory, get_data_file
from tests.support.chat_requests import (
    ANSWER,
    CALL_MESSAGE,
    CONTINUE,
    FOLLOW_UP,
    QUESTION,
    SYSTEM,
    TOOL_EXCHANGE,
    TOOLS,
    make_anthropic_chat,
    make_call,
    make_message,
    make_part,
    make_result,
    make_result_block,
    make_tool,
    make_tool_use_block,
)
from tokenport import InvalidRequestError, Tokenizer
from tokenport.chat import Chat

COMPLETE = {"add_generation_prompt": False}
INVALID_CALL = make_message("assistant", None, tool_calls=[make_call(arguments='{"pier": ')])
THINKING_PARTS = [{"type": "thinking", "thinking": "Hmm."}, make_part("Noon.")]


def render_as_vllm(tokenizer, request, api="chat"):
    return Chat(tokenizer.encoder).prepare_as_vllm(request, api, {}).texts[0]


@pytest.mark.parametrize("options", [{}, COMPLETE, CONTINUE])
@pytest.mark.parametrize(
    "answer",
    [
        make_message("assistant", "Noon.", thinking="Hmm."),
        make_message("assistant", "Noon.", reasoning="Hmm."),
        make_message("assistant", "", thinking="Hmm."),
        make_message("assistant", THINKING_PARTS),
        make_message("assistant", ""),
    ],
)
def test_harmony_answers_equal_the_template(answer, options, chat_model):
    messages = [QUESTION, ANSWER | {"thinking": "Earlier."}, FOLLOW_UP, answer]
    expected = chat_model("gpt-oss-template").render_chat(messages, **options)
    assert chat_model("gpt-oss").render_chat(messages, **options) == expected


def test_harmony_keeps_the_analysis_of_a_final_answer(chat_model):
    messages = [QUESTION, make_message("assistant", "Noon.", thinking="Hmm.")]
    (prompt,) = chat_model("gpt-oss").render_chat(messages, **COMPLETE)
    assert prompt.endswith(
        "<|start|>assistant<|channel|>analysis<|message|>Hmm.<|end|>"
        "<|start|>assistant<|channel|>final<|message|>Noon.<|return|>"
    )


def test_harmony_result_without_an_id_has_the_name_of_its_call(chat_model):
    messages = [QUESTION]
    for name in ("first", "second"):
        calls = [{"function": {"name": name, "arguments": {}}}]
        messages += [
            make_message("assistant", None, tool_calls=calls),
            make_message("tool", {"at": 6}),
        ]
    (prompt,) = chat_model("gpt-oss").render_chat(messages)
    for name in ("first", "second"):
        assert f'functions.{name} to=assistant<|channel|>commentary<|message|>{{"at": 6}}' in prompt


@pytest.mark.parametrize("call_id", ["abc123xyz", "unknown"])
def test_harmony_call_and_result_equal_the_template(call_id, chat_model):
    caller = make_message(
        "assistant", None, thinking="Hmm.", tool_calls=[make_call(arguments={"at": 6})]
    )
    messages = [QUESTION, caller, make_result({"at": 7}, call_id)]
    expected = chat_model("gpt-oss-template").render_chat(messages)
    assert chat_model("gpt-oss").render_chat(messages) == expected


@pytest.mark.parametrize(
    "variables",
    [
        {"model_identity": "You are {a} ferry."},
        {"builtin_tools": ["python"], "reasoning_effort": "low"},
        {"builtin_tools": ["python", "browser"], "model_identity": ""},
    ],
)
def test_harmony_variables_equal_the_template_but_not_on_vllm_routes(variables, chat_model):
    tokenizer, options = chat_model("gpt-oss"), {"chat_template_kwargs": variables}
    expected = (
        chat_model("gpt-oss-template").encode_chat([QUESTION], **options)["input_ids"].tolist()
    )
    assert tokenizer.encode_chat([QUESTION], **options)["input_ids"].tolist() == expected
    (default_prompt,) = tokenizer.render_chat([QUESTION])
    assert tokenizer.render_chat([QUESTION], **options) != [default_prompt]
    assert render_as_vllm(tokenizer, {"messages": [QUESTION], **options}) == default_prompt


@pytest.mark.parametrize(
    ("options", "field"),
    [
        ({"chat_template_kwargs": {"model_identity": 5}}, "model_identity"),
        ({"chat_template_kwargs": {"builtin_tools": "python"}}, "builtin_tools"),
        ({"chat_template_kwargs": {"builtin_tools": ["shell"]}}, "builtin_tools"),
        ({"tools": [make_tool("f", description=5)]}, "tools[0].function.description"),
        ({"messages": [QUESTION, make_result(), CALL_MESSAGE]}, "messages[1]"),
    ],
)
def test_harmony_error_names_the_field(options, field, chat_model):
    with pytest.raises(InvalidRequestError) as error:
        chat_model("gpt-oss").render_chat(**{"messages": [QUESTION], **options})
    assert error.value.field == field


def test_harmony_builtin_tools_without_a_template_are_rejected():
    tokenizer = Tokenizer.load(get_data_file("tokenizers/gpt-oss/tokenizer.json"), device="cpu")
    with pytest.raises(InvalidRequestError, match="builtin_tools: needs a chat template"):
        tokenizer.render_chat([QUESTION], chat_template_kwargs={"builtin_tools": ["python"]})


@pytest.mark.parametrize("model", ["gpt-oss", "qwen3"])
@pytest.mark.parametrize("thinking", ["Hmm.", {"type": "enabled"}])
def test_vllm_routes_ignore_a_thinking_field(thinking, model, chat_model):
    actual, expected = (
        render_as_vllm(chat_model(model), {"messages": [QUESTION, caller, make_result()]})
        for caller in (CALL_MESSAGE | {"thinking": thinking}, CALL_MESSAGE)
    )
    assert actual == expected


def test_deepseek_v4_effort_defaults_to_low_natively_and_to_high_on_vllm_routes(chat_model):
    tokenizer = chat_model("deepseek-v4")

    def render(effort):
        return tokenizer.render_chat([QUESTION], chat_template_kwargs={"reasoning_effort": effort})[
            0
        ]

    assert render(None) == render("low")
    assert render(None).startswith("<｜begin▁of▁sentence｜><｜User｜>")
    assert render("high") == render_as_vllm(tokenizer, {"messages": [QUESTION]}) != render("max")
    with pytest.raises(InvalidRequestError, match="reasoning_effort: must be none, low, high or"):
        render("medium")


def test_deepseek_v32_declares_tools_after_the_system_prompt(chat_model):
    tokenizer = chat_model("deepseek-v3.2")
    (prompt,) = tokenizer.render_chat([SYSTEM, QUESTION], tools=TOOLS)
    before, heading, block = prompt.partition("<｜User｜>")[0].partition("## Tools")
    assert before == "<｜begin▁of▁sentence｜>Be brief.\n\n"
    assert [paragraph[:18] for paragraph in block.split("\n\n")[1:]] == [
        "You have access to",
        "String and scalar ",
        "If the thinking_mo",
        "<｜DSML｜function_ca",
        "<function_results>",
        "<think>...thinking",
        "Here are the funct",
    ]
    assert tokenizer.render_chat([SYSTEM | {"tools": TOOLS}, QUESTION]) == [prompt]
    vllm_block = block.replace("\n\n", "\n").partition("<functions>")[0]
    vllm_prompt = render_as_vllm(tokenizer, {"messages": [SYSTEM, QUESTION], "tools": TOOLS})
    assert f"｜>\n\n{heading}{vllm_block}<functions>" in vllm_prompt
    assert "</functions>\nBe brief.<｜User｜>" in vllm_prompt


@pytest.mark.parametrize("model", ["deepseek-v3.2", "deepseek-v4"])
def test_deepseek_declares_a_response_format(model, chat_model):
    (prompt,) = chat_model(model).render_chat([SYSTEM | {"response_format": {"a": 1}}, QUESTION])
    assert "Be brief.\n\n## Response Format:\n\n" in prompt
    assert 'schema to reply:\n{"a": 1}<｜User｜>' in prompt


def test_invalid_arguments_are_kept_or_rejected(chat_model):
    (prompt,) = chat_model("deepseek-v4").render_chat([QUESTION, INVALID_CALL, make_result()])
    assert 'name="arguments" string="true">{"pier": </｜DSML｜parameter>' in prompt
    (prompt,) = chat_model("mistral-v7").render_chat([QUESTION, INVALID_CALL, make_result()])
    assert json.dumps('{"pier": ') in prompt
    with pytest.raises(InvalidRequestError) as error:
        chat_model("deepseek-v3.2").render_chat([QUESTION, INVALID_CALL, make_result()])
    assert error.value.field == "messages[1].tool_calls[0].function.arguments"


@pytest.mark.parametrize("model", MISTRAL_FILES)
def test_mistral_ids_and_text_equal_the_unpatched_library(model, chat_model):
    tokenizer = chat_model(model)
    library = MistralTokenizer.from_file(f"{tokenizer.info.source}/{MISTRAL_FILES[model][1]}")
    conversations = [
        [QUESTION],
        TOOL_EXCHANGE,
        [*TOOL_EXCHANGE, ANSWER, FOLLOW_UP],
        [QUESTION, INVALID_CALL, make_result()],
    ]
    if model.endswith("v13"):
        conversations.append([QUESTION, make_message("assistant", THINKING_PARTS), FOLLOW_UP])
    tools = [make_tool("timetable", {"type": "object"}, description="Sailings.")]
    for messages in conversations:
        request = ChatCompletionRequest.from_openai(messages, tools)
        expected = library.encode_chat_completion(request).tokens
        assert tokenizer.encode_chat(messages, tools=tools)["input_ids"].tolist() == expected
        if "tekken" in model:
            assert tokenizer.render_chat(messages, tools=tools) == tokenizer.decode(
                [expected], False
            )


def test_mistral_ids_with_a_common_suffix_stay_distinct(chat_model):
    tokenizer, call_ids = chat_model("mistral-tekken-v13"), ["a_123456789", "b_123456789"]
    library = MistralTokenizer.from_file(f"{tokenizer.info.source}/tekken.json")
    messages = [
        QUESTION,
        make_message("assistant", None, tool_calls=list(map(make_call, call_ids))),
    ]
    messages += [make_result(call_id, call_id) for call_id in reversed(call_ids)]
    expected = library.encode_chat_completion(ChatCompletionRequest.from_openai(messages)).tokens
    assert tokenizer.encode_chat(messages)["input_ids"].tolist() == expected


def test_tekken_prompt_has_its_control_tokens(chat_model):
    tokenizer, messages = chat_model("mistral-tekken"), [make_message("user", "When?")]
    assert tokenizer.render_chat(messages) == ["<s>[INST]When?[/INST]"]
    batch = tokenizer.encode_chat(messages, return_offsets_mapping=True)
    assert batch["offset_mapping"][[0, 1, -1]].tolist() == [[0, 3], [3, 9], [14, 21]]


@pytest.mark.parametrize(
    ("messages", "tools", "field"),
    [
        (
            [QUESTION, CALL_MESSAGE, make_result(call_id="secret !!")],
            None,
            "messages[2].tool_call_id",
        ),
        ([QUESTION, CALL_MESSAGE, make_result() | {"name": "secret!"}], None, "messages[2].name"),
        (
            [QUESTION, CALL_MESSAGE | {"tool_calls": [make_call("secret")]}],
            None,
            "messages[1].tool_calls[0].id",
        ),
        (
            [QUESTION, CALL_MESSAGE | {"tool_calls": [make_call(name="secret!")]}, make_result()],
            None,
            "messages[1].tool_calls[0].function.name",
        ),
        (
            [QUESTION, CALL_MESSAGE | {"content": "secret"}, make_result()],
            None,
            "messages[1].content",
        ),
        (
            [QUESTION, make_message("assistant", "", name="secret"), FOLLOW_UP],
            None,
            "messages[1].content",
        ),
        (
            [QUESTION, CALL_MESSAGE, make_message("user", "secret"), ANSWER, FOLLOW_UP],
            None,
            "messages",
        ),
        ([QUESTION], [make_tool("secret!")], "tools[0].function.name"),
        ([QUESTION], [make_tool("f", description=["secret"])], "tools[0].function.description"),
        ([QUESTION], [make_tool("f", "secret")], "tools[0].function.parameters"),
        ([QUESTION], [make_tool("f", {"type": "secret"})], "tools"),
    ],
)
def test_mistral_error_names_the_field_and_quotes_no_text(messages, tools, field, chat_model):
    with pytest.raises(InvalidRequestError) as error:
        chat_model("mistral-v3").render_chat(messages, tools=tools)
    assert error.value.field == field
    assert "secret" not in str(error.value) and "chat template" not in str(error.value)


def test_vllm_routes_use_mistrals_renderer_only_beside_its_weights(tmp_path):
    directory = create_model_directory("mistral-v3", tmp_path)
    (directory / "tokenizer.json").symlink_to(get_data_file("tokenizers/mistral-v3/tokenizer.json"))
    (directory / "params.json").write_text("{}")
    (directory / "chat_template.jinja").write_text("template")
    messages, native = [make_message("user", "When?")], "<s>[INST]When?[/INST]"
    for expected in (native, "template"):
        tokenizer = Tokenizer.load(directory, device="cpu", memo_bytes=1 << 16)
        assert tokenizer.render_chat(messages) == [native]
        assert render_as_vllm(tokenizer, {"messages": messages}) == expected
        (directory / "consolidated.safetensors").unlink(missing_ok=True)


def test_document_in_an_anthropic_tool_result_is_skipped_as_by_vllm(chat_model):
    document = {"type": "document", "source": {"type": "text", "data": "07:10"}}

    def render(*blocks):
        messages = (
            QUESTION,
            make_message("assistant", [make_tool_use_block()]),
            make_message("user", [make_result_block([*blocks])]),
        )
        return render_as_vllm(chat_model("qwen3"), make_anthropic_chat(*messages), "anthropic")

    assert render(make_part("06:40"), document) == render(make_part("06:40"))
