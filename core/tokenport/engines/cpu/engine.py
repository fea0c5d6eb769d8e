"""The CPU engine: owns a tokenizer's memo, and encodes a batch as one slice or in parallel."""

import os
import weakref

import numpy as np

from tokenport.batch.slices import EncodeJob, SliceResult, get_full_slice, split_slice
from tokenport.batch.texts import PADDING, Texts
from tokenport.compiler.pipeline import CompiledTokenizer
from tokenport.engines.cpu.batched.bpe import encode_batched_bpe
from tokenport.engines.cpu.batched.words import encode_batched_words
from tokenport.engines.cpu.encode import LOOKUP_COUNT, MISS_COUNT, EncodeSetup
from tokenport.engines.cpu.fallback import encode_fallback_segments
from tokenport.engines.cpu.rounds import MIN_SIZE_PER_THREAD, encode_in_rounds
from tokenport.engines.cpu.workspace import run_slice
from tokenport.jit import Kernel, compile_kernels
from tokenport.jit.struct_ref import StructRef
from tokenport.kernels import memo as memos
from tokenport.kernels.batched import BatchedBpeTables, BatchedWordTables
from tokenport.kernels.offsets import CHARS, NO_OFFSETS
from tokenport.kernels.rows import UNLIMITED
from tokenport.kernels.segment import STARTS_TEXT
from tokenport.results import Usage
from tokenport.runtime.heap import Arena, copy_to_huge_pages
from tokenport.runtime.threads import Threads

_BATCHED_KERNELS: dict[type, Kernel[..., int]] = {
    BatchedBpeTables: encode_batched_bpe,
    BatchedWordTables: encode_batched_words,
}
MIN_PARALLEL_SIZE, _MAX_SINGLE_SLICE_SIZE, _SEED_SLICE_BYTES = 1 << 17, 1 << 20, 1 << 16
# By the encode flags that are seeded. NO_OFFSETS is seeded last, so that it wins slot collisions.
_SLOTS_PER_SEED, _STATIC_SLOTS_PER_SEED = {CHARS: 8, NO_OFFSETS: 2}, 6
_SLOT_BYTES, _PAGE_BYTES = 4 * memos.SLOT_INTS, 1 << 12
_KEY_PADDING = np.triu(np.full((memos.MAX_KEY_BYTES + 2, memos.MAX_KEY_BYTES + 1), 0xFF, np.uint8))
_KEY_PADDING[-1] = 0xFF


