"""Storing planes: find the ones that are known, and append the others to the open shard.

The pool alone changes the shards and the digest index, and its callers hold the store's lock.
Bytes are written before the catalog counts them, and a shard is unlisted before it is removed.
So a failure or a kill at any point leaves nothing worse than bytes that no row uses.
"""

import contextlib
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from rbstorage import kernel
from rbstorage.format.ids import LAST_ID, first_id
from rbstorage.format.manifest import Manifest
from rbstorage.format.placement import DISK, RAM, Tier
from rbstorage.format.shards import writing
from rbstorage.format.shards.codecs import CODECS
from rbstorage.format.shards.record import ENTRY, MAX_SHARD_BYTES, NO_CODEC, ShardRecord
from rbstorage.format.shards.shard import PIECE_BYTES, Shard, header_bytes
from rbstorage.geometry import corrected_slots, planes_per_frame
from rbstorage.kernel import NewPlanes
from rbstorage.pool.index import DigestIndex
from rbstorage.pool.protocols import ShardCatalog, SpaceBudget
from rbstorage.pool.reader import PlaneReader
from rbstorage.pool.tiers import NoRoom, Tiers, no_space_as_no_room
from rbstorage.system import io, mmap
from rbstorage.system.directory import Directory
from rbstorage.system.io import OpenFile

# A shard whose reference is a few planes of the first write soon makes way for a better one.
_SLOTS_WITH_POOR_REFERENCE = 256
_FEWEST_GOOD_CANDIDATES = 32
_FEWEST_BYTES_TO_WRITE_BACK = 2**22
_TYPICAL_JSON_BYTES = 4096


class Placement(NamedTuple):
    """Where and how new planes are stored. The reserve is the room that is kept for compaction."""

    tier: Tier
    codec: str
    use_reserve: bool = False


