"""Model sources, the pad id, text encodings and invalid files."""

import json

import pytest

from tests.support.data import get_model_source
from tests.support.loading import (
    load_shared_model,
    load_with_oracle,
    make_letter_tokenizer,
    run_python,
)
from tests.support.oracle import assert_matches_oracle, save_tokenizer
from tokenport import InvalidRequestError, LoadError, Tokenizer
from tokenport.loading.formats.base import VocabularyFile


def load_tokenizer(source):
    return Tokenizer.load(source, device="cpu", memo_bytes=0)


def write_configs(directory, **files):
    for name, content in files.items():
        (directory / f"{name}.json").write_text(json.dumps(content))


def get_load_error(source):
    with pytest.raises(LoadError) as error_info:
        load_tokenizer(source)
    assert "\n" not in str(error_info.value)
    return str(error_info.value)


@pytest.mark.parametrize(
    ("model", "size", "length", "pad"),
    [
        ("bert-base-uncased", 30522, 512, 0),
        ("roberta-base", 50265, 512, 1),
        ("gpt2", 50257, 1024, 50256),
    ],
)
def test_defaults_of_known_models(model, size, length, pad):
    info = load_shared_model(model)[0].info
    assert (info.vocab_size, info.max_length, info.pad_token_id) == (size, length, pad)


@pytest.mark.parametrize(("skipped_count", "pad"), list(enumerate([1, 2, 3, 4, 27, 28, 5, 6, 0])))
def test_pad_id_sources_have_a_precedence(skipped_count, pad, tmp_path):
    reference, config, tokenizer_config, tokens_map = (
        make_letter_tokenizer("<pad>", "[PAD]"),
        {},
        {},
        {},
    )
    setters = [
        lambda: tokens_map.update(pad_token={"content": "a"}),
        lambda: tokenizer_config.update(pad_token="b"),
        lambda: config.update(pad_token_id=3),
        lambda: reference.enable_padding(pad_id=4),
        lambda: reference.add_special_tokens(["<pad>"]),
        lambda: reference.add_special_tokens(["[PAD]"]),
        lambda: tokenizer_config.update(eos_token="e"),
        lambda: config.update(eos_token_id=[6, 7]),
    ]
    for setter in setters[skipped_count:]:
        setter()
    write_configs(
        tmp_path, config=config, tokenizer_config=tokenizer_config, special_tokens_map=tokens_map
    )
    batch = load_tokenizer(save_tokenizer(reference, tmp_path)).encode(["", "z"], padding=True)
    assert batch["input_ids"].tolist() == [[pad], [26]]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_files_load_with_bom_and_crlf(encoding, newline, tmp_path):
    config = {"model_max_length": 2, "padding_side": "left", "truncation_side": "left"}
    for name, content in (
        ("tokenizer.json", make_letter_tokenizer("é").to_str(pretty=True)),
        ("tokenizer_config.json", json.dumps({**config, "pad_token": "z"}, indent=1)),
        ("chat_template.jinja", "one\ntwo"),
    ):
        (tmp_path / name).write_text(content, encoding=encoding, newline=newline)
    for source in (tmp_path, str(tmp_path), tmp_path / "tokenizer.json"):
        tokenizer = load_tokenizer(source)
        batch = tokenizer.encode(["a b é", "c"], padding=True, truncation=True)
        assert batch["input_ids"].tolist() == [[2, 27], [26, 3]]
        assert tokenizer.info.chat_templates == {"default": "one\ntwo"}


