"""`encode_files` on CSV, TSV and JSON arrays."""

import csv
import io
import json
import random
import tempfile
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.support.loading import load_shared_model
from tokenport import FileOptions, TokenportError, encode_files
from tokenport.integrations.files import records, sources

ROWS = [
    {"id": "007", "text": 'a, "b"\nc\r\n'},
    {"id": "1e3", "text": "2024-01-02"},
    {"id": "", "text": "NULL"},
    {"id": "true", "text": ""},
    {"id": " 1.50 ", "text": "\ufeffcafé 🦀;\t[]{}\\"},
]


def to_csv(rows, **dialect):
    writer = csv.DictWriter(stream := io.StringIO(), rows[0], **dialect)
    writer.writeheader()
    writer.writerows(rows)
    return stream.getvalue()


@pytest.fixture
def read_rows(tmp_path):
    """Returns a function that encodes a file, checks the ids, and returns the other columns."""
    tokenizer = load_shared_model("bert-base-uncased")[0]

    def encode_and_read(name, content, **options):
        with pa.output_stream(str(tmp_path / name)) as file:
            file.write(content.encode() if isinstance(content, str) else content)
        output_directory = Path(tempfile.mkdtemp(dir=tmp_path))
        totals = encode_files(tokenizer, tmp_path / name, output_directory, **options)
        rerun_totals = encode_files(tokenizer, tmp_path / name, output_directory, **options)
        assert rerun_totals == totals._replace(reused_parts=totals.parts)
        rows = pq.read_table(output_directory).to_pylist()
        for row in rows:
            assert row.pop("input_ids") == tokenizer.reference.encode(row["text"]).ids
        return rows

    return encode_and_read


@pytest.mark.parametrize(("suffix", "part_bytes"), [("", 1), ("", 1000), (".gz", 30)])
@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", to_csv(ROWS)),
        ("a.tsv", to_csv(ROWS, delimiter="\t")),
        ("a.json", json.dumps(ROWS)),
        ("a.json", "\ufeff\n" + json.dumps(ROWS, indent=1, ensure_ascii=False) + "\r\n"),
        ("a.json", "\n".join(map(json.dumps, ROWS))),
    ],
    ids=["csv", "tsv", "array", "indented array", "lines"],
)
def test_values_are_unchanged(read_rows, name, content, suffix, part_bytes):
    assert read_rows(name + suffix, content, part_bytes=part_bytes) == ROWS


@pytest.mark.parametrize(
    "content",
    [
        "\ufeffid,text\r\n1,a\r\n2,b",
        "id,text\r1,a\r2,b\r",
        "id;text\n1;a\n2;b\n",
        '"id"\t"text"\n"1"\t"a"\n"2"\t"b"\n',
        ",\n\nid,text\n1,a\n,\n\n2,b\n,,,\n",
        "id,text,,\n1,a,,\n2,b,,\n",
        "sep=;\r\nid;text\r\n1;a\r\n2;b\r\n",
        '\ufeff"sep=|"\nid|text\n1|a\n2|b\n',
        "\ufeffid\ttext\r\n1\ta\r\n2\tb\r\n".encode("utf-16-le"),
        "\ufeffid,text\n1,a\n2,b".encode("utf-16-be"),
    ],
)
def test_csv_as_a_spreadsheet_saves_it(read_rows, content):
    assert read_rows("A.CSV", content) == [{"id": "1", "text": "a"}, {"id": "2", "text": "b"}]


