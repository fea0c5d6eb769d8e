"""The path from a request to ids, which is the same for every API and every renderer.

1. `read_conversation` validates the request, after `apis` has converted it; then `read_images`.
2. `render_prompt` normalizes the messages, escapes injected special tokens, and renders.
3. `ChatCall` encodes or counts the prompts.
"""

from collections.abc import Iterable, Mapping
from contextlib import suppress
from functools import partial
from time import thread_time
from typing import Any, Literal

from tokenport.chat.apis import anthropic, openai, responses
from tokenport.chat.batches import read_conversations, read_row_values
from tokenport.chat.conversation import Compatibility, Conversation, check_flag, read_conversation
from tokenport.chat.escaping import SpecialTokenEscaper
from tokenport.chat.images.layout import ImagePrompt
from tokenport.chat.images.reader import read_images
from tokenport.chat.parsing import MESSAGE_BYTES, Message, get_images, read_variables
from tokenport.chat.prompts import (
    ChatCall,
    Prompt,
    PromptEncoder,
    TurnSpans,
    estimate_prompt_bytes,
    join_prompt,
)
from tokenport.chat.renderers import registry
from tokenport.chat.renderers.base import PROBE_SECONDS, Renderer
from tokenport.chat.renderers.jinja import PROBE_TOOLS, TransformersRenderer
from tokenport.chat.sandbox.limiter import MAX_SECONDS, UNRESERVED_BYTES, RenderLimiter
from tokenport.chat.truncation import remove_messages, truncate_conversation
from tokenport.chat.turns import PREFIX_FIELD, RenderFunction, TurnFormat, render_generation_blocks
from tokenport.engines.encoder import Encoder
from tokenport.errors import InvalidRequestError, LoadError, TokenportError
from tokenport.runtime.forks import lazy_property
from tokenport.runtime.supervision import reserve_memory

ChatApi = Literal["chat", "anthropic", "responses"]

_READ_OPTIONS = ("chat_template_kwargs", "add_generation_prompt", "continue_final_message")
_FLAGS = [("split_special_tokens", True)]  # The names and defaults of options.
_FLAGS += [("return_assistant_tokens_mask", False), ("drop_tool_calls", False)]
_MAX_VARIABLE_LENGTH, _MAX_TURN_FORMATS = 64, 32
_SECONDS_PER_MESSAGE, _SECONDS_PER_IMAGE = 25e-6, 5e-3  # Are added to a batch's time limit.
_PROMPT_OPTIONS = {"add_special_tokens": False, "split_special_tokens": False}


def render_prompt(
    renderer: Renderer,
    conversation: Conversation,
    seconds: float,
    escaper: SpecialTokenEscaper | None,
) -> Prompt:
    """Takes at most `seconds` of CPU time. With an `escaper`, injected special tokens stay text."""
    mark = None
    with RenderLimiter(seconds) as limiter:
        limiter.add_bytes(MESSAGE_BYTES * len(conversation.messages))
        conversation = renderer.normalize(conversation)
        if escaper:  # After normalization, which parses the escapes in JSON arguments.
            conversation, mark = escaper.insert_marks(conversation)
        prompt = renderer.render(conversation)
    return escaper.remove_marks(str(prompt), mark) if escaper and mark else prompt


