"""Data-dependent byte shuffles. LLVM has no portable form of these, so instructions are named here.

Each operation has a generic implementation, and faster ones for AVX-512, AVX2, SSSE3 or NEON.
"""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from tokenport.jit.intrinsics import Int, emit_call, intrinsic
from tokenport.jit.spans import WORD, SpanValue
from tokenport.jit.vectors import Vector, broadcast_scalar, emit_shuffle, join_vectors, to_llvm_type

VECTOR_BYTES = 64
_BYTES = to_llvm_type(VECTOR_BYTES, 8)
# Eight entries for each byte value, starting with the positions of its set bits.
_SET_BIT_POSITIONS = bytes(
    bit for byte in range(256) for bit in sorted(range(8), key=lambda bit: (~byte >> bit) & 1)
)


def _has_feature(builder: Any, feature: str) -> bool:
    triple, _, features = builder.numba_context.codegen().magic_tuple()
    if feature == "neon":
        return bool(triple.startswith(("aarch64", "arm64")))
    return f"+{feature}" in features.split(",")


def _emit_compress(builder: Any, vector: Vector, mask: Int) -> Vector:
    name = "llvm.experimental.vector.compress.v64i8"
    flags = builder.bitcast(mask, to_llvm_type(VECTOR_BYTES, 1))
    return emit_call(builder, name, _BYTES, vector, flags, _BYTES(ir.Undefined))


def _find_shuffle_instruction(builder: Any) -> str | None:
    """The instruction that looks up 16 bytes in a table of 16, if the CPU has one."""
    if _has_feature(builder, "neon"):
        return "llvm.aarch64.neon.tbl1.v16i8"
    return "llvm.x86.ssse3.pshuf.b.128" if _has_feature(builder, "ssse3") else None


def _emit_scalar_lookups(builder: Any, table: Vector, indexes: Vector) -> Vector:
    result = _BYTES(ir.Undefined)
    for lane in map(WORD, range(VECTOR_BYTES)):
        index = builder.zext(builder.extract_element(indexes, lane), WORD)
        result = builder.insert_element(result, builder.extract_element(table, index), lane)
    return result


def _split_mask(builder: Any, mask: Int) -> Any:
    """Yields for each byte of `mask`: its first bit, its set bits, and how many precede them."""
    table = builder.numba_context.insert_const_bytes(builder.module, _SET_BIT_POSITIONS, "set_bits")
    rows = builder.bitcast(table, to_llvm_type(8, 8).as_pointer())
    for first in range(0, VECTOR_BYTES, 8):
        byte = builder.and_(builder.lshr(mask, WORD(first)), WORD(0xFF))
        previous_count = builder.ctpop(builder.and_(mask, WORD((1 << first) - 1)))
        yield first, builder.load(builder.gep(rows, [byte]), align=1), previous_count


@intrinsic(types.int64)
def append_bit_positions(builder: Any, out: SpanValue, count: Int, mask: Int, base: Int) -> Any:
    """Writes `base + k` for each set bit `k` of `mask` at `out[count:]`; returns the new count.

    It may overwrite 64 elements in all.
    """

    def store_positions(offset: Any, positions: Vector, first: int) -> None:
        wide_type = to_llvm_type(positions.type.count, out.element_bits)
        start = builder.add(
            broadcast_scalar(builder, base, wide_type), wide_type([first] * wide_type.count)
        )
        values = builder.add(builder.zext(positions, wide_type), start)
        builder.store(values, out.cast_pointer(builder.add(count, offset), wide_type), align=1)

    bit_count = builder.ctpop(mask)
    if _has_feature(builder, "avx512vbmi2"):
        packed = _emit_compress(builder, _BYTES(list(range(VECTOR_BYTES))), mask)
        store_positions(WORD(0), emit_shuffle(builder, packed, packed, range(32)), 0)
        with builder.if_then(builder.icmp_unsigned(">", bit_count, WORD(32)), likely=False):
            store_positions(WORD(32), emit_shuffle(builder, packed, packed, range(32, 64)), 0)
    else:
        for first, positions, offset in _split_mask(builder, mask):
            store_positions(offset, positions, first)
    return builder.add(count, bit_count)


@intrinsic(types.int64)
def append_masked_bytes(builder: Any, out: SpanValue, count: Int, vector: Vector, mask: Int) -> Any:
    """Writes the bytes of `vector` that `mask` selects at `out[count:]`; returns the new count.

    It may overwrite 64 bytes in all.
    """
    name = _find_shuffle_instruction(builder)
    if _has_feature(builder, "avx512vbmi2") or not name:
        packed = _emit_compress(builder, vector, mask)
        builder.store(packed, out.cast_pointer(count, _BYTES), align=1)
    else:
        for first, positions, offset in _split_mask(builder, mask):
            source = emit_shuffle(builder, vector, vector, [*range(first, first + 8)] * 2)
            order = emit_shuffle(builder, positions, positions, range(16))
            permuted = emit_call(builder, name, source.type, source, order)
            packed = emit_shuffle(builder, permuted, permuted, range(8))
            pointer = out.cast_pointer(builder.add(count, offset), packed.type)
            builder.store(packed, pointer, align=1)
    return builder.add(count, builder.ctpop(mask))


@intrinsic(types.boolean)
def has_nibble_shuffle(builder: Any) -> Any:
    """Whether `look_up_nibbles` is faster than a scalar loop on this CPU."""
    return cgutils.bool_t(_find_shuffle_instruction(builder) is not None)


@intrinsic(lambda table, indexes: indexes)
def look_up_nibbles(builder: Any, table: Vector, indexes: Vector) -> Vector:
    """`table[index & 15]` for each of the 64 bytes of `indexes`, or 0 if `index` is above 127."""
    if not _has_feature(builder, "ssse3"):  # Only x86 ignores the other bits.
        indexes = builder.and_(indexes, broadcast_scalar(builder, WORD(0x8F), _BYTES))
    if not (name := _find_shuffle_instruction(builder)):
        padded = emit_shuffle(builder, table, table.type(None), [*range(16), *[16] * 240])
        return _emit_scalar_lookups(builder, padded, indexes)
    name, width = ("llvm.x86.avx2.pshuf.b", 32) if _has_feature(builder, "avx2") else (name, 16)
    table, parts = emit_shuffle(builder, table, table, range(width)), []
    for first in range(0, VECTOR_BYTES, width):
        part = emit_shuffle(builder, indexes, indexes, range(first, first + width))
        parts.append(emit_call(builder, name, table.type, table, part))
    return join_vectors(builder, parts)


@intrinsic(types.boolean)
def has_byte_permute(builder: Any) -> Any:
    """Whether `look_up_bytes` is faster than a scalar loop on this CPU."""
    return cgutils.bool_t(_has_feature(builder, "avx512vbmi"))


@intrinsic(lambda table, indexes: indexes)
def look_up_bytes(builder: Any, table: Vector, indexes: Vector) -> Vector:
    """`table[index]` for each of the 64 bytes of `indexes`. `table` has 256 lanes."""
    if not _has_feature(builder, "avx512vbmi"):
        return _emit_scalar_lookups(builder, table, indexes)
    quarters = [
        emit_shuffle(builder, table, table, range(first, first + VECTOR_BYTES))
        for first in range(0, 256, VECTOR_BYTES)
    ]
    low, high = (
        emit_call(builder, "llvm.x86.avx512.vpermi2var.qi.512", _BYTES, first, indexes, second)
        for first, second in (quarters[:2], quarters[2:])
    )
    return builder.select(builder.icmp_signed("<", indexes, _BYTES(None)), high, low)
