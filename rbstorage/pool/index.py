"""Digest to plane id, in memory that all the processes share.

The index may forget, and each of its answers is checked against the digest in the shard. So a
fault in it, or a kill half way through a change, costs space and never correctness.

It grows by linear hashing, so that no write files every plane again. The low bits of a plane's
*key*, which is part of its digest, pick its bucket. To double, the buckets are split in order, a
few with each write, by the next bit of the key. That bit is in the *tag* that each entry keeps, so
splitting reads no shard.

The file starts with the number of buckets in use, and the number that it is growing to. A mapping
may reach past the end of the file, but buckets are allocated before they are counted as in use.
"""

import contextlib
import struct
from collections.abc import Iterator

import numpy as np

from rbstorage.kernel import digest_pairs
from rbstorage.system import io, mmap

_WAYS = 8
_BUCKET = np.dtype([("ids", "<i8", _WAYS), ("tags", "<u4", _WAYS)])
_IDS, _TAGS = struct.Struct(f"<{_WAYS}q"), struct.Struct(f"<{_WAYS}I")
_KEY = struct.Struct("<Q8x")
_HEAD_BYTES = 64
_IN_USE, _WANTED = 0, 1
# For so few planes, Python's own integers are quicker than numpy.
FEW_PLANES = 24
# A tag is the 32 bits of a key above those that even the smallest index uses.
_TAG_SHIFT, _TAG_MASK = 8, 2**32 - 1
_FEWEST_BUCKETS = 1 << _TAG_SHIFT
# Fuller than this, buckets start to drop planes that are still live.
_MOST_PLANES_PER_BUCKET = 3
# At this pace a doubling is over before the buckets are 10% fuller.
_SPLITS_PER_PLANE = 4
_FEWEST_SPLITS = 256


def _buckets_for(planes: int) -> int:
    buckets = _FEWEST_BUCKETS
    while buckets * _MOST_PLANES_PER_BUCKET < planes:
        buckets *= 2
    return buckets


def index_bytes(planes: int) -> int:
    """The RAM that an index of so many planes takes."""
    return _file_bytes(_buckets_for(planes))


def _file_bytes(buckets: int) -> int:
    return _HEAD_BYTES + buckets * _BUCKET.itemsize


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
        self._head = memoryview(bytearray(_HEAD_BYTES)).cast("q")
        self._ids = self._tags = np.zeros((0, _WAYS), np.int64)

    def refresh(self) -> None:
        """Map the index again if any process has raised the size that it grows to."""
        with _unless_no_space():
            if not len(self._ids) and io.size_of(self._fd):
                self._map(_FEWEST_BUCKETS)
            if len(self._ids) < self._head[_WANTED]:
                self._map(self._head[_WANTED])

    def _map(self, count: int) -> None:
        data = mmap.map_range(self._fd, 0, _file_bytes(count), writable=True)
        head, body = data[:_HEAD_BYTES].data.cast("q"), data[_HEAD_BYTES:]
        buckets = body.view(_BUCKET)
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
                self._allocate(_FEWEST_BUCKETS)
                self.refresh()
                self._head[_IN_USE] = max(self._head[_IN_USE], _FEWEST_BUCKETS)
            self._head[_WANTED] = max(self._head[_WANTED], _buckets_for(planes))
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
        if io.size_of(self._fd) < _file_bytes(buckets):
            io.reserve(self._fd, _file_bytes(buckets))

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
                moves = tags & (half >> _TAG_SHIFT) != 0
                self._ids[start:end], self._tags[start:end] = ids * moves, tags
                self._head[_IN_USE] = end
                ids *= ~moves

    def _place(self, pairs: np.ndarray, kind: int) -> tuple[np.ndarray, np.ndarray]:
        # Planes of two kinds can have the same bytes.
        keys, count = pairs.view("<i8")[:, 0] ^ kind, self.buckets
        half = 1 << count.bit_length() - 1
        buckets = keys & half - 1
        if count > half:
            buckets += (keys & half) * (buckets < count - half)
        return buckets, (keys >> _TAG_SHIFT).astype(np.uint32)

    def _place_one(self, digest: bytes, kind: int, count: int) -> tuple[int, int]:
        """The offset of a plane's bucket among `count`, and its tag."""
        key, half = _KEY.unpack(digest)[0] ^ kind, 1 << count.bit_length() - 1
        bucket = key & 2 * half - 1
        if bucket >= count:
            bucket -= half
        return bucket * _BUCKET.itemsize, key >> _TAG_SHIFT & _TAG_MASK

    def candidates(self, pairs: np.ndarray, kind: int) -> np.ndarray:
        """The newest id filed under each digest, or 0."""
        if not self.buckets:
            return np.zeros(len(pairs), np.int64)
        buckets, tags = self._place(pairs, kind)
        return (self._ids[buckets] * (self._tags[buckets] == tags[:, None])).max(axis=1)

    def candidate(self, digest: bytes, kind: int) -> int:
        """`candidates`, for one plane."""
        if not (count := self.buckets):
            return 0
        offset, tag = self._place_one(digest, kind, count)
        tags = _TAGS.unpack_from(self._bytes, offset + _IDS.size)
        if tag not in tags:
            return 0
        ids = _IDS.unpack_from(self._bytes, offset)
        if tags.count(tag) == 1:
            return int(ids[tags.index(tag)])
        return int(max(id_ for id_, each in zip(ids, tags, strict=True) if each == tag))

    def add(self, digests: list[bytes], kind: int, ids: range) -> None:
        """`insert`, for planes that were just appended. They pay for any growth that is due."""
        if 0 < self.buckets < len(self._ids):
            self._grow(max(_SPLITS_PER_PLANE * len(ids), _FEWEST_SPLITS))
        count = self.buckets
        if len(ids) > FEW_PLANES or not count:
            self.insert(digest_pairs(digests), kind, np.arange(ids.start, ids.stop))
            return
        for digest, id_ in zip(digests, ids, strict=True):
            offset, tag = self._place_one(digest, kind, count)
            filed = _IDS.unpack_from(self._bytes, offset)
            way = filed.index(min(filed))
            struct.pack_into("<q", self._bytes, offset + 8 * way, id_)
            struct.pack_into("<I", self._bytes, offset + _IDS.size + 4 * way, tag)

    def insert(self, pairs: np.ndarray, kind: int, ids: np.ndarray) -> None:
        """File ids over the oldest of their buckets."""
        if not self.buckets:
            return
        buckets, tags = self._place(pairs, kind)
        for _ in range(_WAYS):
            ways = self._ids[buckets].argmin(axis=1)
            self._ids[buckets, ways], self._tags[buckets, ways] = ids, tags
            # Planes of one batch that chose the same way try again.
            lost = self._ids[buckets, ways] != ids
            if not lost.any():
                return
            buckets, tags, ids = buckets[lost], tags[lost], ids[lost]
