"""The benchmark's own logic. No test here depends on a speed."""

import json
import subprocess
import sys

import numpy as np
import pytest

from bench import all_cores, scaling
from bench.harness import corpora, over_http, processes
from bench.harness.comparison import BenchSettings, compare_engines
from bench.harness.engines import REFERENCE, TOKENPORT
from bench.harness.load_generator import generate_load
from bench.harness.models import Model
from bench.harness.workload import Measurement, Workload
from bench.library import WINDOWS, build_text_requests
from tests.service.server_process import ROOT, SAFETENSORS, ServerProcess

SETTINGS = BenchSettings(
    corpora=None, tokenizers=None, peers="python", only=[], rounds=1, chart=None
)


def build_workload(texts, **fields):
    return Workload.from_requests("text", build_text_requests([text] for text in texts), **fields)


def compare_fake_engines(**engines):
    """`engines` has each engine's seconds, and the token id of its response."""
    engines[REFERENCE] = (100, 7)

    def run(python, engine, directory, workloads):
        if engine not in engines:
            return {}
        seconds, token = engines[engine]
        return {"text": Measurement(seconds, 10**6, [{"input_ids": np.array([token])}])}

    return compare_engines(SETTINGS, run, Model("model", ROOT), [build_workload("ab")])["text"]


def test_ratio_uses_the_fastest_peer_even_if_it_is_inexact():
    result = compare_fake_engines(**{TOKENPORT: (1, 7)}, fastokens=(4, 7), gigatoken=(2, 8))
    assert (result.ratio, result.peer_label) == (2, "gigatoken (inexact)")


def test_incorrect_tokenport_id_aborts_the_benchmark():
    with pytest.raises(SystemExit, match="differs from the reference"):
        compare_fake_engines(**{TOKENPORT: (1, 8)})


def test_timed_requests_exclude_warm_up_requests():
    split = build_workload("abcdefghij")
    assert [request["texts"][0] for request in split.warm_up] == list("ab")
    assert [request["texts"][0] for request in split.timed] == list("cdefghij")


def test_large_batches_are_unseen_or_labelled_as_repeated():
    texts = [f"{index:0999} " for index in range(3000)]
    unseen = scaling._make_large_batches(texts, "one batch", 1)
    assert unseen.name == "one batch, 1 MB"
    assert [request["texts"] for request in unseen.timed] == [texts[1000:2000], texts[2000:]]
    assert scaling._make_large_batches(texts, "one text", 2).name == "one text, 2 MB, repeated"


@pytest.mark.parametrize("name", corpora.NAMES)
def test_built_in_corpora_are_large_and_have_no_duplicates(name):
    texts = corpora.load_corpus(name)
    assert len(set(texts)) == len(texts)
    assert corpora.count_bytes(texts) > 300_000


def test_load_corpus_accepts_bom_and_crlf(tmp_path):
    (tmp_path / "prose.jsonl").write_bytes(b'\xef\xbb\xbf{"text": "a"}\r\n{"text": "b"}\r\n\r\n')
    assert corpora.load_corpus("prose", tmp_path) == ["a", "b"]


def test_tokenport_and_peer_server_return_equal_windows():
    windows = build_workload(corpora.load_corpus("code")[:10], options=WINDOWS)
    model = SETTINGS.find_model("bert-base-uncased")
    result = compare_engines(SETTINGS, over_http.run_workloads, model, [windows], with_peers=False)[
        "text"
    ]
    assert set(result.rates) == {TOKENPORT, REFERENCE}


def test_load_generator_counts_responses_and_stops_at_an_error():
    def send_batches(batches, options):
        requests = all_cores.build_messages(batches, options, SAFETENSORS, SAFETENSORS)
        return generate_load(server.port, *requests, processes.CORES, 3, 1, warm_up_seconds=0)

    with ServerProcess("--access-log") as server:
        result = send_batches([["a " * 500_000], ["b" + " " * 999_999]], {})
        events = [json.loads(line) for line in server.log.splitlines() if "request_id" in line]
        assert result.device_counts["gpu"] == 0 < result.device_counts["cpu"] <= len(events)
        assert result.text_bytes_per_second == pytest.approx(result.requests_per_second * 10**6)
        assert len({event["request_id"] for event in events}) == len(events)
        with pytest.raises(SystemExit, match="404"):
            send_batches([["a"]], {"model": "missing"})


def test_only_flag_selects_one_model_and_corpus(tmp_path):
    lines = [json.dumps({"text": text}) for text in corpora.load_corpus("prose")[:150]]
    for name in corpora.NAMES:
        (tmp_path / f"{name}.jsonl").write_text("\n".join(lines))
    command = [sys.executable, "-m", "bench", "library", "--only=bert,code", "--corpora", tmp_path]
    output = subprocess.check_output(command, cwd=ROOT, encoding="utf-8")
    rows = [line for line in output.splitlines() if line.startswith("|")][2:]
    assert [row.split(" | ")[:2] for row in rows] == [["| bert-base-uncased", "code"]]
