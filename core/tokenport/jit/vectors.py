"""SIMD vectors of unsigned integers. They are LLVM's, so they compile for any CPU.

A vector supports `+ - * & | ^ << >>` and `== != < >=`, with another vector or with a scalar that
applies to all lanes. A comparison gives a vector of 1-bit flags.
"""

import operator
from collections.abc import Iterable
from itertools import batched
from typing import Any

from llvmlite import ir
from numba import types
from numba.core.imputils import lower_builtin
from numba.core.typing.templates import AbstractTemplate, infer_global
from numba.extending import models, register_model

from tokenport.jit.intrinsics import Int, intrinsic
from tokenport.jit.spans import INT, WORD, SpanValue

Vector = Any


class VectorType(types.Type):
    def __init__(self, lane_count: int, lane_bits: int) -> None:
        self.lane_count, self.lane_bits = lane_count, lane_bits
        super().__init__(f"Vector({lane_count}, {lane_bits})")


def to_llvm_type(lane_count: int, lane_bits: int) -> Any:
    return ir.VectorType(ir.IntType(lane_bits), lane_count)


@register_model(VectorType)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, vector: VectorType) -> None:
        super().__init__(manager, vector, to_llvm_type(vector.lane_count, vector.lane_bits))


def emit_shuffle(builder: Any, first: Vector, second: Vector, lanes: Iterable[int]) -> Vector:
    """Selects `lanes`, which index the concatenation of `first` and `second`."""
    indexes = list(lanes)
    return builder.shuffle_vector(first, second, ir.VectorType(INT, len(indexes))(indexes))


def join_vectors(builder: Any, parts: list[Vector]) -> Vector:
    """Concatenates `parts`, whose number is a power of two."""
    while len(parts) > 1:
        lanes = range(2 * parts[0].type.count)
        parts = [emit_shuffle(builder, low, high, lanes) for low, high in batched(parts, 2)]
    return parts[0]


def broadcast_scalar(builder: Any, value: Any, llvm_type: Any) -> Vector:
    """A vector of `llvm_type` with `value` in all lanes. A vector is returned unchanged."""
    if value.type == llvm_type:
        return value
    first = builder.insert_element(llvm_type(None), builder.trunc(value, llvm_type.element), INT(0))
    return emit_shuffle(builder, first, first, [0] * llvm_type.count)


def _define_operator(function: Any, instruction: str) -> None:
    is_comparison = not instruction[0].isalpha()

    @infer_global(function)
    class _OperatorTyping(AbstractTemplate):
        def generic(self, args: Any, keywords: Any) -> Any:
            left, right = args
            if isinstance(left, VectorType) and (right == left or isinstance(right, types.Integer)):
                result = VectorType(left.lane_count, 1) if is_comparison else left
                return result(left, left if right == left else types.int64)
            return None

    @lower_builtin(function, VectorType, VectorType)
    @lower_builtin(function, VectorType, types.Integer)
    def lower(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        operands = args[0], broadcast_scalar(builder, args[1], args[0].type)
        if is_comparison:
            return builder.icmp_unsigned(instruction, *operands)
        return getattr(builder, instruction)(*operands)


_INSTRUCTIONS = {"lshift": "shl", "rshift": "lshr", "eq": "==", "ne": "!=", "lt": "<", "ge": ">="}
for _name in ("add", "sub", "mul", "and_", "or_", "xor", *_INSTRUCTIONS):
    _define_operator(getattr(operator, _name), _INSTRUCTIONS.get(_name, _name))


@intrinsic(lambda span, index, lane_count: VectorType(lane_count, span.dtype.bitwidth))
def load_vector(builder: Any, span: SpanValue, index: Int, lane_count: int) -> Vector:
    llvm_type = to_llvm_type(lane_count, span.element_bits)
    return builder.load(span.cast_pointer(index, llvm_type), align=1)


@intrinsic(types.none)
def store_vector(builder: Any, span: SpanValue, index: Int, vector: Vector) -> None:
    builder.store(vector, span.cast_pointer(index, vector.type), align=1)


@intrinsic(types.none)
def store_zeros(builder: Any, span: SpanValue, index: Int, count: int) -> None:
    llvm_type = to_llvm_type(count, span.element_bits)
    builder.store(llvm_type(None), span.cast_pointer(index, llvm_type), align=1)


@intrinsic(lambda vector, lane_bits: VectorType(vector.lane_count, lane_bits))
def cast_lanes(builder: Any, vector: Vector, lane_bits: int) -> Vector:
    """Zero-extends or truncates each lane to `lane_bits`."""
    cast = builder.zext if lane_bits > vector.type.element.width else builder.trunc
    return cast(vector, to_llvm_type(vector.type.count, lane_bits))


@intrinsic(lambda vector, bits: VectorType(vector.lane_count * vector.lane_bits // bits, bits))
def bitcast_vector(builder: Any, vector: Vector, lane_bits: int) -> Vector:
    """The same bytes, viewed as lanes of `lane_bits`."""
    lane_count = vector.type.count * vector.type.element.width // lane_bits
    return builder.bitcast(vector, to_llvm_type(lane_count, lane_bits))


@intrinsic(VectorType)
def make_lane_indexes(builder: Any, lane_count: int, lane_bits: int) -> Vector:
    """The vector `0, 1, ..., lane_count - 1`."""
    return to_llvm_type(lane_count, lane_bits)(list(range(lane_count)))


@intrinsic(lambda flags, if_true, if_false: if_true)
def select_lanes(builder: Any, flags: Vector, if_true: Vector, if_false: Any) -> Vector:
    """`np.where`. `if_false` is a vector or an int64."""
    return builder.select(flags, if_true, broadcast_scalar(builder, if_false, if_true.type))


@intrinsic(types.int64)
def to_bit_mask(builder: Any, flags: Vector) -> Any:
    """Bit `k` of the result is the flag of lane `k`."""
    return builder.zext(builder.bitcast(flags, ir.IntType(flags.type.count)), WORD)


def emit_minimum(builder: Any, left: Vector, right: Vector) -> Vector:
    return builder.select(builder.icmp_unsigned("<", left, right), left, right)


min_lanes = intrinsic(lambda left, right: left)(emit_minimum)
"""`np.minimum`."""


@intrinsic(lambda evens, odds: VectorType(2 * evens.lane_count, evens.lane_bits))
def interleave_lanes(builder: Any, evens: Vector, odds: Vector) -> Vector:
    lane_count = evens.type.count
    lanes = (lane + offset for lane in range(lane_count) for offset in (0, lane_count))
    return emit_shuffle(builder, evens, odds, lanes)


@intrinsic(lambda vector: vector)
def compute_prefix_sums(builder: Any, vector: Vector) -> Vector:
    """Inclusive prefix sums. The lane count must be a power of two."""
    lane_count = vector.type.count
    for power in range(lane_count.bit_length() - 1):
        shifted = range(lane_count - (1 << power), 2 * lane_count - (1 << power))
        vector = builder.add(vector, emit_shuffle(builder, vector.type(None), vector, shifted))
    return vector
