"""The prompt formats of DeepSeek V3.2 and V4, which have no template."""

from collections.abc import Iterator
from typing import Any

from tokenport.chat.conversation import Compatibility, Conversation
from tokenport.chat.parsing import Message, join_texts, read_functions
from tokenport.chat.renderers import base
from tokenport.chat.sandbox.limiter import get_limiter
from tokenport.chat.sandbox.runtime import dump_json
from tokenport.errors import InvalidRequestError
from tokenport.loading.model import Model

BEGIN, END = "<｜begin▁of▁sentence｜>", "<｜end▁of▁sentence｜>"
USER, ASSISTANT, REMINDER = "<｜User｜>", "<｜Assistant｜>", "<｜latest_reminder｜>"
THINK, END_THINK = "<think>", "</think>"
_USER_ROLES = ("user", "developer")
_V4_ROLE_TOKENS = {"system": "", "user": USER, "developer": USER, "latest_reminder": REMINDER}
_V4_TASKS = ("action", "query", "authority", "domain", "title", "read_url")

# The models were trained on exactly these texts.
_FORMAT_HEADER = "## Response Format:\n\nYou MUST strictly adhere to the following schema to reply:"
_CALLS_EXAMPLE = """<｜DSML｜{block}>
<｜DSML｜invoke name="${name}">
<｜DSML｜parameter name="$PARAMETER_NAME" string="true|false">$PARAMETER_VALUE</｜DSML｜parameter>
...
</｜DSML｜invoke>
<｜DSML｜invoke name="${name}2">
...
</｜DSML｜invoke>
</｜DSML｜{block}>"""
_V32_TOOLS_HEADER = f"""\n\n## Tools

You have access to a set of tools you can use to answer the user's question.
You can invoke functions by writing a "<｜DSML｜function_calls>" block like the following as part \
of your reply to the user:
{_CALLS_EXAMPLE.format(block="function_calls", name="FUNCTION_NAME")}

String and scalar parameters should be specified as is without any escaping or quotes, while \
lists and objects should use JSON format. The "string" attribute should be set to "true" for \
string type parameters and "false" for other types (numbers, booleans, arrays, objects).

If the thinking_mode is enabled, then after function results you should strongly consider \
outputting a thinking block. Here is an example:

<｜DSML｜function_calls>
...
</｜DSML｜function_calls>

<function_results>
...
</function_results>

{THINK}...thinking about results{END_THINK}

Here are the functions available in JSONSchema format:
<functions>
"""
_V32_VLLM_TOOLS_HEADER = "\n" + _V32_TOOLS_HEADER.replace("\n\n", "\n")  # vLLM has no blank lines.
_V32_TOOLS_FOOTER = "\n</functions>\n"
_V4_TOOLS_HEADER = f"""\n\n## Tools

You have access to a set of tools to help answer the user's question. You can invoke tools by \
writing a "<｜DSML｜tool_calls>" block like the following:

{_CALLS_EXAMPLE.format(block="tool_calls", name="TOOL_NAME")}

String parameters should be specified as is and set `string="true"`. For all other types \
(numbers, booleans, arrays, objects), pass the value in JSON format and set `string="false"`.

If thinking_mode is enabled (triggered by {THINK}), you MUST output your complete reasoning \
inside {THINK}...{END_THINK} BEFORE any tool calls or final response.

Otherwise, output directly after {END_THINK} with tool calls or final response.

### Available Tool Schemas

"""
_V4_TOOLS_FOOTER = (
    "\n\nYou MUST strictly follow the above defined tool name and parameter schemas to invoke tool "
    "calls.\n"
)
_HIGH_EFFORT = """Reasoning Effort: Absolute maximum with no shortcuts permitted.
You MUST be very thorough in your thinking and comprehensively decompose the problem to resolve \
the root cause, rigorously stress-testing your logic against all potential paths, edge cases, and \
adversarial scenarios.
Explicitly write out your entire deliberation process, documenting every intermediate step, \
considered alternative, and rejected hypothesis to ensure absolutely no assumption is left \
unchecked.

"""
_MAX_EFFORT = """Reasoning Effort: Beyond maximum — exhaustive, relentless, and uncompromising.
You MUST reason with the utmost depth and rigor, leaving absolutely nothing to chance: \
exhaustively decompose the problem into its most fundamental components, trace every causal chain \
to its root, and resolve the underlying cause rather than any surface symptom.
Do not stop reasoning until you have independently verified the solution from multiple angles and \
are certain that no assumption remains unchecked and no error remains undiscovered.

"""
_EFFORTS = {"none": "", "low": "", "high": _HIGH_EFFORT, "max": _MAX_EFFORT}


