"""The digest index grows a little with each write, and forgets nothing by growing."""

import errno
import os

import numpy as np
import pytest

from rbstorage import kernel
from rbstorage.pool.index import DigestIndex
from rbstorage.space.footprint import index_bytes
from rbstorage.system import io
from tests.injection import FailsFromThenOn, inject

PLANES = 96_000
TABLE = np.zeros(PLANES, kernel.ENTRY)
TABLE["digest"] = np.random.default_rng(0).integers(0, 2**64, (PLANES, 2), np.uint64)


@pytest.fixture
def fd():
    fd = io.memory_file("test")
    yield fd
    os.close(fd)


def add(index, start, stop):
    kernel.file_entries(index.for_kernel(0), 1, TABLE[start:stop].tobytes(), start + 1)


def found(index, count, kind=1):
    shards = kernel.shard_table([kernel.StoredPlanes(1, PLANES, b"", TABLE.view(np.uint8), False)])
    digests = TABLE["digest"][:count].tobytes()
    ids = kernel.look_up(index.for_kernel(0), kind, shards, 0, PLANES + 1, digests)
    return np.count_nonzero(ids == np.arange(1, count + 1))


@pytest.mark.parametrize("batch", [400, 1000])
def test_two_writers_grow_it_in_small_steps_within_the_planned_size(fd, batch):
    indexes, sizes = [DigestIndex(fd), DigestIndex(fd)], []
    for turn, stop in enumerate(range(batch, PLANES + 1, batch)):
        writer, other = indexes[turn % 2], indexes[1 - turn % 2]
        writer.expect(stop)
        add(writer, stop - batch, stop)
        sizes.append(writer.buckets)
        assert io.size_of(fd) <= index_bytes(stop)
        assert found(other, stop) >= 0.99 * stop
    assert sizes[-1] == 4096 and np.diff(sizes).max() < batch + 64
    assert found(other, PLANES, kind=0) == 0


def test_splitting_loses_no_plane(fd):
    index = DigestIndex(fd)
    index.expect(300)
    add(index, 0, 300)
    index.expect(PLANES)
    for stop in range(301, 370):
        add(index, stop - 1, stop)
        assert found(index, stop) == stop
    assert io.size_of(fd) == index_bytes(PLANES)


def test_without_memory_it_stays_small_and_grows_later(fd, monkeypatch):
    index = DigestIndex(fd)
    index.expect(PLANES)
    with monkeypatch.context() as patch:
        inject(patch, FailsFromThenOn(1, errno.ENOSPC, ["pwritev"]))
        add(index, 0, 100)
    assert (index.buckets, found(index, 100)) == (256, 100)
    add(index, 100, 200)
    assert index.buckets > 256 and found(index, 200) == 200


@pytest.mark.parametrize("first_serial", [1, 2**16 - 1, 2**39 - 4])
def test_it_finds_only_what_a_shard_confirms(first_serial, fd):
    (index := DigestIndex(fd)).expect(3000)
    table, serials = TABLE[:3000].copy(), first_serial + np.arange(3)
    ids, given = (serials[:, None] << 24) + np.arange(1000), index.for_kernel(serials[-1].item())
    parts = list(zip(ids[:, 0].tolist(), np.split(table.view(np.uint8), 3), strict=True))
    for first_id, part in parts:
        kernel.file_entries(given, 5, part, first_id)
    digests, leaving_id, end_id = table["digest"].tobytes(), ids[1, 0], ids[2, 900]
    table["digest"][2500:2600, 1] += 1
    shards = kernel.shard_table(
        [kernel.StoredPlanes(first, 1000, b"", t, False) for first, t in parts]
    )
    ids[1], ids[2, 500:600], ids[2, 900:] = 0, 0, 0
    assert np.array_equal(
        kernel.look_up(given, 5, shards, leaving_id, end_id, digests), ids.ravel()
    )
