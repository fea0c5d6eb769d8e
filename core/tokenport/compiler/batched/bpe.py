"""Folds the stages and a BPE model's alphabet into one table entry for each character."""

from collections.abc import Sequence

import numpy as np

from tokenport.compiler.arrays import CODE_POINT_COUNT
from tokenport.compiler.batched.chars import BMP_CHAR_COUNT, CharMapping, look_up_chars
from tokenport.compiler.batched.streaming import FALLBACK_CLASS, compile_streaming_split
from tokenport.compiler.patterns.automaton import DEAD, Automaton
from tokenport.compiler.stage import CompiledStage
from tokenport.jit import I32, I64
from tokenport.kernels import batched
from tokenport.kernels.batched import NO_PAIR, POSITION_BITS, SEPARATOR_CHAR, BatchedBpeTables
from tokenport.kernels.lookups import CODE_BITS, CODE_MASK
from tokenport.kernels.models.bpe_symbols import SYMBOL_MASK, TOP_SHIFT
from tokenport.kernels.tables import BpeTables

_ASCII, _PLACEHOLDER_SYMBOL = 0x80, 1
_NON_ASCII_BYTES = [*range(_ASCII, 0xC0), *range(0xC2, 0xF0)]


def compile_batched_bpe(stages: Sequence[CompiledStage], bpe: BpeTables) -> BatchedBpeTables | None:
    """Returns None if ordinary text would need the general pipeline."""
    mapping, pattern = CharMapping(), stages[-1].isolated_pattern if stages else None
    is_supported = all(map(mapping.apply_stage, stages[:-1] if pattern else stages))
    if not is_supported or mapping.is_fallback[ord(" ")] or bpe.affix_flags or bpe.drops_bytes:
        return None
    symbols, values = bpe.symbols & SYMBOL_MASK, look_up_chars(bpe.char_symbols, mapping.codes)
    byte_symbols = symbols[bpe.byte_symbols[:256]]
    chars = symbols[values & CODE_MASK] | ((values >> CODE_BITS) << batched.CONFLICTS_SHIFT)

    # One missing non-ASCII byte counts against all non-ASCII characters.
    lacks_byte = np.full(BMP_CHAR_COUNT, not byte_symbols[_NON_ASCII_BYTES].all())
    lacks_byte[:_ASCII] = byte_symbols[:_ASCII] == 0
    # The kernel reads bytes from the raw text, so a character that needs them must be unchanged.
    needs_bytes = (chars == 0) | bool(bpe.byte_level) | bool(len(bpe.word_trie))
    is_changed = mapping.codes != np.arange(BMP_CHAR_COUNT)
    is_fallback = mapping.is_fallback | (needs_bytes & is_changed) | ((chars == 0) & lacks_byte)
    chars[:_ASCII] = np.where(chars[:_ASCII], chars[:_ASCII], byte_symbols[:_ASCII])
    chars[is_fallback] = _PLACEHOLDER_SYMBOL

    if pattern is None:  # The whole text is one match.
        transitions = np.array([[DEAD, DEAD], [DEAD, 2], [DEAD, 2]], np.int32)
        accepts = np.array([[False, False], [False, False], [True, True]])
        pattern = Automaton(np.ones(CODE_POINT_COUNT, np.int32), transitions, accepts)
    classes = np.where(is_fallback, FALLBACK_CLASS, pattern.classes[mapping.codes])
    if (automaton := compile_streaming_split(pattern, classes, mapping.mark_orders)) is None:
        return None
    chars[SEPARATOR_CHAR] = 0
    chars |= automaton.classes
    byte_symbols[:_ASCII], byte_symbols[batched.SEPARATOR] = chars[:_ASCII], chars[SEPARATOR_CHAR]
    ranks = _rank_ascii_pairs(bpe, byte_symbols[:_ASCII] & SYMBOL_MASK)
    token_filter = mapping.build_added_token_filter()
    lanes, pair_counts = np.arange(16, dtype=np.int32), np.arange(batched.MAX_RUN_LENGTH)
    lane_keys = np.where(lanes < pair_counts[:, None], lanes, NO_PAIR).ravel()
    return BatchedBpeTables(chars, byte_symbols, ranks, lane_keys, *automaton[1:], token_filter)


def _rank_ascii_pairs(bpe: BpeTables, symbols: I64) -> I32:
    rights, ranks = symbols & CODE_MASK, np.full((256, 256), NO_PAIR)
    entries = bpe.pairs[(symbols >> CODE_BITS)[:, None] + rights]
    is_pair = ((entries >> TOP_SHIFT) & CODE_MASK) == rights
    ranks[:_ASCII, :_ASCII] = np.where(is_pair, (entries & CODE_MASK) << POSITION_BITS, NO_PAIR)
    return np.array(ranks.T.ravel(), np.int32)
