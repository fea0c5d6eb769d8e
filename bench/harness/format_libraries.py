"""Encodes with one format's library, in a process that may belong to another environment."""

import base64
import pickle
import sys
import time
from collections.abc import Callable
from pathlib import Path
from subprocess import PIPE
from typing import Any, NamedTuple

from bench.harness import processes

Encoder = Callable[[list[str]], Any]


class LibraryResult(NamedTuple):
    load_seconds: float
    batch_seconds: list[float]
    rows: list[list[int]]


def run_library(
    python: str, library: str, source: Path, batches: list[list[str]], **arguments: Any
) -> LibraryResult | None:
    """None if the interpreter `python` lacks `library`."""
    child = processes.start_process([python, "-m", __spec__.name], stdin=PIPE, stdout=PIPE)
    output = child.communicate(pickle.dumps((library, str(source), batches, arguments)))[0]
    if child.returncode:
        raise SystemExit(f"{library} failed on {source}")
    return LibraryResult(*pickle.loads(output)) if output else None


def _load_tokenport(source: str, split_special_tokens: bool = False) -> Encoder:
    from tokenport import Tokenizer

    tokenizer = Tokenizer.load(source, device="cpu")
    if tokenizer.fallback_reason:
        raise SystemExit(f"{source} does not run in kernels: {tokenizer.fallback_reason}")
    options = {"add_special_tokens": False, "split_special_tokens": split_special_tokens}
    return lambda texts: tokenizer.encode(texts, **options)


def _load_tiktoken(source: str, pattern: str) -> Encoder:
    import tiktoken

    lines = map(bytes.split, Path(source).read_bytes().splitlines())
    ranks = {base64.b64decode(token): int(rank) for token, rank in lines}
    encoding = tiktoken.Encoding("", pat_str=pattern, mergeable_ranks=ranks, special_tokens={})
    return lambda texts: list(map(encoding.encode_ordinary, texts))


def _load_mistral_common(source: str) -> Encoder:
    from mistral_common.tokens.tokenizers.tekken import Tekkenizer

    tokenizer = Tekkenizer.from_file(source)
    return lambda texts: [tokenizer.encode(text, bos=False, eos=False) for text in texts]


def _load_sentencepiece(source: str) -> Encoder:
    from sentencepiece import SentencePieceProcessor

    return SentencePieceProcessor(source, num_threads=1).encode


def _load_transformers(source: str) -> Encoder:
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(source)
    options = dict.fromkeys(("return_attention_mask", "return_token_type_ids", "verbose"), False)
    return lambda texts: tokenizer(texts, add_special_tokens=False, **options)["input_ids"]


def _load_tokenizers(source: str) -> Encoder:
    import tokenizers

    if tokenizers.__version__.startswith("0."):
        raise ModuleNotFoundError
    tokenizer = tokenizers.Tokenizer.from_file(Path(source) / "tokenizer.json").compile()
    return lambda texts: tokenizer.encode_batch(texts, add_special_tokens=False)


def _load_llama_cpp(source: str, add_special_tokens: bool = False) -> Encoder:
    from llama_cpp import Llama

    model = Llama(source, vocab_only=True, verbose=False)
    return lambda texts: [
        model.tokenize(t.encode(), add_special_tokens, special=True) for t in texts
    ]


LIBRARIES: dict[str, Callable[..., Encoder]] = {
    "tokenport": _load_tokenport,
    "tiktoken": _load_tiktoken,
    "mistral-common": _load_mistral_common,
    "sentencepiece": _load_sentencepiece,
    "transformers": _load_transformers,
    "tokenizers 1.x": _load_tokenizers,
    "llama.cpp": _load_llama_cpp,
}


def _to_id_lists(result: Any) -> list[list[int]]:
    if isinstance(result, dict):
        return [row.tolist() for row in result.rows("input_ids")]
    return [list(getattr(row, "ids", row)) for row in result]


def main() -> None:
    library, source, batches, arguments = pickle.load(sys.stdin.buffer)
    if library == "tokenport":  # Its load is timed, and its import is the same for every format.
        __import__("tokenport.tokenizer")
    start = time.perf_counter()
    try:
        encode = LIBRARIES[library](source, **arguments)
    except ModuleNotFoundError:
        return
    load_seconds, seconds, rows = time.perf_counter() - start, [], []
    for batch in batches:
        start = time.perf_counter()
        result = encode(batch)
        seconds.append(time.perf_counter() - start)
        rows += _to_id_lists(result)
    pickle.dump((load_seconds, seconds, rows), sys.stdout.buffer)


if __name__ == "__main__":
    main()
