"""A connection keeps its requests separate and ordered, and many connections are queued fairly."""

import asyncio
import socket
from contextlib import ExitStack
from unittest import mock

import pytest

from tests.service.raw_http import build_head, build_request, read_response, read_until_closed
from tests.service.server_process import SAFETENSORS, wait_until
from tokenport_service.server import loop_scheduler
from tokenport_service.server.connection import Connection
from tokenport_service.settings import Settings

PERCENT_HEADER = "X-Note: 100%d %b"


def build_letters_request(count, *lines):
    return build_request(PERCENT_HEADER, *lines, model="bert", texts="a " * count)


def build_letter_ids(count):
    return [[101, *[1037] * count, 102]]


def wait_until_read(server):
    """The event loop reads all input that precedes a request before it answers that request."""
    assert server.client.get("/health").status_code == 200


@pytest.fixture
def connection(server):
    """A connection that has served a request."""
    with server.connect() as connection:
        connection.sendall(build_letters_request(1))
        assert read_response(connection).document["input_ids"] == build_letter_ids(1)
        yield connection


def test_one_connection_serves_requests_of_any_size(connection):
    for count in (2, 200, 0, 200_000, 3):
        connection.sendall(build_letters_request(count))
        assert read_response(connection).document["input_ids"] == build_letter_ids(count)
    connection.sendall(build_request(PERCENT_HEADER, model="bert", texts=5))
    assert read_response(connection).status == 422
    connection.sendall(build_letters_request(1, f"Accept: {SAFETENSORS}", "Connection: close"))
    assert SAFETENSORS.encode() in read_until_closed(connection)


def test_body_that_resembles_a_request_is_not_parsed_as_one(server, connection):
    connection.sendall(build_head(len(build_letters_request(2)), PERCENT_HEADER))
    wait_until_read(server)
    connection.sendall(build_letters_request(2))
    assert read_response(connection).status == 400


def test_pipelined_request_waits_for_the_previous_response(server, connection):
    connection.sendall(
        build_request(model="bert", texts="b", padding="max_length", max_length=9_000_000)
    )
    wait_until(lambda: server.read_metric("queue_requests") > 0)
    connection.sendall(build_letters_request(1) + build_letters_request(0, "Connection: close"))
    responses = read_until_closed(connection).split(b'"input_ids":[[101,')[1:]
    assert [response[:4] for response in responses] == [b"1038", b"1037", b"102]"]


def test_batched_requests_are_answered_in_order_before_their_connections_close(server):
    last = build_letters_request(0, "Connection: close")
    with ExitStack() as stack:
        closing, half_closed, pipelining = (stack.enter_context(server.connect()) for _ in range(3))
        wait_until_read(server)
        server.process.suspend()  # All requests then become readable in one iteration.
        try:
            closing.sendall(last)
            half_closed.sendall(build_letters_request(1))
            half_closed.shutdown(socket.SHUT_WR)
            pipelining.sendall(build_letters_request(1))
        finally:
            server.process.resume()
        pipelining.sendall(last)
        responses = [read_until_closed(each) for each in (closing, half_closed, pipelining)]
    rows = [[row[:4] for row in each.split(b'"input_ids":[[101,')[1:]] for each in responses]
    assert rows == [[b"102]"], [b"1037"], [b"1037", b"102]"]]


def test_batch_is_bounded_and_runs_its_writes_last_also_after_an_exception(caplog):
    async def run_batch():
        scheduler = loop_scheduler.LoopScheduler(Settings(max_memory=4 << 30), lambda: None)
        scheduler.limits.connections.update(first=None, second=None)

        def run_request():
            events.append("run")
            scheduler.batch.append(lambda: events.append("write"))
            raise RuntimeError

        accepted = [scheduler.add_to_batch(run_request) for _ in range(size + 1)]
        await asyncio.sleep(0)
        return accepted, scheduler.batch, scheduler.is_running_batch

    events, size = [], loop_scheduler.MAX_BATCH_SIZE
    assert asyncio.run(run_batch()) == ([True] * size + [False], [], False)
    assert events == ["run"] * size + ["write"] * size
    assert len(caplog.records) == size


@pytest.mark.parametrize("is_closing", [False, True])
def test_batched_request_runs_unless_its_connection_has_closed(is_closing):
    async def read_request():
        scheduler = loop_scheduler.LoopScheduler(settings, lambda: None)
        scheduler.limits.connections.update(other=None)
        connection = Connection(settings, scheduler, mock.Mock(loaded_app=app), mock.Mock())
        connection.connection_made(transport := mock.Mock())
        await asyncio.sleep(0)  # In the iteration that accepts, the request would be queued.
        request = build_letters_request(1)
        connection.get_buffer(-1)[: len(request)] = request
        connection.buffer_updated(len(request))
        transport.is_closing.return_value = is_closing
        await asyncio.sleep(0)

    settings, app = Settings(max_memory=4 << 30), mock.AsyncMock()
    asyncio.run(read_request())
    assert app.called != is_closing


