"""Request ids, tracing, proxies, CORS, metrics and other ASGI servers."""

import gzip
import http.server
import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import threading
from contextlib import ExitStack

import httpx
import pytest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from tests.service.raw_http import build_head, build_request, read_response
from tests.service.server_process import (
    BERT,
    GPT2,
    SAFETENSORS,
    SERVE,
    ServerProcess,
    build_binary_request,
    build_environment,
    wait_until,
)
from tests.support.loading import make_letter_tokenizer

HELLO = [[101, 7592, 102]]
ORIGIN = "https://app.example"
TRACE, PARENT = "0af7651916cd43dd8448eb211c80319c", "b7ad6b7169203331"


@pytest.fixture(scope="module")
def collector():
    """An OTLP endpoint that stores the spans that it receives."""

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers["content-length"]))
            for resource in ExportTraceServiceRequest.FromString(body).resource_spans:
                self.server.spans += (
                    span for scope in resource.scope_spans for span in scope.spans
                )
            self.send_response(200)
            self.end_headers()

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.spans = []
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture(scope="module")
def proxied(collector):
    flags = "--root-path=/tok", f"--cors-origin={ORIGIN}", "--access-log"
    variables = {
        "OTEL_EXPORTER_OTLP_ENDPOINT": f"http://127.0.0.1:{collector.server_port}",
        "OTEL_BSP_SCHEDULE_DELAY": "50",
    }
    with ServerProcess(*flags, **variables) as server:
        yield server


def test_request_id_is_echoed_or_generated_and_logged(proxied):
    def post_with_id(request_id, **body):
        response = proxied.client.post(
            "/v1/encode", json=body, headers={"x-request-id": request_id}
        )
        return response.headers["x-request-id"], json.loads(proxied.log.splitlines()[-1])

    name, line = post_with_id("abc-1", texts="hello")
    assert (name, line["request_id"], line["tokens"], line["error"]) == ("abc-1", name, 3, None)
    name, line = post_with_id("not plain" * 99, texts=5)
    assert (line["request_id"], line["model"], line["error"]) == (name, BERT, "invalid_request")
    assert len(name) < 40 and name != post_with_id("", texts="a")[0]
    assert (
        proxied.client.get("/health", headers={"x-request-id": "b"}).headers["x-request-id"] == "b"
    )


def test_a_span_continues_the_callers_trace(proxied, collector):
    parent = {"traceparent": f"00-{TRACE}-{PARENT}-01"}
    proxied.client.post("/v1/encode", json={"texts": "Zanzibar"}, headers=parent)
    (span,) = wait_until(lambda: [s for s in collector.spans if s.trace_id.hex() == TRACE])
    attributes = {each.key: each.value for each in span.attributes}
    assert (span.name, span.parent_span_id.hex()) == ("POST /v1/encode", PARENT)
    assert attributes["http.response.status_code"].int_value == 200
    assert attributes["tokenport.model"].string_value == BERT
    assert "Zanzibar" not in str(span)


def test_the_root_path_may_or_may_not_be_stripped(proxied):
    for prefix in ("", "/tok"):
        assert proxied.json(f"{prefix}/v1/encode", texts="hello")["input_ids"] == HELLO
        assert proxied.client.get(f"{prefix}/openapi.json").json()["servers"] == [{"url": "/tok"}]
    assert proxied.client.get("/tok").headers["location"] == "/tok/"
    assert proxied.json("/tokenize", prompt="hello")["tokens"] == HELLO[0]


def test_cors_allows_only_the_configured_origin(proxied, server):
    preflight_headers = {
        "access-control-request-method": "POST",
        "access-control-request-headers": "x-api-key",
    }
    assert proxied.client.options(
        "/v1/encode", headers={"origin": ORIGIN, **preflight_headers}
    ).is_success
    for target, origin, allowed in [
        (proxied, ORIGIN, ORIGIN),
        (proxied, "https://other.example", None),
        (server, ORIGIN, None),
    ]:
        response = target.client.post("/v1/encode", json={"texts": "a"}, headers={"origin": origin})
        assert response.headers.get("access-control-allow-origin") == allowed


