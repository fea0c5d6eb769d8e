"""Admission control: the memory budget, the queue and the eviction of slow clients."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from unittest import mock

import pytest

from tests.service.raw_http import build_head, build_request, read_response, read_until_closed
from tests.service.server_process import (
    BERT,
    SAFETENSORS,
    ServerProcess,
    build_serve_command,
    wait_until,
)
from tests.soak.worst_cases import TEMPLATES, WORST_CASES, make_turns
from tokenport import LimitError
from tokenport_service.app import ROUTES
from tokenport_service.errors import OverloadedError, RequestTimeoutError
from tokenport_service.http.upload import ServerExtension, Upload
from tokenport_service.scheduling import admission as admission_module
from tokenport_service.scheduling.admission import Admission, Reservation
from tokenport_service.scheduling.sizing import resolve_settings
from tokenport_service.settings import MIB, Settings


@pytest.fixture(scope="module")
def small_server(tmp_path_factory):
    """It evicts a transfer as soon as another request needs the capacity."""
    (template := tmp_path_factory.mktemp("chat") / "spins").write_text(TEMPLATES["spins"])
    sizes = f"--max-memory={700 * MIB}", f"--max-reply-bytes={1 << 30}", "--max-queue-bytes=9000000"
    command = build_serve_command(grace_seconds=0)
    with ServerProcess(*sizes, f"--chat-template={template}", command=command) as server:
        yield server


@pytest.fixture
def clock(monkeypatch):
    """Admission's `monotonic`, which only the test advances."""
    monkeypatch.setattr(admission_module, "monotonic", clock := mock.Mock(return_value=100.0))
    return clock


@pytest.fixture
def admission(clock):
    admission = Admission(max_queue_bytes=64 * MIB)
    admission.budget_bytes, admission.trim_and_measure = 128 * MIB, mock.Mock()
    return admission