def test_concurrent_clients_get_correct_responses_when_others_disconnect(server):
    with ExitStack() as stack:
        connections = [stack.enter_context(server.connect()) for _ in range(400)]
        server.process.suspend()  # All requests then become readable in one iteration.
        try:
            for count, connection in enumerate(connections):
                connection.sendall(build_letters_request(count))
            for connection in connections[1::2]:
                connection.close()
        finally:
            server.process.resume()
        for count in range(0, len(connections), 2):
            assert read_response(connections[count]).document["input_ids"] == build_letter_ids(
                count
            )
            connections[count].sendall(build_letters_request(1))
            assert read_response(connections[count]).status == 200


def test_iteration_has_one_time_slice_and_the_queue_is_fifo(monkeypatch):
    started = []
    monkeypatch.setattr(
        loop_scheduler, "monotonic", lambda: len(started) * loop_scheduler.TIME_SLICE_SECONDS / 3.5
    )

    async def count_started_per_iteration():
        scheduler, counts = loop_scheduler.LoopScheduler(Settings(), lambda: None), []
        for index in range(9):
            if scheduler.has_time():
                started.append(index)
            else:
                scheduler.enqueue(lambda index=index: started.append(index))
        for _ in range(3):
            counts.append(len(started))
            await asyncio.sleep(0)
        return counts

    assert (asyncio.run(count_started_per_iteration()), started) == ([4, 8, 9], list(range(9)))


def test_accepting_precedes_the_queue_for_a_bounded_time(monkeypatch):
    iterations, started = [], []
    monkeypatch.setattr(
        loop_scheduler,
        "monotonic",
        lambda: len(iterations) * loop_scheduler.MAX_ACCEPT_SECONDS / 3.5,
    )

    async def accept_continuously():
        scheduler = loop_scheduler.LoopScheduler(Settings(), lambda: None)
        scheduler.enqueue(lambda: started.append(len(iterations)))
        for _ in range(9):
            for _ in range(loop_scheduler.ACCEPTS_PER_ITERATION):
                scheduler.record_accept()
            iterations.append(await asyncio.sleep(0))

    asyncio.run(accept_continuously())
    assert started == [4]


def test_queued_uploads_alternate_with_other_requests():
    async def get_order():
        scheduler, order = loop_scheduler.LoopScheduler(Settings(), lambda: None), []
        for name in "aaabb":
            scheduler.enqueue(lambda name=name: order.append(name), is_upload=name == "b")
        while len(order) < 5:
            await asyncio.sleep(0)
        return "".join(order)

    assert asyncio.run(get_order()) == "babaa"


def test_limited_number_of_probes_skip_the_queue_per_iteration():
    scheduler = loop_scheduler.LoopScheduler(Settings(), lambda: None)
    for path in (b"/metrics", b"/openapi.json", b"/v1/models?/healthy"):
        assert not scheduler.may_skip_queue(None, b"GET %b HTTP/1.1" % path)
    paths = [b"/health", b"/ready?a", b"/prefix/v2/health/live"] * 9
    skips = [scheduler.may_skip_queue(None, b"GET %b HTTP/1.1" % path) for path in paths]
    assert skips == [index < loop_scheduler.MAX_PROBES_PER_ITERATION for index in range(len(paths))]


def test_request_sent_one_byte_at_a_time_is_parsed(server, connection):
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    for byte in build_letters_request(2):
        connection.sendall(bytes([byte]))
        wait_until_read(server)
    assert read_response(connection).document["input_ids"] == build_letter_ids(2)


def test_head_has_no_body_and_http_1_0_closes(connection):
    connection.sendall(b"HEAD /openapi.json HTTP/1.1\r\nHost: x\r\n\r\n")
    connection.sendall(b"GET http://x/health HTTP/1.0\r\n\r\n")
    _, second, body = read_until_closed(connection).split(b"\r\n\r\n")
    assert second.startswith(b"HTTP/1.1 200 OK") and body == b'{"status":"ok"}'


def test_half_closed_connection_gets_the_rest_of_its_response(server, connection):
    connection.sendall(
        build_request(model="bert", texts="", padding="max_length", max_length=9_000_000)
    )
    connection.recv(1, socket.MSG_PEEK)
    connection.shutdown(socket.SHUT_WR)
    wait_until_read(server)
    assert len(read_response(connection).document["input_ids"][0]) == 9_000_000


def test_malformed_request_does_not_drop_the_previous_response(connection):
    malformed = b"POST /v1/encode HTTP/1.1\r\nHost: x\r\nTransfer-Encoding: chunked\r\n\r\nzz\r\n"
    connection.sendall(build_letters_request(1) + malformed)
    assert read_response(connection).document["input_ids"] == build_letter_ids(1)
