"""Digest to plane id, in memory that all the processes share.

The index may forget, and each of its answers is checked against the digest in the shard. So a
fault in it, or a kill half way through a change, costs space and never correctness.
"""

import struct

import numpy as np

from rbstorage.kernel import digest_pairs
from rbstorage.system import io, mmap

_WAYS = 8
_BUCKET = np.dtype([("ids", "<i8", _WAYS), ("tags", "<u4", _WAYS)])
_IDS, _TAGS = struct.Struct(f"<{_WAYS}q"), struct.Struct(f"<{_WAYS}I")
_BUCKET_AND_TAG = struct.Struct("<I4xI4x")
# For so few planes, Python's own integers are quicker than numpy.
FEW_PLANES = 24
_FEWEST_BUCKETS = 256
# Fuller than this, buckets start to drop planes that are still live.
_MOST_PLANES_PER_BUCKET = 3


def _buckets_for(planes: int) -> int:
    buckets = _FEWEST_BUCKETS
    while buckets * _MOST_PLANES_PER_BUCKET < planes:
        buckets *= 2
    return buckets


def index_bytes(planes: int) -> int:
    """The RAM that an index of so many planes takes."""
    return _buckets_for(planes) * _BUCKET.itemsize


class DigestIndex:
    def __init__(self, fd: int) -> None:
        self._fd = fd
        self._ids = self._tags = np.zeros((0, _WAYS), np.int64)

    def refresh(self) -> None:
        """Map the index again if another process has grown it."""
        size = io.size_of(self._fd)
        if size != len(self._ids) * _BUCKET.itemsize:
            try:
                data = mmap.map_range(self._fd, 0, size, writable=True)
            except OSError as error:
                if not io.is_no_space(error):
                    raise
                return  # Going on with a part of it shares less, and is still right.
            self._bytes, buckets = data.data, data.view(_BUCKET)
            self._tags, self._ids = buckets["tags"], buckets["ids"]

    def is_too_small_for(self, planes: int) -> bool:
        return len(self._ids) < _buckets_for(planes)

    def reset(self, planes: int) -> None:
        """Forget everything, and make room for `planes`. It never shrinks: others map it."""
        io.reserve(self._fd, max(index_bytes(planes), io.size_of(self._fd)))
        self.refresh()
        self._ids[...] = 0

    def _place(self, pairs: np.ndarray, kind: int) -> tuple[np.ndarray, np.ndarray]:
        words = pairs.view("<u4")
        # Planes of two kinds can have the same bytes.
        return words[:, 0] & (len(self._ids) - 1), words[:, 2] ^ kind

    def candidates(self, pairs: np.ndarray, kind: int) -> np.ndarray:
        """The newest id filed under each digest, or 0."""
        if not len(self._ids):
            return np.zeros(len(pairs), np.int64)
        buckets, tags = self._place(pairs, kind)
        return (self._ids[buckets] * (self._tags[buckets] == tags[:, None])).max(axis=1)

    def candidate(self, digest: bytes, kind: int) -> int:
        """`candidates`, for one plane."""
        if not len(self._ids):
            return 0
        bucket, tag = _BUCKET_AND_TAG.unpack(digest)
        offset, tag = (bucket & len(self._ids) - 1) * _BUCKET.itemsize, tag ^ kind
        tags = _TAGS.unpack_from(self._bytes, offset + _IDS.size)
        if tag not in tags:
            return 0
        ids = _IDS.unpack_from(self._bytes, offset)
        if tags.count(tag) == 1:
            return int(ids[tags.index(tag)])
        return int(max(id_ for id_, each in zip(ids, tags, strict=True) if each == tag))

    def add(self, digests: list[bytes], kind: int, ids: range) -> None:
        """`insert`, for planes that were just appended."""
        if len(ids) > FEW_PLANES or not len(self._ids):
            self.insert(digest_pairs(digests), kind, np.arange(ids.start, ids.stop))
            return
        for (bucket, tag), id_ in zip(map(_BUCKET_AND_TAG.unpack, digests), ids, strict=True):
            offset = (bucket & len(self._ids) - 1) * _BUCKET.itemsize
            filed = _IDS.unpack_from(self._bytes, offset)
            way = filed.index(min(filed))
            struct.pack_into("<q", self._bytes, offset + 8 * way, id_)
            struct.pack_into("<I", self._bytes, offset + _IDS.size + 4 * way, tag ^ kind)

    def insert(self, pairs: np.ndarray, kind: int, ids: np.ndarray) -> None:
        """File ids over the oldest of their buckets."""
        if not len(self._ids):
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
