"""A real GPU, through CuPy. This is the only module that imports it."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import cupy
import numpy as np
from cupy.cuda import cub, runtime

from tokenport.engines.gpu import passes
from tokenport.engines.gpu.cubins import BLOCK_THREADS, load_cubin
from tokenport.engines.gpu.device import STREAM_COUNT, Device, StreamTask

# A grid has at most this many blocks per multiprocessor. Its threads loop over further indexes.
_BLOCKS_PER_MULTIPROCESSOR = 16


def _flatten_arguments(values: tuple[Any, ...], flat: list[Any]) -> list[Any]:
    """As Numba passes them: tuples member by member, and a span as its pointer and its length."""
    for value in values:
        if isinstance(value, tuple):
            _flatten_arguments(value, flat)
        elif isinstance(value, cupy.ndarray):
            flat += (value.data.ptr, value.size)
        elif isinstance(value, np.ndarray):
            if value.size:
                raise TypeError("a host array was passed to a GPU kernel")
            flat += (0, 0)
        else:
            flat.append(value if isinstance(value, float) else int(value))
    return flat


def _get_address(array: Any) -> int:
    return int(array.ctypes.data if isinstance(array, np.ndarray) else array.data.ptr)


class CudaDevice(Device):
    def __init__(self, budget_bytes: int) -> None:
        self._device_id = cupy.cuda.Device().id
        properties = runtime.getDeviceProperties(self._device_id)
        self.name = properties["name"].decode()
        self._max_block_count = properties["multiProcessorCount"] * _BLOCKS_PER_MULTIPROCESSOR
        capability = int(cupy.cuda.Device().compute_capability)
        self._modules, self._kernels = {body: cupy.cuda.Module() for body in passes.ALL}, {}
        for body, module in self._modules.items():
            module.load(load_cubin(body, capability))
            self._kernels[body] = module.get_function(body.__name__)
        self._streams = [cupy.cuda.Stream(non_blocking=True) for _ in range(STREAM_COUNT)]
        self._busy_streams: dict[int | None, Any] = {}
        self._blocking_event = cupy.cuda.Event(block=True, disable_timing=True)
        super().__init__(budget_bytes)

    @contextmanager
    def activate(self) -> Iterator[None]:
        with cupy.cuda.Device(self._device_id):
            runtime.setDevice(self._device_id)  # Gives a new thread its context.
            try:
                yield
            finally:
                self.wait()

    def allocate(self, shape: Any, dtype: Any) -> Any:
        return cupy.empty(shape, dtype)

    def allocate_pinned(self, byte_count: int) -> Any:
        with cupy.cuda.Device(self._device_id):
            memory = cupy.cuda.PinnedMemory(byte_count, runtime.hostAllocPortable)
        return cupy.cuda.PinnedMemoryPointer(memory, 0)

    @contextmanager
    def pin_memory(self, array: Any) -> Iterator[None]:
        runtime.hostRegister(array.ctypes.data, array.nbytes, runtime.hostAllocPortable)
        try:
            yield
        finally:
            runtime.hostUnregister(array.ctypes.data)

    def copy(self, source: Any, target: Any, stream: int | None) -> None:
        if byte_count := source.nbytes:
            addresses, handle = map(_get_address, (target, source)), self._use_stream(stream).ptr
            runtime.memcpyAsync(*addresses, byte_count, runtime.memcpyDefault, handle)

    def bind_pass(
        self, body: Callable[..., None], max_count: int, count: Any, args: Any, stream: int | None
    ) -> StreamTask:
        grid = (min(max_count // BLOCK_THREADS + 1, self._max_block_count),)
        kernel, flat = self._kernels[body], tuple(_flatten_arguments((max_count, count, *args), []))
        return lambda: kernel(grid, (BLOCK_THREADS,), flat, stream=self._use_stream(stream))

    def clear_array(self, array: Any, stream: int) -> None:
        runtime.memsetAsync(array.data.ptr, 0, array.nbytes, self._use_stream(stream).ptr)

    def scan_array(self, array: Any, scratch: Any, stream: int) -> None:
        def allocate_scratch(byte_count: int) -> Any:
            """A graph keeps the address, so it must not come from CuPy's pool."""
            if byte_count > scratch.nbytes:
                raise MemoryError(f"a scan needs {byte_count} bytes, and has {scratch.nbytes}")
            return scratch.data

        with self._use_stream(stream), cupy.cuda.using_allocator(allocate_scratch):
            cub.device_scan(array, cub.CUPY_CUB_CUMSUM)

    def capture_graph(self, operation: StreamTask, stream: int) -> StreamTask:
        self._streams[stream].begin_capture()
        try:
            operation()
        finally:
            graph = self._streams[stream].end_capture()
        return lambda: graph.launch(self._use_stream(stream))

    def wait(self) -> None:
        while self._busy_streams:
            _, stream = self._busy_streams.popitem()
            if self.sleeps_in_wait:
                self._blocking_event.record(stream)
                self._blocking_event.synchronize()
            else:
                stream.synchronize()

    def _use_stream(self, index: int | None) -> Any:
        stream = cupy.cuda.get_current_stream() if index is None else self._streams[index]
        self._busy_streams[index] = stream
        return stream
