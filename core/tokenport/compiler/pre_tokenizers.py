"""Compiles the `pre_tokenizer` of a `tokenizer.json`. Every split becomes a pattern."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from itertools import product
from typing import Any

import numpy as np

from tokenport.compiler import unicode_tables
from tokenport.compiler.arrays import Mask, UnsupportedError, build_char_map
from tokenport.compiler.boundaries.rules import BoundaryRule
from tokenport.compiler.normalizers import compile_byte_level, compile_map, compile_prefix
from tokenport.compiler.patterns import syntax
from tokenport.compiler.patterns.automaton import build_automaton
from tokenport.compiler.patterns.syntax import CharSet, Node
from tokenport.compiler.stage import CompiledStage
from tokenport.kernels.normalizers.rewrites import IF_ABSENT, IF_ABSENT_AT_ORIGIN
from tokenport.kernels.patterns import DROP_SHIFT, GROUPS_OF_THREE, JOIN_SHIFT
from tokenport.kernels.tables import SPLIT

_GPT2_PATTERN = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
# Cohere's split. It groups a number's digits from the right, which no left-to-right DFA can do.
_THOUSANDS_PATTERN = {"Regex": r"\d{1,3}(?=(?:\d{3})*\b)"}
_THOUSANDS_SPLIT = {"pattern": _THOUSANDS_PATTERN, "behavior": "Isolated", "invert": False}
_GAP, _MATCH = 0, 1
# By `behavior`: the adjacent spans that become one pre-token. Isolated and Removed have none.
_JOINED_SPANS = {
    "Contiguous": [(_GAP, _GAP), (_MATCH, _MATCH)],
    "MergedWithPrevious": [(_GAP, _MATCH)],
    "MergedWithNext": [(_MATCH, _GAP)],
}


def compile_pre_tokenizer(config: Mapping[str, Any], feeds_bytes: bool) -> Iterator[CompiledStage]:
    """With `feeds_bytes`, a byte-level model comes next, so ByteLevel need not map the bytes."""
    match config["type"]:
        case "BertPreTokenizer":
            punctuation = unicode_tables.find_punctuation()
            yield _compile_word_split(punctuation, CharSet(punctuation))
        case "Whitespace":
            word_chars = unicode_tables.find_word_chars()
            yield _compile_word_split(word_chars, syntax.Repeat(CharSet(word_chars), 1, None))
        case "WhitespaceSplit":
            yield _compile_word_split(unicode_tables.find_whitespace())
        case "Punctuation":
            yield _compile_split(CharSet(unicode_tables.find_punctuation()), config["behavior"])
        case "Digits":
            behavior = "Isolated" if config["individual_digits"] else "Contiguous"
            yield _compile_split(CharSet(unicode_tables.find_digits()), behavior)
        case "CharDelimiterSplit":
            yield _compile_split(syntax.build_literal(config["delimiter"]), "Removed")
        case "Split" if config.items() >= _THOUSANDS_SPLIT.items():
            stage = _compile_split(syntax.parse_pattern(r"\d+(?!\w)"), "Isolated")
            yield replace(stage, mode=stage.mode | GROUPS_OF_THREE, isolated_pattern=None)
        case "Split":
            pattern = syntax.read_pattern(config["pattern"])
            yield _compile_split(pattern, config["behavior"], config["invert"])
        case "Metaspace":
            marker, scheme = config["replacement"], config["prepend_scheme"]
            yield compile_map({ord(" "): marker})
            if scheme != "never":
                mode = IF_ABSENT if scheme == "always" else IF_ABSENT_AT_ORIGIN
                yield compile_prefix(marker, mode)
            if config["split"]:
                yield _compile_split(syntax.build_literal(marker), "MergedWithNext")
        case "ByteLevel":
            if config["add_prefix_space"]:
                yield compile_prefix(" ", IF_ABSENT)
            if config["use_regex"]:
                yield _compile_split(syntax.parse_pattern(_GPT2_PATTERN), "Isolated")
            if not feeds_bytes:
                yield compile_byte_level()
        case other:
            raise UnsupportedError(f"the pre-tokenizer {other}")


def _compile_word_split(excluded: Mask, *patterns: Node) -> CompiledStage:
    """Keeps the matches of `patterns`, and runs without whitespace or `excluded` characters."""
    run = syntax.Repeat(CharSet(~excluded & ~unicode_tables.find_whitespace()), 1, None)
    return _compile_split(syntax.Alternation((*patterns, run)), "Removed", invert=True)


def _compile_split(pattern: Node, behavior: str, invert: bool = False) -> CompiledStage:
    automaton = build_automaton(pattern)
    classes, class_count = automaton.classes, automaton.transitions.shape[1]
    joined = {(left ^ invert, right ^ invert) for left, right in _JOINED_SPANS.get(behavior, ())}
    joined.add((_GAP, _GAP))  # The kernel may find one gap as several spans.
    dropped = _MATCH ^ invert if behavior == "Removed" else None
    mode = sum(1 << (JOIN_SHIFT + 2 * left + right) for left, right in joined)
    mode |= 0 if dropped is None else 1 << (DROP_SHIFT + dropped)

    def derive_rule(rule: BoundaryRule) -> BoundaryRule:
        lefts = automaton.may_be_unmatched(), automaton.may_be_inside()
        rights = automaton.may_be_unmatched(), automaton.may_begin()
        independent = automaton.find_uncrossed_pairs()
        if dropped is not None and rule.needs_left:
            independent &= ~lefts[dropped][:, None]
        # Where a pre-token always ends, `rule` does not matter. Elsewhere it must hold too.
        always_ends = np.ones_like(independent)
        for left, right in product((_GAP, _MATCH), repeat=2):
            if (left, right) in joined and left != dropped:
                always_ends &= ~np.outer(lefts[left], rights[right])
        rule = BoundaryRule(classes, classes, always_ends) | rule
        return BoundaryRule(classes, classes, independent) & rule

    first, rest = (mask[classes] for mask in automaton.find_word_classes())
    triggers = None if dropped == _GAP else automaton.may_begin()[classes]
    chars, table = build_char_map(classes), automaton.pack_table()
    isolated = automaton if behavior == "Isolated" else None
    word_chars = (first, rest) if rest.any() and dropped != _MATCH else None
    stage = CompiledStage(SPLIT, triggers, derive_rule, mode, chars, table, class_count)
    return replace(stage, isolated_pattern=isolated, word_chars=word_chars)
