"""Harmony, the format of gpt-oss.

A message becomes one or more entries: `<|start|>`, an author, optionally `<|channel|>` and a
channel, `<|message|>`, texts, and `<|end|>` or, for a tool call, `<|call|>`. Each text is encoded
separately. Tools are declared in a dialect of TypeScript, irregularities included.
"""

import re
from collections.abc import Iterator, Sequence
from datetime import datetime
from itertools import chain
from typing import Any, NamedTuple

import orjson

from tokenport.chat import parsing
from tokenport.chat.conversation import Compatibility, Conversation
from tokenport.chat.parsing import Function, Message, join_texts
from tokenport.chat.prompts import SEGMENT_BYTES, STANDALONE, Segment
from tokenport.chat.renderers.base import ANY_ARGUMENTS, Renderer, get_added_ids, is_bare_vocabulary
from tokenport.chat.sandbox.limiter import OBJECT_BYTES, get_limiter
from tokenport.chat.sandbox.runtime import dump_json, to_json
from tokenport.errors import InvalidRequestError
from tokenport.loading.model import Model

_TOKENS = ("<|start|>", "<|channel|>", "<|message|>", "<|end|>", "<|call|>", "<|return|>")
_IDENTITY = "You are ChatGPT, a large language model trained by OpenAI."
_SYSTEM = (
    "{identity}\nKnowledge cutoff: 2024-06\nCurrent date: {date}\n\nReasoning: {effort}\n\n{tools}"
    "# Valid channels: analysis, commentary, final. Channel must be included for every message."
)
_BUILTIN_TOOLS = re.compile("# Tools\n.*(?=# Valid channels)", re.DOTALL)
_WITH_TOOLS = "\nCalls to these tools must go to the commentary channel: 'functions'."
_SCALARS = {"string": "string", "number": "number", "integer": "number", "boolean": "boolean"}


class _Entry(NamedTuple):
    author: str
    channel: str | None
    texts: Sequence[str]
    is_call: bool = False


class HarmonyRenderer(Renderer):
    returns_segments = is_harmony = True
    features = ("string", "parts", "no_content", *ANY_ARGUMENTS)

    def __init__(self, model: Model, template_renderer: Renderer) -> None:
        ids = get_added_ids(model)
        self._tokens = [(token, ids[token]) for token in _TOKENS]
        self._template_renderer = template_renderer if model.info.chat_templates else None

    @classmethod
    def matches(cls, model: Model) -> bool:
        is_candidate = model.info.model_type == "gpt_oss" or is_bare_vocabulary(model)
        return is_candidate and get_added_ids(model).keys() >= set(_TOKENS)

    def render(self, conversation: Conversation) -> list[Segment]:
        messages, limiter, is_native = conversation.messages, get_limiter(), conversation.is_native
        is_vllm = conversation.compatibility is Compatibility.VLLM
        has_instructions = messages[0]["role"] in parsing.SYSTEM_ROLES
        instructions = _join_content(messages[0], 0) if has_instructions else None
        entries = [_Entry("system", None, [self._render_system(conversation, is_vllm)])]
        if instructions or conversation.tools:
            entries.append(_build_developer_entry(instructions, conversation.tools))
        entries += _convert_messages(messages, int(has_instructions), is_native)

        # Reasoning is retained only since the last answer, and for an answer that ends the prompt.
        last_answer = max((i for i, e in enumerate(entries) if e.channel == "final"), default=0)
        is_complete = is_native and not conversation.add_generation_prompt
        ends_with_answer = is_complete and entries[-1].channel == "final"
        if ends_with_answer and entries[-2].channel == "analysis":
            last_answer -= 1
        start, channel, message, end, call, final_end = self._tokens
        segments: list[Segment] = []
        for index, entry in enumerate(entries):
            if index < last_answer and entry.channel == "analysis":
                continue
            limiter.add_bytes(SEGMENT_BYTES * (1 + len(entry.texts)))
            segments += (start, (entry.author, STANDALONE))
            if entry.channel:
                segments += (channel, (entry.channel, STANDALONE))
            segments.append(message)
            segments += [(text, STANDALONE) for text in entry.texts]
            segments.append(call if entry.is_call else end)
        limiter.check_size(sum(len(text) for text, _ in segments))
        if conversation.add_generation_prompt or is_vllm:  # vLLM ignores both flags.
            return [*segments, start, ("assistant", STANDALONE)]
        if conversation.continue_final_message:
            return segments[:-1]
        return [*segments[:-1], final_end] if ends_with_answer else segments

    def _render_system(self, conversation: Conversation, is_vllm: bool) -> str:
        variables = conversation.variables
        effort = (conversation.request if is_vllm else variables).get("reasoning_effort")
        if effort not in (None, "low", "medium", "high"):
            raise InvalidRequestError("must be low, medium or high for gpt-oss", "reasoning_effort")
        date = variables.get("current_date") or datetime.now().strftime("%Y-%m-%d")
        variables = {} if is_vllm else variables  # vLLM ignores the template's variables.
        if not isinstance(identity := variables.get("model_identity", _IDENTITY), str):
            raise InvalidRequestError("must be a string", "model_identity")
        names = variables.get("builtin_tools")
        tools = self._render_builtin_tools(names) if names else ""
        text = _SYSTEM.format(identity=identity, date=date, effort=effort or "medium", tools=tools)
        return text + _WITH_TOOLS if conversation.tools else text

    def _render_builtin_tools(self, names: Any) -> str:
        """Extracts the declarations of the tools in `names` from the model's template."""
        if not isinstance(names, list) or any(name not in ("browser", "python") for name in names):
            raise InvalidRequestError("must be a list of browser and python", "builtin_tools")
        messages = [{"role": "user", "content": ""}]
        probe = Conversation(messages, None, {"builtin_tools": names}, False, False)
        prompt = str(self._template_renderer.render(probe)) if self._template_renderer else ""
        if not (match := _BUILTIN_TOOLS.search(prompt)):
            raise InvalidRequestError("needs a chat template that declares them", "builtin_tools")
        return match[0]


