"""A model with a component that has no kernel runs on the reference, with the same row rules."""

import random

import pytest
import tokenizers
from tokenizers import pre_tokenizers

from tests.support.generators import generate_call
from tests.support.loading import (
    FAMILIES,
    copy_reference,
    load_shared_model,
    load_with_oracle,
    make_letter_tokenizer,
)
from tests.support.oracle import (
    ALL_OUTPUTS,
    assert_batches_equal,
    assert_matches_oracle,
    save_tokenizer,
)
from tokenport import DeviceError, InvalidRequestError, LimitError, Tokenizer


def force_reference_engine(reference):
    """Adds a pre-tokenizer that has no kernel, and does not split texts of ordinary length."""
    reference.pre_tokenizer = pre_tokenizers.Sequence(
        [pre_tokenizers.FixedLength(10**6), reference.pre_tokenizer]
    )
    return reference


@pytest.mark.parametrize("model", FAMILIES)
def test_rows_equal_those_of_the_kernels(model, tmp_path):
    (kernels, oracle), rng = load_shared_model(model), random.Random(model)
    tokenizer = Tokenizer.load(
        save_tokenizer(force_reference_engine(copy_reference(model)), tmp_path)
    )
    assert tokenizer.fallback_reason.startswith("no kernel for the pre-tokenizer FixedLength")
    for _ in range(60):
        texts, pairs, options = generate_call(rng, oracle)
        assert_matches_oracle(tokenizer, oracle, texts, pairs, **options)
        counts = [side.count(texts, pairs, **options).counts for side in (tokenizer, kernels)]
        assert counts[0].tolist() == counts[1].tolist()
    # Also where the reference shifts offsets.
    texts = ["\x01hello big world", "a</s>\x02\x7f b\x01c [SEP]", "\x01", "\x01\u0301a"]
    for split in (False, True):
        options = {**ALL_OUTPUTS, "split_special_tokens": split}
        assert_batches_equal(tokenizer.encode(texts, **options), kernels.encode(texts, **options))


def test_scripts_are_split_by_the_reference(tmp_path):
    reference = make_letter_tokenizer("漢")
    reference.pre_tokenizer = pre_tokenizers.UnicodeScripts()
    tokenizer, oracle = load_with_oracle(save_tokenizer(reference, tmp_path))
    assert tokenizer.encode("a漢b")["input_ids"].tolist() == [1, 27, 2]
    assert tokenizer.usage().reference_bytes == 5
    assert_matches_oracle(
        tokenizer, oracle, ["a漢" * 1000] * 300, **ALL_OUTPUTS
    )  # More than one slice.


def test_reference_engine_has_a_byte_limit_and_no_gpu(tmp_path):
    directory = save_tokenizer(force_reference_engine(make_letter_tokenizer()), tmp_path)
    tokenizer = Tokenizer.load(directory, max_reference_bytes=10)
    assert tokenizer.devices == ("cpu",)
    with pytest.raises(LimitError, match="11 bytes are over the limit of 10"):
        tokenizer.encode("a" * 11)
    with pytest.raises(DeviceError, match="runs on the reference library"):
        Tokenizer.load(directory, device="gpu")


def test_text_without_tokens_or_unknown_token_is_rejected(tmp_path):
    reference = tokenizers.Tokenizer(tokenizers.models.WordLevel({"a": 0}, "[UNK]"))
    tokenizer = Tokenizer.load(save_tokenizer(reference, tmp_path))
    assert tokenizer.encode("a")["input_ids"].tolist() == [0]
    with pytest.raises(InvalidRequestError, match=r"cannot tokenize them.*\[UNK\]"):
        tokenizer.encode("b")


def test_reference_panic_raises_invalid_request_error(tmp_path):
    reference = make_letter_tokenizer()
    reference.add_tokens(
        [tokenizers.AddedToken("x", rstrip=True), tokenizers.AddedToken(" ", lstrip=True)]
    )
    with pytest.raises(InvalidRequestError, match="the reference library panicked"):
        Tokenizer.load(save_tokenizer(reference, tmp_path)).encode("x   b")
