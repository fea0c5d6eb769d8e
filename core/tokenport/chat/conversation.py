"""A validated conversation in OpenAI's schema, to which every other API is converted first."""

from collections.abc import Mapping
from enum import StrEnum
from typing import Any, NamedTuple

from tokenport.chat.parsing import REASONING_FIELDS, Message, check_objects, read_variables
from tokenport.chat.sandbox.limiter import check_depth
from tokenport.errors import InvalidRequestError

_MEDIA_FIELDS = ("audio", "images")
_CHECKED_FIELDS = frozenset((*_MEDIA_FIELDS, *REASONING_FIELDS))


class Compatibility(StrEnum):
    """Whose preprocessing a conversation gets."""

    NATIVE = "Tokenport"
    VLLM = "vLLM"
    LLAMA_CPP = "llama.cpp"


class Conversation(NamedTuple):
    messages: list[Message]
    tools: list[dict[str, Any]] | None
    variables: dict[str, Any]
    add_generation_prompt: bool
    continue_final_message: bool
    compatibility: Compatibility = Compatibility.NATIVE
    request: Mapping[str, Any] = {}  # The body on an engine's route, for its other fields.
    fields: frozenset[str] = frozenset()  # Every key that a message had when it was received.
    image_count: int = 0  # As received; truncation may leave fewer.

    @property
    def is_native(self) -> bool:
        return self.compatibility is Compatibility.NATIVE


def read_conversation(
    messages: Any,
    tools: Any = None,
    chat_template_kwargs: Any = None,
    add_generation_prompt: Any = True,
    continue_final_message: Any = False,
    compatibility: Compatibility = Compatibility.NATIVE,
    request: Mapping[str, Any] = {},
) -> Conversation:
    """Checks types, counts and nesting depth. Content and tool calls are checked when read."""
    check_depth(check_objects(messages, "messages", may_be_empty=False), "messages")
    for index, message in enumerate(messages):
        if not isinstance(message.get("role"), str):
            raise InvalidRequestError("must be a string", f"messages[{index}].role")
    fields = frozenset().union(*messages)
    for field in fields & _CHECKED_FIELDS:
        if field != "thinking" or compatibility is Compatibility.NATIVE:  # vLLM ignores it.
            _check_field(messages, field)
    if tools is not None:
        check_depth(check_objects(tools, "tools"), "tools")
    opens = check_flag(add_generation_prompt, "add_generation_prompt")
    if (continues := check_flag(continue_final_message, "continue_final_message")) and opens:
        raise InvalidRequestError("needs add_generation_prompt=false", "continue_final_message")
    variables = read_variables(chat_template_kwargs)
    flags = opens, continues
    return Conversation(messages, tools, variables, *flags, compatibility, request, fields)


def check_flag(value: Any, field: str) -> bool:
    if not isinstance(value, bool):
        raise InvalidRequestError("must be true or false", field)
    return value


def _check_field(messages: list[Message], field: str) -> None:
    for index, message in enumerate(messages):
        if field in _MEDIA_FIELDS and message.get(field):
            reason = "is not supported; content takes text parts and image parts"
            raise InvalidRequestError(reason, f"messages[{index}].{field}")
        if field in REASONING_FIELDS and not isinstance(message.get(field), str | None):
            raise InvalidRequestError("must be a string", f"messages[{index}].{field}")