def test_the_query_names_a_model_where_the_body_does_not(server):
    assert server.json("/tokenize?model=gpt2", content="a")["tokens"] == [64]
    assert server.json("/decode?model=gpt2", ids=[64]) == ["a"]
    assert server.json("/v1/encode?model=gpt2", model="bert", texts="hello")["input_ids"] == HELLO
    assert server.post("/tokenize?model=none", inputs="a").status_code == 404


def test_metrics_name_the_model_and_count_truncation_and_the_process(server):
    labels = {"route": "/v1/encode", "model": "gpt2", "status": "422"}
    before = (
        server.read_metric("requests_total", **labels),
        server.read_metric("truncated_texts_total"),
    )
    server.post("/v1/encode", model="gpt2", texts=5)
    server.json(model="gpt2", texts=["a", "a b c", "a b c d"], max_length=2)
    after = (
        server.read_metric("requests_total", **labels),
        server.read_metric("truncated_texts_total"),
    )
    assert after == (before[0] + 1, before[1] + 2)
    assert server.read_metric("request_duration_seconds_count", model="gpt2") >= 2
    lines = dict(line.rsplit(" ", 1) for line in server.client.get("/metrics").text.splitlines())
    resident = float(lines["process_resident_memory_bytes"])
    assert resident == pytest.approx(server.get_resident_bytes(), rel=0.1)
    assert float(lines["process_cpu_seconds_total"]) > 0


def test_model_card_has_source_revision_and_hash(server):
    bert, gpt2 = server.client.get("/v1/models").json()["data"]
    assert (gpt2["root"], len(gpt2["revision"]), len(gpt2["content_hash"])) == (GPT2, 40, 64)
    assert bert["content_hash"] != gpt2["content_hash"]
    assert bert["fingerprint"] != gpt2["fingerprint"]


BODY = b'{"model": "bert", "texts": "hello", "max_length": null, "return_tokens": null}'


@pytest.mark.parametrize(
    ("content", "headers", "is_binary"),
    [
        (gzip.compress(BODY[:9]) + gzip.compress(BODY[9:]), [("content-encoding", "gzip")], False),
        (BODY, [("content-encoding", "")], False),
        (BODY, [("accept", f"{SAFETENSORS};q=0.1, */*")], False),
        (BODY, [("accept", f"{SAFETENSORS}, */*;q=0.1")], True),
        (BODY, [("accept", SAFETENSORS), ("accept", "application/json;q=0.5")], True),
    ],
    ids=lambda value: str(value) if isinstance(value, list) else "",
)
def test_encoding_and_accept_header_variants_are_supported(server, content, headers, is_binary):
    response = server.client.post("/v1/encode", content=content, headers=headers)
    assert (response.status_code, response.headers["content-type"] == SAFETENSORS) == (
        200,
        is_binary,
    )


def test_spaces_before_a_single_string_do_not_break_pairing(server):
    pairs = json.dumps(["a " * 1500, "b " * 1500])
    body = f'{{"model": "bert", "texts":{" " * 100}"hello", "text_pairs": {pairs}}}'
    rows = server.client.post("/v1/encode", content=body).json()["input_ids"]
    assert [row[:4] for row in rows] == [[101, 7592, 102, 1037], [101, 7592, 102, 1038]]


def test_open_inference_takes_a_content_type(server):
    texts = {"name": "texts", "datatype": "BYTES", "shape": [1], "data": ["hello"]}
    parameters = {"content_type": "str", "padding": None}
    response = server.json("/v2/models/bert/infer", inputs=[texts], parameters=parameters)
    assert response["outputs"][0]["data"] == HELLO[0]


def test_an_oversized_body_that_does_not_wait_for_its_continue_gets_413(server):
    with server.connect() as connection:
        connection.sendall(build_head(65 << 20, "Expect: 100-continue") + bytes(65 << 20))
        assert read_response(connection).status == 413


