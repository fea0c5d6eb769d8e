"""`vocab.txt`, and `vocab.json` with `merges.txt`, against `AutoTokenizer`."""

import string

import pytest
from transformers import AutoTokenizer

from tests.support.vocabularies import (
    encode_with_reference,
    make_sample_texts,
    train_byte_bpe,
    write_files,
)
from tokenport import LoadError
from tokenport.loading.model import load_model

SPECIAL = [
    *("[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "<s>", "</s>", "<unk>", "<pad>", "<mask>"),
    *("<cls>", "<sep>", "<|endoftext|>", "<|startoftext|>", "<|padding|>"),
    *("<|startoftranscript|>", "<|en|>", "<|notimestamps|>"),
]
LETTERS = [*string.ascii_letters, *"é漢.,", "the", "ing"]
WORDS = "\n".join([*SPECIAL, *LETTERS, *(f"##{letter}" for letter in LETTERS)]) + "\n"


def make_bpe_files(has_word_suffix=False):
    vocabulary, merges = train_byte_bpe()
    ends = [f"{token}</w>" for token in vocabulary if has_word_suffix and len(token) == 1]
    return {
        "vocab.json": {token: n for n, token in enumerate([*vocabulary, *ends, *SPECIAL])},
        "merges.txt": "\n".join(["#version: 0.2", *merges, ""]),
    }


def assert_equals_auto_tokenizer(directory):
    auto_tokenizer, model = AutoTokenizer.from_pretrained(directory), load_model(directory)
    assert model.info.special_tokens == auto_tokenizer.special_tokens_map
    reference, backend = model.reference.tokenizer, auto_tokenizer.backend_tokenizer
    special_texts = [f"a {token} b{token}" for token in auto_tokenizer.all_special_tokens]
    for text in [*make_sample_texts()[:130], *special_texts]:
        for pair in (None, "the Thing"):
            row, expected = reference.encode(text, pair), backend.encode(text, pair)
            assert (row.ids, row.type_ids) == (expected.ids, expected.type_ids), text
            assert row.offsets == expected.offsets, text
            assert reference.decode(row.ids) == backend.decode(row.ids), text


@pytest.mark.parametrize(
    ("name", "config"),
    [
        ("Bert", {}),
        ("Bert", {"do_lower_case": False, "tokenize_chinese_chars": False}),
        ("DistilBert", {"strip_accents": False}),
        ("MPNet", {}),
        ("Funnel", {}),
    ],
)
def test_wordpiece_equals_auto_tokenizer(tmp_path, name, config):
    config = config | {"tokenizer_class": f"{name}Tokenizer"}
    assert_equals_auto_tokenizer(
        write_files(tmp_path, {"vocab.txt": WORDS, "tokenizer_config.json": config})
    )


@pytest.mark.parametrize(
    ("name", "config"),
    [
        ("GPT2", {}),
        ("GPT2", {"add_prefix_space": True, "add_bos_token": True, "bos_token": "</s>"}),
        ("Roberta", {"add_prefix_space": True}),
        ("Whisper", {"language": "en"}),
        *((name, {}) for name in ("Bart", "CodeGen", "GPTNeoX", "Qwen2", "CLIP", "Deberta")),
    ],
)
def test_bpe_equals_auto_tokenizer(tmp_path, name, config):
    config = config | {"tokenizer_class": f"{name}Tokenizer"}
    files = make_bpe_files(has_word_suffix=name == "CLIP") | {"tokenizer_config.json": config}
    assert_equals_auto_tokenizer(write_files(tmp_path, files))


def test_hub_model_with_only_vocab_txt_equals_auto_tokenizer():
    name, cases = "dslim/bert-base-NER", make_sample_texts()
    expected = AutoTokenizer.from_pretrained(name)(cases)["input_ids"]
    assert encode_with_reference(name, cases, add_special_tokens=True) == expected


@pytest.mark.parametrize(("model_type", "files"), [("bert", {"vocab.txt": WORDS}), ("gpt2", None)])
def test_bom_and_crlf_do_not_change_ids(tmp_path, model_type, files):
    files = (files or make_bpe_files()) | {"config.json": {"model_type": model_type}}
    expected = encode_with_reference(write_files(tmp_path, files), make_sample_texts())
    for file in tmp_path.iterdir():
        file.write_bytes(b"\xef\xbb\xbf" + file.read_bytes().replace(b"\n", b"\r\n"))
    assert encode_with_reference(tmp_path, make_sample_texts()) == expected


BERT, GPT2 = ({"config.json": {"model_type": model_type}} for model_type in ("bert", "gpt2"))


@pytest.mark.parametrize(
    ("files", "cause"),
    [
        ({"vocab.txt": WORDS}, "does not specify its pre-tokenizer"),
        (
            {"vocab.txt": WORDS, "config.json": {"tokenizer_class": "BertJapaneseTokenizer"}},
            "Japanese",
        ),
        ({"vocab.txt": "a\nb\n", **BERT}, r"cls_token '\[CLS\]' is not in the vocabulary"),
        (
            {"vocab.txt": WORDS, "config.json": {"model_type": "bert", "vocab_size": 300}},
            "probably truncated",
        ),
        ({"vocab.json": {"a": 0}, **GPT2}, r"GPT2Tokenizer also needs merges\.txt"),
        (
            {"vocab.json": {"a": 0}, "config.json": {"tokenizer_class": "Wav2Vec2CTCTokenizer"}},
            "'Wav2Vec2CTCTokenizer' is not supported",
        ),
        (
            {"vocab.json": {"a": 0}, "config.json": {"model_type": "marian"}},
            "Marian .* not supported",
        ),
        ({"vocab.json": {"a": 0}, "source.spm": "", "target.spm": ""}, "Marian .* not supported"),
        ({"vocab.json": {"a": 0}, "merges.txt": "a a\nb", **GPT2}, "line 2 of merges.txt"),
        ({"vocab.json": {"a": 1 << 40}, "merges.txt": "a a", **GPT2}, "ids outside"),
        ({"vocab.json": {"a": 0, "aa": 1}, "merges.txt": "", **GPT2}, "none of its 0 merges"),
        ({"vocab.json": {"model": {}}, "merges.txt": "", **GPT2}, "not a vocabulary"),
        (
            {"vocab.json": {str(n): n for n in range(2000)}, "merges.txt": "1 1", **GPT2},
            "merges.txt is probably truncated",
        ),
    ],
)
def test_error_names_the_missing_or_invalid_input(tmp_path, files, cause):
    with pytest.raises(LoadError, match=cause):
        load_model(write_files(tmp_path, files))


def test_marian_model_with_merges_is_read_as_its_class(tmp_path):
    config = {"model_type": "marian", "tokenizer_class": "GPT2Tokenizer"}
    files = {"vocab.json": {"a": 0, "aa": 1}, "merges.txt": "a a", "config.json": config}
    assert encode_with_reference(write_files(tmp_path, files), ["aa"]) == [[1]]
