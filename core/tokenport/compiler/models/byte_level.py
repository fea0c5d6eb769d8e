"""The ByteLevel mapping, which writes each byte of a token as a printable character."""

_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_UNPRINTABLE = [byte for byte in range(256) if byte not in _PRINTABLE]

_CODES = [byte if byte in _PRINTABLE else 256 + _UNPRINTABLE.index(byte) for byte in range(256)]
BYTE_TO_CHAR = list(map(chr, _CODES))
UTF8_BYTES = [*range(0xC0), *range(0xC2, 0xF5)]

# A character that represents no byte maps to one beyond Latin-1, so that `encode` fails on it.
_CHAR_TO_BYTE = dict.fromkeys(_UNPRINTABLE, 0x100 + 0xFF) | {
    ord(char): byte for byte, char in enumerate(BYTE_TO_CHAR)
}


def decode_token_bytes(token: str) -> bytes | None:
    try:
        return token.translate(_CHAR_TO_BYTE).encode("latin-1")
    except UnicodeEncodeError:
        return None


def decode_token_text(token: str) -> str | None:
    """The text of a byte-level `token`, or None unless its bytes are complete UTF-8 characters."""
    try:
        return (decode_token_bytes(token) or b"").decode() or None
    except UnicodeDecodeError:
        return None
