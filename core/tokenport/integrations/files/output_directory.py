"""The output directory: complete parts of one job, and a manifest that identifies the job."""

import json
import os
import uuid
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import chain, zip_longest
from pathlib import Path
from typing import Any

import filelock
import pyarrow as pa
import pyarrow.parquet as pq

from tokenport.errors import InvalidRequestError
from tokenport.integrations.files import column_types
from tokenport.integrations.files.options import FileOptions
from tokenport.integrations.files.sources import InputFile, get_part_prefix

# Parquet readers skip names that start with a dot or an underscore.
_MANIFEST, _LOCK, _TEMPORARY_FILES = ".tokenport.json", ".tokenport.lock", ".tokenport-*.draft"
_SUCCESS = "_SUCCESS"
_TOKEN_COUNT_KEY = b"tokenport.tokens"
# Parts without this key have the types that Arrow inferred, which may have changed values.
_EXACT_TYPES_KEY = b"tokenport.exact_types"

type ColumnReader = Callable[[list[str]], list[str]]


@contextmanager
def lock_directory(
    directory: Path, job: dict[str, Any], sources: list[InputFile], read_columns: ColumnReader
) -> Iterator[None]:
    """Locks `directory`, removes outdated parts and writes the manifest. Rejects another job's.

    The directory has a `_SUCCESS` file afterwards, unless the block raises.
    """
    directory.mkdir(parents=True, exist_ok=True)
    try:
        held_lock = filelock.FileLock(directory / _LOCK).acquire(blocking=False)
    except filelock.Timeout:
        raise InvalidRequestError("another run is writing to it", str(directory)) from None
    with held_lock:
        files = [[str(s.path), s.size, s.mtime_ns, s.ctime_ns] for s in sources]
        manifest = json.dumps(job | {"files": files})
        outdated_parts = _find_outdated_parts(directory, json.loads(manifest), read_columns)
        for file in [directory / _SUCCESS, *outdated_parts, *directory.glob(_TEMPORARY_FILES)]:
            file.unlink(missing_ok=True)
        with _replace_atomically(directory / _MANIFEST) as temporary:
            temporary.write_text(manifest)
        yield
        for file in directory.glob(_TEMPORARY_FILES):  # Left by workers that died.
            file.unlink(missing_ok=True)
        (directory / _SUCCESS).touch()


def _find_outdated_parts(
    directory: Path, manifest: dict[str, Any], read_columns: ColumnReader
) -> list[Path]:
    """Returns the parts of inputs that changed since the last run. Raises if the job differs."""

    def build_error(other: str) -> InvalidRequestError:
        reason = f"holds {other}; choose another directory, or empty this one"
        return InvalidRequestError(reason, str(directory))

    # `glob` would take an unreadable directory for an empty one.
    if not (parts := [file for file in directory.iterdir() if file.suffix == ".parquet"]):
        return []
    try:
        previous = json.loads((directory / _MANIFEST).read_bytes())
    except (FileNotFoundError, ValueError):
        raise build_error("Parquet files of which it has no record") from None
    if not previous["model"].items() <= manifest["model"].items():  # It may lack newer entries.
        raise build_error("the results of another model")
    # An option that is newer than the previous manifest had its default.
    old_options, options = FileOptions().model_dump() | previous["options"], manifest["options"]
    if old_options["drop"] != options["drop"]:  # A name that no input has affects no part.
        column_names = read_columns(old_options["drop"])
        old_options["drop"] = [name for name in old_options["drop"] if name in column_names]
    names = sorted(old_options | options)
    if changed := [name for name in names if old_options.get(name) != options.get(name)]:
        raise build_error(f"results with other options ({', '.join(changed)})")
    edited = []
    for index, (old, new) in enumerate(zip_longest(previous["files"], manifest["files"])):
        # More files may follow the previous ones, and an older manifest has no ctime.
        if old is None or (new and old == new[: len(old)]):
            continue
        if new is None or new[0] != old[0]:
            raise build_error(f"the results of {old[0]}, which is no longer file {index + 1}")
        edited.append(get_part_prefix(index))
    prefixes = tuple(edited)
    return [part for part in parts if part.name.startswith(prefixes)]


