"""`accelerate` beside the `AutoTokenizer` that it was made from, and beside fastokens' patch."""

import contextlib
import gc
import json
import subprocess
import sys
import time
from collections.abc import Callable
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np

from bench.harness import corpora, processes
from bench.harness.comparison import BenchSettings
from bench.harness.report import format_ratio, print_table

MODELS = ("bert-base-uncased", "gpt2", "llama3", "qwen2", "xlm-roberta-base")
BASELINE, ACCELERATED, PEER = "AutoTokenizer", "accelerate", "fastokens"
PADDED = {"padding": True, "truncation": True, "max_length": 512, "return_tensors": "np"}
BATCH_SIZE = 32
SLICE_COUNT = 8


def compare_accelerate(settings: BenchSettings) -> None:
    """accelerate beside AutoTokenizer and fastokens' patch"""
    texts = {name: settings.load_corpus(name) for name in ("prose", "queries")}
    rows = []
    for model in settings.select_models(*MODELS):
        rounds = [_run_child(model.directory, texts) for _ in range(settings.rounds)]
        for call in rounds[0]:
            micros = {e: float(np.median([r[call][e] for r in rounds])) for e in rounds[0][call]}
            accelerated = micros[ACCELERATED]
            over_peer = format_ratio(micros[PEER] / accelerated) if PEER in micros else "-"
            rows.append(
                (
                    model.name,
                    call,
                    micros[BASELINE],
                    accelerated,
                    format_ratio(micros[BASELINE] / accelerated),
                    over_peer,
                )
            )
    header = "AutoTokenizer, µs", "accelerate, µs", "ratio", "over fastokens' patch"
    print_table("In place of `AutoTokenizer`", ("model", "call", *header), rows)


def _run_child(directory: Path, texts: dict[str, list[str]]) -> dict[str, dict[str, float]]:
    command = [sys.executable, "-m", "bench.accelerate", str(directory)]
    process = processes.start_process(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
    output, _ = process.communicate(json.dumps(texts).encode())
    if process.returncode:
        raise SystemExit(f"accelerate could not be timed on {directory}.")
    return json.loads(output.splitlines()[-1])


def _build_calls(texts: dict[str, list[str]]) -> dict[str, tuple[Callable[..., Any], list[Any]]]:
    """By name: a call and its inputs. No two calls share text, so all of it is unseen."""
    prose, queries = texts["prose"][:4800], texts["queries"][:18_000]
    passages, short = (
        [
            corpus[index : index + BATCH_SIZE]
            for index in range(0, len(corpus) - BATCH_SIZE + 1, BATCH_SIZE)
        ]
        for corpus in (prose, queries[2::3])
    )
    prompts = ["\n".join(batch) for batch in corpora.split_batches(chain(*passages[2::3]), 16_000)]
    return {
        f"{BATCH_SIZE} passages, padded NumPy": (lambda t, x: t(x, **PADDED), passages[0::3]),
        f"{BATCH_SIZE} queries, padded NumPy": (lambda t, x: t(x, **PADDED), short),
        f"{BATCH_SIZE} passages, lists": (lambda t, x: t(x, verbose=False), passages[1::3]),
        "one query": (lambda t, x: t(x), queries[0::3]),
        "one query, `encode`": (lambda t, x: t.encode(x), queries[1::3]),
        "16 kB, `encode`": (lambda t, x: t.encode(x, verbose=False), prompts),
    }


def _load_tokenizers(directory: str) -> dict[str, Any]:
    from transformers import AutoTokenizer

    from tokenport import accelerate

    def load() -> Any:
        tokenizer = AutoTokenizer.from_pretrained(directory)
        tokenizer.pad_token = tokenizer.pad_token or tokenizer.convert_ids_to_tokens(0)
        return tokenizer

    loaded = {BASELINE: load(), ACCELERATED: accelerate(load())}
    with contextlib.suppress(ImportError, ValueError):  # It is optional, and reads only BPE.
        import fastokens

        fastokens.patch_transformers()
        loaded[PEER] = load()
    return loaded


def _time_calls(directory: str, texts: dict[str, list[str]]) -> dict[str, dict[str, float]]:
    """Microseconds per call. The tokenizers alternate, and the first slice is a warm-up."""
    loaded, results = _load_tokenizers(directory), {}
    gc.freeze()  # Otherwise one tokenizer's time includes a collection of all imported objects.
    for name, (call, inputs) in _build_calls(texts).items():
        seconds = dict.fromkeys(loaded, 0.0)
        for slice_index in range(SLICE_COUNT):
            for engine, tokenizer in loaded.items():
                start = time.perf_counter()
                for value in inputs[slice_index::SLICE_COUNT]:
                    call(tokenizer, value)
                seconds[engine] += (time.perf_counter() - start) * (slice_index > 0)
        if _to_lists(call(loaded[ACCELERATED], inputs[-1])) != _to_lists(
            call(loaded[BASELINE], inputs[-1])
        ):
            raise SystemExit(f"accelerate differs from AutoTokenizer: {name}.")
        timed_count = len(inputs) - len(inputs[::SLICE_COUNT])
        results[name] = {engine: 1e6 * total / timed_count for engine, total in seconds.items()}
    return results


def _to_lists(result: Any) -> Any:
    if isinstance(result, list):
        return result
    return {name: np.array(rows, object).tolist() for name, rows in result.items()}


if __name__ == "__main__":
    print(json.dumps(_time_calls(sys.argv[1], json.load(sys.stdin))))
