"""tiktoken's files and Mistral's tekken.json, against `tiktoken` and `mistral-common`."""

import hashlib
import shutil

import pytest
import tiktoken
from mistral_common.tokens.tokenizers.base import SpecialTokenPolicy
from mistral_common.tokens.tokenizers.tekken import Tekkenizer
from tiktoken_ext import openai_public

from tests.support.data import get_data_file
from tests.support.vocabularies import (
    encode_with_kernels,
    encode_with_reference,
    make_ranks,
    make_sample_texts,
    make_tekken_file,
    make_tiktoken_file,
    write_files,
)
from tokenport import LoadError, Tokenizer
from tokenport.loading.conversion import patterns
from tokenport.loading.formats import tiktoken as tiktoken_format
from tokenport.loading.model import load_model

RANK_COUNT = len(make_ranks())
TEXTS = [
    *make_sample_texts(),
    "2024 12345 a \n b\n ",
    "a qzqxq qzqxqa",
    "x<|endoftext|>y<|endofprompt|>",
]


@pytest.fixture
def small_openai(monkeypatch, tmp_path):
    """OpenAI's patterns and special tokens over small ranks, with no download."""
    monkeypatch.setattr(openai_public, "load_tiktoken_bpe", lambda *_, **__: make_ranks())
    monkeypatch.setattr("tokenport.loading.formats.base.get_cache_directory", lambda *_: tmp_path)


def encode_with_tiktoken(pattern, special=None):
    encoding = tiktoken.Encoding(
        "", pat_str=pattern, mergeable_ranks=make_ranks(), special_tokens=special or {}
    )
    return [encoding.encode(text, allowed_special="all") for text in TEXTS]


@pytest.mark.parametrize(
    ("name", "encoding"),
    [("p50k_edit", "p50k_edit"), ("gpt-4", "cl100k_base"), ("gpt-4o-mini", "o200k_base")],
)
def test_openai_encoding_loads_by_encoding_or_model_name(small_openai, name, encoding):
    original = openai_public.ENCODING_CONSTRUCTORS[encoding]()
    encode_texts = encode_with_kernels if name == "gpt-4" else encode_with_reference
    assert encode_texts(f"tiktoken:{name}", TEXTS) == encode_with_tiktoken(
        original["pat_str"], original["special_tokens"]
    )


@pytest.mark.parametrize("name", ["r50k_base", "p50k_base", "cl100k_base", "o200k_base"])
def test_openai_presets_match_the_hashes_that_tiktoken_pins(monkeypatch, name):
    monkeypatch.setattr(openai_public, "load_tiktoken_bpe", lambda _, expected_hash: expected_hash)
    original = openai_public.ENCODING_CONSTRUCTORS[name]()
    preset = tiktoken_format.PRESETS[original["mergeable_ranks"][:16]]
    assert {token: token_id for token_id, token in preset.special_tokens.items()} == original[
        "special_tokens"
    ]
    assert encode_with_tiktoken(preset.pattern) == encode_with_tiktoken(original["pat_str"])


def test_harmony_special_tokens_have_their_ids(small_openai):
    assert encode_with_reference("tiktoken:gpt-oss-20b", ["<|start|><|endofprompt|>"]) == [
        [200006, 200018]
    ]


def test_unknown_or_unreachable_encoding_is_rejected(small_openai, monkeypatch):
    with pytest.raises(LoadError, match=r"tiktoken:nope: .*no such model.*cl100k_base"):
        load_model("tiktoken:nope")

    def raise_connection_error(*_, **__):
        raise ConnectionError

    monkeypatch.setattr(openai_public, "load_tiktoken_bpe", raise_connection_error)
    with pytest.raises(LoadError, match=r"could not download cl100k_base.*TIKTOKEN_CACHE_DIR"):
        load_model("tiktoken:gpt-4")


def test_preset_is_found_despite_bom_and_crlf(tmp_path, monkeypatch):
    preset = tiktoken_format.TiktokenPreset(
        patterns.LLAMA3, {RANK_COUNT: "<b>"}, {"bos_token": "<b>"}, adds_bos=True
    )
    monkeypatch.setitem(
        tiktoken_format.PRESETS, hashlib.sha256(make_tiktoken_file()).hexdigest()[:16], preset
    )
    monkeypatch.setattr("tokenport.loading.formats.base.get_cache_directory", lambda *_: tmp_path)
    content = b"\xef\xbb\xbf" + make_tiktoken_file().replace(b"\n", b"\r\n").rstrip()
    write_files(tmp_path / "original", {"tokenizer.model": content})
    assert encode_with_reference(tmp_path, ["a"], add_special_tokens=True) == [[RANK_COUNT, 97]]


