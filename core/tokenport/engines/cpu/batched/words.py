"""Unigram and WordPiece for a `MissBatch`, whose symbols are then normalized characters."""

from tokenport.engines.cpu.batched import miss_batch
from tokenport.engines.cpu.batched.miss_batch import MissBatch, list_marked
from tokenport.engines.cpu.batched.unigram import mark_best_path
from tokenport.engines.cpu.block import USED_TOKEN_COUNT, PendingSegments
from tokenport.jit import I32, U8, inline_function, kernel
from tokenport.jit.intrinsics import copy_span
from tokenport.jit.struct_ref import StructRef
from tokenport.kernels import batched
from tokenport.kernels.batched import ALIVE, NEEDS_FALLBACK, BatchedWordTables
from tokenport.kernels.lookups import CODE_MASK, ROOT, find_child, find_longest_match
from tokenport.kernels.models.wordpiece import CONTINUATION
from tokenport.kernels.segment import OFFSET_UNIT_MASK
from tokenport.kernels.tables import WORDPIECE, ModelTables, Pipeline


@inline_function
def _read_chars(tables: BatchedWordTables, batch: MissBatch, char_count: int) -> int:
    """Writes a symbol for each normalized character and each marker. Returns their number."""
    miss_batch.look_up_chars(batch, tables.chars, 0, char_count)
    state = count = 0
    for index in range(char_count):
        start, entry = batch.char_starts[index], batch.char_entries[index]
        transition = state + (entry >> batched.CLASS_SHIFT)
        state, marks = tables.transitions[transition], tables.marks[transition]
        if marks & batched.NEEDS_MARKER:
            batch.symbols[count], batch.byte_starts[count] = tables.marker, start
            batch.marks[count], count = batched.STARTS_PRE_TOKEN, count + 1
        batch.symbols[count], batch.byte_starts[count] = entry & CODE_MASK, start
        batch.marks[count] = marks
        count += (marks & batched.IS_DROPPED) == 0
    return count


@inline_function
def _mark_word_pieces(model: ModelTables, batch: MissBatch, symbol_count: int) -> None:
    """`encode_wordpiece` for each segment, with the result in the form of `mark_best_path`."""
    separators, continuation = batch.separators, find_child(model.trie, ROOT, CONTINUATION)
    for index in range(list_marked(batch, symbol_count, batched.IS_SEPARATOR, separators) - 1):
        first, end = separators[index] + 1, separators[index + 1]
        node, start = ROOT, first
        while start < end:
            token_id, stop = find_longest_match(model.trie, node, batch.symbols[:end], start)
            if stop == start or end - first > model.max_word_chars:
                for position in range(first, start):
                    batch.marks[position] &= ~ALIVE
                token_id, start, stop = model.unknown_id, first, end
            batch.symbols[start], batch.marks[start] = token_id, batch.marks[start] | ALIVE
            node, start = continuation, stop


@kernel
def encode_batched_words(
    pipeline_ref: StructRef[Pipeline],
    tables_ref: StructRef[BatchedWordTables],
    pending_ref: StructRef[PendingSegments],
    batch_ref: StructRef[MissBatch],
    text: U8,
    misses: I32,
    fallback_count: int,
    flags: int,
    may_have_added_token: bool,
) -> int:
    """Has the parameters and the result of `encode_batched_bpe`."""
    pipeline, pending, batch = pipeline_ref.value, pending_ref.value, batch_ref.value
    counts = miss_batch.concatenate_misses(batch, pending, text, misses, fallback_count, flags)
    segment_count, new_fallback_count, _, size = counts
    symbol_count = _read_chars(tables_ref.value, batch, miss_batch.list_chars(batch, size))
    if pipeline.model.model_type == WORDPIECE:
        _mark_word_pieces(pipeline.model, batch, symbol_count)
    elif not mark_best_path(pipeline.model, batch, symbol_count):
        copy_span(misses, pending.fallbacks[fallback_count:])
        return fallback_count + len(misses)
    unit = flags & OFFSET_UNIT_MASK  # With offsets, a token's span ends where the next one starts.
    fallback_marks = NEEDS_FALLBACK | (batched.FOLLOWS_GAP if unit else 0)
    miss_batch.mark_fallbacks(batch, symbol_count, segment_count, fallback_marks)
    if may_have_added_token:
        miss_batch.mark_added_tokens(tables_ref.value.added_token_filter, batch, size)

    token_count = list_marked(batch, symbol_count, ALIVE, batch.indexes)
    ids = pending.tokens.ids[pending.counters[USED_TOKEN_COUNT] :]
    for index in range(token_count):
        ids[index] = batch.symbols[batch.indexes[index]]
    return miss_batch.store_results(pipeline, batch, pending, token_count, new_fallback_count, unit)