@pytest.mark.parametrize(
    ("name", "content", "options", "expected"),
    [
        ("a.csv", "", {}, []),
        ("a.csv", "id,text", {}, []),
        ("a.json", " [ ]\n", {}, []),
        ("a.csv", 'text\n""\n\n5" nail', {}, [{"text": ""}, {"text": '5" nail'}]),
        ("a.csv", ",text\n0,a", {}, [{"column_1": "0", "text": "a"}]),
        ("a.csv", '"a\nb";text\n0;c', {}, [{"a\nb": "0", "text": "c"}]),
        ("a.csv", 'text\na, b\n"c;d"\n,', {}, [{"text": text} for text in ("a, b", "c;d", ",")]),
        ("a.csv", "text,id,id\na,1,2", {}, [{"text": "a", "id": "1", "id_3": "2"}]),
        ("a.csv", "column_2,,text\n1,2,", {}, [{"column_2": "1", "column_2_2": "2", "text": ""}]),
        ("a.tsv", 'text\n"a" b\n"c', {"csv_quoting": False}, [{"text": '"a" b'}, {"text": '"c'}]),
        ("a.dat", '[{"text": "a", "n": 1}]', {"format": "json"}, [{"text": "a", "n": 1}]),
    ],
)
def test_edge_cases(read_rows, name, content, options, expected):
    assert read_rows(name, content, **options) == expected


@pytest.mark.parametrize("part_bytes", [1, 1000])
@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", 'id,text\n1,"a\nb"\n\n2,secret,3', "line 5: has 3 fields .* the header has 2"),
        ("a.csv", "id,text\r1,a\rsecret\r", "line 3: has 1 fields"),
        ("a.csv", 'id,text\n1,a\n2,"secret\n3,b\n', "line 3: has a quoted field .* csv_quoting"),
        ("a.tsv", 'text\n"secret" b\n', "line 2: has a quoted field"),
        ("a.csv", "Title,\nid,text\n", "line 1: has no column 'text'; its header is 'Title,'"),
        ("a.csv", "sep=,\r\n\r\ntext,text\r\na,b", "line 3: has 2 columns named 'text'"),
        ("a.csv", 'sep=,\rid,text\r1,"a\nb"\rsecret\r', "line 5: has 1 fields"),
        ("a.csv", "text\na\nsecret é".encode("cp1252"), "line 3: is not UTF-8"),
        ("a.csv", "text\nsecret".encode("utf-16-le"), "line 1: is not UTF-8"),
        ("a.json", '[{"text": "a"},\n{"text": 5}]', "row 2: text: must be a"),
        ("a.json", '[{"text": "a"}, "secret"]', "row 2: is not one JSON object"),
        ("a.json", '[{"text": "a"},\n{"text": secret}]', "line 2: is not valid JSON"),
        ("a.json", '[{"text": "a"}', "line 1: is not valid JSON"),
        ("a.json", '[{"text": "a"}]\n[{"text": "secret"}]', "line 1: is not valid JSON"),
    ],
)
def test_error_names_position_and_cause(read_rows, name, content, message, part_bytes):
    with pytest.raises(TokenportError, match=f"{name}, .*{message}") as caught:
        read_rows(name, content, part_bytes=part_bytes)
    assert "secret" not in str(caught.value)


@pytest.mark.parametrize("name", ["a.csv", "a.json"])
@pytest.mark.parametrize("read_chars", [1, 2, 7])
def test_records_may_span_blocks(tmp_path, monkeypatch, name, read_chars):
    monkeypatch.setattr(records, "_READ_CHARS", read_chars)
    rng, options = random.Random(read_chars), FileOptions(part_bytes=500)
    texts = ["".join(rng.choices('a"é,\r\n[]\\ ', k=rng.randrange(6))) for _ in range(200)]
    rows = [{"text": text, "id": str(index)} for index, text in enumerate(texts)]
    content = to_csv(rows) if name == "a.csv" else json.dumps(rows, indent=1)
    (tmp_path / name).write_bytes(content.encode())
    source = sources.inspect_input(0, tmp_path / name, options)
    parts = list(sources.iterate_parts([source], options))
    tables = [table for part in parts for table in sources.read_tables(part, options)]
    assert pa.concat_tables(tables).to_pylist() == rows
    assert max(len(part.content) for part in parts) < 600


def test_unclosed_quote_is_rejected_without_reading_the_whole_file(monkeypatch):
    monkeypatch.setattr(records, "_READ_CHARS", 100)
    monkeypatch.setattr(records, "_MAX_RECORD_CHARS", 1000)
    stream = io.StringIO('text\n"' + "a\n" * 10**6)
    with pytest.raises(records.BadLineError, match="over 1000 characters"):
        list(records.split_csv(stream, ",", True))
    assert stream.tell() < 10**5
