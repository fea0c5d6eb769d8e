"""The memo is a direct-mapped cache from a segment's bytes to its tokens. A hit skips the pipeline.

A slot is one cache line. Its first half is the key: the segment, padded with the complement of the
encode flags. No UTF-8 text ends with such a byte, and without STARTS_TEXT none contains one. The
second half is six tokens and a header. Longer results are stored in `spill`, a ring buffer.

All CPU threads share a memo. One at a time writes, and readers take no lock. A writer stores its
epoch in a slot's header before it changes the slot. A reader reads the header last, and accepts
only epochs that had ended before the read began. The GPU's memo is immutable.
"""

from typing import NamedTuple

from tokenport.jit import I32, I64, U8, blocks, inline_function
from tokenport.jit.intrinsics import load_atomic
from tokenport.kernels.buffers import Tokens
from tokenport.kernels.lookups import CODE_BITS, CODE_MASK, LOW_HALF

MAX_KEY_BYTES, BLOCK_INTS = blocks.BLOCK_BYTES - 1, blocks.BLOCK_BYTES // 4
_EACH_BYTE = 0x0101010101010101
SLOT_INTS, TOKENS_OFFSET, HEADER_OFFSET = 16, 8, 14  # A slot's layout, in int32 elements.
MAX_INLINE_TOKENS = HEADER_OFFSET - TOKENS_OFFSET
# A spilled slot has no tokens, but SPILL_TOTAL before its write (int64), and its index in `spill`.
SPILL_TOTAL_OFFSET, SPILL_INDEX_OFFSET = TOKENS_OFFSET, TOKENS_OFFSET + 2
# A header has the token count, the length in the offset unit, the word count and the epoch.
TOKEN_COUNT_MASK, LENGTH_MASK = 0xFF, 0x1F
UNITS_SHIFT, WORDS_SHIFT, EPOCH_SHIFT = 8, 13, 19
IS_SPILLED = 1 << 62
# With offsets, a token also has its span, and a bit that is set if it starts the next word.
START_SHIFT, STOP_SHIFT, NEXT_WORD_SHIFT = CODE_BITS, CODE_BITS + 5, CODE_BITS + 10
WRITER_COUNT, WRITE_EPOCH, SPILL_TOTAL = range(3)  # Indexes in `Memo.state`.
SPILL_PADDING = 320  # An entry of `spill` never wraps, so it may extend this far past the ring.
ABSENT = -1


class Memo(NamedTuple):
    slots: I32
    slot_count: int
    spill: I32
    state: I64
    key_padding: I64  # A mask of the padding for each length. A segment too long is all padding.


@inline_function
def build_key(memo: Memo, text: U8, start: int, length: int, flags: int) -> blocks.Block:
    mask = blocks.load_block(memo.key_padding, 4 * min(length, MAX_KEY_BYTES + 1))
    padding = ~(flags * _EACH_BYTE)
    key: blocks.Block = blocks.pad_block(blocks.load_block(text, start), mask, padding)
    return key


@inline_function
def scale_to_slot(memo: Memo, key_hash: int) -> int:
    """The index in `memo.slots` of the slot for a 32-bit hash. Also takes a vector of hashes."""
    return ((key_hash * (memo.slot_count & LOW_HALF)) >> 32) * SLOT_INTS


@inline_function
def compute_slot_index(memo: Memo, key: blocks.Block) -> int:
    return scale_to_slot(memo, blocks.hash_block(key))


@inline_function
def contains_key(memo: Memo, slot: int, key: blocks.Block) -> bool:
    return bool(blocks.are_blocks_equal(blocks.load_block(memo.slots, slot), key))


@inline_function
def is_spill_valid(memo: Memo, spill_total: int) -> bool:
    """Whether the ring has not yet overwritten the entry that was written at `spill_total`."""
    age: int = load_atomic(memo.state, SPILL_TOTAL) - spill_total
    return age <= len(memo.spill) - SPILL_PADDING


@inline_function
def unpack_header(header: int) -> tuple[int, int, int]:
    """The three counts that `encode_segment` returned."""
    length = (header >> UNITS_SHIFT) & LENGTH_MASK
    return header & TOKEN_COUNT_MASK, length, (header >> WORDS_SHIFT) & LENGTH_MASK


@inline_function
def unpack_tokens(tokens: I32, out: Tokens, start: int, offset: int, word_id: int) -> None:
    """Writes `tokens` at `out[start:]`, for a segment that begins at `offset` and `word_id`."""
    for index in range(len(tokens)):
        token = tokens[index]
        out.ids[start + index] = token & CODE_MASK
        if len(out.spans):
            word_id += (token >> NEXT_WORD_SHIFT) & 1
            out.word_ids[start + index] = word_id
            out.spans[2 * (start + index)] = offset + ((token >> START_SHIFT) & LENGTH_MASK)
            out.spans[2 * (start + index) + 1] = offset + ((token >> STOP_SHIFT) & LENGTH_MASK)


# The remaining functions check no epoch, so they require an immutable memo.


@inline_function
def find_slot(memo: Memo, slot: int, key: blocks.Block) -> int:
    """`slot` if it contains `key` and its tokens are still stored, else ABSENT."""
    if not contains_key(memo, slot, key):
        return ABSENT
    is_inline = (memo.slots[slot + HEADER_OFFSET] & TOKEN_COUNT_MASK) <= MAX_INLINE_TOKENS
    if is_inline or is_spill_valid(memo, load_atomic(memo.slots, slot + SPILL_TOTAL_OFFSET)):
        return slot
    return ABSENT


@inline_function
def read_slot_counts(memo: Memo, slot: int) -> tuple[int, int, int]:
    return unpack_header(memo.slots[slot + HEADER_OFFSET])


@inline_function
def copy_tokens(memo: Memo, slot: int, out: Tokens, start: int, offset: int, word_id: int) -> None:
    count = memo.slots[slot + HEADER_OFFSET] & TOKEN_COUNT_MASK
    tokens = memo.slots[slot + TOKENS_OFFSET :]
    if count > MAX_INLINE_TOKENS:
        tokens = memo.spill[memo.slots[slot + SPILL_INDEX_OFFSET] :]
    unpack_tokens(tokens[:count], out, start, offset, word_id)
