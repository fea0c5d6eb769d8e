"""Files in, Parquet out."""

import json
import os
import shutil

import filelock
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.support.loading import load_shared_model
from tokenport import InvalidRequestError, TokenportError
from tokenport.integrations.files import encode_files, encoder

ROWS = [{"id": n, "text": f"Café {n} 🦀 opens{' at dawn' * (n % 7)}."} for n in range(60)]
SMALL = {"part_bytes": 700}


def to_json_lines(rows):
    return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows).encode()


def add_ids(rows):
    encode = load_shared_model("bert-base-uncased")[0].reference.encode
    return [row | {"input_ids": encode(row["text"]).ids} for row in rows]


def read_rows(directory):
    """Each file by itself gives the same as the directory."""
    rows = pq.read_table(directory).to_pylist()
    parts = sorted(directory.glob("*.parquet"))
    assert rows == [row for part in parts for row in pq.read_table(part).to_pylist()]
    return rows


@pytest.fixture
def run(tmp_path):
    def run(*names, model="bert-base-uncased", **options):
        files = [tmp_path / name for name in names]
        return encode_files(load_shared_model(model)[0], files, tmp_path / "out", **options)

    return run


@pytest.fixture
def encoded(run, tmp_path):
    def encoded(name, content, **options):
        shutil.rmtree(tmp_path / "out", ignore_errors=True)
        with pa.output_stream(str(tmp_path / name)) as file:
            file.write(content)
        run(name, **options)
        return read_rows(tmp_path / "out")

    return encoded


@pytest.mark.parametrize("suffix", ["", ".gz", ".zst", ".bz2"])
@pytest.mark.parametrize("part_bytes", [700, 1 << 20])
def test_rows_keep_their_order_and_columns(encoded, suffix, part_bytes):
    rows = encoded(f"a.jsonl{suffix}", to_json_lines(ROWS), part_bytes=part_bytes)
    assert rows == add_ids(ROWS) and list(rows[0]) == ["id", "text", "input_ids"]


def test_a_line_belongs_to_one_part_wherever_parts_end(encoded):
    for part_bytes in range(1, 6):
        for name in ("a.txt", "a.txt.gz"):
            rows = encoded(name, b"a\n\nbcd\r\ne", part_bytes=part_bytes)
            assert [row["text"] for row in rows] == ["a", "", "bcd", "e"]


def test_files_as_windows_saves_them(encoded):
    content = b"\xef\xbb\xbf" + to_json_lines(ROWS).replace(b"\n", b"\r\n\r\n")
    assert encoded("A.JSONL", content, **SMALL) == add_ids(ROWS)
    assert encoded("a.txt", b"\xef\xbb\xbfa\r\nb\r\n") == add_ids([{"text": "a"}, {"text": "b"}])


def test_json_lines_may_end_with_carriage_returns(encoded):
    assert encoded("a.jsonl", to_json_lines(ROWS).replace(b"\n", b"\r")) == add_ids(ROWS)
    with pytest.raises(TokenportError, match="line 3: text"):
        encoded("a.jsonl", b'{"text": ""}\r\r{"text": null}\r')


def test_files_of_several_formats_get_one_schema(run, tmp_path):
    pq.write_table(pa.Table.from_pylist(ROWS), tmp_path / "a.parquet", row_group_size=7)
    (tmp_path / "b.txt").write_text("a line")
    for name in ("empty.jsonl", "empty.txt"):
        (tmp_path / name).touch()
    totals = run("empty.jsonl", "b.txt", "empty.txt", "a.parquet", **SMALL)
    expected = add_ids([{"id": None, "text": "a line"}, *ROWS])
    assert read_rows(tmp_path / "out") == expected
    assert totals[:2] == (61, sum(len(row["input_ids"]) for row in expected)) and totals.parts > 5


