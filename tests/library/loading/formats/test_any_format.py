"""Behaviour common to all formats: selection, caching, and the rejection of corrupt files."""

import json
import os
import random
import sys

import pytest

from tests.support.data import TEST_FRACTION
from tests.support.vocabularies import (
    encode_with_reference,
    make_tekken_file,
    make_tiktoken_file,
    train_byte_bpe,
    train_sentencepiece,
    write_bpe_gguf,
    write_files,
)
from tokenport import LoadError, MissingExtraError
from tokenport.loading import config_overrides, formats
from tokenport.loading.conversion import builders, patterns
from tokenport.loading.formats import base, select_files
from tokenport.loading.formats.gguf import metadata
from tokenport.loading.model import load_model
from tokenport.reference import tokenizer

NAMES = ["m.gguf", "tokenizer.model", "tiktoken.model", "tekken.json", "tokenizer.json"]


@pytest.fixture(autouse=True)
def empty_cache(tmp_path, monkeypatch):
    for module in (base, metadata, config_overrides, tokenizer):
        monkeypatch.setattr(module, "get_cache_directory", lambda name, *_: tmp_path / name)


@pytest.fixture(scope="module")
def contents(tmp_path_factory):
    vocabulary, merges = train_byte_bpe(300)
    model = {"type": "BPE", "vocab": vocabulary, "merges": [merge.split() for merge in merges]}
    pattern = {"Regex": {"pattern": patterns.GPT2, "syntax": "fancy_regex"}}
    version2 = {
        "model": model | {"byte_level": True},
        "pre_tokenizer": {"type": "Split", "pattern": pattern},
        "version": "2.0",
    }
    files = (
        write_bpe_gguf(tmp_path_factory.mktemp("gguf") / "m.gguf", 300).read_bytes().rstrip(b"\0"),
        train_sentencepiece("bpe", normalization_rule_name="identity"),
        make_tiktoken_file(),
        json.dumps(make_tekken_file(patterns.TEKKEN)).encode(),
        json.dumps(version2).encode(),
    )
    return dict(zip(NAMES, (files[0] + b"\0\0", *files[1:]), strict=True))


def write_tokenizer_file(directory, name, content):
    config = {"pat_str": patterns.GPT2}
    (directory / name).unlink(missing_ok=True)
    return write_files(directory, {name: content, "tokenizer_config.json": config}) / name


def get_load_error(file):
    with pytest.raises(LoadError) as error_info:
        load_model(file)
    message = str(error_info.value)
    assert message.startswith(str(file)) and "\n" not in message
    return message


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        ("vocab.txt tekken.json tokenizer.json", "tokenizer.json"),
        ("tokenizer.model.v7 tekken.json", "tekken.json"),
        ("params.json tokenizer.model.v3 onnx/tokenizer.json", "tokenizer.model.v3"),
        ("merges.txt vocab.json vocab.txt", "vocab.json merges.txt"),
        ("m.gguf qwen.tiktoken", "qwen.tiktoken"),
        ("README.md", ""),
    ],
)
def test_preferred_format_is_selected(names, expected):
    assert select_files(names.split()) == expected.split()


def test_registering_a_format_is_enough_to_load_it(tmp_path, monkeypatch):
    def convert_words(text):
        ids = {word: token_id for token_id, word in enumerate(text.split()[1:])}
        model = builders.build_wordpiece(ids, {"unk_token": "?"})
        return builders.Conversion(builders.build_pipeline(model), {"model_max_length": 7})

    def read_words(file):
        return base.convert_cached(file.path, convert_words, file.read_text())

    entry = base.FileFormat("a word list", read_words, b"WORDS", ("*.words",), ("model.words",))
    monkeypatch.setattr(formats, "FORMATS", (*formats.FORMATS, entry))
    write_files(tmp_path, {"model.words": "WORDS ? a ##b", "blob": "WORDS ? a ##b"})
    for source in (tmp_path, tmp_path / "blob"):
        assert encode_with_reference(source, ["ab"]) == [[1, 2]]
        assert load_model(source).info.max_length == 7
    with pytest.raises(LoadError, match="no such file"):
        load_model("missing.words")


