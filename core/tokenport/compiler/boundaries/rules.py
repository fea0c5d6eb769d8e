"""Boundary rules: for any two characters, whether splitting between them is safe in every text.

A rule starts as what the model allows. Each stage, last to first, turns a rule about its output
into one about its input, so the first stage yields a rule about raw text.
"""

from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from tokenport.compiler.arrays import CODE_POINT_COUNT, Mask, UnsupportedError, build_char_map
from tokenport.jit import I32, I64, U8
from tokenport.kernels.boundaries import BOUNDARY, COLUMN_SHIFT, NEEDS_CHAR_CHECK

# What may be next to a boundary after a rewrite: a set of code points, or one of these sentinels.
Outcome = frozenset[int]
ANYTHING: Outcome = frozenset({-1})
UNSAFE: Outcome = frozenset({-2})


@dataclass(frozen=True)
class BoundaryRule:
    rows: I32  # each code point's row of `safe`, when it precedes the boundary
    columns: I32  # and its column, when it follows
    safe: Mask
    needs_left: bool = False  # a stage treats a start specially: the left side must stay non-empty

    @classmethod
    def from_constant(cls, safe: bool) -> Self:
        classes = np.zeros(CODE_POINT_COUNT, np.int32)
        return cls(classes, classes, np.array([[safe]]))

    @classmethod
    def from_masks(cls, before: Mask | None, after: Mask | None) -> Self:
        """True between a character in `before` and one in `after`. None means all characters."""
        ones = np.ones(CODE_POINT_COUNT, np.int32)
        rows, columns = (ones if mask is None else ones * mask for mask in (before, after))
        return cls(rows, columns, np.array([[False, False], [False, True]]))

    @classmethod
    def from_pairs(cls, pairs: Collection[tuple[int, int]]) -> Self:
        """True for `pairs`, with false positives: rare characters share one class."""
        counts = Counter(code for pair in pairs for code in pair if code >= 128)
        common = [*range(128), *(code for code, _ in counts.most_common(64))]
        before, after = np.array(list(pairs), np.int64).reshape(-1, 2).T
        rows, columns = np.zeros((2, CODE_POINT_COUNT), np.int32)
        rows[before] = columns[after] = 1
        rows[common] = columns[common] = 2 + np.arange(len(common))
        table = np.zeros((len(common) + 2, len(common) + 2), bool)
        table[rows[before], columns[after]] = True
        return cls(rows, columns, table)

    def get_safe_predecessors(self, char: str) -> Mask:
        return self.safe[:, self.columns[ord(char)]].take(self.rows)

    def get_safe_successors(self, char: str) -> Mask:
        return self.safe[self.rows[ord(char)], :].take(self.columns)

    def to_table(self, count: int) -> Mask:
        """The rule for the first `count` code points, as a table."""
        return self.safe[np.ix_(self.rows[:count], self.columns[:count])]

    def __invert__(self) -> Self:
        return replace(self, safe=~self.safe)

    def __or__(self, other: Self) -> Self:
        return ~(~self & ~other)

    def __and__(self, other: Self) -> Self:
        rows, left_rows, right_rows = refine_classes(self.rows, other.rows)
        columns, left_columns, right_columns = refine_classes(self.columns, other.columns)
        left = self.safe[np.ix_(left_rows, left_columns)]
        safe = left & other.safe[np.ix_(right_rows, right_columns)]
        return type(self)(rows, columns, safe, self.needs_left or other.needs_left)._compact()

    def _compact(self) -> Self:
        safe, row_map = np.unique(self.safe, axis=0, return_inverse=True)
        safe, column_map = np.unique(safe, axis=1, return_inverse=True)
        rows = row_map.astype(np.int32).take(self.rows)
        columns = column_map.astype(np.int32).take(self.columns)
        return replace(self, rows=rows, columns=columns, safe=safe)

    def invert_rewrite(self, lasts: Mapping[int, Outcome], firsts: Mapping[int, Outcome]) -> Self:
        """The rule for a rewrite's input, given the last and first outputs of each character.

        Characters that are not listed are unchanged. An empty outcome is a deletion.
        """
        deleted = UNSAFE if self.needs_left else ANYTHING
        rows, safe = _add_classes(self.rows, self.safe, lasts, deleted)
        columns, safe = _add_classes(self.columns, safe.T, firsts, ANYTHING)
        return replace(self, rows=rows, columns=columns, safe=safe.T)._compact()

    def build_char_tables(self) -> tuple[I32, U8]:
        """`BoundaryTables.classes` and `BoundaryTables.safe`."""
        height, width = self.safe.shape
        if (height * width) >> COLUMN_SHIFT or width >> (31 - COLUMN_SHIFT):
            raise UnsupportedError(f"a boundary table of {height} by {width} character classes")
        classes = build_char_map((self.rows * width) | (self.columns << COLUMN_SHIFT))
        return classes, self.safe.astype(np.uint8).ravel()

    def build_byte_pair_table(self, trigram_flags: U8) -> U8:
        """`BoundaryTables.byte_pairs`, by one character's last byte and the next one's first."""
        codes, leads = np.arange(CODE_POINT_COUNT), compute_lead_bytes()
        rows, columns = (np.zeros((256, size)) for size in self.safe.shape)
        rows[np.where(codes < 0x80, codes, 0x80 | (codes & 0x3F)), self.rows] = 1
        columns[leads, self.columns] = 1
        any_safe, any_unsafe = (rows @ table @ columns.T > 0 for table in (self.safe, ~self.safe))
        flags = np.where(any_safe, np.where(any_unsafe, NEEDS_CHAR_CHECK, BOUNDARY), 0)
        sides = list(zip((self.rows, self.columns), self.safe.shape, strict=True))
        # In an alphabet such as Greek, checking every letter costs more than its boundaries save.
        for lead in range(0xC2, 0xF0):
            block = slice(*np.searchsorted(leads, [lead, lead + 1]))
            pairs = np.outer(*(np.bincount(side[block], minlength=size) for side, size in sides))
            if np.average(self.safe, weights=pairs) < (0.5 if lead < 0xE0 else 0.05):
                flags[0x80:, lead] &= BOUNDARY
        return np.array((flags | trigram_flags).T.ravel(), np.uint8)


