"""Merges a run of symbols in place: the pair of lowest rank, leftmost on a tie, until none remains.

A pair's key is its merged symbol id above its position, so the lowest key is the next merge. A
short run scans all its keys for it, and a long run keeps a tree of minima.

A very long run is merged one window at a time, so that the tree stays in the CPU's cache. A token
sequence is BPE's result if and only if each adjacent pair is BPE's result for that pair's own text.
A window starts at a token near the end of the previous window. If it produces that token again,
every adjacent pair was produced within some window, so the result is exact.
"""

from tokenport.jit import I64, inline_function
from tokenport.jit.intrinsics import count_trailing_zeros, find_highest_bit, select_branchless
from tokenport.kernels.buffers import copy_elements
from tokenport.kernels.lookups import CODE_BITS, CODE_MASK, NOT_FOUND, pack_pair, unpack_pair
from tokenport.kernels.models.bpe_symbols import SYMBOL_MASK, TOP_SHIFT
from tokenport.kernels.tables import BpeTables

_POSITION_BITS = 5
MAX_SHORT_RUN = 1 << _POSITION_BITS
# Keys from these values up mean that the pair has no merge.
_NO_SHORT_PAIR, _NO_LONG_PAIR = NOT_FOUND << _POSITION_BITS, pack_pair(0, NOT_FOUND)


@inline_function
def _get_pair_index(left: int, right: int) -> int:
    return ((left & SYMBOL_MASK) >> CODE_BITS) + (right & CODE_MASK)


@inline_function
def _look_up_merge(bpe: BpeTables, left: int, right: int) -> int:
    """The symbol id that the pair merges into, or NOT_FOUND."""
    # Most long tokens begin no pair. For those, read index 0, which is cached and matches no pair.
    has_row = _get_pair_index(left, 0) != 0
    entry = bpe.pairs[select_branchless(has_row, _get_pair_index(left, right), 0)]
    is_other_pair = (((entry >> TOP_SHIFT) ^ right) & CODE_MASK) != 0
    return select_branchless(is_other_pair, NOT_FOUND, entry & CODE_MASK)


@inline_function
def _merge_pair(bpe: BpeTables, symbols: I64, left: int, right: int) -> int:
    """Stores the merged symbol at index `left` and returns it. `symbols[right]` becomes dead."""
    merged: int = bpe.pairs[_get_pair_index(symbols[left], symbols[right])] & SYMBOL_MASK
    symbols[left] = (symbols[left] & ~SYMBOL_MASK) | merged
    symbols[right] &= ~SYMBOL_MASK
    return merged


@inline_function
def _make_short_key(bpe: BpeTables, left: int, right: int, position: int) -> int:
    return (_look_up_merge(bpe, left, right) << _POSITION_BITS) | position


@inline_function
def merge_short_run(bpe: BpeTables, symbols: I64, keys: I64) -> None:
    """Merges at most MAX_SHORT_RUN `symbols`. `keys` is scratch memory of the same length."""
    pair_count, live_mask = len(symbols) - 1, (1 << len(symbols)) - 1
    for index in range(pair_count):
        keys[index] = _make_short_key(bpe, symbols[index], symbols[index + 1], index)
    while True:
        min_key = _NO_SHORT_PAIR
        for index in range(pair_count):
            min_key = min(min_key, keys[index])
        if min_key == _NO_SHORT_PAIR:
            return
        left = min_key & (MAX_SHORT_RUN - 1)
        live_before, live_after = live_mask & ((1 << left) - 1), live_mask & (-2 << left)
        right = count_trailing_zeros(live_after)
        live_after, live_mask = live_after ^ (1 << right), live_mask ^ (1 << right)
        merged = _merge_pair(bpe, symbols, left, right)
        # The dead symbol pairs with nothing. It replaces a missing neighbour, to save a branch.
        before = select_branchless(live_before != 0, find_highest_bit(live_before), right)
        after = select_branchless(live_after != 0, count_trailing_zeros(live_after), right)
        keys[right] = _NO_SHORT_PAIR
        keys[before] = _make_short_key(bpe, symbols[before], merged, before)
        left_symbol = select_branchless(live_after != 0, merged, 0)
        keys[left] = _make_short_key(bpe, left_symbol, symbols[after], left)


@inline_function
def _make_long_key(bpe: BpeTables, left: int, right: int, position: int) -> int:
    return pack_pair(position, _look_up_merge(bpe, left, right))


@inline_function
def _set_key(tree: I64, leaf_count: int, position: int, key: int) -> None:
    node = leaf_count + position
    tree[node] = min_key = key
    while node > 1:
        min_key = min(min_key, tree[node ^ 1])
        node >>= 1
        tree[node] = min_key


@inline_function
def _merge_by_tree(bpe: BpeTables, symbols: I64, scratch: I64) -> None:
    """`links` packs each live symbol's next and previous index. The leaves of `tree` are keys."""
    count = len(symbols)
    links, tree = scratch[:count], scratch[count : 3 * count]
    for index in range(count):
        links[index] = pack_pair(index + 1, index - 1)
        next_symbol = symbols[index + 1] if index + 1 < count else 0
        tree[count + index] = _make_long_key(bpe, symbols[index], next_symbol, index)
    for node in range(count - 1, 0, -1):
        tree[node] = min(tree[2 * node], tree[2 * node + 1])
    while tree[1] < _NO_LONG_PAIR:
        left, _ = unpack_pair(tree[1])
        right, before = unpack_pair(links[left])
        after, _ = unpack_pair(links[right])
        merged, left_key = _merge_pair(bpe, symbols, left, right), _NO_LONG_PAIR
        links[left] = pack_pair(after, before)
        if after < count:
            links[after] = pack_pair(unpack_pair(links[after])[0], left)
            left_key = _make_long_key(bpe, merged, symbols[after], left)
        if before >= 0:
            _set_key(tree, count, before, _make_long_key(bpe, symbols[before], merged, before))
        _set_key(tree, count, right, _NO_LONG_PAIR)
        _set_key(tree, count, left, left_key)


@inline_function
def merge_long_run(bpe: BpeTables, symbols: I64, scratch: I64, window: int) -> bool:
    """Merges `symbols`, `window` at a time. If windows disagree, corrupts them and returns False.

    `scratch` needs `3 * len(symbols)` elements for a single window, and `4 * window` for several.
    """
    is_single_window = len(symbols) <= window
    start = expected_id = 0
    while start < len(symbols):
        remaining = symbols[start:]
        current = remaining if is_single_window else scratch[: min(window, len(remaining))]
        copy_elements(remaining[: len(current)], current)
        _merge_by_tree(bpe, current, scratch if is_single_window else scratch[window:])
        if start and (current[0] & CODE_MASK) != expected_id:
            return False
        final_count = len(current)
        if final_count < len(remaining):
            final_count -= window // 8
            while final_count and (current[final_count] & CODE_MASK) == 0:
                final_count -= 1
            if not final_count:
                return False
            expected_id = current[final_count] & CODE_MASK
        copy_elements(current[:final_count], remaining)
        start += final_count
    return True
