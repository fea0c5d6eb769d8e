"""Every test model runs on the kernels and equals the reference."""

import random

import numpy as np
import pytest

from tests.support.data import CORPORA, MODELS, TEST_FRACTION, get_model_source, load_corpus
from tests.support.generators import generate_call, generate_text
from tests.support.loading import FAMILIES, load_shared_model, load_with_oracle
from tests.support.oracle import assert_matches_oracle, assert_texts_exact
from tokenport import Resources, Texts, Tokenizer
from tokenport.engines.cpu.engine import MIN_PARALLEL_SIZE
from tokenport.engines.cpu.workspace import MAX_FAST_PATH_TEXTS


@pytest.fixture(
    scope="module",
    params=[
        pytest.param(model, marks=[pytest.mark.bounds] if model in FAMILIES else [])
        for model in MODELS
    ],
)
def model_and_oracle(request):
    model = request.param
    return (
        load_shared_model(model) if model in FAMILIES else load_with_oracle(get_model_source(model))
    )


@pytest.mark.parametrize("name", ["tricky", *CORPORA])
def test_corpus_equals_the_reference(model_and_oracle, name):
    tokenizer, texts = model_and_oracle[0], load_corpus(name)
    for start in range(0, len(texts), 2000):
        assert_texts_exact(*model_and_oracle, texts[start : start + 2000])
    assert (tokenizer.fallback_reason, tokenizer.usage().reference_bytes) == (None, 0)


@pytest.mark.parametrize("split", [False, True])
def test_random_texts_with_added_tokens_equal_the_reference(model_and_oracle, split):
    rng = random.Random(split)
    added = [
        token.content for token in model_and_oracle[0].reference.get_added_tokens_decoder().values()
    ]
    extra = [*added[:5], *added[-3:], added[0][:-1]] if added else []
    texts = [generate_text(rng, extra) for _ in range(max(200, int(5000 * TEST_FRACTION)))]
    assert_texts_exact(*model_and_oracle, texts, split_special_tokens=split)


def test_random_options_equal_the_reference(model_and_oracle):
    rng = random.Random(0)
    for _ in range(max(25, int(500 * TEST_FRACTION))):
        texts, pairs, options = generate_call(rng, model_and_oracle[1])
        assert_matches_oracle(*model_and_oracle, texts, pairs, **options)


def test_long_runs_of_one_character_equal_the_reference(model_and_oracle):
    length = max(3000, int(100_000 * TEST_FRACTION))
    assert_texts_exact(*model_and_oracle, ["x" + char * length for char in "a 7漢\u0301"])


@pytest.mark.parametrize(
    ("options", "is_fast"),
    [
        ({}, True),
        ({"add_special_tokens": False, "return_attention_mask": False}, True),
        ({"return_offsets_mapping": True}, False),
        ({"return_word_ids": True}, False),
        ({"max_length": 4}, False),
        ({"max_length": 400, "truncation": False}, False),
        ({"padding": True, "pad_token_id": 0}, False),
        ({"dtype": "int64"}, False),
    ],
)
def test_fast_path_takes_only_simple_rows_without_offsets(options, is_fast):
    (tokenizer, oracle), texts = load_shared_model("roberta-base"), ["one two three", "", "é"]
    assert (tokenizer.encode_if_short(texts, None, options) is not None) == is_fast
    assert_matches_oracle(tokenizer, oracle, texts, **options)


@pytest.mark.bounds
@pytest.mark.parametrize(
    ("texts", "is_fast"),
    [
        ([], True),
        (["one two three", "", "é<mask>"], True),
        (["a"] * MAX_FAST_PATH_TEXTS, True),
        (["a"] * (MAX_FAST_PATH_TEXTS + 1), False),
        (["a" + "é," * (MIN_PARALLEL_SIZE // 3 - 1)], True),
        (["a," * (MIN_PARALLEL_SIZE // 2)], False),
    ],
)
def test_fast_path_takes_small_packed_texts_and_equals_the_general_path(texts, is_fast):
    tokenizer, packed = load_shared_model("roberta-base")[0], Texts.from_strings(texts)
    assert (tokenizer.encode_if_short(packed, None, {}) is not None) == is_fast
    expected = tokenizer.prepare(texts, None, {}).encode()
    np.testing.assert_equal(dict(tokenizer.encode(packed)), dict(expected))


@pytest.mark.bounds
@pytest.mark.parametrize(
    ("thread_count", "min_gpu_bytes", "char_limit"),
    [(1, 1 << 18, 250_000), (1, 200_000, 200_000), (2, 1 << 18, MIN_PARALLEL_SIZE)],
)
def test_fast_path_takes_longer_strings_on_one_thread(thread_count, min_gpu_bytes, char_limit):
    resources = Resources(device="cpu", threads=thread_count, memo_bytes=1 << 16)
    tokenizer = Tokenizer(load_shared_model("roberta-base")[0].model, resources, min_gpu_bytes)
    text = ("🦉" + " ferry" * char_limit)[:char_limit]
    assert tokenizer.encode_if_short(text, None, {}) is None
    expected = tokenizer.prepare([text[:-1]], None, {}).encode()
    np.testing.assert_equal(dict(tokenizer.encode_if_short([text[:-1]], None, {})), dict(expected))
    wide_text = ("🦉" * 99 + " ") * (char_limit // 100 - 1)
    expected = tokenizer.prepare([wide_text], None, {}).encode()
    np.testing.assert_equal(dict(tokenizer.encode([wide_text])), dict(expected))
