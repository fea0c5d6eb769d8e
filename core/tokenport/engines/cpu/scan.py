"""Splits a text block into segments: flags for each byte pair, then bit masks, then a list."""

from tokenport.engines.cpu.block import MAY_HAVE_ADDED_TOKEN, TEXT_BLOCK_BYTES, TextBlock
from tokenport.jit import I64, U8, inline_function, intrinsics, vectors
from tokenport.jit.shuffles import (
    append_bit_positions,
    has_byte_permute,
    has_nibble_shuffle,
    look_up_bytes,
    look_up_nibbles,
)
from tokenport.jit.vectors import Vector, load_vector, store_vector, to_bit_mask
from tokenport.kernels import batched, boundaries
from tokenport.kernels.batched import (
    ASCII_COUNT,
    CONTEXT_RADIUS,
    NEEDS_ADDED_TOKEN_CHECK,
    NIBBLE_COUNT,
    ScanTables,
)
from tokenport.kernels.boundaries import BOUNDARY, find_next_boundary
from tokenport.kernels.tables import BoundaryTables

TILE_BYTES, _TILE_BITS = 64, 6  # A tile is the bytes that one 64-bit mask covers.
_TOP_BIT = 0x80
# A position's context, and the next byte, which could start a mark that changes its last letter.
_CONTEXT_MASK = (1 << (2 * CONTEXT_RADIUS + 1)) - 1


@inline_function
def _select_texts(
    block: TextBlock, ends: I64, begin: int, end: int, max_bytes: tuple[int, int]
) -> tuple[int, int]:
    """Fills `text_ends` up to the first text that does not fit. Returns the texts and the bytes."""
    text_count, size, allowed_bytes = 0, 0, max_bytes[0]
    while text_count < min(len(ends), len(block.text_ends)):
        text_end = min(ends[text_count], end) - begin
        limit = min(size + allowed_bytes, TEXT_BLOCK_BYTES)
        size = block.text_ends[text_count] = min(text_end, limit)
        text_count, allowed_bytes = text_count + 1, max_bytes[1]
        if size < text_end:
            break
    return text_count, size


@inline_function
def _classify_added_token_pairs(tables: U8, text: U8, size: int, flags: U8) -> None:
    first_table = load_vector(tables, batched.FIRST_BYTE_TABLE, 256)
    second_table = load_vector(tables, batched.SECOND_BYTE_TABLE, 256)
    for position in range(0, size, TILE_BYTES):
        common = look_up_bytes(first_table, load_vector(text, position, TILE_BYTES))
        common = common & look_up_bytes(second_table, load_vector(text, position + 1, TILE_BYTES))
        starts = common & batched.STARTS_ADDED_TOKEN
        tile = vectors.select_lanes(common != starts, starts | NEEDS_ADDED_TOKEN_CHECK, starts)
        store_vector(flags, position, tile)


@inline_function
def _apply_layer(layer: U8, text: U8, size: int, flags: U8) -> None:
    rows = load_vector(layer, batched.ROW_TABLE, 256)
    columns = load_vector(layer, batched.COLUMN_TABLE, 256)
    layer_flags = load_vector(layer, batched.FLAG_TABLE, 256)
    for position in range(0, size, TILE_BYTES):
        row = look_up_bytes(rows, load_vector(text, position, TILE_BYTES))
        index = row + look_up_bytes(columns, load_vector(text, position + 1, TILE_BYTES))
        tile = load_vector(flags, position, TILE_BYTES) | look_up_bytes(layer_flags, index)
        store_vector(flags, position, tile)


@inline_function
def _classify_ascii_pairs(tables: U8, text: U8, size: int, flags: U8) -> None:
    """The flags of a pair with another byte are arbitrary."""
    for position in range(0, size + 1, TILE_BYTES):
        tile = load_vector(text, position, TILE_BYTES)
        classes = look_up_nibbles(load_vector(tables, 0, 16), tile)
        for table in range(NIBBLE_COUNT, ASCII_COUNT, NIBBLE_COUNT):
            tile = tile - NIBBLE_COUNT
            classes = classes ^ look_up_nibbles(load_vector(tables, table, 16), tile)
        store_vector(flags, position, classes)
    for position in range(0, size, TILE_BYTES):
        rows = load_vector(flags, position, TILE_BYTES) & (NIBBLE_COUNT - 1)
        columns, tile = load_vector(flags, position + 1, TILE_BYTES) >> 4, rows & 0
        for layer in range(ASCII_COUNT, len(tables), 2 * NIBBLE_COUNT):
            row_flags = look_up_nibbles(load_vector(tables, layer, 16), rows)
            column_table = load_vector(tables, layer + NIBBLE_COUNT, 16)
            tile = tile | (row_flags & look_up_nibbles(column_table, columns))
        store_vector(flags, position, tile)


