"""`inline_function` marks a function that kernels call; `kernel` marks one that Python calls."""

import gc
import inspect
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from types import ModuleType
from typing import Any, get_origin

from numba import config, njit
from numba.core.codegen import JITCodeLibrary
from numba.core.compiler import Compiler
from numba.extending import register_jitable

from tokenport.jit.disk_cache import KernelCache
from tokenport.jit.spans import to_numba_type
from tokenport.jit.struct_ref import StructRef, StructRefType
from tokenport.runtime.cgroups import available_cores, get_cgroup_memory_limit
from tokenport.runtime.forks import compile_lock
from tokenport.runtime.log import log

# Without reference counting (`_nrt`), an inlined call has no overhead.
_OPTIONS = {"_nrt": False, "error_model": "numpy", "no_cfunc_wrapper": True}
_MAX_COMPILER_PROCESSES, _BYTES_PER_COMPILER = 4, 1 << 30
_declared: list["Kernel[Any, Any]"] = []


@contextmanager
def override_global(module: ModuleType, name: str, value: Any) -> Iterator[None]:
    """Sets `module.name`, which need not exist. Numba offers some settings only as globals."""
    namespace = vars(module)
    previous = {name: namespace[name]} if name in namespace else {}
    namespace[name] = value
    try:
        yield
    finally:
        if previous:
            namespace.update(previous)
        else:
            del namespace[name]


class _InlineOnlyLibrary(JITCodeLibrary):
    def _optimize_final_module(self) -> None:
        """The calling kernel is optimized as a whole."""

    def _finalize_final_module(self) -> None:
        self._finalized = True


class _InlineOnlyCompiler(Compiler):
    """Generates only the LLVM IR that callers inline.

    Numba would also optimize each function with its callees, and emit machine code that never
    runs. That takes two fifths of the compile time and makes no kernel faster.
    """

    def compile_extra(self, function: Callable[..., Any]) -> Any:
        state = self.state
        state.flags.no_compile = True
        state.library = _InlineOnlyLibrary(state.targetctx.codegen(), "inline")
        compiled = super().compile_extra(function)
        # Never called: it is the key by which callers find the code, and must be a builtin.
        entry_point = object().__sizeof__
        state.targetctx.insert_user_function(entry_point, compiled.fndesc, [compiled.library])
        return compiled._replace(entry_point=entry_point)


def inline_function[**P, R](function: Callable[P, R]) -> Callable[P, R]:
    """`function` must not allocate, recurse or use Python objects."""
    register_jitable(forceinline=True, pipeline_class=_InlineOnlyCompiler, **_OPTIONS)(function)
    return function


def get_parameter_types(function: Callable[..., Any]) -> tuple[Any, ...]:
    hints = [parameter.annotation for parameter in inspect.signature(function).parameters.values()]
    return tuple(
        StructRefType(hint) if get_origin(hint) is StructRef else to_numba_type(hint)
        for hint in hints
    )


class Kernel[**P, R]:
    """`run` calls the compiled function directly. Annotations replace Numba's type dispatch."""

    def __init__(
        self,
        function: Callable[P, R],
        signature: tuple[Any, ...] | None = None,
        *,
        needs_gil: bool = False,
        vectorize_loops: bool = False,
    ) -> None:
        self.module, self.name = function.__module__, f"{function.__module__}.{function.__name__}"
        self._signature = signature or get_parameter_types(function)
        self._vectorize_loops = vectorize_loops
        self._dispatcher = njit(nogil=not needs_gil, **_OPTIONS)(function)
        self.cache = KernelCache(function, self._signature, self._dispatcher.targetctx)
        self.run: Callable[P, R] = self._compile_and_run
        if self.module.startswith("tokenport"):
            _declared.append(self)

    def load(self) -> bool:
        """Loads the kernel from the disk cache if necessary. Returns whether it is ready to run."""
        with compile_lock:
            if not self._dispatcher.overloads and (cached := self.cache.load()) is not None:
                self._dispatcher.add_overload(cached)
                self.run = cached.entry_point
            return bool(self._dispatcher.overloads)

    def compile(self) -> None:
        with compile_lock:
            if not self.load():
                log.info("compiling the kernel %s; this happens once", self.name)
                # Most loops cover one word of text, where vectorization costs more than it saves.
                with override_global(config, "LOOP_VECTORIZE", self._vectorize_loops):
                    self.run = self._dispatcher.compile(self._signature)
                self.cache.save(*self._dispatcher.overloads.values())

    def get_address(self) -> int:
        """The address for `call_kernel`, which calls a separately compiled kernel."""
        self.compile()
        (compiled,) = self._dispatcher.overloads.values()
        return int(compiled.library.get_pointer_to_function(compiled.fndesc.llvm_func_name))

    def _compile_and_run(self, *args: P.args, **keywords: P.kwargs) -> R:
        self.compile()
        return self.run(*args, **keywords)


def kernel[**P, R](function: Callable[P, R]) -> Kernel[P, R]:
    """A kernel is compiled on first use, cached on disk, and runs without the GIL."""
    return Kernel(function)


def bulk_kernel[**P, R](function: Callable[P, R]) -> Kernel[P, R]:
    """A kernel whose loops are long enough to gain from vectorization."""
    return Kernel(function, vectorize_loops=True)


def gil_kernel[**P, R](function: Callable[P, R]) -> Kernel[P, R]:
    """A kernel that calls into CPython, and therefore holds the GIL."""
    return Kernel(function, needs_gil=True)


def compile_kernels(exclude: Collection[Kernel[Any, Any]] = ()) -> None:
    """Loads or compiles the kernels of all modules imported so far.

    Child processes fill the cache, since the compiler uses one core and never frees its 130 MB.
    """
    missing = [each for each in _declared if each not in exclude and not each.load()]
    if missing and missing[0].cache.is_writable():
        log.info("compiling the kernels, for up to a minute; this happens once")
        modules = ", ".join({each.module for each in missing})
        names = [each.name for each in missing]
        program = f"import {modules}, {__name__} as jit; jit._compile_in_child()"
        environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
        memory_limit = (get_cgroup_memory_limit() or sys.maxsize) // _BYTES_PER_COMPILER
        count = max(min(available_cores(), memory_limit, len(missing), _MAX_COMPILER_PROCESSES), 1)
        with tempfile.TemporaryDirectory(dir=missing[0].cache.directory) as lock_directory:
            command = [sys.executable, "-P", "-c", program, lock_directory, *names]
            for child in [subprocess.Popen(command, env=environment) for _ in range(count)]:
                child.wait()
    for each in missing:
        each.compile()


def _compile_in_child() -> None:
    """Compiles each kernel named in `sys.argv` whose lock file this process creates first."""
    gc.set_threshold(20_000)  # At the default threshold, collections take a tenth of the time.
    lock_directory, *names = sys.argv[1:]
    for each in _declared:
        if each.name in names:
            with suppress(FileExistsError):
                Path(lock_directory, each.name).touch(exist_ok=False)
                each.compile()
