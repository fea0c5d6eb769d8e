"""Tokenizers on the CPU, each with its oracle."""

import json
import os
import subprocess
import sys
from functools import cache
from pathlib import Path

import tokenizers

from tests.support.data import get_model_source
from tests.support.oracle import Oracle, assert_texts_exact, save_tokenizer
from tokenport import Tokenizer

ROOT = Path(__file__).parents[2]
FAMILIES = ("bert-base-uncased", "roberta-base", "t5-small")


def load_with_oracle(source, **settings):
    return Tokenizer.load(source, device="cpu", **settings), Oracle(source)


@cache
def load_shared_model(model):
    """A tokenizer and its oracle, for tests that do not depend on the memo's state."""
    return load_with_oracle(get_model_source(model))


def load_on_kernels(reference, directory):
    tokenizer, oracle = load_with_oracle(save_tokenizer(reference, directory), memo_bytes=1 << 16)
    assert tokenizer.fallback_reason is None
    return tokenizer, oracle


def assert_cases_exact(cases, directory, min_kernel_fraction):
    """`cases` gives a reference tokenizer, texts and options for each seed from 0.

    A case that falls back compares the reference with itself, so at least `min_kernel_fraction`
    of the cases must run on kernels.
    """
    reasons = []
    for seed, (reference, texts, options) in enumerate(cases):
        tokenizer, oracle = load_with_oracle(
            save_tokenizer(reference, directory), memo_bytes=1 << 16
        )
        reasons.append(tokenizer.fallback_reason)
        # With the added tokens that have no kernel, the reference may panic or differ from itself.
        if "added tokens" not in (tokenizer.fallback_reason or ""):
            try:
                assert_texts_exact(tokenizer, oracle, texts, **options)
            except Exception as error:
                error.add_note(f"with seed {seed}")
                raise
    assert reasons.count(None) >= min_kernel_fraction * len(reasons) > 0, reasons


def copy_reference(model, **changes):
    """A model's reference tokenizer, with the components in `changes` replaced."""
    config = json.loads(load_shared_model(model)[0].reference.to_str())
    return tokenizers.Tokenizer.from_str(json.dumps(config | changes))


def make_letter_tokenizer(*extra_words):
    """Each of the words `a` to `z` is a token, with the ids 1 to 26. `extra_words` follow."""
    words = ["[UNK]", *"abcdefghijklmnopqrstuvwxyz", *extra_words]
    model = tokenizers.models.WordLevel({word: n for n, word in enumerate(words)}, "[UNK]")
    reference = tokenizers.Tokenizer(model)
    reference.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    return reference


def make_byte_tokenizer():
    """Each byte is a token, so every effect of the other components is visible in the ids."""
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    model = tokenizers.models.BPE({char: n for n, char in enumerate(alphabet)}, [])
    reference = tokenizers.Tokenizer(model)
    reference.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(False, use_regex=False)
    return reference


def make_split_tokenizer(pattern, *previous_steps):
    reference = make_byte_tokenizer()
    split = tokenizers.pre_tokenizers.Split(tokenizers.Regex(pattern), "isolated")
    reference.pre_tokenizer = tokenizers.pre_tokenizers.Sequence(
        [*previous_steps, split, reference.pre_tokenizer]
    )
    return reference


def run_python(*arguments, **variables):
    """Returns the stdout of a new Python process, which must succeed."""
    environment = os.environ | {"PYTHONPATH": str(ROOT / "core")} | variables
    process = subprocess.run(
        [sys.executable, *arguments], cwd=ROOT, env=environment, capture_output=True, text=True
    )
    assert process.returncode == 0, process.stdout + process.stderr
    return process.stdout
