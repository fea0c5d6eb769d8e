"""Launches on the fake device: waits, graphs, and requests that share a launch in one process."""

import random
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial

import pytest

from tests.service.server_process import wait_until
from tests.support.data import get_model_source, load_tricky_texts
from tests.support.oracle import ALL_OUTPUTS, assert_batches_equal
from tokenport import InvalidRequestError, LimitError, Tokenizer, supervisor
from tokenport.engines import calibration
from tokenport.engines.costs import Cost
from tokenport.engines.gpu import local

SENTENCE = "The ferry to Øresund leaves at 7:45, weather permitting. "


@cache
def load_shared_tokenizer(gpu_memory):
    return Tokenizer.load(get_model_source("roberta-base"), device="gpu", gpu_memory=gpu_memory)


@pytest.fixture
def load(fake_device, monkeypatch):
    costs = {"cpu": Cost(0, 0), "gpu": Cost(0, 0)}
    monkeypatch.setattr(calibration, "measure_costs", lambda *_: costs)

    def load_tokenizer(gpu_memory=1 << 27, is_shared=True):
        load_model = load_shared_tokenizer if is_shared else load_shared_tokenizer.__wrapped__
        tokenizer = load_model(gpu_memory)
        return tokenizer, tokenizer._router.gpu.gpu.device

    return load_tokenizer


@pytest.mark.parametrize("method", ["encode", "count", "encode_on_gpu"])
@pytest.mark.parametrize("options", [{}, {"padding": True, **ALL_OUTPUTS}])
@pytest.mark.parametrize("repeat_count", [1, 30_000])
def test_call_within_the_budget_waits_at_most_twice(load, method, options, repeat_count):
    tokenizer, device = load()
    texts = [SENTENCE * repeat_count, "Short."]
    getattr(tokenizer, method)(texts, **options)
    device.wait_count = device.launch_count = 0
    getattr(tokenizer, method)(texts, **options)
    assert 1 <= device.wait_count <= 2
    assert (device.launch_count > 1) == (repeat_count > 1)


@pytest.mark.parametrize(("name", "uses_graph"), [("tokenport-retention", True), ("model", False)])
def test_graphs_are_captured_only_while_no_other_thread_can_use_cuda(
    load, monkeypatch, name, uses_graph
):
    threads = [threading.current_thread(), threading.Thread(name=name)]
    monkeypatch.setattr(threading, "enumerate", lambda: threads)
    tokenizer, device = load(is_shared=False)
    device.capture_count = device.graph_launch_count = 0
    texts = [SENTENCE * 3000]
    assert_batches_equal(tokenizer.encode(texts), tokenizer.encode(texts, device="cpu"))
    assert (device.capture_count, device.graph_launch_count) == (0, uses_graph)


def test_small_result_does_not_retain_a_pinned_block(load):
    tokenizer, device = load()
    batch = tokenizer.encode([SENTENCE], add_special_tokens=False)
    assert device.host_pool.find_block(batch["input_ids"]) is None


def test_result_grows_when_token_density_rises_between_rounds(load):
    tokenizer, device = load(1 << 22)
    texts = [" the" * 100] * 500 + ["a,b;" * 100] * 500
    for options in ({}, ALL_OUTPUTS):
        device.wait_count = 0
        actual = tokenizer.encode(texts, **options)
        assert device.wait_count > 2
        assert_batches_equal(actual, tokenizer.encode(texts, **options, device="cpu"))


def test_text_count_above_launch_capacity_matches_cpu(load):
    tokenizer, _ = load(1 << 22)
    texts = random.Random(0).choices(["", "", "a", " b"], k=30_000)
    assert_batches_equal(tokenizer.encode(texts), tokenizer.encode(texts, device="cpu"))


def run_concurrently(tokenizer, device, calls):
    """Returns the calls' futures. They queue up behind a call that waits for the device's lock."""
    queue = local._get_queue(device)
    with ThreadPoolExecutor(len(calls) + 1) as threads, device.lock:
        device.launch_count = 0
        threads.submit(tokenizer.encode, "first")
        wait_until(lambda: queue._running)
        futures = [threads.submit(call) for call in calls]
        wait_until(lambda: len(queue._waiting) == len(calls))
    return futures


def test_queued_calls_with_different_row_options_share_a_launch(load):
    tokenizer, device = load()
    texts = [text for text in load_tricky_texts() if len(text) < 1000]
    batches = [texts[:40], [], [""], texts[40:], ["=" * 10_000, "after a fallback"], ["end"]]
    options = [{}, {"padding": True}, {"max_length": 8, "return_overflowing_tokens": True}] * 2
    calls = list(zip(batches, options, strict=True))
    futures = run_concurrently(
        tokenizer,
        device,
        [lambda call=call: tokenizer.encode(call[0], **call[1]) for call in calls],
    )
    assert device.launch_count == 2
    for future, (batch, call_options) in zip(futures, calls, strict=True):
        assert future.result().device == "gpu"
        assert_batches_equal(future.result(), tokenizer.encode(batch, **call_options, device="cpu"))


@pytest.mark.parametrize("seed", range(4))
def test_random_concurrent_calls_with_offsets_match_cpu(load, seed):
    """Long texts continue across launches that they share with other calls."""
    (tokenizer, device), rng = load(1 << 22), random.Random(seed)
    words = [text for text in load_tricky_texts() if len(text) < 100]

    def make_texts():
        counts = rng.choices([0, 0, 1, 5, 600], k=rng.choice([0, 1, 4]))
        return [" ".join(rng.choices(words, k=count)) for count in counts]

    batches = [make_texts() for _ in range(12)]
    calls = [partial(tokenizer.encode, batch, **ALL_OUTPUTS) for batch in batches]
    for future, call in zip(run_concurrently(tokenizer, device, calls), calls, strict=True):
        assert_batches_equal(future.result(), call(device="cpu"))


def test_error_cancellation_or_limit_affects_only_its_own_call(load):
    tokenizer, device = load(is_shared=False)
    local_gpu = tokenizer._router.gpu.gpu

    def encode_cancelled():
        def cancel_after_launch(size):
            if device.launch_count:
                raise LimitError("cancelled")

        supervisor.set(cancel_after_launch)
        return tokenizer.encode([SENTENCE])

    def fail_allocation(count, dtype):
        raise MemoryError

    build_request = local_gpu.build_request
    local_gpu.build_request = lambda job, texts, allocate: build_request(
        job, texts, fail_allocation if len(texts) == 3 else allocate
    )
    too_long, cancelled, out_of_memory, unaffected = run_concurrently(
        tokenizer,
        device,
        [
            lambda: tokenizer.encode([SENTENCE], max_length=4, truncation=False),
            encode_cancelled,
            lambda: tokenizer.encode([SENTENCE] * 3),
            lambda: tokenizer.encode([SENTENCE] * 2),
        ],
    )
    assert device.launch_count == 2
    assert isinstance(too_long.exception(), InvalidRequestError)
    assert "cancelled" in str(cancelled.exception())
    assert "MemoryError" in str(out_of_memory.exception())
    assert_batches_equal(unaffected.result(), tokenizer.encode([SENTENCE] * 2, device="cpu"))
