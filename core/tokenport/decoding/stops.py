"""Finds stop strings and stop token ids in a stream that is decoded incrementally.

A skipped special token leaves no text to search. If a stop string contains one, a marker represents
it in both that string and the text. Markers are lone surrogates, which decoding never produces.
A stop token id is a pattern that consists of its marker.
"""

from bisect import bisect_left
from typing import Any

import numpy as np

from tokenport.decoding.decoder import INITIAL_STATES, Decoder
from tokenport.decoding.incremental import AFTER_PROMPT, END
from tokenport.decoding.rows import read_row, to_row
from tokenport.errors import InvalidRequestError, InvalidTextError, LimitError
from tokenport.runtime.supervision import check_cancelled, reserve_memory

MAX_STOP_COUNT, MAX_STOP_CHARS = 256, 256
_SEARCH_BATCH_CHARS = 1 << 15
_MAX_SET_LOOKUPS, _SHORT_TEXT_CHARS = 1 << 10, 64
_FIRST_MARKER, _MAX_MARKERS, _BYTES_PER_MARKER = 0xD800, 0x7FF, 128
_EMITTED_END = "\udfff"  # In a buffer, follows emitted text that is retained only for the search.


class StopMatcher:
    def __init__(self, decoder: Decoder, skips: bool, stop: Any, ids: Any, includes: bool) -> None:
        strings = [stop] if isinstance(stop, str) else () if stop is None else stop
        if not isinstance(strings, list | tuple | set | frozenset):
            raise InvalidRequestError("must be a string or a list of strings", "stop")
        if (count := len(strings)) > MAX_STOP_COUNT:
            raise LimitError(f"has {count} strings, over the limit of {MAX_STOP_COUNT}", "stop")
        for index, string in enumerate(strings):
            _validate_stop(string, f"stop[{index}]")
        self._decoder, self._includes_stop = decoder, bool(includes)
        token_ids = _read_stop_ids(decoder, ids) if _has_items(ids) else ()
        self._markers = {token_id: chr(_FIRST_MARKER + i) for i, token_id in enumerate(token_ids)}
        self._stops_by_pattern: dict[str, str | int] = {string: string for string in strings}
        self._stops_by_pattern |= {marker: token_id for token_id, marker in self._markers.items()}
        self.stop_count = len(self._stops_by_pattern)
        for string in sorted(strings) if skips else ():
            self._stops_by_pattern.setdefault(self._insert_markers(string), string)
        self._patterns: list[str] = sorted(self._stops_by_pattern)
        self._max_length = max(map(len, self._patterns), default=0)
        self.first_chars = frozenset(pattern[0] for pattern in self._patterns)

    def _insert_markers(self, string: str) -> str:
        token_ids, markers = self._decoder.special_token_ids, self._markers
        lengths = self._decoder.special_token_lengths
        if lengths.keys().isdisjoint(string):
            return string
        for start in range(len(string)):
            for length in lengths.get(string[start : start + 1], ()):
                if (token := string[start : start + length]) in token_ids:
                    marker = markers.setdefault(token_ids[token], chr(_FIRST_MARKER + len(markers)))
                    string = string.replace(token, marker)
                    break
        if len(markers) > _MAX_MARKERS:
            raise LimitError(f"contains over {_MAX_MARKERS} different special tokens", "stop")
        return string

    def decode_with_markers(self, ids: Any, state: bytes, ending: int) -> tuple[str, bytes] | None:
        """The text and the state after the valid `ids`, or None if none of them has a marker."""
        markers = self._markers
        if not markers or (type(ids) is int and ids not in markers):
            return None
        row = read_row(to_row(ids), "ids")
        if len(row) < _MAX_SET_LOOKUPS and markers.keys().isdisjoint(row.data):
            return None
        texts, states, start, decode_rows = list[str](), [state], 0, self._decoder.decode_rows
        for index in np.flatnonzero(np.isin(row, list(markers))):
            reserve_memory(_BYTES_PER_MARKER)
            end, marker = index + self._includes_stop, markers[row[index]]
            # At a stop id vLLM drops an incomplete character, which AFTER_PROMPT leaves buffered.
            part_ending = AFTER_PROMPT if type(self._stops_by_pattern.get(marker)) is int else END
            texts += *decode_rows([row[start:end]], states, part_ending), marker
            start = int(index) + 1
            if marker in self._stops_by_pattern:
                return "".join(texts), states[0]
        texts += decode_rows([row[start:]], states, ending)
        return "".join(texts), states[0]

    def split_text(self, text: str, state: bytes, ending: int) -> tuple[str, str, str | int | None]:
        """Of the stable `text`: what to emit, what to buffer, and the stop string or id found."""
        emitted, _, pending = text.rpartition(_EMITTED_END)
        text, start = emitted + pending, len(emitted)
        # A stop string in byte tokens ends their run, so the search includes the buffered run.
        searched = text if len(state) == 1 else text + self._decoder.get_buffered_text(state)
        if len(searched) < _SHORT_TEXT_CHARS and self.first_chars.isdisjoint(searched):
            return remove_markers(pending), "", None
        if (match := self._find_first_match(searched)) is not None:
            end = match[0] + len(match[1]) * self._includes_stop
            return remove_markers(searched[start:end]), "", self._stops_by_pattern[match[1]]
        partial = len(text) if ending == END else self._find_partial_match(text)
        end = len(text) if self._includes_stop else max(start, partial)
        context = text[partial:end] + _EMITTED_END if partial < end else ""
        return remove_markers(text[start:end]), context + text[end:], None

    def _find_first_match(self, text: str) -> tuple[int, str] | None:
        """The start and pattern of the match that ends first, and of those the longest.

        With this rule, the result does not depend on how the text was divided into steps.
        """
        for begin in range(0, len(text), _SEARCH_BATCH_CHARS):
            if begin:
                check_cancelled()
            bounds = max(0, begin - self._max_length), begin + _SEARCH_BATCH_CHARS
            if matches := [
                (start + len(pattern), start, pattern)
                for pattern in self._patterns
                if (start := text.find(pattern, *bounds)) >= 0
            ]:
                return min(matches)[1:]
        return None

    def _find_partial_match(self, text: str) -> int:
        """The start of the longest suffix of `text` that begins a pattern, or `len(text)`."""
        patterns = self._patterns
        for start in range(max(0, len(text) - self._max_length + 1), len(text)):
            if text[start] in self.first_chars:
                index = bisect_left(patterns, suffix := text[start:])
                if index < len(patterns) and patterns[index].startswith(suffix):
                    return start
        return len(text)


