"""The kernels around `decode_ids`.

Short rows are decoded in bursts that hold the GIL, or on several threads if they are in an array.
A long row is decoded alone, without the GIL. Python objects are passed by address, as an `int`.
"""

from typing import NamedTuple

import numpy as np

from tokenport.decoding.incremental import END, FAILED, MORE, STARTED, decode_ids, get_entry
from tokenport.decoding.rows import ID_LIMIT, FlatRows, read_ids
from tokenport.decoding.table import BYTEWISE, DecodeTable, get_span
from tokenport.jit import I32, I64, U8, cpython, gil_kernel, inline_function, kernel
from tokenport.jit.cpython import get_int_value, get_list_item, get_list_length, view_list_items
from tokenport.jit.intrinsics import prefetch
from tokenport.jit.parallel import CONTINUE, STOP, ParallelKernel, Task, get_partition
from tokenport.jit.struct_ref import StructRef
from tokenport.runtime.supervision import release_memory, reserve_memory
from tokenport.runtime.threads import Threads

STRING_OVERHEAD_BYTES = 80
_MAX_BURST_COST = 1 << 18
"""In bytes plus ids: about a millisecond."""
MIN_PARALLEL_IDS, _MIN_IDS_PER_TASK = 1 << 16, 1 << 12
# These limit the time that `_store_strings` holds the GIL to about 2 ms.
_MAX_PARALLEL_IDS, _MAX_PARALLEL_ROWS = 1 << 19, 1 << 13
_OUTPUT_BYTES_PER_ID, _OUTPUT_BYTES_PER_ROW = 10, 192


