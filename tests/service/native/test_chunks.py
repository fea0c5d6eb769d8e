"""`/v1/chunk`, and the example that calls it."""

import json
import subprocess
import sys
from itertools import pairwise
from types import SimpleNamespace

import pytest

from tests.service.server_process import GPT2, ROOT, SAFETENSORS, build_binary_request
from tokenport import Tokenizer
from tokenport_service.operations.chunk import FindChunks
from tokenport_service.scheduling.cost import MAX_EVENT_LOOP_COST

DOCUMENT = "\n".join(f'Café {index} 🦀 opens "at dawn" \\ \x01 or so.' for index in range(60))


@pytest.mark.parametrize("unit", ["char", "utf16"])
def test_chunks_match_library(server, tricky_texts, unit):
    options = {"max_length": 24, "stride": 5, "offset_unit": unit}
    gpt2 = Tokenizer.load(GPT2, device="cpu")
    for texts in ([], [" "], DOCUMENT, [*tricky_texts, DOCUMENT * 40]):
        expected = [[c._asdict() for c in chunks] for chunks in gpt2.chunk(texts, **options)]
        assert server.json("/v1/chunk", model="gpt2", texts=texts, **options) == {
            "chunks": expected
        }
    body, headers = (
        build_binary_request(texts, model="gpt2", **options),
        {"content-type": SAFETENSORS},
    )
    assert (
        server.client.post("/v1/chunk", content=body, headers=headers).json()["chunks"] == expected
    )


@pytest.mark.parametrize(
    ("fields", "status", "message"),
    [
        ({}, 422, "texts: required"),
        ({"texts": ["a", None]}, 422, "texts[1]: must be a string"),
        ({"texts": "a", "strid": 1}, 422, "did you mean stride?"),
        ({"texts": "a", "prompt": 1}, 422, "prompt: "),
        ({"texts": "a", "max_length": "8"}, 422, "max_length: "),
        ({"texts": "a", "max_length": 8, "stride": 6}, 422, "lower stride"),
    ],
)
def test_invalid_request_error_names_cause(server, fields, status, message):
    response = server.post("/v1/chunk", model="bert", **fields)
    assert response.status_code == status and message in response.json()["error"]["message"]


def test_cost_includes_the_prompt_of_each_text():
    tokenizer, texts = Tokenizer.load(GPT2, device="cpu"), ["a"] * 64
    model = SimpleNamespace(tokenizer=tokenizer, check_count=lambda *_: None)
    assert FindChunks(model, texts, {}).cost < MAX_EVENT_LOOP_COST
    assert FindChunks(model, texts, {"prompt": "a" * 4096}).cost > MAX_EVENT_LOOP_COST


def test_chunking_example_returns_overlapping_chunks(server, references, tmp_path):
    file = tmp_path / "saved on windows.txt"
    file.write_text(DOCUMENT, encoding="utf-8-sig", newline="\r\n")
    command = [sys.executable, ROOT / "examples/chunking.py", file, "--url", server.url]
    command += ["--model", "bert", "--max-length", "32", "--stride", "4"]
    chunks = list(map(json.loads, subprocess.check_output(command, text=True).splitlines()))
    assert (chunks[0]["start"], chunks[-1]["end"]) == (0, len(DOCUMENT))
    for previous, current in pairwise(chunks):
        assert previous["start"] < current["start"] < previous["end"]
        assert DOCUMENT[previous["end"]] == "\n"
        assert len(references["bert"].encode(current["text"]).ids) == current["count"] <= 32
