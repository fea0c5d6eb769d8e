"""A request is counted in the slots of its status, its latency and its token count."""

from types import SimpleNamespace
from unittest import mock

import pytest

from tokenport_service.observability import metrics
from tokenport_service.scheduling.admission import Admission

MODEL = mock.Mock(id="m", fingerprint="", tokenizer=SimpleNamespace(devices=("cpu",)))


def collect_samples(*requests):
    """Returns the nonzero samples after `requests`, by name and bucket bound or status."""
    recorded = metrics.Metrics(["/a"], [MODEL], Admission(1))
    for request in requests:
        recorded.record_request("/a", "m", *request)
    return {
        (name.removeprefix("tokenport_"), labels.get("le", labels.get("status"))): value
        for family in recorded.collect()
        for name, labels, value, *_ in family.samples
        if value
    }


def make_operation(token_count):
    counts = {"text_count": 3, "truncated_count": 2, "token_count": token_count}
    return SimpleNamespace(model=MODEL, device="cpu", **counts)


def find_first_bound(samples, name):
    return next(bound for key, bound in samples if key == f"{name}_bucket")


@pytest.mark.parametrize(
    ("seconds", "token_count", "expected"),
    [
        (0.0, 0, ("0.0001", "8.0")),
        (0.0001, 8, ("0.0001", "8.0")),
        (0.00011, 9, ("0.00025", "32.0")),
        (10.0, 8_388_608, ("10.0", "8388608.0")),
        (10.1, 8_388_609, ("+Inf", "+Inf")),
    ],
)
def test_histogram_bucket_includes_its_upper_bound(seconds, token_count, expected):
    samples = collect_samples((200, seconds, make_operation(token_count), 1, 1))
    names = "request_duration_seconds", "request_tokens"
    assert tuple(find_first_bound(samples, name) for name in names) == expected


def test_failure_counts_only_in_its_status_and_the_latency():
    samples = collect_samples((200, 0.5, make_operation(7), 11, 13), (422, 0.25, None, 17, 19))
    totals = [samples[f"{name}_total", None] for name in metrics.OPERATION_COUNTERS]
    assert totals == [1, 3, 2, 11, 13, 7]
    assert samples["requests_total", "200"] == samples["requests_total", "422"] == 1
    assert samples["request_duration_seconds_sum", None] == 0.75
