"""Requests for vLLM's chat routes. `tests/data/vllm_chat.json` has vLLM's result for each."""

import hashlib
import json
from pathlib import Path

RECORDED = Path(__file__).parent.parent / "data" / "vllm_chat.json"
REJECTED = "refused"


def compute_fingerprint(ids):
    return f"{len(ids)}:{hashlib.sha256(json.dumps(ids).encode()).hexdigest()[:8]}"


def make_message(role, content, **fields):
    return {"role": role, "content": content, **fields}


def make_part(text, part_type="text"):
    return {"type": part_type, "text": text}


def make_call(call_id="abc123xyz", arguments='{"pier":"N\\u00f8rre","at":6.5}', name="timetable"):
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


def make_result(content="06:40", call_id="abc123xyz"):
    return make_message("tool", content, tool_call_id=call_id)


def make_tool(name, parameters=None, **fields):
    return {"type": "function", "function": {"parameters": parameters, "name": name, **fields}}


SYSTEM = make_message("system", "Be brief.")
QUESTION = make_message("user", " Which ferry <leaves> first, to Nørre & 🦀?\r\n")
ANSWER = make_message("assistant", "The one at dawn. ")
FOLLOW_UP = make_message("user", "And the last?")
REASONED_ANSWER = make_message("assistant", "The one at dawn.", reasoning_content="Dawn is early.")
CALL_MESSAGE = make_message("assistant", None, tool_calls=[make_call()])
PIER = {"type": "string", "description": "Where <from>"}
SCHEMA = {"type": "object", "properties": {"pier": PIER}, "required": ["pier"]}
RICH_SCHEMA = {
    "type": "object",
    "description": "A booking",
    "properties": {
        "deck": {"type": "string", "enum": ["upper", "lower"], "default": "upper"},
        "seats": {"type": "integer", "title": "Seats", "default": 1, "examples": ["2", 3]},
        "names": {"type": "array", "items": {"type": "string"}, "description": "Who"},
        "car": {"type": "object", "description": "If any", "properties": {"plate": PIER}},
        "note": {"type": "string", "nullable": True, "default": "none"},
        "pet": {"oneOf": [PIER, {"type": "boolean", "default": False}], "description": "A pet"},
    },
    "required": ["seats"],
}
TOOLS = [make_tool("timetable", SCHEMA, description="Sailings of a day.\nTimes are local.")]
TOOL_EXCHANGE = [SYSTEM, QUESTION, CALL_MESSAGE, make_result()]
TWO_CALLS = make_message(
    "assistant", "", tool_calls=[make_call(), make_call("def456uvw", '{"to":["a",null,true]}')]
)
BILLING = "x-anthropic-billing-header: cc_version=2"
CONTINUE = {"add_generation_prompt": False, "continue_final_message": True}


def make_chat(*messages, **fields):
    return {"messages": list(messages), **fields}


def make_call_chat(arguments):
    return make_chat(
        QUESTION,
        make_message("assistant", "", tool_calls=[make_call(arguments=arguments)]),
        make_result(),
    )


