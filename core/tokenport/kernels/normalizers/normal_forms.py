"""Unicode normal forms: decomposes, sorts combining marks, and composes if `stage.mode` is set.

`stage.char_map` has a character's combining class, NEEDS_NORMALIZATION, and, if it decomposes, a
pointer to `length, codes...` in `stage.data`. `stage.table` is a trie of the pairs that compose.
"""

from tokenport.jit import I64, inline_function
from tokenport.kernels import buffers
from tokenport.kernels.buffers import BUFFER_FULL, SOURCE_SHIFT, UNCHANGED
from tokenport.kernels.lookups import CODE_MASK, NOT_FOUND, ROOT, find_child, look_up_char
from tokenport.kernels.tables import Stage

COMBINING_CLASS = 0xFF
NEEDS_NORMALIZATION = 1 << 8  # The form changes the character, or may compose it backwards.
POINTER_SHIFT = 9
# Until `realign_chars`, a character has its combining class here, and a length change above it.
_CLASS_SHIFT, _INSERTED = 24, 1 << SOURCE_SHIFT


@inline_function
def _get_class(char: int) -> int:
    return (char >> _CLASS_SHIFT) & COMBINING_CLASS


@inline_function
def _is_normalized(stage: Stage, chars: I64) -> bool:
    previous_class = 0
    for index in range(len(chars)):
        entry = look_up_char(stage.char_map, chars[index] & CODE_MASK)
        if entry & NEEDS_NORMALIZATION or 0 < (entry & COMBINING_CLASS) < previous_class:
            return False
        previous_class = entry & COMBINING_CLASS
    return True


@inline_function
def _decompose_chars(stage: Stage, chars: I64, out: I64) -> int:
    count = 0
    for index in range(len(chars)):
        pointer = look_up_char(stage.char_map, chars[index] & CODE_MASK) >> POINTER_SHIFT
        length = stage.data[pointer] if pointer else 1
        if count + length > len(out):
            return BUFFER_FULL
        for offset in range(length):
            code = stage.data[pointer + 1 + offset] if pointer else chars[index] & CODE_MASK
            char_class = look_up_char(stage.char_map, code) & COMBINING_CLASS
            out[count + offset] = code | (char_class << _CLASS_SHIFT) | (_INSERTED * (offset > 0))
        count += length
    return count


@inline_function
def _sort_marks(marks: I64, scratch: I64) -> None:
    """A stable sort with one pass for each class present, so it is linear in `len(marks)`."""
    count, current_class = 0, 0
    while count < len(marks):
        next_class = COMBINING_CLASS
        for index in range(len(marks)):
            char_class = _get_class(marks[index])
            if char_class == current_class:
                scratch[count] = marks[index]
                count += 1
            elif char_class > current_class:
                next_class = min(next_class, char_class)
        current_class = next_class
    buffers.copy_elements(scratch[:count], marks)


@inline_function
def _compose_chars(stage: Stage, chars: I64) -> int:
    """Canonical composition, in place. Returns the new length."""
    count, starter, previous_class = 0, -1, 0
    for index in range(len(chars)):
        char, char_class = chars[index], _get_class(chars[index])
        if starter >= 0 and (count == starter + 1 or previous_class < char_class):
            node = find_child(stage.table, ROOT, chars[starter] & CODE_MASK)
            composite = find_child(stage.table, node, char & CODE_MASK) & CODE_MASK
            if composite != NOT_FOUND:
                change = (chars[starter] >> SOURCE_SHIFT) + (char >> SOURCE_SHIFT) - 1
                chars[starter] = composite | (change << SOURCE_SHIFT)
                continue
        if char_class == 0:
            starter = count
        chars[count], previous_class = char, char_class
        count += 1
    return count


@inline_function
def apply_normal_form(stage: Stage, chars: I64, out: I64) -> int:
    if _is_normalized(stage, chars):
        return UNCHANGED
    count, start = _decompose_chars(stage, chars, out), 0
    while start < count:
        stop = start
        while stop < count and _get_class(out[stop]):
            stop += 1
        if stop - start > 1:
            if count + stop - start > len(out):
                return BUFFER_FULL
            _sort_marks(out[start:stop], out[count:])
        start = stop + 1
    if count != BUFFER_FULL:
        if stage.mode:
            count = _compose_chars(stage, out[:count])
        buffers.realign_chars(chars, 0, out[:count])
    return count
