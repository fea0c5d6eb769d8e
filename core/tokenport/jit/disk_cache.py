"""Caches compiled kernels on disk, in a directory keyed by the source of all that they call.

Numba's own cache misses changes in a callee's file, rejects a read-only directory, and runs
machine code from a corrupt file.
"""

import hashlib
import os
import pickle
import sys
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import llvmlite
import numba
from numba.core import serialize
from numba.core.compiler import CompileResult

from tokenport.jit.spans import BOUNDS_CHECK
from tokenport.runtime.cache import get_cache_directory, load_file, store_file

_VERSIONS = (numba.__version__, llvmlite.__version__, sys.implementation.cache_tag)


class KernelCache:
    def __init__(self, function: Callable[..., Any], signature: Any, context: Any) -> None:
        name = "checked-kernels" if BOUNDS_CHECK else "kernels"
        captured = [cell.cell_contents for cell in function.__closure__ or ()]
        processor = context.codegen().magic_tuple()
        digest = hashlib.sha256(repr((signature, processor)).encode() + serialize.dumps(captured))
        self.directory = get_cache_directory(name, function.__code__.co_filename, *_VERSIONS)
        stem = f"{function.__module__}.{function.__name__}.{function.__code__.co_firstlineno}"
        self._file, self._context = self.directory / f"{stem}-{digest.hexdigest()[:16]}", context

    def load(self) -> Any:
        """The kernel, or None. Unlike Numba's cache, this imports none of its compiler."""
        stored = load_file(self._file)
        return stored and CompileResult._rebuild(self._context, *pickle.loads(stored))

    def save(self, compiled: Any) -> None:
        assert not compiled.library.has_dynamic_globals, "the kernel embeds a process-local address"
        store_file(self._file, serialize.dumps(compiled._reduce()))

    def is_writable(self) -> bool:
        with suppress(OSError):
            self.directory.mkdir(parents=True, exist_ok=True)
        return os.access(self.directory, os.W_OK)
