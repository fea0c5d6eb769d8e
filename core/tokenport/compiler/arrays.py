"""Builds the tables that `kernels.lookups` reads."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from tokenport.jit import I32, I64
from tokenport.kernels import lookups
from tokenport.kernels.lookups import CODE_BITS, MAX_ROW, NOT_FOUND, PAGE_BITS

CODE_POINT_COUNT = 0x110000
Mask = NDArray[np.bool_]

EMPTY_I32: I32 = np.zeros(0, np.int32)
EMPTY_I64: I64 = np.zeros(0, np.int64)
_MIN_CANDIDATES, _MAX_WINDOW_LENGTH = 64, 64


class UnsupportedError(Exception):
    """The kernels cannot reproduce this tokenizer, so the reference library will serve it."""


def to_code_points(text: str) -> I32:
    return np.frombuffer(text.encode("utf-32-le", "surrogatepass"), np.int32)


def build_mask(codes: Iterable[int]) -> Mask:
    mask = np.zeros(CODE_POINT_COUNT, bool)
    mask[codes if isinstance(codes, np.ndarray) else np.fromiter(codes, np.int64)] = True
    return mask


def build_char_map(values: NDArray[Any]) -> I32:
    """A two-level table of `values`, which has an entry per code point. Equal pages are shared."""
    pages = values.astype(np.int32).reshape(-1, 1 << PAGE_BITS)
    differs = np.append(True, (pages[1:] != pages[:-1]).any(axis=1))
    distinct: dict[bytes, int] = {}
    page_ids = [distinct.setdefault(page.tobytes(), len(distinct)) for page in pages[differs]]
    page_indexes = np.array(page_ids)[np.cumsum(differs) - 1]
    index = (len(pages) + (page_indexes << PAGE_BITS)).astype(np.int32)
    return np.concatenate([index, np.frombuffer(b"".join(distinct), np.int32)])


def build_string_pool(strings: Iterable[str]) -> tuple[list[int], I32]:
    """The index of each string, never 0, and a pool of `length, code points...` records."""
    pointers, pool = [], [0]
    for string in strings:
        pointers.append(len(pool))
        pool += (len(string), *map(ord, string))
    return pointers, np.array(pool, np.int32)


def build_trie(entries: Mapping[str, int]) -> I64:
    """The trie is built level by level. Nodes are numbered in that order, from 0 for the root."""
    codes, lengths = to_code_points("".join(entries)), np.fromiter(map(len, entries), np.int64)
    starts, nodes = np.cumsum(lengths) - lengths, np.zeros(len(lengths), np.int64)
    levels: list[Any] = [EMPTY_I64]  # Each edge is its parent node and its code point.
    unfinished, depth, node_count = np.arange(len(lengths)), 0, 1
    while len(unfinished := unfinished[lengths[unfinished] > depth]):
        edges = (nodes[unfinished] << CODE_BITS) | codes[starts[unfinished] + depth]
        level, indexes = np.unique(edges, return_inverse=True)
        levels.append(level)
        nodes[unfinished] = node_count + indexes
        depth, node_count = depth + 1, node_count + len(level)
    parents, columns = np.divmod(np.concatenate(levels), 1 << CODE_BITS)
    rows = _interleave_rows(np.bincount(parents, minlength=node_count), columns)
    node_values, slots = np.full(node_count, NOT_FOUND), rows[parents] + columns
    node_values[nodes] = list(entries.values())
    table = np.full(slots.max(initial=0) + 2, lookups.NO_NODE)
    table[slots] = (rows[1:] << lookups.ROW_SHIFT) | (columns << CODE_BITS) | node_values[1:]
    return table


def _interleave_rows(sizes: I64, columns: I64) -> I64:
    """Distinct starts at which rows of `sizes`, concatenated in `columns`, share no slot.

    The first row starts at 1, and empty ones at 0. The others, largest first, take the first start
    that fits in a random window below `limit`. That grows whenever few windows have one.
    """
    # A candidate claims its slots, its start and its row. Each kind has a range in these arrays.
    start_base, row_base = 2 * MAX_ROW, 3 * MAX_ROW
    is_used, owners = (np.zeros(row_base + len(sizes), dtype) for dtype in (bool, np.int32))
    starts, firsts, random = np.zeros_like(sizes), sizes.cumsum() - sizes, np.random.default_rng(0)
    starts[0], is_used[1 + columns[: sizes[0]]], limit = 1, True, len(columns) * 5 // 4 + 128
    for size in np.setdiff1d(sizes[1:], 0)[::-1]:
        pending = 1 + np.flatnonzero(sizes[1:] == size)
        windows = sliding_window_view(is_used, window_length := min(size, _MAX_WINDOW_LENGTH))
        while len(pending := pending[starts[pending] == 0]):
            if limit > MAX_ROW:
                raise UnsupportedError(f"a trie of {limit} slots; the limit is {MAX_ROW}")
            # More candidates than `limit // size**2` would mostly collide with each other.
            rows = np.resize(pending, max(min(len(pending), limit // size**2), _MIN_CANDIDATES))
            row_columns = columns[firsts[rows, None] + np.arange(size)]
            candidates = random.integers(2, limit - window_length, len(rows))
            candidates += windows[candidates[:, None] + row_columns].any(axis=1).argmin(axis=1)
            slots = candidates[:, None] + row_columns
            claims = np.column_stack([slots, start_base + candidates, row_base + rows])
            free = np.flatnonzero(~is_used[claims].any(axis=1))
            owners[claims[free]] = free[:, None]
            assigned = free[(owners[claims[free]] == free[:, None]).all(axis=1)]
            is_used[claims[assigned]], starts[rows[assigned]] = True, candidates[assigned]
            limit += limit // 64 if _MIN_CANDIDATES * len(free) < len(rows) else 0
    return starts
