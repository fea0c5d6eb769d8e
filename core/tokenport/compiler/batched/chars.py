"""Composes the stages' effect on each character, and builds the filters for added tokens."""

from collections.abc import Collection, Sequence
from typing import Any

import numpy as np

from tokenport.compiler.stage import CompiledStage
from tokenport.jit import I32, I64
from tokenport.kernels import batched
from tokenport.kernels.batched import (
    CONTEXT_RADIUS,
    SEPARATOR_CHAR,
    AddedTokenFilter,
    ContextFilter,
)
from tokenport.kernels.lookups import PAGE_BITS
from tokenport.kernels.normalizers.normal_forms import (
    COMBINING_CLASS,
    NEEDS_NORMALIZATION,
    POINTER_SHIFT,
)
from tokenport.kernels.normalizers.rewrites import IF_ABSENT
from tokenport.kernels.tables import ADDED_TOKENS, MAP, NORMAL_FORM, PREFIX

BMP_CHAR_COUNT, CASE_BIT = 1 << 16, 0x20
FOLDED_BYTES = np.arange(256) | CASE_BIT
_RAW_CODES = np.arange(BMP_CHAR_COUNT)
_FILTER_BITS_PER_CONTEXT, _MAX_FILTER_BITS = 512, 1 << 22
# By a token's bytes on one side of a position: how many are used. Each combination costs a lookup.
_SIDE_LENGTHS = (0, 1, 2, 2, 4)
# Seven bands of combining classes, which separate the classes that often follow each other.
_ORDER_BANDS = (1, 8, 10, 33, 104, 200, 230)
_CHARS_BY_FREQUENCY = " \n\tetaoinsrhldcumfpgwybvk.,_()=-\"'/:;xjqz0123456789"


class CharMapping:
    """The effect of the stages applied so far, on each code point below BMP_CHAR_COUNT."""

    def __init__(self) -> None:
        self.codes: I64 = _RAW_CODES  # the character that each has become
        self.is_fallback = (self.codes >= batched.FOUR_BYTE_LEADS) & (self.codes < SEPARATOR_CHAR)
        self.mark_orders: I64 = np.zeros_like(_RAW_CODES)  # must increase along a run of marks
        self._token_halves: list[tuple[bytes, bytes]] = []

    def apply_stage(self, stage: CompiledStage) -> bool:
        """Returns False if `stage` would make every segment a fallback."""
        if stage.stage_type == ADDED_TOKENS:
            self._add_tokens(stage.texts)
        elif stage.stage_type == MAP:
            pointers = look_up_chars(stage.char_map, self.codes)
            self.is_fallback |= (pointers != 0) & ~self._replace_chars(pointers, stage.data)
        elif stage.stage_type == NORMAL_FORM and not self.mark_orders.any():
            pointers = look_up_chars(stage.char_map, self.codes) >> POINTER_SHIFT
            self._replace_chars(pointers, stage.data)
            values = look_up_chars(stage.char_map, self.codes)
            self.mark_orders = np.searchsorted(_ORDER_BANDS, values & COMBINING_CLASS, "right")
            self.is_fallback |= (values & NEEDS_NORMALIZATION) != 0
        elif stage.triggers is not None:
            self.is_fallback |= stage.triggers[self.codes]
        else:  # Such a prefix applies only to a text's first segment, which is a fallback anyway.
            return stage.stage_type == PREFIX and stage.mode != IF_ABSENT
        return True

    def build_added_token_filter(self) -> AddedTokenFilter:
        pairs = np.zeros((256, 256), np.uint8)
        for left, right in self._token_halves:
            pairs[right[0] | CASE_BIT, left[-1] | CASE_BIT] = 1
        pairs = pairs[np.ix_(FOLDED_BYTES, FOLDED_BYTES)]
        pairs[:, batched.SEPARATOR] = 1
        contexts = {pack_context(*halves) for halves in self._token_halves}
        return AddedTokenFilter(pairs.ravel(), build_context_filter(contexts))

    def _replace_chars(self, pointers: I64, data: I32) -> Any:
        """Applies the replacements in `data` that are one character, and returns their mask."""
        pool = np.append(data, 0)
        is_single = (pointers != 0) & (pool[pointers] == 1)
        self.codes = np.where(is_single, pool[pointers + 1], self.codes)
        return is_single

    def _add_tokens(self, tokens: Sequence[str]) -> None:
        """The filter sees raw ASCII. For any other token, one of its characters is a fallback."""
        filtered = {token for token in tokens if len(token) > 1 and token.isascii()}
        self._token_halves += map(_split_at_rarest_pair, filtered)
        other_codes = [ord(max(token)) for token in set(tokens) - filtered]
        is_changed = (self.codes | CASE_BIT) != (_RAW_CODES | CASE_BIT)
        is_in_filtered = np.isin(self.codes, list(map(ord, set("".join(filtered)))))
        self.is_fallback |= np.isin(self.codes, other_codes) | (is_changed & is_in_filtered)


def look_up_chars(char_map: I32, codes: Any) -> I64:
    values = char_map[char_map[codes >> PAGE_BITS] + (codes & ((1 << PAGE_BITS) - 1))]
    return np.array(values, np.int64)


def pack_context(left: bytes, right: bytes) -> int:
    """The case-folded bytes around the position between two non-empty parts of a token."""
    before, after = (_SIDE_LENGTHS[min(len(side), CONTEXT_RADIUS)] for side in (left, right))
    folded = bytes(byte | CASE_BIT for byte in left[-before:] + right[:after])
    return int.from_bytes(bytes(CONTEXT_RADIUS - before) + folded, "little")


def build_context_filter(contexts: Collection[int]) -> ContextFilter:
    size = min(_FILTER_BITS_PER_CONTEXT * (len(contexts) + 1), _MAX_FILTER_BITS)
    words: Any = np.array(list(contexts), np.uint64).view(np.int64)
    bits = np.zeros(size, bool)
    bits[batched.hash_context(words, size)] = True
    masks = np.where(words.view(np.uint8), 0xFF, 0).astype(np.uint8).view(np.int64)
    return ContextFilter(np.packbits(bits, bitorder="little").view(np.int64), np.unique(masks))


def _split_at_rarest_pair(token: str) -> tuple[bytes, bytes]:
    def score_rarity(index: int) -> int:
        ranks = map(_CHARS_BY_FREQUENCY.find, token[index - 1 : index + 1])
        rarity = sum(rank % (len(_CHARS_BY_FREQUENCY) + 1) for rank in ranks)
        # A boundary separates most words from the next space, so few segments have such a pair.
        is_word_end = token[index] == " " != token[index - 1]
        return rarity + 100 * is_word_end + 20 * min(index, len(token) - index, CONTEXT_RADIUS)

    index = max(range(1, len(token)), key=score_rarity)
    return token[:index].encode(), token[index:].encode()
