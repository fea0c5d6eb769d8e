"""Resolves a model's defaults from its pipeline, its config files and its class."""

import json
from dataclasses import dataclass, field
from hashlib import sha256
from typing import Any

from tokenport.errors import LoadError
from tokenport.loading.classes import TEXT_CONFIGS, ClassDefaults, get_class_name, get_model_type
from tokenport.loading.config_files import Config, ConfigFiles, get_flag, parse_chat_templates
from tokenport.loading.special_tokens import ConfiguredTokens
from tokenport.options import Side
from tokenport.reference.tokenizer import Reference

_TEXT_CONFIG_KEYS = ("thinker_config", "text_config", "llm_config", "language_config", "decoder")
_CONTEXT_LENGTH_KEYS = (
    *("max_position_embeddings", "n_positions", "max_seq_len", "seq_length", "seq_len"),
    *("max_target_positions", "max_sequence_length", "max_seq_length"),
)
_UNHASHED = (  # Names in `ModelInfo` or its `image_config`, whose other keys are hashed singly.
    *("source", "revision", "tokenizer_file", "tokenizer_class", "tokenizer_config", "id_limit"),
    *("model_vocab_size", "image_config", "_name_or_path", "image_mean", "image_std", "resample"),
    "digest",
)
# The position ids of these model types start at 2, after their pad id of 1.
_OFFSET_POSITION_TYPES = (
    *("camembert", "data2vec-text", "esm", "ibert", "longformer", "luke", "mpnet", "xmod"),
    *("roberta", "roberta-prelayernorm", "xlm-roberta", "xlm-roberta-xl"),
)


@dataclass(frozen=True)
class ModelInfo:
    vocab_size: int
    """The token count. If the ids have gaps, some ids are higher."""
    max_length: int | None
    pad_token_id: int
    special_tokens: dict[str, str]
    """The named special tokens, such as `{"bos_token": "<s>"}`."""
    padding_side: Side
    truncation_side: Side
    chat_templates: dict[str, str]
    """By name; an unnamed template is `default`."""
    extra_special_tokens: tuple[str, ...] = ()
    """The special tokens without a name."""
    eos_token_ids: tuple[int, ...] = ()
    """The ids that end a generation, from `generation_config.json` or else `config.json`."""
    split_special_tokens: bool = False
    takes_type_ids: bool = False
    model_vocab_size: int = 0
    """The model can emit every id below this, even one without a token. 0 if unknown."""
    id_limit: int = 0
    """One more than the highest id that has a token or that the model can emit."""
    model_type: str | None = None
    architectures: tuple[str, ...] = ()
    tokenizer_class: str | None = None
    tokenizer_config: Config = field(default_factory=dict, repr=False)
    image_config: Config = field(default_factory=dict, repr=False)
    """The settings of the model's image processor; empty if it has none."""
    source: str = ""
    tokenizer_file: str = ""
    """The name of the vocabulary file."""
    mistral_file: tuple[str, bytes] | None = field(default=None, repr=False)
    """The name and content of the file with which `mistral-common` renders this model's chats."""
    lacks_mistral_weights: bool = False
    """The model is known to lack `consolidated*.safetensors`, by which vLLM detects Mistral's."""
    revision: str | None = None
    """The commit, for a model from the hub."""
    digest: str = ""
    """The SHA-256 of the pipeline, as a `tokenizer.json`."""
    canonical_digest: str = ""  # Is independent of that file's formatting.
    prompts: dict[str, str] = field(default_factory=dict)
    """An embedding model's prefixes by name, from `config_sentence_transformers.json`."""
    default_prompt_name: str | None = None
    chat_template_kwargs: Config = field(default_factory=dict)
    """Default template variables, which a request can override."""
    has_template_override: bool = False
    """`chat_templates` replaces the model's own chat format, even a built-in renderer."""

    @property
    def fingerprint(self) -> str:
        """The SHA-256 of all that determines ids: every field that is not in `_UNHASHED`."""
        values = {k: v for k, v in (self.image_config | vars(self)).items() if k not in _UNHASHED}
        # A template may print a variable's object, so the order of its keys is retained.
        values["chat_template_kwargs"] = sorted(map(ascii, self.chat_template_kwargs.items()))
        values["is_kimi"] = "tokenization_kimi" in str(self.tokenizer_config.get("auto_map"))
        document = json.dumps(values, sort_keys=True, default=lambda data: sha256(data).hexdigest())
        return sha256(document.encode()).hexdigest()


def build_model_info(
    reference: Reference, configs: ConfigFiles, defaults: ClassDefaults, tokens: ConfiguredTokens
) -> ModelInfo:
    tokenizer_config, config, _ = configs
    pipeline, special_tokens = reference.pipeline_config, tokens.get_contents()
    padding, truncation = pipeline["padding"] or {}, pipeline["truncation"] or {}
    # Padding that was enabled without a token is saved as `[PAD]` and 0, whatever the vocabulary.
    if padding and reference.find_token_id(padding["pad_token"]) == padding["pad_id"]:
        special_tokens.setdefault("pad_token", padding["pad_token"])
    input_names = _get_strings(tokenizer_config, "model_input_names")
    sizes = _get_text_config(config).get("vocab_size"), config.get("vocab_size")
    model_vocab_size = _parse_size(sizes[0]) or _parse_size(sizes[1]) or 0
    eos_ids = config.get("generation_eos_token_id", config.get("eos_token_id"))
    eos_ids = eos_ids if isinstance(eos_ids, list) else [eos_ids]
    return ModelInfo(
        vocab_size=reference.vocab_size,
        max_length=_resolve_max_length(*configs),
        pad_token_id=_resolve_pad_id(reference, config, special_tokens),
        special_tokens=special_tokens,
        padding_side=_get_side(tokenizer_config, "padding_side", padding, defaults.padding_side),
        truncation_side=_get_side(tokenizer_config, "truncation_side", truncation, "right"),
        chat_templates=parse_chat_templates(tokenizer_config.get("chat_template")),
        extra_special_tokens=tuple(token["content"] for token in tokens.extra),
        eos_token_ids=tuple(value for value in eos_ids if type(value) is int),
        split_special_tokens=get_flag(tokenizer_config, "split_special_tokens"),
        takes_type_ids="token_type_ids" in input_names if input_names else defaults.takes_type_ids,
        model_vocab_size=model_vocab_size,
        id_limit=max(reference.id_limit, model_vocab_size),
        model_type=get_model_type(config),
        architectures=_get_strings(config, "architectures"),
        tokenizer_class=get_class_name(configs),
        tokenizer_config=tokenizer_config,
        **_parse_prompts(configs.sentence_config),
    )


