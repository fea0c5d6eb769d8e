"""Applies to a pipeline what only its config files specify: added tokens and components."""

import copy
import hashlib
import json
from typing import Any

import orjson

from tokenport.compiler.models.model import get_token_ids
from tokenport.errors import LoadError
from tokenport.loading.classes import SOURCE_LANGUAGES, WHISPER_LANGUAGE_CODES
from tokenport.loading.config_files import Config, ConfigFiles, get_flag
from tokenport.loading.conversion import builders
from tokenport.loading.conversion.builders import FUSE, LOWERCASE, PREPEND_MARKER, STRIP_SPACE
from tokenport.loading.model_info import ModelInfo
from tokenport.loading.special_tokens import ConfiguredTokens
from tokenport.reference.components import flatten_sequence
from tokenport.reference.tokenizer import AddedToken, Reference
from tokenport.runtime.cache import get_cache_directory, load_or_build_file

_MAX_ID_GAP = 1 << 20  # Bounds the tables that have an entry for every id up to the highest.


def apply_overrides(
    reference: Reference, components: Config, tokens: ConfiguredTokens, has_class: bool
) -> Reference:
    """Replaces `components`, by their key in `tokenizer.json`, and adds `tokens`.

    Returns `reference` itself if nothing changes. A changed pipeline is cached on disk.
    """
    current = reference.pipeline_config
    components = {key: value for key, value in components.items() if value != current[key]}
    if not components and _has_all_tokens(reference, tokens, has_class):
        return reference

    def build_content() -> bytes:
        # Scores keep their digits, because JSON parsers round the last bit differently.
        pipeline = json.loads(reference.content, parse_float=orjson.Fragment) | components
        merger = _AddedTokenMerger(reference, pipeline["model"]["vocab"])
        pipeline["added_tokens"] = merger.merge_tokens(tokens, has_class)
        try:
            return orjson.dumps(pipeline)
        except orjson.JSONEncodeError as error:
            raise LoadError(f"tokenizer_config.json: a token is not Unicode: {error}") from None

    key = hashlib.sha256(ascii((reference.digest, tokens, has_class, components)).encode())
    file = get_cache_directory("overrides", __file__) / key.hexdigest()[:32]
    content = load_or_build_file(file, build_content)
    return Reference(content, "the tokenizer with the tokens of tokenizer_config.json")


def _has_all_tokens(reference: Reference, tokens: ConfiguredTokens, has_class: bool) -> bool:
    existing = {token.content: token._asdict() for token in reference.added_tokens}
    flags = {"special": True} if has_class else {}  # A class makes each named token special.
    extra = [{"content": token["content"]} for token in tokens.extra]
    named = [{"content": token["content"], **flags} for token in tokens.named.values()]
    nonempty = (token for token in (*tokens.by_id.values(), *extra, *named) if token["content"])
    return all(token.items() <= existing.get(token["content"], {}).items() for token in nonempty)


class _AddedTokenMerger:
    """A token of the pipeline keeps its id. A new one gets its configured id, if that is free."""

    def __init__(self, reference: Reference, vocabulary: Any) -> None:
        self._vocabulary, self._ids = vocabulary, get_token_ids(vocabulary)
        self._added = {token.content: token for token in reference.added_tokens}
        self._used_ids = {*self._ids.values(), *(token.id for token in self._added.values())}
        self._id_limit, self._max_id = reference.id_limit, reference.id_limit + _MAX_ID_GAP

    def merge_tokens(self, tokens: ConfiguredTokens, has_class: bool) -> list[Config]:
        """Returns the new `added_tokens`. May extend the vocabulary in place."""
        special_tokens = [*tokens.named.values(), *tokens.extra]
        special_contents = {token["content"] for token in special_tokens}
        if has_class:
            self._remove_renamed_tokens(tokens.by_id)
        added_ids = {token.id for token in self._added.values()}
        for token_id, token in tokens.by_id.items():
            # An entry without flags is from `added_tokens.json`, and never replaces an id's entry.
            if token.keys() != {"content"} or token_id not in added_ids:
                self._add_token(token, token_id, token["content"] in special_contents)
        for token in special_tokens:
            if token["content"] not in self._added:
                self._add_token(token | {"special": True}, self._id_limit, is_special=True)
        for content in self._added.keys() & tokens.get_contents().values() if has_class else ():
            self._added[content] = self._added[content]._replace(special=True)

        # The reference ignores the id of an added token that is not in the vocabulary, and numbers
        # such tokens from the vocabulary's size. Any other ids need entries in the vocabulary.
        merged = sorted(self._added.values())
        new_tokens = [token for token in merged if token.content not in self._ids]
        if any(token.id != index for index, token in enumerate(new_tokens, len(self._vocabulary))):
            for new_token in new_tokens:
                self._extend_vocabulary(new_token)
        return [token._asdict() for token in merged]

    def _remove_renamed_tokens(self, by_id: dict[int, Config]) -> None:
        """A class rebuilds its pipeline from the config, which can give an id a new content."""
        configured = {token["content"] for token in by_id.values()}
        for token in list(self._added.values()):
            replacement = by_id.get(token.id, {})
            is_replaced = len(replacement) > 1 and replacement["content"] not in self._added
            if is_replaced and token.content not in configured and token.content not in self._ids:
                del self._added[token.content]
                self._used_ids.remove(token.id)

    def _add_token(self, token: Config, token_id: int, is_special: bool) -> None:
        content = token["content"]
        if content in self._added:
            self._added[content] = self._added[content]._replace(**token)
        elif content:
            free_id = self._id_limit if token_id in self._used_ids else token_id
            if (token_id := self._ids.get(content, free_id)) > self._max_id:
                limit = f"the limit of {self._max_id} for this vocabulary"
                raise LoadError(f"tokenizer_config.json: added token id {token_id} is over {limit}")
            is_special = token.get("special", is_special)
            default = AddedToken(token_id, content, False, False, False, not is_special, is_special)
            self._added[content] = default._replace(**token)
            self._used_ids.add(token_id)
            self._id_limit = max(self._id_limit, token_id + 1)

    def _extend_vocabulary(self, token: AddedToken) -> None:
        if isinstance(self._vocabulary, dict):
            self._vocabulary[token.content] = token.id
            return
        # Unigram ids are list indexes, so empty pieces, which match no text, fill the gap. Reusing
        # a score keeps the minimum score, and with it the penalty for unknown characters.
        score = self._vocabulary[-1][1]
        self._vocabulary += [["", score]] * (token.id - len(self._vocabulary))
        self._vocabulary.append([token.content, score])


