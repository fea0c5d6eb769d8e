"""CSV and JSON arrays, whose records can only be found by reading from the file's start."""

import codecs
import io
import itertools
import json
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import IO, Any

import pyarrow as pa
from pyarrow import csv

from tokenport.integrations.files.json_lines import ERROR_REASONS, BadLineError

_READ_CHARS, _MAX_RECORD_CHARS = 1 << 20, 1 << 26
_DECODER, _LINE_BREAKS_TO_SPACES = json.JSONDecoder(), bytes.maketrans(b"\r\n", b"  ")
_ARRAY_START, _ITEM_END = re.compile(r"\s*\[\s*(?:\]\s*\Z)?"), re.compile(r"\s*(?:,\s*|\]\s*\Z)")
# What may precede the header: Excel's `sep=` line, and blank rows.
_PREAMBLE = r'(?:"?sep=[,;\t|]"?)?+(?:[,;\t]*+[\r\n])*+'
_NO_DELIMITER = "\x1f"  # For a single column, in which a spreadsheet may not quote commas.


def decode_stream(stream: Any) -> io.TextIOWrapper:
    """Decodes UTF-16 if the buffered `stream` starts with its BOM, and otherwise UTF-8."""
    is_utf16 = stream.peek(2).startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    codec = ("utf-16", "surrogatepass") if is_utf16 else ("utf-8-sig", "surrogateescape")
    return io.TextIOWrapper(stream, *codec, newline="")


class _Scanner:
    """Buffers one record and one block. `line_index` is that of the next record."""

    def __init__(self, stream: IO[str], error_reason: str) -> None:
        self._stream, self._error_reason = stream, error_reason
        self._text, self._position, self.line_index = "", 0, 0

    def read_record(self, pattern: re.Pattern[str] | None) -> bytes:
        """Consumes a match of `pattern`, or a JSON value if it is None."""
        # A record that reaches the end of the buffer may continue in the next block.
        while (end := self._find_end(pattern)) in (None, len(self._text)):
            if (length := len(self._text) - self._position) > _MAX_RECORD_CHARS:
                reason = f"starts a row of over {_MAX_RECORD_CHARS} characters, or"
                raise BadLineError(f"{reason} {self._error_reason}", self.line_index)
            if not (block := self._stream.read(max(_READ_CHARS, length))):
                break
            self._text, self._position = self._text[self._position :] + block, 0
        if end is None:
            raise BadLineError(self._error_reason, self.line_index)
        try:
            record, self._position = self._text[self._position : end].encode(), end
        except UnicodeEncodeError:
            raise BadLineError(ERROR_REASONS[UnicodeDecodeError], self.line_index) from None
        self.line_index += record.count(b"\n") + record.count(b"\r") - record.count(b"\r\n")
        return record

    def _find_end(self, pattern: re.Pattern[str] | None) -> int | None:
        if pattern:
            return match.end() if (match := pattern.match(self._text, self._position)) else None
        with suppress(ValueError, RecursionError):
            return _DECODER.raw_decode(self._text, self._position)[1]
        return None


def split_json_array(stream: IO[str]) -> Iterator[tuple[int, bytes]]:
    """Yields each item's index, and the item as a line of JSON Lines."""
    scanner = _Scanner(stream, "is not valid JSON; the file must be one array, or JSON Lines")
    indexes = itertools.count()
    while b"]" not in scanner.read_record(_ITEM_END if (index := next(indexes)) else _ARRAY_START):
        yield index, scanner.read_record(None).translate(_LINE_BREAKS_TO_SPACES) + b"\n"


def split_csv(stream: IO[str], delimiter: str, has_quoting: bool) -> Iterator[tuple[int, bytes]]:
    """Yields the line index and the bytes of each row that is not blank."""
    advice = "if quotes are ordinary characters in this file, turn csv_quoting off"
    scanner = _Scanner(stream, f"has a quoted field that does not end with its quote; {advice}")
    field, blank_bytes = rf"[^{delimiter}\r\n]*+", f"{delimiter}\r\n".encode()
    # This rejects malformed quotes, for which Arrow would drop characters or join rows.
    field = rf'(?:(?:"[^"]*+")++|(?!"){field})' if has_quoting else field
    pattern = re.compile(rf"{field}(?:[{delimiter}]{field})*+(?:\r\n?|\n|\Z)")
    scanner.read_record(re.compile(_PREAMBLE))
    while (row := (scanner.line_index, scanner.read_record(pattern)))[1]:
        if row[1].lstrip(blank_bytes):
            yield row


def find_delimiter(head: str, file_format: str, column: str) -> str:
    """Returns the delimiter with which the header, at the start of `head`, names `column`."""
    _, preamble, header, _ = re.split(rf'({_PREAMBLE})((?:"[^"]*+"|[^\r\n])*+)', head, maxsplit=1)
    if (header := header.replace('"', "")) in ("", column):
        return _NO_DELIMITER
    reason = f"has no column {column!r}; its header is {header!r:.200}"
    for delimiter in "\t,;|" if file_format == "tsv" else ",;\t|":
        if (count := header.split(delimiter).count(column)) == 1:
            return delimiter
        reason = f"has {count} columns named {column!r}" if count else reason
    reason = ERROR_REASONS[UnicodeDecodeError] if re.search("[\0\udc80-\udcff]", header) else reason
    raise BadLineError(reason, len(preamble.splitlines()))


def parse_csv(content: bytes, delimiter: str, has_quoting: bool) -> Any:
    """All values are strings, because type inference would change `007` and `1e3`."""
    reading = csv.ReadOptions(use_threads=False, block_size=len(content) + 2)
    quote = has_quoting and '"'
    parsing = csv.ParseOptions(delimiter=delimiter, quote_char=quote, newlines_in_values=True)
    conversion = csv.ConvertOptions(default_column_type=pa.string())
    try:  # Arrow needs a line break after the header.
        table = csv.read_csv(pa.BufferReader(content + b"\n"), reading, parsing, conversion)
    except pa.ArrowInvalid as error:
        row, expected, actual = re.findall(r"\d+", str(error))[:3]
        reason = f"has {actual} fields separated by {delimiter!r}, and the header has {expected}"
        raise BadLineError(reason, int(row) - 2) from None
    columns = {}
    for index, (name, column) in enumerate(zip(table.column_names, table.columns, strict=True)):
        unique_name = name
        while not unique_name or unique_name in columns:
            unique_name = f"{unique_name or 'column'}_{index + 1}"
        if name or any(column.unique().to_pylist()):  # Spreadsheets save unused columns.
            columns[unique_name] = column
    return pa.table(columns)
