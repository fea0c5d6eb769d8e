"""Time each dialect beside Tokenport's own route for the same output.

python -m bench.dialects [--corpora DIRECTORY]
"""

import argparse
import contextlib
import statistics
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import orjson
from tokenizers import Tokenizer

from bench.harness import corpora, models, over_http, processes
from bench.harness.report import format_ratio, print_table

ROUND_COUNT = 9
SAFETENSORS = "application/x-safetensors"
IDS = {"return_attention_mask": False}
PADDED = {"padding": True, "dtype": "int64"}
SPANS = {"return_offsets_mapping": True, "offset_unit": "byte", "return_special_tokens_mask": True}

Texts = list[str]
Send = Callable[[list[over_http.Message]], float]


class Case(NamedTuple):
    """Each function makes an HTTP message of the same texts."""

    name: str
    build_dialect_message: Callable[[Texts], over_http.Message]
    build_native_message: Callable[[Texts], over_http.Message]


def build_post(
    path: str, body: Any, binary: bytes = b"", accept: str = over_http.JSON
) -> over_http.Message:
    header = orjson.dumps(body)
    head, content = over_http.build_message(path, header + binary, accept)
    length = f"Inference-Header-Content-Length: {len(header)}\r\n" if binary else ""
    return head[:-2] + length.encode() + b"\r\n", content


def build_cases(reference: Tokenizer) -> list[Case]:
    prompt = "\n\n".join

    def encode_prompt(texts: Texts) -> list[int]:
        return reference.encode(prompt(texts)).ids

    def build_turns(texts: Texts) -> list[dict[str, str]]:
        return [{"role": ("user", "assistant")[i % 2], "content": t} for i, t in enumerate(texts)]

    def make_builder(path: str, key: str, value: Callable[[Texts], Any], **fields: Any) -> Any:
        return lambda texts: build_post(path, {key: value(texts), **fields})

    def build_infer_message(texts: Texts, binary: bool) -> bytes:
        packed = b"".join(len(t).to_bytes(4, "little") + t for t in map(str.encode, texts))
        content = {"parameters": {"binary_data_size": len(packed)}} if binary else {"data": texts}
        body = {
            "inputs": [{"name": "texts", "datatype": "BYTES", "shape": [len(texts)], **content}],
            "parameters": {"binary_data_output": binary},
        }
        return build_post("/v2/models/bench/infer", body, packed if binary else b"")

    single = make_builder("/v1/encode", "texts", prompt, **IDS)
    chat = make_builder("/v1/encode", "messages", build_turns, **IDS)
    decode = make_builder("/v1/decode", "ids", lambda texts: [encode_prompt(texts)])
    return [
        Case(
            "Open Inference, binary",
            lambda texts: build_infer_message(texts, True),
            lambda texts: build_post("/v1/encode", {"texts": texts, **PADDED}, accept=SAFETENSORS),
        ),
        Case(
            "Open Inference, JSON",
            lambda texts: build_infer_message(texts, False),
            make_builder("/v1/encode", "texts", list, **PADDED),
        ),
        Case("vLLM prompt", make_builder("/tokenize", "prompt", prompt), single),
        Case("vLLM chat", make_builder("/tokenize", "messages", build_turns), chat),
        Case(
            "vLLM completion render",
            make_builder("/v1/completions/render", "prompt", prompt),
            single,
        ),
        Case(
            "vLLM chat render",
            make_builder("/v1/chat/completions/render", "messages", build_turns),
            chat,
        ),
        Case(
            "SGLang batch",
            make_builder("/v1/tokenize", "prompt", list),
            make_builder("/v1/encode", "texts", list, **IDS),
        ),
        Case("llama.cpp", make_builder("/tokenize", "content", prompt), single),
        Case(
            "llama.cpp with pieces",
            make_builder("/tokenize", "content", prompt, with_pieces=True),
            make_builder("/v1/encode", "texts", prompt, return_tokens=True, **IDS),
        ),
        Case(
            "TEI tokenize",
            make_builder("/tokenize", "inputs", list),
            make_builder("/v1/encode", "texts", list, return_tokens=True, **SPANS, **IDS),
        ),
        Case("detokenize", make_builder("/detokenize", "tokens", encode_prompt), decode),
        Case("TEI decode", make_builder("/decode", "ids", encode_prompt), decode),
    ]


@contextlib.contextmanager
def open_timed_connections(port: int) -> Iterator[Send]:
    """Yields a function that sends messages, and returns the mean seconds per message."""
    with over_http.open_connections(port) as exchange:

        def time_messages(messages: list[over_http.Message]) -> float:
            start = time.perf_counter()
            exchange(messages, len(messages))
            return (time.perf_counter() - start) / len(messages)

        yield time_messages


def compare_unseen_prompts(send: Send, reference: Tokenizer, prompts: list[str]) -> None:
    """One request at a time, each with text that is not in the server's memo."""
    server_seconds = [
        send([build_post("/v1/completions/render", {"prompt": text})]) for text in prompts
    ]
    reference_seconds = []
    for text in prompts:
        start = time.perf_counter()
        reference.encode(text)
        reference_seconds.append(time.perf_counter() - start)
    served, library = (
        statistics.median(server_seconds) * 1e3,
        statistics.median(reference_seconds) * 1e3,
    )
    header = "render route over HTTP, ms", "reference in process, ms", "ratio"
    print_table(
        "An unseen 200 kB prompt", header, [(served, library, format_ratio(library / served))]
    )


def compare_routes(send: Send, case: Case, requests: list[Texts]) -> tuple[float, str]:
    """The routes alternate on the same cached text, which maximizes the dialect's relative cost."""
    dialect_messages, native_messages = (
        [build(texts) for texts in requests]
        for build in (case.build_dialect_message, case.build_native_message)
    )
    rounds = [(send(dialect_messages), send(native_messages)) for _ in range(ROUND_COUNT)]
    dialect, native = map(statistics.median, zip(*rounds, strict=True))
    return dialect * 1e6, format_ratio(dialect / native)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.dialects", description=__doc__)
    parser.add_argument("--corpora", type=Path, help="a directory with prose and queries as .jsonl")
    directory = parser.parse_args().corpora
    model = models.find_model("SmolLM2-135M-Instruct")
    reference = Tokenizer.from_file(str(model.directory / "tokenizer.json"))
    prose = corpora.load_corpus("prose", directory)
    prompts = ["\n\n".join(texts) for texts in corpora.split_batches(prose, 200_000)][:9]
    small = [[query] for query in corpora.load_corpus("queries", directory)[:1000]]
    large = list(corpora.split_batches(prose, 80_000))[:12]

    port = over_http.find_free_port()
    server = over_http.start_server(over_http.build_serve_command(model.directory, port), port)
    with server, processes.pin_to_cores(processes.CORES[:1]), open_timed_connections(port) as send:
        compare_unseen_prompts(send, reference, prompts)
        rows = [
            (case.name, *compare_routes(send, case, small), *compare_routes(send, case, large))
            for case in build_cases(reference)
        ]
    header = "dialect", "one query, µs", "÷ own route", "80 kB, µs", "÷ own route"
    print_table(f"Dialects: time per request, {model.name}", header, rows)


if __name__ == "__main__":
    main()
