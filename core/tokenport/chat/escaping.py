"""Prevents special tokens in a caller's text from ending or opening a turn.

A mark is inserted into each such token, after its first character. The template then sees no token
there, and however it transforms the text, the mark locates that character in the prompt. Once the
marks are removed, a token that covers a marked position was injected by the caller. A mark is
random digits, which no caller can predict, and which JSON escaping and case conversion preserve.
"""

import re
import secrets
from collections.abc import Callable, Collection, Iterator
from itertools import accumulate, groupby
from typing import Any

import numpy as np

from tokenport.chat import prompts
from tokenport.chat.conversation import Conversation
from tokenport.chat.images.processors import find_processor
from tokenport.chat.normalization import ContentParts
from tokenport.chat.prompts import SEGMENT_BYTES, PromptEncoder
from tokenport.chat.renderers.base import PROBE_CALL_ID
from tokenport.chat.sandbox.limiter import get_limiter
from tokenport.runtime.supervision import check_cancelled, reserve_memory

_SEARCH_BLOCK_LENGTH = 1 << 16  # A regular expression holds the GIL.
# Templates write these inside an assistant's turn, even if it has only text.
REASONING_TOKEN = re.compile("think|thought|channel", re.IGNORECASE)
# These end a turn or a generation, but occur in no conversation without tools.
END_TOKENS = "<|eom_id|> <|end_of_text|> <|endoftext|> <|call|> <|return|> <|tool_response>"


def create_mark() -> str:
    return f"{secrets.randbits(64):020d}"


class SpecialTokenEscaper:
    """Escapes every special token, but in an assistant's message only delimiters and markers."""

    def __init__(self, encoder: PromptEncoder, roles: Collection[str], render: Callable[..., str]):
        """Finds the delimiters by calling `render(messages=...)` with each of `roles`."""
        self._encoder, model = encoder, encoder.model
        added = {token.id: token for token in model.reference.added_tokens}
        user = {"role": "user", "content": "The user"}
        assistant = {"role": "assistant", "content": "Hello"}
        # The tokens on both sides of an answer count as special: DeepSeek's files do not say so.
        answer = "".join(render(messages=[user, assistant, user]).split("The user")[1:2])
        answer_ids = [token_id for token_id in encoder.find_ids(answer) if token_id in added]
        image_marker = "".join(find_processor(model.info.image_config)[:1])
        special_ids = answer_ids[:1] + answer_ids[-1:] + encoder.find_ids(image_marker)
        tokens = [token for token in added.values() if token.special or token.id in special_ids]
        tokens = [token for token in tokens if token.content.strip()]
        self._tokens = {token.id: token for token in tokens}
        texts = [model.info.special_tokens.get(name, "") for name in ("bos_token", "eos_token")]
        for role in roles:
            message = {"role": role, "content": "Hello", "tool_call_id": PROBE_CALL_ID}
            texts += render(messages=[message, user]), render(messages=[user, assistant, message])
        ids = set(encoder.find_ids(" ".join((*texts, END_TOKENS, image_marker))))
        delimiters = [t for t in tokens if t.id in ids and not REASONING_TOKEN.search(t.content)]
        self._marker = _TokenMarker(encoder, tokens)
        self._assistant_marker = _TokenMarker(encoder, delimiters)
        # `split_special_tokens` leaves these whole, so the text must be split inside them.
        split, _ = encoder.encode_texts([token.content for token in tokens], True, None)
        self._unsplit_ids = self._tokens.keys() & split.ids.tolist()

    def insert_marks(self, conversation: Conversation) -> tuple[Conversation, str | None]:
        """Returns a marked copy and its mark, or `conversation` and None if it has no token."""
        messages, tools, variables = conversation[:3]
        documents = {"documents": variables["documents"]} if "documents" in variables else {}
        values: list[Any] = [tools, documents, *conversation.fields]
        assistant_values: list[Any] = []
        for message in messages:
            group = assistant_values if message["role"] == "assistant" else values
            group += message.values()
        marker, assistant_marker = self._marker, self._assistant_marker
        if not (marker.has_token(values) or assistant_marker.has_token(assistant_values)):
            return conversation, None
        mark, markers = create_mark(), {"assistant": assistant_marker}
        messages = [markers.get(m["role"], marker).mark_tokens(m, mark) for m in messages]
        variables = variables | marker.mark_tokens(documents, mark)
        tools = marker.mark_tokens(tools, mark)
        return Conversation(messages, tools, variables, *conversation[3:]), mark

    def remove_marks(self, rendered: str, mark: str) -> prompts.Prompt:
        """Returns segments if a marked token remains in the text, else the text."""
        reserve_memory(8 * len(rendered) + SEGMENT_BYTES * rendered.count(mark))
        pieces = rendered.split(mark)
        text, positions = "".join(pieces), np.fromiter(accumulate(map(len, pieces[:-1])), np.int64)
        tokens = self._encoder.tokenize(text, "char")
        is_special = np.isin(tokens.ids, self._marker.ids, kind="table")
        ids, (starts, ends) = tokens.ids[is_special], tokens.spans.reshape(-1, 2)[is_special].T
        # The position of the first mark after each special token's start.
        marked = np.append(positions, len(text) + 1)[np.searchsorted(positions, starts, "right")]
        if not (marked <= ends).any():
            return text

        reserve_memory(2 * SEGMENT_BYTES * len(ids))
        segments, position, context = [], 0, prompts.STANDALONE
        rows = zip(ids.data, starts.data, ends.data, marked.data, strict=True)
        for index, (token_id, start, end, mark_position) in enumerate(rows):
            token, is_injected = self._tokens[token_id], mark_position <= end
            if not index % 1024:
                check_cancelled()
            if is_injected and token_id in self._unsplit_ids:
                segments.append((text[position:mark_position], context))
                position, context = mark_position, prompts.AFTER_TEXT
            # The unknown token also stands for other text, which stays text.
            elif not is_injected and (token.normalized or token.content.strip() in text[start:end]):
                segments += [(text[position:start], context), (text[start:end], token_id)]
                position, context = end, prompts.AFTER_TOKEN
        return [segment for segment in (*segments, (text[position:], context)) if segment[0]]


