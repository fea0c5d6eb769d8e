"""Locates the assistant's turns in a rendered prompt, for masks and to continue from sampled ids.

Renders of a conversation's prefixes need not be prefixes of its render. So probes find the format's
delimiters once, one scan finds them in a prompt, and the result is checked against the messages.
"""

import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import accumulate, groupby, pairwise
from os.path import commonprefix
from typing import Any

import numpy as np

from tokenport.chat import prompts
from tokenport.chat.conversation import Conversation
from tokenport.chat.escaping import END_TOKENS, REASONING_TOKEN, create_mark
from tokenport.chat.parsing import REASONING_FIELDS, Message
from tokenport.chat.prompts import Prompt, PromptEncoder, TurnSpans, join_prompt, unwrap_prompt
from tokenport.chat.renderers.base import PROBE_CALL_ID
from tokenport.chat.sandbox.environment import GENERATION_MARK
from tokenport.chat.sandbox.limiter import MAX_SECONDS, RenderLimiter
from tokenport.decoding.rows import read_row
from tokenport.errors import InvalidRequestError
from tokenport.jit import I32
from tokenport.kernels.buffers import Tokens

RenderFunction = Callable[..., Prompt]  # Takes a conversation, and optionally `escapes`.

PREFIX_FIELD = "required_prefix_token_ids"
_TAG = re.compile(r"<[^<>\s]+>|\[[^][\s]+\]")
_PIECE = re.compile(rf"{_TAG.pattern}|\s+|\w+|.")
_HARMONY_SEPARATOR = "<|end|><|start|>assistant"  # Also separates the channels of one turn.
_NOT_ASSISTANT = r"(?!<\|tool_response>|<\|turn>)"  # What else follows a tool's result in Gemma 4.
_USER = {"role": "user", "content": PROBE_CALL_ID}
_ANSWER, _NEXT_USER = {"role": "assistant", "content": "Answer"}, _USER | {"content": "Next"}
_CALL = {"id": PROBE_CALL_ID, "type": "function", "function": {"name": "f", "arguments": "{}"}}
_RESULT = _USER | {"role": "tool", "tool_call_id": PROBE_CALL_ID}
_CALLER: Message = {"role": "assistant", "content": "", "tool_calls": [_CALL]}
_HISTORIES: list[list[Message]] = [[_USER], [_USER, _CALLER, _RESULT]]


def render_generation_blocks(
    conversation: Conversation, render: RenderFunction
) -> tuple[Prompt, TurnSpans]:
    """Returns the prompt, and the spans of its template's `{% generation %}` blocks."""
    variables = conversation.variables | {GENERATION_MARK: (mark := create_mark())}
    marked = render(conversation._replace(variables=variables))
    pieces = join_prompt(marked).split(mark)
    prompt = "".join(pieces) if isinstance(marked, str) else render(conversation)
    bounds = list(accumulate(map(len, pieces)))  # The last ends a block that is left open.
    return prompt, TurnSpans(list(zip(bounds[::2], bounds[1::2], strict=False)), True)


