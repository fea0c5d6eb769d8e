"""`tokenport encode --ray local` writes what the plain run does, also when a worker dies."""

import gzip
import json
import os
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pyarrow.parquet as pq
import pytest
import ray

from tests.support.data import get_model_source
from tests.support.loading import ROOT, load_shared_model
from tokenport import InvalidRequestError, encode_files

ROWS = [{"id": index, "text": f"Café {index} 🦀 opens at dawn. " * 9} for index in range(3000)]


@pytest.fixture
def start_job(tmp_path):
    content = "".join(json.dumps(row) + "\n" for row in ROWS).encode()
    (tmp_path / "a.jsonl").write_bytes(content)
    (tmp_path / "b.jsonl.gz").write_bytes(gzip.compress(content + b'{"text": "", "late": 1}'))
    # Without this file in its home, Ray asks metadata addresses which cloud it is in.
    (tmp_path / "ray_bootstrap_config.yaml").write_text("{}")
    environment = {"XDG_CACHE_HOME": str(Path.home() / ".cache"), **os.environ}
    environment |= {"HOME": str(tmp_path), "PYTHONPATH": f"{ROOT}/core:{ROOT}/service"}
    started = []

    def start(*arguments):
        command = [sys.executable, "-m", "tokenport_service", "encode", "--quiet"]
        command += ["--model", get_model_source("gpt2"), "--part-bytes", "30000", *arguments]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        started.append(psutil.Popen(command, cwd=tmp_path, env=environment, **pipes))
        return started[-1]

    yield start
    for job in started:
        if job.poll() is None:
            for process in [*job.children(recursive=True), job]:
                process.kill()
        job.stdout.close()


def test_output_equals_local_run_when_a_worker_is_killed(start_job, tmp_path):
    files = "a.jsonl", "b.jsonl.gz"
    assert start_job("--output", "plain", *files).wait(120) == 0
    job, deadline = start_job("--output", "ray", "--ray", "local", *files), time.monotonic() + 150
    while not any((tmp_path / "ray").glob("*.parquet")):
        assert job.poll() is None, job.stdout.read()
        assert time.monotonic() < deadline
        time.sleep(0.01)
    processes = job.children(recursive=True)
    actors = [process for process in processes if "_PartActor" in " ".join(process.cmdline())]
    for actor in actors:
        actor.kill()
    written = len(list((tmp_path / "ray").glob("*.parquet")))
    listening = [c.laddr.ip for p in processes if p not in actors for c in p.net_connections()]
    output = job.communicate(timeout=150)[0]
    assert job.returncode == 0 and "6,001 rows" in output, output
    names = {file.name for file in (tmp_path / "plain").iterdir()}
    assert actors and written < len(names) - 10
    assert listening and all(address.endswith(("127.0.0.1", "::1")) for address in listening)
    assert {file.name for file in (tmp_path / "ray").iterdir()} == names
    assert pq.read_table(tmp_path / "ray") == pq.read_table(tmp_path / "plain")


def test_local_cluster_uses_loopback_if_ray_was_imported_first(tmp_path, monkeypatch):
    constants = ray._private.ray_constants
    monkeypatch.setattr(constants, "ENABLE_RAY_CLUSTER", True)  # As an import on Linux leaves it.
    monkeypatch.setattr(os, "environ", os.environ.copy())
    monkeypatch.setattr(ray._private.services, "node_ip_address_from_perspective", lambda _: "LAN")

    def report_address(*_, **__):
        raise ConnectionError(f"would listen on {ray.util.get_node_ip_address()}")

    monkeypatch.setattr(ray, "init", report_address)
    (tmp_path / "a.txt").write_text("a")
    with pytest.raises(InvalidRequestError, match=r"would listen on (127\.0\.0\.1|::1)"):
        encode_files(
            load_shared_model("gpt2")[0], tmp_path / "a.txt", tmp_path / "out", ray="local"
        )
    assert constants.ENABLE_RAY_CLUSTER


def test_a_bad_line_is_named(start_job, tmp_path):
    (tmp_path / "bad.jsonl").write_text('{"text": "a"}\n{"text": null}\n')
    job = start_job("--output", "ray", "--ray", "local", "bad.jsonl")
    output = job.communicate(timeout=150)[0]
    assert job.returncode == 1 and "Traceback" not in output, output
    assert "Error: bad.jsonl, line 2: text: must be a string, not null" in output
