"""One caller's slow jobs and connections do not block or exhaust the server for another."""

import asyncio
import re
import socket
import threading
from contextlib import ExitStack
from types import SimpleNamespace

import pytest
from starlette.testclient import TestClient

from tests.service.raw_http import build_head, build_request, read_response, read_until_closed
from tests.service.server_process import ServerProcess, wait_until
from tests.soak.worst_cases import TEMPLATES, make_turns
from tokenport_service.app import create_app
from tokenport_service.errors import ClientDisconnectedError, OverloadedError
from tokenport_service.scheduling import pools
from tokenport_service.scheduling.admission import Admission, Reservation
from tokenport_service.settings import MIB, Settings

MAX_CONNECTIONS = 400
HEALTH_REQUEST = b"GET /health HTTP/1.1\r\nHost: x\r\n\r\n"


@pytest.fixture(scope="module")
def guarded_server(tmp_path_factory):
    (template := tmp_path_factory.mktemp("chat") / "spins").write_text(TEMPLATES["spins"])
    limits = f"--max-memory={640 * MIB}", f"--max-connections={MAX_CONNECTIONS}"
    with ServerProcess(*limits, "--max-cpu-seconds=0.5", f"--chat-template={template}") as server:
        yield server
        assert server.read_metric("requests_total", status="500") == 0


def create_work(admission, cost, run):
    reservation = Reservation(admission)
    return SimpleNamespace(
        reservation=reservation, next_stage_cost=cost, advance=lambda _: run(reservation)
    )


def start_job(scheduler, job):
    """Its client never disconnects."""
    return asyncio.create_task(scheduler.run_stages(job, asyncio.Future()))


def run_until_cancelled(reservation):
    while True:
        reservation.supervise_call(0)


@pytest.mark.parametrize("memo_bytes", [0, MIB])
def test_metrics_do_not_show_whether_the_memo_has_a_word(memo_bytes):
    gateway = create_app(Settings(device="cpu", memo_bytes=memo_bytes))
    with TestClient(gateway) as client:

        def read_counters():
            text = client.get("/metrics").text
            return dict(re.findall(r"^(tokenport_\w+_total\S*) (\S+)$", text, re.MULTILINE))

        def get_counter_changes():
            before = read_counters()
            client.post("/v1/count", json={"texts": "zanzibarish"}).raise_for_status()
            after = read_counters()
            return {name: float(after[name]) - float(before[name]) for name in after}

        first_changes = get_counter_changes()
        assert any(first_changes.values()) and first_changes == get_counter_changes()
    usage = gateway.models.single_model.tokenizer.usage()
    assert (usage.memo_lookups > usage.memo_misses) == (memo_bytes > 0)


def test_a_request_stops_at_the_processor_time_limit(guarded_server):
    response = guarded_server.post("/v1/count", messages=make_turns(2000))
    assert response.status_code == 413
    assert "over 0.5 s of processor time (--max-cpu-seconds)" in response.text


@pytest.mark.parametrize("cost", [MIB, 3 * MIB, 60 * MIB])
def test_a_fast_job_finishes_while_slow_jobs_of_the_same_cost_run(monkeypatch, cost):
    monkeypatch.setattr(pools, "POOLS", [(name, cost, 0.02) for name, cost, _ in pools.POOLS])

    async def run_jobs():
        scheduler = pools.Pools(admission := Admission(MIB), 60, has_gpu=False)
        slow_jobs = [create_work(admission, cost, run_until_cancelled) for _ in range(5)]
        tasks = [start_job(scheduler, job) for job in slow_jobs]
        await asyncio.sleep(0)
        try:
            fast_job = create_work(admission, cost, lambda _: "result")
            assert await asyncio.wait_for(start_job(scheduler, fast_job), 30) == "result"
            assert not any(task.done() for task in tasks)
        finally:
            for job in slow_jobs:
                job.reservation.cancel(ClientDisconnectedError, "")
        return await asyncio.gather(*tasks, return_exceptions=True)

    assert [type(error) for error in asyncio.run(run_jobs())] == [ClientDisconnectedError] * 5


def test_slow_jobs_past_the_limit_are_rejected(monkeypatch):
    monkeypatch.setattr(pools, "MAX_SLOW_JOBS", 2)

    async def run_jobs():
        scheduler = pools.Pools(admission := Admission(MIB), 60, has_gpu=False)
        jobs = [create_work(admission, MIB, run_until_cancelled) for _ in range(3)]
        tasks = [start_job(scheduler, job) for job in jobs]
        await asyncio.wait(tasks, timeout=30, return_when=asyncio.FIRST_COMPLETED)
        for job in jobs:
            job.reservation.cancel(ClientDisconnectedError, "")
        return await asyncio.gather(*tasks, return_exceptions=True)

    error_types = [type(error) for error in asyncio.run(run_jobs())]
    assert error_types == [ClientDisconnectedError, ClientDisconnectedError, OverloadedError]


@pytest.mark.parametrize("cost", [MIB, 4 * MIB])
def test_several_jobs_wait_for_a_gpu_at_once(monkeypatch, cost):
    monkeypatch.setattr(pools, "POOLS", [(name, cost, 60) for name, cost, _ in pools.POOLS])
    barrier = threading.Barrier(pools.GPU_SLOT_COUNT, timeout=30)

    async def run_jobs():
        scheduler = pools.Pools(admission := Admission(MIB), 60, has_gpu=True)
        jobs = [create_work(admission, cost, lambda _: barrier.wait()) for _ in range(8)]
        return await asyncio.gather(*(start_job(scheduler, job) for job in jobs))

    assert sorted(asyncio.run(run_jobs())) == list(range(8))


