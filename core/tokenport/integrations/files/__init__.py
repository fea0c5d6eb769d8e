"""Tokenizes files of any size into a directory of Parquet files."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

from tokenport.integrations.files.options import FileOptions, Totals
from tokenport.options import parse_options
from tokenport.runtime.extras import require_extra
from tokenport.tokenizer import Tokenizer

__all__ = ["FileOptions", "Totals", "encode_files"]


def encode_files(
    tokenizer: Tokenizer,
    files: str | Path | Iterable[str | Path],
    output: str | Path,
    *,
    ray: str | None = None,
    progress: bool = False,
    **options: Any,
) -> Totals:
    """Writes each row with its `input_ids`, or finishes an earlier run of the same job.

    `ray` is the address of a Ray cluster, or `local` to start one. `options` are the fields of
    `FileOptions` and of `EncodeOptions`.
    """
    with require_extra("arrow", "Encoding files"):
        from tokenport.integrations.files.encoder import PartEncoder
        from tokenport.integrations.files.job import run_job
    file_options = {name: options.pop(name) for name in FileOptions.model_fields if name in options}
    paths = [Path(file) for file in ([files] if isinstance(files, str | Path) else files)]
    settings = parse_options(FileOptions, file_options)
    return run_job(PartEncoder(tokenizer, Path(output), settings, options), paths, ray, progress)