def start_on_unix_socket(stack, command, uds, **variables):
    process = stack.enter_context(subprocess.Popen(command, env=build_environment(**variables)))
    stack.callback(process.kill)
    transport = httpx.HTTPTransport(uds=str(uds))
    client = stack.enter_context(httpx.Client(transport=transport, base_url="http://x"))

    def is_ready():
        assert process.poll() is None
        with socket.socket(socket.AF_UNIX) as probe:  # httpx leaks a socket that fails to connect.
            is_listening = probe.connect_ex(str(uds)) == 0
        try:
            return is_listening and client.get("/ready").is_success
        except httpx.TransportError:
            return False

    wait_until(is_ready, 300)
    return process, client


def test_server_on_a_unix_socket_drains_on_sighup(tmp_path):
    with socket.socket(socket.AF_UNIX) as stale, ExitStack() as stack:
        stale.bind(str(uds := tmp_path / "s"))
        command = [*SERVE, f"--uds={uds}", "--workers=1", "--device=cpu", "--drain-seconds=1"]
        process, client = start_on_unix_socket(
            stack, command, uds, TOKENPORT_PORT="tcp://10.0.0.1:8000"
        )
        process.send_signal(signal.SIGHUP)
        wait_until(lambda: client.get("/ready").status_code == 503)
        assert client.post("/v1/encode", json={"texts": "hello"}).json()["input_ids"] == HELLO
        assert process.wait(30) == 0


WRAPPED = """
from tokenport_service.app import create_app

inner, seen = create_app(), []

async def app(scope, receive, send):
    async def counting(message):
        if message["type"] == "http.response.start":
            seen.append(scope["path"])
            message["headers"] = [*message["headers"], (b"x-seen", b"%d" % seen.count("/v1/count"))]
        await send(message)
    await inner(scope, receive, counting)
"""


def test_under_plain_uvicorn_middleware_sees_every_request(tmp_path):
    (tmp_path / "wrapped.py").write_text(WRAPPED)
    command = [sys.executable, "-m", "uvicorn", "wrapped:app", f"--app-dir={tmp_path}"]
    with ExitStack() as stack:
        uds, variables = tmp_path / "s", {"TOKENPORT_MODEL": GPT2, "TOKENPORT_DEVICE": "cpu"}
        _, client = start_on_unix_socket(stack, [*command, f"--uds={uds}"], uds, **variables)
        for request_count, word_count in enumerate((1, 200_000, 2_000_000), 1):
            response = client.post("/v1/count", json={"texts": " a" * word_count})
            assert (response.json(), response.headers["x-seen"]) == (
                {"counts": [word_count]},
                str(request_count),
            )


def test_a_replaced_worker_serves_the_model_as_it_was_first_read(tmp_path):
    (directory := tmp_path / "model").mkdir()
    make_letter_tokenizer().save(str(directory / "tokenizer.json"))
    with ServerProcess("--workers=2", f"--model={directory}") as server:
        wait_until(lambda: len(server.get_worker_pids()) == 2, 120)
        shutil.rmtree(directory)
        for pid in server.get_worker_pids():
            os.kill(pid, signal.SIGKILL)
        with server.connect() as connection:
            connection.sendall(build_request(texts="a z"))
            assert read_response(connection).document["input_ids"] == [[1, 26]]
        wait_until(lambda: len(server.get_worker_pids()) == 4)


@pytest.mark.parametrize("pairs", [None, [""] * 3, ["é " * 200_000, "", "b"]], ids=bool)
def test_large_binary_body_gives_the_same_result_as_json(server, pairs):
    fields = {"model": "bert", "texts": ["a " * 300_000, "", "naïve"], "text_pairs": pairs}
    response = server.client.post(
        "/v1/count", content=build_binary_request(**fields), headers={"content-type": SAFETENSORS}
    )
    assert response.json() == server.json("/v1/count", **fields)