class TurnFormat:
    """The texts that open and end an assistant's turn, for one set of template variables."""

    def __init__(self, encoder: PromptEncoder, render: Callable[..., str]) -> None:
        """Calls `render(messages=..., add_generation_prompt=...)`, which is empty on an error."""
        self._encoder, model = encoder, encoder.model
        added = {token.content: token for token in model.reference.added_tokens}
        known, probe = (*END_TOKENS.split(), "<|observation|>"), render(messages=_HISTORIES[1])
        ends = {text for text in known if text in added or text in probe}
        ends |= {text for text, token in added.items() if token.id in model.info.eos_token_ids}
        ends |= {model.info.special_tokens.get("eos_token", "")} - {""}
        separator = render(messages=[_USER, _ANSWER, _NEXT_USER]).rpartition("Next")[0]
        separator = separator.partition("Answer")[2].lstrip()
        if not any(text in separator for text in ends) and (tag := _TAG.match(separator)):
            ends.add(tag[0])
        self._end_ids = [*model.info.eos_token_ids, *(added[t].id for t in ends if t in added)]
        self._think_ids = [added[tag].id for tag in ("<think>", "</think>") if tag in added]
        self._openers = {text for history in _HISTORIES for text in _find_openers(render, history)}
        self._openers |= {_HARMONY_SEPARATOR} if "<|start|>assistant" in self._openers else set()
        # DeepSeek writes this for a turn whose reasoning it drops, and no model samples it there.
        self._openers |= {re.sub("<think>$", "</think>", text) for text in self._openers}
        branches = [re.escape(text) + _NOT_ASSISTANT for text in sorted(self._openers)[::-1]]
        self._delimiter = re.compile("|".join([*branches, *map(re.escape, ends)]) or "(?!)")
        tags = {tag for text in self._openers for tag in _TAG.findall(text)} | ends
        special = [re.escape(tag) for tag in tags if tag in added and added[tag].special]
        self._token = re.compile("|".join(special) or "(?!)")
        # A delimiter without a token cannot be escaped. These are in the form that `repr` gives.
        plain = (t for t in self._openers | ends if added.keys().isdisjoint([t, *_TAG.findall(t)]))
        self._plain_delimiters = {repr(text.strip())[1:-1] for text in plain}

    def find_spans(
        self, prompt: Prompt, conversation: Conversation, render: RenderFunction | None
    ) -> TurnSpans:
        """Each span runs from after the generation prompt through the end token.

        `render` is required unless `prompt` is escaped: delimiters in messages must be ignored.
        """
        text, messages = join_prompt(prompt), conversation.messages
        if render and isinstance(unwrap_prompt(prompt), str):
            prompt = render(conversation, escapes=True)
        prompt = unwrap_prompt(prompt)
        spans, start = list[tuple[int, int]](), None
        with RenderLimiter(MAX_SECONDS) as limiter:
            scanned = prompt if isinstance(prompt, str) else self._hide_injected_tokens(prompt)
            for match in limiter.iterate_with_deadline(self._delimiter.finditer(scanned)):
                if match[0] in self._openers:  # Of several openers, an answer follows the last.
                    start = start if start and match[0] == _HARMONY_SEPARATOR else match.end()
                elif start is not None:
                    spans.append((start, match.end()))
                    start = None
            is_answered = messages[-1]["role"] == "assistant"
            if start is not None and is_answered and not conversation.add_generation_prompt:
                spans.append((start, len(text)))

            # A format may merge adjacent answers, and may drop or rewrite the text of one.
            answers = [message for message in messages if message["role"] == "assistant"]
            roles = [role for role, _ in groupby(message["role"] for message in messages)]
            count = len(spans) - scanned.count("<|call|><|start|>assistant")  # Parallel calls.
            is_valid = roles.count("assistant") <= len(spans) and count <= len(answers)
            source = repr(messages) if self._plain_delimiters else ""
            is_valid &= not any(delimiter in source for delimiter in self._plain_delimiters)
            is_valid &= join_prompt(prompt) == text
            if len(spans) < len(answers):  # A merged answer is verified only by its text.
                merged = (b for a, b in pairwise(messages) if a["role"] == b["role"] == "assistant")
                is_valid &= all(map(_get_answer_text, merged))
            sampled, position = "".join([text[start:stop] for start, stop in spans]), 0
            for answer in limiter.iterate_with_deadline(map(_get_answer_text, answers)):
                if (index := sampled.find(answer, position)) >= 0:
                    position = index + len(answer)
                elif answer in text:
                    is_valid = False
        if not is_valid:
            reason = "the assistant's turns cannot be located in this model's prompt"
            raise InvalidRequestError(f"{reason}; it needs {{% generation %}} blocks", "messages")
        return TurnSpans(spans, includes_overlap=False)

    def build_prefix(
        self, raw_ids: Any, conversation: Conversation, prompt: Prompt, render: RenderFunction
    ) -> tuple[Prompt, prompts.SampledPrefix | None]:
        """Returns the prompt whose tokens through its last answer `raw_ids` replace, and those ids.

        It differs from `prompt` only if that has the last answer's text after a tool's result.
        """
        if not len(ids := read_row(raw_ids, PREFIX_FIELD)):
            return prompt, None
        if len(invalid := ids[(ids < 0) | (ids >= (limit := self._encoder.model.info.id_limit))]):
            reason = f"the id {invalid[0]} is outside the vocabulary (0 to {limit - 1})"
            raise InvalidRequestError(reason, PREFIX_FIELD)
        messages = list(conversation.messages)
        if not (answers := [i for i, m in enumerate(messages) if m["role"] == "assistant"]):
            raise InvalidRequestError("requires an assistant's message in messages", PREFIX_FIELD)
        tokens, index = self._find_end_token(conversation, last := answers[-1], prompt, render)
        text, length = join_prompt(prompt), min(index, len(ids))
        common_count = int(np.append(tokens.ids[:length] != ids[:length], True).argmax())
        if common_count < max(index, len(ids) - 1):  # Otherwise the result is an ordinary render.
            moved, name, head = None, None, text[: tokens.spans[2 * common_count + 1]]
            with suppress(InvalidRequestError):  # A format may accept only the real conversation.
                moved = self._find_moved_text(conversation, last, ids, render)
                name = _find_lost_variable(_get_history(conversation, answers[0]), head, render)
            if moved == last and all(map(messages[last].get, ("tool_calls", "content"))):
                messages[last] = messages[last] | {"content": ""}  # `ids` already have that text.
                conversation = conversation._replace(messages=messages)
                return self.build_prefix(ids, conversation, render(conversation), render)
            if moved is not None:
                field = "tools" if moved < 0 else f"messages[{moved}]"
                side, effect = ("before", "lose") if moved > last else ("after", "repeat")
                reason = f"this model's format moves {field} {side} the last assistant's message"
                reason += f", so a prefix would {effect} that text; send this request without one"
                raise InvalidRequestError(reason, PREFIX_FIELD)
            if name is not None:
                reason = f"lacks the text of the variable {name[:40]!r}, which would be lost"
                raise InvalidRequestError(f"{reason}; send this request without one", PREFIX_FIELD)
        if ids[-1] in self._end_ids:
            return prompt, prompts.SampledPrefix(ids, index + 1)
        # Sampling was truncated. Open reasoning is closed if the rendered answer is empty.
        is_open = ids[np.isin(ids, self._think_ids)][-1:].tolist() == self._think_ids[:-1] != []
        if is_open and text[: tokens.spans[2 * index]].rstrip().endswith("</think>"):
            ids = np.append(ids, np.int32(self._think_ids[-1]))
        return prompt, prompts.SampledPrefix(ids, index)

    def _find_end_token(
        self, conversation: Conversation, last: int, prompt: Prompt, render: RenderFunction
    ) -> tuple[Tokens, int]:
        """Returns the tokens of `prompt`, and the index of the one that ends `messages[last]`."""
        tokens, end_ids = self._encoder.tokenize(prompt, "char"), self._end_ids
        try:
            stop = self.find_spans(prompt, conversation, render).ranges[-1][1]
            index = int(tokens.spans[::2].searchsorted(stop)) - 1
        except InvalidRequestError:  # The history's end tokens are then the prompt's first ones.
            history = _get_history(conversation, last + 1)
            history_tokens = self._encoder.tokenize(rendered := render(history), "char")
            ends = history_tokens.ids[is_end := np.isin(history_tokens.ids, end_ids)]
            indexes = np.flatnonzero(np.isin(tokens.ids, end_ids))[: len(ends)]
            index = int(indexes[-1]) if tokens.ids[indexes].tolist() == ends.tolist() != [] else -1
            rest = join_prompt(rendered)[history_tokens.spans[1::2][is_end].max(initial=0) :]
            answer = _get_answer_text(history.messages[-1])
            if answer and any(answer in rest.partition(text)[2] for text in self._openers):
                index = -1  # As in GLM, only the next message's first token would end the answer.
        if index < 0 or tokens.ids[index] not in end_ids:
            reason = "the end token of the last assistant's message cannot be located in the prompt"
            raise InvalidRequestError(reason, PREFIX_FIELD)
        return tokens, index

    def _find_moved_text(
        self, conversation: Conversation, last: int, ids: I32, render: RenderFunction
    ) -> int | None:
        """The index of a message that is rendered on the wrong side of the end of `messages[last]`.

        -1 stands for the tools. Each text is replaced by a label, as a real one may occur anywhere.
        """
        mark, messages, tools = create_mark(), [], conversation.tools
        for index, message in enumerate(conversation.messages):
            fields = filter(message.get, ("content", *REASONING_FIELDS))
            messages.append(message | dict.fromkeys(fields, f"{mark}{index};"))
        if tools and isinstance(function := tools[0].get("function", tools[0]), dict):
            function = function | {"description": f"{mark}-1;"}
            tools = [tools[0] | {"function": function} if "function" in tools[0] else function]
        probe = conversation._replace(messages=messages, tools=tools, image_count=0)
        tokens, index = self._find_end_token(probe, last, prompt := render(probe), render)
        text, end = join_prompt(prompt), tokens.spans[2 * index]
        labels = (re.findall(rf"{mark}(-?\d+);", side) for side in (text[:end], text[end:]))
        head, tail = (set(map(int, side)) for side in labels)
        # A format may write an earlier text in every turn, and then a continuation must as well.
        lost, repeated = {i for i in head if i > last}, {i for i in tail - head if i <= last}
        get_tokens = self._encoder.model.reference.get_tokens  # They spell ASCII names literally.
        if -1 in repeated and str(function.get("name")) not in "".join(map(str, get_tokens(ids))):
            repeated.remove(-1)  # The prefix has no tools, or others.
        return min(lost or repeated, default=None)

    def _hide_injected_tokens(self, segments: list[tuple[str, int]]) -> str:
        """Returns a text of the same length, in which no text segment has a delimiter token."""
        texts = []
        for text, tag in segments:
            text = "\0" + text[1:] if tag == prompts.AFTER_TEXT else text  # It splits a token.
            texts.append(text if tag >= 0 else self._token.sub(lambda m: "\0" * len(m[0]), text))
        return "".join(texts)


