"""Replicas and workers come and go under load."""

import asyncio
import os
import shutil
import signal
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager

import orjson
import uvloop

from tests.service.server_process import ServerProcess, wait_until
from tests.soak.client import Client
from tests.support.programs import run_nginx

CONNECTIONS = 8


def check_rolling_restart(_):
    if not shutil.which("nginx"):
        yield False, "this scenario needs nginx on the PATH"
        return
    with ExitStack() as stack:
        replicas = [stack.enter_context(ServerProcess("--drain-seconds=3")) for _ in range(2)]
        port = stack.enter_context(run_nginx([replica.port for replica in replicas]))
        with _generate_load(port) as statuses:
            for round_index in (0, 1, 0, 1):
                wait_until(
                    lambda round_index=round_index: (
                        replicas[1 - round_index].read_metric("model_requests_total") > 100
                    )
                )
                replicas[round_index].__exit__()
                restarted = ServerProcess(
                    "--drain-seconds=3", f"--port={replicas[round_index].port}"
                )
                replicas[round_index] = stack.enter_context(restarted)
            wait_until(lambda: replicas[1].read_metric("model_requests_total") > 100)
    yield set(statuses) == {200}, f"four restarts behind nginx; statuses: {dict(statuses)}"


def check_killed_worker(_):
    with ServerProcess("--workers=2") as server:
        wait_until(lambda: len(server.get_worker_pids()) == 2, 120)
        with _generate_load(server.port) as statuses:
            time.sleep(1)
            os.kill(server.get_worker_pids()[0], signal.SIGKILL)
            killed_at = time.monotonic()
            wait_until(lambda: len(server.get_worker_pids()) == 3, 120)
            seconds = time.monotonic() - killed_at
            time.sleep(1)
        yield server.read_metric("workers") == 2, f"a killed worker was replaced in {seconds:.1f} s"
    lost = statuses.pop(0, 0)
    yield (
        set(statuses) == {200} and lost <= CONNECTIONS,
        f"{lost} requests died with it; others: {dict(statuses)}",
    )


@contextmanager
def _generate_load(port):
    """Small and large requests from a thread, for as long as the block lasts."""
    statuses, running = Counter(), True
    bodies = [orjson.dumps({"texts": "hello " * words}) for words in (5, 5, 5, 500, 50_000)]

    async def send():
        client = Client(port)
        while running:
            for body in bodies:
                statuses[(await client.post("/v1/encode", body))[0]] += 1
                await asyncio.sleep(0.002)
        client.close()

    async def send_all():
        await asyncio.gather(*(send() for _ in range(CONNECTIONS)))

    with ThreadPoolExecutor(1) as thread:
        sending = thread.submit(uvloop.run, send_all())
        try:
            yield statuses
        finally:
            running = False
        sending.result()