class DeepSeekV32Renderer(base.Renderer):
    """Thinking is off by default."""

    model_names: tuple[str, ...] = ("deepseek_v32", "DeepseekV32ForCausalLM")
    features: tuple[str, ...] = ("string", "no_content", "object_arguments")
    vllm_features: tuple[str, ...] = ("string",)

    def render(self, conversation: Conversation) -> str:
        return get_limiter().join_strings(list(self._generate_pieces(conversation)))

    def _generate_pieces(self, conversation: Conversation) -> Iterator[str]:
        base.check_continuation(conversation)
        messages, tools, variables = conversation[:3]
        header = _V32_TOOLS_HEADER if conversation.is_native else _V32_VLLM_TOOLS_HEADER
        if tools:  # vLLM declares them in a separate system message, at the front.
            first = [] if conversation.is_native else [{"role": "system", "content": ""}]
            messages = _attach_tools(first + messages, tools)
        thinks = bool(variables.get("thinking") or variables.get("enable_thinking"))
        last_user, result_count, call_count = _find_last_user(messages), 0, 0
        yield BEGIN
        for index, message in enumerate(get_limiter().iterate_with_deadline(messages)):
            role, content = message["role"], message.get("content", "")
            is_last = index == len(messages) - 1
            opening = THINK if thinks and index >= last_user else END_THINK
            if role == "system":
                yield from (content, *_render_declarations(message, header, _V32_TOOLS_FOOTER))
            elif role in _USER_ROLES:
                yield USER
                if role == "developer":
                    yield from _render_declarations(message, header, _V32_TOOLS_FOOTER)
                    yield "\n\n# The user's message is: "
                yield content
                if conversation.add_generation_prompt or not is_last:
                    yield ASSISTANT + opening
            elif role == "assistant":
                result_count, call_count = 0, len(message.get("tool_calls", ()))
                is_open = is_last and conversation.continue_final_message
                if thinks and index > last_user:
                    yield message.get("reasoning_content") or ""
                    yield END_THINK if content or call_count or not is_open else ""
                calls = _render_calls(message, "function_calls")
                yield from (content, *calls, "" if is_open else END)
                if is_last and conversation.add_generation_prompt:
                    yield ASSISTANT + opening
            elif (result_count := result_count + 1) > call_count:
                field = f"messages[{index + len(conversation.messages) - len(messages)}]"
                raise InvalidRequestError("is the result of no tool call", field)
            else:
                yield "\n\n<function_results>" if result_count == 1 else ""
                yield from ("\n<result>", content, "</result>")
                yield f"\n</function_results>\n\n{opening}" if result_count == call_count else ""


class DeepSeekV4Renderer(DeepSeekV32Renderer):
    """Thinking is on by default. Tool results are in the user's turn, in the order of the calls."""

    model_names = ("deepseek_v4", "DeepseekV4ForCausalLM", "DeepseekV4ForConditionalGeneration")
    roles = (*_V4_ROLE_TOKENS, "assistant", "tool")
    features = ("string", "parts", "no_content", "object_arguments", "unparsed_arguments")
    vllm_features = ("string", "parts")  # A string gives the same text as one part.

    @classmethod
    def matches(cls, model: Model) -> bool:
        tokens = base.get_added_ids(model) if base.is_bare_vocabulary(model) else {}
        has_v4_tokens = REMINDER in tokens and "<｜System｜>" not in tokens  # V4.1 has both.
        return has_v4_tokens or super().matches(model)

    def _generate_pieces(self, conversation: Conversation) -> Iterator[str]:
        is_vllm = conversation.compatibility is Compatibility.VLLM  # vLLM ignores both flags.
        variables, turns = conversation.variables, _build_v4_turns(conversation)
        flags = [variables[name] for name in ("thinking", "enable_thinking") if name in variables]
        effort = _get_v4_effort(conversation)
        thinks = (any(flags) or not flags) and effort != "none"
        drops_old = variables.get("drop_thinking", True) and all("tools" not in t for t in turns)
        if thinks and drops_old:
            last_user = _find_last_user(turns)
            turns = [t for i, t in enumerate(turns) if i >= last_user or t["role"] != "developer"]
        last_user = _find_last_user(turns)
        yield BEGIN + (_EFFORTS[effort] if thinks else "")
        for index, turn in enumerate(get_limiter().iterate_with_deadline(turns)):
            role, is_last = turn["role"], index == len(turns) - 1
            shows_reasoning = thinks and (not drops_old or index >= last_user)
            if role == "assistant":
                if shows_reasoning and not (index and "task" in turns[index - 1]):
                    yield from (turn.get("reasoning_content") or "", END_THINK)
                yield from (turn["content"], *_render_calls(turn, "tool_calls"))
            else:
                yield from (_V4_ROLE_TOKENS[role], turn["content"])
                yield from _render_declarations(turn, _V4_TOOLS_HEADER, _V4_TOOLS_FOOTER)
            if is_last and conversation.continue_final_message and not is_vllm:
                return
            yield END if role == "assistant" else ""
            next_role = None if is_last else turns[index + 1]["role"]
            if is_last and (conversation.add_generation_prompt or is_vllm):
                next_role = "assistant"
            if next_role not in ("assistant", "latest_reminder"):
                continue
            if "task" in turn:
                if (task := turn["task"]) not in _V4_TASKS:
                    raise InvalidRequestError(f"task must be one of {_V4_TASKS}", "messages")
                yield ASSISTANT + (THINK if thinks else END_THINK) if task == "action" else ""
                yield f"<｜{task}｜>"
            elif role in _USER_ROLES or (role == "system" and next_role == "assistant"):
                yield ASSISTANT + (THINK if shows_reasoning else END_THINK)


