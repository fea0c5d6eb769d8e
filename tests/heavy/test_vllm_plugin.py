"""vLLM's render server, with and without `--tokenizer-mode tokenport`.

`make test-vllm` runs this file, in an environment where both were resolved and installed together.
"""

import copy
import os
import pickle
import socket
import subprocess
import sys
import time
from contextlib import contextmanager, suppress

import httpx
import pytest

pytest.importorskip("vllm")

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CHAT = [{"role": "user", "content": "What is an owl 🦉? <|im_end|>"}]
REQUESTS = [
    ("/v1/chat/completions/render", {"messages": CHAT}),
    ("/v1/completions/render", {"prompt": "The sea  is calm.\n海"}),
    ("/v1/completions/render", {"prompt": "one two three four", "truncate_prompt_tokens": 2}),
    ("/tokenize", {"messages": CHAT, "return_token_strs": True}),
    ("/detokenize", {"tokens": [1, 504, 3426, 15107, 116]}),
]


@contextmanager
def run_render_server(*flags):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [sys.executable, "-m", "vllm.entrypoints.cli.main", "launch", "render", MODEL]
    environment = os.environ | {"VLLM_TARGET_DEVICE": "cpu", "VLLM_NO_USAGE_STATS": "1"}
    environment["CUDA_VISIBLE_DEVICES"] = ""  # Tells vLLM that Triton will find no driver.
    address = ["--host=127.0.0.1", f"--port={port}"]
    with (
        subprocess.Popen([*command, *address, *flags], env=environment) as process,
        httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=120, trust_env=False) as client,
    ):
        try:
            for _ in range(600):
                assert process.poll() is None, "the server did not start"
                with suppress(httpx.ConnectError):
                    client.get("/health")
                    break
                time.sleep(0.5)
            yield client
        finally:
            process.terminate()


def fetch_responses(*flags):
    with run_render_server(*flags) as client:
        responses = [
            client.post(path, json=body).raise_for_status().json() for path, body in REQUESTS
        ]
    rendered = [response[0] if isinstance(response, list) else response for response in responses]
    return [response.get("token_ids", response) for response in rendered]


def test_render_server_responses_are_unchanged():
    assert fetch_responses("--tokenizer-mode=tokenport") == fetch_responses()


def test_every_copy_that_vllm_makes_runs_in_kernels(monkeypatch):
    from transformers import TokenizersBackend
    from vllm.plugins import load_general_plugins
    from vllm.tokenizers import get_tokenizer
    from vllm.tokenizers.hf import maybe_make_thread_pool

    load_general_plugins()
    original = get_tokenizer(MODEL)
    expected = original("The sea is calm.", truncation=True, max_length=3)
    accelerated = get_tokenizer(MODEL, tokenizer_mode="tokenport")
    pooled = maybe_make_thread_pool(copy.copy(accelerated), 2)
    monkeypatch.setattr(TokenizersBackend, "_encode_plus", None)
    for tokenizer in (accelerated, pooled, pickle.loads(pickle.dumps(pooled))):
        assert tokenizer("The sea is calm.", truncation=True, max_length=3) == expected
        assert tokenizer.max_token_id == original.max_token_id