def _create_memo(byte_count: int) -> memos.Memo:
    """An eighth is the spill ring. Untouched pages cost nothing. A memo of 0 bytes stays empty."""
    spill_length = byte_count // 8 // 4 + memos.SPILL_PADDING
    slot_count = max((byte_count - 4 * spill_length) // _SLOT_BYTES, 1)
    large, small = Arena(max(byte_count, _PAGE_BYTES), huge_pages=True), Arena(_PAGE_BYTES)
    slots = large.allocate_array(slot_count * memos.SLOT_INTS, np.int32)
    spill = large.allocate_array(spill_length, np.int32)
    state = small.allocate_array(memos.SPILL_TOTAL + 1, np.int64)
    key_padding = small.allocate_array(_KEY_PADDING.size // 8, np.int64)
    key_padding[:] = _KEY_PADDING.ravel().view(np.int64)
    return memos.Memo(slots, slot_count, spill, state, key_padding)


class CpuEngine:
    def __init__(self, compiled: CompiledTokenizer, threads: Threads, memo_bytes: int) -> None:
        self.compiled, self.threads = compiled, threads
        model = compiled.pipeline.model
        # Only this table is read at random often enough to justify a copy on huge pages.
        bpe = model.bpe._replace(pairs=copy_to_huge_pages(model.bpe.pairs))
        self._pipeline = StructRef(compiled.pipeline._replace(model=model._replace(bpe=bpe)))
        self._batched = None if compiled.batched is None else StructRef(compiled.batched)
        self._batched_kernel = _BATCHED_KERNELS.get(type(compiled.batched))
        self._memo, self._unseeded = _create_memo(memo_bytes), dict(_SLOTS_PER_SEED)
        self._usage = np.zeros(MISS_COUNT + 1, np.int64)
        self._setups: dict[tuple[int, bool], StructRef[EncodeSetup]] = {}
        _engines.add(self)

    def warm_up(self) -> None:
        """Compiles the kernels and seeds the memo, which the first calls would otherwise do."""
        compile_kernels(exclude=set(_BATCHED_KERNELS.values()) - {self._batched_kernel})
        for encode_flags in _SLOTS_PER_SEED:
            self.get_setup(encode_flags, False)

    def encode(self, job: EncodeJob) -> SliceResult:
        texts, setup = job.texts, self.get_setup(job.encode_flags, job.with_word_ids)
        if texts.size >= MIN_PARALLEL_SIZE:
            thread_count = self.threads.get_count(texts.size // MIN_SIZE_PER_THREAD)
            if thread_count > 1 or texts.size > _MAX_SINGLE_SLICE_SIZE:
                return encode_in_rounds(setup, job, self.threads, thread_count)
        texts = texts.pack()
        return run_slice(setup, job, texts, get_full_slice(texts))

    def build_static_memo(self, encode_flags: int) -> memos.Memo:
        """A memo of the vocabulary's own words, for a device that only reads it."""
        seed_count = len(self.compiled.seed_offsets)
        memo = _create_memo(_STATIC_SLOTS_PER_SEED * _SLOT_BYTES * seed_count)
        self._seed_memo(self._create_setup(encode_flags, False)._replace(memo=memo), seed_count)
        return memo

    def get_usage(self) -> Usage:
        return Usage(int(self._usage[LOOKUP_COUNT]), int(self._usage[MISS_COUNT]))

    def get_setup(self, encode_flags: int, with_word_ids: bool) -> StructRef[EncodeSetup]:
        if (setup := self._setups.get((encode_flags, with_word_ids))) is None:
            setup = StructRef(self._create_setup(encode_flags, with_word_ids))
            self._setups[encode_flags, with_word_ids] = setup
            # Other callers need not wait for seeding: results do not depend on the memo's state.
            if slots_per_seed := self._unseeded.pop(encode_flags, 0):
                self._seed_memo(setup.value, self._memo.slot_count // slots_per_seed)
        return setup

    def _create_setup(self, encode_flags: int, with_word_ids: bool) -> EncodeSetup:
        return EncodeSetup(
            self.compiled.word_scan if with_word_ids else self.compiled.scan,
            self.compiled.get_boundaries(with_word_ids),
            self._memo,
            self._usage,
            encode_flags,
            start_flag=STARTS_TEXT * self.compiled.pipeline.depends_on_start,
            pipeline_address=self._pipeline,
            fallback_kernel=encode_fallback_segments.get_address(),
            batched_address=self._batched or 0,
            batched_kernel=self._batched_kernel.get_address() if self._batched_kernel else 0,
        )

    def _seed_memo(self, setup: EncodeSetup, seed_count: int) -> None:
        """Encodes the `seed_count` likeliest segments, as if each were in the middle of a text."""
        offsets = self.compiled.seed_offsets[-seed_count - 1 :]
        data = np.concatenate([self.compiled.seeds[offsets[0] :], np.zeros(PADDING, np.uint8)])
        texts = Texts.from_unchecked(data, offsets - offsets[0])
        uncounted = StructRef(setup._replace(usage=np.zeros_like(setup.usage), start_flag=0))
        job = EncodeJob(texts, setup.encode_flags, False, UNLIMITED)
        for text_slice in split_slice(texts, None, get_full_slice(texts), _SEED_SLICE_BYTES):
            run_slice(uncounted, job, texts, text_slice)


def _clear_interrupted_memos() -> None:
    """A forked child does not have the thread that was writing to a memo."""
    for memo in (engine._memo for engine in _engines if engine._memo.state[memos.WRITER_COUNT]):
        memo.slots.fill(0)
        memo.state[memos.WRITER_COUNT] = 0


_engines: weakref.WeakSet[CpuEngine] = weakref.WeakSet()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_clear_interrupted_memos)
