"""Generated requests and patterns, against kernels that check their bounds."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.service.fuzzing import fuzz_requests
from tests.service.server_process import ServerProcess
from tests.soak.traffic import MODEL_FLAGS, MODELS

CASES = 15_000
CHAT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CHECKS = [
    "not_a_server_error",
    "status_code_conformance",
    "content_type_conformance",
    "response_schema_conformance",
]


def check_openapi(_):
    flags = (f"--model=chat={CHAT_MODEL}", "--max-reply-bytes=16000000")
    with (
        ServerProcess(*flags, TOKENPORT_BOUNDS_CHECK="1") as server,
        tempfile.TemporaryDirectory() as scratch,
    ):
        Path(scratch, "schemathesis.toml").write_text('[parameters]\n"path.model" = "chat"\n')
        command = [
            Path(sys.executable).with_name("schemathesis"),
            "run",
            f"{server.url}/openapi.json",
            f"--checks={','.join(CHECKS)}",
            "--phases=examples,coverage,fuzzing",
            "--max-examples=300",
            "--seed=0",
        ]
        result = subprocess.run(command, cwd=scratch, capture_output=True, text=True)
        total, accepted = (
            server.read_metric("requests_total"),
            server.read_metric("model_requests_total"),
        )
    if result.returncode:
        print(result.stdout, result.stderr)
    yield (
        result.returncode == 0,
        f"schemathesis: {total:.0f} POSTs, of which {accepted:.0f} were tokenized",
    )


def check_fuzz(_):
    with ServerProcess(*MODEL_FLAGS, TOKENPORT_BOUNDS_CHECK="1") as server:
        for seed, model in enumerate(MODELS):
            statuses = fuzz_requests(server, model, CASES, seed)
            yield statuses[200] > 0 and max(statuses) < 500, f"{model}: {dict(statuses)}"


def check_patterns(_):
    tests = Path(__file__).parents[1] / "library" / "compiler" / "test_patterns.py"
    variables = os.environ | {"TOKENPORT_BOUNDS_CHECK": "1", "TOKENPORT_TEST_SHARE": "0.2"}
    command = [sys.executable, "-m", "pytest", "-qx", tests]
    result = subprocess.run(command, env=variables, capture_output=True, text=True)
    yield result.returncode == 0, result.stdout.strip().rpartition("\n")[2]
