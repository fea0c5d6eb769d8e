"""A trie has exactly its keys, at any size of its rows. The lookups run as plain Python here."""

import itertools
import random

import pytest

from tokenport.compiler import arrays
from tokenport.kernels import lookups


def generate_words(word_count):
    """Words as in Chinese: frequent first characters have hundreds of scattered successors."""
    rng = random.Random(0)
    alphabet = list(map(chr, rng.sample(range(0x4E00, 0x9FA5), 6000)))
    weights = list(itertools.accumulate(1 / (rank + 30) for rank in range(len(alphabet))))
    return ["".join(rng.choices(alphabet, cum_weights=weights, k=2)) for _ in range(word_count)]


@pytest.mark.parametrize(
    "build_keys",
    [
        lambda: [""],
        lambda: ["", "\0", "\0\0", "\U0010ffff", "a\U0010ffff", "😀a", "ab" * 300],
        lambda: map("".join, itertools.product("ACGT", repeat=6)),
        lambda: generate_words(300_000),
    ],
    ids=["empty", "extreme", "equal rows", "large rows"],
)
def test_trie_has_exactly_its_keys(build_keys, monkeypatch):
    monkeypatch.setattr(lookups, "select_branchless", lambda flag, *values: values[not flag])
    entries = {key: index for index, key in enumerate(build_keys())}
    trie = arrays.build_trie(entries)
    keys = ["a", *itertools.islice(entries, 0, None, len(entries) // 2000 + 1)]
    for key in filter(None, keys):
        for text in (key, key[::-1], key + key[0], key[:-1] + "\0", key[:-1] + "\U0010ffff"):
            value = lookups.find_exact_match(trie, list(map(ord, text)))
            assert value == entries.get(text, lookups.NOT_FOUND)


def test_trie_over_the_slot_limit_is_unsupported(monkeypatch):
    monkeypatch.setattr(arrays, "MAX_ROW", 50_000)
    with pytest.raises(arrays.UnsupportedError, match="the limit is 50000"):
        arrays.build_trie(dict.fromkeys(generate_words(35_000), 0))