def build_matcher(
    decoder: Decoder, skips_special: bool, stop: Any, stop_ids: Any, includes_stop: bool
) -> StopMatcher | None:
    has_stops = _has_items(stop) or _has_items(stop_ids)
    return StopMatcher(decoder, skips_special, stop, stop_ids, includes_stop) if has_stops else None


def _has_items(value: Any) -> bool:
    return bool(value) if isinstance(value, list | tuple) else value is not None


def _read_stop_ids(decoder: Decoder, ids: Any) -> list[int]:
    row = read_row(list(ids) if isinstance(ids, set | frozenset) else ids, "stop_token_ids")
    if (count := len(row)) > MAX_STOP_COUNT:
        raise LimitError(f"has {count} ids, over the limit of {MAX_STOP_COUNT}", "stop_token_ids")
    decoder.decode_rows([row], INITIAL_STATES[True], END, "stop_token_ids")  # Rejects unknown ids.
    return sorted(set(row.tolist()))


def remove_markers(text: str) -> str:
    """Also removes the part of a buffer that has been emitted."""
    return text if text.isascii() else text.split(_EMITTED_END)[-1].encode(errors="ignore").decode()


def _validate_stop(stop: Any, field: str) -> None:
    if not isinstance(stop, str) or not stop:
        raise InvalidRequestError("must be a string that is not empty", field)
    if len(stop) > MAX_STOP_CHARS:
        raise LimitError(f"has {len(stop)} characters, over the limit of {MAX_STOP_CHARS}", field)
    if remove_markers(stop) != stop:
        raise InvalidTextError("has a lone surrogate", field)