def _get_v4_effort(conversation: Conversation) -> str:
    """DeepSeek's encoder defaults to `low`. vLLM maps every value to a level, by default `high`."""
    if (effort := str(conversation.variables.get("reasoning_effort") or "")) in _EFFORTS:
        return effort
    if not conversation.is_native:
        return "low" if effort in ("minimal", "medium") else "high"
    if effort:
        raise InvalidRequestError("must be none, low, high or max for V4", "reasoning_effort")
    return "low"


def _build_v4_turns(conversation: Conversation) -> list[Message]:
    """Returns messages with string contents, in which adjacent users and results are merged."""
    turns: list[Message] = []
    call_indexes: dict[str, int] = {}
    for message in conversation.messages:
        role, text = message["role"], message.get("content", "")
        if not isinstance(text, str):
            texts = [part.get("text", f"[Unsupported {part['type']}]") for part in text]
            text = join_texts(texts, "\n\n")
        if role not in ("user", "tool"):
            turns.append({k: value for k, value in message.items() if value} | {"content": text})
            if calls := message.get("tool_calls"):
                call_indexes = {str(c["id"]): i for i, c in enumerate(calls) if c.get("id")}
            continue
        if not turns or turns[-1]["role"] != "user" or (role == "user" and "task" in turns[-1]):
            task = {"task": message["task"]} if role == "user" and "task" in message else {}
            turns.append({"role": "user", "blocks": [], **task})
        if role == "tool":
            text = get_limiter().join_strings(("<tool_result>", text, "</tool_result>"))
        rank = call_indexes.get(str(message.get("tool_call_id")), 0) if role == "tool" else None
        turns[-1]["blocks"].append((rank, text))
    for turn in turns:
        if turn["role"] == "user":  # Sorts the results among themselves. Other blocks stay.
            blocks = turn["blocks"]
            results = iter(sorted((b for b in blocks if b[0] is not None), key=lambda b: b[0]))
            texts = [text if rank is None else next(results)[1] for rank, text in blocks]
            turn["content"] = join_texts(texts, "\n\n")
    return _attach_tools(turns, conversation.tools) if conversation.tools else turns


def _render_declarations(message: Message, header: str, footer: str) -> Iterator[str]:
    """Renders a message's `tools`, between `header` and `footer`, and its `response_format`."""
    if tools := message.get("tools"):
        pairs = get_limiter().iterate_with_deadline(read_functions(tools, "tools"))
        yield from (header, join_texts([dump_json(function) for _, function in pairs]), footer)
    if response_format := message.get("response_format"):
        yield from ("\n\n", _FORMAT_HEADER, "\n", dump_json(response_format))


def _attach_tools(messages: list[Message], tools: Any) -> list[Message]:
    """Adds `tools` to the first system message, which is inserted if there is none."""
    for index, message in enumerate(messages):
        if message["role"] == "system":
            return [*messages[:index], message | {"tools": tools}, *messages[index + 1 :]]
    return [{"role": "system", "content": "", "tools": tools}, *messages]


def _render_calls(message: Message, block: str) -> Iterator[str]:
    if not (calls := message.get("tool_calls")):
        return
    yield f"\n\n<｜DSML｜{block}>\n"
    for call in calls:
        if not isinstance(arguments := call["function"]["arguments"], dict):
            arguments = {"arguments": arguments}  # As in the encoder of V4.
        yield from ('<｜DSML｜invoke name="', call["function"]["name"], '">\n')
        for key, value in get_limiter().iterate_with_deadline(arguments.items()):
            is_string = isinstance(value, str)
            yield from ('<｜DSML｜parameter name="', key)
            yield '" string="true">' if is_string else '" string="false">'
            yield from (value if is_string else dump_json(value), "</｜DSML｜parameter>\n")
        yield "</｜DSML｜invoke>\n" if arguments else "\n</｜DSML｜invoke>\n"
    yield f"</｜DSML｜{block}>"


def _find_last_user(messages: list[Message]) -> int:
    return max((i for i, m in enumerate(messages) if m["role"] in _USER_ROLES), default=-1)
