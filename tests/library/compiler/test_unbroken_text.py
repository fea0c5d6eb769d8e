"""Text without a safe boundary is exact, uses linear memory, and is rejected past the limits."""

import random
from contextvars import copy_context
from itertools import accumulate, pairwise

import pytest
import tokenizers
from tokenizers import Regex, normalizers

from tests.support.loading import load_on_kernels, load_shared_model, make_byte_tokenizer
from tests.support.oracle import assert_texts_exact
from tokenport import LimitError
from tokenport.engines.cpu import workspace
from tokenport.runtime.supervision import supervisor

MIB = 1 << 20


def generate_unbroken_text(alphabet, length):
    return "".join(random.Random(0).choices(alphabet, k=length))


@pytest.mark.bounds
@pytest.mark.parametrize("model", ["roberta-base", "t5-small"])
def test_long_segments_match_reference(model):
    alphabets = ["ACGT", "ab", "=-", "漢字é", "\ufdfaa", "\U00013000", ["the", "re", "Ａ", "f(x);"]]
    assert_texts_exact(
        *load_shared_model(model),
        [generate_unbroken_text(alphabet, 20_000) for alphabet in alphabets],
    )


@pytest.mark.bounds
@pytest.mark.parametrize("length", [1024, 1025, 2000, 2001, 9000])
def test_merges_that_depend_on_the_end_of_a_long_run_match_reference(length, tmp_path):
    """Each pair outranks the pair on its left, so no window's result is final."""
    chars = [chr(0x4E00 + index) for index in range(length)]
    merges = list(pairwise(chars))[::-1]
    vocabulary = {token: n for n, token in enumerate([*chars, *map("".join, merges)])}
    reference = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, merges))
    assert_texts_exact(*load_on_kernels(reference, tmp_path), ["".join(chars)])


def test_pattern_that_fails_late_is_not_retried_at_each_position(tmp_path):
    """A match attempt at each space would be quadratic, and take hours."""
    reference = make_byte_tokenizer()
    reference.normalizer = normalizers.Replace(Regex(r"\s+$"), "")
    tokenizer, _ = load_on_kernels(reference, tmp_path)
    assert tokenizer.count(" " * (4 * MIB) + "a  ").counts.tolist() == [4 * MIB + 1]


@pytest.mark.parametrize(
    ("model", "unit", "max_reserved_per_byte"),
    [("roberta-base", "GATTACA", 48), ("t5-small", "f(x);", 48), ("t5-small", "\ufdfa", 160)],
)
def test_long_segment_reserves_memory_in_proportion_to_its_length(
    model, unit, max_reserved_per_byte
):
    reservations, context = [], copy_context()
    context.run(supervisor.set, reservations.append)
    text = unit * (4 * MIB // len(unit.encode()))
    assert context.run(load_shared_model(model)[0].count, text).counts[0] > MIB // 2
    assert 16 < max(accumulate(reservations)) / (4 * MIB) < max_reserved_per_byte


def test_segment_and_scratch_limits_raise_limit_error(monkeypatch):
    tokenizer, _ = load_shared_model("t5-small")
    with pytest.raises(LimitError, match=r"16777217 bytes has no word .* limit is 16777216 bytes"):
        tokenizer.encode("a" * (16 * MIB + 1), max_length=8)
    monkeypatch.setattr(workspace, "_MAX_SCRATCH_BYTES", 8 * MIB)
    assert len(tokenizer.encode("漢" * 100_000)["input_ids"]) == 3
    with pytest.raises(LimitError, match="more scratch memory than the limit of 8388608 bytes"):
        tokenizer.encode("\ufdfa" * 100_000)
