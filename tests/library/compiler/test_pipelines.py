"""Pipelines that no test model has: random ones, added tokens, and a vocabulary like Gemma's."""

import random
from itertools import combinations

import pytest
import tokenizers
from tokenizers import AddedToken, models, normalizers, pre_tokenizers

from tests.support.data import TEST_FRACTION, load_tricky_texts
from tests.support.generators import generate_pipeline, generate_text
from tests.support.loading import (
    assert_cases_exact,
    load_on_kernels,
    load_with_oracle,
    make_byte_tokenizer,
    make_letter_tokenizer,
)
from tests.support.oracle import assert_texts_exact, save_tokenizer

OVERLAPPING = ["pqr", "q", "rs", "sun", "sunflower", "flowerpot", "mm", "mmm"]
FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")


def load_short_tricky_texts():
    return [text for text in load_tricky_texts() if len(text) < 300]


@pytest.mark.bounds
def test_random_pipelines_match_reference(tmp_path):
    def generate_case(seed):
        unit = ("char", "byte", "utf16")[seed % 3]
        options = {"split_special_tokens": seed % 4 == 0, "offset_unit": unit}
        return *generate_pipeline(seed), options

    cases = map(generate_case, range(max(24, int(400 * TEST_FRACTION))))
    assert_cases_exact(cases, tmp_path, min_kernel_fraction=0.75)


@pytest.mark.bounds
@pytest.mark.parametrize("as_normalizer", [False, True])
def test_stages_after_byte_level_see_mapped_characters(as_normalizer, tmp_path):
    """As in Falcon. ByteLevel maps the last byte of `в` to `²`, which Digits then splits off."""
    reference, byte_level = (
        make_byte_tokenizer(),
        [pre_tokenizers.ByteLevel(add_prefix_space=False)],
    )
    if as_normalizer:
        reference.normalizer, byte_level = normalizers.ByteLevel(), []
    reference.pre_tokenizer = pre_tokenizers.Sequence(
        [
            pre_tokenizers.Punctuation("contiguous"),
            *byte_level,
            pre_tokenizers.Digits(),
            pre_tokenizers.Split(tokenizers.Regex("[0-9][0-9][0-9]"), "isolated"),
        ]
    )
    pair = load_on_kernels(reference, tmp_path)
    assert pair[0].encode("в", return_word_ids=True)["word_ids"].tolist() == [0, 1]
    assert_texts_exact(*pair, load_short_tricky_texts())


def _list_flag_sets():
    sizes = (0, 1, len(FLAGS)) if TEST_FRACTION < 1 else range(len(FLAGS) + 1)
    return [sorted(flags) for size in sizes for flags in combinations(FLAGS, size)]


@pytest.mark.bounds
@pytest.mark.parametrize("flags", _list_flag_sets(), ids="+".join)
def test_added_token_flags_match_reference(flags, tmp_path):
    reference = make_byte_tokenizer()
    reference.normalizer = normalizers.Sequence([normalizers.NFKC(), normalizers.Lowercase()])
    reference.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=True)
    reference.post_processor = tokenizers.processors.ByteLevel(trim_offsets=True)
    reference.add_tokens(OVERLAPPING)
    reference.add_tokens([AddedToken("gadget", **{name: name in flags for name in FLAGS})])
    pair = load_on_kernels(reference, tmp_path)
    assert reference.token_to_id("gadget") in pair[0].encode("a gadget b")["input_ids"]
    for split in (False, True):
        assert_texts_exact(*pair, load_short_tricky_texts(), split_special_tokens=split)


def test_leftmost_added_token_takes_precedence(tmp_path):
    reference = make_letter_tokenizer("D")
    reference.add_tokens(["ABC", "B", "CD"])
    tokenizer, _ = load_on_kernels(reference, tmp_path)
    assert tokenizer.tokens(tokenizer.encode("ABCD")["input_ids"]) == ["ABC", "D"]


def test_twenty_thousand_added_tokens_match_reference(tmp_path):
    reference, rng = make_letter_tokenizer(), random.Random(0)
    added = [f"<t{index}>" for index in range(20_000)]
    reference.add_tokens(added)
    texts = [generate_text(rng, [*rng.sample(added, 5), "<t1", "9>"]) for _ in range(300)]
    assert_texts_exact(*load_on_kernels(reference, tmp_path), texts)


@pytest.mark.bounds
@pytest.mark.parametrize("layout", ["replace", "prepend", "metaspace"])
def test_merges_across_a_space_marker_match_reference(layout, tmp_path):
    merges = [
        *[("▁", "▁"), ("▁▁", "▁"), ("<", "/"), ("▁", "</"), (">", "▁</")],
        *[("▁", "a"), ("▁", "b"), ("b", "▁a"), ("▁a", "▁b"), ("c", "▁"), ("漢", "▁b"), ("a", "b")],
    ]
    tokens = ["<unk>", *(f"<0x{byte:02X}>" for byte in range(256)), *"▁<>/abcd漢"]
    vocabulary = {token: n for n, token in enumerate([*tokens, *map("".join, merges)])}
    reference = tokenizers.Tokenizer(
        models.BPE(vocabulary, merges, unk_token="<unk>", fuse_unk=True, byte_fallback=True)
    )
    if layout == "metaspace":
        reference.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    else:
        prefix = [normalizers.Prepend("▁")] if layout == "prepend" else []
        reference.normalizer = normalizers.Sequence([*prefix, normalizers.Replace(" ", "▁")])
    reference.add_special_tokens(["<bos>"])
    tokenizer, oracle = load_on_kernels(reference, tmp_path)

    assert tokenizer.tokens(tokenizer.encode("d> </d")["input_ids"])[-2:] == [">▁</", "d"]
    rng, pool = random.Random(layout), [*"   ▁<>/abcd漢é", "> </", "<bos>"]
    texts = ["".join(rng.choices(pool, k=rng.randrange(30))) for _ in range(1000)]
    assert_texts_exact(tokenizer, oracle, texts)

    before = tokenizer.usage().memo_lookups
    tokenizer.encode("d " * 1000)
    assert tokenizer.usage().memo_lookups - before >= 1000, "other spaces must be boundaries"


def test_unigram_path_is_correct_when_score_sums_overflow(tmp_path):
    model = models.Unigram([("<unk>", 0.0), ("a", -1e308), ("b", -1.0)], 0)
    tokenizer, _ = load_with_oracle(save_tokenizer(tokenizers.Tokenizer(model), tmp_path))
    assert tokenizer.encode("aaab")["input_ids"].tolist() == [1, 1, 1, 2]
