"""Prometheus metrics. Each worker writes a row of slots in shared memory, and a scrape sums them.

A request is recorded by one kernel call on the event loop. The client library's locked counters
would take a fifth of a short request's time.
"""

import time
from collections.abc import Iterator, Sequence
from itertools import accumulate, product
from typing import Any

import numpy as np
import psutil
from prometheus_client import Metric, core, registry

from tokenport import __version__
from tokenport.jit import F64, gil_kernel
from tokenport_service.errors import ERROR_STATUSES
from tokenport_service.models import Models
from tokenport_service.scheduling.admission import Admission
from tokenport_service.scheduling.cost import Operation

BUCKETS = (1e-4, 2.5e-4, 5e-4, 1e-3, 2.5e-3, 5e-3, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10)
TOKEN_BUCKETS = tuple(8 * 4**exponent for exponent in range(11))  # Up to 8,388,608.
GAUGES = {
    "tokenport_workers": "Live worker processes",
    "tokenport_queue_requests": "Requests being uploaded, waiting, running or being sent",
    "tokenport_queue_bytes": "Bytes of memory that those requests have reserved",
    "process_resident_memory_bytes": "Resident memory of the workers; each counts shared pages",
}
OPERATION_COUNTERS = {
    "model_requests": "Successful requests",
    "texts": "Texts, pairs or lists of ids",
    "truncated_texts": "Texts or pairs that lost tokens to truncation",
    "request_bytes": "Bytes of request bodies, decompressed",
    "reply_bytes": "Bytes of response bodies",
    "tokens": "Tokens returned (with padding), counted or decoded",
}
# The memo's counters stay private: a miss would tell one caller that no other has sent a word.
USAGE_COUNTERS = {
    "reference_bytes": "Bytes of text that fell back to the reference library",
    "gpu_failures": "Batches that fell back from the GPU to the CPU",
}
_STATUSES = sorted({200, 500, *(status for status, _ in ERROR_STATUSES.values())})
# Each route and model has a slot for each status, then the latency's sum, then its buckets.
STATUS_SLOTS = {status: slot for slot, status in enumerate(_STATUSES)}
LATENCY_SLOT, FIRST_BUCKET_SLOT = len(_STATUSES), len(_STATUSES) + 1
ROUTE_SLOT_COUNT = FIRST_BUCKET_SLOT + len(BUCKETS) + 1
# Each model and device has a slot for each of OPERATION_COUNTERS, then the token count's buckets.
FIRST_TOKEN_BUCKET_SLOT = len(OPERATION_COUNTERS)
OPERATION_SLOT_COUNT = FIRST_TOKEN_BUCKET_SLOT + len(TOKEN_BUCKETS) + 1
CPU_SECONDS_SLOT = 0  # Of the row.
_LATENCY_BOUNDS = tuple(map(float, BUCKETS))  # A kernel's tuple has one type.


@gil_kernel
def _add_request(
    row: F64, start: int, status_slot: int, seconds: float, operation_start: int,
    text_count: int, truncated_count: int, in_bytes: int, out_bytes: int, token_count: int,
) -> None:  # fmt: skip
    """`start` is the route's first slot in `row`. After a failure, `operation_start` is 0."""
    latency_slot, token_slot = start + FIRST_BUCKET_SLOT, operation_start + FIRST_TOKEN_BUCKET_SLOT
    for max_seconds in _LATENCY_BOUNDS:
        latency_slot += seconds > max_seconds
    row[start + status_slot] += 1
    row[start + LATENCY_SLOT] += seconds
    row[latency_slot] += 1
    if operation_start:
        counts = 1, text_count, truncated_count, in_bytes, out_bytes, token_count
        for slot, count in enumerate(counts):  # In the order of OPERATION_COUNTERS.
            row[operation_start + slot] += count
        for max_tokens in TOKEN_BUCKETS:
            token_slot += token_count > max_tokens
        row[token_slot] += 1


