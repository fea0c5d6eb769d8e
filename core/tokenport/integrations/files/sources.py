"""Input files, split into parts that are read independently. Each becomes one output file."""

import codecs
import io
import itertools
import stat
from array import array
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any, NamedTuple

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from tokenport.errors import InvalidRequestError, InvalidTextError
from tokenport.integrations.files import json_lines, records
from tokenport.integrations.files.options import FileOptions, InputFormat

_RECORD_FORMATS: tuple[InputFormat, ...] = ("json", "csv", "tsv")
_FORMATS: dict[str, InputFormat] = {".jsonl": "jsonl", ".ndjson": "jsonl"}
_FORMATS |= {f".{name}": name for name in _RECORD_FORMATS}
_FORMATS |= {".parquet": "parquet", ".pq": "parquet", ".txt": "text", ".text": "text"}
_CODECS = {".gz": "gzip", ".bz2": "bz2", ".zst": "zstd", ".zstd": "zstd", ".lz4": "lz4"}
_READ_BYTES = 1 << 22
_MAX_BATCH_ROWS = 1 << 13


class InputFile(NamedTuple):
    position: int
    name: str
    """The path as the caller provided it."""
    path: Path
    format: InputFormat
    codec: str | None
    delimiter: str  # Empty except for CSV and TSV.
    size: int
    mtime_ns: int
    ctime_ns: int
    """Unlike `mtime_ns`, no program can set it back after an edit."""

    @property
    def is_sequential(self) -> bool:
        """Whether it can only be read from its start."""
        return self.codec is not None or self.format in _RECORD_FORMATS

    def check_unchanged(self) -> None:
        with _wrap_errors(self.name):
            status = self.path.stat()
        if (status.st_size, status.st_mtime_ns, status.st_ctime_ns) != self[-3:]:
            reason = "changed during the run; run again once nothing writes to it"
            raise InvalidRequestError(reason, self.name)

    @contextmanager
    def open_streams(self) -> Iterator[tuple[IO[bytes], IO[bytes]]]:
        """Yields the stored file, and a stream of its decompressed bytes."""
        with _wrap_errors(self.name), self.path.open("rb") as file:
            decompressed = self.codec and pa.CompressedInputStream(file, self.codec)
            with io.BufferedReader(decompressed) if decompressed else file as stream:
                yield file, stream


class PartFile(NamedTuple):
    source: InputFile
    position: int
    begin: int
    end: int
    """The part has the lines that start in `begin:end`, or for Parquet those row groups."""
    stored_bytes: int
    content: bytes | None = None
    """The decompressed lines or records of a sequential file."""
    record_indexes: Sequence[int] = ()
    """For error messages: the line of each CSV row, or the index of each item of a JSON array."""
    is_reused: bool = False

    @property
    def name(self) -> str:
        """The output file's name. Names sort in row order."""
        return f"{get_part_prefix(self.source.position)}{self.position:06}.parquet"


def get_part_prefix(source_index: int) -> str:
    return f"part-{source_index:06}-"


@contextmanager
def _wrap_errors(name: str) -> Iterator[None]:
    try:
        yield
    except (OSError, UnicodeError, pa.ArrowException) as error:
        reason = getattr(error, "strerror", None) or error
        raise InvalidRequestError(f"cannot be read: {reason}", name) from None
    except json_lines.BadLineError as error:
        raise InvalidTextError(error.reason, f"{name}, line {error.index + 1}") from None


def inspect_input(index: int, path: Path, options: FileOptions) -> InputFile:
    name = str(path)
    with _wrap_errors(name):
        status = path.stat()
        if not stat.S_ISREG(status.st_mode):
            advice = f"; name its files, as in {path / '*.jsonl'}" * stat.S_ISDIR(status.st_mode)
            raise InvalidRequestError(f"is not a regular file{advice}", name)
        path.open("rb").close()  # An unreadable input must fail before its old parts are removed.
    codec = _CODECS.get(path.suffix.lower())
    suffix = (Path(path.stem) if codec else path).suffix.lower()
    if (file_format := options.format or _FORMATS.get(suffix)) is None:
        suffixes = f"{', '.join(_FORMATS)}, with or without one of {', '.join(_CODECS)}"
        raise InvalidRequestError(f"its name ends in none of {suffixes}; give its format", name)
    # Parquet compresses its own pages, whatever the suffix.
    codec = None if file_format == "parquet" else codec
    version = status.st_size, status.st_mtime_ns, status.st_ctime_ns
    source = InputFile(index, name, path.resolve(), file_format, codec, "", *version)
    if file_format not in _RECORD_FORMATS:
        return source
    with source.open_streams() as (_, stream), records.decode_stream(stream) as text:
        head = text.read(1 << 20)
        if file_format == "json":
            return source if head.lstrip().startswith("[") else source._replace(format="jsonl")
        return source._replace(delimiter=records.find_delimiter(head, file_format, options.column))


def iterate_parts(sources: list[InputFile], options: FileOptions) -> Iterator[PartFile]:
    """Yields at least one part for each file, even an empty one."""
    for source in sources:
        if source.format == "parquet":
            yield from _split_row_groups(source, options.part_bytes)
        elif source.is_sequential:
            yield from _split_sequential(source, options)
        else:
            for index, begin in enumerate(range(0, source.size or 1, size := options.part_bytes)):
                yield PartFile(source, index, begin, begin + size, min(size, source.size - begin))


def read_column_names(
    sources: list[InputFile], options: FileOptions, required: Sequence[str]
) -> list[str]:
    """Reads `sources` only until it has found all names in `required`."""
    names: dict[str, None] = {}
    parts = iterate_parts(sources, options)
    while not names.keys() >= {*required} and (part := next(parts, None)):
        names |= dict.fromkeys(next(read_tables(part, options)).column_names)
    return list(names)


