"""Converts messages to what a renderer supports, in one pass. Never modifies a caller's message.

Natively a message stays as `transformers` passes it, unless the renderer would fail on it, drop its
text or print it as a Python list. On vLLM's and llama.cpp's routes it gets vLLM's conversions.
"""

from collections.abc import Callable
from typing import Any

from tokenport.chat import parsing
from tokenport.chat.conversation import Compatibility, Conversation
from tokenport.chat.parsing import BILLING_HEADER, REASONING_FIELDS, Message, join_texts
from tokenport.chat.sandbox.limiter import get_limiter
from tokenport.chat.sandbox.runtime import dump_json
from tokenport.errors import InvalidRequestError

Supports = Callable[[str, str], bool]
"""`supports(role, feature)`: whether a renderer supports `feature` in a message of `role`.

`role`, `later_role`: the role at all, and after the first turn.
`string`, `parts`, `object`, `no_content`: that type of content.
`thinking`, `tool_reference`: that type of part. `.NAME`: a field that replaces `content`.
`string_arguments`, `object_arguments`, `unparsed_arguments`, `flat_calls` (without `function`),
`empty_calls`: that form of `tool_calls`.
"""
CALLER = "assistant with tool_calls"  # A separate role, as templates have a separate branch for it.

_MAX_ROLE_LENGTH, _MAX_QUOTED_LENGTH = 256, 40
_RARE_FIELDS = frozenset((*REASONING_FIELDS, "name", "refusal", "task"))
_PAYLOAD_FIELDS = frozenset((*REASONING_FIELDS, "tool_calls", "tools", "refusal"))
_METADATA_FIELDS = ("role", "name", "tool_call_id", "id")


class ContentParts(list[dict[str, str]]):
    """Prints as its texts, since a template may loop over some contents and print others."""

    def __str__(self) -> str:
        return "\n".join(part["text"] for part in self if "text" in part)


def normalize_conversation(conversation: Conversation, supports: Supports) -> Conversation:
    is_native, roles = conversation.is_native, check_roles(conversation, supports)
    has_rare_fields = not _RARE_FIELDS.isdisjoint(conversation.fields)
    if is_native:
        messages = [_convert_message(m, i, supports) for i, m in enumerate(conversation.messages)]
    else:
        messages = _convert_vllm_messages(conversation, supports, has_rare_fields)
    for index, message in enumerate(messages if has_rare_fields else ()):
        if not message.keys().isdisjoint(REASONING_FIELDS):
            reasoning = next(message[field] for field in REASONING_FIELDS if field in message)
            messages[index] = {"thinking": reasoning, **message, "reasoning_content": reasoning}
    needs_merge = "developer" in roles and not supports("developer", "role")
    for role in parsing.SYSTEM_ROLES:
        needs_merge |= roles.get(role, 0) > 0 and not supports(role, "later_role")
    if needs_merge:
        messages = _merge_system_messages(messages)
        if is_native:
            messages[0] = _convert_message(messages[0], 0, supports)
    return Conversation(messages, *conversation[1:])


def check_roles(conversation: Conversation, supports: Supports) -> dict[str, int]:
    """Returns each role with its last index. `developer` passes if it can become `system`."""
    roles = {message["role"]: index for index, message in enumerate(conversation.messages)}
    for role, index in roles.items():
        is_supported = len(role) <= _MAX_ROLE_LENGTH and supports(role, "role")
        if not (is_supported or (role == "developer" and supports("system", "role"))):
            reason = f"this model has no role {role[:_MAX_QUOTED_LENGTH]!r}"
            raise InvalidRequestError(reason, f"messages[{index}].role")
    return roles


