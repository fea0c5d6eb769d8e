"""Converts SentencePiece vocabularies, from its model files and from GGUF files."""

import re
from enum import IntEnum
from functools import cache
from itertools import pairwise
from math import isfinite
from typing import NamedTuple

from tokenport.errors import LoadError
from tokenport.loading.config_files import Config
from tokenport.loading.conversion import builders
from tokenport.loading.conversion.builders import MARKER, build_metaspace, build_split
from tokenport.loading.conversion.charsmap import build_normalizers
from tokenport.loading.conversion.merges import check_ties, recover_merges

_SPANS_WORDS = re.compile(f"[^{MARKER}]{MARKER}")


class PieceType(IntEnum):
    """The values are the same in both formats."""

    NORMAL, UNKNOWN, CONTROL, USER_DEFINED, UNUSED, BYTE = range(1, 7)


_MATCHABLE_TYPES = PieceType.NORMAL, PieceType.USER_DEFINED  # The types that text can encode to.


class ScoredPiece(NamedTuple):
    text: str
    score: float = 0.0
    type: int = PieceType.CONTROL


class PieceList(list[ScoredPiece]):
    """A vocabulary, indexed by token id."""

    def __init__(self, pieces: list[ScoredPiece]) -> None:
        super().__init__(pieces)
        self.ids = {piece.text: token_id for token_id, piece in enumerate(pieces)}
        if len(self.ids) < len(pieces) or "" in self.ids:
            raise LoadError("a token is empty, or is listed twice")
        if not all(isfinite(piece.score) for piece in pieces):
            raise LoadError("a token's score is not finite")
        self._unk_token = next(iter(self.get_texts(PieceType.UNKNOWN)), "")

    def get_texts(self, *types: PieceType) -> list[str]:
        return [piece.text for piece in self if piece.type in types]

    def build_bpe(self, ids: dict[str, int]) -> Config:
        mergeable_types = PieceType.NORMAL, PieceType.UNUSED
        ranks = {piece.text: -piece.score for piece in self if piece.type in mergeable_types}
        check_ties(merges := recover_merges(ranks), ranks)
        options = {"unk_token": self._unk_token or None, "fuse_unk": True}
        return builders.build_bpe(ids, merges, **options, byte_fallback="<0x80>" in self.ids)

    def build_unigram(self) -> Config:
        """The reference matches any piece in text, so those that must not match score lowest."""
        min_score = min(piece.score for piece in self if piece.type == PieceType.NORMAL)
        penalty = min(min_score, -1.0) * (1 + max(map(len, self.ids)))
        vocabulary = [(p.text, p.score if p.type in _MATCHABLE_TYPES else penalty) for p in self]
        model = {"type": "Unigram", "vocab": vocabulary, "unk_id": self.ids.get(self._unk_token)}
        return model | {"byte_fallback": "<0x80>" in self.ids}

    def build_steps(
        self, charsmap: bytes, collapses_spaces: bool, scheme: str, is_unigram: bool
    ) -> tuple[list[Config], list[Config]]:
        """Returns the normalizers and the pre-tokenizers.

        `collapses_spaces` strips spaces from both ends and replaces each run of them by one.
        `scheme` is a Metaspace `prepend_scheme`: "never", "first" or "always".
        """
        normalizers = build_normalizers(charsmap)
        spans_words = any(map(_SPANS_WORDS.search, self.get_texts(*_MATCHABLE_TYPES)))
        splits = self._build_unmatchable_splits() if is_unigram else []
        if collapses_spaces and scheme == "always" and not spans_words:
            steps = [build_split(" +", "Removed"), build_metaspace(MARKER, "always")]
            return normalizers, steps + splits
        if is_unigram and not spans_words:
            splits.insert(0, build_split(f"{MARKER}+", "MergedWithNext"))
        if collapses_spaces:
            ends = r" \z" if scheme != "never" else r"\A | \z"
            normalizers.append(builders.build_replace(" {2,}", " ", "Regex"))
            normalizers.append(builders.build_replace(ends, "", "Regex"))
            return normalizers, [build_metaspace(MARKER, scheme), *splits]
        normalizers += [builders.PREPEND_MARKER] * (scheme == "always") + [builders.REPLACE_SPACES]
        # Metaspace prepends only if the text does not start with its marker, and no space is left.
        steps = [build_metaspace(" ", "first"), build_metaspace(MARKER, "never")]
        return normalizers, steps + splits if scheme == "first" else splits

    def _build_unmatchable_splits(self) -> list[Config]:
        """Splits text inside each piece that must not match, if it has an unknown character.

        No score is lower than that of an unknown character, such as T5's `<` in `</s>`.
        """
        texts = self.get_texts(*_MATCHABLE_TYPES)
        alphabet, joined_texts = {text for text in texts if len(text) == 1}, "\0".join(texts)

        @cache
        def can_split(pair: tuple[str, str]) -> bool:
            # A split between two unknown characters would turn one unknown token into two.
            return not alphabet.isdisjoint(pair) and "".join(pair) not in joined_texts

        unmatchable = (text for text in self.ids.keys() - texts if not alphabet.issuperset(text))
        pairs = filter(None, {next(filter(can_split, pairwise(t)), None) for t in unmatchable})
        patterns = sorted(rf"\x{{{ord(left):X}}}(?=\x{{{ord(right):X}}})" for left, right in pairs)
        return [build_split("|".join(patterns), "MergedWithPrevious")] if patterns else []