def _build_developer_entry(instructions: str | None, tools: Any) -> _Entry:
    sections = [] if instructions is None else ["# Instructions", instructions]
    sections += [_declare_functions(parsing.read_tools(tools))] if tools else []
    return _Entry("developer", None, [join_texts(sections, "\n\n")])


def _convert_messages(messages: list[Message], start: int, is_native: bool) -> Iterator[_Entry]:
    calls = [parsing.get_calls(message, index) for index, message in enumerate(messages)]
    # Natively a result belongs to an earlier call: the latest with its id, or else the latest.
    names = {} if is_native else {str(call.get("id")): fn["name"] for call, fn in chain(*calls)}
    latest_name = None
    for index, message in enumerate(get_limiter().iterate_with_deadline(messages[start:]), start):
        if (role := message["role"]) == "assistant":
            yield from _convert_assistant(message, index, [fn for _, fn in calls[index]], is_native)
            for call, function in calls[index] if is_native else ():
                names[str(call.get("id"))] = latest_name = function["name"]
        elif role == "user":
            yield _Entry(role, None, _read_texts(message, index))
        elif role == "tool":
            name = names.get(str(message.get("tool_call_id")), latest_name)
            texts = [_join_content(message, index) or ""]
            if not is_native:
                yield _Entry(f"functions.{name or ''}", "commentary to=assistant", texts)
            elif name is None:
                raise InvalidRequestError("is the result of no tool call", f"messages[{index}]")
            else:
                yield _Entry(f"functions.{name} to=assistant", "commentary", texts)
        elif (instructions := _join_content(message, index)) is not None:
            yield _build_developer_entry(instructions, None)


def _convert_assistant(
    message: Message, index: int, functions: list[Function], is_native: bool
) -> Iterator[_Entry]:
    if functions and (preamble := _join_content(message, index)):
        yield _Entry("assistant", "commentary", [preamble])
    reasoning = message.get("reasoning_content") if is_native else parsing.get_reasoning(message)
    if reasoning:
        yield _Entry("assistant", "analysis", [reasoning])
    for function in functions:
        arguments = function.get("arguments") or ""
        text = arguments if isinstance(arguments, str) else dump_json(arguments)
        yield _Entry(f"assistant to=functions.{function['name']}", "commentary json", [text], True)
    if not functions:
        texts = _read_texts(message, index)
        if (texts or not reasoning) if is_native else (texts and texts[0]):
            yield _Entry("assistant", "final", texts)
    if message.get("is_blank"):  # A Responses item of reasoning that has only a summary.
        yield _Entry("assistant", None, [])


def _read_texts(message: Message, index: int) -> list[str]:
    if type(content := message.get("content")) is str:
        return [content]
    parts = parsing.read_parts(content, index)
    return [text if part_type.endswith("text") else "" for part_type, text, _ in parts]


def _join_content(message: Message, index: int) -> str | None:
    return join_texts(texts, "") if (texts := _read_texts(message, index)) else None


