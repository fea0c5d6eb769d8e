"""Encodes with the reference library, for models that the kernels cannot run.

It only tokenizes. The same kernels as for any other model truncate, pad and lay out the rows.
"""

import os
from collections.abc import Mapping
from functools import partial
from itertools import chain, pairwise
from typing import Any

import numpy as np
import orjson

from tokenport.batch.slices import EncodeJob, SliceResult
from tokenport.compiler.arrays import to_code_points
from tokenport.compiler.pipeline import find_offset_trimmers
from tokenport.errors import InvalidRequestError, LimitError, LoadError
from tokenport.jit import I32, compile_kernels
from tokenport.kernels.buffers import Tokens
from tokenport.kernels.offsets import BYTES, CHARS
from tokenport.kernels.segment import OFFSET_UNIT_MASK, SPLITS_SPECIAL
from tokenport.reference import components
from tokenport.reference.components import convert_errors, flatten_sequence, normalize_text
from tokenport.reference.tokenizer import Reference
from tokenport.results import Usage
from tokenport.runtime.heap import trim_heap
from tokenport.runtime.supervision import reserve_memory, resize_reservation, supervisor

# The reference's worst case per byte of normalized text (a pre-token for each byte), rounded up.
_MEMORY_PER_BYTE = 512
# Slices bound that memory. An empty text takes about as much as two bytes of text.
_SLICE_BYTES, _BYTES_PER_TEXT = 1 << 17, 2
# Each is a whole grapheme, so removing one does not affect its neighbours.
_STANDALONE_CONTROLS = sorted({*range(0x20), *range(0x7F, 0xA0)} - {ord("\r"), ord("\n")})
_TRIMMER = {"type": "ByteLevel", "trim_offsets": True}
_IMPORT_PID = os.getpid()


