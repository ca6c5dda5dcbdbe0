"""The rows of a live store, and the commit that changes them all or not at all.

The table alone changes the columns and the tally, and its callers hold the lock. By the time of a
commit the new planes are in the pool, so what is left is to copy values and ids into the columns:

1. If the write replaces rows, a redo record of it is written first. From then on it is certain to
   land: whoever finds it cut off makes it again from the record.
2. The values are copied, and the rows get their checksums. Rows that replace nothing need no
   record, because nobody reads them until the length covers them.
3. One assignment of the tally shows the new length, and counts the commit and any new columns.
4. The state file is brought up to date, which also makes the record obsolete.
"""

import contextlib
from collections.abc import Collection, Sequence
from dataclasses import replace

import numpy as np

from rbstorage.format.durability.checksums import NUMBER
from rbstorage.format.durability.redo import Change
from rbstorage.format.manifest import CHECKSUMS, Column, Manifest
from rbstorage.format.state import Tally
from rbstorage.pool import NoRoom, Pool
from rbstorage.store.capacity.budget import Budget
from rbstorage.store.catalog import Catalog
from rbstorage.store.control import Header
from rbstorage.store.rows.allocation import ColumnAllocator, map_rows
from rbstorage.store.rows.assigning import (
    assign_singly,
    assigner,
    make_sure_of,
    set_rows,
    unwritable,
    zero_rows,
)
from rbstorage.store.rows.checksums import Checksums
from rbstorage.store.rows.hidden import BY_PATCH, BY_WRITER, PARTLY, HiddenRows
from rbstorage.store.rows.journal import NOWHERE, Journal
from rbstorage.store.rows.notices import Notices, warn_of_ram
from rbstorage.store.rows.schema import Origin, Schema, StaleViewError, View
from rbstorage.store.rows.write import Before, Write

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
        self._own, self._recorded, self._hidden_fd = header.table, header.journal, hidden_rows_fd
        self._catalog, self._journal, self._budget = catalog, journal, budget
        self._tiers, self._reader = pool.tiers, pool.reader
        self.tally: Tally = header.table.tally
        self._notices = Notices(header.table.notices)
        self.unmap()

    def unmap(self) -> None:
        """Drop every mapping; `refresh` makes them again."""
        self._epoch = _UNMAPPED
        self.schema = Schema(Manifest("", "", "", ""))
        # By column number. Other owners only read them, but for the pool's compaction of ids.
        self.arrays: list[np.ndarray] = []
        self._checksums = Checksums((), (), self._reader)
        self._hidden = HiddenRows(self._hidden_fd, 0)

    def refresh(self) -> None:
        """Map the columns again if any process has added, moved or dropped some."""
        if self._epoch != self._own.epoch:
            self.unmap()
            manifest = self._catalog.manifest
            self.arrays = [map_rows(column, self._tiers) for column in manifest.all_columns]
            self._checksums = Checksums(manifest.columns, self.arrays, self._reader)
            self._hidden = HiddenRows(self._hidden_fd, manifest.max_rows)
            self.schema, self._epoch = Schema(manifest), self._own.epoch

    def _publish(self, manifest: Manifest) -> None:
        self._own.epoch += 1
        self._catalog.publish(manifest)
        self.refresh()

    def current_schema(self) -> Schema | None:
        """For use without the lock. None if the schema may be changing, or has changed."""
        epoch, schema = self._epoch, self.schema
        is_current = epoch == self._epoch == self._own.epoch
        return schema if is_current and len(schema.columns) == self.tally.columns else None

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

    def take(self, rows: np.ndarray, columns: Sequence[Column]) -> list[np.ndarray]:
        return [self.arrays[column.number].take(rows, axis=0) for column in columns]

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

    def overwrites(self, write: Write) -> bool:
        return len(write.rows) > 0 and write.low < self.tally.high

    def commit(self, write: Write, values: dict[int, np.ndarray]) -> None:
        """`values` are the write's stored rows, by column number. Raises NoRoom."""
        own, tally, catalog = self._own, self.tally, self._catalog
        is_complete = len(values) == len(self.schema.columns)
        if write.whole and not is_complete:
            self._add_missing(values, len(write.rows))
        written = BY_WRITER if write.whole else BY_PATCH if is_complete else PARTLY
        after = self._tally_after(write)
        first_number = after.rows_written - len(write.rows) + 1 if write.whole else 0
        if not self._budget.rewrites_in_place:
            self.make_writable(write.where, [*values, CHECKSUMS])
        if written and after.high > after.length:
            self._hidden.prepare()
        catalog.require_persisted()
        if not catalog.is_persisted:
            self._notices.metadata(self._tiers.directory.path)
        try:
            if self.overwrites(write):
                # The input may be a view of these very rows, or change between its two uses.
                values = self._checksums.copied_with_records(write.where, values, first_number)
                # Made only now, because it must name the manifest as it is on disk.
                self._journal.record(Change(catalog.state(after), write.rows, values, written))
            else:
                self._journal.prepare_for(len(write.rows), self.schema)
                tally.high = after.high
            self._apply(write.rows, write.where, values, written, after, first_number)
        finally:
            # No call here: Ctrl-C could strike after it, before the assignment.
            write.landed = self._recorded.place != NOWHERE or tally.commits == after.commits
        own.revision += 1
        self._journal.clear()

    def before(self, write: Write, upkeep: tuple[int, int]) -> Before:
        values = {}
        if self.overwrites(write):
            numbers = (*range(len(self.arrays) - 1), CHECKSUMS)
            values = {number: self.arrays[number].take(write.rows, axis=0) for number in numbers}
        return Before(Tally.from_buffer_copy(self.tally), values, upkeep)

    def undo(self, write: Write, before: Before) -> bool:
        """False unless `write` was the last commit. Recovery must follow, to drop any new keys."""
        if self.tally.commits != before.tally.commits + 1:
            return False
        # Without their checksums, rows do not count as written.
        values = before.values or {CHECKSUMS: np.zeros((len(write.rows), 2), np.uint64)}
        for number in values:
            make_sure_of(self.arrays[number], write.where, self._budget)
        after = Tally.from_buffer_copy(before.tally)
        after.high, after.commits = self.tally.high, self.tally.commits + 1
        self._catalog.require_persisted()
        try:
            self._journal.record(Change(self._catalog.state(after), write.rows, values, PARTLY))
        finally:
            write.landed = self._recorded.place == NOWHERE
        self._hidden.forget(write.rows[write.rows >= after.length])
        return True

    def _add_missing(self, values: dict[int, np.ndarray], row_count: int) -> None:
        missing = [column for column in self.schema.columns if column.number not in values]
        for column in missing:
            values[column.number] = np.zeros((row_count, *column.row_shape), column.dtype)
        self._notices.missing(missing)

    def _tally_after(self, write: Write) -> Tally:
        now, is_whole = self.tally, write.whole
        moves = write.moves_cursor and write.given_rows
        return Tally(
            len(self.schema.columns),
            self._length_after(write) if is_whole else now.length,
            max(now.high, write.high),
            write.rows.item(-1) // self.schema.width if moves else now.last_step,
            now.rows_written + write.given_rows * is_whole,
            now.commits + 1,
        )

    def _length_after(self, write: Write) -> int:
        """The written prefix: rows past a gap stay hidden until the gap is filled."""
        length, top = self.tally.length, max(self.tally.high, write.high)
        if write.high <= length:
            return length
        if isinstance(write.where, slice) and write.low <= length and write.high == top:
            return write.high
        length = self._hidden.first_gap(length, top, write.rows)
        if length < write.high:
            self._notices.gap(write.high - 1, length)
        return length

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

    def _apply(
        self,
        rows: np.ndarray,
        where: slice | np.ndarray,
        values: dict[int, np.ndarray],
        written: int,
        after: Tally,
        first_number: int = 0,
    ) -> None:
        """`where` is `rows`, or the same as a slice. `values` may bring the rows' checksums."""
        arrays, assign = self.arrays, assigner(self._budget)
        needs_checksums = CHECKSUMS not in values
        may_copy = needs_checksums and assign is not assign_singly
        sources = self._checksums.to_copy_on_the_way(values, len(rows)) if may_copy else {}
        for number, array in values.items():
            if number not in sources:
                assign(arrays[number], where, array)
        if needs_checksums:
            self._checksums.number_in_place(rows, first_number, sources)
        if written and after.high > after.length:
            self._hidden.mark(rows[rows >= after.length], written)
        self._own.tally = after

    def finish_recorded_change(self) -> None:
        change = self._journal.pending(self.tally.commits)
        if change is not None:
            self.refresh()
            self._apply(change.rows, change.rows, change.values, change.written, change.state.tally)
            self._own.revision += 1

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
        self._checksums.number_in_place(rows, self.tally.rows_written + 1, {})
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
        self._notices.forget_rows()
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
        self._notices.forget_keys()
        self._publish(replace(catalog.blank(), next_serial=catalog.manifest.next_serial))

    def load_rows(self, number: int, start: int, stored: np.ndarray) -> None:
        """Copy values or ids into a column of a table that has no rows yet. Raises NoRoom."""
        set_rows(self.arrays[number], slice(start, start + len(stored)), stored, self._budget)

    def show_loaded(self, numbers: np.ndarray, last_step: int, rows_written: int) -> None:
        """Give the loaded rows these write numbers, and their checksums. Raises NoRoom."""
        length, records = len(numbers), np.column_stack([numbers, numbers]).astype(np.uint64)
        self.load_rows(CHECKSUMS, 0, records)
        self._checksums.number_in_place(np.arange(length), 0, {})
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
        values = self._checksums.copied_with_records(rows, values)
        for number in values:
            make_sure_of(self.arrays[number], rows, self._budget)
        after = Tally.from_buffer_copy(self.tally)
        after.commits += 1
        self._catalog.require_persisted()
        self._journal.record(Change(self._catalog.state(after), rows, values, PARTLY))
        manifest = self._catalog.manifest
        if syncs := manifest.role != "temporary":
            self._journal.sync()
        self._apply(rows, rows, values, PARTLY, after)
        if syncs:
            self._tiers.directory.sync_all(manifest.all_columns[number].name for number in values)
        self._own.revision += 1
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
