"""Small tokenizer files in each format, written by the format's library where one exists."""

import base64
import io
import json
import random
from functools import cache
from pathlib import Path

import tokenizers

from tests.support.data import load_tricky_texts
from tests.support.generators import generate_text
from tokenport import Tokenizer
from tokenport.compiler.models.byte_level import decode_token_bytes
from tokenport.loading.model import load_model


@cache
def make_sample_texts():
    rng = random.Random(0)
    return [text[:200] for text in load_tricky_texts()] + [
        generate_text(rng)[:200] for _ in range(100)
    ]


def _make_training_texts():
    texts_without_markup = [
        text for text in make_sample_texts() if "<" not in text and "[" not in text
    ]
    return [*texts_without_markup, *(random.Random.__doc__ + json.__doc__).splitlines()]


def write_files(directory, files):
    """Each value is bytes, text, or an object for JSON."""
    directory.mkdir(exist_ok=True)
    for name, content in files.items():
        text = content if isinstance(content, str | bytes) else json.dumps(content)
        (directory / name).write_bytes(text.encode() if isinstance(text, str) else text)
    return directory


def load_reference(source):
    """The converted pipeline, to compare with its format's library without compiling kernels."""
    model = load_model(source)
    model.reference.tokenizer.encode_special_tokens = model.info.split_special_tokens
    return model.reference.tokenizer


def encode_with_reference(source, texts, add_special_tokens=False):
    rows = load_reference(source).encode_batch(texts, add_special_tokens=add_special_tokens)
    return [row.ids for row in rows]


def encode_with_kernels(source, texts, **options):
    tokenizer = source if isinstance(source, Tokenizer) else Tokenizer.load(source, device="cpu")
    assert tokenizer.fallback_reason is None
    batch = tokenizer.encode(texts, **{"add_special_tokens": False} | options)
    return [row.tolist() for row in batch.rows("input_ids")]


@cache
def train_byte_bpe(size=1200):
    """A vocabulary and its merges. They cross words, so a wrong split changes the ids."""
    trained = tokenizers.Tokenizer(tokenizers.models.BPE())
    trained.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(False, use_regex=False)
    alphabet = trained.pre_tokenizer.alphabet()
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=size, initial_alphabet=alphabet, max_token_length=6, show_progress=False
    )
    trained.train_from_iterator(_make_training_texts(), trainer)
    model = json.loads(trained.to_str())["model"]
    return model["vocab"], [" ".join(pair) for pair in model["merges"]]


@cache
def make_ranks():
    """With the bytes first, and one token that no merge makes."""
    longer = [decode_token_bytes(token) for token in train_byte_bpe()[0] if len(token) > 1]
    tokens = [*(bytes([byte]) for byte in range(256)), *longer, b" qzqxq"]
    return {token: rank for rank, token in enumerate(tokens)}


def make_tiktoken_file():
    return b"".join(b"%s %d\n" % (base64.b64encode(token), n) for token, n in make_ranks().items())


def make_tekken_file(pattern, version="v3", **fields):
    vocab = [
        {"rank": rank, "token_bytes": base64.b64encode(token).decode(), "token_str": None}
        for token, rank in make_ranks().items()
    ]
    config = {
        "pattern": pattern,
        "num_vocab_tokens": len(vocab),
        "default_vocab_size": len(vocab),  # So the last 30 ranks are not used.
        "default_num_special_tokens": 30,
        "version": version,
    }
    return {"config": config, "vocab": vocab, **fields}


@cache
def train_sentencepiece(model_type, **options):
    from sentencepiece import SentencePieceTrainer

    output = io.BytesIO()
    SentencePieceTrainer.train(
        sentence_iterator=iter(_make_training_texts()),
        model_writer=output,
        model_type=model_type,
        vocab_size=900,
        hard_vocab_limit=False,
        character_coverage=0.98,
        num_threads=1,
        minloglevel=2,
        **options,
    )
    return output.getvalue()


def write_gguf(file, architecture="llama", **values):
    """A name without a dot is one of `tokenizer.ggml`."""
    from gguf import GGUFValueType, GGUFWriter

    writer = GGUFWriter(file, architecture)
    for name, value in values.items():
        key = name if "." in name else f"tokenizer.ggml.{name}"
        if type(value) is int:
            writer.add_uint32(key, value)
        elif isinstance(value, bytes):
            writer.add_array(key, value)
        elif value is not None:
            writer.add_key_value(key, value, GGUFValueType.get_type(value))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return file


def write_bpe_gguf(file, size=1200, **values):
    """It ends with the control tokens `<a>` and `<z>`, a user-defined `<think>`, and padding."""
    vocabulary, merges = train_byte_bpe(size)
    token_count = len(vocabulary)
    defaults = {
        "model": "gpt2",
        "pre": "qwen2",
        "tokens": [*vocabulary, "<a>", "<z>", "<think>", f"[PAD{token_count + 3}]"],
        "token_type": [1] * token_count + [3, 3, 4, 5],
        "merges": merges,
        "bos_token_id": token_count,
        "eos_token_id": token_count + 1,
    }
    return write_gguf(file, **defaults | values)


def read_llama_cpp_vectors(file):
    """The texts that llama.cpp tests a vocabulary with, and their ids."""
    texts = Path(f"{file}.inp").read_bytes().decode().split("\n__ggml_vocab_test__\n")
    lines = Path(f"{file}.out").read_text().splitlines()
    return texts[: len(lines)], [list(map(int, line.split())) for line in lines]
