"""The router's choices, its fallback and its start-up check, with injected failures."""

import logging
import os
import time
from functools import partial
from types import SimpleNamespace

import pytest

from tests.gpu.fake_device import FakeDevice
from tests.support.data import get_model_source
from tests.support.oracle import assert_batches_equal
from tokenport import DeviceError, InvalidRequestError, Tokenizer
from tokenport.engines import calibration, factory, router
from tokenport.engines.costs import Cost, CostModel, Workload
from tokenport.engines.gpu import discovery, passes

MB = 1_000_000
LARGE = ["The tide came in over the flats. " * 6000]


@pytest.fixture
def cost_model():
    return CostModel({"cpu": Cost(0, 1e-9), "gpu": Cost(0.9e-3, 1e-10)})


def choose_device(cost_model, size, device="auto", cpu_size=None, pending_bytes=0):
    workload = Workload(device, size, cpu_size or size)
    return cost_model.choose_device(workload, pending_bytes).device


def test_auto_selects_device_by_crossover_size(cost_model):
    assert [choose_device(cost_model, size) for size in (900_000, 1_100_000)] == ["cpu", "gpu"]
    assert choose_device(cost_model, 10, "gpu") == "gpu"
    assert choose_device(cost_model, 50 * MB, "cpu") == "cpu"


def test_truncation_lowers_the_cpu_estimate(cost_model):
    assert choose_device(cost_model, 50 * MB, cpu_size=MB) == "cpu"


def test_gpu_backlog_sends_call_to_the_cpu(cost_model):
    assert choose_device(cost_model, 2 * MB) == "gpu"
    assert choose_device(cost_model, 2 * MB, pending_bytes=100 * MB) == "cpu"


