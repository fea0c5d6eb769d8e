"""Starts a server: opens the port, loads the models once, and runs one worker or several."""

import atexit
import gc
import os
import resource
import socket
import sys
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from multiprocessing.process import BaseProcess
from pathlib import Path
from tempfile import TemporaryDirectory

import psutil

from tokenport import Resources, Tokenizer, available_cores
from tokenport.jit import compile_kernels
from tokenport.loading.model import Model
from tokenport.shared_gpu import serve_gpu
from tokenport_service import logger
from tokenport_service.models import Models, read_models
from tokenport_service.observability.logs import configure_logging
from tokenport_service.scheduling.sizing import resolve_settings
from tokenport_service.scheduling.worker_group import WorkerGroup
from tokenport_service.server import processes
from tokenport_service.server.supervisor import Supervisor
from tokenport_service.server.worker import BACKLOG, SupervisedWorker, Worker
from tokenport_service.settings import MIB, Settings

STARTUP_WAIT_SECONDS = 3  # Connections wait this long for start-up, before `_serve_probes` runs.
_BYTES_PER_COMPILER = 1024 * MIB


def run_server(provided_settings: Settings) -> None:
    configure_logging(provided_settings)
    processes.handle_stop_signals(processes.exit_process)
    settings = resolve_settings(provided_settings)
    with suppress(ValueError):  # Each connection takes a file descriptor, and each worker four.
        hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard_limit, hard_limit))
    with _exit_on_failure(WorkerGroup()):
        listener = _open_listener(settings)
        atexit.register(listener.close)
        listener.setblocking(False)
        listener.listen(BACKLOG)
        probe_server = processes.start_process(partial(_serve_probes, settings, listener))
        models = _load_models(settings)
    on_ready = partial(_announce_server, models, listener, probe_server)
    settings = resolve_settings(provided_settings, psutil.Process().memory_info().rss)
    group = WorkerGroup(settings.workers or 1)
    if group.worker_count == 1:
        return _run_worker(Worker(settings, models, group), listener, on_ready)
    with ExitStack() as stack:
        run_gpu_owner = None
        with _exit_on_failure(group):
            compile_kernels()
            for model in models:
                model.load_shared_state()
            if models.has_gpu():
                group.directory = Path(stack.enter_context(TemporaryDirectory(prefix="tokenport-")))
                run_gpu_owner = partial(_run_gpu_owner, models, group, group.directory)
        worker = SupervisedWorker(settings, models, group)
        run_worker = partial(_run_worker, worker, on_ready=lambda: None)
        gc.freeze()  # A collection in a worker would write to every object, and copy its page.
        sys.exit(Supervisor(group, listener, run_worker, run_gpu_owner).run(settings, on_ready))


def _open_listener(settings: Settings) -> socket.socket:
    if settings.uds:
        with socket.socket(socket.AF_UNIX) as probe:
            if (path := Path(settings.uds)).is_socket() and probe.connect_ex(settings.uds):
                path.unlink()  # No server listens on it.
        return socket.create_server(settings.uds, family=socket.AF_UNIX)
    if (host := settings.host) == "*":
        host = "::" if socket.has_dualstack_ipv6() else "0.0.0.0"
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    return socket.create_server((host, settings.port), family=family, dualstack_ipv6=host == "::")


def _serve_probes(settings: Settings, listener: socket.socket) -> None:
    """Runs in a process that loading cannot block: 200 for `/health`, 503 if a model is needed."""
    time.sleep(STARTUP_WAIT_SECONDS)
    worker = Worker(settings, Models({}, settings), WorkerGroup())
    worker.server_state.lame_duck = True  # No connection may be idle here when it stops.
    worker.serve_socket(listener)


def _load_models(settings: Settings) -> Models:
    max_count = (settings.max_memory or 0) // _BYTES_PER_COMPILER
    process_count = min(len(settings.model), available_cores(), max_count)
    if process_count < 2:
        return Models(read_models(settings), settings)
    initialize = partial(processes.initialize_child, os.getpid())
    with ProcessPoolExecutor(process_count, processes.FORK_CONTEXT, initialize) as pool:
        return Models(read_models(settings, partial(pool.map, _compile_model)), settings)


def _compile_model(load: Callable[[], Model]) -> Model:
    """Writes the model's tables to the disk cache, from which the parent then loads them."""
    tokenizer = Tokenizer(load(), Resources(device="cpu", memo_bytes=0))
    tokenizer.decode([])
    return tokenizer.model


def _run_worker(worker: Worker, source: socket.socket, on_ready: Callable[[], None]) -> None:
    processes.handle_stop_signals(processes.exit_process)
    with _exit_on_failure(worker.group):
        worker.warm_up()
    logger.info("worker is ready")
    on_ready()
    worker.serve_socket(source)


def _run_gpu_owner(models: Models, group: WorkerGroup, directory: Path) -> None:
    group.gpu_owner_process_id[0] = os.getpid()
    serve_gpu(models.get_tokenizers(), directory)
    group.gpu_owner_process_id[0] = 0


def _announce_server(models: Models, listener: socket.socket, probe_server: BaseProcess) -> None:
    processes.stop_processes([probe_server], 2)
    address = listener.getsockname()
    if listener.family != socket.AF_UNIX:
        host = f"[{address[0]}]" if ":" in address[0] else address[0]
        address = f"http://{host}:{address[1]}"
    logger.info("serving %s at %s", ", ".join(model.id for model in models), address)


@contextmanager
def _exit_on_failure(group: WorkerGroup) -> Iterator[None]:
    """Only the first worker of `group` to fail logs the error."""
    try:
        yield
    except Exception as error:
        if not any(group.startup_failures):
            group.startup_failures[group.index] = 1
            logger.error("cannot start: %s", error)
        sys.exit(processes.STARTUP_FAILURE)
