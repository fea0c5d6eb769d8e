"""Renders by a model's Jinja template, and detects the features that the template supports."""

from collections.abc import Mapping
from contextlib import suppress
from copy import copy
from functools import lru_cache
from typing import Any

import jinja2

from tokenport.chat.conversation import Conversation
from tokenport.chat.normalization import CALLER, normalize_conversation
from tokenport.chat.parsing import SYSTEM_ROLES, Message
from tokenport.chat.renderers.base import PROBE_CALL_ID, PROBE_SECONDS, Renderer
from tokenport.chat.sandbox.environment import CompiledTemplate
from tokenport.chat.sandbox.limiter import RenderLimiter, get_limiter
from tokenport.errors import InvalidRequestError, LoadError, TokenportError
from tokenport.runtime.forks import lazy_property

# Appended to a message that is to be continued. Its last space shows whether the template trims.
_END_MARKER = "TOKENPORT_CONTINUES_HERE "
_PART_FEATURES = ("parts", "thinking", "tool_reference")
_PROBE_FUNCTION = {"name": "timetable", "description": "", "parameters": {"properties": {}}}
PROBE_TOOLS = {"default": None, "tool_use": [{"type": "function", "function": _PROBE_FUNCTION}]}
_TEXT = "Which ferry"  # A probe passes if this text is in its prompt.
_TEXT_PART, _OTHER_PART = {"type": "text", "text": _TEXT}, {"type": "text", "text": "Hello"}
_PROBE_PARTS = {
    "parts": [_OTHER_PART, _TEXT_PART, _OTHER_PART],
    "thinking": [{"type": "thinking", "thinking": _TEXT}, _OTHER_PART],
}


class ProbedTemplate(CompiledTemplate):
    """`supports` tests a feature by rendering short conversations, when it is first asked."""

    def __init__(self, name: str, source: str, special_tokens: Mapping[str, str]) -> None:
        super().__init__(source)
        self._defaults = {"documents": None, **special_tokens}
        self._probe_tools = PROBE_TOOLS[name]
        self.supports = lru_cache(256)(self._test_feature)
        self.supports_in_vllm = lru_cache(256)(self._test_vllm_feature)

    def render(self, conversation: Conversation) -> str:
        variables, messages = self._defaults | conversation.variables, conversation.messages
        variables["messages"], variables["tools"] = messages, conversation.tools
        variables["add_generation_prompt"] = conversation.add_generation_prompt
        if not conversation.continue_final_message:
            return self.run(variables)
        variables["messages"] = [*messages[:-1], _append_end_marker(messages[-1])]
        return _truncate_at_end_marker(self.run(variables))

    def _test_vllm_feature(self, role: str, feature: str) -> bool:
        if feature.endswith("role"):
            return role != "developer" or self.has_developer_role
        return feature == ("parts" if self.reads_parts else "string")

    def _test_feature(self, role: str, feature: str) -> bool:
        get_limiter().check_deadline()
        match feature:
            case "flat_calls":
                return True
            case "tool_reference":
                return feature in self.source
            case "role" if role in ("user", "assistant", CALLER):
                return role != CALLER
            case "role" | "later_role":
                fields = {"content": self._make_content(_TEXT)}
                if _TEXT in (prompts := self._probe_role(role, fields, feature == "later_role")):
                    return True
                if not self._prints_text("user", fields):  # No probe can succeed.
                    return role != "developer" or self.has_developer_role
                is_known = role in ("system", "tool") or role in self.source
                return not prompts and is_known and role != "developer"  # It raises its own error.
            case "string":
                has_parts = self.reads_parts and self._prints_text(role, {"content": [_TEXT_PART]})
                return not has_parts or self._prints_text(role, {"content": _TEXT})
            case "parts" if not self._probe_role("user", {"content": self._make_content("")}):
                return self.reads_parts
            case "parts" | "thinking":
                prompts = self._probe_role(role, {"content": _PROBE_PARTS[feature]})
                return _TEXT in prompts and "{'type': '" not in prompts
            case "object":
                return self._prints_text(role, {"content": {"to": _TEXT}})
            case "no_content":
                return bool(self._probe_role(role, {}))
            case "empty_calls":
                fields = {"content": self._make_content(_TEXT), "tool_calls": []}
                return self._prints_text(role, fields)
            case "object_arguments" | "string_arguments" | "unparsed_arguments":
                return self._test_arguments(feature)
        # Templates mention `text` for parts, so only a render shows that it replaces `content`.
        name = feature.removeprefix(".")
        is_structured = name.endswith(("_call", "_calls", "_responses")) and name in self.source
        return is_structured or self._prints_text(role, {name: _TEXT})

    def _test_arguments(self, feature: str) -> bool:
        """A string is supported if it gives the same prompt as the object, or only it works."""
        as_object = self._probe_role(CALLER, self._make_caller({"to": _TEXT}))
        as_string = self._probe_role(CALLER, self._make_caller(f'{{"to": "{_TEXT}"}}'))
        renders_object = _TEXT in as_object and repr({"to": _TEXT}) not in as_object
        if feature == "unparsed_arguments":
            return bool(as_string) or not as_object
        requires_string = _TEXT in as_string and not renders_object
        if feature == "object_arguments":
            return not requires_string
        return requires_string or (renders_object and as_string == as_object)

    def _prints_text(self, role: str, fields: Message) -> bool:
        return _TEXT in self._probe_role(role, fields)

    def _make_content(self, text: str) -> Any:
        return text if self.supports("user", "string") else [{"type": "text", "text": text}]

    def _make_caller(self, arguments: Any) -> Message:
        function = {"name": "timetable", "arguments": arguments}
        calls = [{"id": PROBE_CALL_ID, "type": "function", "function": function}]
        return {"role": "assistant", "content": self._make_content(""), "tool_calls": calls}

    def _probe_role(self, role: str, fields: Message, is_later: bool = False) -> str:
        """Joins the prompts with a message of `role` at its usual indexes. Empty if all raise."""
        message = {"role": role, **fields}
        if role == "user":
            return self._render_probes([message])
        user = {"role": "user", "content": self._make_content("Hello")}
        callers = [self._make_caller({}), self._make_caller("{}")]
        if role == CALLER:
            calls = [{"tool_calls": caller["tool_calls"], **message} for caller in callers]
            return self._render_probes(*([user, call | {"role": "assistant"}] for call in calls))
        if role == "assistant":
            return self._render_probes([user, message])
        if is_later:
            return self._render_probes([user, user | {"role": "assistant"}, message, user])
        if role in SYSTEM_ROLES:
            return self._render_probes([message, user])
        results = [[user, caller, message | {"tool_call_id": PROBE_CALL_ID}] for caller in callers]
        others = [] if role == "tool" else [[message, user], [user, message]]
        return self._render_probes(*results, *others)

    def _render_probes(self, *conversations: list[Message]) -> str:
        text = ""
        for messages in conversations:
            with suppress(InvalidRequestError), RenderLimiter(PROBE_SECONDS):
                text += self.render(Conversation(messages, self._probe_tools, {}, False, False))
                text += "\n"
        return text