@pytest.mark.parametrize("size", [MB // 2, 4 * MB, 256 * MB])
def test_auto_follows_measured_times_to_within_a_tenth_of_the_faster_device(cost_model, size):
    """The times are simulated, and contradict the start-up measurements in one phase."""
    for seconds_per_byte in ({"cpu": 3e-9, "gpu": 1e-9}, {"cpu": 0.4e-9, "gpu": 1e-9}):
        times = []
        for _ in range(600):
            choice = cost_model.choose_device(Workload("auto", size, size), 0)
            times.append(size * seconds_per_byte[choice.device])
            choice.record_time(times[-1])
        assert sum(times[300:]) < 1.1 * 300 * size * min(seconds_per_byte.values())


@pytest.fixture
def prefers_gpu(fake_device, monkeypatch):
    monkeypatch.setattr(
        calibration, "measure_costs", lambda *_: {"cpu": Cost(1, 1), "gpu": Cost(0, 0)}
    )
    monkeypatch.setattr(factory, "_GPU_BYTES_PER_THREAD", len(LARGE[0]))
    return partial(Tokenizer.load, get_model_source("gpt2"), gpu_memory=1 << 27, threads=1)


def break_pass(monkeypatch, broken, inject_fault):
    run_pass = FakeDevice.run_pass

    def run_with_fault(device, body, max_count, count, arguments):
        run_pass(device, body, max_count, count, arguments)
        if body is broken:
            inject_fault(*arguments)

    monkeypatch.setattr(FakeDevice, "run_pass", run_with_fault)


@pytest.mark.parametrize("error", [MemoryError("out of memory"), RuntimeError("illegal address")])
def test_gpu_failure_falls_back_to_cpu_and_is_counted(prefers_gpu, monkeypatch, caplog, error):
    def raise_error(*_):
        raise error

    tokenizer = prefers_gpu()
    expected = tokenizer.encode(LARGE)
    assert expected.device == "gpu"
    with monkeypatch.context() as patch:
        break_pass(patch, passes.look_up_segments, raise_error)
        batch = tokenizer.encode(LARGE)
        assert_batches_equal(batch, expected)
        assert (batch.device, tokenizer.usage().gpu_failures) == ("cpu", 1)
        assert str(error) in caplog.text
        with pytest.raises(DeviceError, match="the GPU failed"):
            tokenizer.encode(LARGE, device="gpu")
    assert tokenizer.encode(LARGE).device == "cpu"
    future_time = time.monotonic() + 60
    clock = SimpleNamespace(monotonic=lambda: future_time, perf_counter=time.perf_counter)
    monkeypatch.setattr(router, "time", clock)
    assert tokenizer.encode(LARGE).device == "gpu"


def test_lost_context_is_never_retried(prefers_gpu, monkeypatch):
    attempts = []

    def raise_error(*_):
        attempts.append(None)
        raise RuntimeError("illegal address")

    tokenizer = prefers_gpu()
    expected = tokenizer.encode(LARGE)
    monkeypatch.setattr(FakeDevice, "activate", raise_error)
    assert_batches_equal(tokenizer.encode(LARGE), expected)
    assert (tokenizer.devices, tokenizer._router.gpu_lost) == (("cpu",), True)
    attempts.clear()
    future_time = time.monotonic() + 60
    clock = SimpleNamespace(monotonic=lambda: future_time, perf_counter=time.perf_counter)
    monkeypatch.setattr(router, "time", clock)
    assert tokenizer.encode(LARGE).device == "cpu"
    with pytest.raises(DeviceError, match="it was lost"):
        tokenizer.encode(LARGE, device="gpu")
    assert not attempts


def test_forked_child_does_not_use_the_inherited_device(prefers_gpu, monkeypatch):
    tokenizer = prefers_gpu()
    assert tokenizer.encode(LARGE).device == "gpu"
    monkeypatch.setattr(os, "getpid", os.getppid)
    for candidate in (tokenizer, prefers_gpu()):
        assert (candidate.encode(LARGE).device, candidate.usage().gpu_failures) == ("cpu", 0)
        with pytest.raises(DeviceError, match="forked"):
            candidate.encode(LARGE, device="gpu")


def test_first_large_batch_opens_the_device(prefers_gpu, monkeypatch):
    opened, open_device = [], discovery.open_device
    monkeypatch.setattr(discovery, "open_device", lambda n: opened.append(n) or open_device(n))
    tokenizer = prefers_gpu()
    assert tokenizer.encode(LARGE[0][:-1]).device == "cpu"
    assert tokenizer.encode(LARGE, device="cpu").device == "cpu"
    assert (opened, tokenizer.devices) == ([], ("cpu", "gpu"))
    assert [tokenizer.encode(LARGE).device for _ in range(2)] == ["gpu", "gpu"]
    assert len(opened) == 1
    assert prefers_gpu().encode("a", device="gpu").device == "gpu"


@pytest.mark.parametrize("has_cupy", [False, True])
def test_loading_does_not_start_cuda(has_cupy, monkeypatch):
    starts = []
    driver = SimpleNamespace(cuInit=lambda flags: starts.append(flags) or 100)
    monkeypatch.setattr(discovery, "ctypes", SimpleNamespace(CDLL=lambda _: driver))
    monkeypatch.setattr(discovery, "find_spec", lambda _: has_cupy or None)
    load = partial(Tokenizer.load, get_model_source("gpt2"), gpu_memory=1)
    load().encode(LARGE)
    assert not starts
    with pytest.raises(DeviceError, match="no NVIDIA GPU" if has_cupy else "CuPy is not"):
        load(device="gpu")
    assert len(starts) == has_cupy


def test_invalid_request_is_not_counted_as_gpu_failure(prefers_gpu):
    tokenizer = prefers_gpu()
    with pytest.raises(InvalidRequestError):
        tokenizer.encode(LARGE, max_length=8, truncation=False)
    assert tokenizer.usage().gpu_failures == 0


def corrupt_first_id(tables, workspace):
    workspace.output.ids[0] += 1


def corrupt_offsets(tokens, unit_count, word_count):
    tokens.spans[:] += 1


@pytest.mark.parametrize(
    ("body", "corrupt", "tensor"),
    [
        (passes.gather_tokens, corrupt_first_id, "input_ids"),
        (passes.shift_tokens, corrupt_offsets, "offset_mapping"),
        (passes.fill_rows, lambda rows, out, count: out.input_ids.fill(0), "input_ids"),
    ],
)
def test_result_mismatch_at_start_up_disables_the_gpu(
    prefers_gpu, monkeypatch, caplog, body, corrupt, tensor
):
    break_pass(monkeypatch, body, corrupt)
    tokenizer = prefers_gpu()
    assert tokenizer.encode(LARGE).device == "cpu"
    assert (tokenizer.devices, tokenizer.usage().gpu_failures) == (("cpu",), 1)
    assert f"{tensor} differ" in caplog.text
    with pytest.raises(DeviceError, match=f"{tensor} differ"):
        prefers_gpu(device="gpu")


def test_start_up_measures_both_devices(fake_device):
    tokenizer = Tokenizer.load(get_model_source("gpt2"), gpu_memory=1 << 27, device="gpu")
    assert tokenizer.devices == ("cpu", "gpu")
    assert all(sum(cost) > 0 for cost in tokenizer._router.cost_model.costs.values())


def test_without_a_gpu_auto_logs_no_warning_and_gpu_raises(monkeypatch, caplog):
    def raise_no_gpu():
        raise DeviceError("no NVIDIA GPU was found")

    monkeypatch.setattr(discovery, "check_installed", raise_no_gpu)
    with caplog.at_level(logging.WARNING):
        tokenizer = Tokenizer.load(get_model_source("gpt2"))
        assert tokenizer.encode(LARGE).device == "cpu"
    assert not caplog.records
    with pytest.raises(DeviceError, match="no NVIDIA GPU was found"):
        tokenizer.encode("a", device="gpu")
