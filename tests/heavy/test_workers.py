"""`datasets` and PyTorch's workers give the ids of one process."""

import functools
import pickle

import cloudpickle
import datasets
import dill
import pytest
import torch

from tests.support.data import get_model_source
from tests.support.loading import load_shared_model, run_python
from tokenport import InvalidRequestError, Tokenizer

# Long enough for several threads, whose pool a forked child does not inherit.
TEXTS = [f"Café {index} 🦀 opens at dawn. " * (1 + 900 * (index % 8 == 0)) for index in range(64)]


@pytest.fixture(scope="module")
def used():
    tokenizer = Tokenizer.load(get_model_source("gpt2"), device="cpu", threads=2)
    tokenizer.decode(tokenizer.encode(TEXTS).rows())
    return tokenizer


@pytest.fixture(scope="module")
def expected():
    return [row.ids for row in load_shared_model("gpt2")[0].reference.encode_batch(TEXTS)]


def get_ids(batch):
    return [row.tolist() for row in batch.rows("input_ids")]


@pytest.mark.parametrize("library", [pickle, cloudpickle, dill])
def test_picklers(library, used, expected):
    assert get_ids(library.loads(library.dumps(used.encode))(TEXTS)) == expected


def test_map_on_two_processes(used, expected):
    dataset = datasets.Dataset.from_dict({"text": TEXTS})
    for function in (
        lambda rows: {"input_ids": used.encode(rows["text"]).rows("input_ids")},
        lambda rows: used.encode(rows["text"]).to_arrow(),
    ):
        assert list(dataset.map(function, batched=True, num_proc=2)["input_ids"]) == expected
    by_row = dataset.map(lambda row: used.encode(row["text"]))
    assert list(by_row["input_ids"]) == expected


def test_the_fingerprint_follows_the_content_alone(used, tmp_path):
    program = (
        "import sys, tokenport; from datasets.fingerprint import Hasher;"
        "print(Hasher.hash(tokenport.Tokenizer.load(sys.argv[1], device='cpu', threads=2)))"
    )
    local = datasets.fingerprint.Hasher.hash(used)
    # The first has nothing in its cache, and the second all of it.
    for seed in "12":
        settings = {"PYTHONHASHSEED": seed, "TOKENPORT_CACHE_DIR": str(tmp_path)}
        assert run_python("-c", program, get_model_source("gpt2"), **settings).strip() == local
    shorter = Tokenizer.load(get_model_source("gpt2"), device="cpu", threads=2, max_length=9)
    assert datasets.fingerprint.Hasher.hash(shorter) != local


def test_columns_of_a_dataset(used, expected):
    dataset = datasets.Dataset.from_dict({"text": TEXTS, "outer": [{"inner": t} for t in TEXTS]})
    shuffled = dataset.select([5, 2, 9]).with_format("numpy")
    for column in (shuffled["text"], shuffled["outer"]["inner"]):
        assert get_ids(used.encode(column)) == [expected[5], expected[2], expected[9]]
    changed = dataset.with_transform(lambda rows: {"text": [TEXTS[1]] * len(rows["text"])})
    assert get_ids(used.encode(changed["text"])) == [expected[1]] * len(TEXTS)
    with pytest.raises(InvalidRequestError, match=r"texts\[1\]: must be a string, not null"):
        used.count(datasets.Dataset.from_dict({"text": ["a", None]})["text"])


# Forking a process that has threads is the subject of this test.
@pytest.mark.filterwarnings("ignore:This process .* is multi-threaded:DeprecationWarning")
@pytest.mark.parametrize("start", ["fork", "spawn"])
def test_data_loader(start, used, expected):
    collate = functools.partial(used.encode, padding=True)
    loader = torch.utils.data.DataLoader(
        TEXTS, 48, collate_fn=collate, num_workers=2, multiprocessing_context=start
    )
    rows = [zip(batch["input_ids"], batch["attention_mask"], strict=True) for batch in loader]
    assert [ids[mask == 1].tolist() for batch in rows for ids, mask in batch] == expected
