"""The native thread pool, the thread count of a call, and reused arrays."""

import contextvars
import os
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np
import pytest

from tokenport import thread_limit
from tokenport.batch.arrays import copy_array, fill_array
from tokenport.jit import I64, native
from tokenport.jit.intrinsics import atomic_add, load_atomic
from tokenport.jit.parallel import CONTINUE, STOP, ParallelKernel, Task
from tokenport.runtime import heap
from tokenport.runtime.heap import trim_heap
from tokenport.runtime.threads import Threads

pytestmark = pytest.mark.usefixtures("many_cores")


class Tasks(NamedTuple):
    run_counts: I64
    thread_indexes: I64
    barrier: I64
    """Each task decrements its only element, and then waits until that is at most 0."""
    last_task: int


@ParallelKernel
def record_task(task: Task, tasks: Tasks) -> int:
    task_index, _, thread_index = task
    run_counts, thread_indexes, barrier, last_task = tasks
    atomic_add(run_counts, task_index, 1)
    thread_indexes[task_index] = thread_index
    atomic_add(barrier, 0, -1)
    for _ in range(20_000_000):
        if load_atomic(barrier, 0) <= 0:
            break
        native.yield_core()
    return STOP if task_index == last_task else CONTINUE


@ParallelKernel
def raise_in_worker(task: Task, started_count: I64) -> int:
    atomic_add(started_count, 0, 1)
    if task.thread_index:
        raise IndexError
    for _ in range(20_000_000):
        if load_atomic(started_count, 0) > 1:
            break
        native.yield_core()
    return CONTINUE


def make_tasks(task_count, barrier_count=0, last_task=-1):
    return Tasks(*np.zeros((2, task_count), np.int64), np.array([barrier_count]), last_task)


def wait_until(condition):
    deadline = time.monotonic() + 20
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.001)


def test_all_threads_run_at_once_also_after_they_have_slept():
    for _ in range(3):
        tasks = make_tasks(8, barrier_count=8)
        assert record_task.run(8, 8, tasks) == 8
        assert sorted(tasks.thread_indexes) == list(range(8))
        time.sleep(0.02)


def test_concurrent_jobs_run_each_task_once():
    def run_jobs(thread_count):
        for task_count in range(400):
            tasks = make_tasks(task_count)
            assert record_task.run(task_count, thread_count, tasks) == task_count
            assert (tasks.run_counts == 1).all()
            assert (tasks.thread_indexes < thread_count).all()

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(run_jobs, [1, 2, 5, 16]))


def test_stopped_job_has_run_exactly_the_tasks_that_it_reports():
    tasks = make_tasks(1_000_000, last_task=10)
    count = record_task.run(1_000_000, 1, tasks)
    assert count == 11
    tasks = make_tasks(1_000_000, last_task=1000)
    count = record_task.run(1_000_000, 4, tasks)
    assert (tasks.run_counts == (np.arange(1_000_000) < count)).all() and count > 1000


def test_job_completes_while_another_occupies_all_workers():
    count = max(os.cpu_count(), 4)
    blocked = make_tasks(count, barrier_count=count + 1)
    thread = threading.Thread(target=record_task.run, args=(count, count, blocked))
    thread.start()
    wait_until(lambda: blocked.barrier[0] == 1)
    tasks = make_tasks(100)
    record_task.run(100, 4, tasks)
    blocked.barrier[0] = 0
    thread.join()
    assert tasks.run_counts.all() and not tasks.thread_indexes.any()


def test_exception_in_a_worker_reaches_the_caller_and_loses_no_worker():
    with pytest.raises(IndexError):
        raise_in_worker.run(8, 8, np.zeros(1, np.int64))
    record_task.run(8, 8, tasks := make_tasks(8, barrier_count=8))
    assert sorted(tasks.thread_indexes) == list(range(8))


def test_idle_workers_use_no_cpu():
    record_task.run(8, 8, make_tasks(8, barrier_count=8))

    def is_process_idle():
        start = time.process_time()
        time.sleep(0.1)
        return time.process_time() - start < 0.02

    wait_until(is_process_idle)


def test_thread_count_follows_the_work_the_limit_and_the_affinity():
    assert [Threads(8).get_count(count) for count in (0, 3, 99)] == [1, 3, 8]
    assert Threads(64).get_count(99) == 16
    context = contextvars.copy_context()
    context.run(thread_limit.set, 2)
    assert [context.run(Threads(count).get_count, 99) for count in (1, 8)] == [1, 2]


def test_map_items_raises_the_first_exception_even_if_it_is_raised_last():
    second_has_failed = threading.Event()

    def raise_error(index):
        if index == 0:
            assert second_has_failed.wait(10)
        second_has_failed.set()
        raise KeyError(index)

    with pytest.raises(KeyError, match="0"):
        Threads(2).map_items(raise_error, range(100))


@pytest.mark.parametrize("length", [0, 5, 300_007])
def test_fill_and_copy_write_exactly_their_target(length):
    filled, copied = np.zeros((2, length + 2), np.int32)
    fill_array(filled[1:-1], -7, Threads(5))
    copy_array(filled[1:-1], copied[1:], Threads(5))
    assert filled.tolist() == copied.tolist() == [0, *[-7] * length, 0]
    with pytest.raises(ValueError, match="target only"):
        copy_array(filled, copied[1:], Threads(5))


def test_memory_is_reused_only_after_its_last_view_is_dropped():
    trim_heap()
    array = heap.allocate_reusable_array((1000, 300), np.int32)
    address, view = array.ctypes.data, array[5:].view(np.uint8)[2]
    del array
    other = heap.allocate_reusable_array(300_000, np.int32)
    assert not np.shares_memory(other, view)
    del view
    assert heap.allocate_reusable_array(290_000, np.int32).ctypes.data == address


def test_unused_memory_is_freed_after_the_retention_time(monkeypatch):
    monkeypatch.setattr(heap, "_RETENTION_SECONDS", 0.05)
    monkeypatch.setattr(heap, "_timer_lock", threading.Lock())
    block = weakref.ref(heap.allocate_reusable_array(300_000, np.int32).base.obj)
    wait_until(lambda: block() is None)


def test_block_that_is_added_as_the_timer_expires_is_freed(monkeypatch):
    blocks = []

    class LateAllocationDict(dict):
        def clear(self):
            super().clear()
            if not blocks:
                blocks.append(weakref.ref(heap.allocate_reusable_array(300_000, np.int32).base.obj))

    monkeypatch.setattr(heap, "_RETENTION_SECONDS", 0.05)
    monkeypatch.setattr(heap, "_timer_lock", threading.Lock())
    monkeypatch.setattr(heap, "_blocks", LateAllocationDict())
    heap.allocate_reusable_array(300_000, np.int32)
    wait_until(lambda: blocks and blocks[0]() is None)