class _TokenMarker:
    """Finds and marks one set of added tokens. Requires an active `RenderLimiter`."""

    def __init__(self, encoder: PromptEncoder, tokens: Collection[Any]) -> None:
        self._encoder, self.ids = encoder, np.array([token.id for token in tokens], np.int32)
        contents = sorted({token.content.strip() for token in tokens})
        self._max_length = max(map(len, contents), default=0)
        self._prefixes = {text[:end] for text in contents for end in range(1, len(text))}
        # With one first character each, the patterns skip ordinary text several times faster.
        # A token's prefix at the end of a text counts, as the next text may complete it.
        tail = rf"([^\s\0]{{0,{self._max_length}}}+)\s*+(?:\0|\Z)"
        self._patterns = {
            first: re.compile(f"{re.escape(first)}(?={_build_trie([t[1:] for t in group])}|{tail})")
            for first, group in groupby(contents, lambda text: text[0])
        }
        normalizer = encoder.model.reference.pipeline_config["normalizer"]
        has_normalizer = bool(normalizer and normalizer.get("normalizers") != [])
        self._matches_normalized = has_normalizer and any(token.normalized for token in tokens)

    def has_token(self, values: list[Any]) -> bool:
        """Searches every string, keys too. Appends the items of containers to `values`."""
        texts, check_deadline = [], get_limiter().check_deadline
        for value in values:
            if isinstance(value, str):
                texts.append(value)
            elif isinstance(value, dict):
                check_deadline()
                values += value
                values += value.values()
            elif isinstance(value, (list, tuple)):
                check_deadline()
                values += value
        if sum(map(len, texts)) <= 16 * _SEARCH_BLOCK_LENGTH:
            texts = ["\0".join(texts)]  # The patterns take NUL for the end of a text.
        return any(any(self._find_positions(text)) for text in texts)

    def _find_positions(self, text: str) -> Iterator[int]:
        """Yields the position after the first character of each token, in no order."""
        limiter = get_limiter()
        for start in range(0, len(text), _SEARCH_BLOCK_LENGTH):
            limiter.check_deadline()
            stop = start + _SEARCH_BLOCK_LENGTH
            for first, pattern in self._patterns.items():
                if text.find(first, start, stop) < 0:
                    continue
                for match in pattern.finditer(text, start, stop + self._max_length):
                    is_token = match[1] is None or first + match[1] in self._prefixes
                    if is_token and match.start() < stop:
                        yield match.end()
        if self._matches_normalized:  # Only the normalizer knows what else becomes a token.
            tokens = self._encoder.tokenize(text, "char")
            for start, end in tokens.spans.reshape(-1, 2)[np.isin(tokens.ids, self.ids)]:
                yield int(end) - len(text[start:end].lstrip()) + 1

    def mark_tokens(self, value: Any, mark: str) -> Any:
        """Returns a deep copy of `value` with `mark` inside each token."""
        limiter = get_limiter()
        if isinstance(value, dict):
            limiter.add_bytes(SEGMENT_BYTES * len(value))
            return {self.mark_tokens(k, mark): self.mark_tokens(v, mark) for k, v in value.items()}
        if isinstance(value, (list, tuple)):
            items = [self.mark_tokens(item, mark) for item in limiter.iterate_with_deadline(value)]
            return ContentParts(items) if isinstance(value, ContentParts) else items
        if not isinstance(value, str):
            return value
        positions = set()
        for position in self._find_positions(value):
            limiter.add_bytes(SEGMENT_BYTES)
            positions.add(position)
        pieces, start = [], 0
        for position in limiter.iterate_with_deadline(sorted(positions)):
            pieces += [value[start:position], mark]
            start = position
        return limiter.join_strings([*pieces, value[start:]]) if positions else value


def _build_trie(texts: list[str]) -> str:
    """Returns a pattern for any of the sorted `texts`, with common prefixes factored out."""
    if len(texts) == 1 or not texts[0]:
        return re.escape(texts[0])
    groups = groupby(texts, lambda text: text[0])
    branches = (re.escape(first) + _build_trie([t[1:] for t in group]) for first, group in groups)
    return f"(?:{'|'.join(branches)})"
