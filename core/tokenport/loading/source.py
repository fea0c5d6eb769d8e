"""Finds a model's files, on disk or on the Hugging Face hub."""

import os
import stat
from collections.abc import Collection
from fnmatch import fnmatchcase
from pathlib import Path
from typing import NamedTuple

from tokenport.errors import LoadError
from tokenport.loading import formats, hub
from tokenport.loading.config_files import CONFIG_FILE_PATTERNS, find_files, has_entry
from tokenport.loading.formats.base import wrap_errors

_MISTRAL_FILES = ("tekken*.json", "*.model.v*")
# A third party's fine-tune may keep `_MISTRAL_FILES`, but has neither of these.
_MISTRAL_CONFIG, _MISTRAL_WEIGHTS = "params.json", "consolidated*.safetensors"


class ModelLocation(NamedTuple):
    file: Path  # The vocabulary file.
    directory: Path | None  # Of the config files. None if those may belong to another model.
    mistral_file: Path | None
    snapshot: hub.Snapshot | None = None
    lacks_mistral_weights: bool = False


def locate_model(source: str | Path) -> ModelLocation:
    path = Path(os.path.expanduser(source))  # noqa: PTH111 (pathlib's raises for an unknown user)
    mode = path.stat().st_mode if has_entry(path) else 0
    if stat.S_ISREG(mode):
        directory = path.parent if formats.has_standard_name(path) else None
        mistral_file = path if _match_names([path.name], _MISTRAL_FILES) else None
        return ModelLocation(path, directory, mistral_file)
    if stat.S_ISDIR(mode):
        files = sorted([*path.iterdir(), *path.glob("*/*")])
        names = [file.relative_to(path).as_posix() for file in files]
        try:
            return _build_location(path, _select_files(source, names), names)
        except LoadError:
            for entry in path.iterdir():  # Raises for a subdirectory that `glob` could not list.
                find_files(entry, "*")
            raise
    if isinstance(source, Path) or source.startswith(("/", ".", "~")) or formats.has_suffix(source):
        raise LoadError(f"{source}: no such file or directory")

    def select_downloads(names: Collection[str]) -> list[str]:
        if (selected := _select_files(source, names))[0].endswith(".gguf"):
            raise LoadError(f"{source}: its tokenizer is inside the weights; download a .gguf file")
        return selected

    snapshot = hub.fetch_snapshot(source, select_downloads)
    location = _build_location(snapshot.directory, snapshot.names, snapshot.listing)
    return location._replace(snapshot=snapshot)


def _build_location(directory: Path, names: list[str], listing: Collection[str]) -> ModelLocation:
    """`names` are the selected files. `listing` has all files, or is empty if they are unknown."""
    mistral_file = next((directory / name for name in _match_names(names, _MISTRAL_FILES)), None)
    lacks_weights = bool(mistral_file and listing) and not _match_names(listing, [_MISTRAL_WEIGHTS])
    return ModelLocation(directory / names[0], directory, mistral_file, None, lacks_weights)


def _select_files(source: str | Path, names: Collection[str]) -> list[str]:
    """The files of the preferred format, with the vocabulary first, and then the config files."""
    with wrap_errors(source):
        selected = formats.select_files(names)
    if not selected:
        nested = [name.rpartition("/")[0] for name in names if name.endswith("/tokenizer.json")]
        hint = f"; its subdirectory {nested[0]} has one" if nested else ""
        raise LoadError(f"{source}: has no tokenizer.json or other tokenizer file{hint}")
    mistral_files = [name for name in _match_names(names, _MISTRAL_FILES) if "/" not in name]
    if mistral_files and _match_names(names, [_MISTRAL_CONFIG, _MISTRAL_WEIGHTS]):
        # The config is not read. It marks a cached snapshot, which has no weights, as Mistral's.
        selected += [mistral_files[0], *_match_names(names, [_MISTRAL_CONFIG])]
    return selected + _match_names(names, CONFIG_FILE_PATTERNS)


def _match_names(names: Collection[str], patterns: Collection[str]) -> list[str]:
    return [name for pattern in patterns for name in names if fnmatchcase(name, pattern)]
