"""Compares every code point, since the reference mixes tables of several Unicode versions."""

import unicodedata
from functools import cache
from itertools import batched

import pytest
from tokenizers import normalizers, pre_tokenizers

from tests.library.compiler.test_patterns import THOUSANDS
from tests.support.data import MODELS, TEST_FRACTION, get_model_source
from tests.support.loading import (
    load_on_kernels,
    load_with_oracle,
    make_byte_tokenizer,
    make_split_tokenizer,
)
from tests.support.oracle import assert_matches_oracle

# In a word, doubled among spaces, before a mark, and between a digit and a line break.
CONTEXTS = "a{0}b {0}{0} {0}\u0301 1{0}\n"
NORMALIZERS = (
    ("NFC", "NFKD") if TEST_FRACTION < 1 else ("NFC", "NFD", "NFKC", "NFKD", "StripAccents", "Nmt")
)
SPLITTERS = ("Whitespace",) if TEST_FRACTION < 1 else ("Whitespace", "Punctuation", "Digits")


def _is_distinctive(char):
    """False inside large blocks whose characters all have the same properties."""
    name = unicodedata.name(char, "")
    is_uniform = name.startswith(("CJK UNIFIED", "HANGUL SYLLABLE")) or (
        not name and char > "\uffff"
    )
    return not is_uniform or ord(char) % 256 in (0, 255)


@cache
def _list_chars(is_exhaustive):
    chars = map(chr, (*range(0xD800), *range(0xE000, 0x110000)))
    return "".join(chars if is_exhaustive else filter(_is_distinctive, chars))


def _assert_chars_exact(pair, chars, context):
    for batch in batched(chars, 1 << 15):
        texts = ["".join(map(context.format, group)) for group in batched(batch, 64)]
        assert_matches_oracle(*pair, texts, return_offsets_mapping=True, return_word_ids=True)


@pytest.mark.parametrize(
    "model", ["bert-base-uncased", "t5-small"] if TEST_FRACTION < 1 else MODELS
)
def test_model_matches_reference_on_each_code_point(model):
    pair = load_with_oracle(get_model_source(model))
    _assert_chars_exact(
        pair, _list_chars(is_exhaustive=True), "a{0}" if TEST_FRACTION < 1 else CONTEXTS
    )
    if TEST_FRACTION < 1:
        _assert_chars_exact(pair, _list_chars(is_exhaustive=False), CONTEXTS)


@pytest.mark.parametrize("name", [*NORMALIZERS, *SPLITTERS])
def test_stage_matches_reference_on_each_code_point(name, tmp_path):
    reference = make_byte_tokenizer()
    if name in NORMALIZERS:
        reference.normalizer = normalizers.Sequence(
            [getattr(normalizers, name)(), normalizers.Lowercase()]
        )
    else:
        reference.pre_tokenizer = pre_tokenizers.Sequence(
            [getattr(pre_tokenizers, name)(), reference.pre_tokenizer]
        )
    pair = load_on_kernels(reference, tmp_path)
    _assert_chars_exact(pair, _list_chars(is_exhaustive=TEST_FRACTION >= 1), "a{0}\u0301 {0}")


def test_thousands_pattern_matches_reference_before_each_code_point(tmp_path):
    pair = load_on_kernels(make_split_tokenizer(THOUSANDS), tmp_path)
    _assert_chars_exact(pair, _list_chars(is_exhaustive=TEST_FRACTION >= 1), "11{0} ")
