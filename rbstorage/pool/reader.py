"""One process's view of the shards, of a live store or of one that is only files."""

from collections.abc import Callable, Sequence

from rbstorage.format.manifest import Manifest
from rbstorage.format.shards.record import ShardRecord
from rbstorage.format.shards.shard import Shard
from rbstorage.pool.buffers import Recycler
from rbstorage.pool.kind_reader import KindReader
from rbstorage.system import mmap
from rbstorage.system.io import Bytes

# Gives a shard's bytes, as `Shard` takes them, and its name in messages.
OpenShard = Callable[[ShardRecord], tuple[Bytes, str]]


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
