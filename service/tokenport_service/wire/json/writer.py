"""Serializes JSON of any size. orjson holds the GIL, so it is given one small batch at a time.

A function with a `max_bytes` parameter raises LimitError as soon as its output exceeds that.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import islice, pairwise
from typing import Any, NamedTuple

import orjson

from tokenport.runtime.supervision import reserve_memory
from tokenport_service.errors import build_response_limit_error
from tokenport_service.wire.response import JSON, Buffer, Response

TokenDumper = Callable[[int], bytes]
ITEM_BATCH_SIZE, CHAR_BATCH_SIZE = 1 << 12, 1 << 20
_MAX_COPIED_BYTES = 1 << 14
_PLACEHOLDER = b"\0"  # Marks the position of a large fragment. JSON text never contains it.


class JsonFragment(NamedTuple):
    """Serialized JSON that can be a value in a document. A large one is not copied."""

    buffers: Sequence[Buffer]


def build_json_response(document: Any, status: int = 200) -> Response:
    return Response(dump_json(document), JSON, status)


def dump_json(document: Any) -> list[Buffer]:
    """`document` may contain `JsonFragment` values and small C-contiguous NumPy arrays."""
    large_fragments: list[JsonFragment] = []

    def convert_fragment(fragment: JsonFragment) -> orjson.Fragment:
        if sum(map(len, fragment.buffers)) <= _MAX_COPIED_BYTES:
            return orjson.Fragment(b"".join(fragment.buffers))
        large_fragments.append(fragment)
        return orjson.Fragment(_PLACEHOLDER)

    text = orjson.dumps(document, convert_fragment, orjson.OPT_SERIALIZE_NUMPY)
    if not large_fragments:
        return [text]
    prefix, *suffixes = text.split(_PLACEHOLDER)
    buffers: list[Buffer] = [prefix]
    for fragment, suffix in zip(large_fragments, suffixes, strict=True):
        buffers += (*fragment.buffers, suffix)
    return buffers


def collect_buffers(buffers: Iterable[Buffer], max_bytes: int) -> list[Buffer]:
    collected, byte_count = [], 0
    for buffer in buffers:
        if (byte_count := byte_count + len(buffer)) > max_bytes:
            raise build_response_limit_error(max_bytes)
        reserve_memory(len(buffer))
        collected.append(buffer)
    return collected


def dump_list(items: Iterable[Any], max_bytes: int) -> JsonFragment:
    """Each of `items` must be small, or a `JsonFragment`."""

    def generate_buffers(remaining: Iterator[Any]) -> Iterator[Buffer]:
        delimiter = b"["
        while batch := list(islice(remaining, ITEM_BATCH_SIZE)):
            buffers = dump_json(batch)
            buffers[0] = delimiter + buffers[0][1:]
            buffers[-1], delimiter = buffers[-1][:-1], b","
            yield from buffers
        yield b"]" if delimiter == b"," else b"[]"

    return JsonFragment(collect_buffers(generate_buffers(iter(items)), max_bytes))


def dump_string(text: str, max_bytes: int) -> JsonFragment | str:
    if len(text) * ITEM_BATCH_SIZE <= CHAR_BATCH_SIZE:
        return text
    starts = range(0, len(text), CHAR_BATCH_SIZE)
    buffers = (orjson.dumps(text[start : start + CHAR_BATCH_SIZE])[1:-1] for start in starts)
    return JsonFragment([b'"', *collect_buffers(buffers, max_bytes), b'"'])


def dump_strings(texts: list[str], max_bytes: int) -> JsonFragment | list[str]:
    if len(texts) <= ITEM_BATCH_SIZE and sum(map(len, texts)) <= CHAR_BATCH_SIZE:
        return texts
    return dump_list((dump_string(text, max_bytes) for text in texts), max_bytes)


def join_tokens(ids: Any, dump_token: TokenDumper, separator: bytes) -> Iterator[bytes]:
    """Yields `separator.join(map(dump_token, ids))` in batches. `ids` is a flat tensor."""
    for start in range(0, len(ids), 4 * ITEM_BATCH_SIZE):
        batch = ids[start : start + 4 * ITEM_BATCH_SIZE].tolist()
        yield separator * (start > 0) + separator.join(map(dump_token, batch))


def dump_tokens(
    ids: Any, dump_token: TokenDumper, max_bytes: int, row_offsets: Any = None
) -> JsonFragment:
    """A list of `dump_token(id)` for the flat tensor `ids`; with `row_offsets`, a list of rows."""

    def generate_buffers() -> Iterator[bytes]:
        pending = bytearray()  # Each buffer is sent separately, so small ones are coalesced.
        for row, (start, end) in enumerate(pairwise(offsets)):
            pending += b"],[" if row else b""
            for buffer in join_tokens(ids[start:end], dump_token, b","):
                pending += buffer
                if len(pending) > CHAR_BATCH_SIZE:
                    yield bytes(pending)
                    pending.clear()
        yield bytes(pending)

    offsets = (0, len(ids)) if row_offsets is None else row_offsets
    depth = 2 if row_offsets is not None and len(row_offsets) > 1 else 1
    buffers = collect_buffers(generate_buffers(), max_bytes)
    return JsonFragment([b"[" * depth, *buffers, b"]" * depth])
