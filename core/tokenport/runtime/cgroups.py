"""The CPU and memory limits that Linux's cgroups, version 1 or 2, set for this process."""

import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path


def get_cgroup_memory_limit(root: Path = Path("/")) -> int | None:
    """The limit in bytes, or None if only the machine's memory limits the process.

    `memory.high` counts as a limit, because the kernel throttles a group that exceeds it.
    """
    hard_limits = _read_limits(root, "memory", ["memory.max"], ["memory.limit_in_bytes"])
    soft_limits = _read_limits(root, "memory", ["memory.high"], [])
    sizes = [size for (size,) in (*hard_limits, *soft_limits)]
    if not sizes or min(sizes) > os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"):
        return None
    return min(sizes)


def _read_limits(
    root: Path, controller: str, v2_files: list[str], v1_files: list[str]
) -> Iterator[list[int]]:
    """Yields the integers in the files of the process's group and each ancestor with a limit."""
    try:
        memberships = (root / "proc/self/cgroup").read_text(errors="surrogateescape").splitlines()
    except OSError:
        return
    for membership in memberships:
        _, controllers, group = membership.split(":", 2)
        if controllers and controller not in controllers.split(","):
            continue
        mount = root / "sys/fs/cgroup" / (controller if controllers else "")
        files = v1_files if controllers else v2_files
        # A container may have its own group mounted as the root, and then only that exists.
        for directory in (path := Path(group.lstrip("/")), *path.parents):
            with suppress(OSError, ValueError):  # Version 2 writes "max" for no limit.
                words = " ".join((mount / directory / name).read_text() for name in files).split()
                if (values := list(map(int, words))) and values[0] > 0:
                    yield values


def available_cores(root: Path = Path("/")) -> int:
    """The cores in the process's affinity, or its cgroup's CPU quota if that is less."""
    count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    quotas = _read_limits(root, "cpu", ["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"])
    return min([count or 1, *(max(1, quota // period) for quota, period in quotas)])
