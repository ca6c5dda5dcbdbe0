"""With a cold page cache, asking the disk for a whole batch at once, not a fault at a time."""

import threading
from collections.abc import Mapping

import numpy as np

from rbstorage.format.ids import by_serial, serial_of, slot_of
from rbstorage.format.shards.shard import Shard
from rbstorage.system import mmap

_FEWEST_PLANES = 12
_PLANES_PROBED = 2
# A read that was asked for at once waits for no fault, so only a probe shows that the next is cold.
_READS_PROBED = 64


class _Faults(threading.local):
    """A thread's count of waits for the disk, at its last read, and how many reads are to probe."""

    seen: int | None = None
    probes_left = _READS_PROBED


_faults = _Faults()


def prefetch_if_cold(shards: Mapping[int, Shard], ids: np.ndarray) -> None:
    """Start reading every plane, if touching a few, or the last read, had to wait for the disk."""
    if len(ids) <= _FEWEST_PLANES:
        return
    seen = mmap.major_faults() if _faults.seen is None else _faults.seen
    if _faults.probes_left:
        _faults.probes_left -= 1
        _probe(shards, ids)
    _faults.seen = mmap.major_faults()
    if _faults.seen > seen:
        _faults.probes_left = _READS_PROBED
        _prefetch(shards, np.unique(ids))


def _probe(shards: Mapping[int, Shard], ids: np.ndarray) -> None:
    for id_ in ids[:: len(ids) // _PLANES_PROBED][:_PLANES_PROBED].tolist():
        shard = shards.get(serial_of(id_))
        if shard is not None and shard.mapped is not None and slot_of(id_) < shard.source.planes:
            shard.touch(slot_of(id_))


def _prefetch(shards: Mapping[int, Shard], ids: np.ndarray) -> None:
    every_slot = slot_of(ids).tolist()
    jobs = [
        (shards[serial], every_slot[part]) for serial, part in by_serial(ids) if serial in shards
    ]
    # An id that is damaged is left for the read to report.
    jobs = [(shard, slots) for shard, slots in jobs if slots[-1] < shard.source.planes]
    # Only the table says where compressed planes lie, so all of the tables are asked for first.
    for shard, slots in jobs:
        if shard.mapped is not None and shard.record.compressed:
            mmap.prefetch(shard.mapped, shard.table_extents(slots))
    for shard, slots in jobs:
        if shard.mapped is not None:
            mmap.prefetch(shard.mapped, shard.plane_extents(slots))
