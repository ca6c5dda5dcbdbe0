"""Reading delta-coded planes from a shard that is not mapped."""

from collections.abc import Callable

import numpy as np

from rbstorage.format.shards.codecs import DELTA, DELTA_HEAD_BYTES
from rbstorage.format.shards.record import ENCODING_SHIFT, ENTRY
from rbstorage.kernel import StoredPlanes
from rbstorage.system.io import Bytes


def with_bases(
    first_id: int, slots: np.ndarray, places: np.ndarray, read: Callable[[list[int]], list[Bytes]]
) -> StoredPlanes:
    """A source that has only `slots`, and the planes that they are patches on, in memory.

    `places` are the shard's own, and `read` gives the stored bytes of some of them.
    """
    blobs: dict[int, bytes] = {}
    wanted = sorted(set(slots.tolist()))
    while wanted:
        found = places[wanted].tolist()
        blobs.update(zip(wanted, map(bytes, read(found)), strict=True))
        bases = {
            slot - int.from_bytes(blobs[slot][1:DELTA_HEAD_BYTES], "little")
            for slot, place in zip(wanted, found, strict=True)
            if place >> 32 + ENCODING_SHIFT == DELTA
        }
        wanted = sorted(base for base in bases - blobs.keys() if base >= 0)
    kept, sizes = list(blobs), np.fromiter(map(len, blobs.values()), np.uint64, len(blobs))
    table = np.zeros(max(kept, default=-1) + 1, ENTRY)
    table["offset"][kept], table["size"][kept] = (
        sizes.cumsum() - sizes,
        places[kept] >> np.uint64(32),
    )
    return StoredPlanes(first_id, len(table), b"".join(blobs.values()), table.view(np.uint8), True)
