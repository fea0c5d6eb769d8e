"""A corrupt or unwritable cache slows a start, and changes no result."""

import os
import pickle
import pwd
import shutil
import time
from pathlib import Path

import numpy as np
import pytest
import tokenizers

from tests.support.loading import ROOT, make_byte_tokenizer, run_python
from tests.support.oracle import save_tokenizer
from tokenport import Tokenizer
from tokenport.runtime import cache as disk

# The smallest kernels, as the others take long to compile.
SCRIPT = """
import logging, sys
from tokenport import Texts, Tokenizer
logging.basicConfig(stream=sys.stdout, level="INFO", format="%(message)s")
tokenizer = Tokenizer.load(sys.argv[1], device="cpu")
print(tokenizer.fallback_reason, Texts.from_strings(["é", "tide"]).offsets)
"""
RESULT = "None [0 2 6]\n"


@pytest.fixture
def run_script(tmp_path):
    model = save_tokenizer(make_byte_tokenizer(), tmp_path)
    return lambda cache: run_python("-c", SCRIPT, str(model), TOKENPORT_CACHE_DIR=str(cache))


def test_corrupt_files_are_rebuilt(run_script, tmp_path):
    cache = tmp_path / "cache"
    first = run_script(cache)
    assert "compiling the kernel" in first and "compiling the tokenizer's tables" in first
    assert first.endswith(RESULT)
    for file in cache.glob("*/*"):
        content = file.read_bytes()
        quarter = len(content) // 4
        file.write_bytes(content[:quarter] + bytes(quarter) + content[2 * quarter :])
    assert run_script(cache) == first
    assert run_script(cache) == RESULT


@pytest.mark.parametrize("truncated_length", [0, 10, 32, 100, -1])
def test_truncated_file_is_rebuilt_once(truncated_length, tmp_path):
    disk.store_file(file := tmp_path / "file", np.arange(100))
    file.write_bytes(file.read_bytes()[:truncated_length])
    assert disk.load_or_build_file(file, lambda: "again") == "again"
    assert disk.load_or_build_file(file, lambda: "a third time") == "again"


def test_arrays_are_aligned_views_that_outlive_their_file(tmp_path):
    value = {"odd": np.arange(3, dtype=np.uint8), "none": np.zeros(0), "rows": np.eye(3)}
    loaded = disk.load_or_build_file(tmp_path / "folder" / "file", lambda: value)
    shutil.rmtree(tmp_path / "folder")
    np.testing.assert_equal(loaded, value)
    for array in (loaded["odd"], loaded["rows"]):
        assert not array.flags.writeable and array.ctypes.data % 64 == 0


@pytest.fixture
def cache_root(tmp_path, monkeypatch):
    monkeypatch.setenv("TOKENPORT_CACHE_DIR", str(tmp_path / "cache"))
    disk.get_cache_directory.cache_clear()
    yield tmp_path / "cache"
    disk.get_cache_directory.cache_clear()


def test_only_unused_cache_directories_are_pruned(cache_root):
    old, used, recent = (disk.get_cache_directory("things", __file__, version) for version in "123")
    foreign = [cache_root / "things-of-mine", cache_root / f"other-{'0' * 16}"]
    for directory in (old, used, recent, *foreign):
        (directory / "file").mkdir(parents=True)
        days = 13 if directory == recent else 15
        os.utime(directory, (0, time.time() - days * 24 * 3600))
    disk.get_cache_directory.cache_clear()
    disk.get_cache_directory("things", __file__, "2")
    disk.store_file((new := disk.get_cache_directory("things", __file__, "4")) / "file", 1)
    assert set(cache_root.iterdir()) == {used, recent, new, *foreign}


def test_user_without_a_home_directory_writes_no_cache(cache_root, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(pwd, "getpwuid", {}.__getitem__)
    for name in ("HOME", "XDG_CACHE_HOME"):
        monkeypatch.delenv(name, raising=False)
    assert disk.get_cache_directory("things", __file__).parent == cache_root
    monkeypatch.delenv("TOKENPORT_CACHE_DIR")
    assert (
        disk.load_or_build_file(disk.get_cache_directory("others", __file__) / "file", lambda: 1)
        == 1
    )
    assert not list(Path().iterdir())


def test_reference_is_parsed_only_on_the_first_load(cache_root, tmp_path, monkeypatch):
    (model := tmp_path / "model").mkdir()
    content = (save_tokenizer(make_byte_tokenizer(), model) / "tokenizer.json").read_bytes()
    parsed, parse = [], tokenizers.Tokenizer.from_buffer
    monkeypatch.setattr(
        tokenizers.Tokenizer, "from_buffer", lambda data: parsed.append(data) or parse(data)
    )
    for _ in range(2):
        tokenizer = Tokenizer.load(model, device="cpu")
        assert parsed.count(content) == 1 and "tokenizer" not in vars(tokenizer.model.reference)
    shutil.rmtree(model)
    shutil.rmtree(cache_root)
    for instance in (tokenizer, pickle.loads(pickle.dumps(tokenizer))):
        ids = instance.encode("tide")["input_ids"].tolist()
        assert (instance.tokens(ids), instance.reference.encode("tide").ids) == (list("tide"), ids)


def test_unwritable_cache_warns_once(run_script, tmp_path):
    (tmp_path / "file").touch()  # Unlike a mode, a file in the way stops root too.
    stdout = run_script(tmp_path / "file" / "cache")
    assert stdout.count("cannot write to the cache") == 1 and stdout.endswith(RESULT)


def test_edit_to_any_source_of_a_kernel_compiles_it_again(tmp_path):
    package = shutil.copytree(ROOT / "core" / "tokenport", tmp_path / "tokenport")
    (deep := package / "far" / "down").mkdir(parents=True)
    (package / "far" / "callee.py").write_text(
        "from tokenport.far.down import (\n    constants,\n)\n"
        "from tokenport.jit import inline_function\n"
        "@inline_function\ndef scaled(n):\n    return n * constants.FACTOR\n"
    )
    (package / "entry.py").write_text(
        "from tokenport.far.callee import scaled\nfrom tokenport.jit import kernel\n"
        "@kernel\ndef entry(n: int) -> int:\n    return scaled(n)\n"
    )

    def run_script(factor):
        (deep / "constants.py").write_text(f"FACTOR = {factor}\n")
        program = "from tokenport.entry import entry; print(entry.load(), entry.run(7))"
        environment = {"PYTHONPATH": str(tmp_path), "TOKENPORT_CACHE_DIR": str(tmp_path / "cache")}
        return run_python("-Bc", program, **environment).strip()

    assert [run_script(2), run_script(2), run_script(3)] == ["False 14", "True 14", "False 21"]
