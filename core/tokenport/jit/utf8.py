"""Reads and writes UTF-8. The input must be valid."""

from tokenport.jit import U8, inline_function


@inline_function
def is_continuation(byte: int) -> bool:
    return (byte & 0xC0) == 0x80


@inline_function
def read_char(text: U8, position: int) -> tuple[int, int]:
    """The code point at `text[position]`, and its length in bytes."""
    lead = text[position]
    if lead < 0x80:
        return lead, 1
    tail = text[position + 1] & 0x3F
    if lead < 0xE0:
        return ((lead & 0x1F) << 6) | tail, 2
    tail = (tail << 6) | (text[position + 2] & 0x3F)
    if lead < 0xF0:
        return ((lead & 0x0F) << 12) | tail, 3
    return ((lead & 0x07) << 18) | (tail << 6) | (text[position + 3] & 0x3F), 4


@inline_function
def read_previous_char(text: U8, position: int) -> int:
    position -= 1
    while is_continuation(text[position]):
        position -= 1
    return read_char(text, position)[0]


@inline_function
def count_char_bytes(code: int) -> int:
    return 1 + (code >= 0x80) + (code >= 0x800) + (code >= 0x10000)


@inline_function
def encode_char(code: int) -> tuple[int, int]:
    """A code point's UTF-8 bytes as a little-endian integer, and their count."""
    if code < 0x80:
        return code, 1
    if code < 0x800:
        return 0x80C0 | (code >> 6) | ((code & 0x3F) << 8), 2
    last_two = ((code >> 6) & 0x3F) | ((code & 0x3F) << 8)
    if code < 0x10000:
        return 0x8080E0 | (code >> 12) | (last_two << 8), 3
    return 0x808080F0 | (code >> 18) | (((code >> 12) & 0x3F) << 8) | (last_two << 16), 4


@inline_function
def get_byte(encoded: int, offset: int) -> int:
    """Byte `offset` of an integer from `encode_char`."""
    return (encoded >> (8 * offset)) & 0xFF
