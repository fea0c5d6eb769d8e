"""Folds BERT's normalizer and pre-tokenizer into one table entry for each character.

The batched kernel takes segments of one word, optionally after whitespace.
"""

from collections.abc import Callable, Sequence

import numpy as np

from tokenport.compiler.batched.chars import BMP_CHAR_COUNT, CharMapping
from tokenport.compiler.batched.streaming import FALLBACK_CLASS, build_transducer
from tokenport.compiler.stage import CompiledStage
from tokenport.compiler.unicode_tables import find_punctuation, find_whitespace
from tokenport.kernels import batched
from tokenport.kernels.batched import IS_DROPPED, NEEDS_FALLBACK, BatchedWordTables
from tokenport.kernels.tables import ADDED_TOKENS, NORMAL_FORM

_SEPARATOR, _WHITESPACE, _LETTER, _DELETED = range(4)


def _advance(previous: int, column: int) -> tuple[int, int]:
    """A state is the previous character's class."""
    is_in_word, gap_mark = previous >= _LETTER, batched.FOLLOWS_GAP * (previous == _DELETED)
    if column == _SEPARATOR:
        marks = batched.ALIVE | batched.IS_SEPARATOR | gap_mark
        return column, marks | (NEEDS_FALLBACK * (previous == _WHITESPACE))
    if column == _LETTER:
        return column, gap_mark if is_in_word else batched.STARTS_PRE_TOKEN
    is_dropped = column == (_DELETED if is_in_word else _WHITESPACE)
    return (column, IS_DROPPED) if is_dropped else (_LETTER, NEEDS_FALLBACK)


def compile_batched_wordpiece(
    stages: Sequence[CompiledStage], normalize: Callable[[str], str]
) -> BatchedWordTables:
    """`stages` are those of a BertNormalizer, which `normalize` applies, and a BertPreTokenizer."""
    text = "".join(map(chr, range(BMP_CHAR_COUNT))).encode(errors="replace").decode()
    outputs, mapping = list(map(normalize, text)), CharMapping()
    lengths = np.array(list(map(len, outputs)))
    codes = np.array([ord(output[:1] or "?") for output in outputs])
    for stage in stages:
        if stage.stage_type != ADDED_TOKENS:
            mapping.codes = codes
        elif mapping.codes is codes:  # A token that is matched after deletions is not in raw text.
            mapping.is_fallback |= lengths == 0
        if stage.stage_type in (ADDED_TOKENS, NORMAL_FORM):
            mapping.apply_stage(stage)
    is_fallback = mapping.is_fallback | (lengths > 1) | (mapping.mark_orders > 0)
    conditions = [lengths == 0, find_punctuation()[codes], find_whitespace()[codes]]
    classes = np.select(conditions, [_DELETED, FALLBACK_CLASS, _WHITESPACE], _LETTER)
    classes[is_fallback] = FALLBACK_CLASS
    automaton = build_transducer(_SEPARATOR, [classes], _advance)
    assert automaton  # It has four states and five classes.
    chars, token_filter = codes | automaton.classes, mapping.build_added_token_filter()
    return BatchedWordTables(chars, *automaton[1:], 0, token_filter)
