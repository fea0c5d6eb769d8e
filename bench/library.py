"""The library beside its peers: ids, offsets and windows, decoding, and many added tokens."""

import collections
import itertools
import random
import statistics
import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer as ReferenceTokenizer

from bench.harness import conversations, corpora, in_process
from bench.harness.comparison import BenchSettings, Comparison, compare_engines
from bench.harness.models import Model
from bench.harness.report import format_ratio, print_table
from bench.harness.workload import Request, Workload

MODELS = ("bert-base-uncased", "gpt2", "llama3", "qwen2", "xlm-roberta-base", "mistral-v3")
MODELS += ("gemma-4", "gpt-oss")
BATCH_BYTES = 64_000
# Not every peer has templates or masks.
IDS_ONLY = {"add_special_tokens": False, "return_attention_mask": False}
PADDED = {"padding": True, "pad_token_id": 0}
WINDOWS = {
    "max_length": 384,
    "stride": 128,
    "return_overflowing_tokens": True,
    "return_offsets_mapping": True,
    **PADDED,
}


def compare_encoding(settings: BenchSettings) -> None:
    """list[str] to ids: eight models on four corpora and on conversations"""
    names = settings.select_names((*corpora.NAMES, conversations.NAME))
    corpus_workloads = [
        _build_workload(name, settings.load_corpus(name)) for name in names if name in corpora.NAMES
    ]
    results = {}
    for model in settings.select_models(*MODELS):
        groups = [corpus_workloads] if corpus_workloads else []
        if conversations.NAME in names:  # They reuse other corpora's text, so they run separately.
            texts = conversations.render_conversations(model.name, settings.load_corpus)
            groups.append([_build_workload(conversations.NAME, texts)])
        comparisons = (
            compare_engines(settings, in_process.run_workloads, model, workloads)
            for workloads in groups
        )
        results[model.name] = {
            name: result for comparison in comparisons for name, result in comparison.items()
        }
    _print_ranking("Library: `list[str]` to ids", "corpus", results)
    ratios = {model: {c: r.ratio for c, r in row.items()} for model, row in results.items()}
    cells = [ratio for row in ratios.values() for ratio in row.values()]
    print(
        f"Geometric mean of the ratios: {format_ratio(statistics.geometric_mean(cells))}. "
        f"Lowest: {format_ratio(min(cells))}.\n"
    )
    if settings.chart:
        from bench.harness.chart import draw_chart  # Matplotlib takes a second to import

        draw_chart(ratios, settings.chart)


def compare_offsets(settings: BenchSettings) -> None:
    """offsets and windows, beside ids alone and the reference"""
    option_sets = (IDS_ONLY, {**IDS_ONLY, "return_offsets_mapping": True}, WINDOWS)
    rows = []
    for model in settings.select_models("bert-base-uncased", "gpt2", "llama3", "xlm-roberta-base"):
        ids_only, spans, windows = (
            compare_engines(
                settings,
                in_process.run_workloads,
                model,
                _build_workloads(settings, ("prose", "multilingual"), o),
                False,
            )
            for o in option_sets
        )
        for corpus, span in spans.items():
            cost = format_ratio(ids_only[corpus].tokenport_rate / span.tokenport_rate)
            window = windows[corpus]
            figures = (
                span.tokenport_rate,
                cost,
                format_ratio(span.ratio),
                window.tokenport_rate,
                format_ratio(window.ratio),
            )
            rows.append((model.name, corpus, *figures))
    header = "with offsets, MB/s", "time over ids alone", "over the reference"
    header += "windows, MB/s", "over the reference"
    print_table("Library: offsets and windows", ("model", "corpus", *header), rows)


def compare_decoding(settings: BenchSettings) -> None:
    """ids to text"""
    results = {}
    for model in settings.select_models(
        "bert-base-uncased", "llama3", "xlm-roberta-base", "mistral-v3"
    ):
        shapes = {
            "one query": ([query] for query in settings.load_corpus("queries")[:5000]),
            "64 kB of prose": corpora.split_batches(
                corpora.fill_batch(settings.load_corpus("prose"), 1_500_000), 64_000
            ),
        }
        workloads = [
            Workload.from_requests(name, build_id_requests(model, shapes[name]), route="decode")
            for name in shapes
        ]
        results[model.name] = compare_engines(settings, in_process.run_workloads, model, workloads)
    _print_ranking("Library: `list[list[int]]` to text", "call", results)


