"""Fetches a model's tokenizer files from the Hugging Face hub, or finds the cached copy."""

import glob
import stat
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from tokenport.errors import LoadError
from tokenport.loading.config_files import REQUIRED_PATTERNS
from tokenport.runtime.log import log

_CACHED_TIMEOUT_SECONDS, _UNCACHED_TIMEOUT_SECONDS = 3, 30
_ACCESS_HINT = " For a gated or private model, set HF_TOKEN to a token with access."
FileSelector = Callable[[Collection[str]], list[str]]


class Snapshot(NamedTuple):
    repository: str
    subfolder: str
    root: Path  # Its name is the commit hash.
    names: list[str]  # The selected files, relative to `subfolder`.
    listing: Collection[str] = ()  # All files of the repository. Empty if the hub request failed.

    @property
    def directory(self) -> Path:
        return self.root / self.subfolder


def fetch_snapshot(source: str, select_files: FileSelector) -> Snapshot:
    """`source` is `owner/name[/subfolder][@revision]`. Only the selected files are downloaded."""
    # Imported here because it is slow to import, and local models do not need it.
    from huggingface_hub import errors
    from huggingface_hub.utils.tqdm import disable_progress_bars

    model, copy, copy_error = _HubModel(source, select_files), None, ""
    with disable_progress_bars():
        try:
            copy = model.find_cached_copy()
        except PermissionError:
            raise
        except (OSError, ValueError, LoadError) as error:
            # Only the error for an incomplete copy has this. Unreadable files also cause it.
            if snapshot_path := getattr(error, "snapshot_path", None):
                list(_walk_files(Path(snapshot_path)))
                copy_error = f" {error}"
        try:
            return model.update_copy(copy)
        except LoadError:
            raise
        except Exception as error:  # The type depends on the HTTP client and on any proxy.
            # The hub's reason is in a later line of the message, or in its cause.
            causes = [cause for cause in (error, error.__cause__) if cause is not None]
            reason = f"{type(error).__name__}: {' '.join(' '.join(map(str, causes)).split()):.800}"
            if copy is None or isinstance(error, errors.RevisionNotFoundError):
                message = f"{source}: not a local path, and the hub request failed: {reason}"
                responses = (getattr(cause, "response", None) for cause in causes)
                is_denied = any(getattr(each, "status_code", 0) in (401, 403) for each in responses)
                raise LoadError(message + _ACCESS_HINT * is_denied + copy_error) from error
            if not isinstance(error, errors.OfflineModeIsEnabled):
                log.warning("%s: using the cached copy, as the hub failed: %s", source, reason)
            return copy


class _HubModel:
    def __init__(self, source: str, select_files: FileSelector) -> None:
        path, _, revision = source.partition("@")
        segments = path.rstrip("/").split("/")
        self._repository, self._subfolder = "/".join(segments[:2]), "/".join(segments[2:])
        self._prefix = self._subfolder and f"{self._subfolder}/"
        self._revision, self._select_files = revision or None, select_files

    def find_cached_copy(self) -> Snapshot:
        """Raises if there is no copy, or if the copy is known to lack a required file."""
        root = self._download_files(REQUIRED_PATTERNS, self._revision, local_files_only=True)
        names = self._select_names(file.relative_to(root).as_posix() for file in _walk_files(root))
        return Snapshot(self._repository, self._subfolder, root, names)

    def update_copy(self, copy: Snapshot | None) -> Snapshot:
        from huggingface_hub import model_info

        # `snapshot_download` has no timeout for a hub that accepts and never responds.
        timeout = _CACHED_TIMEOUT_SECONDS if copy else _UNCACHED_TIMEOUT_SECONDS
        info = model_info(self._repository, revision=self._revision, timeout=timeout)
        names = self._select_names(listing := [file.rfilename for file in info.siblings or ()])
        if copy and (copy.root.name, copy.names) == (info.sha, names):
            return copy._replace(listing=listing)
        # The commit goes first: a download by name moves the cached ref before the files arrive.
        for revision in (info.sha, self._revision):
            root = self._download_files(map(glob.escape, names), revision)
        return Snapshot(self._repository, self._subfolder, root, names, listing)

    def _select_names(self, paths: Iterable[str]) -> list[str]:
        names = (path.removeprefix(self._prefix) for path in paths if path.startswith(self._prefix))
        return self._select_files(sorted(names))

    def _download_files(self, globs: Iterable[str], revision: str | None, **options: Any) -> Path:
        from huggingface_hub import snapshot_download

        options["allow_patterns"] = [glob.escape(self._prefix) + pattern for pattern in globs]
        return Path(snapshot_download(self._repository, revision=revision, **options))


def _walk_files(directory: Path) -> Iterator[Path]:
    """Omits symlinks whose blob was deleted. Unlike `Path.rglob`, raises if access is denied."""
    for entry in directory.iterdir():
        with suppress(FileNotFoundError):
            yield from _walk_files(entry) if stat.S_ISDIR(entry.stat().st_mode) else [entry]
