"""Folds SentencePiece's usual stages into one table entry for each character.

The batched kernel takes segments of one word, optionally after a space or a dropped indent. Such a
segment is one pre-token: the Metaspace marker, and each character as the normalizer maps it.
If the pipeline drops all spaces, a segment may have several words, unless offsets are needed.
"""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np

from tokenport.compiler.arrays import CODE_POINT_COUNT, Mask, build_mask
from tokenport.compiler.batched.chars import BMP_CHAR_COUNT, CharMapping, look_up_chars
from tokenport.compiler.batched.streaming import FALLBACK_CLASS, build_transducer
from tokenport.compiler.pre_tokenizers import compile_pre_tokenizer
from tokenport.compiler.stage import CompiledStage
from tokenport.compiler.unicode_tables import find_whitespace
from tokenport.jit import I64
from tokenport.kernels import batched
from tokenport.kernels.batched import IS_SEPARATOR, NEEDS_FALLBACK, BatchedWordTables
from tokenport.kernels.normalizers import precompiled
from tokenport.kernels.normalizers.precompiled import BARRIER
from tokenport.kernels.tables import PRECOMPILED, REPLACE, STRIP, ModelTables

_SEPARATOR, _WHITESPACE, _LETTER, _UNKNOWN, _INNER_WHITESPACE = range(5)
_SPACE_SPLIT = {"type": "Split", "pattern": {"Regex": " +"}, "behavior": "Removed", "invert": False}
_SPACE = ord(" ")
_JOIN_FLAGS = precompiled.ATTACHES | (precompiled.JOIN_TYPES_MASK << precompiled.FOLLOWS_SHIFT)


def compile_batched_unigram(
    stages: Sequence[CompiledStage],
    splitters: Sequence[Mapping[str, Any]],
    tokens: Collection[str],
    model: ModelTables,
) -> BatchedWordTables | None:
    """Takes the pre-tokenizers' configs and the vocabulary. None if the pipeline is unsupported."""
    types = [config["type"] for config in splitters]
    drops_whitespace = types[:1] == ["WhitespaceSplit"]
    drops_space = int(drops_whitespace or _SPACE_SPLIT in splitters[:1])
    if types[drops_space:][:1] != ["Metaspace"] or set(types[drops_space + 1 :]) - {"Split"}:
        return None
    metaspace, last_split_count = splitters[drops_space], len(types) - drops_space - 1
    marker, adds_prefix = metaspace["replacement"], metaspace["prepend_scheme"] == "always"
    if marker not in tokens or (drops_space and not adds_prefix):
        return None

    last_splits = stages[len(stages) - last_split_count :]
    stages = stages[: -sum(len(list(compile_pre_tokenizer(config, False))) for config in splitters)]
    mapping, (is_key, may_join) = CharMapping(), np.zeros((2, BMP_CHAR_COUNT), int)
    has_barriers, was_space = np.zeros((2, BMP_CHAR_COUNT), bool)
    last = next((stage for stage in reversed(stages) if stage.stage_type == PRECOMPILED), None)
    for stage in stages:
        if not _is_barrier_intact(mapping) or (stage is last and stage.rules.get(BARRIER) != ""):
            mapping.is_fallback |= has_barriers
        if stage.stage_type == PRECOMPILED:
            is_enclosed = _apply_precompiled(stage, mapping, is_key, may_join, stage is last)
            has_barriers = (has_barriers | is_enclosed) & (stage is not last)
        elif stage.triggers is not None and _preserves_single_space(stage):
            was_space |= mapping.codes == _SPACE
            mapping.is_fallback |= stage.triggers[mapping.codes] & (mapping.codes != _SPACE)
        elif not mapping.apply_stage(stage):
            return None
    for stage in last_splits:
        if not mapping.apply_stage(stage) or stage.triggers is None or stage.triggers[ord(marker)]:
            return None
    is_space = find_whitespace()[mapping.codes] if drops_whitespace else mapping.codes == _SPACE
    is_token = np.array([chr(code) in tokens for code in mapping.codes.tolist()])
    is_unknown = ~build_mask(map(ord, set("".join(tokens))))[mapping.codes]
    is_unknown &= (model.byte_ids < 0).all()
    is_fallback = mapping.is_fallback | (mapping.codes == ord(marker))
    is_fallback |= ~(is_space | is_token | is_unknown)
    # `advance` checks runs of spaces only in whitespace, and the order of marks only in letters.
    is_fallback |= np.where(is_space, mapping.mark_orders > 0, was_space)
    drops_indents = drops_space and not any(map(_may_replace_spaces, stages))
    space_follows = (_SEPARATOR, _WHITESPACE) if drops_indents else (_SEPARATOR,)
    takes_words = drops_indents and not any(marker in token[1:] for token in tokens)

    def advance(state: Any, column: int, is_key: int, may_join: int, order: int) -> tuple[Any, int]:
        """A state has the previous character's class, `is_key` of Precompiled, and mark order."""
        previous, follows_key, previous_order = state
        if column == _SEPARATOR:
            marks = NEEDS_FALLBACK * (previous in (_WHITESPACE, _INNER_WHITESPACE))
            return (column, 0, 0), marks | batched.ALIVE | IS_SEPARATOR
        if column == _WHITESPACE and takes_words and previous not in space_follows:
            marks = batched.FOLLOWS_GAP if previous == _LETTER else batched.IS_DROPPED
            if not follows_key & may_join:
                return (_INNER_WHITESPACE, is_key, 0), marks
        if column == FALLBACK_CLASS or (column == _WHITESPACE and previous not in space_follows):
            return (_LETTER, 0, 0), NEEDS_FALLBACK
        if column == _WHITESPACE:
            marks = batched.IS_DROPPED if drops_space else batched.STARTS_PRE_TOKEN
            return (column, is_key | (follows_key & may_join), 0), marks
        marks = NEEDS_FALLBACK * bool(follows_key & may_join or 0 < order <= previous_order)
        if previous == _SEPARATOR or (previous == _WHITESPACE and drops_space):
            marks |= batched.NEEDS_MARKER if adds_prefix else NEEDS_FALLBACK
        return (_LETTER, is_key, order), marks | (batched.IS_UNKNOWN * (column == _UNKNOWN))

    conditions = [is_fallback, is_space, is_unknown]
    classes = np.select(conditions, [FALLBACK_CLASS, _WHITESPACE, _UNKNOWN], _LETTER)
    properties = [classes, is_key, may_join, mapping.mark_orders]
    automaton = build_transducer((_SEPARATOR, 0, 0), properties, advance)
    if automaton is None or is_fallback[_SPACE]:
        return None
    codes = np.where(is_space, ord(marker), mapping.codes)
    codes[batched.SEPARATOR_CHAR] = CODE_POINT_COUNT  # No token contains it.
    chars, token_filter = codes | automaton.classes, mapping.build_added_token_filter()
    return BatchedWordTables(chars, *automaton[1:], ord(marker), token_filter)


