"""Gathers a call's texts, pairs and words into one batch, and records which belong together."""

from collections.abc import Sequence
from itertools import chain
from typing import Any, NamedTuple

import numpy as np

from tokenport.batch.columns import flatten_word_column, read_column_texts, to_arrow_column
from tokenport.batch.texts import Texts, UnpackedTexts
from tokenport.errors import InvalidRequestError, TokenportError
from tokenport.jit import I64
from tokenport.kernels.rows import Samples
from tokenport.runtime.supervision import reserve_memory
from tokenport.runtime.threads import SINGLE_THREAD, Threads

_STRING_TYPES = str, bytes, bytearray, memoryview
_Side = tuple[Texts | UnpackedTexts, list[int] | None, bool]
"""`texts` or `text_pairs`; each sequence's word count; whether it was one bare sequence."""


class Inputs(NamedTuple):
    """A sequence is one text, or with `is_split_into_words` one text for each word."""

    texts: Texts | UnpackedTexts
    samples: Samples
    word_offsets: I64 | None
    """For sequences of words: the index in `texts` at which each begins, and the end."""


def gather_inputs(
    texts: Any, pairs: Any, as_words: bool, threads: Threads = SINGLE_THREAD
) -> Inputs:
    read = _read_words if as_words else _read_texts
    firsts, word_counts, first_is_single = read(texts, "texts", threads)
    count = len(firsts if word_counts is None else word_counts)
    if pairs is None:
        samples = Samples(count, 1, 0, 0)
    else:
        seconds, second_word_counts, second_is_single = read(pairs, "text_pairs", threads)
        second_count = len(seconds if second_word_counts is None else second_word_counts)
        if count != second_count and not (first_is_single or second_is_single):
            reason = f"has {second_count} entries for {count} texts; give one each"
            raise InvalidRequestError(f"{reason}, or one string for all", "text_pairs")
        sample_count = second_count if first_is_single else count
        samples = Samples(sample_count, not first_is_single, count, not second_is_single)
        firsts = firsts.pack(threads).concatenate(seconds.pack(threads), threads)
        if word_counts is not None:
            word_counts += second_word_counts or ()
    return Inputs(firsts, samples, None if word_counts is None else np.cumsum([0, *word_counts]))


def _read_texts(value: Any, field: str, threads: Threads) -> _Side:
    if isinstance(value, str):
        return UnpackedTexts((value,), field), None, True
    if isinstance(value, Texts):
        return value, None, False
    if (column := to_arrow_column(value, field)) is not None:
        return read_column_texts(column, field, threads), None, False
    if _is_sequence(value) or (isinstance(value, np.ndarray) and value.ndim):
        return UnpackedTexts(value, field), None, False
    type_name = type(value).__name__
    raise InvalidRequestError(f"must be a string or a list of strings, not {type_name}", field)


def _read_words(value: Any, field: str, threads: Threads) -> _Side:
    if (column := to_arrow_column(value, field)) is not None:
        words, counts = flatten_word_column(column, field)
    elif not _is_sequence(value):
        reason = "with is_split_into_words, must be a list of lists of words"
        raise InvalidRequestError(reason, field)
    elif (rows := tuple(value)) and isinstance(rows[0], str):
        return Texts.from_strings(rows, field), [len(rows)], True
    else:
        for index, row in enumerate(rows):
            if not isinstance(row, (list, tuple)):
                reason = "with is_split_into_words, must be a list of words"
                raise InvalidRequestError(reason, f"{field}[{index}]")
        reserve_memory(8 * sum(counts := list(map(len, rows))))
        words = tuple(chain.from_iterable(rows))
    try:
        return _read_texts(words, field, threads)[0].pack(), counts, False
    except TokenportError as error:
        if error.field is None or error.field == field:
            raise
        word, ends = int(error.field[len(field) + 1 : -1]), np.cumsum(counts)
        index = int(np.searchsorted(ends, word, "right"))
        word_field = f"{field}[{index}][{word - ends[index] + counts[index]}]"
        raise type(error)(error.reason, word_field) from None


def _is_sequence(value: Any) -> bool:
    return isinstance(value, Sequence) and not isinstance(value, _STRING_TYPES)
