"""Finds safe boundaries: positions where text can be split without changing its tokens.

The characters around a position decide whether it is one. `compiler.boundaries` has the proof.
"""

from tokenport.jit import U8, inline_function
from tokenport.jit.blocks import BLOCK_BYTES, look_up_pairs, mask_flagged_bytes
from tokenport.jit.intrinsics import count_trailing_zeros, load_byte_pair
from tokenport.jit.utf8 import read_char, read_previous_char
from tokenport.kernels.lookups import look_up_char
from tokenport.kernels.tables import BoundaryTables

COLUMN_SHIFT = 20
# Flags of a byte pair: a boundary is between the bytes; whole characters decide; one precedes both.
BOUNDARY, NEEDS_CHAR_CHECK, BOUNDARY_BEFORE = 1, 2, 4
# In the bytes `abc`, a boundary precedes `c` if `ab` has TRIPLE_START and `bc` has TRIPLE_END.
TRIPLE_START, TRIPLE_END = 8, 16
TILE_BYTES = BLOCK_BYTES


@inline_function
def is_boundary(tables: BoundaryTables, text: U8, position: int) -> int:
    """Decides a `position` that has NEEDS_CHAR_CHECK, from the character on each side."""
    row = look_up_char(tables.classes, read_previous_char(text, position))
    column = look_up_char(tables.classes, read_char(text, position)[0]) >> COLUMN_SHIFT
    return int(tables.safe[(row & ((1 << COLUMN_SHIFT) - 1)) + column])


@inline_function
def find_segment_ends(tables: BoundaryTables, text: U8, base: int, stop: int, starts: int) -> int:
    """A mask of TILE_BYTES bits, in which bit `k` is set if a segment ends with `text[base + k]`.

    Bit `k` of `starts` is set if a text begins at `text[base + k]`; it covers two more bytes than
    the tile. Bytes from `stop` on may be read, but do not affect the result.
    """
    pairs = tables.byte_pairs
    same_text = ~starts & ((1 << min(stop - base, TILE_BYTES + 2)) - 1)
    flags = look_up_pairs(pairs, text, base)
    carry_triple = (pairs[load_byte_pair(text, max(base - 1, 0))] & TRIPLE_START) != 0
    carry_before = (pairs[load_byte_pair(text, base + TILE_BYTES)] & BOUNDARY_BEFORE) != 0
    triples = ((mask_flagged_bytes(flags, TRIPLE_START) << 1) | carry_triple) & same_text
    same_text >>= 1
    before = (mask_flagged_bytes(flags, BOUNDARY_BEFORE) | (carry_before << TILE_BYTES)) & same_text
    triples &= mask_flagged_bytes(flags, TRIPLE_END)
    boundaries = mask_flagged_bytes(flags, BOUNDARY) | (before >> 1) | triples
    ends = ((boundaries & same_text) | (starts >> 1)) & ((1 << TILE_BYTES) - 1)
    undecided = mask_flagged_bytes(flags, NEEDS_CHAR_CHECK) & same_text & ~ends
    while undecided:
        bit = count_trailing_zeros(undecided)
        ends |= is_boundary(tables, text, base + bit + 1) << bit
        undecided &= undecided - 1
    return int(ends)


@inline_function
def find_next_boundary(tables: BoundaryTables, text: U8, start: int, stop: int) -> int:
    """A boundary at or soon after `start` (not always the first), or `stop` if none is found."""
    for base in range(start - 1, stop - 1, TILE_BYTES):
        ends = find_segment_ends(tables, text, base, stop, 1)
        if ends:
            return int(base + 1 + count_trailing_zeros(ends))
    return stop
