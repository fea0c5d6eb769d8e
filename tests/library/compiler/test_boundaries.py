"""Boundaries that depend on three characters, or on the absence of an added token."""

import random

import pytest
from tokenizers import AddedToken, Regex, normalizers, pre_tokenizers

from tests.library.compiler.test_patterns import generate_pattern
from tests.support.data import TEST_FRACTION
from tests.support.loading import assert_cases_exact, load_on_kernels, make_split_tokenizer
from tests.support.oracle import assert_texts_exact
from tokenport.engines.cpu.block import TEXT_BLOCK_BYTES

pytestmark = pytest.mark.bounds

# Any one punctuation character may start a word, as in Llama 3's pattern.
NON_WORD_PATTERN = r"|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
WORD_PATTERN = r"(?i:'s|'t)|[^\r\n\p{L}\p{N}]?\p{L}+"
CASED_WORD_PATTERN = r"[^\r\n\p{L}\p{N}]?\p{Lu}*[\p{Ll}\p{M}]+(?i:'s)?|[^\r\n\p{L}\p{N}]?\p{Lu}+"
FRAGMENTS = [*"aabsA1   \t\t\n\n(((\"'_<>|!=éя漢\u0301\u0338\u00a0＂", "'s", "<|", "|>"]
ADDED_TOKENS = ["<|a_b|>", "(", ">(", '"a', "a a", "\t", "é(", "_" * 40 + "a"]


def generate_word_context_case(seed):
    rng = random.Random(seed)
    first = rng.choice(["", "", generate_pattern(rng) + "|"])
    previous_splits = rng.choice([[], [], [pre_tokenizers.Split(Regex(r"1+|\|"), "isolated")]])
    reference = make_split_tokenizer(
        first + rng.choice([WORD_PATTERN, CASED_WORD_PATTERN]) + NON_WORD_PATTERN, *previous_splits
    )
    if form := rng.choice([None, None, "NFC", "NFKD", "Lowercase"]):
        reference.normalizer = getattr(normalizers, form)()
    added, flags = (
        rng.sample(ADDED_TOKENS, rng.randrange(4)),
        ("single_word", "lstrip", "normalized"),
    )
    reference.add_tokens(
        [AddedToken(text, **{flag: rng.random() < 0.2 for flag in flags}) for text in added]
    )
    pools = ([*rng.sample(FRAGMENTS, 6), "a", *added * rng.randrange(2)] for _ in range(400))
    texts = ["".join(rng.choices(pool, k=rng.randrange(60))) for pool in pools]
    return reference, texts, {}


def test_words_in_random_contexts_equal_the_reference(tmp_path):
    cases = map(generate_word_context_case, range(max(12, int(300 * TEST_FRACTION))))
    assert_cases_exact(cases, tmp_path, min_kernel_fraction=0.9)


@pytest.fixture(scope="module")
def llama_like_model(tmp_path_factory):
    reference = make_split_tokenizer(WORD_PATTERN + NON_WORD_PATTERN)
    reference.add_special_tokens(["<|end_of_text|>"])
    return load_on_kernels(reference, tmp_path_factory.mktemp("model"))


@pytest.mark.parametrize(
    "segments",
    [
        ['("', "name"],
        [' "', "name"],
        ["(name"],
        [";\n   ", " name"],
        [";\n\t", "\tname"],
        [";\n   ", " имя"],
        [" end", "_of", "_line"],
    ],
    ids=ascii,
)
def test_code_has_the_same_segments_at_every_tile_alignment(llama_like_model, segments):
    tokenizer, _ = llama_like_model
    for shift in range(1, 40):
        before = tokenizer.usage().memo_lookups
        tokenizer.encode("a" * shift + "".join(segments))
        assert tokenizer.usage().memo_lookups - before == 1 + len(segments), shift


def test_added_token_is_not_split_at_the_edges_of_tiles_and_blocks(llama_like_model):
    lengths = [*range(70), *range(TEXT_BLOCK_BYTES - 22, TEXT_BLOCK_BYTES + 2)]
    texts = [("ab " * length)[:length] + "<|end_of_text|>end_of" for length in lengths]
    for text in texts:
        assert_texts_exact(*llama_like_model, [text])
    assert_texts_exact(*llama_like_model, texts)
