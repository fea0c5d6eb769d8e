"""Times a server on loopback. The server has one core, and this client another."""

import contextlib
import gc
import http.client
import io
import pickle
import socket
import subprocess
import sys
import tempfile
import time
import uuid
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path

import orjson
import safetensors.numpy

from bench.harness import processes
from bench.harness.engines import TOKENPORT, UnsupportedJobError
from bench.harness.peer_service import UNSUPPORTED_EXIT_STATUS
from bench.harness.workload import Measurement, Request, Workload

HOST = "127.0.0.1"
CONNECTION_COUNT = 4
START_TIMEOUT_SECONDS = 300
JSON = "application/json"

Message = tuple[bytes, bytes]
"""A head and a body, which clients send in separate writes."""


def run_workloads(
    python: str, engine: str, directory: Path, workloads: list[Workload]
) -> dict[str, Measurement]:
    """Measures `workloads` on one new server. The result is empty if `engine` rejects them."""
    port = find_free_port()
    if engine == TOKENPORT:
        server = start_server(build_serve_command(directory, port), port)
        paths = [f"/v1/{workload.route}" for workload in workloads]
    else:
        examples = [replace(w, warm_up=[], timed=w.timed[:1]) for w in workloads]
        settings = pickle.dumps((engine, directory, examples, port))
        server = start_server([python, "-m", "bench.harness.peer_service"], port, settings)
        paths = [f"/{index}" for index in range(len(workloads))]
    try:
        with server, processes.pin_to_cores(processes.CORES[:1]):
            return {
                w.name: _time_workload(w, port, path)
                for w, path in zip(workloads, paths, strict=True)
            }
    except UnsupportedJobError:
        return {}


def find_free_port() -> int:
    with socket.create_server((HOST, 0)) as listener:
        return listener.getsockname()[1]


def build_serve_command(directory: Path | str, port: int) -> list[str]:
    flags = f"--model=bench={directory}", f"--port={port}", "--device=cpu"
    return [sys.executable, "-m", "tokenport_service", "serve", *flags]


@contextlib.contextmanager
def start_server(
    command: list[str],
    port: int,
    stdin: bytes = b"",
    env: dict[str, str] | None = None,
    core_count: int = 1,
    probe_path: str = "/ready",
) -> Iterator[int]:
    """Yields the server's process id once `probe_path` returns 200."""
    with tempfile.TemporaryFile() as log:
        server = processes.start_process(
            command, core_count, env, stdin=subprocess.PIPE, stdout=log, stderr=log
        )
        try:
            with server.stdin:
                server.stdin.write(stdin)
            deadline = time.monotonic() + START_TIMEOUT_SECONDS
            while not _is_ready(port, probe_path):
                if stdin and server.poll() == UNSUPPORTED_EXIT_STATUS:  # Only a peer reads stdin.
                    raise UnsupportedJobError
                if server.poll() is not None or time.monotonic() > deadline:
                    log.seek(0)
                    raise SystemExit(f"The server did not start:\n{log.read().decode()}")
                time.sleep(0.02)
            yield server.pid
        finally:
            server.kill()  # No request is in flight.
            server.wait()


def _is_ready(port: int, probe: str) -> bool:
    with contextlib.closing(
        http.client.HTTPConnection(HOST, port, START_TIMEOUT_SECONDS)
    ) as connection:
        try:
            connection.request("GET", probe)
            return connection.getresponse().status == 200
        except ConnectionError:
            return False


@contextlib.contextmanager
def open_connections(port: int) -> Iterator[Callable[[list[Message], int], list[bytes]]]:
    """Yields a function of `messages` and `stride`, which returns every `stride`-th response."""
    with contextlib.ExitStack() as stack:
        connections = [
            stack.enter_context(socket.create_connection((HOST, port)))
            for _ in range(CONNECTION_COUNT)
        ]
        for connection in connections:
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        readers = [stack.enter_context(connection.makefile("rb")) for connection in connections]
        yield partial(_exchange_messages, connections, readers)


def _time_workload(workload: Workload, port: int, path: str) -> Measurement:
    warm_up, timed = (
        [_build_workload_message(workload, path, request) for request in requests]
        for requests in (workload.warm_up, workload.timed)
    )
    with open_connections(port) as exchange:
        exchange(warm_up, len(warm_up))
        gc.collect()
        start = time.perf_counter()
        bodies = exchange(timed, workload.checked.step)
        seconds = time.perf_counter() - start
    parse = orjson.loads if workload.json_response else safetensors.numpy.load
    return Measurement(seconds, sum(workload.sizes), list(map(parse, bodies)))


def _build_workload_message(workload: Workload, path: str, request: Request) -> Message:
    return build_message(path, orjson.dumps(request | workload.options), workload.response_type)


def build_message(path: str, body: bytes, accept: str = JSON, media_type: str = JSON) -> Message:
    """With the headers of httpx behind a proxy, which gives each request an id of its own."""
    head = (
        f"POST {path} HTTP/1.1\r\nHost: {HOST}\r\nAccept-Encoding: gzip, deflate\r\n"
        f"Connection: keep-alive\r\nUser-Agent: python-httpx/0.29.0\r\nAccept: {accept}\r\n"
        f"Content-Length: {len(body)}\r\nContent-Type: {media_type}\r\n"
        f"X-Request-ID: {uuid.uuid4().hex}\r\n\r\n"
    )
    return head.encode(), body


def _exchange_messages(
    connections: list[socket.socket],
    readers: list[io.BufferedReader],
    messages: list[Message],
    stride: int,
) -> list[bytes]:
    """Uses raw sockets round-robin, as an HTTP client library is slower than the servers."""
    bodies = []
    for connection, first in zip(connections, messages, strict=False):
        send_message(connection, first)
    for index in range(len(messages)):
        body = read_response(readers[index % CONNECTION_COUNT])
        if index + CONNECTION_COUNT < len(messages):
            send_message(connections[index % CONNECTION_COUNT], messages[index + CONNECTION_COUNT])
        if index % stride == 0:
            bodies.append(body)
    return bodies


def send_message(connection: socket.socket, message: Message) -> None:
    for part in message:
        connection.sendall(part)


def read_response(reader: io.BufferedReader) -> bytes:
    status = reader.readline()
    length = 0
    while len(line := reader.readline()) > 2:
        if line[:15].lower() == b"content-length:":
            length = int(line[15:])
    body = reader.read(length)
    if not status.startswith(b"HTTP/1.1 200"):
        raise SystemExit(f"The server answered {status!r}: {body[:500]!r}")
    return body
