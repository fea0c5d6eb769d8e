"""The pool of page-locked memory, tested with pageable memory."""

import weakref

import numpy as np
import pytest

from tokenport.engines.gpu.device import HostPool

KB = 1024


class Block(bytearray):
    __hash__, __eq__ = object.__hash__, object.__eq__


@pytest.fixture
def blocks():
    return weakref.WeakSet()


@pytest.fixture
def pool(blocks):
    def allocate(size):
        blocks.add(block := Block(size))
        return block

    return HostPool(allocate, max_idle_bytes=400 * KB)


def test_block_is_reused_only_after_its_last_view_is_freed(pool, blocks):
    view = pool.allocate(25 * KB, np.int32).reshape(KB, 25)[3]
    assert not np.shares_memory(pool.allocate(100 * KB), view)
    del view
    results = [pool.allocate(size) for size in (57 * KB, 112 * KB)]
    assert not np.shares_memory(*results)
    assert sorted(map(len, blocks)) == [112 * KB] * 2


def test_idle_memory_is_bounded_for_mixed_sizes(pool, blocks):
    results = [pool.allocate(size * KB) for size in range(1, 2000, 97)]
    del results
    assert 0 < sum(map(len, blocks)) <= 400 * KB


def test_discarded_block_is_never_reused(pool, blocks):
    array = pool.allocate(100 * KB)
    assert pool.find_block(array[10:])[1] == 10
    pool.discard_block(array[10:])
    del array
    assert not blocks
