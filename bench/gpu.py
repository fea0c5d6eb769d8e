"""Times the GPU path beside the CPU's. `python -m bench.gpu --help` lists the parts.

Corpora are repeated to fill large batches. The GPU caches nothing between segments or calls, but
the CPU's memo does, so the CPU's figures are too high at sizes above a corpus's.
"""

import argparse
import hashlib
import statistics
import sys
import time
from collections import Counter
from functools import partial
from importlib.util import find_spec
from itertools import cycle, islice, product
from pathlib import Path
from unittest import mock

import numpy as np

from bench.all_cores import SAFETENSORS, build_messages, get_client_cores, run_server
from bench.harness import corpora
from bench.harness.load_generator import generate_load
from bench.harness.models import find_model
from bench.harness.report import format_ratio, print_table
from bench.library import MODELS
from tokenport import DeviceError, Texts, Tokenizer, available_cores
from tokenport.engines.gpu.discovery import open_device

MB = 1_000_000
BUDGET_BYTES = 1 << 30
HTTP_CORE_COUNT, HTTP_CONNECTION_COUNT = 4, 16
SIZES = (64_000, 256_000, MB, 4 * MB, 16 * MB, 64 * MB, 256 * MB)
WINDOWS = {
    "max_length": 384,
    "stride": 128,
    "return_overflowing_tokens": True,
    "return_offsets_mapping": True,
    "padding": True,
}


def measure_median_seconds(call, inputs):
    """The call on the first of `inputs` is a warm-up, and is excluded."""
    seconds = []
    for value in inputs:
        start = time.perf_counter()
        call(value)
        seconds.append(time.perf_counter() - start)
    return statistics.median(seconds[1:])


def build_batches(texts, size):
    """Successive batches, so that as few as possible repeat earlier text."""
    if size > 16 * MB:
        return [corpora.fill_batch(texts, size)] * 4
    return list(islice(corpora.split_batches(cycle(texts), size), 14 if size <= MB else 4))


def measure_rates(tokenizer, texts, **options):
    """GB/s with text and result on the device, and from host bytes to host tensors."""
    packed = Texts.from_strings(texts)
    resident = tokenizer.upload(packed)
    expected = tokenizer.encode(packed, device="cpu", **options)
    for name, tensor in tokenizer.encode_on_gpu(resident, **options).items():
        if not np.array_equal(tensor.get(), expected[name]):
            raise SystemExit(f"the GPU's {name} differ from the CPU's")
    on_device = measure_median_seconds(
        lambda batch: tokenizer.encode_on_gpu(batch, **options), [resident] * 8
    )
    to_host = measure_median_seconds(lambda batch: tokenizer.encode(batch, **options), [packed] * 8)
    return f"{packed.size / on_device / 1e9:.1f} / {packed.size / to_host / 1e9:.1f}"


def measure_throughput(arguments):
    batches = {
        name: corpora.fill_batch(corpora.load_corpus(name, arguments.corpora), 64 * MB)
        for name in corpora.NAMES
    }
    rows = []
    for model, source in arguments.sources.items():
        tokenizer = Tokenizer.load(source, device="gpu")
        cells = [measure_rates(tokenizer, texts) for texts in batches.values()]
        one_text = measure_rates(tokenizer, ["\n".join(batches["prose"])])
        rows.append(
            [model, *cells, one_text, measure_rates(tokenizer, batches["prose"], **WINDOWS)]
        )
    title = "GB/s on 64 MB: on the device / from host bytes to host tensors"
    print_table(title, ["model", *batches, "one text", "windows"], rows)


