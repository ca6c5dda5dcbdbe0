"""Reading planes, and comparing each with its digest the first time that it is read."""

from collections.abc import Sequence

import numpy as np

from rbstorage import kernel
from rbstorage.format.ids import by_serial, serial_of, slot_of
from rbstorage.format.planes import PlaneKind
from rbstorage.format.shards.shard import Shard
from rbstorage.pool.buffers import Recycler
from rbstorage.pool.kind_reader import KindReader


class CheckedKindReader(KindReader):
    """For shards that are sealed and mapped. Threads that race only check a plane twice."""

    def __init__(
        self, kind: PlaneKind, shards: dict[int, Shard], recycler: Recycler, label: str
    ) -> None:
        super().__init__(kind, shards, recycler, label)
        # Each plane has a flag, in the order of `table`, which starts with the zero plane.
        edges = np.cumsum([0, 1, *(shard.record.planes for shard in shards.values())])
        self._first_flags, self._is_checked = edges[:-1], np.zeros(edges[-1], bool)

    def gather(self, ids: np.ndarray, outs: Sequence[np.ndarray], threads: int) -> None:
        super().gather(ids, outs, threads)
        plane = len(self._kind.shape), self._kind.plane_bytes
        at = kernel.check_planes(self.table, self._first_flags, self._is_checked, ids, outs, plane)
        if at >= 0:
            raise self._shards[serial_of(ids.item(at))].damaged("a frame fails its checksum")

    def texts(self, ids: np.ndarray) -> np.ndarray:
        """Texts have no flags, since hashing one takes less time than parsing it."""
        texts = super().texts(ids)
        distinct, firsts = np.unique(ids, return_index=True)
        for serial, part in by_serial(distinct):
            if shard := self._shards.get(serial):
                digests = shard.digests(slot_of(distinct[part])).tobytes()
                if kernel.digests_of(texts[firsts[part]]) != digests:
                    raise shard.damaged("a text fails its checksum")
        return texts
