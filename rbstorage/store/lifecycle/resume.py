"""Taking up the store that a closed or killed run left, in place.

A killed run's writes are all in the page cache, in order, so its files are trusted until the
machine restarts. Every check comes before the first change, so a refusal leaves them as they were.
"""

import uuid
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from rbstorage.errors import CorruptStoreError, StorageFullError, warn
from rbstorage.format import files
from rbstorage.format.manifest import FORMAT_VERSION, Column, Manifest
from rbstorage.format.paths import STATE_FILE
from rbstorage.format.placement import DISK
from rbstorage.format.schema import show_keys
from rbstorage.geometry import ring_shape
from rbstorage.options import Options
from rbstorage.pool import NoRoom, Pool
from rbstorage.snapshot import Folder, Snapshot, rows_in_ram, verify
from rbstorage.store.capacity.manager import SpaceManager
from rbstorage.store.catalog import Catalog
from rbstorage.store.directory import ScratchDirectory
from rbstorage.store.rows.table import Table
from rbstorage.system import io, process

EndFlags = Callable[[Sequence[Column]], list[Column]]

_INSTEAD = (
    "Nothing was changed. Load a checkpoint instead, with existsok=True or another scratch_dir."
)


@dataclass(frozen=True)
class Resumed:
    rows: int = 0
    renumbered: bool = False


class Resumer:
    """Callers are inside `StoreLock.change`. `abandon` closes the store without finishing it."""

    def __init__(
        self,
        scratch: ScratchDirectory,
        catalog: Catalog,
        table: Table,
        pool: Pool,
        space: SpaceManager,
        abandon: Callable[[], None],
        options: Options,
    ) -> None:
        self._scratch, self._directory, self._catalog = scratch, scratch.directory, catalog
        self._table, self._pool, self._space = table, pool, space
        self._abandon, self._options = abandon, options

    def resume(self, check: Callable[[Snapshot], None], end_flags: EndFlags) -> Resumed:
        scratch, tally = self._scratch, self._table.tally
        if scratch.is_claimed:
            if tally.length:
                raise RuntimeError("rbstorage.resume must come before the storage's first write.")
            return Resumed()
        scratch.location.acquire()
        try:
            scratch.refuse_checkpoint()
            left = None if scratch.is_blank() else self._inspect(check)
        except BaseException:
            scratch.location.release()
            raise
        if left is None:
            scratch.claim()
            return Resumed()
        try:
            self._take_over(left, end_flags)
        except BaseException:
            self._abandon()  # It is half taken over. A new storage can try again.
            raise
        if dropped := left.length - tally.length:
            warn(
                f"{dropped:,} of the {left.length:,} rows in {self._directory.path} had frames "
                f"only in RAM, and are dropped. The other {tally.length:,} are kept and "
                "renumbered, oldest first."
            )
        return Resumed(tally.length, renumbered=dropped > 0)

    def _inspect(self, check: Callable[[Snapshot], None]) -> Snapshot:
        if not self._directory.size(STATE_FILE):
            raise CorruptStoreError(
                f"{self._directory.label(STATE_FILE)} is missing or empty: it was removed, or the "
                f"run ended while the disk had no room for it. {_INSTEAD}"
            )
        left = Snapshot(Folder(self._directory))
        if reason := _reason_to_doubt(left):
            raise CorruptStoreError(
                f"{self._directory.path} cannot be resumed: {reason}. {_INSTEAD}"
            )
        self._check_options(left.manifest)
        verify(left)
        check(left)
        self._mend(left)
        return left

    def _check_options(self, left: Manifest) -> None:
        options = self._options
        same_size = ring_shape(options.max_size, left.shape[1:]) == left.shape
        for name, saved, given, is_same in (
            ("ndim", len(left.shape), options.ndim, len(left.shape) == options.ndim),
            ("max_size", left.max_rows, options.max_size, same_size),
            ("backend", left.backend, options.backend, left.backend == options.backend),
        ):
            if not is_same:
                remedy = f"Resume with {name}={saved!r}."
                if name != "ndim":
                    remedy += " To change that afterwards, load a checkpoint into a new storage."
                raise ValueError(
                    f"{self._directory.path} holds a store with {name}={saved!r}, but this storage "
                    f"has {name}={given!r}. {remedy}"
                )

    def _mend(self, left: Snapshot) -> None:
        try:
            for column in (column for column in left.manifest.columns if column.size):
                # A copy of a store may have holes, and filling one on a full disk is SIGBUS.
                self._directory.fill_holes(column.name, column.size)
            self._space.budget.claim_addresses(DISK, sum(item.size for item in left.on_disk))
            self._table.mend_columns(left.manifest, left.tally.length, left.redo)
        except (NoRoom, OSError) as error:
            if isinstance(error, OSError) and not io.is_no_space(error):
                raise
            raise StorageFullError(
                f"There is no room to take up {self._directory.path} ({error}). Make room, and "
                "resume again."
            ) from None

    def _take_over(self, left: Snapshot, end_flags: EndFlags) -> None:
        catalog, lost = self._catalog, rows_in_ram(left)
        lost = lost[lost < left.length]
        manifest = replace(
            left.manifest,
            version=FORMAT_VERSION,
            identity=uuid.uuid4().hex,
            role=catalog.manifest.role,
            boot_id=process.boot_id(),
            columns=tuple(replace(column, digest=None) for column in left.manifest.columns),
            shards=tuple(record for record in left.manifest.shards if not record.in_ram),
        )
        files.remove_backend_metadata(self._directory)
        self._space.budget.reservation.remove_file()
        catalog.adopt_files(left.state.manifest_slot)
        catalog.expect_links(record.serial for record in manifest.shards)
        self._table.take_over(manifest, left.tally, doubt=len(lost) > 0)
        self._scratch.mark_claimed()
        catalog.require_persisted()
        catalog.sync()  # After a power cut it must not say that it is clean.
        if len(lost):
            self._drop(left.oldest_first(), lost, end_flags(manifest.columns))
        self._pool.tiers.remove_unlisted()
        self._space.take_up_shards()
        catalog.persist()

    def _drop(self, oldest_first: np.ndarray, lost: np.ndarray, flags: list[Column]) -> None:
        """Drop each time step with a lost row. A run that needed RAM left no disk for a copy."""
        width = self._table.schema.width
        steps = oldest_first.reshape(-1, width)
        is_kept = ~np.isin(steps[:, 0] // width, lost // width)
        before_cut = np.repeat(np.append(~is_kept[1:], False)[is_kept], width).nonzero()[0]
        self._table.repack(steps[is_kept].reshape(-1), before_cut, flags)


def _reason_to_doubt(left: Snapshot) -> str | None:
    if in_ram := [column.field.key for column in left.manifest.columns if column.in_ram]:
        return f"the run kept {show_keys(in_ram)} in RAM"
    if left.manifest.boot_id != process.boot_id() and not left.is_clean:
        return (
            "it was not closed, and the machine has restarted since or is another one, so some "
            "writes may never have reached the disk"
        )
    if left.is_in_doubt:
        return (
            "the run ended while it changed rows with no redo record, so some may be half written"
        )
    return None
