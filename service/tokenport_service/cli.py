"""The `tokenport` command. It imports the library late, so that --help does not wait for Numba."""

import gc
import time
from typing import Any

import click

from tokenport_service.flags import FLAGS, describe_flag, read_settings


@click.group()
@click.version_option(package_name="tokenport")
def main() -> None:
    """Exact, fast tokenization."""


@main.command(params=FLAGS)
@click.pass_context
def serve(context: click.Context, /, **_: Any) -> None:
    """Serve tokenizers over HTTP.

    Every flag is also TOKENPORT_<FLAG> in the environment, where commas separate repeated values.
    """
    settings = read_settings(context)
    from tokenport_service.server.serve import run_server

    run_server(settings)


@main.command()
@click.argument("files", nargs=-1, metavar="[FILE]...")
@click.option("--model", required=True, metavar="SOURCE", help="A hub name, directory or file.")
@click.option("--add-special-tokens/--no-add-special-tokens", default=True, show_default=True)
def count(files: tuple[str, ...], model: str, add_special_tokens: bool) -> None:
    """Print the token count of each whole UTF-8 file, or of standard input."""
    gc.disable()  # Collections during the imports and at exit would free nothing.
    from tokenport import Tokenizer, TokenportError

    gc.freeze()
    gc.enable()
    try:  # Seeding a memo of the default size would take longer than counting most files.
        tokenizer, rows = Tokenizer.load(model, device="cpu", memo_bytes=1 << 20), []
    except TokenportError as error:
        raise click.ClickException(str(error)) from None
    for name in files or ["-"]:
        label = name if name.isprintable() else repr(name)
        try:
            with click.open_file(name, "rb") as file:
                text = file.read().decode("utf-8-sig")
            counts = tokenizer.count(text, add_special_tokens=add_special_tokens, prompt="").counts
            rows.append((counts[0], label))
        except (OSError, UnicodeDecodeError, TokenportError) as error:
            click.echo(f"Error: {label}: {getattr(error, 'strerror', error)}", err=True)
    total = sum(token_count for token_count, _ in rows)
    for token_count, label in [*rows, (total, "total")] if len(files) > 1 else rows:
        click.echo(f"{token_count:{len(str(total))}} {label}" if files else token_count)
    raise SystemExit(int(len(rows) < max(len(files), 1)))


class _EncodeCommand(click.Command):
    def make_context(self, *args: Any, **keywords: Any) -> click.Context:
        """First adds a flag for each of the library's options."""
        from tokenport import EncodeOptions, FileOptions

        declared_names = {parameter.name for parameter in self.params}
        for name, field in (FileOptions.model_fields | EncodeOptions.model_fields).items():
            arguments = describe_flag(name, field)
            if default := "only with padding" if name == "return_attention_mask" else field.default:
                arguments["help"] += f" Default: {str(default).lower()}."
            if name not in declared_names:
                self.params.append(click.Option(default=None, **arguments))
        return super().make_context(*args, **keywords)


@main.command(cls=_EncodeCommand)
@click.argument("files", nargs=-1, required=True, metavar="FILE...")
@click.option("--model", required=True, metavar="SOURCE", help="A hub name, directory or file.")
@click.option("--output", required=True, metavar="DIRECTORY", help="For the Parquet files.")
@click.option("--ray", metavar="ADDRESS", help="Run on this Ray cluster; `local` starts one.")
@click.option("--threads", type=int, metavar="N", help="Default: all cores; on Ray, 1 per actor.")
@click.option("--as-transformers", is_flag=True, help="Use the pipeline that transformers builds.")
@click.option("--quiet", is_flag=True, help="Show no progress bar.")
def encode(files: tuple[str, ...], model: str, output: str, quiet: bool, **flags: Any) -> None:
    """Tokenize JSON, JSON Lines, CSV, TSV, Parquet or text files into Parquet files.

    Each row keeps its columns and gets `input_ids`. Run it again to finish an interrupted job.
    """
    from tokenport import Tokenizer, TokenportError, encode_files

    gc.set_threshold(100_000)  # Parsed conversations would trigger many needless collections.
    start_time = time.monotonic()
    load_options = {name: flags.pop(name) for name in ("as_transformers", "threads")}
    options = {name: value for name, value in flags.items() if value not in (None, ())}
    device = "cpu" if flags["ray"] else options.get("device")  # On Ray, only actors tokenize.
    try:
        tokenizer = Tokenizer.load(model, device=device, **load_options)
        totals = encode_files(tokenizer, files, output, progress=not quiet, **options)
    except (TokenportError, OSError) as error:
        raise click.ClickException(str(error)) from None
    reused = f", {totals.reused_parts:,} from an earlier run" if totals.reused_parts else ""
    counts = f"{totals.rows:,} rows and {totals.tokens:,} tokens"
    parts = f"{totals.parts:,} file{'s' * (totals.parts != 1)}{reused}"
    click.echo(f"{counts} are in {output} ({parts}; {time.monotonic() - start_time:.1f} s)")
