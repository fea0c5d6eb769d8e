"""Natively a template gets what `transformers` passes, unless it cannot render that."""

import copy
import json
from functools import cache

import pytest

from tests.library.chat.test_renderers import create_template_tokenizer
from tests.library.chat.test_template import VENDOR_TEMPLATES, get_template_source, load_reference
from tests.support.chat_models import get_data_file
from tests.support.chat_requests import (
    CONTINUE,
    TOOLS,
    make_call,
    make_message,
    make_part,
    make_result,
)
from tokenport import InvalidRequestError
from tokenport.chat import Chat

VISION_MODELS = ["glm-5.3-flash", "qwen3-vl", "qwen3.5", "qwen3.8-flash-next"]
LOCAL_TEMPLATES = {
    "thinking parts": """{% for m in messages %}<{{ m.role }}>
{%- if m.content is string %}[TEXT]{{ m.content }}[/TEXT]
{%- elif m.content %}{% for part in m.content %}
{%- if part.type == 'thinking' %}[THINK]{{ part.thinking }}[/THINK]
{%- else %}{{ part.text }}{% endif %}{% endfor %}{% endif %}
{%- for call in m.tool_calls %}{{ call.function.arguments | tojson }}{% endfor %}{% endfor %}""",
    "alias of content": """{% for m in messages %}{% set body = m['content'] %}<{{ m.role }}>
{%- if body is string %}{{ body }}{% else %}{% for p in body %}{{ p.text }}{% endfor %}{% endif %}
{%- endfor %}""",
}
USER, ANSWER = make_message("user", "Zuser?"), make_message("assistant", "Zanswer.")
PARTS, JOINED = [make_part("Zone"), make_part("Ztwo")], "Zone\nZtwo"
THINKING = [{"type": "thinking", "thinking": "Zthought."}, make_part("Zanswer.")]
ARGUMENTS = {"pier": "Zpier", "at": 6.5}
CALLS, STRING_CALLS = [make_call(arguments=ARGUMENTS)], [make_call(arguments=json.dumps(ARGUMENTS))]
COMPLETE = {"add_generation_prompt": False}


def make_call_cases(fields, converted, content="Zresult", converted_content="Zresult"):
    """A call with `fields`, and its conversions: with an object, then a string, as `arguments`."""
    variants = [(fields, content)]
    for calls in (CALLS, STRING_CALLS):
        for variant in (fields, converted):
            variants += [(variant | {"tool_calls": calls}, c) for c in (content, converted_content)]
    messages = [[USER, {"role": "assistant", **f}, make_result(c)] for f, c in variants]
    return {"tools": TOOLS}, *messages


# By name: the options, a conversation, then its documented conversions in order of preference.
CASES = {
    "user parts": ({}, [make_message("user", PARTS)], [make_message("user", JOINED)]),
    "part with further keys": (
        {},
        [make_message("user", [make_part("Zone") | {"a": 1}])],
        [make_message("user", "Zone")],
    ),
    "system parts": (
        {},
        [make_message("system", PARTS), USER],
        [make_message("system", JOINED), USER],
    ),
    "assistant parts": (
        {},
        [USER, make_message("assistant", PARTS), USER],
        [USER, make_message("assistant", JOINED), USER],
    ),
    "continued parts": (
        CONTINUE,
        [USER, make_message("assistant", PARTS)],
        [USER, make_message("assistant", JOINED)],
    ),
    "thinking part": (
        COMPLETE,
        [USER, make_message("assistant", THINKING)],
        [USER, make_message("assistant", THINKING[1:], reasoning_content="Zthought.")],
        [USER, ANSWER | {"reasoning_content": "Zthought."}],
    ),
    **{
        f"last {field}": (COMPLETE, [USER, ANSWER | {field: "Zthought."}])
        for field in ("thinking", "reasoning", "reasoning_content")
    },
    "earlier reasoning": ({}, [USER, ANSWER | {"reasoning": "Zthought."}, USER]),
    "null fields": ({}, [USER, ANSWER | dict.fromkeys(["tool_calls", "reasoning", "name"]), USER]),
    "null answer": (
        {},
        [USER, make_message("assistant", None), USER],
        [USER, make_message("assistant", ""), USER],
    ),
    "empty calls": ({}, [USER, ANSWER | {"tool_calls": []}, USER], [USER, ANSWER, USER]),
    "developer": (
        {},
        [make_message("developer", "Zrule."), USER],
        [make_message("system", "Zrule."), USER],
    ),
    "later developer": (
        {},
        [USER, ANSWER, make_message("developer", "Zrule."), USER],
        [make_message("system", "Zrule."), USER, ANSWER, USER],
    ),
    "null beside a call": make_call_cases({"content": None, "tool_calls": CALLS}, {"content": ""}),
    "parts beside a call": make_call_cases(
        {"content": PARTS, "tool_calls": CALLS}, {"content": JOINED}
    ),
    "reasoned call": make_call_cases({"content": "", "thinking": "Zhm", "tool_calls": CALLS}, {}),
    "string arguments": make_call_cases({"content": "", "tool_calls": STRING_CALLS}, {}),
    "result parts": make_call_cases({"content": "", "tool_calls": CALLS}, {}, PARTS, JOINED),
    "result object": make_call_cases(
        {"content": "", "tool_calls": CALLS}, {}, {"at": "Zresult"}, '{"at": "Zresult"}'
    ),
}
WORDS = "Zuser Zanswer Zone Ztwo Zthought Zpier Zrule Zresult Zhm".split()  # noqa: SIM905
# A printed Python list, a doubly encoded JSON string, and an object inside Gemma's own braces.
DEFECTS = ("{'type': ", '"{\\"pier', '{{"pier')


