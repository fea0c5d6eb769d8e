"""Sends each call to the device that will finish it first, and to the CPU if the GPU fails."""

import math
import os
import threading
import time
from collections.abc import Callable
from contextvars import Context
from typing import NamedTuple

from tokenport.engines.costs import Cost, CostModel, Workload
from tokenport.engines.gpu.engine import Gpu, GpuBackend
from tokenport.engines.host import HostBackend
from tokenport.errors import DeviceError, TokenportError
from tokenport.runtime.log import log

_BACKOFF_SECONDS = 10.0
FORKED_REASON = "it was opened before this process was forked"

# Models are timed one at a time. Each process has its own lock, as a fork may copy a held one.
_opening_locks: dict[int, threading.Lock] = {}

ConnectGpu = Callable[[], tuple[Gpu, dict[str, Cost]]]
"""Returns a model's GPU in another process and both devices' costs, or raises `DeviceError`."""


class UnopenedGpu(NamedTuple):
    """A GPU whose driver and CuPy are installed. Opening it takes seconds, and device memory."""

    open: Callable[[ConnectGpu | None], tuple[GpuBackend, dict[str, Cost]]]
    min_bytes: int
    """The batch size from which `auto` opens it."""


class Router:
    def __init__(self, cpu: HostBackend, min_gpu_bytes: int, no_gpu_reason: str) -> None:
        self.cpu, self.min_gpu_bytes, self.no_gpu_reason = cpu, min_gpu_bytes, no_gpu_reason
        self.gpu: GpuBackend | UnopenedGpu | None = None
        self.gpu_lost = False
        """Whether the open GPU failed in a way that only a new process can recover from."""
        self.cost_model = CostModel({})
        self.failure_count = 0
        self._backoff_end_time = 0.0

    def run[T](self, workload: Workload, call: Callable[[HostBackend], T]) -> T:
        """If the GPU is unusable, the CPU takes the call, unless the caller requested the GPU."""
        if (backend := self._get_candidate_gpu(workload)) is None:
            return call(self.cpu)
        choice = self.cost_model.choose_device(workload, backend.gpu.pending_bytes)
        start_time = time.perf_counter()
        try:
            result = call(self.cpu if choice.device == "cpu" else backend)
        except Exception as error:
            if choice.device == "cpu" or isinstance(error, TokenportError):
                raise  # It is not a failure of the GPU.
            self._record_failure(error)
            if backend.gpu.is_lost():
                log.error("the GPU is lost until this process is started again")
                self.gpu_lost = True
                self._disable_gpu("it was lost after an error; start the process again")
            if workload.device == "gpu":
                message = f"the GPU failed ({type(error).__name__}); use `auto`"
                raise DeviceError(message, "device") from error
            return call(self.cpu)
        choice.record_time(time.perf_counter() - start_time)
        return result

    def run_on_gpu[T](self, call: Callable[[GpuBackend], T]) -> T:
        return self.run(Workload("gpu", 0, 0), call)  # type: ignore[arg-type]

    def open_gpu(self, connect_gpu: ConnectGpu | None = None) -> None:
        """Opens the GPU before the first large batch would. After a failure, `gpu` is None."""
        if not isinstance(self.gpu, UnopenedGpu):
            return
        with _opening_locks.setdefault(os.getpid(), threading.Lock()):
            if not isinstance(unopened := self.gpu, UnopenedGpu):
                return
            try:
                # An empty context keeps this work from the caller's supervisor.
                backend, costs = Context().run(unopened.open, connect_gpu)
            except DeviceError as error:
                self._disable_gpu(str(error))
            except Exception as error:
                self._disable_gpu(f"it failed at start-up: {error}")
                self._record_failure(error)
            else:
                self.cost_model, self.gpu = CostModel(costs), backend
                crossover_kb = self.compute_crossover() / 1000
                log.info("%s takes batches from %.0f kB", backend.gpu.name, crossover_kb)

    def compute_crossover(self) -> float:
        """The bytes from which an idle GPU was faster than an idle CPU at start-up."""
        cpu, gpu = self.cost_model.costs["cpu"], self.cost_model.costs["gpu"]
        if (gain := cpu.seconds_per_byte - gpu.seconds_per_byte) <= 0:
            return math.inf
        return max((gpu.fixed_seconds - cpu.fixed_seconds) / gain, self.min_gpu_bytes)

    def _get_candidate_gpu(self, workload: Workload) -> GpuBackend | None:
        """Opens the GPU if the call is likely to go there."""
        is_required, backend = workload.device == "gpu", self.gpu
        is_small = workload.cpu_size < self.min_gpu_bytes
        if not is_required and (is_small or time.monotonic() < self._backoff_end_time):
            return None
        is_large = isinstance(backend, UnopenedGpu) and workload.cpu_size >= backend.min_bytes
        if is_required or (is_large and workload.device == "auto"):
            self.open_gpu()
        if isinstance(backend := self.gpu, GpuBackend):
            if not backend.gpu.is_inherited():
                return backend
            self._disable_gpu(FORKED_REASON)
        if is_required:
            message = f"`gpu` cannot be used, as {self.no_gpu_reason}; use `auto`"
            raise DeviceError(message, "device")
        return None

    def _disable_gpu(self, reason: str) -> None:
        self.no_gpu_reason, self.gpu = reason, None

    def _record_failure(self, error: Exception) -> None:
        self.failure_count += 1
        self._backoff_end_time = time.monotonic() + _BACKOFF_SECONDS
        log.warning("the GPU failed, so the CPU takes over: %s: %s", type(error).__name__, error)