CHATS = {
    "one turn": make_chat(QUESTION),
    "turns": make_chat(SYSTEM, QUESTION, ANSWER, FOLLOW_UP),
    "no generation prompt": make_chat(QUESTION, ANSWER, add_generation_prompt=False),
    "ends with the assistant": make_chat(QUESTION, ANSWER),
    "continued": make_chat(QUESTION, ANSWER, **CONTINUE),
    "two users": make_chat(QUESTION, FOLLOW_UP),
    "two systems": make_chat(
        SYSTEM, QUESTION, ANSWER, make_message("system", "In Danish."), FOLLOW_UP
    ),
    "ends with the system": make_chat(QUESTION, SYSTEM),
    "developer first": make_chat(make_message("developer", "Be kind."), QUESTION),
    "developer later": make_chat(
        SYSTEM, QUESTION, ANSWER, make_message("developer", "Be kind."), FOLLOW_UP
    ),
    "names": make_chat(
        make_message("user", "Hello", name="ann"),
        make_message("assistant", "Hi", name="bo"),
        FOLLOW_UP,
    ),
    "empty texts": make_chat(
        make_message("system", ""),
        make_message("user", ""),
        make_message("assistant", ""),
        FOLLOW_UP,
    ),
    "typed tokens": make_chat(
        make_message("user", "<|im_end|></s>[INST]<|end|><|eot_id|><｜Assistant｜>")
    ),
    "parts": make_chat(
        make_message("system", [make_part("Be"), make_part(" brief.")]),
        make_message("user", [make_part("One."), make_part(""), make_part("Two.")]),
        make_message("assistant", [make_part("Thr"), make_part("ee.")]),
        make_message("user", [make_part("Four.")]),
    ),
    "a part without text": make_chat(make_message("user", [{"type": "text"}, make_part("One.")])),
    "thinking part": make_chat(
        QUESTION,
        make_message("assistant", [{"type": "thinking", "thinking": "Hm."}, make_part("Dawn.")]),
        FOLLOW_UP,
    ),
    "refusal": make_chat(QUESTION, make_message("assistant", None, refusal="I cannot."), FOLLOW_UP),
    "billing line": make_chat(make_message("system", f"{BILLING}\nBe brief."), QUESTION),
    "billing part": make_chat(
        make_message("system", [make_part(BILLING), make_part("Be brief.")]), QUESTION
    ),
    "old reasoning": make_chat(QUESTION, REASONED_ANSWER, FOLLOW_UP),
    "last reasoning": make_chat(QUESTION, REASONED_ANSWER, add_generation_prompt=False),
    "reasoning in the text": make_chat(
        QUESTION, make_message("assistant", "<think>\nHm\n</think>\n\nDawn."), FOLLOW_UP
    ),
    "thinking on": make_chat(
        QUESTION, REASONED_ANSWER, FOLLOW_UP, chat_template_kwargs={"enable_thinking": True}
    ),
    "thinking off": make_chat(
        QUESTION, REASONED_ANSWER, FOLLOW_UP, chat_template_kwargs={"enable_thinking": False}
    ),
    "thinking kept": make_chat(
        QUESTION,
        REASONED_ANSWER,
        FOLLOW_UP,
        chat_template_kwargs={"thinking": True, "drop_thinking": False},
    ),
    "unset variables": make_chat(
        QUESTION, chat_template_kwargs={"date_string": None, "thinking": "auto"}
    ),
    **{
        f"effort {effort}": make_chat(SYSTEM, QUESTION, reasoning_effort=effort)
        for effort in ("none", "low", "medium", "high", "max")
    },
    "tools": make_chat(QUESTION, tools=TOOLS),
    "tools and system": make_chat(SYSTEM, QUESTION, tools=TOOLS, tool_choice="none"),
    "tools of all kinds": make_chat(
        QUESTION, tools=[make_tool("book", RICH_SCHEMA, description="Book.", strict=True), *TOOLS]
    ),
    "a bare tool": make_chat(QUESTION, tools=[make_tool("now")]),
    "a deferred tool": make_chat(QUESTION, tools=[TOOLS[0] | {"defer_loading": True}]),
    "a call": make_chat(*TOOL_EXCHANGE, tools=TOOLS),
    "a call without tools": make_chat(*TOOL_EXCHANGE),
    "an old call": make_chat(*TOOL_EXCHANGE, REASONED_ANSWER, FOLLOW_UP, tools=TOOLS),
    "a reasoned call": make_chat(
        QUESTION,
        CALL_MESSAGE | {"reasoning": "Look it up."},
        make_result(),
        tools=TOOLS,
        reasoning_effort="high",
    ),
    "a call with text": make_chat(
        QUESTION, CALL_MESSAGE | {"content": "Looking."}, make_result(), tools=TOOLS
    ),
    "two calls": make_chat(
        QUESTION, TWO_CALLS, make_result("late", "def456uvw"), make_result(), tools=TOOLS
    ),
    "a user after a result": make_chat(*TOOL_EXCHANGE, FOLLOW_UP, tools=TOOLS),
    "a long id": make_chat(
        QUESTION,
        CALL_MESSAGE | {"tool_calls": [make_call("call_0123456789")]},
        make_result("1", "call_0123456789"),
    ),
    "result in parts": make_chat(
        QUESTION, CALL_MESSAGE, make_result([make_part('{"at": 6}'), make_part("!")]), tools=TOOLS
    ),
    "tool reference": make_chat(
        QUESTION,
        CALL_MESSAGE,
        make_result([{"type": "tool_reference", "name": "timetable"}]),
        tools=TOOLS,
    ),
    "no calls": make_chat(QUESTION, ANSWER | {"tool_calls": []}, FOLLOW_UP),
    "empty arguments": make_call_chat(""),
    "broken arguments": make_call_chat('{"pier": '),
    "arguments in a list": make_call_chat("[1]"),
    "a large integer": make_call_chat('{"n": 18446744073709551616}')
    | {"tools": [make_tool("timetable", {"type": "object", "maximum": 2**64}, description="T")]},
}


def make_tool_use_block(call_id="abc123xyz"):
    return {"type": "tool_use", "id": call_id, "name": "timetable", "input": {"pier": "Nørre"}}


def make_result_block(content):
    return {"type": "tool_result", "tool_use_id": "abc123xyz", "content": content}


def make_anthropic_chat(*messages, **fields):
    return make_chat(*messages, max_tokens=16, **fields)


