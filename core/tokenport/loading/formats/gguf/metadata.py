"""Reads the key-value metadata at the start of a GGUF file, and none of its tensors.

The `gguf` package is not used: it builds two arrays for each string, which takes seconds for a
vocabulary, and it requires the tensors to be present.
"""

import mmap
import os
import struct
from pathlib import Path
from typing import Any

from tokenport.errors import LoadError
from tokenport.loading.config_files import Config
from tokenport.loading.conversion.builders import MAX_ID_COUNT
from tokenport.runtime.cache import get_cache_directory, load_or_build_file

_MAX_BYTES, _MAX_KEY_COUNT, _MAX_ITEM_COUNT = 128 << 20, 1 << 16, 2 * MAX_ID_COUNT
_STRING, _ARRAY = 8, 9
_STRUCT_CODES = dict(enumerate("BbHhIif?")) | dict(enumerate("Qqd", 10))  # By GGUF value type.
_LENGTH = struct.Struct("<Q")


def read_metadata_bytes(path: Path) -> bytes:
    """Finding the metadata's end takes a scan of every string, so its size is cached on disk."""
    with path.open("rb") as stream:

        def measure_size() -> int:
            with mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ) as data:
                (parser := MetadataParser(data)).parse_values()
                return parser.position

        status = os.fstat(stream.fileno())
        name = f"{status.st_dev}-{status.st_ino}-{status.st_size}-{status.st_ctime_ns}"
        cache_file = get_cache_directory("gguf", __file__) / name
        return stream.read(load_or_build_file(cache_file, measure_size))


class MetadataParser:
    def __init__(self, data: bytes | mmap.mmap) -> None:
        self._data, self._end = data, min(len(data), _MAX_BYTES)
        self.position, self._item_count = 0, 0

    def parse_values(self) -> Config:
        """The values by key. Strings are returned as bytes."""
        if (version := self._read_struct("4sI")[1]) not in (2, 3):
            raise LoadError(f"GGUF version {version} is not supported, only little-endian 2 and 3")
        if (key_count := self._read_struct("QQ")[1]) > _MAX_KEY_COUNT:
            raise LoadError(f"its metadata has {key_count} keys; the limit is {_MAX_KEY_COUNT}")
        keys = (self._read_strings(1)[0].decode(errors="replace") for _ in range(key_count))
        return {key: self._read_value() for key in keys}

    def _read_value(self) -> Any:
        if (value_type := self._read_struct("I")[0]) != _ARRAY:
            return self._read_items(value_type, 1)[0]
        value_type, count = self._read_struct("IQ")
        self._item_count += count
        if self._item_count > _MAX_ITEM_COUNT:
            raise LoadError(f"an array of {count} items exceeds the total limit, {_MAX_ITEM_COUNT}")
        return self._read_items(value_type, count)

    def _read_items(self, value_type: int, count: int) -> list[Any]:
        if value_type == _STRING:
            return self._read_strings(count)
        if value_type not in _STRUCT_CODES:
            raise LoadError(f"its metadata has a value of type {value_type}, so it is corrupt")
        return list(self._read_struct(f"{count}{_STRUCT_CODES[value_type]}"))

    def _read_struct(self, layout: str) -> tuple[Any, ...]:
        start, self.position = self.position, self.position + struct.calcsize(f"<{layout}")
        if self.position > self._end:
            raise self._make_overrun_error()
        return struct.unpack_from(f"<{layout}", self._data, start)

    def _read_strings(self, count: int) -> list[bytes]:
        data, position, end, strings = self._data, self.position, self._end, []
        for _ in range(count):
            start = position + _LENGTH.size
            if start > end or (position := start + _LENGTH.unpack_from(data, position)[0]) > end:
                raise self._make_overrun_error()
            strings.append(data[start:position])
        self.position = position
        return strings

    def _make_overrun_error(self) -> LoadError:
        if self._end == _MAX_BYTES:
            return LoadError(f"its metadata is corrupt, or over {_MAX_BYTES >> 20} MiB")
        return LoadError(f"it ends at byte {self._end}, within its metadata, so it is truncated")