def measure_added_tokens(settings: BenchSettings) -> None:
    """20,000 added words, and 500 added phrases, beside none"""
    workloads = _build_workloads(settings, ("prose",), IDS_ONLY)
    additions = (
        _generate_words(workloads[0].warm_up, 20_000),
        _sample_phrases(workloads[0].warm_up, 500),
    )

    def measure_rate(model: Model, tokens: list[str]) -> float:
        with tempfile.TemporaryDirectory() as directory:
            extended = _load_reference(model)
            extended.add_tokens(tokens)
            extended.save(f"{directory}/tokenizer.json")
            extended_model = Model(f"{model.name} with {len(tokens)} added tokens", Path(directory))
            return compare_engines(
                settings, in_process.run_workloads, extended_model, workloads, with_peers=False
            )["prose"].tokenport_rate

    rows = []
    for model in settings.select_models("bert-base-uncased", "gpt2"):
        baseline, words, phrases = (measure_rate(model, tokens) for tokens in ([], *additions))
        rows.append(
            (
                model.name,
                baseline,
                words,
                format_ratio(baseline / words),
                phrases,
                format_ratio(baseline / phrases),
            )
        )
    header = "none, MB/s", "20,000 words", "time over none", "500 phrases", "time over none"
    print_table("Library: added tokens, on prose", ("model", *header), rows)


def build_text_requests(batches: Iterable[list[str]]) -> list[tuple[Request, int]]:
    return [({"texts": texts}, corpora.count_bytes(texts)) for texts in batches]


def build_id_requests(model: Model, batches: Iterable[list[str]]) -> list[tuple[Request, int]]:
    encode = _load_reference(model).encode_batch_fast
    return [
        (
            {"ids": [row.ids for row in encode(texts, add_special_tokens=False)]},
            corpora.count_bytes(texts),
        )
        for texts in batches
    ]


def _load_reference(model: Model) -> ReferenceTokenizer:
    return ReferenceTokenizer.from_file(str(model.directory / "tokenizer.json"))


def _build_workload(name: str, texts: list[str], options: dict[str, Any] = IDS_ONLY) -> Workload:
    return Workload.from_requests(
        name, build_text_requests(corpora.split_batches(texts, BATCH_BYTES)), options=options
    )


def _build_workloads(
    settings: BenchSettings, names: tuple[str, ...], options: dict[str, Any]
) -> list[Workload]:
    return [
        _build_workload(name, settings.load_corpus(name), options)
        for name in settings.select_names(names)
    ]


def _list_words(requests: list[Request]) -> list[str]:
    return [word for r in requests for text in r["texts"] for word in text.lower().split()]


def _sample_phrases(requests: list[Request], count: int) -> list[str]:
    """Pairs of adjacent words from `requests`, so that the common ones match often."""
    pairs = [pair for pair in itertools.pairwise(_list_words(requests)) if "".join(pair).isalpha()]
    return random.Random(0).sample(sorted(set(map(" ".join, pairs))), count)


def _generate_words(requests: list[Request], count: int) -> list[str]:
    """Tokens that start with words from `requests`. One in ten is a whole word, and so matches."""
    words = _list_words(requests)
    common = [word for word, _ in collections.Counter(filter(str.isalpha, words)).most_common()]
    tokens = dict.fromkeys([word for word in common if len(word) > 7][-count // 10 :])
    rng = random.Random(0)
    while len(tokens) < count:
        tokens["_".join(rng.choices(common[:5000], k=2))] = None
    return list(tokens)


def _print_ranking(title: str, workload: str, results: dict[str, dict[str, Comparison]]) -> None:
    print_table(
        title,
        ("model", workload, "Tokenport, MB/s", "fastest peer", "its MB/s", "ratio"),
        (
            (
                model,
                name,
                result.tokenport_rate,
                result.peer_label,
                result.peer_rate,
                format_ratio(result.ratio),
            )
            for model, row in results.items()
            for name, result in row.items()
        ),
    )
