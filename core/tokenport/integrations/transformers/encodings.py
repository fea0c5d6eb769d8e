"""Builds the `tokenizers.Encoding` of a result's row on first access.

Most callers need no offsets or word ids, so the first access encodes the texts again with them.
"""

import sys
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, partialmethod
from types import SimpleNamespace
from typing import Any

import numpy as np
import orjson
from tokenizers import Encoding
from transformers import BatchEncoding, TokenizersBackend

from tokenport.errors import InvalidRequestError
from tokenport.integrations.transformers.backend_tracker import CompiledBackend
from tokenport.integrations.transformers.plans import TENSORS, Keywords
from tokenport.results import Batch

_ALL_OUTPUTS = dict.fromkeys((*TENSORS.values(), "return_sequence_ids", "return_word_ids"), True)
_TEXT_OFFSETS: Keywords = {"add_special_tokens": False, "return_offsets_mapping": True}
# The arrays of an `Encoding`'s state, and the keys of those that it names differently.
_STATE_ARRAYS = "input_ids", *TENSORS
_STATE_KEYS = {"input_ids": "ids", "token_type_ids": "type_ids", "offset_mapping": "offsets"}


@dataclass(eq=False, repr=False)
class LazyEncodings(Sequence[Any]):
    _compiled: CompiledBackend
    _options: dict[str, Any]
    _texts: Any
    _pairs: Any
    _row_count: int

    def __len__(self) -> int:
        return self._row_count

    def __getitem__(self, index: Any) -> Any:
        row = range(self._row_count)[index]
        if isinstance(row, range):
            return [self[each] for each in row]
        if row not in self._cache:
            self._cache[row] = encoding = Encoding()
            fields = self._build_state(row) | {"overflowing": self._build_windows(row)}
            encoding.__setstate__(orjson.dumps(fields, option=orjson.OPT_SERIALIZE_NUMPY))
        return self._cache[row]

    @cached_property
    def offset_rows(self) -> list[Any]:
        """Objects with only an `Encoding`'s `offsets`, which are several times faster to build."""
        rows = self._batch.rows("offset_mapping")
        return [SimpleNamespace(offsets=zip(*row.T.tolist(), strict=True)) for row in rows]

    def get_labels(self, name: str, row: int) -> list[int | None]:
        """Returns the row's `word_ids` or `sequence_ids`, with None in place of -1."""
        return [None if label < 0 else label for label in self._get_row(name, row).tolist()]

    def get_tokens(self, row: int) -> list[str]:
        ids = self._get_row("input_ids", row)
        tokens: list[str] = self._compiled.token_strings[ids].tolist()
        sample = int(self._batch.get("overflow_to_sample_mapping", range(self._row_count))[row])
        for index in self._compiled.shows_matched_text[ids].nonzero()[0].tolist():
            if (sequence := self._get_row("sequence_ids", row).item(index)) >= 0:
                word = self._get_row("word_ids", row).item(index)
                key = ids.item(index), word, self._get_row("offset_mapping", row).item(index, 1)
                tokens[index] = self._get_matched_tokens(sample, sequence).get(key, tokens[index])
        return tokens

    @cached_property
    def _batch(self) -> Batch:
        options = self._options | _ALL_OUTPUTS | {"dtype": "int32"}
        return self._compiled.tokenizer.encode(self._texts, self._pairs, **options)

    @cached_property
    def _cache(self) -> dict[Any, Any]:
        """Has `Encoding`s by row, rows by array name, and matched tokens by sample and sequence."""
        return {}

    def _get_row(self, name: str, row: int) -> Any:
        if name not in self._cache:
            self._cache[name] = self._batch.rows(name)
        return self._cache[name][row]

    def _get_matched_tokens(self, sample: int, sequence: int) -> Any:
        """Returns the reference's token strings for one text, by id, word id and end offset."""
        if (sample, sequence) not in self._cache:
            compiled, text = self._compiled, (self._texts, self._pairs)[sequence][sample]
            splits = self._options.get("split_special_tokens", False)
            as_words = self._options.get("is_split_into_words", False)
            reference = compiled.splitting_reference if splits else compiled.tokenizer.reference
            encoding = reference.encode(text, is_pretokenized=as_words, add_special_tokens=False)
            options: Keywords = {"is_split_into_words": as_words, "split_special_tokens": splits}
            # The reference's own offsets shift after a character that Precompiled deletes.
            offsets = compiled.tokenizer.encode([text], **options | _TEXT_OFFSETS)["offset_mapping"]
            keys = zip(encoding.ids, encoding.word_ids, offsets[:, 1].tolist(), strict=True)
            self._cache[sample, sequence] = dict(zip(keys, encoding.tokens, strict=True))
        return self._cache[sample, sequence]

    def _build_state(self, row: int) -> dict[str, Any]:
        """Returns the row in the form that `Encoding.__setstate__` takes."""
        ranges = {}
        for sequence in range(1 if self._pairs is None else 2):
            (indexes,) = (self._get_row("sequence_ids", row) == sequence).nonzero()
            start, end = (indexes[0], indexes[-1] + 1) if len(indexes) else (0, 0)
            ranges[str(sequence)] = {"start": start, "end": end}
        state = {_STATE_KEYS.get(name, name): self._get_row(name, row) for name in _STATE_ARRAYS}
        state |= {"tokens": self.get_tokens(row), "words": self.get_labels("word_ids", row)}
        return state | {"overflowing": [], "sequence_ranges": ranges}

    def _build_windows(self, row: int) -> list[dict[str, Any]]:
        """Returns the states of a sample's further windows, if `row` is its first row."""
        if (samples := self._batch.get("overflow_to_sample_mapping")) is not None:
            first, end = np.searchsorted(samples, [samples[row], samples[row] + 1]).tolist()
            return list(map(self._build_state, range(row + 1, end))) if row == first else []
        if "truncated" in self._batch and self._batch["truncated"][row]:
            texts, pairs = (side and side[row : row + 1] for side in (self._texts, self._pairs))
            options = self._options | {"return_overflowing_tokens": True}
            with suppress(InvalidRequestError):  # `longest_first` on a pair gives no windows.
                return LazyEncodings(self._compiled, options, texts, pairs, 0)._build_windows(0)
        return []