def build_prefix_space_overrides(pipeline: Config, add_prefix_space: bool, legacy: bool) -> Config:
    """The components that implement `add_prefix_space`, or none if `pipeline` already does.

    With `legacy`, the text after a special token gets a prefix space too.
    """
    keys = "normalizer", "pre_tokenizer", "post_processor", "decoder"
    components = {key: copy.deepcopy(pipeline[key]) for key in keys}
    normalizers, pre_tokenizers, processors, decoders = map(flatten_sequence, components.values())
    has_flag = any(step.get("add_prefix_space") for step in pre_tokenizers)
    has_scheme = any(step.get("prepend_scheme", "never") != "never" for step in pre_tokenizers)
    if (PREPEND_MARKER in normalizers or has_flag or has_scheme) == add_prefix_space:
        return {}
    scheme = ("always" if legacy else "first") if add_prefix_space else "never"
    for step in (*pre_tokenizers, *processors, *decoders):
        is_byte_level = step["type"] == "ByteLevel" and id(step) in map(id, pre_tokenizers)
        if step["type"] == "Metaspace":
            step["prepend_scheme"] = scheme
        elif step["type"] == "RobertaProcessing" or is_byte_level:
            step["add_prefix_space"] = add_prefix_space
    if builders.REPLACE_SPACES in normalizers:  # The legacy form of SentencePiece's BPE.
        steps = [PREPEND_MARKER] * add_prefix_space
        steps += [step for step in normalizers if step != PREPEND_MARKER]
        components["normalizer"] = {"type": "Sequence", "normalizers": steps}
    if FUSE in decoders:
        steps = [step for step in decoders if step != STRIP_SPACE]
        steps += [STRIP_SPACE] * add_prefix_space
        components["decoder"] = {"type": "Sequence", "decoders": steps}
    return components


def apply_library_changes(reference: Reference, info: ModelInfo, configs: ConfigFiles) -> Reference:
    """Replaces the components that sentence-transformers or a class replaces after loading."""
    components, sentence_config = {}, configs.sentence_config
    normalizers = flatten_sequence(reference.pipeline_config["normalizer"])
    # Before a BertNormalizer that lowercases, the step would change no id and cost speed.
    is_uncased = LOWERCASE in normalizers or (normalizers and normalizers[0].get("lowercase"))
    if get_flag(sentence_config, "do_lower_case", file="sentence_bert_config") and not is_uncased:
        components["normalizer"] = builders.build_sequence("normalizers", [LOWERCASE, *normalizers])
    if info.tokenizer_class in ("WhisperTokenizer", *SOURCE_LANGUAGES):
        components |= _build_language_override(reference, info)
    return apply_overrides(reference, components, ConfiguredTokens({}, [], {}), has_class=False)


def _build_language_override(reference: Reference, info: ModelInfo) -> Config:
    """Each role is named after the key of `tokenizer_config.json` that selects its token."""
    config, name = info.tokenizer_config, str(info.tokenizer_class)
    if name == "WhisperTokenizer":
        language = str(config.get("language") or "").lower()
        language = WHISPER_LANGUAGE_CODES.get(language, language)
        values = {"start": "startoftranscript", "language": language, "task": config.get("task")}
        values["timestamps"] = None if get_flag(config, "predict_timestamps") else "notimestamps"
        tokens = {role: f"<|{value}|>" for role, value in values.items() if value}
        layouts = f"{' '.join(tokens)} A eos", f"{' '.join(tokens)} A B:1 eos:1"
    else:
        language = str(config.get("src_lang") or SOURCE_LANGUAGES[name])
        has_delimiters = name == "SeamlessM4TTokenizer" and "__" not in language
        tokens = {"src_lang": f"__{language}__" if has_delimiters else language}
        layouts = "src_lang A eos", "src_lang A B eos"
        is_legacy = name == "NllbTokenizer" and get_flag(config, "legacy_behaviour")
        if is_legacy or name == "MBartTokenizer":
            layouts = "A eos src_lang", "A B eos src_lang"
        if not config.get("src_lang") and reference.find_token_id(tokens["src_lang"]) is None:
            return {}  # A custom vocabulary keeps its own template.
    tokens["eos"], roles, ids = info.special_tokens.get("eos_token", "</s>"), {}, {}
    for role, token in tokens.items():
        if (token_id := reference.find_token_id(token)) is None:
            raise LoadError(f"tokenizer_config.json: {role} {token!r:.40} is not in the vocabulary")
        roles[f"{role}_token"], ids[token] = token, token_id
    return {"post_processor": builders.build_template(layouts, roles, ids)}
