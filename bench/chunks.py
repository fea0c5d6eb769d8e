"""Chunks documents to a token budget, beside chonkie and semchunk with each of their tokenizers.

Each engine runs this module in its own environment, so it has few top-level imports.
"""

import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from itertools import product
from pathlib import Path
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

import numpy as np

from bench.harness import corpora, engines, processes, report

if TYPE_CHECKING:
    from bench.harness.comparison import BenchSettings

BUDGETS = (128, 512)
CHUNKERS = ("chonkie", "semchunk")
COUNTERS = ("tokie", "gigatoken", "fastokens")
_WARM_UP_BYTES, _TIMED_BYTES = 300_000, 1_500_000
_BATCH_BYTES = 250_000


def compare_chunkers(settings: "BenchSettings") -> None:
    """documents chunked to a token budget, beside chonkie and semchunk"""
    interpreters = {engines.TOKENPORT: sys.executable}
    if settings.peers:
        interpreters |= dict.fromkeys(map(" + ".join, product(CHUNKERS, COUNTERS)), settings.peers)
    workloads, rows = _build_workloads(settings), []
    for model in settings.select_models("gpt2"):
        with tempfile.NamedTemporaryFile("w") as file:
            json.dump(workloads, file)
            file.flush()
            runs = {
                name: [
                    _run_child(python, name, model.directory, file.name)
                    for _ in range(settings.rounds)
                ]
                for name, python in interpreters.items()
            }
        for index, (name, budget, *_) in enumerate(workloads):
            rates = {
                engine_name: sorted(run[index][0] for run in rounds)[len(rounds) // 2]
                for engine_name, rounds in runs.items()
            }
            if _compute_oversized_fraction(
                model.directory, runs[engines.TOKENPORT][0][index][1], budget
            ):
                raise SystemExit(f"{engines.TOKENPORT} gave a chunk over its budget: {name}.")
            row = [model.name, name, str(budget), tokenport_rate := rates.pop(engines.TOKENPORT)]
            if rates:
                peer = max(rates, key=rates.__getitem__)
                oversized = _compute_oversized_fraction(
                    model.directory, runs[peer][0][index][1], budget
                )
                row += [
                    peer,
                    rates[peer],
                    f"{oversized:.1%}",
                    report.format_ratio(tokenport_rate / rates[peer]),
                ]
            rows.append(row)
    header = [
        "model",
        "text",
        "budget",
        "Tokenport",
        "fastest peer",
        "its MB/s",
        "too long",
        "ratio",
    ]
    report.print_table("Chunks on one core, MB/s", header[: len(rows[0])], rows)


def _build_workloads(
    settings: "BenchSettings",
) -> list[tuple[str, int, list[str], list[list[str]]]]:
    """Each has a name, a budget, texts to warm up on and batches to time. None share a text."""
    required_bytes = len(BUDGETS) * (_WARM_UP_BYTES + _TIMED_BYTES)
    workloads = []
    for name in settings.select_names(("prose", "code", "multilingual")):
        corpus = settings.load_corpus(name)
        labels = (name, "long prose") if name == "prose" else (name,)
        scale = min(corpora.count_bytes(corpus) / (1.5 * required_bytes * len(labels)), 1)
        texts = iter(corpus)
        for label, budget in product(labels, BUDGETS):
            warm_up = next(corpora.split_batches(texts, int(scale * _WARM_UP_BYTES)))
            source = corpora.split_batches(texts, int(scale * _BATCH_BYTES))
            batches = [next(source) for _ in range(_TIMED_BYTES // _BATCH_BYTES)]
            if label != name:
                batches = [["\n\n".join(batch)] for batch in batches]
            workloads.append((label, budget, warm_up, batches))
    return workloads


def _run_child(
    python: str, engine_name: str, directory: Path, file: str
) -> list[tuple[float, list[str]]]:
    command = [python, "-m", "bench.chunks", engine_name, str(directory), file]
    process = processes.start_process(command, stdout=subprocess.PIPE)
    output = process.communicate()[0]
    if process.returncode:
        raise SystemExit(f"{engine_name} failed.")
    return json.loads(output)


def _compute_oversized_fraction(directory: Path, chunks: list[str], budget: int) -> float:
    reference = engines.Reference(directory)
    rows = reference.build_encoder({"add_special_tokens": False}, False)(chunks)
    return sum(len(row) > budget for row in rows) / len(rows)


def _load_peer_tokenizer(name: str, directory: Path) -> SimpleNamespace:
    """The methods that the chunkers call, each through the library's fastest function."""
    if name == "tokie":
        import tokie

        library = tokie.Tokenizer.from_json(str(directory / "tokenizer.json"))
        return SimpleNamespace(
            count_tokens=library.count_tokens,
            encode=lambda text: library.encode(text).tolist(),
            decode=lambda ids: library.decode(np.asarray(ids, np.uint32)),
        )
    engine = engines.PEERS[name](directory)
    encode = engine.library.encode
    return SimpleNamespace(
        count_tokens=lambda text: len(encode(text)),
        encode=(lambda text: encode(text).ids) if name == "fastokens" else encode,
        decode=lambda ids: engine.decode([ids])[0],
    )


def _load_chunker_factory(
    engine_name: str, directory: Path
) -> Callable[[int], Callable[[list[str]], Any]]:
    """Returns a factory from a token budget to a chunker. Each chunker also computes offsets."""
    if engine_name == engines.TOKENPORT:
        tokenizer = engines.Tokenport(directory).library
        options = {"add_special_tokens": False}
        return lambda budget: lambda texts: tokenizer.chunk(texts, max_length=budget, **options)
    library, counter = engine_name.split(" + ")
    adapter_methods = _load_peer_tokenizer(counter, directory)

    def build_chunker(budget: int) -> Callable[[list[str]], Any]:
        if library == "chonkie":
            import chonkie

            adapter = type("Adapter", (chonkie.AutoTokenizer,), {})(adapter_methods)
            adapter.count_tokens = adapter_methods.count_tokens
            adapter.decode_batch = lambda rows: list(map(adapter_methods.decode, rows))
            chunk_texts = chonkie.RecursiveChunker(adapter, budget).chunk
            return lambda texts: list(map(chunk_texts, texts))
        import semchunk

        chunker = semchunk.chunkerify(adapter_methods.count_tokens, budget, memoize=False)
        return lambda texts: chunker(texts, offsets=True)[0]

    return build_chunker


def _time_chunker(engine_name: str, directory: str, file: str) -> None:
    build_chunker, results = _load_chunker_factory(engine_name, Path(directory)), []
    for _, budget, warm_up, batches in json.loads(Path(file).read_text()):
        chunk_texts = build_chunker(budget)
        chunk_texts(warm_up)
        start = time.perf_counter()
        outputs = [chunk_texts(batch) for batch in batches]
        seconds = time.perf_counter() - start
        chunks = [getattr(chunk, "text", chunk) for chunks in outputs[0] for chunk in chunks]
        results.append((sum(map(corpora.count_bytes, batches)) / seconds / 1e6, chunks))
    print(json.dumps(results))


if __name__ == "__main__":
    _time_chunker(*sys.argv[1:])
