"""Runs a kernel's tasks on the process's pool of native threads, which never take the GIL.

The caller reserves idle workers, assigns them its job, and takes tasks from the same counter as
they do. It then revokes the job from workers that have not started, and waits for the others.
"""

import ctypes
import os
from collections.abc import Callable
from typing import Any, Concatenate, NamedTuple

import numpy as np
from numba import types

from tokenport.jit import I64, U8, Kernel, inline_function, kernel, native
from tokenport.jit.decorators import get_parameter_types
from tokenport.jit.intrinsics import atomic_add, call_kernel, load_atomic, store_atomic, view_memory
from tokenport.jit.spans import to_numba_type
from tokenport.runtime.cgroups import available_cores

CONTINUE, STOP = 0, 1  # A task's result. After STOP, no further task starts.

# Byte offsets in a worker's slot. There is a lock to sleep on for each of the first two states.
_STATE, _JOB, _THREAD_INDEX, _LOCKS, _SLOT_BYTES = 0, 8, 16, 24, 128
_IDLE, _RUNNING, _ASSIGNED, _SLEEPING = 0, 1, 2, 4
# About 0.2 ms, which covers the Python code between two jobs, and between two calls in a loop.
_SPIN_COUNT = 512
_NEXT_TASK, _STOPPED, _RAISED = range(3)

_CORE_COUNT = available_cores()
_slots = np.zeros(_SLOT_BYTES * max(os.cpu_count() or 1, 64), np.uint8)
# Workers read their slots during interpreter shutdown too, so the array must never be freed.
ctypes.pythonapi.Py_IncRef(ctypes.py_object(_slots))
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=lambda: _slots.fill(0))


class Task(NamedTuple):
    task_index: int
    task_count: int
    thread_index: int  # The caller is thread 0.


class _Job(NamedTuple):
    trampoline: int
    closure_address: int
    task_count: int
    counters: I64


@inline_function
def get_partition(length: int, task: Task) -> tuple[int, int]:
    """The begin and end of the task's range, if all tasks divide `length` elements equally."""
    index, count, _ = task
    return length * index // count, length * (index + 1) // count


@inline_function
def _wait_while(slot: U8, state: int) -> None:
    """Blocks while the slot is in `state`: spins briefly, and then sleeps.

    An idle worker yields its core to any runnable thread. A caller does not, because it would get
    the core back only after that thread's time slice.
    """
    for _ in range(_SPIN_COUNT):
        if load_atomic(slot, _STATE) != state:
            break
        if state == _IDLE:
            native.yield_core()
        else:
            for _pause in range(8):
                native.pause_core()
    if native.compare_exchange(slot, _STATE, state, state | _SLEEPING):
        native.acquire_lock(load_atomic(slot, _LOCKS + 8 * state), 1)


@inline_function
def _change_state(slot: U8, state: int, next_state: int) -> None:
    """Sets `next_state`, and wakes the thread that waits for `state` to end, if it sleeps."""
    if not native.compare_exchange(slot, _STATE, state, next_state):
        native.compare_exchange(slot, _STATE, state | _SLEEPING, next_state)
        native.release_lock(load_atomic(slot, _LOCKS + 8 * state))


@inline_function
def _run_tasks(job_address: int, thread_index: int) -> None:
    """Runs tasks from the job's atomic counter until none remains or one stops the job."""
    trampoline, closure, task_count, counters = native.load_struct(job_address, _Job)
    while not load_atomic(counters, _STOPPED):
        task_index = atomic_add(counters, _NEXT_TASK, 1)
        if task_index >= task_count:
            break
        task = Task(task_index, task_count, thread_index)
        status = native.try_call_kernel(trampoline, (closure, task))
        if status != CONTINUE:
            store_atomic(counters, _STOPPED, 1)
            atomic_add(counters, _RAISED, status == native.RAISED)


@kernel
def _run_worker(slot_address: int) -> None:
    """A worker thread's main loop: runs each job that is assigned to its slot."""
    slot = view_memory(slot_address, _SLOT_BYTES)
    while True:
        _wait_while(slot, _IDLE)
        if native.compare_exchange(slot, _STATE, _ASSIGNED, _RUNNING):
            _run_tasks(load_atomic(slot, _JOB), load_atomic(slot, _THREAD_INDEX))
            _change_state(slot, _RUNNING, _IDLE)


