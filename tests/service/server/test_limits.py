"""API keys, size limits, timeouts and malformed requests."""

import gzip
import json
import select
import urllib.error
import urllib.request
from contextlib import ExitStack

import pytest

from tests.service.raw_http import build_head, build_request, read_response, read_until_closed
from tests.service.server_process import SAFETENSORS, ServerProcess, build_serve_command, wait_until
from tokenport_service.app import ROUTES

MIB = 1 << 20
KEY = "Authorization: Bearer second"
HELLO = [[101, 7592, 102]]


@pytest.fixture(scope="module")
def limited_server():
    """Configured through the environment. It never times out or evicts a slow client."""
    with ServerProcess(
        command=build_serve_command(grace_seconds=3600),
        TOKENPORT_API_KEY="first, second",
        TOKENPORT_MAX_BODY_BYTES=str(4 * MIB),
        TOKENPORT_MAX_TEXTS="100",
        TOKENPORT_MAX_REPLY_BYTES=str(64 * MIB),
        TOKENPORT_MAX_QUEUE_BYTES=str(8 * MIB),
        TOKENPORT_STALL_SECONDS="3600",
        TOKENPORT_ACCESS_LOG="1",
        TOKENPORT_LOG_LEVEL="debug",
    ) as server:
        server.client.headers["authorization"] = "bearer first"
        yield server
        assert server.read_metric("requests_total", status="500") == 0


@pytest.fixture(scope="module")
def short_timeout_server():
    with ServerProcess("--stall-seconds=0.2") as server:
        yield server


@pytest.fixture
def connection(limited_server):
    with limited_server.connect() as connected:
        yield connected
    wait_until(lambda: limited_server.read_metric("queue_bytes") == 0)


def build_padded_request(length, **options):
    accept = f"Accept: {SAFETENSORS}"
    return build_request(KEY, accept, texts="", padding="max_length", max_length=length, **options)


def assert_limit_error(response, flag):
    assert response.status_code == 413
    assert flag in response.json()["error"]["message"]


@pytest.mark.parametrize("key", ["", "Bearer", "Bearer firs", "Bearer first,", "Basic first"])
def test_every_route_needs_a_key(limited_server, key):
    for route in ROUTES:
        response = limited_server.client.post(route.path, json={}, headers={"authorization": key})
        assert (response.status_code, response.headers["www-authenticate"]) == (401, "Bearer")


def test_probes_need_no_key(limited_server):
    for path in ("/health", "/ready", "/metrics", "/docs"):
        assert limited_server.client.get(path, headers={"authorization": ""}).status_code == 200


@pytest.mark.parametrize(("size", "lines", "status"), [(100, [], 401), (5 * MIB, [KEY], 413)])
def test_rejection_does_not_wait_for_the_body(connection, size, lines, status):
    connection.sendall(build_head(size, *lines))
    assert read_response(connection).status == status


def test_client_that_reads_only_after_sending_gets_its_error(limited_server):
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with pytest.raises(urllib.error.HTTPError, match="401") as raised:
        direct.open(f"{limited_server.url}/v1/encode", b" " * 32 * MIB)
    raised.value.close()


def test_body_limit_is_exact_for_plain_chunked_and_gzip_bodies(limited_server):
    for size, status in ((4 * MIB, 200), (4 * MIB + 1, 413)):
        body = b'{"texts": "a"}'.ljust(size)
        for content, encoding in (
            (body, "identity"),
            ([body], "identity"),
            (gzip.compress(body), "gzip"),
        ):
            headers = {"content-encoding": encoding}
            response = limited_server.client.post("/v1/encode", content=content, headers=headers)
            assert response.status_code == status
    assert_limit_error(response, "--max-body-bytes")


def test_max_texts_applies_to_texts_pairs_and_ids(limited_server):
    assert len(limited_server.json(texts=[""] * 100)["input_ids"]) == 100
    assert_limit_error(limited_server.post("/v1/encode", texts=[""] * 101), "--max-texts")
    assert_limit_error(
        limited_server.post("/v1/count", texts="", text_pairs=[""] * 101), "--max-texts"
    )
    assert_limit_error(limited_server.post("/v1/decode", ids=[[]] * 101), "--max-texts")


def test_too_many_json_lists_are_rejected_before_parsing(limited_server):
    assert_limit_error(
        limited_server.post("/v1/encode", texts="a" * 5000, x=[[]] * 200_000), "lists and objects"
    )
    brackets = 'a "[{" \\' * 200_000
    counted = limited_server.json("/v1/count", texts=[[brackets]], is_split_into_words=True)
    assert counted["counts"] == [1_200_002]


def test_response_limit_applies_to_json_larger_than_its_tensors(limited_server):
    wide = {"texts": "", "padding": "max_length", "max_length": 7_900_000, "pad_token_id": 2**30}
    assert limited_server.tensors(**wide)["input_ids"].size == 7_900_000
    assert_limit_error(limited_server.post("/v1/encode", **wide), "--max-reply-bytes")


