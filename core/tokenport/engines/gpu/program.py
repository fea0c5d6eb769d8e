"""One model's passes for one set of encode flags, captured as a graph for each size bucket."""

import threading
from functools import partial
from typing import Any

import numpy as np

from tokenport.batch.slices import Allocator, allocate_tokens
from tokenport.batch.texts import PADDING
from tokenport.engines.gpu import passes
from tokenport.engines.gpu.device import ALIGNMENT, STREAM_COUNT, AlignedArena, Device, StreamTask
from tokenport.engines.gpu.passes import HEADER_LENGTH, MAX_LENGTHS, DeviceTables, LaunchWorkspace
from tokenport.jit.intrinsics import WARP_SIZE
from tokenport.kernels.boundaries import TILE_BYTES
from tokenport.kernels.segment import OFFSET_UNIT_MASK
from tokenport.kernels.tables import BoundaryTables

BYTES_PER_TEXT = 8
"""A launch has capacity for one text per this many bytes."""
_MIN_BUCKET_BYTES, _MAX_BUCKET_BYTES = 1 << 16, 1 << 25
# The worst-case size of a workspace for each byte of text, without and with offsets.
_WORKSPACE_PER_BYTE = {False: 28, True: 60}
_FIXED_WORKSPACE_BYTES = 1 << 15
_MAX_WARP_COUNT = 2048
NO_COUNT = np.zeros(0, np.int64)


class Program:
    def __init__(self, device: Device, tables: DeviceTables, boundaries: BoundaryTables) -> None:
        self.device, self.host_boundaries, self._tables = device, boundaries, tables
        self.with_offsets = (tables.encode_flags & OFFSET_UNIT_MASK) != 0
        output_arena = AlignedArena(device.output_memory)
        token_count = len(device.output_memory) // (16 * ALIGNMENT) * ALIGNMENT
        token_count *= 1 if self.with_offsets else 4
        self.output = allocate_tokens(output_arena.allocate, token_count, self.with_offsets)
        # A quarter of a stream's memory is left for scratch.
        array_bytes = len(device.stream_memory[0]) * 3 // 4 - _FIXED_WORKSPACE_BYTES
        text_bytes = array_bytes // _WORKSPACE_PER_BYTE[self.with_offsets]
        self.max_launch_bytes: int = min(text_bytes, _MAX_BUCKET_BYTES)
        self.max_text_count = self.max_launch_bytes // BYTES_PER_TEXT
        self._buckets: dict[tuple[int, int], tuple[LaunchWorkspace, StreamTask]] = {}
        # During a capture, CUDA fails any other thread's `cudaDeviceSynchronize`. So graphs are
        # captured only now, and only if no other thread runs the caller's code.
        other_threads = set(threading.enumerate()) - {threading.current_thread()}
        if all(thread.name.startswith("tokenport-") for thread in other_threads):
            for stream in range(STREAM_COUNT):
                for shift in range(_MAX_BUCKET_BYTES.bit_length()):
                    self.get_bucket(stream, 1 << shift, captures_graph=True)

    def get_bucket(
        self, stream: int, byte_count: int, captures_graph: bool = False
    ) -> tuple[LaunchWorkspace, StreamTask]:
        """A workspace for `byte_count` bytes of text, and the operation that runs all passes on it.

        `workspace.header` is directly followed by `workspace.entries`, and includes them.
        """
        bucket_bytes = max(1 << (byte_count - 1).bit_length(), _MIN_BUCKET_BYTES)
        key = stream, min(bucket_bytes, self.max_launch_bytes)
        if key not in self._buckets:
            workspace, cleared = self._allocate_workspace(*key)
            operation = self._bind_passes(workspace, cleared, stream)
            if captures_graph:
                operation = self.device.capture_graph(operation, stream)
            self._buckets[key] = workspace, operation
        return self._buckets[key]

    def _allocate_workspace(self, stream: int, byte_count: int) -> tuple[LaunchWorkspace, Any]:
        """Also returns the memory that must be zero at the start of a launch."""
        memory = self.device.stream_memory[stream]
        arena = AlignedArena(memory)
        allocate: Allocator = arena.allocate
        entry_count, tile_count = byte_count // BYTES_PER_TEXT + 2, byte_count // TILE_BYTES + 2
        stripe_count = (byte_count >> passes.STRIPE_SHIFT) + 1
        start_masks, flags = allocate(tile_count, np.int64), allocate(entry_count, np.uint8)
        zeroed = start_masks, flags, allocate(passes.CLASS_COUNT * stripe_count + 1, np.int32)
        cleared = memory[: len(memory) - len(arena.free_memory)]
        header = allocate(HEADER_LENGTH + entry_count, np.int64)
        segment_count = byte_count + 1
        offset_count = segment_count * self.with_offsets
        arrays = [header, header[HEADER_LENGTH:], allocate(byte_count + PADDING, np.uint8), *zeroed]
        arrays += [allocate(count, np.int64) for count in (tile_count, tile_count, entry_count)]
        arrays += [allocate(count, np.int32) for count in 3 * [segment_count] + 2 * [offset_count]]
        arrays.append(allocate(segment_count, np.int32))
        arrays.append(allocate_tokens(allocate, 2 * segment_count, self.with_offsets))
        arrays.append(allocate(passes.SCHEDULES_LENGTH, np.int64))
        scratch = arena.free_memory.view(np.int64)
        # One warp for each size class always fits, so that the last schedule is always valid.
        per_byte = self._tables.pipeline.scratch_per_byte
        lengths = [passes.compute_block_length(size, per_byte) for size in MAX_LENGTHS]
        max_segment_bytes = MAX_LENGTHS[np.cumsum(lengths) <= len(scratch) // 2].max(initial=0)
        limits = stripe_count, int(max_segment_bytes), _MAX_WARP_COUNT
        return LaunchWorkspace._make((*arrays, scratch, self.output, *limits)), cleared

    def _bind_passes(self, workspace: LaunchWorkspace, cleared: Any, stream: int) -> StreamTask:
        device, header = self.device, workspace.header
        entries = len(workspace.entries), header[passes.ENTRY_COUNT :]
        tiles = len(workspace.segment_end_masks), header[passes.TILE_COUNT :]
        # The grid is sized for ordinary text, which has a segment for every four bytes.
        segments = len(workspace.locations) // 4, header[passes.SEGMENT_COUNT :]
        totals = workspace.token_starts, workspace.unit_starts, workspace.word_starts

        def bind_pass(body: Any, max_count: int, count: Any = NO_COUNT) -> StreamTask:
            return device.bind_pass(body, max_count, count, (self._tables, workspace), stream)

        def bind_scan(array: Any) -> StreamTask:
            return partial(device.scan_array, array, workspace.scratch, stream)

        operations: list[StreamTask] = [
            partial(device.clear_array, cleared, stream),
            bind_pass(passes.mark_texts, *entries),
            bind_pass(passes.mark_boundaries, *tiles),
            bind_scan(workspace.first_segments_of_tiles),
            bind_pass(passes.list_segments, *tiles),
            bind_pass(passes.look_up_segments, *segments),
            bind_scan(workspace.miss_starts),
            bind_pass(passes.list_misses, *segments),
            bind_pass(passes.schedule_misses, passes.SCHEDULE_COUNT),
            bind_pass(passes.encode_misses, workspace.max_warp_count * WARP_SIZE),
            *map(bind_scan, filter(len, totals)),
            bind_pass(passes.locate_texts, *entries),
            bind_pass(passes.gather_tokens, *segments),
        ]

        def run_passes() -> None:
            for operation in operations:
                operation()

        return run_passes