def test_the_least_recently_used_connection_is_closed_at_the_limit(guarded_server):
    with ExitStack() as stack:
        active, idle = (stack.enter_context(guarded_server.connect()) for _ in range(2))
        for connection in (idle, active):
            connection.sendall(HEALTH_REQUEST)
            assert read_response(connection).status == 200
        for _ in range(MAX_CONNECTIONS - 1):
            stack.enter_context(guarded_server.connect())
        assert "400 connections" in read_response(idle).document["error"]["message"]
        assert read_until_closed(idle) == b""
        active.sendall(HEALTH_REQUEST)
        assert read_response(active).status == 200
        assert guarded_server.json(texts="hello")


def test_unfinished_headers_count_against_the_memory_limit(guarded_server):
    """The worker's 20 MiB for buffers hold about 340 of these."""
    with ExitStack() as stack:
        connections = []
        for _ in range(380):
            connections.append(stack.enter_context(guarded_server.connect()))
            connections[-1].sendall(b"GET / HTTP/1.1\r\nCookie: " + b"a" * 65_000)
        response = read_response(connections[0])
        assert (response.status, response.getheader("retry-after")) == (429, "1")
        assert "--max-memory" in response.document["error"]["message"]
        connections[-1].sendall(b"\r\nHost: x\r\n\r\n")
        assert connections[-1].recv(12) == b"HTTP/1.1 200"


def test_slow_readers_of_responses_over_256_kib_are_not_evicted(guarded_server):
    """Their responses of 480 kB each exceed the worker's 20 MiB for buffers."""
    with ExitStack() as stack:
        connections = [stack.enter_context(socket.socket()) for _ in range(60)]
        for connection in connections:
            # With loopback's defaults, the sockets would buffer a whole response.
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 16 << 10)
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_MAXSEG, 1460)
            connection.settimeout(30)
            connection.connect(("127.0.0.1", guarded_server.port))
            connection.sendall(build_request(texts="", padding="max_length", max_length=120_000))
            assert connection.recv(12, socket.MSG_PEEK) == b"HTTP/1.1 200"
        for connection in connections:
            assert len(read_response(connection).document["input_ids"][0]) == 120_000


def test_pipelined_requests_are_parsed_as_they_are_served(guarded_server):
    """Parsed at once, the requests would take over 30 MiB."""
    idle_bytes = guarded_server.get_resident_bytes()
    with ExitStack() as stack:
        connections = [stack.enter_context(guarded_server.connect()) for _ in range(20)]
        for connection in connections:
            connection.sendall(HEALTH_REQUEST * 2000)
        for connection in connections:
            assert connection.recv(12) == b"HTTP/1.1 200"
        assert guarded_server.get_resident_bytes() < idle_bytes + 10 * MIB


def test_all_of_many_pipelined_requests_are_answered(guarded_server):
    with guarded_server.connect() as connection:
        last_request = build_request("Connection: close", texts="b")
        connection.sendall((build_request(texts="a") + HEALTH_REQUEST) * 300 + last_request)
        assert read_until_closed(connection).count(b"HTTP/1.1 200 OK") == 601


@pytest.mark.parametrize(
    ("data", "status", "message"),
    [
        (b"GET /health HTTP/1.1\r\n\r\n", 400, "Host: must be sent once, not 0 times"),
        (build_head(2, "Host: localhost") + b"{}", 400, "Host: must be sent once, not 2 times"),
        (b"GET / HTTP/1.0\r\nHost: a\r\nhost: b\r\n\r\n", 400, "Host: must be sent once"),
        (build_head(1 << 20, "Host: b") + bytes(1 << 20), 400, "Host: must be sent once"),
        (build_head(0, *["A: b"] * 127), 400, "over the limit of 128 fields"),
        (b"POST / HTTP/1.1\r\nHost: a\r\nTransfer-Encoding: br\r\n\r\n", 501, "must be chunked"),
        (b"POST / HTTP/1.1\r\nTransfer-Encoding: gzip, chunked\r\n\r\n", 501, "must be chunked"),
        (b"POST / HTTP/1.0\r\nContent-Length: %05000d\r\n\r\n" % 1, 400, "has over 100 digits"),
        (b"hello\r\n\r\n", 400, "not valid HTTP/1.1"),
    ],
    ids=lambda value: repr(value[:60]) if isinstance(value, bytes) else None,
)
def test_a_malformed_head_gets_an_error_with_a_date(guarded_server, data, status, message):
    with guarded_server.connect() as connection:
        connection.sendall(data)
        response = read_response(connection)
        assert (response.status, response.getheader("date")[-4:]) == (status, " GMT")
        assert message in response.document["error"]["message"]
        assert read_until_closed(connection) == b""


def test_the_maximum_header_count_is_accepted(guarded_server):
    with guarded_server.connect() as connection:
        connection.sendall(build_request(*["A: b"] * 126, texts="a"))
        assert read_response(connection).status == 200


def test_http_1_0_gets_no_interim_response(guarded_server):
    with guarded_server.connect() as connection:
        body = b'{"texts": "a"}'.ljust(20_000)
        connection.sendall(build_head(len(body), "Expect: 100-continue").replace(b"1.1", b"1.0"))
        wait_until(lambda: guarded_server.read_metric("queue_requests") == 1)
        connection.sendall(body)
        assert read_until_closed(connection).startswith(b"HTTP/1.1 200 OK")
