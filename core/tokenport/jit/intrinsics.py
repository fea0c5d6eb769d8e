"""Machine operations that Python cannot express. They compile for the CPU and the GPU."""

import inspect
from collections.abc import Callable
from functools import wraps
from typing import Annotated, Any

from llvmlite import ir
from numba import extending, types
from numba.core import cgutils

from tokenport.jit.spans import INT, WORD, Span, SpanValue, is_gpu_target, make_span

WARP_SIZE = 32
UINT16 = ir.IntType(16)
Int = Annotated[Any, types.int64]
Bool = Annotated[Any, types.boolean]
Float = Annotated[Any, types.float64]
_Function = Callable[..., Any]
numba_intrinsic: Callable[[_Function], Callable[..., Any]] = extending.intrinsic


def intrinsic(result: Any) -> Callable[[_Function], Callable[..., Any]]:
    """Makes `emit(builder, *arguments)`, which generates LLVM IR, callable from kernels.

    Kernels omit `builder`; `builder.numba_context` is the target context. A parameter annotated
    `Int`, `Bool` or `Float` is an LLVM value converted to that type, and `Any` one of the caller's
    type. `int` is a compile-time constant, and a span arrives as a `SpanValue`.
    `result` is the Numba return type, or a function of the arguments' types and constants.
    """

    def decorate(emit: _Function) -> _Function:
        _, *parameters = inspect.signature(emit).parameters.values()
        hints = [parameter.annotation for parameter in parameters]

        @wraps(emit)
        def resolve_types(_: Any, *actual_types: Any) -> Any:
            pairs = list(zip(hints, actual_types, strict=True))
            argument_types = [getattr(hint, "__metadata__", [actual])[0] for hint, actual in pairs]
            static = [actual.literal_value if hint is int else actual for hint, actual in pairs]

            def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
                builder.numba_context, arguments = context, list(values)
                for index, hint in enumerate(hints):
                    if hint is SpanValue:
                        arguments[index] = SpanValue(context, builder, static[index], values[index])
                    elif hint is int:
                        arguments[index] = static[index]
                return emit(builder, *arguments)

            result_type = result if isinstance(result, types.Type) else result(*static)
            return result_type(*argument_types), lower

        function: _Function = extending.intrinsic(prefer_literal=int in hints)(resolve_types)
        return function

    return decorate


def emit_call(builder: Any, name: str, result_type: Any, *args: Any) -> Any:
    """Emits a call to the LLVM or C function `name`."""
    function_type = ir.FunctionType(result_type, [arg.type for arg in args])
    return builder.call(cgutils.get_or_insert_function(builder.module, function_type, name), args)


def emit_unaligned_load(builder: Any, pointer: Any, word_count: int) -> Any:
    """Loads a vector of `word_count` 64-bit words. The GPU may also read the next eight bytes."""
    vector_type = ir.VectorType(WORD, word_count)
    if not is_gpu_target(builder):
        return builder.load(builder.bitcast(pointer, vector_type.as_pointer()), align=1)
    # A GPU loads only aligned words, so each result word is combined from two of them.
    misalignment = builder.and_(builder.ptrtoint(pointer, WORD), WORD(7))
    start = builder.gep(builder.bitcast(pointer, cgutils.voidptr_t), [builder.neg(misalignment)])
    aligned = builder.bitcast(start, WORD.as_pointer())
    words = [builder.load(builder.gep(aligned, [WORD(index)])) for index in range(word_count + 1)]
    shift, result = builder.mul(misalignment, WORD(8)), vector_type(ir.Undefined)
    for index in range(word_count):
        high = builder.shl(builder.shl(words[index + 1], WORD(1)), builder.sub(WORD(63), shift))
        word = builder.or_(builder.lshr(words[index], shift), high)
        result = builder.insert_element(result, word, INT(index))
    return result


@intrinsic(types.int64)
def load_word(builder: Any, text: SpanValue, index: Int) -> Any:
    """The eight bytes at `text[index]`, little-endian."""
    words = emit_unaligned_load(builder, text.get_pointer(index, 8), 1)
    return builder.extract_element(words, INT(0))


@intrinsic(types.none)
def store_word(builder: Any, span: SpanValue, index: Int, word: Int) -> None:
    """Stores 64 bits at `span[index]`, which need not be aligned. CPU only."""
    builder.store(word, span.cast_pointer(index, WORD), align=1)


@intrinsic(types.int64)
def load_byte_pair(builder: Any, text: SpanValue, index: Int) -> Any:
    """`text[index] | text[index + 1] << 8`, in one load."""
    return builder.zext(builder.load(text.cast_pointer(index, UINT16), align=1), WORD)


@intrinsic(types.none)
def prefetch(builder: Any, span: SpanValue, index: Int) -> None:
    """Starts loading `span[index]` into the CPU's cache. Does nothing on the GPU."""
    pointer = builder.bitcast(span.get_pointer(index), cgutils.voidptr_t)
    if not is_gpu_target(builder):
        emit_call(builder, "llvm.prefetch.p0", ir.VoidType(), pointer, INT(0), INT(3), INT(1))


def _emit_select(builder: Any, condition: Bool, if_true: Int, if_false: Int) -> Any:
    selected = builder.select(condition, if_true, if_false)
    if not is_gpu_target(builder):
        selected.set_metadata("unpredictable", builder.module.add_metadata([]))
    return selected


select_branchless: Callable[[Any, Any, Any], int] = intrinsic(types.int64)(_emit_select)
"""`if_true if condition else if_false` without a branch, for unpredictable conditions."""


