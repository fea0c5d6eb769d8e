"""Defaults and examples, compared with the models' own libraries and weights."""

import subprocess
import sys

import pytest
import torch
from sentence_transformers import CrossEncoder, SentenceTransformer
from transformers import AutoTokenizer

from tests.service.server_process import ROOT, ServerProcess
from tests.support.auto_tokenizer import assert_same_results
from tests.support.data import HUB_MODELS, load_tricky_texts
from tokenport import Tokenizer

EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"
RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
MORE_MODELS = (
    RERANKER,
    "distilbert/distilbert-base-uncased",
    "distilbert/distilgpt2",
    "facebook/bart-large-cnn",
    "google/flan-t5-small",
    "intfloat/e5-small-v2",
)
QUERY = "When does the ferry leave?"
# The last changes its subject after 256 tokens, and is longer than 512.
PASSAGES = ["The ferry leaves at dawn.", "Cats purr.", "Boats sail at noon. " * 55 + "Cats. " * 200]


@pytest.mark.parametrize("name", [*HUB_MODELS.values(), *MORE_MODELS])
def test_default_options_equal_auto_tokenizer(name):
    assert_same_results(Tokenizer.load(name, device="cpu"), AutoTokenizer.from_pretrained(name))


@pytest.mark.parametrize(
    "name", ["google/flan-t5-small", "google-t5/t5-small", "HuggingFaceTB/SmolLM2-135M-Instruct"]
)
def test_as_transformers_equals_auto_tokenizer(name):
    auto_tokenizer, texts = (
        AutoTokenizer.from_pretrained(name),
        [text for text in load_tricky_texts() if text],
    )
    assert_same_results(
        Tokenizer.load(name, device="cpu", as_transformers=True), auto_tokenizer, texts
    )


@pytest.fixture(scope="module")
def server():
    with ServerProcess(f"--model={EMBEDDER}", f"--model={RERANKER}") as server:
        yield server


def run_example(example, server):
    command = [sys.executable, ROOT / "examples" / example, "--url", server.url, QUERY, *PASSAGES]
    lines = subprocess.check_output(command, text=True).splitlines()
    scores = {passage: float(score) for score, passage in (line.split("\t") for line in lines)}
    assert list(scores.values()) == sorted(scores.values(), reverse=True)
    return [scores[passage] for passage in PASSAGES]


def test_reranking_gives_the_models_scores(server):
    model = CrossEncoder(RERANKER, activation_fn=torch.nn.Identity())
    expected = model.predict([(QUERY, passage) for passage in PASSAGES])
    assert run_example("reranking.py", server) == pytest.approx(expected, abs=1e-3)


def test_embeddings_give_the_models_scores(server):
    query, *passages = SentenceTransformer(EMBEDDER).encode([QUERY, *PASSAGES])
    expected = [query @ passage for passage in passages]
    assert run_example("embeddings.py", server) == pytest.approx(expected, abs=1e-3)
