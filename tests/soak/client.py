"""A client light enough to outpace the server from one core."""

import asyncio
import re


class Client:
    """One connection, opened again when the server closes it.

    Like curl or Go, it aborts a rejected upload. With `ignores_rejection`, like Python's
    client, it sends everything before it reads.
    """

    def __init__(self, port, ignores_rejection=False):
        self._port, self._ignores_rejection = port, ignores_rejection
        self._writer = None

    async def post(self, path, body, headers=""):
        """The status and the body; status 0 if the connection failed."""
        head = f"POST {path} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(body)}\r\n"
        try:
            if self._writer is None or self._writer.is_closing():
                self._reader, self._writer = await asyncio.open_connection("127.0.0.1", self._port)
            self._writer.writelines([f"{head}{headers}\r\n".encode(), body])
            if self._ignores_rejection:
                await self._writer.drain()
            lines = (await self._reader.readuntil(b"\r\n\r\n")).lower()
            size = int(re.search(rb"content-length: (\d+)", lines)[1])
            content = await self._reader.readexactly(size)
        except (OSError, asyncio.IncompleteReadError):
            self.close()
            return 0, b""
        if b"connection: close" in lines:
            self.close()
        return int(lines[9:12]), content

    def close(self):
        if self._writer is not None:
            self._writer.transport.abort()
            self._writer = None
