"""Settings that replace a component of the pipeline: languages, and `do_lower_case`."""

import pytest
import transformers
from tokenizers import normalizers

from tests.support.auto_tokenizer import assert_same_results, get_rows
from tests.support.data import get_model_source
from tests.support.model_directories import make_byte_level_tokenizer, write_model
from tests.support.vocabularies import encode_with_kernels, write_files
from tokenport import LoadError, Tokenizer
from tokenport.loading.model import load_model

TOKENS = ["<s>", "<pad>", "</s>", "<unk>", "▁", "a", "b"]
UNIGRAM_VOCABULARY = {"vocab": [(token, -1.0) for token in TOKENS]}
BPE_VOCABULARY = {"vocab": {token: index for index, token in enumerate(TOKENS)}, "merges": []}
SEAMLESS_LANGUAGES = {"additional_special_tokens": ["__eng__", "__fra__", "__deu__"]}
LOWERCASE_CONFIG = {"sentence_bert_config": {"do_lower_case": True}}


def load_tokenizer(source, **options):
    return Tokenizer.load(source, device="cpu", memo_bytes=0, **options)


def save_with_config(tokenizer, directory, config):
    """`tokenizer.json` keeps the template of the language that `tokenizer` had."""
    tokenizer.save_pretrained(directory)
    saved_config = load_model(directory).info.tokenizer_config
    return write_files(directory, {"tokenizer_config.json": saved_config | config})


@pytest.mark.parametrize(
    ("name", "arguments", "config", "expected_token"),
    [
        ("Nllb", BPE_VOCABULARY, {"src_lang": "deu_Latn"}, "deu_Latn"),
        ("Nllb", BPE_VOCABULARY, {"src_lang": "deu_Latn", "legacy_behaviour": True}, "deu_Latn"),
        ("Nllb", BPE_VOCABULARY | {"src_lang": "deu_Latn"}, {"src_lang": None}, "eng_Latn"),
        ("MBart", UNIGRAM_VOCABULARY, {"src_lang": "de_DE"}, "de_DE"),
        ("MBart50", UNIGRAM_VOCABULARY, {"src_lang": "de_DE"}, "de_DE"),
        ("SeamlessM4T", BPE_VOCABULARY | SEAMLESS_LANGUAGES, {"src_lang": "deu"}, "__deu__"),
        ("SeamlessM4T", BPE_VOCABULARY | SEAMLESS_LANGUAGES, {}, "__eng__"),
    ],
)
def test_src_lang_selects_the_template(tmp_path, name, arguments, config, expected_token):
    save_with_config(getattr(transformers, f"{name}Tokenizer")(**arguments), tmp_path, config)
    expected = transformers.AutoTokenizer.from_pretrained(tmp_path)
    assert expected.convert_tokens_to_ids(expected_token) in expected("a")["input_ids"]
    for as_transformers in (False, True):
        reference = load_model(tmp_path, as_transformers=as_transformers).reference.tokenizer
        for texts in (["a b"], ["a", "b"]):
            assert reference.encode(*texts).ids == expected(*texts)["input_ids"]


def test_unknown_src_lang_is_rejected(tmp_path):
    save_with_config(transformers.NllbTokenizer(**BPE_VOCABULARY), tmp_path, {"src_lang": "de"})
    with pytest.raises(LoadError, match="src_lang 'de' is not in the vocabulary"):
        load_model(tmp_path)


def test_vocabulary_without_the_default_language_keeps_its_template(tmp_path):
    write_model(tmp_path, make_byte_level_tokenizer(), config={"model_type": "mbart"})
    expected = make_byte_level_tokenizer().encode("a b").ids
    assert load_model(tmp_path).reference.tokenizer.encode("a b").ids == expected


def test_whisper_language_and_task_select_the_template(tmp_path):
    original = transformers.AutoTokenizer.from_pretrained(get_model_source("whisper-tiny"))
    config = {"language": "Hindi", "task": "translate", "predict_timestamps": True}
    save_with_config(original, tmp_path, config)
    expected = transformers.AutoTokenizer.from_pretrained(tmp_path)
    assert expected.decode(expected("")["input_ids"][1:3]) == "<|hi|><|translate|>"
    assert_same_results(load_tokenizer(tmp_path), expected)


@pytest.mark.parametrize("as_transformers", [False, True])
def test_do_lower_case_lowercases_a_cased_pipeline(tmp_path, as_transformers):
    write_model(tmp_path, make_byte_level_tokenizer(), config={"model_type": "gpt2"})
    cased = load_tokenizer(tmp_path)
    write_model(tmp_path, make_byte_level_tokenizer(), **LOWERCASE_CONFIG)
    uncased = load_tokenizer(tmp_path, as_transformers=as_transformers)
    assert (
        get_rows(uncased.encode("É A"))
        == get_rows(cased.encode("é a"))
        != get_rows(cased.encode("É A"))
    )
    assert uncased.fallback_reason is None
    assert uncased.info.digest != cased.info.digest


def test_do_lower_case_runs_a_cased_bert_pipeline_in_kernels(tmp_path):
    files = {"vocab.txt": "[PAD]\n[UNK]\n[CLS]\n[SEP]\n[MASK]\nÉ\né\ne\n"}
    write_files(tmp_path, files | {"sentence_bert_config.json": {"do_lower_case": True}})
    config = {"tokenizer_class": "BertTokenizer", "do_lower_case": False}
    assert encode_with_kernels(write_files(tmp_path, {"tokenizer_config.json": config}), ["É"]) == [
        [6]
    ]


@pytest.mark.parametrize("strip_accents", [True, False])
def test_do_lower_case_leaves_an_uncased_bert_pipeline_unchanged(tmp_path, strip_accents):
    tokenizer = make_byte_level_tokenizer()
    tokenizer.normalizer = bert = normalizers.BertNormalizer(strip_accents=strip_accents)
    digest = load_model(write_model(tmp_path, tokenizer)).info.digest
    assert load_model(write_model(tmp_path, tokenizer, **LOWERCASE_CONFIG)).info.digest == digest
    text = "".join(char for char in map(chr, range(0x20000)) if char.lower() != char)
    lowercased_text = normalizers.Lowercase().normalize_str(text)
    assert bert.normalize_str(lowercased_text) == bert.normalize_str(text)
