"""Encodes rendered prompts.

A prompt is a string, or a list of segments that are encoded separately, so that no text becomes a
special token. Rows, offsets and word ids are those of the segments' concatenated text.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from itertools import pairwise
from sys import getsizeof
from typing import Any, NamedTuple

import numpy as np

from tokenport.chat.images.layout import ImagePrompt, build_image_batch, plan_rows
from tokenport.engines.call import Call
from tokenport.engines.encoder import Encoder
from tokenport.errors import InvalidTextError, TokenportError
from tokenport.jit import I32, I64
from tokenport.kernels.buffers import Tokens
from tokenport.results import Batch
from tokenport.runtime.forks import lazy_property
from tokenport.runtime.supervision import reserve_memory

Segment = tuple[str, int]
"""A special token's string and id, or a text and one of the negative contexts below."""
Prompt = str | list[Segment] | ImagePrompt

STANDALONE, AFTER_TOKEN, AFTER_TEXT = -1, -2, -3
SEGMENT_BYTES = 300

# Some tokenizers put a space before a text. This character takes that space and merges with
# nothing, so the text after it is encoded as in the middle of a prompt.
_PREFIX = "\U0010fffd"
_IDS_ONLY = {"add_special_tokens": False, "return_attention_mask": False, "device": "cpu"}
_MASK_OPTIONS = {"return_word_ids": True, "return_attention_mask": False}
_EMPTY_ARRAY = np.zeros(0, np.int32)
# With only these options, a prompt has no more tokens than characters.
_BOUNDED_OPTIONS = {"add_special_tokens", "split_special_tokens"}
_BOUNDED_OPTIONS |= {"return_attention_mask", "return_offsets_mapping"}


def unwrap_prompt(prompt: Prompt) -> str | list[Segment]:
    return prompt.text if isinstance(prompt, ImagePrompt) else prompt


def join_prompt(prompt: Prompt) -> str:
    if isinstance(prompt, str) or isinstance(prompt := unwrap_prompt(prompt), str):
        return prompt
    texts = [text for text, _ in prompt]
    reserve_memory(4 * sum(map(len, texts)))
    return "".join(texts)


def estimate_prompt_bytes(prompt: Prompt) -> int:
    if isinstance(prompt := unwrap_prompt(prompt), str):
        return getsizeof(prompt)
    return sum(SEGMENT_BYTES + getsizeof(text) for text, _ in prompt)


class PromptEncoder:
    """Finds the tokens of one prompt, on the CPU and without row layout."""

    def __init__(self, encoder: Encoder) -> None:
        self._encoder, self.model = encoder, encoder.model

    def tokenize(self, prompt: Prompt, unit: str | None) -> Tokens:
        """With an offset `unit`, the result also has spans in that unit and word ids."""
        if isinstance(prompt, str):
            return self.encode_texts([prompt], False, unit)[0]
        if isinstance(prompt, ImagePrompt):
            return prompt.expand_markers(self.tokenize(prompt.text, unit))
        reserve_memory(SEGMENT_BYTES * len(prompt))
        prefixed_contexts, prefix_token_count = self._prefix_rule
        texts = [_PREFIX + t if tag in prefixed_contexts else t for t, tag in prompt if tag < 0]
        tokens, starts = self.encode_texts(texts, True, unit)
        reserve_memory((48 if unit else 12) * len(tokens.ids))

        # Drops the prefixes' tokens, and interleaves the rest with the special tokens.
        tags = np.array([tag for _, tag in prompt], np.int32)
        is_text, is_prefixed = tags < 0, np.isin(tags, prefixed_contexts)
        is_retained = np.ones(len(tokens.ids), bool)
        is_retained[starts[:-1][is_prefixed[is_text], None] + np.arange(prefix_token_count)] = False
        counts = np.ones(len(prompt), np.int64)
        counts[is_text] = np.diff(starts) - prefix_token_count * is_prefixed[is_text]
        ids = np.repeat(tags, counts)
        in_text = ids < 0
        ids[in_text] = tokens.ids[is_retained]
        if unit is None:
            return Tokens(ids, _EMPTY_ARRAY, _EMPTY_ARRAY)

        # Spans and word ids start again in each segment, so each segment's are shifted.
        lengths = np.array([_measure_text(text, unit) for text, _ in prompt], np.int32)
        spans, words = np.zeros((len(ids), 2), np.int32), np.zeros(len(ids), np.int32)
        spans[in_text] = tokens.spans.reshape(-1, 2)[is_retained]
        spans[~in_text, 1] = lengths[~is_text]
        shifts = lengths.cumsum() - lengths - _measure_text(_PREFIX, unit) * is_prefixed
        spans += np.repeat(shifts, counts)[:, None]
        words[in_text], counts = tokens.word_ids[is_retained], counts[counts > 0]
        ends = counts.cumsum()
        first_words = words[ends - counts]
        word_counts = words[ends - 1] - first_words + 1
        words += np.repeat(word_counts.cumsum() - word_counts - first_words, counts)
        return Tokens(ids, spans.ravel(), words)

    def encode_texts(self, texts: list[str], splits: bool, unit: str | None) -> tuple[Tokens, I64]:
        """Returns the tokens and the row offsets. `splits` is `split_special_tokens`."""
        options = {**_IDS_ONLY, "split_special_tokens": splits}
        if unit:
            options.update(return_offsets_mapping=True, return_word_ids=True, offset_unit=unit)
        try:
            batch = self._encoder.encode(texts, options)
        except InvalidTextError as error:
            raise InvalidTextError(error.reason, "messages") from None
        spans = batch.get("offset_mapping", _EMPTY_ARRAY).ravel()
        words = batch.get("word_ids", _EMPTY_ARRAY)
        return Tokens(batch["input_ids"], spans, words), batch["row_offsets"]

    def find_ids(self, text: str) -> list[int]:
        return self.tokenize(text, None).ids.tolist()  # type: ignore[no-any-return]

    @lazy_property
    def _prefix_rule(self) -> tuple[list[int], int]:
        """The contexts in which a text needs `_PREFIX`, and the token count of `_PREFIX`."""
        token = next((t.content for t in self.model.reference.added_tokens if t.special), "")
        previous, ids = {AFTER_TOKEN: token, AFTER_TEXT: _PREFIX}, self.find_ids
        contexts = [c for c, text in previous.items() if ids(text + "a") != ids(text) + ids("a")]
        return contexts, len(ids(_PREFIX))


