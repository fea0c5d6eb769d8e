"""Compiles a whole tokenizer, or returns the reason that the kernels cannot run it."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import orjson

from tokenport.compiler import unicode_tables
from tokenport.compiler.added_tokens import compile_added_tokens
from tokenport.compiler.arrays import EMPTY_I64, Mask, UnsupportedError, build_mask
from tokenport.compiler.batched.bpe import compile_batched_bpe
from tokenport.compiler.batched.scan import assume_no_added_tokens, compile_scan
from tokenport.compiler.batched.unigram import compile_batched_unigram
from tokenport.compiler.batched.wordpiece import compile_batched_wordpiece
from tokenport.compiler.boundaries.rules import BoundaryRule
from tokenport.compiler.boundaries.trigrams import compute_trigram_flags
from tokenport.compiler.models.byte_level import BYTE_TO_CHAR
from tokenport.compiler.models.model import compile_model, get_token_ids, list_seed_segments
from tokenport.compiler.normalizers import compile_normalizer
from tokenport.compiler.pre_tokenizers import compile_pre_tokenizer
from tokenport.compiler.stage import CompiledStage, pack_stages
from tokenport.jit import I64, U8
from tokenport.kernels.batched import BatchedBpeTables, BatchedWordTables, ScanTables
from tokenport.kernels.lookups import NOT_FOUND
from tokenport.kernels.normalizers.rewrites import IF_ABSENT
from tokenport.kernels.tables import BPE, PREFIX, SPLIT, STRIP, UNIGRAM, BoundaryTables, Pipeline
from tokenport.reference.components import flatten_sequence
from tokenport.reference.tokenizer import Reference
from tokenport.runtime.log import log

# One element for the aligned character, and up to four for the model.
_BASE_SCRATCH_PER_BYTE = 5
_BERT_COMPONENTS = ["BertNormalizer", "BertPreTokenizer", "WordPiece"]


class CompiledTokenizer(NamedTuple):
    pipeline: Pipeline
    boundaries: BoundaryTables
    word_boundaries: BoundaryTables
    """Only the boundaries between pre-tokens, for calls that return word ids."""
    scan: ScanTables
    word_scan: ScanTables
    batched: BatchedBpeTables | BatchedWordTables | None
    seeds: U8
    """The segments that seed the memo, concatenated, with the most frequent last."""
    seed_offsets: I64

    def get_boundaries(self, with_words: bool) -> BoundaryTables:
        return self.word_boundaries if with_words else self.boundaries


def compile_cached(reference: Reference) -> CompiledTokenizer | str:
    """The tables from the disk cache, or the reason that the model cannot be compiled."""

    def build_tables() -> CompiledTokenizer | str:
        log.info("compiling the tokenizer's tables; this happens once")
        try:
            return compile_tokenizer(reference.tokenizer)
        except UnsupportedError as error:
            return f"no kernel for {error}"

    return reference.load_or_build("tables", __file__, build_tables)


def find_offset_trimmers(post_processor: Mapping[str, Any] | None) -> list[Mapping[str, Any]]:
    return [config for config in flatten_sequence(post_processor) if config.get("trim_offsets")]


def compile_tokenizer(reference: Any) -> CompiledTokenizer:
    # `to_str` has no legacy forms, and has the reference's rounding of Unigram scores.
    config = orjson.loads(reference.to_str())
    vocabulary = get_token_ids(config["model"]["vocab"])
    max_id = max([0, *vocabulary.values(), *(token["id"] for token in config["added_tokens"])])
    if max_id > NOT_FOUND - 2:
        raise UnsupportedError(f"the token id {max_id}; the limit is {NOT_FOUND - 2}")
    pre_tokenizers = flatten_sequence(config["pre_tokenizer"])
    component_types = [component["type"] for component in (*pre_tokenizers, config["model"])]
    normalizer_types = [component["type"] for component in flatten_sequence(config["normalizer"])]
    byte_level = component_types[-2:] == ["ByteLevel", "BPE"]
    stages = list(_compile_text_stages(config, reference))
    for position, component in enumerate(pre_tokenizers, 1):
        stages += compile_pre_tokenizer(component, byte_level and position == len(pre_tokenizers))
    model, model_rule, drops_text = compile_model(config["model"], vocabulary, byte_level)

    trimmers, trimmed_chars = find_offset_trimmers(config["post_processor"]), build_mask([])
    keeps_space = any(trimmer["add_prefix_space"] for trimmer in trimmers)
    if trimmers:
        if len(trimmers) > 1 or model.model_type == UNIGRAM or (keeps_space and drops_text):
            raise UnsupportedError("trim_offsets twice, with Unigram, or with BPE that drops text")
        trimmed_chars = unicode_tables.find_whitespace() | build_mask([ord(BYTE_TO_CHAR[32])])
    stage_types = [stage.stage_type for stage in stages]
    has_prefix = any(stage.stage_type == PREFIX and stage.mode != IF_ABSENT for stage in stages)
    depends_on_start = keeps_space or has_prefix or STRIP in stage_types
    scratch_per_byte = _BASE_SCRATCH_PER_BYTE + sum(each > SPLIT for each in stage_types)
    packed = pack_stages(stages, trimmed_chars)
    trim_counts = _count_trimmed_chars(vocabulary, trimmed_chars) if trimmers else EMPTY_I64
    pipeline = Pipeline(packed, model, trim_counts, keeps_space, depends_on_start, scratch_per_byte)
    word_rule = replace(BoundaryRule.from_constant(False), needs_left=keeps_space)
    boundaries, scan = word_boundaries, word_scan = _prove_boundaries(stages, word_rule)
    if model_rule.safe.any():
        boundaries, scan = _prove_boundaries(stages, replace(model_rule, needs_left=keeps_space))
    batched: BatchedBpeTables | BatchedWordTables | None = None
    if model.model_type == BPE:
        batched = compile_batched_bpe(stages, model.bpe)
    elif model.model_type == UNIGRAM:
        batched = compile_batched_unigram(stages, pre_tokenizers, vocabulary, model)
    elif [*normalizer_types, *component_types] == _BERT_COMPONENTS:
        batched = compile_batched_wordpiece(stages, reference.normalizer.normalize_str)
    segments = list_seed_segments(config["model"], vocabulary, "ByteLevel" in component_types)[::-1]
    seeds = np.frombuffer(b"".join(segments), np.uint8), np.cumsum([0, *map(len, segments)])
    boundary_tables = boundaries, word_boundaries, scan, word_scan
    return CompiledTokenizer(pipeline, *boundary_tables, batched, *seeds)


def _compile_text_stages(config: Mapping[str, Any], reference: Any) -> Iterator[CompiledStage]:
    """The stages before the pre-tokenizer: added tokens, normalizers, normalized added tokens."""
    if tokens := [token for token in config["added_tokens"] if not token["normalized"]]:
        yield compile_added_tokens(tokens, str)
    for normalizer in flatten_sequence(config["normalizer"]):
        yield from compile_normalizer(normalizer)
    if tokens := [token for token in config["added_tokens"] if token["normalized"]]:
        normalize = reference.normalizer.normalize_str if config["normalizer"] else str
        yield compile_added_tokens(tokens, normalize)


def _prove_boundaries(
    stages: Sequence[CompiledStage], model_rule: BoundaryRule
) -> tuple[BoundaryTables, ScanTables]:
    """Propagates `model_rule` from the last stage to the first, which gives a rule for raw text."""
    # The two lists differ only in their first `count` stages, so the rest is propagated once.
    stages_outside_tokens, count = assume_no_added_tokens(stages)
    shared_rule = _derive_input_rule(stages[count:], model_rule)

    def derive_tables(stages: Sequence[CompiledStage]) -> tuple[BoundaryRule, U8]:
        rule = _derive_input_rule(stages[:count], shared_rule)
        # A boundary after a space may be safe, but the space would be one more segment to look up.
        useful_rule = rule & ~BoundaryRule.from_masks(build_mask(map(ord, " \t")), None)
        return useful_rule, useful_rule.build_byte_pair_table(compute_trigram_flags(stages, rule))

    rule, pairs = derive_tables(stages)
    scan = compile_scan(stages, pairs, derive_tables(stages_outside_tokens)[1] if count else pairs)
    return BoundaryTables(pairs, *rule.build_char_tables()), scan


def _derive_input_rule(stages: Sequence[CompiledStage], rule: BoundaryRule) -> BoundaryRule:
    for stage in reversed(stages):
        rule = stage.derive_input_rule(rule)
    return rule


def _count_trimmed_chars(vocabulary: Mapping[str, int], trimmed_chars: Mask) -> I64:
    """By id: the counts of leading (low 32 bits) and trailing (high bits) `trimmed_chars`."""
    chars = "".join(map(chr, np.flatnonzero(trimmed_chars)))
    counts = np.zeros(max(vocabulary.values()) + 1, np.int64)
    for token, token_id in vocabulary.items():
        leading_count = len(token) - len(token.lstrip(chars))
        counts[token_id] = leading_count | ((len(token) - len(token.rstrip(chars))) << 32)
    return counts