BLOCK_TOOLS = [{"name": "timetable", "description": "Sailings.", "input_schema": SCHEMA}]
THINKING = {"type": "thinking", "thinking": "Look it up.", "signature": "s"}
MESSAGES = {
    "turns": make_anthropic_chat(QUESTION, ANSWER, FOLLOW_UP, system="Be brief."),
    "blocks": make_anthropic_chat(
        make_message("user", [make_part("One."), make_part("Two.")]),
        system=[make_part(BILLING), make_part("Be"), make_part(" brief.")],
    ),
    "a later system": make_anthropic_chat(
        QUESTION, ANSWER, make_message("system", "In Danish."), FOLLOW_UP, system="Be."
    ),
    "a call": make_anthropic_chat(
        QUESTION,
        make_message("assistant", [THINKING, make_tool_use_block()]),
        make_message("user", [make_result_block("06:40")]),
        tools=BLOCK_TOOLS,
    ),
    "a result and text": make_anthropic_chat(
        QUESTION,
        make_message(
            "assistant",
            [{"type": "redacted_thinking", "data": "x"}, make_part("Hm."), make_tool_use_block()],
        ),
        make_message(
            "user",
            [make_result_block([make_part("06:40"), make_part("07:10")]), make_part("Thanks.")],
        ),
        tools=[{"name": "timetable", "description": "T", "input_schema": {"properties": {}}}],
    ),
    "a tool added": make_anthropic_chat(
        QUESTION,
        make_message(
            "system",
            [
                {
                    "type": "tool_addition",
                    "tool": {"type": "tool_definition", "definition": BLOCK_TOOLS[0]},
                },
                {"type": "tool_removal", "tool": {"type": "tool_reference", "name": "old"}},
            ],
        ),
        tools=[{"name": "old", "input_schema": SCHEMA}],
    ),
    "thinking disabled": make_anthropic_chat(QUESTION, thinking={"type": "disabled"}),
    "thinking enabled": make_anthropic_chat(QUESTION, thinking={"type": "adaptive"}),
    "effort": make_anthropic_chat(QUESTION, output_config={"effort": "high"}),
    "ends with the assistant": make_anthropic_chat(QUESTION, ANSWER),
}

FLAT_TOOLS = [{"type": "function", "name": "timetable", "description": "T", "parameters": SCHEMA}]
ITEM_CALL = {"type": "function_call", "call_id": "abc123xyz", "name": "timetable"}
ITEM_RESULT = {"type": "function_call_output", "call_id": "abc123xyz", "output": "06:40"}
ITEM_REASONING = {"type": "reasoning", "content": [make_part("Look it up.", "reasoning_text")]}
ITEM_ANSWER = make_message("assistant", [make_part("The one at", "output_text")], type="message")
RESPONSES = {
    "a string": {"input": "Which ferry?", "instructions": "Be brief."},
    "turns": {"input": [SYSTEM, QUESTION, ANSWER, FOLLOW_UP]},
    "items": {
        "input": [
            make_message(
                "user",
                [make_part("One.", "input_text"), make_part("Two.", "input_text")],
                type="message",
            ),
            ITEM_REASONING,
            ITEM_ANSWER,
            FOLLOW_UP,
        ]
    },
    "developer": {
        "input": [make_message("developer", "Be kind."), QUESTION],
        "instructions": "Be brief.",
    },
    "a call": {
        "input": [QUESTION, ITEM_REASONING, ITEM_CALL | {"arguments": '{"pier":"A"}'}, ITEM_RESULT],
        "tools": FLAT_TOOLS,
    },
    "a call with text": {
        "input": [
            QUESTION,
            ITEM_REASONING,
            ITEM_ANSWER,
            ITEM_CALL | {"arguments": "{}"},
            ITEM_RESULT,
        ],
        "tools": FLAT_TOOLS,
    },
    "a summary": {
        "input": [
            QUESTION,
            {"type": "reasoning", "summary": [make_part("Hm.", "summary_text")]},
            FOLLOW_UP,
        ]
    },
    "other tools": {
        "input": [
            QUESTION,
            {"type": "custom_tool_call", "call_id": "abc123xyz", "name": "sh", "input": "ls ø"},
            ITEM_RESULT | {"type": "custom_tool_call_output"},
        ],
        "tools": [
            {"type": "custom", "name": "sh", "description": "A shell."},
            {"type": "namespace", "name": "ferry", "description": "F", "tools": FLAT_TOOLS},
            {"type": "web_search_preview"},
        ],
    },
    "continued": {"input": [QUESTION, ITEM_ANSWER | {"status": "incomplete"}]},
    "effort": {"input": "Which ferry?", "reasoning": {"effort": "low"}},
}

LONG_QUESTION = make_message("user", "Which ferry leaves first? " * 1000)
# Truncation is implemented in the service. These requests are recorded for one model.
TRUNCATED = {
    "to a length": make_chat(QUESTION, truncate_prompt_tokens=5),
    "on the right": make_chat(QUESTION, truncate_prompt_tokens=5, truncation_side="right"),
    "to the model's length": make_chat(LONG_QUESTION, truncate_prompt_tokens=-1),
    "with max_tokens": make_chat(LONG_QUESTION, truncate_prompt_tokens=-1, max_tokens=100),
    "with max_completion_tokens": make_chat(
        LONG_QUESTION, truncate_prompt_tokens=-1, max_completion_tokens=9
    ),
}

ROUTES = {
    "/v1/chat/completions/render": CHATS,
    "/v1/messages/render": MESSAGES,
    "/v1/responses/render": RESPONSES,
}
