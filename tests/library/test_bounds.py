"""Runs kernels with bounds checks, in new processes because the variable is read on import."""

from tests.support.loading import ROOT, run_python

# Inputs are small, so optimizing the kernels would take longer than it saves.
BOUNDS_CHECK_ENVIRONMENT = {"TOKENPORT_BOUNDS_CHECK": "1", "NUMBA_OPT": "0"}
OVERRUN_SCRIPT = """
import numpy as np
from tokenport.jit import I64, kernel

@kernel
def write_one(span: I64, index: int) -> None:
    span[index] = 1

memory = np.zeros(4, np.int64)
for index in (-1, 1, 2):
    try:
        write_one.run(memory[1:3], index)
    except IndexError:
        print("rejected", index)
print(memory)
"""


def test_out_of_bounds_write_raises_index_error(tmp_path):
    (script := tmp_path / "overrun.py").write_text(OVERRUN_SCRIPT)
    stdout = run_python(str(script), **BOUNDS_CHECK_ENVIRONMENT)
    assert stdout.splitlines() == ["rejected -1", "rejected 2", "[0 0 1 0]"]


def test_marked_tests_pass_with_bounds_checks(tmp_path):
    arguments = ["-qx", "-m", "bounds", f"--basetemp={tmp_path}", "-p", "no:cacheprovider"]
    # Collecting the other files would import large libraries needlessly.
    files = [
        str(file)
        for file in sorted((ROOT / "tests").rglob("test_*.py"))
        if "mark.bounds" in file.read_text(encoding="utf-8")
    ]
    assert "passed" in run_python("-m", "pytest", *arguments, *files, **BOUNDS_CHECK_ENVIRONMENT)
