"""More cores, more input, the worst input, and start-up."""

import math
import sys
import tempfile
import time
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import median

from bench.harness import corpora, in_process, over_http, processes
from bench.harness.comparison import BenchSettings, compare_engines
from bench.harness.engines import REFERENCE, TOKENPORT
from bench.harness.models import Model
from bench.harness.report import format_number, format_ratio, print_table
from bench.harness.workload import Measurement, Workload
from bench.library import IDS_ONLY, build_text_requests

MIB = 2**20
_PARALLEL_BATCHES = [*(("one batch", megabytes) for megabytes in (0.5, 1, 4, 64)), ("one text", 4)]
_MAX_REFERENCE_BYTES = 8 * 10**6
_REPEATED = {
    "letter": "a",
    "space": " ",
    "digit": "7",
    "ideograph": "語",
    "combining mark": "\u0301",
}


def compare_cores(settings: BenchSettings) -> None:
    """the library on all cores by batch size, beside one core and each peer's parallel call"""
    core_count = len(processes.CORES)
    if core_count < 2:
        print("This machine has one core, so several were not timed.\n")
        return
    rows = []
    for model in settings.select_models("bert-base-uncased", "gpt2"):
        for shape, megabytes in _PARALLEL_BATCHES:
            workload = _make_large_batches(settings.load_corpus("prose"), shape, megabytes)
            result = compare_engines(
                settings, partial(_run_on_cores, core_count), model, [workload]
            )
            single = (
                _run_tokenport(model, [workload])[workload.name] for _ in range(settings.rounds)
            )
            single_rate, all_cores = median(p.mb_per_second for p in single), result[workload.name]
            speeds = (
                single_rate,
                all_cores.tokenport_rate,
                format_ratio(all_cores.tokenport_rate / single_rate),
            )
            peer = ("none", "", "")
            if all_cores.peer_rate:
                peer = all_cores.peer_label, all_cores.peer_rate, format_ratio(all_cores.ratio)
            rows.append((model.name, workload.name, *speeds, *peer))
    header = "model", "input", "one core, MB/s", "all cores, MB/s", "gain"
    header += "fastest peer on all cores", "its MB/s", "ratio"
    print_table(f"The library on {core_count} cores, on prose", header, rows)


def _make_large_batches(texts: list[str], shape: str, megabytes: float) -> Workload:
    """The timed text is unseen, unless `texts` has under two batches: then the name says so."""
    byte_count = int(megabytes * 1e6)
    name, batches = f"{shape}, {megabytes} MB", list(corpora.split_batches(texts, byte_count))
    if len(batches) < 2:
        name, batches = f"{name}, repeated", [corpora.fill_batch(texts, byte_count)] * 4
    warm_up, *timed = build_text_requests(map(_SHAPES[shape], batches))
    requests, sizes = map(list, zip(*timed, strict=True))
    # Thread pools and allocators reach their steady state by the third call.
    return Workload(name, [warm_up[0]] * 3, requests, sizes, IDS_ONLY)


def _run_on_cores(
    core_count: int, python: str, engine: str, directory: Path, workloads: list[Workload]
) -> dict[str, Measurement]:
    """For 64 MB the reference would take gigabytes, so Tokenport on one core gives the ids."""
    if engine == REFERENCE and workloads[0].sizes[0] > _MAX_REFERENCE_BYTES:
        measurements = in_process.run_workloads(python, TOKENPORT, directory, workloads)
        return {
            name: replace(measurement, seconds=math.inf)
            for name, measurement in measurements.items()
        }
    return in_process.run_workloads(python, engine, directory, workloads, core_count)


def measure_growth(settings: BenchSettings) -> None:
    """time and memory from 1 MB to 64 MB"""
    prose = settings.load_corpus("prose")
    sizes = (1, 4, 16, 64)
    rows = []
    for model in settings.select_models("gpt2"):
        for shape, pack in _SHAPES.items():
            # The corpus must repeat, so every size is given text that the process has seen.
            calls = [
                _build_single_call(str(mb), pack(corpora.fill_batch(prose, mb * 10**6)))
                for mb in sizes
            ]
            measurements = _run_tokenport(model, [*_build_warm_up(prose), *calls])
            measured = [measurements[call.name] for call in calls]
            cells = (
                f"{format_number(p.seconds * 1e3)} ms, {p.peak_bytes / MIB:.0f} MiB"
                for p in measured
            )
            rows.append((model.name, shape, *cells))
    header = "model", "input", *(f"{mb} MB" for mb in sizes)
    print_table("Time and extra resident memory of one call, on repeated prose", header, rows)


def measure_repeats(settings: BenchSettings) -> None:
    """a million repeats of one character, beside a hundred thousand"""
    calls = [
        _build_single_call(f"{name} {count}", [character * count], warm_up=[character * count])
        for name, character in _REPEATED.items()
        for count in (10**5, 10**6)
    ]
    rows = []
    for model in settings.select_models(
        "bert-base-uncased", "llama3", "xlm-roberta-base", "mistral-v3"
    ):
        seconds = [measurement.seconds for measurement in _run_tokenport(model, calls).values()]
        pairs = zip(seconds[::2], seconds[1::2], strict=True)
        cells = (
            f"{format_number(long * 1e3)} ms ({format_ratio(long / short)})"
            for short, long in pairs
        )
        rows.append((model.name, *cells))
    title = "A million repeats of one character (and that time over the time of 100,000)"
    print_table(title, ("model", *_REPEATED), rows)


def measure_start_up(settings: BenchSettings) -> None:
    """time until /ready, and resident memory"""
    bert = settings.find_model("bert-base-uncased")
    rows = []
    with tempfile.TemporaryDirectory() as cache:
        for state in ("empty", "filled"):
            port = over_http.find_free_port()
            command = over_http.build_serve_command(bert.directory, port)
            start = time.perf_counter()
            with over_http.start_server(command, port, env={"TOKENPORT_CACHE_DIR": cache}) as pid:
                seconds = time.perf_counter() - start
                rows.append(
                    (bert.name, state, seconds, processes.read_memory_bytes("VmRSS", pid) / MIB)
                )
    print_table(
        "Start-up, on one core", ("model", "cache", "seconds to `/ready`", "resident, MiB"), rows
    )


_SHAPES = {"one batch": list, "one text": lambda texts: ["\n\n".join(texts)]}


def _build_single_call(
    name: str, texts: list[str], warm_up: list[str] | None = None, warm_ups: int = 1
) -> Workload:
    warm_up_requests = [{"texts": warm_up}] * warm_ups if warm_up else []
    return Workload(
        name, warm_up_requests, [{"texts": texts}], [corpora.count_bytes(texts)], IDS_ONLY
    )


def _build_warm_up(texts: list[str]) -> list[Workload]:
    """Small calls, so that no buffer has grown before the large ones."""
    requests = [{"texts": batch} for batch in corpora.split_batches(texts, 64_000)]
    return [Workload("warm-up", requests, requests[:1], [0], IDS_ONLY)]


def _run_tokenport(model: Model, calls: list[Workload]) -> dict[str, Measurement]:
    return in_process.run_workloads(sys.executable, TOKENPORT, model.directory, calls)
