"""Measures small values of JSON's types in a kernel, which is several times faster than Python."""

import numpy as np

from tokenport.jit import I64, gil_kernel
from tokenport.jit.cpython import get_int_value, get_next_entry, get_string_layout, view_list_items
from tokenport.jit.intrinsics import copy_span, load_word, view_memory

_MAX_ITEM_COUNT, _MAX_DEPTH = 1 << 14, 32
_ITEM_LENGTH, _SCALAR_LENGTH = 4, 24  # Quotes and a separator; the longest float.
_TYPE_OFFSET = object.__basicsize__ - 8  # An object's header ends with the address of its type.
SCRATCH = np.empty(6 + _MAX_ITEM_COUNT, np.int64)  # Types, then a queue that the GIL guards.
SCRATCH[:6] = list(map(id, (str, dict, list, bool, float, type(None))))


@gil_kernel
def measure_json(address: int, scratch: I64) -> int:
    """An upper bound of the JSON length, without escapes, of the object at `address`.

    Returns -1 if it exceeds `_MAX_ITEM_COUNT` or `_MAX_DEPTH`, or has an item of another type.
    """
    types, queue = scratch[:6], scratch[6:]
    queue[0], count, index, length, depth, level_end = address, 1, 0, 0, 0, 1
    while index < count and depth < _MAX_DEPTH:
        item, index = queue[index], index + 1
        item_type = load_word(view_memory(item + _TYPE_OFFSET, 8), 0)
        if item_type == types[0]:
            length += get_string_layout(item)[0]
        elif item_type == types[1]:
            position, key, value = get_next_entry(item, 0)
            while key:
                if count + 2 > len(queue):
                    return -1
                queue[count], queue[count + 1], count = key, value, count + 2
                position, key, value = get_next_entry(item, position)
        elif item_type == types[2] and count + len(view_list_items(item)) <= len(queue):
            copy_span(view_list_items(item), queue[count:])
            count += len(view_list_items(item))
        elif item_type in (types[3], types[4], types[5]) or get_int_value(item) != -1:
            length += _SCALAR_LENGTH
        else:
            return -1
        if index == level_end:
            depth, level_end = depth + 1, count
    return -1 if index < count else length + _ITEM_LENGTH * count
