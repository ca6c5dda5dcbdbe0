"""Making room for a checkpoint on the ring's own volume.

The previous checkpoint is normally removed only once the new one is whole. Where the volume is too
small for that, the ring first gives up its garbage and what it has preallocated.

If that is not enough, the previous checkpoint's rows go first, but only if `resume` would not have
chosen them anyway: the store is synced, and has more of the latest rows on disk, and at least half
of its own.
"""

import contextlib
from pathlib import Path

import numpy as np

from rbstorage.errors import CorruptStoreError, warn
from rbstorage.format import files
from rbstorage.format.durability.checksums import NUMBER, lead_in_latest_rows
from rbstorage.format.ids import serial_of
from rbstorage.format.manifest import CHECKSUMS
from rbstorage.options import Options
from rbstorage.pool import NoRoom
from rbstorage.snapshot import Snapshot, stored_records
from rbstorage.store.capacity.manager import SpaceManager
from rbstorage.store.catalog import Catalog
from rbstorage.store.lifecycle.sync import Syncer
from rbstorage.store.lock import StoreLock
from rbstorage.store.rows.table import Table
from rbstorage.system.directory import Directory


class RoomMaker:
    """Callers hold the lock."""

    def __init__(
        self,
        lock: StoreLock,
        catalog: Catalog,
        table: Table,
        space: SpaceManager,
        syncer: Syncer,
        options: Options,
    ) -> None:
        self._lock, self._catalog, self._table = lock, catalog, table
        self._space, self._syncer, self._directory = space, syncer, space.budget.directory
        self._outlives_run, self._has_warned = not options.auto_cleanup, False

    def shrink_ring(self) -> None:
        """Compacting a shard that a checkpoint holds would only store its planes twice."""
        shards = (record for record in self._catalog.manifest.shards if not record.in_ram)
        statuses = {record.serial: self._directory.status(record.name) for record in shards}
        linked = {serial for serial, status in statuses.items() if status and status.st_nlink > 1}

        def change() -> None:
            self._space.budget.reservation.lend()
            with contextlib.suppress(NoRoom):
                self._space.drop_garbage(spared=linked)

        self._lock.change(change)

    def give_up(self, previous: Path, missing_bytes: int) -> bool:
        """Remove the rows of the checkpoint `previous`, if that is safe and frees enough."""
        directory = Directory(previous)
        if files.bytes_freed_by_removal(directory) < missing_bytes or not self._is_ahead(previous):
            return False
        if any(map(directory.is_locked, files.data_files(directory))):
            return False  # A reader would keep the space.
        if not self._has_warned:
            self._has_warned = True
            warn(
                f"The volume has no room for two checkpoints, so the rows in {previous} are "
                "removed before the new ones are written. If the run is killed meanwhile, only "
                "rbstorage.resume gets its rows back. Save to another disk to avoid that."
            )
        self._syncer.flush()
        files.remove_store(directory)
        return True

    def _is_ahead(self, previous: Path) -> bool:
        manifest, length = self._catalog.manifest, self._table.tally.length
        is_kept = self._outlives_run and not self._directory.is_lost()
        if not is_kept or any(column.in_ram for column in manifest.all_columns):
            return False
        try:
            saved = stored_records(Snapshot.open(previous))[:, NUMBER]
        except CorruptStoreError:
            return False
        in_ram = [record.serial for record in manifest.shards if record.in_ram]
        is_on_disk = np.ones(length, bool)
        for column in (column for column in manifest.columns if column.kind is not None):
            ids = self._table.arrays[column.number][:length]
            is_on_disk &= ~np.isin(serial_of(ids), in_ram).any(axis=1)
        numbers = self._table.arrays[CHECKSUMS][:length, NUMBER][is_on_disk]
        lead = lead_in_latest_rows(
            numbers, self._table.tally.rows_written, saved, manifest.max_rows
        )
        return lead > 0 and 2 * len(numbers) >= length
