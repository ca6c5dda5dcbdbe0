"""Reading planes by their ids, from the shards of a live store or of one that is only files."""

from collections.abc import Callable, Sequence

import numpy as np

from rbstorage import kernel
from rbstorage.errors import CorruptStoreError
from rbstorage.format.ids import ZERO_ID, IdLookup, by_serial, serial_of, slot_of
from rbstorage.format.manifest import Manifest
from rbstorage.format.planes import PlaneKind
from rbstorage.format.shards.record import ShardRecord
from rbstorage.format.shards.shard import Shard
from rbstorage.pool.buffers import Recycler
from rbstorage.pool.prefetch import prefetch_if_cold
from rbstorage.system import mmap
from rbstorage.system.io import Bytes

# Gives a shard's bytes, as `Shard` takes them, and its name in messages.
OpenShard = Callable[[ShardRecord], tuple[Bytes, str]]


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


class CheckedKindReader(KindReader):
    """Compares each plane with its digest the first time that it is read.

    It is for shards that are sealed and mapped. Threads that race only check a plane twice.
    """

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


class PlaneReader:
    """The shards that the current manifest lists. In a live store, callers hold the lock."""

    def __init__(
        self,
        manifest: Callable[[], Manifest],
        open_shard: OpenShard,
        label: str,
        kind_reader: type[KindReader] = KindReader,
    ) -> None:
        self._manifest, self._open_shard, self._label = manifest, open_shard, label
        self._kind_reader = kind_reader
        self.unmap()

    def unmap(self) -> None:
        self.recycler = Recycler()
        self._records: Sequence[ShardRecord] | None = None
        self._identity = ""
        self._shards: dict[int, Shard] = {}
        self._by_kind: dict[int, KindReader] = {}

    @property
    def shards(self) -> dict[int, Shard]:
        """By serial. It is a new dict whenever the manifest's shards have changed."""
        manifest = self._manifest()
        if self._records is not manifest.shards or self._identity != manifest.identity:
            # After a load, a serial may stand for other planes than before.
            known = self._shards if self._identity == manifest.identity else {}
            self._records, self._by_kind = None, {}
            self._shards = {each.serial: self._shard(each, known) for each in manifest.shards}
            self._records, self._identity = manifest.shards, manifest.identity
        return self._shards

    def _shard(self, record: ShardRecord, known: dict[int, Shard]) -> Shard:
        shard = known.get(record.serial)
        if shard is not None and (shard.record is record or shard.record == record):
            return shard
        kind = self._manifest().kinds[record.kind]
        place = (record.ram_offset, record.name)
        if shard is not None and (shard.record.ram_offset, shard.record.name) == place:
            # It has only been sealed, and may be far smaller than it was allowed to grow.
            return Shard(record, kind, mmap.shortened(shard.content, record.size), shard.label)
        return Shard(record, kind, *self._open_shard(record))

    def of_kind(self, number: int) -> KindReader:
        shards = self.shards
        if number not in self._by_kind:
            own = {key: shards[key] for key in sorted(shards) if shards[key].record.kind == number}
            kind = self._manifest().kinds[number]
            self._by_kind[number] = self._kind_reader(kind, own, self.recycler, self._label)
        return self._by_kind[number]
