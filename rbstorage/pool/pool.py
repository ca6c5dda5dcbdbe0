"""Keeping the shards: opening, sealing and retiring them, and giving the kernel what it asks for.

The kernel appends the planes. The pool alone changes which shards there are, and its callers hold
the store's lock. A shard is listed only once its file is made, and unlisted before it is removed.
So a failure or a kill at any point leaves nothing worse than bytes that no row uses.
"""

import contextlib
from collections.abc import Container, Iterable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from rbstorage import kernel
from rbstorage.format.placement import DISK, RAM, Tier
from rbstorage.format.shards import writing
from rbstorage.format.shards.codecs import CODECS, Encoded
from rbstorage.format.shards.record import ENTRY, MAX_SHARD_BYTES, NO_CODEC, ShardRecord
from rbstorage.format.shards.shard import Shard, header_bytes
from rbstorage.geometry import corrected_slots, planes_per_frame
from rbstorage.kernel import NewPlanes, Reason, Request, Step
from rbstorage.pool.index import DigestIndex
from rbstorage.pool.protocols import ShardCatalog, SpaceBudget
from rbstorage.pool.reader import PlaneReader
from rbstorage.pool.tiers import NoRoom, Tiers, no_space_as_no_room, removed_error, write_error
from rbstorage.system import io, mmap
from rbstorage.system.directory import Directory
from rbstorage.system.io import OpenFile

# A shard whose reference is a few planes of the first write soon makes way for a better one.
_SLOTS_WITH_POOR_REFERENCE = 256
_FEWEST_GOOD_CANDIDATES = 32
_FEWEST_BYTES_TO_WRITE_BACK = 2**22
_TYPICAL_JSON_BYTES = 4096


class Placement(NamedTuple):
    """Where new planes are stored. The reserve is the room that is kept for compaction."""

    tier: Tier
    use_reserve: bool = False


