"""Reading the planes of one kind by their ids."""

from collections.abc import Sequence

import numpy as np

from rbstorage import kernel
from rbstorage.errors import CorruptStoreError
from rbstorage.format.ids import ZERO_ID, IdLookup, by_serial, serial_of, slot_of
from rbstorage.format.planes import PlaneKind
from rbstorage.format.shards.shard import Shard
from rbstorage.pool.buffers import Recycler
from rbstorage.pool.prefetch import prefetch_if_cold


class KindReader:
    """The shards that one manifest lists. It never changes, so threads can share it.

    In a live store, a shard that has been retired may be emptied, and reading it would be SIGBUS.
    So callers hold the lock or, if it `has_only_files`, count as a read (store/readers.py).
    """

    def __init__(
        self, kind: PlaneKind, shards: dict[int, Shard], recycler: Recycler, label: str
    ) -> None:
        """`shards` are by serial, in ascending order."""
        self._kind, self._shards, self._recycler, self._label = kind, shards, recycler, label
        zeros = kernel.StoredPlanes(ZERO_ID, 1, bytes(kind.plane_bytes), None, has_patches=False)
        self.table = kernel.shard_table([zeros, *[shard.source for shard in shards.values()]])
        self.has_only_files = not any([shard.record.in_ram for shard in shards.values()])
        self._indirect = [serial for serial, shard in shards.items() if not shard.is_direct]

    def gather(self, ids: np.ndarray, outs: Sequence[np.ndarray], threads: int) -> None:
        """Copy the planes of `ids`, in order, into the last axes of the arrays `outs`."""
        prefetch_if_cold(self._shards, ids)
        order = None
        if self._indirect:
            order = ids.argsort()
            is_indirect = np.isin(serial_of(ids[order]), self._indirect)
            self._decode_and_gather(ids, order[is_indirect], outs)
            order = order[~is_indirect]
        self._gather(self.table, ids, order, outs, threads)

    def _gather(
        self,
        table: kernel.ShardTable,
        ids: np.ndarray,
        order: np.ndarray | None,
        outs: Sequence[np.ndarray],
        threads: int = 1,
    ) -> None:
        try:
            kernel.gather(
                table, self._kind.byte_shape, ids, order, outs, len(self._kind.shape), threads
            )
        except kernel.DamageError as error:
            self._check_held(np.array([error.id]))
            raise self._shards[serial_of(error.id)].damaged(str(error)) from None

    def _check_held(self, ids: np.ndarray) -> None:
        lookup = IdLookup((serial, each.source.planes) for serial, each in self._shards.items())
        if (is_unknown := lookup.find(ids)[1]).any():
            raise CorruptStoreError(
                f"A row in {self._label} refers to frame {ids[is_unknown][0]:#x}, which no shard "
                "holds. Something else has changed the store's files."
            )

    def _decode_and_gather(
        self, ids: np.ndarray, order: np.ndarray, outs: Sequence[np.ndarray]
    ) -> None:
        """A shard at a time, so that its planes are copied out while they are in the cache."""
        if not len(order):
            return
        wanted, plane_bytes = ids[order], self._kind.plane_bytes
        self._check_held(wanted)
        jobs = [(self._shards[serial], part) for serial, part in by_serial(wanted)]
        # A unit is the planes that are decoded together. Each one that is wanted gets a stretch of
        # `scratch`, and `places` says where each plane then lies, counting through all the jobs.
        sizes = np.repeat([job[0].unit_planes for job in jobs], [p.stop - p.start for _, p in jobs])
        within = slot_of(wanted) % sizes
        is_first = np.diff(wanted - within, prepend=-1) != 0
        ends, places = (sizes * is_first).cumsum(), np.zeros_like(ids)
        places[order] = ends - sizes + within
        first_slots, starts = slot_of(wanted - within), (ends - sizes).tolist()
        counts = [int(ends[part.stop - 1]) - starts[part.start] for _, part in jobs]
        scratch = self._recycler.empty(max(counts) * plane_bytes)
        for (shard, part), count in zip(jobs, counts, strict=True):
            units, decoded = first_slots[part][is_first[part]], scratch[: count * plane_bytes]
            shard.decode_units(units, decoded.reshape(len(units), -1))
            table = kernel.shard_table(
                [kernel.StoredPlanes(starts[part.start], count, decoded, None, False)]
            )
            self._gather(table, places, order[part], outs)

    def texts(self, ids: np.ndarray) -> np.ndarray:
        """The JSON text of each id, in an array of objects; b"" for the zero id."""
        distinct, places = np.unique(ids, return_inverse=True)
        self._check_held(distinct)
        texts: list[bytes] = []
        for serial, part in by_serial(distinct):
            texts += self._shards[serial].planes(slot_of(distinct[part])) if serial else [b""]
        return np.array(texts, object)[places]
