"""Compiles a pattern to the DFA of `kernels.patterns`, with a backtracking engine's priorities.

The pattern first becomes an NFA. A DFA state is the list of active NFA nodes, by priority. When one
of them accepts, those of lower priority are dropped.
"""

from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np

from tokenport.compiler.arrays import CODE_POINT_COUNT, Mask, UnsupportedError
from tokenport.compiler.boundaries.rules import refine_classes
from tokenport.compiler.patterns import syntax
from tokenport.compiler.patterns.syntax import Alternation, CharSet, Concatenation, Lookahead, Node
from tokenport.jit import I32

END, DEAD, START = 0, 0, 1
_MAX_STATE_COUNT, _MAX_NFA_NODE_COUNT, _MAX_CLASS_COUNT = 2000, 2000, 250
_State = tuple[int, ...]


@dataclass(frozen=True)
class Automaton:
    classes: I32
    """Each code point's class. The class END, for the end of the text, has no code point."""
    transitions: I32
    """By state and class: the next state."""
    accepts: Mask
    """By state and class: whether a match ends before a character of that class."""

    def pack_table(self) -> I32:
        row_starts = self.transitions * self.transitions.shape[1]
        return np.array((row_starts << 1) | self.accepts, np.int32).ravel()

    def find_stops(self) -> Mask:
        """By state and class: whether the match attempt ends there as at the end of the text."""
        return np.asarray((self.transitions == DEAD) & (self.accepts == self.accepts[:, [END]]))

    def find_uncrossed_pairs(self) -> Mask:
        """By two classes: whether every match attempt stops between them."""
        stops = self.find_stops()
        return np.array([stops[np.unique(states)].all(axis=0) for states in self.transitions.T])

    # By class: whether a character can be in a match, start one, or be outside all matches.
    def may_be_inside(self) -> Mask:
        return np.asarray((self.transitions != DEAD).any(axis=0))

    def may_begin(self) -> Mask:
        return np.asarray(self.transitions[START] != DEAD)

    def may_be_unmatched(self) -> Mask:
        return np.asarray(~self.accepts[self.transitions[START]].all(axis=1))

    def find_word_classes(self) -> tuple[Mask, Mask]:
        """Sets of classes `first` and `rest`, such that every text `[first][rest]*` is one match.

        `rest` grows from the letter `a`, and is a subset of `first`. Both may be empty.
        """

        def is_full_match(firsts: list[int], rest: list[int]) -> bool:
            states = set(self.transitions[START, firsts].tolist())
            while new_states := set(self.transitions[np.ix_(list(states), rest)].flat) - states:
                states |= new_states
            return bool(self.accepts[list(states), END].all())

        classes, rest = np.arange(self.transitions.shape[1]), [int(self.classes[ord("a")])]
        if not is_full_match(rest, rest):
            return classes < 0, classes < 0
        for other in classes[1:].tolist():
            if is_full_match([*rest, other], [*rest, other]):
                rest.append(other)
        firsts = [is_full_match([first], rest) for first in classes.tolist()]
        return np.array(firsts), np.isin(classes, rest)


class _NfaNode(NamedTuple):
    action: Literal["consume", "peek", "fork", "accept"]
    targets: list[int]
    chars: CharSet | None = None
    at_end: bool = False  # Whether a "peek" also succeeds at the end of the text.


def build_automaton(pattern: Node) -> Automaton:
    if syntax.can_be_empty(pattern):
        raise UnsupportedError("a pattern that can match the empty text")
    nfa, start = _build_nfa(pattern)
    classes = np.zeros(CODE_POINT_COUNT, np.int32)
    for chars in dict.fromkeys(node.chars for node in nfa if node.chars):
        classes = refine_classes(classes, chars.mask)[0]
    classes += 1
    if (class_count := int(classes.max()) + 1) > _MAX_CLASS_COUNT:
        raise UnsupportedError(f"a pattern with over {_MAX_CLASS_COUNT} classes of characters")
    examples = np.zeros(class_count, np.int64)
    examples[classes] = np.arange(CODE_POINT_COUNT)
    # By class, from END on: the indexes of the nodes that it matches.
    matching = [{index for index, node in enumerate(nfa) if node.at_end}]
    for code in examples[1:]:
        matching.append({i for i, node in enumerate(nfa) if node.chars and node.chars.mask[code]})

    states: list[_State] = [(), (start,)]
    state_indexes, entries = {state: index for index, state in enumerate(states)}, []
    for state in states:  # The loop appends the states that it reaches.
        for matching_nodes in matching:
            next_state, accepts = _advance_state(nfa, state, matching_nodes)
            if state_indexes.setdefault(next_state, len(states)) == len(states):
                states.append(next_state)
            entries.append((state_indexes[next_state], accepts))
        if len(states) > _MAX_STATE_COUNT:
            raise UnsupportedError(f"a pattern with over {_MAX_STATE_COUNT} DFA states")
    table = np.array(entries, np.int32).reshape(len(states), class_count, 2)
    return Automaton(classes, table[..., 0].copy(), table[..., 1].astype(bool))


def _build_nfa(pattern: Node) -> tuple[list[_NfaNode], int]:
    """The NFA's nodes, and the index of its start."""
    nfa = [_NfaNode("accept", [])]

    def add_node(node: _NfaNode) -> int:
        if len(nfa) > _MAX_NFA_NODE_COUNT:
            raise UnsupportedError(f"a pattern with over {_MAX_NFA_NODE_COUNT} NFA nodes")
        nfa.append(node)
        return len(nfa) - 1

    def add_pattern(node: Node, target: int) -> int:
        """Adds nodes that match `node` and continue at `target`. Returns the first one's index."""
        start = target
        match node:
            case CharSet():
                return add_node(_NfaNode("consume", [target], node))
            case Lookahead(chars, at_end):
                return add_node(_NfaNode("peek", [target], chars, at_end))
            case Alternation(options):
                return add_node(_NfaNode("fork", [add_pattern(item, target) for item in options]))
            case Concatenation(parts):
                for part in reversed(parts):
                    start = add_pattern(part, start)
            case syntax.Repeat(body, min_count, max_count, lazy):
                for _ in range(1 if max_count is None else max_count - min_count):
                    fork = add_node(_NfaNode("fork", []))
                    body_start = add_pattern(body, fork if max_count is None else start)
                    nfa[fork].targets.extend((target, body_start) if lazy else (body_start, target))
                    start = fork
                for _ in range(min_count):
                    start = add_pattern(body, start)
        return start

    return nfa, add_pattern(pattern, 0)


def _advance_state(nfa: list[_NfaNode], state: _State, matching: set[int]) -> tuple[_State, bool]:
    """The state after a class that the nodes in `matching` match, and whether `state` accepts."""
    next_state: dict[int, None] = {}
    visited, stack = set(), list(reversed(state))
    while stack:
        if (index := stack.pop()) in visited:
            continue
        visited.add(index)
        action, targets, _, _ = nfa[index]
        if action == "accept":
            return tuple(next_state), True
        if action == "fork" or (action == "peek" and index in matching):
            stack.extend(reversed(targets))
        elif index in matching:
            next_state[targets[0]] = None
    return tuple(next_state), False
