"""The whole pipeline for one segment: added tokens, normalizers, pre-tokenizers, model, offsets.

Pre-tokens are processed depth first. Each passes through all remaining stages and the model, and
its scratch memory is then reused, so a long segment needs little more than its characters.
"""

from typing import NamedTuple

from tokenport.jit import I64, U8, inline_function
from tokenport.jit.utf8 import read_char
from tokenport.kernels import buffers, lookups, offsets, tables
from tokenport.kernels.added_tokens import split_added_tokens
from tokenport.kernels.buffers import BUFFER_FULL, CONTINUED, PRE_TOKEN_INTS, PreToken, Tokens
from tokenport.kernels.lookups import NOT_FOUND, look_up_char, pack_pair, unpack_pair
from tokenport.kernels.models.bpe import encode_bpe
from tokenport.kernels.models.unigram import encode_unigram
from tokenport.kernels.models.wordpiece import encode_wordpiece
from tokenport.kernels.normalizers import normal_forms, precompiled, rewrites
from tokenport.kernels.patterns import replace_pattern, split_by_pattern
from tokenport.kernels.tables import ModelTables, Pipeline, Stage, StageTables

# Encode flags: everything besides its bytes that determines a segment's result.
OFFSET_UNIT_MASK, SPLITS_SPECIAL, STARTS_TEXT = 0b11, 1 << 2, 1 << 3
SCRATCH_PADDING = 32  # Elements of `scratch` that are needed besides `scratch_per_byte`.
# From this many characters, a normalizer's output overwrites the previous normalizer's.
_COMPACTION_THRESHOLD = 1 << 10
_FRAME_INTS = 2


class _Frame(NamedTuple):
    """The pre-tokens in `scratch[start:end]` that one stage split one pre-token into.

    The parent frame is saved just before `start`, and `scratch[end:]` is free.
    """

    start: int
    cursor: int  # The index in `scratch` of the next pre-token.
    end: int
    first_stage: int  # The first stage that these pre-tokens have not passed.


@inline_function
def _save_frame(frame: _Frame, scratch: I64, index: int) -> None:
    scratch[index] = pack_pair(frame.start, frame.cursor)
    scratch[index + 1] = pack_pair(frame.end, frame.first_stage)


@inline_function
def _load_parent_frame(frame: _Frame, scratch: I64) -> _Frame:
    start, cursor = unpack_pair(scratch[frame.start - _FRAME_INTS])
    end, first_stage = unpack_pair(scratch[frame.start - _FRAME_INTS + 1])
    return _Frame(start, cursor, end, first_stage)


@inline_function
def _decode_chars(stages: StageTables, segment: U8, starts_text: bool, out: I64) -> tuple[int, int]:
    """Writes aligned characters. Returns their count, and a mask of the stages that may apply."""
    code, position = read_char(segment, 0)
    out[0], count = code | (buffers.ORIGIN * starts_text), 1
    stage_mask = look_up_char(stages.first_char_flags, code)
    while position < len(segment):
        code, length = read_char(segment, position)
        out[count] = code | (count << buffers.SOURCE_SHIFT)
        stage_mask |= look_up_char(stages.char_flags, code)
        position, count = position + length, count + 1
    return count, stage_mask


@inline_function
def _run_splitter(stage: Stage, flags: int, scratch: I64, pre_token: PreToken, top: int) -> int:
    if stage.stage_type == tables.ADDED_TOKENS:
        return split_added_tokens(stage, scratch, pre_token, top, (flags & SPLITS_SPECIAL) != 0)
    return split_by_pattern(stage, scratch, pre_token.begin, pre_token.end, top)


@inline_function
def _run_normalizer(stage: Stage, chars: I64, is_continued: bool, out: I64) -> int:
    if stage.stage_type == tables.MAP:
        return rewrites.map_chars(stage, chars, out)
    if stage.stage_type == tables.NORMAL_FORM:
        return normal_forms.apply_normal_form(stage, chars, out)
    if stage.stage_type == tables.PRECOMPILED:
        return precompiled.apply_precompiled(stage, chars, out)
    if stage.stage_type == tables.REPLACE:
        return replace_pattern(stage, chars, out)
    if stage.stage_type == tables.STRIP:
        return rewrites.strip_whitespace(stage, chars, is_continued, out)
    if stage.stage_type == tables.BYTE_LEVEL:
        return rewrites.apply_byte_level(stage, chars, out)
    return rewrites.add_prefix(stage, chars, is_continued, out)


@inline_function
def _run_model(model: ModelTables, chars: I64, scratch: I64, out: Tokens, count: int) -> int:
    if model.model_type == tables.BPE:
        return encode_bpe(model.bpe, chars, scratch, out, count)
    if model.model_type == tables.WORDPIECE:
        return encode_wordpiece(model, chars, out, count)
    if model.model_type == tables.UNIGRAM:
        return encode_unigram(model, chars, scratch, out, count)
    token_id = lookups.find_exact_match(model.trie, chars)  # WordLevel.
    token_id = model.unknown_id if token_id == NOT_FOUND else token_id
    return buffers.write_token(out, count, token_id, chars[0], chars[len(chars) - 1])


