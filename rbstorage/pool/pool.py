"""Storing planes: find the ones that are known, and append the others to the open shard.

The pool alone changes the shards and the digest index, and its callers hold the store's lock.
Bytes are written before the catalog counts them, and a shard is unlisted before it is removed.
So a failure or a kill at any point leaves nothing worse than bytes that no row uses.
"""

import contextlib
from collections.abc import Collection, Iterable, Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from rbstorage.format.ids import ZERO_ID, by_serial, first_id, serial_of, slot_of
from rbstorage.format.placement import DISK, RAM, Tier
from rbstorage.format.shards import writing
from rbstorage.format.shards.codecs import CODECS
from rbstorage.format.shards.record import ENTRY, MAX_SHARD_BYTES, NO_CODEC, ShardRecord
from rbstorage.format.shards.shard import PIECE_BYTES, Shard, header_bytes
from rbstorage.geometry import corrected_slots, planes_per_frame
from rbstorage.kernel import digest_pairs
from rbstorage.pool.index import FEW_PLANES, DigestIndex
from rbstorage.pool.protocols import ShardCatalog, SpaceBudget
from rbstorage.pool.reader import PlaneReader
from rbstorage.pool.tiers import NoRoom, Tiers, no_space_as_no_room
from rbstorage.system import mmap
from rbstorage.system.directory import Directory
from rbstorage.system.io import Bytes, OpenFile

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
        self._open_among: tuple[object, dict[int, Shard]] = (None, {})
        self._recent: dict[int, dict[bytes, int]] = {}
        self._leaving = 0
        # By kind, the open shard's file.
        self._files: dict[int, OpenFile | None] = {}
        self._mapped_ahead: tuple[ShardRecord, tuple[np.ndarray, str]] | None = None

    def _map(self, record: ShardRecord) -> tuple[np.ndarray, str]:
        if self._mapped_ahead is not None and self._mapped_ahead[0] is record:
            return self._mapped_ahead[1]
        mapped = self.tiers.map(record, writable=False)
        mmap.expect_random_reads(mapped)
        return mapped, self.tiers.label(record)

    def _open_shards(self) -> dict[int, Shard]:
        """By kind."""
        shards = self.reader.shards
        if self._open_among[0] is not shards:
            self._index.refresh()  # Its goal rises only just before a shard is published.
            opened = {each.record.kind: each for each in shards.values() if not each.record.sealed}
            self._open_among, self._recent, self._files = (shards, opened), {}, {}
        return self._open_among[1]

    def find(self, kind: int, digests: Collection[bytes]) -> dict[bytes, int]:
        """The id of each digest, or 0 where it is not stored, or its shard is leaving."""
        self._open_shards()
        shards = self.reader.shards
        if self._leaving != self.catalog.leaving:
            self._recent, self._leaving = {}, self.catalog.leaving
        if len(digests) > FEW_PLANES:
            ids = self._find_many(kind, digest_pairs(digests), shards)
            return dict(zip(digests, ids.tolist(), strict=True))
        recent = self._recent.get(kind, {})
        return {each: recent.get(each) or self._find_one(kind, each, shards) for each in digests}

    def remember(self, kind: int, ids: dict[bytes, int]) -> None:
        """The next row shares most of these planes. They hold until the shards change."""
        if len(ids) <= FEW_PLANES:
            self._recent[kind] = ids

    def _holds(self, shard: Shard, kind: int, slot: int) -> bool:
        record = shard.record
        if record.serial == self._leaving:
            return False
        return record.kind == kind and slot < (record.planes or self.catalog.fill(kind)[0])

    def _find_many(self, kind: int, pairs: np.ndarray, shards: dict[int, Shard]) -> np.ndarray:
        ids = self._index.candidates(pairs, kind)
        order = ids.argsort()
        for serial, part in by_serial(ids[order]):
            if serial == 0:
                continue
            shard, chosen = shards.get(serial), order[part]
            slots = slot_of(ids[chosen])
            if shard is None or not self._holds(shard, kind, slots[-1]):
                ids[chosen] = ZERO_ID
            elif (stored := shard.digests(slots)).tobytes() != pairs[chosen].tobytes():
                ids[chosen[(stored != pairs[chosen]).any(axis=1)]] = ZERO_ID
        return ids

    def _find_one(self, kind: int, digest: bytes, shards: dict[int, Shard]) -> int:
        id_ = self._index.candidate(digest, kind)
        shard, slot = shards.get(serial_of(id_)), slot_of(id_)
        if shard is None or not self._holds(shard, kind, slot):
            return ZERO_ID
        return id_ if shard.has_digest(slot, digest) else ZERO_ID

    def append(
        self,
        kind: int,
        planes: list[Bytes],
        digests: list[bytes],
        bases: list[int],
        placement: Placement,
    ) -> Iterator[range]:
        """Store planes that nobody else can change, yielding the ids of each piece once it is in.

        `bases` suggests for each a plane that it is like: an id, or minus the steps back in
        `planes`, or 0 for none. A wrong one costs space, never correctness.
        """
        plane_bytes = self.catalog.manifest.kinds[kind].plane_bytes
        if not plane_bytes:
            placement = placement._replace(codec=NO_CODEC)
        done, piece_planes = 0, max(PIECE_BYTES // (plane_bytes or _TYPICAL_JSON_BYTES), 1)
        while done < len(planes):
            piece, shard = slice(done, done + piece_planes), self._open_shards().get(kind)
            if shard is None:
                self._open(kind, planes[piece], placement)
                continue
            ids = self._append_some(shard, planes[piece], digests[piece], bases[piece], placement)
            if ids:
                done += len(ids)
                yield ids
            else:
                self.seal(shard.record)

    def _base_slots(self, record: ShardRecord, count: int, bases: list[int]) -> list[int]:
        """`bases` as slots of the shard, for planes that follow its first `count`.

        A base must be in the same shard. Failing that, it is the same colour of the last frame.
        """
        columns = (each for each in self.catalog.manifest.columns if each.kind == record.kind)
        frame_planes = planes_per_frame(next((each.layout for each in columns), None))
        start, placed = first_id(record.serial), enumerate(bases[: record.slots - count], count)
        found = [(slot, slot + base if base < 0 else base - start) for slot, base in placed]
        return [base if 0 <= base < slot else slot - frame_planes for slot, base in found]

    def _append_some(
        self,
        shard: Shard,
        planes: list[Bytes],
        digests: list[bytes],
        bases: list[int],
        placement: Placement,
    ) -> range | None:
        """Append as many planes as fit; None if the shard is full or does not suit `placement`."""
        record = shard.record
        if (record.tier, record.codec) != (placement.tier, placement.codec):
            return None
        count, data_bytes = fill = self.catalog.fill(record.kind)
        slots = self._base_slots(record, count, bases) if shard.codec.has_bases else []
        added = writing.addition(shard, fill, planes, digests, slots)
        if added is None:
            return None
        size = added.data_bytes + added.planes * ENTRY.itemsize
        self.budget.claim(placement.tier, size, use_reserve=placement.use_reserve)
        with no_space_as_no_room(placement.tier, size):
            if record.kind not in self._files:
                self._files[record.kind] = self.tiers.open_to_append(record)
            self.tiers.append(record, self._files[record.kind], added.pieces)
        self.catalog.set_fill(record.kind, count + added.planes, data_bytes + added.data_bytes)
        first = first_id(record.serial) + count
        ids = range(first, first + added.planes)
        self._index.add(digests[: added.planes], record.kind, ids)
        return ids

    def expect_rows(self, count: int) -> None:
        """Say how many rows the stored planes serve, counting those of the write under way."""
        self._rows_after_write = count

    def _slots_for(self, number: int) -> int:
        manifest = self.catalog.manifest
        planes = sum(record.planes for record in manifest.shards if record.kind == number)
        rows = self._rows_after_write or manifest.max_rows
        return corrected_slots(manifest.kinds[number], planes, rows / manifest.max_rows)

    def _open(self, number: int, planes: list[Bytes], placement: Placement) -> None:
        """Start a shard of kind `number` that takes at least the first of `planes`."""
        manifest, tier, codec = self.catalog.manifest, placement.tier, placement.codec
        kind = manifest.kinds[number]
        slots, reference = self._slots_for(number), b""
        most_bytes = min(self.budget.shard_bytes(tier), MAX_SHARD_BYTES)
        if CODECS[codec].has_reference:
            candidates, reference = self._reference(number, planes, codec)
            if candidates < _FEWEST_GOOD_CANDIDATES:
                slots = min(slots, _SLOTS_WITH_POOR_REFERENCE)
        data_bytes = min(slots * (kind.plane_bytes or _TYPICAL_JSON_BYTES), most_bytes)
        data_bytes = max(data_bytes, len(planes[0]))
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

    def _reference(self, number: int, planes: list[Bytes], name: str) -> tuple[int, bytes]:
        """A reference from the latest shard, or from the batch if that offers more candidates."""
        manifest, codec = self.catalog.manifest, CODECS[name]
        kind = manifest.kinds[number]
        earlier = [record for record in manifest.shards if record.kind == number]
        latest = max(earlier[-2:], key=lambda record: record.planes, default=None)
        if latest is None or latest.planes < min(len(planes), _FEWEST_GOOD_CANDIDATES):
            count = len(planes)
            chosen = [planes[at] for at in codec.reference_positions(kind, count)]
        else:
            count, shard = latest.planes, self.reader.shards[latest.serial]
            chosen = shard.planes(codec.reference_positions(kind, count))
        return count, codec.pack_reference(chosen, kind)

    def _stored_planes(self) -> int:
        return sum(self.catalog.as_sealed(each).planes for each in self.catalog.manifest.shards)

    def rebuild_index(self) -> None:
        """File every stored plane, for shards that an earlier store wrote."""
        self._index.reset(self._stored_planes())
        for serial, shard in self.reader.shards.items():
            slots = np.arange(self.catalog.as_sealed(shard.record).planes)
            self._index.insert(shard.digests(slots), shard.record.kind, first_id(serial) + slots)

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
        for shard in self._open_shards().values():
            self.seal(shard.record)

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