@pytest.mark.parametrize(
    "pattern", [r"\w+|\W", r"^.|\s+$|\pL{2}?|\pN{1,2}+|\xE9+", r"[\w$^]{1,3}?\s|[^\W\d]+"]
)
def test_configured_pattern_matches_as_in_tiktoken(tmp_path, pattern):
    config = {"pat_str": pattern, "added_tokens_decoder": {5000: {"content": "<|endoftext|>"}}}
    write_files(tmp_path, {"tiktoken.model": make_tiktoken_file(), "tokenizer_config.json": config})
    assert encode_with_reference(tmp_path, TEXTS) == encode_with_tiktoken(
        pattern, {"<|endoftext|>": 5000}
    )


@pytest.mark.parametrize("pattern", [r"\d{1,3}+a", r"(\d{1,3}+|a)1", r"\ba", "(?s).", "[a-z--b]"])
def test_untranslatable_pattern_is_rejected(pattern):
    with pytest.raises(LoadError, match="would read differently"):
        patterns.from_fancy_regex(pattern)


def make_kimi_config(first_id):
    return {
        "auto_map": {"AutoTokenizer": ["tokenization_kimi.TikTokenTokenizer", None]},
        "added_tokens_decoder": {
            first_id: {"content": "[BOS]", "special": True},
            first_id + 1: {"content": "[EOS]", "special": True},
            first_id + 9: {"content": "<think>", "special": False},
        },
    }


def test_kimi_ids_equal_tiktoken(tmp_path):
    write_files(
        tmp_path,
        {
            "tiktoken.model": make_tiktoken_file(),
            "tokenizer_config.json": make_kimi_config(RANK_COUNT),
        },
    )
    tokenizer = Tokenizer.load(tmp_path, device="cpu")
    assert encode_with_kernels(tokenizer, TEXTS, add_special_tokens=True) == encode_with_tiktoken(
        patterns.KIMI
    )
    special_rows = encode_with_kernels(
        tokenizer, [f"[BOS]<think><|reserved_token_{RANK_COUNT + 255}|>"]
    )
    assert special_rows == [[RANK_COUNT, RANK_COUNT + 9, RANK_COUNT + 255]]
    assert tokenizer.decode(special_rows) == ["<think>"]
    assert tokenizer.info.special_tokens == {"bos_token": "[BOS]", "eos_token": "[EOS]"}


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ({}, "split pattern is unknown.*pat_str"),
        (make_kimi_config(RANK_COUNT + 50), "may be truncated"),
    ],
)
def test_ranks_without_a_matching_preset_are_rejected(tmp_path, config, cause):
    write_files(tmp_path, {"tiktoken.model": make_tiktoken_file(), "tokenizer_config.json": config})
    with pytest.raises(LoadError, match=cause):
        load_model(tmp_path)


def test_kimi_file_requires_its_config(tmp_path):
    with pytest.raises(LoadError, match="Kimi's special tokens are missing"):
        load_model(shutil.copy(get_data_file("kimi/tiktoken.model"), tmp_path))


LISTED_SPECIAL_TOKENS = [
    {"rank": rank, "token_str": token, "is_control": True}
    for rank, token in enumerate(["<unk>", "<s>", "</s>", "[THINK]", "<pad>"])
]


@pytest.mark.parametrize(
    "fields", [{}, {"version": "v13", "special_tokens": LISTED_SPECIAL_TOKENS}]
)
def test_tekken_ids_and_text_equal_mistral_common(tmp_path, fields):
    file = (
        write_files(tmp_path, {"tekken.json": make_tekken_file(patterns.TEKKEN, **fields)})
        / "tekken.json"
    )
    original, tokenizer = Tekkenizer.from_file(file), Tokenizer.load(tmp_path, device="cpu")
    cases = [*TEXTS, "<s>[INST] a"]
    expected = [original.encode(text, bos=True, eos=False) for text in cases]
    assert encode_with_kernels(tokenizer, cases, add_special_tokens=True) == expected
    rows = [*expected, list(range(original.n_words))]
    for skip_special_tokens, policy in (
        (True, SpecialTokenPolicy.IGNORE),
        (False, SpecialTokenPolicy.KEEP),
    ):
        assert tokenizer.decode(rows, skip_special_tokens) == [
            original.decode(row, policy) for row in rows
        ]
    assert (tokenizer.info.pad_token_id, tokenizer.info.vocab_size) == (
        original.pad_id,
        original.n_words,
    )
    assert encode_with_kernels(tokenizer, ["</s>"], split_special_tokens=False) == [
        [original.eos_id]
    ]


def test_tekken_after_v7_must_list_its_special_tokens(tmp_path):
    write_files(tmp_path, {"tekken.json": make_tekken_file(patterns.TEKKEN, version="v11")})
    with pytest.raises(LoadError, match="lists no special_tokens"):
        load_model(tmp_path)