def multiply_wrapping(left: int, right: int) -> int:
    """The product's low 64 bits. Overflow of `*` is undefined in a kernel; NumPy arrays wrap."""
    return left * right


@extending.type_callable(multiply_wrapping)
def _type_multiply_wrapping(_: Any) -> Any:
    return lambda left, right: types.int64 if isinstance(left, types.Integer) else None


@extending.lower_builtin(multiply_wrapping, types.Integer, types.Integer)
def _lower_multiply_wrapping(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    return builder.mul(*args)


@intrinsic(types.int64)
def count_set_bits(builder: Any, word: Int) -> Any:
    return builder.ctpop(word)


@intrinsic(types.int64)
def count_trailing_zeros(builder: Any, word: Int) -> Any:
    """The position of the lowest set bit, or 64 if `word` is 0."""
    return builder.cttz(word, cgutils.false_bit)


@intrinsic(types.int64)
def find_highest_bit(builder: Any, word: Int) -> Any:
    """The position of the highest set bit, or -1 if `word` is 0."""
    return builder.sub(WORD(63), builder.ctlz(word, cgutils.false_bit))


@intrinsic(types.int64)
def float_to_bits(builder: Any, value: Float) -> Any:
    return builder.bitcast(value, WORD)


@intrinsic(types.float64)
def bits_to_float(builder: Any, bits: Int) -> Any:
    return builder.bitcast(bits, ir.DoubleType())


def _emit_atomic(builder: Any, operation: str, span: SpanValue, index: Int, operand: Int) -> Any:
    context, pointer = builder.numba_context, span.get_pointer(index)
    operand = context.cast(builder, operand, types.int64, span.type.dtype)
    previous = builder.atomic_rmw(operation, pointer, operand, "monotonic")
    return context.cast(builder, previous, span.type.dtype, types.int64)


@intrinsic(types.int64)
def atomic_add(builder: Any, span: SpanValue, index: Int, amount: Int) -> Any:
    """Adds `amount` to `span[index]`, and returns the previous value."""
    return _emit_atomic(builder, "add", span, index, amount)


@intrinsic(types.int64)
def atomic_or(builder: Any, span: SpanValue, index: Int, bits: Int) -> Any:
    return _emit_atomic(builder, "or", span, index, bits)


@intrinsic(types.int64)
def load_atomic(builder: Any, span: SpanValue, index: Int) -> Any:
    """A relaxed load of the 64 bits at `span[index]`, which must be aligned."""
    pointer = span.cast_pointer(index, WORD)
    if is_gpu_target(builder):
        return builder.load(pointer)
    return builder.load_atomic(pointer, "monotonic", 8)


@intrinsic(types.none)
def store_atomic(builder: Any, span: SpanValue, index: Int, word: Int) -> None:
    builder.store_atomic(word, span.cast_pointer(index, WORD), "monotonic", 8)


@intrinsic(types.none)
def fence_acquire(builder: Any) -> None:
    """Orders previous loads before all subsequent accesses. It needs no instruction on x86."""
    builder.fence("acquire")


@intrinsic(types.none)
def fence_release(builder: Any) -> None:
    """Orders all previous accesses before subsequent stores."""
    builder.fence("release")


@intrinsic(Span(types.uint8))
def view_memory(builder: Any, address: Int, byte_count: Int) -> Any:
    """The byte span at `address`. The caller must keep that memory alive."""
    return make_span(builder, builder.inttoptr(address, cgutils.voidptr_t), byte_count)


@intrinsic(lambda span, lane: Span(span.dtype, WARP_SIZE))
def view_lane(builder: Any, span: SpanValue, lane: Int) -> Any:
    """`span[lane::WARP_SIZE]`: threads of a warp that use the same index share cache lines."""
    return make_span(builder, span.get_pointer(lane), builder.sdiv(span.length, WORD(WARP_SIZE)))


@intrinsic(types.none)
def copy_span(builder: Any, source: SpanValue, target: SpanValue) -> None:
    """Copies all of `source` to the start of `target`. They must not overlap."""
    assert source.type == target.type, f"cannot copy a {source.type} to a {target.type}"
    pointers = (span.get_pointer(WORD(0), source.length) for span in (target, source))
    cgutils.raw_memcpy(builder, *pointers, source.length, source.element_bits // 8)


def emit_kernel_call(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    """`args` are a kernel's address and a tuple of its arguments. Returns status and result."""
    convention, argument_types = context.call_conv, tuple(signature.args[1])
    pointer_type = convention.get_function_type(types.int64, argument_types).as_pointer()
    callee, values = builder.inttoptr(args[0], pointer_type), cgutils.unpack_tuple(builder, args[1])
    return convention.call_function(builder, callee, types.int64, argument_types, values)


@numba_intrinsic
def call_kernel(_: Any, address: Any, arguments: Any) -> Any:
    """Calls the kernel at `Kernel.get_address()`, which must take `arguments` and return an int.

    A `StructRef` may be passed as a plain integer.
    """

    def lower(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        status, result = emit_kernel_call(context, builder, signature, args)
        with builder.if_then(status.is_error, likely=False):
            context.call_conv.return_status_propagate(builder, status)
        return result

    return types.int64(types.int64, arguments), lower


@intrinsic(types.none)
def optimize_for_size(builder: Any) -> None:
    """Disables loop unrolling in the caller, since divergent warps miss the instruction cache."""
    builder.function.attributes.add("optsize")
