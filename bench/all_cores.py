"""A server with default settings on most cores, under load from the others."""

import contextlib
import itertools
import sys
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import orjson
import psutil
import safetensors.numpy

from bench.harness import corpora, over_http, processes
from bench.harness.comparison import BenchSettings
from bench.harness.load_generator import LoadResult, generate_load
from bench.harness.over_http import JSON, Message
from bench.harness.report import format_ratio, print_table
from bench.library import IDS_ONLY

SAFETENSORS = "application/x-safetensors"
SECONDS = 3
MIB = 1 << 20


def build_messages(
    batches: list[list[str]], options: dict[str, Any], media_type: str, accept: str
) -> tuple[list[Message], list[int]]:
    """A request to `/v1/encode` for each batch, and the bytes of text in each."""

    def build_body(texts: list[str]) -> bytes:
        if media_type == JSON:
            return orjson.dumps({"texts": texts, **options})
        encoded = [text.encode() for text in texts]
        tensors = {
            "texts": np.frombuffer(b"".join(encoded), np.uint8),
            "texts_offsets": np.cumsum([0, *map(len, encoded)]),
        }
        return safetensors.numpy.save(tensors, {"options": orjson.dumps(options).decode()})

    bodies = map(build_body, batches)
    messages = [over_http.build_message("/v1/encode", body, accept, media_type) for body in bodies]
    return messages, list(map(corpora.count_bytes, batches))


@contextlib.contextmanager
def run_server(flags: Sequence[str], core_count: int) -> Iterator[tuple[int, psutil.Process]]:
    """Gives the port and the process of `tokenport serve` on the last `core_count` cores."""
    port = over_http.find_free_port()
    command = [sys.executable, "-m", "tokenport_service", "serve", f"--port={port}"]
    with over_http.start_server(
        [*command, "--drain-seconds=0", *flags], port, core_count=core_count
    ) as pid:
        server = psutil.Process(pid)
        try:
            yield port, server
        finally:
            server.terminate()  # A supervisor then stops its workers and removes its directory.
            psutil.wait_procs([server], 10)


def get_client_cores(server_core_count: int) -> list[int]:
    """The cores that the server does not have, or the first if it has them all."""
    return processes.CORES[:-server_core_count] or processes.CORES[:1]


def measure_server(
    flags: Sequence[str],
    core_count: int,
    messages: list[Message],
    text_sizes: list[int],
    connection_count: int,
    seconds: float,
) -> LoadResult:
    with run_server(flags, core_count) as (port, _):
        cores = get_client_cores(core_count)
        return generate_load(port, messages, text_sizes, cores, connection_count, seconds)


def compare_workers(settings: BenchSettings) -> None:
    """a default server on three quarters of the cores, beside one worker on one core"""
    # On a machine with two cores, the client shares one with the server.
    core_count = max(len(processes.CORES) * 3 // 4, min(len(processes.CORES), 2))
    queries = [[query] for query in settings.load_corpus("queries")]
    documents = list(
        itertools.islice(
            corpora.split_batches(itertools.cycle(settings.load_corpus("prose")), 4 * 10**6), 8
        )
    )
    workloads = {
        "query": ("bert-base-uncased", 4, build_messages(queries, {}, JSON, JSON)),
        "4 MB, JSON": ("gpt2", 2, build_messages(documents, IDS_ONLY, JSON, SAFETENSORS)),
        "4 MB, safetensors": (
            "gpt2",
            2,
            build_messages(documents, IDS_ONLY, SAFETENSORS, SAFETENSORS),
        ),
    }
    rows = []
    for name in settings.select_names(tuple(workloads)):
        model, connections_per_core, requests = workloads[name]
        flags, results = [f"--model={settings.find_model(model).directory}", "--device=cpu"], []
        for count in (1, core_count):
            with run_server(flags, count) as (port, server):
                cores, connection_count = get_client_cores(count), connections_per_core * count
                results.append(generate_load(port, *requests, cores, connection_count, SECONDS))
                workers = server.children() or [server]
                private_mib = max(worker.memory_full_info().uss for worker in workers) / MIB
        single, default = (result.requests_per_second for result in results)
        megabytes, utilization = (
            results[1].text_bytes_per_second / 1e6,
            results[1].client_utilization,
        )
        figures = single, default, format_ratio(default / single), megabytes, private_mib
        rows.append((name, str(len(workers)), *figures, f"{utilization:.0%}"))
    header = (
        "workload",
        "workers",
        "one core, requests/s",
        "all, requests/s",
        "ratio",
        "MB/s of text",
    )
    title = f"HTTP with default settings on {core_count} cores"
    print_table(title, (*header, "a worker's private MiB", "client's cores busy"), rows)
