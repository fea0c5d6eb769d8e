"""Writes parts in child processes, because rendering conversations holds the GIL.

`multiprocessing` would run the caller's `__main__` again, or fork a process that has threads.
"""

import gc
import os
import pickle
import sys
import threading
from collections.abc import Callable
from contextlib import ExitStack
from queue import SimpleQueue
from subprocess import PIPE, Popen
from typing import IO, Any

from tokenport.errors import TokenportError
from tokenport.integrations.files.encoder import PartEncoder, load_encoder
from tokenport.integrations.files.sources import PartFile


def start_workers(encoder: PartEncoder, count: int, cleanup: ExitStack) -> Callable[..., PartFile]:
    """Returns a thread-safe `write_part` that runs in an idle worker. `cleanup` stops them."""
    idle_workers: SimpleQueue[tuple[Any, bytes]] = SimpleQueue()
    job = pickle.dumps(encoder.export_state(threads=1, device="cpu"))
    command = [sys.executable, "-P", "-m", __name__]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, sys.path))}
    for _ in range(count):  # In its own process group, a worker gets no SIGINT from the terminal.
        process = Popen(command, stdin=PIPE, stdout=PIPE, env=environment, process_group=0)
        cleanup.callback(process.communicate)
        cleanup.callback(process.kill)
        idle_workers.put((process, job))

    def write_part(part: PartFile) -> PartFile:
        worker, unsent_job = idle_workers.get()
        try:
            worker.stdin.write(unsent_job + pickle.dumps(part))
            worker.stdin.flush()
            outcome: PartFile | Exception = pickle.load(worker.stdout)
        except (BrokenPipeError, EOFError):
            outcome = TokenportError(f"a worker exited with status {worker.wait()}", part.name)
        finally:
            idle_workers.put((worker, b""))
        if isinstance(outcome, Exception):
            raise outcome
        return outcome

    return write_part


def _receive_parts(stream: IO[bytes], parts: SimpleQueue[PartFile]) -> None:
    """Exits at EOF, even during a part: a parent that was killed no longer locks the output."""
    try:
        while True:
            parts.put(pickle.load(stream))
    finally:
        os._exit(1)


def _run_worker() -> None:
    gc.set_threshold(100_000)  # Parsed conversations would trigger many needless collections.
    encoder, parts = load_encoder(*pickle.load(sys.stdin.buffer)), SimpleQueue[PartFile]()
    threading.Thread(target=_receive_parts, args=(sys.stdin.buffer, parts), daemon=True).start()
    while True:
        try:
            pickle.dump(encoder.write_part(parts.get()), sys.stdout.buffer)
        except (TokenportError, OSError) as error:
            pickle.dump(error, sys.stdout.buffer)
        sys.stdout.flush()


if __name__ == "__main__":
    _run_worker()
