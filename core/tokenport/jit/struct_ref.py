"""Passes a NamedTuple of many arrays to kernels as one address, so that no call unboxes them."""

from typing import Any, Self, get_args

import numpy as np
from numba import types
from numba.core.imputils import lower_getattr
from numba.core.typing.templates import AttributeTemplate, infer_getattr
from numba.extending import NativeValue, models, register_model, unbox

from tokenport.jit.spans import Span, to_numba_type


class StructRef[T](int):
    """The integer is the struct's address. `value` is the tuple, in Python and in kernels."""

    value: T
    _fields: Any

    def __new__(cls, value: T) -> Self:
        fields = np.array(_to_words(value, to_numba_type(type(value))), np.int64)
        reference = super().__new__(cls, fields.ctypes.data)
        reference.value, reference._fields = value, fields
        return reference


def _to_words(value: Any, numba_type: Any) -> list[int]:
    """The 64-bit words of `value`, in Numba's memory layout."""
    if isinstance(numba_type, Span):
        return [value.ctypes.data, 8 * value.nbytes // numba_type.dtype.bitwidth]
    if isinstance(numba_type, types.BaseTuple):
        return [word for field in zip(value, numba_type, strict=True) for word in _to_words(*field)]
    return [int(np.array(value, numba_type.name).view(np.int64))]


class StructRefType(types.Type):
    def __init__(self, annotation: Any) -> None:
        self.struct_type = to_numba_type(get_args(annotation)[0])
        super().__init__(f"StructRef({self.struct_type})")


@register_model(StructRefType)
class _StructRefModel(models.PrimitiveModel):
    def __init__(self, manager: Any, reference: StructRefType) -> None:
        llvm_type = manager.lookup(reference.struct_type).get_value_type()
        super().__init__(manager, reference, llvm_type.as_pointer())


@infer_getattr
class _StructRefAttributes(AttributeTemplate):
    key = StructRefType

    def resolve_value(self, reference: StructRefType) -> Any:
        return reference.struct_type


@lower_getattr(StructRefType, "value")
def _lower_value(context: Any, builder: Any, reference: StructRefType, pointer: Any) -> Any:
    return builder.load(pointer)


@unbox(StructRefType)
def _unbox_reference(reference: StructRefType, address: Any, c: Any) -> Any:
    pointer = c.pyapi.long_as_voidptr(address)
    return NativeValue(c.builder.bitcast(pointer, c.context.get_value_type(reference)))
