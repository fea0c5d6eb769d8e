"""Recovers the merges of a BPE vocabulary that only ranks its tokens."""

from collections.abc import Mapping, Sequence
from itertools import groupby
from operator import add

from tokenport.compiler.models.merges import merge_symbols
from tokenport.errors import LoadError

# The time to merge one token is quadratic in its length.
_MAX_TOKEN_CHARS = 1024


def recover_merges(ranks: Mapping[str, float]) -> list[tuple[str, str]]:
    """One merge for each token of `ranks` that can be produced, in order of rank.

    tiktoken and SentencePiece merge the leftmost pair that gives the token of lowest rank. Any text
    builds a token by the same merges as the token alone, so only the last of those matters. Among
    equal ranks the longer token comes first, so that a run of one character grows from the left.
    """
    if (length := max(map(len, ranks), default=0)) > _MAX_TOKEN_CHARS:
        raise LoadError(f"a token has {length} characters, and the limit is {_MAX_TOKEN_CHARS}")
    tokens = sorted(ranks, key=lambda token: (ranks[token], -len(token)))
    splits = (merge_symbols(list(token), add, ranks, 2) for token in tokens)
    return [(symbols[0], symbols[1]) for symbols in splits if len(symbols) == 2]


def check_ties(merges: Sequence[tuple[str, str]], ranks: Mapping[str, float]) -> None:
    """Rejects equal `ranks` that can compete, as a list of merges cannot express "leftmost"."""
    used: set[str] = set()
    for _, group in groupby(merges, lambda halves: ranks["".join(halves)]):
        tied = {left + right: (left, right) for left, right in group}
        lefts, rights = zip(*tied.values(), strict=True)
        used.update(lefts, rights)
        if len(tied) == 1 or all(len(set(token)) == 1 for token in tied):
            continue
        if not (set(lefts).isdisjoint(rights) and used.isdisjoint(tied)):
            first, second, *_ = tied
            cause = f"{len(tied)} tokens, such as {first!r} and {second!r}, have the same score"
            raise LoadError(f"{cause}, so the order of their merges is unknown")