class JinjaRenderer(Renderer):
    """Templates are compiled when first needed, so an invalid one fails only conversations."""

    def __init__(self, sources: Mapping[str, str], special_tokens: Mapping[str, str], option: str):
        self._sources, self._special_tokens, self.template_option = sources, special_tokens, option

    def normalize(self, conversation: Conversation) -> Conversation:
        template = self.get_template(conversation.tools is not None)
        supports = template.supports if conversation.is_native else template.supports_in_vllm
        return normalize_conversation(conversation, supports)

    def render(self, conversation: Conversation) -> str:
        return self.get_template(conversation.tools is not None).render(conversation)

    def accepts_later_system_messages(self) -> bool:
        """vLLM tests this in plain Jinja, which lacks the tokens and `transformers`' additions."""
        undefined = (*self._special_tokens, "strftime_now", "raise_exception")
        variables: dict[str, Any] = dict.fromkeys(undefined, jinja2.Undefined())
        variables["messages"] = [{"role": role, "content": "t"} for role in ("system", "user") * 2]
        with suppress(TokenportError), RenderLimiter(PROBE_SECONDS):
            templates = [self.get_template(has_tools) for has_tools in (False, True)]
            for template in templates:
                template.run(variables | {"add_generation_prompt": False})
            return not any(template.has_generation_blocks for template in templates)
        return False

    def get_template(self, has_tools: bool) -> ProbedTemplate:
        names = self._sources
        name = "tool_use" if has_tools and "tool_use" in names else "default"
        if isinstance(template := self.templates.get(name), ProbedTemplate):
            return template
        missing = f"default chat template, only {', '.join(names)}" if names else "chat template"
        reason = f"this model has no {missing}; send texts, or use {self.template_option}"
        if template:
            reason = f"this model's template does not compile: {template.reason}"
        raise InvalidRequestError(reason, "messages")

    @lazy_property
    def templates(self) -> dict[str, ProbedTemplate | LoadError]:
        templates: dict[str, ProbedTemplate | LoadError] = {}
        for name in self._sources.keys() & PROBE_TOOLS:
            try:
                templates[name] = ProbedTemplate(name, self._sources[name], self._special_tokens)
            except LoadError as error:
                templates[name] = LoadError(error.reason)  # Without the traceback's frames.
        return templates


class TransformersRenderer(JinjaRenderer):
    """Converts only content parts, so that every other feature is rendered as by `transformers`."""

    def normalize(self, conversation: Conversation) -> Conversation:
        supports = self.get_template(conversation.tools is not None).supports
        return normalize_conversation(
            conversation,
            lambda role, feature: feature not in _PART_FEATURES or supports(role, feature),
        )


def _append_end_marker(message: Message) -> Message:
    content, join = copy(message.get("content", "")), get_limiter().join_strings
    if isinstance(content, str):
        return message | {"content": join((content, _END_MARKER))}
    for index in reversed(range(len(content) if isinstance(content, list) else 0)):
        if "text" in (part := content[index]):
            content[index] = part | {"text": join((part["text"], _END_MARKER))}
            return message | {"content": content}
    raise InvalidRequestError("the final message has no text", "continue_final_message")


def _truncate_at_end_marker(prompt: str) -> str:
    if (end := prompt.rfind(_END_MARKER.rstrip())) < 0:
        raise InvalidRequestError("the template drops the final message", "continue_final_message")
    is_trimmed = not prompt.startswith(_END_MARKER, end)
    return get_limiter().track_value(prompt[:end].rstrip() if is_trimmed else prompt[:end])
