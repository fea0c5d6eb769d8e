"""Runs requests on the device. Small ones share a launch, and a large one takes several.

The host waits twice: for the token counts of all launches, and for the tokens. Only when the
tokens could overflow the device's output memory does it take further rounds.
"""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

from tokenport.batch import slices
from tokenport.batch.slices import Allocator, Slice, allocate_tokens
from tokenport.batch.texts import Texts
from tokenport.engines.gpu import passes
from tokenport.engines.gpu.device import STREAM_COUNT
from tokenport.engines.gpu.passes import FALLBACK_FLAG, HEADER_LENGTH
from tokenport.engines.gpu.program import BYTES_PER_TEXT, NO_COUNT, Program
from tokenport.jit import I64, U8
from tokenport.kernels.boundaries import TILE_BYTES
from tokenport.kernels.buffers import Tokens, slice_tokens

# A smaller launch costs more than it gains by overlapping with other streams.
MIN_SLICE_BYTES = 1 << 20
# Below this, the driver's own copy from pageable memory is as fast.
_MIN_STAGED_BYTES = 1 << 18
_NO_TOKENS = allocate_tokens(np.empty, 0, False)
type _TokenCopy = tuple[GpuRequest, int, Tokens, int]


@dataclass(slots=True, eq=False)
class GpuRequest:
    """One caller's texts, and the arrays that receive the result."""

    program: Program
    texts: Texts
    token_starts: I64
    """Receives the first token of each text, and the end."""
    fallback_flags: U8
    """Zeros. Receives 1 for each text whose tokens are invalid."""
    allocate: Allocator | None
    """For the tokens. With None they are only counted."""
    with_words: bool
    copy_to_pinned: Callable[[U8, U8], None] | None = None
    """Set if the texts are in pageable memory."""
    tokens: Tokens = _NO_TOKENS
    token_count: int = 0
    error: Exception | None = None
    is_done: bool = False
    unit_count: int = 0
    word_count: int = 0
    """With `unit_count`: the encoded length of the text that the next launch continues."""


@dataclass(slots=True)
class _Launch:
    slices: list[tuple[GpuRequest, Slice]] = field(default_factory=list)
    byte_count: int = 0
    text_count: int = 0
    header: I64 = field(default_factory=lambda: NO_COUNT)
    """With the entries after it. It is copied to the device, and back after the passes."""
    staged_texts: list[U8] = field(default_factory=list)


def run_requests(program: Program, requests: Sequence[GpuRequest]) -> None:
    """The tokens are complete after the device's next `wait`.

    A request for which `allocate` fails gets that as its `error`, and does not affect the others.
    """
    device, pending = program.device, deque(_plan_launches(program, requests))
    while pending:
        launches: list[_Launch] = []
        output_start = 0
        while pending:
            # Only a normalizer that enlarges the text can exceed this.
            max_token_count = pending[0].byte_count + 2 * pending[0].text_count
            capacity = min(max_token_count, 2 * program.max_launch_bytes)
            if output_start + capacity > len(program.output.ids):
                break
            stream = len(launches) % STREAM_COUNT
            launches.append(pending.popleft())
            _start_launch(
                program, launches[-1], stream, slice(output_start, output_start + capacity)
            )
            output_start += capacity
        device.wait()
        copies = [copy for launch in launches for copy in _read_counts(program, launch)]
        for request, end in {request: end for request, end, *_ in copies}.items():
            _reserve_tokens(request, end)
        for request, _, source, target_start in copies:
            if request.allocate:
                _copy_tokens(request, source, target_start)
        if pending:
            device.wait()
    for request in requests:
        request.token_starts[-1] = request.token_count
        request.tokens = slice_tokens(request.tokens, 0, request.token_count)


