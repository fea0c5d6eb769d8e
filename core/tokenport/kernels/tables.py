"""The immutable arrays that a `tokenizer.json` is compiled to. `lookups` describes the formats."""

from typing import NamedTuple

from tokenport.jit import F64, I32, I64, U8, inline_function

# Stage types. The first two split a pre-token; the others are normalizers.
ADDED_TOKENS, SPLIT, MAP, NORMAL_FORM, PRECOMPILED, REPLACE, STRIP, PREFIX, BYTE_LEVEL = range(9)
BPE, WORDPIECE, UNIGRAM, WORDLEVEL = range(4)

MAX_STAGES = 30
IS_TRIMMED = 1 << MAX_STAGES
# A row of `StageTables.fields`: three scalars, then the start of each array in its pool.
_TYPE, _MODE, _CLASS_COUNT, _CHAR_MAP, _DATA, _TABLE, _FIELD_COUNT = range(7)


class Stage(NamedTuple):
    """A normalizer or splitter. The module for each `stage_type` documents the other fields."""

    stage_type: int
    mode: int
    class_count: int
    char_map: I32
    data: I32
    table: I64


class StageTables(NamedTuple):
    """All stages, concatenated. Each has a row of `fields`; an extra row ends the last ranges."""

    stage_count: int
    fields: I32
    pool: I32
    table_pool: I64
    first_char_flags: I32  # As `char_flags`, for the first character of a segment.
    char_flags: I32  # Char map: bit `k` if stage `k` may apply to the character, and IS_TRIMMED.


class BpeTables(NamedTuple):
    """`models.bpe_symbols` describes symbols and their ids."""

    pairs: I64  # At left row + right id: the merged symbol, and the right id in the top bits.
    symbols: I64  # By symbol id: the symbol, and its token id in the top bits.
    char_symbols: I32  # Char map: the initial symbol id or 0; above CODE_BITS, the conflict row.
    byte_symbols: I32  # The byte-level alphabet by affix flags, or the byte fallbacks; 0 if absent.
    unknown_symbol: int
    merge_conflicts: U8
    pair_filter: U8  # If the bit for two initial symbols is clear, no token spans them.
    word_trie: I64  # The pre-tokens that only `ignore_merges` makes one token. May be empty.
    word_filter: I64  # The same pre-tokens, for `batched.may_contain_word`.
    has_sequential_ids: int  # Each symbol id is its token id + 1, which saves a load.
    byte_level: int
    affix_flags: int
    fuse_unknown: int
    drops_bytes: int  # The byte-level alphabet is incomplete.


class ModelTables(NamedTuple):
    model_type: int
    unknown_id: int
    byte_ids: I32  # Unigram's byte fallback tokens, or -1.
    trie: I64
    scores: F64  # By token id, followed by `unknown_score` and minus infinity.
    unknown_score: float
    max_word_chars: int  # The longest word that WordPiece tokenizes, or Unigram's longest token.
    bpe: BpeTables


class BoundaryTables(NamedTuple):
    byte_pairs: U8  # At `first | second << 8`: the flags of `boundaries`, or 0 for no boundary.
    classes: I32  # Char map: the character's row of `safe`, and above COLUMN_SHIFT its column.
    safe: U8  # At the left character's row + the right one's column: 1 for a boundary.


class Pipeline(NamedTuple):
    stages: StageTables
    model: ModelTables
    trim_counts: I64  # By token id: leading and trailing whitespace, packed. Empty if untrimmed.
    keeps_prefix_space: int
    depends_on_start: int  # The same bytes can give other tokens at the start of a text.
    scratch_per_byte: int  # Elements per segment byte: enough for ordinary text, but not for all.


@inline_function
def get_stage(stages: StageTables, index: int) -> Stage:
    row = stages.fields[index * _FIELD_COUNT :]
    next_row = row[_FIELD_COUNT:]
    char_map = stages.pool[row[_CHAR_MAP] : row[_DATA]]
    data = stages.pool[row[_DATA] : next_row[_CHAR_MAP]]
    table = stages.table_pool[row[_TABLE] : next_row[_TABLE]]
    return Stage(row[_TYPE], row[_MODE], row[_CLASS_COUNT], char_map, data, table)
