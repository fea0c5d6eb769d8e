"""Runs a whole call on the host: takes tokens from an engine, and lays them out in rows."""

from typing import Protocol

import numpy as np

from tokenport.batch.arrays import fill_array
from tokenport.batch.inputs import Inputs
from tokenport.batch.prompt import separate_prompt
from tokenport.batch.resolved import ResolvedOptions
from tokenport.batch.slices import EncodeJob, SliceResult
from tokenport.batch.tensors import RowWriter, build_batch, get_sequence_lengths, group_words
from tokenport.kernels.rows import LONGEST_FIRST, UNLIMITED, RowLayout, Samples
from tokenport.results import Batch, Usage
from tokenport.runtime.supervision import reserve_memory
from tokenport.runtime.threads import Threads

# Fewer tokens are copied out of an oversized buffer. With more, its excess is mostly unused pages.
_MAX_COPIED_TOKENS = 1 << 19


class Engine(Protocol):
    def encode(self, job: EncodeJob) -> SliceResult: ...
    def warm_up(self) -> None: ...
    def get_usage(self) -> Usage: ...


class HostBackend:
    name = "cpu"

    def __init__(self, engine: Engine, threads: Threads, max_result_bytes: int) -> None:
        self.engine, self.max_result_bytes = engine, max_result_bytes
        self.rows, self.threads = RowWriter(threads), threads

    def tokenize(self, resolved: ResolvedOptions, inputs: Inputs) -> tuple[Inputs, SliceResult]:
        """The arguments of `build_batch`. `inputs` must include the prompt."""
        samples, limit = inputs.samples, resolved.token_limit
        job = EncodeJob(inputs.texts, resolved.encode_flags, resolved.with_word_ids, limit)
        result = self.engine.encode(job)
        while samples.second_start and _is_limit_too_low(resolved.layout, samples, result, limit):
            limit *= 4
            result = self.engine.encode(job._replace(token_limit=limit))
        if resolved.prompt and len(result.tokens.spans):
            inputs = separate_prompt(resolved, inputs, result)
        return inputs, group_words(inputs, result)

    def encode(self, resolved: ResolvedOptions, inputs: Inputs) -> Batch:
        inputs, result = self.tokenize(resolved, inputs)
        token_bytes = 16 if len(result.tokens.spans) else 8
        size = token_bytes * len(result.tokens.ids) + 16 * len(result.starts)
        if resolved.skips_row_layout and size <= self.max_result_bytes:
            return _wrap_tokens(resolved, result, self.threads)
        return build_batch(self.rows, resolved, inputs, result, self.max_result_bytes)


def _wrap_tokens(resolved: ResolvedOptions, result: SliceResult, threads: Threads) -> Batch:
    """The result of `build_batch` when each row is exactly one text's tokens."""
    ids, spans, _ = result.tokens
    is_oversized = len(ids) < _MAX_COPIED_TOKENS and getattr(ids.base, "size", 0) > len(ids)
    batch = Batch(input_ids=ids.copy() if is_oversized else ids)
    batch.device = "cpu"
    if "attention_mask" in resolved.tensor_names:
        reserve_memory(ids.nbytes)
        batch["attention_mask"] = mask = threads.allocate_array(len(ids), np.int32)
        fill_array(mask, 1, threads)
    if "offset_mapping" in resolved.tensor_names:
        batch["offset_mapping"] = (spans.copy() if is_oversized else spans).reshape(-1, 2)
    batch["row_offsets"] = result.starts
    return batch


def _is_limit_too_low(layout: RowLayout, samples: Samples, result: SliceResult, limit: int) -> bool:
    """Whether a pair's odd token goes to its longer text, and both texts stopped at `limit`."""
    has_odd_token = layout.strategy == LONGEST_FIRST and layout.max_text_tokens % 2
    if not has_odd_token or limit >= UNLIMITED or len(result.tokens.ids) < limit:
        return False
    shorter = np.minimum(*get_sequence_lengths(samples, result.starts))
    return min(int(shorter.max(initial=0)), layout.max_first_length) >= limit
