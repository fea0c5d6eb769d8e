"""Each format against its own library, and its second load against a `tokenizer.json`'s."""

import importlib.util
import statistics
import sys
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

from huggingface_hub import snapshot_download

from bench.harness import corpora
from bench.harness.comparison import BenchSettings
from bench.harness.format_libraries import LibraryResult, run_library
from bench.harness.report import format_ratio, print_table
from tokenport.loading.conversion import patterns
from tokenport.loading.model import load_model

_CORPORA = ("prose", "code", "multilingual")
_BATCH_BYTES, _WARM_UP_BATCHES, _TIMED_BATCHES = 64_000, 4, 16
_NEVER_READ_SPECIAL_TOKENS = ("tiktoken", "mistral-common", "sentencepiece")


class Case(NamedTuple):
    library: str
    location: str
    """A package, a hub name, or "data" for the directory `formats` beside the corpora."""
    path: str
    arguments: dict[str, Any] = {}  # noqa: RUF012

    def find_source(self, data: Path | None) -> Path | None:
        if "/" in self.location:
            directory = Path(
                snapshot_download(self.location, allow_patterns=[self.path, "*config.json"])
            )
            return directory if self.library == "transformers" else directory / self.path
        package = self.location != "data" and importlib.util.find_spec(self.location)
        directory = Path(package.origin).parent if package else data
        return directory / self.path if directory and (directory / self.path).exists() else None

    def run_tokenport(self, source: Path, batches: list[list[str]]) -> LibraryResult:
        splits = self.library in _NEVER_READ_SPECIAL_TOKENS
        return run_library(
            sys.executable, "tokenport", source, batches, split_special_tokens=splits
        )

    def run_peer(
        self, source: Path, batches: list[list[str]], peers: str | None
    ) -> LibraryResult | None:
        results = (
            run_library(python, self.library, source, batches, **self.arguments)
            for python in (sys.executable, peers)
            if python
        )
        return next(filter(None, results), None)


CASES = {
    "o200k_base": Case("tiktoken", "data", "o200k_base.tiktoken", {"pattern": patterns.O200K}),
    "kimi": Case("tiktoken", "data", "kimi/tiktoken.model", {"pattern": patterns.KIMI}),
    "tekken": Case("mistral-common", "mistral_common", "data/tekken_240911.json"),
    "mistral-v3": Case(
        "sentencepiece", "mistral_common", "data/mistral_instruct_tokenizer_240323.model.v3"
    ),
    "t5": Case("sentencepiece", "google-t5/t5-small", "spiece.model"),
    "bert-NER": Case("transformers", "dslim/bert-base-NER", "vocab.txt"),
    "gguf-qwen2": Case("llama.cpp", "data", "gguf/ggml-vocab-qwen2.gguf"),
    "gguf-llama2": Case("llama.cpp", "data", "gguf/ggml-vocab-llama-spm.gguf"),
    "gpt2-2.0": Case("tokenizers 1.x", "data", "format-2.0/gpt2"),
    "bert-2.0": Case("tokenizers 1.x", "data", "format-2.0/bert"),
}


def compare_formats(settings: BenchSettings) -> None:
    """other formats than tokenizer.json: speed, and the time of a second load"""
    data = settings.corpora and settings.corpora.resolve().parent / "formats"
    per_corpus = [
        list(corpora.split_batches(settings.load_corpus(name), _BATCH_BYTES))[
            : _WARM_UP_BATCHES + _TIMED_BATCHES
        ]
        for name in _CORPORA
    ]
    batches = [batch for corpus in per_corpus for batch in corpus]
    speeds, loads = [], []
    for name in settings.select_names(tuple(CASES)):
        case = CASES[name]
        source = case.find_source(data)
        peer_result = source and case.run_peer(source, batches, settings.peers)
        if not peer_result:
            print(f"{name}: left out, as {case.library} or {case.path} is missing", file=sys.stderr)
            continue
        case.run_tokenport(source, [["Fills the caches."]])
        result = case.run_tokenport(source, batches)
        rates, peer_rates = (
            _compute_rates(result, per_corpus),
            _compute_rates(peer_result, per_corpus),
        )
        cells = [
            f"{rate:.0f} / {peer_rate:.3g} = {format_ratio(rate / peer_rate)}"
            for rate, peer_rate in zip(rates, peer_rates, strict=True)
        ]
        mismatch_count = sum(a != b for a, b in zip(result.rows, peer_result.rows, strict=True))
        speeds.append((name, case.library, *cells, f"{mismatch_count} of {len(result.rows)}"))
        loads.append((name, *_time_second_loads(case, source, settings.rounds)))
    if speeds:
        header = ("model", "library", *_CORPORA, "texts that differ")
        print_table("Formats on one core, MB/s: Tokenport / the format's library", header, speeds)
        print_table("Second load, ms", ("model", "its own file", "as a tokenizer.json"), loads)


def _compute_rates(result: LibraryResult, per_corpus: list[list[list[str]]]) -> list[float]:
    seconds, rates = iter(result.batch_seconds), []
    for batches in per_corpus:
        timed = [(corpora.count_bytes(batch), next(seconds)) for batch in batches][
            _WARM_UP_BATCHES:
        ]
        size, time = map(sum, zip(*timed, strict=True))
        rates.append(size / time / 1e6)
    return rates


def _time_second_loads(case: Case, source: Path, rounds: int) -> list[float]:
    with tempfile.TemporaryDirectory() as directory:
        file = Path(directory) / "tokenizer.json"
        load_model(source).reference.tokenizer.save(str(file))
        case.run_tokenport(file, [])
        return [
            1000
            * statistics.median(case.run_tokenport(path, []).load_seconds for _ in range(rounds))
            for path in (source, file)
        ]
