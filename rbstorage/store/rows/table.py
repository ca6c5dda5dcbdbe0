"""The rows of a live store, and the commit that changes them all or not at all.

The table alone changes the columns and the tally, and its callers hold the lock. By the time of a
commit the new planes are in the pool, so what is left is to copy values and ids into the columns:

1. If the write replaces rows, a redo record of it is written first. From then on it is certain to
   land: whoever finds it cut off makes it again from the record.
2. The values are copied. Rows that replace nothing need no record, because nobody reads them
   until the length covers them.
3. One assignment of the tally shows the new length, and counts the commit and any new columns.
4. The state file is brought up to date, which also makes the record obsolete.
"""

import contextlib
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from rbstorage.errors import warn
from rbstorage.format.manifest import Column, Manifest, as_bytes, column_digest
from rbstorage.format.redo import Change
from rbstorage.format.schema import Key, show_keys
from rbstorage.format.state import Tally
from rbstorage.pool import NoRoom, Tiers
from rbstorage.store.capacity.budget import Budget
from rbstorage.store.catalog import Catalog
from rbstorage.store.control import Header
from rbstorage.store.rows.allocation import ColumnAllocator
from rbstorage.store.rows.columns import (
    Origin,
    Schema,
    StaleViewError,
    View,
    map_column,
    unwritable,
)
from rbstorage.store.rows.hidden import BY_PATCH, BY_WRITER, PARTLY, HiddenRows
from rbstorage.store.rows.journal import NOWHERE, Journal
from rbstorage.store.rows.write import Write, column_values, unaliased
from rbstorage.units import format_size

_UNMAPPED = -1
_REPACKED_BYTES = 2**26


