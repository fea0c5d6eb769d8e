"""SentencePiece models, against `sentencepiece` and the classes of `transformers`."""

from pathlib import Path

import mistral_common
import pytest
from sentencepiece import SentencePieceProcessor
from sentencepiece.sentencepiece_model_pb2 import ModelProto
from transformers import AutoTokenizer

from tests.support.data import load_tricky_texts
from tests.support.vocabularies import (
    encode_with_kernels,
    encode_with_reference,
    load_reference,
    train_sentencepiece,
    write_files,
)
from tokenport import LoadError, Tokenizer
from tokenport.loading.model import load_model

MISTRAL_DIRECTORY = Path(mistral_common.__file__).parent / "data"
# The reference's NFKC predates Unicode 13, which composes this letter.
TEXTS = [text[:200] for text in load_tricky_texts() if "\U00011935" not in text]
TEXTS += ["a<sep>b <sep> c<sep>", "a <s></s> <unk> <0x41>"]
IDENTITY_OPTIONS = {"normalization_rule_name": "identity", "remove_extra_whitespaces": False}


def assert_equal_score(original, ids, text):
    """Unigram splits of equal score may differ."""
    expected = original.encode(text)
    if ids != expected:
        scores = [sum(map(original.get_score, row)) for row in (ids, expected)]
        assert sorted(ids) == sorted(expected) and scores[0] == pytest.approx(scores[1]), text


@pytest.mark.parametrize("model_type", ["unigram", "bpe"])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"normalization_rule_name": "nmt_nfkc_cf", "user_defined_symbols": "<sep>"},
        {"split_by_whitespace": False, "byte_fallback": True},
        {"add_dummy_prefix": False},
        IDENTITY_OPTIONS | {"byte_fallback": True, "allow_whitespace_only_pieces": True},
        IDENTITY_OPTIONS | {"add_dummy_prefix": False, "user_defined_symbols": "<sep>,▁▁"},
        IDENTITY_OPTIONS | {"user_defined_symbols": "<sep>"},
        {"normalization_rule_name": "identity"},
    ],
    ids=str,
)
def test_ids_and_text_equal_sentencepiece(tmp_path, model_type, options):
    content = train_sentencepiece(model_type, **options)
    original = SentencePieceProcessor(model_proto=content)
    reference = load_reference(write_files(tmp_path, {"any.model": content}) / "any.model")
    keeps_markers = options == {"normalization_rule_name": "identity"}
    for text in (text.replace("▁", "") if keeps_markers else text for text in TEXTS):
        ids = reference.encode(text).ids
        if model_type == "bpe":
            assert ids == original.encode(text), text
        assert_equal_score(original, ids, text)
        if original.unk_id() not in ids:
            assert reference.decode(ids) == original.decode(ids), text


def test_default_normalization_runs_in_kernels(tmp_path):
    content = train_sentencepiece("unigram", byte_fallback=True)
    original = SentencePieceProcessor(model_proto=content)
    rows = encode_with_kernels(write_files(tmp_path, {"spiece.model": content}), TEXTS)
    for text, ids in zip(TEXTS, rows, strict=True):
        assert_equal_score(original, ids, text)


def test_mistral_v3_ids_equal_sentencepiece():
    file = MISTRAL_DIRECTORY / "mistral_instruct_tokenizer_240323.model.v3"
    original, tokenizer = SentencePieceProcessor(str(file)), Tokenizer.load(file, device="cpu")
    cases = [*TEXTS, "a[REFERENCE_DOC_1]b", "[INST]", *(" " * n + "x" for n in range(50))]
    rows = encode_with_kernels(tokenizer, cases, add_special_tokens=True)
    assert rows == original.encode(cases, add_bos=True)
    assert tokenizer.decode(rows) == original.decode(rows)
    assert encode_with_kernels(tokenizer, ["a  b"]) == [[1032, 29473, 1055]]
    assert encode_with_kernels(tokenizer, ["[INST] a"], split_special_tokens=False) == [[3, 1032]]


BERT_OPTIONS = {"control_symbols": "[CLS],[SEP],[MASK],<sep>,<cls>,<mask>,<eop>,<eod>", "pad_id": 3}


