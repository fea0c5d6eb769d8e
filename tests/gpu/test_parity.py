"""The results of the GPU engine equal the reference."""

import random

import numpy as np
import pytest

from tests.support.data import (
    CORPORA,
    DATA_DIRECTORY,
    MODELS,
    get_model_source,
    load_corpus,
    load_tricky_texts,
)
from tests.support.generators import generate_call, generate_pipeline
from tests.support.oracle import (
    ALL_OUTPUTS,
    Oracle,
    assert_matches_oracle,
    assert_texts_exact,
    save_tokenizer,
)
from tests.support.prompts import assert_prompts_exact
from tokenport import Batch, InvalidRequestError, Tokenizer
from tokenport.engines.gpu import engine

FAMILIES = ["bert-base-uncased", "roberta-base", "t5-small"]


@pytest.mark.parametrize("model", MODELS)
def test_corpora_match_reference(load, model):
    tokenizer, oracle = load(get_model_source(model)), Oracle(get_model_source(model))
    for name in ("tricky", *CORPORA) if DATA_DIRECTORY else ("tricky",):
        assert_texts_exact(tokenizer, oracle, load_corpus(name))
    assert tokenizer.usage().gpu_failures == 0


@pytest.mark.parametrize("model", FAMILIES)
def test_random_options_match_reference(load, model):
    tokenizer, oracle, rng = (
        load(get_model_source(model)),
        Oracle(get_model_source(model)),
        random.Random(model),
    )
    for _ in range(150):
        texts, pairs, options = generate_call(rng, oracle)
        assert_matches_oracle(tokenizer, oracle, texts, pairs, **options)
        counts, on_cpu = (
            tokenizer.count(texts, pairs, **options, device=device) for device in ("gpu", "cpu")
        )
        assert (counts.device, on_cpu.device) == ("gpu", "cpu")
        np.testing.assert_equal(counts[:2], on_cpu[:2])


@pytest.mark.parametrize("seed", range(1000, 1016))
def test_random_pipelines_match_reference(load, seed, tmp_path):
    reference, texts = generate_pipeline(seed)
    if reason := Tokenizer.load(save_tokenizer(reference, tmp_path), device="cpu").fallback_reason:
        pytest.skip(reason)
    assert_texts_exact(load(tmp_path), Oracle(tmp_path), texts, split_special_tokens=seed % 4 == 0)


def test_counts_near_warp_and_block_sizes_match_reference(load):
    source = get_model_source("gpt2")
    tokenizer, oracle = load(source), Oracle(source)
    for count in (0, 1, 31, 32, 33, 63, 64, 65, 127, 128, 129, 511, 512, 513, 1023, 1024, 1025):
        for texts in (
            [""] * count,
            ["a"] * count,
            [f" zq{n}x" for n in range(count)],
            ["a b" * count],
        ):
            assert_matches_oracle(tokenizer, oracle, texts, **ALL_OUTPUTS)
            assert_matches_oracle(tokenizer, oracle, texts, padding=True, pad_token_id=0)


@pytest.mark.parametrize("model", FAMILIES)
@pytest.mark.parametrize("budget", [1 << 22, 1 << 24])
def test_text_spanning_several_launches_matches_reference(load, model, budget):
    """The smaller budget takes several rounds, and its long words fall back to the host."""
    tokenizer, oracle = load(get_model_source(model), budget), Oracle(get_model_source(model))
    text = " ".join(
        text for text in load_tricky_texts() if len(text) < 200 and not oracle.shifts_offsets(text)
    )
    texts = ["", text * 40, "", "", "short", text * 3, ""]
    assert_texts_exact(tokenizer, oracle, texts, offset_unit="utf16")
    windows = {"max_length": 64, "stride": 50, "return_overflowing_tokens": True}
    assert_matches_oracle(
        tokenizer, oracle, texts, **windows, padding=True, pad_token_id=1, dtype="int64"
    )


def test_ordinary_text_never_falls_back_to_the_host(load, monkeypatch):
    source = get_model_source("roberta-base")
    tokenizer, oracle = load(source), Oracle(source)
    monkeypatch.delattr(engine, "_encode_flagged_texts")
    assert_texts_exact(
        tokenizer, oracle, [text for text in load_tricky_texts() if len(text) < 1000] * 20
    )


def test_segments_with_more_tokens_than_bytes_match_reference(load):
    source = get_model_source("t5-small")
    tokenizer, oracle = load(source), Oracle(source)
    for count in (3, 3000):
        assert_texts_exact(
            tokenizer, oracle, ["\ufdfa" * 9, "go on " + "\ufdfa\ufdfa \u3316 " * count]
        )


def test_prompts_match_reference(load):
    tokenizer = load(get_model_source("roberta-base"))

    def encode_on_gpu(*inputs, **options):
        batch = tokenizer.encode_on_gpu(*inputs, **options)
        return Batch({name: np.from_dlpack(batch[name], device="cpu") for name in batch})

    assert_prompts_exact(tokenizer, tokenizer.encode)
    assert_prompts_exact(tokenizer, encode_on_gpu)
    assert tokenizer.usage().gpu_failures == 0


def test_length_error_names_the_text_index(load):
    with pytest.raises(InvalidRequestError, match=r"texts\[1\]: has 12 tokens"):
        load(get_model_source("bert-base-uncased")).encode(
            ["a", "b " * 10], max_length=8, truncation=False
        )


@pytest.mark.parametrize("budget", [1 << 21, 1 << 27])
def test_device_results_survive_the_next_call(load, budget):
    tokenizer = load(get_model_source("bert-base-uncased"), budget)
    options = {"max_length": 32, "return_overflowing_tokens": True, **ALL_OUTPUTS}
    expected = tokenizer.encode(load_tricky_texts(), **options, device="cpu")
    batch = tokenizer.encode_on_gpu(tokenizer.upload(load_tricky_texts()), **options)
    tokenizer.encode(["The next batch reuses the device's memory."] * 1000, **options)
    assert batch.keys() == expected.keys()
    for name, tensor in batch.items():
        np.testing.assert_array_equal(
            np.from_dlpack(tensor, device="cpu"), expected[name], strict=True
        )