class Chat:
    """Renders one model's conversations. Thread-safe.

    `template` is Jinja source, or the name of one of the model's templates, and replaces the
    model's own format. `defaults` are template variables that a request can override.
    `template_option` is how the caller's users supply a template, for error messages.
    """

    def __init__(
        self,
        encoder: Encoder,
        template: str | None = None,
        defaults: Mapping[str, Any] | None = None,
        template_option: str = "a chat_template.jinja in the model's directory",
        engine_model_name: str = "",
    ) -> None:
        self._hash_name = engine_model_name or encoder.model.info.source
        self._encoder, self._defaults, model = encoder, read_variables(defaults), encoder.model
        sources = model.info.chat_templates
        if template is not None:
            sources = {"default": sources.get(template, template)}
        self._jinja = jinja = registry.create_jinja_renderer(model, sources, template_option)
        builtin = registry.create_builtin_renderer(model, jinja) if template is None else None
        self._renderer = renderer = builtin or jinja
        self.template = sources.get("default")
        self._renderers = {
            Compatibility.NATIVE: renderer,
            Compatibility.VLLM: renderer if renderer.is_selected_by_vllm or not sources else jinja,
            Compatibility.LLAMA_CPP: jinja if self.template else renderer,
        }
        self._unsupported_model = template is None and registry.find_unsupported_vllm_model(model)
        self.is_available = bool(builtin or sources)
        self.is_interruptible = renderer.is_interruptible
        self._turn_formats: dict[Any, TurnFormat] = {}

    def warm_up(self) -> str | None:
        """Builds all lazy state. Returns the reason if conversations will be rejected."""
        if not self.is_available:
            return None
        try:
            self._prompt_encoder.tokenize([], None)
            _ = self._escaper, self._merges_system, self._min_effort, self._added_bos
            for name in self._jinja.templates:
                self._jinja.get_template(has_tools=name == "tool_use")
            conversation = read_conversation([{"role": "user", "content": "Hello."}])
            self._render(conversation, thread_time() + PROBE_SECONDS)
            if self._encoder.model.info.image_config:
                import tokenport.chat.images.files  # noqa: F401
        except TokenportError as error:
            return error.reason
        return None

    def prepare(self, messages: Any, options: Mapping[str, Any]) -> ChatCall:
        """Renders a conversation, or a list of them. `options` are those of `encode_chat`."""
        options = {name: value for name, value in options.items() if value is not None}
        read_options = {name: options.pop(name) for name in _READ_OPTIONS if name in options}
        escapes, with_masks, drops_calls = [check_flag(options.pop(k, v), k) for k, v in _FLAGS]
        conversations, is_batch = read_conversations(messages)
        shared_tools, prefix_ids = options.pop("tools", None), options.pop(PREFIX_FIELD, None)
        rows: Iterable[Any] = [(messages, shared_tools, prefix_ids)]
        if is_batch:
            tools = read_row_values(shared_tools, len(conversations), "tools")
            prefix_ids = read_row_values(prefix_ids, len(conversations), PREFIX_FIELD)
            rows = zip(conversations, tools, prefix_ids, strict=True)
        if name := next(filter(options.get, ("is_split_into_words", "prompt", "prompt_name")), ""):
            raise InvalidRequestError("applies to texts, not messages", name)
        options, limit = _PROMPT_OPTIONS | options, None
        if options.get("truncation") == "messages":
            options["truncation"] = False  # Each prompt will fit.
            limit = self._compute_token_limit(options)
        elif drops_calls:
            raise InvalidRequestError('requires truncation="messages"', "drop_tool_calls")
        deadline = thread_time() + MAX_SECONDS
        prompts, dropped, spans, prefixes, encoder = [], [], [], [], self._prompt_encoder
        for row, (raw_messages, row_tools, ids) in enumerate(rows):
            try:
                conversation = read_conversation(raw_messages, row_tools, **read_options)
                conversation = read_images(conversation, encoder, self._hash_name)
                deadline += _SECONDS_PER_MESSAGE * len(raw_messages) * (1 if ids is None else 2)
                deadline += _SECONDS_PER_IMAGE * conversation.image_count
                render = partial(self._render, deadline=deadline, escapes=escapes)
                if limit is not None:
                    prompt, indexes = truncate_conversation(
                        conversation, limit, render, encoder, drops_calls
                    )
                    conversation = remove_messages(conversation, indexes)
                    dropped.append(indexes)
                if with_masks:
                    prompt, row_spans = self._render_with_spans(conversation, render, escapes)
                    spans.append(row_spans)
                elif limit is None:
                    prompt = render(conversation)
                prefix = None
                if ids is not None:
                    turns = self._get_turn_format(conversation)
                    prompt, prefix = turns.build_prefix(ids, conversation, prompt, render)
                prefixes.append(prefix)
                prompts.append(prompt)
                if is_batch:  # The limiter reserves nothing for a single small prompt.
                    reserve_memory(min(estimate_prompt_bytes(prompt), UNRESERVED_BYTES))
            except TokenportError as error:
                name = (error.field or "").partition("[")[0]
                is_shared = name == "tools" and row_tools is shared_tools
                if not is_batch or is_shared or name not in ("messages", "tools", PREFIX_FIELD):
                    raise
                field = str(error.field).replace(name, f"{name}[{row}]", 1)
                raise type(error)(error.reason, field) from None
        if any(prefixes) and (with_masks or limit is not None or options["add_special_tokens"]):
            reason = 'excludes assistant masks, truncation="messages" and add_special_tokens'
            raise InvalidRequestError(reason, PREFIX_FIELD)
        extras = None if limit is None else dropped, spans if with_masks else None, prefixes
        return ChatCall(self._encoder, encoder, prompts, options, *extras)

    def prepare_as_vllm(
        self, request: Mapping[str, Any], api: ChatApi, options: Mapping[str, Any]
    ) -> ChatCall:
        """Renders the body of a request to `api` as vLLM does. `options` are those of `encode`."""
        if name := self._unsupported_model:
            reason = f"vLLM's renderer for {name} is not implemented, so the ids would differ"
            advice = f"{self._jinja.template_option} sets a template to use regardless"
            raise InvalidRequestError(f"{reason}; {advice}", "model")
        renderer = self._renderers[Compatibility.VLLM]
        if api == "anthropic":
            capabilities = self._merges_system, self._min_effort
            with RenderLimiter(MAX_SECONDS):
                request = anthropic.to_chat_request(request, *capabilities)
        elif api == "responses":
            with RenderLimiter(MAX_SECONDS):
                request = responses.to_chat_request(request, renderer.is_harmony)
        try:
            conversation = openai.read_request(request, Compatibility.VLLM)
            conversation = read_images(conversation, self._prompt_encoder, self._hash_name)
            render = partial(self._render, deadline=thread_time() + MAX_SECONDS)
            prompt = render(conversation)
        except TokenportError as error:
            names = (anthropic if api == "anthropic" else responses).FIELD_NAMES
            raise error if api == "chat" else openai.rename_field(error, request, names) from None
        prefix = None
        if ids := request.get(PREFIX_FIELD):
            turns = self._get_turn_format(conversation)
            prompt, prefix = turns.build_prefix(ids, conversation, prompt, render)
        # For the Responses API only, vLLM adds the tokenizer's first token to the template's.
        options = {**_PROMPT_OPTIONS, "add_special_tokens": api == "responses", **options}
        if renderer.returns_segments or prefix:
            options["add_special_tokens"] = False
        return ChatCall(self._encoder, self._prompt_encoder, [prompt], options, prefixes=[prefix])

    def render_as_llama_cpp(self, request: Mapping[str, Any]) -> str:
        """Returns the prompt without its first token, if `add_special_tokens` would add that."""
        conversation = openai.read_request(request, Compatibility.LLAMA_CPP)
        conversation = read_images(conversation, self._prompt_encoder, self._hash_name)
        prompt = self._render(conversation, thread_time() + MAX_SECONDS)
        return join_prompt(prompt).removeprefix(self._added_bos)

    def _render(self, conversation: Conversation, deadline: float, escapes: bool = False) -> Prompt:
        if self._defaults:
            conversation = conversation._replace(variables=self._defaults | conversation.variables)
        renderer = self._renderers[conversation.compatibility]
        escaper = self._escaper if escapes and not renderer.returns_segments else None
        prompt = render_prompt(renderer, conversation, deadline - thread_time(), escaper)
        if not conversation.image_count:
            return prompt
        return ImagePrompt(prompt, get_images(conversation.messages), not conversation.is_native)

    def _render_with_spans(
        self, conversation: Conversation, render: RenderFunction, escapes: bool
    ) -> tuple[Prompt, TurnSpans]:
        has_tools, jinja = conversation.tools is not None, self._jinja
        if self._renderer is jinja and jinja.get_template(has_tools).has_generation_blocks:
            return render_generation_blocks(conversation, render)
        prompt, turns = render(conversation), self._get_turn_format(conversation)
        return prompt, turns.find_spans(prompt, conversation, None if escapes else render)

    def _get_turn_format(self, conversation: Conversation) -> TurnFormat:
        """Probes with the variables that can select a generation prompt: flags and short names."""
        variables = {
            name: value
            for name, value in conversation.variables.items()
            if isinstance(value, int | str) and len(f"{name}{value}") <= _MAX_VARIABLE_LENGTH
        }
        name = "default" if conversation.tools is None else "tool_use"
        key = conversation.compatibility, name, repr(variables)
        if (turn_format := self._turn_formats.get(key)) is None:
            fields = {"tools": PROBE_TOOLS[name], "chat_template_kwargs": variables}
            render = partial(self._render_probe, conversation.compatibility, **fields)
            turn_format = TurnFormat(self._prompt_encoder, render)
            if len(self._turn_formats) >= _MAX_TURN_FORMATS:
                self._turn_formats.clear()
            self._turn_formats[key] = turn_format
        return turn_format

    def _compute_token_limit(self, options: dict[str, Any]) -> int:
        """Returns `max_length` minus the tokens that `add_special_tokens` adds."""
        added_count = int(self._encoder.prepare("", None, options).count().counts[0])
        max_length: int | None = options.get("max_length") or self._encoder.model.info.max_length
        if max_length is None:
            reason = 'required with truncation="messages", because the model has no default'
            raise InvalidRequestError(reason, "max_length")
        return max_length - added_count

    def _render_probe(self, compatibility: Compatibility, /, **request: Any) -> str:
        """Returns an empty string if the renderer rejects the request."""
        with suppress(TokenportError):
            conversation = openai.read_request(request, compatibility)
            return join_prompt(self._render(conversation, thread_time() + PROBE_SECONDS))
        return ""

    @lazy_property
    def _prompt_encoder(self) -> PromptEncoder:
        return PromptEncoder(self._renderer.load_encoder(self._encoder))

    @lazy_property
    def _escaper(self) -> SpecialTokenEscaper:
        render = partial(self._render_probe, Compatibility.NATIVE)
        return SpecialTokenEscaper(self._prompt_encoder, self._renderer.roles, render)

    @lazy_property
    def _merges_system(self) -> bool:
        return not self._renderers[Compatibility.VLLM].accepts_later_system_messages()

    @lazy_property
    def _min_effort(self) -> str:
        """`none`, or `low` if the model rejects `none` or renders it like another effort."""
        messages = [{"role": "user", "content": "Hi"}]
        prompts = (
            self._render_probe(Compatibility.VLLM, messages=messages, reasoning_effort=effort)
            for effort in ("none", "low", "medium", "high", "xhigh", "max")
        )
        none_prompt = next(prompts)
        return "low" if not none_prompt or none_prompt in prompts else "none"

    @lazy_property
    def _added_bos(self) -> str:
        model = self._encoder.model
        bos = model.info.special_tokens.get("bos_token", "")
        first_ids = self._encoder.encode([""], {"device": "cpu"})["input_ids"][:1]
        return bos if model.reference.get_tokens(first_ids.tolist()) == [bos] else ""