def _convert_vllm_messages(
    conversation: Conversation, supports: Supports, has_rare_fields: bool
) -> list[Message]:
    """Returns the fields that vLLM retains, in its order, since templates print calls as JSON."""
    passes_strings, messages = supports("user", "string"), list[Message]()
    # vLLM passes a plain list, even where the template then prints brackets.
    parts_class = list if conversation.compatibility is Compatibility.VLLM else ContentParts
    for index, raw_message in enumerate(conversation.messages):
        role, content = raw_message["role"], raw_message.get("content")
        message = {"role": role, "content": content}
        if role == "assistant":
            if calls := raw_message.get("tool_calls"):
                message["tool_calls"] = _convert_vllm_calls(calls, index)
            if has_rare_fields and not content and raw_message.get("refusal"):
                message["content"] = content = raw_message["refusal"]
            if has_rare_fields and (reasoning := parsing.get_reasoning(raw_message)) is not None:
                message["reasoning"] = message["reasoning_content"] = reasoning
        elif role == "tool" and "tool_call_id" in raw_message:
            message["tool_call_id"] = raw_message["tool_call_id"]
        elif role == "developer":
            message["tools"] = raw_message.get("tools")
        if has_rare_fields:
            message |= {k: v for k in ("name", "task") if type(v := raw_message.get(k)) is str}
        if content is None and passes_strings:
            message["content"] = ""
        elif not (passes_strings and type(content) is str) or (
            role == "system" and content.startswith(BILLING_HEADER)
        ):
            message["content"] = _convert_vllm_content(message, index, supports, parts_class)
        messages.append(message)
    return messages


def _convert_vllm_calls(calls: Any, index: int) -> list[Any]:
    """As `parsing.get_calls` validates them, but in the same loop. `index` is their message's."""
    if type(calls) is not list or len(calls) > 1:
        get_limiter().check_deadline()
        parsing.check_objects(calls, f"messages[{index}].tool_calls")
    converted: list[Any] = []
    for call in calls:
        function = isinstance(call, dict) and call.get("function")
        if not (isinstance(function, dict) and isinstance(name := function.get("name"), str)):
            parsing.reject_function(calls, len(converted), f"messages[{index}].tool_calls")
        arguments = parsing.parse_arguments(function.get("arguments")) or {}
        if "is_item" in call:  # For the Responses API, vLLM puts the name first.
            function = {"name": name, "arguments": arguments}
        else:
            function = {"arguments": arguments, "name": name}
        if "id" in call:
            converted.append({"id": call["id"], "function": function, "type": "function"})
        else:
            converted.append({"function": function, "type": "function"})
    return converted


def _convert_vllm_content(message: Message, index: int, supports: Supports, cls: type) -> Any:
    """Returns one string, or the parts in a list of class `cls`."""
    get_limiter().check_deadline()
    role, parts = message["role"], []
    for part_type, text, _ in parsing.read_parts(message["content"], index):
        if not (role == "system" and part_type == "text" and text.startswith(BILLING_HEADER)):
            parts.append((part_type, text))
        elif rest := text.partition("\n")[2]:
            parts.append((part_type, rest))
    if not supports(role, "parts"):
        parts.sort(key=lambda part: part[0] != "image")
        return join_texts([text for _, text in parts if text])
    if role == "tool" and all(type_ not in ("tool_reference", "image") for type_, _ in parts):
        return join_texts([text for _, text in parts])
    return cls(_build_vllm_part(*part) for part in parts)


def _build_vllm_part(part_type: str, text: str) -> dict[str, str]:
    if part_type == "tool_reference":
        return {"type": part_type, "name": text}
    return parsing.TEMPLATE_IMAGE if part_type == "image" else _build_text_part(text)


def _convert_message(message: Message, index: int, supports: Supports) -> Message:
    role, content = message["role"], message.get("content")
    if "tool_calls" in message or None in message.values():
        message = {key: value for key, value in message.items() if value is not None}
        if message.get("tool_calls"):
            role, message["tool_calls"] = CALLER, _convert_calls(message, index, supports)
        elif not supports("assistant", "empty_calls"):
            message.pop("tool_calls", None)
    if content is None:
        if role != CALLER or "text" in message:
            _check_misplaced_content(message, index, supports)
        if (content := message.get("refusal")) is None and supports(role, "no_content"):
            return message
    elif type(content) is str and supports(message["role"], "string"):
        return message
    elif isinstance(content, dict) and role in parsing.TOOL_ROLES:
        if supports(role, "object"):
            return message
        content = dump_json(content)
    return message | _convert_content(message, content, index, role, supports)


