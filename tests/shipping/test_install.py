import shutil
import subprocess
import sys

import pytest

from tests.service.server_process import ROOT, ServerProcess

PIP = [sys.executable, "-m", "pip", "--quiet"]


def build_wheel(directory):
    subprocess.run([*PIP, "wheel", "--no-deps", f"--wheel-dir={directory}", ROOT], check=True)
    [wheel] = directory.glob("tokenport-*.whl")
    return wheel


def create_git_url(directory):
    """Commits the working tree to a new repository, so that uncommitted changes are tested too."""
    for name in ("core", "service"):
        shutil.copytree(ROOT / name, directory / name)
    for name in (".gitignore", "pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, directory)
    git = ["git", "-C", directory, "-c", "user.name=Test", "-c", "user.email=test@example.com"]
    for arguments in (["init", "-q"], ["add", "."], ["commit", "-qm", "Add", "--no-gpg-sign"]):
        subprocess.run([*git, *arguments], check=True)
    return f"git+{directory.as_uri()}"


@pytest.mark.parametrize("create_source", [build_wheel, create_git_url])
def test_installed_package_serves_outside_the_checkout(create_source, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    source = create_source(tmp_path / "source")
    subprocess.run([*PIP, "install", "--no-deps", "--target=site", source], check=True)
    for path in ("bin/tokenport", "tokenport/__init__.py", "tokenport_service/__init__.py"):
        assert (tmp_path / "site" / path).is_file()

    with ServerProcess(PYTHONPATH=str(tmp_path / "site")) as server:
        assert server.json(texts="Hello world")["input_ids"] == [[101, 7592, 2088, 102]]
        assert "<html" in server.client.get("/").text


def test_free_threaded_python_is_rejected_at_import():
    code = "import sysconfig; sysconfig.get_config_vars()['Py_GIL_DISABLED'] = 1; import tokenport"
    process = subprocess.run(
        [sys.executable, "-c", code], cwd=ROOT / "core", capture_output=True, text=True
    )
    assert process.stderr.splitlines()[-1].startswith("ImportError: Tokenport requires a Python")