@pytest.mark.parametrize(
    ("name", "file", "options", "config"),
    [
        ("T5", "spiece.model", {"pad_id": 0, "eos_id": 1, "unk_id": 2, "bos_id": -1}, {}),
        ("XLMRoberta", "sentencepiece.bpe.model", {}, {}),
        ("Camembert", "sentencepiece.bpe.model", {}, {}),
        ("Albert", "spiece.model", BERT_OPTIONS, {}),
        ("XLNet", "spiece.model", BERT_OPTIONS, {}),
        ("BigBird", "spiece.model", BERT_OPTIONS, {}),
        (
            "DebertaV2",
            "spm.model",
            BERT_OPTIONS,
            {"do_lower_case": True, "pad_token": "<pad>", "unk_token": "<unk>"},
        ),
        (
            "Llama",
            "tokenizer.model",
            IDENTITY_OPTIONS,
            {"add_bos_token": True, "add_eos_token": True},
        ),
    ],
)
def test_class_shifts_ids_and_adds_its_template(tmp_path, name, file, options, config):
    content = train_sentencepiece("bpe" if name == "Llama" else "unigram", **options)
    config = config | {"tokenizer_class": f"{name}Tokenizer"}
    write_files(tmp_path, {file: content, "tokenizer_config.json": config})
    original, model = AutoTokenizer.from_pretrained(tmp_path), load_model(tmp_path)
    assert model.info.special_tokens == original.special_tokens_map
    special_texts = (
        [f"the {token} is" for token in original.all_special_tokens] if name != "Llama" else []
    )
    for text in ["The Random ``café'' number", "a</s>b", *special_texts[:12]]:
        for pair in (None, "generator"):
            row, expected = model.reference.tokenizer.encode(text, pair), original(text, pair)[0]
            assert (row.ids, row.type_ids) == (expected.ids, expected.type_ids), text


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({"config.json": {"model_type": "mistral"}}, [1, 264, 2, 28726]),
        ({"tokenizer_config.json": {"legacy": True, "add_eos_token": True}}, [264, 2, 287, 2]),
        ({"tokenizer_config.json": {"add_prefix_space": False}}, [28708, 2, 28726]),
    ],
)
def test_config_sets_bos_eos_and_prefix_space(tmp_path, files, expected):
    write_files(
        tmp_path,
        {"tokenizer.model": (MISTRAL_DIRECTORY / "tokenizer.model.v1").read_bytes(), **files},
    )
    assert load_model(tmp_path).reference.tokenizer.encode("a</s>b").ids == expected


def test_added_token_renames_a_reserved_piece(tmp_path):
    config = {"added_tokens_decoder": {3: {"content": "<tool>", "special": False}}}
    content = train_sentencepiece("bpe", control_symbols="<spare>", **IDENTITY_OPTIONS)
    write_files(tmp_path, {"tokenizer.model": content, "tokenizer_config.json": config})
    assert encode_with_reference(tmp_path, ["<tool>"]) == [[3]]


def make_model_with_pieces(**fields):
    proto = ModelProto.FromString(train_sentencepiece("bpe"))
    for piece in proto.pieces[3:100]:
        piece.MergeFrom(type(piece)(**fields))
    return proto.SerializeToString()


@pytest.mark.parametrize(
    ("content", "config", "cause"),
    [
        (lambda: make_model_with_pieces(score=0), {}, "have the same score"),
        (lambda: make_model_with_pieces(type="UNUSED"), {}, "make unused pieces"),
        (lambda: train_sentencepiece("bpe").replace(b"\0VIII\0", b"\0V\xffII\0"), {}, "corrupt"),
        (lambda: train_sentencepiece("char"), {}, "word or character model"),
        (lambda: train_sentencepiece("bpe", treat_whitespace_as_suffix=True), {}, "as_suffix"),
        (lambda: train_sentencepiece("bpe"), {"tokenizer_class": "Odd"}, "'Odd' is not supported"),
    ],
)
def test_unsupported_model_is_rejected(tmp_path, content, config, cause):
    write_files(tmp_path, {"tokenizer.model": content(), "tokenizer_config.json": config})
    with pytest.raises(LoadError, match=cause):
        load_model(tmp_path)
