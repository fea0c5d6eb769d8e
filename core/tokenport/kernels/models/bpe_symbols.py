"""The initial symbols of BPE.

Symbol ids start at 1, and merged symbols are numbered by rank, so the best merge has the lowest id.
A symbol is 64 bits: its id, its row of `BpeTables.pairs`, and in the top bits the width of its
initial text. Offsets are sums of widths, as in the reference, even if a character without a token
is dropped. A dead symbol, one that was merged into its predecessor, keeps only its width.
"""

from tokenport.jit import I64, inline_function
from tokenport.jit.utf8 import count_char_bytes, encode_char, get_byte
from tokenport.kernels.buffers import BUFFER_FULL
from tokenport.kernels.lookups import CODE_BITS, CODE_MASK, look_up_char
from tokenport.kernels.tables import BpeTables

TOP_SHIFT, _WIDTH_BITS = 43, 20
SYMBOL_MASK, _MAX_WIDTH = (1 << TOP_SHIFT) - 1, (1 << _WIDTH_BITS) - 1
NOT_FIRST, LAST = 1, 2  # Affix flags: the symbol takes the subword prefix, or the word suffix.
# A character's row of `merge_conflicts` flags each adjacent byte that could merge with part of it.
BYTE_BEFORE, BYTE_AFTER = 1, 2
NO_BYTE = 0xFF


@inline_function
def _make_symbol(bpe: BpeTables, symbol_id: int, width: int) -> int:
    return int((bpe.symbols[symbol_id] & SYMBOL_MASK) | (width << TOP_SHIFT))


@inline_function
def _get_byte_width(bpe: BpeTables, byte: int) -> int:
    """The reference measures a byte by its ByteLevel character. That matters if any is dropped."""
    return 1 + (bpe.drops_bytes & ((byte < 0x21) | (byte > 0x7E)))


@inline_function
def get_char_width(bpe: BpeTables, code: int) -> int:
    return _get_byte_width(bpe, code) if code < 0x80 else count_char_bytes(code) << bpe.drops_bytes


@inline_function
def _get_affix_flags(bpe: BpeTables, is_first: bool, is_last: bool) -> int:
    return ((NOT_FIRST * (not is_first)) | (LAST * is_last)) & bpe.affix_flags


@inline_function
def _find_char_symbol(bpe: BpeTables, chars: I64, index: int) -> int:
    """The symbol id that the bytes of `chars[index]` are certain to merge into here, or 0."""
    entry = look_up_char(bpe.char_symbols, chars[index] & CODE_MASK)
    row, conflicts = 256 * (entry >> CODE_BITS), bpe.merge_conflicts
    if row:
        before = after = NO_BYTE
        if index:
            encoded, length = encode_char(chars[index - 1] & CODE_MASK)
            before = get_byte(encoded, length - 1)
        if index + 1 < len(chars):
            after = get_byte(encode_char(chars[index + 1] & CODE_MASK)[0], 0)
        if (conflicts[row + before] & BYTE_BEFORE) | (conflicts[row + after] & BYTE_AFTER):
            return 0
    return entry & CODE_MASK


@inline_function
def write_byte_symbols(bpe: BpeTables, chars: I64, out: I64) -> int:
    """Writes the initial symbols of byte-level BPE. Returns their count or BUFFER_FULL."""
    count = 0
    for index in range(len(chars)):
        if count + 4 > len(out):
            return BUFFER_FULL
        code = chars[index] & CODE_MASK
        if code < 0x80 and not bpe.affix_flags:
            char_symbol = bpe.byte_symbols[code]
        else:
            char_symbol = _find_char_symbol(bpe, chars, index)
        if char_symbol:
            out[count] = _make_symbol(bpe, char_symbol, get_char_width(bpe, code))
            count += 1
            continue
        encoded, length = encode_char(code)
        for offset in range(length):
            byte = get_byte(encoded, offset)
            is_last = index + 1 == len(chars) and offset + 1 == length
            affix_flags = _get_affix_flags(bpe, index + offset == 0, is_last)
            symbol_id = bpe.byte_symbols[256 * affix_flags + byte]
            if symbol_id:
                out[count] = _make_symbol(bpe, symbol_id, _get_byte_width(bpe, byte))
                count += 1
    return count


@inline_function
def _write_byte_fallbacks(bpe: BpeTables, code: int, out: I64) -> int:
    """Writes a symbol for each byte of `code`. Returns their count, or 0 if one does not exist."""
    encoded, length = encode_char(code)
    for offset in range(length):
        symbol_id = bpe.byte_symbols[get_byte(encoded, offset)]
        if not symbol_id:
            return 0
        out[offset] = _make_symbol(bpe, symbol_id, 1)
    return length


@inline_function
def _write_unknown(bpe: BpeTables, width: int, out: I64, count: int) -> int:
    """Appends an unknown symbol, unless `width` is 0. Dead symbols hold width over _MAX_WIDTH."""
    for offset in range(0, width, _MAX_WIDTH):
        symbol_id = 0 if offset else bpe.unknown_symbol
        out[count] = _make_symbol(bpe, symbol_id, min(width - offset, _MAX_WIDTH))
        count += 1
    return count


@inline_function
def write_char_symbols(bpe: BpeTables, chars: I64, out: I64) -> int:
    """Writes the initial symbols of character BPE. Returns their count or BUFFER_FULL."""
    count = 0
    unknown_width = 0  # An unknown token stays pending across byte fallbacks, as in the reference.
    for index in range(len(chars)):
        # Four byte fallbacks must fit, and the pending unknown text with this character.
        if count + 6 + (unknown_width >> (_WIDTH_BITS - 1)) > len(out):
            return BUFFER_FULL
        code = chars[index] & CODE_MASK
        affix_flags = _get_affix_flags(bpe, index == 0, index + 1 == len(chars))
        symbol_id = look_up_char(bpe.char_symbols, (affix_flags << CODE_BITS) | code)
        if not symbol_id:
            fallback_count = _write_byte_fallbacks(bpe, code, out[count:])
            count += fallback_count
            if fallback_count or not bpe.unknown_symbol:
                continue
        if unknown_width and (symbol_id or not bpe.fuse_unknown):
            count, unknown_width = _write_unknown(bpe, unknown_width, out, count), 0
        if symbol_id:
            out[count] = _make_symbol(bpe, symbol_id, count_char_bytes(code))
            count += 1
        else:
            unknown_width += count_char_bytes(code)
    return _write_unknown(bpe, unknown_width, out, count)
