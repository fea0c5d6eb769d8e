"""Starting, stopping and several workers."""

import asyncio
import json
import logging
import os
import signal
import subprocess

import httpx
import jsonschema
import pytest
import tokenizers

from tests.service.raw_http import build_head, build_request, read_response
from tests.service.server_process import BERT, SERVE, ServerProcess, build_environment, wait_until
from tokenport_service.app import create_app
from tokenport_service.observability.logs import LineFormatter
from tokenport_service.settings import Settings


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--model", "./missing"], "missing"),
        (["--model", "./broken.json"], "broken.json"),
        (["--model", "a=x", "--model", "a=y"], "two models are named a"),
        (["--model", "./missing", "--model", BERT], "missing"),
        (["--max-memory", "150000000"], "--max-memory"),
        (["--max-memory", "150000000", "--workers=2"], "--max-memory"),
        (["--chat-template", "missing.jinja"], "missing.jinja"),
    ],
)
def test_startup_failure_is_logged_as_one_line(tmp_path, flags, cause):
    (tmp_path / "broken.json").write_text("{")
    result = subprocess.run(
        [*SERVE, "--port=0", "--workers=1", *flags],
        env=build_environment(),
        cwd=tmp_path,
        capture_output=True,
        text=True,
        timeout=60,
    )
    [line] = [line for line in result.stderr.splitlines() if '"info"' not in line]
    assert result.returncode == 3
    assert cause in json.loads(line)["message"]


@pytest.mark.parametrize(
    ("name", "value"), [("PORT", "eighty"), ("API_KEY", ","), ("WORKERS", "0")]
)
def test_error_names_the_invalid_environment_variable(name, value):
    variables = build_environment(**{f"TOKENPORT_{name}": value})
    result = subprocess.run(
        [*SERVE, "--model=./missing"], env=variables, capture_output=True, text=True, timeout=60
    )
    assert result.returncode == 2
    assert f"TOKENPORT_{name}" in result.stderr


def test_server_is_healthy_but_not_ready_before_warm_up():
    async def get_statuses(app):
        async with httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url="http://x") as c:
            encoded = await c.post("/v1/encode", json={"texts": "a"})
            return [r.status_code for r in (await c.get("/health"), await c.get("/ready"), encoded)]

    app = create_app(Settings(device="cpu"))
    assert asyncio.run(get_statuses(app)) == [200, 503, 503]
    app.warm_up()
    assert asyncio.run(get_statuses(app)) == [200, 200, 200]


def test_readiness_errors_match_the_openapi_schema():
    async def count_unready_routes(app):
        async with httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url="http://x") as c:
            document = (await c.get("/openapi.json")).json()
            unready_count = 0
            for path, operations in document["paths"].items():
                if "get" in operations:
                    response = await c.get(path.replace("{model}", BERT))
                    described = operations["get"]["responses"][str(response.status_code)]
                    if response.status_code == 503:
                        schema = described["content"]["application/json"]["schema"]
                        jsonschema.validate(response.json(), schema | document)
                        assert response.headers["retry-after"] == "1"
                        unready_count += 1
            return unready_count

    assert asyncio.run(count_unready_routes(create_app(Settings(device="cpu")))) == 4


def test_sigterm_fails_readiness_then_drains():
    with ServerProcess("--drain-seconds=2") as server, server.connect() as uploading:
        uploading.sendall(build_head(18))
        server.process.terminate()
        wait_until(lambda: server.client.get("/ready").status_code == 503)
        wait_until(
            lambda: server.post("/v1/encode", texts="a").headers.get("connection") == "close"
        )
        assert server.json(texts="hello")["input_ids"] == [[101, 7592, 102]]
        with server.connect() as last_accepted:
            wait_until(lambda: is_port_closed(server))
            last_accepted.sendall(build_request(texts="hello"))
            assert read_response(last_accepted).status == 200
        uploading.sendall(b'{"texts": "hello"}')
        assert read_response(uploading).document["input_ids"] == [[101, 7592, 102]]
        assert server.process.wait(30) == 0


def is_port_closed(server):
    try:
        server.connect().close()
    except ConnectionError:
        return True
    return False


def test_metrics_add_up_over_workers_and_outlive_a_killed_one():
    def send_with_worker_stopped(stopped_pid):
        os.kill(stopped_pid, signal.SIGSTOP)
        try:
            for _ in range(5):
                with server.connect() as connection:
                    connection.sendall(build_request(texts=["hello", "a b"]))
                    assert read_response(connection).status == 200
        finally:
            os.kill(stopped_pid, signal.SIGCONT)

    with ServerProcess("--workers=2") as server:
        server.client.headers["connection"] = "close"
        wait_until(lambda: len(server.get_worker_pids()) == 2, 120)
        first, second = server.get_worker_pids()
        send_with_worker_stopped(second)
        send_with_worker_stopped(first)
        os.kill(first, signal.SIGKILL)
        wait_until(lambda: len(server.get_worker_pids()) == 3, 120)
        assert server.read_metric("workers") == 2
        assert server.read_metric("requests_total", route="/v1/encode", status="200") == 10
        assert server.read_metric("request_duration_seconds_bucket", le="+Inf") == 10
        assert server.read_metric("texts_total", model=BERT, device="cpu") == 20
        assert server.read_metric("tokens_total", model=BERT, device="cpu") == 70


def test_a_model_without_kernels_is_served_by_the_reference(tmp_path):
    reference = tokenizers.Tokenizer.from_pretrained(BERT)
    pattern = tokenizers.Regex(r"(\w)\1")  # no finite automaton has back-references
    reference.pre_tokenizer = tokenizers.pre_tokenizers.Split(pattern, "isolated")
    reference.save(str(tmp_path / "tokenizer.json"))
    with ServerProcess("--model", tmp_path, "--max-reference-bytes=100") as server:
        [card] = server.client.get("/v1/models").json()["data"]
        assert (card["id"], card["engine"]) == (str(tmp_path), "reference")
        assert server.json(texts="hello")["input_ids"] == [reference.encode("hello").ids]
        assert server.read_metric("reference_bytes_total") >= 5
        assert server.post("/v1/encode", texts="a" * 101).status_code == 413


def test_an_exception_is_logged_without_its_message():
    with pytest.raises(ValueError, match="Zanzibar") as caught:
        int("Zanzibar")
    failure = (caught.type, caught.value, caught.tb)
    line = LineFormatter().format(
        logging.makeLogRecord({"levelname": "ERROR", "exc_info": failure})
    )
    assert json.loads(line)["exception"] == "ValueError"
    assert "Zanzibar" not in line
