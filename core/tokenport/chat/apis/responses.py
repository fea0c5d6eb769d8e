"""Converts a request to OpenAI's Responses API into a chat completion request, as vLLM does."""

import json
from collections.abc import Iterator, Mapping
from typing import Any

from tokenport.chat import parsing
from tokenport.chat.apis.openai import SOURCE, get_string
from tokenport.chat.parsing import MESSAGE_BYTES, Message, check_objects, wrap_images
from tokenport.chat.sandbox.limiter import get_limiter
from tokenport.errors import InvalidRequestError

Item = dict[str, Any]

# A custom tool takes free text, and is declared to the model as a function of one string.
_CUSTOM_PARAMETERS = {
    "type": "object",
    "properties": {"input": {"type": "string", "description": "The text payload for this tool."}},
    "required": ["input"],
    "additionalProperties": False,
}
FIELD_NAMES = {"messages": "input", "continue_final_message": "input", "tool.content": ".output"}
FIELD_NAMES |= {"id": ".call_id", "tool_call_id": ".call_id", "function": ""}
FIELD_NAMES["reasoning_effort"] = "reasoning.effort"
_HARMONY_TOOLS = ("function", "web_search_preview", "code_interpreter", "container")


def to_chat_request(request: Mapping[str, Any], is_harmony: bool) -> dict[str, Any]:
    """Merges an assistant's items into turns, unless `is_harmony`. Requires a `RenderLimiter`."""
    for field in ("conversation", "previous_response_id", "previous_input_messages", "prompt"):
        if request.get(field):
            raise InvalidRequestError("is not supported; send all earlier items in input", field)
    items: Any = request.get("input")
    items = [{"role": "user", "content": items}] if isinstance(items, str) else items
    system = {"role": "system", "content": request.get("instructions"), SOURCE: "instructions"}
    messages: list[Message] = [system] if system["content"] else []
    for index, item in enumerate(check_objects(items, "input", may_be_empty=False)):
        get_limiter().add_bytes(MESSAGE_BYTES)
        message = _convert_item(item, field := f"input[{index}]", is_harmony) | {SOURCE: field}
        if is_harmony or not (messages and _try_merge(messages[-1], message)):
            messages.append(message)
    last, reasoning = items[-1], request.get("reasoning")
    is_open = last.get("status") in ("in_progress", "incomplete")
    return {
        "messages": messages,
        "tools": list(_convert_tools(request.get("tools") or [], "tools", "", is_harmony)),
        "chat_template_kwargs": request.get("chat_template_kwargs"),
        "reasoning_effort": reasoning.get("effort") if isinstance(reasoning, dict) else None,
        "continue_final_message": is_open and last.get("type") in (None, "message", "reasoning"),
    }


def _convert_item(item: Item, field: str, is_harmony: bool) -> Message:
    match item:
        case {"type": "function_call"}:
            return _convert_call(item, get_string(item, "arguments", field), field)
        case {"type": "custom_tool_call"} if not is_harmony:
            payload = {"input": item.get("input") or ""}
            return _convert_call(item, json.dumps(payload, ensure_ascii=False), field)
        case {"type": "function_call_output" | "custom_tool_call_output"}:
            # A missing output becomes false, which is rejected as content.
            output = wrap_images(item.get("output", False), f"{field}.output")
            return {"role": "tool", "content": output, "tool_call_id": item.get("call_id")}
        case {"type": "reasoning"} if is_harmony:
            if texts := _read_texts(item, "content", field):
                return {"role": "assistant", "reasoning": "\n".join(texts)}
            return {"role": "assistant", "is_blank": True}
        case {"type": "reasoning"}:
            if item.get("encrypted_content"):
                raise InvalidRequestError("encrypted reasoning cannot be tokenized", field)
            texts = _read_texts(item, "content" if item.get("content") else "summary", field)
            return {"role": "assistant", "reasoning": texts[0] if texts else ""}
        case {"role": "assistant"} if not is_harmony:
            texts = _read_texts(item, "content", field)
            return {"role": "assistant", "content": texts[0] if texts else ""}
        case {"type": str(type_)} if type_ != "message" and "role" not in item:
            raise parsing.build_type_error(item, field, "messages, reasoning and function tools")
    role = get_string(item, "role", field)
    return {"role": role, "content": wrap_images(item.get("content"), f"{field}.content")}


def _read_texts(item: Item, key: str, field: str) -> list[str]:
    if isinstance(content := item.get(key), str):
        return [content]
    parts = enumerate(check_objects(content or [], field := f"{field}.{key}"))
    return [get_string(part, "text", f"{field}[{index}]", "") for index, part in parts]


def _convert_call(item: Item, arguments: str, field: str) -> Message:
    prefix = f"{item['namespace']}__" if item.get("namespace") else ""
    function = {"name": prefix + get_string(item, "name", field), "arguments": arguments}
    call = {"id": item.get("call_id"), "function": function, "is_item": True, SOURCE: field}
    return {"role": "assistant", "tool_calls": [call]}


def _try_merge(turn: Message, message: Message) -> bool:
    """Merges an assistant's `message` into its `turn`, if it is a call or has a new field."""
    if turn["role"] != "assistant" or message["role"] != "assistant":
        return False
    if "tool_calls" in message:
        turn.setdefault("tool_calls", []).extend(message["tool_calls"])
    elif turn.keys() >= message.keys():
        return False
    else:
        turn |= message
    return True


def _convert_tools(tools: Any, tools_field: str, prefix: str, is_harmony: bool) -> Iterator[Item]:
    """Skips the tools that the engine itself would run. `prefix` is the enclosing namespace's."""
    for index, tool in enumerate(check_objects(tools, tools_field)):
        tool_type, field = tool.get("type"), f"{tools_field}[{index}]"
        if (is_harmony and tool_type not in _HARMONY_TOOLS) or tool_type == "tool_search":
            raise InvalidRequestError(f"{str(tool_type)[:40]} is not supported", f"{field}.type")
        if tool_type not in ("function", "custom", "namespace"):
            continue
        name = get_string(tool, "name", field)
        get_limiter().add_bytes(MESSAGE_BYTES + 4 * len(prefix))
        if tool_type != "namespace":
            function = _convert_custom_tool(tool) if tool_type == "custom" else tool
            yield {"function": function | {"name": prefix + name}, SOURCE: field}
        elif not prefix:
            yield from _convert_tools(tool.get("tools"), f"{field}.tools", f"{name}__", False)


def _convert_custom_tool(tool: Item) -> Item:
    description = tool.get("description")
    match tool.get("format"):
        case {"type": "grammar", "syntax": syntax, "definition": definition}:
            rule = f"The `input` argument must match this {syntax} grammar:\n{definition}"
            description = f"{description}\n\n{rule}" if description else rule
    return tool | {"description": description, "parameters": _CUSTOM_PARAMETERS}
