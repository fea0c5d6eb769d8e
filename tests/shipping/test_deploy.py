"""The deployment files keep up with the server's flags."""

import os
import re
import socket
import subprocess
import sys
import time

import psutil
import pytest
import yaml

from tests.service.server_process import BERT, ROOT, SERVE, build_environment, wait_until
from tokenport_service.settings import Settings

DOCKER_STOP_SECONDS = 10
IN_IMAGE = dict(re.findall(r"(TOKENPORT_\w+)=(\S+)", (ROOT / "Dockerfile").read_text()))


def read_file(name):
    return yaml.safe_load((ROOT / "deploy" / name).read_bytes())


def test_every_variable_is_one_that_the_server_reads():
    files = [ROOT / "Dockerfile", ROOT / "docs/deployment.md", *ROOT.glob("deploy/**/*.yaml")]
    text = "".join(file.read_text(encoding="utf-8") for file in files)
    used = {name.lower() for name in re.findall(r"TOKENPORT_(\w+)", text)}
    assert used - set(Settings.model_fields) == {"cache_dir"}


def compute_stop_seconds(variables):
    return sum(int(variables[f"TOKENPORT_{name}_SECONDS"]) for name in ("DRAIN", "SHUTDOWN"))


def test_a_container_has_time_to_drain():
    assert compute_stop_seconds(IN_IMAGE) < DOCKER_STOP_SECONDS


def test_a_pod_has_time_to_drain():
    pod = read_file("kubernetes/base/deployment.yaml")["spec"]["template"]["spec"]
    variables = {entry["name"]: entry.get("value") for entry in pod["containers"][0]["env"]}
    assert compute_stop_seconds(variables) < pod["terminationGracePeriodSeconds"]


def test_a_compose_service_has_time_to_drain():
    service = read_file("compose.yaml")["x-server"]
    variables = dict(entry.split("=") for entry in service["environment"] if "=" in entry)
    assert compute_stop_seconds(variables) < int(service["stop_grace_period"].removesuffix("s"))


def test_warming_up_leaves_no_kernel_to_compile():
    """Whichever module declares it, even one that is imported only by a request."""
    program = """
import importlib, runpy, sys
from tokenport.jit.decorators import _declared

runpy.run_path("deploy/warm_up.py")
warmed = len(_declared)
for module in sys.stdin.read().split():
    importlib.import_module(module)
assert warmed == len(_declared), [kernel.module for kernel in _declared[warmed:]]
assert not any(kernel.run == kernel._compile_and_run for kernel in _declared)
"""
    modules = [
        ".".join(file.relative_to(ROOT).with_suffix("").parts[1:])
        for file in (*ROOT.glob("core/**/*.py"), *ROOT.glob("service/**/*.py"))
        if re.search(r"^@\w*kernel", file.read_text(), re.MULTILINE)
        and not {"gpu", "integrations"} & set(file.relative_to(ROOT).parts)
    ]
    assert any(module.startswith("tokenport_service.") for module in modules)
    variables = build_environment(TOKENPORT_MODEL=f"a={BERT}, b={BERT}")
    command = [sys.executable, "-c", program]
    subprocess.run(command, input=" ".join(modules), text=True, cwd=ROOT, env=variables, check=True)


@pytest.mark.parametrize(
    "flags", [["--host=127.0.0.2", "--workers=1"], ["--uds=relative.socket", "--workers=2"]]
)
def test_the_health_check_finds_the_server_until_it_drains(flags, tmp_path):
    flags = [*flags, "--port=0", "--device=cpu", "--drain-seconds=60"]
    # A shell stands where `docker run --init` puts a process of its own.
    command = ["sh", "-c", '"$@"; exit', "sh", *SERVE, *flags]
    with socket.socket(socket.AF_UNIX) as abstract:  # A process that uses CUDA has one.
        abstract.bind(f"\0tokenport-test-{os.getpid()}")
        abstract.listen()
        init = psutil.Popen(
            command, env=build_environment(), cwd=tmp_path, pass_fds=[abstract.fileno()]
        )

    def check():
        command = [sys.executable, ROOT / "deploy/health_check.py", str(init.pid)]
        return subprocess.run(command, capture_output=True, text=True, check=False)

    server = wait_until(init.children)[0]
    try:
        wait_until(lambda: time.sleep(0.5) or check().returncode == 0, timeout_seconds=300)
        server.terminate()
        wait_until(lambda: "shutting down" in check().stdout)
        assert check().returncode == 1
    finally:
        for process in (*server.children(), server):
            process.kill()
        init.wait()
