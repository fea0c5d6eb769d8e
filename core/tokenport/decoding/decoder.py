"""Decodes a call's rows, in kernels or on the reference library, within the size limits."""

import codecs
from typing import Any

import numpy as np

from tokenport.decoding import incremental, kernels
from tokenport.decoding.incremental import END, INCOMPLETE_SHIFT, MORE
from tokenport.decoding.reference import ReferenceDecoder
from tokenport.decoding.rows import ID_LIMIT, FlatRows, IdRows, read_row, read_rows, to_row
from tokenport.decoding.table import DecodeTable, get_span, load_decode_table
from tokenport.errors import InvalidRequestError, LimitError
from tokenport.jit import I32
from tokenport.jit.cpython import decode_utf8
from tokenport.jit.struct_ref import StructRef
from tokenport.loading.model import Model
from tokenport.options import Resources
from tokenport.runtime.forks import lazy_property
from tokenport.runtime.supervision import check_cancelled, release_memory, reserve_memory
from tokenport.runtime.threads import Threads

INITIAL_STATES = bytes([0]), bytes([incremental.SKIPS_SPECIAL])
"""Indexed by `skip_special_tokens`."""
_NO_IDS, _NO_OFFSETS = np.zeros(0, np.int32), np.zeros(0, np.int64)
_BATCH_SIZE = 1 << 16
_States = bytes | list[bytes]
"""One initial state for all rows, or each stream's state."""


