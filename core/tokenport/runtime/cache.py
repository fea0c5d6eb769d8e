"""The disk cache of compiled kernels and tables. Anything missing from it is rebuilt.

A file is a checksum, the number of its buffers, their sizes, and the buffers: a pickle, and then
the memory of each array in it. Files are never modified, only replaced or removed, so a mapping
of one stays valid.
"""

import hashlib
import mmap
import os
import pickle
import re
import shutil
import struct
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

from tokenport.runtime.log import log

# The linter allows no other way to import our own modules. Parsing them would slow every start.
_IMPORT = re.compile(r"^ *from (tokenport\w*)([\w.]*) import (\([^)]*|.*)", re.MULTILINE)
_KEY_DIGITS, _CHECKSUM_BYTES, _ALIGNMENT = 16, 32, 64
_RETENTION_SECONDS = 14 * 24 * 3600


@cache
def get_cache_directory(name: str, source: str, *versions: str) -> Path:
    """For what the file `source` builds. The path depends on `versions` and on `find_sources`."""
    digest = hashlib.sha256(repr(versions).encode())
    for content in sorted(map(_read_bytes, find_sources(Path(source)))):
        digest.update(content)
    directory = _get_cache_root() / f"{name}-{digest.hexdigest()[:_KEY_DIGITS]}"
    with suppress(OSError):
        os.utime(directory)  # `_prune_versions` reads this time.
    return directory


def find_sources(file: Path) -> set[Path]:
    """`file` and the project modules that it imports transitively, which compiled code inlines."""
    sources, pending = {file}, [file]
    while pending:
        imported = _find_imports(pending.pop()) - sources
        sources |= imported
        pending += imported
    return sources


@cache
def _find_imports(file: Path) -> set[Path]:
    files = set()
    for package, submodule, names in _IMPORT.findall(_read_bytes(file).decode()):
        module = sys.modules[package].__path__[0] + submodule.replace(".", "/")
        # Strings, because a `Path` for each candidate would add a tenth to the import time.
        for stem in (module, *(f"{module}/{name}" for name in re.findall(r"\w+", names))):
            files |= {f"{stem}.py", f"{stem}/__init__.py"}
    return set(map(Path, filter(os.path.isfile, files)))


_read_bytes = cache(Path.read_bytes)


def _get_cache_root() -> Path:
    if configured := os.environ.get("TOKENPORT_CACHE_DIR"):
        return Path(configured)
    try:
        return Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser() / "tokenport"
    except RuntimeError:  # Without a home directory, no directory is safe from other users.
        return Path(os.devnull)


def load_or_build_file[T](file: Path, build: Callable[[], T]) -> T:
    """Loads `file`. If it is missing or corrupt, first stores the result of `build` in it."""
    value: T | None = load_file(file)
    if value is not None:
        return value
    store_file(file, built := build())
    value = load_file(file)
    return built if value is None else value


def load_file(file: Path) -> Any:
    """Returns None if `file` is missing or corrupt.

    Arrays are read-only views of the file: processes share them, and only the pages that are
    read become resident. For that reason the checksum is not taken from the mapping.
    """
    try:
        with file.open("rb") as stream:
            if stream.read(_CHECKSUM_BYTES) != hashlib.file_digest(stream, "sha256").digest():
                return None
            view = memoryview(mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ))
    except OSError:
        return None
    (count,) = struct.unpack_from("<q", view, _CHECKSUM_BYTES)
    _, *sizes = struct.unpack_from(f"<{1 + count}q", view, _CHECKSUM_BYTES)
    buffers, end = [], _CHECKSUM_BYTES + 8 * (1 + count)
    for size in sizes:
        start = end + (-end % _ALIGNMENT)
        buffers.append(view[start : (end := start + size)])
    return pickle.loads(buffers[0], buffers=buffers[1:])


def store_file(file: Path, value: Any) -> None:
    arrays: list[pickle.PickleBuffer] = []
    pickled = pickle.dumps(value, protocol=5, buffer_callback=arrays.append)
    buffers = [memoryview(pickled), *(array.raw() for array in arrays)]
    sizes = list(map(len, buffers))
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        _prune_versions(file.parent)
        with tempfile.TemporaryDirectory(dir=file.parent) as directory:
            with (temporary_file := Path(directory) / file.name).open("w+b") as stream:
                stream.seek(_CHECKSUM_BYTES)
                stream.write(struct.pack(f"<{1 + len(sizes)}q", len(sizes), *sizes))
                for buffer in buffers:
                    stream.write(bytes(-stream.tell() % _ALIGNMENT))
                    stream.write(buffer)
                stream.seek(_CHECKSUM_BYTES)
                checksum = hashlib.file_digest(stream, "sha256").digest()
                stream.seek(0)
                stream.write(checksum)
            temporary_file.replace(file)
    except OSError as error:
        _warn_once(
            f"cannot write to the cache in {_get_cache_root()}, so the next start will be slow "
            f"too; TOKENPORT_CACHE_DIR can name another directory: {error.strerror}"
        )


@cache
def _prune_versions(directory: Path) -> None:
    """Removes the directories of this name that other versions have not used for two weeks."""
    for other in directory.parent.glob(directory.name[:-_KEY_DIGITS] + "[0-9a-f]" * _KEY_DIGITS):
        with suppress(OSError):
            if other != directory and other.stat().st_mtime < time.time() - _RETENTION_SECONDS:
                shutil.rmtree(other)


_warn_once = cache(log.warning)