@pytest.mark.parametrize("names", [["a.tiktoken", "b.tiktoken"], ["a.gguf"]])
def test_ambiguous_directory_is_rejected(names):
    with pytest.raises(LoadError, match=names[0]):
        select_files(names)


@pytest.mark.parametrize("name", NAMES)
def test_second_load_uses_the_cached_conversion(tmp_path, contents, monkeypatch, name):
    file = write_tokenizer_file(tmp_path, name, contents[name])
    digest = load_model(file).reference.digest
    monkeypatch.delattr(builders, "build_pipeline")  # Every converter calls it.
    monkeypatch.delattr(metadata, "MetadataParser")
    assert load_model(file).reference.digest == digest


def test_changed_file_or_config_invalidates_the_cached_conversion(tmp_path, contents):
    file = write_tokenizer_file(tmp_path, "tokenizer.model", contents["tokenizer.model"])
    (ids_without_bos,) = encode_with_reference(file, ["a"], add_special_tokens=True)
    write_files(tmp_path, {"tokenizer_config.json": {"add_bos_token": True}})
    assert encode_with_reference(file, ["a"], add_special_tokens=True) == [[1, *ids_without_bos]]
    for size in (300, 400):
        assert load_model(write_bpe_gguf(tmp_path / "m.gguf", size)).info.vocab_size == size + 3


@pytest.mark.parametrize("name", NAMES)
def test_file_with_the_name_of_another_format_is_rejected(tmp_path, contents, name):
    other_names = {
        "m.gguf": ["tokenizer.json", "tokenizer.model", "vocab.txt"],
        "tokenizer.model": ["m.gguf", "tekken.json", "tiktoken.model"],
        "tiktoken.model": ["m.gguf", "tokenizer.json"],
    }
    for other_name in other_names.get(name, ["m.gguf", "tokenizer.model", "vocab.txt"]):
        assert "its name is that of" in get_load_error(
            write_tokenizer_file(tmp_path, other_name, contents[name])
        )


@pytest.mark.parametrize("name", NAMES)
def test_empty_file_lfs_pointer_and_oversized_file_are_rejected(tmp_path, contents, name):
    get_load_error(write_tokenizer_file(tmp_path, name, b""))
    assert "git lfs pull" in get_load_error(
        write_tokenizer_file(tmp_path, name, b"version https://git-lfs.github.com")
    )
    start = contents[name][:1000]
    if name == "m.gguf":  # Sets the length of its first key to 4 GiB.
        start = start[:24] + (1 << 32).to_bytes(8, "little")
    file = write_tokenizer_file(tmp_path, name, start)
    os.truncate(file, 1 << 36)
    assert "MiB" in get_load_error(file)


@pytest.mark.parametrize("name", [name for name in NAMES if name != "tiktoken.model"])
def test_file_truncated_at_any_position_is_rejected(tmp_path, contents, name):
    content, rng = contents[name], random.Random(0)
    for length in [*range(40), *rng.sample(range(len(content)), 60), len(content) - 1]:
        get_load_error(write_tokenizer_file(tmp_path, name, content[:length]))


@pytest.mark.parametrize("name", NAMES)
def test_corrupt_file_loads_or_raises_a_one_line_error(tmp_path, contents, name):
    rng, error_count = random.Random(0), 0
    for _ in range(max(40, int(1500 * TEST_FRACTION))):
        content = bytearray(contents[name])
        # Counts, types and settings are stored at the start and the end.
        position = rng.choice(
            [rng.randrange(400), -rng.randrange(1, 400), rng.randrange(len(content))]
        )
        replacement = rng.choice(
            [rng.randbytes(rng.randint(1, 8)), b"\xff" * 8, b"\0", b"9" * 12, b"-", b""]
        )
        content[position : position + rng.choice([1, len(replacement)])] = replacement
        try:
            load_model(write_tokenizer_file(tmp_path, name, bytes(content)))
        except LoadError as error:
            assert "\n" not in str(error)
            error_count += 1
    assert error_count


def test_error_names_the_missing_extra(tmp_path, contents, monkeypatch):
    monkeypatch.setitem(sys.modules, "sentencepiece", None)
    with pytest.raises(MissingExtraError, match=r"needs sentencepiece.*\[formats\]"):
        load_model(write_tokenizer_file(tmp_path, "tokenizer.model", contents["tokenizer.model"]))
