"""Finding what is sound in a shard's file, with no manifest to say what it should hold.

Planes are only ever appended, so those that were synced come first. A shard therefore keeps its
planes up to the first that is not sound, and is then like any other sealed shard.
"""

import contextlib
from collections.abc import Container
from dataclasses import replace

import numpy as np
import xxhash

from rbstorage.errors import CorruptStoreError
from rbstorage.format.planes import PlaneKind
from rbstorage.format.shards.record import SIZE_MASK, ShardRecord
from rbstorage.format.shards.shard import Shard
from rbstorage.format.shards.writing import Copy
from rbstorage.system.io import Bytes


def stored_digest(shard: Shard) -> int:
    """Of a sealed shard's bytes as they are stored, which is far quicker than decoding them."""
    digest = xxhash.xxh3_64()
    for _, (piece,) in Copy(shard, shard.record).pieces():
        digest.update(piece)
    return digest.intdigest()


def sound_part(
    record: ShardRecord, kind: PlaneKind, content: Bytes, known_digests: Container[int]
) -> ShardRecord | None:
    """`record` is as the header has it, with the size of the file. None if no plane is sound.

    A shard whose `stored_digest` is known needs no decoding.
    """
    with contextlib.suppress(CorruptStoreError):
        if not record.is_zarr:
            record = _with_whole_entries(Shard(record, kind, content, ""))
        shard = Shard(record, kind, content, "")
        if not record.planes:
            return None
        shard.check_structure()
        if record.compressed and known_digests and stored_digest(shard) in known_digests:
            return record
        count = _sound_planes(shard)
        if count == record.planes:
            return record
        # A Zarr shard is written whole, and is no use without its end.
        return _shortened(shard, count) if count and not record.is_zarr else None
    return None


def _with_whole_entries(shard: Shard) -> ShardRecord:
    """The record of the first entries that lie end to end inside the file."""
    record, table = shard.record, shard.table
    sizes = (table["size"] & SIZE_MASK).astype(np.int64)
    ends = record.data_offset + sizes.cumsum()
    is_whole = (sizes > 0) & (table["offset"] == ends - sizes) & (ends <= record.size)
    return _shortened(shard, int(np.append(is_whole, False).argmin()))


def _shortened(shard: Shard, count: int) -> ShardRecord:
    data_bytes = int((shard.table["size"][:count] & SIZE_MASK).sum(dtype=np.int64))
    return replace(shard.record, planes=count, size=shard.record.data_offset + data_bytes)


def _sound_planes(shard: Shard) -> int:
    """How many planes come before the first that does not match its digest."""
    count, step = 0, shard.batch_planes
    while step and count < shard.record.planes:
        slots = np.arange(count, min(count + step, shard.record.planes))
        try:
            is_sound = shard.match_digests(slots)
        except CorruptStoreError:
            step //= 2  # One of them cannot be decoded.
            continue
        if not is_sound.all():
            return count + int(is_sound.argmin())
        count += len(slots)
    return count