def test_full_queue_rejects_large_requests_and_serves_small_ones(limited_server):
    large = {"texts": "a".ljust(2 * MIB)}
    with ExitStack() as stack:
        for _ in range(2):
            stack.enter_context(limited_server.connect()).sendall(build_head(3 * MIB, KEY))
        wait_until(lambda: limited_server.read_metric("queue_requests") == 2)
        rejected = limited_server.post("/v1/encode", **large)
        assert (rejected.status_code, rejected.headers["retry-after"]) == (429, "1")
        assert limited_server.json(texts="hello".ljust(MIB // 2))["input_ids"] == HELLO
    wait_until(lambda: limited_server.read_metric("queue_bytes") == 0)
    assert limited_server.post("/v1/encode", **large).status_code == 200


def test_trickling_upload_times_out(short_timeout_server):
    def send_byte_and_poll():
        connection.sendall(b" ")
        return select.select([connection], [], [], 0.05)[0]

    with short_timeout_server.connect() as connection:
        connection.sendall(build_head(1000))
        wait_until(send_byte_and_poll)
        assert read_response(connection).status == 408
        assert read_until_closed(connection) == b""


def stall_headers_until_closed(server):
    with server.connect() as connection:
        connection.sendall(b"POST /v1/encode HTTP/1.1\r\nHost: loc")
        return read_until_closed(connection)


def test_stalled_headers_time_out(short_timeout_server):
    assert stall_headers_until_closed(short_timeout_server) == b""


def test_idle_connection_outlasts_the_stall_timeout(short_timeout_server):
    with short_timeout_server.connect() as connection:
        for timeout_count in (0, 2):
            for _ in range(timeout_count):
                stall_headers_until_closed(short_timeout_server)
            connection.sendall(build_request(texts="hello"))
            assert read_response(connection).document["input_ids"] == HELLO


def test_unread_response_times_out(short_timeout_server):
    with short_timeout_server.connect() as connection:
        connection.sendall(build_padded_request(8_000_000))
        assert connection.recv(12) == b"HTTP/1.1 200"
        wait_until(lambda: short_timeout_server.read_metric("queue_bytes") == 0)
        assert len(read_until_closed(connection)) < 60 * MIB


def test_unread_response_does_not_block_other_clients(limited_server, connection):
    connection.sendall(build_padded_request(8_000_000))
    assert connection.recv(12) == b"HTTP/1.1 200"
    assert limited_server.tensors(texts="", padding="max_length", max_length=8_000_000)
    assert limited_server.read_metric("queue_bytes") > 60 * MIB


def test_large_response_from_the_event_loop_stays_reserved_until_read(limited_server, connection):
    options = {"dtype": "int64", "return_offsets_mapping": True, "return_word_ids": True}
    connection.sendall(build_padded_request(260_000, **options))
    wait_until(lambda: limited_server.read_metric("queue_bytes") > 9 * MIB)


def test_oversized_headers_are_rejected(connection):
    connection.sendall(b"POST /v1/encode HTTP/1.1\r\nCookie: " + b"a" * 70_000)
    assert "headers" in read_response(connection).document["error"]["message"]


@pytest.mark.parametrize("data", [b"hello\r\n\r\n", b"CONNECT localhost:1 HTTP/1.1\r\n\r\n"])
def test_invalid_http_gets_a_json_error(connection, data):
    connection.sendall(data)
    assert read_response(connection).status == 400


def test_http2_upgrade_is_declined_without_losing_the_body(connection):
    for _ in range(2):
        connection.sendall(build_request(KEY, "Connection: Upgrade", "Upgrade: h2c", texts="hello"))
        assert read_response(connection).document["input_ids"] == HELLO


def test_expect_header_gets_100_continue(connection):
    connection.sendall(build_head(18, KEY, "Expect: 100-continue"))
    assert connection.recv(100) == b"HTTP/1.1 100 Continue\r\n\r\n"
    connection.sendall(b'{"texts": "hello"}')
    assert read_response(connection).document["input_ids"] == HELLO


def test_pipelined_responses_keep_their_order(connection):
    pool_request = build_request(KEY, texts="b", padding="max_length", max_length=300_000)
    last = build_request(KEY, "Connection: close", texts="d")
    connection.sendall(
        build_request(KEY, texts="a") + pool_request + build_request(KEY, texts="c") + last
    )
    responses = read_until_closed(connection).split(b'"input_ids":[[101,')[1:]
    assert [response[:4] for response in responses] == [b"1037", b"1038", b"1039", b"1040"]


def test_logs_are_json_without_text_or_keys(limited_server):
    for body in ({"texts": "Zanzibar"}, {"Zanzibar": 1}, {"texts": "a", "model": "Zanzibar"}):
        limited_server.client.post("/v1/encode?Zanzibar", json=body)
    events = [json.loads(line) for line in limited_server.log.splitlines()]
    assert [event["status"] for event in events[-3:]] == [200, 422, 404]
    assert "Zanzibar" not in limited_server.log
    assert "Bearer" not in limited_server.log
