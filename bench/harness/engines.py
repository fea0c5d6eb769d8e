"""Each library behind one interface, through the fastest public call that does the job.

`UnsupportedJobError` is raised by a constructor for a model that its library cannot load, and by
`build_encoder` for options that it lacks. Imports are deferred, as no environment has them all.
"""

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

Options = dict[str, Any]
Tensors = dict[str, np.ndarray]
Encoder = Callable[..., Any]


class UnsupportedJobError(Exception):
    """This library cannot do this job."""


class Engine:
    is_parallel = False
    """The value for a batch call's `parallel` parameter, in libraries that have one."""

    def build_encoder(self, options: Options, has_pairs: bool) -> Encoder:
        """A function of `texts` and `text_pairs`, which returns the library's own result type."""
        raise NotImplementedError

    def to_rows(self, result: Any) -> Sequence[Any]:
        """The ids of each text of an unpadded result."""
        tensors = self.to_tensors(result, {})
        bounds = itertools.pairwise(tensors["row_offsets"].tolist())
        return [tensors["input_ids"][start:end] for start, end in bounds]

    def to_tensors(self, result: Any, options: Options) -> Tensors:
        """A result as the arrays of Tokenport's binary response."""
        return _concatenate_rows(self.to_rows(result))

    def decode(self, ids: list[list[int]]) -> list[str]:
        return self.library.decode_batch(ids, skip_special_tokens=True)


class Tokenport(Engine):
    def __init__(self, directory: Path) -> None:
        from tokenport import Tokenizer

        self.library = Tokenizer.load(str(directory), device="cpu")
        self.library.warm_up()

    def build_encoder(self, options: Options, has_pairs: bool) -> Encoder:
        return functools.partial(self.library.encode, **options)

    def to_tensors(self, result: Any, options: Options) -> Tensors:
        return dict(result)

    def decode(self, ids: list[list[int]]) -> list[str]:
        return self.library.decode(ids)


class Reference(Engine):
    """tokenizers 0.23, the only peer with offsets and windows."""

    def __init__(self, directory: Path) -> None:
        from tokenizers import Tokenizer

        self.library = Tokenizer.from_file(str(directory / "tokenizer.json"))

    def build_encoder(self, options: Options, has_pairs: bool) -> Encoder:
        self.library.no_padding()
        self.library.no_truncation()
        if "max_length" in options:
            self.library.enable_truncation(options["max_length"], stride=options.get("stride", 0))
        if options.get("padding"):
            self.library.enable_padding(pad_id=options["pad_token_id"])
        offsets = options.get("return_offsets_mapping")
        encode = self.library.encode_batch if offsets else self.library.encode_batch_fast
        return _wrap_for_pairs(encode, add_special_tokens=options.get("add_special_tokens", True))

    def to_rows(self, result: Any) -> Sequence[Any]:
        return [encoding.ids for encoding in result]

    def to_tensors(self, result: Any, options: Options) -> Tensors:
        tensors = {}
        if options.get("return_overflowing_tokens"):
            windows = [[first, *first.overflowing] for first in result]
            counts = list(map(len, windows))
            tensors["overflow_to_sample_mapping"] = np.repeat(np.arange(len(counts)), counts)
            result = list(itertools.chain.from_iterable(windows))
        join = np.array if options.get("padding") else np.concatenate
        if not options.get("padding"):
            tensors["row_offsets"] = _compute_row_offsets(result)
        for name, attribute in _get_tensor_fields(options).items():
            tensors[name] = join([np.array(getattr(row, attribute), np.int32) for row in result])
        return tensors


class Tokenizers1(Engine):
    def __init__(self, directory: Path) -> None:
        from tokenizers import Tokenizer

        with _translate_load_errors():
            self.library = Tokenizer.from_file(directory / "tokenizer.json").compile()

    def build_encoder(self, options: Options, has_pairs: bool) -> Encoder:
        from tokenizers import Padding, Truncation

        _reject_features(options.get("return_offsets_mapping"))
        return _wrap_for_pairs(
            self.library.encode_batch,
            add_special_tokens=options.get("add_special_tokens", True),
            padding=Padding(pad_id=options["pad_token_id"]) if options.get("padding") else None,
            truncation=Truncation(options["max_length"]) if "max_length" in options else None,
        )

    def to_rows(self, result: Any) -> Sequence[Any]:
        return [np.from_dlpack(encoding.ids_dlpack) for encoding in result]

    def to_tensors(self, result: Any, options: Options) -> Tensors:
        if not options.get("padding"):
            return super().to_tensors(result, options)
        return {
            name: np.array([np.from_dlpack(getattr(row, f"{attribute}_dlpack")) for row in result])
            for name, attribute in _get_tensor_fields(options).items()
        }

    def decode(self, ids: list[list[int]]) -> list[str]:
        return [self.library.decode(row) for row in ids]


