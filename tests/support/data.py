"""The models and texts for tests. TOKENPORT_TEST_DATA names a directory with more of both."""

import json
import os
from functools import cache
from pathlib import Path

import pytest

DATA_DIRECTORY = (
    Path(os.environ["TOKENPORT_TEST_DATA"]) if "TOKENPORT_TEST_DATA" in os.environ else None
)
CORPORA = ("prose", "code", "multilingual", "queries")
# The fraction of each corpus that is compared. TOKENPORT_TEST_SHARE=1 compares all of it.
TEST_FRACTION = float(os.environ.get("TOKENPORT_TEST_SHARE", "0.02"))

HUB_MODELS = {
    name.split("/")[1]: name
    for name in (
        "google-bert/bert-base-uncased",
        "google-bert/bert-base-cased",
        "google-bert/bert-base-multilingual-cased",
        "sentence-transformers/all-MiniLM-L6-v2",
        "sentence-transformers/all-mpnet-base-v2",
        "openai-community/gpt2",
        "FacebookAI/roberta-base",
        "openai/whisper-tiny",
        "answerdotai/ModernBERT-base",
        "HuggingFaceTB/SmolLM2-135M-Instruct",
        "FacebookAI/xlm-roberta-base",
        "google-t5/t5-small",
        "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2",
    )
}
LOCAL_MODELS = (
    "llama3",
    "llama4",
    "qwen2",
    "mistral-tekken",
    "mistral-v1",
    "mistral-v3",
    "clip",
    "deepseek-v4",
    "gemma-4",
    "gpt-oss",
)
MODELS = (*HUB_MODELS, *LOCAL_MODELS)


def get_model_source(model):
    """Prefers a copy in the data directory, for machines without a network."""
    if DATA_DIRECTORY and (DATA_DIRECTORY / "tokenizers" / model).is_dir():
        return str(DATA_DIRECTORY / "tokenizers" / model)
    if model not in HUB_MODELS:
        pytest.skip(f"TOKENPORT_TEST_DATA has no tokenizers/{model}")
    return HUB_MODELS[model]


def get_data_file(name):
    """A file in a format other than tokenizer.json. Skips the test if it is missing."""
    if DATA_DIRECTORY is None or not (DATA_DIRECTORY / "formats" / name).exists():
        pytest.skip(f"TOKENPORT_TEST_DATA has no formats/{name}")
    return DATA_DIRECTORY / "formats" / name


def _read_texts(file):
    with file.open(encoding="utf-8") as lines:
        rows = [json.loads(line) for line in lines]
    return [row["text"] if "text" in row else row["repeat"] * row["times"] for row in rows]


@cache
def load_tricky_texts():
    return _read_texts(Path(__file__).parent.parent / "data" / "tricky.jsonl")


@cache
def load_corpus(name):
    if name == "tricky":
        return load_tricky_texts()
    if DATA_DIRECTORY is None:
        pytest.skip("TOKENPORT_TEST_DATA is not set")
    texts = _read_texts(DATA_DIRECTORY / "corpora" / f"{name}.jsonl")
    return texts[: max(1, int(len(texts) * TEST_FRACTION))]