class Decoder:
    def __init__(self, model: Model, resources: Resources, threads: Threads) -> None:
        self._model, self._resources, self._threads = model, resources, threads
        self._max_result_bytes = resources.max_result_bytes
        self.special_token_ids = model.reference.special_token_ids

    @lazy_property
    def _table(self) -> DecodeTable:
        return load_decode_table(self._model.reference, self._model.info.model_vocab_size)

    @lazy_property
    def _workspace(self) -> StructRef[kernels.DecodeWorkspace]:
        return StructRef(kernels.DecodeWorkspace(self._table))

    @lazy_property
    def _fallback(self) -> ReferenceDecoder | None:
        table, reference = self._table, self._model.reference
        return None if table.is_exact else ReferenceDecoder(reference, table.has_byte_tokens)

    @lazy_property
    def special_token_lengths(self) -> dict[str, list[int]]:
        """By first character: the distinct lengths of special tokens, in descending order."""
        lengths: dict[str, list[int]] = {}
        for length, char in sorted({(-len(token), token[:1]) for token in self.special_token_ids}):
            lengths.setdefault(char, []).append(-length)
        return lengths

    @lazy_property
    def ids_by_token(self) -> dict[str, int]:
        """Of two ids with the same string, the reference returns the later or the added one."""
        reference = self._model.reference
        tokens = enumerate(reference.get_tokens(range(reference.id_limit)))
        ids = {token: token_id for token_id, token in tokens if token is not None}
        return ids | {added.content: added.id for added in reference.added_tokens}

    def decode(self, ids: Any, skip_special_tokens: bool) -> list[str]:
        rows = ids if type(ids) is list else read_rows(ids, skip_special_tokens)
        return self.decode_rows(rows, INITIAL_STATES[bool(skip_special_tokens)], END)

    def decode_rows(
        self, rows: IdRows, states: _States, ending: int, field: str = "ids[{}]"
    ) -> list[str]:
        """Returns the text that each row makes stable. Updates `states`, partly after an error.

        `field`, formatted with a row's index, names that row in errors.
        """
        if (row_count := len(rows)) > _BATCH_SIZE:
            reserve_memory(8 * row_count)
        if self._fallback is not None:
            return self._decode_by_reference(self._fallback, rows, states, ending, field)
        texts, address, ids, offsets = [""] * row_count, id(rows), _NO_IDS, _NO_OFFSETS
        if type(rows) is FlatRows:
            address, ids, offsets = 0, rows.ids, rows.offsets
        is_parallel = len(ids) >= kernels.MIN_PARALLEL_IDS and self._threads.get_count(2) > 1
        row = total_bytes = 0
        while row < row_count:
            end, size = row, 0
            if is_parallel and isinstance(rows, FlatRows) and isinstance(states, bytes):
                table, threads = self._table, self._threads
                end, size = kernels.decode_in_parallel(table, rows, states[0], texts, row, threads)
            if end == row:
                end, size = kernels.decode_burst.run(
                    self._workspace, address, ids, offsets, id(states), ending, id(texts), row
                )
            if end == row:
                texts[row], size = self._decode_row(rows, states, ending, field, row, total_bytes)
                end += 1
            elif row or end < row_count or is_parallel:
                reserve_memory(4 * size + kernels.STRING_OVERHEAD_BYTES * (end - row))
            row, total_bytes = end, total_bytes + size
            if total_bytes > self._max_result_bytes:
                raise _build_limit_error(total_bytes, self._max_result_bytes)
        return texts

    def step_stream(self, ids: Any, record: list[Any], ending: int = MORE) -> None:
        """Updates a stream's `record`, the list `[state, text]`. An error leaves it unchanged."""
        is_one_id = type(ids) is int and 0 <= ids < ID_LIMIT and self._fallback is None
        if not (is_one_id and kernels.step_stream.run(self._workspace, ids, id(record))):
            states = record[:1]
            texts = self.decode_rows([ids], states, ending, "ids")
            record[:] = states + texts

    def step_all(self, rows: IdRows, records: list[list[Any]]) -> list[str]:
        """Returns the texts. Updates the states in all `records`, or in none after an error."""
        texts, is_exact = [""] * len(records), self._fallback is None
        if is_exact and kernels.step_all.run(self._workspace, id(rows), id(records), id(texts)):
            return texts
        states = [record[0] for record in records]
        texts = self.decode_rows(rows, states, MORE)
        for record, state in zip(records, states, strict=True):
            record[0] = state
        return texts

    def get_buffered_text(self, state: bytes) -> str:
        """The complete characters in `state`, which an invalid byte could still replace."""
        if self._fallback is not None:
            return self._fallback.get_buffered_text(state)
        return state[1 : len(state) - (state[0] >> INCOMPLETE_SHIFT)].decode(errors="replace")

    def is_valid_state(self, state: bytes) -> bool:
        """Whether a stream could be in `state`. Kernels rely on this check."""
        if self._fallback is not None:
            return self._fallback.is_valid_state(state)
        try:
            complete_length = codecs.utf_8_decode(state[1:], "strict", False)[1]
        except UnicodeDecodeError:
            return False
        if complete_length > incremental.MAX_BUFFERED_BYTES * self._table.has_byte_tokens:
            return False
        return bool(state) and len(state) - 1 - complete_length == state[0] >> INCOMPLETE_SHIFT

    def get_token_bytes(self, ids: Any) -> list[bytes]:
        row = read_row(list(ids) if isinstance(ids, range) else ids, "ids")
        self._measure_row(row, incremental.STARTED, "ids")
        reserve_memory(8 * len(row) + 200 * min(len(row), self._model.reference.id_limit))
        look_up = self._fallback.get_token_bytes if self._fallback else self._look_up_bytes
        memo: dict[int, bytes] = {}
        results: list[bytes] = []
        for begin in range(0, len(row), _BATCH_SIZE):
            batch = row[begin : begin + _BATCH_SIZE].tolist()
            memo |= {token_id: look_up(token_id) for token_id in set(batch).difference(memo)}
            results += map(memo.__getitem__, batch)
            check_cancelled()
        return results

    def _look_up_bytes(self, token_id: int) -> bytes:
        entries, data, *_ = self._table
        start, length = get_span(entries.item(1, token_id) if token_id < entries.shape[1] else 0)
        return data[start : start + length].tobytes()

    def _measure_row(self, ids: I32, mode: int, field: str) -> tuple[int, int]:
        """Validates `ids`. Returns their bytes, and the output capacity that they need."""
        valid_count, size, capacity = kernels.measure_row.run(self._table, ids, mode)
        if valid_count < len(ids):
            raise InvalidRequestError(f"{ids[valid_count]} is not in the vocabulary", field)
        return size, capacity

    def _decode_row(
        self, rows: IdRows, states: _States, ending: int, field: str, row: int, used_bytes: int
    ) -> tuple[str, int]:
        """For a row that `decode_burst` stopped at. Returns its text and the text's bytes."""
        ids, state = _read_row_and_state(rows, states, row, field := field.format(row))
        mode, buffer = state[0], state[1:]
        size, capacity = self._measure_row(ids, mode, field)
        if used_bytes + size > self._max_result_bytes:
            raise _build_limit_error(used_bytes + size, self._max_result_bytes)
        reserve_memory(capacity := capacity + 3 * len(buffer) + incremental.OUTPUT_PADDING)
        out = np.empty(capacity, np.uint8)
        out.data[: len(buffer)] = buffer
        stable, end, mode = kernels.decode_row.run(self._table, ids, mode, len(buffer), ending, out)
        if stable == incremental.FAILED:
            raise InvalidRequestError("was modified while it was being decoded", field)
        if isinstance(states, list):
            states[row] = bytes([mode]) + out[stable:end].tobytes()
        text = decode_utf8(out[:stable])
        release_memory(capacity)
        return text, stable

    def _decode_by_reference(
        self, decoder: ReferenceDecoder, rows: IdRows, states: _States, ending: int, field: str
    ) -> list[str]:
        max_bytes = min(self._max_result_bytes, self._resources.max_reference_bytes)
        texts, total_bytes = [""] * len(rows), 0
        for row in range(len(rows)):
            ids, state = _read_row_and_state(rows, states, row, field.format(row))
            # A skipped token has no bytes, but the reference still processes it.
            size = max(len(ids), self._measure_row(ids, state[0], field.format(row))[0])
            if (total_bytes := total_bytes + size) > max_bytes:
                raise _build_limit_error(total_bytes, max_bytes)
            reserve_memory(4 * size + kernels.STRING_OVERHEAD_BYTES)
            texts[row], state = decoder.decode_row(ids, state, ending)
            if isinstance(states, list):
                states[row] = state
        return texts


def _read_row_and_state(rows: IdRows, states: _States, row: int, field: str) -> tuple[I32, bytes]:
    if isinstance(states, list):
        return read_row(to_row(rows[row]), field), states[row]
    return read_row(rows[row], field), states


def _build_limit_error(size: int, max_bytes: int) -> LimitError:
    reason = f"the texts would take at least {size} bytes, over the limit of {max_bytes}"
    return LimitError(f"{reason}; send fewer ids at a time", "ids")
