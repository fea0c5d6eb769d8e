"""JSON files: `tokenizer.json` 1.0, version 2.0 as `tokenizers` 1.x saves it, and tekken."""

import re
from typing import Any

from tokenport.compiler.models.model import get_token_ids
from tokenport.errors import LoadError
from tokenport.loading.config_files import Config, parse_json_object
from tokenport.loading.conversion import builders, patterns
from tokenport.loading.formats import base, tekken
from tokenport.reference.tokenizer import Reference

_NAME_PATTERNS, _FILE_SETS = ("*.json",), ("tokenizer.json", "tekken.json")
_NOT_VERSION_1 = re.compile(rb'"version"\s*:\s*"2\.0"|"default_vocab_size"|"num_vocab_tokens"')
# Fields that are optional in version 2.0 and required in version 1.0.
_DEFAULT_FIELDS: dict[str, Config] = {
    "Split": {"behavior": "Isolated", "invert": False},
    "Digits": {"individual_digits": False},
    "ByteLevel": builders.build_byte_level(),
}
_NO_LIMIT = (1 << 31) - 1


def _read_file(file: base.VocabularyFile) -> base.LoadedPipeline:
    """A cached load must not parse the file, so its head and tail select what to try first."""
    content, version_1_error = file.read_bytes(), None
    if not _NOT_VERSION_1.search(content[: base.HEAD_BYTES * 4] + content[-base.HEAD_BYTES :]):
        try:
            return base.LoadedPipeline(Reference(content, str(file.path)), {}, {})
        except LoadError as error:
            version_1_error = error

    def convert_json(_cache_key: bytes) -> builders.Conversion:
        fields = parse_json_object(file.path, file.read_text())
        if "vocab" in fields and "config" in fields:
            return tekken.convert_fields(fields)
        if not isinstance(fields.get("model"), dict):
            raise LoadError("not a tokenizer.json, as it has no `model`")
        if (version := fields.get("version", "1.0")) == "2.0":
            return _convert_version_2(fields)
        if version != "1.0":
            raise LoadError(f"format version {version!r:.40} is not supported, only 1.0 and 2.0")
        if version_1_error:
            raise version_1_error
        return builders.Conversion(fields)

    return base.convert_cached(file.path, convert_json, content)


FORMAT = base.FileFormat(
    "a JSON file", _read_file, base.JSON_SIGNATURE, _NAME_PATTERNS, _FILE_SETS, is_text=True
)


def _convert_version_2(fields: Config) -> builders.Conversion:
    model, added_tokens = dict(fields["model"]), fields.get("added_tokens") or []
    if model.get("max_input_chars_per_word", 0) is None:
        model["max_input_chars_per_word"] = _NO_LIMIT
    pre_tokenizer = _downgrade_node(fields.get("pre_tokenizer"))
    steps = pre_tokenizer.get("pretokenizers", [pre_tokenizer]) if pre_tokenizer else []
    steps = _prepend_piece_normalizer(fields.get("piece_normalizer"), steps)
    if model.pop("byte_level", False):
        steps.append(builders.build_byte_level())
    pipeline = builders.build_pipeline(model, pre_tokenizers=steps)
    pipeline["added_tokens"] = added_tokens  # Their order determines their ids, in both versions.
    pipeline |= {key: _downgrade_node(fields.get(key)) for key in ("normalizer", "decoder")}
    pipeline |= {key: fields.get(key) for key in ("padding", "truncation")}
    if (processor := fields.get("post_processor")) is not None:
        pipeline["post_processor"] = _convert_template(processor, model["vocab"], added_tokens)
    return builders.Conversion(pipeline, dict(fields.get("role_to_token") or {}))


def _downgrade_node(node: Any) -> Any:
    """Converts a JSON value within a version 2.0 component to version 1.0, recursively."""
    match node:
        case {"Regex": {"pattern": pattern, "syntax": "fancy_regex"}}:
            return {"Regex": patterns.from_fancy_regex(pattern)}
        case {"Regex": {"pattern": pattern, "syntax": "oniguruma"}}:
            return {"Regex": pattern}
        case {"Regex": _}:
            raise LoadError("a pattern's syntax is neither fancy_regex nor oniguruma")
        case {"type": "BertPreTokenizer"}:
            return builders.build_split(patterns.BERT_WORDS, "Removed", invert=True)
        case {"type": "Punctuation"}:
            return builders.build_split(patterns.PUNCTUATION, node.get("behavior", "Isolated"))
        case dict():
            fields = {key: _downgrade_node(value) for key, value in node.items()}
            return _DEFAULT_FIELDS.get(node.get("type", ""), {}) | fields
        case list():
            return list(map(_downgrade_node, node))
    return node


def _prepend_piece_normalizer(normalizer: Config | None, steps: list[Config]) -> list[Config]:
    """Version 1.0 expresses a `piece_normalizer` as the first of the pre-tokenizer's `steps`."""
    match normalizer:
        case None:
            return steps
        case {"type": "PrefixSpace"}:
            return [builders.build_metaspace(" ", "always"), *steps]
        case {"type": "Metaspace", "replacement": marker, "prepend": prepend}:
            at_marker = builders.build_split("", "MergedWithNext") | {"pattern": {"String": marker}}
            splits = steps[:1] == [at_marker]
            steps = [builders.build_metaspace(marker, prepend, splits), *steps[splits:]]
            if normalizer["whitespace_match"] == "only_space":
                return steps
            if normalizer["whitespace_match"] == "any_unicode" and splits and prepend == "always":
                return [{"type": "WhitespaceSplit"}, *steps]
    raise LoadError("its piece_normalizer has no equivalent in `tokenizers` 0.23")


def _convert_template(processor: Config, vocabulary: Any, added_tokens: list[Config]) -> Config:
    if processor["type"] != "TemplateProcessing":
        raise LoadError(f"version 2.0 has no post-processor {processor['type']!r:.40}")
    ids = get_token_ids(vocabulary) | {t["content"]: t["id"] for t in added_tokens}
    tokens, roles = {token_id: token for token, token_id in ids.items()}, {}

    def build_layout(key: str) -> str:
        words = []
        for item in processor[key]:
            item_ids = [] if "seq" in item else item["ids"]
            roles.update({f"{token_id}_token": tokens[token_id] for token_id in item_ids})
            names = [item["seq"]] if "seq" in item else item_ids
            words += [f"{name}:{item.get('type_id', 0)}" for name in names]
        return " ".join(words)

    return builders.build_template((build_layout("single"), build_layout("pair")), roles, ids)