@inline_function
def _mask_non_ascii_words(text: U8, start: int, stop: int) -> int:
    """Bit `k` is set if the eight pairs from `text[start + 8 * k]` include a byte above 127."""
    mask = 0
    for position in range(start, stop, TILE_BYTES):
        tile = load_vector(text, position, TILE_BYTES) | load_vector(text, position + 1, TILE_BYTES)
        words = vectors.bitcast_vector(tile & ASCII_COUNT, 64)
        mask |= to_bit_mask(words != 0) << ((position - start) >> 3)
    return mask


@inline_function
def _classify_word(byte_pairs: U8, text: U8, position: int, flags: U8) -> None:
    word = 0
    for offset in range(8):
        word |= byte_pairs[intrinsics.load_byte_pair(text, position + offset)] << (8 * offset)
    intrinsics.store_word(flags, position, word)


@inline_function
def _classify_byte_pairs(scan: ScanTables, text: U8, size: int, flags: U8) -> None:
    """Sets `flags[i]` to the entry of `scan.byte_pairs` for `text[i]` and `text[i + 1]`."""
    tables = scan.class_tables
    if has_byte_permute() and len(tables):
        _classify_added_token_pairs(tables, text, size, flags)
        for layer in range(batched.FIRST_LAYER, len(tables), batched.LAYER_BYTES):
            _apply_layer(tables[layer:], text, size, flags)
    elif has_nibble_shuffle() and len(scan.nibble_tables):
        _classify_ascii_pairs(scan.nibble_tables, text, size, flags)
        for start in range(0, size, 8 * TILE_BYTES):
            mask = _mask_non_ascii_words(text, start, min(start + 8 * TILE_BYTES, size))
            while mask:
                _classify_word(
                    scan.byte_pairs, text, start + 8 * intrinsics.count_trailing_zeros(mask), flags
                )
                mask &= mask - 1
    else:
        for position in range(0, size, 8):
            _classify_word(scan.byte_pairs, text, position, flags)
    vectors.store_zeros(flags, size, 128)