def _get_history(conversation: Conversation, message_count: int) -> Conversation:
    history = conversation._replace(messages=conversation.messages[:message_count])
    return history._replace(add_generation_prompt=False, continue_final_message=False)


def _find_lost_variable(history: Conversation, head: str, render: RenderFunction) -> str | None:
    """The variable that writes the end of `head`: the prompt up to a token that a prefix lacks."""
    names = [name for name, value in history.variables.items() if not isinstance(value, bool)]
    if names and (text := join_prompt(render(history))).startswith(head):
        for name in names:
            variables = {key: value for key, value in history.variables.items() if key != name}
            other = join_prompt(render(history._replace(variables=variables)))
            if not other.startswith(head) and not other.endswith(text[len(head) :]):
                return name
    return None


def _find_openers(render: Callable[..., str], history: list[Message]) -> Iterator[str]:
    """Yields the generation prompt after `history`, and the prefixes of it that past turns have."""
    requests = (history, True), (history, False), ([*history, _ANSWER, _NEXT_USER], True)
    texts = (render(messages=messages, add_generation_prompt=opens) for messages, opens in requests)
    prompt, *others = (_PIECE.findall(text.rpartition(PROBE_CALL_ID)[2]) for text in texts)
    start, stop = (len(commonprefix([prompt, pieces])) for pieces in others)  # noqa: RUF071
    if start >= stop:  # There is no generation prompt, so the previous message's last tag opens.
        tags = [index for index in range(stop) if _TAG.match(prompt[index])]
        start = max((i for i in tags if not REASONING_TOKEN.search(prompt[i])), default=0)
    if "".join(prompt[start:stop]).strip():  # A final space belongs to the answer's first token.
        yield from ("".join(prompt[start:end]).rstrip(" ") for end in range(stop, len(prompt) + 1))


def _get_answer_text(message: Message) -> str:
    """Returns a text of the assistant's `message` that formats write unchanged."""
    match message:
        case {"tool_calls": [*_, {"function": {"name": str(name)}}]}:
            return name
        case {"content": str(text) | [*_, {"text": str(text)}]}:
            return text.rpartition("think>")[2].strip()
    return ""
