"""Results do not depend on the memo's state or on threads."""

import multiprocessing
import random
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.data import get_model_source
from tests.support.generators import generate_call, generate_text
from tests.support.loading import FAMILIES, load_shared_model
from tests.support.oracle import ALL_OUTPUTS, assert_batches_equal
from tokenport import Tokenizer

pytestmark = pytest.mark.bounds
for_each_family = pytest.mark.parametrize("model", FAMILIES)


def load_tokenizer(model, **settings):
    return Tokenizer.load(get_model_source(model), device="cpu", **settings)


def generate_texts(oracle, count):
    rng = random.Random(0)
    texts = (generate_text(rng, ["[SEP]", "</s>"]) for _ in range(count))
    return [text for text in texts if not oracle.shifts_offsets(text)]


@for_each_family
def test_results_are_equal_with_cold_warm_full_and_disabled_memos(model):
    oracle = load_shared_model(model)[1]
    texts = generate_texts(oracle, 500)
    # One memo stores the entries of all these option sets.
    option_sets = [{}, {"split_special_tokens": True}, {"return_offsets_mapping": True}]
    option_sets += [{**ALL_OUTPUTS, "offset_unit": unit} for unit in ("char", "byte", "utf16")]
    calls = [(options, oracle.encode(texts, **options)) for options in option_sets]

    def measure_miss_rate(tokenizer):
        before = tokenizer.usage()
        for options, expected in calls:
            assert_batches_equal(tokenizer.encode(texts, **options), expected, str(options))
        after = tokenizer.usage()
        return (after.memo_misses - before.memo_misses) / (after.memo_lookups - before.memo_lookups)

    large, tiny, disabled = (
        load_tokenizer(model, memo_bytes=size) for size in (32 << 20, 1 << 11, 0)
    )
    cold, warm = measure_miss_rate(large), measure_miss_rate(large)
    assert warm < cold < measure_miss_rate(tiny) < measure_miss_rate(disabled) == 1


@for_each_family
def test_concurrent_callers_get_exact_results_from_one_tokenizer(model):
    tokenizer, oracle, rng = (
        load_tokenizer(model, memo_bytes=1 << 16),
        load_shared_model(model)[1],
        random.Random(1),
    )
    calls = [generate_call(rng, oracle) for _ in range(60)]
    expected = [oracle.encode(texts, pairs, **options) for texts, pairs, options in calls]
    with ThreadPoolExecutor(8) as pool:
        batches = pool.map(lambda call: tokenizer.encode(*call[:2], **call[2]), calls * 10)
        for batch, expected_batch in zip(batches, expected * 10, strict=True):
            assert_batches_equal(batch, expected_batch)


@for_each_family
def test_large_text_is_exact_on_several_threads(model):
    oracle = load_shared_model(model)[1]
    short_texts = generate_texts(oracle, 300)
    texts = ["", "x".join(short_texts) * 15, "", *short_texts, "é" * 40_000 + " end", ""]
    assert len(texts[1].encode()) > 1 << 17
    tokenizer = load_tokenizer(model, threads=3, memo_bytes=1 << 20)
    for options in ({}, {**ALL_OUTPUTS, "offset_unit": "utf16"}, {"max_length": 50}):
        assert_batches_equal(tokenizer.encode(texts, **options), oracle.encode(texts, **options))


# Forking a process that has threads is the subject of this test.
@pytest.mark.filterwarnings("ignore:This process .* is multi-threaded:DeprecationWarning")
def test_forked_child_gets_the_same_result():
    tokenizer, texts = load_tokenizer("bert-base-uncased", threads=2), ["a b c " * 100_000] * 4
    expected = tokenizer.encode(texts)
    child = multiprocessing.get_context("fork").Process(
        target=lambda: assert_batches_equal(tokenizer.encode(texts), expected)
    )
    child.start()
    child.join(10)
    child.kill()
    assert child.exitcode == 0


@pytest.mark.parametrize("threads", [1, 3])
def test_large_batch_is_exact_when_its_start_has_few_tokens(threads):
    tokenizer, oracle = (
        load_tokenizer("roberta-base", threads=threads),
        load_shared_model("roberta-base")[1],
    )
    texts = [" information" * 50_000, "😀é" * 20_000 + " a" * 250_000]
    for options in ({"add_special_tokens": False}, {"return_offsets_mapping": True}):
        assert_batches_equal(tokenizer.encode(texts, **options), oracle.encode(texts, **options))


def test_many_misses_of_every_run_length_are_exact():
    tokenizer, oracle = load_shared_model("roberta-base")
    rng = random.Random(0)
    lengths = [*[5] * 700, *range(1, 70)]
    texts = [" ".join("".join(rng.choices("aenst", k=length)) for length in lengths)]
    assert_batches_equal(
        tokenizer.encode(texts, **ALL_OUTPUTS), oracle.encode(texts, **ALL_OUTPUTS)
    )