class Table:
    def __init__(
        self,
        header: Header,
        hidden_rows_fd: int,
        catalog: Catalog,
        journal: Journal,
        budget: Budget,
        tiers: Tiers,
    ) -> None:
        self._own, self._recorded, self._hidden_fd = header.table, header.journal, hidden_rows_fd
        self._catalog, self._journal, self._budget, self._tiers = catalog, journal, budget, tiers
        self.tally: Tally = header.table.tally
        self.unmap()

    def unmap(self) -> None:
        """Drop every mapping; `refresh` makes them again."""
        self._epoch = _UNMAPPED
        self.schema = Schema(Manifest("", "", "", ""))
        # By column number. Other owners only read them, but for the pool's compaction of ids.
        self.arrays: list[np.ndarray] = []
        self._hidden = HiddenRows(self._hidden_fd, 0)

    def refresh(self) -> None:
        """Map the columns again if any process has added, moved or dropped some."""
        if self._epoch != self._own.epoch:
            self.unmap()
            manifest = self._catalog.manifest
            self.arrays = [map_column(column, self._tiers) for column in manifest.columns]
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
        if origin is not None and origin != self._origin:
            raise StaleViewError

    def view(self, *, copy: bool) -> View:
        arrays = [array.copy() for array in self.arrays] if copy else self.arrays
        return View(self.schema, self.tally.length, arrays, self._origin, self.tally.commits)

    def take(self, rows: np.ndarray, columns: Sequence[Column]) -> list[np.ndarray]:
        return [self.arrays[column.number].take(rows, axis=0) for column in columns]

    def id_columns(self) -> list[np.ndarray]:
        """Flat views of the plane ids of every row that was ever touched."""
        columns = (column for column in self.schema.columns if column.kind is not None)
        return [self.arrays[each.number][: self.tally.high].reshape(-1) for each in columns]

    def ids_by_key(self, kind: int) -> dict[Key, np.ndarray]:
        """The plane ids of the written rows."""
        columns = (column for column in self.schema.columns if column.kind == kind)
        return {each.field.key: self.arrays[each.number][: self.tally.length] for each in columns}

    def add_columns(self, wanted: Manifest) -> None:
        """They count only once a commit follows. Raises NoRoom."""
        known = len(self._catalog.manifest.columns)
        allocator = ColumnAllocator(self._catalog.manifest, self._budget, self._tiers)
        reason = allocator.add(wanted)
        self._publish(replace(wanted, columns=tuple(allocator.columns)))
        if reason and (in_ram := [each for each in allocator.columns[known:] if each.in_ram]):
            self._warn_of_ram(
                in_ram, reason, f", which is enough for all {wanted.max_rows:,} steps"
            )

    def _warn_of_ram(self, columns: Sequence[Column], reason: str, for_how_long: str) -> None:
        keys, size = show_keys(c.field.key for c in columns), sum(c.size for c in columns)
        warn(
            f"{self._tiers.directory.path} has no room for {keys} ({reason}), so "
            f"{format_size(size)} go to RAM{for_how_long}. Such a buffer cannot be resumed after "
            "a kill: use rbstorage.save."
        )

    def overwrites(self, write: Write) -> bool:
        return len(write.rows) > 0 and write.low < self.tally.high

    def commit(self, write: Write, ids: dict[int, np.ndarray]) -> None:
        """`ids` has, for each kind, the id of every plane of the write. Raises NoRoom."""
        own, tally, overwrites = self._own, self.tally, self.overwrites(write)
        change = self._change_for(write, ids, overwrites)
        after = change.state.tally
        if self._budget.is_copy_on_write:
            self._make_writable(write.where, change)
        if not self._catalog.is_persisted:
            self._warn_of_metadata()
        try:
            if overwrites:
                self._journal.record(change)
            else:
                self._journal.prepare_for(change)
                tally.high = after.high
            self._apply(change, write.where)
        finally:
            # No call here: Ctrl-C could strike after it, before the assignment.
            write.landed = self._recorded.place != NOWHERE or tally.commits == after.commits
        own.revision += write.is_revision
        self._journal.clear()

    def _change_for(self, write: Write, ids: dict[int, np.ndarray], overwrites: bool) -> Change:
        columns, values = self.schema.columns, column_values(write, self.schema, ids)
        if write.whole and len(values) < len(columns):
            missing = [column for column in columns if column.number not in values]
            for column in missing:
                values[column.number] = np.zeros((len(write.rows), *column.row_shape), column.dtype)
            self._warn_of_missing(missing)
        if overwrites:
            values = {number: unaliased(array) for number, array in values.items()}
        written = BY_WRITER if write.whole else BY_PATCH if len(values) == len(columns) else PARTLY
        state = self._catalog.state()
        after = state.tally
        after.columns, after.high = len(columns), max(after.high, write.high)
        after.commits += 1
        if write.whole:
            after.length = self._length_after(write)
            after.rows_written += write.given_rows
        if write.moves_cursor and len(write.rows):
            after.last_step = int(write.rows[-1]) // self.schema.width
        return Change(state, write.rows, values, written)

    def _length_after(self, write: Write) -> int:
        """The written prefix: rows past a gap stay hidden until the gap is filled."""
        length, top = self.tally.length, max(self.tally.high, write.high)
        if write.high <= length:
            return length
        if isinstance(write.where, slice) and write.low <= length and write.high == top:
            return write.high
        length = self._hidden.first_gap(length, top, write.rows)
        if length < write.high and not self._own.warned_of_gap:
            self._own.warned_of_gap = True
            warn(
                f"Row {write.high - 1:,} is being written, but row {length:,} never was. The "
                f"length stays at {length:,} until the rows between are written."
            )
        return length

    def _warn_of_missing(self, missing: list[Column]) -> None:
        warned = self._own.warned_of_missing
        fresh = [c for c in missing if not warned[c.number] and not c.field.is_empty_container]
        for column in fresh:
            warned[column.number] = True
        if fresh:
            keys = show_keys(column.field.key for column in fresh)
            warn(f"{keys} is missing from this write, and reads as zero or None in its rows.")

    def _warn_of_metadata(self) -> None:
        if not self._own.warned_of_metadata:
            self._own.warned_of_metadata = True
            warn(
                "The metadata that rbstorage.resume needs cannot be written in "
                f"{self._tiers.directory.path}. The run goes on, but until there is room for it, "
                "the rows could not be reopened after a kill."
            )

    def _make_writable(self, where: slice | np.ndarray, change: Change) -> None:
        """Go on with copies in RAM of columns that their file system can no longer rewrite."""
        mapped = list(zip(self.schema.columns, self.arrays, strict=True))
        stuck = unwritable(mapped, where, change.values, self._budget)
        if not stuck:
            return
        manifest, shortage = self._catalog.manifest, stuck[min(stuck)]
        allocator = ColumnAllocator(manifest, self._budget, self._tiers)
        try:
            for number in stuck:
                allocator.move_to_ram(number, self.arrays[number][: self.tally.high])
        except NoRoom:
            raise shortage from None
        self._publish(replace(manifest, columns=tuple(allocator.columns)))
        with contextlib.suppress(OSError):
            self._tiers.remove_all_except(self._catalog.manifest.placed)
        moved = [manifest.columns[number] for number in stuck]
        self._warn_of_ram(moved, shortage.reason, " until the storage is closed")

    def _apply(self, change: Change, where: slice | np.ndarray) -> None:
        arrays, after = self.arrays, change.state.tally
        for number, values in change.values.items():
            arrays[number][where] = values
        if change.written and after.high > after.length:
            self._hidden.mark(change.rows[change.rows >= after.length], change.written)
        self._own.tally = after

    def finish_recorded_change(self) -> None:
        self.refresh()
        change = self._journal.pending(self.tally.commits)
        if change is not None:
            self._apply(change, change.rows)
            self._own.revision += 1

    def end_cut_off_write(self) -> None:
        """Unlist the columns that no commit has counted, and clear the journal."""
        manifest = self._catalog.manifest
        if len(manifest.columns) > self.tally.columns:
            self._publish(replace(manifest, columns=manifest.columns[: self.tally.columns]))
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
            self._own.tally = tally
            self._catalog.persist()

    def set_position(self, last_step: int, rows_written: int) -> None:
        self.tally.last_step, self.tally.rows_written = last_step, rows_written

    def set_revision(self, revision: int) -> None:
        self._own.revision = revision

    def empty(self) -> bool:
        """Drop the rows. Returns whether their ids are gone too, so that no plane is in use."""
        own, tally = self._own, self.tally
        own.times_emptied += 1
        self._hidden.forget(tally.high)
        own.tally = Tally(tally.columns, 0, tally.high, -1, 0, tally.commits + 1)
        own.warned_of_gap = own.warned_of_metadata = False
        self._catalog.persist()
        with contextlib.suppress(NoRoom):  # Then the frames stay until their rows are overwritten.
            for ids in self.id_columns():
                self._budget.before_writing(ids)
                ids[...] = 0
            tally.high = 0
        return not tally.high

    def reset(self) -> None:
        """Drop the rows and the schema, and unlist every file."""
        own, catalog = self._own, self._catalog
        catalog.withdraw()
        self._hidden.forget(self.tally.high)
        self._journal.discard()
        # A redo record applies if it is one commit ahead, so skip past the one on disk.
        own.tally = Tally(last_step=-1, commits=self.tally.commits + 2)
        own.warned_of_gap = own.warned_of_metadata = False
        own.warned_of_missing[:] = [False] * len(own.warned_of_missing)
        self._publish(replace(catalog.blank(), next_serial=catalog.manifest.next_serial))

    def load_rows(self, number: int, start: int, stored: np.ndarray) -> None:
        """Copy values or ids into a column of a table that has no rows yet. Raises NoRoom."""
        part = self.arrays[number][start : start + len(stored)]
        self._budget.before_writing(part)
        part[...] = stored

    def show_loaded(self, length: int) -> None:
        self._own.tally = Tally(len(self.arrays), length, length, -1, 0, self.tally.commits + 1)

    def take_over(self, manifest: Manifest, tally: Tally, redo: Change | None, doubt: bool) -> None:
        """Go on with an earlier run's columns. If this is cut off, it is safe to repeat."""
        for column in (column for column in manifest.columns if column.size):
            array = map_column(column, self._tiers)
            if redo and column.number in redo.values:
                array[redo.rows] = redo.values[column.number]
            # Hidden rows may refer to frames that were never recorded.
            if column.kind is not None and array[tally.length :].any():
                array[tally.length :] = 0
        self._journal.adopt_file()
        self._journal.set_in_doubt(doubt)
        length = manifest.in_whole_steps(tally.length)
        # As in `reset`, `commits` skips past the redo record that is on disk.
        self._own.tally = Tally(
            tally.columns, length, length, tally.last_step, tally.rows_written, tally.commits + 2
        )
        self._publish(manifest)

    def repack(self, kept: np.ndarray, flagged: np.ndarray, flags: Sequence[Column]) -> None:
        """Keep only the rows `kept`, in that order, and set `flags` in the new rows `flagged`.

        It works in place, with no record, so the rows must be marked as in doubt until it ends.
        """
        tally, step = self.tally, max(_REPACKED_BYTES // self.tally.length, 1)
        for column, array in zip(self.schema.columns, self.arrays, strict=True):
            self._budget.before_writing(array[: tally.length])
            rows = as_bytes(array[: tally.length]).reshape(tally.length, column.row_bytes)
            for at in range(0, column.row_bytes, step):
                rows[: len(kept), at : at + step] = rows[kept, at : at + step]
            rows[len(kept) :] = 0
            if column in flags:
                array[flagged] = 1
        tally.length = tally.high = len(kept)
        tally.last_step = len(kept) // self.schema.width - 1
        self._journal.set_in_doubt(False)

    def remove_journal(self) -> None:
        self._journal.remove_file()

    def freeze(self) -> None:
        """For closing: move columns from RAM to disk where they fit, and record their digests."""
        manifest, length = self._catalog.manifest, self.tally.length
        allocator = ColumnAllocator(manifest, self._budget, self._tiers)
        for column in (column for column in manifest.columns if column.in_ram):
            allocator.move_to_disk(column.number, self.arrays[column.number][:length])
        pairs = zip(allocator.columns, self.arrays, strict=True)
        columns = (replace(column, digest=column_digest(array[:length])) for column, array in pairs)
        self._catalog.publish(replace(manifest, columns=tuple(columns)))
