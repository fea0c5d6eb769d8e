"""A real `tokenport serve` on a free loopback port, for the tests and the soak."""

import json
import os
import re
import socket
import subprocess
import sys
import tempfile
import time
import weakref
from contextlib import suppress
from pathlib import Path

import httpx
import numpy as np
import psutil
import safetensors.numpy
from prometheus_client.parser import text_string_to_metric_families

ROOT = Path(__file__).resolve().parents[2]
SERVE = [sys.executable, "-m", "tokenport_service", "serve"]
BERT = "google-bert/bert-base-uncased"
GPT2 = "openai-community/gpt2"
SAFETENSORS = "application/x-safetensors"

# numba-cuda raises it when it is imported.
IGNORED_WARNING = "ignore:The 'generic' unit for NumPy timedelta"


def build_environment(**extra):
    paths = f"{ROOT / 'core'}{os.pathsep}{ROOT / 'service'}"
    return {
        **os.environ,
        "PYTHONPATH": paths,
        "PYTHONWARNINGS": f"error,{IGNORED_WARNING}",
        **extra,
    }


def build_serve_command(grace_seconds):
    """`SERVE` with a different grace period before a slow transfer may be evicted."""
    code = f"""
from tokenport_service import cli
from tokenport_service.scheduling import admission
assert admission.GRACE_SECONDS
admission.GRACE_SECONDS = {grace_seconds}
cli.main()
"""
    return [sys.executable, "-c", code, "serve"]


def wait_until(condition, timeout_seconds=30):
    deadline = time.monotonic() + timeout_seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, f"timed out after {timeout_seconds} s"
        time.sleep(0.02)
    return result


def build_binary_request(texts, text_pairs=None, **options):
    """Uses the `safetensors` library, as a client would."""
    tensors = {}
    for field, strings in (("texts", texts), ("text_pairs", text_pairs)):
        if strings is not None:
            encoded = [text.encode() for text in strings]
            tensors[field] = np.frombuffer(b"".join(encoded), np.uint8)
            tensors[f"{field}_offsets"] = np.cumsum([0, *map(len, encoded)], dtype=np.int64)
    return safetensors.numpy.save(tensors, {"options": json.dumps(options)})


class ServerProcess:
    """Ready on entry and stopped on exit, which fails if the server logged a Python warning.

    `variables` are added to its environment.
    """

    def __init__(self, *flags, command=None, **variables):
        default_flags = "--port=0", "--device=cpu", "--drain-seconds=0"
        self._command = [*(command or SERVE), *default_flags, *map(str, flags)]
        # Warnings are logged: as errors, they could be caught, or raised in a finalizer and lost.
        default_variables = {
            "TOKENPORT_WORKERS": "1",
            "PYTHONWARNINGS": f"default,{IGNORED_WARNING}",
        }
        self._environment = build_environment(**default_variables | variables)

    def __enter__(self):
        self._log = tempfile.NamedTemporaryFile("a")
        weakref.finalize(self, self._log.close)  # Tests read the log after the exit.
        self.process = psutil.Popen(self._command, env=self._environment, stderr=self._log)
        try:
            self.url = wait_until(self._find_logged_url, timeout_seconds=300)
        except BaseException:
            self._stop()
            raise
        self.port = int(self.url.rpartition(":")[2])
        self.client = httpx.Client(base_url=self.url, timeout=60, trust_env=False)
        weakref.finalize(self, self.client.close)
        return self

    def __exit__(self, *_):
        self._stop()
        warnings = re.findall(r".*\wWarning: .*", self.log)
        assert not warnings, "\n".join(warnings)

    def _stop(self):
        if self.process.poll() is None:
            workers = self.process.children()
            self.process.terminate()
            with suppress(psutil.TimeoutExpired, subprocess.TimeoutExpired):
                self.process.wait(40)
            for process in (self.process, *workers):
                with suppress(psutil.NoSuchProcess):
                    process.kill()
            self.process.wait()

    def _find_logged_url(self):
        assert self.process.poll() is None, self.log
        match = re.search(r"serving .* at (http://[\d.:]+)", self.log)
        return match and match[1]

    @property
    def log(self):
        return Path(self._log.name).read_text()

    def get_worker_pids(self):
        """Returns those of all workers that have become ready, including dead ones."""
        events = [json.loads(line) for line in self.log.splitlines() if "is ready" in line]
        return [event["pid"] for event in events]

    def get_resident_bytes(self):
        return sum(p.memory_info().rss for p in (self.process, *self.process.children()))

    def post(self, path, **body):
        return self.client.post(path, json=body)

    def json(self, path="/v1/encode", **body):
        response = self.post(path, **body)
        assert response.status_code == 200, response.text
        return response.json()

    def tensors(self, **body):
        response = self.client.post("/v1/encode", json=body, headers={"accept": SAFETENSORS})
        assert response.status_code == 200, response.text
        return safetensors.numpy.load(response.content)

    def read_metric(self, name, **labels):
        """Returns the sum of the samples of `name` that have `labels`."""
        families = text_string_to_metric_families(self.client.get("/metrics").text)
        return sum(
            sample.value
            for family in families
            for sample in family.samples
            if sample.name == f"tokenport_{name}" and labels.items() <= sample.labels.items()
        )

    def connect(self):
        return socket.create_connection(("127.0.0.1", self.port), timeout=30)
