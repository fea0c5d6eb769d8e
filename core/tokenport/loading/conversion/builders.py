"""Builds a `tokenizer.json` of version 1.0, and its components, as JSON values."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from tokenport.errors import LoadError
from tokenport.loading.config_files import Config

MAX_ID_COUNT = 1 << 22
MARKER = "▁"  # SentencePiece's replacement for a space.
LOWERCASE, FUSE = {"type": "Lowercase"}, {"type": "Fuse"}
PREPEND_MARKER: Config = {"type": "Prepend", "prepend": MARKER}
REPLACE_SPACES = {"type": "Replace", "pattern": {"String": " "}, "content": MARKER}
STRIP_SPACE: Config = {"type": "Strip", "content": " ", "start": 1, "stop": 0}
WORDPIECE_DECODER = {"type": "WordPiece", "prefix": "##", "cleanup": True}
BERT_TEMPLATE = "cls A sep", "cls A sep B:1 sep:1"


class Conversion(NamedTuple):
    """A `tokenizer.json`, and its source's other metadata as keys of the two config files."""

    pipeline: Config
    tokenizer_config: Config = {}  # noqa: RUF012
    config: Config = {}  # noqa: RUF012


def build_pipeline(
    model: Config,
    normalizers: Sequence[Config] = (),
    pre_tokenizers: Sequence[Config] = (),
    post_processor: Config | None = None,
    decoder: Config | None = None,
    added_tokens: Iterable[Config] = (),
) -> Config:
    """The reference ignores the `id` of an added token, so each must be in `model` too."""
    ids = model["vocab"].values() if isinstance(model["vocab"], dict) else [0]
    if not (ids and 0 <= min(ids) <= max(ids) < MAX_ID_COUNT):
        raise LoadError(f"the vocabulary is empty, or has ids outside 0 to {MAX_ID_COUNT - 1}")
    fields: Config = {"version": "1.0", "added_tokens": sorted(added_tokens, key=lambda t: t["id"])}
    fields["normalizer"] = build_sequence("normalizers", normalizers)
    fields["pre_tokenizer"] = build_sequence("pretokenizers", pre_tokenizers)
    return fields | {"post_processor": post_processor, "decoder": decoder, "model": model}


def build_sequence(key: str, steps: Sequence[Config]) -> Config | None:
    return {"type": "Sequence", key: list(steps)} if len(steps) > 1 else next(iter(steps), None)


def build_added_token(token_id: int, content: str, special: bool = True, **flags: bool) -> Config:
    default_flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    return {"id": token_id, "content": content, "special": special} | default_flags | flags


def build_bpe(ids: Mapping[str, int], merges: Iterable[Sequence[str]], **options: Any) -> Config:
    return {"type": "BPE", "vocab": ids, "merges": list(merges), **options}


def build_wordpiece(ids: Config, roles: Mapping[str, str], max_word_length: int = 100) -> Config:
    model = {"type": "WordPiece", "vocab": ids, "unk_token": get_role_token("unk", roles, ids)[0]}
    return model | {"continuing_subword_prefix": "##", "max_input_chars_per_word": max_word_length}


def build_bert_normalizer(lowercase: bool, strip_accents: bool | None, chinese: bool) -> Config:
    normalizer = {"type": "BertNormalizer", "clean_text": True, "handle_chinese_chars": chinese}
    return normalizer | {"strip_accents": strip_accents, "lowercase": lowercase}


def build_replace(pattern: str, content: str, pattern_type: str = "String") -> Config:
    return {"type": "Replace", "pattern": {pattern_type: pattern}, "content": content}


def build_split(pattern: str, behavior: str = "Isolated", invert: bool = False) -> Config:
    return {"type": "Split", "pattern": {"Regex": pattern}, "behavior": behavior, "invert": invert}


def build_metaspace(marker: str, scheme: str, split: bool = False) -> Config:
    return {"type": "Metaspace", "replacement": marker, "prepend_scheme": scheme, "split": split}


def build_byte_level(add_prefix_space: bool = False, use_regex: bool = False) -> Config:
    """Valid as a pre-tokenizer and as a decoder."""
    flags = {"add_prefix_space": add_prefix_space, "trim_offsets": True, "use_regex": use_regex}
    return {"type": "ByteLevel", **flags}


def build_marker_decoder(strips_prefix: bool) -> Config:
    steps = [build_replace(MARKER, " "), {"type": "ByteFallback"}, FUSE]
    return {"type": "Sequence", "decoders": [*steps, STRIP_SPACE] if strips_prefix else steps}


def build_bos_eos_layouts(adds_bos: bool, adds_eos: bool) -> tuple[str, str]:
    """The layouts for `build_template` in which each text has its own `bos` and `eos`."""
    first, second = (["bos"] * adds_bos + [text] + ["eos"] * adds_eos for text in "AB")
    return " ".join(first), " ".join([*first, *(f"{name}:1" for name in second)])


def build_template(layouts: tuple[str, str], roles: Mapping[str, str], ids: Config) -> Config:
    """`layouts` is for one text and for a pair. Words are `A`, `B` or a role, and `:type_id`."""
    tokens = {}

    def build_item(word: str) -> Config:
        name, _, type_id = word.partition(":")
        if name in ("A", "B"):
            return {"Sequence": {"id": name, "type_id": int(type_id or 0)}}
        token, token_id = get_role_token(name, roles, ids)
        tokens[token] = {"id": token, "ids": [token_id], "tokens": [token]}
        return {"SpecialToken": {"id": token, "type_id": int(type_id or 0)}}

    single, pair = (list(map(build_item, layout.split())) for layout in layouts)
    return {"type": "TemplateProcessing", "single": single, "pair": pair, "special_tokens": tokens}


def get_role_token(role: str, roles: Mapping[str, str], ids: Mapping[str, int]) -> tuple[str, int]:
    if (token := roles.get(f"{role}_token")) is None:
        raise LoadError(f"the model needs a {role}_token, and none is configured")
    if token not in ids:
        raise LoadError(f"the {role}_token {token!r} is not in the vocabulary")
    return token, ids[token]
