"""The format of Mistral's own repositories, which `mistral-common` renders.

That library determines the texts and the control tokens, and Tokenport's kernels encode the texts.
For this its tokenizer's `encode` is replaced by `_record_text`, which returns a placeholder id.
"""

import json
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from tokenport.chat import parsing
from tokenport.chat.conversation import Conversation
from tokenport.chat.parsing import Message
from tokenport.chat.prompts import STANDALONE, Segment
from tokenport.chat.renderers.base import ANY_ARGUMENTS, Renderer, check_continuation
from tokenport.chat.sandbox.limiter import get_limiter
from tokenport.chat.sandbox.runtime import dump_json
from tokenport.engines.encoder import Encoder
from tokenport.errors import InvalidRequestError, LoadError, TokenportError
from tokenport.loading.model import Model, load_model
from tokenport.runtime.extras import require_extra
from tokenport.runtime.forks import lazy_property

_ID_LENGTH, _BYTE_TOKEN_COUNT = 9, 256
# The first version of the format that has each of these.
_CALL_IDS_VERSION, _TEXT_WITH_CALLS_VERSION, _THINKING_VERSION, _ANY_ID_VERSION = 3, 7, 13, 13
_MAX_UNPROFILED_SIZE = 1 << 15
_NAME_PATTERN, _ID_PATTERN = re.compile("[a-zA-Z0-9_-]{1,64}"), re.compile("[a-zA-Z0-9]{9}")
_recorded_texts: ContextVar[list[str]] = ContextVar("recorded_texts")


class MistralRenderer(Renderer):
    returns_segments, is_interruptible = True, False
    features = ("string", "parts", "thinking", "no_content", *ANY_ARGUMENTS)

    def __init__(self, model: Model, template_renderer: Renderer) -> None:
        self._file_name, self._content = model.info.mistral_file or ("", b"")
        self.is_selected_by_vllm = not model.info.lacks_mistral_weights

    @classmethod
    def matches(cls, model: Model) -> bool:
        return model.info.mistral_file is not None

    def load_encoder(self, encoder: Encoder) -> Encoder:
        """A `tokenizer.json` beside Mistral's file does not always give the same ids."""
        if encoder.model.info.tokenizer_file == self._file_name:
            return encoder
        with self._write_temporary_file(self._content) as file:
            return Encoder(load_model(file), encoder.resources.model_copy(update={"device": "cpu"}))

    def render(self, conversation: Conversation) -> list[Segment]:
        if isinstance(library := self._library, LoadError):
            raise type(library)(library.reason)
        check_continuation(conversation)
        from mistral_common.exceptions import MistralCommonException
        from mistral_common.protocol.instruct.request import ChatCompletionRequest

        vocabulary, limiter = library.instruct_tokenizer.tokenizer, get_limiter()
        version, is_native = int(vocabulary.version.value[1:]), conversation.is_native
        raw_messages = enumerate(limiter.iterate_with_deadline(conversation.messages))
        messages = [_convert_message(message, i, version, is_native) for i, message in raw_messages]
        tools = [_convert_tool(*pair) for pair in enumerate(parsing.read_tools(conversation.tools))]
        # The library accepts only a continued answer last, so a complete one is ended here.
        is_answered = messages[-1]["role"] == "assistant" and not conversation.add_generation_prompt
        builder = getattr(vocabulary, "model_settings_builder", None)
        settings = {"reasoning_effort": _read_effort(conversation, builder)} if builder else {}
        limiter.add_bytes(4 * (size := limiter.estimate_size([messages, tools])))
        context_token = _recorded_texts.set(texts := list[str]())
        # Only a profiler, which reads the clock at each call, can interrupt the library.
        if is_profiled := size > _MAX_UNPROFILED_SIZE and sys.getprofile() is None:
            sys.setprofile(lambda *_: limiter.check_deadline())
        try:
            request = ChatCompletionRequest.from_openai(messages, tools or None, **settings)
            if is_answered:
                request.messages[-1].prefix = True
            ids = library.encode_chat_completion(request).tokens
        except TokenportError:
            raise
        except (MistralCommonException, ValueError, AssertionError) as error:
            raise _convert_error(type(error).__name__, messages, version) from None
        finally:
            if is_profiled:
                sys.setprofile(None)
            _recorded_texts.reset(context_token)
        if is_answered and not conversation.continue_final_message:
            ids.append(vocabulary.eos_id)
        return [(texts[~n], STANDALONE) if n < 0 else (vocabulary.id_to_piece(n), n) for n in ids]

    @lazy_property
    def _library(self) -> Any:
        """The patched `MistralTokenizer`, or the `LoadError` that prevented loading it."""
        name, content = self._file_name, self._content
        try:
            with require_extra("chat", "Rendering a chat for this model"):
                from mistral_common.tokens.tokenizers.mistral import MistralTokenizer
            content = _strip_vocabulary(content) if name.endswith(".json") else content
            with self._write_temporary_file(content) as file:
                library = MistralTokenizer.from_file(file)
        except LoadError as error:
            return type(error)(error.reason)
        except Exception as error:
            return LoadError(f"mistral-common cannot read {name}, and may be too old: {error}")
        library.instruct_tokenizer.tokenizer.encode = _record_text
        library.instruct_tokenizer.decode = lambda *_, **__: ""
        # Releases differ on which role may follow which, but not on the ids.
        library._chat_completion_request_validator._validate_message_order = lambda _: None
        return library

    @contextmanager
    def _write_temporary_file(self, content: bytes) -> Iterator[Path]:
        with TemporaryDirectory() as directory:
            (file := Path(directory, Path(self._file_name).name)).write_bytes(content)
            yield file


