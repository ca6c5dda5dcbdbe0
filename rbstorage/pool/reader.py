"""Reading planes by id, from a live store or from one that is only files."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from rbstorage import kernel
from rbstorage.errors import CorruptStoreError
from rbstorage.format.ids import IdLookup, by_serial, slot_of
from rbstorage.format.manifest import Manifest
from rbstorage.format.shards.record import ShardRecord
from rbstorage.format.shards.shard import Shard
from rbstorage.pool.buffers import Recycler
from rbstorage.pool.prefetch import prefetch_if_cold
from rbstorage.system import mmap
from rbstorage.system.io import Bytes

# Gives a shard's bytes, as `Shard` takes them, and its name in messages.
OpenShard = Callable[[ShardRecord], tuple[Bytes, str]]


class _KindShards:
    """The shards of one kind, numbered as `IdLookup` numbers them."""

    def __init__(self, shards: list[Shard], plane_bytes: int) -> None:
        records = [shard.record for shard in shards]
        self.lookup = IdLookup((each.serial, each.planes or each.slots) for each in records)
        self.unit_planes = np.array([1, *(shard.unit_planes for shard in shards)])
        self.shards = shards
        sources = [(bytes(plane_bytes), None), *(shard.source for shard in shards)]
        # The others are decoded here, a shard at a time, and only copied by the kernel.
        self.is_direct = np.array([source is not None for source in sources])
        self.are_all_direct = bool(self.is_direct.all())
        self.sources = tuple(source or (b"", None) for source in sources)


class _Job(NamedTuple):
    """The units to decode from one shard."""

    shard: Shard
    number: int
    slots: np.ndarray


class PlaneReader:
    """One process's view of the shards that the current manifest lists.

    In a live store, callers hold the lock: a shard that another process has retired may be
    truncated, and reading its mapping would be SIGBUS.
    """

    def __init__(self, manifest: Callable[[], Manifest], open_shard: OpenShard, label: str) -> None:
        self._manifest, self._open_shard, self._label = manifest, open_shard, label
        self.unmap()

    def unmap(self) -> None:
        self.recycler = Recycler()
        self._records: Sequence[ShardRecord] | None = None
        self._identity = ""
        self._shards: dict[int, Shard] = {}
        self._by_kind: dict[int, _KindShards] = {}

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

    def _locate(self, kind: int, ids: np.ndarray) -> tuple[_KindShards, np.ndarray]:
        """The shards of a kind, and the number of each id's among them."""
        shards = self.shards
        if kind not in self._by_kind:
            # Made at the first read, since a run of writes may change the shards many times.
            own = [
                shards[serial] for serial in sorted(shards) if shards[serial].record.kind == kind
            ]
            self._by_kind[kind] = _KindShards(own, self._manifest().kinds[kind].plane_bytes)
        numbers, is_unknown = self._by_kind[kind].lookup.find(ids)
        if is_unknown.any():
            raise CorruptStoreError(
                f"A row in {self._label} refers to frame {ids[is_unknown][0]:#x}, which no shard "
                "holds. Something else has changed the store's files."
            )
        return self._by_kind[kind], numbers

    def gather(self, kind: int, ids: np.ndarray, outs: Sequence[np.ndarray]) -> None:
        """Copy the planes of `ids`, in order, into the last axes of the arrays `outs`."""
        own, numbers = self._locate(kind, ids)
        prefetch_if_cold(self._shards, ids)
        of_kind, slots, order = self._manifest().kinds[kind], slot_of(ids), ids.argsort()
        shape, ndim = of_kind.byte_shape, len(of_kind.shape)
        direct = order if own.are_all_direct else order[own.is_direct[numbers[order]]]
        try:
            kernel.gather(own.sources, shape, (numbers, slots), direct, outs, ndim)
        except kernel.DamageError as error:
            raise own.shards[error.number - 1].damaged(str(error)) from None
        if len(direct) == len(order):
            return
        rest = order[~own.is_direct[numbers[order]]]
        jobs, slots[rest] = self._plan_decoding(own, ids[rest], numbers[rest])
        most_planes = max(len(job.slots) * job.shard.unit_planes for job in jobs)
        scratch, planes = self.recycler.empty(most_planes * shape[0]), (numbers * 0, slots)
        edges = [*numbers[rest].searchsorted([job.number for job in jobs]).tolist(), len(rest)]
        # A shard at a time, so that its planes are copied out while they are still in the cache.
        for (shard, _, units), start, stop in zip(jobs, edges, edges[1:], strict=False):
            size = len(units) * shard.unit_planes * shape[0]
            shard.decode_units(units, scratch[:size].reshape(len(units), -1))
            kernel.gather(((scratch, None),), shape, planes, rest[start:stop], outs, ndim)

    def _plan_decoding(
        self, own: _KindShards, ids: np.ndarray, numbers: np.ndarray
    ) -> tuple[list[_Job], np.ndarray]:
        """The distinct units of each shard, and each id's place among its shard's planes."""
        unit_planes = own.unit_planes[numbers]
        within = slot_of(ids) % unit_planes
        units, first, inverse = np.unique(ids - within, return_index=True, return_inverse=True)
        owners, slots = numbers[first], slot_of(units)
        jobs = [
            _Job(self._shards[serial], int(owners[part.start]), slots[part])
            for serial, part in by_serial(units)
        ]
        return jobs, (inverse - owners.searchsorted(numbers)) * unit_planes + within

    def texts(self, kind: int, ids: np.ndarray) -> np.ndarray:
        """The JSON text of each id, in an array of objects; b"" for the zero id."""
        distinct, places = np.unique(ids, return_inverse=True)
        self._locate(kind, distinct)
        texts: list[bytes] = []
        for serial, part in by_serial(distinct):
            texts += self._shards[serial].planes(slot_of(distinct[part])) if serial else [b""]
        return np.array(texts, object)[places]
