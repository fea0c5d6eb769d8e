"""Streaming decode beside the reference's `DecodeStream`."""

import time
from collections.abc import Callable
from typing import Any

import numpy as np
from tokenizers.decoders import DecodeStream

from bench.harness import corpora, processes
from bench.harness.comparison import BenchSettings
from bench.harness.report import format_ratio, print_table
from tokenport import Tokenizer

MODELS = ("gpt2", "llama3", "mistral-v3", "xlm-roberta-base")
STREAM_COUNT, STEP_COUNT = 256, 200
STOP = ["\n\nUser:", "</answer>"]

Columns = list[list[int]]
"""For each step, the new id of each stream."""


def compare_streams(settings: BenchSettings) -> None:
    """a stream's step, and 256 streams in one call"""
    rows = []
    for model in settings.select_models(*MODELS):
        tokenizer = Tokenizer.load(model.directory, device="cpu")
        for corpus in settings.select_names(("prose", "multilingual")):
            texts = corpora.fill_batch(settings.load_corpus(corpus), 12 * STREAM_COUNT * STEP_COUNT)
            ids = tokenizer.encode(texts, add_special_tokens=False)["input_ids"]
            columns = ids[: STREAM_COUNT * STEP_COUNT].reshape(STREAM_COUNT, STEP_COUNT).T.tolist()
            texts = list(map("".join, zip(*_step_batched(tokenizer, columns), strict=True)))
            if not all(map(str.startswith, tokenizer.decode(np.array(columns).T), texts)):
                raise SystemExit(f"A stream differs from the whole decode: {model.name}.")
            methods = _step_reference, _step_separately, _step_with_stops, _step_batched
            with processes.pin_to_cores(processes.CORES[-1:]):
                rounds = [
                    [_measure_step_nanoseconds(method, tokenizer, columns) for method in methods]
                    for _ in range(5)
                ]
            reference_nanoseconds, *nanoseconds = np.median(rounds, axis=0)
            rows.append(
                (
                    model.name,
                    corpus,
                    reference_nanoseconds,
                    *(format_ratio(reference_nanoseconds / value) for value in nanoseconds),
                )
            )
    header = "`DecodeStream`, ns a step", "`step`", "`step` with two stops", "`step_streams`"
    print_table(f"Streaming decode, {STREAM_COUNT} streams", ("model", "corpus", *header), rows)


def _measure_step_nanoseconds(
    method: Callable[..., Any], tokenizer: Tokenizer, columns: Columns
) -> float:
    start = time.perf_counter()
    method(tokenizer, columns)
    return 1e9 * (time.perf_counter() - start) / (STREAM_COUNT * STEP_COUNT)


def _step_reference(tokenizer: Tokenizer, columns: Columns) -> list[list[str]]:
    reference = tokenizer.reference
    streams = [DecodeStream(skip_special_tokens=True) for _ in range(STREAM_COUNT)]
    return [[s.step(reference, i) for s, i in zip(streams, ids, strict=True)] for ids in columns]


def _step_separately(tokenizer: Tokenizer, columns: Columns, stop: Any = ()) -> list[list[str]]:
    streams = [tokenizer.decode_stream(stop=stop) for _ in range(STREAM_COUNT)]
    return [[s.step(i) for s, i in zip(streams, ids, strict=True)] for ids in columns]


def _step_with_stops(tokenizer: Tokenizer, columns: Columns) -> list[list[str]]:
    return _step_separately(tokenizer, columns, STOP)


def _step_batched(tokenizer: Tokenizer, columns: Columns) -> list[list[str]]:
    streams = [tokenizer.decode_stream() for _ in range(STREAM_COUNT)]
    return [tokenizer.step_streams(streams, ids) for ids in columns]