class LazyBatchEncoding(BatchEncoding):  # type: ignore[misc]
    """Reads tokens, word ids and sequence ids from arrays. Pickles as a `BatchEncoding`."""

    _encodings: Any

    def __reduce__(self) -> tuple[Any, ...]:
        return BatchEncoding, (self.data, self.encodings)

    @property
    def encodings(self) -> Any:
        if isinstance(self._encodings, LazyEncodings):
            if sys._getframe(1).f_code is TokenizersBackend.apply_chat_template.__code__:
                return self._encodings.offset_rows  # It reads each once, for assistant masks.
            self._encodings = list(self._encodings)
        return self._encodings

    def _read_row(self, name: str, batch_index: int = 0) -> Any:
        if not isinstance(lazy := self._encodings, LazyEncodings):
            return getattr(super(), name)(batch_index)
        if name == "tokens":
            return lazy.get_tokens(batch_index)
        return lazy.get_labels(name, batch_index)

    tokens = partialmethod(_read_row, "tokens")
    word_ids = partialmethod(_read_row, "word_ids")
    sequence_ids = partialmethod(_read_row, "sequence_ids")


def build_batch_encoding(data: dict[str, Any], encodings: LazyEncodings, side_count: int) -> Any:
    """The constructor would copy `data` key by key, and make the first `Encoding`."""
    result = object.__new__(LazyBatchEncoding)
    result.data, result._encodings, result._n_sequences = data, encodings, side_count
    return result
