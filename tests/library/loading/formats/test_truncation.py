"""Vocabulary files without an end marker are rejected if truncated, and load if complete."""

import hashlib
from pathlib import Path

import pytest
from huggingface_hub import hf_hub_download

from tests.support.vocabularies import (
    encode_with_reference,
    make_ranks,
    make_tiktoken_file,
    write_files,
)
from tokenport import LoadError
from tokenport.loading.conversion import patterns
from tokenport.loading.formats import tiktoken as tiktoken_format
from tokenport.loading.model import load_model

BERT_SPECIAL_TOKENS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]


def download_files(model, *names):
    return {name: Path(hf_hub_download(model, name)).read_bytes() for name in names}


def truncate_content(content):
    """Yields `content` without its last line, 1% and 20% of its lines, and within a line."""
    lines = content.splitlines(keepends=True)
    for line_count in (len(lines) - 1, len(lines) * 99 // 100, len(lines) * 80 // 100):
        yield b"".join(lines[:line_count])
    yield b"".join(lines[:-2])[:-2]


@pytest.mark.parametrize(
    ("model", "names", "expected_ids"),
    [
        ("openai-community/gpt2", ["merges.txt", "vocab.json"], [31373]),
        ("FacebookAI/roberta-base", ["merges.txt", "vocab.json"], [42891]),
        ("google-bert/bert-base-uncased", ["vocab.txt"], [7592]),
        ("google-bert/bert-base-cased", ["vocab.txt"], [19082]),
    ],
)
def test_truncated_file_of_a_real_model_is_rejected(tmp_path, model, names, expected_ids):
    files = download_files(model, *names, "config.json")
    assert encode_with_reference(write_files(tmp_path, files), ["hello"]) == [expected_ids]
    for content in truncate_content(files[names[0]]):
        with pytest.raises(LoadError, match=rf"{names[0]}.* (truncated|not two tokens)"):
            load_model(write_files(tmp_path, {names[0]: content}))


def test_truncated_ranks_with_a_custom_pattern_are_rejected(tmp_path):
    files = {
        "tiktoken.model": make_tiktoken_file(),
        "tokenizer_config.json": {"pat_str": patterns.GPT2},
        "config.json": {"vocab_size": len(make_ranks())},
    }
    assert load_model(write_files(tmp_path, files)).info.vocab_size == len(make_ranks())
    for content in truncate_content(make_tiktoken_file()):
        with pytest.raises(LoadError, match=r"tiktoken\.model.* truncated"):
            load_model(write_files(tmp_path, {"tiktoken.model": content}))


def test_known_ranks_with_a_custom_pattern_are_complete(tmp_path, monkeypatch):
    digest = hashlib.sha256(make_tiktoken_file()).hexdigest()[:16]
    monkeypatch.setitem(
        tiktoken_format.PRESETS, digest, tiktoken_format.TiktokenPreset(patterns.GPT2, {})
    )
    files = {
        "tiktoken.model": make_tiktoken_file(),
        "tokenizer_config.json": {"pat_str": patterns.CL100K},
        "config.json": {"vocab_size": (len(make_ranks()) + 20) | 1},
    }
    assert load_model(write_files(tmp_path, files)).info.vocab_size == len(make_ranks())


def test_tokens_outside_the_consecutive_ids_of_merges_need_no_merge(tmp_path):
    tokens = ["ba", "a", "b", "aa", "ab", "<|endoftext|>", "bb"]
    files = {
        "vocab.json": {token: index for index, token in enumerate(tokens)},
        "merges.txt": "a a\na b\n",
        "config.json": {"model_type": "gpt2"},
    }
    assert encode_with_reference(write_files(tmp_path, files), ["ab", "bb"]) == [[4], [2, 2]]


def test_custom_vocabulary_may_be_smaller_than_the_default_vocab_size(tmp_path):
    """These are the sizes of PubMedBERT."""
    content = "".join(f"{token}\n" for token in (*BERT_SPECIAL_TOKENS, *range(5, 28895)))
    files = {"vocab.txt": content, "config.json": {"model_type": "bert", "vocab_size": 30522}}
    assert encode_with_reference(write_files(tmp_path, files), ["28894"]) == [[28894]]
    for truncated in (content[:-3], content[: content.index("\n22000\n") + 1]):
        with pytest.raises(LoadError, match="probably truncated"):
            load_model(write_files(tmp_path, {"vocab.txt": truncated}))


def test_added_token_needs_no_merge(tmp_path):
    files = {"vocab.json": {"a": 0, "aa": 1, "aaa": 2}, "merges.txt": "a a"}
    write_files(tmp_path, files | {"config.json": {"model_type": "gpt2"}})
    with pytest.raises(LoadError, match=r"makes token 2, 'aaa'.*use as_transformers"):
        load_model(tmp_path)
    model = load_model(tmp_path, as_transformers=True)
    assert model.reference.tokenizer.encode("aaa").ids == [1, 0]
    assert encode_with_reference(
        write_files(tmp_path, {"added_tokens.json": {"aaa": 2}}), ["aaa"]
    ) == [[2]]


@pytest.mark.parametrize(
    ("vocab_size", "ending", "tokenizer_config", "is_complete"),
    [
        (100, "", {}, True),
        (104, "\n", {}, True),
        (128, "\n", {}, True),
        (128, "", {}, False),
        (102, "\n", {}, False),
        (120, "\n", {}, False),
        (120, "\n", {"vocab_size": 100}, True),
        (120, "\n", {"added_tokens_decoder": {100: {"content": "<new>"}}}, True),
        (None, "\n", {"added_tokens_decoder": {110: {"content": "<new>"}}}, False),
        (None, "", {}, True),
    ],
)
def test_token_count_is_compared_with_the_configs(
    tmp_path, vocab_size, ending, tokenizer_config, is_complete
):
    files = {
        "vocab.txt": "\n".join([*BERT_SPECIAL_TOKENS, *map(str, range(5, 100))]) + ending,
        "config.json": {"model_type": "bert", "vocab_size": vocab_size},
        "tokenizer_config.json": tokenizer_config,
    }
    write_files(tmp_path, files)
    if is_complete:
        assert encode_with_reference(tmp_path, ["99"]) == [[99]]
    else:
        with pytest.raises(LoadError, match=r"has 100 tokens.*set vocab_size to 100"):
            load_model(tmp_path)
