"""Inside a kernel, an array is a span: a pointer and a length.

A span supports only `len`, indexing and slicing. It has no negative indexes, shapes or reference
counts, which cost instructions on the CPU and registers on the GPU. Integers of every width are
read as int64, which avoids Numba's rules for mixing signed and unsigned types.
With TOKENPORT_BOUNDS_CHECK=1, any access outside a span raises IndexError.
"""

import operator
import os
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.imputils import lower_builtin
from numba.core.typing.templates import AbstractTemplate, infer_global
from numba.extending import NativeValue, models, register_model, unbox
from numpy.typing import NDArray

U8 = NDArray[np.uint8]
I32 = NDArray[np.int32]
I64 = NDArray[np.int64]
F64 = NDArray[np.float64]

BOUNDS_CHECK = os.environ.get("TOKENPORT_BOUNDS_CHECK") == "1"
WORD, INT = ir.IntType(64), ir.IntType(32)


class Span(types.Type):
    """The Numba type. A `stride` above 1 interleaves the scratch memory of GPU threads."""

    def __init__(self, dtype: Any, stride: int = 1) -> None:
        self.dtype, self.stride = dtype, stride
        self.item_type = types.int64 if isinstance(dtype, types.Integer) else dtype
        super().__init__(f"Span({dtype}, {stride})")


@register_model(Span)
class _SpanModel(models.StructModel):
    def __init__(self, manager: Any, span: Span) -> None:
        members = [("data", types.CPointer(span.dtype)), ("length", types.int64)]
        super().__init__(manager, span, members)


class SpanValue:
    """A span during code generation. Every memory access gets its pointer from this class."""

    def __init__(self, context: Any, builder: Any, span_type: Span, value: Any) -> None:
        self._context, self._builder, self.type = context, builder, span_type
        self.data, self.length = builder.extract_value(value, 0), builder.extract_value(value, 1)
        self.element_bits: int = span_type.dtype.bitwidth

    def get_pointer(self, index: Any, count: Any = 1) -> Any:
        """A pointer to the `count` elements at `index`, checked if BOUNDS_CHECK is set."""
        builder = self._builder
        if BOUNDS_CHECK and not is_gpu_target(builder):
            count = WORD(count) if isinstance(count, int) else count
            is_negative = builder.icmp_signed("<", builder.or_(index, count), WORD(0))
            is_past_end = builder.icmp_signed(">", builder.add(index, count), self.length)
            with builder.if_then(builder.or_(is_negative, is_past_end), likely=False):
                message = f"access outside a {self.type} in {builder.function.name[:120]}"
                self._context.call_conv.return_user_exc(builder, IndexError, (message,))
        return builder.gep(self.data, [builder.mul(index, WORD(self.type.stride))], inbounds=True)

    def cast_pointer(self, index: Any, llvm_type: Any) -> Any:
        """A pointer to one integer or vector of `llvm_type` that starts at element `index`."""
        is_vector = isinstance(llvm_type, ir.VectorType)
        bit_count = llvm_type.count * llvm_type.element.width if is_vector else llvm_type.width
        pointer = self.get_pointer(index, bit_count // self.element_bits)
        return self._builder.bitcast(pointer, llvm_type.as_pointer())


def to_numba_type(annotation: Any) -> Any:
    """The type that a kernel sees for a number, an array alias above, or a NamedTuple of those."""
    if annotation in (int, bool, float):
        return types.float64 if annotation is float else types.int64
    if hasattr(annotation, "_fields"):
        members = [to_numba_type(member) for member in annotation.__annotations__.values()]
        return types.BaseTuple.from_types(members, annotation)
    dtypes = {U8: types.uint8, I32: types.int32, I64: types.int64, F64: types.float64}
    return Span(dtypes[annotation])


def is_gpu_target(builder: Any) -> bool:
    return bool(builder.module.triple.startswith("nvptx"))


def make_span(builder: Any, data: Any, length: Any) -> Any:
    return cgutils.make_anonymous_struct(builder, [data, length])


@infer_global(len)
class _LengthTyping(AbstractTemplate):
    def generic(self, args: Any, keywords: Any) -> Any:
        return types.int64(*args) if isinstance(args[0], Span) else None


@infer_global(operator.getitem)
class _GetItemTyping(AbstractTemplate):
    def generic(self, args: Any, keywords: Any) -> Any:
        span, index = args
        if not isinstance(span, Span):
            return None
        if isinstance(index, types.SliceType):
            return span(span, types.slice2_type)
        return span.item_type(span, types.int64)


@infer_global(operator.setitem)
class _SetItemTyping(AbstractTemplate):
    def generic(self, args: Any, keywords: Any) -> Any:
        span = args[0]
        return types.none(span, types.int64, span.item_type) if isinstance(span, Span) else None


@lower_builtin(len, Span)
def _lower_length(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    return builder.extract_value(args[0], 1)


@lower_builtin(operator.getitem, Span, types.Integer)
def _lower_get_item(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    span = SpanValue(context, builder, signature.args[0], args[0])
    element = builder.load(span.get_pointer(args[1]))
    return context.cast(builder, element, span.type.dtype, span.type.item_type)


@lower_builtin(operator.getitem, Span, types.SliceType)
def _lower_slice(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    span = SpanValue(context, builder, signature.args[0], args[0])
    bounds = context.make_helper(builder, signature.args[1], args[1])
    is_inside = builder.icmp_signed("<", bounds.stop, span.length)
    length = builder.sub(builder.select(is_inside, bounds.stop, span.length), bounds.start)
    return make_span(builder, span.get_pointer(bounds.start, length), length)


@lower_builtin(operator.setitem, Span, types.Integer, types.Number)
def _lower_set_item(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    span = SpanValue(context, builder, signature.args[0], args[0])
    element = context.cast(builder, args[2], span.type.item_type, span.type.dtype)
    builder.store(element, span.get_pointer(args[1]))
    return context.get_dummy_value()


@unbox(Span)
def _unbox_span(span: Span, array: Any, c: Any) -> Any:
    """Views the memory of a contiguous NumPy array, of any shape and dtype, as a `span`."""
    builder = c.builder
    view = cgutils.create_struct_proxy(types.Array(span.dtype, 1, "C"))(c.context, builder)
    # The adaptor writes a length and a stride for each dimension; this buffer fits three.
    buffer = cgutils.alloca_once(builder, WORD, size=16)
    status = c.pyapi.numba_array_adaptor(array, builder.bitcast(buffer, c.pyapi.voidptr))
    is_error = cgutils.is_not_null(builder, status)
    with builder.if_then(is_error, likely=False):
        c.pyapi.err_set_string("PyExc_TypeError", "a span argument must be a NumPy array")
    view._setvalue(builder.load(builder.bitcast(buffer, view._getpointer().type)))
    length = builder.sdiv(builder.mul(view.nitems, view.itemsize), WORD(span.dtype.bitwidth // 8))
    return NativeValue(make_span(builder, view.data, length), is_error=is_error)
