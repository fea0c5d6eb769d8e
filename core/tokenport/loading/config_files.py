"""Reads the config files in a model's directory, and upgrades their legacy forms.

The functions here let `OSError` propagate; `load_model` converts it to `LoadError`.
"""

import json
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from tokenport.errors import LoadError
from tokenport.runtime.log import log

Config = dict[str, Any]

_PROMPTS_FILE = "config_sentence_transformers.json"
_PROCESSOR_FILE, _IMAGE_FILE = "processor_config.json", "preprocessor_config.json"
_TEMPLATE_DIRECTORY = "additional_chat_templates"
REQUIRED_PATTERNS = (  # They affect a text's ids, so a cached copy must not lack them.
    *("config.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"),
    *("sentence_*_config.json", "chat_template.json", "chat_template.jinja"),
    *(_PROMPTS_FILE, f"{_TEMPLATE_DIRECTORY}/*.jinja"),
)
CONFIG_FILE_PATTERNS = (*REQUIRED_PATTERNS, "generation_config.json", _PROCESSOR_FILE, _IMAGE_FILE)


class ConfigFiles(NamedTuple):
    tokenizer_config: Config
    config: Config
    sentence_config: Config


def read_config_files(directory: Path) -> ConfigFiles:
    """As in `transformers`, the legacy token files apply only without `added_tokens_decoder`."""
    tokenizer_config = _read_json_object(directory / "tokenizer_config.json")
    if tokenizer_config.get("added_tokens_decoder") is None:
        tokenizer_config |= _read_json_object(directory / "special_tokens_map.json")
        if added_tokens := _read_added_tokens(directory / "added_tokens.json"):
            tokenizer_config["added_tokens_decoder"] = added_tokens
    if templates := _read_chat_templates(directory, tokenizer_config):
        has_only_default = templates.keys() == {"default"}
        tokenizer_config["chat_template"] = templates["default"] if has_only_default else templates
    # Older releases of sentence-transformers named the file after the architecture.
    sentence_files = find_files(directory, "sentence_*_config.json")
    config = _read_json_object(directory / "config.json")
    if eos_ids := _read_json_object(directory / "generation_config.json").get("eos_token_id"):
        config["generation_eos_token_id"] = eos_ids
    sentence_config = _read_json_object(sentence_files[0]) if sentence_files else {}
    sentence_config = _read_json_object(directory / _PROMPTS_FILE) | sentence_config
    return ConfigFiles(tokenizer_config, config, sentence_config)


def read_image_config(directory: Path) -> Config:
    """Returns the image processor's settings, with the `image_seq_len` of its processor."""
    try:
        processor = _read_json_object(directory / _PROCESSOR_FILE)
        if not isinstance(config := processor.get("image_processor"), dict):
            config = _read_json_object(directory / _IMAGE_FILE)
    except (LoadError, OSError) as error:
        log.warning("images will be rejected: %s", error)
        return {}
    config = config | {key: processor[key] for key in processor.keys() & {"image_seq_len"}}
    return config if "image_processor_type" in config else {}


def parse_chat_templates(value: Any, file: str = "tokenizer_config.json") -> dict[str, str]:
    """Maps names to templates. `value` is one template, such a map, or a list of entries."""
    if isinstance(value, list):
        try:
            value = {entry["name"]: entry["template"] for entry in value}
        except (KeyError, TypeError):
            raise LoadError(f"{file}: each chat_template needs a name and a template") from None
    if not isinstance(value, dict):
        value = {} if value is None else {"default": value}
    if not all(isinstance(string, str) for entry in value.items() for string in entry):
        raise LoadError(f"{file}: each chat_template, and its name, must be a string")
    return dict(value)


def get_flag(config: Config, key: str, default: Any = False, file: str = "tokenizer_config") -> Any:
    if (value := config.get(key)) not in (None, True, False):
        raise LoadError(f"{file}.json: {key} must be true or false, not {value!r:.40}")
    return default if value is None else bool(value)


def has_entry(path: Path) -> bool:
    """Unlike `Path.exists`, raises if access is denied, and is true for a dangling symlink."""
    with suppress(FileNotFoundError, NotADirectoryError, ValueError):
        return bool(path.lstat())
    return False


def find_files(directory: Path, pattern: str) -> list[Path]:
    """Sorted. Unlike `Path.glob`, raises if `directory` exists and cannot be listed."""
    with suppress(FileNotFoundError, NotADirectoryError):
        return sorted(file for file in directory.iterdir() if file.match(pattern))
    return []


def read_text(file: Path) -> str:
    try:
        content = file.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        hint = "it is truncated" if "end of data" in error.reason else "save it as UTF-8"
        raise LoadError(f"{file}: not UTF-8 text (byte {error.start}); {hint}") from error
    if content.startswith("version https://git-lfs"):
        raise LoadError(f"{file}: a Git LFS pointer, not the file itself; run `git lfs pull`")
    return content


def parse_json_object(file: Path | str, content: str) -> Config:
    try:
        value = json.loads(content)
    except (ValueError, RecursionError) as error:
        raise LoadError(f"{file}: not valid JSON: {error}") from error
    if not isinstance(value, dict):
        raise LoadError(f"{file}: not a JSON object")
    return value


def _read_json_object(file: Path) -> Config:
    return parse_json_object(file, read_text(file)) if has_entry(file) else {}


def _read_chat_templates(directory: Path, tokenizer_config: Config) -> dict[str, str]:
    files = {file.stem: file for file in find_files(directory / _TEMPLATE_DIRECTORY, "*.jinja")}
    if has_entry(default_file := directory / "chat_template.jinja"):
        files["default"] = default_file
    json_file = directory / "chat_template.json"
    return (
        {name: read_text(file) for name, file in files.items()}
        or parse_chat_templates(tokenizer_config.get("chat_template"))
        or parse_chat_templates(_read_json_object(json_file).get("chat_template"), str(json_file))
    )


def _read_added_tokens(file: Path) -> Config:
    """Converts `added_tokens.json` to the form of `added_tokens_decoder`."""
    ids = _read_json_object(file)
    if not all(type(token_id) is int and 0 <= token_id < 10**9 for token_id in ids.values()):
        raise LoadError(f"{file}: each token's value must be its id, from 0 to 999999999")
    return {str(token_id): {"content": content} for content, token_id in ids.items()}
