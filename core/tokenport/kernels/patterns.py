"""Splits and replaces by a pattern that is compiled to a DFA.

`stage.char_map` gives a character's class; class 0 is the end of the pre-token. `stage.data` has a
row of `stage.class_count` transitions for each state: the dead state first, then the start state.
A transition is the next row, shifted left by one. Its bit 0 is set if a match ends before the
character, which provides one character of look-ahead.
"""

from tokenport.jit import I64, inline_function
from tokenport.jit.intrinsics import select_branchless
from tokenport.kernels import buffers
from tokenport.kernels.buffers import BUFFER_FULL, NO_ADDED_TOKEN, write_pre_token
from tokenport.kernels.lookups import CODE_MASK, look_up_char
from tokenport.kernels.tables import Stage

# A split's `mode` has a bit at `JOIN_SHIFT + 2 * previous_is_match + is_match` if two neighbours
# form one pre-token, and a bit at `DROP_SHIFT + is_match` if a match or a gap is removed.
JOIN_SHIFT, DROP_SHIFT = 0, 4
GROUPS_OF_THREE = 1 << 6  # A match is split into groups of three characters, from its end.


@inline_function
def _advance_state(stage: Stage, row: int, char: int) -> tuple[int, bool]:
    """The next row, and whether a match ends before `char`."""
    transition = stage.data[row + look_up_char(stage.char_map, char & CODE_MASK)]
    return transition >> 1, (transition & 1) != 0


@inline_function
def find_match_end(stage: Stage, chars: I64, start: int) -> int:
    """The end of the match at `start`, or `start` if there is none. Matches are never empty."""
    row, end = stage.class_count, start
    for position in range(start, len(chars)):
        row, accepts = _advance_state(stage, row, chars[position])
        end = select_branchless(accepts, position, end)
        if row == 0:
            return end
    return len(chars) if stage.data[row] & 1 else end


@inline_function
def _find_gap_end(stage: Stage, chars: I64, start: int) -> int:
    """The next position where a match could begin, given that none begins at `start`.

    An attempt that reaches the failed attempt's state fails too. Skipping it keeps `\\s+$` linear.
    """
    failed_row, _ = _advance_state(stage, stage.class_count, chars[start])
    for position in range(start + 1, len(chars)):
        failed_row, _ = _advance_state(stage, failed_row, chars[position])
        new_row, _ = _advance_state(stage, stage.class_count, chars[position])
        if new_row != 0 and new_row != failed_row:
            return position
    return len(chars)


@inline_function
def split_by_pattern(stage: Stage, scratch: I64, begin: int, end: int, top: int) -> int:
    """Writes the pre-tokens of `scratch[begin:end]` at `top`. Returns `top` or BUFFER_FULL."""
    start, previous_is_match = begin, 0
    while start < end and top != BUFFER_FULL:
        stop = find_match_end(stage, scratch[:end], start)
        is_match = int(stop > start)
        if not is_match:
            stop = _find_gap_end(stage, scratch[:end], start)
        elif stage.mode & GROUPS_OF_THREE:
            for group_end in range(start + 1 + (stop - start - 1) % 3, stop, 3):
                top = write_pre_token(scratch, top, start, group_end, NO_ADDED_TOKEN)
                start = group_end
        if not ((stage.mode >> (DROP_SHIFT + is_match)) & 1):
            join_bit = JOIN_SHIFT + 2 * previous_is_match + is_match
            if start > begin and (stage.mode >> join_bit) & 1:
                buffers.extend_last_pre_token(scratch, top, stop - start)
            else:
                top = write_pre_token(scratch, top, start, stop, NO_ADDED_TOKEN)
        start, previous_is_match = stop, is_match
    return top


@inline_function
def replace_pattern(stage: Stage, chars: I64, out: I64) -> int:
    """The Replace normalizer. The replacement is the last `stage.mode` elements of `stage.data`."""
    content = stage.data[len(stage.data) - stage.mode :]
    start, count, is_changed = 0, 0, False
    while start < len(chars):
        stop = find_match_end(stage, chars, start)
        is_match = stop > start
        stop = stop if is_match else _find_gap_end(stage, chars, start)
        length = len(content) if is_match else stop - start
        if count + length > len(out):
            return BUFFER_FULL
        if is_match:
            for index in range(length):
                out[count + index] = buffers.copy_alignment(content[index], chars[stop - 1])
        else:
            buffers.copy_elements(chars[start:stop], out[count:])
        start, count, is_changed = stop, count + length, is_changed or is_match
    return count if is_changed else buffers.UNCHANGED
