"""Proves two kinds of boundary that depend on three characters.

Without them, each combination of a word with an indent, or with the brackets before it, would be a
separate segment, and source code would often miss the memo.
"""

from collections.abc import Sequence

import numpy as np

from tokenport.compiler.arrays import Mask, build_mask
from tokenport.compiler.boundaries.rules import BoundaryRule, compute_lead_bytes
from tokenport.compiler.patterns.automaton import DEAD, END, Automaton
from tokenport.compiler.stage import CompiledStage
from tokenport.jit import U8
from tokenport.kernels.boundaries import BOUNDARY_BEFORE, TRIPLE_END, TRIPLE_START
from tokenport.kernels.tables import ADDED_TOKENS, NORMAL_FORM, SPLIT

_ASCII = 0x80
_VISIBLE = ~build_mask([*range(0x21), 0x7F])


def compute_trigram_flags(stages: Sequence[CompiledStage], rule: BoundaryRule) -> U8:
    """The flags for each byte pair that add to `rule`, which has the two-character boundaries."""
    flags, leads = np.zeros((256, 256), np.uint8), compute_lead_bytes()
    for space in " \t\n":
        flags[ord(space), leads] = BOUNDARY_BEFORE
        flags[ord(space), leads[~_find_word_starts(stages, rule, space)]] = 0
    if stages and not rule.needs_left and (pattern := stages[-1].isolated_pattern):
        starts, ends = _find_triples(stages[:-1], pattern)
        ends &= ~rule.to_table(_ASCII) & _VISIBLE[:_ASCII, None]
        flags[np.nonzero(ends)] |= TRIPLE_END
        flags[np.nonzero(starts & ends.any(axis=1))] |= TRIPLE_START
    return flags


def _find_word_starts(stages: Sequence[CompiledStage], rule: BoundaryRule, space: str) -> Mask:
    """The characters `c` for which a segment can start at `space + c`, in any text.

    Patterns such as GPT-2's use lookahead to attach the last whitespace of a run to the next word.
    """
    if rule.get_safe_predecessors(space).all():
        return _VISIBLE
    empty, spaces, code = build_mask([]), build_mask([ord(space)]), ord(space)
    if rule.needs_left or not stages or (pattern := stages[-1].isolated_pattern) is None:
        return empty
    # Every match that reaches `space + c` must end before them, as it would at the end of a text.
    states, column, accepts = np.unique(pattern.transitions), pattern.classes[code], pattern.accepts
    if pattern.may_be_unmatched()[column] or any(accepts[states, column] != accepts[states, END]):
        return empty
    next_states = pattern.transitions[states, column]
    is_rejected = (pattern.transitions[next_states] == DEAD) & ~accepts[next_states]
    starts: Mask = is_rejected.all(axis=0)[pattern.classes]
    # Every previous stage must keep `space` next to its word, and not act across it.
    for stage in reversed(stages[:-1]):
        if stage.stage_type == SPLIT:
            pattern = stage.isolated_pattern
            if pattern is None or pattern.may_be_inside()[pattern.classes[code]]:
                return empty
        if stage.triggers is None or stage.triggers[code]:
            return empty
        before_space = stage.derive_input_rule(BoundaryRule.from_masks(None, spaces))
        if not before_space.get_safe_predecessors(space).all():
            return empty
        after_space = stage.derive_input_rule(BoundaryRule.from_masks(spaces, starts))
        starts = after_space.get_safe_successors(space)
        if stage.stage_type in (ADDED_TOKENS, SPLIT):
            starts &= ~stage.triggers
    return starts & _VISIBLE


def _find_triples(stages: Sequence[CompiledStage], pattern: Automaton) -> tuple[Mask, Mask]:
    """The ASCII pairs that are always in one match, and those that are a boundary after one.

    `stages` precede `pattern`. Llama 3's pattern makes one pre-token of `(name`, but two of
    `("name`, where no match starts at the quote.
    """
    classes, class_count = pattern.classes, pattern.transitions.shape[1]
    starts, ends = np.zeros((class_count,) * 2, bool), np.ones((class_count,) * 2, bool)
    always_accepts, stops = np.asarray(pattern.accepts.all(axis=1)), pattern.find_stops()
    for first in np.flatnonzero(~pattern.may_be_unmatched()):
        states = np.unique(pattern.transitions[:, first])
        next_states = pattern.transitions[states]
        starts[first] = (~pattern.accepts[states] | always_accepts[next_states]).all(axis=0)
        ends &= stops[next_states].all(axis=0) | ~starts[first, :, None]
    rule = BoundaryRule(classes, classes, ends)
    starts = BoundaryRule(classes, classes, starts).to_table(_ASCII)
    # Every stage must leave the first pair unchanged, and in one pre-token.
    for stage in reversed(stages):
        rule = stage.derive_input_rule(rule)
        if stage.final_chars is not None:
            starts[stage.final_chars[:_ASCII]] = False
        elif split := stage.isolated_pattern:
            is_matched = split.may_be_inside()[split.classes[:_ASCII]]
            starts[is_matched] = starts[:, is_matched] = False
        elif stage.stage_type != NORMAL_FORM:  # Normal forms do not change ASCII before ASCII.
            starts[:] = False
    return starts, rule.to_table(_ASCII)
