"""Tables that only the CPU reads: for its boundary scan, and for encoding misses in batches."""

from typing import NamedTuple

from tokenport.jit import I32, I64, U8, inline_function
from tokenport.jit.intrinsics import load_word, multiply_wrapping
from tokenport.kernels.lookups import MIX_A, MIX_B, NOT_FOUND, scale_hash

# More flags of a byte pair (see `boundaries`): it may be inside an added token, or start one.
NEEDS_ADDED_TOKEN_CHECK, STARTS_ADDED_TOKEN = 32, 128
# A position's context is this many bytes on each side, case-folded; fewer near a token's edge.
CONTEXT_RADIUS, CASE_BITS = 4, 0x2020202020202020
FIRST_PRINTABLE, PRINTABLE_COUNT = 0x20, 0x5F
# Offsets in `class_tables`. The AND of a pair's entries in the first two tables gives its
# STARTS_ADDED_TOKEN, and any lower bit means NEEDS_ADDED_TOKEN_CHECK. Each layer that follows
# contributes the flags `FLAG_TABLE[ROW_TABLE[first byte] + COLUMN_TABLE[second byte]]`.
FIRST_BYTE_TABLE, SECOND_BYTE_TABLE, FIRST_LAYER = range(0, 3 * 256, 256)
ROW_TABLE, COLUMN_TABLE, FLAG_TABLE, LAYER_BYTES = range(0, 4 * 256, 256)
# `nibble_tables` covers ASCII with tables of 16 entries. The first eight, each XORed with the
# previous one, have each byte's row (low nibble) and column. Each layer that follows is two tables:
# it contributes the flags `first_table[row of first byte] & second_table[column of second byte]`.
NIBBLE_COUNT, ASCII_COUNT = 16, 128

SEPARATOR = 0xFF  # The byte between the segments of a batch.
# Tables by code point reuse the surrogates, which no text has, for the lead bytes from 0xF0.
FOUR_BYTE_LEADS = 0xD800
SEPARATOR_CHAR = FOUR_BYTE_LEADS + (SEPARATOR & 0x0F)

# A symbol's marks. A segment with NEEDS_FALLBACK is left to the general pipeline.
ALIVE, STARTS_PRE_TOKEN, STARTS_RUN, IS_SEPARATOR, NEEDS_FALLBACK = 1, 2, 4, 8, 16
PREVIOUS_STARTS_PRE_TOKEN = 32  # BPE only.
# Unigram and WordPiece: the space marker precedes this character; it yields no symbol; it starts
# a segment's next word, or follows a deleted character; no token contains it.
NEEDS_MARKER, IS_DROPPED, FOLLOWS_GAP, IS_UNKNOWN = 64, 128, 4, 32
POSITION_BITS = 6  # A pair's key is its merged symbol id above this many bits.
NO_PAIR = NOT_FOUND << POSITION_BITS
MAX_RUN_LENGTH = 45  # A bit for each symbol, and the index of the first, fit in an int64.
# Above its symbol, a character's entry has its row of `merge_conflicts`, and its class.
CONFLICTS_SHIFT, CLASS_SHIFT = 43, 53
CONFLICT_ROW_MASK = (1 << (CLASS_SHIFT - CONFLICTS_SHIFT)) - 1


class ContextFilter(NamedTuple):
    """A hash filter of contexts, with one bit for each."""

    bits: I64
    masks: I64  # Each distinct mask of significant bytes among the contexts.


class ScanTables(NamedTuple):
    """`BoundaryTables`, plus the boundaries that are safe unless an added token spans them."""

    byte_pairs: U8
    class_tables: U8  # `byte_pairs` factored into small tables; empty if it has too many classes.
    nibble_tables: U8  # Likewise for ASCII; NEEDS_ADDED_TOKEN_CHECK may be set for more pairs.
    context_filter: ContextFilter  # The positions inside added tokens.
    needs_printable: int  # Tokens match after a normalizer, so only printable ASCII is filtered.


class AddedTokenFilter(NamedTuple):
    """Detects segments that may contain an added token, by one position inside each token."""

    byte_pairs: U8  # At `first | second << 8`: 1 around such a position, and after a separator.
    context_filter: ContextFilter


class BatchedBpeTables(NamedTuple):
    chars: I64  # By code point, up to 0xFFFF. The symbol is 0 if the character starts as bytes.
    bytes: I64  # The same by byte, for ASCII and for parts of characters.
    byte_pairs: I32  # At `first | second << 8`: the key of two ASCII characters.
    lane_keys: I32  # 16 keys for each count of pairs: their positions, then NO_PAIR.
    transitions: I32  # The split, as a DFA without backtracking. At `row + class`: the next row.
    marks: U8  # At `row + class`: the character's marks.
    added_token_filter: AddedTokenFilter


class BatchedWordTables(NamedTuple):
    chars: I64  # By code point, up to 0xFFFF: the normalized code point, and the class.
    transitions: I32  # With `marks`, a DFA as in `BatchedBpeTables`.
    marks: U8
    marker: int  # Unigram's space marker.
    added_token_filter: AddedTokenFilter


@inline_function
def hash_context(context: int, bit_count: int) -> int:
    return scale_hash(multiply_wrapping(context, MIX_A), bit_count)


@inline_function
def may_contain_context(context_filter: ContextFilter, text: U8, position: int) -> bool:
    """Whether the 8 bytes around `position` are in `context_filter`. May give false positives."""
    if position < CONTEXT_RADIUS:
        return True
    bits, masks = context_filter
    context, matches = load_word(text, position - CONTEXT_RADIUS) | CASE_BITS, 0
    for index in range(len(masks)):
        bit = hash_context(context & masks[index], 64 * len(bits))
        matches |= bits[bit >> 6] >> (bit & 63)
    return (matches & 1) != 0


@inline_function
def hash_word_edges(head: int, tail: int, filter_length: int) -> tuple[int, int]:
    """The index in a `word_filter`, and three bits, for a pre-token's first and last 8 bytes."""
    mixed = multiply_wrapping(head, MIX_A) ^ multiply_wrapping(tail, MIX_B)
    bits = (1 << ((mixed >> 46) & 63)) | (1 << ((mixed >> 40) & 63)) | (1 << ((mixed >> 34) & 63))
    return scale_hash(mixed, filter_length), bits


@inline_function
def may_contain_word(word_filter: I64, head: int, tail: int) -> bool:
    index, bits = hash_word_edges(head, tail, len(word_filter))
    return bool((word_filter[index] & bits) == bits)
