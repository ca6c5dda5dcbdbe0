"""Making the rows survive a power cut, on request and in the background.

A sync takes the lock only for moments, and flushes the files while writes go on. That is enough,
because `resume` checks each row: one that was being replaced meanwhile is either right or dropped.
"""

import contextlib
import math
import time

from rbstorage.errors import CorruptStoreError, warn
from rbstorage.format import files
from rbstorage.format.durability.sync_files import pack_digests
from rbstorage.format.manifest import Manifest
from rbstorage.format.paths import DIGESTS_FILE
from rbstorage.format.shards.salvage import stored_digest
from rbstorage.format.shards.shard import Shard
from rbstorage.options import Options
from rbstorage.snapshot import FileView, Folder, read_digests
from rbstorage.store.capacity.barriers import Barriers
from rbstorage.store.catalog import Catalog
from rbstorage.store.lock import StoreLock
from rbstorage.store.rows.table import Table
from rbstorage.store.scratch.lease import TakenOverError
from rbstorage.system.directory import Directory
from rbstorage.system.held_directory import HeldDirectory
from rbstorage.units import format_size

# The share of `sync_every` that a background sync may spend on the digests of shards.
_TIME_SHARE = 0.05


class Syncer:
    """It takes the lock where it needs it."""

    def __init__(
        self,
        lock: StoreLock,
        directory: HeldDirectory,
        catalog: Catalog,
        table: Table,
        barriers: Barriers,
        options: Options,
    ) -> None:
        self._lock, self._directory, self._catalog = lock, directory, catalog
        self._table, self._barriers, self._options = table, barriers, options
        self._has_warned = False
        # What a background sync met, until a call of the user's raises it.
        self.failure: Exception | None = None

    def sync(self) -> None:
        """Raises OSError."""
        manifest = self.flush(math.inf)
        if in_ram := sum(item.size for item in manifest.placed if item.ram_offset is not None):
            warn(
                f"Up to {format_size(in_ram)} of the buffer is in RAM, because "
                f"{self._directory.path} has no room, and no sync makes those rows survive. Free "
                "some disk, or use rbstorage.save with a path on another disk."
            )

    def sync_in_background(self) -> None:
        """It never raises, so that its thread lives to try again."""
        try:
            self._sync_or_warn()
        except Exception as error:
            # A store that is closed or taken over says so itself at the next call.
            if not self._lock.is_closed and not isinstance(error, TakenOverError):
                self.failure = error

    def _sync_or_warn(self) -> None:
        try:
            if self._table.tally.columns:
                self.flush((self._options.sync_every or 0) * _TIME_SHARE)
        except OSError as error:
            if not self._has_warned and not self._lock.is_closed:
                self._has_warned = True
                warn(
                    f"{self._directory.path} could not be synced ({error}). The run goes on, but "
                    "a power cut could cost rows of any age. Check the disk, and save a checkpoint."
                )

    def raise_failure(self) -> None:
        """Raise, once, what a background sync met."""
        failure, self.failure = self.failure, None
        if failure is not None:
            raise failure

    def flush(self, seconds_for_digests: float = 0) -> Manifest:
        """The part of a sync that writes to the disk. Returns the manifest that it began with."""

        def begin() -> tuple[Manifest, Directory]:
            if self._table.tally.columns:  # Otherwise the files may be an earlier run's.
                self._catalog.mend_schema_file()
                self._catalog.persist()
            self._barriers.promise_rows()
            return self._catalog.manifest, self._directory.duplicate()

        manifest, directory = self._lock.change(begin)
        files.sync_store(directory)
        self._record_digests(manifest, directory, time.monotonic() + seconds_for_digests)
        return manifest

    def _record_digests(self, manifest: Manifest, directory: Directory, deadline: float) -> None:
        """They spare a later `resume` the decoding of these shards."""
        source = Folder(directory)
        known, digests = read_digests(source), {}
        for record in filter(manifest.is_final, manifest.shards):
            if (key := (record.serial, record.size)) in known:
                digests[key] = known[key]
            elif record.compressed and time.monotonic() < deadline:
                shard = Shard(
                    record, manifest.kinds[record.kind], FileView(source, record.name), ""
                )
                with contextlib.suppress(CorruptStoreError):  # It has been freed meanwhile.
                    digests[key] = stored_digest(shard)
        if digests != known:
            with contextlib.suppress(OSError):
                pieces = [(0, [pack_digests(digests)])]
                self._lock.hold(lambda: self._directory.create(DIGESTS_FILE, pieces))
                directory.sync(DIGESTS_FILE)
