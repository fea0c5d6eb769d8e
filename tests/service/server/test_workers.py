"""Several workers: their number, connections, shared memory budget and auxiliary process."""

import asyncio
import json
import os
import signal
import socket
import sys
from collections import Counter
from contextlib import ExitStack
from contextvars import copy_context
from pathlib import Path
from unittest import mock

import httpx
import psutil
import pytest

from tests.service.raw_http import build_request, read_response, read_until_closed
from tests.service.server_process import (
    BERT,
    GPT2,
    SAFETENSORS,
    ServerProcess,
    build_environment,
    wait_until,
)
from tokenport import thread_limit
from tokenport_service.app import create_app
from tokenport_service.errors import OverloadedError
from tokenport_service.models import Models, read_models
from tokenport_service.observability.metrics import Metrics
from tokenport_service.scheduling import sizing, worker_group
from tokenport_service.scheduling.admission import Admission, Reservation
from tokenport_service.scheduling.worker_group import WorkerGroup
from tokenport_service.server.processes import FORK_CONTEXT
from tokenport_service.settings import MIB, Settings

GIB = 1024 * MIB
# The auxiliary process fails at its first start. Loading waits for the file `loaded`. There is no
# temporary directory, as in a read-only container.
SERVE_WITH_AUXILIARY = """
import os, sys, tempfile, time
from pathlib import Path
from tokenport_service.server import serve
from tokenport_service.server.supervisor import Supervisor
from tokenport_service.settings import Settings

directory, read_models = Path(sys.argv[1]), serve.read_models

def run_auxiliary():
    with (directory / "starts").open("a") as starts:
        print(os.getpid(), file=starts)
    if len((directory / "starts").read_text().splitlines()) == 1:
        sys.exit(3)
    time.sleep(600)

def read_models_when_allowed(*arguments):
    while not (directory / "loaded").exists():
        time.sleep(0.02)
    return read_models(*arguments)

tempfile.tempdir = str(directory / "missing")
serve.read_models, serve.STARTUP_WAIT_SECONDS = read_models_when_allowed, 0
settings = Settings(uds=str(directory / "socket"), workers=2, drain_seconds=2, device="cpu")
serve.Supervisor = lambda *arguments: Supervisor(*arguments[:-1], run_auxiliary)
serve.run_server(settings)
"""
SERVE_WITH_BROKEN_GPU = """
import runpy
from unittest import mock
from tokenport import DeviceError
from tokenport.engines.gpu import discovery

discovery.check_installed = lambda: None
discovery.open_device = mock.Mock(side_effect=DeviceError("the driver is broken"))
runpy.run_module("tokenport_service", run_name="__main__")
"""


@pytest.fixture(scope="module")
def server():
    """Its two memos together are as large as one model's default."""
    flags = f"--model=bert={BERT}", f"--model=gpt2={GPT2}", f"--memo-bytes={16 * MIB}"
    with ServerProcess(
        "--workers=3", f"--max-memory={2 * GIB}", "--access-log", *flags
    ) as running_server:
        yield running_server


def send_query(connection):
    connection.sendall(build_request(model="bert", texts="hello"))
    assert read_response(connection).document["input_ids"] == [[101, 7592, 102]]


def read_access_log(server):
    return [event for event in map(json.loads, server.log.splitlines()) if "route" in event]


@pytest.mark.parametrize(
    ("core_count", "memory", "worker_count"),
    [(1, 64 * GIB, 1), (2, 4 * GIB, 2), (12, 64 * GIB, 12), (192, 4 * GIB, 9), (8, 400 * MIB, 1)],
)
def test_default_is_a_worker_per_core_with_a_single_workers_limits(
    monkeypatch, core_count, memory, worker_count
):
    monkeypatch.setattr(sizing, "available_cores", lambda: core_count)
    actual = sizing.resolve_settings(Settings(max_memory=memory))
    single = sizing.resolve_settings(Settings(max_memory=memory, workers=1))
    assert actual.workers == worker_count
    for name in ("max_body_bytes", "max_reply_bytes", "memo_bytes"):
        assert getattr(actual, name) == getattr(single, name)


