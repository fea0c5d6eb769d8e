"""Loads a model's pipeline and defaults from files, or from another library's tokenizer."""

from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from tokenport.errors import LoadError
from tokenport.loading import config_files, config_overrides, formats
from tokenport.loading.classes import CLASSLESS, get_class_defaults
from tokenport.loading.config_files import Config, ConfigFiles, get_flag
from tokenport.loading.formats.base import LoadedPipeline, VocabularyFile
from tokenport.loading.formats.tiktoken import read_encoding
from tokenport.loading.model_info import ModelInfo, build_model_info
from tokenport.loading.source import ModelLocation, locate_model
from tokenport.loading.special_tokens import parse_configured_tokens
from tokenport.options import LoadOptions, parse_options
from tokenport.reference.components import convert_errors, flatten_sequence
from tokenport.reference.tokenizer import EXACT_SCORES_SUFFIX, Reference
from tokenport.runtime.extras import require_extra

type Source = str | Path | Any
"""A path, a hub name, or a tokenizer of `tokenizers` or `transformers`."""
_NO_CONFIGS = ConfigFiles({}, {}, {})
_COPIED_ATTRIBUTES = (
    *("chat_template", "model_input_names", "model_max_length", "padding_side"),
    *("split_special_tokens", "truncation_side"),
)


class Model(NamedTuple):
    """Needs no file once it is loaded, and pickles by content."""

    reference: Reference
    info: ModelInfo


def load_model(
    source: Source, *, max_length: int | None = None, as_transformers: bool = False
) -> Model:
    values = {"max_length": max_length, "as_transformers": as_transformers}
    options = parse_options(LoadOptions, values)
    if not isinstance(source, str | Path):
        name = getattr(source, "name_or_path", "") or type(source).__name__
        model = _copy_tokenizer(source, _NO_CONFIGS)
    elif isinstance(source, str) and source.startswith("tiktoken:"):
        if options.as_transformers:
            raise LoadError(f"{source}: as_transformers needs a model's directory or hub name")
        name, model = source, _apply_configs(read_encoding(source), _NO_CONFIGS, is_converted=True)
    else:
        try:
            name, model = str(source), _load_files(source, options.as_transformers)
        except OSError as error:
            raise LoadError(f"{error.filename or source}: {error.strerror}") from error
    reference, length = model.reference, options.max_length or model.info.max_length
    digests: Config = {"digest": reference.digest, "canonical_digest": reference.canonical_digest}
    return Model(reference, replace(model.info, source=name, max_length=length, **digests))


def _load_files(source: str | Path, as_transformers: bool) -> Model:
    location = locate_model(source)
    file, directory, mistral_file, snapshot = location[:4]
    configs = config_files.read_config_files(directory) if directory else _NO_CONFIGS
    if as_transformers:
        model = _copy_tokenizer(_load_auto_tokenizer(location), configs)
    else:
        loaded = formats.detect_format(file).read(VocabularyFile(file, configs, bool(snapshot)))
        model = _apply_configs(loaded, configs, is_converted=file.name != "tokenizer.json")
    reference = config_overrides.apply_library_changes(*model, configs)
    info = replace(
        model.info,
        tokenizer_file=file.name,
        image_config=config_files.read_image_config(directory) if directory else {},
        revision=snapshot.root.name if snapshot else None,
        mistral_file=(mistral_file.name, mistral_file.read_bytes()) if mistral_file else None,
        lacks_mistral_weights=location.lacks_mistral_weights,
    )
    return Model(reference, info)


def _apply_configs(loaded: LoadedPipeline, configs: ConfigFiles, is_converted: bool) -> Model:
    """If `is_converted`, the conversion from another format has applied `add_prefix_space`."""
    tokenizer_config = loaded.tokenizer_config | configs.tokenizer_config
    configs = ConfigFiles(tokenizer_config, loaded.config | configs.config, configs.sentence_config)
    pipeline = loaded.reference.pipeline_config
    steps = (*flatten_sequence(pipeline["pre_tokenizer"]), *flatten_sequence(pipeline["decoder"]))
    is_byte_level = any(step["type"] == "ByteLevel" for step in steps)
    defaults = get_class_defaults(configs, is_byte_level)
    tokens = parse_configured_tokens(tokenizer_config, defaults)

    prefix_space, components = get_flag(tokenizer_config, "add_prefix_space", None), {}
    if not is_converted and defaults.honours_prefix_space and prefix_space is not None:
        legacy = bool(tokenizer_config.get("legacy", pipeline["model"]["type"] == "Unigram"))
        components = config_overrides.build_prefix_space_overrides(pipeline, prefix_space, legacy)
    has_class = defaults is not CLASSLESS
    reference = config_overrides.apply_overrides(loaded.reference, components, tokens, has_class)
    return Model(reference, build_model_info(reference, configs, defaults, tokens))


def _copy_tokenizer(tokenizer: Any, configs: ConfigFiles) -> Model:
    """`tokenizer` is a `tokenizers.Tokenizer`, or a `transformers` tokenizer that wraps one.

    Its library has applied `configs` to the pipeline, so they only supply missing defaults.
    """
    name, backend = type(tokenizer).__name__, getattr(tokenizer, "backend_tokenizer", tokenizer)
    if not hasattr(backend, "to_str"):
        raise LoadError(f"{name} is not a path, a hub name or a tokenizer built on `tokenizers`")
    with convert_errors(lambda error: LoadError(f"{name}: its pipeline cannot be saved: {error}")):
        content: bytes = backend.to_str().encode()
    if type(backend.model).__name__ == "Unigram":
        content = content.removesuffix(b"}}") + EXACT_SCORES_SUFFIX
    values: Config = {"split_special_tokens": getattr(backend, "encode_special_tokens", False)}
    if backend is not tokenizer:
        # Drops `padding` and `truncation`, which are those of the latest call. With them, one
        # pipeline would have many digests, and each would be compiled.
        content = b'{"version":"1.0"' + content[content.index(b',"added_tokens":') :]
        values = {key: getattr(tokenizer, key) for key in _COPIED_ATTRIBUTES}
        extra_tokens = list(map(str, getattr(tokenizer, "extra_special_tokens", ())))
        values |= {"tokenizer_class": name, "extra_special_tokens": extra_tokens}
        # Unlike top-level keys, these names need not end in `_token`.
        values["model_specific_special_tokens"] = tokenizer.special_tokens_map
    values = {key: value for key, value in values.items() if value is not None}
    configs = configs._replace(tokenizer_config=configs.tokenizer_config | values)
    reference, tokens = Reference(content, name), parse_configured_tokens(values, CLASSLESS)
    return Model(reference, build_model_info(reference, configs, CLASSLESS, tokens))


def _load_auto_tokenizer(location: ModelLocation) -> Any:
    if location.directory is None:
        raise LoadError(f"{location.file}: as_transformers needs a directory, not a single file")
    with require_extra("transformers", "Serving the pipeline that transformers builds"):
        from transformers import AutoTokenizer

    name, hub_options = str(location.directory), {}
    if snapshot := location.snapshot:  # `transformers` special-cases some models by hub name.
        name = snapshot.repository
        hub_options = {"revision": snapshot.root.name, "subfolder": snapshot.subfolder}
    options = {"local_files_only": True, "trust_remote_code": False, "mistral_format": False}
    prefix = f"{name}: transformers cannot load it"
    with convert_errors(lambda error: LoadError(f"{prefix}: {' '.join(str(error).split())}")):
        return AutoTokenizer.from_pretrained(name, **options, **hub_options)
