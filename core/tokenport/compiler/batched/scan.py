"""Restores for the CPU the boundaries that added tokens forbid, wherever no such token occurs.

A `BoundaryRule` sees two characters, so one added phrase forbids every boundary between the last
letter of its first word and a space. Here such a pair gets NEEDS_ADDED_TOKEN_CHECK: it is a
boundary unless its context is in a filter of the positions inside added tokens. Omitting a boundary
is always safe, so the filter may give false positives.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from tokenport.compiler.arrays import Mask
from tokenport.compiler.batched.chars import FOLDED_BYTES, build_context_filter, pack_context
from tokenport.compiler.stage import CompiledStage
from tokenport.jit import U8
from tokenport.kernels import batched
from tokenport.kernels.boundaries import BOUNDARY, BOUNDARY_BEFORE, NEEDS_CHAR_CHECK, TRIPLE_END
from tokenport.kernels.lookups import look_up_char
from tokenport.kernels.tables import ADDED_TOKENS, MAP, NORMAL_FORM, PRECOMPILED

_PRINTABLE = range(batched.FIRST_PRINTABLE, batched.FIRST_PRINTABLE + batched.PRINTABLE_COUNT)
_PRINTABLE_BYTES = bytes(_PRINTABLE)


def _preserves_printable_ascii(stage: CompiledStage) -> bool:
    """Whether `stage` changes at most the case of a text that is all printable ASCII."""
    if stage.stage_type == MAP:
        pointers = {code: look_up_char(stage.char_map, code) for code in _PRINTABLE}
        return all(
            stage.data[pointer] == 1
            and stage.data[pointer + 1] in _PRINTABLE
            and FOLDED_BYTES[stage.data[pointer + 1]] == FOLDED_BYTES[code]
            for code, pointer in pointers.items()
            if pointer
        )
    if stage.stage_type in (NORMAL_FORM, PRECOMPILED) and stage.triggers is not None:
        return not stage.triggers[_PRINTABLE].any()
    return stage.stage_type == ADDED_TOKENS


def _find_filtered_stages(stages: Sequence[CompiledStage]) -> Iterator[tuple[int, bool]]:
    """The indexes of added-token stages that raw text reveals, and whether only printable ASCII."""
    for index, stage in enumerate(stages):
        if stage.stage_type == ADDED_TOKENS:
            yield index, any(previous.stage_type != ADDED_TOKENS for previous in stages[:index])
        elif not _preserves_printable_ascii(stage):
            return


def assume_no_added_tokens(stages: Sequence[CompiledStage]) -> tuple[list[CompiledStage], int]:
    """`stages` for a position that no filtered token spans, and the index after the last change."""
    result, end = list(stages), 0
    for index, _ in _find_filtered_stages(stages):
        derive_rule = stages[index].derive_rule_outside_tokens or stages[index].derive_input_rule
        result[index], end = replace(stages[index], derive_input_rule=derive_rule), index + 1
    return result, end


def compile_scan(stages: Sequence[CompiledStage], strict: U8, relaxed: U8) -> batched.ScanTables:
    """Takes the byte pair flags for `stages`, and those for `assume_no_added_tokens(stages)`."""
    flags, may_split_folded = relaxed.reshape(256, 256).T, np.zeros((256, 256), bool)
    may_split = ((flags & (BOUNDARY | TRIPLE_END)) != 0) | (flags & BOUNDARY_BEFORE).any(axis=1)
    may_split_folded[tuple(FOLDED_BYTES[side] for side in np.nonzero(may_split))] = True
    may_split_in_any_case = may_split_folded[np.ix_(FOLDED_BYTES, FOLDED_BYTES)]

    needs_check, contexts, needs_printable = np.zeros((256, 256), bool), set(), False
    for stage_index, is_normalized in _find_filtered_stages(stages):
        needs_printable |= is_normalized
        needs_check |= is_normalized
        for token in map(str.encode, stages[stage_index].texts):
            for index in range(1, len(token)):
                if not may_split_in_any_case[token[index - 1], token[index]]:
                    continue
                needs_check[token[index - 1], token[index]] = True
                left, right = token[:index], token[index:]
                if is_normalized:  # The kernel trusts no position near other bytes.
                    left = left[len(left.rstrip(_PRINTABLE_BYTES)) :]
                    right = right[: len(right) - len(right.lstrip(_PRINTABLE_BYTES))]
                if left and right:
                    contexts.add(pack_context(left, right))
    needs_check &= may_split & ((strict.reshape(256, 256).T & BOUNDARY) == 0)
    (before, after), (firsts, seconds) = _factor_pairs(needs_check), _flag_token_starts(stages)
    checks = batched.NEEDS_ADDED_TOKEN_CHECK * ((before[:, None] & after) != 0)
    all_flags = np.array(flags | checks | (firsts[:, None] & seconds), np.uint8)
    nibble_tables = _build_nibble_tables(all_flags[: batched.ASCII_COUNT, : batched.ASCII_COUNT])
    class_tables = _build_class_tables(flags, before | firsts, after | seconds)
    tables = all_flags.T.ravel(), class_tables, nibble_tables
    return batched.ScanTables(*tables, build_context_filter(contexts), needs_printable)


def _flag_token_starts(stages: Sequence[CompiledStage]) -> U8:
    """Two rows: the raw bytes that may be an added token's first, and its second."""
    flags = np.zeros((2, 256), np.uint8)
    for index, stage in enumerate(stages):
        if stage.stage_type == ADDED_TOKENS:
            if any(previous.stage_type != ADDED_TOKENS for previous in stages[:index]):
                flags[:] = batched.STARTS_ADDED_TOKEN
            for token in map(str.encode, stage.texts):
                if len(token) > 1:
                    flags[0, token[0]] = flags[1, token[1]] = batched.STARTS_ADDED_TOKEN
    return flags


