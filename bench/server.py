"""A server's costs apart from tokenizing: memory, reading large bodies, and HTTP handling."""

import sys
import time
from functools import partial

import numpy as np
import orjson
import psutil
import safetensors.numpy

from bench.harness import corpora, over_http, processes
from bench.harness.comparison import BenchSettings
from bench.harness.report import print_table

MIB = 1 << 20
SAFETENSORS = "application/x-safetensors"
MODELS = (
    *(
        "llama3",
        "llama4",
        "qwen2",
        "deepseek-v4",
        "gpt-oss",
        "clip",
        "mistral-v3",
        "mistral-tekken",
    ),
    *("bert-base-uncased", "gpt2", "roberta-base", "xlm-roberta-base", "SmolLM2-135M-Instruct"),
)
HUB_MODELS = (
    "google-bert/bert-base-cased",
    "google-bert/bert-base-multilingual-cased",
    "google-t5/t5-small",
    "openai/whisper-tiny",
    "answerdotai/ModernBERT-base",
    "sentence-transformers/all-mpnet-base-v2",
    "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2",
)


def measure_memory(settings: BenchSettings) -> None:
    """a server's resident memory after a request to each model, with warm caches"""
    text = "\n".join(settings.load_corpus("prose")[:20] + settings.load_corpus("multilingual")[:20])
    all_sources = [str(model.directory) for model in settings.select_models(*MODELS)] + list(
        HUB_MODELS
    )
    servers = {
        m.name: [str(m.directory)] for m in settings.select_models("llama3", "xlm-roberta-base")
    }
    if not settings.only:
        servers[f"{len(all_sources)} models"] = all_sources
    rows = []
    for name, sources in servers.items():
        for _ in ("filling the caches", "measured"):
            port = over_http.find_free_port()
            command = over_http.build_serve_command(sources[0], port)
            command += [f"--model={source}" for source in sources[1:]]
            bodies = [orjson.dumps({"model": m, "texts": text}) for m in ("bench", *sources[1:])]
            with (
                over_http.start_server(command, port) as pid,
                over_http.open_connections(port) as exchange,
            ):
                exchange([over_http.build_message("/v1/encode", body) for body in bodies], 1)
                resident_mib = processes.read_memory_bytes("VmRSS", pid) / MIB
        rows.append((name, resident_mib))
    print_table("A server after one request to each model", ("models", "resident, MiB"), rows)


def measure_intake(settings: BenchSettings) -> None:
    """24 MB safetensors bodies, truncated to their first tokens"""
    rows, port = [], over_http.find_free_port()
    command = over_http.build_serve_command(settings.find_model("gpt2").directory, port)
    with over_http.start_server(command, port) as pid, processes.pin_to_cores(processes.CORES[:1]):
        for name in ("prose", "multilingual"):
            texts = [
                " ".join(batch).encode()
                for batch in corpora.split_batches(settings.load_corpus(name), MIB)
            ]
            texts = (texts * (1 + 24_000_000 // sum(map(len, texts))))[:23]
            tensors = {
                "texts": np.frombuffer(b"".join(texts), np.uint8),
                "texts_offsets": np.cumsum([0, *map(len, texts)]),
            }
            body = safetensors.numpy.save(tensors, {"options": '{"max_length": 8}'})
            request = over_http.build_message("/v1/encode", body, SAFETENSORS, SAFETENSORS)
            with over_http.open_connections(port) as exchange:
                exchange([request] * 4, 1)
                start_seconds = sum(psutil.Process(pid).cpu_times()[:2])
                exchange([request] * 60, 1)
                seconds = sum(psutil.Process(pid).cpu_times()[:2]) - start_seconds
            rows.append((name, 60 * len(body) / seconds / 1e9))
    print_table(
        "Intake of large bodies", ("text", "GB per second of the server's processor time"), rows
    )


def compare_uvicorn(settings: BenchSettings) -> None:
    """short queries through `tokenport serve`, and through the same app under plain uvicorn"""
    directory, rows = settings.find_model("bert-base-uncased").directory, []
    message = partial(over_http.build_message, "/v1/encode")
    requests = [
        message(orjson.dumps({"texts": [query]})) for query in settings.load_corpus("queries")
    ]
    uvicorn_command = (
        "uvicorn --factory tokenport_service.app:create_app --no-access-log --no-proxy-headers"
    )
    variables = {"TOKENPORT_MODEL": str(directory), "TOKENPORT_DEVICE": "cpu"}
    for name in ("tokenport serve", "uvicorn"):
        port = over_http.find_free_port()
        command = over_http.build_serve_command(directory, port)
        if name == "uvicorn":
            command = [sys.executable, "-m", *uvicorn_command.split(), f"--port={port}"]
        with (
            over_http.start_server(command, port, env=variables),
            processes.pin_to_cores(processes.CORES[:1]),
            over_http.open_connections(port) as exchange,
        ):
            exchange(requests[: len(requests) // 5], len(requests))
            timed, start = requests[len(requests) // 5 :], time.perf_counter()
            exchange(timed, len(requests))
            rows.append((name, (time.perf_counter() - start) / len(timed) * 1e6))
    print_table("The way in", ("server", "µs a query"), rows)
