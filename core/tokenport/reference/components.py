"""Runs single components of a pipeline, each given as its JSON value in `tokenizer.json`."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import orjson
import tokenizers

from tokenport.errors import TokenportError

VERSION: str = tokenizers.__version__
_TWO_WORD_MODEL = {"type": "WordLevel", "vocab": {"a": 0, "b": 1}, "unk_token": "a"}


def build_reference_tokenizer(**components: Any) -> Any:
    """A `tokenizers.Tokenizer`. The default `model` has only the tokens `a` (0) and `b` (1)."""
    return tokenizers.Tokenizer.from_buffer(orjson.dumps({"model": _TWO_WORD_MODEL, **components}))


def flatten_sequence(component: Any) -> list[dict[str, Any]]:
    """The steps of `component`, which may be None or hold nested `Sequence`s."""
    if not component or component["type"] != "Sequence":
        return [component] if component else []
    members = next(value for value in component.values() if isinstance(value, list))
    return [step for member in members for step in flatten_sequence(member)]


def normalize_text(normalizer: Mapping[str, Any], text: str) -> str:
    return str(build_reference_tokenizer(normalizer=normalizer).normalizer.normalize_str(text))


def split_text(pre_tokenizer: Mapping[str, Any], text: str) -> list[tuple[int, int]]:
    """The start and end of each pre-token, in characters."""
    tokenizer = build_reference_tokenizer(pre_tokenizer=pre_tokenizer)
    return [span for _, span in tokenizer.pre_tokenizer.pre_tokenize_str(text)]


@contextmanager
def convert_errors(convert: Callable[[BaseException], TokenportError]) -> Iterator[None]:
    """Raises `convert(error)` for any error, including a Rust panic, which is no `Exception`."""
    try:
        yield
    except (KeyboardInterrupt, SystemExit):
        raise
    except BaseException as error:
        raise convert(error) from None