def _strip_vocabulary(content: bytes) -> bytes:
    """Retains only the byte tokens, as the others take seconds and hundreds of MB to load."""
    tekken = json.loads(content)
    config, tekken["vocab"] = tekken["config"], tekken["vocab"][:_BYTE_TOKEN_COUNT]
    config["default_vocab_size"] = config["default_num_special_tokens"] + _BYTE_TOKEN_COUNT
    media_keys = ("image", "multimodal", "audio")
    return json.dumps({k: value for k, value in tekken.items() if k not in media_keys}).encode()


def _record_text(text: str, bos: bool, eos: bool) -> list[int]:
    """Returns one negative id, which is the complement of the text's index."""
    (texts := _recorded_texts.get()).append(text)
    return [-len(texts)]


def _read_effort(conversation: Conversation, builder: Any) -> Any:
    """For a model whose prompt has settings, which the library's `builder` describes."""
    if conversation.request.get("response_format") and getattr(builder, "json_schema", None):
        reason = "is part of this model's prompt, in a form that Tokenport does not render"
        raise InvalidRequestError(reason, "response_format")
    efforts = builder.reasoning_effort.values if builder.reasoning_effort else []
    if (effort := conversation.variables.get("reasoning_effort")) not in (None, *efforts):
        raise InvalidRequestError(f"this model accepts: {', '.join(efforts)}", "reasoning_effort")
    return effort


def _convert_message(raw_message: Message, index: int, version: int, is_native: bool) -> Message:
    """Retains only what every release of the library reads alike."""
    role, field = raw_message["role"], f"messages[{index}]"
    parts = [part[:2] for part in parsing.read_parts(raw_message.get("content"), index) if part[1]]
    if role == "assistant" and (reasoning := parsing.get_reasoning(raw_message)) is not None:
        parts.insert(0, ("thinking", reasoning))
    parts = [("thinking" if part_type == "thinking" else "text", text) for part_type, text in parts]
    has_thinking = version >= _THINKING_VERSION
    chunks = [{"type": key, key: text} for key, text in parts if key == "text" or has_thinking]
    content = chunks[0]["text"] if len(chunks) == 1 and "text" in chunks[0] else chunks or ""
    message: Message = {"role": "system" if role == "developer" else role, "content": content}
    if role == "tool":
        call_id, name = raw_message.get("tool_call_id"), raw_message.get("name")
        message["tool_call_id"] = _convert_id(call_id, version, is_native, f"{field}.tool_call_id")
        message["name"] = None if name is None else _check_name(name, field)
        if parts and parts[0][1][:256].lstrip()[:1] in "[{":  # The library parses a result.
            parsing.reserve_json("".join(text for _, text in parts))
        return message
    for call_index, (call, function) in enumerate(parsing.get_calls(raw_message, index)):
        call_field, arguments = f"{field}.tool_calls[{call_index}]", function.get("arguments")
        if (parsed := parsing.parse_arguments(arguments)) is not None or not is_native:
            arguments = parsed or {}
        converted = {"name": _check_name(function["name"], f"{call_field}.function")}
        converted["arguments"] = arguments if isinstance(arguments, str) else dump_json(arguments)
        call_id = _convert_id(call.get("id"), version, is_native, f"{call_field}.id")
        message.setdefault("tool_calls", []).append({"id": call_id, "function": converted})
    return message


def _convert_error(class_name: str, messages: list[Message], version: int) -> InvalidRequestError:
    """The library's own message names no field, and may quote the caller's text."""
    if class_name == "InvalidToolSchemaException":
        return InvalidRequestError("each function's parameters must be a JSON Schema", "tools")
    if class_name == "InvalidMessageStructureException":
        reason = "each tool call needs one result, and a generation prompt must follow a result"
        return InvalidRequestError(f"{reason} or a user message", "messages")
    for index, message in enumerate(messages):
        has_calls, field = "tool_calls" in message, f"messages[{index}].content"
        if message["role"] == "assistant" and not (message["content"] or has_calls):
            return InvalidRequestError("must not be empty without a tool call", field)
        if message["content"] and has_calls and version < _TEXT_WITH_CALLS_VERSION:
            return InvalidRequestError("must be empty beside a tool call for this model", field)
    return InvalidRequestError(f"mistral-common rejects them with {class_name}", "messages")


def _convert_id(call_id: Any, version: int, is_native: bool, field: str) -> str:
    """vLLM shortens every id. Natively it is shortened only where the format requires that."""
    short_id = call_id[-_ID_LENGTH:] if isinstance(call_id, str) else "null"
    if version >= _ANY_ID_VERSION and short_id in ("", "null"):
        raise InvalidRequestError("must be a non-empty string", field)
    if _CALL_IDS_VERSION <= version < _ANY_ID_VERSION and not _ID_PATTERN.fullmatch(short_id):
        raise InvalidRequestError(f"must end in {_ID_LENGTH} letters or digits", field)
    return str(call_id) if is_native and version >= _ANY_ID_VERSION else short_id


def _check_name(name: Any, field: str) -> str:
    if not (isinstance(name, str) and _NAME_PATTERN.fullmatch(name)):
        raise InvalidRequestError(f"must match {_NAME_PATTERN.pattern}", f"{field}.name")
    return name


def _convert_tool(index: int, function: parsing.Function) -> dict[str, Any]:
    name = _check_name(function["name"], f"tools[{index}].function")
    description, parameters = function.get("description") or "", function.get("parameters") or {}
    return {"function": {"name": name, "description": description, "parameters": parameters}}
