"""Intrinsics for the native thread pool. They compile for the CPU only."""

import sys
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from tokenport.jit import intrinsics
from tokenport.jit.intrinsics import Int, emit_call, emit_kernel_call, intrinsic, numba_intrinsic
from tokenport.jit.spans import WORD, SpanValue, to_numba_type

RAISED = -1

# CPython's portable thread API. None of these functions needs the GIL or a thread state.
_HANDLE = types.int64
start_thread = types.ExternalFunction("PyThread_start_new_thread", _HANDLE(_HANDLE, _HANDLE))
allocate_lock = types.ExternalFunction("PyThread_allocate_lock", _HANDLE())
acquire_lock = types.ExternalFunction("PyThread_acquire_lock", types.intc(_HANDLE, types.intc))
release_lock = types.ExternalFunction("PyThread_release_lock", types.void(_HANDLE))
_YIELD_FUNCTION = "SwitchToThread" if sys.platform == "win32" else "sched_yield"
yield_core = types.ExternalFunction(_YIELD_FUNCTION, types.intc())


@intrinsic(types.none)
def pause_core(builder: Any) -> None:
    """x86's spin loop hint, which takes tens of nanoseconds."""
    if builder.module.triple.startswith("x86"):
        emit_call(builder, "llvm.x86.sse2.pause", ir.VoidType())


@intrinsic(types.boolean)
def compare_exchange(builder: Any, span: SpanValue, index: Int, expected: Int, value: Int) -> Any:
    """Atomically stores `value` if the 64 bits at `span[index]` equal `expected`."""
    outcome = builder.cmpxchg(span.cast_pointer(index, WORD), expected, value, "seq_cst")
    return builder.extract_value(outcome, 1)


@intrinsic(types.int64)
def store_struct(builder: Any, value: Any) -> Any:
    """Copies the NamedTuple `value` to the calling kernel's stack, and returns its address."""
    return builder.ptrtoint(cgutils.alloca_once_value(builder, value), WORD)


@numba_intrinsic
def load_struct(_: Any, address: Any, struct_class: Any) -> Any:
    """The `struct_class` tuple at an `address` from `store_struct` or `StructRef`."""
    struct_type = to_numba_type(struct_class.instance_class)

    def lower(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        pointer_type = context.get_value_type(struct_type).as_pointer()
        return builder.load(builder.inttoptr(args[0], pointer_type))

    return struct_type(types.int64, struct_class), lower


@numba_intrinsic
def compile_trampoline(_: Any, closure: Any, first_argument: Any) -> Any:
    """The address of a kernel that takes the address of such a `closure`, and a `first_argument`.

    A closure is a kernel's address and a tuple of its other arguments.
    """

    def call_closure(pointer: Any, argument: Any) -> Any:
        return intrinsics.call_kernel(pointer[0][0], (argument,) + pointer[0][1])

    def lower(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        trampoline_type = types.int64(types.CPointer(closure), first_argument)
        compiled = context.compile_subroutine(builder, call_closure, trampoline_type)
        return builder.ptrtoint(context.declare_function(builder.module, compiled.fndesc), WORD)

    return types.int64(closure, first_argument), lower


@numba_intrinsic
def try_call_kernel(_: Any, address: Any, arguments: Any) -> Any:
    """As `call_kernel`, but returns RAISED instead of propagating an exception."""

    def lower(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        status, result = emit_kernel_call(context, builder, signature, args)
        return builder.select(status.is_error, WORD(RAISED), result)

    return types.int64(types.int64, arguments), lower