@pytest.mark.parametrize("part_bytes", [50_000, 1 << 20])
def test_other_columns_keep_their_values(encoded, part_bytes):
    first = {"text": "2024-01-02", "meta": {"on": ["2024-01-02T03:04:05Z"], "by": None}, "n": 1}
    last = {"text": "b", "meta": {"by": "me", "on": []}, "n": 0.5, "late": 2**64 - 1, "big": 1e300}
    filler = [first | {"text": "a " * 40_000}] * 2
    rows = encoded("a.jsonl", to_json_lines([first, *filler, last]), part_bytes=part_bytes)
    assert [rows[0], rows[-1]] == add_ids([first | {"late": None, "big": None}, last])


def test_options_in_small_row_groups(encoded, monkeypatch):
    monkeypatch.setattr(encoder, "_MAX_GROUP_BYTES", 300)
    monkeypatch.setattr(encoder, "_MAX_GROUP_TOKENS", 300)
    rows = [row | {"query": "Who?"} for row in ROWS]
    options = {"max_length": 12, "truncation": "only_second", "padding": "max_length"}
    options |= {"return_overflowing_tokens": True, "return_offsets_mapping": True}
    actual = encoded("a.jsonl", to_json_lines(rows), column="query", pair_column="text", **options)
    batch = load_shared_model("bert-base-uncased")[0].encode(
        "Who?", [row["text"] for row in rows], **options
    )
    windows = batch.to_arrow().to_pylist()
    assert actual == [rows[row.pop("overflow_to_sample_mapping")] | row for row in windows]
    words = to_json_lines([{"text": ["a", "b"], "input_ids": 0}])
    actual = encoded("a.jsonl", words, is_split_into_words=True, drop=["text", "input_ids"])
    assert actual == [{"input_ids": [101, 1037, 1038, 102]}]


@pytest.mark.parametrize("name", ["a.jsonl", "a.jsonl.gz"])
@pytest.mark.parametrize(
    ("line", "reason"),
    [
        (b'{"text": "secret', "is not one JSON object"),
        (b'["secret"]', "is not one JSON object"),
        (b"null", "is not one JSON object"),
        (b'{"id": 1}', "text: must be a string, not null"),
        (b'{"text": 5}', "text: must be a string, not int"),
        (b'{"text": "secret", "text": ""}', "is not one JSON object with distinct keys"),
        (b'{"text": "secret", "by": {"a": 1, "a": 2}}', "has an object with a duplicate key"),
        (b'{"text": "secret"} {"text": ""}', "is not one JSON object"),
        (b'{"text": "secret", "by": "caf\xe9"}', "is not UTF-8"),
        (b'{"text": "secret \\udc00"}', ".*surrogate"),
    ],
)
def test_a_bad_line_is_named(encoded, name, line, reason):
    content = to_json_lines(ROWS[:40]) + b"\n" + line + b"\n" + to_json_lines(ROWS[40:])
    with pytest.raises(TokenportError, match=f"{name}, line 42: {reason}") as caught:
        encoded(name, content, **SMALL)
    assert "secret" not in str(caught.value)


@pytest.mark.parametrize(
    ("name", "content", "options", "message"),
    [
        ("a.txt", b"a\nb\ncaf\xe9", {}, "a.txt, line 3: text: not valid UTF-8 at byte 3"),
        ("a.txt", b"a\na a a", {"max_length": 4, "truncation": False}, "line 2: text: has 5"),
        ("a.jsonl", b'{"body": ""}', {}, "line 1: has no column 'text'; its columns are body"),
        ("a.jsonl", b"null\n", {}, "a.jsonl, line 1: "),
        ("a.jsonl", b'{"text": "", "input_ids": 1}', {}, "has a column 'input_ids' already"),
        (
            "a.jsonl",
            b'{"text": "a"}\n{"text": ["a"]}',
            {"is_split_into_words": True},
            "line 1: text",
        ),
        ("a.jsonl", b'[\n{"text": ""}\n]', {}, "line 1: is not one JSON object"),
        ("a.xlsx", b"", {}, "give its format"),
        ("a.parquet", b"text", {}, "a.parquet: cannot be read"),
        ("a.txt", b"", {"padding": True}, "padding: the longest row of a stream"),
        ("a.txt", b"", {"strid": 1}, "strid: unknown field"),
    ],
)
def test_invalid_input_is_rejected(encoded, name, content, options, message):
    with pytest.raises(TokenportError, match=message):
        encoded(name, content, **options)