@cache
def load_source(name):
    if name in VISION_MODELS:
        return get_data_file(f"vision/{name}/chat_template.jinja").read_text("utf-8")
    return LOCAL_TEMPLATES.get(name) or get_template_source(name)


@cache
def load_tokenizer(name):
    return create_template_tokenizer(
        load_source(name), special_tokens=load_reference().special_tokens_map
    )


def render_with_transformers(name, messages, options):
    """Returns None if the template raises, or if its text has a defect."""
    options = {"add_generation_prompt": True, **options}
    try:
        prompt = load_reference().apply_chat_template(
            messages, chat_template=load_source(name), tokenize=False, **options
        )
    except Exception:
        return None
    return None if any(defect in prompt for defect in DEFECTS) else prompt


@pytest.mark.parametrize("name", ["smollm2", *LOCAL_TEMPLATES, *VENDOR_TEMPLATES, *VISION_MODELS])
def test_native_text_equals_transformers(name):
    actual, expected = {}, {}
    for case, (options, messages, *conversions) in CASES.items():
        prompts = [render_with_transformers(name, m, options) for m in (messages, *conversions)]
        # `max` gives the first of the prompts that lose the fewest words.
        expected[case] = max(
            filter(None, prompts), key=lambda p: sum(word in p for word in WORDS), default=None
        )
        original = copy.deepcopy(messages)
        try:
            (actual[case],) = load_tokenizer(name).render_chat(messages, **options)
        except InvalidRequestError:
            actual[case] = None
        assert messages == original
    assert actual == expected
    assert sum(prompt is not None for prompt in actual.values()) >= 12


def test_thinking_parts_reach_a_template_that_renders_them():
    parts = [{"type": "thinking", "thinking": "Hmm."}, make_part("Noon.")]
    (prompt,) = load_tokenizer("thinking parts").render_chat(
        [USER, make_message("assistant", parts)]
    )
    assert prompt.endswith("<assistant>[THINK]Hmm.[/THINK]Noon.")


@pytest.mark.parametrize("name", ["alias of content", "kimi-k2"])
def test_parts_are_not_joined_for_a_template_that_loops_over_an_alias(name):
    messages = [make_message("user", [make_part("When"), make_part("ever?")])]
    assert "Whenever?" in load_tokenizer(name).render_chat(messages)[0]


def test_null_content_beside_a_call_gives_no_text_block():
    tokenizer = load_tokenizer("thinking parts")
    messages = [USER, make_message("assistant", None, tool_calls=CALLS)]
    assert tokenizer.render_chat(messages)[0].endswith(f"<assistant>{json.dumps(ARGUMENTS)}")


