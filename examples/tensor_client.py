"""Ask Tokenport for tensors, and read the response without copying it."""

import json
from typing import Any

import httpx
import numpy as np

DTYPES = {"I32": "<i4", "I64": "<i8", "BOOL": "?"}


def read_tensors(body: bytes) -> dict[str, np.ndarray]:
    """Read-only views of a safetensors response: a length, a JSON header, then the data."""
    data_start = 8 + int.from_bytes(body[:8], "little")
    header = json.loads(body[8:data_start])
    header.pop("__metadata__", None)
    data = memoryview(body)[data_start:]
    return {
        name: np.frombuffer(data[slice(*entry["data_offsets"])], DTYPES[entry["dtype"]]).reshape(
            entry["shape"]
        )
        for name, entry in header.items()
    }


def encode(url: str, **request: Any) -> dict[str, np.ndarray]:
    response = httpx.post(
        f"{url}/v1/encode", json=request, headers={"Accept": "application/x-safetensors"}
    )
    if response.is_error:
        raise SystemExit(f"{response.status_code}: {response.json()['error']['message']}")
    return read_tensors(response.content)
