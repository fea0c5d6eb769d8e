"""Eight rows of 16 bytes, as one vector. CPU only.

Rows `k` and `k + 4` are adjacent, so that AVX2 shuffles only within the halves of a register.
"""

from typing import Any

from tokenport.jit.blocks import emit_hashes, emit_reduction
from tokenport.jit.intrinsics import intrinsic
from tokenport.jit.spans import WORD, SpanValue
from tokenport.jit.vectors import Vector, VectorType, emit_shuffle, join_vectors, to_llvm_type

ROW_COUNT, ROW_BYTES = 8, 16
_ROW_ORDER, _ROW_INTS = (0, 4, 1, 5, 2, 6, 3, 7), ROW_BYTES // 4
_ROWS = VectorType(ROW_COUNT * ROW_BYTES, 8)


@intrinsic(_ROWS)
def gather_rows(builder: Any, span: SpanValue, starts: SpanValue) -> Vector:
    """Row `k` is the bytes at `span[starts[k]]`."""
    rows, row_type = [], to_llvm_type(ROW_BYTES, 8)
    for row in _ROW_ORDER:
        # LLVM would turn a plain load into a slower extraction from a vector of `starts`.
        start = builder.load_atomic(starts.get_pointer(WORD(row)), "monotonic", 4)
        rows.append(builder.load(span.cast_pointer(builder.zext(start, WORD), row_type), align=1))
    return join_vectors(builder, rows)


@intrinsic(_ROWS)
def truncate_rows(builder: Any, rows: Vector, lengths: Vector, padding: Vector) -> Vector:
    """Takes row `k` from `padding` after `lengths[k]` bytes. `lengths` has 32-bit lanes."""
    lengths = builder.bitcast(lengths, to_llvm_type(4 * ROW_COUNT, 8))
    lanes = (4 * row for row in _ROW_ORDER for _ in range(ROW_BYTES))
    columns = rows.type(list(range(ROW_BYTES)) * ROW_COUNT)
    is_text = builder.icmp_signed(">", emit_shuffle(builder, lengths, lengths, lanes), columns)
    return builder.select(is_text, rows, padding)


def _split_rows(builder: Any, rows: Vector) -> list[Vector]:
    ints = builder.bitcast(rows, to_llvm_type(ROW_COUNT * _ROW_INTS, 32))
    return [emit_shuffle(builder, ints, ints, range(8 * part, 8 * part + 8)) for part in range(4)]


@intrinsic(VectorType(ROW_COUNT, 32))
def or_rows(builder: Any, rows: Vector) -> Vector:
    """Lane `k` is the OR of the four 32-bit integers of row `k`."""
    return emit_reduction(builder, builder.or_, _split_rows(builder, rows), _ROW_INTS)


@intrinsic(VectorType(ROW_COUNT, 32))
def hash_rows(builder: Any, rows: Vector) -> Vector:
    """Lane `k` is `hash_block` of row `k`, followed by any one byte 16 times."""
    return emit_hashes(builder, _split_rows(builder, rows), _ROW_INTS)