def _measure_text(text: str, unit: str) -> int:
    if unit == "char" or text.isascii():
        return len(text)
    return len(text.encode()) if unit == "byte" else len(text.encode("utf-16-le")) // 2


class ChatCounts(NamedTuple):
    """As `Counts`, with an entry for each conversation."""

    counts: I64
    windows: I64 | None
    device: str
    dropped_messages: I64 | None
    """With `truncation="messages"`: how many were dropped. `counts` excludes them."""
    dropped_message_indices: list[list[int]] | None


class TurnSpans(NamedTuple):
    ranges: list[tuple[int, int]]  # Of the assistant's turns, in characters of the prompt.
    includes_overlap: bool  # Whether a range includes a token that starts before it and ends in it.


class SampledPrefix(NamedTuple):
    """`ids` replace the first `replaced_count` tokens of a prompt, and have no offsets."""

    ids: I32
    replaced_count: int

    def splice_tokens(self, tokens: Tokens) -> Tokens:
        count, start = len(self.ids) if len(tokens.spans) else 0, self.replaced_count
        reserve_memory(16 * (len(self.ids) + len(tokens.ids)))
        spans = np.append(np.zeros(2 * count, np.int32), tokens.spans[2 * start :])
        words = np.append(np.full(count, -1, np.int32), tokens.word_ids[start:])
        return Tokens(np.append(self.ids, tokens.ids[start:]), spans, words)