@inline_function
def _raise_flag(tile: Vector, flag: int) -> Vector:
    """Shifts `flag` to the top bit of each byte. AVX2 shifts no narrower lanes than 16 bits."""
    return vectors.bitcast_vector(vectors.bitcast_vector(tile, 16) * (_TOP_BIT // flag), 8)


@inline_function
def _mask_flag(tile: Vector, flag: int) -> int:
    return int(to_bit_mask(_raise_flag(tile, flag) >= _TOP_BIT))


@inline_function
def _may_start_added_token(flags: U8, size: int) -> bool:
    union = load_vector(flags, 0, TILE_BYTES)
    for position in range(TILE_BYTES, size, TILE_BYTES):
        union = union | load_vector(flags, position, TILE_BYTES)
    return _mask_flag(union, batched.STARTS_ADDED_TOKEN) != 0


@inline_function
def _mark_boundaries(block: TextBlock, size: int) -> tuple[int, int]:
    """Marks the boundaries that the flags prove. Returns the lengths of the two lists of checks."""
    flags, token_count, char_count = block.boundary_flags, 0, 0
    may_have_added_token = block.progress[MAY_HAVE_ADDED_TOKEN]
    for tile_index in range((size >> _TILE_BITS) + 1):
        index, base = TILE_BYTES * (tile_index + 1), TILE_BYTES * tile_index
        tile = load_vector(flags, index, TILE_BYTES)
        ends = _raise_flag(load_vector(flags, index - 1, TILE_BYTES), boundaries.TRIPLE_START)
        ends = (ends & _raise_flag(tile, boundaries.TRIPLE_END)) | _raise_flag(tile, BOUNDARY)
        ends = ends | _raise_flag(
            load_vector(flags, index + 1, TILE_BYTES), boundaries.BOUNDARY_BEFORE
        )
        mask = _mask_flag(ends, _TOP_BIT)
        token_mask = _mask_flag(tile, NEEDS_ADDED_TOKEN_CHECK) & mask if may_have_added_token else 0
        char_mask = _mask_flag(tile, boundaries.NEEDS_CHAR_CHECK) & ~mask
        block.boundary_masks[tile_index] = mask ^ token_mask
        if token_mask:
            token_count = append_bit_positions(block.token_checks, token_count, token_mask, base)
        if char_mask:
            char_count = append_bit_positions(block.char_checks, char_count, char_mask, base)
    return token_count, char_count


@inline_function
def _may_be_in_added_token(scan: ScanTables, text: U8, position: int) -> bool:
    result = batched.may_contain_context(scan.context_filter, text, position)
    if scan.needs_printable and position >= CONTEXT_RADIUS:
        context = load_vector(text, position - CONTEXT_RADIUS, 16) - batched.FIRST_PRINTABLE
        result |= (to_bit_mask(context >= batched.PRINTABLE_COUNT) & _CONTEXT_MASK) != 0
    return result


@inline_function
def _resolve_boundaries(
    scan: ScanTables, tables: BoundaryTables, block: TextBlock, text: U8, size: int
) -> None:
    """Fills `boundary_masks`. A position that may be in an added token gets the general check."""
    token_check_count, char_check_count = _mark_boundaries(block, size)
    for index in range(token_check_count):
        last = block.token_checks[index]
        is_uncertain = _may_be_in_added_token(scan, text, last + 1)
        block.boundary_masks[last >> _TILE_BITS] |= (not is_uncertain) << (last & (TILE_BYTES - 1))
        block.char_checks[char_check_count] = last
        char_check_count += is_uncertain
    for index in range(char_check_count):
        last = block.char_checks[index]
        is_boundary = boundaries.is_boundary(tables, text, last + 1)
        block.boundary_masks[last >> _TILE_BITS] |= is_boundary << (last & (TILE_BYTES - 1))


@inline_function
def split_block(
    scan: ScanTables,
    tables: BoundaryTables,
    block: TextBlock,
    text: U8,
    ends: I64,
    begin: int,
    end: int,
    max_bytes: tuple[int, int],
) -> int:
    """Fills `boundaries` and `text_end_segments` for a block at the start of `text[begin:end]`.

    `begin` must be a boundary; `boundaries` count from it. `ends` has the ends of its text and the
    next ones. `max_bytes` limits how much is read of the first text, and of each other.
    Returns the number of texts in the block. The last may be incomplete, but no segment is: a block
    without a boundary is extended to the next one.
    """
    text_count, size = _select_texts(block, ends, begin, end, max_bytes)
    _classify_byte_pairs(scan, text[begin:], size, block.boundary_flags[TILE_BYTES:])
    complete_count = text_count - (begin + size < min(ends[text_count - 1], end))
    for index in range(complete_count):  # This also clears the flags of a pair across two texts.
        block.boundary_flags[TILE_BYTES + block.text_ends[index] - 1] = BOUNDARY
    progress, masks, stops = block.progress, block.boundary_masks, block.boundaries[1:]
    progress[MAY_HAVE_ADDED_TOKEN] = _may_start_added_token(block.boundary_flags[TILE_BYTES:], size)
    _resolve_boundaries(scan, tables, block, text[begin:], size)

    block.boundaries[0] = count = 0
    for tile in range((size >> _TILE_BITS) + 1):
        block.segments_before[tile] = count
        count = append_bit_positions(stops, count, masks[tile], TILE_BYTES * tile + 1)
    for index in range(text_count):
        tile, bit = block.text_ends[index] >> _TILE_BITS, block.text_ends[index] & (TILE_BYTES - 1)
        count_in_tile = intrinsics.count_set_bits(masks[tile] & ~(-1 << bit))
        block.text_end_segments[index] = block.segments_before[tile] + count_in_tile
    if not count and not complete_count:  # One segment extends past the block.
        stops[0] = find_next_boundary(tables, text, begin + size, min(ends[0], end)) - begin
        block.text_end_segments[0] = progress[MAY_HAVE_ADDED_TOKEN] = 1
    return text_count
