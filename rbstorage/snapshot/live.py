"""The rows of a run that is alive, as they were at one moment.

The run overwrites its columns in place, and empties the file of each shard that it retires. So a
reader copies what it needs. It takes no lock and holds none of the run's files, so the run neither
waits for it nor loses any space to it.

The copy is made in *passes*. Each reads the run's state and its rows' records, and then takes the
rows that it lacks. It takes a row only if that matches its checksum, belongs to a write that had
landed in that state, and has all its planes in the copy. So no row is ever torn. Each pass has only
what was written during the one before to catch up with, and so they get short.

Once a pass has every row, and the next shows that none was edited in place meanwhile, the copy is
the store as it was in that pass's state. If the run never stops editing, the steps are still those
of that state, each as it was at some time in the last pass. Rows that cannot be had are dropped, as
those of a killed run are.
"""

import contextlib
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from rbstorage.errors import CorruptStoreError
from rbstorage.format.durability.checksums import CHECKSUM, NUMBER
from rbstorage.format.ids import IdLookup, serial_of
from rbstorage.format.manifest import CHECKSUMS, Column, Manifest, as_bytes
from rbstorage.format.schema import show_keys
from rbstorage.format.shards.record import ShardRecord
from rbstorage.format.shards.shard import PIECE_BYTES
from rbstorage.snapshot.copied_files import CopiedFiles
from rbstorage.snapshot.discover import PAUSE_SECONDS, ChangedError, open_live
from rbstorage.snapshot.row_checks import RowChecker, has_checksums, stored_records
from rbstorage.snapshot.snapshot import Snapshot
from rbstorage.snapshot.sources import FileView
from rbstorage.snapshot.survivors import Survivors

ChooseColumns = Callable[[Sequence[Column]], Sequence[Column]]
ChooseRows = Callable[[Snapshot], np.ndarray]

_MOST_PASSES, _MOST_PASSES_FOR_EDITS = 50, 8
# A row is damaged, and not just being written, if it fails in the very same way in so many passes.
_FAILURES_TO_BELIEVE = 4
_PIECE_BYTES = 2**22
# On sizes that are estimated while the run goes on writing.
_MARGIN = 1.25


class UnreadableRunError(RuntimeError):
    """A live run has no rows that another process can check, as when a column is in its RAM."""


def every_row(snapshot: Snapshot) -> np.ndarray:
    return np.arange(snapshot.length)


