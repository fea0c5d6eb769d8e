"""Incremental decoding, with the state in a `DecodeStream` or in a string that the caller keeps.

Such a string is untrusted input. It is the Base64 of `_STATE_HEADER`, the decoder's state, and the
text that is buffered for a stop string (or, once the stream has stopped, the reason).
"""

import binascii
import struct
from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple, Self

from tokenport.decoding.decoder import INITIAL_STATES, Decoder
from tokenport.decoding.incremental import AFTER_PROMPT, END, MORE, SKIPS_SPECIAL
from tokenport.decoding.rows import ID_LIMIT, IdRows, read_rows
from tokenport.decoding.stops import MAX_STOP_CHARS, StopMatcher, build_matcher, remove_markers
from tokenport.errors import InvalidRequestError, LimitError
from tokenport.runtime.supervision import reserve_memory

MAX_STATE_CHARS = 4096
MAX_SEARCH_COST = 1 << 26
"""A call's new characters times its stop strings."""
_STATE_VERSION = 1
_STATE_HEADER = struct.Struct("<BBH")
"""The version, the status (0 until the stream stops), and the bytes of the decoder's state."""
_STOPPED_BY_ID = 2  # The status after a stop string is 1.
_STREAM_BATCH_SIZE = 256


class DecodeStream:
    """One generation's text. It never retracts text. Use it from one thread at a time."""

    __slots__ = ("_buffer", "_decoder", "_decoder_if_no_stops", "_record", "_stops", "stopped")

    def __init__(self, decoder: Decoder, prompt_ids: Any, skips: bool, *stop_options: Any) -> None:
        """`skips` and `stop_options` are the arguments of `build_matcher`."""
        states = [INITIAL_STATES[bool(skips)]]
        if type(prompt_ids) is not tuple or prompt_ids:
            decoder.decode_rows([prompt_ids], states, AFTER_PROMPT, "prompt_ids")
        self._decoder, self._stops = decoder, build_matcher(decoder, skips, *stop_options)
        self._record: list[Any] = [states[0], ""]
        self._decoder_if_no_stops = decoder if self._stops is None else None
        """Lets `step_streams` check the decoder and the absence of stops in one pass."""
        self._buffer = ""
        self.stopped: str | int | None = None
        """The stop string or stop token id that ended the stream. Later steps return no text."""

    def __copy__(self) -> Self:
        """An independent branch, as for a beam search."""
        clone = object.__new__(type(self))
        for name in self.__slots__:
            setattr(clone, name, getattr(self, name))
        clone._record = self._record.copy()
        return clone

    def step(self, ids: Any) -> str:
        """Takes one id or several, and returns the new text that later ids cannot change."""
        previous_state = self._record[0]
        self._decoder.step_stream(ids, self._record)
        text: str = self._record[1]
        if self._stops is None:
            return text
        return self._apply_stops(text, self._stops, ids, previous_state, MORE)

    def flush(self) -> str:
        """Returns the buffered text. An incomplete character becomes U+FFFD."""
        self._decoder.step_stream([], self._record, END)
        state, text = self._record
        return self._apply_stops(text, self._stops, [], state, END) if self._stops else text

    def _apply_stops(self, text: str, stops: StopMatcher, ids: Any, old: bytes, ending: int) -> str:
        """`text` is what `ids` decoded to, starting in the state `old`."""
        if self.stopped is not None:
            return ""
        if marked := stops.decode_with_markers(ids, old, ending):
            text, self._record[0] = marked
        elif not self._buffer and len(self._record[0]) == 1 and stops.first_chars.isdisjoint(text):
            return text
        text = self._buffer + text
        text, self._buffer, self.stopped = stops.split_text(text, self._record[0], ending)
        return text


def step_streams(decoder: Decoder, streams: Sequence[DecodeStream], ids: Any) -> list[str]:
    """`step` for each stream, in one kernel call. An error leaves all streams unchanged."""
    rows = ids if type(ids) is list else _read_step_rows(ids)
    try:
        records = [stream._record for stream in streams if stream._decoder_if_no_stops is decoder]
        if has_stops := len(records) < len(streams):
            records = [stream._record for stream in streams if stream._decoder is decoder]
        is_valid = len(records) == len(streams) == len(set(streams))
    except (AttributeError, TypeError):
        is_valid = False
    if not is_valid:
        raise InvalidRequestError("must list this tokenizer's streams, each once", "streams")
    if len(rows) != len(streams):
        raise InvalidRequestError(f"has {len(rows)} entries for {len(streams)} streams", "ids")
    if not has_stops:
        return decoder.step_all(rows, records)
    states = [record[0] for record in records]
    texts = decoder.step_all(rows, records)
    for index, (stream, state) in enumerate(zip(streams, states, strict=True)):
        if (stops := stream._stops) is not None:
            texts[index] = stream._apply_stops(texts[index], stops, rows[index], state, MORE)
    return texts


def _read_step_rows(ids: Any) -> IdRows:
    """A tensor of one dimension has one id for each stream."""
    return ids.tolist() if getattr(ids, "ndim", None) == 1 else read_rows(ids, drops_padding=False)


class StreamStep(NamedTuple):
    texts: list[str]
    states: list[str | None]
    """For the next call. None once a stream is flushed."""
    stopped: list[str | int | None]


class _ParsedState(NamedTuple):
    decoder_state: bytes
    buffer: str
    stopped: str | int | None


