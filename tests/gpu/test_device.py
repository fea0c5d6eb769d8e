"""Tests that need a real GPU."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import safetensors.numpy

from tests.service.server_process import SAFETENSORS, ServerProcess, build_binary_request
from tests.support.data import get_model_source, load_tricky_texts
from tests.support.oracle import ALL_OUTPUTS, assert_batches_equal
from tokenport import Tokenizer


def generate_texts(count):
    ordinary = [text for text in load_tricky_texts() if len(text) < 200]
    return [f"{ordinary[index % len(ordinary)]} number {index}" for index in range(count)]


def test_auto_selects_device_by_batch_size(cuda):
    tokenizer = Tokenizer.load(get_model_source("gpt2"), threads=1)
    assert tokenizer.devices == ("cpu", "gpu")
    assert tokenizer.encode(generate_texts(10)).device == "cpu"
    assert tokenizer.encode(generate_texts(300_000)).device == "gpu"


def test_million_texts_and_one_long_text_match_cpu(cuda):
    tokenizer, texts = (
        Tokenizer.load(get_model_source("bert-base-uncased")),
        generate_texts(1_000_000),
    )
    for batch in (texts, [" ".join(texts) * 3]):
        for options in ({}, {"return_offsets_mapping": True}):
            expected = tokenizer.encode(batch, **options, device="cpu")
            assert_batches_equal(tokenizer.encode(batch, **options, device="gpu"), expected)


def test_concurrent_calls_match_cpu_and_allocate_no_device_memory(cuda):
    import cupy

    tokenizer = Tokenizer.load(get_model_source("roberta-base"))
    calls = [
        (generate_texts(size), options)
        for size in (1, 900, 200_000)
        for options in ({}, ALL_OUTPUTS)
    ]
    expected = [tokenizer.encode(texts, **options, device="cpu") for texts, options in calls]

    def run_call(index):
        texts, options = calls[index % len(calls)]
        assert_batches_equal(
            tokenizer.encode(texts, **options, device="gpu"), expected[index % len(calls)]
        )

    pool_bytes = []
    with ThreadPoolExecutor(6) as threads:
        for _ in range(2):
            list(threads.map(run_call, range(30)))
            pool_bytes.append(cupy.get_default_memory_pool().total_bytes())
    assert pool_bytes[1] == pool_bytes[0]


def test_results_stay_on_the_device(cuda):
    tokenizer = Tokenizer.load(get_model_source("gpt2"))
    ids = tokenizer.encode_on_gpu(["Hello world"], padding=True)["input_ids"]
    assert ids.__dlpack_device__() == (2, 0)
    assert np.from_dlpack(ids, device="cpu").tolist() == [[15496, 995]]


def test_server_routes_requests_and_stays_within_its_memory_budget(cuda):
    """It reads the whole card's memory use, so nothing else may run there meanwhile."""
    import cupy

    def get_used_bytes():
        free, total = cupy.cuda.runtime.memGetInfo()
        return total - free

    source, budget = get_model_source("bert-base-uncased"), 1 << 29
    reference = Tokenizer.load(source, device="cpu")
    batches = [generate_texts(size) for size in (3, 2000, 200_000)]
    expected = [reference.encode(texts) for texts in batches]
    flags = f"--model={source}", "--device=auto", "--threads=1", f"--gpu-memory={budget}"
    initial_bytes = get_used_bytes()
    with ServerProcess(*flags) as server:

        def run_call(index, device):
            body = build_binary_request(batches[index % 3], device=device)
            headers = {"content-type": SAFETENSORS, "accept": SAFETENSORS}
            response = server.client.post("/v1/encode", content=body, headers=headers)
            assert_batches_equal(safetensors.numpy.load(response.content), expected[index % 3])
            return response.headers["x-tokenport-device"]

        assert [run_call(0, "gpu"), run_call(0, "auto"), run_call(2, "auto")] == [
            "gpu",
            "cpu",
            "gpu",
        ]
        used_bytes = []
        with ThreadPoolExecutor(6) as threads:
            for _ in range(3):
                list(threads.map(run_call, range(36), ["gpu", "auto"] * 18))
                used_bytes.append(get_used_bytes() - initial_bytes)
    assert used_bytes[2] == used_bytes[1]
    # The driver's own context takes about half a gigabyte more.
    assert used_bytes[2] < budget + (3 << 28)