def _parse_prompts(sentence_config: Config) -> Config:
    prompts, name = sentence_config.get("prompts") or {}, sentence_config.get("default_prompt_name")
    file = "config_sentence_transformers.json"
    try:
        prompts = {key: (text or "").encode().decode() for key, text in prompts.items()}
    except (AttributeError, UnicodeError):
        raise LoadError(f"{file}: prompts must map names to Unicode strings") from None
    if name not in (None, "query", "document", *prompts):  # These two default to empty prompts.
        raise LoadError(f"{file}: default_prompt_name {name!r:.40} is not in prompts")
    return {"prompts": prompts, "default_prompt_name": name if name in prompts else None}


def _get_strings(config: Config, key: str) -> tuple[str, ...]:
    return tuple(map(str, value)) if isinstance(value := config.get(key), list | tuple) else ()


def _get_side(tokenizer_config: Config, key: str, component: Config, default: Side) -> Side:
    side: Side = tokenizer_config.get(key) or component.get("direction", default).lower()
    if side not in ("left", "right"):
        raise LoadError(f"tokenizer_config.json: {key} must be 'left' or 'right', not {side!r:.40}")
    return side


def _resolve_pad_id(reference: Reference, config: Config, tokens: dict[str, str]) -> int:
    special_ids, eos_ids = reference.special_token_ids, config.get("eos_token_id")
    candidates = (
        reference.find_token_id(tokens["pad_token"]) if tokens.get("pad_token") else None,
        config.get("pad_token_id"),
        (reference.pipeline_config["padding"] or {}).get("pad_id"),
        *map(special_ids.get, ("<pad>", "[PAD]")),
        reference.find_token_id(tokens["eos_token"]) if tokens.get("eos_token") else None,
        *(eos_ids if isinstance(eos_ids, list) else [eos_ids]),
        # A tokenizer.json without config files names no end-of-sequence token; these are common.
        *map(special_ids.get, ("</s>", "<|endoftext|>", "<|end_of_text|>", "<eos>")),
    )
    return next((value for value in candidates if type(value) is int and 0 <= value < 2**31), 0)


def _resolve_max_length(tokenizer_config: Config, config: Config, sentence: Config) -> int | None:
    key = "model_max_length" if "model_max_length" in tokenizer_config else "max_len"
    length = _get_length(tokenizer_config, key, "tokenizer_config.json")
    trained_length = _get_length(sentence, "max_seq_length", "sentence_bert_config.json")
    return trained_length or _find_min_size(length, _get_context_length(_get_text_config(config)))


def _get_text_config(config: Config) -> Config:
    """A multimodal model nests the config of its language model."""
    for key in _TEXT_CONFIG_KEYS:
        if isinstance(nested := config.get(key), dict) and nested:
            return _get_text_config(TEXT_CONFIGS.get(get_model_type(nested) or "", {}) | nested)
    return config


def _get_context_length(config: Config) -> int | None:
    """Follows vLLM's derivation of its default `max_model_len`."""
    model_type, lengths = get_model_type(config) or "", map(config.get, _CONTEXT_LENGTH_KEYS)
    if not (length := _parse_size(config.get("model_max_length")) or _find_min_size(*lengths)):
        return None
    if model_type in _OFFSET_POSITION_TYPES and config.get("position_embedding_type") != "rotary":
        return _parse_size(length - 2)
    if not isinstance(ropes := config.get("rope_scaling") or config.get("rope_parameters"), dict):
        return length
    factor: float = 1
    # There is one RoPE config for each layer type, or a single one.
    for rope in [value for value in ropes.values() if isinstance(value, dict)] or [ropes]:
        rope_type = rope.get("rope_type") or rope.get("type")
        if rope_type in ("longrope", "su"):
            return _parse_size(config.get("original_max_position_embeddings")) or length
        # For these two, the configured length is already scaled.
        if rope_type != "llama3" and "gemma3" not in model_type and _parse_size(rope.get("factor")):
            factor = float(rope["factor"])
            if rope_type == "yarn":
                length = _parse_size(rope.get("original_max_position_embeddings")) or length
    return _parse_size(length * factor)


def _get_length(config: Config, key: str, file: str) -> int | None:
    if not isinstance(length := config.get(key), int | float | None):
        raise LoadError(f"{file}: {key} must be a number, not {length!r:.40}")
    return _parse_size(length)


def _find_min_size(*values: Any) -> int | None:
    return min(filter(None, map(_parse_size, values)), default=None)


def _parse_size(value: Any) -> int | None:
    """None for -1 or a huge number, which mean "unlimited". Some files quote the number."""
    if isinstance(value, str) and value.isdecimal():
        value = float(value)
    return int(value) if type(value) in (int, float) and 1 <= value < 2**31 else None