def decode_step(
    decoder: Decoder, ids: Any, states: Any, prompt_ids: Any, flush: bool, skips: bool, *stop: Any
) -> StreamStep:
    """Implements `Tokenizer.decode_step`. `skips` and `stop` are for `build_matcher`."""
    rows, stops = _read_step_rows(ids), build_matcher(decoder, skips, *stop)
    count, ending = len(rows), END if flush else MORE
    if states is not None and (not isinstance(states, list | tuple) or len(states) != count):
        raise InvalidRequestError(f"must be a list of {count} states, one for each row", "states")
    reserve_memory(200 * count)
    states = states or [None] * count
    parsed = _parse_states(decoder, states, INITIAL_STATES[bool(skips)])
    before = [item.decoder_state for item in parsed]
    if prompt_ids is not None:
        _apply_prompts(decoder, prompt_ids, states, before)
    texts = decoder.decode_rows(rows, after := before.copy(), ending)
    if stops and (char_count := sum(map(len, texts))) * stops.stop_count > MAX_SEARCH_COST:
        cost = f"{char_count} characters times {stops.stop_count} stop strings"
        reason = f"{cost} is over the limit of {MAX_SEARCH_COST}; send fewer ids at a time"
        raise LimitError(reason, "ids")

    result = StreamStep(texts, [None] * count, [None] * count)
    for row, (_, buffer, stopped) in enumerate(parsed):
        if stopped is not None:
            texts[row] = ""
        elif stops is not None:
            if marked := stops.decode_with_markers(rows[row], before[row], ending):
                texts[row], after[row] = marked
            texts[row], buffer, stopped = stops.split_text(buffer + texts[row], after[row], ending)
        elif buffer:
            texts[row], buffer = remove_markers(buffer) + texts[row], ""
        result.stopped[row] = stopped
        if not flush:
            if len(state := after[row]) == 1 and not buffer and stopped is None:
                result.states[row] = _serialize_mode(state)
            else:
                result.states[row] = _serialize_state(state, buffer, stopped)
        if not (row + 1) % _STREAM_BATCH_SIZE:
            batch = result.states[row + 1 - _STREAM_BATCH_SIZE : row]
            reserve_memory(sum(map(len, filter(None, batch))))
    return result


def _apply_prompts(decoder: Decoder, prompt_ids: Any, states: Any, targets: list[bytes]) -> None:
    """Advances each decoder state in `targets` past its prompt, where `states` has None."""
    prompts = read_rows(prompt_ids, drops_padding=False, field="prompt_ids")
    if len(prompts) != len(states):
        raise InvalidRequestError(f"has {len(prompts)} rows, not {len(states)}", "prompt_ids")
    if isinstance(prompts, list):
        prompts = [[] if prompt is None else prompt for prompt in prompts]
    decoder.decode_rows(prompts, advanced := targets.copy(), AFTER_PROMPT, "prompt_ids[{}]")
    for index, state in enumerate(states):
        if state is None:
            targets[index] = advanced[index]


def _parse_states(decoder: Decoder, states: Any, initial_state: bytes) -> list[_ParsedState]:
    # Most streams buffer nothing, and so have the same state.
    memo: dict[str | None, _ParsedState] = {None: _ParsedState(initial_state, "", None)}
    for index, state in enumerate(states):
        is_short = state is None or (isinstance(state, str) and len(state) <= MAX_STATE_CHARS)
        if not (is_short and state in memo):
            if not is_short or not (parsed := _parse_state(decoder, state, initial_state[0])):
                reason = "is not a state that a previous step with this model returned"
                raise InvalidRequestError(reason, f"states[{index}]")
            reserve_memory(400 + 2 * len(state))
            memo[state] = parsed
    return list(map(memo.__getitem__, states))


def _parse_state(decoder: Decoder, serialized: str, skip_flag: int) -> _ParsedState | None:
    """Returns None if `serialized` is invalid. `skip_flag` replaces the mode's SKIPS_SPECIAL."""
    try:
        packed = binascii.a2b_base64(serialized, strict_mode=True)
        version, status, size = _STATE_HEADER.unpack_from(packed)
        state, tail = packed[_STATE_HEADER.size :][:size], packed[_STATE_HEADER.size + size :]
        text = tail.decode(errors="strict" if status else "surrogatepass")
        reason = int(text) if status == _STOPPED_BY_ID else text
    except (ValueError, struct.error):
        return None
    is_well_formed = (version, size) == (_STATE_VERSION, len(state)) and len(text) <= MAX_STOP_CHARS
    is_well_formed &= isinstance(reason, str) or 0 <= reason < ID_LIMIT
    if not (is_well_formed and decoder.is_valid_state(state)):
        return None
    state = bytes([(state[0] & ~SKIPS_SPECIAL) | skip_flag]) + state[1:]
    return _ParsedState(state, "", reason) if status else _ParsedState(state, text, None)


def _serialize_state(state: bytes, buffer: str, stopped: str | int | None) -> str:
    status = _STOPPED_BY_ID if isinstance(stopped, int) else int(stopped is not None)
    header = _STATE_HEADER.pack(_STATE_VERSION, status, len(state))
    text = str(stopped if status else buffer).encode(errors="surrogatepass")  # It may have markers.
    return binascii.b2a_base64(header + state + text, newline=False).decode()


_serialize_mode = lru_cache(16)(lambda state: _serialize_state(state, "", None))
"""For the common stream, whose state is only its mode."""
