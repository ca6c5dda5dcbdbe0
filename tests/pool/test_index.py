"""The digest index grows a little with each write, and forgets nothing by growing."""

import errno
import os

import numpy as np
import pytest

from rbstorage import kernel
from rbstorage.pool.index import DigestIndex
from rbstorage.space.footprint import index_bytes
from rbstorage.system import io

PLANES = 12_000
TABLE = np.zeros(PLANES, kernel.ENTRY)
TABLE["digest"] = np.random.default_rng(0).integers(0, 2**64, (PLANES, 2), np.uint64)


@pytest.fixture
def fd():
    fd = io.memory_file("test")
    yield fd
    os.close(fd)


def add(index, start, stop):
    index.add(TABLE[start:stop].tobytes(), 1, start + 1)


def found(index, count, kind=1):
    shards = kernel.shard_table([kernel.Source(1, PLANES, b"", TABLE.view(np.uint8), False)])
    digests = TABLE["digest"][:count].tobytes()
    ids = kernel.look_up(index.of_kind(kind), shards, 0, PLANES + 1, digests)[0][:count]
    return np.count_nonzero(ids == np.arange(1, count + 1))


@pytest.mark.parametrize("batch", [20, 100])
def test_two_writers_grow_it_in_small_steps_within_the_planned_size(fd, batch):
    indexes, sizes = [DigestIndex(fd), DigestIndex(fd)], []
    for turn, stop in enumerate(range(batch, PLANES + 1, batch)):
        writer, other = indexes[turn % 2], indexes[1 - turn % 2]
        writer.expect(stop)
        other.refresh()
        add(writer, stop - batch, stop)
        sizes.append(writer.buckets)
        assert io.size_of(fd) <= index_bytes(stop)
        assert found(other, stop) >= 0.99 * stop
    assert sizes[-1] == 4096 and np.diff(sizes).max() <= max(4 * batch, 256)
    assert found(other, PLANES, kind=0) == 0


def test_splitting_loses_no_plane(fd):
    index = DigestIndex(fd)
    index.expect(300)
    add(index, 0, 300)
    index.expect(PLANES)
    for stop in range(301, 320):
        add(index, stop - 1, stop)
        assert found(index, stop) == stop
    assert io.size_of(fd) == index_bytes(PLANES)


def test_without_memory_it_stays_small_and_grows_later(fd, monkeypatch):
    def refuse(*arguments):
        raise OSError(errno.ENOSPC, "No space left on device")

    index = DigestIndex(fd)
    index.expect(PLANES)
    with monkeypatch.context() as patch:
        patch.setattr(io, "allocate", refuse)
        add(index, 0, 100)
    assert (index.buckets, found(index, 100)) == (256, 100)
    add(index, 100, 200)
    assert index.buckets > 256 and found(index, 200) == 200
