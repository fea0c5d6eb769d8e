"""An HTTP response, as buffers that are sent without being concatenated."""

from collections.abc import Sequence
from typing import Any

JSON = b"application/json"

Buffer = bytes | bytearray | memoryview
"""A memoryview must have one-byte items, so that `len` is its size: see `view_as_bytes`."""


class Response:
    """`header_lines` are in HTTP/1.1's format, each with its CRLF, and have names in lower case."""

    __slots__ = ("buffers", "byte_count", "header_lines", "status")

    def __init__(self, buffers: Sequence[Buffer], media_type: bytes = JSON, status: int = 200):
        self.buffers, self.status = buffers, status
        self.byte_count = size = len(buffers[0]) if len(buffers) == 1 else sum(map(len, buffers))
        self.header_lines = b"content-type: %b\r\ncontent-length: %d\r\n" % (media_type, size)

    def list_headers(self) -> list[tuple[bytes, bytes]]:
        return [line.partition(b": ")[::2] for line in self.header_lines.splitlines()]


def view_as_bytes(tensor: Any) -> memoryview:
    """The bytes of a C-contiguous array, which may be empty, without a copy."""
    return memoryview(tensor.reshape(-1).view("u1"))
