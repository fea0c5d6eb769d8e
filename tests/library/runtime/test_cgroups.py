"""A limit counts wherever it is set: on the process's own group or on any above it."""

import os

import pytest

from tokenport.runtime.cgroups import available_cores, get_cgroup_memory_limit

V1 = "4:memory:/pod/app\n3:cpuset:/\n2:cpu,cpuacct:/pod/app\n0::/\n"
V2 = "0::/pod/app\n"


@pytest.mark.parametrize(
    ("memberships", "files", "cores", "memory"),
    [
        (None, {}, 64, None),
        (V2, {"pod/app/cpu.max": "max 100000", "pod/app/memory.max": "max"}, 64, None),
        (V2, {"cpu.max": "50000 100000", "memory.max": "4096"}, 1, 4096),
        (V2, {"pod/app/cpu.max": "250000 100000", "pod/app/memory.max": "8192"}, 2, 8192),
        (V2, {"pod/cpu.max": "300000 100000", "pod/app/cpu.max": "900000 100000"}, 3, None),
        (V2, {"pod/memory.max": "4096", "pod/app/memory.max": "8192"}, 64, 4096),
        (V2, {"other/cpu.max": "100000 100000", "other/memory.max": "4096"}, 64, None),
        (V2, {"pod/app/memory.max": "8192", "pod/memory.high": "4096"}, 64, 4096),
        (V2, {"pod/app/memory.max": "4096", "pod/app/memory.high": "max"}, 64, 4096),
        (V2, {"pod/app/memory.max": "max", "pod/app/memory.high": "8192"}, 64, 8192),
        (V2, {"pod/app/memory.max": str(1 << 50)}, 64, None),
        (V1, {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 64, None),
        (V1, {"cpu/pod/cpu.cfs_quota_us": "400", "cpu/pod/cpu.cfs_period_us": "100"}, 4, None),
        (V1, {"memory/memory.limit_in_bytes": "9223372036854771712"}, 64, None),
        (V1, {"memory/pod/app/memory.limit_in_bytes": "4096"}, 64, 4096),
    ],
)
def test_limits(memberships, files, cores, memory, tmp_path, monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64), raising=False)
    files = {f"sys/fs/cgroup/{name}": f"{text}\n" for name, text in files.items()}
    for name, text in (files | ({"proc/self/cgroup": memberships} if memberships else {})).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert (available_cores(tmp_path), get_cgroup_memory_limit(tmp_path)) == (cores, memory)