class Metrics(registry.Collector):
    def __init__(self, routes: Sequence[str], models: Models, admission: Admission) -> None:
        self._models, self._admission, self._group = models, admission, admission.group
        row_length, names = CPU_SECONDS_SLOT + 1, [model.id for model in models]

        def allocate_slots(slot_count: int, *labels: Sequence[str]) -> dict[tuple[str, ...], int]:
            """Returns the index of the first slot for each combination of label values."""
            nonlocal row_length
            starts = {key: row_length + i * slot_count for i, key in enumerate(product(*labels))}
            row_length += len(starts) * slot_count
            return starts

        self._routes = allocate_slots(ROUTE_SLOT_COUNT, routes, ["", *names])
        self._operations = allocate_slots(OPERATION_SLOT_COUNT, names, ("cpu", "gpu"))
        self._usage = allocate_slots(len(USAGE_COUNTERS), names)
        self._gauges = [self._group.allocate_array() for _ in GAUGES]
        self._rows = np.asarray(self._group.allocate_rows(row_length)).reshape(-1, row_length)
        self.select_row()

    def select_row(self) -> None:
        """A forked worker continues the counters of the one that it replaces."""
        self._slots = self._rows[self._group.index]
        self._initial_values = self._slots.tolist()

    def record_request(
        self, route: str, model: str, status: int, seconds: float,
        operation: Operation[Any] | None, in_bytes: int, out_bytes: int,
    ) -> None:  # fmt: skip
        start, slot = self._routes[route, model], STATUS_SLOTS[status]
        if operation:
            _add_request.run(
                self._slots, start, slot, seconds,
                self._operations[operation.model.id, operation.device], operation.text_count,
                operation.truncated_count, in_bytes, out_bytes, operation.token_count,
            )  # fmt: skip
        elif self._operations:  # Compiling would block the probe process, which has no model.
            _add_request.run(self._slots, start, slot, seconds, 0, 0, 0, 0, 0, 0)

    def record_gauges(self) -> None:
        """Copies this process's private values to shared memory, where any worker can read them."""
        admission, resident_bytes = self._admission, psutil.Process().memory_info().rss
        values = 1, admission.request_count, admission.reserved_bytes, resident_bytes
        for gauge, value in zip(self._gauges, values, strict=True):
            gauge[self._group.index] = value
        self._slots[CPU_SECONDS_SLOT] = self._initial_values[CPU_SECONDS_SLOT] + time.process_time()
        for model, start in zip(self._models, self._usage.values(), strict=True):
            usage = model.tokenizer.usage()
            for slot, name in enumerate(USAGE_COUNTERS, start):
                self._slots[slot] = self._initial_values[slot] + getattr(usage, name)

    def collect(self) -> Iterator[Metric]:
        totals, counter = self._rows.sum(axis=0).tolist(), core.CounterMetricFamily
        for (name, description), gauge in zip(GAUGES.items(), self._gauges, strict=True):
            yield core.GaugeMetricFamily(name, description, sum(gauge))
        yield counter("process_cpu_seconds", "CPU time of the workers", totals[CPU_SECONDS_SLOT])
        labels = ["version", "model", "fingerprint"]
        info = core.GaugeMetricFamily("tokenport_build_info", "1 for each model", labels=labels)
        for model in self._models:
            info.add_metric((__version__, model.id, model.fingerprint), 1)
        yield info
        yield from self._collect_routes(totals)
        available = {(m.id, device) for m in self._models for device in m.tokenizer.devices}
        operations = {k: i for k, i in self._operations.items() if totals[i] or k in available}
        for counters, labels, starts in (
            (OPERATION_COUNTERS, ["model", "device"], operations),
            (USAGE_COUNTERS, ["model"], self._usage),
        ):
            for offset, (name, description) in enumerate(counters.items()):
                family = counter(f"tokenport_{name}", description, labels=labels)
                for key, start in starts.items():
                    family.add_metric(key, totals[start + offset])
                yield family
        tokens = core.HistogramMetricFamily(
            "tokenport_request_tokens", "Tokens per successful request", labels=["model", "device"]
        )
        for key, start in operations.items():
            slots = totals[start : start + OPERATION_SLOT_COUNT]
            buckets = _build_buckets(TOKEN_BUCKETS, slots[FIRST_TOKEN_BUCKET_SLOT:])
            tokens.add_metric(key, buckets, slots[list(OPERATION_COUNTERS).index("tokens")])
        yield tokens

    def _collect_routes(self, totals: list[float]) -> tuple[Metric, Metric]:
        labels = ["route", "model"]
        requests = core.CounterMetricFamily(
            "tokenport_requests", "POSTs; 499 is a disconnection", labels=[*labels, "status"]
        )
        latency = core.HistogramMetricFamily(
            "tokenport_request_duration_seconds", "From headers to a ready response", labels=labels
        )
        for (route, model), start in self._routes.items():
            slots = totals[start : start + ROUTE_SLOT_COUNT]
            for status, count in zip(STATUS_SLOTS, slots, strict=False):
                if count or (model and status == 200):
                    requests.add_metric((route, model, str(status)), count)
            if any(slots):
                buckets = _build_buckets(BUCKETS, slots[FIRST_BUCKET_SLOT:])
                latency.add_metric((route, model), buckets, slots[LATENCY_SLOT])
        return requests, latency


def _build_buckets(bounds: Sequence[float], counts: list[float]) -> list[tuple[str, float]]:
    """Returns cumulative buckets. The last of `counts` is for values above all `bounds`."""
    labels = [*(str(float(bound)) for bound in bounds), "+Inf"]
    return list(zip(labels, accumulate(counts), strict=True))