_run_worker._dispatcher.targetoptions["no_cfunc_wrapper"] = False  # A thread needs C's ABI.


@kernel
def _run_job(
    job_address: int, thread_count: int, slot_count: int, slots_address: int, worker_entry: int
) -> int:
    """Runs the job on this thread and idle workers, and returns when all have left it.

    A worker is reserved by writing `job_address` to its slot, and started on first use.
    """
    slot_addresses = range(slots_address, slots_address + _SLOT_BYTES * slot_count, _SLOT_BYTES)
    thread_index = 1
    for slot_address in slot_addresses:
        slot = view_memory(slot_address, _SLOT_BYTES)
        if thread_index < thread_count and native.compare_exchange(slot, _JOB, 0, job_address):
            if not load_atomic(slot, _LOCKS):
                for state in (_IDLE, _RUNNING):
                    lock = native.allocate_lock()
                    store_atomic(slot, _LOCKS + 8 * state, lock)
                    native.acquire_lock(lock, 1)
                native.start_thread(worker_entry, slot_address)  # A failure only loses a worker.
            store_atomic(slot, _THREAD_INDEX, thread_index)
            _change_state(slot, _IDLE, _ASSIGNED)
            thread_index += 1
    _run_tasks(job_address, 0)
    for slot_address in slot_addresses:
        slot = view_memory(slot_address, _SLOT_BYTES)
        if load_atomic(slot, _JOB) == job_address:
            if not native.compare_exchange(slot, _STATE, _ASSIGNED, _IDLE):
                _wait_while(slot, _RUNNING)
            native.compare_exchange(slot, _JOB, job_address, 0)
    return 0


def _launch_job(
    arguments: Any,
    addresses: Any,
    counters: I64,
    task_count: int,
    thread_count: int,
    slot_count: int,
) -> int:
    """Builds a job on this thread's stack, runs it, and returns how many tasks ran."""
    task_kernel, job_kernel, slots_address, worker_entry = addresses
    closure = task_kernel, arguments
    trampoline = native.compile_trampoline(closure, Task(0, 0, 0))
    job = native.store_struct(_Job(trampoline, native.store_struct(closure), task_count, counters))
    call_kernel(job_kernel, (job, thread_count, slot_count, slots_address, worker_entry))
    if counters[_RAISED]:
        raise IndexError("access outside a span in a parallel kernel")
    return int(min(counters[_NEXT_TASK], task_count))


def _erase_names(value_type: Any) -> Any:
    """The same layout in plain tuples, so that a cached launcher refers to no other module."""
    if isinstance(value_type, types.BaseTuple):
        return types.BaseTuple.from_types(list(map(_erase_names, value_type)))
    return value_type


class ParallelKernel[**P]:
    """Decorates `function(task: Task, *arguments) -> CONTINUE or STOP`."""

    def __init__(self, function: Callable[Concatenate[Task, P], int]) -> None:
        self._task = Kernel(function, vectorize_loops=True)
        arguments_type = _erase_names(types.Tuple(get_parameter_types(function)[1:]))
        other_types = types.UniTuple(types.int64, 4), *map(to_numba_type, (I64, int, int, int))
        self._launcher = Kernel(_launch_job, (arguments_type, *other_types))
        self._launcher.module, self._launcher.name = self._task.module, f"{self._task.name}.launch"
        self._addresses: tuple[int, ...] = ()

    def run(self, task_count: int, thread_count: int, *arguments: P.args, **_: P.kwargs) -> int:
        """Starts tasks in index order, and returns how many ran."""
        if not self._addresses:
            _run_worker.compile()
            (worker,) = _run_worker._dispatcher.overloads.values()
            entry = worker.library.get_pointer_to_function(worker.fndesc.llvm_cfunc_wrapper_name)
            kernel_addresses = self._task.get_address(), _run_job.get_address()
            self._addresses = *kernel_addresses, _slots.ctypes.data, entry
        # Concurrent calls share the workers, so that the pool does not outgrow the cores.
        slot_count = min(max(thread_count, _CORE_COUNT) - 1, len(_slots) // _SLOT_BYTES)
        counters, thread_count = np.zeros(_RAISED + 1, np.int64), min(thread_count, task_count)
        counts = task_count, thread_count, slot_count
        return self._launcher.run(arguments, self._addresses, counters, *counts)
