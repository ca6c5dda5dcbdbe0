"""With a cold page cache, asking the disk for a whole batch at once, not a fault at a time."""

from collections.abc import Mapping

import numpy as np

from rbstorage.format.ids import by_serial, serial_of, slot_of
from rbstorage.format.shards.shard import Shard
from rbstorage.system import mmap

_PLANES_PROBED = 6


def prefetch_if_cold(shards: Mapping[int, Shard], ids: np.ndarray) -> None:
    """Touch a few of the planes, and if that waits for the disk, start reading them all."""
    if len(ids) <= 2 * _PLANES_PROBED:
        return
    faults = mmap.major_faults()
    for id_ in ids[:: len(ids) // _PLANES_PROBED].tolist():
        shard = shards.get(serial_of(id_))
        if shard is not None and shard.mapped is not None:
            shard.touch(slot_of(id_))
            if mmap.major_faults() > faults:
                _prefetch(shards, np.unique(ids))
                return


def _prefetch(shards: Mapping[int, Shard], ids: np.ndarray) -> None:
    every_slot = slot_of(ids).tolist()
    jobs = [(shards[serial], every_slot[part]) for serial, part in by_serial(ids) if serial]
    # Only the table says where compressed planes lie, so all of the tables are asked for first.
    for shard, slots in jobs:
        if shard.mapped is not None and shard.record.compressed:
            mmap.prefetch(shard.mapped, shard.table_extents(slots))
    for shard, slots in jobs:
        if shard.mapped is not None:
            mmap.prefetch(shard.mapped, shard.plane_extents(slots))