class LiveRows:
    """Follows the run in `root` from `first` on, until it has checked the rows of one moment.

    `run` is then the store at that moment. Raises ChangedError if the run replaces its store, or
    gives it other keys.
    """

    def __init__(self, root: Path, first: Snapshot, choose_rows: ChooseRows = every_row) -> None:
        _refuse_unchecked(root, first)
        self._root, self.run, self._choose_rows = root, first, choose_rows
        count = first.manifest.max_rows
        # The record of each row that has been taken, and zeros for the others.
        self._records = np.zeros((count, 2), np.uint64)
        self._is_in_ram = np.zeros(count, bool)
        # A digest of how each row last failed, and how often in a row it has failed so.
        self._faults, self._failures = np.zeros(count, np.uint64), np.zeros(count, np.uint8)
        self._follow()

    @property
    def damaged_rows(self) -> np.ndarray:
        return np.flatnonzero(self._failures[: self.run.length] >= _FAILURES_TO_BELIEVE)

    def _follow(self) -> None:
        is_whole = was_edited = False
        for passes in range(_MOST_PASSES + 1):
            run = self._look()
            with _ended_by_change(self._root, run):
                now = stored_records(run)
            mine = self._records[: run.length]
            is_same_write = (mine[:, NUMBER] == now[:, NUMBER]) & (mine[:, NUMBER] > 0)
            is_edited = bool((is_same_write & (mine[:, CHECKSUM] != now[:, CHECKSUM])).any())
            is_settled = not (is_edited or was_edited) or passes >= _MOST_PASSES_FOR_EDITS
            if (is_whole and is_settled) or passes == _MOST_PASSES:
                return
            self.run, was_edited = run, is_edited
            self._forget_replaced(now, is_edited)
            with _ended_by_change(self._root, run):
                is_whole = self._take_missing()

    def _look(self) -> Snapshot:
        run, known = open_live(self._root), self.run.manifest
        if run is None or _lineage(run.manifest) != _lineage(known):
            raise ChangedError.at(self._root)
        return run

    def _forget_replaced(self, now: np.ndarray, is_edited: bool) -> None:
        """A row that was overwritten only after the state was read is still right for the state."""
        written, mine = self.run.tally.rows_written, self._records[: len(now)]
        is_right = (mine == now).all(axis=1)
        if not is_edited:
            is_right |= (now[:, NUMBER] > written) & (mine[:, NUMBER] > max(written - len(now), 0))
        mine[~is_right | (mine[:, NUMBER] > written)] = 0
        self._records[len(now) :] = 0

    def _take_missing(self) -> bool:
        """Make one pass. Return whether no row is left that a later one might get."""
        wanted = self._choose_rows(self.run)
        rows = wanted[self._records[wanted, NUMBER] == 0]
        self._is_in_ram[:] = False
        if not len(rows):
            return True
        checker = RowChecker(self.run, self.run.manifest.columns)
        for piece in self._pieces(rows):
            self._take(piece, checker)
        failures = self._failures[rows[(self._records[rows, NUMBER] == 0) & ~self._is_in_ram[rows]]]
        if (failures > 1).any():
            time.sleep(PAUSE_SECONDS)  # The run may be in the midst of writing them.
        return bool((failures >= _FAILURES_TO_BELIEVE).all())

    def _pieces(self, rows: np.ndarray) -> Iterator[np.ndarray]:
        step = max(_PIECE_BYTES // self.run.manifest.stored_row_bytes, 1)
        return (rows[start : start + step] for start in range(0, len(rows), step))

    def _take(self, rows: np.ndarray, checker: RowChecker) -> None:
        run, manifest = self.run, self.run.manifest
        stored = [run.stored_rows(column, rows) for column in manifest.all_columns]
        records = stored[CHECKSUMS]
        true = checker.true_records(stored[:CHECKSUMS], records)
        is_sound = (true == records).all(axis=1) & (records[:, NUMBER] > 0)
        is_sound &= records[:, NUMBER] <= run.tally.rows_written
        faults = true[:, CHECKSUM] + records[:, CHECKSUM]
        in_ram = [record.serial for record in manifest.shards if record.in_ram]
        for ids in (stored[each.number] for each in manifest.columns if each.kind is not None):
            faults += ids.sum(axis=1).astype(np.uint64)
            self._is_in_ram[rows] |= np.isin(serial_of(ids), in_ram).any(axis=1)
        is_taken = self._keep(rows, stored, is_sound & ~self._is_in_ram[rows])
        self._records[rows[is_taken]] = records[is_taken]
        failures = np.where(faults == self._faults[rows], self._failures[rows], 0) + 1
        self._failures[rows] = np.where(is_taken | self._is_in_ram[rows], 0, failures)
        self._faults[rows] = faults

    def _keep(self, rows: np.ndarray, stored: list[np.ndarray], is_sound: np.ndarray) -> np.ndarray:
        """Keep what is needed of the sound rows, and return which rows that was done for."""
        return is_sound


class LiveCopy(LiveRows):
    """Also copies some `columns` of the rows, and their planes. Raises MemoryError."""

    def __init__(
        self,
        root: Path,
        first: Snapshot,
        columns: Sequence[Column],
        choose_rows: ChooseRows = every_row,
    ) -> None:
        _refuse_unchecked(root, first)
        self._columns = [column for column in columns if column.size]
        self._id_columns = [column for column in self._columns if column.kind is not None]
        # By serial, the shards as far as they are copied.
        self._shards: dict[int, ShardRecord] = {}
        with _ended_by_change(root, first):
            size = _bytes_to_copy(first, self._columns, choose_rows(first))
        frame_bytes = sum(record.occupied_bytes(0) for record in first.manifest.shards)
        # The run has yet to fill its ring, and needs some room to turn it.
        growth = first.manifest.max_rows / max(first.length, 1) * _MARGIN - 1
        self._files = CopiedFiles(root, int(size * _MARGIN), int(frame_bytes * growth))
        for column in first.manifest.all_columns:
            self._files.add(column.name, column.size)
            self._files.write(column.name, column.trailer)
        super().__init__(root, first, choose_rows)  # It makes the copy, so it comes last.

    def _keep(self, rows: np.ndarray, stored: list[np.ndarray], is_sound: np.ndarray) -> np.ndarray:
        used = {
            serial
            for column in self._id_columns
            for serial in np.unique(serial_of(stored[column.number][is_sound])).tolist()
        }
        for record in self.run.manifest.shards:
            if record.serial in used:
                # If it has been retired since, the next pass finds the rows' new ids.
                with contextlib.suppress(CorruptStoreError):
                    self._copy_shard(record)
        lookup = IdLookup(sorted((each.serial, each.planes) for each in self._shards.values()))
        for column in self._id_columns:
            is_sound &= ~lookup.find(stored[column.number])[1].any(axis=1)
        kept = np.flatnonzero(is_sound)
        runs = np.split(kept, np.flatnonzero(np.diff(rows[kept]) != 1) + 1) if len(kept) else []
        for column in self._columns:
            values, size = stored[column.number], column.row_bytes
            pieces = ((int(rows[run[0]]) * size, [as_bytes(values[run])]) for run in runs)
            self._files.write(column.name, pieces)
        return is_sound

    def _copy_shard(self, record: ShardRecord) -> None:
        """Copy the planes that the copy lacks. A shard only ever grows at its end."""
        known, source = self._shards.get(record.serial), self.run.source
        if known is not None and known.planes >= record.planes:
            return
        if known is not None and known.name == record.name:
            table_start, data_start = known.table_end, known.size
        else:
            table_start, data_start = 0, record.data_offset
        if self._files.size(record.name) is None:
            # The file of an open shard is already as long as it may get.
            self._files.add(record.name, max(source.size(record.name) or 0, record.size))
        if record.size > (self._files.size(record.name) or 0):
            raise ChangedError.at(self._root)
        view = FileView(source, record.name)
        for start, stop in ((table_start, record.table_end), (data_start, record.size)):
            for at in range(start, stop, PIECE_BYTES):
                self._files.write(record.name, [(at, [view[at : min(at + PIECE_BYTES, stop)]])])
        self._shards[record.serial] = record

    def survivors(self) -> Survivors:
        """Return the rows of the copy. The columns that were not asked for hold zeros."""
        run, manifest = self.run, self.run.manifest
        records = self._records[: run.length]
        self._files.write(manifest.all_columns[CHECKSUMS].name, [(0, [as_bytes(records)])])
        manifest = replace(
            manifest.with_columns(replace(each, digest=None) for each in manifest.all_columns),
            shards=tuple(self._shards[serial] for serial in sorted(self._shards)),
        )
        return Survivors.among(
            Snapshot(self._files, run.state, manifest),
            records,
            records[:, NUMBER] > 0,
            is_rebuilt=run.is_in_doubt,
            rows_in_ram=int(self._is_in_ram.sum()),
        )


def _lineage(manifest: Manifest) -> object:
    """Return what must stay the same for rows of two passes to belong together."""
    columns = [(column.field, column.ram_offset) for column in manifest.all_columns]
    return manifest.identity, manifest.role, manifest.history.times_emptied, columns


@contextlib.contextmanager
def _ended_by_change(root: Path, run: Snapshot) -> Iterator[None]:
    """A column that the run removes or replaces looks like a damaged one."""
    try:
        yield
    except CorruptStoreError:
        now = open_live(root)
        if now is None or _lineage(now.manifest) != _lineage(run.manifest):
            raise ChangedError.at(root) from None
        raise


def _refuse_unchecked(root: Path, run: Snapshot) -> None:
    in_ram = [column.field.key for column in run.manifest.all_columns if column.in_ram]
    if in_ram or not has_checksums(run):
        fault = f"keeps {show_keys(in_ram)} in its RAM" if in_ram else "has no row checksums"
        raise UnreadableRunError(
            f"The run in {root} {fault}, so its rows cannot be read while it is alive. Have it "
            "call rbstorage.save(rb, path), and read that path."
        )


def _bytes_to_copy(run: Snapshot, columns: Sequence[Column], rows: np.ndarray) -> int:
    used: set[int] = set()
    for column in (each for each in columns if each.kind is not None):
        for piece in np.array_split(rows, len(rows) * column.row_bytes // _PIECE_BYTES + 1):
            used.update(np.unique(serial_of(run.stored_rows(column, piece))).tolist())
    shards = (each for each in run.manifest.shards if each.serial in used and not each.in_ram)
    size = sum(record.occupied_bytes(0) for record in shards)
    size += len(rows) * sum(column.row_bytes for column in columns)
    return size + run.length * run.manifest.all_columns[CHECKSUMS].row_bytes