def _factor_pairs(pairs: Mask) -> tuple[U8, U8]:
    """Seven bits for each first and each second byte. The bytes of each of `pairs` share a bit."""
    classes = np.unique(pairs, axis=1, return_inverse=True)[1].ravel()
    after = np.where(pairs.any(axis=0), 2 << (classes % 6), 0).astype(np.uint8)
    after[ord(" ")] = 1  # Most boundaries are before a space, so it has a bit of its own.
    return np.bitwise_or.reduce(pairs * after, axis=1), after


def _build_nibble_tables(flags: U8) -> U8:
    """Factors the `flags` of ASCII pairs. Empty if they have more than 16 rows or columns."""
    size = batched.NIBBLE_COUNT
    # The second attempt merges classes that differ only in a flag that may have false positives.
    for exact in (flags, flags & (0xFF ^ batched.NEEDS_ADDED_TOKEN_CHECK)):
        rows, columns = (np.unique(exact, axis=axis, return_inverse=True)[1] for axis in (0, 1))
        if max(rows.max(), columns.max()) < size:
            break
    else:
        return np.zeros(0, np.uint8)
    class_flags = np.zeros((size, size), np.uint8)
    np.bitwise_or.at(class_flags, np.ix_(rows, columns), flags)
    layers = np.zeros((size, 2, size), np.uint8)
    for flag in (1 << bit for bit in range(8)):  # A layer has one distinct row for each flag.
        patterns = class_flags & flag
        distinct = np.unique(patterns[patterns.any(axis=1)], axis=0)
        layers[: len(distinct), 0][(distinct[:, None] == patterns).all(axis=2)] |= flag
        layers[: len(distinct), 1] |= distinct
    classes = (rows | (columns << 4)).astype(np.uint8)
    classes[size:] ^= classes[:-size]
    return np.append(classes, layers[layers.any(axis=(1, 2))])


def _build_class_tables(flags: U8, first_byte_table: U8, second_byte_table: U8) -> U8:
    """Compresses `flags` into one or two layers. Empty if they have too many byte classes."""
    pair_flags = flags & (BOUNDARY | NEEDS_CHAR_CHECK)
    for layers in ([flags], [pair_flags, flags ^ pair_flags]):
        tables: list[Any] = [first_byte_table, second_byte_table]
        for layer in layers:
            distinct, rows = np.unique(layer, axis=0, return_inverse=True)
            distinct, columns = np.unique(distinct, axis=1, return_inverse=True)
            if distinct.size > 256:
                break
            tables += rows.ravel() * distinct.shape[1], columns.ravel(), np.resize(distinct, 256)
        else:
            return np.concatenate(tables).astype(np.uint8)
    return np.zeros(0, np.uint8)
