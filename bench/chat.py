"""Chat requests rendered over HTTP, beside vLLM's Rust renderer."""

import base64
import collections
import contextlib
import io
import itertools
import json
import shutil
import socket
import statistics
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import orjson
import psutil
from PIL import Image

from bench.harness import over_http, processes
from bench.harness.comparison import BenchSettings
from bench.harness.report import format_ratio, print_table

PATH = "/v1/chat/completions/render"
# By name: the tool calls in a conversation, the characters of each result, and the requests.
SHAPES = {"200 messages": (99, 1400, 100), "6 messages": (2, 1000, 1500)}
WARM_UP_DIVISOR, BLOCK_COUNT = 5, 8
IMAGE_REQUEST_COUNT, IMAGES_PER_REQUEST = 50, 4
_CONFIG = {
    "model_type": "qwen3",
    "architectures": ["Qwen3ForCausalLM"],
    "vocab_size": 151936,
    "max_position_embeddings": 131072,
}
_TOOLS = [
    {
        "type": "function",
        "function": {
            "name": name,
            "description": f"{name.capitalize()} the documents that match a query.",
            "parameters": {
                "type": "object",
                "properties": {"query": {"type": "string"}, "limit": {"type": "integer"}},
                "required": ["query"],
            },
        },
    }
    for name in ("search", "open")
]


def compare_rendering(settings: BenchSettings) -> None:
    """an agent's conversations in Qwen 3's template, beside vllm-rs"""
    template = settings.tokenizers and settings.tokenizers.parent / "chat-templates" / "qwen3.jinja"
    if not template or not template.is_file():
        print("Chat needs chat-templates/qwen3.jinja beside the tokenizers directory.\n")
        return
    peer = _find_peer(settings.peers)
    requests = _build_requests(settings)
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        shutil.copy(settings.find_model("qwen2").directory / "tokenizer.json", directory)
        shutil.copy(template, directory / "chat_template.jinja")
        (directory / "config.json").write_text(json.dumps(_CONFIG))
        (directory / "tokenizer_config.json").write_text(json.dumps({"eos_token": "<|im_end|>"}))
        programs = (None, *filter(None, [peer]))
        rounds = [_time_servers(programs, directory, requests) for _ in range(settings.rounds)]
    rows = []
    for shape in SHAPES:
        milliseconds = np.median([result[shape] for result in rounds], axis=0).tolist()
        lead = [format_ratio(milliseconds[1] / milliseconds[0])] if peer else []
        rows.append([shape, *milliseconds, *lead])
    header = ["conversation", "Tokenport", *(["vllm-rs", "lead"] if peer else [])]
    print_table("Chat: one request at a time, ms", header, rows)


def compare_images(settings: BenchSettings) -> None:
    """processor time for conversations with four 720p JPEGs, beside vllm-rs"""
    directory = settings.tokenizers and settings.tokenizers.parent / "vision" / "qwen3.5"
    if not directory or not directory.is_dir():
        print("Images need vision/qwen3.5 beside the tokenizers directory.\n")
        return
    peer, bodies = _find_peer(settings.peers), _build_image_requests()
    programs = (None, *filter(None, [peer]))
    rounds = [
        [_time_images(program, directory, bodies) for program in programs]
        for _ in range(settings.rounds)
    ]
    if any(ids != rounds[0][0][1] for _, ids in rounds[0]):
        raise SystemExit("The servers' ids differ on images.")
    milliseconds = [statistics.median(run[0] for run in runs) for runs in zip(*rounds, strict=True)]
    label = f"four 720p JPEGs ({len(bodies[0]) / 1e6:.1f} MB)"
    row = [
        label,
        *milliseconds,
        *([format_ratio(milliseconds[1] / milliseconds[0])] if peer else []),
    ]
    header = ["conversation", "Tokenport", *(["vllm-rs", "lead"] if peer else [])]
    print_table("Images: the server's processor time for a request, ms", header, [row])


def _build_image_requests() -> list[bytes]:
    """Each file differs in a comment, so that no cache of a server can hit."""
    noise = np.random.default_rng(0).integers(0, 256, (180, 320, 3), np.uint8)
    Image.fromarray(noise).resize((1280, 720)).save(
        file := io.BytesIO(), "JPEG", quality=70, comment=b"#" * 8
    )

    def build_part(index: int) -> dict[str, object]:
        data = base64.b64encode(file.getvalue().replace(b"#" * 8, b"%08d" % index, 1)).decode()
        return {"type": "image_url", "image_url": {"url": f"data:image/jpeg;base64,{data}"}}

    parts = map(build_part, range(IMAGE_REQUEST_COUNT * IMAGES_PER_REQUEST))
    question = {"type": "text", "text": "Which of these shows the ferry?"}
    conversations = (
        [{"role": "user", "content": [*group, question]}]
        for group in itertools.batched(parts, IMAGES_PER_REQUEST)
    )
    return [
        orjson.dumps({"model": "bench", "messages": messages, "mm_payload": "none"})
        for messages in conversations
    ]


def _time_images(
    peer: str | None, directory: Path, bodies: list[bytes]
) -> tuple[float, list[list[int]]]:
    """A fresh server's mean user and system milliseconds after a warm-up, and its ids."""
    warm_up_count = len(bodies) // WARM_UP_DIVISOR
    with _connect_to_server(peer, directory, "") as (connection, pid):
        _time_requests(connection, bodies[:warm_up_count])
        start = sum(psutil.Process(pid).cpu_times()[:2])
        ids = _fetch_ids(connection, bodies[warm_up_count:])
        return 1000 * (sum(psutil.Process(pid).cpu_times()[:2]) - start) / len(ids), ids


