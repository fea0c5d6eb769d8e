"""An error names the real cause, by the field names of the API that the caller used."""

import pytest

from tests.support.model_directories import make_byte_level_tokenizer, write_model
from tokenport import InvalidRequestError, LimitError, Tokenizer
from tokenport.chat import Chat
from tokenport.chat.conversation import Compatibility, read_conversation
from tokenport.chat.normalization import normalize_conversation
from tokenport.chat.sandbox.limiter import RenderLimiter

TEMPLATE = "{% for m in messages %}{{ m.role }}{{ m.content }}{{ m.tool_calls }}{% endfor %}"
USER = {"role": "user", "content": "a"}
CUSTOM = {"type": "custom", "id": "1", "custom": {"name": "f", "input": "a"}}
FUNCTION_CALL = {"function": {"name": "f", "arguments": "{}"}}
CALL = {"type": "function_call", "call_id": "abcdefghi", "name": "f", "arguments": "{}"}
OUTPUT = {"type": "function_call_output", "call_id": "abcdefghi", "output": "a"}
USE = {"type": "tool_use", "id": "abcdefghi", "name": "f", "input": {}}
RESULT = {"type": "tool_result", "tool_use_id": "abcdefghi", "content": "a"}
TEXT = {"type": "text", "text": "a"}


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    directory, config = tmp_path_factory.mktemp("model"), {"chat_template": TEMPLATE}
    write_model(directory, make_byte_level_tokenizer(), tokenizer_config=config)
    return Tokenizer.load(directory, device="cpu", memo_bytes=0)


def make_message(role, *parts):
    return {"role": role, "content": list(parts)}


def make_messages_request(*messages, **fields):
    """The system prompt shifts the index of each converted message."""
    return "anthropic", {"system": "a", "messages": [USER, *messages], **fields}


def make_responses_request(*items, **fields):
    """`instructions` shifts the index of each converted message."""
    return "responses", {"instructions": "a", "input": [USER, *items], **fields}


def read_error(tokenizer, api, body):
    with pytest.raises(InvalidRequestError) as caught:
        Chat(tokenizer.encoder).prepare_as_vllm(body, api, {})
    return str(caught.value)


@pytest.mark.parametrize(
    ("message", "expected"),
    [
        ({"role": "assistant", "tool_calls": [CUSTOM]}, "tool_calls[0].type: 'custom' is not"),
        (make_message("assistant", TEXT, USE), "content[1].type: 'tool_use' is not"),
        (make_message("user", RESULT), "content[0].type: 'tool_result' is not"),
        (make_message("user", {"type": "input_audio"}), "content[0].type: 'input_audio' is not"),
        (make_message("user", {"type": "text", "text": 1}), "content[0].text: must be a string"),
        (make_message("user", {"text": "a"}), "content[0]: must be an object with a string"),
        (make_message("user", 1), "content[0]: must be an object with a string"),
    ],
)
def test_chat_error_names_the_cause(tokenizer, message, expected):
    with pytest.raises(InvalidRequestError) as caught:
        tokenizer.render_chat([USER, message])
    error = read_error(tokenizer, "chat", {"messages": [USER, message]})
    assert error == str(caught.value)
    assert error.startswith(f"messages[1].{expected}")
    assert ("/v1/messages" in error) == ("'tool_" in expected)


@pytest.mark.parametrize(
    ("calls", "expected"),
    [
        ("a", ": must be a list of objects"),
        ([1], "[0]: must be an object"),
        ([{"function": {"name": 1}}], "[0].function: must be an object with a name"),
        ([FUNCTION_CALL, None], "[1]: must be an object"),
        ([FUNCTION_CALL, {"function": []}], "[1].function: must be an object with a name"),
        ([FUNCTION_CALL, CUSTOM], "[1].type: 'custom' is not"),
    ],
)
def test_tool_call_error_names_the_call(tokenizer, calls, expected):
    messages = [USER, {"role": "assistant", "tool_calls": calls}]
    error = read_error(tokenizer, "chat", {"messages": messages})
    assert error.startswith(f"messages[1].tool_calls{expected}")


