"""Decompresses a request body incrementally, because it may expand a thousandfold."""

import zlib

from tokenport.runtime.supervision import reserve_memory
from tokenport_service.errors import MalformedBodyError
from tokenport_service.wire.response import Buffer

WINDOW_BITS = {b"gzip": 31, b"x-gzip": 31, b"deflate": 15}  # zlib's `wbits`, by Content-Encoding
_INPUT_STEP_BYTES, _OUTPUT_STEP_BYTES = 8 << 10, 128 << 10


class Inflater:
    def __init__(self, data: Buffer, encoding: bytes) -> None:
        self.inflated = bytearray()
        self._remaining, self._window_bits = memoryview(data), WINDOW_BITS[encoding]
        self._stream, self._is_first_stream = zlib.decompressobj(self._window_bits), True

    def inflate(self, max_bytes: int) -> bool:
        """Extends `inflated`. Returns True at the end, or False once it exceeds `max_bytes`."""
        while len(self.inflated) <= max_bytes:
            if self._stream.eof:
                if not self._remaining:
                    return True
                # A gzip file may be a concatenation of streams.
                self._stream, self._is_first_stream = zlib.decompressobj(self._window_bits), False
            stream, compressed = self._stream, self._remaining[:_INPUT_STEP_BYTES]
            try:
                output = stream.decompress(compressed, _OUTPUT_STEP_BYTES)
            except zlib.error as error:
                raise self._make_error(f"does not match its Content-Encoding: {error}") from None
            if not (compressed or output or stream.eof):
                raise self._make_error("is a truncated compressed stream")
            reserve_memory(len(output))
            self.inflated += output
            unread = stream.unused_data if stream.eof else stream.unconsumed_tail
            self._remaining = self._remaining[len(compressed) - len(unread) :]
        return False

    def _make_error(self, reason: str) -> MalformedBodyError:
        subject = "the body" if self._is_first_stream else "the data after the compressed body"
        return MalformedBodyError(f"{subject} {reason}")
