"""`encode_files` loses no row and changes no value, whatever happens to its input and output."""

import datetime
import json
import os
import random
import shutil
import tempfile
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.support.loading import ROOT, load_shared_model
from tokenport import InvalidRequestError, TokenportError, encode_files
from tokenport.integrations.files import encoder, json_lines

ROWS = [{"id": index, "text": f"row {index:02}"} for index in range(10, 70)]


def write_rows(file, rows):
    if file.suffix == ".parquet":
        pq.write_table(pa.Table.from_pylist(rows), file, row_group_size=10, compression="none")
    else:
        file.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return file


def read_column(directory, name):
    column = pq.read_table(directory)[name]
    if column.type == pa.json_():
        return [json.loads(text or "null") for text in column.to_pylist()]
    return column.to_pylist()


def run_job(files, output_directory, **options):
    return encode_files(
        load_shared_model("bert-base-uncased")[0], files, output_directory, **options
    )


@pytest.fixture
def output_directory(tmp_path):
    return tmp_path / "out"


@pytest.mark.parametrize("name", ["a.jsonl", "a.parquet"])
@pytest.mark.parametrize("new_rows", [ROWS[::-1], ROWS[:3], [{"other": 1}] * 300])
def test_input_replaced_during_run_is_an_error(tmp_path, monkeypatch, name, new_rows):
    file, write = write_rows(tmp_path / name, ROWS), encoder.PartEncoder.write_part

    def replace_input_and_write(self, part):
        if part.position == 2:
            write_rows(tmp_path / f"new-{name}", new_rows).replace(file)
        return write(self, part)

    with monkeypatch.context() as patch:
        patch.setattr(encoder.PartEncoder, "write_part", replace_input_and_write)
        with pytest.raises(InvalidRequestError, match=f"{name}: changed during the run"):
            run_job(file, tmp_path / "out", part_bytes=200)
    assert not (tmp_path / "out/_SUCCESS").exists()
    write_rows(file, ROWS[::-1])
    run_job(file, tmp_path / "out", part_bytes=200)
    assert read_column(tmp_path / "out", "id") == [row["id"] for row in ROWS[::-1]]


def test_rerun_detects_edit_that_keeps_size_and_mtime(tmp_path, output_directory):
    file = write_rows(tmp_path / "a.jsonl", ROWS)
    run_job(file, output_directory)
    status = file.stat()
    while file.stat().st_ctime_ns == status.st_ctime_ns:  # The clock of a file system is coarse.
        os.utime(write_rows(file, ROWS[::-1]), ns=(status.st_atime_ns, status.st_mtime_ns))
    assert file.stat().st_size == status.st_size
    assert run_job(file, output_directory).reused_parts == 0
    assert read_column(output_directory, "id") == [row["id"] for row in ROWS[::-1]]


def test_success_file_exists_only_while_output_is_complete(tmp_path, output_directory):
    file, marker = write_rows(tmp_path / "a.jsonl", ROWS), output_directory / "_SUCCESS"
    run_job(file, output_directory)
    with pytest.raises(InvalidRequestError, match="other options"):
        run_job(file, output_directory, max_length=9)
    assert marker.read_bytes() == b""
    with pytest.raises(TokenportError, match="line 1"):
        run_job([file, write_rows(tmp_path / "b.jsonl", [{"text": None}])], output_directory)
    assert not marker.exists()


@pytest.mark.parametrize("layout", ["one block", "two blocks", "two parts"])
@pytest.mark.parametrize(
    ("first", "last", "expected_type"),
    [
        (9007199254740993, 0.5, pa.json_()),
        (0.5, 9007199254740993, pa.json_()),
        ([0.5], [-9007199254740993], pa.json_()),
        (2**64, 0.5, pa.json_()),
        (2**64, "12", pa.json_()),
        (1, 10**40, pa.json_()),
        ({"x": 1}, {"y": 2}, pa.json_()),
        ({"x": 1, "y": 2}, {"x": 1}, pa.json_()),
        ([{"x": 1, "y": None}], [{"x": 1}], pa.json_()),
        ({"x": None}, {}, pa.json_()),
        ({}, {}, pa.json_()),
        ({"x": "", "y": ""}, {"x": ": null"}, pa.json_()),
        ({"x": "", "y": ""}, {"x": 'y": null'}, pa.json_()),
        ([None], [None, None, None], pa.list_(pa.null())),
        ("1", 1, pa.json_()),
        (1, True, pa.json_()),
        ([], [1, "a"], pa.json_()),
        (1, 0.5, pa.float64()),
        (0.5, float("inf"), pa.float64()),
        (1, 2**63 - 1, pa.int64()),
        (1, 2**64 + 1, pa.decimal128(38)),
        (None, "2024-01-02", pa.string()),
        ([], [[1]], pa.list_(pa.list_(pa.int64()))),
        ({"x": 1, "y": None}, {"y": "a", "x": 2}, pa.struct({"x": pa.int64(), "y": pa.string()})),
    ],
)
def test_other_column_is_unchanged(tmp_path, monkeypatch, layout, first, last, expected_type):
    if layout == "two blocks":
        monkeypatch.setattr(json_lines, "_FIRST_BLOCK_BYTES", 1)
    file = write_rows(tmp_path / "a.jsonl", [{"text": "", "v": value} for value in (first, last)])
    first_line_bytes = file.read_text().index("\n") + 1
    run_job(file, tmp_path / "out", part_bytes=first_line_bytes if layout == "two parts" else 999)
    assert read_column(tmp_path / "out", "v") == [first, last]
    assert pq.read_table(tmp_path / "out")["v"].type == expected_type


