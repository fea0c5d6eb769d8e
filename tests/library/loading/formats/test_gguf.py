"""GGUF files, against llama.cpp's test vectors and the models that they were converted from."""

import os
import tracemalloc

import pytest
from sentencepiece import SentencePieceProcessor
from sentencepiece.sentencepiece_model_pb2 import ModelProto

from tests.support.data import get_data_file
from tests.support.vocabularies import (
    encode_with_kernels,
    encode_with_reference,
    load_reference,
    read_llama_cpp_vectors,
    train_byte_bpe,
    train_sentencepiece,
    write_bpe_gguf,
    write_gguf,
)
from tokenport import LoadError, Tokenizer
from tokenport.compiler.models.byte_level import decode_token_bytes
from tokenport.loading.model import load_model

SCHEME_KEY = "tokenizer.ggml.metaspace.prepend_scheme"
TOKEN_COUNT = len(train_byte_bpe()[0])
BOS, EOS, THINK, PADDING_ID = range(TOKEN_COUNT, TOKEN_COUNT + 4)
A, B = (train_byte_bpe()[0][letter] for letter in "ab")


@pytest.mark.parametrize("name", ["bert-bge", "gpt-2", "llama-spm"])
def test_ids_equal_llama_cpp_test_vectors(name):
    file = get_data_file(f"gguf/ggml-vocab-{name}.gguf")
    texts, expected = read_llama_cpp_vectors(file)
    assert encode_with_reference(file, texts) == expected


def test_metadata_sets_tokens_templates_and_max_length(tmp_path):
    metadata = {
        "llama.context_length": 4096,
        "tokenizer.chat_template": "unnamed",
        "tokenizer.chat_template.tool_use": "with tools",
        "tokenizer.chat_templates": ["tool_use"],
    }
    file = write_bpe_gguf(tmp_path / "m.gguf", add_bos_token=True, padding_token_id=A, **metadata)
    tokenizer = Tokenizer.load(file, device="cpu")
    info, text = tokenizer.info, ["a<z><think>b"]
    assert info.special_tokens == {"bos_token": "<a>", "eos_token": "<z>"}
    assert info.chat_templates == {"default": "unnamed", "tool_use": "with tools"}
    assert info.max_length == 4096
    assert encode_with_kernels(tokenizer, text, add_special_tokens=True) == [
        [BOS, A, EOS, THINK, B]
    ]
    (split_ids,) = encode_with_kernels(tokenizer, text, split_special_tokens=True)
    assert THINK in split_ids and EOS not in split_ids
    assert tokenizer.decode([[BOS, A, THINK, EOS]]) == ["a<think>"]
    assert info.vocab_size == PADDING_ID < info.model_vocab_size


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        ({}, [A]),
        ({"pre": "llama-bpe"}, [BOS, A]),
        ({"pre": "llama-bpe", "add_bos_token": False, "add_eos_token": True}, [A, EOS]),
    ],
)
def test_bos_and_eos_defaults_equal_llama_cpp(tmp_path, values, expected):
    file = write_bpe_gguf(tmp_path / "m.gguf", **values)
    assert encode_with_reference(file, ["a"], add_special_tokens=True) == [expected]


def test_phi3_added_tokens_strip_trailing_whitespace(tmp_path):
    file = write_bpe_gguf(tmp_path / "m.gguf", **{"general.name": "Phi3 mini"})
    assert encode_with_reference(file, ["<z> \nb"]) == [[EOS, B]]


@pytest.mark.parametrize("model", ["llama", "t5"])
def test_converted_sentencepiece_model_keeps_its_ids(tmp_path, model):
    raw = {"normalization_rule_name": "identity", "remove_extra_whitespaces": False}
    content = train_sentencepiece("unigram") if model == "t5" else train_sentencepiece("bpe", **raw)
    proto, texts = ModelProto.FromString(content), [" the  ﬁrst number ", "Random generator"]
    file = write_gguf(
        tmp_path / "m.gguf",
        model=model,
        tokens=[piece.piece for piece in proto.pieces],
        scores=[piece.score for piece in proto.pieces],
        token_type=[piece.type for piece in proto.pieces],
        eos_token_id=2,
        add_space_prefix=True,
        remove_extra_whitespaces=model == "t5",
        precompiled_charsmap=proto.normalizer_spec.precompiled_charsmap or None,
    )
    processor = SentencePieceProcessor(model_proto=content)
    expected = processor.encode(texts, add_bos=model == "llama", add_eos=model == "t5")
    assert encode_with_reference(file, texts, add_special_tokens=True) == expected


def test_tiny_aya_groups_digits_from_the_right(tmp_path):
    reference = load_model(write_bpe_gguf(tmp_path / "m.gguf", pre="tiny_aya")).reference.tokenizer
    pieces = reference.pre_tokenizer.pre_tokenize_str("1234567  123456x12")
    assert [piece for piece, _ in pieces] == ["1", "234", "567", "Ġ", "Ġ", "123", "456", "x", "12"]


