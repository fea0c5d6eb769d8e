"""Random patterns split and replace as in the reference."""

import random
from contextlib import suppress

import pytest
from tokenizers import Regex, normalizers, pre_tokenizers

from tests.support.data import TEST_FRACTION
from tests.support.loading import (
    assert_cases_exact,
    load_on_kernels,
    load_with_oracle,
    make_byte_tokenizer,
    make_split_tokenizer,
)
from tests.support.oracle import assert_texts_exact, save_tokenizer
from tokenport.compiler.arrays import UnsupportedError
from tokenport.compiler.patterns.syntax import can_be_empty, parse_pattern

LARGE_SETS = [".", r"\S", r"\p{L}", r"[^a\s]"]
CHARS = [*["a", "b", " ", "é", r"\n", r"\s", r"\d", "[ab]"] * 2, *LARGE_SETS]
REPEATS = ["", "", "", "+", "+?", "{2}", "{1,3}", "{2,}", "{1,2}?"]
OPTIONAL = ["?", "*", "??", "*?", "{,2}"]
THOUSANDS = r"\d{1,3}(?=(?:\d{3})*\b)"
BEHAVIORS = ["removed", "isolated", "merged_with_previous", "merged_with_next", "contiguous"]


def generate_pattern(rng, depth=0):
    """A pattern that cannot match the empty string, so the compiler must accept it."""

    def generate_atom():
        if depth == 0 and rng.random() < 0.25:
            return f"(?:{generate_pattern(rng, 1)})"
        return rng.choice(CHARS)

    def generate_extra():
        char = rng.choice(CHARS)
        choices = [
            generate_atom() + rng.choice(OPTIONAL),
            generate_atom(),
            char + rng.choice(["?+", "*+", "++"]),
        ]
        return rng.choice([*choices, *choices, f"(?={char})", f"(?!{char})", "$", "(?i:'s|a)"])

    def generate_sequence():
        terms = [
            generate_atom() + rng.choice(REPEATS),
            *(generate_extra() for _ in range(rng.randrange(3 - depth))),
        ]
        rng.shuffle(terms)
        return "".join(terms)

    return "|".join(generate_sequence() for _ in range(rng.randrange(1, 4 - depth)))


def build_pattern_tokenizer(pattern, rng):
    reference = make_byte_tokenizer()
    # Replacing a large set of characters takes seconds to compile.
    if rng.random() < 0.5 and not any(chars in pattern for chars in LARGE_SETS):
        reference.normalizer = normalizers.Replace(Regex(pattern), rng.choice(["", "_", "a "]))
        reference.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    else:
        split = pre_tokenizers.Split(Regex(pattern), rng.choice(BEHAVIORS), rng.random() < 0.3)
        reference.pre_tokenizer = pre_tokenizers.Sequence([split, reference.pre_tokenizer])
    return reference


def generate_texts(rng):
    pool = [*"aaabb   \n\n1éA漢!", "'s", "'S", "'ſ"]
    return ["".join(rng.choices(pool, k=rng.randrange(16))) for _ in range(300)]


@pytest.mark.bounds
@pytest.mark.parametrize("seed", range(max(30, int(600 * TEST_FRACTION))))
def test_random_pattern_matches_reference(seed, tmp_path):
    rng = random.Random(seed)
    # Models' patterns end like this, which allows boundaries inside a run of spaces.
    ending = rng.choice(["", "", r"| ?\p{L}+|\s+(?!\S)|\s+"])
    reference = build_pattern_tokenizer(generate_pattern(rng) + ending, rng)
    assert_texts_exact(*load_on_kernels(reference, tmp_path), generate_texts(rng))


SYNTAX_CHARS = "aabb1 é,-&:^$.|||()[]{}*+?\\"
SYNTAX_TOKENS = r"""
(?: (?i: (?i) (?= (?! [^ [a- [:alpha:] && {2} {,2} {1,} {2,1} \s \S \d \w \W \h \R
\n \t \z \Z \1 \0 \x61 \x{e9} \u00e9 \p{L} \P{N} \p{^L} \pL \p{Han} \- \] \.
"""


def generate_fuzzed_pattern(rng):
    """Random syntax that both the reference and `parse_pattern` accept."""
    while True:
        pattern = "".join(
            rng.choices([*SYNTAX_CHARS, *SYNTAX_TOKENS.split()], k=rng.randrange(1, 9))
        )
        try:
            Regex(pattern)
        except Exception:
            continue
        with suppress(UnsupportedError):
            if not can_be_empty(parse_pattern(pattern)):
                return pattern


def generate_fuzzed_case(seed):
    rng = random.Random(seed)
    pattern = generate_fuzzed_pattern(rng)
    pool = [*"aAb1é漢 \n\t", *pattern]
    texts = ["".join(rng.choices(pool, k=rng.randrange(12))) for _ in range(200)]
    return make_split_tokenizer(pattern), texts, {}


@pytest.mark.bounds
def test_fuzzed_syntax_matches_reference_or_falls_back(tmp_path):
    cases = map(generate_fuzzed_case, range(max(8, int(600 * TEST_FRACTION))))
    assert_cases_exact(cases, tmp_path, min_kernel_fraction=0.9)


@pytest.mark.bounds
def test_thousands_pattern_groups_digits_from_the_right(tmp_path):
    pair = load_on_kernels(make_split_tokenizer(THOUSANDS), tmp_path)
    words = pair[0].encode("12345 1234a", return_word_ids=True)["word_ids"].tolist()
    assert words == [0, 0, 1, 1, 1, *[2] * 6]
    rng = random.Random(0)
    texts = ["".join(rng.choices("11111٣ a_².é\u0301", k=rng.randrange(24))) for _ in range(500)]
    assert_texts_exact(*pair, texts)


@pytest.mark.parametrize("pattern", [r"(?:\r?\n)+(?!\r?\n)", r"b(?:ab|a)*(?!ab|a)| "])
def test_redundant_look_ahead_after_greedy_repeat_runs_in_kernels(pattern, tmp_path):
    rng = random.Random(0)
    texts = ["".join(rng.choices("\r\n\naab ", k=rng.randrange(16))) for _ in range(300)]
    assert_texts_exact(*load_on_kernels(make_split_tokenizer(pattern), tmp_path), texts)


@pytest.mark.parametrize(
    "pattern",
    [
        r"(?:ab)+(?!ab).",
        r"(?<=a)b",
        r"\ba",
        r"^a",
        r"(a)\1",
        r"a(?!ab)",
        r"(?>a|ab)b",
        r"(?i:ss)",
        r"a*",
    ],
)
def test_unsupported_pattern_falls_back_to_reference(pattern, tmp_path):
    rng = random.Random(0)
    tokenizer, oracle = load_with_oracle(
        save_tokenizer(build_pattern_tokenizer(pattern, rng), tmp_path)
    )
    assert "pattern" in tokenizer.fallback_reason
    assert_texts_exact(tokenizer, oracle, generate_texts(rng))
