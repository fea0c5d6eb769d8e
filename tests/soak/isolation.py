"""What a bystander sees while another caller keeps a worker busy or holds its connections."""

import asyncio
import multiprocessing
import re
import socket
import tempfile
import time
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack, suppress
from pathlib import Path

import httpx
import orjson
import uvloop

from bench.harness import corpora
from tests.service.raw_http import build_head, build_request
from tests.service.server_process import GPT2, ServerProcess, wait_until
from tests.soak import worst_cases as worst
from tests.soak.client import Client
from tests.soak.overload import watch_health
from tokenport_service.settings import MIB

DURATION_SECONDS, MAX_COUNT_SECONDS, MAX_HEALTH_SECONDS = 5, 2, 0.25
MAX_MEMORY = 512 * MIB


def check_slow_jobs(arguments):
    dna = worst.make_dna(MIB)
    overlap = "/v1/chunk", {"texts": dna[:32_000], "max_length": 8000, "stride": 7999}
    endless = "/v1/count", {"messages": worst.make_turns(2000, "a" * 330)}
    large = "/v1/count", {"messages": worst.make_turns(2000, "a" * 1500)}
    loads = {
        "2 chunkings of 32 kB with the most overlap": (_repeat_request, 2, *overlap),
        "2 endless templates on 726 kB": (_repeat_request, 2, *endless),
        "16 endless templates on 726 kB": (_repeat_request, 16, *endless),
        "4 endless templates on 3 MB": (_repeat_request, 4, *large),
        "4 words of 4 MiB": (_repeat_request, 4, "/v1/count", {"texts": dna * 4}),
    }
    with tempfile.TemporaryDirectory() as directory:
        (template := Path(directory) / "spins").write_text(worst.TEMPLATES["spins"])
        yield from _run_loads(arguments, loads, 2 * MAX_MEMORY, f"--chat-template={template}")


def check_connections(arguments):
    def build_gets(path):
        return b"GET %b HTTP/1.1\r\nHost: x\r\n\r\n" % path * 7000

    first_line = b"POST /v1/count HTTP/1.1\r\n"
    padded = build_request(texts="", padding="max_length", max_length=30_000)
    loads = {
        "400 with 60 kB of tiny unfinished headers": (400, first_line + b"a:b\r\n" * 12_000),
        "2,000 with one unfinished header of 60 kB": (2000, first_line + b"a:" + b"b" * 60_000),
        "150 that pipeline 7,000 probes and read none": (150, build_gets(b"/health")),
        "150 that pipeline /metrics": (150, build_gets(b"/metrics")),
        "150 that pipeline /openapi.json": (150, build_gets(b"/openapi.json")),
        "400 that pipeline responses of 240 kB": (400, padded * 500),
        "2,000 with an unfinished body of 16 kB": (2000, build_head(16_001) + b" " * 16_000),
        "8,000 that send nothing": (8000, b""),
    }
    loads = {title: (_hold_connections, *load) for title, load in loads.items()}
    yield from _run_loads(arguments, loads, MAX_MEMORY)


def _run_loads(arguments, loads, max_memory, *flags):
    text = " ".join(corpora.load_corpus("prose", arguments.corpora))
    body = orjson.dumps({"texts": (text * (1 + 3_000_000 // len(text)))[:3_000_000]})
    with (
        ServerProcess(f"--model={GPT2}", f"--max-memory={max_memory}", *flags) as server,
        ProcessPoolExecutor(2, multiprocessing.get_context("spawn")) as observers,
    ):

        def start_observers(seconds):
            return (
                observers.submit(watch_health, server.url, server.process.pid, seconds),
                observers.submit(_time_counts, server.url, body, seconds),
            )

        for future in start_observers(1):  # The processes import their modules.
            future.result()
        for title, (run_load, *parameters) in loads.items():
            if not re.search(arguments.case, title):
                continue
            health, counts = start_observers(DURATION_SECONDS)
            run_load(server.port, *parameters)
            (health_delays, peak_bytes), (statuses, delays) = health.result(), counts.result()
            passed = set(statuses) == {200} and max(delays) < MAX_COUNT_SECONDS
            passed &= peak_bytes < max_memory and max(health_delays) < MAX_HEALTH_SECONDS
            finding = f"3 MB counts {dict(statuses)} in {max(delays):.2f} s at worst"
            finding += f", {peak_bytes >> 20} MiB, /health {1000 * max(health_delays):.0f} ms"
            yield passed, f"{title}: {finding}"
            wait_until(lambda: server.read_metric("queue_bytes") == 0)


def _time_counts(url, body, seconds):
    statuses, delays, end = Counter(), [], time.monotonic() + seconds
    with httpx.Client(headers={"connection": "close"}, trust_env=False, timeout=30) as client:
        while (start := time.monotonic()) < end:
            statuses[client.post(f"{url}/v1/count", content=body).status_code] += 1
            delays.append(time.monotonic() - start)
            time.sleep(0.1)
    return statuses, delays


def _repeat_request(port, client_count, path, fields):
    async def run_client(body):
        client = Client(port)
        with suppress(TimeoutError):
            async with asyncio.timeout(DURATION_SECONDS + MAX_COUNT_SECONDS):
                while True:
                    status, content = await client.post(path, body)
                    assert status in (200, 413, 429), content
        client.close()

    async def run_clients():
        await asyncio.gather(*(run_client(orjson.dumps(fields)) for _ in range(client_count)))

    uvloop.run(run_clients())


def _hold_connections(port, connection_count, data):
    """Each sends as much of `data` as its socket's buffer takes, and reads nothing."""
    end = time.monotonic() + DURATION_SECONDS + MAX_COUNT_SECONDS
    with ExitStack() as stack:
        for _ in range(connection_count):
            connection = stack.enter_context(socket.create_connection(("127.0.0.1", port)))
            connection.setblocking(False)
            with suppress(ConnectionError):
                connection.send(data)
        time.sleep(max(end - time.monotonic(), 0))
