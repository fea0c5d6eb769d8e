"""Unigram: the Viterbi path with the highest total score. Sums and ties match the reference."""

import math
from typing import NamedTuple

from tokenport.jit import I64, inline_function, intrinsics
from tokenport.jit.intrinsics import bits_to_float, float_to_bits, select_branchless
from tokenport.jit.utf8 import encode_char, get_byte
from tokenport.kernels import lookups
from tokenport.kernels.buffers import BUFFER_FULL, Tokens, write_token
from tokenport.kernels.lookups import CODE_MASK, NO_NODE, NOT_FOUND, pack_pair, unpack_pair
from tokenport.kernels.tables import ModelTables


class _ScoreRing(NamedTuple):
    """At `position & mask`: the best score up to each position that a token can still reach."""

    scores: I64
    mask: int


@inline_function
def _relax_edge(
    ring: _ScoreRing, links: I64, start: int, stop: int, token_id: int, score: float
) -> None:
    """If `score` is the best so far for `stop`, packs `token_id` and `start` into `links[stop]`."""
    index = stop & ring.mask
    is_better = score > bits_to_float(ring.scores[index])
    ring.scores[index] = select_branchless(is_better, float_to_bits(score), ring.scores[index])
    links[stop] = select_branchless(is_better, pack_pair(token_id, start), links[stop])


@inline_function
def _find_best_path(model: ModelTables, chars: I64, ring: _ScoreRing, links: I64) -> None:
    """Sets `links[stop]` to the last token of the best path for `chars[:stop]`, and its start."""
    ring.scores[0] = float_to_bits(0.0)
    for index in range(1, len(ring.scores)):
        ring.scores[index] = float_to_bits(-math.inf)
    for start in range(len(chars)):
        score = bits_to_float(ring.scores[start & ring.mask])
        ring.scores[start & ring.mask] = float_to_bits(-math.inf)
        node = lookups.find_child(model.trie, lookups.ROOT, chars[start] & CODE_MASK)
        stop = start + 1
        if (node & CODE_MASK) == NOT_FOUND:
            _relax_edge(ring, links, start, stop, model.unknown_id, model.unknown_score + score)
        while node != NO_NODE:
            # A node that is no token scores minus infinity, which avoids an unpredictable branch.
            token_id = min(node & CODE_MASK, len(model.scores) - 1)
            _relax_edge(ring, links, start, stop, token_id, model.scores[token_id] + score)
            if stop == len(chars):
                break
            node = lookups.find_child(model.trie, node, chars[stop] & CODE_MASK)
            stop += 1


@inline_function
def _write_unknown(model: ModelTables, chars: I64, out: Tokens, initial_count: int) -> int:
    """Writes fused unknown `chars` as one token if any matches, else as bytes, else as unknown."""
    first, last, count = chars[0], chars[len(chars) - 1], initial_count
    exact_id = lookups.find_exact_match(model.trie, chars)
    if exact_id != NOT_FOUND:
        return write_token(out, initial_count, exact_id, first, last)
    for index in range(len(chars)):
        encoded, length = encode_char(chars[index] & CODE_MASK)
        for offset in range(length):
            token_id = model.byte_ids[get_byte(encoded, offset)]
            if token_id < 0:
                return write_token(out, initial_count, model.unknown_id, first, last)
            count = write_token(out, count, token_id, first, last)
    return count


@inline_function
def _reverse_path(links: I64) -> None:
    """Moves each link of the best path to its token's start, and makes it point to the end."""
    stop = len(links) - 1
    link = links[stop]
    while stop > 0:
        token_id, start = unpack_pair(link)
        link, links[start] = links[start], pack_pair(token_id, stop)
        stop = start


@inline_function
def encode_unigram(model: ModelTables, chars: I64, scratch: I64, out: Tokens, count: int) -> int:
    """Appends the tokens of `chars` at `out[count:]`. Returns the new count or BUFFER_FULL."""
    link_count, ring_length = len(chars) + 1, 2 << intrinsics.find_highest_bit(model.max_word_chars)
    required = link_count + min(link_count, ring_length)
    if required > len(scratch):
        return BUFFER_FULL
    links, start = scratch[:link_count], 0
    _find_best_path(model, chars, _ScoreRing(scratch[link_count:required], ring_length - 1), links)
    _reverse_path(links)
    while start < len(chars):
        token_id, stop = unpack_pair(links[start])
        if token_id == model.unknown_id:
            while stop < len(chars) and unpack_pair(links[stop])[0] == token_id:
                _, stop = unpack_pair(links[stop])
            count = _write_unknown(model, chars[start:stop], out, count)
        else:
            count = write_token(out, count, token_id, chars[start], chars[stop - 1])
        start = stop
    return count
