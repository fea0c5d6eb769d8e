"""Several processes use one GPU: one calls `serve_gpu`, and the others `connect_gpu`.

Each has its own tokenizers of the same models, by name, whose GPU it has not opened yet.
"""

import pickle
import signal
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path

from tokenport.engines.costs import Cost
from tokenport.engines.gpu.engine import GpuBackend
from tokenport.engines.gpu.local import LocalGpu
from tokenport.engines.gpu.remote import GpuClient, GpuOwner, RemoteGpu
from tokenport.errors import DeviceError
from tokenport.jit import U8
from tokenport.tokenizer import Tokenizer

# The first owner creates _STARTING_FILE, and renames it to _STATUS_FILE once it has started.
_STARTING_FILE, _STATUS_FILE = "gpu.starting", "gpu.status"
_STARTUP_TIMEOUT_SECONDS, _POLL_SECONDS = 600, 0.05

_Status = dict[str, tuple[str, dict[str, Cost]] | str]
"""By model: the GPU's name and both devices' costs, or the reason that it has no GPU."""


def serve_gpu(tokenizers: Mapping[str, Tokenizer], directory: Path) -> None:
    """Returns if there is no GPU. Raises `DeviceError` if it is lost, or cannot be opened again.

    `directory` must be private to the processes. A new owner may take over from one that ended.
    """
    is_first_start = not (directory / _STATUS_FILE).exists()
    if is_first_start and (directory / _STARTING_FILE).exists():
        reason = "its process crashed at start-up"
        return _write_status(directory, dict.fromkeys(tokenizers, reason))
    (directory / _STARTING_FILE).touch()
    signal.alarm(_STARTUP_TIMEOUT_SECONDS // 2)  # Its default action ends the process.
    gpus: dict[str, LocalGpu] = {}
    status: _Status = {}
    for name, tokenizer in tokenizers.items():
        router = tokenizer._router
        with suppress(DeviceError):  # The clients report it.
            tokenizer.warm_up()
        if isinstance(router.gpu, GpuBackend) and isinstance(gpu := router.gpu.gpu, LocalGpu):
            gpus[name], status[name] = gpu, (gpu.name, router.cost_model.costs)
        else:
            status[name] = router.no_gpu_reason
    for name, first_entry in ({} if is_first_start else _read_status(directory)).items():
        if name not in gpus and not isinstance(first_entry, str):
            raise DeviceError(f"{name} cannot use the GPU again, as {status[name]}")
    owner = GpuOwner(gpus, directory) if gpus else None
    if is_first_start:
        _write_status(directory, status)
    if owner:
        owner.serve()


def connect_gpu(
    tokenizers: Mapping[str, Tokenizer], directory: Path, max_idle_bytes: int
) -> Callable[[int], U8] | None:
    """Waits for the owner's start. If a model has a GPU, returns an allocator of shared memory.

    Texts in that memory reach the GPU without a copy. At most `max_idle_bytes` are kept for reuse.
    """
    client = GpuClient(directory, max_idle_bytes)
    for name, tokenizer in tokenizers.items():
        tokenizer._router.open_gpu(partial(_connect_model, client, name))
    has_gpu = any("gpu" in tokenizer.devices for tokenizer in tokenizers.values())
    return client.host_pool.allocate if has_gpu else None


def _connect_model(client: GpuClient, model: str) -> tuple[RemoteGpu, dict[str, Cost]]:
    file, deadline = client.directory / _STATUS_FILE, time.monotonic() + _STARTUP_TIMEOUT_SECONDS
    while not file.exists():
        if time.monotonic() > deadline:
            raise DeviceError(f"its process did not start within {_STARTUP_TIMEOUT_SECONDS} s")
        time.sleep(_POLL_SECONDS)
    if isinstance(entry := _read_status(client.directory)[model], str):
        raise DeviceError(entry)
    return RemoteGpu(client, model, entry[0]), entry[1]


def _read_status(directory: Path) -> _Status:
    status: _Status = pickle.loads((directory / _STATUS_FILE).read_bytes())
    return status


def _write_status(directory: Path, status: _Status) -> None:
    (directory / _STARTING_FILE).write_bytes(pickle.dumps(status))
    (directory / _STARTING_FILE).replace(directory / _STATUS_FILE)
