"""Concatenates the bytes of ids, and replaces invalid UTF-8 as the reference does.

ByteLevel writes one U+FFFD for each invalid character. ByteFallback validates a run of byte tokens
as a whole: after one error, each of its bytes becomes U+FFFD. So later ids can change the end of a
text, and a stream buffers it. A stream's state is a `bytes`: its mode, then the buffered bytes.
"""

from tokenport.decoding.table import BYTEWISE, LONG, PRESENT, SPECIAL, DecodeTable, get_span
from tokenport.jit import I32, U8, inline_function
from tokenport.jit.blocks import BLOCK_BYTES, load_block, store_block

# The bits of a mode. Above them is the number of buffered bytes in an incomplete character.
STARTED, SKIPS_SPECIAL, INVALID_RUN = 1, SPECIAL, 4
STRIPPED_BYTE = 8
"""The buffered run began with the space that the decoder strips. An error replaces that too."""
INCOMPLETE_SHIFT = 4

# The values of `ending`: more of the stream follows the ids, the first generated id, or nothing.
MORE, AFTER_PROMPT, END = 0, 1, 2

MAX_BUFFERED_BYTES = 256
"""A stream emits a run of byte tokens at this length, to keep its state small."""
OUTPUT_PADDING = 2 * BLOCK_BYTES
"""For a block that is copied past a token's end, or for a stripped byte's U+FFFD."""
FAILED = -1


@inline_function
def get_entry(table: DecodeTable, token_id: int, mode: int) -> int:
    """Returns 0 if `token_id` decodes to nothing, and FAILED if it is not a valid id."""
    id_limit = len(table.entries) >> 1
    if 0 <= token_id < id_limit:
        entry: int = table.entries[(id_limit if mode & STARTED else 0) + token_id]
        if entry:
            return 0 if entry & mode & SKIPS_SPECIAL else entry
    return 0 if 0 <= token_id < table.model_vocab_size else FAILED


@inline_function
def decode_ids(
    table: DecodeTable, ids: I32, mode: int, buffered_bytes: int, ending: int, out: U8
) -> tuple[int, int, int]:
    """Appends the text of `ids` to a stream's buffer, which is in `out[:buffered_bytes]`.

    Returns `(stable, size, mode)`: `out[:stable]` is valid UTF-8 that no later id can change, and
    `out[stable:size]` is the new buffer. `stable` is FAILED for an invalid id or a full `out`.
    """
    by_runs = table.has_byte_tokens
    # stable <= complete <= size, and `out[:complete]` has only complete characters.
    stable, complete, size = 0, buffered_bytes - (mode >> INCOMPLETE_SHIFT), buffered_bytes
    mode &= (1 << INCOMPLETE_SHIFT) - 1
    index = 0
    while index < len(ids):
        if stable == size and (mode & ~SKIPS_SPECIAL) == STARTED:
            index, size = _copy_simple_tokens(table, ids, index, out, size)
            stable = complete = size
            if index == len(ids):
                break
        entry = get_entry(table, ids[index], mode)
        index += 1
        if entry == 0:
            continue
        start, length = get_span(entry)
        if entry == FAILED or stable + 3 * (size - stable + length) + OUTPUT_PADDING > len(out):
            return FAILED, size, mode
        if not entry & BYTEWISE:
            if complete < size:
                size = _replace_invalid(out, stable, size, by_runs, mode)
            for offset in range(0, length, BLOCK_BYTES):
                store_block(out, size + offset, load_block(table.data, start + offset))
            stable = complete = size = size + length
            mode = (mode & SKIPS_SPECIAL) | STARTED
            continue

        mode |= STARTED | (STRIPPED_BYTE if by_runs and length == 0 else 0)
        for position in range(start, start + length):
            out[size] = table.data[position]
            if complete < size and not by_runs and not _is_valid_byte(out, complete, size):
                stable = complete = size = _replace_invalid(out, stable, size, by_runs, mode)
                out[size] = table.data[position]
            if mode & INVALID_RUN or not _is_valid_byte(out, complete, size):
                stable = complete = size = _replace_invalid(out, stable, size + 1, by_runs, mode)
                mode = (mode & ~STRIPPED_BYTE) | (INVALID_RUN if by_runs else 0)
                continue
            size, lead = size + 1, out[complete]
            if size - complete == 1 + (lead >= 0x80) + (lead >= 0xE0) + (lead >= 0xF0):
                complete = size
                if not by_runs or (ending != END and size - stable >= MAX_BUFFERED_BYTES):
                    stable, mode = size, mode & ~STRIPPED_BYTE

    if ending == END:
        if complete < size:
            size = _replace_invalid(out, stable, size, by_runs, mode)
        return size, size, mode & (SKIPS_SPECIAL | STARTED)
    if ending == AFTER_PROMPT:
        stable, mode = complete, mode & ~STRIPPED_BYTE
    return stable, size, mode | ((size - complete) << INCOMPLETE_SHIFT)


@inline_function
def _copy_simple_tokens(
    table: DecodeTable, ids: I32, index: int, out: U8, size: int
) -> tuple[int, int]:
    """Copies tokens until one is special, BYTEWISE or long. Returns the new `index` and `size`.

    This is the common case, in a loop short enough for the CPU to overlap its table lookups.
    """
    medial = table.entries[len(table.entries) >> 1 :]
    while index < len(ids) and 0 <= ids[index] < len(medial) and size + BLOCK_BYTES <= len(out):
        entry = medial[ids[index]]
        if (entry & (SPECIAL | BYTEWISE | LONG | PRESENT)) != PRESENT:
            break
        start, length = get_span(entry)
        store_block(out, size, load_block(table.data, start))
        index, size = index + 1, size + length
    return index, size


@inline_function
def _replace_invalid(out: U8, begin: int, end: int, by_runs: int, mode: int) -> int:
    """Overwrites `out[begin:end]` with U+FFFD, one per byte if `by_runs`. Returns the new end."""
    char_count = end - begin + ((mode & STRIPPED_BYTE) != 0) if by_runs else 1
    for position in range(begin, begin + 3 * char_count, 3):
        out[position], out[position + 1], out[position + 2] = 0xEF, 0xBF, 0xBD
    return begin + 3 * char_count


@inline_function
def _is_valid_byte(out: U8, begin: int, position: int) -> bool:
    """Whether `out[position]` can be the next byte of a character that starts at `begin`."""
    lead: int = out[begin]
    if position == begin:
        return lead < 0x80 or 0xC2 <= lead <= 0xF4
    low, high = 0x80, 0xBF
    if position == begin + 1:  # These exclude overlong forms, surrogates and codes above U+10FFFF.
        low = 0xA0 if lead == 0xE0 else 0x90 if lead == 0xF0 else low
        high = 0x9F if lead == 0xED else 0x8F if lead == 0xF4 else high
    byte: int = out[position]
    return low <= byte <= high
