"""A GPU that this process owns. Calls that wait for it at the same time share a launch."""

import threading
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

import numpy as np

from tokenport.batch.arrays import copy_array
from tokenport.batch.slices import Allocator, EncodeJob
from tokenport.batch.texts import Texts
from tokenport.engines.cpu.engine import CpuEngine
from tokenport.engines.gpu.device import MIN_BLOCK_BYTES, Device
from tokenport.engines.gpu.launches import GpuRequest, run_requests
from tokenport.engines.gpu.passes import CLASS_OF_LENGTH, MAX_LENGTHS, DeviceTables
from tokenport.engines.gpu.program import Program
from tokenport.jit import I64, U8
from tokenport.kernels.buffers import Tokens
from tokenport.kernels.memo import Memo
from tokenport.kernels.segment import STARTS_TEXT
from tokenport.runtime.heap import map_arrays
from tokenport.runtime.supervision import reserve_memory, resize_reservation


def run_batch(requests: Sequence[GpuRequest], on_done: Callable[[GpuRequest], None]) -> None:
    """Runs the requests of each program together. A device error becomes the `error` of those."""
    groups: dict[Program, list[GpuRequest]] = {}
    for request in requests:
        groups.setdefault(request.program, []).append(request)
    for program, group in groups.items():
        try:
            with program.device.lock, program.device.activate():
                run_requests(program, group)
        except Exception as error:
            for request in group:
                request.error = error.with_traceback(None)
        for request in group:
            on_done(request)


class _RequestQueue:
    """The caller that finds the device idle runs all waiting requests. None waits for others."""

    def __init__(self) -> None:
        self._condition = threading.Condition(threading.Lock())
        self._waiting: list[GpuRequest] = []
        self._running: list[GpuRequest] = []

    @property
    def pending_bytes(self) -> int:
        return sum(request.texts.size for request in self._waiting + self._running)

    def run_request(self, request: GpuRequest) -> None:
        with self._condition:
            self._waiting.append(request)
            while self._running and not request.is_done:
                self._condition.wait()
            if request.is_done:
                return
            self._running, self._waiting = self._waiting, []
        try:
            run_batch(self._running, lambda finished: setattr(finished, "is_done", True))
        finally:
            with self._condition:
                for unfinished in self._running:
                    if not unfinished.is_done:  # After a KeyboardInterrupt in this thread.
                        unfinished.error, unfinished.is_done = InterruptedError(), True
                self._running = []
                self._condition.notify_all()


_get_queue = cache(lambda device: _RequestQueue())


class LocalGpu:
    """One model's tables on a device that all models of the process share."""

    def __init__(self, device: Device, host: CpuEngine) -> None:
        self.device, self.name, self.host_pool = device, device.name, device.host_pool
        self.is_lost, self.is_inherited = device.is_lost, device.is_inherited
        self._host, self._queue = host, _get_queue(device)
        self._copy_to_pinned = partial(copy_array, threads=host.threads)
        compiled = host.compiled
        self._pipeline = self.upload(compiled.pipeline)
        self._boundaries = self.upload((compiled.boundaries, compiled.word_boundaries))
        self._size_classes = self.upload((CLASS_OF_LENGTH, MAX_LENGTHS))
        self._memos: dict[int, Memo] = {}
        self._programs: dict[tuple[int, bool], Program] = {}

    @property
    def pending_bytes(self) -> int:
        """The text that the device has yet to finish, over all models."""
        return self._queue.pending_bytes

    def upload[T](self, arrays: T) -> T:
        """A copy of nested tuples of arrays, in device memory outside the budget."""
        with self.device.lock, self.device.activate():
            return map_arrays(self.device.upload, arrays)

    def get_program(self, encode_flags: int, with_words: bool) -> Program:
        key = encode_flags, with_words
        if key not in self._programs:
            if encode_flags not in self._memos:
                memo = self.upload(self._host.build_static_memo(encode_flags))
                self._memos.setdefault(encode_flags, memo)
            model = self._pipeline, self._boundaries[with_words], self._memos[encode_flags]
            start_flag = STARTS_TEXT * self._pipeline.depends_on_start
            tables = DeviceTables(*model, *self._size_classes, encode_flags, start_flag)
            host_boundaries = self._host.compiled.get_boundaries(with_words)
            with self.device.lock, self.device.activate():
                self._programs.setdefault(key, Program(self.device, tables, host_boundaries))
        return self._programs[key]

    def build_request(self, job: EncodeJob, texts: Texts, allocate: Allocator | None) -> GpuRequest:
        is_pageable = texts.gpu_data is None and self.host_pool.find_block(texts.data) is None
        copy = self._copy_to_pinned if is_pageable else None
        program = self.get_program(job.encode_flags, job.with_word_ids)
        starts, flags = np.empty(len(texts) + 1, np.int64), np.zeros(len(texts), np.uint8)
        return GpuRequest(program, texts, starts, flags, allocate, job.with_word_ids, copy)

    def tokenize(self, job: EncodeJob, texts: Texts) -> tuple[Tokens, I64, U8]:
        """A `GpuRequest`'s `tokens`, whose memory it reserves, `token_starts` and flags."""
        request = self.build_request(job, texts, None if job.counts_only else self._allocate_tokens)
        # Ordinary text has a token for every four bytes. The reservation is resized afterwards.
        result_bytes = texts.size * (4 if request.program.with_offsets else 1)
        reserved_bytes = 0 if job.counts_only else result_bytes
        if request.copy_to_pinned:
            reserved_bytes += min(texts.size, len(request.program.output.ids))
        reserve_memory(reserved_bytes)
        self._queue.run_request(request)
        if request.error:
            raise request.error
        resize_reservation(reserved_bytes, sum(array.nbytes for array in request.tokens))
        return request.tokens, request.token_starts, request.fallback_flags

    def _allocate_tokens(self, count: int, dtype: Any) -> Any:
        """A small result that the caller keeps must not hold a whole pinned block."""
        is_small = count * np.dtype(dtype).itemsize < MIN_BLOCK_BYTES
        return np.empty(count, dtype) if is_small else self.host_pool.allocate(count, dtype)
