"""Ten times the load that the server can take, while another process watches it."""

import asyncio
import gc
import multiprocessing
import random
import re
import statistics
import time
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack

import httpx
import orjson
import psutil
import uvloop

from bench.harness.processes import CORES, pin_to_cores
from tests.service.server_process import ServerProcess, wait_until
from tests.soak.client import Client
from tests.soak.traffic import Traffic
from tokenport_service.settings import MIB

SECONDS, OVERDUE_SECONDS, STALL_SECONDS = 20, 0.05, 0.5
# How many bodies of each size are in the mix.
SIZES = {100: 40, 10_000: 20, 100_000: 10, MIB: 4, 8 * MIB: 2}
MAX_MEMORY = 1024 * MIB


def check_overload(arguments):
    """The server has one core, or the client could not outpace it tenfold."""
    traffic, rng = Traffic(arguments.corpora), random.Random(0)
    bodies = [_build_body(traffic, size) for size, count in SIZES.items() for _ in range(count)]
    rng.shuffle(bodies)
    with ExitStack() as stack:
        with pin_to_cores(CORES[-1:]):
            server = stack.enter_context(ServerProcess(f"--max-memory={MAX_MEMORY}"))
        stack.enter_context(pin_to_cores(CORES[:-1] or CORES))
        # A full collection stops the client for 100 ms, and it would then fall short of its rate.
        gc.disable()
        stack.callback(gc.enable)
        watcher = stack.enter_context(ProcessPoolExecutor(1, multiprocessing.get_context("spawn")))
        watcher.submit(watch_health, server.url, server.process.pid, 0.1).result()
        idle, capacity = (
            server.get_resident_bytes(),
            uvloop.run(_measure_capacity(server.port, bodies)),
        )
        loads = {
            f"ten times the capacity of {capacity:.0f} requests/s": (
                _send_at_rate,
                bodies,
                10 * capacity,
            ),
            f"the same from a client that stalls for {STALL_SECONDS} s": (
                _send_at_rate,
                bodies,
                10 * capacity,
                STALL_SECONDS,
            ),
            "100 clients that always finish sending 8 MiB": (
                _send_concurrently,
                max(bodies, key=len),
                100,
            ),
        }
        for title, (load, *sizes) in loads.items():
            if not re.search(arguments.case, title):
                continue
            wait_until(lambda: server.read_metric("queue_bytes") == 0)
            watching = watcher.submit(watch_health, server.url, server.process.pid, SECONDS)
            statuses = uvloop.run(load(server.port, *sizes))
            delays, peak = watching.result()
            median, worst = 1000 * statistics.median(delays), 1000 * max(delays)
            yield set(statuses) == {200, 429}, f"{title}, for {SECONDS} s: {dict(statuses)}"
            has_stall = STALL_SECONDS in sizes
            if load is _send_at_rate and not has_stall:
                sent = statuses.total() / SECONDS / capacity
                yield sent > 9, f"the client kept up {sent:.1f} times the capacity"
            yield peak < MAX_MEMORY, f"{idle >> 20} MiB idle, {peak >> 20} MiB at most"
            # After a stall, a probe waits to be accepted behind the whole burst.
            max_milliseconds = 250 if has_stall else 100
            yield worst < max_milliseconds, f"/health: median {median:.0f} ms, worst {worst:.0f} ms"


def _build_body(traffic, size):
    texts = [traffic.draw_text(min(size, 2000) // 2)]
    capacity_limit = size - len(orjson.dumps({"texts": texts}))
    while (
        capacity_limit := capacity_limit - len(orjson.dumps(text := traffic.draw_text(1000))) - 1
    ) > 0:
        texts.append(text)
    return orjson.dumps({"texts": texts})


async def _measure_capacity(port, bodies):
    async def send(pending):
        client = Client(port)
        for body in pending:
            assert (await client.post("/v1/encode", body))[0] == 200
        client.close()

    await send(bodies)
    started, pending = time.monotonic(), iter(bodies * 10)
    await asyncio.gather(*(send(pending) for _ in range(4)))
    return 10 * len(bodies) / (time.monotonic() - started)


async def _send_at_rate(port, bodies, rate, stall_seconds=0):
    """Requests start on schedule, whether or not earlier ones have been answered.

    Halfway, the client stops for `stall_seconds`, and then sends all that it missed at once, on
    thousands of new connections. It skips other overdue requests, or it would never catch up.
    """
    statuses, idle_clients, started = Counter(), [], time.monotonic()

    async def send(body):
        client = idle_clients.pop() if idle_clients else Client(port)
        statuses[(await client.post("/v1/encode", body))[0]] += 1
        idle_clients.append(client)

    async with asyncio.TaskGroup() as group:
        stall_index = int(rate * SECONDS / 2)
        for index in range(int(rate * SECONDS)):
            if index == stall_index:
                time.sleep(stall_seconds)
            if (early := started + index / rate - time.monotonic()) > 0:
                await asyncio.sleep(early)
            if early > -OVERDUE_SECONDS or 0 <= index - stall_index < rate * stall_seconds:
                group.create_task(send(bodies[index % len(bodies)]))
    for client in idle_clients:
        client.close()
    return statuses


async def _send_concurrently(port, body, clients):
    statuses, end = Counter(), time.monotonic() + SECONDS

    async def send():
        client = Client(port, ignores_rejection=True)
        while time.monotonic() < end:
            statuses[(await client.post("/v1/encode", body))[0]] += 1
        client.close()

    await asyncio.gather(*(send() for _ in range(clients)))
    return statuses


def watch_health(url, pid, seconds):
    """How long /health takes on a new connection, as a kubelet probes, and the peak memory."""
    delays, peak, end = [], 0, time.monotonic() + seconds
    with httpx.Client(headers={"connection": "close"}, trust_env=False, timeout=30) as client:
        while (started := time.monotonic()) < end:
            assert (response := client.get(f"{url}/health")).status_code == 200, response.text
            delays.append(time.monotonic() - started)
            peak = max(peak, psutil.Process(pid).memory_info().rss)
            time.sleep(0.02)
    return delays, peak