def _declare_functions(functions: list[Function]) -> str:
    lines = ["# Tools\n\n## functions\n\nnamespace functions {\n"]
    for function in functions:
        description = function.get("description") or ""
        get_limiter().add_bytes(4 * len(description) + OBJECT_BYTES * description.count("\n"))
        *complete_lines, last_line = description.split("\n")
        lines += ["// " + line.removesuffix("\r") for line in complete_lines]
        lines += [f"// {last_line}"] if last_line else []
        schema = function.get("parameters")
        parameters = "" if schema is None else f"_: {_format_type(schema, '')}"
        lines.append(f"type {function['name']} = ({parameters}) => any;\n")
    return join_texts([*lines, "} // namespace functions"])


def _get_field(schema: Any, key: str, cls: type) -> Any:
    """Returns `schema[key]` if it is an instance of `cls`, else None."""
    return value if isinstance(schema, dict) and isinstance(value := schema.get(key), cls) else None


def _get_strings(schema: Any, key: str) -> list[str]:
    return [value for value in _get_field(schema, key, list) or () if isinstance(value, str)]


def _format_type(schema: Any, indent: str) -> str:
    get_limiter().check_deadline()
    if (options := _get_field(schema, "oneOf", list)) is not None:
        pairs = [(option, _get_field(option, "description", str)) for option in options]
        return join_texts(["", *(_format_option(*pair, indent, True) for pair in pairs)])
    if names := _get_strings(schema, "type"):
        return " | ".join("number" if name == "integer" else name for name in names)
    if (name := _get_field(schema, "type", str)) == "object":
        return _format_object(schema, indent)
    if name == "string" and (values := _get_strings(schema, "enum")):
        return " | ".join(f'"{value}"' for value in values)
    if name == "array":
        return f"{_format_type(schema['items'], indent)}[]" if "items" in schema else "Array<any>"
    return _SCALARS.get(name, "any")


def _format_nullable_type(schema: Any, indent: str) -> str:
    text = _format_type(schema, indent)
    return f"{text} | null" if _get_field(schema, "nullable", bool) and "null" not in text else text


def _format_option(schema: Any, description: str | None, indent: str, quotes_enums: bool) -> str:
    notes = ([] if description is None else [description]) + _format_default(schema, quotes_enums)
    comment = f" // {' '.join(notes)}" if notes else ""
    return join_texts([indent, " | ", _format_nullable_type(schema, indent + "   "), comment], "")


def _format_default(schema: Any, quotes_enums: bool = False) -> list[str]:
    if not isinstance(schema, dict) or "default" not in schema:
        return []
    value, is_enum = schema["default"], _get_field(schema, "enum", list)
    if isinstance(value, str) and not (is_enum and quotes_enums):
        return [f"default: {value}" if is_enum else f'default: "{value}"']
    try:
        return [f"default: {orjson.dumps(value).decode()}"]  # It formats numbers as Rust does.
    except orjson.JSONEncodeError:
        return [f"default: {to_json(value, separators=(',', ':'))}"]


def _format_object(schema: dict[str, Any], indent: str) -> str:
    description = _get_field(schema, "description", str)
    lines = ["{"] if description is None else [f"{indent}// {description}", "{"]
    required, join = set(_get_strings(schema, "required")), get_limiter().join_strings
    for name, field in (_get_field(schema, "properties", dict) or {}).items():
        label = f"{name}{'' if name in required else '?'}:"
        lines += [join((indent, line)) for line in _format_property(label, field, indent)]
    return join_texts([*lines, indent + "}"])


def _format_property(label: str, schema: Any, indent: str) -> list[str]:
    """Returns its lines, each without `indent`."""
    title, description = _get_field(schema, "title", str), _get_field(schema, "description", str)
    has_options = isinstance(schema, dict) and "oneOf" in schema
    lines = [] if title is None else [f"// {title}", "//"]
    if description is not None and not has_options:
        lines.append(f"// {description}")
    if _get_field(schema, "examples", list):
        lines += ["// Examples:", *(f'// - "{text}"' for text in _get_strings(schema, "examples"))]
    if (options := _get_field(schema, "oneOf", list)) is None:
        comment = "" if has_options else "".join(f" // {note}" for note in _format_default(schema))
        return [*lines, f"{label} {_format_nullable_type(schema, indent + '    ')},{comment}"]

    notes = [_get_field(option, "description", str) for option in options]
    if description is not None and notes[:1] != [description]:
        lines.append(f"// {description}")
        notes[:1] = [None]
    lines += [*(f"// {note}" for note in _format_default(schema)), label]
    for option, note in zip(options, notes, strict=False):
        text = _format_option(option, None if note == description else note, indent, False)
        lines.append(text[len(indent) :])
    return [*lines, ","]