class ChatTemplate:
    """A model's chat templates without a tokenizer, compiled in Jinja's sandbox. Thread-safe.

    The text equals that of `apply_chat_template` in `transformers`, except that content parts are
    converted if the template cannot render them.

    `templates` is one source, or sources by name: `tool_use` is used when there are tools, else
    `default`. A source that does not compile raises `LoadError`.
    """

    def __init__(self, templates: str | Mapping[str, str], special_tokens: Mapping[str, str]):
        sources = {"default": templates} if isinstance(templates, str) else templates
        self._renderer = TransformersRenderer(dict(sources), dict(special_tokens), "`templates`")
        for template in self._renderer.templates.values():
            if isinstance(template, LoadError):
                raise template

    def render(
        self,
        /,
        messages: list[Message],
        tools: list[dict[str, Any]] | None = None,
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        max_seconds: float = MAX_SECONDS,
        **variables: Any,
    ) -> str:
        """Returns the prompt with its special tokens, so encode it with `add_special_tokens=False`.

        `variables` and `chat_template_kwargs` go to the template. `max_seconds` is CPU time.
        """
        variables = read_variables(chat_template_kwargs) | variables
        flags = add_generation_prompt, continue_final_message
        conversation = read_conversation(messages, tools, variables, *flags)
        return join_prompt(render_prompt(self._renderer, conversation, max_seconds, None))