def _convert_content(
    message: Message, content: Any, index: int, role: str, supports: Supports
) -> Message:
    """Returns the fields that replace those of `message`."""
    get_limiter().check_deadline()
    parts, fields = parsing.read_parts(content, index), {}
    part_types = {part[0] for part in parts} & {"thinking", "tool_reference"}
    retained_types = {part_type for part_type in part_types if supports(role, part_type)}
    if message["role"] == "assistant" and "thinking" in part_types - retained_types:
        texts = [text for part_type, text, _ in parts if part_type == "thinking"]
        reasoning = next(filter(None, map(message.get, REASONING_FIELDS)), texts[0])
        reasoning = join_texts(texts if reasoning in texts else [reasoning, *texts])
        fields = dict.fromkeys(REASONING_FIELDS, reasoning)
        parts = [part for part in parts if part[0] != "thinking"]

    requires_parts = not supports(role, "string")
    prefers_parts = requires_parts or isinstance(content, list)
    if retained_types or (prefers_parts and supports(role, "parts")):
        retained_types |= {"text", "image"}
        converted = ContentParts(
            raw_part if raw_part and part_type in retained_types else _build_text_part(text)
            for part_type, text, raw_part in parts
        )
        return fields | {"content": converted}
    joined = join_texts([text for part_type, text, _ in parts if part_type != "image"])
    return fields | {"content": [_build_text_part(joined)] if requires_parts else joined}


def _build_text_part(text: str) -> dict[str, str]:
    return {"type": "text", "text": text}


def _check_misplaced_content(message: Message, index: int, supports: Supports) -> None:
    """Rejects a message without `content` that has its text in a field that is not rendered."""
    keys = [key for key, value in message.items() if value and key not in _METADATA_FIELDS]
    if not _PAYLOAD_FIELDS.isdisjoint(keys):
        keys = ["text"] if "text" in keys else []
    names = (str(key)[:_MAX_QUOTED_LENGTH] for key in get_limiter().iterate_with_deadline(keys))
    if keys and not any(supports(message["role"], f".{name}") for name in names):
        reason = f"this model does not read the field {str(keys[0])[:_MAX_QUOTED_LENGTH]!r}"
        raise InvalidRequestError(f"is required, since {reason}", f"messages[{index}].content")


def _convert_calls(message: Message, index: int, supports: Supports) -> Any:
    """Returns the `tool_calls` of `message`, with `arguments` in a supported form."""
    try:
        calls = parsing.get_calls(message, index)
    except InvalidRequestError as error:
        if supports(CALLER, "flat_calls") and not str(error.field).endswith(".type"):
            return message["tool_calls"]
        raise
    converted: list[dict[str, Any]] = []
    for call, function in calls:
        arguments = function.get("arguments") or {}
        if isinstance(arguments, str) and supports(CALLER, "string_arguments"):
            pass
        elif not supports(CALLER, "object_arguments"):
            arguments = dump_json(arguments)
        elif (parsed := parsing.parse_arguments(arguments)) is not None:
            arguments = parsed
        elif not supports(CALLER, "unparsed_arguments"):
            field = f"messages[{index}].tool_calls[{len(converted)}].function.arguments"
            raise InvalidRequestError("must be a JSON object for this model", field)
        converted.append(call | {"function": function | {"arguments": arguments}})
    return converted


def _merge_system_messages(messages: list[Message]) -> list[Message]:
    """All system and developer messages become one system message, at index 0."""
    system = [message for message in messages if message["role"] in parsing.SYSTEM_ROLES]
    others = [message for message in messages if message["role"] not in parsing.SYSTEM_ROLES]
    if len(system) == 1 and system[0] is messages[0]:
        first = {key: value for key, value in system[0].items() if key != "tools"}
        return [first | {"role": "system"}, *others]
    contents = [parsing.read_parts(message.get("content"), 0) for message in system]
    texts = [join_texts([text for _, text, _ in parts]) for parts in contents]
    return [{"role": "system", "content": join_texts([*filter(None, texts)], "\n\n")}, *others]