@inline_function
def _run_stages(
    stages: StageTables, stage_mask: int, flags: int, scratch: I64, frame: _Frame, item: PreToken
) -> tuple[_Frame, PreToken, int]:
    """Applies the remaining stages to the pre-token `item` of `frame`, up to the first splitter.

    Returns the frame to continue with, the normalized pre-token and the new `stage_mask`. After a
    split, the frame is new and the pre-token is empty. The frame's `end` may be BUFFER_FULL.
    """
    begin, end, tag = item
    top = frame.end
    for stage_index in range(frame.first_stage, stages.stage_count):
        if tag >= 0 or begin == end:
            break
        if not ((stage_mask >> stage_index) & 1):
            continue
        stage = tables.get_stage(stages, stage_index)
        if stage.stage_type <= tables.SPLIT:
            start, stop = top + _FRAME_INTS, BUFFER_FULL
            if start <= len(scratch):
                _save_frame(frame, scratch, top)
                stop = _run_splitter(stage, flags, scratch, PreToken(begin, end, tag), start)
            return _Frame(start, start, stop, stage_index + 1), PreToken(0, 0, tag), stage_mask
        length = _run_normalizer(stage, scratch[begin:end], tag == CONTINUED, scratch[top:])
        if length == BUFFER_FULL:
            return _Frame(0, 0, BUFFER_FULL, 0), item, stage_mask
        if length != buffers.UNCHANGED:
            if length >= _COMPACTION_THRESHOLD and top > frame.end:
                buffers.copy_elements(scratch[top : top + length], scratch[frame.end :])
                top = frame.end
            begin, end, top = top, top + length, top + length
            stage_mask = -1  # Any subsequent stage may apply to the new characters.
    return frame, PreToken(begin, end, tag), stage_mask


@inline_function
def encode_segment(
    pipeline: Pipeline, segment: U8, flags: int, scratch: I64, out: Tokens
) -> tuple[int, int, int]:
    """Writes the tokens of `segment`, which is valid UTF-8 and not empty, to the start of `out`.

    Returns the token count, the segment's length in the offset unit of `flags`, and its word
    count. Spans and word ids are relative to the segment. The token count is BUFFER_FULL if
    `scratch` is too small, and exceeds the length of `out` if that is too small.
    """
    if len(segment) + PRE_TOKEN_INTS > len(scratch):
        return BUFFER_FULL, 0, 0
    stages, unit = pipeline.stages, flags & OFFSET_UNIT_MASK
    starts_text = (flags & STARTS_TEXT) != 0
    char_count, stage_mask = _decode_chars(stages, segment, starts_text, scratch)
    tag = buffers.NO_ADDED_TOKEN if starts_text else CONTINUED
    top = buffers.write_pre_token(scratch, char_count, 0, char_count, tag)
    frame, count, word_count = _Frame(char_count, char_count, top, 0), 0, 0
    while frame.cursor < frame.end or frame.first_stage > 0:
        if frame.cursor == frame.end:
            frame = _load_parent_frame(frame, scratch)
            continue
        item = buffers.read_pre_token(scratch, frame.cursor)
        frame = _Frame(frame.start, frame.cursor + PRE_TOKEN_INTS, frame.end, frame.first_stage)
        frame, item, stage_mask = _run_stages(stages, stage_mask, flags, scratch, frame, item)
        if frame.end == BUFFER_FULL:
            return BUFFER_FULL, 0, 0
        if item.begin == item.end:
            continue
        chars, first_token = scratch[item.begin : item.end], count
        if item.tag >= 0:
            count = buffers.write_token(out, count, item.tag, chars[0], chars[len(chars) - 1])
        else:
            free_scratch = scratch[max(item.end, frame.end) :]
            count = _run_model(pipeline.model, chars, free_scratch, out, count)
            if count == BUFFER_FULL:
                return BUFFER_FULL, 0, 0
        if unit != offsets.NO_OFFSETS and count <= len(out.ids):
            for index in range(first_token, count):
                out.word_ids[index] = word_count
                if len(pipeline.trim_counts):
                    if item.tag >= 0:
                        trim_counts = offsets.count_edge_whitespace(stages.char_flags, chars)
                    else:
                        trim_counts = pipeline.trim_counts[out.ids[index]]
                    offsets.trim_span(pipeline, out.spans, index, trim_counts, starts_text)
        word_count += 1
    if unit > offsets.CHARS and count <= len(out.ids):
        length = offsets.convert_spans(scratch[:char_count], unit, out.spans[: 2 * count])
        return count, length, word_count
    return count, char_count, word_count
