"""Lookups in char maps and tries.

A char map gives each code point an integer, through a page index. In a trie, each node has a row
that is indexed by code point, and the rows are interleaved in one array. So a step reads one slot
without a branch.
"""

from tokenport.jit import I32, I64, inline_function
from tokenport.jit.intrinsics import select_branchless

PAGE_BITS = 7
CODE_BITS = 21  # Code points, token ids and ranks all fit in this many bits.
CODE_MASK = NOT_FOUND = (1 << CODE_BITS) - 1
LOW_HALF = (1 << 32) - 1

# A trie node is its value, above that its last code point, and above that the start of its row.
# Starts are distinct, so a node's code point identifies its row. The row at 0 is empty.
ROW_SHIFT, MAX_ROW = 2 * CODE_BITS, (1 << 22) - 1
ROOT, NO_NODE = 1 << ROW_SHIFT, (1 << ROW_SHIFT) - 1

# Arbitrary odd constants. The upper bits of a wrapping product serve as a hash.
MIX_A, MIX_B, MIX_C = 0x2545F4914F6CDD1D, 0x5851F42D4C957F2D, 0x7C3C3267D015CEB5


@inline_function
def pack_pair(low: int, high: int) -> int:
    """Two 32-bit integers in one int64, which sorts by `high`. Only `high` may be negative."""
    return low | (high << 32)


@inline_function
def unpack_pair(pair: int) -> tuple[int, int]:
    return pair & LOW_HALF, pair >> 32


@inline_function
def look_up_char(char_map: I32, code: int) -> int:
    return int(char_map[char_map[code >> PAGE_BITS] + (code & ((1 << PAGE_BITS) - 1))])


@inline_function
def scale_hash(hash_value: int, limit: int) -> int:
    """Maps the upper half of `hash_value` to `range(limit)`."""
    return (((hash_value >> 32) & LOW_HALF) * limit) >> 32


@inline_function
def compute_child_slot(trie: I64, node: int, code: int) -> int:
    """The only slot that can have the child of `node` for `code`. The last slot is empty."""
    return min(((node >> ROW_SHIFT) & MAX_ROW) + code, len(trie) - 1)


@inline_function
def read_child(trie: I64, slot: int, code: int) -> int:
    return select_branchless(((trie[slot] >> CODE_BITS) & CODE_MASK) == code, trie[slot], NO_NODE)


@inline_function
def find_child(trie: I64, node: int, code: int) -> int:
    """The child of `node` for `code`, or NO_NODE, whose value is NOT_FOUND."""
    return read_child(trie, compute_child_slot(trie, node, code), code)


@inline_function
def find_longest_match(trie: I64, node: int, chars: I64, start: int) -> tuple[int, int]:
    """The value and end of the longest key below `node` at `chars[start]`; or NOT_FOUND, start."""
    value, end = NOT_FOUND, start
    for position in range(start, len(chars)):
        node = find_child(trie, node, chars[position] & CODE_MASK)
        is_key = (node & CODE_MASK) != NOT_FOUND
        value = select_branchless(is_key, node & CODE_MASK, value)
        end = select_branchless(is_key, position + 1, end)
        if not node >> ROW_SHIFT:
            break
    return value, end


@inline_function
def find_exact_match(trie: I64, chars: I64) -> int:
    value, end = find_longest_match(trie, ROOT, chars, 0)
    return value if end == len(chars) else NOT_FOUND


@inline_function
def find_floor_index(ascending: I64, value: int) -> int:
    """The last index whose element is at most `value`, by binary search."""
    low, high = 0, len(ascending)
    while high - low > 1:
        middle = (low + high) >> 1
        if ascending[middle] <= value:
            low = middle
        else:
            high = middle
    return low