class Pool:
    def __init__(
        self,
        catalog: ShardCatalog,
        budget: SpaceBudget,
        tiers: Tiers,
        header: kernel.HeaderPlaces,
        index_fd: int,
        codec: str,
    ) -> None:
        self.catalog, self.budget, self.tiers = catalog, budget, tiers
        self.reader = PlaneReader(lambda: catalog.manifest, self._map, str(tiers.directory.path))
        self._header, self._index_fd, self._codec = header, index_fd, codec
        self._rows_after_write = 0
        # By serial, the open shards' files that this process has appended to.
        self._files: dict[int, OpenFile] = {}
        self.unmap()

    def unmap(self) -> None:
        """Drop every mapping. They are made again when needed."""
        self.catalog.descriptions.clear()
        self.reader.unmap()
        self._close_files(kept=())
        self._index = DigestIndex(self._index_fd)
        self._mapped_ahead: tuple[ShardRecord, tuple[np.ndarray, str]] | None = None

    def _close_files(self, kept: Container[int]) -> None:
        """Left to the garbage collector, closing a file could swallow a Ctrl-C."""
        for serial in [serial for serial in self._files if serial not in kept]:
            self._files.pop(serial).close()

    def _map(self, record: ShardRecord) -> tuple[np.ndarray, str]:
        if self._mapped_ahead is not None and self._mapped_ahead[0] is record:
            return self._mapped_ahead[1]
        mapped = self.tiers.map(record, writable=False)
        mmap.expect_random_reads(mapped)
        return mapped, self.tiers.label(record)

    def _open_shards(self) -> dict[int, Shard]:
        """By kind."""
        shards = self.reader.shards.values()
        return {each.record.kind: each for each in shards if not each.record.sealed}

    def for_kernel(self) -> Any:
        """Return the kernel's description of the present shards."""
        manifest, descriptions = self.catalog.manifest, self.catalog.descriptions
        if "pool" not in descriptions:
            opened = self._open_shards()
            self._close_files(kept={shard.record.serial for shard in opened.values()})
            descriptions["pool"] = kernel.describe_pool(
                self._header,
                self._index.for_kernel(manifest.next_serial),
                [self._describe_kind(n, opened.get(n)) for n in range(len(manifest.kinds))],
                CODECS[self._codec].number,
                is_on_network=self.tiers.is_on_network,
            )
        return descriptions["pool"]

    def _describe_kind(self, number: int, shard: Shard | None) -> kernel.KindShards:
        manifest, open_shard = self.catalog.manifest, None
        layouts = (each.layout for each in manifest.columns if each.kind == number)
        if shard is not None:
            record, file = shard.record, self._files.get(shard.record.serial)
            open_shard = kernel.OpenShard(
                shard.source,
                record.table_offset,
                record.data_offset,
                record.size,
                record.tier,
                CODECS[record.codec].number,
                self.tiers.arena_fd if record.in_ram else file.fd if file else -1,
                record.ram_offset or 0,
            )
        return kernel.KindShards(
            self.reader.of_kind(number).table,
            manifest.kinds[number].byte_shape,
            planes_per_frame(next(layouts, None)),
            open_shard,
        )

    def append(self, kind: int, new: NewPlanes, placement: Placement) -> None:
        """Store planes for compaction. After an exception, some of their new ids mean nothing."""
        progress, step, answer = kernel.new_progress(), Step.BEGIN, None
        while request := kernel.append(
            self.for_kernel(), progress, kind, new, placement.tier is RAM, step, answer
        ):
            step, answer = Step.GO_ON, self.provide(Request(*request), placement)

    def provide(self, request: Request, placement: Placement) -> Encoded | None:
        """Do what an append has stopped for, and return any answer to it. Raises NoRoom."""
        reason, shard = request.reason, self._open_shards().get(request.kind)
        if shard is None:
            self._open(request.kind, request.planes, placement)
        elif reason == Reason.NEED_SHARD:
            self.seal(shard.record)
        elif reason == Reason.NEED_ENCODE:
            return shard.codec.encode(request.planes, request.amount)
        elif reason == Reason.NEED_ROOM:
            self._make_room(shard.record, request.piece_bytes, placement)
        elif reason == Reason.APPEND_FAILED:
            with no_space_as_no_room(placement.tier, request.piece_bytes):
                raise write_error(request.amount)
        elif reason == Reason.SHARD_REMOVED:
            raise removed_error(shard.label)
        else:
            raise shard.damaged("a frame cannot be decoded")
        return None

    def _make_room(self, record: ShardRecord, size: int, placement: Placement) -> None:
        self.budget.claim(placement.tier, size, use_reserve=placement.use_reserve)
        if not record.in_ram and record.serial not in self._files:
            self.catalog.descriptions.clear()
            with no_space_as_no_room(DISK, size):
                self._files[record.serial] = self.tiers.open_to_append(record)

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

    def _open(self, number: int, planes: Sequence[bytes], placement: Placement) -> None:
        """Start a shard of kind `number` that takes at least the first of `planes`."""
        manifest, tier = self.catalog.manifest, placement.tier
        kind = manifest.kinds[number]
        codec = self._codec if kind.plane_bytes else NO_CODEC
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

    def _reference(self, number: int, planes: Sequence[bytes], name: str) -> tuple[int, bytes]:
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
        self.catalog.descriptions.clear()
        self._index.reset(self._stored_planes())
        index = self._index.for_kernel(self.catalog.manifest.next_serial)
        for shard in self.reader.shards.values():
            entries = shard.table[: self.catalog.as_sealed(shard.record).planes]
            kernel.file_entries(index, shard.record.kind, entries.view(np.uint8), shard.first_id)

    def seal(self, record: ShardRecord) -> None:
        sealed = self.catalog.as_sealed(record)
        if not sealed.planes:
            self.retire([record])
            return
        self.catalog.publish_shards(self._listed_with(sealed))
        self._close_files(kept=self._files.keys() - {record.serial})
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
            self._close_files(kept=self._files.keys() - gone.keys())
            for record in gone.values():
                self.tiers.remove(record)
