"""Writing the rows of a live store as a checkpoint.

A sealed shard never changes, so a checkpoint on the same volume only hard-links it. Columns and
open shards are copied.
"""

import contextlib
import itertools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import xxhash

from rbstorage.errors import CorruptStoreError, StorageFullError, warn
from rbstorage.format.backends import BACKENDS
from rbstorage.format.manifest import as_bytes
from rbstorage.format.paths import MANIFEST_FILES, RESERVATION_FILE, STATE_FILE
from rbstorage.format.shards.record import ShardRecord
from rbstorage.format.shards.shard import PIECE_BYTES
from rbstorage.format.shards.writing import final_copy
from rbstorage.format.state import MAGIC, State, Tally, manifest_digest
from rbstorage.format.versions import dump_manifest
from rbstorage.options import Options
from rbstorage.pool import NoRoom, Pool
from rbstorage.snapshot import PinnedShards, Snapshot
from rbstorage.space.footprint import bookkeeping_bytes
from rbstorage.space.room import min_free_of
from rbstorage.store.capacity.manager import SpaceManager
from rbstorage.store.catalog import Catalog
from rbstorage.store.lock import StoreLock
from rbstorage.store.rows.table import Table
from rbstorage.system.directory import Directory
from rbstorage.system.io import Bytes, Piece
from rbstorage.terminal import progress_bar
from rbstorage.units import format_size

PutFile = Callable[[str, Iterable[Piece]], None]


class SaveRequest(NamedTuple):
    # The checkpoint that the new one will replace, which need not exist.
    previous: Path
    # The volume must have room for these too, which the caller will write.
    other_bytes: int


