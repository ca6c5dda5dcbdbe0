"""The rows of a live store: its columns and its tally.

The kernel's `commit` writes rows. The table makes and maps the columns for it, and makes the rare
changes: it finishes a change from its redo record, undoes a write, and fills, moves or drops rows
for a load, a resume or `empty`. Its callers hold the lock.

Two others write to columns. Compaction replaces ids with others that mean the same planes, and
`resume` mends an earlier run's files before the table takes them over.
"""

import contextlib
from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from rbstorage import kernel
from rbstorage.format import owners
from rbstorage.format.durability.checksums import NUMBER, seed_of
from rbstorage.format.durability.redo import Change
from rbstorage.format.manifest import CHECKSUMS, Column, Manifest
from rbstorage.format.paths import REDO_FILE, STATE_FILE
from rbstorage.format.state import Tally
from rbstorage.pool import NoRoom, Pool
from rbstorage.store.capacity.budget import Budget
from rbstorage.store.catalog import Catalog
from rbstorage.store.control import Header
from rbstorage.store.rows.allocation import ColumnAllocator, map_rows
from rbstorage.store.rows.assigning import (
    assign,
    make_sure_of,
    set_rows,
    unwritable,
    zero_rows,
)
from rbstorage.store.rows.checksums import Checksums
from rbstorage.store.rows.hidden import BY_PATCH, PARTLY, HiddenRows
from rbstorage.store.rows.journal import Journal
from rbstorage.store.rows.notices import Notices, warn_of_ram
from rbstorage.store.rows.schema import Origin, Schema, StaleViewError, View, in_bounds

_UNMAPPED = -1


