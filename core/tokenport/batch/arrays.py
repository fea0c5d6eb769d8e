"""Copies and fills large contiguous arrays on several threads."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from tokenport.jit import I32, U8
from tokenport.jit.intrinsics import copy_span
from tokenport.jit.parallel import CONTINUE, ParallelKernel, Task, get_partition
from tokenport.runtime.supervision import reserve_memory
from tokenport.runtime.threads import Threads

_MIN_BYTES_PER_THREAD = 1 << 16


def copy_array(source: Any, target: Any, threads: Threads) -> None:
    """Copies the bytes of `source` to the start of `target`."""
    if source.nbytes > target.nbytes:
        raise ValueError(f"source has {source.nbytes} bytes, and target only {target.nbytes}")
    count = threads.get_count(source.nbytes // _MIN_BYTES_PER_THREAD)
    _copy_partition.run(count, count, source, target)


def concatenate_bytes(sources: Sequence[U8], padding_bytes: int, threads: Threads) -> U8:
    """The result ends with `padding_bytes` zeros."""
    reserve_memory(size := sum(map(len, sources)))
    if threads.get_count(size // (len(sources) * _MIN_BYTES_PER_THREAD)) == 1:
        return np.concatenate([*sources, np.zeros(padding_bytes, np.uint8)])
    target: U8 = threads.allocate_array(size + padding_bytes, np.uint8)
    target[size:], position = 0, 0
    for source in sources:
        copy_array(source, target[position:], threads)
        position += len(source)
    return target


def fill_array(target: I32, value: int, threads: Threads) -> None:
    if (count := threads.get_count(target.nbytes // _MIN_BYTES_PER_THREAD)) == 1:
        target.fill(value)
    else:
        _fill_partition.run(count, count, target, value)


@ParallelKernel
def _copy_partition(task: Task, source: U8, target: U8) -> int:
    """Copies the task's range of `source` to the same positions in `target`."""
    begin, end = get_partition(len(source), task)
    copy_span(source[begin:end], target[begin:end])
    return CONTINUE


@ParallelKernel
def _fill_partition(task: Task, target: I32, value: int) -> int:
    begin, end = get_partition(len(target), task)
    for index in range(begin, end):
        target[index] = value
    return CONTINUE
