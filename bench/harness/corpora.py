"""The text to time: four corpora from a directory, or built-in ones from the standard library."""

import functools
import itertools
import json
import random
import re
import sysconfig
from collections.abc import Iterable, Iterator
from pathlib import Path

NAMES = ("prose", "code", "multilingual", "queries")

# First code point, letter count, and word separator.
_SCRIPTS = (
    (0x00E0, 23, " "),  # accented Latin
    (0x03B1, 24, " "),  # Greek
    (0x0430, 32, " "),  # Cyrillic
    (0x0627, 20, " "),  # Arabic
    (0x0915, 37, " "),  # Devanagari
    (0x0E01, 46, ""),  # Thai
    (0x3041, 83, ""),  # Hiragana
    (0x4E00, 2000, ""),  # Han
)

# Docstrings and comments. They become the prose and the queries, so no two corpora share text.
_COMMENTS = re.compile(r'"""(.*?)"""|# ([^\n]*)', re.DOTALL)


@functools.cache
def load_corpus(name: str, directory: Path | None = None) -> list[str]:
    """The texts of `directory/NAME.jsonl`, one `{"text": ...}` per line, or the built-in corpus."""
    if directory is not None:
        with (directory / f"{name}.jsonl").open(encoding="utf-8-sig") as lines:
            return [json.loads(line)["text"] for line in lines if line.strip()]
    generate = {
        "prose": _generate_prose,
        "code": _generate_code,
        "multilingual": _generate_multilingual,
        "queries": _generate_queries,
    }[name]
    texts = list(dict.fromkeys(generate()))
    random.Random(0).shuffle(texts)
    return texts


def count_bytes(texts: Iterable[str]) -> int:
    """Bytes of UTF-8."""
    return sum(len(text.encode()) for text in texts)


def split_batches(texts: Iterable[str], byte_count: int) -> Iterator[list[str]]:
    """Batches of whole texts, each just reaching `byte_count`. A short remainder is dropped."""
    batch: list[str] = []
    batch_bytes = 0
    for text in texts:
        batch.append(text)
        batch_bytes += len(text.encode())
        if batch_bytes >= byte_count:
            yield batch
            batch, batch_bytes = [], 0


def fill_batch(texts: list[str], byte_count: int) -> list[str]:
    """One batch of `byte_count` bytes, which repeats `texts` if necessary."""
    return next(split_batches(itertools.cycle(texts), byte_count))


@functools.cache
def _read_sources() -> list[str]:
    root = Path(sysconfig.get_path("stdlib"))
    excluded = {"site-packages", "test", "tests", "encodings"}
    files = [
        f for f in sorted(root.rglob("*.py")) if excluded.isdisjoint(f.relative_to(root).parts)
    ]
    return [file.read_text(encoding="utf-8") for file in files]


def _generate_code() -> list[str]:
    return [_COMMENTS.sub("", source) for source in _read_sources()]


def _extract_comment_text(sources: list[str], byte_count: int) -> Iterator[str]:
    for source in sources:
        words = " ".join(itertools.chain.from_iterable(_COMMENTS.findall(source))).split()
        yield from map(" ".join, split_batches(words, byte_count))


def _generate_prose() -> Iterator[str]:
    return _extract_comment_text(
        [source for index, source in enumerate(_read_sources()) if index % 4], 1700
    )


def _generate_queries() -> Iterator[str]:
    return _extract_comment_text(_read_sources()[::4], 45)


def _generate_multilingual() -> Iterator[str]:
    """Random words in eight scripts, in a Zipf distribution. Slower to encode than real text."""
    rng = random.Random(0)
    weights = list(itertools.accumulate(1 / rank for rank in range(1, 20_001)))
    for first, letter_count, space in _SCRIPTS:
        alphabet = [chr(first + letter) for letter in range(letter_count)]
        words = ["".join(rng.choices(alphabet, k=rng.randint(2, 7))) for _ in weights]
        for _ in range(200):
            clauses = (space.join(rng.choices(words, cum_weights=weights, k=8)) for _ in range(25))
            yield ", ".join(clauses) + "."
