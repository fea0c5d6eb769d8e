"""Builds automata that read a `MissBatch` once, without lookahead, and mark each character."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np

from tokenport.compiler.patterns.automaton import DEAD, END, START, Automaton
from tokenport.jit import I32, I64, U8
from tokenport.kernels import batched
from tokenport.kernels.batched import ALIVE, CLASS_SHIFT, NEEDS_FALLBACK

FALLBACK_CLASS = -1
_STARTS = batched.STARTS_PRE_TOKEN | batched.STARTS_RUN  # Each segment's first character has these.
_MAX_TRANSITIONS, _MAX_CLASSES = 1 << 16, 1 << (63 - CLASS_SHIFT)


class Transducer(NamedTuple):
    classes: I64  # for each character, shifted by CLASS_SHIFT
    transitions: I32
    marks: U8


def build_transducer[State: Hashable](
    start: State, properties: Sequence[Any], advance: Callable[..., tuple[State, int]]
) -> Transducer | None:
    """Tabulates `advance(state, *char_properties)`, which returns the next state and the marks.

    Each of `properties` is an array of small integers by character. The separator's are all 0, and
    must lead to `start`. Returns None if the tables would be too large for a CPU cache.
    """
    columns = np.array(properties, np.int64)
    columns[:, batched.SEPARATOR_CHAR] = 0
    joint = np.ravel_multi_index(tuple(columns + 1), tuple(columns.max(axis=1) + 2))
    _, examples, classes = np.unique(joint, return_index=True, return_inverse=True)
    states, state_indexes, rows, marks = [start], {start: 0}, [], []
    for state in states:  # The list grows as states are found.
        for class_properties in columns[:, examples].T.tolist():
            next_state, char_marks = advance(state, *class_properties)
            if state_indexes.setdefault(next_state, len(states)) == len(states):
                states.append(next_state)
            rows.append(state_indexes[next_state] * len(examples))
            marks.append(char_marks)
        if len(rows) > _MAX_TRANSITIONS or len(examples) > _MAX_CLASSES:
            return None
    return Transducer(classes << CLASS_SHIFT, np.array(rows, np.int32), np.array(marks, np.uint8))


class _SplitState(NamedTuple):
    state: int = DEAD  # the pattern's; DEAD at a segment's start
    backup: int = DEAD  # the state of a new match from the last character, if one could end there
    mark_order: int = 0


def compile_streaming_split(pattern: Automaton, classes: I64, orders: I64) -> Transducer | None:
    """Marks pre-token starts. A match may backtrack by one ASCII character.

    Longer backtracking, a gap between matches, and combining marks out of order are fallbacks.
    """
    transitions, accepts = pattern.transitions.tolist(), pattern.accepts.tolist()

    def advance(current: _SplitState, column: int, order: int, is_ascii: int) -> tuple[Any, int]:
        if column == FALLBACK_CLASS:
            return _SplitState(), ALIVE | _STARTS | NEEDS_FALLBACK
        state, marks = current.state, ALIVE | (batched.IS_SEPARATOR * (column == END))
        marks |= NEEDS_FALLBACK * (0 < order <= current.mark_order)
        if current.backup and transitions[state][column] == DEAD and not accepts[state][column]:
            state, marks = current.backup, marks | batched.PREVIOUS_STARTS_PRE_TOKEN
        next_state, restart = transitions[state][column], transitions[START][column]
        if next_state != DEAD:
            may_backtrack = is_ascii and accepts[state][column] and not all(accepts[next_state])
            return _SplitState(next_state, restart if may_backtrack else DEAD, order), marks
        if (state != DEAD and not accepts[state][column]) or (restart == DEAD and column != END):
            marks |= NEEDS_FALLBACK
        return _SplitState(restart, DEAD, order), marks | _STARTS

    is_ascii = np.arange(len(classes)) < 0x80
    return build_transducer(_SplitState(), [classes, orders, is_ascii], advance)