def measure_curve(arguments):
    model = find_model(arguments.curve_model, arguments.tokenizers)
    tokenizer = Tokenizer.load(model.directory, threads=arguments.threads)
    tokenizer.warm_up()
    on_cpu, on_gpu = (partial(tokenizer.encode, device=device) for device in ("cpu", "gpu"))
    fixed_seconds = measure_median_seconds(on_gpu, [Texts.from_strings(["the"])] * 200)
    print(f"A call with one token takes {1e6 * fixed_seconds:.0f} µs on the GPU.\n")
    for name in ("prose", "multilingual"):
        rows = []
        for size in SIZES:
            batches = build_batches(corpora.load_corpus(name, arguments.corpora), size)
            packed = list(map(Texts.from_strings, batches))
            seconds = [
                measure_median_seconds(on_cpu, packed),
                measure_median_seconds(on_gpu, packed),
                measure_median_seconds(on_gpu, batches),
                measure_median_seconds(tokenizer.encode_on_gpu, map(tokenizer.upload, packed)),
            ]
            # The CPU's memo has seen these texts by now, so `auto` is compared with a second pass.
            passes = {call: [] for call in (on_cpu, on_gpu, tokenizer.encode)}
            for _, (call, call_times) in product(range(3), passes.items()):
                call_times.append(measure_median_seconds(call, packed))
            cpu_seconds, gpu_seconds, auto_seconds = map(statistics.median, passes.values())
            mean_size = statistics.mean(batch.size for batch in packed)
            cells = [mean_size / time / MB for time in seconds]
            auto_ratio = f"{min(cpu_seconds, gpu_seconds) / auto_seconds:.0%}"
            rows.append([f"{size / MB:g} MB", *cells, auto_ratio])
        header = ["batch", "CPU", "GPU", "GPU, from `list[str]`", "on the device", "`auto` / best"]
        print_table(f"MB/s through the library, {model.name} on {name}", header, rows)