def _find_peer(python: str | None) -> str | None:
    """On the path, or in the `vllm` package of the peers' environment."""
    root = Path(shutil.which(python) or "").parent.parent if python else None
    packaged = next(root.glob("lib/*/site-packages/vllm/vllm-rs"), None) if root else None
    if program := shutil.which("vllm-rs") or packaged:
        return str(program)
    print("vllm-rs was not found; `pip install --no-deps vllm==0.36.0` beside the peers has it.\n")
    return None


def _build_requests(settings: BenchSettings) -> dict[str, list[bytes]]:
    """Tool results repeat only if a corpus is too small. A third of them are source code."""
    queries = itertools.cycle(settings.load_corpus("queries"))
    prose, code = ("\n\n".join(settings.load_corpus(name)) for name in ("prose", "code"))
    positions = {prose: 0, code: 0}

    def generate_results(length: int) -> Iterator[str]:
        for text in itertools.cycle((prose, prose, code)):
            start = positions[text] % (len(text) - length)
            positions[text] = start + length
            yield text[start : start + length]

    def build_conversation(call_count: int, tool_results: Iterator[str]) -> bytes:
        messages: list[dict[str, object]] = [
            {"role": "system", "content": "Answer from the documents, and name your sources."},
            {"role": "user", "content": next(queries)},
        ]
        for index in range(call_count):
            arguments = json.dumps({"query": next(queries), "limit": 3})
            function = {"name": "search", "arguments": arguments}
            call = {"id": f"call_{index}", "type": "function", "function": function}
            messages.append({"role": "assistant", "content": None, "tool_calls": [call]})
            messages.append(
                {"role": "tool", "tool_call_id": call["id"], "content": next(tool_results)}
            )
        return orjson.dumps({"model": "bench", "messages": messages, "tools": _TOOLS})

    return {
        shape: [build_conversation(call_count, tool_results) for _ in range(count)]
        for shape, (call_count, length, count) in SHAPES.items()
        for tool_results in [generate_results(length)]
    }


def _time_servers(
    programs: Sequence[str | None], directory: Path, requests: dict[str, list[bytes]]
) -> dict[str, list[float]]:
    """Each fresh server's mean milliseconds on each shape.

    The servers take turns, so that a change in the machine's speed affects them alike.
    """
    results = {}
    with contextlib.ExitStack() as stack:
        servers = (_connect_to_server(p, directory, "--language-model-only") for p in programs)
        connections = [stack.enter_context(server)[0] for server in servers]
        for shape, bodies in requests.items():
            warm_up_count = len(bodies) // WARM_UP_DIVISOR
            timed = bodies[warm_up_count:]
            blocks = bodies[:warm_up_count], *itertools.batched(timed, len(timed) // BLOCK_COUNT)
            seconds = [[_time_requests(each, block) for each in connections] for block in blocks]
            results[shape] = (1000 * np.sum(seconds[1:], axis=0) / len(timed)).tolist()
        for shape, bodies in requests.items():
            ids = [_fetch_ids(connection, bodies) for connection in connections]
            if any(other != ids[0] for other in ids):
                raise SystemExit(f"The servers' ids differ on {shape}.")
    return results


@contextlib.contextmanager
def _connect_to_server(
    peer: str | None, directory: Path, peer_flags: str
) -> Iterator[tuple[socket.socket, int]]:
    """Starts `peer`, or else Tokenport. Yields a connection and the server's process id."""
    port = over_http.find_free_port()
    flags = (
        f"--host={over_http.HOST} --port={port} --served-model-name=bench {peer_flags} "
        "--tool-call-parser=hermes --reasoning-parser=none"
    )
    command = [peer, "render", str(directory), *flags.split()] if peer else None
    command = command or over_http.build_serve_command(directory, port)
    log_settings = {
        "VLLM_LOGGING_LEVEL": "WARNING",
        "RUST_LOG": "warn",
    }  # Tokenport logs no request either.
    with (
        over_http.start_server(
            command, port, env=log_settings, probe_path="/health" if peer else "/ready"
        ) as pid,
        processes.pin_to_cores(processes.CORES[:1]),
        socket.create_connection((over_http.HOST, port)) as connection,
    ):
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        yield connection, pid


def _send_messages(connection: socket.socket, messages: list[over_http.Message]) -> Iterator[bytes]:
    with connection.makefile("rb") as reader:
        for message in messages:
            over_http.send_message(connection, message)
            yield over_http.read_response(reader)


def _time_requests(connection: socket.socket, bodies: Sequence[bytes]) -> float:
    """Returns seconds. Keeping the responses would add the client's page faults to that."""
    messages = [over_http.build_message(PATH, body) for body in bodies]
    start = time.perf_counter()
    collections.deque(_send_messages(connection, messages), maxlen=0)
    return time.perf_counter() - start


def _fetch_ids(connection: socket.socket, bodies: list[bytes]) -> list[list[int]]:
    messages = [over_http.build_message(PATH, body) for body in bodies]
    return [orjson.loads(body)["token_ids"] for body in _send_messages(connection, messages)]