def build_padded_body(size):
    return {"texts": "", "padding": "max_length", "max_length": size // 8}


def test_the_soak_has_worst_requests_for_every_route():
    assert WORST_CASES.keys() == {route.path for route in ROUTES}


def test_max_memory_lowers_default_limits_but_not_provided_ones():
    settings = resolve_settings(Settings(max_memory=400 * MIB, max_queue_bytes=300 * MIB))
    sizes = settings.max_body_bytes, settings.max_reply_bytes, settings.max_queue_bytes
    assert (settings.workers, sizes) == (1, (50 * MIB, 200 * MIB, 300 * MIB))


def test_request_larger_than_the_budget_gets_413(small_server):
    response = small_server.post("/v1/encode", **build_padded_body(800 * MIB))
    assert response.status_code == 413 and "--max-memory" in response.text
    assert small_server.read_metric("queue_bytes") == 0


def test_slow_reader_is_evicted_when_its_memory_is_needed(small_server):
    idle_bytes = small_server.get_resident_bytes()
    with small_server.connect() as slow:
        slow.sendall(build_request(f"Accept: {SAFETENSORS}", **build_padded_body(260 * MIB)))
        assert slow.recv(12) == b"HTTP/1.1 200"
        assert small_server.read_metric("queue_bytes") > 250 * MIB
        assert small_server.tensors(**build_padded_body(260 * MIB))["input_ids"].nbytes == 130 * MIB
        assert len(read_until_closed(slow)) < 100 * MIB
    wait_until(lambda: small_server.get_resident_bytes() < idle_bytes + 100 * MIB)


def test_slow_uploads_are_evicted_when_the_queue_is_full(small_server):
    with ExitStack() as stack:
        slow = [stack.enter_context(small_server.connect()) for _ in range(2)]
        for connection in slow:
            connection.sendall(build_head(3 * MIB) + b"{")
        wait_until(lambda: small_server.read_metric("queue_requests") == 2)
        assert small_server.post("/v1/encode", texts="a".ljust(3 * MIB)).status_code == 200
        slow[0].sendall(b" ")
        assert read_response(slow[0]).status == 408


@pytest.mark.parametrize(
    ("byte_count", "elapsed_seconds", "is_evicted"),
    [(0, 2.9, False), (0, 3.1, True), (1000, 3.9, False), (1000, 4.1, True), (9000, 5.1, True)],
)
def test_transfer_is_evicted_when_3_seconds_behind_its_minimum_rate(
    admission, clock, byte_count, elapsed_seconds, is_evicted
):
    reservation, evict, start_time = Reservation(admission), mock.Mock(), clock()
    reservation.begin_transfer(evict)
    clock.return_value = start_time + 2
    reservation.extend_transfer_deadline(byte_count, min_bytes_per_second=1000)
    clock.return_value = start_time + elapsed_seconds
    admission.evict_slow_transfers()
    assert evict.called == is_evicted


def test_job_is_cancelled_when_its_client_disconnects(small_server):
    with ExitStack() as stack:
        for _ in range(3):
            stack.enter_context(small_server.connect()).sendall(
                build_request(messages=make_turns(2000))
            )
        wait_until(lambda: small_server.read_metric("queue_requests") == 3)
        assert small_server.json(texts="a " * 200_000)
    wait_until(lambda: small_server.read_metric("queue_requests") == 0)
    assert small_server.read_metric("requests_total", status="499", model=BERT) == 3
    assert small_server.read_metric("queue_bytes") == 0


def test_only_one_reservation_waits_for_memory(admission):
    first, second = Reservation(admission), Reservation(admission)
    for reservation in (first, second):
        reservation.may_wait = True
        reservation.supervise_call(60 * MIB)
    with ThreadPoolExecutor() as executor:
        waiting = executor.submit(first.supervise_call, 60 * MIB)
        try:
            wait_until(lambda: admission.waiter)
            with pytest.raises(OverloadedError):
                second.supervise_call(60 * MIB)
            attempt_count = admission.trim_and_measure.call_count
            wait_until(lambda: admission.trim_and_measure.call_count > attempt_count + 1)
            assert first.reserved_bytes == 60 * MIB
        finally:
            second.release()
        waiting.result()
    assert (admission.reserved_bytes, admission.request_count) == (120 * MIB, 1)
    with pytest.raises(LimitError):
        first.supervise_call(5 * MIB)
    second.supervise_call(7 * MIB)  # Part of the budget is only for small requests.


def test_upload_rejected_for_memory_leaves_the_queue(admission):
    Reservation(admission).supervise_call(100 * MIB)
    rejected = Reservation(admission)
    with pytest.raises(OverloadedError, match="--max-memory"):
        rejected.enqueue(30 * MIB)
    rejected.release()
    assert (admission.queued_bytes, admission.request_count) == ({False: 0, True: 0}, 1)


def test_slow_transfer_is_not_evicted_while_memory_is_available(admission):
    slow, evicted = Reservation(admission), []
    slow.begin_transfer(lambda: evicted.append(slow))
    slow.transfer_deadline = 0
    for _ in range(9):
        other = Reservation(admission)
        other.supervise_call(100 * MIB)
        other.release()
    assert not evicted


def test_evicted_upload_never_returns_a_partial_body(admission):
    admission.max_queue_bytes = 8 * 160_000
    reservation = Reservation(admission)

    async def receive():
        if not reservation.is_counted:
            return {"type": "http.request", "body": bytes(20_000), "more_body": True}
        reservation.transfer_deadline = 0
        Reservation(admission).enqueue(50_000)
        return {"type": "http.request", "body": bytes(30_000)}

    with pytest.raises(RequestTimeoutError):
        Upload(0, reservation, Settings()).read(ServerExtension(), receive, None).send(None)


def test_request_waits_for_memory_that_is_freed_after_its_release(admission, clock):
    holder, waiter, attempts = Reservation(admission), Reservation(admission), iter(range(99))
    holder.supervise_call(100 * MIB)

    def advance_time(seconds):
        clock.return_value += seconds
        if (attempt := next(attempts)) == 12:
            holder.release()
        admission.untracked_bytes = 100 * MIB * (12 <= attempt < 14)

    admission.memory_released.wait, waiter.may_wait = advance_time, True
    waiter.supervise_call(100 * MIB)
    assert (admission.reserved_bytes, next(attempts)) == (100 * MIB, 15)
