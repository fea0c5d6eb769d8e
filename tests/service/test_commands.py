"""The commands' flags and messages. The library's tests cover the job of `tokenport encode`."""

import click
import pyarrow.parquet as pq
import pytest
from click.testing import CliRunner

from tests.service.server_process import BERT
from tests.support.data import get_model_source
from tests.support.loading import ROOT, run_python
from tokenport_service.cli import main
from tokenport_service.flags import FLAGS, parse_size, read_settings


@pytest.fixture
def encode(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "a.jsonl").write_text('{"id": 7, "body": "a b c"}\n{"id": 8, "body": "d"}\n')
    common = ["encode", "--model", BERT, "--output", "out", "--device", "cpu", "a.jsonl"]
    return lambda flags: CliRunner().invoke(main, [*common, *flags.split()])


def test_flags_progress_and_the_closing_count(encode):
    flags = "--column body --drop body --max-length 2 --no-add-special-tokens --padding max_length"
    done = encode(f"{flags} --truncation --pad-token-id 0")
    assert done.stdout.startswith("2 rows and 4 tokens are in out (1 file; ")
    assert "100%" in done.stderr
    assert pq.read_table("out").to_pydict() == {
        "id": [7, 8],
        "input_ids": [[1037, 1038], [1040, 0]],
        "attention_mask": [[1, 1], [1, 0]],
        "truncated": [True, False],
    }
    again = encode(f"{flags} --truncation true --pad-token-id 0 --quiet")
    assert "1 from an earlier run" in again.stdout and not again.stderr


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("", "a.jsonl, line 1: has no column 'text'; its columns are id, body"),
        ("--column body --max-length 4 --truncation false", "a.jsonl, line 1: body: has 5 tokens"),
        ("--max-length 0", "max_length: "),
        ("--output a.jsonl", "File exists"),
    ],
)
def test_error_is_one_line(encode, flags, message):
    done = encode(f"{flags} --quiet")
    (line,) = done.stderr.splitlines()
    assert done.exit_code == 1 and line.startswith("Error: ") and message in line


def test_count_prints_as_wc_does(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, content in ("a", b"a\n" * 9), ("b\n", b"\xef\xbb\xbfa\r\n"), ("c", b"caf\xe9"):
        (tmp_path / name).write_bytes(content)
    arguments = ["count", "--model", get_model_source("gpt2"), "a", "missing", "b\n", "c", "-"]
    result = CliRunner().invoke(main, arguments, input="")
    assert result.stdout == "18 a\n 3 'b\\n'\n 0 -\n21 total\n"
    missing_error, encoding_error = result.stderr.splitlines()
    assert missing_error == "Error: missing: No such file or directory"
    assert encoding_error.startswith("Error: c: 'utf-8' codec") and result.exit_code == 1


@pytest.mark.parametrize(("flags", "expected"), [([], "4\n"), (["--no-add-special-tokens"], "2\n")])
def test_count_reads_standard_input(flags, expected):
    result = CliRunner().invoke(main, ["count", "--model", BERT, *flags], input="a b")
    assert (result.output, result.exit_code) == (expected, 0)


def test_count_imports_neither_the_server_nor_arrow():
    program = (
        "import atexit, sys; from tokenport_service.cli import main; "
        "atexit.register(lambda: print(*sys.modules)); main()"
    )
    arguments = "-c", program, "count", "--model", BERT, "README.md"
    output = run_python(*arguments, PYTHONPATH=f"{ROOT}/core:{ROOT}/service").split()
    assert output[1] == "README.md" and "tokenport" in output
    assert not {"fastapi", "starlette", "uvicorn", "pyarrow", "tokenport_service.app"} & {*output}


@pytest.mark.parametrize(
    ("text", "expected"),
    [("0", 0), ("1_000", 1000), ("7B", 7), ("2gb", 2 * 10**9), ("1.5 KiB", 1536), ("2Gi", 2 << 30)],
)
def test_size_takes_units(text, expected):
    assert parse_size(text) == expected


def test_every_size_flag_and_variable_takes_units(monkeypatch):
    names = [flag.name for flag in FLAGS if flag.metavar == "SIZE"]
    assert len(names) >= 7 and {"max_memory", "gpu_memory", "memo_bytes"} <= {*names}
    for name in names:
        monkeypatch.setenv(f"TOKENPORT_{name.upper()}", "3MiB")
    context = main.commands["serve"].make_context("serve", ["--max-memory", "2GiB"])
    expected = dict.fromkeys(names, 3 << 20) | {"max_memory": 2 << 30}
    assert read_settings(context).model_dump(include={*names}) == expected


@pytest.mark.parametrize("text", ["1,5GiB", "2 gigs", "-1", "GiB", "1e9"])
def test_invalid_size_names_its_variable(monkeypatch, text):
    monkeypatch.setenv("TOKENPORT_MAX_MEMORY", text)
    with pytest.raises(click.UsageError, match="is not a size") as caught:
        read_settings()
    assert "TOKENPORT_MAX_MEMORY" in caught.value.format_message()


def test_part_bytes_takes_units(encode):
    assert "(2 files; " in encode("--column body --part-bytes 0.03kB").stdout
