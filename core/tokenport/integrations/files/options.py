"""The options and the result of `encode_files`."""

from typing import Annotated, Literal, NamedTuple

from pydantic import ConfigDict, Field

from tokenport.options import Options

InputFormat = Literal["jsonl", "json", "csv", "tsv", "parquet", "text"]


class FileOptions(Options):
    """How files are read and written."""

    model_config = ConfigDict(extra="forbid", frozen=True, use_attribute_docstrings=True)

    column: str = "text"
    """The column to tokenize: texts or conversations. The lines of a text file get this name."""
    pair_column: str | None = None
    """The column with the second text of each pair."""
    drop: tuple[str, ...] = ()
    """A column to leave out of the output, such as the text."""
    format: InputFormat | None = None
    """The format of all input files. Default: chosen by each file's suffix."""
    part_bytes: Annotated[int, Field(ge=1, le=1 << 30)] = 32 << 20
    """The number of input bytes for each output file."""
    csv_quoting: bool = True
    """A field of CSV or TSV may be in double quotes. If false, they are ordinary characters."""
    append_eos: bool = False
    """End each row of texts with the model's end token, unless it ends so already."""
    return_assistant_tokens_mask: bool = False
    """For conversations: add `assistant_masks`, which is 1 on the assistant's tokens."""


class Totals(NamedTuple):
    """Counts for the whole output directory, including parts from previous runs."""

    rows: int
    tokens: int
    """The number of elements of `input_ids`, including padding."""
    parts: int
    reused_parts: int
    """The number of parts that a previous run had finished."""