def test_random_values_are_unchanged(tmp_path, monkeypatch):
    monkeypatch.setattr(json_lines, "_FIRST_BLOCK_BYTES", 1)
    monkeypatch.setattr(json_lines, "_BLOCK_BYTES", 1)
    rng, scalars = random.Random(0), [None, None, 2, 0.5, 2**53 + 1, -(2**70), "7", True]

    def make_value(shape):
        if not shape or rng.random() < 0.1:
            return rng.choice(scalars[: rng.choice([3, 4, 8])])
        if shape[0] == "[":
            return [make_value(shape[1:]) for _ in range(rng.randrange(3))]
        return {key: make_value(shape[1:]) for key in rng.sample("ab", 2) if rng.random() < 0.9}

    shapes = ["".join(rng.choices("[{", k=index % 4)) for index in range(400)]
    rows = [{str(i): make_value(shape) for i, shape in enumerate(shapes)} for _ in range(4)]
    rows = [row | {"text": ""} for row in rows]
    files = [write_rows(tmp_path / f"{i}.jsonl", rows[i : i + 2]) for i in (0, 2)]
    run_job(files, tmp_path / "out")
    table = pq.read_table(tmp_path / "out")
    assert 50 < table.schema.types.count(pa.json_()) < 350
    for name in rows[0]:
        actual = table[name].to_pylist()
        if table[name].type == pa.json_():
            actual = [json.loads(text or "null") for text in actual]
        assert actual == [row[name] for row in rows], name


def test_new_key_in_each_row_takes_linear_memory(tmp_path, output_directory):
    objects = [{f"key{index}": index} for index in range(10_000)]
    file = write_rows(tmp_path / "a.jsonl", [{"text": "a", "v": value} for value in objects])
    run_job(file, output_directory)
    assert read_column(output_directory, "v") == objects
    assert pq.read_table(output_directory).nbytes < 2 * file.stat().st_size
    write_rows(file, [{"text": "a"} | value for value in objects])
    with pytest.raises(TokenportError, match=r"line 1000: .* keys to 1001, and the limit is 1000"):
        run_job(file, output_directory)


def test_deeply_nested_value_is_stored_as_json(tmp_path, output_directory):
    value = json.loads("[" * 200 + "]" * 200)
    run_job(write_rows(tmp_path / "a.jsonl", [{"text": "", "v": value}]), output_directory)
    assert read_column(output_directory, "v") == [value]


def test_parquet_inputs_with_different_types(tmp_path, output_directory):
    types = pa.string_view(), pa.dictionary(pa.int8(), pa.string()), pa.string()
    files = [tmp_path / f"{index}.parquet" for index in range(3)]
    for file, text_type, value in zip(files, types, [1, "a", datetime.date.min], strict=True):
        pq.write_table(pa.table({"text": pa.array(["a"], text_type), "v": [value]}), file)
    run_job(files[:2], output_directory)
    assert pq.read_table(output_directory)["text"].to_pylist() == ["a", "a"]
    assert read_column(output_directory, "v") == [1, "a"]
    with pytest.raises(InvalidRequestError, match=r"2\.parquet: the type of .*v differs"):
        run_job(files, output_directory)


def write_parquet_inputs(directory, *columns):
    files = [directory / f"{index}.parquet" for index in range(len(columns))]
    for file, column in zip(files, columns, strict=True):
        pq.write_table(pa.table({"text": ["a"], "v": column}), file)
    return files


