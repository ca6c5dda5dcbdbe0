"""Replacing a store, by a load or by a first write with `existsok`, without risking the old one.

The *previous* store is only set aside: its files move into a folder, and its part of the arena is
left alone. It is removed once the new one is whole and synced. If the change is cut off before
that, recovery puts it back. After a kill, the next run to lock the directory does.

A replacement begins and ends within one `StoreLock.change`, so nobody else sees it half made.
"""

import contextlib
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TypeVar

from rbstorage.errors import StorageFullError
from rbstorage.format import files
from rbstorage.format.paths import DIGESTS_FILE
from rbstorage.format.state import Tally
from rbstorage.format.versions import dump_manifest, load_manifest
from rbstorage.pool import Pool
from rbstorage.store.capacity.manager import SpaceManager
from rbstorage.store.catalog import Catalog
from rbstorage.store.control import ReplacementPart
from rbstorage.store.rows.table import Table
from rbstorage.store.scratch.directory import ScratchDirectory
from rbstorage.system import io
from rbstorage.units import format_size

T = TypeVar("T")

# What the previous store is. Zero means that no replacement is under way.
_NOTHING, _EARLIER_RUN, _THIS_RUN = 1, 2, 3


class Replacement:
    """Callers are inside `StoreLock.change`. `manifest_fd` keeps the previous manifest."""

    def __init__(
        self,
        own: ReplacementPart,
        manifest_fd: int,
        scratch: ScratchDirectory,
        catalog: Catalog,
        table: Table,
        pool: Pool,
        space: SpaceManager,
    ) -> None:
        self._own, self._manifest_fd, self._directory = own, manifest_fd, scratch.directory
        self._scratch, self._catalog, self._table = scratch, catalog, table
        self._pool, self._space, self._budget = pool, space, space.budget

    @property
    def is_under_way(self) -> bool:
        return bool(self._own.previous)

    @property
    def is_kept(self) -> bool:
        """Whether the new store is certain to stay."""
        return self._own.is_ending and not files.has_previous(self._directory)

    def begin(self, column_bytes: int, frame_bytes: int) -> None:
        """Go on with a blank store, which is expected to take so much new disk."""
        own, scratch = self._own, self._scratch
        if self.is_under_way:  # Two buffers of an ensemble share the storage.
            self.start_afresh()
            return
        has_previous = self._table.tally.columns or (
            not scratch.is_claimed and scratch.has_earlier_store()
        )
        if not has_previous or not self._is_kept_meanwhile(column_bytes, frame_bytes):
            scratch.claim()
            own.previous = _NOTHING
            self.start_afresh()
        elif scratch.is_claimed:
            self._set_aside_own_store()
        else:
            scratch.location.take()
            own.previous = _EARLIER_RUN
            self._set_files_aside()
            scratch.begin_blank()

    def _is_kept_meanwhile(self, column_bytes: int, frame_bytes: int) -> bool:
        """Return whether the previous store can stay until the new one is whole.

        It goes first only if the new store fits in its space and not beside it, and this run has
        no rows. The user has then asked to overwrite an earlier run's, and there is no other way.
        """
        budget, size = self._budget, column_bytes + frame_bytes
        budget.reservation.lend()
        beside, instead = budget.room_for_another_store(
            files.bytes_freed_by_removal(self._directory)
        )
        if not self._table.tally.length:
            fits_beside = size <= beside.disk_bytes and budget.reservation.can_allocate(size)
            if not self._scratch.is_claimed:
                budget.reservation.remove_file()
            gains_disk = size <= instead.disk_bytes or instead.disk_bytes > beside.disk_bytes
            return fits_beside or not gains_disk or size > instead.total_bytes
        # Frames can wait in RAM until the old ones are gone, but a column would stay there.
        if beside.disk_bytes < column_bytes <= instead.disk_bytes:
            raise StorageFullError(
                f"The present rows are kept until the load is done, so it needs "
                f"{format_size(column_bytes, beside=beside.disk_bytes)} more, but "
                f"{self._directory.path} has {format_size(beside.disk_bytes, beside=column_bytes)} "
                "to spare. Nothing was changed. Make room, or "
                "give the present rows up first with rb.empty()."
            )
        return True

    def _set_aside_own_store(self) -> None:
        own, catalog = self._own, self._catalog
        catalog.require_persisted()
        text = dump_manifest(catalog.manifest)
        io.write_at(self._manifest_fd, 0, [text])
        own.manifest_bytes, own.tally, own.fills = (
            len(text),
            self._table.tally,
            catalog.state().fills,
        )
        self._budget.reservation.release()
        own.previous = _THIS_RUN
        catalog.protect_arena()
        if files.has_data(self._directory):
            self._set_files_aside()
        self._space.reset()
        self._table.reset()
        self._pool.unmap()

    def _set_files_aside(self) -> None:
        self._budget.expect_freed(files.bytes_freed_by_removal(self._directory))
        self._forget_files()
        try:
            files.set_aside(self._directory)
        except OSError as error:
            if not io.is_disk_full(error):
                raise
            raise StorageFullError(
                f"{self._directory.path} has no room even for the folder that would keep its "
                "present rows until they are replaced. Nothing was changed. Make room."
            ) from None

    def _forget_files(self) -> None:
        self._catalog.forget_files()
        self._table.forget_journal()

    def sync(self) -> None:
        """Before `keep`, so that a power cut cannot cost both stores."""
        if self._catalog.manifest.role != "temporary" and files.has_previous(self._directory):
            files.sync_store(self._directory)

    def keep(self) -> None:
        """Keep the new store. From the rename of the previous one's folder on, that is certain."""
        if self.is_under_way:
            self._own.is_ending = True
            files.give_up_previous(self._directory)

    def reverse(self) -> bool:
        """After an `end` that `keeps_files`, have recovery put the earlier run's store back."""
        if not files.take_back_previous(self._directory):
            return False
        self._own.previous = _EARLIER_RUN
        return True

    def end(self, *, keeps_files: bool = False) -> None:
        """Remove whichever store is not kept. It can be cut off and repeated."""
        own = self._own
        if not own.previous:
            return
        own.is_ending = self.is_kept
        if own.is_ending:
            if not keeps_files:
                self.remove_previous()
        elif own.previous == _THIS_RUN:
            self._put_back_own_store()
        elif own.previous == _EARLIER_RUN:
            self._put_back_earlier_store()
        else:
            self.start_afresh()
        self._budget.expect_freed(0)
        self._catalog.release_arena()
        with contextlib.suppress(OSError):
            self._pool.tiers.free_arena_except(self._catalog.manifest.placed)
        own.previous, own.is_ending = 0, False

    def remove_previous(self) -> None:
        with contextlib.suppress(OSError):  # Closing tries again.
            files.remove_previous(self._directory)

    def _put_back_own_store(self) -> None:
        own, catalog = self._own, self._catalog
        manifest = load_manifest(io.read_at(self._manifest_fd, 0, own.manifest_bytes))
        self._space.reset()
        self._forget_files()
        files.put_back(self._directory)
        catalog.adopt_files()
        catalog.set_fills(own.fills)
        tally = Tally.from_buffer_copy(own.tally)
        tally.commits = self._table.tally.commits + 2  # Past any redo record on disk.
        next_serial = max(manifest.next_serial, catalog.manifest.next_serial)
        self._pool.unmap()
        self._table.take_over(replace(manifest, next_serial=next_serial), tally, doubt=False)
        self._space.take_up_shards()
        self._space.barriers.take_up_rows()

    def _put_back_earlier_store(self) -> None:
        if self._scratch.is_claimed:
            self._space.reset()
            self._table.reset()
            self._budget.reservation.release()
            self._scratch.unclaim()
        self._forget_files()
        files.put_back(self._directory)
        self._scratch.location.release()

    def start_afresh(self) -> None:
        """Drop the rows, the schema and their files. The directory stays ours."""
        self._space.reset()
        self._table.reset()
        self._budget.reservation.release()
        self._pool.unmap()
        self._pool.tiers.remove_unlisted()
        self._directory.remove(DIGESTS_FILE)


def keep_if_done(
    replacements: Sequence[Replacement], fill: Callable[[], T], undo: Callable[[], None]
) -> T:
    """Run `fill`, and keep the new stores that it has begun. Call `undo` if they are not kept."""
    try:
        result = fill()
        for step in (Replacement.sync, Replacement.keep):
            for replacement in replacements:
                step(replacement)
        return result
    except BaseException:
        if not any(replacement.is_kept for replacement in replacements):
            undo()
        raise