class _OpenShard:
    """What each append to a shard needs."""

    def __init__(self, shard: Shard, manifest: Manifest) -> None:
        layouts = (each.layout for each in manifest.columns if each.kind == shard.record.kind)
        self.shard, self.frame_planes = shard, planes_per_frame(next(layouts, None))
        # The most planes to encode and write at once.
        self.piece = max(PIECE_BYTES // (shard.kind.plane_bytes or _TYPICAL_JSON_BYTES), 1)
        self.file: OpenFile | None = None


class Pool:
    def __init__(
        self, catalog: ShardCatalog, budget: SpaceBudget, tiers: Tiers, index_fd: int
    ) -> None:
        self.catalog, self.budget, self.tiers = catalog, budget, tiers
        self.reader = PlaneReader(lambda: catalog.manifest, self._map, str(tiers.directory.path))
        self._index_fd, self._rows_after_write = index_fd, 0
        self.unmap()

    def unmap(self) -> None:
        """Drop every mapping. They are made again when needed."""
        self.reader.unmap()
        self._index = DigestIndex(self._index_fd)
        self._open_in: tuple[Manifest | None, dict[int, _OpenShard]] = (None, {})
        self._mapped_ahead: tuple[ShardRecord, tuple[np.ndarray, str]] | None = None

    def _map(self, record: ShardRecord) -> tuple[np.ndarray, str]:
        if self._mapped_ahead is not None and self._mapped_ahead[0] is record:
            return self._mapped_ahead[1]
        mapped = self.tiers.map(record, writable=False)
        mmap.expect_random_reads(mapped)
        return mapped, self.tiers.label(record)

    def _open_shards(self) -> dict[int, _OpenShard]:
        """By kind."""
        manifest = self.catalog.manifest
        if self._open_in[0] is not manifest:
            self._index.refresh()  # Its goal rises only just before a shard is published.
            shards = (each for each in self.reader.shards.values() if not each.record.sealed)
            opened = {each.record.kind: _OpenShard(each, manifest) for each in shards}
            earlier, self._open_in = self._open_in[1], (manifest, opened)
            # Left to the garbage collector, closing a file could swallow a Ctrl-C.
            for file in filter(None, (each.file for each in earlier.values())):
                file.close()
        return self._open_in[1]

    def find(self, kind: int, digests: bytes) -> tuple[np.ndarray, np.ndarray]:
        """As `kernel.look_up`: a plane gets 0 if it is not stored, or its shard is leaving."""
        opened, catalog = self._open_shards().get(kind), self.catalog
        # The open shard is the kind's latest, and the end of its table may be a hole.
        end_id = opened.shard.first_id + catalog.fill(kind)[0] if opened else LAST_ID
        index, shards = self._index.of_kind(kind), self.reader.of_kind(kind).table
        return kernel.look_up(index, shards, first_id(catalog.leaving), end_id, digests)

    def append(self, kind: int, new: NewPlanes, placement: Placement) -> Iterator[tuple[int, int]]:
        """Store planes that nobody else can change, a piece at a time.

        It yields the planes and the data bytes of each piece once it is in.
        After an exception, some of the ids that they were given mean nothing.
        """
        left = new.positions
        while len(left):
            opened = self._open_shards().get(kind)
            if opened is None:
                self._open(kind, new.planes, left, placement)
            elif added := self._append_some(opened, new, left, placement):
                left = left[added[0] :]
                yield added
            else:
                self.seal(opened.shard.record)

    def _append_some(
        self, opened: _OpenShard, new: NewPlanes, left: np.ndarray, placement: Placement
    ) -> tuple[int, int] | None:
        """The planes and bytes that fit. None if the shard is full, or unsuited to `placement`."""
        shard, (tier, codec, use_reserve) = opened.shard, placement
        record = shard.record
        if record.tier is not tier or (record.codec != codec and shard.kind.plane_bytes):
            return None
        count, data_bytes = fill = self.catalog.fill(record.kind)
        most = min(record.slots - count, opened.piece)
        if left is not new.positions or len(left) > most:
            new = new._replace(positions=left[:most])
        pieces, added, added_bytes = writing.addition(shard, fill, new, opened.frame_planes)
        if not added:
            return None
        size = added_bytes + added * ENTRY.itemsize
        self.budget.claim(tier, size, use_reserve=use_reserve)
        with no_space_as_no_room(tier, size):
            opened.file = opened.file or self.tiers.open_to_append(record)
            self.tiers.append(record, opened.file, pieces)
        self.catalog.set_fill(record.kind, count + added, data_bytes + added_bytes)
        _, (entries,) = pieces[-1]
        self._index.add(entries, record.kind, shard.first_id + count)
        return added, added_bytes

    @property
    def index_bytes(self) -> int:
        return io.size_of(self._index_fd)

    def expect_rows(self, count: int) -> None:
        """Say how many rows the stored planes serve, counting those of the write under way."""
        self._rows_after_write = count

    def _slots_for(self, number: int) -> int:
        manifest = self.catalog.manifest
        planes = sum(record.planes for record in manifest.shards if record.kind == number)
        rows = self._rows_after_write or manifest.max_rows
        return corrected_slots(manifest.kinds[number], planes, rows / manifest.max_rows)

    def _open(self, number: int, planes: Any, positions: np.ndarray, placement: Placement) -> None:
        """Start a shard of kind `number` that takes at least the first plane of `positions`."""
        manifest, tier = self.catalog.manifest, placement.tier
        kind = manifest.kinds[number]
        codec = placement.codec if kind.plane_bytes else NO_CODEC
        slots, reference = self._slots_for(number), b""
        most_bytes = min(self.budget.shard_bytes(tier), MAX_SHARD_BYTES)
        if CODECS[codec].has_reference:
            candidates, reference = self._reference(number, planes, positions, codec)
            if candidates < _FEWEST_GOOD_CANDIDATES:
                slots = min(slots, _SLOTS_WITH_POOR_REFERENCE)
        data_bytes = min(slots * (kind.plane_bytes or _TYPICAL_JSON_BYTES), most_bytes)
        data_bytes = max(data_bytes, len(planes[positions[0]]))
        if codec == NO_CODEC and kind.plane_bytes:
            slots = data_bytes // kind.plane_bytes
        slots = min(slots, data_bytes // ENTRY.itemsize + 1)
        record = writing.new_record(
            manifest.next_serial, number, codec, reference, slots, data_bytes
        )
        if tier is RAM:
            record = replace(record, ram_offset=self.tiers.arena_offset(record.size))
        needed = record.table_offset + 3 * self.budget.block_bytes
        self.budget.claim(tier, needed, use_reserve=placement.use_reserve)
        self.budget.claim_addresses(tier, record.size, use_reserve=placement.use_reserve)
        with no_space_as_no_room(tier, needed):
            self.tiers.create(record, [(0, [header_bytes(record, kind, reference)])], sparse=True)
        self.catalog.set_fill(number, 0, 0)
        self._index.expect(self._stored_planes() + slots)
        self.publish_new(record)

    def _reference(
        self, number: int, planes: Any, positions: np.ndarray, name: str
    ) -> tuple[int, bytes]:
        """A reference from the latest shard, or from the batch if that offers more candidates."""
        manifest, codec = self.catalog.manifest, CODECS[name]
        kind = manifest.kinds[number]
        earlier = [record for record in manifest.shards if record.kind == number]
        latest = max(earlier[-2:], key=lambda record: record.planes, default=None)
        if latest is None or latest.planes < min(len(positions), _FEWEST_GOOD_CANDIDATES):
            count = len(positions)
            chosen = planes[positions[codec.reference_positions(kind, count)]]
        else:
            count, shard = latest.planes, self.reader.shards[latest.serial]
            chosen = shard.planes(codec.reference_positions(kind, count))
        return count, codec.pack_reference(chosen, kind)

    def _stored_planes(self) -> int:
        return sum(self.catalog.as_sealed(each).planes for each in self.catalog.manifest.shards)

    def rebuild_index(self) -> None:
        """File every stored plane, for shards that an earlier store wrote."""
        self._index.reset(self._stored_planes())
        for shard in self.reader.shards.values():
            entries = shard.table[: self.catalog.as_sealed(shard.record).planes]
            self._index.add(entries.view(np.uint8), shard.record.kind, shard.first_id)

    def seal(self, record: ShardRecord) -> None:
        sealed = self.catalog.as_sealed(record)
        if not sealed.planes:
            self.retire([record])
            return
        self.catalog.publish_shards(self._listed_with(sealed))
        if not sealed.in_ram:
            # A sealed shard is whole even if it keeps its tail.
            with contextlib.suppress(OSError):
                self.tiers.directory.truncate(sealed.name, sealed.size)
                if sealed.size >= _FEWEST_BYTES_TO_WRITE_BACK:
                    self.tiers.directory.start_writeback(sealed.name)

    def seal_all(self) -> None:
        for opened in self._open_shards().values():
            self.seal(opened.shard.record)

    def adopt(self, shard: Shard, link_from: Directory | None) -> None:
        """Take another store's sealed shard, with its ids: by a link if it can, else as a copy."""
        record = shard.record
        self.budget.claim_addresses(DISK, record.size, use_reserve=True)
        if link_from is not None and self.tiers.directory.link(record.name, link_from):
            self.publish_new(record)
            return
        try:
            self._copy_in(shard, record, DISK)
        except NoRoom:
            offset = self.tiers.arena_offset(record.size)
            self._copy_in(shard, replace(record, ram_offset=offset), RAM)

    def _copy_in(self, shard: Shard, record: ShardRecord, tier: Tier) -> None:
        size = record.occupied_bytes(self.budget.block_bytes)
        self.budget.claim(tier, size)
        with no_space_as_no_room(tier, size):
            self.tiers.create(record, writing.Copy(shard, record).pieces())
        self.publish_new(record)

    def publish_new(self, record: ShardRecord) -> None:
        """List a shard whose bytes were just written, in place of any with its serial.

        It is mapped first: a listed shard that cannot be mapped would stop every read.
        """
        with no_space_as_no_room(record.tier, record.size):
            try:
                self._mapped_ahead = (record, self._map(record))
            except OSError:
                self.tiers.remove(record)
                raise
        self.catalog.publish_shards(self._listed_with(record))
        self._open_shards()
        self._mapped_ahead = None

    def _listed_with(self, new: ShardRecord) -> Iterable[ShardRecord]:
        listed = {record.serial: record for record in self.catalog.manifest.shards}
        return (listed | {new.serial: new}).values()

    def retire(self, records: Iterable[ShardRecord]) -> None:
        """Free shards that no row uses."""
        gone = {record.serial: record for record in records}
        if gone:
            shards = self.catalog.manifest.shards
            self.catalog.publish_shards(each for each in shards if each.serial not in gone)
            for record in gone.values():
                self.tiers.remove(record)
