"""Reads and validates the values in a request: variables, content parts, tools and tool calls.

`join_texts`, `get_calls`, `parse_arguments` and `reserve_json` require an active `RenderLimiter`.
"""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NoReturn

import orjson

from tokenport.chat.sandbox.limiter import MAX_DEPTH, build_depth_error, check_depth, get_limiter
from tokenport.errors import InvalidRequestError, InvalidTextError, LimitError

Message = dict[str, Any]
Function = dict[str, Any]

MAX_MESSAGES = 16_384
MAX_JSON_VALUES = 1 << 18
MESSAGE_BYTES = 1000  # For the shallow copies of one message.
SYSTEM_ROLES, TOOL_ROLES = ("system", "developer"), ("tool", "ipython")
REASONING_FIELDS = ("reasoning_content", "thinking", "reasoning")  # In `transformers`' precedence.
BILLING_HEADER = "x-anthropic-billing-header"
"""Claude Code begins its system prompt with this line, which would defeat an engine's cache."""

_IMAGE_TYPES = ("image", "image_url", "input_image")
TEMPLATE_IMAGE = {"type": "image"}  # What a template gets for an image.
_RESERVED_VARIABLES = {"messages", "tools", "add_generation_prompt", "continue_final_message"}
_TEXT_KEYS = dict.fromkeys(("text", "input_text", "output_text"), "text")
_TEXT_KEYS |= {"refusal": "refusal", "thinking": "thinking", "tool_reference": "name"}
_TOOL_FIELDS = {"description": (str, "a string"), "parameters": (dict, "an object")}
_JSON_VALUE_BYTES, _JSON_BYTES_PER_CHARACTER = 120, 24
_SURROGATE = re.compile(r"\\u[dD]")
_LONG_NUMBER, _TO_ZEROS = b"0" * 19, bytes.maketrans(b"123456789", b"0" * 9)


@dataclass
class ImagePart:
    """An image in a message's content. `read_images` sets the attributes that have defaults."""

    raw: dict[str, Any]
    field: str  # Where the caller sent it, before any conversion.
    marker_id: int = -1
    ids: Any = None  # The tokens that replace its marker.
    placeholder: str = ""  # What vLLM writes for it, if a template takes only strings.
    hash: str = ""


def wrap_images(content: Any, field: str) -> Any:
    """Returns a copy of `content` with an `ImagePart` for each image."""
    if not isinstance(content, list) or len(content) > MAX_MESSAGES:
        return content
    flags = (isinstance(part, dict) and part.get("type") in _IMAGE_TYPES for part in content)
    return [ImagePart(p, f"{field}[{i}]") if next(flags) else p for i, p in enumerate(content)]


def get_images(messages: list[Message]) -> list[ImagePart]:
    contents = (m["content"] for m in messages if isinstance(m.get("content"), list))
    return [part for content in contents for part in content if type(part) is ImagePart]


def read_variables(value: Any) -> dict[str, Any]:
    if value is None or value == {}:
        return {}
    if not isinstance(value, Mapping) or not all(isinstance(name, str) for name in value):
        raise InvalidRequestError("must be an object", "chat_template_kwargs")
    if "chat_template" in value:
        raise InvalidRequestError("a request cannot supply a template", "chat_template")
    if names := _RESERVED_VARIABLES.intersection(value):
        raise InvalidRequestError(f"{min(names)} must be a top-level field", "chat_template_kwargs")
    check_depth(variables := dict(value), "chat_template_kwargs")
    return variables


def check_objects(value: Any, field: str, may_be_empty: bool = True) -> list[dict[str, Any]]:
    """Returns `value` if it is a list of at most `MAX_MESSAGES` objects."""
    if not isinstance(value, list) or not (value or may_be_empty):
        reason = f"must be a {'' if may_be_empty else 'non-empty '}list of objects"
        raise InvalidRequestError(reason, field)
    if len(value) > MAX_MESSAGES:
        raise LimitError(f"{len(value)} entries are over the limit of {MAX_MESSAGES}", field)
    for index, entry in enumerate(value):
        if not isinstance(entry, dict):
            raise InvalidRequestError("must be an object", f"{field}[{index}]")
    return value


def read_parts(content: Any, index: int) -> list[tuple[str, str, Any]]:
    """Returns the type, the text and the raw object of each part of message `index`.

    Rejects a part that is neither text nor an `ImagePart`, since its tokens would not be counted.
    """
    if isinstance(content, str):
        return [("text", content, None)]
    if content is None:
        return []
    field = f"messages[{index}].content"
    if not isinstance(content, list):
        raise InvalidRequestError("must be a string or a list of parts", field)
    if len(content) > MAX_MESSAGES:
        raise LimitError(f"{len(content)} parts are over the limit of {MAX_MESSAGES}", field)
    parts: list[tuple[str, str, Any]] = []
    for part_index, part in enumerate(content):
        match part:
            case str():
                parts.append(("text", part, None))
            case {"type": str(type_)} if isinstance(text := part.get(_TEXT_KEYS.get(type_)), str):
                parts.append((type_, text, part))
            case {"type": "text" | "refusal" as type_} if part.get(type_) is None:
                pass
            case _ if type(part) is ImagePart or part is TEMPLATE_IMAGE:
                parts.append(("image", getattr(part, "placeholder", ""), TEMPLATE_IMAGE))
            case {"type": str(type_)} if key := _TEXT_KEYS.get(type_):
                raise InvalidRequestError("must be a string", f"{field}[{part_index}].{key}")
            case _:
                raise build_type_error(part, f"{field}[{part_index}]", "text, and a VLM's images")
    return parts


