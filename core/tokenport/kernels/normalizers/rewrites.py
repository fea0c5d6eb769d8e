"""The simple normalizers: character maps, ByteLevel, Strip and prefixes."""

from tokenport.jit import I64, inline_function
from tokenport.jit.utf8 import encode_char, get_byte
from tokenport.kernels.buffers import BUFFER_FULL, ORIGIN, UNCHANGED, copy_alignment, copy_elements
from tokenport.kernels.lookups import CODE_MASK, look_up_char
from tokenport.kernels.tables import Stage

STRIP_LEFT, STRIP_RIGHT = 1, 2
# Modes of a prefix: the Prepend normalizer, and the pre-tokenizers' schemes "always" and "first".
UNLESS_CONTINUED, IF_ABSENT, IF_ABSENT_AT_ORIGIN = range(3)


@inline_function
def map_chars(stage: Stage, chars: I64, out: I64) -> int:
    """`stage.char_map` is 0 to keep a character, or points to `length, codes...` in `data`."""
    count = 0
    for index in range(len(chars)):
        char = chars[index]
        pointer = look_up_char(stage.char_map, char & CODE_MASK)
        length = stage.data[pointer] if pointer else 1
        if count + length > len(out):
            return BUFFER_FULL
        if pointer:
            for offset in range(length):
                out[count + offset] = copy_alignment(stage.data[pointer + 1 + offset], char)
        else:
            out[count] = char
        count += length
    return count


@inline_function
def apply_byte_level(stage: Stage, chars: I64, out: I64) -> int:
    """Replaces each UTF-8 byte by the character `stage.data[byte]`."""
    count = 0
    for index in range(len(chars)):
        encoded, length = encode_char(chars[index] & CODE_MASK)
        if count + length > len(out):
            return BUFFER_FULL
        for offset in range(length):
            code = stage.data[get_byte(encoded, offset)]
            out[count + offset] = copy_alignment(code, chars[index])
        count += length
    return count


@inline_function
def _append_chars(chars: I64, out: I64, count: int) -> int:
    if count + len(chars) > len(out):
        return BUFFER_FULL
    copy_elements(chars, out[count:])
    return count + len(chars)


@inline_function
def strip_whitespace(stage: Stage, chars: I64, is_continued: bool, out: I64) -> int:
    """`stage.char_map` is 1 for whitespace, and `stage.mode` selects the sides."""
    begin, end = 0, len(chars)
    if stage.mode & STRIP_LEFT and not is_continued:
        while begin < end and look_up_char(stage.char_map, chars[begin] & CODE_MASK):
            begin += 1
    if stage.mode & STRIP_RIGHT:
        while begin < end and look_up_char(stage.char_map, chars[end - 1] & CODE_MASK):
            end -= 1
    return UNCHANGED if end - begin == len(chars) else _append_chars(chars[begin:end], out, 0)


@inline_function
def add_prefix(stage: Stage, chars: I64, is_continued: bool, out: I64) -> int:
    """Prepends the code points in `stage.data`, under the condition in `stage.mode`."""
    first = chars[0]
    if stage.mode == UNLESS_CONTINUED:
        needs_prefix = not is_continued
    else:
        is_absent = (first & CODE_MASK) != stage.data[0]
        needs_prefix = is_absent and (stage.mode == IF_ABSENT or (first & ORIGIN) != 0)
    if not needs_prefix:
        return UNCHANGED
    count = _append_chars(chars, out, len(stage.data))
    if count != BUFFER_FULL:
        for index in range(len(stage.data)):
            out[index] = copy_alignment(stage.data[index], first)
    return count
