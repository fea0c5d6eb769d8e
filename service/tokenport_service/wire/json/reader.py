"""Parses a JSON object of any size in steps of bounded time and memory.

orjson holds the GIL until it finishes, and its objects can take thirty times their JSON size. So a
large list or object is parsed in slices of members, each checked against the limits first. Fields
with texts or ids go to the kernels in `parsers`; whatever those decline, orjson validates.
"""

import json
import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

import numpy as np
import orjson

from tokenport import InvalidRequestError, LimitError
from tokenport.jit import U8
from tokenport.jit.cpython import decode_utf8
from tokenport.runtime.supervision import release_memory, reserve_memory
from tokenport_service.errors import MalformedBodyError
from tokenport_service.wire.json.parsers import parse_texts
from tokenport_service.wire.json.scan import find_string_end, has_long_number, scan_members
from tokenport_service.wire.response import Buffer

FieldParser = Callable[[U8, int, int], tuple[Any, int] | None]
"""`parse(source, start, max_rows)` returns the value and its end, or None to decline it."""
FieldParsers = Mapping[str, FieldParser]  # by field name
NO_FIELD_PARSERS: FieldParsers = {}

KERNEL_THRESHOLD_BYTES = 4096  # Up to this size, orjson is faster than allocating kernel buffers.
MAX_UNSLICED_BYTES = 1 << 18  # Such a body cannot reach a limit, and takes orjson 1 to 2 ms.
SLICE_BYTES = 1 << 20
# Allowances for options, messages and tools, in addition to what texts and pairs need.
EXTRA_CONTAINERS, EXTRA_VALUES = 1 << 17, 1 << 20
MAX_OBJECT_FIELDS = 1 << 17  # Resizing a dictionary holds the GIL.
MAX_DEPTH = 1024  # Equal to orjson's limit, which alone applies to an unsliced body.
_MAX_SLICED_DEPTH = 64  # Each level of a value over `SLICE_BYTES` is scanned again.
_MAX_SINGLE_MEMBER_STEPS = 64  # Field parsers are tried on the members before this one only.
_BYTES_PER_VALUE = 120
_BOM_AND_WHITESPACE = re.compile(rb"(?:\xef\xbb\xbf)?[ \t\r\n]*")
_WHITESPACE = re.compile(rb"[ \t\r\n]*")
_SIMPLE_KEY = re.compile(rb'"(\w{1,64})": ?(?![ \t\r\n])')
_SCALAR = re.compile(rb"[\w.+-]*")