def test_file_with_a_nonstandard_name_ignores_config_files(tmp_path):
    write_configs(tmp_path, tokenizer_config={"model_max_length": 2})
    make_letter_tokenizer().save(str(tmp_path / "other.json"))
    assert load_tokenizer(tmp_path / "other.json").info.max_length is None


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("tokenizer.json", b"", "not valid JSON"),
        ("tokenizer.json", b'{"version": "1.0", "model": {', "not valid JSON"),
        ("tokenizer.json", b"[]", "not a JSON object"),
        ("tokenizer.json", b'{"model_type": "bert"}', "has no `model`"),
        ("tokenizer.json", b'{"model": {"type": "Novel"}}', "not a valid tokenizer"),
        ("tokenizer.json", "{}".encode("utf-16"), "save it as UTF-8"),
        ("tokenizer.json", b"version https://git-lfs.example/spec/v1\n", "git lfs pull"),
        ("config.json", b"{,}", "not valid JSON"),
        ("tokenizer_config.json", b'{"chat_template": ["x"]}', "a name and a template"),
        ("tokenizer_config.json", b'{"chat_template": {"a": 1}}', "must be a string"),
        ("tokenizer_config.json", b'{"added_tokens_decoder": [1]}', "must be an object"),
        ("tokenizer_config.json", b'{"added_tokens_decoder": {"x": "a"}}', "needs an id"),
        ("tokenizer_config.json", b'{"added_tokens_decoder": {"99999999": "A"}}', "over the limit"),
        ("tokenizer_config.json", b'{"eos_token": "\\ud800"}', "not Unicode"),
        ("tokenizer_config.json", b'{"split_special_tokens": "no"}', "true or false"),
        ("added_tokens.json", b'{"a": "1"}', "must be its id"),
        ("chat_template.json", b"{", "not valid JSON"),
        ("sentence_bert_config.json", b'{"max_seq_length": "8"}', "must be a number"),
        ("sentence_bert_config.json", b'{"do_lower_case": "no"}', "true or false"),
        ("tokenizer_config.json", b'{"padding_side": "Left"}', "not 'Left'"),
        ("tokenizer_config.json", b'{"model_max_length": "512"}', "must be a number"),
    ],
)
def test_invalid_file_is_named_in_a_one_line_error(name, content, message, tmp_path):
    (save_tokenizer(make_letter_tokenizer(), tmp_path) / name).write_bytes(content)
    error = get_load_error(tmp_path)
    assert name in error and message in error


def test_oracle_detects_a_loader_that_changes_the_pipeline(tmp_path, monkeypatch):
    read_bytes = VocabularyFile.read_bytes

    def read_with_swapped_ids(file):
        pipeline = json.loads(read_bytes(file))
        pipeline["model"]["vocab"] |= {"a": 2, "b": 1}
        return json.dumps(pipeline).encode()

    save_tokenizer(make_letter_tokenizer(), tmp_path)
    assert_matches_oracle(*load_with_oracle(tmp_path, memo_bytes=0), ["a b"])
    monkeypatch.setattr(VocabularyFile, "read_bytes", read_with_swapped_ids)
    with pytest.raises(AssertionError, match="input_ids"):
        assert_matches_oracle(*load_with_oracle(tmp_path, memo_bytes=0), ["a b"])


def test_missing_model_is_rejected(tmp_path):
    assert get_load_error(tmp_path).endswith("has no tokenizer.json or other tokenizer file")
    assert get_load_error(str(tmp_path / "absent")).endswith("no such file or directory")
    assert get_load_error(tmp_path / ("x" * 300)).startswith(str(tmp_path))
    assert "not a local path, and the hub request failed" in get_load_error("not a hub name")


@pytest.mark.parametrize("settings", [{"threads": 0}, {"memo_bytes": -1}, {"device": "cuda"}])
def test_invalid_resource_option_is_rejected(settings, tmp_path):
    with pytest.raises(InvalidRequestError, match=next(iter(settings))):
        Tokenizer.load(save_tokenizer(make_letter_tokenizer(), tmp_path), **settings)


def test_library_imports_neither_fastapi_nor_cupy():
    code = (
        "import sys, tokenport; tokenport.Tokenizer.load(sys.argv[1], device='cpu').encode('a'); "
        "print(*sorted({'numba', 'fastapi', 'starlette', 'cupy'} & sys.modules.keys()))"
    )
    assert run_python("-c", code, get_model_source("bert-base-uncased")) == "numba\n"
