"""Generated GGUF files, through the kernels, against llama.cpp.

TOKENPORT_TEST_PEERS names a Python that has `llama-cpp-python` 0.3.38 (llama.cpp 1.0).
"""

import json
import os
import random
import re
import sys
import unicodedata
from functools import cache

import pytest
import tokenizers
from sentencepiece.sentencepiece_model_pb2 import ModelProto

from bench.harness import format_libraries
from tests.support import vocabularies
from tests.support.generators import generate_text
from tests.support.vocabularies import encode_with_kernels, train_sentencepiece, write_gguf
from tokenport.loading.formats.gguf.pre_tokenizers import CHARACTER_LEVEL, PRE_TOKENIZERS

FRAGMENTS = [
    *("हिन्दी", "ที่นี่", "e\u0301", "É", "camelCase", "İ", "'ſ", "'LL", "1234567", "12", "_", "/"),
    *("[\u200c", "<\u200c", "\u200d", "\n", "\n\n", "  ", "▁", "~", "漢字", "かな", "qzq"),
    *("<a>", "<think>", "<mask>", "</s>", "<|eot|>", "<|ifm|im_end|>", "<|user|>"),
    "<|plamo:fim_prefix|>",
]
NORMAL, UNKNOWN, CONTROL, USER_DEFINED, BYTE = 1, 2, 3, 4, 6
EXTRA_TOKEN_TYPES = {
    "<unk>": UNKNOWN,
    **dict.fromkeys(("<a>", "<z>", "<mask>"), CONTROL),
    "<think>": USER_DEFINED,
    # No merge makes these. llama.cpp treats some as control tokens.
    **dict.fromkeys(("qzq", "</s>", "<|eot|>", "<|ifm|im_end|>", "<|user|>"), NORMAL),
    "<|plamo:fim_prefix|>": NORMAL,
}


@cache
def get_texts():
    """Without characters after Unicode 3.2, since the two libraries have different versions."""
    rng = random.Random(0)
    texts = [
        *vocabularies.make_sample_texts(),
        *(generate_text(rng, FRAGMENTS) for _ in range(500)),
    ]
    get_category = unicodedata.ucd_3_2_0.category
    texts = ["".join(char for char in text if get_category(char) != "Cn") for text in texts]
    # A documented difference: llama.cpp strips only ASCII whitespace beside a token.
    return [text for text in texts if not re.search(r"[^\S\0-\x7f]\s*<mask>", text)]


@cache
def train_bpe(is_byte_level):
    """Its merges cross words and come from the test's texts, so a wrong split changes the ids."""
    tokenizer, alphabet = tokenizers.Tokenizer(tokenizers.models.BPE()), []
    if is_byte_level:
        tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(False, use_regex=False)
        alphabet = tokenizer.pre_tokenizer.alphabet()
    else:
        tokenizer.normalizer = tokenizers.normalizers.Replace(" ", "▁")
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=6000, initial_alphabet=alphabet, max_token_length=8, show_progress=False
    )
    # llama.cpp reads tokens as C strings, so none may contain NUL.
    tokenizer.train_from_iterator([re.sub("qzq|\0", "", text) for text in get_texts()], trainer)
    model = json.loads(tokenizer.to_str())["model"]
    return list(model["vocab"]), [" ".join(pair) for pair in model["merges"]]


def write_bpe_gguf(file, pre, extra_tokens=(), **values):
    tokens, merges = train_bpe(pre not in (*CHARACTER_LEVEL, "soprano"))
    byte_tokens = [f"<0x{byte:02X}>" for byte in range(256) if pre in CHARACTER_LEVEL]
    tokens = [*tokens, " "] if pre == "soprano" else tokens
    token_types = EXTRA_TOKEN_TYPES | dict.fromkeys(byte_tokens, BYTE)
    token_types |= {token: NORMAL for token in (*tokens, *extra_tokens) if token not in token_types}
    return write_gguf(
        file,
        model="gpt2",
        pre=pre,
        tokens=list(token_types),
        token_type=list(token_types.values()),
        merges=merges,
        **{"unknown_token_id": 0, "bos_token_id": 1, "eos_token_id": 2} | values,
    )


def assert_ids_equal_llama_cpp(file, texts):
    python = os.environ.get("TOKENPORT_TEST_PEERS", sys.executable)
    expected = format_libraries.run_library(
        python, "llama.cpp", file, [texts], add_special_tokens=True
    )
    if expected is None:
        pytest.skip("llama-cpp-python is not installed")
    rows = encode_with_kernels(file, texts, add_special_tokens=True)
    compared = zip(texts, rows, expected.rows, strict=True)
    assert sorted((text for text, row, other in compared if row != other), key=len) == []


@pytest.mark.parametrize("pre", PRE_TOKENIZERS)
def test_each_pre_tokenizer(tmp_path, pre):
    assert_ids_equal_llama_cpp(write_bpe_gguf(tmp_path / "m.gguf", pre), get_texts())


@pytest.mark.parametrize("pre", ["gemma4", "domyn-small", "mmbert"])
@pytest.mark.parametrize("scheme", ["first", "never"])
def test_prepend_scheme(tmp_path, pre, scheme):
    values = {"tokenizer.ggml.metaspace.prepend_scheme": scheme}
    assert_ids_equal_llama_cpp(write_bpe_gguf(tmp_path / "m.gguf", pre, **values), get_texts())


@pytest.mark.parametrize("token", ["<|tool_response>", '<rfl:parameter name="'])
def test_vocabulary_in_which_the_html_end_tag_is_text(tmp_path, token):
    assert_ids_equal_llama_cpp(write_bpe_gguf(tmp_path / "m.gguf", "qwen2", [token]), ["a</s>b"])


@pytest.mark.parametrize("nfc", [True, False])
def test_unigram_nfc(tmp_path, nfc):
    content = train_sentencepiece("unigram", normalization_rule_name="identity")
    pieces = ModelProto.FromString(content).pieces
    file = write_gguf(
        tmp_path / "m.gguf",
        model="t5",
        tokens=[piece.piece for piece in pieces],
        scores=[piece.score for piece in pieces],
        token_type=[piece.type for piece in pieces],
        **{"unknown_token_id": 0, "eos_token_id": 2, "tokenizer.ggml.normalizer.nfc": nfc},
    )
    assert_ids_equal_llama_cpp(file, ["cafe\u0301 café", "\u1112\u1161\u11ab 한", "\u212b"])
