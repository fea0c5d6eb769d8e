"""Compiles the search for added tokens, which runs once before the normalizer and once after."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from itertools import pairwise
from typing import Any

import numpy as np

from tokenport.compiler import arrays, unicode_tables
from tokenport.compiler.arrays import Mask, UnsupportedError, build_mask
from tokenport.compiler.boundaries.rules import BoundaryRule
from tokenport.compiler.stage import CompiledStage
from tokenport.kernels import added_tokens
from tokenport.kernels.added_tokens import LSTRIP, RSTRIP, SINGLE_WORD, SPECIAL
from tokenport.kernels.tables import ADDED_TOKENS

_FLAGS = {"special": SPECIAL, "single_word": SINGLE_WORD, "lstrip": LSTRIP, "rstrip": RSTRIP}


def compile_added_tokens(
    tokens: Sequence[Mapping[str, Any]], normalize: Callable[[str], str]
) -> CompiledStage:
    """A stage that searches for `normalize(content)` of each of `tokens`."""
    texts = [normalize(token["content"]) for token in tokens]
    if not all(texts) or len(set(texts)) < len(texts):
        raise UnsupportedError("added tokens that are empty or equal once normalized")
    flags = [sum(bit for name, bit in _FLAGS.items() if token[name]) for token in tokens]

    def find_chars(index: int, flag: int | None = None) -> Mask:
        """The character at `index` of each token that has `flag`."""
        pairs = zip(texts, flags, strict=True)
        return build_mask(ord(text[index]) for text, bits in pairs if flag is None or bits & flag)

    used_flags = int(np.bitwise_or.reduce(flags))
    spaces = unicode_tables.find_whitespace() if used_flags & (LSTRIP | RSTRIP) else build_mask([])
    word_chars = unicode_tables.find_word_chars() if used_flags & SINGLE_WORD else build_mask([])
    if used_flags & RSTRIP and (find_chars(0) & spaces).any():  # Their matches would overlap.
        raise UnsupportedError("added tokens that strip whitespace and others that start with it")
    final_chars = find_chars(-1) | spaces if used_flags & RSTRIP else find_chars(-1)

    def derive_rule(rule: BoundaryRule) -> BoundaryRule:
        inner_pairs = {(ord(left), ord(right)) for text in texts for left, right in pairwise(text)}
        return derive_rule_outside_tokens(rule) & ~BoundaryRule.from_pairs(inner_pairs)

    def derive_rule_outside_tokens(rule: BoundaryRule) -> BoundaryRule:
        unsafe = BoundaryRule.from_constant(False)
        if used_flags & LSTRIP:
            unsafe |= BoundaryRule.from_masks(spaces, spaces | find_chars(0, LSTRIP))
        if used_flags & RSTRIP:
            unsafe |= BoundaryRule.from_masks(spaces | find_chars(-1, RSTRIP), spaces)
        if used_flags & SINGLE_WORD:
            unsafe |= BoundaryRule.from_masks(word_chars, find_chars(0, SINGLE_WORD))
            unsafe |= BoundaryRule.from_masks(find_chars(-1, SINGLE_WORD), word_chars)
        if rule.needs_left:  # Later stages treat the text after an added token as a start.
            unsafe |= BoundaryRule.from_masks(final_chars, None)
        return rule & ~unsafe

    chars = (find_chars(0) * added_tokens.STARTS_TOKEN) | (spaces * added_tokens.WHITESPACE)
    char_map = arrays.build_char_map(chars | (word_chars * added_tokens.WORD_CHAR))
    data = np.array([[token["id"] for token in tokens], flags], np.int32).T.ravel()
    trie = arrays.build_trie({text: index for index, text in enumerate(texts)})
    stage = CompiledStage(ADDED_TOKENS, find_chars(0), derive_rule, 0, char_map, data, table=trie)
    stage = replace(stage, derive_rule_outside_tokens=derive_rule_outside_tokens)
    return replace(stage, texts=texts, final_chars=final_chars)