@pytest.mark.parametrize(("loaded_mib", "expected"), [(200, 3), (700, 2), (800, 1), (2000, 1)])
def test_large_models_lower_the_default_worker_count(monkeypatch, loaded_mib, expected):
    monkeypatch.setattr(sizing, "available_cores", lambda: 16)
    assert sizing.resolve_settings(Settings(max_memory=GIB), loaded_mib * MIB).workers == expected


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.parametrize(("worker_count", "expected"), [(1, 0), (2, 1)])
def test_only_a_group_of_several_workers_is_shared_with_a_fork(worker_count, expected):
    group = WorkerGroup(worker_count)
    child = FORK_CONTEXT.Process(target=group.count_closed_connection)
    child.start()
    child.join()
    assert (child.exitcode, group.closed_connection_counts[0]) == (0, expected)


def test_state_that_workers_share_leaves_the_memo_unwritten(tmp_path):
    (template := tmp_path / "template.jinja").write_text("{{ messages[0].content }}")
    settings = Settings(device="cpu", chat_template=(str(template),))
    [model] = Models(read_models(settings), settings)
    model.load_shared_state()
    assert not model.tokenizer._engines.host.engine._memo.slots.any()


def test_connections_spread_evenly_and_request_ids_are_unique(server):
    with ExitStack() as stack:
        connections = []
        for _ in range(6):
            connections.append(stack.enter_context(server.connect()))
            with server.connect() as short_lived:
                short_lived.shutdown(socket.SHUT_WR)
                read_until_closed(short_lived)
        for connection in connections:
            send_query(connection)
    events = read_access_log(server)[-6:]
    assert Counter(event["pid"] for event in events) == dict.fromkeys(server.get_worker_pids(), 2)
    assert len({event["request_id"] for event in events}) == 6


def test_idle_worker_has_under_100_mib_of_private_memory_after_large_requests(server):
    with ExitStack() as stack:
        for connection in [stack.enter_context(server.connect()) for _ in range(3)]:
            connection.sendall(build_request(model="gpt2", texts=["a few words " * 1000] * 600))
            assert read_response(connection).status == 200
    workers = list(map(psutil.Process, server.get_worker_pids()))
    wait_until(lambda: all(worker.memory_full_info().uss < 100 * MIB for worker in workers))


@pytest.mark.parametrize(
    ("other_job_count", "other_loop_utilization", "expected"),
    [(0, 0, 12), (0, 0.4, 8), (0, 1, 1), (1, 0, 1)],
)
def test_job_gets_the_cores_that_eleven_other_workers_leave(
    monkeypatch, other_job_count, other_loop_utilization, expected
):
    monkeypatch.setattr(worker_group, "available_cores", lambda: 12)
    group = WorkerGroup(12)
    for index in range(1, 12):
        group.job_counts[index] = other_job_count
        group.loop_utilizations[index] = other_loop_utilization
    assert copy_context().run(group.run_job, lambda _: thread_limit.get(), 0) == expected
    assert group.job_counts[0] == 0


def test_request_on_a_pool_thread_counts_as_a_job():
    async def post_large_request(app):
        async with httpx.AsyncClient(transport=httpx.ASGITransport(app)) as client:
            return await client.post("http://x/v1/count", json={"texts": "a " * 200_000})

    gateway = create_app(Settings(device="cpu"))
    gateway.warm_up()
    group = gateway.admission.group
    with mock.patch.object(group, "run_job", wraps=group.run_job) as run_job:
        assert asyncio.run(post_large_request(gateway)).json() == {"counts": [200_002]}
    run_job.assert_called()


def test_one_request_may_use_most_of_the_memory_and_evicts_another_workers_slow_reader(server):
    body = {"model": "bert", "texts": "", "padding": "max_length", "max_length": 100 * MIB}
    with server.connect() as slow, server.connect() as fast:
        slow.sendall(build_request(f"Accept: {SAFETENSORS}", **body))
        assert slow.recv(12) == b"HTTP/1.1 200"
        fast.sendall(build_request(f"Accept: {SAFETENSORS}", **body))
        assert fast.recv(12) == b"HTTP/1.1 200"
        assert len(read_until_closed(slow)) < 100 * MIB
    assert len({event["pid"] for event in read_access_log(server)[-2:]}) == 2


