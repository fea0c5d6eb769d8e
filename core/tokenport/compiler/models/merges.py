"""Analyzes the merges of a BPE model, and lays out its table of pairs."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import product, repeat
from math import inf

import numpy as np

from tokenport.compiler.arrays import EMPTY_I64, UnsupportedError
from tokenport.compiler.models.byte_level import decode_token_bytes, decode_token_text
from tokenport.jit import I64, U8
from tokenport.kernels.lookups import CODE_BITS, NOT_FOUND
from tokenport.kernels.models.bpe_symbols import BYTE_AFTER, BYTE_BEFORE, NO_BYTE, TOP_SHIFT

PairProducts = Mapping[tuple[int, int], int]

_ID_BYTES = 4
_NO_PAIR, _MAX_CONFLICT_ROWS = 1 << (2 * CODE_BITS), 1 << (31 - CODE_BITS)


def merge_symbols[T](
    symbols: list[T], join: Callable[[T, T], T], ranks: Mapping[T, float], min_count: int
) -> list[T]:
    """BPE on `symbols`, in place, until `min_count` remain or no pair can merge. Returns `symbols`.

    A pair can merge if `join(left, right)` is in `ranks`. The leftmost lowest rank goes first.
    """
    get_rank = ranks.get
    pair_ranks = list(map(get_rank, map(join, symbols, symbols[1:]), repeat(inf)))
    while len(pair_ranks) >= min_count and (rank := min(pair_ranks)) < inf:
        del pair_ranks[index := pair_ranks.index(rank)]
        symbols[index] = merged = join(symbols[index], symbols.pop(index + 1))
        if index:
            pair_ranks[index - 1] = get_rank(join(symbols[index - 1], merged), inf)
        if index < len(pair_ranks):
            pair_ranks[index] = get_rank(join(merged, symbols[index + 1]), inf)
    return symbols


def find_reachable_merges(alphabet: Iterable[int], merges: I64) -> I64:
    """The rows of `merges` that can ever run: one for each token that `alphabet` can produce.

    A row is the ids of left, right and product, and rows are in order of rank. Converted
    vocabularies list every split of a token. But any text builds a token by the same merges as the
    token alone, so only the last of those matters. All tokens are merged at once, longest first.
    """
    # A pair that is listed twice has the rank of its last row.
    pairs, indexes = np.unique((merges[::-1, 0] << CODE_BITS) | merges[::-1, 1], return_index=True)
    pairs, ranks = np.append(pairs, _NO_PAIR), np.append(len(merges) - 1 - indexes, NOT_FOUND)
    by_length: dict[int, list[bytes]] = {}
    for expansion in _expand_tokens(alphabet, merges):
        by_length.setdefault(len(expansion) // _ID_BYTES, []).append(expansion)
    symbols, last_ranks = EMPTY_I64, EMPTY_I64
    for length in range(max(by_length, default=0), 1, -1):
        new_symbols = np.frombuffer(b"".join(by_length.get(length, [])), "<i4")
        symbols = np.append(symbols, new_symbols).reshape(-1, length)
        keys = (symbols[:, :-1] << CODE_BITS) | symbols[:, 1:]
        matches = np.searchsorted(pairs, keys)
        pending = np.where(pairs[matches] == keys, ranks[matches], NOT_FOUND)
        can_merge = pending.min(axis=1) != NOT_FOUND
        symbols, pending = symbols[can_merge], pending[can_merge]
        positions, last_ranks = pending.argmin(axis=1), pending.min(axis=1)
        symbols[np.arange(len(positions)), positions] = merges[last_ranks, 2]
        symbols = symbols[np.arange(length) != positions[:, None] + 1]
    return merges[np.unique(last_ranks)]


def _expand_tokens(alphabet: Iterable[int], merges: I64) -> Iterable[bytes]:
    """For each token that `merges` could produce, the ids in `alphabet` that it consists of."""
    expansions = {token: token.to_bytes(_ID_BYTES, "little") for token in alphabet}
    pending = list(zip(*merges.T.tolist(), strict=True))
    while True:
        blocked = []
        for left, right, token in pending:
            if left not in expansions or right not in expansions:
                blocked.append((left, right, token))
            elif expansions.setdefault(token, ids := expansions[left] + expansions[right]) != ids:
                raise UnsupportedError("BPE that makes one token from different texts")
        if len(blocked) == len(pending):
            return expansions.values()
        pending = blocked


def find_joined_symbols(pairs: PairProducts, initial: set[int]) -> set[tuple[int, int]]:
    """The pairs of `initial` symbols that are adjacent inside some token."""
    parts = {merged: pair for pair, merged in pairs.items()}

    def list_edge_symbols(symbol: int, side: int) -> tuple[int, ...]:
        chain = [symbol]
        while chain[-1] in parts:
            chain.append(parts[chain[-1]][side])
        return tuple(symbol for symbol in chain if symbol in initial)

    lasts = {left: list_edge_symbols(left, 1) for left in {left for left, _ in pairs}}
    firsts = {right: list_edge_symbols(right, 0) for right in {right for _, right in pairs}}
    sides = {(lasts[left], firsts[right]) for left, right in pairs}
    return {pair for side in sides for pair in product(*side)}


def build_pair_rows(pairs: PairProducts, ids: list[int]) -> tuple[I64, I64]:
    """`BpeTables.pairs` and `BpeTables.symbols`: a sparse matrix, compressed by row displacement.

    Each left symbol's row gets the lowest start at which its entries collide with no others. Starts
    are distinct, so an entry's right symbol identifies its row. The row at 0 has no entries.
    """
    columns: dict[int, list[int]] = {}
    for left, right in pairs:
        columns.setdefault(left, []).append(right)
    rows = np.zeros(len(ids), np.int64)
    used_slots, row_starts = 0, 1  # Bit sets of indexes.
    for left in sorted(columns, key=lambda left: -len(columns[left])):
        blocked = row_starts
        for right in columns[left]:
            blocked |= used_slots >> right
        rows[left] = row = (blocked ^ (blocked + 1)).bit_length() - 1
        row_starts |= 1 << row
        for right in columns[left]:
            used_slots |= 1 << (row + right)
    if row_starts.bit_length() >> (TOP_SHIFT - CODE_BITS):
        raise UnsupportedError("BPE with too many merges")
    symbols = np.arange(len(ids)) | (rows << CODE_BITS)
    lefts, rights = np.array(list(pairs), np.int64).reshape(-1, 2).T
    table = np.full(row_starts.bit_length() + len(ids), -1, np.int64)
    table[rows[lefts] + rights] = symbols[list(pairs.values())] | (rights << TOP_SHIFT)
    return table, symbols | (np.array(ids, np.int64) << TOP_SHIFT)


def build_char_symbols(
    symbols: Mapping[str, int], byte_symbols: Sequence[int], pairs: PairProducts
) -> tuple[dict[int, int], U8]:
    """`BpeTables.char_symbols` and `merge_conflicts`: when may BPE start from a whole character?

    While a character is incomplete, one of its own merges is pending, so only lower ranks can run.
    Starting from its symbol changes nothing unless such a merge joins a first or last symbol of
    the character to a neighbour. That conflict depends on the adjacent byte.
    """
    edge_bytes = np.full((2, max(symbols.values(), default=0) + 1), NO_BYTE)
    ranks, chars = {symbol: symbol for symbol in pairs.values()}, {}
    for token, symbol in symbols.items():
        if data := decode_token_bytes(token):
            edge_bytes[:, symbol] = data[0], data[-1]
            if 1 < len(data) <= 4 and len(char := decode_token_text(token) or "") == 1:
                # Each symbol that is ever first or last, and the highest product while it is.
                parts, firsts, lasts, highest = [byte_symbols[byte] for byte in data], {}, {}, 0
                for count in range(len(parts) - 1, 0, -1):
                    first, last = parts[0], parts[-1]
                    merge_symbols(parts, lambda *pair: pairs.get(pair, 0), ranks, count)
                    highest = max(highest, *(ranks.get(part, 0) for part in parts))
                    firsts[first] = lasts[last] = highest
                if len(parts) == 1:
                    firsts[parts[0]] = lasts[parts[0]] = highest
                    chars[ord(char)] = symbol, (firsts, lasts)

    lefts, rights = np.array(list(pairs), np.int64).reshape(-1, 2).T
    products = np.fromiter(pairs.values(), np.int64)
    # For each side, edge symbol and adjacent byte: the lowest product that joins the two.
    edge_symbols = sorted({edge for _, edges in chars.values() for side in edges for edge in side})
    row_of = np.full(edge_bytes.shape[1], len(edge_symbols))
    row_of[edge_symbols] = np.arange(len(edge_symbols))
    lowest = np.full((2, len(edge_symbols) + 1, 256), NOT_FOUND)
    np.minimum.at(lowest[0], (row_of[rights], edge_bytes[1, lefts]), products)
    np.minimum.at(lowest[1], (row_of[lefts], edge_bytes[0, rights]), products)
    lowest[:, :, np.array(byte_symbols[:256]) == 0] = 0  # Any symbol may follow a dropped byte.
    lowest[:, :, [0xC0, 0xC1, *range(0xF5, 0x100)]] = NOT_FOUND

    rows, values = {bytes(256): 0}, {}
    for code, (symbol, edges) in chars.items():
        conflicts = np.zeros(256, np.uint8)
        for side, flag in enumerate((BYTE_BEFORE, BYTE_AFTER)):
            for edge, max_product in edges[side].items():
                conflicts[lowest[side, row_of[edge]] <= max_product] |= flag
        if (row := conflicts.tobytes()) in rows or len(rows) < _MAX_CONFLICT_ROWS:
            values[code] = symbol | (rows.setdefault(row, len(rows)) << CODE_BITS)
    return values, np.frombuffer(b"".join(rows), np.uint8)
