"""Blocks of 32 bytes, as tuples of four words that the CPU keeps in one vector register."""

from functools import partial
from typing import Annotated, Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from tokenport.jit.intrinsics import UINT16, Int, emit_unaligned_load, intrinsic
from tokenport.jit.spans import INT, WORD, SpanValue, is_gpu_target
from tokenport.jit.vectors import VectorType, broadcast_scalar, emit_minimum, emit_shuffle

Block = tuple[int, int, int, int]
BLOCK_BYTES = 32

_BLOCK_TYPE = types.UniTuple(types.int64, 4)
_BlockValue = Annotated[Any, _BLOCK_TYPE]
_WORDS, _BYTES = ir.VectorType(WORD, 4), ir.VectorType(ir.IntType(8), BLOCK_BYTES)
_INTS = ir.VectorType(INT, 8)
# Odd constants. The last four sum to 2**32, so a second half of one repeated byte adds nothing.
_HASH_FACTORS = [0x2545F491, 0x4F6CDD1D, 0x5851F42D, 0x4C957F2D]
_HASH_FACTORS += [0x369DEA0F, 0x31A53F85, 0x7C3C3267, 0x1B80A405]
_FINAL_FACTOR = 0x2C1B3C6D
# To reduce eight vectors to eight lanes, each step combines two shuffles of each pair.
# It has the lanes of the first shuffle, and their distance to those of the second.
_TRANSPOSE_STEPS = (
    ((0, 8, 1, 9, 4, 12, 5, 13), 2),
    ((0, 1, 8, 9, 4, 5, 12, 13), 2),
    ((0, 1, 2, 3, 8, 9, 10, 11), 4),
)


def _to_vector(builder: Any, block: Any) -> Any:
    vector = _WORDS(ir.Undefined)
    for lane in range(4):
        vector = builder.insert_element(vector, builder.extract_value(block, lane), INT(lane))
    return vector


def _to_block(builder: Any, vector: Any) -> Any:
    words = [builder.extract_element(vector, INT(lane)) for lane in range(4)]
    return cgutils.pack_array(builder, words)


@intrinsic(_BLOCK_TYPE)
def load_block(builder: Any, span: SpanValue, index: Int) -> Any:
    """The block at `span[index]`. On the GPU it must be aligned, unless `span` holds bytes."""
    pointer = span.cast_pointer(index, _WORDS)
    if is_gpu_target(builder) and span.element_bits != 8:
        return _to_block(builder, builder.load(pointer, align=BLOCK_BYTES))
    return _to_block(builder, emit_unaligned_load(builder, pointer, 4))


@intrinsic(types.none)
def store_block(builder: Any, span: SpanValue, index: Int, block: _BlockValue) -> None:
    builder.store(_to_vector(builder, block), span.cast_pointer(index, _WORDS), align=1)


@intrinsic(_BLOCK_TYPE)
def pad_block(builder: Any, block: _BlockValue, mask: _BlockValue, word: Int) -> Any:
    """`block`, with the bits of `mask` taken from four copies of `word`."""
    block, mask = _to_vector(builder, block), _to_vector(builder, mask)
    changes = builder.xor(block, broadcast_scalar(builder, word, _WORDS))
    return _to_block(builder, builder.xor(block, builder.and_(changes, mask)))


@intrinsic(types.boolean)
def are_blocks_equal(builder: Any, left: _BlockValue, right: _BlockValue) -> Any:
    difference = builder.xor(_to_vector(builder, left), _to_vector(builder, right))
    return cgutils.is_null(builder, builder.bitcast(difference, ir.IntType(8 * BLOCK_BYTES)))


def emit_reduction(builder: Any, combine: Any, parts: list[Any], lane_count: int) -> Any:
    """Reduces each `lane_count` lanes of `parts` to one of eight. A single part is repeated."""
    for lanes, distance in _TRANSPOSE_STEPS[: lane_count.bit_length() - 1]:
        pairs, parts = zip(parts[::2], parts[1::2] or parts, strict=True), []
        for pair in pairs:
            low = emit_shuffle(builder, *pair, lanes)
            high = emit_shuffle(builder, *pair, (lane + distance for lane in lanes))
            parts.append(combine(low, high))
    return parts[0]


def emit_hashes(builder: Any, parts: list[Any], lane_count: int) -> Any:
    """A hash is a sum of products of 32-bit lanes, since AVX2 and NEON multiply no wider ones."""
    factors = _INTS(_HASH_FACTORS[:lane_count] * (8 // lane_count))
    products = [builder.mul(builder.bitcast(part, _INTS), factors) for part in parts]
    sums = emit_reduction(builder, builder.add, products, lane_count)
    mixed = builder.xor(sums, builder.lshr(sums, _INTS([15] * 8)))
    return builder.mul(mixed, _INTS([_FINAL_FACTOR] * 8))


@intrinsic(types.int64)
def hash_block(builder: Any, block: _BlockValue) -> Any:
    """An unsigned hash of 32 bits."""
    hashes = emit_hashes(builder, [_to_vector(builder, block)], 8)
    return builder.zext(builder.extract_element(hashes, INT(0)), WORD)


def _load_eight_blocks(builder: Any, span: SpanValue) -> list[Any]:
    indexes = (WORD(8 * BLOCK_BYTES // span.element_bits * lane) for lane in range(8))
    return [builder.load(span.cast_pointer(index, _INTS), align=1) for index in indexes]


@intrinsic(VectorType(8, 32))
def hash_eight_blocks(builder: Any, span: SpanValue) -> Any:
    """Lane `k` is `hash_block` of block `k` of `span`. CPU only."""
    return emit_hashes(builder, _load_eight_blocks(builder, span), 8)


@intrinsic(VectorType(8, 32))
def find_block_minima(builder: Any, span: SpanValue) -> Any:
    """Lane `k` is the lowest uint32 in block `k` of `span`. CPU only."""
    blocks = _load_eight_blocks(builder, span)
    return emit_reduction(builder, partial(emit_minimum, builder), blocks, 8)


@intrinsic(_BLOCK_TYPE)
def look_up_pairs(builder: Any, table: SpanValue, text: SpanValue, index: Int) -> Any:
    """Byte `k` of the result is `table[load_byte_pair(text, index + k)]`."""
    start, entries = text.get_pointer(index, BLOCK_BYTES + 1), _BYTES(ir.Undefined)
    for lane in range(BLOCK_BYTES):
        pointer = builder.bitcast(builder.gep(start, [WORD(lane)]), UINT16.as_pointer())
        pair = builder.zext(builder.load(pointer, align=1), WORD)
        entries = builder.insert_element(entries, builder.load(table.get_pointer(pair)), INT(lane))
    return _to_block(builder, builder.bitcast(entries, _WORDS))


@intrinsic(types.int64)
def mask_flagged_bytes(builder: Any, block: _BlockValue, flag: Int) -> Any:
    """Bit `k` of the result is set if byte `k` of `block` has `flag`."""
    repeated_flag = builder.mul(flag, WORD(0x0101010101010101))
    flags = _to_vector(builder, cgutils.pack_array(builder, [repeated_flag] * 4))
    masked = builder.bitcast(builder.and_(_to_vector(builder, block), flags), _BYTES)
    bits = builder.icmp_unsigned("!=", masked, _BYTES(None))
    return builder.zext(builder.bitcast(bits, ir.IntType(BLOCK_BYTES)), WORD)
