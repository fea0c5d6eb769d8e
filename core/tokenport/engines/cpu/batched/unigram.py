"""Unigram for a `MissBatch`: walks the trie from all positions at once, then runs Viterbi.

Sums and ties are those of `kernels.models.unigram`: tokens are tried in the order of their starts,
and a later one must score higher.
"""

import math

from tokenport.engines.cpu.batched import miss_batch
from tokenport.engines.cpu.batched.miss_batch import MissBatch
from tokenport.jit import inline_function
from tokenport.jit.intrinsics import bits_to_float, float_to_bits, prefetch, select_branchless
from tokenport.kernels import batched, lookups
from tokenport.kernels.batched import ALIVE, IS_UNKNOWN, NEEDS_FALLBACK
from tokenport.kernels.buffers import BUFFER_FULL
from tokenport.kernels.lookups import CODE_BITS, CODE_MASK, NOT_FOUND, ROOT, compute_child_slot
from tokenport.kernels.tables import ModelTables

# A lattice edge is a token id, above it the symbol where it starts, and above that where it stops.
_START_SHIFT, _STOP_SHIFT = CODE_BITS, 2 * CODE_BITS


@inline_function
def _pack_edge(token_id: int, start: int, stop: int) -> int:
    return token_id | (start << _START_SHIFT) | (stop << _STOP_SHIFT)


@inline_function
def _find_edges(model: ModelTables, batch: MissBatch, symbol_count: int) -> int:
    """Lists every token that occurs, shortest first. Returns their number, or BUFFER_FULL.

    One trie walk starts at each symbol, and all advance together. None passes a separator.
    An unknown character gets an edge whose id is the index of `unknown_score` in `scores`.
    """
    starts, slots, symbols, trie = batch.indexes, batch.best_pairs, batch.symbols, model.trie
    for start in range(symbol_count):
        starts[start], slots[start] = start, compute_child_slot(trie, ROOT, symbols[start])
        batch.edge_counts[start] = 0
    count = miss_batch.list_marked(batch, symbol_count, IS_UNKNOWN, batch.separators)
    for index in range(count):
        start = batch.separators[index]
        batch.edges[index] = _pack_edge(len(model.scores) - 2, start, start + 1)
        batch.edge_counts[start] = 1
    walk_count, length, symbols[symbol_count] = symbol_count, 0, 0
    while walk_count:
        if count + walk_count > len(batch.edges):
            return BUFFER_FULL
        active_count, length = 0, length + 1
        for walk in range(walk_count):
            start = starts[walk]
            node = lookups.read_child(trie, slots[walk], symbols[start + length - 1])
            is_token = (node & CODE_MASK) != NOT_FOUND
            batch.edges[count] = _pack_edge(node & CODE_MASK, start, start + length)
            batch.edge_counts[start] += is_token
            slot = slots[active_count] = compute_child_slot(trie, node, symbols[start + length])
            starts[active_count] = start
            prefetch(trie, slot)
            count, active_count = count + is_token, active_count + (node >> lookups.ROW_SHIFT != 0)
        walk_count = active_count
    return count


@inline_function
def _sort_edges(model: ModelTables, batch: MissBatch, symbol_count: int, edge_count: int) -> None:
    """A stable counting sort by start, into `sorted_edges`."""
    total, targets = 0, batch.edge_counts
    for start in range(symbol_count):
        targets[start], total = total, total + targets[start]
    for index in range(edge_count):
        edge = batch.edges[index]
        start = (edge >> _START_SHIFT) & CODE_MASK
        batch.sorted_edges[targets[start]] = edge
        targets[start] += 1
        prefetch(model.scores, edge & CODE_MASK)


@inline_function
def _find_path(model: ModelTables, batch: MissBatch, symbol_count: int, edge_count: int) -> None:
    scores, best_edges = batch.char_entries, batch.runs
    zero, minus_infinity = float_to_bits(0.0), float_to_bits(-math.inf)
    for index in range(symbol_count):  # Only separators and fallbacks keep these initial edges.
        is_start = (batch.marks[index] & batched.IS_SEPARATOR) != 0
        scores[index + 1] = select_branchless(is_start, zero, minus_infinity)
        best_edges[index + 1] = NOT_FOUND | (index << _START_SHIFT)
    for index in range(edge_count):
        edge = batch.sorted_edges[index]
        start, stop = (edge >> _START_SHIFT) & CODE_MASK, edge >> _STOP_SHIFT
        starts_word = (batch.marks[start] & batched.FOLLOWS_GAP) != 0
        score = bits_to_float(select_branchless(starts_word, zero, scores[start]))
        score += model.scores[edge & CODE_MASK]
        is_better = score > bits_to_float(scores[stop])
        scores[stop] = select_branchless(is_better, float_to_bits(score), scores[stop])
        best_edges[stop] = select_branchless(is_better, edge, best_edges[stop])
    index = symbol_count
    while index:
        edge = best_edges[index]
        index = (edge >> _START_SHIFT) & CODE_MASK
        token_id, unknown_mark = edge & CODE_MASK, batch.marks[index] & IS_UNKNOWN
        batch.symbols[index] = select_branchless(unknown_mark != 0, model.unknown_id, token_id)
        is_fused = (unknown_mark & batch.marks[max(index - 1, 0)]) != 0
        batch.marks[index] |= (ALIVE * (not is_fused)) | (
            NEEDS_FALLBACK * (token_id == model.unknown_id)
        )


@inline_function
def mark_best_path(model: ModelTables, batch: MissBatch, symbol_count: int) -> bool:
    """Marks each token's first symbol ALIVE, and replaces it by the id. False if out of space."""
    edge_count = _find_edges(model, batch, symbol_count)
    if edge_count != BUFFER_FULL:
        _sort_edges(model, batch, symbol_count, edge_count)
        _find_path(model, batch, symbol_count, edge_count)
    return edge_count != BUFFER_FULL