class Table:
    def __init__(
        self,
        header: Header,
        hidden_rows_fd: int,
        catalog: Catalog,
        journal: Journal,
        budget: Budget,
        pool: Pool,
    ) -> None:
        self._own, self._hidden_fd = header.table, hidden_rows_fd
        self._catalog, self._journal, self._budget = catalog, journal, budget
        self._pool, self._tiers, self._reader = pool, pool.tiers, pool.reader
        self.tally: Tally = header.table.tally
        self.notices = Notices(header.table.notices)
        self.unmap()

    def unmap(self) -> None:
        """Drop every mapping; `refresh` makes them again."""
        self._catalog.descriptions.clear()
        self.schema = Schema(Manifest("", "", "", ""), _UNMAPPED)
        # By column number. Other owners only read them, but for the pool's compaction of ids.
        self.arrays: list[np.ndarray] = []
        self._checksums = Checksums((), (), self._reader)
        self._hidden = HiddenRows(self._hidden_fd, 0)

    def refresh(self) -> None:
        """Map the columns again if any process has added, moved or dropped some."""
        if self.schema.epoch != self._own.epoch:
            self.unmap()
            manifest = self._catalog.manifest
            self.arrays = [map_rows(column, self._tiers) for column in manifest.all_columns]
            self._checksums = Checksums(manifest.columns, self.arrays, self._reader)
            self._hidden = HiddenRows(self._hidden_fd, manifest.max_rows)
            self.schema = Schema(manifest, self._own.epoch)

    def _publish(self, manifest: Manifest) -> None:
        self._own.epoch += 1
        self._catalog.publish(manifest)
        self.refresh()

    @property
    def revision(self) -> int:
        return int(self._own.revision)

    @property
    def _origin(self) -> Origin:
        return Origin(self.schema.identity, self._own.times_emptied)

    def check_origin(self, origin: Origin | None) -> None:
        if origin is not None and origin not in (self._origin, self._origin.of_any_rows):
            raise StaleViewError

    def view(self) -> View:
        return View(self.schema, self.tally.length, self._origin, self.tally.commits)

    def oldest_number(self) -> int:
        return int(self.arrays[CHECKSUMS][: self.tally.length, NUMBER].min())

    def take(
        self, rows: np.ndarray, columns: Sequence[Column], length: int | None = None
    ) -> list[np.ndarray]:
        """Copy `rows`. They must lie below `length` if that is given, or else within the ring.

        A negative one counts from there. Raises IndexError.
        """
        arrays = self.arrays
        wanted = [arrays[column.number] for column in columns]
        length = len(arrays[CHECKSUMS]) if length is None else length
        while (copies := kernel.take(wanted, rows, length)) is None:
            rows = in_bounds(rows, length, 0)
        return copies

    def id_columns(self) -> list[np.ndarray]:
        """Flat views of the plane ids of every row that was ever touched."""
        columns = (column for column in self.schema.columns if column.kind is not None)
        return [self.arrays[each.number][: self.tally.high].reshape(-1) for each in columns]

    def add_columns(self, wanted: Manifest) -> None:
        """They count only once a commit follows. Raises NoRoom."""
        known = self._catalog.manifest.all_columns
        allocator = ColumnAllocator(self._catalog.manifest, self._budget, self._tiers)
        reason = allocator.add(wanted)
        self._publish(allocator.manifest)
        in_ram = [c for c in allocator.manifest.all_columns if c.in_ram and c not in known]
        if reason and in_ram:
            how_long = f", which is enough for all {wanted.max_rows:,} steps"
            warn_of_ram(self._tiers.directory.path, in_ram, reason, how_long)

    def for_kernel(self) -> Any:
        """Return the kernel's description of the store, from which it commits."""
        catalog, directory = self._catalog, self._tiers.directory
        manifest, may_copy = catalog.manifest, not self._budget.rewrites_in_place
        columns = [
            kernel.ColumnRows(
                rows,
                seed_of(column),
                kernel.NO_KIND if column.kind is None else column.kind,
                may_copy and not column.in_ram,
            )
            for column, rows in zip(manifest.all_columns, self.arrays, strict=True)
        ]
        return kernel.describe_ring(
            self._pool.for_kernel(),
            columns,
            self.schema.columns_by_kind,
            hidden=self._hidden.marks,
            width=manifest.width,
            generation=catalog.generation,
            files_epoch=catalog.files_epoch,
            version=manifest.version,
            state_fd=directory.kept_fd(STATE_FILE),
            redo_fd=directory.kept_fd(REDO_FILE),
            ram_redo_fd=self._journal.ram_fd,
            lock_fd=directory.lock.fd,
            most_kept_record_bytes=self._journal.most_kept_bytes,
            lease_seconds=owners.HEARTBEAT_SECONDS,
        )

    def undo(self, rows: np.ndarray, before: Tally, replaced: memoryview) -> None:
        """Record a change that takes the last commit back. Recovery must follow, to make it.

        `replaced` has what the `rows` held, a column at a time, or nothing if they were new.
        """
        # Without their checksums, rows do not count as written.
        values: dict[int, np.ndarray] = {CHECKSUMS: np.zeros((len(rows), 2), np.uint64)}
        for column in self._catalog.manifest.all_columns if len(replaced) else ():
            size, shape = len(rows) * column.row_bytes, (len(rows), *column.row_shape)
            values[column.number] = np.frombuffer(replaced[:size], column.dtype).reshape(shape)
            replaced = replaced[size:]
        for number in values:
            make_sure_of(self.arrays[number], rows, self._budget)
        before.high, before.commits = self.tally.high, self.tally.commits + 1
        self._catalog.require_persisted()
        self._journal.record(Change(self._catalog.state(before), rows, values, PARTLY))
        self._hidden.forget(rows[rows >= before.length])

    def make_writable(self, where: slice | np.ndarray, numbers: Collection[int]) -> None:
        """Move to RAM the columns whose file system has no room to rewrite rows. Raises NoRoom."""
        manifest = self._catalog.manifest
        stuck = unwritable(manifest.all_columns, self.arrays, where, numbers, self._budget)
        if not stuck:
            return
        shortage = stuck[min(stuck)]
        allocator = ColumnAllocator(manifest, self._budget, self._tiers)
        try:
            for number in stuck:
                allocator.move_to_ram(number, self.arrays[number][: self.tally.high])
        except NoRoom:
            raise shortage from None
        self._publish(allocator.manifest)
        with contextlib.suppress(OSError):
            self._tiers.remove_unlisted()
        moved = [manifest.all_columns[number] for number in stuck]
        warn_of_ram(
            self._tiers.directory.path, moved, shortage.reason, " until the storage is closed"
        )

    def _apply(self, change: Change) -> None:
        rows, after = change.rows, change.state.tally
        for number, values in change.values.items():
            assign(self.arrays[number], rows, values, self._budget)
        if change.written and after.high > after.length:
            self._hidden.mark(rows[rows >= after.length], change.written)
        self._own.tally = after
        self._own.revision += 1

    def finish_recorded_change(self) -> None:
        change = self._journal.pending(self.tally.commits)
        if change is not None:
            self.refresh()
            self._apply(change)

    def end_cut_off_write(self) -> None:
        """Undo what a write that did not land has left, and clear the journal."""
        manifest = self._catalog.manifest
        if len(manifest.columns) > self.tally.columns:
            self._publish(manifest.with_first_columns(self.tally.columns))
        self.refresh()
        # Its rows may have got their checksums, by which `resume` would take them for written.
        unwritten = self._hidden.unwritten(self.tally.length, self.tally.high)
        with contextlib.suppress(NoRoom):
            set_rows(self.arrays[CHECKSUMS], unwritten, 0, self._budget)
        self._journal.clear()

    def set_length(self, length: int, *, trust: bool) -> None:
        tally, old = Tally.from_buffer_copy(self.tally), self.tally.length
        new = min(max(length, 0), self._catalog.manifest.max_rows)
        if new < old:
            self._hidden.mark(slice(new, old), BY_PATCH)
        elif new > old and not trust:
            new = self._hidden.first_unwritten(old, new)
        if new != old:
            tally.length, tally.high = new, max(tally.high, new)
            tally.rows_written += self._number_unnumbered(old, new)
            self._own.tally = tally
            self._catalog.persist()

    def _number_unnumbered(self, start: int, stop: int) -> int:
        """Rows that only an assignment or a view has filled count as written now."""
        rows = start + np.flatnonzero(self.arrays[CHECKSUMS][start:stop, NUMBER] == 0)
        self.make_writable(rows, [CHECKSUMS])
        self._checksums.number_in_place(rows, self.tally.rows_written + 1)
        return len(rows)

    def set_position(self, last_step: int, rows_written: int) -> None:
        self.tally.last_step, self.tally.rows_written = last_step, rows_written

    def set_revision(self, revision: int) -> None:
        self._own.revision = revision

    def empty(self) -> bool:
        """Drop the rows. Returns whether their ids are gone too, so that no plane is in use."""
        own, tally = self._own, self.tally
        self._hidden.forget(slice(tally.high))
        own.times_emptied += 1
        own.tally = Tally(tally.columns, 0, tally.high, -1, 0, tally.commits + 1)
        self.notices.forget_rows()
        self._catalog.persist()
        # After a failure, the frames stay until their rows are overwritten.
        with contextlib.suppress(NoRoom, OSError):
            self._catalog.require_persisted()
            for ids in (self.arrays[CHECKSUMS][: tally.high], *self.id_columns()):
                set_rows(ids, slice(None), 0, self._budget)
            tally.high = 0
        return not tally.high

    def reset(self) -> None:
        """Drop the rows and the schema, and unlist every file."""
        own, catalog = self._own, self._catalog
        HiddenRows(self._hidden_fd, catalog.manifest.max_rows).forget(slice(self.tally.high))
        self.unmap()
        self._journal.discard()
        # A redo record applies if it is one commit ahead, so skip past the one on disk.
        own.tally = Tally(last_step=-1, commits=self.tally.commits + 2)
        self.notices.forget_keys()
        self._publish(replace(catalog.blank(), next_serial=catalog.manifest.next_serial))

    def load_rows(self, number: int, start: int, stored: np.ndarray) -> None:
        """Copy values or ids into a column of a table that has no rows yet. Raises NoRoom."""
        set_rows(self.arrays[number], slice(start, start + len(stored)), stored, self._budget)

    def show_loaded(self, numbers: np.ndarray, last_step: int, rows_written: int) -> None:
        """Give the loaded rows these write numbers, and their checksums. Raises NoRoom."""
        length, records = len(numbers), np.column_stack([numbers, numbers]).astype(np.uint64)
        self.load_rows(CHECKSUMS, 0, records)
        self._checksums.number_in_place(np.arange(length), 0)
        rows_written, commits = max(rows_written, int(numbers.max(initial=0))), self.tally.commits
        columns = len(self.schema.columns)
        self._own.tally = Tally(columns, length, length, last_step, rows_written, commits + 1)

    def take_over(self, manifest: Manifest, tally: Tally, *, doubt: bool) -> None:
        """Go on with an earlier run's columns. With `doubt`, `end_doubt` must follow."""
        self._journal.adopt_file()
        self._journal.set_in_doubt(doubt)
        self._own.tally = tally
        self._publish(manifest)

    def room_for_redo(self) -> int:
        return self._journal.room()

    def replace_durably(self, rows: np.ndarray, values: dict[int, np.ndarray]) -> None:
        """Change some columns of `rows`, all or none even in a power cut. Raises NoRoom."""
        values = self._checksums.with_records(rows, values)
        for number in values:
            make_sure_of(self.arrays[number], rows, self._budget)
        after = Tally.from_buffer_copy(self.tally)
        after.commits += 1
        self._catalog.require_persisted()
        self._journal.record(change := Change(self._catalog.state(after), rows, values, PARTLY))
        manifest = self._catalog.manifest
        if syncs := manifest.role != "temporary":
            self._journal.sync()
        self._apply(change)
        if syncs:
            self._tiers.directory.sync_all(manifest.all_columns[number].name for number in values)
        self._journal.clear()

    def end_doubt(self, length: int, last_step: int) -> None:
        """Keep the first `length` rows. Raises NoRoom."""
        tally, columns = self.tally, self.schema.columns
        for number in (CHECKSUMS, *(each.number for each in columns if each.kind is not None)):
            zero_rows(self.arrays[number], length, tally.high, self._budget)
        tally.length, tally.high, tally.last_step = length, length, last_step
        self._journal.set_in_doubt(False)

    def forget_journal(self) -> None:
        self._journal.forget_file()

    def remove_journal(self) -> None:
        self._journal.remove_file()

    def freeze(self) -> None:
        """For closing: move the columns to the disk, and record their digests."""
        allocator = ColumnAllocator(self._catalog.manifest, self._budget, self._tiers)
        written = [array[: self.tally.length] for array in self.arrays]
        allocator.freeze(written)
        self._catalog.publish(allocator.manifest)
