"""The subset of Python that kernels are written in. It compiles for the CPU and the GPU."""

from tokenport.jit.decorators import (
    Kernel,
    bulk_kernel,
    compile_kernels,
    gil_kernel,
    inline_function,
    kernel,
)
from tokenport.jit.spans import F64, I32, I64, U8

__all__ = ["F64", "I32", "I64", "U8"]
__all__ += ["Kernel", "bulk_kernel", "compile_kernels", "gil_kernel", "inline_function", "kernel"]
