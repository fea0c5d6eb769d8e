"""Starts an engine's process in its own environment and on its own cores, and reads its memory."""

import contextlib
import math
import os
import re
import subprocess
from collections.abc import Iterator
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[2]
_CAN_PIN = hasattr(os, "sched_setaffinity")
CORES = sorted(os.sched_getaffinity(0)) if _CAN_PIN else list(range(os.cpu_count() or 1))


@contextlib.contextmanager
def pin_to_cores(cores: list[int]) -> Iterator[None]:
    """Restricts this process, and those that it starts meanwhile, to `cores`. Linux only."""
    if not _CAN_PIN:
        yield
        return
    previous_cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, cores)
    try:
        yield
    finally:
        os.sched_setaffinity(0, previous_cores)


def start_process(
    command: list[str], core_count: int = 1, env: dict[str, str] | None = None, **pipes: Any
) -> subprocess.Popen[bytes]:
    """Engines get the last cores, which leaves the first to the HTTP client."""
    defaults = {
        "PYTHONPATH": os.pathsep.join(str(ROOT / name) for name in (".", "core", "service")),
        "RAYON_NUM_THREADS": str(core_count),
        "TOKENIZERS_PARALLELISM": "false",
    }
    with pin_to_cores(CORES[-core_count:]):
        return subprocess.Popen(command, env={**os.environ, **defaults, **(env or {})}, **pipes)


def read_memory_bytes(field: str, pid: int | str = "self") -> float:
    """The current (`VmRSS`) or peak (`VmHWM`) resident bytes. NaN except on Linux."""
    status = Path(f"/proc/{pid}/status")
    match = status.exists() and re.search(rf"{field}:\s*(\d+) kB", status.read_text())
    return int(match[1]) * 1024 if match else math.nan


def reset_peak_memory() -> None:
    with contextlib.suppress(OSError):
        Path("/proc/self/clear_refs").write_text("5")