class Fastokens(Engine):
    def __init__(self, directory: Path) -> None:
        from fastokens._native import Tokenizer

        with _translate_load_errors():
            self.library = Tokenizer.from_file(str(directory / "tokenizer.json"))

    def build_encoder(self, options: Options, has_pairs: bool) -> Encoder:
        _reject_features(has_pairs, options.get("padding"), options.get("return_offsets_mapping"))
        special = options.get("add_special_tokens", True)
        return lambda texts: self.library.encode_batch_flat(texts, special)

    def to_tensors(self, result: Any, options: Options) -> Tensors:
        return {
            "input_ids": np.frombuffer(result[0], np.int32),
            "row_offsets": np.frombuffer(result[1], np.int64),
        }


class Snaptokens(Fastokens):
    def __init__(self, directory: Path) -> None:
        from snaptokens import Tokenizer

        with _translate_load_errors():
            self.library = Tokenizer.from_file(str(directory / "tokenizer.json"))


class Gigatoken(Engine):
    def __init__(self, directory: Path) -> None:
        from gigatoken import Tokenizer

        with _translate_load_errors():
            self.library = Tokenizer.from_json((directory / "tokenizer.json").read_bytes()).backend

    def build_encoder(self, options: Options, has_pairs: bool) -> Encoder:
        special = options.get("add_special_tokens", True)
        _reject_features(
            has_pairs, special, options.get("padding"), options.get("return_offsets_mapping")
        )

        # As measured, its batch call is faster only for byte-level BPE on many texts.
        byte_level = type(self.library).__name__ == "BPETokenizer"

        def encode(texts: list[str]) -> Any:
            if not self.is_parallel and (len(texts) < 200 or not byte_level):
                return list(map(self.library.encode, texts))
            return self.library.encode_batch(texts, parallel=self.is_parallel)

        return encode

    def to_rows(self, result: Any) -> Sequence[Any]:
        return result if isinstance(result, list) else super().to_rows(result)

    def to_tensors(self, result: Any, options: Options) -> Tensors:
        if isinstance(result, list):
            return _concatenate_rows(result)
        return {"input_ids": result.layout.content.data, "row_offsets": result.layout.offsets.data}

    def decode(self, ids: list[list[int]]) -> list[str]:
        return [self.library.decode(row).decode(errors="replace") for row in ids]


class Nanotoken(Engine):
    def __init__(self, directory: Path) -> None:
        from nanotoken import Tokenizer

        with _translate_load_errors():
            self.library = Tokenizer(str(directory / "tokenizer.json")).backend

    def build_encoder(self, options: Options, has_pairs: bool) -> Encoder:
        _reject_features(has_pairs, options.get("return_offsets_mapping"))
        encode = functools.partial(
            self.library.encode_batch_padded if "padding" in options else self.library.encode_batch,
            add_special_tokens=options.get("add_special_tokens", True),
            max_length=options.get("max_length"),
            parallel=self.is_parallel,
        )
        if "padding" in options:
            encode = functools.partial(
                encode, truncation=True, padding="longest", return_token_type_ids=False
            )
        return lambda texts: encode(texts)

    def to_tensors(self, result: Any, options: Options) -> Tensors:
        if options.get("padding"):
            return result
        return {"input_ids": result[0], "row_offsets": result[1]}


TOKENPORT = "Tokenport"
REFERENCE = "reference"
PEERS = {
    "tokenizers 1": Tokenizers1,
    "fastokens": Fastokens,
    "snaptokens": Snaptokens,
    "gigatoken": Gigatoken,
    "nanotoken": Nanotoken,
}
ENGINES: dict[str, Callable[[Path], Engine]] = {TOKENPORT: Tokenport, REFERENCE: Reference, **PEERS}


@contextlib.contextmanager
def _translate_load_errors() -> Iterator[None]:
    try:
        yield
    except (ValueError, RuntimeError) as error:
        raise UnsupportedJobError from error


def _reject_features(*features: object) -> None:
    if any(features):
        raise UnsupportedJobError


def _wrap_for_pairs(encode: Encoder, **settings: Any) -> Encoder:
    def call(texts: list[str], text_pairs: list[str] | None = None) -> Any:
        return encode(
            list(zip(texts, text_pairs, strict=True)) if text_pairs else texts, **settings
        )

    return call


def _get_tensor_fields(options: Options) -> dict[str, str]:
    """The per-token tensors that `options` request, and their names on an `Encoding`."""
    fields = {"input_ids": "ids"}
    if options.get("return_attention_mask", True):
        fields["attention_mask"] = "attention_mask"
    if options.get("return_token_type_ids"):
        fields["token_type_ids"] = "type_ids"
    if options.get("return_offsets_mapping"):
        fields["offset_mapping"] = "offsets"
    return fields


def _compute_row_offsets(rows: Sequence[Any]) -> np.ndarray:
    return np.cumsum([0, *map(len, rows)])


def _concatenate_rows(rows: Sequence[Any]) -> Tensors:
    return {"input_ids": np.concatenate(rows), "row_offsets": _compute_row_offsets(rows)}
