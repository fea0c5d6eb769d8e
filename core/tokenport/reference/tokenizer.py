"""One `tokenizer.json`, as the reference library reads it.

That library's tokenizer takes up to a second and 300 MiB, and encoding does not need it. So the
metadata that other modules use is cached on disk, and the tokenizer is built only on demand. The
file's content is cached too, and is memory-mapped, so it is not resident until it is read.
"""

import hashlib
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import orjson
import tokenizers

from tokenport.errors import LoadError
from tokenport.jit import I64, U8
from tokenport.reference.components import VERSION, convert_errors
from tokenport.runtime.cache import get_cache_directory, load_or_build_file
from tokenport.runtime.forks import lazy_property
from tokenport.runtime.heap import trim_heap

# Ends the content of a Unigram model that was built in memory, whose scores must be parsed exactly.
# The reference parses a file's scores up to one bit off, which can change the best segmentation.
EXACT_SCORES_SUFFIX = b',"exact_scores":true}}'
# These bytes never occur in UTF-8. `_NO_TOKEN` is the string of an id that has no token.
_SEPARATOR, _NO_TOKEN = b"\xff", b"\xfe"


class AddedToken(NamedTuple):
    id: int
    content: str
    single_word: bool
    lstrip: bool
    rstrip: bool
    normalized: bool
    special: bool


class _ReferenceMetadata(NamedTuple):
    vocab_size: int
    added_tokens: tuple[AddedToken, ...]
    pipeline_config: dict[str, Any]
    content: U8
    token_strings: U8  # Each id's token in UTF-8, in id order, with `_SEPARATOR` on both sides.
    separator_positions: I64
    canonical_digest: str  # Is independent of the file's formatting.


class Reference:
    """Pickles as its content, and needs no file once it is constructed."""

    def __init__(self, content: bytes, origin: str = "tokenizer.json") -> None:
        """`origin` is the name of `content` in a `LoadError`."""
        self._origin, self.digest = origin, hashlib.sha256(content).hexdigest()
        file = self._get_cache_file("metadata", __file__)
        metadata = load_or_build_file(file, lambda: self._build_metadata(content))
        self.vocab_size, self.added_tokens = metadata.vocab_size, metadata.added_tokens
        self.special_token_ids = {t.content: t.id for t in self.added_tokens if t.special}
        # The file as the reference serializes it, without `vocab`, `merges` and `added_tokens`.
        self.pipeline_config = metadata.pipeline_config
        self.canonical_digest = metadata.canonical_digest
        self._content, self._token_strings = metadata.content, metadata.token_strings.data
        self._separator_positions = metadata.separator_positions.data
        # One more than the highest id. If the ids have gaps, it exceeds `vocab_size`.
        self.id_limit = len(self._separator_positions) - 1

    def __reduce__(self) -> tuple[Any, ...]:
        return Reference, (self.content,)

    @property
    def content(self) -> bytes:
        """Each access copies it."""
        return self._content.tobytes()

    @lazy_property
    def tokenizer(self) -> Any:
        """The `tokenizers.Tokenizer`, without the file's padding and truncation."""
        return _disable_padding_and_truncation(self._parse_content(self.content))

    def release_tokenizer(self) -> None:
        """Frees `tokenizer`, and returns all free heap memory to the operating system."""
        vars(self).pop("tokenizer", None)
        trim_heap()

    def load_or_build[T](self, name: str, source: str, build: Callable[[], T]) -> T:
        """Caches `build()` on disk, keyed by this tokenizer and by the code in the file `source`.

        NumPy arrays in the result are read-only, and shared between processes.
        """
        file = self._get_cache_file(name, source)
        should_release = not file.exists() and "tokenizer" not in vars(self)
        value = load_or_build_file(file, build)
        if should_release:
            self.release_tokenizer()
        return value

    def get_tokens(self, ids: Iterable[int]) -> list[str | None]:
        strings, positions, limit = self._token_strings, self._separator_positions, self.id_limit
        tokens = (
            strings[positions[n] + 1 : positions[n + 1]].tobytes() if 0 <= n < limit else _NO_TOKEN
            for n in ids
        )
        return [None if token == _NO_TOKEN else token.decode() for token in tokens]

    def find_token_id(self, token: str) -> int | None:
        """Scans the entire vocabulary, so it suits only a few lookups."""
        for added_token in self.added_tokens:
            if added_token.content == token:
                return added_token.id
        delimited = _SEPARATOR + token.encode(errors="surrogatepass") + _SEPARATOR
        # Of two ids with the same token, the reference returns the higher.
        position = self._token_strings.tobytes().rfind(delimited)
        return None if position < 0 else int(np.searchsorted(self._separator_positions, position))

    def _get_cache_file(self, name: str, source: str) -> Path:
        return get_cache_directory(name, source, VERSION) / self.digest[:32]

    def _parse_content(self, content: bytes) -> Any:
        prefix = f"{self._origin}: not a valid tokenizer"
        with convert_errors(lambda error: LoadError(f"{prefix}: {' '.join(str(error).split())}")):
            tokenizer = tokenizers.Tokenizer.from_buffer(content)
            if content.endswith(EXACT_SCORES_SUFFIX):
                model = orjson.loads(content)["model"]
                fields = list(map(tuple, model["vocab"])), model["unk_id"], model["byte_fallback"]
                tokenizer.model = tokenizers.models.Unigram(*fields)
            return tokenizer

    def _build_metadata(self, content: bytes) -> _ReferenceMetadata:
        tokenizer = self._parse_content(content)
        config = orjson.loads(canonical := tokenizer.to_str().encode())
        # Initializes the lazy property, which the compiler is about to read.
        vars(self)["tokenizer"] = _disable_padding_and_truncation(tokenizer)
        added_tokens = tuple(AddedToken(**token) for token in config.pop("added_tokens"))
        for key in ("vocab", "merges"):
            config["model"].pop(key, None)
        # A Unigram vocabulary may have one token for two ids, and `get_vocab` lists only one.
        size = tokenizer.get_vocab_size()
        ids = {*range(size), *(vocab_ids := tokenizer.get_vocab().values())}
        # Of two tokens with the same id, the reference serializes a random one.
        is_canonical = len(set(vocab_ids)) == len(vocab_ids)
        digest = hashlib.sha256(canonical if is_canonical else content).hexdigest()
        tokens = {n: token for n in ids if (token := tokenizer.id_to_token(n)) is not None}
        strings = [_NO_TOKEN] * (max(tokens, default=-1) + 1)
        for token_id, token in tokens.items():
            strings[token_id] = token.encode()
        joined = np.frombuffer(_SEPARATOR.join([b"", *strings, b""]), np.uint8)
        positions, data = np.flatnonzero(joined == _SEPARATOR[0]), np.frombuffer(content, np.uint8)
        return _ReferenceMetadata(size, added_tokens, config, data, joined, positions, digest)


def _disable_padding_and_truncation(tokenizer: Any) -> Any:
    tokenizer.no_padding()
    tokenizer.no_truncation()
    return tokenizer
