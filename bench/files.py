"""The commands: `tokenport encode` beside `datasets.map`, and `tokenport count`."""

import io
import json
import os
import re
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
import timeit
from collections import Counter
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import psutil
import pyarrow.parquet as pq

from bench.harness import processes, report

if TYPE_CHECKING:
    from bench.harness.comparison import BenchSettings

SIZES = (10**8, 10**9)
PEER_SIZE = 5 * 10**7
"""The peer would take minutes on the full size. Its imports and loading are not timed."""
_WORD = re.compile(rb"(?<![\\\w])[A-Za-z]{5,}")
_MESSAGES = [("system", 100), *[("user", 200), ("assistant", 800)] * 3]
"""The role and the character count of each message in a conversation."""
# ChatML. Without generation blocks, the masks of `transformers` would be all zeros.
_CHAT_TEMPLATE = (
    "{% for message in messages %}{{ '<|im_start|>' + message.role + '\\n' }}"
    "{% if message.role == 'assistant' %}"
    "{% generation %}{{ message.content + '<|im_end|>' }}{% endgeneration %}"
    "{% else %}{{ message.content + '<|im_end|>' }}{% endif %}{{ '\\n' }}{% endfor %}"
)
_CHAT_FLAGS = ("--column", "messages", "--return-assistant-tokens-mask")


def compare_file_encoding(settings: "BenchSettings") -> None:
    """a gigabyte of JSON Lines to Parquet, beside datasets.map"""
    texts = settings.load_corpus("prose")
    rows = [{"id": index, "text": text} for index, text in enumerate(texts)]
    for model in settings.select_models("gpt2"):
        _compare_programs(f"JSON Lines to Parquet with {model.name}", model.directory, rows)


def compare_chat_encoding(settings: "BenchSettings") -> None:
    """a chat dataset to ids and assistant masks, beside datasets.map with apply_chat_template"""
    prose = " ".join(settings.load_corpus("prose"))
    stream, row_count = io.StringIO(prose), len(prose) // sum(length for _, length in _MESSAGES)
    rows = [
        {"messages": [{"role": role, "content": stream.read(length)} for role, length in _MESSAGES]}
        for _ in range(row_count)
    ]
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        shutil.copy(settings.find_model("qwen2").directory / "tokenizer.json", directory)
        config = {"tokenizer_class": "PreTrainedTokenizerFast", "chat_template": _CHAT_TEMPLATE}
        (directory / "tokenizer_config.json").write_text(json.dumps(config))
        _compare_programs("Conversations to ids and masks", directory, rows, *_CHAT_FLAGS)


def _compare_programs(title: str, model: Path, rows: list[Any], *flags: str) -> None:
    table, peer_rate = [], 0.0
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        source, output = directory / "corpus.jsonl", directory / "output"
        _write_corpus(rows, source, PEER_SIZE)
        _time_tokenport(model, source, output, flags)  # This also fills the caches.
        actual = pq.read_table(output).drop_columns(list(rows[0]))
        for parallelism in ("processes", "threads"):
            seconds = _run_peer(model, source, directory / parallelism, parallelism)
            expected = pq.read_table(directory / parallelism, columns=actual.column_names)
            if actual != expected.cast(actual.schema):
                raise SystemExit(f"Tokenport differs from datasets.map: {title}.")
            peer_rate = max(peer_rate, rate := source.stat().st_size / 1e6 / seconds)
            table.append([f"datasets.map, {parallelism}", rate * seconds, seconds, rate, "", ""])
        for size in SIZES:
            shutil.rmtree(output)
            _write_corpus(rows, source, size)
            seconds, peak_bytes = _time_tokenport(model, source, output, flags)
            rate = source.stat().st_size / 1e6 / seconds
            table.append(["tokenport encode", rate * seconds, seconds, rate])
            table[-1] += [report.format_ratio(rate / peer_rate), peak_bytes / 2**20]
    header = ["program", "MB", "seconds", "MB/s", "ratio", "peak MiB"]
    report.print_table(f"{title} on {len(processes.CORES)} cores", header, table)