def compute_lead_bytes() -> I64:
    """Each code point's first byte in UTF-8."""
    ascii_codes, two, three, four = np.split(np.arange(CODE_POINT_COUNT), [0x80, 0x800, 0x10000])
    return np.concatenate([ascii_codes, 0xC0 | two >> 6, 0xE0 | three >> 12, 0xF0 | four >> 18])


def refine_classes(first: Any, second: Any) -> tuple[I32, Any, Any]:
    """The common refinement of two partitions, and each new class's class in both of them."""
    width = int(second.max()) + 1
    joint = first * width + second
    present = np.zeros(int(joint.max()) + 1, bool)
    # Classes occur in long runs, so only the start of each run is recorded.
    present[joint[0]] = present[joint[1:][joint[1:] != joint[:-1]]] = True
    classes: I32 = (np.cumsum(present) - 1).astype(np.int32).take(joint)
    return classes, *np.divmod(np.flatnonzero(present), width)


def _add_classes(
    classes: I32, safe: Mask, outcomes: Mapping[int, Outcome], deleted: Outcome
) -> tuple[I32, Mask]:
    """Adds a row for each set of outcomes. It is safe only where all of those outcomes are."""
    added = {ANYTHING: safe.all(axis=0), UNSAFE: np.zeros(safe.shape[1], bool)}
    groups = {ANYTHING: ANYTHING, UNSAFE: UNSAFE, frozenset(): deleted}
    for outcome in set(outcomes.values()) - groups.keys():
        group = groups[outcome] = frozenset(classes[list(outcome)].tolist())
        if group not in added:
            added[group] = safe[list(group)].all(axis=0)
    row_indexes = {group: index for index, group in enumerate(added, len(safe))}
    result = classes.copy()
    result[list(outcomes)] = [row_indexes[groups[outcome]] for outcome in outcomes.values()]
    return result, np.vstack([safe, *added.values()])
