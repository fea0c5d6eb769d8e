"""Cut a long document into overlapping chunks that fit a model, and print them as JSON lines.

tokenport serve --model sentence-transformers/all-MiniLM-L6-v2
python examples/chunking.py README.md --max-length 128 --stride 16
"""

import argparse
import json
from pathlib import Path

import httpx


def main() -> None:
    parser = argparse.ArgumentParser(description="Cut a document into chunks that fit a model.")
    parser.add_argument("file", type=Path, help="UTF-8 text")
    parser.add_argument("--max-length", type=int, default=256, help="most tokens in a chunk")
    parser.add_argument("--stride", type=int, default=32, help="most tokens that neighbours share")
    parser.add_argument("--model", help="needed if several are served")
    parser.add_argument("--url", default="http://127.0.0.1:8000")
    args = parser.parse_args()

    document = args.file.read_text(encoding="utf-8-sig")
    options = {"model": args.model, "max_length": args.max_length, "stride": args.stride}
    response = httpx.post(f"{args.url}/v1/chunk", json={"texts": document, **options})
    if response.is_error:
        raise SystemExit(f"{response.status_code}: {response.json()['error']['message']}")
    for chunk in response.json()["chunks"][0]:
        print(json.dumps(chunk))


if __name__ == "__main__":
    main()
