"""The registry of tokenizer file formats. A new format is a module with a `FORMAT`, listed here."""

import re
from codecs import BOM_UTF8
from collections.abc import Collection
from fnmatch import fnmatchcase
from pathlib import Path

from tokenport.errors import LoadError
from tokenport.loading.formats import gguf, sentencepiece, tiktoken, tokenizer_json, vocab_files
from tokenport.loading.formats.base import HEAD_BYTES, FileFormat

# In order of preference, for a model that has several.
FORMATS = (
    *(tokenizer_json.FORMAT, tiktoken.FORMAT, sentencepiece.FORMAT),
    *(vocab_files.BPE_FORMAT, vocab_files.WORDPIECE_FORMAT, gguf.FORMAT),
)


def select_files(names: Collection[str]) -> list[str]:
    """The files of the preferred format among `names`, with the vocabulary first; [] if none."""
    file_sets = [file_set for entry in FORMATS for file_set in entry.file_sets]
    file_sets += [file_set for entry in FORMATS for file_set in entry.fallback_file_sets]
    for pattern, *other_names in map(str.split, file_sets):
        at_depth = (name for name in names if name.count("/") == pattern.count("/"))
        if len(matches := sorted(name for name in at_depth if fnmatchcase(name, pattern))) > 1:
            raise LoadError(f"has several tokenizers; name one of {', '.join(matches)}")
        if matches and all(name in names for name in other_names):
            return matches + other_names
    if weights := sorted(name for name in names if name.endswith(".gguf")):
        raise LoadError(f"has only GGUF files; load a local one by its path, such as {weights[0]}")
    return []


def has_standard_name(path: Path) -> bool:
    """Whether the config files in the directory of `path` can be assumed to belong to it."""
    return path.suffix not in (".gguf", ".tiktoken") and bool(select_files([path.name]))


def has_suffix(name: str) -> bool:
    """Whether `name` ends in a format's file extension, and so is not a hub name."""
    suffixes = (Path(pattern).suffix for entry in FORMATS for pattern in entry.name_patterns)
    return name.endswith(tuple(suffixes))


def detect_format(path: Path) -> FileFormat:
    """Matches the file's head to a signature. If its name implies formats, it must be of those."""
    with path.open("rb") as stream:
        head = stream.read(HEAD_BYTES).removeprefix(BOM_UTF8)
    if head.startswith(b"version https://git-lfs"):
        raise LoadError(f"{path}: a Git LFS pointer, not the file itself; run `git lfs pull`")
    by_glob = [entry for entry in FORMATS if any(map(path.match, entry.name_patterns))]
    by_name = [entry for entry in FORMATS if path.name in entry.name_patterns] or by_glob
    candidates = (entry for entry in (*by_name, *FORMATS) if entry.signature)
    detected = next((entry for entry in candidates if re.match(entry.signature, head)), None)
    if detected and (not by_name or detected in by_name):
        return detected
    if not by_name:
        known = ", ".join(dict.fromkeys(entry.description for entry in FORMATS if entry.signature))
        raise LoadError(f"{path}: unknown format; expected one of: {known}")
    if not detected and by_name[0].is_text:
        return by_name[0]  # Its parser gives a more precise error.
    actual = "truncated or in an unknown format" if head else "empty"
    if detected or head[:2] in (b"\xff\xfe", b"\xfe\xff"):
        actual = detected.description if detected else "UTF-16 text"
    expected = " or ".join(entry.description for entry in by_name)
    raise LoadError(f"{path}: its name is that of {expected}, but it is {actual}")