@pytest.mark.parametrize(
    ("pre", "text", "expected"),
    [
        ("pixtral", "camelCase 123", ["camel", "Case", " ", "1", "2", "3"]),
        *(
            (pre, "हिन्दी ที่นี่", ["हिन्दी", " ที่นี่"])
            for pre in ("tekken", "gpt-4o", "llama4", "minimax-m2", "inkling2")
        ),
        ("tekken-num3", "a 1234567", ["a", " ", "1", "234", "567"]),
        ("k2-horizon", "a\u200cb 1234", ["a\u200cb", " ", "123", "4"]),
        ("flint", "it's漢字 ++", ["it's", "漢字", " ++"]),
        ("zonos3", "a b, c... 1234", ["a b, c", "...", " ", "123", "4"]),
        ("nemotron-3.5-embed", "[\u200c1", ["[", "1"]),
    ],
)
def test_byte_level_pre_tokens(tmp_path, pre, text, expected):
    reference = load_model(write_bpe_gguf(tmp_path / "m.gguf", pre=pre)).reference.tokenizer
    text = reference.normalizer.normalize_str(text) if reference.normalizer else text
    pre_tokens = reference.pre_tokenizer.pre_tokenize_str(text)
    assert [decode_token_bytes(pre_token).decode() for pre_token, _ in pre_tokens] == expected


@pytest.mark.parametrize(
    ("pre", "scheme", "expected", "decoded"),
    [
        ("domyn-small", None, "a ▁a \n a <s> a", "a a\naa"),
        ("domyn-small", "first", "▁a ▁a \n a <s> a", "a a\naa"),
        ("mmbert", None, "▁a ▁a \n ▁a <s> ▁a", " a a\n a a"),
        ("mmbert", "always", "▁a ▁a \n ▁a <s> ▁a", " a a\n a a"),
    ],
)
def test_prepend_scheme(tmp_path, pre, scheme, expected, decoded):
    tokens = ["<s>", "a", "▁", "▁a", "\n"]
    values = {
        "tokens": tokens,
        "token_type": [3, 1, 1, 1, 1],
        "merges": ["▁ a"],
        SCHEME_KEY: scheme,
    }
    reference = load_reference(write_gguf(tmp_path / "m.gguf", model="gpt2", pre=pre, **values))
    encoding = reference.encode("a a\na<s>a")
    assert (encoding.tokens, reference.decode(encoding.ids)) == (expected.split(" "), decoded)


def test_soprano_lowercases_and_has_an_unknown_token(tmp_path):
    values = {"tokens": ["[UNK]", "a", " ", "aa"], "merges": ["a a"], "unknown_token_id": 0}
    reference = load_reference(
        write_gguf(tmp_path / "m.gguf", model="gpt2", pre="soprano", **values)
    )
    assert reference.encode("Aa \n a??").ids == [3, 2, 1, 0, 0]
    assert reference.decode([3, 2, 1]) == "aa a"


@pytest.mark.parametrize(("nfc", "expected"), [(True, [3]), (False, [1, 2])])
def test_unigram_applies_nfc_if_configured(tmp_path, nfc, expected):
    values = {"tokens": ["<unk>", "e", "\u0301", "é"], "token_type": [2, 1, 1, 1]}
    values["tokenizer.ggml.normalizer.nfc"] = nfc
    file = write_gguf(tmp_path / "m.gguf", model="t5", **values)
    assert encode_with_reference(file, ["e\u0301"]) == [expected]


def test_weights_are_not_read(tmp_path):
    file = write_bpe_gguf(tmp_path / "sha256-0123")  # Ollama's files have such names.
    os.truncate(file, 1 << 40)
    tracemalloc.start()
    try:
        assert encode_with_reference(file, ["a"]) == [[A]]
        assert tracemalloc.get_traced_memory()[1] < 50 << 20
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    ("values", "cause"),
    [
        ({"pre": "next-year"}, r"tokenizer\.ggml\.pre 'next-year' is unknown"),
        ({"pre": None}, r"tokenizer\.ggml\.pre is missing"),
        ({SCHEME_KEY: "always"}, "prepend_scheme 'always' is not supported with pre 'qwen2'"),
        ({"model": "rwkv"}, r"tokenizer\.ggml\.model 'rwkv'"),
        ({"model": None}, "load the first file"),
        ({"merges": None}, r"no tokenizer\.ggml\.merges"),
        ({"token_type": [1]}, "fewer scores or token types"),
        ({"add_bos_token": "yes"}, "add_bos_token must be of type bool, not bytes"),
        ({"add_bos_token": True, "bos_token_id": None}, "needs a bos_token"),
    ],
)
def test_error_names_the_missing_or_invalid_input(tmp_path, values, cause):
    with pytest.raises(LoadError, match=cause):
        load_model(write_bpe_gguf(tmp_path / "m.gguf", **values))
