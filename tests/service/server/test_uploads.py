"""A large body is read from the socket straight into the buffer that the gateway allocates."""

import asyncio
import json
import socket
from functools import partial
from itertools import chain, repeat
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
import uvloop
from uvicorn.server import ServerState

from tests.service.raw_http import build_head, build_request, read_response
from tests.service.server_process import SAFETENSORS, build_binary_request
from tokenport import Tokenizer
from tokenport.batch.texts import PADDING
from tokenport_service.app import create_app
from tokenport_service.errors import RequestTimeoutError
from tokenport_service.http.upload import ServerExtension, Upload
from tokenport_service.server.connection import Connection
from tokenport_service.server.exchange import Exchange
from tokenport_service.server.limits import FREE_BUFFER_BYTES
from tokenport_service.server.loop_scheduler import LARGE_READ_BUFFER_BYTES, LoopScheduler
from tokenport_service.settings import Settings


@pytest.mark.parametrize("run_loop", [asyncio.run, uvloop.run])
def test_texts_are_encoded_in_the_allocated_buffer_and_bypass_the_parser(monkeypatch, run_loop):
    settings = Settings(device="cpu", max_memory=4 << 30)
    gateway, buffers, parsed_sizes, text_arrays = create_app(settings), [], [], []
    gateway.warm_up()
    on_body, prepare = Connection.on_body, Tokenizer.prepare

    def allocate_body(byte_count):
        buffers.append(np.full(byte_count + 64, 255, np.uint8)[64:])
        return buffers[-1]

    def record_parsed_size(connection, body):
        parsed_sizes.append(len(body))
        on_body(connection, body)

    def record_text_array(tokenizer, texts, *arguments):
        text_arrays.append(texts.data)
        return prepare(tokenizer, texts, *arguments)

    gateway._select_allocator = lambda size, headers: allocate_body
    monkeypatch.setattr(Connection, "on_body", record_parsed_size)
    monkeypatch.setattr(Tokenizer, "prepare", record_text_array)
    body = build_binary_request(["a " * 1_500_000, "b c"], add_special_tokens=False)

    def send_request(client):
        client.sendall(
            build_head(len(body), f"Content-Type: {SAFETENSORS}", path="/v1/count") + body
        )
        return read_response(client).document

    async def serve_request():
        client, accepted = socket.socketpair()
        config = SimpleNamespace(loaded_app=gateway)
        scheduler = LoopScheduler(settings, lambda: None)
        factory = partial(Connection, settings, scheduler, config, ServerState())
        transport, _ = await asyncio.get_running_loop().connect_accepted_socket(factory, accepted)
        with client:
            client.settimeout(30)
            document = await asyncio.to_thread(send_request, client)
        transport.close()
        return document

    assert run_loop(serve_request())["counts"] == [1_500_000, 2]
    assert [len(buffer) for buffer in buffers] == [len(body) + PADDING]
    assert np.shares_memory(text_arrays[0], buffers[0])
    assert sum(parsed_sizes) <= LARGE_READ_BUFFER_BYTES


def test_body_shorter_than_its_content_length_excludes_the_rest_of_the_buffer():
    """Another ASGI server, or a middleware, may deliver such a body."""
    first_message = {"type": "http.request", "body": b"a", "more_body": True}
    receive = mock.AsyncMock(side_effect=[first_message, {"type": "http.request", "body": b"b"}])
    upload = Upload(20_000, mock.Mock(), Settings())
    allocate = partial(np.full, fill_value=255, dtype=np.uint8)
    assert bytes(asyncio.run(upload.read(ServerExtension(), receive, allocate))) == b"ab"


def test_evicted_upload_discards_only_the_rest_of_its_body():
    async def evict_and_receive():
        reservation.begin_transfer.call_args.args[0]()
        return {"type": "http.request", "body": bytes(500), "more_body": True}

    reservation = mock.Mock(is_counted=False)
    upload, allocate = Upload(20_000, reservation, Settings()), partial(np.empty, dtype=np.uint8)
    with pytest.raises(RequestTimeoutError):
        asyncio.run(upload.read(ServerExtension(), evict_and_receive, allocate))
    assert len(upload.get_buffer(memoryview(bytes(1 << 16)))) == 19_500


@pytest.mark.parametrize("body_bytes", [16_385, 65_400, 65_536, 1 << 20, 3_000_001])
def test_a_read_into_the_body_stops_before_the_next_request(server, body_bytes):
    body = json.dumps({"model": "bert", "texts": "a"}).encode().rjust(body_bytes)
    with server.connect() as connection:
        last_request = build_request("Connection: close", model="bert", texts="b")
        connection.sendall((build_head(body_bytes) + body) * 2 + last_request)
        with connection.makefile("rb") as stream:
            responses = stream.read().split(b'"input_ids":[[101,')[1:]
    assert [response[:4] for response in responses] == [b"1037", b"1037", b"1038"]


def feed_one_read(data, has_time):
    """Returns a connection that has read `data` at once, and the mock that starts its exchanges."""

    async def feed_data():
        settings = Settings(max_memory=4 << 30)
        scheduler = LoopScheduler(settings, lambda: None)
        scheduler.has_time = chain([True], repeat(has_time)).__next__
        connection = Connection(
            settings, scheduler, SimpleNamespace(loaded_app=None), ServerState()
        )
        transport = mock.Mock(get_write_buffer_size=lambda: 0, is_closing=lambda: False)
        connection.connection_made(transport)
        connection.get_buffer(-1)[: len(data)] = data
        connection.buffer_updated(len(data))
        scheduler.queue.clear()
        return connection

    with mock.patch.object(Exchange, "start") as start:
        return asyncio.run(feed_data()), start


def test_complete_body_counts_as_buffered_until_its_request_starts():
    """A request does not start while the client has not read the previous response."""
    body = b"\r" * 200_000  # It is parsed apart from the head, whose size then excludes it.
    connection, _ = feed_one_read(build_head(len(body)) + body, has_time=True)
    assert connection.buffered_bytes == pytest.approx(len(body), abs=FREE_BUFFER_BYTES)


def test_body_that_has_arrived_is_parsed_whole_despite_carriage_returns():
    body = b"a\r\n" * 70_000
    connection, start = feed_one_read(build_head(len(body)) + body, has_time=True)
    (exchange,) = connection._exchanges
    assert start.called and exchange.is_request_complete
    assert len(exchange.chunks) <= 2 and exchange.take_body() == body


@pytest.mark.parametrize("has_time", [False, True])
def test_many_small_chunks_are_parsed_only_within_the_time_slice(has_time):
    head = b"POST /v1/encode HTTP/1.1\r\nHost: a\r\nTransfer-Encoding: chunked\r\n\r\n"
    connection, _ = feed_one_read(head + b"1\r\na\r\n" * 40_000, has_time)
    chunk_count = len(connection._exchanges[0].chunks)
    assert chunk_count == 40_000 if has_time else chunk_count < 100
