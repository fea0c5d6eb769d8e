"""The rendered text against `transformers`, and the errors for invalid input."""

import copy
from functools import cache

import pytest
from transformers import AutoTokenizer

from tests.service.compat.support import SMOL
from tests.support import chat_models
from tests.support.chat_requests import CONTINUE, QUESTION, make_message
from tokenport.chat import ChatTemplate
from tokenport.errors import InvalidRequestError, LimitError, LoadError

VENDOR_TEMPLATES = [
    "deepseek-r1",
    "gemma-2-it",
    "gemma-4",
    "gpt-oss",
    "kimi-k2",
    "llama-3.1-instruct",
    "mistral-nemo-instruct",
    "qwen2.5-instruct",
    "qwen3",
]
# The features that the vendors' templates leave out.
CUSTOM_TEMPLATE = """{% for m in messages %}
  {% if m.role == 'tool' %}{% continue %}{% endif %}
  {% generation %}{% set seen = 1 %}<{{ m.role }}>{% endgeneration %}{{ seen }}
  {{ tools | tojson(sort_keys=true, ensure_ascii=true, separators=(',', ':')) }}{{ m.thinking }}
  {{ m.content }}
{% endfor %}
{{ documents | tojson(indent=1) }}{{ tools is none }}{{ strftime_now('%%') }}{{ eos_token }}
"""
PARTS = (
    "{% for m in messages %}{% for part in m['content'] | list %}[{{ part.text }}]{% endfor %}"
    "{% endfor %}"
)


def make_tool_turns(arguments, content=""):
    function = {"name": "timetable", "arguments": arguments}
    calls = [{"id": "abc123xyz", "type": "function", "function": function}]
    return [
        QUESTION,
        make_message("assistant", content, tool_calls=calls),
        make_message("tool", "06:40", tool_call_id="abc123xyz"),
    ]


SCHEMA = {"type": "object", "properties": {"pier": {"type": "string", "description": "<Nørre>"}}}
TOOLS = [{"type": "function", "function": {"name": "timetable", "parameters": SCHEMA}}]
CONVERSATIONS = [
    ([QUESTION], {}),
    ([QUESTION], {"add_generation_prompt": False}),
    ([QUESTION], {"tools": []}),
    ([QUESTION], {"tools": TOOLS, "tools_in_user_message": False, "date_string": "1 May"}),
    ([QUESTION], {"enable_thinking": False, "documents": [{"title": "é"}], "eos_token": "!"}),
    ([make_message("system", "Be brief."), QUESTION], {}),
    ([make_message("user", "{{ 7 * 7 }} {% raw %} <|im_end|>")], {}),
    ([QUESTION, QUESTION], {}),
    ([QUESTION, make_message("assistant", "<think>\nhm\n</think>\n\nThe first."), QUESTION], {}),
    ([QUESTION, make_message("assistant", "The first.", reasoning="hm", tool_calls=None)], {}),
    ([QUESTION, make_message("assistant", "The one from ")], CONTINUE),
    ([QUESTION, make_message("assistant", "")], CONTINUE),
    (make_tool_turns({"pier": "Nørre", "at": 6.5}), {"tools": TOOLS}),
    (make_tool_turns('{"pier": "Nørre"}'), {"tools": TOOLS}),
    (make_tool_turns({}, content=None), {"tools": TOOLS}),
    ([*make_tool_turns({})[:2], make_message("tool", {"at": 6}, tool_call_id="abc123xyz")], {}),
]


@cache
def load_reference():
    return AutoTokenizer.from_pretrained(SMOL)


def get_template_source(name):
    if name not in VENDOR_TEMPLATES:
        return {"custom": CUSTOM_TEMPLATE, "smollm2": load_reference().chat_template}[name]
    return chat_models.read_template(name)


@pytest.mark.parametrize("name", ["smollm2", "custom", *VENDOR_TEMPLATES])
def test_text_equals_transformers(name):
    source = get_template_source(name)
    template = ChatTemplate(source, load_reference().special_tokens_map)
    render_count = 0
    for messages, options in CONVERSATIONS:
        options = {"add_generation_prompt": True, **options}
        try:
            expected = load_reference().apply_chat_template(
                messages, chat_template=source, tokenize=False, **options
            )
        except Exception:
            with pytest.raises(InvalidRequestError):
                template.render(messages, **options)
        else:
            assert template.render(messages, **options) == expected
            render_count += 1
    assert render_count >= 10


