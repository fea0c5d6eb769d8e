"""BPE for one pre-token: characters become symbols, which are merged and written as tokens."""

from tokenport.jit import I64, U8, inline_function
from tokenport.jit.intrinsics import multiply_wrapping, select_branchless
from tokenport.kernels import lookups
from tokenport.kernels.buffers import BUFFER_FULL, Tokens, write_token
from tokenport.kernels.lookups import CODE_BITS, CODE_MASK, NOT_FOUND
from tokenport.kernels.models import bpe_symbols, merging
from tokenport.kernels.models.bpe_symbols import TOP_SHIFT, get_char_width
from tokenport.kernels.tables import BpeTables

_INITIAL_WINDOW = 1 << 10
_MERGED, _WINDOW_TOO_SMALL = 0, 1


@inline_function
def hash_pair(left: int, right: int, filter_bytes: int) -> int:
    """The pair's bit index in a filter."""
    mixed = multiply_wrapping((left << CODE_BITS) | right, lookups.MIX_C)
    return lookups.scale_hash(mixed, 8 * filter_bytes)


@inline_function
def _may_contain_pair(bit_filter: U8, left: int, right: int) -> bool:
    bit = hash_pair(left, right, len(bit_filter))
    return bool((bit_filter[bit >> 3] >> (bit & 7)) & 1)


@inline_function
def _get_token_id(bpe: BpeTables, symbol: int) -> int:
    if bpe.has_sequential_ids:
        return (symbol & CODE_MASK) - 1
    return int((bpe.symbols[symbol & CODE_MASK] >> TOP_SHIFT) & CODE_MASK)


@inline_function
def _write_tokens(bpe: BpeTables, symbols: I64, chars: I64, out: Tokens, count: int) -> int:
    """Writes a token for each live symbol. Its span also covers the dead symbols after it."""
    if not len(out.spans) and count + len(symbols) <= len(out.ids):
        for index in range(len(symbols)):
            out.ids[count] = _get_token_id(bpe, symbols[index])
            count += (symbols[index] & CODE_MASK) != 0
        return count
    position, remaining_width = 0, get_char_width(bpe, chars[0] & CODE_MASK)
    token_id, first_char, count = 0, chars[0], count - 1
    for index in range(len(symbols)):
        if remaining_width == 0:
            position += 1
            remaining_width = get_char_width(bpe, chars[position] & CODE_MASK)
        is_live = (symbols[index] & CODE_MASK) != 0
        token_id = select_branchless(is_live, _get_token_id(bpe, symbols[index]), token_id)
        first_char = select_branchless(is_live, chars[position], first_char)
        count += is_live
        remaining_width -= symbols[index] >> TOP_SHIFT
        while remaining_width < 0:
            position += 1
            remaining_width += get_char_width(bpe, chars[position] & CODE_MASK)
        write_token(out, count, token_id, first_char, chars[position])  # Extends the span.
    return count + 1


@inline_function
def _merge_runs(bpe: BpeTables, symbols: I64, scratch: I64, window: int) -> int:
    """Merges `symbols` in place. A long pre-token is divided into runs that no token spans."""
    start, end = 0, len(symbols)
    while start < end - 1:
        stop = end if end <= merging.MAX_SHORT_RUN else start + 1
        while stop < end and _may_contain_pair(
            bpe.pair_filter, symbols[stop - 1] & CODE_MASK, symbols[stop] & CODE_MASK
        ):
            stop += 1
        run, start = symbols[start:stop], stop
        if (3 * len(run) if len(run) <= window else 4 * window) > len(scratch):
            return BUFFER_FULL
        if len(run) <= merging.MAX_SHORT_RUN:
            merging.merge_short_run(bpe, run, scratch)
        elif not merging.merge_long_run(bpe, run, scratch, window):
            return _WINDOW_TOO_SMALL
    return _MERGED


@inline_function
def encode_bpe(bpe: BpeTables, chars: I64, scratch: I64, out: Tokens, count: int) -> int:
    """Appends the tokens of `chars` at `out[count:]`. Returns the new count or BUFFER_FULL.

    If the windows of a long run disagree, merging restarts with a window eight times as long.
    """
    token_id = lookups.find_exact_match(bpe.word_trie, chars) if len(bpe.word_trie) else NOT_FOUND
    if token_id != NOT_FOUND:
        return write_token(out, count, token_id, chars[0], chars[len(chars) - 1])
    window, length, status = _INITIAL_WINDOW, 0, _WINDOW_TOO_SMALL
    while status == _WINDOW_TOO_SMALL:
        if bpe.byte_level:
            length = bpe_symbols.write_byte_symbols(bpe, chars, scratch)
        else:
            length = bpe_symbols.write_char_symbols(bpe, chars, scratch)
        if length == BUFFER_FULL:
            return BUFFER_FULL
        status = _merge_runs(bpe, scratch[:length], scratch[length:], window)
        window *= 8
    return _write_tokens(bpe, scratch[:length], chars, out, count) if status == _MERGED else status
