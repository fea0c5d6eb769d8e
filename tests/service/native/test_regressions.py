"""Regression tests for bugs that other tokenizers have shipped."""

import random
import string
from contextlib import nullcontext

import numpy as np
import pytest
import tokenizers

from tests.service.server_process import BERT, GPT2, ServerProcess


def make_random_words(count, seed):
    rng = random.Random(seed)
    return ["".join(rng.choices(string.ascii_lowercase, k=rng.randint(3, 9))) for _ in range(count)]


def test_truncation_builds_and_leaks_no_windows(server):
    def send_requests(request_count):
        for _ in range(request_count):
            response = server.json(model="bert", texts="word " * 4000, max_length=8, stride=5)
            assert (len(response["input_ids"]), response["truncated"]) == (1, [True])

    send_requests(200)
    before = server.get_resident_bytes()
    send_requests(2000)  # their windows would be 250 MB
    assert server.get_resident_bytes() - before < 8 << 20


def test_count_reports_windows_without_building_them(server):
    request = {
        "model": "bert",
        "texts": "a " * 200_000,
        "max_length": 100_002,
        "stride": 99_999,
        "return_overflowing_tokens": True,
    }
    assert server.json("/v1/count", **request) == {"counts": [200_002], "windows": [100_001]}
    assert server.post("/v1/encode", **request).status_code == 413  # they would be 80 GB


def test_many_overlapping_added_tokens_match_reference(tmp_path):
    reference = tokenizers.Tokenizer.from_pretrained(GPT2)
    words = make_random_words(20_000, seed=1)
    reference.add_tokens(["ABC", "B", "CD", *words])
    reference.save(str(tmp_path / "tokenizer.json"))
    text = "".join(words[:500]) + " ".join(make_random_words(2000, seed=2))
    with ServerProcess("--model", tmp_path / "tokenizer.json") as server:
        assert server.json(texts="ABCD", return_tokens=True)["tokens"] == [["ABC", "D"]]
        assert server.json(texts=text)["input_ids"] == [reference.encode(text).ids]
        assert server.read_metric("reference_bytes_total") == 0


@pytest.mark.parametrize("memo_bytes", [0, 1 << 16, None], ids=["disabled", "full", "default"])
def test_memo_size_does_not_change_results(server, references, tricky_texts, memo_bytes):
    texts = [*tricky_texts, " ".join(make_random_words(20_000, seed=3))]
    flags = f"--model=bert={BERT}", f"--model=gpt2={GPT2}", f"--memo-bytes={memo_bytes}"
    with nullcontext(server) if memo_bytes is None else ServerProcess(*flags) as server:
        for model, reference in references.items():
            expected = [row.ids for row in reference.encode_batch(texts)]
            for _ in ("cold", "warm"):
                assert server.json(model=model, texts=texts)["input_ids"] == expected


def test_whitespace_only_batch_is_all_padding(server):
    request = {
        "model": "bert",
        "texts": ["  ", "\n\r", "\t"],
        "add_special_tokens": False,
        "padding": "max_length",
        "max_length": 16,
    }
    for response in (server.json(**request), server.tensors(**request)):
        assert np.array_equal(response["input_ids"], np.zeros((3, 16)))
        assert np.array_equal(response["attention_mask"], np.zeros((3, 16)))


@pytest.mark.parametrize("dtype", ["int32", "int64"])
def test_empty_tensors_retain_shape_and_dtype(server, dtype):
    request = {"model": "gpt2", "padding": True, "dtype": dtype, "return_offsets_mapping": True}
    tensors = server.tensors(texts=["", ""], **request)
    assert (tensors["input_ids"].shape, tensors["input_ids"].dtype) == ((2, 0), dtype)
    assert tensors["offset_mapping"].shape == (2, 0, 2)
    assert server.tensors(texts=[], **request)["input_ids"].shape == (0, 0)
    assert server.json(texts=["", ""], **request)["input_ids"] == [[], []]
