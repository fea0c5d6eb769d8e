"""Encodes one part of the input and writes its Parquet file, on any thread or machine."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tokenport.batch.resolved import resolve_options
from tokenport.chunking.sections import group_items
from tokenport.errors import DeviceError, InvalidRequestError, TokenportError
from tokenport.integrations.files.column_types import JSON
from tokenport.integrations.files.options import FileOptions
from tokenport.integrations.files.output_directory import is_reusable, write_tables
from tokenport.integrations.files.sources import PartFile, describe_row, read_json_rows, read_tables
from tokenport.tokenizer import Tokenizer

# Limits for one row group. They bound memory, as padding and windows multiply the input.
_MAX_GROUP_BYTES = 1 << 22
_MAX_GROUP_TOKENS = 1 << 24
_ROW_FIELD = re.compile(r"(texts|text_pairs|messages)(?:\[(\d+)\](.*))?")
# Conversations are parsed from this column, since a struct reorders keys and turns 1 into 1.0.
_JSON_ROWS = "\0json"
_CHAT_OPTIONS = {"add_generation_prompt": False, "add_special_tokens": False}


class PartEncoder(NamedTuple):
    tokenizer: Tokenizer
    directory: Path
    settings: FileOptions
    options: dict[str, Any]
    is_chat: bool = False

    def export_state(self, **overrides: Any) -> tuple[Any, ...]:
        """Returns the arguments of `load_encoder`. `overrides` are fields of `Resources`."""
        resources = self.tokenizer.resources.model_copy(update=overrides)
        return self.tokenizer.model, resources, *self[1:]

    def write_part(self, part: PartFile) -> PartFile:
        """Returns `part` without its content, and with `is_reused` set."""
        file = self.directory / part.name
        json_tables = read_tables(part, self.settings) if part.source.format == "jsonl" else None
        if not (is_reused := is_reusable(file, json_tables)):
            write_tables(file, self._encode_part(part))
        return part._replace(content=None, record_indexes=(), is_reused=is_reused)

    def _encode_part(self, part: PartFile) -> Iterator[Any]:
        first_row, names = 0, [*filter(None, (self.settings.column, self.settings.pair_column))]
        for table in read_tables(part, self.settings):
            if missing := [name for name in names if name not in table.column_names]:
                if len(table) or table.num_columns:
                    available = ", ".join(table.column_names[:20]) or "none"
                    reason = f"has no column {missing[0]!r}; its columns are {available}"
                    raise InvalidRequestError(reason, describe_row(part, first_row))
                table = pa.table(dict.fromkeys(names, ()))
            if part.source.format in ("json", "jsonl") and self.is_chat:
                table = table.append_column(_JSON_ROWS, read_json_rows(part))
            yield from self._encode_table(part, table.replace_schema_metadata(), first_row)
            first_row += len(table)

    def _encode_table(self, part: PartFile, table: Any, first_row: int) -> Iterator[Any]:
        batch = None
        # `table[:0]` holds what splitting cannot shrink, such as a dictionary.
        if len(table) < 2 or table.nbytes - table[:0].nbytes <= _MAX_GROUP_BYTES:
            batch = self._try_encode(part, table, first_row)
        if batch is None:
            half = len(table) // 2
            yield from self._encode_table(part, table[:half], first_row)
            yield from self._encode_table(part, table[half:], first_row + half)
            return
        if self.tokenizer.info.image_config and self.is_chat:  # One schema for all rows.
            batch["image_spans"] = batch.pop("image_spans", np.zeros((0, 3), np.int64))
        samples, tokens = batch.pop("overflow_to_sample_mapping", None), batch.to_arrow()
        table = table.drop_columns({*table.column_names} & {*self.settings.drop, _JSON_ROWS})
        if duplicates := sorted({*table.column_names} & {*tokens.column_names}):
            reason = f"has a column {duplicates[0]!r} already; drop it to have it replaced"
            raise InvalidRequestError(reason, part.source.name)
        if samples is None or not len(samples) or not table.num_columns:
            yield _join_columns(table, tokens)
            return
        # Each window repeats the other columns of its row, the whole text among them.
        sizes = np.zeros(len(table), np.int64)
        for row in np.flatnonzero(np.bincount(samples) > 1).tolist():
            sizes[row] = table[row : row + 1].nbytes - table[:0].nbytes
        for run in group_items(np.append(0, sizes[samples].cumsum()), _MAX_GROUP_BYTES):
            yield _join_columns(_take_rows(table, samples[run]), tokens[run])

    def _try_encode(self, part: PartFile, table: Any, first_row: int) -> Any:
        """Returns None if `table` has several rows and must be split."""
        column, pair_column = self.settings.column, self.settings.pair_column
        sides = (self._get_texts(table, name) for name in (column, pair_column) if name)
        try:
            call = self._prepare_chat(table) if self.is_chat else self._prepare_texts(*sides)
            is_too_large = len(table) > 1 and call.most_tokens > _MAX_GROUP_TOKENS
            return None if is_too_large else call.encode()
        except DeviceError:
            raise
        except TokenportError as error:
            if self.is_chat and len(table) > 1:  # Not every error of a conversation names its row.
                return None
            if not (match := _ROW_FIELD.fullmatch(error.field or "")):
                field = describe_row(part, first_row) if self.is_chat else part.source.name
                raise type(error)(str(error), field) from None
            side, row, word = match.groups("")
            reason = f"{pair_column if side == 'text_pairs' else column}{word}: {error.reason}"
            raise type(error)(reason, describe_row(part, first_row + int(row or 0))) from None

    def _prepare_chat(self, table: Any) -> Any:
        columns = dict(zip(table.column_names, table.columns, strict=True))
        rows = [*map(json.loads, table[_JSON_ROWS].to_pylist())] if _JSON_ROWS in columns else []
        for name in (self.settings.column, "tools"):
            if rows and all(isinstance(row.get(name), list | None) for row in rows):
                columns[name] = [row.get(name) for row in rows]
        options = self.options | self.settings.model_dump(include={"return_assistant_tokens_mask"})
        options |= {"tools": columns.get("tools"), **_CHAT_OPTIONS}
        return self.tokenizer._chat.prepare(columns[self.settings.column], options)

    def _prepare_texts(self, texts: Any, pairs: Any = None) -> Any:
        """`append_eos` extends the row template, so that truncation and padding keep the token."""
        call = self.tokenizer.prepare(texts, pairs, self.options)
        reference, info = self.tokenizer.model
        options, template = call.resolved.options, call.resolved.layout.template
        eos, is_pair = info.special_tokens.get("eos_token", ""), pairs is not None
        if not self.settings.append_eos or (eos_id := reference.find_token_id(eos)) == template[-2]:
            return call
        if not (options.split_special_tokens or options.is_split_into_words):
            last = pc.cast(pairs if is_pair else texts, pa.large_string())
            last = pc.replace_substring_regex(last, rf"{re.escape(eos)}\z", "")  # Not twice.
            texts, pairs = (texts, last) if is_pair else (last, None)
            call = self.tokenizer.prepare(texts, pairs, self.options)
        template = np.append(template, [eos_id, template[-1]]).astype(np.int32)
        call.resolved = resolve_options(options, info, template, is_pair, call.resolved.device)
        return call

    def _get_texts(self, table: Any, name: str) -> Any:
        """A column of mixed types becomes a list, so that the error names the bad row."""
        if table[name].type != JSON:
            return table[name]
        values = [json.loads(text or "null") for text in table[name].to_pylist()]
        if self.options.get("is_split_into_words"):  # A list of strings would be one row's words.
            return [value if isinstance(value, list) else None for value in values]
        return values


def load_encoder(model: Any, resources: Any, *job: Any) -> PartEncoder:
    return PartEncoder(Tokenizer(model, resources), *job)


def _take_rows(table: Any, indexes: Any) -> Any:
    try:
        return table.take(indexes)
    except pa.ArrowNotImplementedError:  # Arrow can slice view types, but has no `take` for them.
        return pa.concat_tables(table[index : index + 1] for index in indexes.tolist())


def _join_columns(left: Any, right: Any) -> Any:
    schema = pa.schema([*left.schema, *right.schema])
    return pa.Table.from_arrays([*left.columns, *right.columns], schema=schema)
