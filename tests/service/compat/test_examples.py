"""The programs in examples/, and the examples in the manual, run as a user runs them."""

import json
import re
import subprocess
import sys

import numpy as np
import pytest

from examples.tensor_client import read_tensors
from tests.service.compat.support import MINILM
from tests.service.server_process import ROOT, SAFETENSORS
from tests.support.programs import require_program

NODE_EXAMPLE = ROOT / "examples/tensor_client.mjs"


def run_example(example, server, *arguments):
    command = [sys.executable, ROOT / "examples" / example, "--url", server.url, *arguments]
    return subprocess.check_output(command, text=True).splitlines()


def test_embeddings_example_ranks_by_similarity_regardless_of_padding(multi_model_server):
    query, similar, unrelated = (
        "When is the next boat?",
        "The ferry leaves at dawn.",
        "Cats purr. " * 30,
    )
    ranked = [
        line.split("\t")
        for line in run_example(
            "embeddings.py", multi_model_server, query, unrelated, similar, query
        )
    ]
    assert [sentence for _, sentence in ranked] == [query, similar, unrelated]
    assert ranked[0][0] == "1.000"
    assert run_example("embeddings.py", multi_model_server, query, similar) == [
        "\t".join(ranked[1])
    ]


def test_tensors_are_read_without_a_copy(multi_model_server):
    request = {"model": MINILM, "texts": ["a b", "c"], "padding": True, "max_length": 3}
    body = multi_model_server.client.post(
        "/v1/encode", json=request, headers={"accept": SAFETENSORS}
    ).content
    tensors = read_tensors(body)
    assert {name: tensor.tolist() for name, tensor in tensors.items()} == multi_model_server.json(
        **request
    )
    assert all(np.shares_memory(t, np.frombuffer(body, np.uint8)) for t in tensors.values())


@pytest.mark.parametrize("options", [{"padding": True, "dtype": "int64"}, {"padding": False}])
def test_node_example_reads_tensors_without_a_copy(multi_model_server, options):
    request = {"model": MINILM, "texts": ["a b 🦀", "c", ""], "max_length": 4, "truncation": True}
    request |= {"return_offsets_mapping": True, **options}
    program = f"""
import {{ encode }} from "{NODE_EXAMPLE.as_uri()}";
const tensors = await encode("{multi_model_server.url}", {json.dumps(request)});
const buffers = new Set(Object.values(tensors).map(({{ data }}) => data.buffer));
for (const tensor of Object.values(tensors)) tensor.data = Array.from(tensor.data, Number);
console.log(JSON.stringify([buffers.size, tensors]));
"""
    output = subprocess.check_output([require_program("node"), "--eval", program])
    buffer_count, tensors = json.loads(output)
    assert buffer_count == 1
    assert tensors == {
        name: {"shape": list(tensor.shape), "data": tensor.ravel().tolist()}
        for name, tensor in multi_model_server.tensors(**request).items()
    }


def test_node_example_prints_ids_or_server_error(multi_model_server):
    def run_with_model(model):
        flags = "--url", multi_model_server.url, "--model", model
        command = [require_program("node"), NODE_EXAMPLE, *flags, "Hello, world!", "Hi"]
        return subprocess.run(command, capture_output=True, text=True, check=False)

    assert run_with_model(MINILM).stdout == "101 7592 1010 2088 999 102\n101 7632 102\n"
    failure = run_with_model("unknown")
    assert failure.returncode == 1 and failure.stderr.startswith("404: ")


def test_protocol_and_chat_doc_examples_return_documented_output(smol_server):
    pages = "".join((ROOT / f"docs/{page}.md").read_text() for page in ("protocols", "chat"))
    pages = pages.replace("localhost:8000", f"127.0.0.1:{smol_server.port}")
    commands = re.findall(r"```sh\n(curl[^`]*)```\n\n```json\n(.*?)\n```", pages)
    programs = re.findall(r"```python\n(.*?)```", pages, re.DOTALL)
    assert commands and programs
    for command, expected in commands:
        assert subprocess.check_output(command, shell=True, text=True) == expected
    for program in programs:
        exec(program, {})