def _is_barrier_intact(mapping: CharMapping) -> bool:
    code = ord(BARRIER)
    return bool(mapping.codes[code] == code and not mapping.is_fallback[code])


def _apply_precompiled(
    stage: CompiledStage, mapping: CharMapping, is_key: I64, may_join: I64, is_last: bool
) -> Mask:
    """Precompiled maps each character independently, unless a key starts a longer grapheme.

    Adds to `is_key`, and to `may_join` the characters that may join the previous grapheme.
    Unless `is_last`, skips the rules that only enclose a character in barriers. Returns their mask.
    """
    enclosed = {key for key, value in stage.rules.items() if value == BARRIER + key + BARRIER}
    enclosed = {key for key in enclosed if len(key) == 1 and not is_last}
    rules = [(key, value) for key, value in stage.rules.items() if key not in enclosed]
    flags = look_up_chars(stage.char_map, mapping.codes)
    has_barriers = build_mask(map(ord, enclosed))[mapping.codes]
    simple = {ord(key): ord(value) for key, value in rules if len(key) == len(value) == 1}
    is_complex = build_mask([ord(key[-1]) for key, value in rules if {len(key), len(value)} != {1}])
    mapping.is_fallback |= is_complex[mapping.codes] | ((flags & precompiled.PREPEND) != 0)
    is_wide = mapping.codes >= 0x800  # Two such characters are a long grapheme, and share no bit.
    is_key |= (build_mask(simple)[mapping.codes] | has_barriers) * np.where(is_wide, 0b01, 0b11)
    may_join |= ((flags & _JOIN_FLAGS) != 0) * np.where(is_wide, 0b10, 0b11)
    mapping.codes = np.array([simple.get(code, code) for code in mapping.codes.tolist()])
    return has_barriers


def _may_replace_spaces(stage: CompiledStage) -> bool:
    return stage.stage_type == REPLACE and (stage.triggers is None or stage.triggers[_SPACE])


def _preserves_single_space(stage: CompiledStage) -> bool:
    """Whether `stage` keeps one space before a non-space, except at the start of a text."""
    if stage.stage_type != REPLACE:
        return stage.stage_type == STRIP
    class_count, space_class = stage.class_count, int(look_up_chars(stage.char_map, _SPACE))
    row = stage.data[class_count + space_class] >> 1
    transitions = stage.data[row : row + class_count]
    return not np.delete(transitions, space_class).any() and not transitions[space_class] & 1
