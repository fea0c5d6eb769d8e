"""The interface of a file format, and the disk cache of conversions to `tokenizer.json` 1.0."""

import hashlib
import math
from codecs import BOM_UTF8
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import orjson

from tokenport.errors import LoadError, MissingExtraError
from tokenport.loading import classes
from tokenport.loading.config_files import Config, ConfigFiles, get_flag, read_text
from tokenport.loading.conversion.builders import Conversion
from tokenport.loading.special_tokens import parse_configured_tokens
from tokenport.reference.tokenizer import Reference
from tokenport.runtime.cache import get_cache_directory, load_or_build_file

HEAD_BYTES = 512
JSON_SIGNATURE = rb'\s*\{\s*"'
_MAX_FILE_BYTES = 256 << 20
_MIN_ALIGNMENT, _MAX_ALIGNMENT = 8, 1024  # Weights may be padded to a multiple of a power of two.
# The registry imports every format, so a change to any converter invalidates the cache.
_REGISTRY_FILE = str(Path(__file__).with_name("__init__.py"))


class VocabularySettings(NamedTuple):
    """What the config files specify about a vocabulary file."""

    tokenizer_class: str | None
    tokenizer_config: Config
    roles: dict[str, str]  # Such as `{"unk_token": "[UNK]"}`, including the class's defaults.
    vocab_size: int | None  # That of the model's weights.
    may_have_unused_ids: bool  # Up to a quarter of `vocab_size` may lack a token.

    def get_flag(self, name: str, default: Any = False) -> Any:
        return get_flag(self.tokenizer_config, name, default)

    def get_added_tokens(self) -> dict[int, str]:
        entries = self.tokenizer_config.get("added_tokens_decoder") or {}
        return {int(token_id): token["content"] for token_id, token in entries.items()}

    def merge_added_tokens(self, vocabulary: Mapping[str, int]) -> dict[str, int]:
        added_ids = {token: token_id for token_id, token in self.get_added_tokens().items()}
        return added_ids | dict(vocabulary)

    def check_token_count(self, token_count: int, expected_count: int, has_newline: bool) -> None:
        """Detects truncation of a file with one token in each line, which has no end marker."""
        added_ids = [token_id for token_id in self.get_added_tokens() if token_id >= token_count]
        if token_count in (*added_ids, self.tokenizer_config.get("vocab_size")):
            return
        alignment = math.gcd(expected_count, _MAX_ALIGNMENT)
        max_padding = alignment - 1 if has_newline and alignment >= _MIN_ALIGNMENT else 0
        max_missing_count = expected_count // 4 if self.may_have_unused_ids else max_padding
        if expected_count - token_count - len(added_ids) > max_missing_count:
            cause = f"it has {token_count} tokens, but the config files imply {expected_count} ids"
            advice = f"if it is complete, set vocab_size to {token_count} in tokenizer_config.json"
            raise LoadError(f"{cause}, so it is probably truncated; {advice}")


class VocabularyFile(NamedTuple):
    path: Path
    configs: ConfigFiles
    is_from_hub: bool  # The download has verified the file's size.

    def read_bytes(self) -> bytes:
        self._check_size()
        return self.path.read_bytes().removeprefix(BOM_UTF8)

    def read_text(self) -> str:
        self._check_size()
        return read_text(self.path)

    def build_settings(self) -> VocabularySettings:
        tokenizer_config, config, _ = self.configs
        name = classes.get_class_name(self.configs)
        # `transformers` has no class for these types, and relies on a config that they may lack.
        if not name and classes.get_model_type(config) in ("llama", "mistral", "mixtral"):
            name = "LlamaTokenizer"
        defaults = classes.get_class_defaults(self.configs)
        roles = parse_configured_tokens(tokenizer_config, defaults).get_contents()
        size = value if isinstance(value := config.get("vocab_size"), int) else None
        return VocabularySettings(name or None, tokenizer_config, roles, size, self.is_from_hub)

    def _check_size(self) -> None:
        if (size := self.path.stat().st_size) > _MAX_FILE_BYTES:
            limit = f"the limit of {_MAX_FILE_BYTES >> 20} MiB"
            raise LoadError(f"{self.path}: has {size >> 20} MiB, over {limit}")


class LoadedPipeline(NamedTuple):
    """A pipeline, and its file's other metadata as keys of the two config files."""

    reference: Reference
    tokenizer_config: Config
    config: Config


class FileFormat(NamedTuple):
    description: str  # For error messages, such as "a GGUF file".
    read: Callable[[VocabularyFile], LoadedPipeline]
    signature: bytes  # A regular expression for the first `HEAD_BYTES` of a file. Empty if none.
    name_patterns: tuple[str, ...]  # Globs that imply this format. An exact name takes precedence.
    # What to look for in a model's directory: a glob, and other required files after spaces.
    file_sets: tuple[str, ...] = ()
    fallback_file_sets: tuple[str, ...] = ()  # Tried after the `file_sets` of all formats.
    is_text: bool = False  # Whether `read` also gets a file whose content matches no signature.


def convert_cached[*Arguments](
    source: Path | str, convert: Callable[[*Arguments], Conversion], *arguments: *Arguments
) -> LoadedPipeline:
    """Calls `convert(*arguments)`, unless its result for these arguments is cached on disk."""

    def build_entry() -> tuple[bytes, Config, Config]:
        with wrap_errors(source):
            pipeline, tokenizer_config, config = convert(*arguments)
            return orjson.dumps(pipeline), tokenizer_config, config

    key = hashlib.sha256(f"{convert.__module__}.{convert.__name__}".encode())
    for value in arguments:
        data = value if isinstance(value, bytes) else str(value).encode()
        key.update(hashlib.sha256(data).digest())
    file = get_cache_directory("formats", _REGISTRY_FILE) / key.hexdigest()[:32]
    content, tokenizer_config, config = load_or_build_file(file, build_entry)
    return LoadedPipeline(Reference(content, str(source)), tokenizer_config, config)


@contextmanager
def wrap_errors(source: Path | str) -> Iterator[None]:
    """Prefixes errors with `source`. A malformed field raises a built-in error at its first use."""
    try:
        yield
    except MissingExtraError:
        raise
    except LoadError as error:
        message = str(error).removeprefix(f"{source}: ").removeprefix(f"{Path(source).name}: ")
        raise LoadError(f"{source}: {message}") from error
    except KeyError as error:
        raise LoadError(f"{source}: {str(error)[:80]} is missing") from error
    except (AttributeError, IndexError, RecursionError, TypeError, ValueError) as error:
        raise LoadError(f"{source}: a field is malformed: {str(error)[:200]}") from error
