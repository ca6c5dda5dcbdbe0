"""Leaving the directory: complete and synced, or with our files removed."""

import contextlib

from rbstorage.errors import StorageFullError, warn
from rbstorage.format import files
from rbstorage.format.backends import BACKENDS
from rbstorage.format.placement import DISK
from rbstorage.pool import Pool
from rbstorage.snapshot import manifest_in
from rbstorage.store.capacity.manager import SpaceManager
from rbstorage.store.catalog import Catalog
from rbstorage.store.rows.table import Table
from rbstorage.store.scratch.directory import ScratchDirectory
from rbstorage.system import io
from rbstorage.system.directory import Directory
from rbstorage.units import format_size


class Closer:
    """Only the process that made the store uses it."""

    def __init__(
        self,
        scratch: ScratchDirectory,
        catalog: Catalog,
        table: Table,
        pool: Pool,
        space: SpaceManager,
    ) -> None:
        self._scratch, self._directory, self._catalog = scratch, scratch.directory, catalog
        self._table, self._pool, self._space = table, pool, space
        self._kept_identity: str | None = None
        self._has_refused = False

    def refuse_to_lose_rows(self) -> None:
        """Raise, the first time only, if the disk has no room for what is in RAM."""
        catalog, budget = self._catalog, self._space.budget
        if self._has_refused or not any(item.in_ram for item in catalog.manifest.placed):
            return
        self._shrink()
        columns = [column.size for column in catalog.manifest.columns if column.in_ram]
        shards = (catalog.as_sealed(each) for each in catalog.manifest.shards if each.in_ram)
        size = sum(columns) + sum(each.occupied_bytes(0) for each in shards)
        spare = budget.spare(DISK)
        if size > spare and not budget.is_limited_by_option(DISK):
            self._has_refused = True
            raise StorageFullError(
                f"Closing would lose rows: {format_size(size, beside=spare)} of the buffer is in "
                f"RAM, and {self._directory.path} has {format_size(spare, beside=size)} to spare. "
                "The storage is still open. Free some disk, or call rbstorage.save with a path on "
                "another. To give those rows up, call close() again."
            )

    def _shrink(self) -> None:
        # Compaction needs disk, and columns that are in RAM need it more: every row is in them.
        in_ram = any(column.in_ram for column in self._catalog.manifest.all_columns)
        self._space.prepare_to_close(may_compact=not in_ram)

    def finish(self) -> None:
        """Put everything on disk, sync it, and only then mark the store as clean."""
        if self._table.tally.columns and not self._directory.is_lost():
            self._write_out()
        self._kept_identity = self._catalog.manifest.identity

    def _write_out(self) -> None:
        catalog, table, space = self._catalog, self._table, self._space
        space.budget.reservation.remove_file()
        files.remove_previous(self._directory)
        table.remove_journal()
        self._shrink()
        table.freeze()
        space.finalize_shards()
        manifest = catalog.manifest
        left = [column.size for column in manifest.columns if column.in_ram]
        left += [record.size for record in manifest.shards if not manifest.is_final(record)]
        if not left and not self._write_backend_metadata():
            left.append(space.budget.block_bytes)
        files.sync_store(self._directory)
        catalog.mark_clean()
        if not left and not catalog.is_persisted:
            warn(
                f"The metadata in {self._directory.path} could not be written when the storage was "
                "closed, so rbstorage.resume may refuse it, or lack its last rows."
            )
        if left:
            size = format_size(sum(left))
            warn(
                f"{self._directory.path} had no room for {size} when the storage was closed, so "
                "what is there is not the whole buffer. To keep everything, call rbstorage.save "
                "with a path on another disk before closing."
            )

    def _write_backend_metadata(self) -> bool:
        """False if there is no room for it."""
        manifest = self._catalog.manifest
        documents = BACKENDS[manifest.backend].metadata_files(manifest, self._table.tally)
        try:
            for name, text in documents.items():
                self._directory.create(name, [(0, [text])])
        except OSError as error:
            if not io.is_no_space(error):
                raise
            return False
        return True

    def leave(self, remove: bool, *, is_ours: bool) -> bool:
        """Free the RAM, and remove the store if need be. Returns whether files were removed."""
        scratch = self._scratch
        self._pool.tiers.free_arena_except(())
        if not is_ours:
            return False
        # A storage that never wrote leaves an earlier run's store alone.
        has_rows = scratch.is_claimed and self._table.tally.columns
        is_blank = not has_rows and scratch.is_abandoned()
        if is_blank or (remove and scratch.is_claimed):
            scratch.location.remove_store()
            return True
        return False

    def remove_after_closing(self) -> bool:
        """Remove the files that `finish` left, unless another run has taken them since."""
        identity, self._kept_identity = self._kept_identity, None
        if identity is None or not files.has_data(Directory(self._directory.path)):
            return False
        location = self._scratch.location.reopened(create=True)
        with contextlib.closing(location.directory):
            if not location.try_acquire():
                return False
            manifest = manifest_in(location.directory)
            if manifest is None or manifest.identity != identity:
                location.release()
                return False
            location.remove_store()
        return True