class ReferenceEngine:
    def __init__(self, reference: Reference, max_text_bytes: int) -> None:
        config = orjson.loads(reference.tokenizer.to_str())
        # The row kernels do all of a post-processor's work except for trimming offsets.
        originals = find_offset_trimmers(config["post_processor"])
        trimmers = [_TRIMMER | {"add_prefix_space": each["add_prefix_space"]} for each in originals]
        config["post_processor"] = {"type": "Sequence", "processors": trimmers}
        config["normalizer"] = _build_aligned_normalizer(config)
        self._tokenizers = {}  # `encode_special_tokens` is state, so each value has a tokenizer.
        for flag in (0, SPLITS_SPECIAL):
            tokenizer = self._tokenizers[flag] = components.build_reference_tokenizer(**config)
            tokenizer.encode_special_tokens = bool(flag)
            tokenizer.model = reference.tokenizer.model  # Parsing would round its scores again.
        self._normalizer, self._max_text_bytes = self._tokenizers[0].normalizer, max_text_bytes
        self.bytes_encoded = 0

    def encode(self, job: EncodeJob) -> SliceResult:
        texts = job.texts.pack()
        if texts.size > self._max_text_bytes:
            reason = f"{texts.size} bytes are over the limit of {self._max_text_bytes} for this "
            reason += "model, which runs on the reference library; send less at a time"
            raise LimitError(reason, "texts")
        self.bytes_encoded += texts.size
        weights = texts.offsets + _BYTES_PER_TEXT * np.arange(len(texts.offsets))
        firsts = np.searchsorted(weights, np.arange(weights[0], weights[-1], _SLICE_BYTES))
        edges = sorted({*firsts.tolist(), len(texts)})
        results = []
        for first, end in pairwise(edges) if len(texts) else [(0, 0)]:
            reserve_memory(reserved_bytes := _MEMORY_PER_BYTE * int(weights[end] - weights[first]))
            strings = [texts[index] for index in range(first, end)]
            reserve_memory(growth_bytes := _MEMORY_PER_BYTE * self._estimate_growth(strings))
            results.append(self._encode_strings(strings, job.encode_flags))
            reserved_bytes += growth_bytes
            if reserved_bytes > 2 * _MEMORY_PER_BYTE * _SLICE_BYTES:
                trim_heap()
            resize_reservation(reserved_bytes, sum(array.nbytes for array in results[-1].tokens))
        token_counts = np.concatenate([[0], *(np.diff(result.starts) for result in results)])
        arrays = map(np.concatenate, zip(*(result.tokens for result in results), strict=True))
        return SliceResult(Tokens._make(arrays), token_counts.cumsum(), 0, 0)

    def warm_up(self) -> None:
        compile_kernels()

    def get_usage(self) -> Usage:
        return Usage(reference_bytes=self.bytes_encoded)

    def _estimate_growth(self, strings: list[str]) -> int:
        """The approximate bytes that the normalizer adds, or 0 without a supervisor."""
        if self._normalizer is None or supervisor.get() is None:
            return 0
        text, growth = "".join(strings), 0
        for start in range(0, len(text), _SLICE_BYTES // 8):
            sample = text[start : start + _SLICE_BYTES // 8]
            with convert_errors(_build_request_error):
                normalized = self._normalizer.normalize_str(sample)
            growth += len(normalized.encode()) - len(sample.encode())
        return max(growth, 0)

    def _encode_strings(self, strings: list[str], encode_flags: int) -> SliceResult:
        encode = self._tokenizers[encode_flags & SPLITS_SPECIAL].encode_batch
        # With this variable set, the reference uses its thread pool even in a forked child, where
        # the threads no longer exist. A batch of one text runs on the calling thread.
        is_serial = os.getpid() != _IMPORT_PID and "TOKENIZERS_PARALLELISM" in os.environ
        batches = ([string] for string in strings) if is_serial else [strings]
        with convert_errors(_build_request_error):
            rows = [row for batch in batches for row in encode(batch, add_special_tokens=False)]
        offset_rows = rows if (unit := encode_flags & OFFSET_UNIT_MASK) else []
        spans = map(partial(_convert_offsets, unit), strings, (row.offsets for row in offset_rows))
        ids = np.fromiter(chain.from_iterable(row.ids for row in rows), np.uint32).view(np.int32)
        word_ids = np.fromiter(chain.from_iterable(row.word_ids for row in offset_rows), np.int32)
        tokens = Tokens(ids, np.concatenate([np.zeros(0, np.int32), *spans]), word_ids)
        return SliceResult(tokens, np.cumsum([0, *map(len, rows)]), 0, 0)


def _build_aligned_normalizer(config: Mapping[str, Any]) -> Any:
    """Puts a Replace before each Precompiled, to delete the leading characters that it would.

    When Precompiled deletes them, it shifts all later offsets; Replace does not. With
    `prepend_scheme="first"` that shift determines the ids, so the normalizer stays as it is.
    """
    schemes = [item.get("prepend_scheme") for item in flatten_sequence(config["pre_tokenizer"])]
    if config["normalizer"] is None or "first" in schemes:
        return config["normalizer"]
    normalizers: list[Mapping[str, Any]] = []
    for normalizer in flatten_sequence(config["normalizer"]):
        if normalizer["type"] == "Precompiled" and (codes := _find_deleted_controls(normalizer)):
            regex = "\\A[" + "".join(f"\\x{{{code:x}}}" for code in codes) + "]+"
            normalizers.append({"type": "Replace", "pattern": {"Regex": regex}, "content": ""})
        normalizers.append(normalizer)
    return {"type": "Sequence", "normalizers": normalizers}


def _find_deleted_controls(normalizer: Mapping[str, Any]) -> list[int]:
    with convert_errors(lambda _: LoadError("tokenizer.json: the Precompiled table is broken")):
        return [code for code in _STANDALONE_CONTROLS if not normalize_text(normalizer, chr(code))]


def _build_request_error(error: BaseException) -> InvalidRequestError:
    # A panic's message may quote the text.
    reason = error if isinstance(error, Exception) else "the reference library panicked"
    return InvalidRequestError(f"this model cannot tokenize them: {reason}", "texts")


def _convert_offsets(unit: int, text: str, char_offsets: list[tuple[int, int]]) -> I32:
    spans = np.array(char_offsets, np.int32).ravel()
    if unit == CHARS:
        return spans
    thresholds = [0x80, 0x800, 0x10000] if unit == BYTES else [0x10000]
    widths = 1 + np.searchsorted(thresholds, to_code_points(text), "right")
    return np.asarray(np.append(0, widths).cumsum(dtype=np.int32).take(spans, mode="clip"))