class ChatCall:
    """As `Call`, with a row for each prompt. Offsets refer to `texts`."""

    def __init__(
        self,
        encoder: Encoder,
        prompt_encoder: PromptEncoder,
        prompts: list[Prompt],
        options: dict[str, Any],
        dropped_indices: list[list[int]] | None = None,
        assistant_spans: list[TurnSpans] | None = None,
        prefixes: Sequence[SampledPrefix | None] = (),
    ) -> None:
        self._encoder, self._prompt_encoder, self._options = encoder, prompt_encoder, options
        self._prompts, self._dropped_indices = prompts, dropped_indices
        self._assistant_spans, self._prefixes = assistant_spans, prefixes
        self._has_images = ImagePrompt in (prompt_types := set(map(type, prompts)))
        self._tokenizes_rows = self._has_images or list in prompt_types or any(prefixes)
        self.images = [i for p in prompts if isinstance(p, ImagePrompt) for i in p.images]
        self.texts = list(map(join_prompt, prompts))
        self.size = self.most_tokens = sum(map(len, self.texts))
        if not _BOUNDED_OPTIONS.issuperset(options):
            self.most_tokens = encoder.prepare(self.texts, None, options).most_tokens
        if any(prefixes):  # Padding can repeat the longest for each row.
            self.most_tokens += len(prompts) * max(len(prefix.ids) for prefix in prefixes if prefix)
        if self.images:  # Padding can repeat their tokens for each row, and `stride` each window.
            copy_count = len(prompts) + (options.get("stride") or 0)
            self.most_tokens += copy_count * sum(len(image.ids) for image in self.images)

    def encode(self) -> Batch:
        mask_unit = None if self._assistant_spans is None else "char"
        try:
            if self._tokenizes_rows or mask_unit:
                call = self._encoder.prepare(self.texts, None, self._options)
                options = call.resolved.options
                with_offsets = options.return_offsets_mapping or options.return_word_ids
                unit = options.offset_unit if with_offsets else None
                batch = self._build_batch(call, *(tokens := self._tokenize(unit or mask_unit)))
                if mask_unit:
                    tokens = tokens if unit in (None, mask_unit) else self._tokenize(mask_unit)
                    batch["assistant_masks"] = self._build_masks(*tokens)
            else:
                batch = self._encoder.encode(self.texts, self._options)
        except TokenportError as error:
            raise self._rename_field(error) from None
        if self._dropped_indices is not None:
            batch["dropped_messages"], batch["dropped_message_indices"] = self._report_dropped()
        return batch

    def count(self) -> ChatCounts:
        try:
            call = self._encoder.prepare(self.texts, None, self._options)
            tokens = self._tokenize(None) if self._tokenizes_rows else None
            counts = call.count() if tokens is None else call.build_counts(tokens[1], "cpu")
            if tokens and self.images and counts.windows is not None:
                for row, (ranges, _) in enumerate(plan_rows(call, *tokens, self._prompts)):
                    counts.windows[row] = counts.windows[row] and len(ranges)
        except TokenportError as error:
            raise self._rename_field(error) from None
        return ChatCounts(*counts, *self._report_dropped())

    def _report_dropped(self) -> tuple[I64 | None, list[list[int]] | None]:
        indices = self._dropped_indices
        return None if indices is None else np.fromiter(map(len, indices), np.int64), indices

    def _build_masks(self, tokens: Tokens, row_offsets: I64) -> Any:
        """The mask is passed as word ids, to be truncated and padded as the ids are."""
        reserve_memory(4 * len(tokens.ids))
        mask = np.zeros(len(tokens.ids), np.int32)
        starts, ends = tokens.spans[::2].data, tokens.spans[1::2].data
        rows = zip(self._assistant_spans or (), pairwise(row_offsets.data), strict=True)
        for (ranges, overlaps), row in rows:
            find_first, edges = (bisect_right, ends) if overlaps else (bisect_left, starts)
            for start, stop in ranges:
                mask[find_first(edges, start, *row) : bisect_left(starts, stop, *row)] = 1
        call = self._encoder.prepare(self.texts, None, self._options | _MASK_OPTIONS)
        masks = self._build_batch(call, tokens._replace(word_ids=mask), row_offsets)["word_ids"]
        return np.maximum(masks, 0, out=masks)

    def _build_batch(self, call: Call, tokens: Tokens, row_offsets: I64) -> Batch:
        if self._has_images:
            return build_image_batch(call, tokens, row_offsets, self._prompts)
        return call.build_batch(tokens, row_offsets)

    def _tokenize(self, unit: str | None) -> tuple[Tokens, I64]:
        """Returns the concatenated tokens of all prompts, and their row offsets."""
        if not self._tokenizes_rows:
            return self._prompt_encoder.encode_texts(self.texts, False, unit)
        rows = [self._prompt_encoder.tokenize(prompt, unit) for prompt in self._prompts]
        for row, prefix in enumerate(self._prefixes):
            rows[row] = prefix.splice_tokens(rows[row]) if prefix else rows[row]
        starts = np.cumsum([0, *(len(row.ids) for row in rows)])
        if len(rows) == 1:
            return rows[0], starts
        reserve_memory(16 * int(starts[-1]))
        return Tokens(*(np.concatenate(column) for column in zip(*rows, strict=True))), starts

    def _rename_field(self, error: TokenportError) -> TokenportError:
        """Replaces `texts` in `error.field` by `messages`, which is what the caller sent."""
        if not (error.field or "").startswith("texts"):
            return error
        row = str(error.field).removeprefix("texts") if len(self._prompts) > 1 else ""
        return type(error)(error.reason, f"messages{row}")
