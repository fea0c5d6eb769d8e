"""A compiled stage, and the packing of all stages into `StageTables`."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from tokenport.compiler.arrays import CODE_POINT_COUNT, Mask, UnsupportedError, build_char_map
from tokenport.compiler.boundaries.rules import BoundaryRule
from tokenport.compiler.patterns.automaton import Automaton
from tokenport.jit import I32, I64
from tokenport.kernels.tables import IS_TRIMMED, MAX_STAGES, StageTables


@dataclass(frozen=True)
class CompiledStage:
    """The fields of `kernels.tables.Stage`, and what the compiler needs to derive boundaries."""

    stage_type: int
    triggers: Mask | None
    """A segment without any of these characters skips the stage. With None, no segment does."""
    derive_input_rule: Callable[[BoundaryRule], BoundaryRule]
    """Maps the safe boundaries of the stage's output to those of its input."""
    mode: int = 0
    char_map: I32 = field(default_factory=lambda: np.zeros(0, np.int32))
    data: I32 = field(default_factory=lambda: np.zeros(0, np.int32))
    class_count: int = 0
    table: I64 = field(default_factory=lambda: np.zeros(0, np.int64))
    isolated_pattern: Automaton | None = None
    """The pattern of a split that makes each match a pre-token and drops nothing."""
    word_chars: tuple[Mask, Mask] | None = None
    """Overrides `triggers`: a segment that matches `[first set][second set]*` skips the stage."""
    rules: Mapping[str, str] = field(default_factory=dict)
    """The replacements of a Precompiled normalizer."""
    # The rest is for added tokens: their strings, the characters that a match may end with, and
    # `derive_input_rule` for positions that are known to be outside all of `texts`.
    texts: Sequence[str] = ()
    final_chars: Mask | None = None
    derive_rule_outside_tokens: Callable[[BoundaryRule], BoundaryRule] | None = None


def pack_stages(stages: Sequence[CompiledStage], trimmed_chars: Mask) -> StageTables:
    if len(stages) > MAX_STAGES:
        raise UnsupportedError(f"a pipeline of {len(stages)} stages; the limit is {MAX_STAGES}")
    flags = np.zeros((2, CODE_POINT_COUNT), np.int32)  # A segment's first character, and others.
    flags[:, trimmed_chars] = IS_TRIMMED
    fields: list[int] = []
    pool, tables = np.zeros(0, np.int32), np.zeros(0, np.int64)
    for index, stage in enumerate(stages):
        triggers = stage.triggers if stage.word_chars is None else ~np.array(stage.word_chars)
        flags |= (True if triggers is None else triggers) * np.int32(1 << index)
        starts = len(pool), len(pool) + len(stage.char_map), len(tables)
        fields += (stage.stage_type, stage.mode, stage.class_count, *starts)
        pool = np.concatenate([pool, stage.char_map, stage.data])
        tables = np.concatenate([tables, stage.table])
    rows = np.array([*fields, 0, 0, 0, len(pool), len(pool), len(tables)], np.int32)
    return StageTables(len(stages), rows, pool, tables, *map(build_char_map, flags))