def _plan_launches(program: Program, requests: Sequence[GpuRequest]) -> Iterator[_Launch]:
    """Gives the launches about equal sizes, in whole rounds of the streams."""
    max_bytes = program.max_launch_bytes * 15 // 16  # A slice ends at the next safe boundary.
    total_bytes = sum(request.texts.size for request in requests)
    launch_count = STREAM_COUNT * (total_bytes // (STREAM_COUNT * max_bytes) + 1)
    target_bytes = min(max(total_bytes // launch_count + 1, MIN_SLICE_BYTES), max_bytes)
    launch = _Launch()
    for request in requests:
        for text_slice in _divide_texts(program, request.texts, target_bytes):
            byte_count = text_slice.end - text_slice.begin
            text_count = text_slice.end_text - text_slice.first_text
            # Only a launch's first slice can continue a text.
            if launch.slices and (
                text_slice.begin > 0
                or launch.byte_count + byte_count > min(2 * target_bytes, max_bytes)
                or launch.text_count + text_count > program.max_text_count
            ):
                yield launch
                launch = _Launch()
            launch.slices.append((request, text_slice))
            launch.byte_count += byte_count
            launch.text_count += text_count
    yield launch


def _divide_texts(program: Program, texts: Texts, target_bytes: int) -> Iterator[Slice]:
    slice_bytes = texts.size // (texts.size // (target_bytes * 21 // 20) + 1) + 1
    boundaries, full_slice = program.host_boundaries, slices.get_full_slice(texts)
    for text_slice in slices.split_slice(texts, boundaries, full_slice, slice_bytes):
        begin, end, first_text, end_text = text_slice
        for next_text in range(first_text, end_text, program.max_text_count)[1:]:
            yield Slice(begin, int(texts.offsets[next_text]), first_text, next_text)
            begin, first_text = int(texts.offsets[next_text]), next_text
        yield Slice(begin, end, first_text, end_text)


def _start_launch(program: Program, launch: _Launch, stream: int, output: slice) -> None:
    device, entry_count = program.device, launch.text_count + 2
    launch.header = header = device.host_pool.allocate(HEADER_LENGTH + entry_count, np.int64)
    counts = launch.byte_count, entry_count, launch.byte_count // TILE_BYTES + 1
    header[: HEADER_LENGTH + 1] = 0
    header[: passes.SEGMENT_COUNT] = *counts, output.start, output.stop
    header[-1] = launch.byte_count
    if launch.byte_count > program.max_launch_bytes:  # A text without a safe boundary.
        header[passes.OUTPUT_END] = output.start - 1
        return
    capacity = max(launch.byte_count, BYTES_PER_TEXT * launch.text_count)
    workspace, run_passes = program.get_bucket(stream, capacity)
    position, entry = 0, HEADER_LENGTH + 1
    for request, (begin, end, first_text, end_text) in launch.slices:
        texts, next_entry = request.texts, entry + end_text - first_text
        np.add(texts.offsets[first_text:end_text], position - begin, out=header[entry:next_entry])
        source = (texts.data if texts.gpu_data is None else texts.gpu_data)[begin:end]
        if request.copy_to_pinned and end - begin >= _MIN_STAGED_BYTES:
            launch.staged_texts.append(device.host_pool.allocate(end - begin))
            request.copy_to_pinned(source, launch.staged_texts[-1])
            source = launch.staged_texts[-1]
        device.copy(source, workspace.text[position:] if position else workspace.text, stream)
        position, entry = position + end - begin, next_entry
    device.copy(header, workspace.header, stream)
    run_passes()
    device.copy(workspace.header[: len(header)], header, stream)


def _read_counts(program: Program, launch: _Launch) -> Iterator[_TokenCopy]:
    """Updates each request, and yields it, its slice's end, its tokens and their index in it."""
    header, entries = launch.header[:HEADER_LENGTH].tolist(), launch.header[HEADER_LENGTH:]
    output_start, flags = header[passes.OUTPUT_START], None
    if output_start + int(entries[-1]) > header[passes.OUTPUT_END]:
        flags = np.ones(len(entries), np.bool_)
        entries.fill(0)
    elif header[passes.HAS_FALLBACK]:
        flags = entries >= FALLBACK_FLAG
        entries &= FALLBACK_FLAG - 1
    entry, token_start = 1, 0
    for request, (begin, end, first_text, end_text) in launch.slices:
        next_entry, target_start = entry + end_text - first_text, request.token_count
        starts = request.token_starts[first_text:end_text]
        np.add(entries[entry:next_entry], target_start - token_start, out=starts)
        if flags is not None:
            request.fallback_flags[first_text:end_text] |= flags[entry:next_entry]
            if begin > 0 and flags[0]:
                request.fallback_flags[first_text - 1] = 1
        token_end = int(entries[next_entry])
        tokens = slice_tokens(program.output, output_start + token_start, output_start + token_end)
        if program.with_offsets:
            if begin > 0:
                shift = tokens, request.unit_count, request.word_count
                count, stream = int(entries[1]), _get_copy_stream(request)
                program.device.bind_pass(passes.shift_tokens, count, NO_COUNT, shift, stream)()
            is_same_text = first_text == end_text
            request.unit_count = request.unit_count * is_same_text + header[passes.LAST_UNITS]
            request.word_count = request.word_count * is_same_text + header[passes.LAST_WORDS]
        request.token_count += token_end - token_start
        yield request, end, tokens, target_start
        entry, token_start = next_entry, token_end


def _reserve_tokens(request: GpuRequest, encoded_bytes: int) -> None:
    """Grows `request.tokens`. Before the last round, it extrapolates from `encoded_bytes`."""
    previous, capacity = request.tokens, request.token_count
    if request.allocate is None or capacity <= len(previous.ids):
        return
    if encoded_bytes < request.texts.size:
        capacity = capacity * request.texts.size * 9 // (8 * max(encoded_bytes, 1)) + capacity // 8
    try:
        request.tokens = allocate_tokens(request.allocate, capacity, request.program.with_offsets)
    except Exception as error:
        # The traceback would tie the request and its memory into a cycle.
        request.error, request.allocate = error.with_traceback(None), None
        return
    if len(previous.ids):
        _copy_tokens(request, previous, 0)
        request.program.device.wait()  # `previous` is freed on return.


def _copy_tokens(request: GpuRequest, source: Tokens, target_start: int) -> None:
    device, stream = request.program.device, _get_copy_stream(request)
    device.copy(source.ids, request.tokens.ids[target_start:], stream)
    if request.program.with_offsets:
        device.copy(source.spans, request.tokens.spans[2 * target_start :], stream)
        if request.with_words:
            device.copy(source.word_ids, request.tokens.word_ids[target_start:], stream)


def _get_copy_stream(request: GpuRequest) -> int | None:
    """Device memory from CuPy's pool is only safe to use in the stream that allocated it."""
    return None if request.allocate == request.program.device.allocate else 0
