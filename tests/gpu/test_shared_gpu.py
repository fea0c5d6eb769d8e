"""A server whose workers share the fake device through its owner process."""

import json
import os
import signal
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import safetensors.numpy

from tests.service import server_process
from tests.service.server_process import (
    SAFETENSORS,
    ServerProcess,
    build_binary_request,
    wait_until,
)
from tests.support.data import get_model_source, load_tricky_texts
from tests.support.oracle import ALL_OUTPUTS, assert_batches_equal
from tokenport import Tokenizer

MODEL = get_model_source("roberta-base")
LARGE = ["The tide came in over the flats. " * 100] * 100


@pytest.fixture(scope="module")
def pause_file(tmp_path_factory):
    return tmp_path_factory.mktemp("fake-device") / "pause"


@pytest.fixture(scope="module")
def server(pause_file):
    flags = f"--model={MODEL}", "--workers=3", "--device=auto", f"--gpu-memory={1 << 27}"
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            server_process, "SERVE", [sys.executable, "-m", "tests.gpu.fake_server", "serve"]
        )
        patch.chdir(server_process.ROOT)
        with ServerProcess(*flags, FAKE_DEVICE_PAUSE_FILE=str(pause_file)) as started:
            yield started


@pytest.fixture(scope="module")
def reference():
    return Tokenizer.load(MODEL, device="cpu")


def post_texts(server, texts, **options):
    headers = {"content-type": SAFETENSORS, "accept": SAFETENSORS}
    body = build_binary_request(texts, **options)
    return server.client.post("/v1/encode", content=body, headers=headers)


def assert_response_exact(response, expected, device):
    assert (response.status_code, response.headers.get("x-tokenport-device")) == (200, device)
    assert_batches_equal(safetensors.numpy.load(response.content), expected)


def read_launch_events(server):
    return [json.loads(line) for line in server.log.splitlines() if "launch of" in line]


def read_process_ids(server, message):
    return [json.loads(line)["pid"] for line in server.log.splitlines() if message in line]


@pytest.mark.parametrize("options", [{}, {"padding": True, **ALL_OUTPUTS}])
def test_results_match_cpu(server, reference, options):
    for texts in (load_tricky_texts(), []):
        response = post_texts(server, texts, device="gpu", **options)
        assert_response_exact(response, reference.encode(texts, **options), "gpu")
    counts = server.json("/v1/count", texts=load_tricky_texts(), device="gpu")["counts"]
    assert counts == reference.count(load_tricky_texts()).counts.tolist()


def test_result_above_estimated_capacity_is_requested_again(server, reference):
    texts, sent_count = ["a,b;" * 50_000], server.log.count("request sent")
    assert_response_exact(post_texts(server, texts, device="gpu"), reference.encode(texts), "gpu")
    assert server.log.count("request sent") == sent_count + 2


def test_auto_sends_only_large_requests_to_the_gpu(server, reference):
    for texts, device in ((LARGE[:10], "cpu"), (LARGE, "gpu")):
        assert_response_exact(post_texts(server, texts), reference.encode(texts), device)


def test_requests_from_several_workers_share_a_launch(server, reference, pause_file):
    batches = [[f"Caller {index} wrote this. " * (index + 1)] * 3 for index in range(4)]
    launch_count, sent_count = len(read_launch_events(server)), server.log.count("request sent")
    with ThreadPoolExecutor(6) as threads:
        pause_file.touch()
        try:
            threads.submit(post_texts, server, ["first"], device="gpu")
            wait_until(lambda: len(read_launch_events(server)) > launch_count)
            invalid = threads.submit(
                post_texts, server, LARGE[:1], device="gpu", max_length=4, truncation=False
            )
            futures = [threads.submit(post_texts, server, texts, device="gpu") for texts in batches]
            wait_until(lambda: server.log.count("request sent") == sent_count + 6, 8)
        finally:
            pause_file.unlink()
    assert invalid.result().status_code == 422
    for texts, future in zip(batches, futures, strict=True):
        assert_response_exact(future.result(), reference.encode(texts), "gpu")
    messages = [event["message"] for event in read_launch_events(server)[launch_count:]]
    assert len(set(read_process_ids(server, "request sent")[sent_count + 1 :])) > 1
    assert messages == ["launch of 1 requests", "launch of 5 requests"]


def test_cpu_serves_until_a_killed_owner_is_replaced(server, reference, pause_file):
    expected, launch_count = reference.encode(LARGE), len(read_launch_events(server))
    with ThreadPoolExecutor(1) as threads:
        pause_file.touch()
        try:
            in_flight = threads.submit(post_texts, server, LARGE)
            wait_until(lambda: len(read_launch_events(server)) > launch_count)
            os.kill(read_launch_events(server)[-1]["pid"], signal.SIGKILL)
            assert_response_exact(in_flight.result(), expected, "cpu")
            assert_response_exact(post_texts(server, LARGE), expected, "cpu")
            assert server.client.get("/health").status_code == 200
        finally:
            pause_file.unlink()
    wait_until(lambda: post_texts(server, ["back"], device="gpu").status_code == 200, 120)
    assert_response_exact(post_texts(server, LARGE), expected, "gpu")


def test_recovery_when_a_worker_starts_while_the_gpu_cannot_be_opened(
    server, reference, pause_file
):
    failure_file, expected = pause_file.with_name("failure"), reference.encode(["back"])
    ready_ids = read_process_ids(server, "worker is ready")
    failure_file.touch()
    for process_id in (read_launch_events(server)[-1]["pid"], *ready_ids):
        os.kill(process_id, signal.SIGKILL)
    wait_until(lambda: len(read_process_ids(server, "worker is ready")) == 2 * len(ready_ids), 120)
    wait_until(lambda: "cannot use the GPU again" in server.log, 120)
    failure_file.unlink()
    wait_until(lambda: post_texts(server, ["back"], device="gpu").status_code == 200, 120)
    assert_response_exact(post_texts(server, ["back"], device="gpu"), expected, "gpu")