class JsonReader:
    """Parses the JSON documents of one request, which share the limits."""

    _value_count = _container_count = 0  # Class-level defaults cost a small request nothing.

    def __init__(self, max_texts: int) -> None:
        self._max_texts = max_texts

    def read(
        self, data: Buffer, name: str = "the body", field_parsers: FieldParsers = NO_FIELD_PARSERS
    ) -> dict[str, Any]:
        """Parses `data`, which must be a JSON object. Error messages call it `name`."""
        max_unsliced_bytes = KERNEL_THRESHOLD_BYTES if field_parsers else MAX_UNSLICED_BYTES
        # orjson may round an integer. That matters only in a nested object, such as a tool.
        if (size := len(data)) <= max_unsliced_bytes and (
            (type(data) is bytes and data.find(b"{", 1) < 0)
            or not has_long_number.run(np.frombuffer(data, np.uint8))
        ):
            if size > KERNEL_THRESHOLD_BYTES:
                reserve_memory(30 * size)
            try:
                if type(document := orjson.loads(data)) is dict:
                    return document
            except orjson.JSONDecodeError:
                pass  # The general path accepts a BOM and `Infinity`, or else reports the error.
        self._data, self._source, self._name = memoryview(data), np.frombuffer(data, np.uint8), name
        try:
            document, end = self._read_value(self._skip(_BOM_AND_WHITESPACE, 0), 0, field_parsers)
            if self._skip(_WHITESPACE, end) < size:
                raise self._make_error("unexpected data after the top-level value", end)
        finally:
            del self._data, self._source
        if type(document) is not dict:
            raise InvalidRequestError(f"{name} must be a JSON object")
        return document

    def _reserve_values(self, value_count: int, container_count: int, json_bytes: int) -> None:
        """Call before parsing. Counts are limited, as freeing millions of objects holds the GIL."""
        self._value_count += value_count
        self._container_count += container_count
        containers = self._container_count, 2 * self._max_texts + EXTRA_CONTAINERS
        values = self._value_count, 3 * self._max_texts + EXTRA_VALUES
        for noun, (count, limit) in {"lists and objects": containers, "values": values}.items():
            if count > limit:
                reason = f"the body has more than {limit} {noun}, a limit derived from --max-texts"
                raise LimitError(f"{reason}; send several requests")
        reserve_memory(4 * json_bytes + _BYTES_PER_VALUE * value_count)

    def _read_value(
        self, start: int, depth: int, field_parsers: FieldParsers = NO_FIELD_PARSERS
    ) -> tuple[Any, int]:
        """Returns the value at `start` and its end, as the other `_read_*` methods do."""
        first = self._peek_byte(start)
        if first == b"{" or first == b"[":
            return self._read_container(start, depth, field_parsers if first == b"{" else {})
        is_string = first == b'"'
        end = find_string_end.run(self._source, start) if is_string else self._skip(_SCALAR, start)
        self._reserve_values(1, 0, end - start)
        if end - start > SLICE_BYTES and (parsed := parse_texts(self._source[:end], start, 1)):
            texts = parsed[0].texts
            release_memory(4 * (end - start))  # `decode_utf8` reserves the string's actual size.
            text = decode_utf8(texts.data[: texts.size])
            release_memory(texts.size)
            return text, end
        return self._parse_slice(self._data[start:end], start, not is_string), end

    def _read_container(self, start: int, depth: int, parsers: FieldParsers) -> tuple[Any, int]:
        if depth > _MAX_SLICED_DEPTH:
            reason = f"a large or unclosed value is nested over {_MAX_SLICED_DEPTH} levels deep"
            raise self._make_error(reason, start)
        is_object = self._peek_byte(start) == b"{"
        container: Any = {} if is_object else []
        closer, add_members = (b"}", container.update) if is_object else (b"]", container.extend)
        position, step_count = self._skip(_WHITESPACE, start + 1), 0
        while step_count or self._peek_byte(position) != closer:
            step_count += 1
            # Members are read singly while a field parser may apply to the next one.
            is_single = parsers and step_count < _MAX_SINGLE_MEMBER_STEPS
            is_single = is_single and len(self._data) - position > KERNEL_THRESHOLD_BYTES
            parsed = is_single and self._read_field(position, parsers)
            min_end = position if is_single else position + SLICE_BYTES
            members, end = parsed or self._read_slice(position, min_end, is_object, depth)
            add_members(members)
            if is_object and len(container) > MAX_OBJECT_FIELDS:
                raise LimitError(f"{self._name} has an object of over {MAX_OBJECT_FIELDS} fields")
            position = self._skip(_WHITESPACE, end)
            if (delimiter := self._peek_byte(position)) == closer:
                break
            if delimiter != b",":
                raise self._make_error(f"expected , or {closer.decode()}", position)
            position = self._skip(_WHITESPACE, position + 1)
        return container, position + 1

    def _read_field(self, start: int, parsers: FieldParsers) -> tuple[Any, int] | None:
        """Reads the member at `start` with its field parser; None if it has none or that fails."""
        key, start = self._read_key(start)
        parsed = key in parsers and parsers[key](self._source, start, self._max_texts)
        return ({key: parsed[0]}, parsed[1]) if parsed else None

    def _read_slice(self, start: int, min_end: int, is_object: bool, depth: int) -> tuple[Any, int]:
        """Reads one or more members into a new container: see `scan_members`."""
        scanned = scan_members.run(self._source, start, min_end, start + SLICE_BYTES)
        end, value_count, container_count, member_depth, needs_stdlib_parser = scanned
        if depth + 1 + member_depth > MAX_DEPTH:
            raise self._make_error(f"it is nested over {MAX_DEPTH} levels deep", start)
        if end > start:
            self._reserve_values(value_count, container_count, end - start)
            text = (b"{%b}" if is_object else b"[%b]") % self._data[start:end]
            return self._parse_slice(text, start - 1, bool(needs_stdlib_parser)), end
        key, start = self._read_key(start) if is_object else (None, start)
        value, end = self._read_value(start, depth + 1)  # The member is larger than a slice.
        return {key: value} if is_object else [value], end

    def _read_key(self, start: int) -> tuple[str, int]:
        """Returns the key at `start` and the position of its value."""
        if match := _SIMPLE_KEY.match(self._data, start):
            return match[1].decode(), match.end()
        if self._peek_byte(start) == b'"':
            key, end = self._read_value(start, 0)
            end = self._skip(_WHITESPACE, end)
            if self._peek_byte(end) == b":":
                return key, self._skip(_WHITESPACE, end + 1)
        raise self._make_error("expected a name and a colon", start)

    def _parse_slice(self, text: Buffer, start: int, needs_stdlib_parser: bool) -> Any:
        if needs_stdlib_parser:  # orjson rounds integers over 64 bits, and rejects `Infinity`.
            with suppress(ValueError):
                value = json.loads(str(text, "utf-8"))
                json.dumps(value, ensure_ascii=False).encode()  # Fails on a lone surrogate.
                return value
        try:
            return orjson.loads(text)
        except orjson.JSONDecodeError as error:
            position = start + len(error.doc[: error.pos].encode())
            raise self._make_error(error.msg, position) from None

    def _skip(self, pattern: re.Pattern[bytes], position: int) -> int:
        """Returns the end of `pattern` at `position`. Works in slices, as `re` holds the GIL."""
        while match := pattern.match(self._data, position, stop := position + SLICE_BYTES):
            if (position := match.end()) < stop:
                break
        return position

    def _peek_byte(self, position: int) -> bytes:
        return self._data[position : position + 1].tobytes()

    def _make_error(self, reason: str, position: int) -> MalformedBodyError:
        prefix = self._data[:position].tobytes()
        line, column = 1 + prefix.count(b"\n"), position - prefix.rfind(b"\n")
        location = f"line {line}, column {column}"
        return MalformedBodyError(f"{self._name} is not JSON in UTF-8: {reason}, at {location}")
