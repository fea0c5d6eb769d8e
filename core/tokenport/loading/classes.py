"""The class that `AutoTokenizer` would select for a model, and the defaults of that class."""

import tomllib
from pathlib import Path
from typing import NamedTuple

from tokenport.loading.config_files import Config, ConfigFiles
from tokenport.options import Side


class ClassDefaults(NamedTuple):
    tokens: dict[str, str]  # By role, such as `bos`.
    padding_side: Side = "right"
    takes_type_ids: bool = False
    honours_prefix_space: bool = False  # Whether `add_prefix_space` changes the class's pipeline.


_TABLE = tomllib.loads(Path(__file__).with_suffix(".toml").read_text(encoding="utf-8"))
CLASSLESS = ClassDefaults({})
CLASSLESS_TYPES = frozenset(_TABLE["classless_types"].split())
OVERRIDING_TYPES = frozenset(_TABLE["overriding_types"].split())
TEXT_CONFIGS: dict[str, Config] = _TABLE["text_configs"]
_LANGUAGES: list[str] = _TABLE["whisper_languages"].split()
WHISPER_LANGUAGE_CODES = dict(entry.replace("_", " ").split("=") for entry in _LANGUAGES)
SOURCE_LANGUAGES = {f"{name}Tokenizer": code for name, code in _TABLE["source_languages"].items()}
DEFAULTS: dict[str, ClassDefaults] = {}
CLASS_OF_TYPE = {name.lower(): f"{name}Tokenizer" for name in _TABLE["same_name_classes"].split()}
for _names, _tokens in _TABLE["tokens"].items():
    for _name in _names.split():
        _class, _model_types = f"{_name}Tokenizer", _TABLE["model_types"].get(_name, "").split()
        _side: Side = "left" if _name in _TABLE["left_padding_classes"].split() else "right"
        _flags = (_name in _TABLE[f"{key}_classes"].split() for key in ("type_id", "prefix_space"))
        DEFAULTS[_class] = ClassDefaults(_tokens, _side, *_flags)
        CLASS_OF_TYPE |= dict.fromkeys(_model_types, _class)


def get_model_type(config: Config) -> str | None:
    return value if isinstance(value := config.get("model_type"), str) else None


def get_class_name(configs: ConfigFiles) -> str | None:
    """The configured `tokenizer_class`, or else the class of the `model_type`."""
    name = configs.tokenizer_config.get("tokenizer_class") or configs.config.get("tokenizer_class")
    if isinstance(name, str) and get_model_type(configs.config) not in OVERRIDING_TYPES:
        return name.removesuffix("Fast")
    return CLASS_OF_TYPE.get(get_model_type(configs.config) or "")


def get_class_defaults(configs: ConfigFiles, is_byte_level: bool = False) -> ClassDefaults:
    name, model_type = get_class_name(configs), get_model_type(configs.config)
    # Many models name LlamaTokenizer for a byte-level pipeline, which that class cannot build.
    if model_type in CLASSLESS_TYPES or (name == "LlamaTokenizer" and is_byte_level):
        return CLASSLESS
    return DEFAULTS.get(name or "", CLASSLESS)
