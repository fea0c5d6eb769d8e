"""The service beside FastAPI around each peer: typical traffic, then each feature."""

import itertools
import statistics
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from bench.harness import corpora, over_http
from bench.harness.comparison import BenchSettings, compare_engines
from bench.harness.engines import REFERENCE
from bench.harness.report import format_ratio, print_table
from bench.harness.workload import Request, Workload
from bench.library import IDS_ONLY, PADDED, WINDOWS, build_id_requests, build_text_requests

BERT = "bert-base-uncased"
SMALL_REQUEST_COUNT = 5000
_RERANK = {"max_length": 512, **PADDED, "return_token_type_ids": True}
_EMBED = {"max_length": 256, **PADDED}

SizedRequests = list[tuple[Request, int]]
# The model, then a function that builds its requests, then the rest of `Workload`'s fields.
Plan = tuple[str, Callable[[], dict[str, SizedRequests]], dict[str, Any]]


def compare_traffic(settings: BenchSettings) -> None:
    """seven types of request to /v1/encode"""
    prose, queries = settings.load_corpus("prose"), settings.load_corpus("queries")
    mixed = zip(*map(settings.load_corpus, ("prose", "code", "multilingual")), strict=False)

    def build_plan(model: str, requests: Callable[[], SizedRequests], **fields: Any) -> Plan:
        return model, lambda: {"": requests()}, fields

    plans = {
        "query": build_plan(
            BERT, lambda: build_text_requests(_group_texts(queries, 1)), json_response=True
        ),
        "embed": build_plan(
            BERT, lambda: build_text_requests(_group_texts(prose, 32)), options=_EMBED
        ),
        "multilingual": build_plan(
            "xlm-roberta-base",
            lambda: build_text_requests(_group_texts(settings.load_corpus("multilingual"), 32)),
            options={"max_length": 512, **PADDED},
        ),
        "rerank": build_plan(
            BERT, lambda: _build_pair_requests(queries, prose, 32), options=_RERANK
        ),
        "windows": build_plan(
            "roberta-base",
            lambda: build_text_requests(_group_texts(_join_documents(prose, 17_000), 4)),
            options=WINDOWS,
        ),
        "prompt": build_plan(
            "llama3",
            lambda: build_text_requests(_group_texts(_join_documents(prose, 100_000), 1)),
            options=IDS_ONLY,
            json_response=True,
        ),
        "bulk": build_plan(
            "qwen2",
            lambda: build_text_requests(
                corpora.split_batches(itertools.chain.from_iterable(mixed), 500_000)
            ),
            options=IDS_ONLY,
        ),
    }
    _compare_plans(settings, "HTTP: `POST /v1/encode`, requests/s", plans)


def compare_features(settings: BenchSettings) -> None:
    """pairs, int64, JSON, /v1/count, chat and /v1/decode, each small and large"""
    queries, prose = settings.load_corpus("queries"), settings.load_corpus("prose")[:3200]
    small = list(_group_texts(queries[:SMALL_REQUEST_COUNT], 1))
    large = list(_group_texts(prose, 32))

    def build_texts() -> dict[str, SizedRequests]:
        return {", small": build_text_requests(small), ", large": build_text_requests(large)}

    def build_pairs() -> dict[str, SizedRequests]:
        return {
            ", small": _build_pair_requests(queries[::3][:SMALL_REQUEST_COUNT], queries[1::3], 1),
            ", large": _build_pair_requests(queries[2::3], prose, 32),
        }

    def build_chats() -> dict[str, SizedRequests]:
        return {", small": _build_chat_requests(small), ", large": _build_chat_requests(large)}

    def build_ids() -> dict[str, SizedRequests]:
        model = settings.find_model("llama3")
        return {
            ", small": build_id_requests(model, small),
            ", large": build_id_requests(model, large[:30]),
        }

    no_special_tokens = {"add_special_tokens": False}
    plans: dict[str, Plan] = {
        "pairs": (BERT, build_pairs, {"options": _RERANK}),
        "int64": (BERT, build_texts, {"options": {**_EMBED, "dtype": "int64"}}),
        "json": ("gpt2", build_texts, {"options": no_special_tokens, "json_response": True}),
        "count": (
            "gpt2",
            build_texts,
            {"options": no_special_tokens, "route": "count", "json_response": True},
        ),
        "chat": (
            "SmolLM2-135M-Instruct",
            build_chats,
            {"options": IDS_ONLY, "json_response": True},
        ),
        "decode": ("llama3", build_ids, {"route": "decode", "json_response": True}),
    }
    _compare_plans(settings, "HTTP: each feature, requests/s", plans)


def _compare_plans(settings: BenchSettings, title: str, plans: dict[str, Plan]) -> None:
    rows = []
    for name in settings.select_names(tuple(plans)):
        model_name, requests, fields = plans[name]
        model = settings.find_model(model_name)
        workloads = [
            Workload.from_requests(name + suffix, sized, **fields)
            for suffix, sized in requests().items()
        ]
        results = compare_engines(settings, over_http.run_workloads, model, workloads)
        for workload in workloads:
            result = results[workload.name]
            size = statistics.fmean(workload.sizes)
            tokenport, reference, peer = (
                rate * 1e6 / size
                for rate in (result.tokenport_rate, result.rates[REFERENCE], result.peer_rate)
            )
            figures = tokenport, reference, result.peer_label, peer, format_ratio(result.ratio)
            rows.append((workload.name, model.name, size / 1000, *figures))
    header = "workload", "model", "kB of text", "Tokenport", "FastAPI + reference"
    print_table(title, (*header, "fastest peer", "FastAPI + it", "ratio"), rows)


def _group_texts(texts: Iterable[str], count: int) -> Iterator[list[str]]:
    return map(list, zip(*[iter(texts)] * count, strict=False))


def _join_documents(texts: list[str], byte_count: int) -> Iterator[str]:
    return map("\n\n".join, corpora.split_batches(texts, byte_count))


def _build_pair_requests(firsts: list[str], seconds: list[str], count: int) -> SizedRequests:
    return [
        ({"texts": texts, "text_pairs": pairs}, corpora.count_bytes(texts + pairs))
        for texts, pairs in zip(
            _group_texts(firsts, count), _group_texts(seconds, count), strict=False
        )
    ]


def _build_chat_requests(batches: list[list[str]]) -> SizedRequests:
    def build_turns(texts: list[str]) -> list[dict[str, str]]:
        roles = itertools.cycle(("user", "assistant"))
        return [{"role": next(roles), "content": text} for text in texts]

    return [({"messages": build_turns(texts)}, corpora.count_bytes(texts)) for texts in batches]