def test_parts_are_joined_unless_the_template_loops_over_them():
    messages = [
        make_message("user", [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}])
    ]
    original = copy.deepcopy(messages)
    assert ChatTemplate("{{ messages[0].content }}", {}).render(messages) == "a\nb"
    assert ChatTemplate(PARTS, {}).render(messages) == "[a][b]"
    assert ChatTemplate(PARTS, {}).render(messages, **CONTINUE) == "[a][b"
    assert messages == original


def test_parts_print_as_text_where_the_template_does_not_loop_over_them():
    template = ChatTemplate(chat_models.read_template("gemma-4"), {"bos_token": "<bos>"})
    for content in ("Be brief.", [{"type": "text", "text": "Be brief."}]):
        assert "system\nBe brief.<turn|>" in template.render(
            [make_message("system", content), QUESTION]
        )


@pytest.mark.parametrize(
    "source",
    ["{{ eot_token }}", "{{ 'a' ~ eot_token }}", "{{ 'a' + eot_token }}", "{{ eot_token | trim }}"],
)
def test_undefined_special_token_is_named_in_the_error(source):
    with pytest.raises(InvalidRequestError, match="eot_token"):
        ChatTemplate(source, {}).render([QUESTION])
    assert ChatTemplate(source, {}).render([QUESTION], eot_token="!").endswith("!")
    guarded = "{{ eot_token if eot_token }}{{ eot_token | default('-') }}{{ messages[0].a_token }}"
    assert ChatTemplate(guarded, {}).render([QUESTION]) == "-"


def test_tools_select_the_tool_use_template():
    template = ChatTemplate({"default": "plain", "tool_use": "tools"}, {})
    assert (template.render([QUESTION]), template.render([QUESTION], TOOLS)) == ("plain", "tools")


@pytest.mark.parametrize(
    ("arguments", "pattern"),
    [
        ({"messages": []}, "messages: must be a non-empty list"),
        ({"messages": "hi"}, "messages: must be a non-empty list"),
        ({"messages": [QUESTION, "hi"]}, r"messages\[1\]"),
        ({"messages": [{"content": "hi"}]}, r"messages\[0\].role"),
        ({"messages": [make_message("user", 5)]}, r"messages\[0\].content"),
        ({"messages": [make_message("user", {"type": "image"})]}, r"messages\[0\].content"),
        (
            {"messages": [make_message("user", ["a", {"type": "image_url"}])]},
            r"content\[1\].*images",
        ),
        ({"messages": [make_message("user", [{"type": "input_audio", "text": ""}])]}, "audio"),
        ({"messages": [make_message("assistant", "a", audio={"id": "1"})]}, r"messages\[0\].audio"),
        ({"tools": {}}, "tools: must be a list"),
        ({"add_generation_prompt": "no"}, "add_generation_prompt"),
        ({"continue_final_message": True}, "needs add_generation_prompt"),
        (CONTINUE, "drops the final message"),
        ({"chat_template_kwargs": []}, "must be an object"),
        ({"chat_template_kwargs": {"messages": []}}, "must be a top-level field"),
        ({"chat_template_kwargs": {"chat_template": "x"}}, "cannot supply"),
    ],
)
def test_invalid_input_error_names_the_field(arguments, pattern):
    with pytest.raises(InvalidRequestError, match=pattern):
        ChatTemplate("text", {}).render(**{"messages": [QUESTION], **arguments})


def test_missing_and_invalid_templates_raise():
    with pytest.raises(InvalidRequestError, match=r"no chat template.*`templates`"):
        ChatTemplate({}, {}).render([QUESTION])
    with pytest.raises(LoadError, match="line 2"):
        ChatTemplate("fine\n{% for %}", {})


def test_message_count_over_the_limit_is_rejected():
    with pytest.raises(LimitError, match="16384"):
        ChatTemplate("text", {}).render([QUESTION] * 16_385)
