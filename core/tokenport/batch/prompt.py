"""An embedding prompt: a prefix that is tokenized together with each sample's first text."""

import numpy as np

from tokenport.batch.inputs import Inputs
from tokenport.batch.resolved import ResolvedOptions
from tokenport.batch.slices import SliceResult
from tokenport.batch.texts import PADDING, Texts
from tokenport.jit import I32, I64, U8, kernel
from tokenport.jit.intrinsics import copy_span
from tokenport.runtime.supervision import reserve_memory


def gather_ranges(data: U8, begins: I64, ends: I64, prompt: str) -> Texts:
    """A text for each range of `data`. One whose begin is given as `~begin` follows `prompt`."""
    prefix, offsets = np.frombuffer(prompt.encode(), np.uint8), np.zeros(len(begins) + 1, np.int64)
    (ends - np.where(begins < 0, ~begins - len(prefix), begins)).cumsum(out=offsets[1:])
    reserve_memory((size := int(offsets[-1])) + 2 * offsets.nbytes)
    texts = Texts.from_unchecked(np.empty(size + PADDING, np.uint8), offsets)
    _copy_ranges.run(data, begins, prefix, offsets, texts.data)
    return texts


@kernel
def _copy_ranges(source: U8, begins: I64, prefix: U8, offsets: I64, target: U8) -> None:
    for index in range(len(begins)):
        begin, position = begins[index], offsets[index]
        if begin < 0:
            copy_span(prefix, target[position:])
            begin, position = ~begin, position + len(prefix)
        copy_span(source[begin : begin + offsets[index + 1] - position], target[position:])


def separate_prompt(resolved: ResolvedOptions, inputs: Inputs, result: SliceResult) -> Inputs:
    """Makes `result`'s offsets and word ids exclude the prompt. Windows get its token counts."""
    prompt, samples, (_, spans, word_ids) = resolved.prompt, inputs.samples, result.tokens
    lengths = {"byte": len(prompt.encode()), "utf16": len(prompt.encode("utf-16-le")) // 2}
    length = lengths.get(resolved.options.offset_unit, len(prompt))
    counts = np.empty(samples.second_start or samples.sample_count, np.int64)
    _shift_tokens.run(spans, word_ids, result.starts, length, counts)
    samples = samples._replace(prompt_counts=counts)
    return inputs._replace(samples=samples) if resolved.layout.has_windows else inputs


@kernel
def _shift_tokens(spans: I32, word_ids: I32, starts: I64, length: int, counts: I64) -> None:
    """`counts` gets, for each first text, how many tokens end in its first `length` units."""
    for text in range(len(counts)):
        start = first = starts[text]
        while first < starts[text + 1] and spans[2 * first + 1] <= length:
            word_ids[first], first = -1, first + 1
        counts[text] = first - start
        for token in range(starts[text + 1] - 1, first - 1, -1):
            word_ids[token] -= word_ids[first]
    for index in range(2 * starts[len(counts)]):
        spans[index] = max(spans[index] - length, 0)
