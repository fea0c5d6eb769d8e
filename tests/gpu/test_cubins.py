"""Every pass compiles for real GPUs, which needs no GPU."""

import re
import subprocess
import sys

import pytest

from tests.service.server_process import build_environment
from tokenport.engines.gpu import cubins, passes


@pytest.mark.parametrize("capability", [80, 90])
@pytest.mark.parametrize("body", passes.ALL, ids=lambda body: body.__name__)
def test_pass_compiles_without_large_spills(body, capability):
    pytest.importorskip("numba_cuda")
    cubin, report = cubins.link_cubin(body, capability)
    assert cubin.startswith(b"\x7fELF")
    assert f"entry function '{body.__name__}' for 'sm_{capability}'" in report
    assert int(re.findall(r"(\d+) bytes stack frame", report)[0]) <= 64


def test_pass_compiles_without_numpy_row_stack():
    pytest.importorskip("numba_cuda")
    program = (
        "import numpy; from tokenport.engines.gpu import cubins, passes; "
        "vars(numpy).pop('row_stack', None); cubins.link_cubin(passes.mark_texts, 90)"
    )
    subprocess.run([sys.executable, "-c", program], env=build_environment(), check=True)


def test_cubin_cache_key_includes_toolchain_versions(monkeypatch):
    pytest.importorskip("numba_cuda")
    names = {version.split("==")[0] for version in cubins.get_toolchain_versions()}
    assert {"numba", "numba-cuda", "nvidia-nvvm", "nvidia-nvjitlink"} <= names
    monkeypatch.setattr(cubins, "load_or_build_file", lambda file, _: file)
    before = cubins.load_cubin(passes.mark_texts, 90)
    monkeypatch.setattr(cubins, "get_toolchain_versions", lambda: ("nvidia-nvvm==99",))
    assert cubins.load_cubin(passes.mark_texts, 90) != before
