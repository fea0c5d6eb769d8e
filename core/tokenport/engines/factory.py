"""Builds the engines that can serve a tokenizer."""

from contextlib import suppress
from typing import NamedTuple

from tokenport.compiler.pipeline import compile_cached
from tokenport.engines import calibration
from tokenport.engines.costs import Cost
from tokenport.engines.cpu.engine import CpuEngine
from tokenport.engines.cpu.fast_path import FastPath
from tokenport.engines.gpu import discovery
from tokenport.engines.gpu.engine import GpuBackend
from tokenport.engines.gpu.local import LocalGpu
from tokenport.engines.host import HostBackend
from tokenport.engines.reference import ReferenceEngine
from tokenport.engines.router import FORKED_REASON, ConnectGpu, Router, UnopenedGpu
from tokenport.errors import DeviceError
from tokenport.options import Resources
from tokenport.reference.tokenizer import Reference
from tokenport.runtime.cgroups import available_cores
from tokenport.runtime.threads import Threads

# About the batch size at which a GPU is as fast as one core.
_GPU_BYTES_PER_THREAD = 1 << 19


class Engines(NamedTuple):
    host: HostBackend
    router: Router
    fallback_reason: str | None
    fast_path: FastPath


def build_engines(
    reference: Reference, resources: Resources, resolve: calibration.Resolve, min_gpu_bytes: int
) -> Engines:
    threads = Threads(resources.threads or available_cores())
    compiled = compile_cached(reference)
    max_result_bytes = resources.max_result_bytes
    if isinstance(compiled, str):
        fallback = ReferenceEngine(reference, resources.max_reference_bytes)
        reference.release_tokenizer()
        host = HostBackend(fallback, threads, max_result_bytes)
        reason = f"this model runs on the reference library ({compiled})"
        router = Router(host, min_gpu_bytes, reason)
        return Engines(host, router, compiled, FastPath(None, resolve, max_result_bytes, 0))
    cpu = CpuEngine(compiled, threads, resources.memo_bytes)
    host = HostBackend(cpu, threads, max_result_bytes)
    router = Router(host, min_gpu_bytes, "this tokenizer was loaded for the CPU only")
    reference.release_tokenizer()
    added_token_text = " a ".join(token.content for token in list(reference.added_tokens)[:20])

    def open_gpu(connect_gpu: ConnectGpu | None) -> tuple[GpuBackend, dict[str, Cost]]:
        costs = None
        if connect_gpu:
            remote_gpu, costs = connect_gpu()
            gpu = GpuBackend(remote_gpu, host)
        elif (device := discovery.open_device(resources.gpu_memory)).is_inherited():
            raise DeviceError(FORKED_REASON)
        else:
            gpu = GpuBackend(LocalGpu(device, cpu), host)
        with suppress(ConnectionError):  # The owner is being replaced, and repeats this check.
            calibration.check_results(host, gpu, cpu.compiled, resolve, added_token_text)
        return gpu, costs or calibration.measure_costs((host, gpu), cpu.compiled, resolve)

    if resources.device != "cpu":
        try:
            discovery.check_installed()
            router.gpu = UnopenedGpu(open_gpu, threads.count * _GPU_BYTES_PER_THREAD)
        except DeviceError as error:
            router.no_gpu_reason = str(error)
    serial_size = min_gpu_bytes if threads.count == 1 else 0
    return Engines(host, router, None, FastPath(cpu, resolve, max_result_bytes, serial_size))
