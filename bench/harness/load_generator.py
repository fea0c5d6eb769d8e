"""A closed-loop HTTP client in Numba, with a thread for each core, to saturate a many-core server.

Each connection has one request in flight. As httpx behind a proxy does, it writes the head and the
body separately, gives each request a unique id, and reads the whole response.
"""

import ctypes
import select
import socket
import time
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import ExitStack
from typing import NamedTuple

import numpy as np
from numba import njit

from bench.harness import processes
from bench.harness.over_http import HOST, Message

DEVICES = ("cpu", "gpu")
_BUFFER_BYTES = 256 << 10
_POLL_MILLISECONDS = 50
_READABLE, _WRITABLE = select.POLLIN, select.POLLOUT
_POLL_ENTRY = np.dtype([("fd", np.int32), ("events", np.int16), ("revents", np.int16)])
# `over_http.build_message` ends a head with the request id and an empty line.
_ID_DIGITS, _ID_END = 16, 4
_HEX, _STATUS_OK, _HEAD_END, _LENGTH_HEADER, _GPU_HEADER = (
    np.frombuffer(text, np.uint8)
    for text in (
        b"0123456789abcdef",
        b"HTTP/1.1 200",
        b"\r\n\r\n",
        b"content-length: ",
        b"x-tokenport-device: gpu",
    )
)

_libc = ctypes.CDLL(None)
_send, _receive, _poll = _libc.send, _libc.recv, _libc.poll
_send.argtypes = _receive.argtypes = [ctypes.c_int, ctypes.c_size_t, ctypes.c_size_t, ctypes.c_int]
_send.restype = _receive.restype = ctypes.c_ssize_t
_poll.argtypes, _poll.restype = [ctypes.c_size_t, ctypes.c_ulong, ctypes.c_int], ctypes.c_int


class LoadResult(NamedTuple):
    requests_per_second: float
    text_bytes_per_second: float
    device_counts: dict[str, int]
    """Responses by their `x-tokenport-device`."""
    client_utilization: float
    """The busy fraction of the client's cores. Near 1, the client is the bottleneck."""


def generate_load(
    port: int,
    messages: list[Message],
    text_sizes: list[int],
    client_cores: list[int],
    connection_count: int,
    seconds: float,
    warm_up_seconds: float = 0.5,
) -> LoadResult:
    """Sends `messages` in a cycle. `text_sizes` has the bytes of text in each of them."""
    parts = [part for message in messages for part in message]
    data, offsets = np.frombuffer(b"".join(parts), np.uint8), np.cumsum([0, *map(len, parts)])
    thread_count = min(len(client_cores), connection_count)
    counts = np.zeros((thread_count, len(messages), len(DEVICES)), np.int64)
    entries, is_stopped = np.zeros(connection_count, _POLL_ENTRY), np.zeros(1, np.bool_)
    _run_connections(entries[:0], data, offsets, 0, counts[0], ~is_stopped)  # Compiles it.

    def run_thread(index: int) -> None:
        thread_entries, first = entries[index::thread_count].copy(), len(messages) * index
        failure = _run_connections(
            thread_entries, data, offsets, first // thread_count, counts[index], is_stopped
        )
        if not is_stopped[0]:
            raise SystemExit(f"The server closed a connection or answered {failure.tobytes()!r}")

    with ExitStack() as stack, processes.pin_to_cores(client_cores):
        for entry in entries:
            connection = stack.enter_context(socket.create_connection((HOST, port)))
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            connection.setblocking(False)
            entry["fd"] = connection.fileno()
        pool = stack.enter_context(ThreadPoolExecutor(thread_count))
        stack.callback(is_stopped.fill, True)
        threads = [pool.submit(run_thread, index) for index in range(thread_count)]
        samples = []
        for duration in (warm_up_seconds, seconds):
            for failed in wait(threads, duration, "FIRST_COMPLETED").done:
                failed.result()
            samples.append((time.perf_counter(), time.process_time(), counts.sum(axis=0)))
    elapsed, cpu_seconds, totals = (end - start for start, end in zip(*samples, strict=True))
    return LoadResult(
        int(totals.sum()) / elapsed,
        int(totals.sum(axis=1) @ text_sizes) / elapsed,
        dict(zip(DEVICES, totals.sum(axis=0).tolist(), strict=True)),
        cpu_seconds / elapsed / thread_count,
    )


@njit(nogil=True)
def _find_end(buffer, size, pattern):
    """The position after the first `pattern` in `buffer[:size]`, or 0."""
    for start in range(size - len(pattern) + 1):
        matched = 0
        while matched < len(pattern) and buffer[start + matched] == pattern[matched]:
            matched += 1
        if matched == len(pattern):
            return start + matched
    return 0


@njit(nogil=True)
def _run_connections(entries, data, offsets, next_message, counts, is_stopped):
    """Adds each response to `counts`. At a failure, returns the start of the response."""
    buffer = np.zeros(_BUFFER_BYTES, np.uint8)
    # Of each connection: its message, where in `data` it is sending, the response's unread bytes
    # (-1 before the head, 0 when complete), and the index of the device.
    state = np.zeros((len(entries), 4), np.int64)
    while not is_stopped[0]:
        for index in range(len(entries)):
            entry = entries[index]
            message, position, unread, device = state[index]
            if entry.revents & ~_WRITABLE:
                size = _receive(entry.fd, buffer.ctypes.data, len(buffer), 0)
                if size <= 0:
                    return buffer[:0]
                if unread < 0:
                    # The server writes a head at once, and loopback does not divide it.
                    unread = _find_end(buffer, size, _HEAD_END)
                    digit = _find_end(buffer, unread, _LENGTH_HEADER)
                    if not (digit and _find_end(buffer, len(_STATUS_OK), _STATUS_OK)):
                        return buffer[: min(size, 1000)]
                    device, length = min(_find_end(buffer, unread, _GPU_HEADER), 1), 0
                    while buffer[digit] != _HEAD_END[0]:
                        length, digit = 10 * length + buffer[digit] - _HEX[0], digit + 1
                    unread += length
                unread -= size
                counts[message, device] += unread == 0
            if unread == 0:
                message, next_message = next_message % len(counts), next_message + 1
                position, unread = offsets[2 * message + 1], -1
                head_size = position - offsets[2 * message]
                for byte in range(head_size):
                    buffer[byte] = data[position - head_size + byte]
                for digit in range(_ID_DIGITS):
                    request_id = np.int64(entry.fd) << 40 | next_message
                    buffer[head_size - _ID_END - 1 - digit] = _HEX[request_id >> 4 * digit & 15]
                _send(entry.fd, buffer.ctypes.data, head_size, 0)
            end = offsets[2 * message + 2]
            if position < end and (entry.revents or not entry.events):
                position += max(_send(entry.fd, data[position:].ctypes.data, end - position, 0), 0)
            entry.events = _READABLE | _WRITABLE * (position < end)
            state[index, 0], state[index, 1] = message, position
            state[index, 2], state[index, 3] = unread, device
        _poll(entries.ctypes.data, len(entries), _POLL_MILLISECONDS)
    return buffer[:0]