def _split_row_groups(source: InputFile, part_bytes: int) -> Iterator[PartFile]:
    with _wrap_errors(source.name):
        metadata = pq.read_metadata(source.path)
    group_count, edges, group_bytes = metadata.num_row_groups, [0], 0
    for group in range(1, group_count):
        group_bytes += metadata.row_group(group - 1).total_byte_size
        if group_bytes >= part_bytes:
            edges.append(group)
            group_bytes = 0
    for index, (begin, end) in enumerate(itertools.pairwise([*edges, group_count])):
        before, after = (source.size * edge // max(group_count, 1) for edge in (begin, end))
        yield PartFile(source, index, begin, end, after - before)


def _split_sequential(source: InputFile, options: FileOptions) -> Iterator[PartFile]:
    with source.open_streams() as (file, stream):
        part_bytes, header, begin, stored = options.part_bytes, b"", 0, 0
        text = records.decode_stream(stream)
        if source.delimiter:
            rows = records.split_csv(text, source.delimiter, options.csv_quoting)
            _, header = next(rows, (0, b""))
        elif source.format == "json":
            rows = records.split_json_array(text)
        else:  # One block of lines fills a part.
            rows = enumerate(iter(lambda: stream.read(part_bytes - 1) + stream.readline(), b""))
        for index in itertools.count():
            content, indexes = io.BytesIO(), array("q")
            while content.tell() < part_bytes and (row := next(rows, None)):
                indexes.append(row[0])
                content.write(row[1])
            if index and not indexes:
                return
            extent = begin, begin + content.tell(), file.tell() - stored
            yield PartFile(source, index, *extent, header + content.getvalue(), indexes)
            begin, stored = extent[1], file.tell()


def read_json_rows(part: PartFile) -> Any:
    """Returns the JSON text of each row."""
    lines = json_lines.split_lines(_read_lines(part)[1])
    return pa.array([line for line in lines if not line.isspace()], pa.string())


def read_tables(part: PartFile, options: FileOptions) -> Iterator[Any]:
    """Yields at least one table. The first names all columns; dropped ones are not read."""
    dropped = {*options.drop} - {options.column, options.pair_column or "tools"}  # Chats read it.
    if part.source.format == "parquet":
        yield from _read_parquet(part, dropped)
    elif part.source.format == "text":
        yield pa.Table.from_arrays([_split_text(_read_lines(part)[1])], [options.column])
    else:
        try:
            if part.source.delimiter and part.content:
                yield records.parse_csv(part.content, part.source.delimiter, options.csv_quoting)
            else:
                yield json_lines.parse_lines(_read_lines(part)[1], dropped)
        except json_lines.BadLineError as error:
            raise InvalidTextError(error.reason, _describe_line(part, error.index)) from None


def describe_row(part: PartFile, row: int) -> str:
    """Returns the file name and the line or row number, counted from 1, for an error message."""
    if part.source.format == "parquet":
        metadata = pq.read_metadata(part.source.path)
        first_row = sum(metadata.row_group(group).num_rows for group in range(part.begin))
        return f"{part.source.name}, row {first_row + row + 1}"
    if part.source.format == "jsonl":  # Blank lines are not rows.
        lines = json_lines.split_lines(_read_lines(part)[1])
        row = [index for index, line in enumerate(lines) if line.strip()][row]
    return _describe_line(part, row)


def _describe_line(part: PartFile, index: int) -> str:
    """Counts the lines before `part`, which is only done for an error message."""
    if part.source.format in _RECORD_FORMATS:  # `index` is that of a record.
        unit = "line" if part.source.delimiter else "row"
        return f"{part.source.name}, {unit} {(part.record_indexes or [0])[index] + 1}"
    remaining = _read_lines(part)[0]
    with part.source.open_streams() as (_, stream):
        while block := stream.read(min(remaining, _READ_BYTES)):
            index, remaining = index + block.count(b"\n"), remaining - len(block)
    return f"{part.source.name}, line {index + 1}"


def _read_lines(part: PartFile) -> tuple[int, bytes]:
    """Returns the position of the part's first line, and the bytes of its lines without a BOM."""
    begin, content = part.begin, part.content
    if content is None:
        with part.source.open_streams() as (file, _):
            edges = part.begin, part.end  # Each advances to the start of a line.
            begin, end = (edge and file.seek(edge - 1) + len(file.readline()) for edge in edges)
            file.seek(begin)
            content = file.read(max(min(end, part.source.size) - begin, 0))
    return begin, content if begin else content.removeprefix(codecs.BOM_UTF8)


def _split_text(content: bytes) -> Any:
    if b"\r" in content:
        content = content.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
    lines = pc.split_pattern(pa.array([content], pa.binary()), "\n").flatten().view(pa.string())
    return lines[:-1] if content[-1:] in (b"", b"\n") else lines


def _read_parquet(part: PartFile, dropped: set[str]) -> Iterator[Any]:
    """Yields batches of about `_READ_BYTES`, as a row group may have any size."""
    options = {"buffer_size": _READ_BYTES, "pre_buffer": False}
    with _wrap_errors(part.source.name), pq.ParquetFile(part.source.path, **options) as file:
        yield file.schema_arrow.empty_table()
        names = [name for name in file.schema_arrow.names if name not in dropped]
        for index in range(part.begin, part.end):
            group = file.metadata.row_group(index)
            row_count = group.num_rows * _READ_BYTES // max(group.total_byte_size, 1)
            batch_size = min(row_count + 1, _MAX_BATCH_ROWS)
            for batch in file.iter_batches(batch_size, [index], names if dropped else None, False):
                yield pa.Table.from_batches([batch])