def measure_http_throughput(arguments):
    """Concurrent safetensors requests of 0.5 to 4 MB, with and without the GPU."""
    model = find_model(arguments.curve_model, arguments.tokenizers)
    workloads = {}
    for name in ("prose", "multilingual"):
        texts = cycle(corpora.load_corpus(name, arguments.corpora))
        batches = [
            next(corpora.split_batches(texts, step * MB // 2)) for step in (1, 8, 2, 6, 3, 4) * 2
        ]
        for tensors, options in (("ids and mask", {}), ("ids", {"return_attention_mask": False})):
            workloads[name, tensors] = build_messages(batches, options, SAFETENSORS, SAFETENSORS)
    results = {}
    for device in ("cpu", "auto"):
        flags = [f"--model={model.directory}", f"--device={device}"]
        with run_server(flags, HTTP_CORE_COUNT) as (port, _):
            for key, requests in workloads.items():
                results[device, key] = generate_load(
                    port, *requests, get_client_cores(HTTP_CORE_COUNT), HTTP_CONNECTION_COUNT, 2, 1
                )
    rows = []
    for key in workloads:
        cpu, auto = results["cpu", key], results["auto", key]
        rates = [result.text_bytes_per_second / MB for result in (cpu, auto)]
        gpu_fraction = auto.device_counts["gpu"] / sum(auto.device_counts.values())
        rows.append([*key, *rates, format_ratio(rates[1] / rates[0]), f"{gpu_fraction:.0%}"])
    header = ["corpus", "response", "CPU alone", "with the GPU", "ratio", "requests on the GPU"]
    print_table(f"MB/s of text over HTTP, {model.name} on {HTTP_CORE_COUNT} cores", header, rows)


def compare_toktier(arguments):
    """TokTier takes one text, gives ids alone, and reads only the tokenizers that it has listed."""
    model = find_model("deepseek-v4", arguments.tokenizers)
    if find_spec("toktier") is None or model.name != "deepseek-v4":
        print("TokTier was not timed: it needs `toktier[gpu]` and DeepSeek-V4's tokenizer.\n")
        return
    import torch
    from toktier.engine.gpu import GpuEngine
    from toktier.engine.gpu.handles import VerifiedHandle

    family = "deepseek_v4_flash"
    digest = hashlib.sha256((model.directory / "tokenizer.json").read_bytes()).hexdigest()
    handle = VerifiedHandle(family, model.directory, digest, {"tokenizer.json": digest})
    toktier = GpuEngine.create({family: handle}, delivery="prebuilt").encoder(family)
    tokenizer, options = (
        Tokenizer.load(model.directory, device="gpu"),
        {"return_attention_mask": False},
    )
    rows = []
    for name in ("prose", "code", "multilingual"):
        text = "\n".join(corpora.fill_batch(corpora.load_corpus(name, arguments.corpora), 64 * MB))
        resident = tokenizer.upload([text])
        data = torch.from_numpy(resident.data[: resident.size]).cuda()
        is_equal = np.array_equal(
            toktier.encode_dev(data).cpu(), tokenizer.encode(text, **options)["input_ids"]
        )
        seconds = [
            measure_median_seconds(partial(tokenizer.encode_on_gpu, **options), [resident] * 8),
            measure_median_seconds(
                lambda data: (toktier.encode_dev(data), torch.cuda.synchronize()), [data] * 8
            ),
            # Python caches a string's UTF-8 on first use, so each call gets a new string.
            measure_median_seconds(
                partial(tokenizer.encode, **options), (text[start:] for start in range(1, 5))
            ),
            measure_median_seconds(toktier.encode_np, (text[start:] for start in range(1, 5))),
        ]
        rows.append(
            [name, *(resident.size / time / 1e9 for time in seconds), "yes" if is_equal else "no"]
        )
    header = ["corpus", "on the device", "TokTier", "from `str`", "TokTier", "same ids"]
    print_table("GB/s beside TokTier, deepseek-v4 on one text of 64 MB", header, rows)


def profile_passes(arguments):
    """Runs the passes without a graph and waits for each, so they do not overlap."""
    device, seconds = open_device(BUDGET_BYTES), Counter()
    bind_pass = device.bind_pass

    def bind_timed_pass(body, *rest):
        operation = bind_pass(body, *rest)

        def run_and_time():
            device.wait()
            start = time.perf_counter()
            operation()
            device.wait()
            seconds[body.__name__] += time.perf_counter() - start

        return run_and_time

    rows, names = [], ["mark_boundaries", "look_up_segments", "encode_misses", "gather_tokens"]
    with mock.patch.multiple(
        device, bind_pass=bind_timed_pass, capture_graph=lambda operation, _: operation
    ):
        for model, source in arguments.sources.items():
            tokenizer = Tokenizer.load(source, device="gpu")
            for name, size in product(("prose", "multilingual"), (MB, 64 * MB)):
                texts = tokenizer.upload(
                    corpora.fill_batch(corpora.load_corpus(name, arguments.corpora), size)
                )
                seconds.clear()
                tokenizer.encode_on_gpu(texts)
                cells = [*map(seconds.pop, names), seconds.total()]
                rows.append([model, name, size / MB, *(1000 * cell for cell in cells)])
    print_table("Milliseconds in each pass", ["model", "corpus", "MB", *names, "others"], rows)


PARTS = {
    "throughput": measure_throughput,
    "curve": measure_curve,
    "http": measure_http_throughput,
    "peer": compare_toktier,
    "profile": profile_passes,
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"of {', '.join(PARTS)}; default: all")
    parser.add_argument("--corpora", type=Path, help="a directory with each corpus as NAME.jsonl")
    parser.add_argument("--tokenizers", type=Path, help="a directory of model directories")
    parser.add_argument("--models", nargs="+", default=list(MODELS))
    parser.add_argument("--curve-model", default="gpt2")
    parser.add_argument("--threads", type=int, help="of the curve; default: all cores")
    arguments = parser.parse_args()
    try:
        print(f"{open_device(BUDGET_BYTES).name}, {available_cores()} CPU cores\n")
    except DeviceError as error:
        sys.exit(f"Nothing was timed: {error}.")
    arguments.tokenizers = arguments.tokenizers or (
        arguments.corpora and arguments.corpora.parent / "tokenizers"
    )
    models = (find_model(name, arguments.tokenizers) for name in arguments.models)
    arguments.sources = {model.name: model.directory for model in models}
    for part in arguments.parts or PARTS:
        PARTS[part](arguments)


if __name__ == "__main__":
    main()