class Saver:
    """Callers hold the lock."""

    def __init__(
        self,
        catalog: Catalog,
        table: Table,
        pool: Pool,
        space: SpaceManager,
        lock: StoreLock,
        options: Options,
    ) -> None:
        self._lock = lock
        self._catalog, self._table, self._pool, self._space = catalog, table, pool, space
        self._directory, self._options = pool.tiers.directory, options
        self.pinned = PinnedShards()
        # The count of commits when this process last saved to a directory.
        self.saved_commits = -1

    def to_memory(self) -> dict[str, bytearray]:
        contents: dict[str, bytearray] = {}

        def put(name: str, pieces: Iterable[Piece]) -> None:
            content = contents[name] = bytearray()
            for offset, buffers in pieces:
                data = b"".join(buffers)
                content += bytes(max(offset - len(content), 0))
                content[offset : offset + len(data)] = data

        self._write(put, {})
        return contents

    def to_directory(self, path: Path, request: SaveRequest) -> None:
        target, other_bytes = Directory(path), request.other_bytes
        linked = self._link_within_room(target, request)
        size = self._bytes_to_copy(linked) + other_bytes
        with progress_bar("Saving", size) as advance:

            def counted(pieces: Iterable[Piece]) -> Iterator[Piece]:
                for offset, buffers in pieces:
                    yield offset, buffers
                    advance(sum(map(len, buffers)))

            self._write(lambda name, pieces: target.create(name, counted(pieces)), linked)
        if other_bytes:
            # A quota shows only when it is hit, and a long copy gives others time to fill the disk.
            target.reserve(RESERVATION_FILE, other_bytes)
            target.remove(RESERVATION_FILE)
        self.saved_commits = self._table.tally.commits

    def _link_within_room(self, target: Directory, request: SaveRequest) -> dict[int, ShardRecord]:
        """As `_link_shards`, and raise unless the volume has room for the rest."""
        previous, min_free = request.previous, self._options.limits.min_free or 0
        linked = self._link_shards(target, previous)

        def missing_bytes() -> int:
            size = self._bytes_to_copy(linked) + request.other_bytes
            return size - (target.probe().free_bytes - min_free)

        if missing_bytes() > 0 and target.device() == self._directory.device():
            for record in linked.values():
                target.remove(record.name)
            self._lock.change_while_held(self._shrink_ring)
            linked = self._link_shards(target, previous)
        if (missing := missing_bytes()) > 0:
            size = self._bytes_to_copy(linked) + request.other_bytes
            spare = max(size - missing, 0)
            raise StorageFullError(
                f"This checkpoint needs {format_size(size, beside=spare)} more, but {previous} has "
                f"{format_size(spare, beside=size)} to spare. Nothing there was changed: a "
                "checkpoint is removed only once the next is whole. Free some disk, or save to "
                "another."
            )
        return linked

    def _shrink_ring(self) -> None:
        """Give up the ring's garbage, and what it has preallocated."""
        shards = (record for record in self._catalog.manifest.shards if not record.in_ram)
        statuses = {record.serial: self._directory.status(record.name) for record in shards}
        # Compacting a shard that a checkpoint holds would only store its planes twice.
        linked = {serial for serial, status in statuses.items() if status and status.st_nlink > 1}
        self._space.budget.reservation.lend()
        with contextlib.suppress(NoRoom):
            self._space.drop_garbage(spared=linked)

    def _link_shards(self, target: Directory, previous: Path) -> dict[int, ShardRecord]:
        """Link what need not be copied: from the store itself, or from its previous checkpoint."""
        manifest, earlier, before = self._catalog.manifest, {}, Directory(previous)
        with contextlib.suppress(CorruptStoreError, OSError):
            saved = Snapshot.open(previous).manifest
            if saved.identity == manifest.identity:
                earlier = {record.serial: record for record in saved.shards}
        linked = {}
        for live in manifest.shards if self._table.tally.length >= manifest.width else ():
            old = earlier.get(live.serial)
            if manifest.is_final(live) and self._link(live, target):
                linked[live.serial] = live
            elif (
                old is not None
                and old.planes == self._catalog.as_sealed(live).planes
                and before.size(old.name) == old.size
                and target.link(old.name, before)
            ):
                linked[live.serial] = old
        return linked

    def _link(self, record: ShardRecord, target: Directory) -> bool:
        if target.device() != self._directory.device():
            return False
        self._catalog.expect_links([record.serial])
        return target.link(record.name, self._directory)

    def _bytes_to_copy(self, linked: dict[int, ShardRecord]) -> int:
        manifest, block_bytes = self._catalog.manifest, self._space.budget.block_bytes
        copied = (self._catalog.as_sealed(r) for r in manifest.shards if r.serial not in linked)
        size = sum(record.occupied_bytes(block_bytes) for record in copied)
        size += sum(
            self._table.tally.length * c.row_bytes + block_bytes for c in manifest.all_columns
        )
        return size + bookkeeping_bytes(manifest, block_bytes)

    def _write(self, put: PutFile, linked: dict[int, ShardRecord]) -> None:
        """`linked` are the shards that are in place already."""
        manifest, tally = self._catalog.manifest, self._table.tally
        length = manifest.in_whole_steps(tally.length)
        shards = []
        for record in map(self._catalog.as_sealed, manifest.shards if length else ()):
            if record.serial in linked:
                shards.append(linked[record.serial])
            elif record.planes:
                copy = final_copy(self._pool.reader.shards[record.serial], record)
                put(copy.record.name, copy.pieces())
                shards.append(copy.record)
        columns = []
        for column, array in zip(manifest.all_columns, self._table.arrays, strict=True):
            column, digest = replace(column, rows=length, ram_offset=None), xxhash.xxh3_128()
            if column.size:
                pieces = _hashed_pieces(as_bytes(array[:length]), digest.update)
                put(column.name, itertools.chain(pieces, column.trailer))
            columns.append(replace(column, digest=digest.hexdigest()))
        saved = manifest.with_columns(columns)
        saved = replace(saved, role="checkpoint", shards=tuple(shards), fingerprint="")
        text = dump_manifest(saved)
        counts = Tally(tally.columns, length, length, tally.last_step, tally.rows_written, 0)
        state = State(MAGIC, saved.version, 0, manifest_digest(text), clean=1, tally=counts)
        documents = {MANIFEST_FILES[0]: text, STATE_FILE: state.packed()}
        for name, text in (
            documents | BACKENDS[saved.backend].metadata_files(saved, counts)
        ).items():
            put(name, [(0, [text])])

    def pinned_bytes(self) -> int:
        return self.pinned.size(self._directory, self._catalog.manifest.identity)

    def warn_if_ring_cannot_turn(self, checkpoint: Path) -> None:
        """A linked shard frees nothing when the ring drops it, so one more lap needs new space."""
        if Directory(checkpoint).device() != self._directory.device():
            return
        sealed = (each for each in self._catalog.manifest.shards if each.sealed and not each.in_ram)
        linked_bytes = sum(record.occupied_bytes(0) for record in sealed)
        if not linked_bytes:
            return
        growth = self._space.outlook.need().peak_bytes - self._space.budget.held().disk_bytes
        size, volume = linked_bytes + max(growth, 0), self._directory.probe()
        spare = volume.free_bytes - min_free_of(self._options.limits, volume)
        if size > spare:
            has_ram = self._space.budget.room().ram_bytes >= size - spare
            outcome = "move to RAM" if has_ram else "raise StorageFullError"
            warn(
                f"The checkpoint keeps {format_size(linked_bytes)} of frames on disk after the "
                f"buffer overwrites them, so the buffer will need "
                f"{format_size(size, beside=spare)} more, but {self._directory.path} has "
                f"{format_size(max(spare, 0), beside=size)} to spare. It will "
                f"{outcome}. Save more often to the same path, or to another disk."
            )


def _hashed_pieces(data: np.ndarray, add_to_digest: Callable[[Bytes], None]) -> Iterator[Piece]:
    for offset in range(0, len(data), PIECE_BYTES):
        piece = data[offset : offset + PIECE_BYTES].data
        add_to_digest(piece)
        yield offset, [piece]