def test_widening_a_struct_keeps_nanoseconds(tmp_path, output_directory):
    types = [pa.struct({"time": pa.time64("ns"), "n": each}) for each in (pa.int8(), pa.int64())]
    columns = [pa.array([{"time": 1, "n": 2}], data_type) for data_type in types]
    run_job(write_parquet_inputs(tmp_path, *columns), output_directory)
    assert pq.read_table(output_directory)["v"] == pa.chunked_array([columns[1]] * 2)


def test_lists_of_signed_and_unsigned_integers(tmp_path, output_directory):
    unsigned = pa.array([[2**63]], pa.list_(pa.uint64()))
    run_job(write_parquet_inputs(tmp_path, unsigned, [[-1]]), output_directory)
    assert read_column(output_directory, "v") == [[2**63], [-1]]


def test_rerun_keeps_version_1_parts_of_parquet_inputs(tmp_path, output_directory):
    """Release 0.1.0 merged structs with different fields, and JSON cannot store these."""
    values = [{"bytes": b"\xff"}, {"bytes": b"", "path": "a"}]
    files = write_parquet_inputs(tmp_path, *([value] for value in values))
    with pytest.raises(InvalidRequestError, match="the type of v differs between inputs"):
        run_job(files, output_directory)
    expected = pa.table({"text": ["a", "a"], "v": values, "input_ids": [[101, 1037, 102]] * 2})
    for index, part in enumerate(sorted(output_directory.glob("*.parquet"))):
        table = expected[index : index + 1].replace_schema_metadata({"tokenport.tokens": "3"})
        pq.write_table(table, part)
    assert run_job(files, output_directory).reused_parts == 2
    assert pq.read_table(output_directory) == expected


@pytest.mark.parametrize("line", [b'{"v": 1}\n', b'{"v": 1}\n \n', b'{"v": %d}\n' % (2**64 - 1)])
def test_uniform_lines_are_parsed_by_arrow_after_first_block(line):
    with mock.patch.object(json_lines, "_parse_line", wraps=json_lines._parse_line) as parse_line:
        table = json_lines.parse_lines(line * 50_000, ())
    assert table.to_pylist() == [json.loads(line)] * 50_000
    assert parse_line.call_count <= json_lines._FIRST_BLOCK_BYTES // len(line) + 1


@pytest.mark.parametrize("values", [[1, "1", "2"], [2**63, 2**63, -1, 10**30], [2**63, 1, "3"]])
def test_type_of_earlier_blocks_does_not_change_later_values(tmp_path, monkeypatch, values):
    monkeypatch.setattr(json_lines, "_FIRST_BLOCK_BYTES", 1)
    monkeypatch.setattr(json_lines, "_BLOCK_BYTES", 1)
    file = write_rows(tmp_path / "a.jsonl", [{"text": "", "v": value} for value in values])
    run_job(file, tmp_path / "out")
    assert read_column(tmp_path / "out", "v") == values


@pytest.mark.parametrize("block_bytes", [1, 1000])
def test_dropped_column_may_hold_anything(tmp_path, output_directory, monkeypatch, block_bytes):
    monkeypatch.setattr(json_lines, "_FIRST_BLOCK_BYTES", block_bytes)
    values = "1", '"a"', "NaN", "1e999", r'"\udc00"', '{"a": 1, "a": 2}', "[[], {}]"
    (tmp_path / "a.jsonl").write_text("".join(f'{{"text": "a", "v": {v}}}\n' for v in values))
    run_job(tmp_path / "a.jsonl", output_directory, drop=["v", "text"])
    assert pq.read_table(output_directory).to_pydict() == {"input_ids": [[101, 1037, 102]] * 7}


@pytest.mark.parametrize("name", ["a.jsonl", "a.parquet"])
def test_dropping_unknown_column_fails_before_writing(tmp_path, output_directory, name):
    late_file = write_rows(tmp_path / name, [{"text": "a", "email": "a@example.com"}])
    files = [write_rows(tmp_path / "first.jsonl", ROWS), late_file]
    with pytest.raises(InvalidRequestError, match=r"drop: no input has a column 'Email'.*email"):
        run_job(files, output_directory, drop=["Email"])
    assert not output_directory.exists()
    run_job(files, output_directory, drop=["email"])
    assert pq.read_table(output_directory).column_names == ["id", "text", "input_ids"]


