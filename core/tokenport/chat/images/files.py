"""Reads an image file's header and hashes its bytes, without decoding pixels."""

import re
from contextlib import suppress
from io import BytesIO
from struct import Struct
from typing import Any

from tokenport.errors import InvalidRequestError, LimitError
from tokenport.runtime.extras import require_extra
from tokenport.runtime.supervision import reserve_memory

with require_extra("chat", "Reading an image"):
    from blake3 import blake3
    from PIL.AvifImagePlugin import AvifImageFile
    from PIL.BmpImagePlugin import BmpImageFile
    from PIL.Image import DecompressionBombError, Image
    from PIL.JpegImagePlugin import JpegImageFile
    from PIL.PngImagePlugin import PngImageFile
    from PIL.WebPImagePlugin import WebPImageFile
    from pybase64 import b64decode  # Unlike the standard library's, it uses SIMD and frees the GIL.

_BLOCK_LENGTH = 1 << 18  # Copying a whole URL without its prefix would hold the GIL.
_MAX_STEPS = 1 << 15  # Of a loop in Python over one file's header or chunks.
_URL_PREFIX = re.compile(r"(data:[^,]{0,255};base64,)|[^:]{0,32}:")
_PNG_METADATA = re.compile(
    rb"IHDR|PLTE|tRNS|eXIf|(tEX|zTX|iTX)t(XML:com.adobe.xmp|(Raw profile type )?exif)"
)
_ORIENTATION_TAG, _pack_size = 0x0112, Struct("<Q").pack


class _LimitedFile(BytesIO):
    _read_count = 0  # Is limited, since Pillow reads a malformed header byte by byte.

    def read(self, size: int | None = -1, /) -> bytes:
        self._read_count += 1
        return super().read(size) if self._read_count <= _MAX_STEPS else b""


def decode_base64(text: str) -> bytes:
    if (prefix := _URL_PREFIX.match(text)) and not prefix[1]:
        raise InvalidRequestError("URLs are never fetched; send data:image/...;base64,DATA")
    file = BytesIO()
    for start in range(prefix.end() if prefix else 0, len(text), _BLOCK_LENGTH):
        reserve_memory(len(block := text[start : start + _BLOCK_LENGTH]))
        try:
            if file.tell() % 3:
                raise ValueError("Excess data after padding")
            file.write(b64decode(block, validate=True))
        except ValueError as error:
            raise InvalidRequestError(f"the image is not valid base64: {error}") from None
    return file.getvalue()


def read_header(source: Any) -> tuple[int, int, bool]:
    """Returns the width and height after EXIF orientation, and whether the mode is opaque RGB."""
    if isinstance(source, Image):  # Processors rotate only the images that they open themselves.
        return *source.size, False
    if not isinstance(source, bytes):
        raise InvalidRequestError("needs a data URL, base64, bytes or a PIL image")
    if match := re.match(rb"(?s)GIF8[79]a(..)(..)", source):  # Pillow would fill its canvas.
        return int.from_bytes(match[1], "little"), int.from_bytes(match[2], "little"), False
    width, height = (image := _open_file(source)).size
    with suppress(Exception):  # vLLM too ignores invalid EXIF data.
        if Image.getexif(image)[_ORIENTATION_TAG] in (5, 6, 7, 8):  # PNG's override decodes.
            width, height = height, width
    return width, height, image.mode == "RGB" and "transparency" not in image.info


def _open_file(data: bytes) -> Image:
    reserve_memory(3 * len(data))  # Pillow copies metadata, and all of a WebP or AVIF file.
    if data.startswith(b"\x89PNG"):  # Pillow would decode the pixels to reach the later chunks.
        chunks, start = {}, 8
        for _ in range(_MAX_STEPS):
            if data[start + 4 : start + 8] in (b"IEND", b""):
                break
            stop = start + 12 + int.from_bytes(data[start : start + 4])
            if match := _PNG_METADATA.match(data, start + 4):
                chunks[match[0]] = data[start:stop]
            start = stop
        data = b"".join((data[:8], *chunks.values(), b"\0\0\0\0IDAT"))
    for image_class in (JpegImageFile, PngImageFile, WebPImageFile, BmpImageFile, AvifImageFile):
        try:
            return image_class(_LimitedFile(data))
        except DecompressionBombError as error:  # It names the pixel count and the limit.
            raise LimitError(str(error).partition(",")[0]) from None
        except (SyntaxError, OSError, ValueError, RuntimeError):
            continue
    raise InvalidRequestError("the data is not a valid JPEG, PNG, GIF, WebP, BMP or AVIF image")


def compute_hash(data: bytes, is_rgb: bool, model_name: str) -> str:
    """Returns vLLM's hash. The tags of its values are 1 for a list, 2 a mapping and 3 bytes."""

    def pack(value: bytes) -> bytes:
        return _pack_size(len(value)) + value

    head, mapping = pack(b"image") + b"\3" + pack(b"image"), b"\2" + _pack_size(2)
    if not is_rgb:
        white = b"\1" + _pack_size(3) + 3 * (b"\3" + pack(_pack_size(255)))
        head += mapping + pack(b"io_config") + mapping + pack(b"image_mode") + b"\3" + pack(b"RGB")
        head += pack(b"rgba_background_color") + white + pack(b"data")
    hasher = blake3(head + b"\3" + _pack_size(len(data))).update(data)
    hasher.update(pack(b"model_id") + b"\3" + pack(model_name.encode()))
    return f"content:{hasher.hexdigest()}"