def test_files_that_cannot_be_read(encoded, run, tmp_path):
    encoded("a.jsonl.gz", to_json_lines(ROWS))
    shutil.rmtree(tmp_path / "out")
    os.truncate(tmp_path / "a.jsonl.gz", 200)
    nulls = pa.table({"text": ["a", "b", "c", None]})
    pq.write_table(nulls, tmp_path / "a.parquet", row_group_size=2)
    for name, message in (
        ("a.jsonl.gz", "a.jsonl.gz: cannot be read: Truncated"),
        ("b.txt", "b.txt: cannot be read: No such file"),
        (".", "name its files"),
        ("a.parquet", "a.parquet, row 4: text: must be a string"),
    ):
        with pytest.raises(InvalidRequestError, match=message):
            run(name, part_bytes=1 if name == "a.parquet" else 1 << 20)


def test_a_rerun_finishes_an_interrupted_job(run, tmp_path, monkeypatch):
    (tmp_path / "a.jsonl").write_bytes(to_json_lines(ROWS))
    out, tables = tmp_path / "out", encoder.PartEncoder._encode_part

    def encode_and_interrupt(self, part):
        yield from tables(self, part)
        if part.position == 2:
            raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(encoder.PartEncoder, "_encode_part", encode_and_interrupt)
        run("a.jsonl", **SMALL)
    inodes = {file: file.stat().st_ino for file in out.glob("*.parquet")}
    assert len(inodes) >= 2 and not (out / "part-000000-000002.parquet").exists()
    (out / ".tokenport-killed.draft").write_bytes(b"PAR1")
    totals = run("a.jsonl", **SMALL, device="cpu")
    assert (totals.rows, totals.reused_parts) == (60, len(inodes)) and read_rows(out) == add_ids(
        ROWS
    )
    assert inodes == {file: file.stat().st_ino for file in inodes} and not list(out.glob("*.draft"))
    (tmp_path / "b.jsonl").write_bytes(to_json_lines(ROWS[:1]))
    assert run("a.jsonl", "b.jsonl", **SMALL).rows == 61


def test_rerun_encodes_only_the_corrected_file(run, tmp_path):
    (tmp_path / "a.jsonl").write_bytes(to_json_lines(ROWS[:1]))
    (tmp_path / "b.jsonl").write_bytes(to_json_lines(ROWS) + b"oops")
    with pytest.raises(TokenportError, match="line 61"):
        run("a.jsonl", "b.jsonl", **SMALL)
    (tmp_path / "b.jsonl").write_bytes(to_json_lines(ROWS[50:]))
    assert run("a.jsonl", "b.jsonl", **SMALL).reused_parts == 1
    assert read_rows(tmp_path / "out") == add_ids(ROWS[:1] + ROWS[50:])


def test_results_of_another_job_are_never_mixed_in(encoded, run, tmp_path):
    rows = encoded("a.jsonl", to_json_lines(ROWS))

    def assert_rejected(message, *names, **options):
        with pytest.raises(InvalidRequestError, match=message):
            run(*names, **options)
        assert read_rows(tmp_path / "out") == rows

    assert_rejected("another model", "a.jsonl", model="gpt2")
    assert_rejected(r"other options \(max_length\)", "a.jsonl", max_length=9)
    assert_rejected(r"other options \(part_bytes\)", "a.jsonl", **SMALL)
    with filelock.FileLock(tmp_path / "out/.tokenport.lock"):
        assert_rejected("another run", "a.jsonl")
    (tmp_path / "b.jsonl").touch()
    assert_rejected("no longer file 1", "b.jsonl", "a.jsonl")
    (tmp_path / "out/.tokenport.json").unlink()
    assert_rejected("no record", "a.jsonl")