def test_rerun_accepts_removal_of_unknown_dropped_column(tmp_path, output_directory):
    file, manifest_file = (
        write_rows(tmp_path / "a.jsonl", ROWS),
        output_directory / ".tokenport.json",
    )
    run_job(file, output_directory, drop=["id"])
    manifest = json.loads(manifest_file.read_text())
    manifest["options"]["drop"] = ["absent", "id"]  # Release 0.1.0 accepted any name.
    manifest_file.write_text(json.dumps(manifest))
    with pytest.raises(InvalidRequestError, match=r"other options \(drop\)"):
        run_job(file, output_directory, drop=["text"])
    assert run_job(file, output_directory, drop=["id"]).reused_parts == 1
    with pytest.raises(InvalidRequestError, match=r"other options \(drop\)"):
        run_job(file, output_directory)


def test_windows_repeat_view_columns(tmp_path, output_directory):
    texts = [f"a long text of row {index} " * 3 for index in range(50)]
    tags = pa.array([[text] for text in texts], pa.list_(pa.string_view()))
    table = pa.table({"text": pa.array(texts, pa.string_view()), "tags": tags})
    pq.write_table(table, tmp_path / "a.parquet")
    run_job(tmp_path / "a.parquet", output_directory, max_length=8, return_overflowing_tokens=True)
    expected = [text for text in texts for _ in range(3)]
    assert read_column(output_directory, "text") == expected
    assert read_column(output_directory, "tags") == [[text] for text in expected]


@pytest.mark.parametrize("damage", ["empty", "truncated", "flipped bit", "foreign"])
def test_rerun_rewrites_damaged_part(tmp_path, output_directory, damage):
    file = write_rows(tmp_path / "a.jsonl", ROWS)
    part_count = run_job(file, output_directory, part_bytes=700).parts
    part = output_directory / "part-000000-000001.parquet"
    content = part.read_bytes()
    index = pq.read_metadata(part).row_group(0).column(0).data_page_offset - 1
    flipped = content[:index] + bytes([content[index] ^ 1]) + content[index + 1 :]
    part.write_bytes({"truncated": content[:-9], "flipped bit": flipped}.get(damage, b""))
    if damage == "foreign":
        write_rows(part, ROWS)
    assert run_job(file, output_directory, part_bytes=700).reused_parts == part_count - 1
    assert part.read_bytes() == content


@contextmanager
def drop_privileges():
    """Root can read any file."""
    user_id = os.geteuid()
    os.seteuid(user_id or 65534)
    try:
        yield
    finally:
        os.seteuid(user_id)


@pytest.mark.parametrize("name", ["in", "in/a.jsonl", "out", "out/part-000000-000000.parquet"])
def test_unreadable_path_is_named_and_output_is_kept(name):
    with tempfile.TemporaryDirectory() as directory:  # Only its owner can enter `tmp_path`.
        root = Path(directory)
        (root / "in").mkdir()
        file = write_rows(root / "in/a.jsonl", ROWS)
        for path in (root, file):
            path.chmod(0o777)
        run_job(file, root / "out")
        for path in [root / "out", *(root / "out").iterdir()]:
            path.chmod(0o777)
        (root / name).chmod(0o333 if name == "out" else 0)
        with drop_privileges(), pytest.raises((PermissionError, TokenportError)) as caught:
            run_job(file, root / "out")
        (root / name).chmod(0o777)
        assert "Permission denied" in str(caught.value) and str(root / name) in str(caught.value)
        assert len(pq.read_table(root / "out")) == len(ROWS)


def test_rerun_finishes_output_of_version_1(tmp_path):
    """Commit 4a53747 wrote `out`, and stopped at the null text in `c.jsonl`."""
    root = shutil.copytree(ROOT / "tests/data/output_v1", tmp_path.resolve() / "job")
    manifest = json.loads((root / "out/.tokenport.json").read_text())
    for entry in manifest["files"]:  # Version control keeps neither the path nor the mtime.
        entry[0] = str(root / Path(entry[0]).name)
        os.utime(entry[0], ns=(entry[2], entry[2]))
    (root / "out/.tokenport.json").write_text(json.dumps(manifest))
    write_rows(root / "c.jsonl", [{"text": "the end"}])
    files = sorted(root.glob("*.jsonl"))
    with pytest.raises(InvalidRequestError, match=r"other options \(csv_quoting\)"):
        run_job(files, root / "out", part_bytes=100, csv_quoting=False)
    totals = run_job(files, root / "out", part_bytes=100)
    # The part of `b.jsonl` is written again, as its objects had gained null keys.
    assert (totals.parts, totals.reused_parts) == (4, 2) and (root / "out/_SUCCESS").exists()
    assert read_column(root / "out", "meta")[-3:] == [{"x": 1}, {"y": 2}, None]
    assert run_job(files, root / "fresh", part_bytes=100)[:3] == totals[:3]
    assert pq.read_table(root / "out") == pq.read_table(root / "fresh")