def test_workers_reserve_from_one_memory_budget():
    group = WorkerGroup(2)
    first, second = (Reservation(Admission(64 * MIB, group)) for _ in range(2))
    for reservation in (first, second):
        reservation._admission.budget_bytes = 128 * MIB
    first.supervise_call(100 * MIB)
    group.index = 1
    with pytest.raises(OverloadedError, match="--max-memory"):
        second.supervise_call(100 * MIB)
    second.supervise_call(20 * MIB)
    assert list(group.reserved_bytes) == [100 * MIB, 20 * MIB]


def test_replacement_worker_continues_the_counters_and_resets_the_gauges():
    settings, group = Settings(device="cpu"), WorkerGroup(2)
    metrics = Metrics([], Models({}, settings), Admission(MIB, group))

    def start_worker(index, cpu_seconds):
        group.index = index
        metrics.select_row()
        with mock.patch("time.process_time", return_value=cpu_seconds):
            metrics.record_gauges()

    def read_gauges():
        values = {family.name: family.samples for family in metrics.collect()}
        return values["tokenport_workers"][0].value, values["process_cpu_seconds"][0].value

    start_worker(0, 10)
    start_worker(1, 20)
    assert read_gauges() == (2, 30)
    group.reset_worker(1)
    assert read_gauges() == (1, 30)
    start_worker(1, 5)
    assert read_gauges() == (2, 35)


def test_connection_passed_to_a_stopped_worker_moves_to_another(server):
    stopped_pid = server.get_worker_pids()[0]
    os.kill(stopped_pid, signal.SIGSTOP)
    try:
        with ExitStack() as stack:
            for connection in [stack.enter_context(server.connect()) for _ in range(6)]:
                send_query(connection)
    finally:
        os.kill(stopped_pid, signal.SIGCONT)


def test_workers_use_the_cpu_if_the_owner_cannot_open_the_gpu(tmp_path):
    command = [sys.executable, "-c", SERVE_WITH_BROKEN_GPU, "serve"]
    with ServerProcess(
        "--workers=2", "--device=auto", command=command, TMPDIR=str(tmp_path)
    ) as server:
        assert len(list(tmp_path.glob("tokenport-*/gpu.status"))) == 1
        assert server.client.get("/v1/models").json()["data"][0]["devices"] == ["cpu"]
        assert server.json(texts="hello")["input_ids"] == [[101, 7592, 102]]
    assert not list(tmp_path.glob("tokenport-*"))


def test_workers_exit_when_the_supervisor_is_killed():
    with ServerProcess("--workers=2") as server:
        workers = server.process.children()
        server.process.kill()
        server.process.wait()
        with pytest.raises(ConnectionError):
            server.connect()
        wait_until(lambda: not any(map(is_running, workers)))


def is_running(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def test_probes_answer_while_loading_then_auxiliary_restarts_then_server_drains(tmp_path):
    command = [sys.executable, "-c", SERVE_WITH_AUXILIARY, tmp_path]
    transport, starts = httpx.HTTPTransport(uds=str(tmp_path / "socket")), tmp_path / "starts"
    process = psutil.Popen(command, env=build_environment())
    with process, httpx.Client(transport=transport, base_url="http://x", timeout=60) as client:
        try:
            with socket.socket(socket.AF_UNIX) as probe:
                wait_until(lambda: probe.connect_ex(str(tmp_path / "socket")) == 0, 120)
            for path in ("/health", "/v2/health/live"):
                assert client.get(path).status_code == 200
            for path in ("/ready", "/v1/models", "/info", "/openapi.json"):
                assert client.get(path).status_code == 503
            assert client.post("/v1/encode", json={"texts": "a"}).status_code == 503

            (tmp_path / "loaded").touch()
            wait_until(lambda: client.get("/ready").is_success, 300)
            wait_until(lambda: starts.exists() and len(starts.read_text().splitlines()) == 2)
            auxiliary_pid = starts.read_text().split()[-1]

            process.terminate()
            wait_until(lambda: client.get("/ready").headers.get("connection") == "close")
            assert client.post("/v1/count", json={"texts": "a"}).json() == {"counts": [3]}
            assert process.wait(30) == 0
            assert not Path("/proc", auxiliary_pid).exists()
        finally:
            if process.poll() is None:
                process.kill()
