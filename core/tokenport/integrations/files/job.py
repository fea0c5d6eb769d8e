"""Runs `encode_files`: validates the job, writes its parts on threads or Ray, and sums totals."""

from collections import deque
from collections.abc import Generator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path
from typing import Any

import pyarrow as pa
from tqdm import tqdm

from tokenport.errors import InvalidRequestError
from tokenport.integrations.files import column_types, output_directory, sources, workers
from tokenport.integrations.files.encoder import PartEncoder
from tokenport.integrations.files.options import Totals
from tokenport.integrations.files.sources import InputFile, PartFile, iterate_parts, read_tables
from tokenport.options import EncodeOptions, parse_options
from tokenport.runtime.cgroups import available_cores
from tokenport.runtime.extras import require_extra

# The fields of `ModelInfo` that can change a row of texts.
_MODEL_DEFAULTS = (
    *("max_length", "pad_token_id", "padding_side", "truncation_side"),
    *("split_special_tokens", "takes_type_ids"),
)
_MIN_WORKER_BYTES = 1 << 25  # Less input takes less time to render than a process takes to start.


def run_job(encoder: PartEncoder, paths: list[Path], ray: str | None, progress: bool) -> Totals:
    write_parts = _write_locally
    if ray is not None:
        with require_extra("ray", "Running on Ray"):
            from tokenport.integrations.files.ray_data import write_on_ray
        write_parts = partial(write_on_ray, address=ray)
    output, settings = encoder.directory, encoder.settings
    encoder = encoder._replace(directory=output.resolve(), options=_validate_options(encoder))
    if not paths:
        raise InvalidRequestError("at least one is needed", "files")
    inputs = [sources.inspect_input(index, path, settings) for index, path in enumerate(paths)]
    read_columns = partial(sources.read_column_names, inputs, settings)
    names = read_columns(settings.drop)  # A misspelled name must never let its column be written.
    if names and (missing := [name for name in settings.drop if name not in names]):
        reason = f"no input has a column {missing[0]!r}; the columns are {', '.join(names[:20])}"
        raise InvalidRequestError(reason, "drop")
    encoder = encoder._replace(is_chat=_has_conversations(encoder, inputs))
    with output_directory.lock_directory(output, _describe_job(encoder), inputs, read_columns):
        written, reused_count = {}, 0
        total_bytes = sum(source.size for source in inputs)
        bar = tqdm(total=total_bytes, unit="B", unit_scale=True, disable=not progress)
        with bar, closing(write_parts(encoder, inputs)) as parts:  # No worker outlives the lock.
            try:
                for part in parts:
                    part.source.check_unchanged()
                    written[output / part.name] = part.source.name
                    reused_count += part.is_reused
                    bar.update(part.stored_bytes)
            except Exception:
                for source in inputs:  # A replaced input may have caused the error.
                    source.check_unchanged()
                raise
        row_count, token_count = output_directory.unify_parts(dict(sorted(written.items())))
    return Totals(row_count, token_count, len(written), reused_count)


def _has_conversations(encoder: PartEncoder, inputs: list[InputFile]) -> bool:
    """Unless an option decides it, the type of the job's first row does."""
    settings = encoder.settings.model_copy(update={"part_bytes": 1})
    is_text = settings.pair_column or encoder.options.get("is_split_into_words")
    if is_text or settings.return_assistant_tokens_mask:
        return settings.return_assistant_tokens_mask
    tables = (t for part in iterate_parts(inputs, settings) for t in read_tables(part, settings))
    table = next(filter(len, tables), None)
    if table is None or settings.column not in table.column_names:
        return False
    value = table[settings.column][0]
    is_json_list = value.type == column_types.JSON and str(value.as_py()).startswith("[")
    return is_json_list or isinstance(value, pa.ListScalar)


def _validate_options(encoder: PartEncoder) -> dict[str, Any]:
    """Returns the encode options, with the attention mask off by default unless rows are padded."""
    parsed = parse_options(EncodeOptions, options := encoder.options)
    if parsed.padding in (True, "longest"):
        reason = "the longest row of a stream is not known; pad to `max_length`, or when loading"
        raise InvalidRequestError(reason, "padding")
    if encoder.settings.append_eos and not encoder.tokenizer.info.special_tokens.get("eos_token"):
        raise InvalidRequestError("the model's config files name no eos_token", "append_eos")
    if "return_attention_mask" not in parsed.model_fields_set:
        options = options | {"return_attention_mask": bool(parsed.padding)}
    encoder.tokenizer.prepare([], [] if encoder.settings.pair_column else None, options)
    return options


def _describe_job(encoder: PartEncoder) -> dict[str, Any]:
    """Returns the manifest's entries for all that decides the output, except the input files."""
    defaults = {name: getattr(encoder.tokenizer.info, name) for name in _MODEL_DEFAULTS}
    if encoder.is_chat:
        defaults["fingerprint"] = encoder.tokenizer.info.fingerprint
    elif encoder.settings.append_eos:
        defaults["eos_token"] = encoder.tokenizer.info.special_tokens["eos_token"]
    parsed = parse_options(EncodeOptions, encoder.options)
    prompt_options = parsed.model_dump(include={"prompt", "prompt_name"})
    options = parsed.model_dump(exclude={"device", *prompt_options}, exclude_defaults=True)
    if prompt := encoder.tokenizer.prepare([], None, prompt_options).resolved.prompt:
        options["prompt"] = prompt
    model = {"pipeline": encoder.tokenizer.model.reference.digest, **defaults}
    return {"model": model, "options": options | encoder.settings.model_dump()}


def _write_locally(encoder: PartEncoder, inputs: list[InputFile]) -> Generator[PartFile]:
    """Yields each part once it is written, in input order, so the first bad row is reported."""
    resources, write_part = encoder.tokenizer.resources, encoder.write_part
    thread_count = resources.threads or available_cores()
    raw_bytes = sum(s.size * (4 if s.codec or s.format == "parquet" else 1) for s in inputs)
    worker_count = min(thread_count, raw_bytes // _MIN_WORKER_BYTES) if encoder.is_chat else 0
    pending: deque[Future[PartFile]] = deque()
    with ExitStack() as cleanup:
        if worker_count > 1 and (encoder.options.get("device") or resources.device) != "gpu":
            thread_count = worker_count
            write_part = workers.start_workers(encoder, worker_count, cleanup)
        pool = ThreadPoolExecutor(thread_count, thread_name_prefix="tokenport-files")
        cleanup.callback(pool.shutdown, cancel_futures=True)
        for part in iterate_parts(inputs, encoder.settings):
            pending.append(pool.submit(write_part, part))
            # A pending part of a sequential file holds its content in memory.
            while len(pending) > thread_count * (1 if part.source.is_sequential else 4):
                yield pending.popleft().result()
        yield from (future.result() for future in pending)
