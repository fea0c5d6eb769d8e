"""Reads a request to OpenAI's chat completions API as vLLM does."""

import re
from collections.abc import Mapping
from typing import Any

from tokenport.chat.conversation import Compatibility, Conversation, read_conversation
from tokenport.chat.parsing import Function, check_objects, get_images, read_functions
from tokenport.errors import InvalidRequestError, TokenportError

SOURCE: Any = object()  # In a converted message, call or tool: the key of the caller's field.

# These fields of a request take precedence over template variables of the same name.
_FLAG_FIELDS = ("add_generation_prompt", "continue_final_message")
_VARIABLE_FIELDS = frozenset(("chat_template_kwargs", "documents", "reasoning_effort"))


def read_request(request: Mapping[str, Any], compatibility: Compatibility) -> Conversation:
    """Reads the fields that determine the prompt, and ignores all others."""
    if request.get("chat_template") is not None:
        raise InvalidRequestError("a request cannot supply a template", "chat_template")
    if (tools := request.get("tools")) is not None:
        tools = [_select_tool_fields(*pair) for pair in read_functions(tools, "tools")] or None
    variables = {} if _VARIABLE_FIELDS.isdisjoint(request) else _collect_variables(request)
    opens, continues = request.get("add_generation_prompt"), request.get("continue_final_message")
    flags = not continues if opens is None else opens, False if continues is None else continues
    messages = request.get("messages")
    return read_conversation(messages, tools, variables, *flags, compatibility, request)


def get_string(item: dict[str, Any], key: str, field: str, default: str | None = None) -> str:
    if not isinstance(value := default if item.get(key) is None else item[key], str):
        raise InvalidRequestError("must be a string", f"{field}.{key}")
    return value


def rename_field(error: TokenportError, request: Any, names: dict[str, str]) -> TokenportError:
    """Maps `error.field` from the converted `request` to the original, where keys have `names`."""
    if not error.field or error.field in (image.field for image in get_images(request["messages"])):
        return error  # An image already has the caller's field.
    node, path = request, ""
    for key in re.findall(r"\w+", error.field):
        if isinstance(node, list):
            node, path = node[int(key)], f"{path}[{key}]"
        else:
            path += names.get(f"{node.get('role')}.{key}", names.get(key, f".{key}"))
            node = node.get(key)
        path = node.get(SOURCE, path) if isinstance(node, dict) else path
    return type(error)(error.reason, path.removeprefix("."))


def _collect_variables(request: Mapping[str, Any]) -> dict[str, Any]:
    if not isinstance(provided := request.get("chat_template_kwargs") or {}, dict):
        raise InvalidRequestError("must be an object", "chat_template_kwargs")
    variables = {name: value for name, value in provided.items() if name not in _FLAG_FIELDS}
    if (documents := request.get("documents")) is not None:
        variables["documents"] = check_objects(documents, "documents")
    if (effort := request.get("reasoning_effort")) is not None:
        if not isinstance(effort, str):
            raise InvalidRequestError("must be a string", "reasoning_effort")
        variables["reasoning_effort"] = effort
        variables.setdefault("enable_thinking", effort != "none")
    return {name: value for name, value in variables.items() if value not in (None, "auto")}


def _select_tool_fields(raw_tool: dict[str, Any], function: Function) -> dict[str, Any]:
    """The order of keys matters, since templates print tools as JSON."""
    retained = {key: function.get(key) for key in ("name", "description", "parameters")}
    tool = {"type": "function", "function": retained}
    if function.get("strict") is not None:
        retained["strict"] = function["strict"]
    if raw_tool.get("defer_loading") is not None:
        tool["defer_loading"] = retained["defer_loading"] = raw_tool["defer_loading"]
    if function.get("defer_loading") is not None:
        retained["defer_loading"] = function["defer_loading"]
    return tool
