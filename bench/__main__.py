"""Time Tokenport beside its peers. Tables go to standard output as Markdown."""

import argparse
import platform
import re
import shutil
from pathlib import Path

from huggingface_hub.utils import disable_progress_bars

from bench import (
    accelerate,
    all_cores,
    chat,
    chunks,
    files,
    formats,
    library,
    masks,
    scaling,
    server,
    service,
    streams,
)
from bench.harness import corpora, processes
from bench.harness.comparison import BenchSettings

PARTS = {
    "library": library.compare_encoding,
    "offsets": library.compare_offsets,
    "decoding": library.compare_decoding,
    "added-tokens": library.measure_added_tokens,
    "http": service.compare_traffic,
    "http-cores": all_cores.compare_workers,
    "features": service.compare_features,
    "chat": chat.compare_rendering,
    "masks": masks.compare_masks,
    "images": chat.compare_images,
    "way-in": server.compare_uvicorn,
    "intake": server.measure_intake,
    "memory": server.measure_memory,
    "formats": formats.compare_formats,
    "accelerate": accelerate.compare_accelerate,
    "streams": streams.compare_streams,
    "chunks": chunks.compare_chunkers,
    "files": files.compare_file_encoding,
    "chat-files": files.compare_chat_encoding,
    "count": files.measure_count_command,
    "cores": scaling.compare_cores,
    "growth": scaling.measure_growth,
    "repeats": scaling.measure_repeats,
    "start-up": scaling.measure_start_up,
}


def _build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="python -m bench",
        description=__doc__,
        epilog="parts:\n" + "\n".join(f"  {name:14}{run.__doc__}" for name, run in PARTS.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add("parts", nargs="*", metavar="PART", help="default: all of them")
    add("--corpora", type=Path, help=f"a directory with {', '.join(corpora.NAMES)} as NAME.jsonl")
    add("--tokenizers", type=Path, help="a directory of models; default: beside the corpora")
    add("--peers", metavar="PYTHON", help="the peers' interpreter; without it, only the reference")
    add("--only", default="", help="models, corpora or workloads, such as gpt2,llama3,code")
    add("--rounds", type=int, default=1, help="fresh processes per figure; the median is printed")
    add("--chart", type=Path, metavar="SVG", help="draw the library's ratios into this file")
    return parser


def _read_processor_name() -> str:
    cpuinfo = Path("/proc/cpuinfo")
    match = cpuinfo.exists() and re.search(r"model name\s*: (.*)", cpuinfo.read_text())
    return match[1] if match else platform.machine()


def main() -> None:
    parser = _build_parser()
    args = parser.parse_args()
    if unknown := set(args.parts) - PARTS.keys():
        parser.error(f"no part is called {min(unknown)}: choose from {', '.join(PARTS)}")
    if args.peers and not shutil.which(args.peers):
        parser.error(f"--peers: {args.peers} is not a Python interpreter")
    if args.rounds < 1:
        parser.error("--rounds: at least 1")
    if args.corpora:
        for name in corpora.NAMES:
            if not (args.corpora / f"{name}.jsonl").is_file():
                parser.error(f"--corpora: {args.corpora} has no {name}.jsonl")
    tokenizers = args.tokenizers or (args.corpora and args.corpora.resolve().parent / "tokenizers")
    only = args.only.replace(",", " ").split()
    settings = BenchSettings(args.corpora, tokenizers, args.peers, only, args.rounds, args.chart)

    disable_progress_bars()
    text = "the given corpora" if args.corpora else "built-in corpora"
    machine = f"{_read_processor_name()}, {len(processes.CORES)} cores"
    print(f"{machine}, Python {platform.python_version()}, {text}.\n")
    for part in args.parts or PARTS:
        PARTS[part](settings)


if __name__ == "__main__":
    main()