def measure_count_command(settings: "BenchSettings") -> None:
    """seconds of `tokenport count` on a small file, with warm caches"""
    table = []
    for model in settings.select_models("gpt2", "qwen2"):
        command = [sys.executable, "-m", "tokenport_service", "count", "--model", model.directory]
        run = partial(subprocess.run, [*command, __file__], check=True, stdout=subprocess.DEVNULL)
        run()
        table.append([model.name, statistics.median(timeit.repeat(run, number=1, repeat=5))])
    report.print_table("tokenport count", ["model", "seconds"], table)


def _write_corpus(rows: list[Any], file: Path, size: int) -> None:
    """Repeats `rows` up to `size` bytes. In each copy, every unique word gets a new suffix.

    Exact repeats would soon all hit the memo. The new suffixes keep the rate of new words about as
    it is at the end of the first copy.
    """
    content = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows).encode()
    word_counts = Counter(_WORD.findall(content))
    ends = np.array([word.end() for word in _WORD.finditer(content) if word_counts[word[0]] == 1])
    copy, rng = np.frombuffer(content, np.uint8).copy(), np.random.default_rng(0)
    with file.open("wb") as out:
        while (remaining_bytes := size - out.tell()) > 0:
            out.write(copy[: content.find(b"\n", remaining_bytes) + 1 or None])
            for back in (1, 2, 3):
                copy[ends - back] = rng.integers(ord("a"), ord("z") + 1, len(ends))
        os.fsync(out.fileno())


def _time_tokenport(
    model: Path, source: Path, output: Path, flags: tuple[str, ...]
) -> tuple[float, float]:
    """The whole command's seconds, from its start, and the peak memory of all its processes."""
    command = [sys.executable, "-m", "tokenport_service", "encode", "--quiet", "--device", "cpu"]
    command += ["--model", str(model), "--output", str(output), *flags, str(source)]
    start, peak_bytes = time.perf_counter(), 0.0
    process = processes.start_process(command, len(processes.CORES), stdout=subprocess.DEVNULL)
    while process.poll() is None:
        pids = [process.pid, *(child.pid for child in psutil.Process(process.pid).children())]
        peak_bytes = max(peak_bytes, sum(processes.read_memory_bytes("VmHWM", pid) for pid in pids))
        time.sleep(0.05)
    if process.returncode:
        raise SystemExit("tokenport encode failed.")
    return time.perf_counter() - start, peak_bytes


def _run_peer(model: Path, source: Path, output: Path, parallelism: str) -> float:
    command = [
        sys.executable,
        "-m",
        "bench.files",
        str(model),
        str(source),
        str(output),
        parallelism,
    ]
    settings = {
        "HF_HUB_OFFLINE": "1",
        "TOKENIZERS_PARALLELISM": str(parallelism == "threads").lower(),
    }
    process = processes.start_process(
        command, len(processes.CORES), settings, stdout=subprocess.PIPE
    )
    seconds = process.communicate()[0]
    if process.returncode:
        raise SystemExit("datasets.map failed.")
    return float(seconds)


def _time_peer(model: str, source: str, output: str, parallelism: str) -> None:
    import datasets
    import transformers

    datasets.disable_progress_bars()
    transformers.logging.set_verbosity_error()
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)

    def encode_rows(rows: Any) -> Any:
        if "messages" in rows:
            return tokenizer.apply_chat_template(
                rows["messages"],
                return_assistant_tokens_mask=True,
                tokenizer_kwargs={"return_attention_mask": False},
            )
        return tokenizer(rows["text"], return_attention_mask=False)

    start = time.perf_counter()
    datasets.Dataset.from_json(source, cache_dir=f"{output}.cache").map(
        encode_rows,
        batched=True,
        num_proc=len(processes.CORES) if parallelism == "processes" else None,
    ).to_parquet(output)
    print(time.perf_counter() - start)


if __name__ == "__main__":
    _time_peer(*sys.argv[1:])