class DecodeWorkspace(NamedTuple):
    """All tokenizers and threads share the scratch arrays, because their users hold the GIL."""

    table: DecodeTable
    ids: I32 = np.empty(_MAX_BURST_COST // 2, np.int32)
    utf8: U8 = np.empty(_MAX_BURST_COST, np.uint8)
    """Its first byte is reserved for the mode of a state."""


@gil_kernel
def decode_burst(
    workspace_ref: StructRef[DecodeWorkspace],
    rows: int,
    flat_ids: I32,
    row_offsets: I64,
    states: int,
    ending: int,
    texts: int,
    first_row: int,
) -> tuple[int, int]:
    """Fills the list `texts` from `first_row` on. Returns the next row, and the bytes decoded.

    The rows are those of the list `rows` or, if it is 0, of `flat_ids`. `states` is a list that is
    updated, or one state for all rows. `ending` is MORE, AFTER_PROMPT or END. Stops after
    `_MAX_BURST_COST`, and before a row that is too long for the workspace, has an invalid id, or is
    neither a list of `int` nor, with a list of `states`, one `int`.
    """
    workspace, is_stream = workspace_ref.value, get_list_length(states) >= 0
    byte_count = cost = 0
    for index in range(first_row, get_list_length(texts)):
        if cost > _MAX_BURST_COST or (rows and index >= get_list_length(rows)):
            return index, byte_count
        ids = workspace.ids
        if rows:
            row = get_list_item(rows, index)
            id_count = get_list_length(row)
            if id_count < 0 and is_stream and 0 <= get_int_value(row) < ID_LIMIT:
                id_count, ids[0] = 1, get_int_value(row)
            elif not (0 <= id_count <= len(ids) and read_ids(row, 0, ids[0:id_count])):
                return index, byte_count
            ids = ids[0:id_count]
        else:
            ids = flat_ids[row_offsets[index] : row_offsets[index + 1]]
            if len(ids) > len(workspace.ids):
                return index, byte_count
        size = _decode_to_list(workspace, ids, states, index, ending, texts, index)
        if size == FAILED:
            return index, byte_count
        byte_count += size
        cost += size + len(ids) + STRING_OVERHEAD_BYTES
    return get_list_length(texts), byte_count


@gil_kernel
def step_stream(workspace_ref: StructRef[DecodeWorkspace], token_id: int, record: int) -> bool:
    """Updates `record`, the list `[state, text]`, by one id. Returns False if that fails.

    Passing arguments takes most of its time, so it has few.
    """
    workspace = workspace_ref.value
    workspace.ids[0] = token_id
    return _decode_to_list(workspace, workspace.ids[0:1], record, 0, MORE, record, 1) != FAILED


@gil_kernel
def step_all(
    workspace_ref: StructRef[DecodeWorkspace], rows: int, records: int, texts: int
) -> bool:
    """Fills `texts` and updates `records` if each of `rows` is one valid id, else returns False."""
    workspace, stream_count = workspace_ref.value, get_list_length(records)
    if get_list_length(rows) != stream_count or stream_count > len(workspace.ids):
        return False
    ids, items = workspace.ids, view_list_items(rows)
    for index in range(stream_count):
        row = items[index]
        token_id = get_int_value(get_list_item(row, 0) if get_list_length(row) == 1 else row)
        entry = get_entry(workspace.table, token_id, STARTED)
        start, length = get_span(entry)
        if entry == FAILED or length > _MAX_BURST_COST // 8:  # The second loop must not fail.
            return False
        prefetch(workspace.table.data, start)
        ids[index] = token_id
    items = view_list_items(records)
    for index in range(stream_count):
        _decode_to_list(workspace, ids[index : index + 1], items[index], 0, MORE, texts, index)
    return True


@inline_function
def _decode_to_list(
    workspace: DecodeWorkspace, ids: I32, states: int, row: int, ending: int, texts: int, slot: int
) -> int:
    """Stores `texts[slot]` and updates `states[row]`. Returns the text's bytes, or FAILED."""
    is_stream, utf8 = get_list_length(states) >= 0, workspace.utf8
    state = cpython.view_bytes(get_list_item(states, row) if is_stream else states)
    for position in range(1, len(state)):
        utf8[position] = state[position]
    out = utf8[1:]
    stable, size, mode = decode_ids(workspace.table, ids, state[0], len(state) - 1, ending, out)
    if stable == FAILED:
        return FAILED
    cpython.store_string(texts, slot, out[0:stable])
    if is_stream and (mode != state[0] or len(state) > 1 or stable < size):
        utf8[stable] = mode
        cpython.store_bytes(states, row, utf8[stable : size + 1])
    return stable


@kernel
def measure_row(table: DecodeTable, ids: I32, mode: int) -> tuple[int, int, int]:
    """Returns how many leading ids are valid; if all are, also their bytes and output capacity.

    The capacity is what `decode_ids` needs if each BYTEWISE byte becomes a three-byte U+FFFD.
    """
    size = bytewise_size = max_length = 0
    for index in range(len(ids)):
        entry = get_entry(table, ids[index], mode)
        if entry == FAILED:
            return index, 0, 0
        length = get_span(entry)[1]
        size, max_length = size + length, max(max_length, length)
        bytewise_size += length if entry & BYTEWISE else 0
        mode |= STARTED if entry else 0
    return len(ids), size, size + 2 * (bytewise_size + max_length)


decode_row = kernel(decode_ids)


def decode_in_parallel(
    table: DecodeTable, rows: FlatRows, mode: int, texts: list[str], first: int, threads: Threads
) -> tuple[int, int]:
    """As `decode_burst`, with one `mode` and END. Only the calling thread creates the strings."""
    offsets = rows.offsets[first : first + _MAX_PARALLEL_ROWS + 1]
    offsets = offsets[: offsets.searchsorted(offsets[0] + _MAX_PARALLEL_IDS, "right")]
    sizes = np.empty(len(offsets) - 1, np.int64)
    reserve_memory(byte_count := _get_row_start(offsets, len(sizes)))
    utf8 = threads.allocate_array(byte_count, np.uint8)
    task_count = int(offsets[-1] - offsets[0]) // _MIN_IDS_PER_TASK + 1
    thread_count = threads.get_count(task_count)
    _decode_partition.run(task_count, thread_count, table, mode, rows.ids, offsets, utf8, sizes)
    release_memory(byte_count)
    return _store_strings.run(offsets, utf8, sizes, id(texts), first)


@inline_function
def _get_row_start(offsets: I64, row: int) -> int:
    return int(_OUTPUT_BYTES_PER_ID * (offsets[row] - offsets[0]) + _OUTPUT_BYTES_PER_ROW * row)


@ParallelKernel
def _decode_partition(
    task: Task, table: DecodeTable, mode: int, ids: I32, offsets: I64, utf8: U8, sizes: I64
) -> int:
    """Decodes the task's rows into their ranges of `utf8`. `sizes` gets their bytes, or FAILED."""
    begin, end = get_partition(len(sizes), task)
    for row in range(begin, end):
        out = utf8[_get_row_start(offsets, row) : _get_row_start(offsets, row + 1)]
        sizes[row] = decode_ids(table, ids[offsets[row] : offsets[row + 1]], mode, 0, END, out)[0]
        if sizes[row] == FAILED:
            return STOP
    return CONTINUE


@gil_kernel
def _store_strings(offsets: I64, utf8: U8, sizes: I64, texts: int, first: int) -> tuple[int, int]:
    """Fills `texts[first:]` until a row is FAILED. Returns the next row, and the bytes stored."""
    row = byte_count = 0
    while row < len(sizes) and sizes[row] != FAILED:
        start = _get_row_start(offsets, row)
        cpython.store_string(texts, first + row, utf8[start : start + sizes[row]])
        row, byte_count = row + 1, byte_count + sizes[row]
    return first + row, byte_count
