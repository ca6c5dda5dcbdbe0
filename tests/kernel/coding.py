"""Making, encoding and decoding planes, with every version of the kernel."""

from unittest import mock

import numpy as np

from rbstorage import kernel
from rbstorage.kernel import ENTRY, NewPlanes, StoredPlanes, library
from tests import reference

FIRST_ID = 2**24


def with_each(action):
    results, before = [], kernel.selected()
    try:
        for name in kernel.INSTRUCTION_SETS:
            kernel.select(name)
            results.append(action())
    finally:
        kernel.select(before)
    with mock.patch.object(library, "functions", reference):
        return [*results, action()]


def film(rng, shape, count):
    """Planes that change in every way: a few bytes, all a little, a new scene, noise."""
    planes = [np.zeros(shape, np.uint8)]
    for change in rng.choice(5, count, p=[0.7, 0.1, 0.1, 0.05, 0.05]):
        plane = planes[-1].copy()
        if change <= 1:
            places = rng.integers(0, plane.size, 3 if change == 0 else plane.size // 9)
            plane.flat[places] = rng.integers(0, 256, len(places))
        elif change == 2:
            most = 2 ** rng.integers(1, 7)
            plane += rng.integers(-most, most, shape).astype(np.uint8)
        elif change == 3:
            plane[...] = rng.integers(0, 256, shape[1]) + np.arange(shape[0])[:, None]
        else:
            plane[...] = rng.integers(0, 256, shape)
        planes.append(plane)
    return np.stack(planes[1:]).reshape(count, -1)


def coloured(planes):
    """Each plane as a frame of three colours, which differ by a constant."""
    return (planes[:, None] + np.array([0, 90, 170], np.uint8)[:, None]).reshape(
        3 * len(planes), -1
    )


def source_of(data, table):
    return StoredPlanes(FIRST_ID, len(table) // ENTRY.itemsize, data, table, True)


def encoded(planes, row_bytes, bases, pieces=1, colours=1, room=2**30, item_bytes=1):
    """A shard's data and table, encoded in several calls."""
    data, table, digests = b"", b"", kernel.digests_of(planes)
    ids = np.zeros(len(planes), np.int64)
    for part in np.array_split(np.arange(len(planes)), pieces):
        new = NewPlanes(planes, digests, bases, part, ids)
        shape = (planes.shape[1], row_bytes, item_bytes)
        added, entries = kernel.encode(source_of(data, table), shape, colours, new, len(data), room)
        data, table = data + added.tobytes(), table + entries.tobytes()
    count = len(table) // ENTRY.itemsize
    assert ids.tolist() == [*range(FIRST_ID, FIRST_ID + count), *[0] * (len(ids) - count)]
    return data, table


def decoded(source, shape, slots, threads=1, item_bytes=1):
    out = np.empty((len(slots), shape[0] * shape[1]), np.uint8)
    shards, byte_shape = kernel.shard_table([source]), (out.shape[1], shape[1], item_bytes)
    kernel.gather(shards, byte_shape, FIRST_ID + slots, None, [out], 1, threads)
    return out


def heads(data, table):
    """Each plane's form and the distance to its base."""
    return [
        (data[at], int.from_bytes(data[at + 1 : at + 4], "little")) if size >> 30 else ("raw", 0)
        for _, at, size in np.frombuffer(table, ENTRY).tolist()
    ]


def all_alike(results):
    assert results[1:] == results[:-1]
    return results[0]
