"""Version 2.0 of `tokenizer.json`. `tests/heavy` compares with `tokenizers` 1.x itself."""

import pytest

from tests.support.data import get_data_file, get_model_source
from tests.support.vocabularies import encode_with_reference, make_sample_texts, write_files
from tokenport import LoadError
from tokenport.loading.model import load_model

WORDS = ["<unk>", "<s>", "▁a", "▁b", "b", "1", "12", " a", "\n", "a"]
AT_MARKER = {"type": "Split", "pattern": {"String": "▁"}, "behavior": "MergedWithNext"}


def write_version_2(directory, **fields):
    model = {
        "type": "WordLevel",
        "vocab": {w: n for n, w in enumerate(WORDS)},
        "unk_token": "<unk>",
    }
    return write_files(directory, {"tokenizer.json": {"model": model, "version": "2.0"} | fields})


def make_metaspace(prepend, whitespace_match):
    fields = {"replacement": "▁", "prepend": prepend, "whitespace_match": whitespace_match}
    return {"piece_normalizer": {"type": "Metaspace", **fields}, "pre_tokenizer": AT_MARKER}


def make_split(pattern, syntax):
    pattern = {"Regex": {"pattern": pattern, "syntax": syntax}}
    return {"pre_tokenizer": {"type": "Split", "pattern": pattern}}


@pytest.mark.parametrize(("name", "model"), [("gpt2", "gpt2"), ("bert", "bert-base-uncased")])
def test_version_2_ids_equal_version_1(name, model):
    cases = [text for text in make_sample_texts() if max(text, default="") < "\u0600"]
    ids = encode_with_reference(get_data_file(f"format-2.0/{name}"), cases, add_special_tokens=True)
    assert ids == encode_with_reference(get_model_source(model), cases, add_special_tokens=True)


@pytest.mark.parametrize(
    ("fields", "text", "expected"),
    [
        (make_metaspace("always", "any_unicode"), "a \n b", ["▁a", "▁b"]),
        (make_metaspace("never", "only_space"), "b a", ["b", "▁a"]),
        ({"piece_normalizer": {"type": "PrefixSpace"}}, "a", [" a"]),
        (make_split(r"\d{1,2}+", "fancy_regex"), "121", ["12", "1"]),
        (make_split(r"\d{1,2}+", "oniguruma"), "121", ["<unk>"]),
        ({"pre_tokenizer": {"type": "BertPreTokenizer"}}, "a\u2e4fb", ["a", "<unk>", "b"]),
        ({"pre_tokenizer": {"type": "Punctuation"}}, "a\u2e4fb", ["a", "<unk>", "b"]),
        (make_split("a$", "fancy_regex"), "a\n", ["<unk>"]),
        (make_split("a$", "oniguruma"), "a\n", ["a", "\n"]),
    ],
)
def test_components_are_converted_to_version_1(tmp_path, fields, text, expected):
    assert (
        load_model(write_version_2(tmp_path, **fields)).reference.tokenizer.encode(text).tokens
        == expected
    )


def test_template_and_roles_are_converted(tmp_path):
    single = [{"ids": [1, 1]}, {"seq": "A"}]
    pair = [*single, {"ids": [1], "type_id": 1}, {"seq": "B", "type_id": 1}]
    template = {"type": "TemplateProcessing", "single": single, "pair": pair}
    model = load_model(
        write_version_2(tmp_path, post_processor=template, role_to_token={"bos_token": "<s>"})
    )
    row = model.reference.tokenizer.encode("a", "b")
    assert (row.ids, row.type_ids) == ([1, 1, 9, 1, 4], [0, 0, 0, 1, 1])
    assert model.info.special_tokens == {"bos_token": "<s>"}


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"version": "3.0"}, "version '3.0' is not supported"),
        (make_metaspace("first", "any_unicode"), "piece_normalizer has no equivalent"),
        (make_split("a", "pcre"), "syntax"),
    ],
)
def test_component_without_a_version_1_equivalent_is_rejected(tmp_path, fields, cause):
    with pytest.raises(LoadError, match=cause):
        load_model(write_version_2(tmp_path, **fields))