def test_time_limit_is_checked_before_parsing_long_arguments():
    call = {"function": {"name": "f", "arguments": f'{{"a": "{"a" * 300}"}}'}}
    messages = [{"role": "assistant", "tool_calls": [call]}]
    conversation = read_conversation(messages, compatibility=Compatibility.VLLM)
    with pytest.raises(LimitError, match="time limit"), RenderLimiter(-1):
        normalize_conversation(conversation, lambda role, feature: True)


@pytest.mark.parametrize(
    ("request_", "expected"),
    [
        (("chat", {"messages": [USER], "tools": [CUSTOM]}), "tools[0].type: 'custom' is not"),
        (make_responses_request(CALL | {"arguments": {}}), "input[1].arguments: must be a string"),
        (make_responses_request(CALL | {"name": None}), "input[1].name: must be a string"),
        (make_responses_request({"type": "custom_tool_call"}), "input[1].name: must be a string"),
        (make_responses_request({"type": "function_call_output"}), "input[1].output: must be"),
        (make_responses_request(CALL, CALL, OUTPUT | {"output": 1}), "input[3].output: must be"),
        (make_responses_request(OUTPUT | {"output": [{"type": "x"}]}), "input[1].output[0].type"),
        (make_responses_request({"type": "web_search_call"}), "input[1].type: 'web_search_call'"),
        (make_responses_request({"content": "a"}), "input[1].role: must be a string"),
        (make_responses_request({"role": "a" * 300}), "input[1].role: this model has no role"),
        (make_responses_request(USER | {"content": 1}), "input[1].content: must be"),
        (make_responses_request(make_message("user", {"type": "x"})), "input[1].content[0].type"),
        (
            make_responses_request(make_message("assistant", {"text": 1})),
            "input[1].content[0].text",
        ),
        (make_responses_request({"type": "reasoning", "summary": 1}), "input[1].summary: must be"),
        (make_responses_request(reasoning={"effort": 1}), "reasoning.effort: must be a string"),
        (
            make_responses_request(make_message("user", {"type": "input_image"})),
            "input[1].content[0]: ",
        ),
        (
            make_messages_request(make_message("user", {"type": "document"})),
            "messages[1].content[0].type",
        ),
        (
            make_messages_request(make_message("user", RESULT, {"type": "image"})),
            "messages[1].content[1]: ",
        ),
        (make_messages_request(system=[TEXT, TEXT | {"text": 1}]), "system[1].text: must be"),
        (make_messages_request(tools=[{"name": "f"}]), "tools[0]: needs a string as its name"),
        (make_messages_request(tools=[{"type": "bash_1"}]), "tools[0].type: 'bash_1' is not"),
        (make_messages_request(output_config={"effort": 1}), "output_config.effort: must be"),
    ],
)
def test_error_names_the_callers_field(tokenizer, request_, expected):
    assert read_error(tokenizer, *request_).startswith(expected)


NAMESPACE = {"type": "namespace", "name": "n", "tools": [{"type": "function", "name": "f g"}]}


@pytest.mark.parametrize(
    ("request_", "field"),
    [
        (make_responses_request(CALL, CALL | {"call_id": "1"}, OUTPUT), "input[2].call_id"),
        (make_responses_request(CALL | {"name": "f g"}, OUTPUT), "input[1].name"),
        (make_responses_request(CALL, OUTPUT | {"call_id": "1"}), "input[2].call_id"),
        (make_responses_request(CALL), "input"),
        (make_responses_request(tools=[{"type": "x"}, NAMESPACE]), "tools[1].tools[0].name"),
        (
            make_messages_request(make_message("assistant", TEXT, USE | {"id": "1"})),
            "messages[1].content[1].id",
        ),
        (
            make_messages_request(make_message("user", TEXT, RESULT | {"tool_use_id": "1"})),
            "messages[1].content[1].tool_use_id",
        ),
        (make_messages_request(tools=[{"name": "f g", "input_schema": {}}]), "tools[0].name"),
    ],
)
def test_renderer_error_names_the_callers_field(chat_model, request_, field):
    assert read_error(chat_model("mistral-v3"), *request_).startswith(f"{field}: ")
