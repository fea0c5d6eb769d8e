"""Times library calls. Run as a module, this is the engine's process, with pickles on its pipes."""

import gc
import pickle
import subprocess
import sys
import time
from pathlib import Path

from bench.harness import processes
from bench.harness.engines import ENGINES, Engine, UnsupportedJobError
from bench.harness.workload import Measurement, Workload


def run_workloads(
    python: str, engine: str, directory: Path, workloads: list[Workload], core_count: int = 1
) -> dict[str, Measurement]:
    """Measures each of `workloads` that `engine` supports, in one new process."""
    command = [python, "-m", "bench.harness.in_process"]
    env = {"TOKENIZERS_PARALLELISM": str(core_count > 1).lower()}
    child = processes.start_process(
        command, core_count, env, stdin=subprocess.PIPE, stdout=subprocess.PIPE
    )
    output, _ = child.communicate(pickle.dumps((engine, directory, workloads, core_count)))
    if child.returncode:
        raise SystemExit(f"{engine} failed on {directory}.")
    return pickle.loads(output)


def _time_workload(engine: Engine, workload: Workload) -> Measurement:
    is_decoding = workload.route == "decode"
    has_pairs = "text_pairs" in workload.timed[0]
    call = engine.decode if is_decoding else engine.build_encoder(workload.options, has_pairs)
    for request in workload.warm_up:
        call(**request)

    check_stride = workload.checked.step
    checked_results = []
    processes.reset_peak_memory()
    resident_bytes = processes.read_memory_bytes("VmRSS")
    start = time.perf_counter()
    for index, request in enumerate(workload.timed):
        result = call(**request)
        if index % check_stride == 0:
            checked_results.append(result)
    seconds = time.perf_counter() - start
    peak_bytes = processes.read_memory_bytes("VmHWM") - resident_bytes

    responses = [
        {"texts": r} if is_decoding else engine.to_tensors(r, workload.options)
        for r in checked_results
    ]
    return Measurement(seconds, sum(workload.sizes), responses, peak_bytes)


def _main() -> None:
    name, directory, workloads, core_count = pickle.load(sys.stdin.buffer)
    passes = {}
    try:
        engine = ENGINES[name](directory)
        engine.is_parallel = core_count > 1
        gc.freeze()  # Otherwise the measured time includes collections that scan all requests.
        for workload in workloads:
            passes[workload.name] = _time_workload(engine, workload)
    except UnsupportedJobError:
        pass
    pickle.dump(passes, sys.stdout.buffer)


if __name__ == "__main__":
    _main()
