"""Before a GPU serves a model, compares its results with the CPU's, and times both devices."""

from collections.abc import Callable, Mapping
from functools import partial
from itertools import pairwise
from timeit import timeit
from typing import Any

import numpy as np

from tokenport.batch.inputs import gather_inputs
from tokenport.batch.resolved import ResolvedOptions
from tokenport.batch.slices import EncodeJob
from tokenport.batch.texts import Texts
from tokenport.compiler.pipeline import CompiledTokenizer
from tokenport.engines.costs import Cost
from tokenport.engines.gpu.device import STREAM_COUNT
from tokenport.engines.gpu.engine import GpuBackend, encode_on_device, upload_texts
from tokenport.engines.gpu.launches import MIN_SLICE_BYTES
from tokenport.engines.gpu.local import LocalGpu, run_batch
from tokenport.engines.host import HostBackend
from tokenport.kernels.rows import UNLIMITED

Resolve = Callable[..., ResolvedOptions]

_EDGE_CASE_TEXTS = [
    "",
    " \t\r\n",
    "\x01We'll pay $1,299.50  for it's\u00a0café, cafe\u0301 and q\u0307\u0323.",
    "\n\n\tif x:\n        go()",
    "Привет, мир! 漢字とひらがな、한국어 हिन्दी में น้ำแข็ง مَرْحَبًا İzmir ΟΔΟΣ \ufdfa ﬁne Ｆｕｌｌ",
    "👩\u200d🔬 🇳🇴 \U00013000\U00013001 left\x00right \u2581marker \ufffd",
    "z" * 300 + " " * 70 + "=" * 10_000,
]
_WINDOW_OPTIONS = {"max_length": 200, "stride": 7, "return_overflowing_tokens": True}
_CHECKED_OPTIONS: list[dict[str, Any]] = [
    {},
    {"padding": True, "max_length": 200, "dtype": "int64", "return_token_type_ids": True},
    {**_WINDOW_OPTIONS, "return_offsets_mapping": True, "return_word_ids": True},
]
_MEASURED_BYTES = (1 << 18, 1 << 22)
_WORD_BYTES, _WORDS_PER_TEXT, _NEW_WORD_FRACTION = 6, 333, 0.06


def _generate_texts(compiled: CompiledTokenizer, byte_count: int, seed: int) -> Texts:
    """Simulates unseen text: the vocabulary's words in a Zipf distribution, and some new words."""
    bounds, random = compiled.seed_offsets[-30_000:].tolist(), np.random.default_rng(seed)
    known = [str(compiled.seeds[start:end].data, "utf-8") for start, end in pairwise(bounds)][::-1]
    words = [word for word in known if word[1:].isalpha() and word[0] == " "] or [" word"]
    ranks = (len(words) ** random.random(byte_count // _WORD_BYTES)).astype(int) - 1
    sampled, suffixes = np.array(words, object)[ranks], np.array([w[1:4] for w in words], object)
    new_indexes = np.flatnonzero(random.random(len(sampled)) < _NEW_WORD_FRACTION)
    sampled[new_indexes] += suffixes[random.integers(len(words), size=len(new_indexes))]
    groups = np.split(sampled, range(_WORDS_PER_TEXT, len(sampled), _WORDS_PER_TEXT))
    return Texts.from_strings(list(map("".join, groups)))


def check_results(
    cpu: HostBackend, gpu: GpuBackend, compiled: CompiledTokenizer, resolve: Resolve, text: str
) -> None:
    """Compares the devices on edge cases and `text`, and a local GPU on each kind of launch."""
    sample = _generate_texts(compiled, 1 << 15, 0)
    ordinary = list(map(sample.__getitem__, range(len(sample))))
    calls = [([*_EDGE_CASE_TEXTS, text, *ordinary], options) for options in _CHECKED_OPTIONS]
    if isinstance(gpu.gpu, LocalGpu):
        _check_shared_launch(cpu, gpu.gpu, ordinary, resolve(False).encode_flags)
        inputs = gather_inputs(upload_texts(gpu, sample), None, as_words=False)
        for resolved in (resolve(False, **options) for options in _CHECKED_OPTIONS):
            batch = encode_on_device(gpu, resolved, inputs)
            arrays = {name: np.from_dlpack(batch[name], device="cpu") for name in batch}
            _compare_arrays(cpu.encode(resolved, inputs), arrays)
        repeat_count = MIN_SLICE_BYTES * (STREAM_COUNT - 1) * 9 // 8 // sample.size
        calls.append((["".join(ordinary) * repeat_count], _CHECKED_OPTIONS[-1]))
    for texts, options in calls:
        resolved, inputs = resolve(False, **options), gather_inputs(texts, None, as_words=False)
        _compare_arrays(cpu.encode(resolved, inputs), gpu.encode(resolved, inputs))
    job = EncodeJob(sample, resolve(False).encode_flags, False, UNLIMITED, counts_only=True)
    _compare_arrays(*({"counts": backend.engine.encode(job).starts} for backend in (cpu, gpu)))


def _check_shared_launch(cpu: HostBackend, gpu: LocalGpu, texts: list[str], flags: int) -> None:
    batches = [Texts.from_strings(texts[start::3]) for start in range(3)]
    jobs = [EncodeJob(batch, flags, False, UNLIMITED) for batch in batches]
    requests = [gpu.build_request(job, job.texts.pack(), gpu.host_pool.allocate) for job in jobs]
    run_batch(requests, lambda _: None)
    for job, request in zip(jobs, requests, strict=True):
        if request.error:
            raise request.error
        if not request.fallback_flags.any():
            expected = cpu.engine.encode(job)
            _compare_arrays({"input_ids": expected.tokens.ids}, {"input_ids": request.tokens.ids})
            _compare_arrays({"row_offsets": expected.starts}, {"row_offsets": request.token_starts})


def _compare_arrays(expected: Mapping[str, Any], actual: Mapping[str, Any]) -> None:
    for name, array in expected.items():
        if not np.array_equal(array, actual[name]):
            raise RuntimeError(f"its {name} differ from the CPU's on the probe batch")


def measure_costs(
    backends: tuple[HostBackend, ...], compiled: CompiledTokenizer, resolve: Resolve
) -> dict[str, Cost]:
    """Fits a line through each backend's best time at two sizes. Each of its runs has new text."""
    resolved = resolve(False)
    points: dict[str, list[tuple[int, float]]] = {backend.name: [] for backend in backends}
    for byte_count in _MEASURED_BYTES:
        samples = (_generate_texts(compiled, byte_count, byte_count + run) for run in range(3))
        batches = [gather_inputs(texts, None, as_words=False) for texts in samples]
        for backend in backends:
            seconds = min(timeit(partial(backend.encode, resolved, b), number=1) for b in batches)
            points[backend.name].append((batches[0].texts.size, seconds))
    costs = {}
    for name, ((small_bytes, small_seconds), (large_bytes, large_seconds)) in points.items():
        per_byte = max(large_seconds - small_seconds, 0) / (large_bytes - small_bytes)
        costs[name] = Cost(max(small_seconds - per_byte * small_bytes, 0), per_byte)
    return costs
