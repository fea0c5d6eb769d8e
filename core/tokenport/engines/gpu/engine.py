"""Encodes a call with tokens from a GPU, whichever process owns it.

`GpuBackend` builds the rows on the host: so padding, masks and overlapping windows never cross the
bus, and calls with different row options can share a launch. `encode_on_device` builds them on the
device, for a model in the same process.
"""

from itertools import pairwise
from typing import TYPE_CHECKING

import numpy as np

from tokenport.batch.inputs import Inputs
from tokenport.batch.resolved import ResolvedOptions
from tokenport.batch.slices import EncodeJob, SliceResult
from tokenport.batch.tensors import RowWriter, build_batch
from tokenport.batch.texts import PADDING, Texts
from tokenport.engines.gpu import passes
from tokenport.engines.gpu.device import Device
from tokenport.engines.gpu.launches import run_requests
from tokenport.engines.gpu.local import LocalGpu
from tokenport.engines.gpu.program import NO_COUNT
from tokenport.engines.host import Engine, HostBackend
from tokenport.errors import DeviceError
from tokenport.jit import U8
from tokenport.jit.intrinsics import WARP_SIZE
from tokenport.kernels.buffers import Tokens, slice_tokens
from tokenport.kernels.rows import UNLIMITED, PlannedRows, Tensors
from tokenport.kernels.segment import OFFSET_UNIT_MASK
from tokenport.results import Batch
from tokenport.runtime.heap import map_arrays
from tokenport.runtime.supervision import reserve_memory
from tokenport.runtime.threads import Threads

if TYPE_CHECKING:  # Only a server needs this module at run time.
    from tokenport.engines.gpu.remote import RemoteGpu

type Gpu = LocalGpu | RemoteGpu
"""One model on a GPU. Texts in its `host_pool` reach the device without a further copy."""


class _GpuEngine:
    def __init__(self, gpu: Gpu, host: HostBackend) -> None:
        self._gpu, self._host = gpu, host
        self.warm_up, self.get_usage = host.engine.warm_up, host.engine.get_usage

    def encode(self, job: EncodeJob) -> SliceResult:
        texts = job.texts.pack(self._host.threads, self._gpu.host_pool.allocate)
        reserve_memory(17 * len(texts))
        tokens, token_starts, fallback_flags = self._gpu.tokenize(job, texts)
        result = SliceResult(tokens, token_starts, 0, 0)
        if np.count_nonzero(fallback_flags):
            return _encode_flagged_texts(self._host.engine, job, texts, result, fallback_flags)
        return result


class GpuBackend(HostBackend):
    name = "gpu"

    def __init__(self, gpu: Gpu, host: HostBackend) -> None:
        super().__init__(_GpuEngine(gpu, host), host.threads, host.max_result_bytes)
        self.gpu = gpu

    def encode(self, resolved: ResolvedOptions, inputs: Inputs) -> Batch:
        if resolved.token_limit != UNLIMITED:  # The device reads every text to its end.
            resolved = resolved._replace(token_limit=UNLIMITED)
        batch = super().encode(resolved, inputs)
        batch.device = self.name
        return batch


def _encode_flagged_texts(
    cpu: Engine, job: EncodeJob, texts: Texts, result: SliceResult, flags: U8
) -> SliceResult:
    """Replaces the tokens of each text that has a flag by the CPU's."""
    token_counts, runs = np.diff(result.starts), []
    for first, end in pairwise([0, *(np.flatnonzero(np.diff(flags)) + 1).tolist(), len(flags)]):
        if flags[first]:
            offsets = texts.offsets[first : end + 1]
            data = texts.data[offsets[0] : offsets[-1] + PADDING]
            flagged = Texts.from_unchecked(data, offsets - offsets[0])
            cpu_result = cpu.encode(job._replace(texts=flagged))
            token_counts[first:end] = np.diff(cpu_result.starts)
            runs.append(cpu_result.tokens)
        else:
            runs.append(slice_tokens(result.tokens, result.starts[first], result.starts[end]))
    reserve_memory(sum(array.nbytes for tokens in runs for array in tokens))
    tokens = Tokens._make(np.concatenate(arrays) for arrays in zip(*runs, strict=True))
    return SliceResult(tokens, np.cumulative_sum(token_counts, include_initial=True), 0, 0)


class _DeviceRows(RowWriter):
    """Plans rows on the host, which has the token counts, and fills them on the device."""

    device = "gpu"

    def __init__(self, device: Device, threads: Threads) -> None:
        super().__init__(threads)
        self._device = device
        self.allocate_result, self.export_array = device.allocate, device.upload

    def fill_rows(self, rows: PlannedRows, out: Tensors, elements: int) -> None:
        thread_count = -(-elements // passes.ELEMENTS_PER_WARP) * WARP_SIZE
        arguments = map_arrays(self._device.upload, rows), out, elements
        self._device.bind_pass(passes.fill_rows, thread_count, NO_COUNT, arguments, None)()


def upload_texts(backend: GpuBackend, texts: Texts) -> Texts:
    resident = Texts.from_unchecked(texts.data, texts.offsets)
    resident.gpu_data = _get_local_gpu(backend).upload(texts.data)
    return resident


def encode_on_device(backend: GpuBackend, resolved: ResolvedOptions, inputs: Inputs) -> Batch:
    gpu = _get_local_gpu(backend)
    device, texts = gpu.device, inputs.texts.pack(backend.threads, gpu.host_pool.allocate)
    job = EncodeJob(texts, resolved.encode_flags, resolved.with_word_ids, UNLIMITED)
    row_writer = _DeviceRows(device, backend.threads)
    shifts_offsets = resolved.prompt and job.encode_flags & OFFSET_UNIT_MASK
    if inputs.word_offsets is None and not shifts_offsets:
        request = gpu.build_request(job, texts, device.allocate)
        with device.lock, device.activate():
            run_requests(request.program, [request])
            if request.error:
                raise request.error
            if not np.count_nonzero(request.fallback_flags):
                result = SliceResult(request.tokens, request.token_starts, 0, 0)
                return build_batch(row_writer, resolved, inputs, result, backend.max_result_bytes)
    # The host has to complete these tokens, and `fill_rows` uploads them.
    resolved, inputs = resolved._replace(token_limit=UNLIMITED), inputs._replace(texts=texts)
    inputs, result = backend.tokenize(resolved, inputs)
    with device.lock, device.activate():
        return build_batch(row_writer, resolved, inputs, result, backend.max_result_bytes)


def _get_local_gpu(backend: GpuBackend) -> LocalGpu:
    if not isinstance(backend.gpu, LocalGpu):
        raise DeviceError("arrays cannot stay on a GPU that another process owns", "device")
    return backend.gpu