def test_vllm_routes_keep_vllms_preprocessing():
    chat = Chat(load_tokenizer("alias of content").encoder)
    messages = [
        make_message("developer", "Be kind."),
        make_message("user", PARTS),
        make_message("assistant", THINKING),
    ]
    (prompt,) = chat.prepare_as_vllm({"messages": messages}, "chat", {}).texts
    assert prompt == f"<system>Be kind.<user>{JOINED}<assistant>Zthought.\nZanswer."


def test_later_system_message_is_merged_if_the_template_drops_it():
    source = "{% for m in messages if m.role != 'system' or m == messages[0] %}"
    tokenizer = create_template_tokenizer(source + "{{ m.role }}:{{ m.content }};{% endfor %}")
    messages = [make_message("system", "a"), USER, make_message("system", "b")]
    assert tokenizer.render_chat(messages) == ["system:a\n\nb;user:Zuser?;"]


@pytest.mark.parametrize(
    "model", ["qwen3", "gpt-oss", "deepseek-v3.2", "deepseek-v4", "mistral-v7"]
)
@pytest.mark.parametrize(
    ("message", "field", "reason"),
    [
        (make_message("human", "Hello"), "role", "no role 'human'"),
        (make_message("function", "Hello"), "role", "no role 'function'"),
        ({"role": "user", "text": "Hello"}, "content", "the field 'text'"),
        (
            make_message("assistant", None, parts=[{"text": "Hello"}]),
            "content",
            "the field 'parts'",
        ),
        (
            make_message("assistant", None, text="Hello", tool_calls=CALLS),
            "content",
            "the field 'text'",
        ),
        (ANSWER | {"reasoning": 5}, "reasoning", "must be a string"),
    ],
)
def test_message_that_would_be_lost_is_rejected(model, message, field, reason, chat_model):
    for options in ({}, {"truncation": "messages"}):
        with pytest.raises(InvalidRequestError, match=reason) as error:
            chat_model(model).count_chat(
                [USER, message, make_message("system", "a"), USER], **options
            )
        assert error.value.field == f"messages[1].{field}"


@pytest.mark.parametrize("name", ["qwen3.5", "mistral-nemo-instruct", "glm-5.3-flash"])
def test_unknown_role_is_named_whether_the_template_raises_or_drops_it(name):
    with pytest.raises(InvalidRequestError, match=r"messages\[1\].role: .* 'human'"):
        load_tokenizer(name).render_chat([USER, make_message("human", "Hello")])


def test_role_over_256_characters_is_rejected():
    tokenizer = create_template_tokenizer(
        "{% for m in messages %}{{ m.role }}{{ m.content }}{% endfor %}"
    )
    assert tokenizer.render_chat([make_message("r" * 256, "a")]) == ["r" * 256 + "a"]
    with pytest.raises(InvalidRequestError, match=f"no role '{'r' * 40}'"):
        tokenizer.render_chat([make_message("r" * 257, "a")])


def test_thinking_parts_are_appended_to_the_reasoning():
    tokenizer = create_template_tokenizer(
        "{{ messages[-1].reasoning_content }}|{{ messages[-1].content }}"
    )
    for reasoning, prefix in ((None, ""), ("Zthought.", ""), ("First.", "First.\n")):
        message = make_message("assistant", [THINKING[0], *THINKING], reasoning=reasoning)
        assert tokenizer.render_chat([USER, message]) == [f"{prefix}Zthought.\nZthought.|Zanswer."]


def test_custom_role_and_field_are_accepted_if_the_template_renders_them():
    source = "{% for m in messages if m.role | lower in ('user', 'human') %}{{ m.text }}"
    tokenizer = create_template_tokenizer(source + "{{ m.content }}{% endfor %}")
    assert tokenizer.render_chat([make_message("Human", "a"), {"role": "user", "text": "b"}]) == [
        "ab"
    ]


@pytest.mark.parametrize("name", ["qwen3.5", "glm-5.3-flash"])
def test_invalid_arguments_are_named_if_the_template_needs_an_object(name):
    messages = [
        USER,
        make_message("assistant", "", tool_calls=[make_call(), make_call(arguments='{"pier": ')]),
    ]
    with pytest.raises(InvalidRequestError, match="JSON object") as error:
        load_tokenizer(name).render_chat(messages)
    assert error.value.field == "messages[1].tool_calls[1].function.arguments"
