"""Runs the jobs that cost too much for the event loop, so that slow jobs delay only each other.

A job takes a slot in the pool for its estimated cost. If it outlasts that pool's lease, it is a
slow job: the slot goes to the next job, and it shares time slices with the other slow ones.
"""

import asyncio
import math
import os
import sys
import threading
from collections.abc import Awaitable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from time import monotonic, sleep, thread_time
from typing import Any, Protocol

from tokenport import LimitError
from tokenport_service.errors import ClientDisconnectedError, OverloadedError
from tokenport_service.scheduling.admission import Admission, Reservation
from tokenport_service.settings import MIB

# Each pool's name, the maximum cost of its jobs, and their lease in seconds.
POOLS = ("short", 2 * MIB, 0.1), ("medium", 16 * MIB, 0.25), ("long", math.inf, 2)
# A second job uses the time in which the first holds the GIL. A job that waits for a GPU uses no
# CPU, so a GPU needs more jobs to be busy.
CPU_SLOT_COUNT, GPU_SLOT_COUNT = 2, 8
MAX_SLOW_JOBS, TIME_SLICE_SECONDS = 64, 0.05
# An allocation of this size may be for Python objects, whose creation holds the GIL for long.
YIELD_THRESHOLD_BYTES, YIELD_SECONDS = 16 * MIB, 0.003
# While the event loop is backlogged, all threads together get 1/THROTTLE_FACTOR of the time.
# The other two constants bound the CPU time that one sleep compensates for.
THROTTLE_FACTOR, MIN_CHARGE_SECONDS, MAX_CHARGE_SECONDS = 5, 0.001, 0.01


class StagedWork[T](Protocol):
    reservation: Reservation
    next_stage_cost: float

    def advance(self, max_cost: float) -> T | None:
        """Runs stages until the result is ready, or returns None at one that exceeds `max_cost`."""


class _ThreadClock(threading.local):
    checkpoint_seconds = throttle_seconds = 0.0  # The thread's CPU time at the last of each.


class Pools:
    def __init__(self, admission: Admission, max_cpu_seconds: float, has_gpu: bool) -> None:
        self._admission, self._max_cpu_seconds = admission, max_cpu_seconds
        slot_count = GPU_SLOT_COUNT if has_gpu else CPU_SLOT_COUNT
        self._pools = []
        for name, max_cost, lease_seconds in POOLS:
            slots = asyncio.Semaphore(slot_count if max_cost < math.inf else CPU_SLOT_COUNT)
            executor = ThreadPoolExecutor(slot_count + MAX_SLOW_JOBS, name, _lower_thread_priority)
            self._pools.append((max_cost, lease_seconds, slots, executor))
        self._slow_jobs: tuple[Reservation, ...] = ()
        self._yield_lock, self._clock, self._throttled_until = threading.Lock(), _ThreadClock(), 0.0

    async def run_stages[T](self, work: StagedWork[T], disconnection: Awaitable[object]) -> T:
        """Cancels `work` at `disconnection`, but awaits it, since its memory must stay reserved."""
        watcher, cancel = asyncio.ensure_future(disconnection), work.reservation.cancel
        watcher.add_done_callback(lambda _: cancel(ClientDisconnectedError, "client disconnected"))
        try:
            while (result := await self._run_in_pool(work)) is None:
                pass
            return result
        finally:
            watcher.cancel()

    async def _run_in_pool[T](self, work: StagedWork[T]) -> T | None:
        loop, reservation, cost = asyncio.get_running_loop(), work.reservation, work.next_stage_cost
        max_cost, lease_seconds, slots, executor = next(p for p in self._pools if cost <= p[0])
        lease: asyncio.TimerHandle

        def expire_lease() -> None:
            nonlocal lease
            is_throttled = monotonic() < self._admission.backlog_end_time + lease_seconds
            if is_throttled and reservation.cpu_seconds < lease_seconds:
                # The job is not slow. More threads would only take the GIL from the event loop.
                lease = loop.call_later(lease_seconds, expire_lease)
                return
            slots.release()
            reservation.may_wait = True
            self._slow_jobs += (reservation,)
            if len(self._slow_jobs) > MAX_SLOW_JOBS:
                reservation.cancel(OverloadedError, f"{MAX_SLOW_JOBS} slow jobs are running; retry")

        def run_on_thread() -> T | None:
            self._clock.checkpoint_seconds = thread_time()
            reservation.supervise_call(0)  # The client may have disconnected during the wait.
            return reservation.context.run(self._admission.group.run_job, work.advance, max_cost)

        await slots.acquire()
        reservation.may_wait = max_cost > POOLS[0][1]
        reservation.on_checkpoint = partial(self._run_checkpoint, reservation, loop)
        lease = loop.call_later(lease_seconds, expire_lease)
        try:
            return await loop.run_in_executor(executor, run_on_thread)
        finally:
            lease.cancel()
            if reservation not in self._slow_jobs:
                slots.release()
            self._slow_jobs = tuple(each for each in self._slow_jobs if each is not reservation)
            reservation.may_wait, reservation.on_checkpoint = False, None

    def _run_checkpoint(self, reservation: Reservation, loop: Any, byte_delta: int) -> None:
        """Enforces the CPU time limit, time slices and throttling on the calling job's thread."""
        clock, cpu_seconds = self._clock, thread_time()
        reservation.cpu_seconds += cpu_seconds - clock.checkpoint_seconds
        clock.checkpoint_seconds = cpu_seconds
        if reservation.cpu_seconds > self._max_cpu_seconds:
            reason = f"the request took over {self._max_cpu_seconds:g} s of processor time"
            reservation.cancel(LimitError, f"{reason} (--max-cpu-seconds); send less input")
        while not (reservation.cancellation or self._has_time_slice(reservation)):
            sleep(TIME_SLICE_SECONDS - monotonic() % TIME_SLICE_SECONDS)
        if byte_delta >= YIELD_THRESHOLD_BYTES:
            # A health probe takes the GIL many times, and must not wait for a long hold each time.
            with self._yield_lock:
                has_loop_run = threading.Event()
                loop.call_soon_threadsafe(loop.call_later, YIELD_SECONDS, has_loop_run.set)
                has_loop_run.wait(1)
        run_seconds, now = cpu_seconds - clock.throttle_seconds, monotonic()
        if run_seconds > MIN_CHARGE_SECONDS and now < self._admission.backlog_end_time:
            clock.throttle_seconds = cpu_seconds
            charge_seconds = THROTTLE_FACTOR * min(run_seconds, MAX_CHARGE_SECONDS)
            self._throttled_until = end_time = max(self._throttled_until, now) + charge_seconds
            sleep(end_time - now)

    def _has_time_slice(self, reservation: Reservation) -> bool:
        """Round robin by the clock, so a job that is blocked or in a long kernel stops no other."""
        if reservation not in (slow_jobs := self._slow_jobs):
            return True
        slice_index = int(monotonic() / TIME_SLICE_SECONDS)
        return (slice_index - slow_jobs.index(reservation)) % len(slow_jobs) < CPU_SLOT_COUNT


def _lower_thread_priority() -> None:
    """With more threads than cores, equal priority would starve an overloaded event loop."""
    if sys.platform == "linux":  # Elsewhere, niceness applies to the whole process.
        os.nice(10)
