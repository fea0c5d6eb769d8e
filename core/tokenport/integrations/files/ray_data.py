"""Writes a job's parts on Ray Data. Actors access the files, so only paths are transferred."""

import logging
import os
import pickle
from collections.abc import Generator, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import ray
import ray.data
from ray._private import ray_constants

from tokenport.errors import InvalidRequestError, TokenportError
from tokenport.integrations.files.encoder import PartEncoder, load_encoder
from tokenport.integrations.files.sources import InputFile, PartFile, iterate_parts
from tokenport.jit.decorators import override_global

# Ray's ports have no authentication. Despite its name, the first variable binds them to loopback.
_LOCAL_ENVIRONMENT = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "RAY_USAGE_STATS_ENABLED": "0"}


class _PartActor:
    """Holds one tokenizer. Writing a part is idempotent, so Ray may retry any task."""

    def __init__(self, shared: Any) -> None:
        self._encoder = load_encoder(*ray.get(shared))

    def __call__(self, row: dict[str, Any]) -> dict[str, Any]:
        task, encoder = pickle.loads(row["task"]), self._encoder
        parts = [task] if isinstance(task, PartFile) else iterate_parts([task], encoder.settings)
        try:
            if not encoder.directory.is_dir():
                reason = "is not accessible on every node; Ray needs a shared file system"
                raise InvalidRequestError(reason, str(encoder.directory))
            return {"outcome": pickle.dumps([*map(encoder.write_part, parts)])}
        except (TokenportError, OSError) as error:  # Ray would wrap it in its own error type.
            return {"outcome": pickle.dumps(error)}


def write_on_ray(encoder: PartEncoder, files: list[InputFile], address: str) -> Generator[PartFile]:
    """Yields each part once it is written."""
    tasks: list[PartFile | InputFile] = []
    for source in files:
        tasks += [source] if source.is_sequential else iterate_parts([source], encoder.settings)
    tokenizer = encoder.tokenizer
    device = encoder.options.get("device") or tokenizer.resources.device
    with _connect_cluster(address):
        cluster = ray.cluster_resources()
        gpu_count = int(cluster.get("GPU", 0)) if device == "gpu" else 0
        if device == "gpu" and not gpu_count:
            raise InvalidRequestError("the Ray cluster has no GPU", "device")
        max_node_cores = max(int(node["Resources"].get("CPU", 1)) for node in ray.nodes())
        thread_count = min(tokenizer.resources.threads or 1, max_node_cores)
        state = encoder.export_state(threads=thread_count, device="gpu" if gpu_count else "cpu")
        cpu_actor_count = max(int(cluster.get("CPU", 1)) // thread_count, 1)
        pool_size = min(gpu_count or cpu_actor_count, len(tasks))
        items = [{"task": pickle.dumps(task)} for task in tasks]
        dataset = ray.data.from_items(items, override_num_blocks=len(items))
        dataset.context.enable_progress_bars = False
        pool = ray.data.ActorPoolStrategy(min_size=1, max_size=pool_size, initial_size=pool_size)
        demands = {"compute": pool, "num_cpus": thread_count, "num_gpus": min(gpu_count, 1)}
        outcomes = dataset.map(_PartActor, fn_constructor_args=[ray.put(state)], **demands)
        for batch in outcomes.iter_batches(batch_size=None, batch_format="pyarrow"):
            for outcome in map(pickle.loads, batch["outcome"].to_pylist()):
                if isinstance(outcome, Exception):
                    raise outcome
                yield from outcome


@contextmanager
def _connect_cluster(address: str) -> Iterator[None]:
    """Connects to `address` for the block, unless the program is connected already."""
    if ray.is_initialized():
        yield
        return
    with ExitStack() as cleanup:
        if address == "local":
            os.environ.update(_LOCAL_ENVIRONMENT)
            # This process read the first variable when it imported Ray.
            cleanup.enter_context(override_global(ray_constants, "ENABLE_RAY_CLUSTER", False))
        try:
            ray.init(address, include_dashboard=False, logging_level=logging.WARNING)
        except (ConnectionError, ValueError) as error:
            raise InvalidRequestError(f"cannot join {address}: {error}", "ray") from None
        cleanup.callback(ray.shutdown)
        logging.getLogger("ray.data").setLevel(logging.WARNING)
        yield
