"""Compiles the passes to cubins, which needs no GPU. Only this module imports numba-cuda."""

import re
from collections.abc import Callable
from functools import cache
from importlib import metadata
from types import SimpleNamespace
from typing import Any

import numpy as np
from numba import types

from tokenport.engines.gpu.passes import encode_misses
from tokenport.jit.decorators import get_parameter_types, override_global
from tokenport.jit.intrinsics import optimize_for_size
from tokenport.jit.spans import I64, to_numba_type
from tokenport.runtime.cache import get_cache_directory, load_or_build_file
from tokenport.runtime.forks import compile_lock
from tokenport.runtime.log import log

BLOCK_THREADS = 128
_LINKER_OPTIONS = {"max_register_count": 128, "ptxas_options": ["-v"], "no_cache": True}
_TOOLCHAIN = re.compile(r"numba|llvmlite|cuda[-_]|nvidia[-_](cuda|nvvm|nvjitlink)")


def load_cubin(body: Callable[..., None], capability: int) -> bytes:
    def build_cubin() -> bytes:
        log.info("compiling the GPU kernel %s; this happens once", body.__name__)
        return link_cubin(body, capability)[0]

    directory = get_cache_directory("cubins", __file__, *get_toolchain_versions())
    return load_or_build_file(directory / f"{body.__name__}-sm_{capability}", build_cubin)


@cache
def get_toolchain_versions() -> tuple[str, ...]:
    """The versions of the packages that compile a cubin. The extras install the toolkit too."""
    installed = (f"{package.name}=={package.version}" for package in metadata.distributions())
    return tuple(sorted(set(filter(_TOOLCHAIN.match, installed))))


def link_cubin(body: Callable[..., None], capability: int) -> tuple[bytes, str]:
    """The cubin, and the compiler's report on its registers and local memory.

    A driver rejects PTX from a toolkit newer than itself, but loads its cubins.
    """
    from cuda.core import Linker, LinkerOptions, ObjectCode

    options = LinkerOptions(arch=f"sm_{capability}", **_LINKER_OPTIONS)
    linker = Linker(ObjectCode.from_ptx(_compile_ptx(body).encode()), options=options)
    return bytes(linker.link("cubin").code), linker.get_info_log()


@cache
def _compile_ptx(body: Callable[..., None]) -> str:
    """A kernel with the name of `body` that calls it for each index; see `Device.bind_pass`."""
    from numba import cuda
    from numba.cuda import dispatcher

    diverges = body is encode_misses

    def run_indexes(max_count: int, count: I64, arguments: Any) -> None:
        if diverges:
            optimize_for_size()
        index, end = cuda.grid(1), count[0] if len(count) else max_count
        while index < end:
            body(index, *arguments)
            index += cuda.gridsize(1)

    arguments_type = types.Tuple(get_parameter_types(body)[1:])
    signature = types.void(types.int64, to_numba_type(I64), arguments_type)
    # The passes need nothing newer, and numba-cuda queries the device for each nested function.
    device = SimpleNamespace(compute_capability=(7, 5))
    fixed_device = override_global(dispatcher, "get_current_device", lambda: device)
    # numba-cuda 0.30 refers to `row_stack` while compiling, and NumPy 2.5 lacks it.
    with compile_lock, fixed_device, override_global(np, "row_stack", np.vstack):
        ptx: str = cuda.compile_ptx(run_indexes, signature, cc=device.compute_capability)[0]
    return ptx.replace(re.findall(r"\.entry\s+(\w+)", ptx)[0], body.__name__)