@contextmanager
def _replace_atomically(file: Path) -> Iterator[Path]:
    """Yields a temporary path, which is synced and renamed to `file` if the block succeeds."""
    temporary = file.with_name(_TEMPORARY_FILES.replace("*", uuid.uuid4().hex))
    try:
        yield temporary
        with temporary.open("r+b") as written:
            os.fsync(written.fileno())
        temporary.replace(file)
    finally:
        temporary.unlink(missing_ok=True)


def is_reusable(file: Path, json_tables: Iterator[Any] | None) -> bool:
    """Whether the part exists, is undamaged and has the values of `json_tables`, its input."""
    try:
        row_count, metadata = sum(map(len, _read_row_groups(file))), pq.read_metadata(file)
    except PermissionError:
        raise
    except (OSError, ValueError, pa.ArrowException):
        return False
    if row_count != metadata.num_rows or _TOKEN_COUNT_KEY not in (metadata.metadata or {}):
        return False
    if _EXACT_TYPES_KEY in metadata.metadata or json_tables is None:
        return True
    schema = pq.read_schema(file)
    merged = column_types.merge_schemas([schema, next(json_tables).schema])
    return all(merged.field(field.name).type == field.type for field in schema)


def write_tables(file: Path, tables: Iterable[Any]) -> None:
    """Writes `tables`, at least one and all of one schema, as the row groups of `file`."""
    tables, token_count = iter(tables), 0
    first = next(tables)
    scalars = [field.name for field in first.schema if not pa.types.is_nested(field.type)]
    # For ids, Zstandard without a dictionary takes as long as a dictionary, and leaves 13% less.
    settings = {"use_dictionary": scalars, "write_statistics": scalars, "compression": "zstd"}
    open_writer = partial(pq.ParquetWriter, write_page_checksum=True, **settings)
    with _replace_atomically(file) as temporary, open_writer(temporary, first.schema) as writer:
        for table in filter(len, chain([first], tables)):
            writer.write_table(table)
            token_count += sum(len(rows.flatten()) for rows in table["input_ids"].chunks)
        writer.add_key_value_metadata({_TOKEN_COUNT_KEY: str(token_count), _EXACT_TYPES_KEY: ""})


def unify_parts(parts: dict[Path, str]) -> tuple[int, int]:
    """Rewrites parts until all have one schema. Returns the row count and the token count.

    JSON Lines may first show a column, or its type, in any line. `parts` maps files to input names.
    """
    schemas, nonempty_schemas, row_count, token_count = {}, [], 0, 0
    for file in parts:
        with pq.ParquetFile(file) as part:
            row_count += part.metadata.num_rows
            token_count += int(part.metadata.metadata[_TOKEN_COUNT_KEY])
            schemas[file] = part.schema_arrow.remove_metadata()
        if part.metadata.num_rows:
            nonempty_schemas.append(schemas[file])
    common = column_types.merge_schemas(nonempty_schemas or [*schemas.values()][:1])
    for file in [file for file, schema in schemas.items() if schema != common]:
        common = column_types.widen_schema(common, _read_row_groups(file))
    for file in [file for file, schema in schemas.items() if schema != common]:
        tables = (column_types.cast_table(table, common) for table in _read_row_groups(file))
        try:
            write_tables(file, chain([common.empty_table()], tables))
        except (ValueError, pa.ArrowException):
            names = [f.name for f in schemas[file] if f.type != common.field(f.name).type]
            reason = f"the type of {', '.join(names)} differs between inputs; convert or drop it"
            raise InvalidRequestError(reason, parts[file]) from None
    return row_count, token_count


def _read_row_groups(file: Path) -> Iterator[Any]:
    with file.open("rb") as stream, pq.ParquetFile(stream, page_checksum_verification=True) as part:
        for group in range(part.num_row_groups):
            yield part.read_row_group(group, use_threads=False)
