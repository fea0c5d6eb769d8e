"""Every route's worst requests at two sizes: time may grow no faster than input and output."""

import json
import re
import tempfile
import time
from itertools import islice
from pathlib import Path

from tests.service.server_process import ServerProcess
from tests.soak import worst_cases as worst
from tests.soak.bounded import build_flags

# The time for each byte may grow by this factor, as larger arrays miss the processor's caches.
MAX_SLOWDOWN = 2
MIN_SECONDS = 0.005  # A shorter time counts as this one.


def check_scaling(arguments):
    with (
        tempfile.TemporaryDirectory() as directory,
        ServerProcess(*build_flags(Path(directory)), "--threads=1") as server,
    ):
        for path, title, small_fields, large_fields in _generate_cases(arguments.case):
            small_status, small_bytes, small_seconds = _measure_request(server, path, small_fields)
            status, large_bytes, large_seconds = _measure_request(server, path, large_fields)
            growth = large_seconds / max(small_seconds, MIN_SECONDS)
            output_growth = large_bytes / small_bytes
            allowed_statuses = {413, 422 if title in worst.INVALID_TITLES else 200}
            passed = growth < MAX_SLOWDOWN * max(10, output_growth)
            yield (
                passed and {small_status, status} <= allowed_statuses,
                f"{path}, {title}: {small_status} in {small_seconds:.3f} s, {status} in "
                f"{large_seconds:.3f} s; time x{growth:.1f}, output x{output_growth:.1f}",
            )


def _generate_cases(pattern):
    """A hundredth and a tenth of each worst request, and chunks that grow with their text."""
    for path, cases in worst.WORST_CASES.items():
        for title, build_fields in cases.items():
            is_selected = re.search(pattern, f"{path} {title}") and title != worst.ENDLESS
            if is_selected and isinstance(fields := build_fields(), dict):
                url = path.replace("{model:path}", "gpt2")
                yield url, title, _shrink_value(fields, 100), _shrink_value(fields, 10)
    if re.search(pattern, "/v1/chunk growing overlap"):
        small_fields, large_fields = (
            {
                "texts": worst.make_dna(worst.MIB)[:size],
                "max_length": size // 4,
                "stride": size // 4 - 1,
            }
            for size in (3200, 32_000)
        )
        yield "/v1/chunk", "growing overlap", small_fields, large_fields


def _shrink_value(value, divisor):
    """Divides the length of the outermost long string, list or object that holds most bytes."""
    if not isinstance(value, (str, list, dict)) or not value:
        return value
    length = len(value) // divisor | 1  # A conversation must end with the user's message.
    if isinstance(value, str) or (isinstance(value, list) and len(value) >= 100):
        return value[:length] if len(value) >= 100 else value
    if isinstance(value, list):
        return [_shrink_value(item, divisor) for item in value]
    if len(value) >= 100:
        return dict(islice(value.items(), length))
    name = max(value, key=lambda name: len(json.dumps(value[name])))
    shrunk = value | {name: _shrink_value(value[name], divisor)}
    return shrunk | ({"shape": [len(shrunk["data"])]} if "shape" in value else {})


def _measure_request(server, path, fields):
    """The status, the response's size, and the least processor time of two requests."""
    body, media_type = worst.serialize_body(fields)
    # Linux derives the id of a process's CPU clock from its pid, as `clock_getcpuclockid` does.
    clock_id, durations = ~server.process.pid << 3 | 2, []
    for _ in range(2):
        start = time.clock_gettime(clock_id)
        response = server.client.post(path, content=body, headers={"content-type": media_type})
        durations.append(time.clock_gettime(clock_id) - start)
    return response.status_code, len(response.content), min(durations)
