"""Runs the GPU's passes on the host, for tests only. It is no GPU, and is never timed as one.

Operations are deferred until `wait`, and then streams take turns at random. Each pass goes through
its indexes in shuffled order, and new memory is filled with 0xA5. So a missing wait, a dependency
on order, or a read of uninitialized memory gives a wrong result.
"""

from collections import defaultdict, deque
from contextlib import contextmanager, nullcontext
from functools import cache, partial

import numpy as np
from numba import types

from tokenport.engines.gpu import passes
from tokenport.engines.gpu.device import Device
from tokenport.jit import I64, Kernel
from tokenport.jit.decorators import get_parameter_types
from tokenport.jit.spans import to_numba_type
from tokenport.runtime.heap import map_arrays


class DeviceArray(np.ndarray):
    """Marks memory that stands for the device's."""


@cache
def _compile_loop(body):
    def run_indexes(order, arguments):
        for position in range(len(order)):
            body(order[position], *arguments)

    # The disk cache goes by name, and follows this file's imports.
    assert body in passes.ALL
    run_indexes.__name__ = run_indexes.__qualname__ = f"run_{body.__name__}"
    signature = (to_numba_type(I64), types.Tuple(get_parameter_types(body)[1:]))
    return Kernel(run_indexes, signature)


def _view_bytes(array):
    return np.asarray(array).reshape(-1).view(np.uint8)


def _check_device_array(array):
    assert isinstance(array, DeviceArray) or not array.size, "a host array was passed to a pass"
    return np.asarray(array)


class FakeDevice(Device):
    name = "fake device"

    def __init__(self, budget_bytes):
        self._random = np.random.default_rng(0)
        self._streams = defaultdict(deque)
        self.wait_count = self.launch_count = self.graph_launch_count = self.capture_count = 0
        super().__init__(budget_bytes)

    @contextmanager
    def activate(self):
        try:
            yield
        finally:
            self.wait()

    def allocate(self, shape, dtype):
        array = np.empty(shape, dtype)
        _view_bytes(array).fill(0xA5)
        return array.view(DeviceArray)

    def allocate_pinned(self, byte_count):
        return np.full(byte_count, 0xA5, np.uint8).data

    def pin_memory(self, array):
        return nullcontext()

    def upload(self, array):
        assert array.flags.c_contiguous
        # CUDA copies pageable memory before it returns.
        return array if isinstance(array, DeviceArray) else super().upload(array.copy())

    def copy(self, source, target, stream):
        if source.nbytes:
            target_bytes = _view_bytes(target)[: source.nbytes]
            self._streams[stream].append(partial(np.copyto, target_bytes, _view_bytes(source)))

    def bind_pass(self, body, max_count, count, args, stream):
        args = map_arrays(_check_device_array, args)

        def enqueue():
            self.launch_count += body is passes.mark_texts
            self._streams[stream].append(lambda: self.run_pass(body, max_count, count, args))

        return enqueue

    def run_pass(self, body, max_count, count, args):
        order = self._random.permutation(int(count[0]) if len(count) else max_count)
        _compile_loop(body).run(order, args)

    def clear_array(self, array, stream):
        self._streams[stream].append(partial(array.fill, 0))

    def scan_array(self, array, scratch, stream):
        self._streams[stream].append(partial(np.cumsum, array, dtype=array.dtype, out=array))

    def capture_graph(self, operation, stream):
        pending = self._streams.pop(stream, deque())
        operation()
        operations, self._streams[stream] = self._streams[stream], pending
        self.capture_count, self.launch_count = self.capture_count + 1, self.launch_count - 1

        def replay():
            self.graph_launch_count += 1
            self.launch_count += 1
            self._streams[stream].extend(operations)

        return replay

    def wait(self):
        streams = [stream for stream in self._streams.values() if stream]
        self._streams.clear()
        self.wait_count += bool(streams)
        while streams := [stream for stream in streams if stream]:
            streams[self._random.integers(len(streams))].popleft()()