def build_type_error(item: Any, field: str, supported: str) -> InvalidRequestError:
    """For a part, block, item or tool whose `type` is missing or is not among `supported`."""
    if not isinstance(name := item.get("type") if isinstance(item, dict) else None, str):
        return InvalidRequestError("must be an object with a string as its type", field)
    reason = f"{name[:40]!r} is not supported here, only {supported}"
    if name in ("tool_use", "tool_result"):
        reason += "; it is for Anthropic's /v1/messages routes, and a chat message has tool_calls"
    return InvalidRequestError(reason, f"{field}.type")


def join_texts(texts: list[str], separator: str = "\n") -> str:
    if len(texts) == 1:
        return texts[0]
    return get_limiter().join_strings([piece for text in texts for piece in (separator, text)][1:])


def get_reasoning(message: Message) -> str | None:
    """Uses vLLM's precedence, in which `thinking` is ignored."""
    reasoning: str | None = message.get("reasoning")
    return message.get("reasoning_content") if reasoning is None else reasoning


def read_functions(tools_or_calls: Any, field: str) -> list[tuple[dict[str, Any], Function]]:
    """Pairs each tool or call with its `function`."""
    pairs: list[tuple[dict[str, Any], Function]] = []
    if type(tools_or_calls) is not list or len(tools_or_calls) > MAX_MESSAGES:
        check_objects(tools_or_calls, field)
    for entry in tools_or_calls:
        function = isinstance(entry, dict) and entry.get("function")
        if not (isinstance(function, dict) and isinstance(function.get("name"), str)):
            reject_function(tools_or_calls, len(pairs), field)
        pairs.append((entry, function))
    return pairs


def reject_function(tools_or_calls: Any, index: int, field: str) -> NoReturn:
    """Raises the error for entry `index`, which has no `function` with a name."""
    entry, field = check_objects(tools_or_calls, field)[index], f"{field}[{index}]"
    if entry.get("type") not in (None, "function") and "name" not in entry:
        raise build_type_error(entry, field, "functions")
    raise InvalidRequestError("must be an object with a name", f"{field}.function")


def get_calls(message: Message, index: int) -> list[tuple[dict[str, Any], Function]]:
    if not (calls := message.get("tool_calls")):
        return []
    get_limiter().check_deadline()
    return read_functions(calls, f"messages[{index}].tool_calls")


def read_tools(tools: Any) -> list[Function]:
    """Returns each tool's function, for a renderer that interprets its fields."""
    functions = [function for _, function in read_functions(tools or [], "tools")]
    for index, function in enumerate(functions):
        for key, (cls, expected) in _TOOL_FIELDS.items():
            if function.get(key) and not isinstance(function[key], cls):
                raise InvalidRequestError(f"must be {expected}", f"tools[{index}].function.{key}")
    return functions


def parse_arguments(arguments: Any) -> dict[str, Any] | None:
    """Returns None unless `arguments` is an object, or a string with a JSON object."""
    if not isinstance(arguments, str):
        return arguments if isinstance(arguments, dict) else None
    if is_short := len(arguments) < 2 * MAX_DEPTH:  # It cannot be nested too deeply.
        get_limiter().add_bytes(_JSON_BYTES_PER_CHARACTER * len(arguments))
    else:
        reserve_json(arguments)
    try:
        parsed = _parse_json(arguments)
    except UnicodeEncodeError:
        reason = "a tool call's arguments contain a lone surrogate, which is not Unicode text"
        raise InvalidTextError(reason, "messages") from None
    except RecursionError:
        raise build_depth_error("messages") from None
    except ValueError:
        return None
    if not is_short:
        check_depth([parsed], "messages")
    return parsed if type(parsed) is dict else None


def reserve_json(text: str) -> None:
    """Reserves memory to parse `text`. Its values are limited, because parsing holds the GIL."""
    get_limiter().check_deadline()
    if (count := sum(map(text.count, ",[{"))) > MAX_JSON_VALUES:
        reason = f"JSON in a message has {count} values, over the limit of {MAX_JSON_VALUES}"
        raise LimitError(reason, "messages")
    get_limiter().add_bytes(4 * len(text) + _JSON_VALUE_BYTES * count)


def _parse_json(text: str) -> Any:
    """orjson is several times faster, but it rounds integers past 64 bits and rejects NaN."""
    if len(text) <= MAX_JSON_VALUES and text.encode().translate(_TO_ZEROS).find(_LONG_NUMBER) < 0:
        try:
            return orjson.loads(text)
        except orjson.JSONDecodeError:
            pass
    parsed = json.loads(text)
    if _SURROGATE.search(text):
        json.dumps(parsed, ensure_ascii=False).encode()  # Raises for a lone surrogate.
    return parsed
