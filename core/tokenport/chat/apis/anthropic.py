"""Converts a request to Anthropic's messages API into a chat completion request, as vLLM does."""

import json
from collections.abc import Mapping
from typing import Any

from tokenport.chat import parsing
from tokenport.chat.apis.openai import SOURCE, get_string
from tokenport.chat.parsing import BILLING_HEADER, MESSAGE_BYTES, ImagePart, Message, check_objects
from tokenport.chat.sandbox.limiter import get_limiter
from tokenport.errors import InvalidRequestError

Block = dict[str, Any]
Tool = dict[str, Any]

FIELD_NAMES = {"function": "", "response_format": "output_config.format"}
FIELD_NAMES |= {"tool_call_id": ".tool_use_id", "reasoning_effort": "output_config.effort"}


def to_chat_request(request: Mapping[str, Any], merges_system: bool, min_effort: str) -> Any:
    """`merges_system` moves later system messages into the first, for templates that need it.

    `min_effort` is the reasoning effort for disabled thinking. Requires an active `RenderLimiter`.
    """
    system = _read_system_text(request.get("system") or "", "system", is_inline=False)
    raw_tools = check_objects(request.get("tools") or [], "tools")
    tools = [_convert_tool(tool, f"tools[{index}]") for index, tool in enumerate(raw_tools)]
    messages: list[Message] = []
    system_blocks, system_texts = [], [system]
    for index, message in enumerate(check_objects(request.get("messages"), "messages", False)):
        get_limiter().add_bytes(MESSAGE_BYTES)
        role, content, field = message.get("role"), message.get("content"), f"messages[{index}]"
        if role not in ("user", "assistant", "system"):
            raise InvalidRequestError("must be user, assistant or system", f"{field}.role")
        converted, field = {"role": role, SOURCE: field}, f"{field}.content"
        if role == "system":
            if (text := _read_system_text(content, field, is_inline=True)) and merges_system:
                system_texts.append(text)
            elif text:
                messages.append(converted | {"content": text})
            if isinstance(content, list):
                system_blocks += [(block, f"{field}[{i}]") for i, block in enumerate(content)]
        elif isinstance(content, str):
            messages.append(converted | {"content": content})
        else:
            messages += _convert_blocks(converted, check_objects(content, field), field)
    if system := "".join(system_texts):
        messages.insert(0, {"role": "system", "content": system, SOURCE: "system"})
    output = config if isinstance(config := request.get("output_config"), dict) else {}
    thinking = config.get("type") if isinstance(config := request.get("thinking"), dict) else None
    is_disabled = thinking in ("disabled", "between_tools")
    return {
        "messages": messages,
        "tools": _apply_tool_changes(tools, system_blocks),
        "chat_template_kwargs": request.get("chat_template_kwargs"),
        "reasoning_effort": min_effort if is_disabled else output.get("effort"),
        "response_format": output.get("format"),
    }


def _read_system_text(content: Any, field: str, is_inline: bool) -> str:
    if isinstance(content, str):
        return "" if is_inline and content.startswith(BILLING_HEADER) else content
    blocks = {f"{field}[{i}]": block for i, block in enumerate(check_objects(content, field))}
    texts = (get_string(b, "text", key, "") for key, b in blocks.items() if b.get("type") == "text")
    return "".join(text for text in texts if not text.startswith(BILLING_HEADER))


def _convert_blocks(message: Message, blocks: list[Block], content_field: str) -> list[Message]:
    """Adds `blocks` to `message`. Each tool result becomes a separate message, before it."""
    parts: list[str | ImagePart] = []
    results, calls, reasoning = [], [], []
    for index, block in enumerate(blocks):
        get_limiter().add_bytes(MESSAGE_BYTES)
        field = f"{content_field}[{index}]"
        match block.get("type"):
            case "text":
                parts += filter(None, [get_string(block, "text", field, "")])
            case "image":
                parts.append(ImagePart(block, field))
            case "thinking":
                reasoning.append(get_string(block, "thinking", field, ""))
            case "tool_use":
                arguments = get_limiter().track_value(json.dumps(block.get("input") or {}))
                function = {"name": get_string(block, "name", field, ""), "arguments": arguments}
                call_id = get_string(block, "id", field, "")
                calls.append({"id": call_id, "function": function, SOURCE: field})
            case "tool_result" if message["role"] == "user":
                results += _convert_result(block, field)
            case "tool_result":
                parts.append(f"Tool result: {block.get('content') or ''}")
            case block_type if block_type not in ("redacted_thinking", "tool_reference"):
                raise parsing.build_type_error(block, field, "text, images, thinking and tool use")
    if parts:
        content = [{"type": "text", "text": p} if isinstance(p, str) else p for p in parts]
        message["content"] = parts[0] if len(parts) == 1 and isinstance(parts[0], str) else content
    if calls:
        message["tool_calls"] = calls
    if reasoning:
        message["reasoning"] = "".join(reasoning)
    return [*results, message] if parts or message["role"] != "user" else results


def _convert_result(block: Block, source: str) -> list[Message]:
    """Like vLLM, skips unknown blocks such as documents, and moves images to a user message."""
    images, field, call_id = [], f"{source}.content", block.get("tool_use_id") or ""
    if not isinstance(content := block.get("content") or "", str):
        texts, parts = [], []
        for index, part in enumerate(check_objects(content, field, may_be_empty=False)):
            part_type, name = part.get("type"), part.get("tool_name") or part.get("name")
            if part_type == "text":
                texts.append(get_string(part, "text", f"{field}[{index}]", ""))
            elif part_type == "image":
                images.append(ImagePart(part, f"{field}[{index}]"))
            elif part_type == "tool_reference" and name:
                parts.append({"type": "tool_reference", "name": name})
        content = "\n".join(texts)
        if parts:
            content = [*parts, {"type": "text", "text": content}] if content else parts
    result = {"role": "tool", "tool_call_id": call_id, "content": content, SOURCE: source}
    return [result, {"role": "user", "content": images}] if images else [result]


def _convert_tool(tool: Any, field: str) -> Tool:
    match tool:
        case {"name": str(name), "input_schema": dict(schema)}:
            retained = {key: tool.get(key) for key in ("description", "strict", "defer_loading")}
            parameters = schema if "type" in schema else schema | {"type": "object"}
            return {"function": {"name": name, "parameters": parameters, **retained}, SOURCE: field}
        case {"type": str(type_)} if type_ != "custom":
            raise parsing.build_type_error(tool, field, "tools with a name and an input_schema")
    raise InvalidRequestError("needs a string as its name and an object as its input_schema", field)


def _apply_tool_changes(tools: list[Tool], blocks: list[tuple[Block, str]]) -> list[Tool]:
    """Applies the additions and removals in `blocks`, each of which is paired with its field."""
    changes = [pair for pair in blocks if pair[0].get("type") in ("tool_addition", "tool_removal")]
    if not changes:
        return tools
    by_name, is_removed = {tool["function"]["name"]: tool for tool in tools}, {}
    for block, field in changes:
        removes = block["type"] == "tool_removal"
        match block.get("tool"):
            case {"definition": definition} if not removes:
                tool = _convert_tool(definition, f"{field}.tool.definition")
                by_name[name := tool["function"]["name"]] = tool
            case {"name": str(name)} if name in by_name:
                if not removes:
                    by_name[name]["function"]["defer_loading"] = None
            case _:
                raise InvalidRequestError(f"{block['type']} must name a declared tool", field)
        is_removed[name] = removes
    return [tool for name, tool in by_name.items() if not is_removed.get(name)]
