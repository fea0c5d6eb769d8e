"""A path that cannot be read is an error that names it, and is never treated as absent."""

import re
from pathlib import Path

import pytest

from tests.support.model_directories import make_byte_level_tokenizer, write_model
from tests.support.permissions import deny_access
from tokenport import LoadError
from tokenport.loading import hub
from tokenport.loading.model import load_model

SETTINGS_NAMES = [
    *("config.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"),
    *("sentence_bert_config.json", "chat_template.json", "chat_template.jinja"),
    *("config_sentence_transformers.json", "additional_chat_templates/tools.jinja"),
]


@pytest.fixture(autouse=True)
def model_directory(tmp_path, monkeypatch):
    """`models/bert`, which is also a valid hub name."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(hub, "fetch_snapshot", lambda *_: pytest.fail("the hub was queried"))
    return write_model(Path("models/bert"), make_byte_level_tokenizer())


def expect_error(path, reason="Permission denied"):
    return pytest.raises(LoadError, match=f"^{re.escape(str(path))}: {reason}$")


@pytest.mark.parametrize("denied_path", ["models", "models/bert"])
def test_unreadable_directory_is_not_looked_up_on_the_hub(denied_path):
    with deny_access(Path(denied_path)), expect_error("models/bert"):
        load_model("models/bert")


def test_dangling_symlink_is_not_looked_up_on_the_hub():
    Path("models/link").symlink_to("unmounted")
    with expect_error("models/link", "No such file or directory"):
        load_model("models/link")


def test_unreadable_vocabulary_is_named(model_directory):
    file = model_directory / "tokenizer.json"
    with deny_access(file), expect_error(file):
        load_model(model_directory)
    with deny_access(model_directory), expect_error(file):
        load_model(file)


@pytest.mark.parametrize("name", SETTINGS_NAMES)
def test_unreadable_settings_file_is_not_skipped(model_directory, name):
    file, blob = model_directory / name, Path("blobs/0").absolute()
    for directory in (file.parent, blob.parent):
        directory.mkdir(exist_ok=True)
    blob.write_text("{}")
    file.symlink_to(blob)
    for denied_path in (blob, blob.parent):
        with deny_access(denied_path), expect_error(file):
            load_model(model_directory)
    blob.unlink()
    with expect_error(file, "No such file or directory"):
        load_model(model_directory)


def test_settings_directory_that_cannot_be_listed_is_named(model_directory):
    with deny_access(model_directory, 0o100), expect_error(model_directory):
        load_model(model_directory / "tokenizer.json")
    (templates := model_directory / "additional_chat_templates").mkdir()
    with deny_access(templates), expect_error(templates):
        load_model(model_directory)


def test_unreadable_subdirectory_is_an_error_only_if_no_vocabulary_is_found(model_directory):
    (subdirectory := model_directory / "original").mkdir()
    with deny_access(subdirectory):
        assert load_model(model_directory).info.vocab_size == 258
        (model_directory / "tokenizer.json").unlink()
        with expect_error(subdirectory):
            load_model(model_directory)
