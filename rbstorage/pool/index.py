"""Digest to plane id, in memory that all the processes share.

The index may forget, and each of its answers is checked against the digest in the shard. So a
fault in it, or a kill half way through a change, costs space and never correctness.

It grows by linear hashing, so that no write files every plane again. The low bits of a plane's
*key*, which is part of its digest, pick its bucket. To double, the buckets are split in order, a
few with each write, by the next bit of the key. That bit is in the *tag* that each entry keeps, so
splitting reads no shard. The kernel searches the buckets and fills them.

The file starts with the number of buckets in use, and the number that it is growing to. A mapping
may reach past the end of the file, but buckets are allocated before they are counted as in use.
"""

import contextlib
from collections.abc import Iterator

import numpy as np

from rbstorage import kernel
from rbstorage.kernel import BUCKET, TAG_SHIFT
from rbstorage.space.footprint import (
    FEWEST_BUCKETS,
    INDEX_HEAD_BYTES,
    buckets_for,
    index_file_bytes,
)
from rbstorage.system import io, mmap

_IN_USE, _WANTED = 0, 1
# At this pace a doubling is over before the buckets are 10% fuller.
_SPLITS_PER_PLANE = 4
_FEWEST_SPLITS = 256


@contextlib.contextmanager
def _unless_no_space() -> Iterator[None]:
    """A small index, or a part of one, shares less and is still right."""
    try:
        yield
    except OSError as error:
        if not io.is_no_space(error):
            raise


class DigestIndex:
    """Callers hold the store's lock."""

    def __init__(self, fd: int) -> None:
        self._fd = fd
        self._head = memoryview(bytearray(INDEX_HEAD_BYTES)).cast("q")
        self._bytes = memoryview(bytearray())
        self._ids = self._tags = np.zeros((0, 0), np.int64)

    def refresh(self) -> None:
        """Map the index again if any process has raised the size that it grows to."""
        with _unless_no_space():
            if not len(self._ids) and io.size_of(self._fd):
                self._map(FEWEST_BUCKETS)
            if len(self._ids) < self._head[_WANTED]:
                self._map(self._head[_WANTED])

    def _map(self, count: int) -> None:
        data = mmap.map_range(self._fd, 0, index_file_bytes(count), writable=True)
        head, body = data[:INDEX_HEAD_BYTES].data.cast("q"), data[INDEX_HEAD_BYTES:]
        buckets = body.view(BUCKET)
        self._head, self._bytes = head, body.data
        self._tags, self._ids = buckets["tags"], buckets["ids"]

    @property
    def buckets(self) -> int:
        """How many are in use, of those that this process has mapped."""
        return min(self._head[_IN_USE], len(self._ids))

    def expect(self, planes: int) -> None:
        """Grow to the size for `planes`, as planes are added. It never shrinks: others map it."""
        with _unless_no_space():
            if not self.buckets:
                self._allocate(FEWEST_BUCKETS)
                self.refresh()
                self._head[_IN_USE] = max(self._head[_IN_USE], FEWEST_BUCKETS)
            self._head[_WANTED] = max(self._head[_WANTED], buckets_for(planes))
        self.refresh()

    def reset(self, planes: int) -> None:
        """Forget everything, and make room for `planes` at once."""
        self.expect(planes)
        self._ids[: self.buckets] = 0
        if count := len(self._ids):
            with _unless_no_space():
                self._allocate(count)
                self._ids[self.buckets :] = 0
                self._head[_IN_USE] = max(self._head[_IN_USE], count)

    def _allocate(self, buckets: int) -> None:
        if io.size_of(self._fd) < index_file_bytes(buckets):
            io.reserve(self._fd, index_file_bytes(buckets))

    def _grow(self, splits: int) -> None:
        stop = min(self.buckets + splits, len(self._ids))
        with _unless_no_space():
            self._allocate(stop)
            while (start := self.buckets) < stop:
                half = 1 << start.bit_length() - 1
                end = min(stop, 2 * half)
                ids, tags = (
                    self._ids[start - half : end - half],
                    self._tags[start - half : end - half],
                )
                moves = tags & (half >> TAG_SHIFT) != 0
                self._ids[start:end], self._tags[start:end] = ids * moves, tags
                self._head[_IN_USE] = end
                ids *= ~moves

    def of_kind(self, kind: int) -> kernel.Buckets:
        """For `kernel.look_up`."""
        return self._bytes, min(self._head[_IN_USE], len(self._ids)), kind

    def add(self, entries: io.Bytes, kind: int, first_id: int) -> None:
        """File the planes of a shard's table `entries`. They pay for any growth that is due."""
        if 0 < self._head[_IN_USE] < len(self._ids):
            planes = len(entries) // kernel.ENTRY.itemsize
            self._grow(max(_SPLITS_PER_PLANE * planes, _FEWEST_SPLITS))
        kernel.file_entries(self.of_kind(kind), entries, first_id)
