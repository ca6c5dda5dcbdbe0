"""The reading half of `Store`, on the files of a finished store. It needs no lock.

Its ring is exactly as long as the rows that there are. They keep the numbers that they had in the
run, unless some were lost: then they lie as `resume` would put them.

The first time that a process reads some keys of a row, it checks their stored values and ids
(`column_checks.py`), and the planes that the ids stand for (`CheckedKindReader`).
"""

import copy
import functools
import weakref
from collections import defaultdict
from collections.abc import Callable, Container, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple, NoReturn, TypeVar

import numpy as np

from rbstorage.format import files
from rbstorage.format.durability.checksums import NUMBER, steps_before_gaps
from rbstorage.format.manifest import Column, Manifest, as_bytes
from rbstorage.format.schema import Key
from rbstorage.format.shards.record import ShardRecord
from rbstorage.pool import CheckedKindReader, PlaneReader, Recycler, RowDecoder
from rbstorage.snapshot import ChooseColumns, CopiedFiles, Finished, Stats, has_checksums, stats_of
from rbstorage.store.read_only.column_checks import ColumnChecks
from rbstorage.store.read_only.files import MappedCopy, MappedFiles
from rbstorage.store.rows.schema import Origin, Patch, RowCopy, Rows, Schema, View, flat_rows
from rbstorage.store.write import Write
from rbstorage.system import memory, process
from rbstorage.system.directory import Directory
from rbstorage.system.io import OpenFile
from rbstorage.units import format_size

T = TypeVar("T")
_COMPARED_BYTES = 2**23
# Finds the column that holds the place of each row's time step in the ring, if there is one.
FindPlace = Callable[[Sequence[Column]], Column | None]


@dataclass(frozen=True)
class _Metadata:
    """All that reading needs beside the columns and shards. A child gets it from its parent."""

    root: Path
    state: bytes
    # Its `shape` is that of the rows that are kept.
    manifest: Manifest
    # The rows that a column's digest covers. They may end in a time step that is partly written.
    digested_rows: int
    last_step: int
    rows_written: int
    stats: Stats
    # The rows and the values, by column, of a write that a kill cut off.
    redo: tuple[np.ndarray, Mapping[int, np.ndarray]]
    # The stored row for each row, or None if it is the same.
    moved_from: np.ndarray | None
    place: Column | None
    # As `Finished.before_gaps`, for a store that was not closed. Otherwise None.
    before_gaps: np.ndarray | None
    # The columns that can be read, and those of them that a row consists of.
    readable: tuple[Column, ...]
    shown: tuple[Column, ...]
    # For the copy of a live run, where each file lies in it.
    offsets: Mapping[str, int] | None
    patches: tuple[Patch, ...] = ()


class ReadOnlyStore:
    """Threads can share it. A method that `Store` has too does the same here."""

    has_schema, is_in_call = True, False

    def __init__(
        self, metadata: _Metadata, source: process.OpenFiles | OpenFile | None = None
    ) -> None:
        """`source` is the files of the parent process, or the copy of a live run."""
        self._metadata, manifest = metadata, metadata.manifest
        self.root, self.state = metadata.root, metadata.state
        self.length, self.last_step = manifest.max_rows, metadata.last_step
        self.rows_written, self.is_copy = metadata.rows_written, metadata.offsets is not None
        self.stored_keys = [column.field.key for column in manifest.columns]
        self.readable = Schema(replace(manifest, columns=metadata.readable))
        self.schema = Schema(replace(manifest, columns=metadata.shown))
        self._files = mapped_files = _mapped(metadata, source)
        self._arrays: dict[int, np.ndarray] | None = {
            column.number: self._rows_of(column) for column in metadata.readable
        }

        def open_shard(record: ShardRecord) -> tuple[np.ndarray, str]:
            return mapped_files.mapped[record.name], str(metadata.root / record.name)

        self._reader = PlaneReader(lambda: manifest, open_shard, str(self.root))
        self._checked_reader = PlaneReader(
            lambda: manifest, open_shard, str(self.root), CheckedKindReader
        )
        # Their caches are filled now, since they are not made for threads to fill them.
        for kind in range(len(manifest.kinds)):
            self._reader.of_kind(kind)
            self._checked_reader.of_kind(kind)
        # Batches reuse the same memory, whichever reader fills them.
        self._checked_reader.recycler = self._reader.recycler
        written = {
            column.number: self._stored(column)[: metadata.digested_rows]
            for column in manifest.all_columns
            if column.size
        }
        self._checks = ColumnChecks(self.root, manifest, written, self._reader)
        # By the numbers of some columns, whether this process has checked each row in them.
        self._is_checked: dict[tuple[int, ...], np.ndarray] = defaultdict(
            functools.partial(np.zeros, self.length, bool)
        )
        # By number, private copies of the columns that have patches.
        self._patched: dict[int, np.ndarray] = {}
        self._twin: Callable[[], ReadOnlyStore | None] = lambda: None
        self._metadata, self.revision = replace(metadata, patches=()), 0
        self.show_patched(metadata.patches)

    @classmethod
    def open(
        cls, path: Path, find_place: FindPlace, choose: ChooseColumns = tuple
    ) -> "ReadOnlyStore":
        """Open the store at a user's `path`. Only the columns that `choose` gives can be read."""
        return Finished.open(path, lambda found: cls.of(found, find_place), choose)

    @classmethod
    def of(cls, found: Finished, find_place: FindPlace) -> "ReadOnlyStore":
        source = found.snapshot.source
        copy = source.file if isinstance(source, CopiedFiles) else None
        return cls(_metadata_of(found, find_place), copy)

    def show_only(self, keys: Container[Key]) -> None:
        """Have a row consist of these `readable` keys. `read` still gives the others."""
        shown = tuple(column for column in self.readable.columns if column.field.key in keys)
        self._metadata = replace(self._metadata, shown=shown)
        self.schema = Schema(replace(self._metadata.manifest, columns=shown))

    def _stored(self, column: Column) -> np.ndarray:
        data = self._files.mapped[column.name][: column.rows * column.row_bytes]
        return data.view(column.dtype).reshape(column.rows, *column.row_shape)

    def _rows_of(self, column: Column) -> np.ndarray:
        metadata = self._metadata
        if not column.size:
            return np.zeros((self.length, *column.row_shape), column.dtype)
        array, (redone, values) = self._stored(column), metadata.redo
        if column.number in values:
            array[redone] = values[column.number]
        array = array[: self.length] if metadata.moved_from is None else array[metadata.moved_from]
        if column == metadata.place and metadata.moved_from is not None:
            array.T[...] = np.arange(self.length) // self.schema.width
        return array

    @property
    def has_lost_rows(self) -> bool:
        """Whether rows were found to be lost when the store was opened."""
        return self._metadata.before_gaps is not None

    def before_gaps(self) -> np.ndarray:
        """As `Finished.before_gaps`."""
        metadata = self._metadata
        if metadata.before_gaps is not None:
            return metadata.before_gaps
        return steps_before_gaps(self.write_numbers(), self.rows_written, self.restarts())

    def write_numbers(self) -> np.ndarray:
        """Return a line for each time step, oldest first, or none if they are not known."""
        checksums, width = self._metadata.manifest.checksums, self.schema.width
        if self.has_lost_rows or checksums is None:
            return np.zeros((0, width), np.int64)
        numbers = self._stored(checksums)[: self.length, NUMBER].astype(np.int64)
        return np.roll(numbers.reshape(-1, width), -self.last_step - 1, axis=0)

    def restarts(self) -> tuple[int, ...]:
        return self._metadata.manifest.history.restarts

    def differences(
        self,
        first: Column,
        first_rows: np.ndarray,
        second: Column,
        second_rows: np.ndarray,
        most: int,
    ) -> np.ndarray | None:
        """Return the places at which two keys differ at these rows, or None past `most` of them.

        Frames are decoded only where their ids differ.
        """
        if (first.field.dtype, first.field.shape, first.layout) != (
            second.field.dtype,
            second.field.shape,
            second.layout,
        ):
            return None
        arrays, places = self._columns(), np.arange(len(first_rows))
        for row_bytes, read in (
            (first.row_bytes, lambda column, rows: arrays[column.number][rows]),
            (first.field.row_bytes, lambda column, rows: self.read(rows, [column])[0]),
        ):
            kept: list[int] = []
            for piece in np.array_split(places, len(places) * row_bytes // _COMPARED_BYTES + 1):
                ours, theirs = read(first, first_rows[piece]), read(second, second_rows[piece])
                differs = (as_bytes(ours) != as_bytes(theirs)).reshape(len(piece), row_bytes)
                kept += piece[differs.any(axis=1)].tolist()
                if len(kept) > most:
                    return None
            places = np.array(kept, np.int64)
        return places

    @property
    def patches(self) -> tuple[Patch, ...]:
        return self._metadata.patches

    def show_patched(self, patches: Sequence[Patch]) -> None:
        """Read the rows as if `patches` had been made. No file changes."""
        for column, rows, values in (patch for patch in patches if len(patch.rows)):
            (patched,) = self.read(slice(None), [column])
            patched[rows] = values
            self._patched[column.number] = patched
            self._metadata = replace(
                self._metadata, patches=(*self.patches, Patch(column, rows, values))
            )
            self.revision += 1

    def __reduce__(self) -> tuple[Any, ...]:
        """For another process on this machine, which opens the files through this one."""
        self._columns()
        return type(self), (self._metadata, self._files.for_child())

    @property
    def is_closed(self) -> bool:
        return self._arrays is None

    def _columns(self) -> dict[int, np.ndarray]:
        arrays = self._arrays
        if arrays is None:
            raise _closed_error()
        return arrays

    def take(self, coordinates: Sequence[np.ndarray], threads: int = 1) -> Rows:
        schema = self.schema
        rows = flat_rows(coordinates, schema.shape)
        schema.decoder.check_memory(rows.size)
        return Rows(schema, rows.shape, self._decode(rows.reshape(-1), schema.decoder, threads))

    def read(
        self,
        rows: np.ndarray | slice,
        columns: Sequence[Column],
        origin: Origin | None = None,
        growth: float = 1,
        threads: int = 1,
        recycler: Recycler | None = None,
    ) -> list[np.ndarray]:
        """A `recycler` supplies the memory that frames are decoded into."""
        decoder = RowDecoder(columns)
        count = len(range(self.length)[rows] if isinstance(rows, slice) else rows)
        decoder.check_memory(count, growth)
        return self._decode(rows, decoder, threads, recycler)

    def _decode(
        self,
        rows: np.ndarray | slice,
        decoder: RowDecoder,
        threads: int,
        recycler: Recycler | None = None,
    ) -> list[np.ndarray]:
        values = self._decode_stored(rows, decoder, threads, recycler)
        for place, number in enumerate(decoder.numbers if self._patched else ()):
            if number in self._patched:
                values[place] = self._patched[number][rows].copy()
        return values

    def _decode_stored(
        self, rows: np.ndarray | slice, decoder: RowDecoder, threads: int, recycler: Recycler | None
    ) -> list[np.ndarray]:
        try:
            reader, checked_reader, checks = self._reader, self._checked_reader, self._checks
        except AttributeError:
            raise _closed_error() from None
        if recycler is not None:
            reader, checked_reader = copy.copy(reader), copy.copy(checked_reader)
            reader.recycler = checked_reader.recycler = recycler
        arrays, numbers = self._columns(), decoder.numbers
        if isinstance(rows, slice):
            stored = [arrays[number][rows].copy() for number in numbers]
        else:
            stored = [arrays[number].take(rows, axis=0) for number in numbers]
        is_checked = self._is_checked[numbers]
        was_checked = is_checked[rows]
        checked_count = np.count_nonzero(was_checked)
        if checked_count == len(was_checked):
            return decoder.prepare(stored, reader, threads)()
        new = np.arange(*rows.indices(self.length)) if isinstance(rows, slice) else rows
        copies = dict(zip(numbers, stored, strict=True))
        if checked_count:
            new, copies = new[~was_checked], {}
        try:
            values = decoder.prepare(stored, checked_reader, threads)()
        finally:
            # It comes second because decoding fetches the shards' tables from the disk in one go.
            # If an altered id made the decoding fail, this names the file that is to blame.
            checks.check(new, decoder.columns, copies)
        is_checked[rows] = True
        return values

    def view(self) -> View:
        self._columns()
        return View(self.schema, self.length, Origin(self.schema.identity, 0), 0)

    def exclusively(self, action: Callable[[], T]) -> T:
        return action()

    def borrow(self, column: Column, rows: slice, origin: Origin) -> tuple[np.ndarray, int]:
        array = self._columns()[column.number]
        if not self._is_checked[column.number,][rows].all():
            self.read(rows, [column])
        return self._patched.get(column.number, array), 0

    def copy_rows(self, rows: np.ndarray, column: Column, origin: Origin) -> RowCopy:
        """The rows never change, so it is enough to keep the files open."""
        self._columns()
        twin = self._twin()
        if twin is None:
            twin = object.__new__(ReadOnlyStore)
            vars(twin).update(vars(self))
            self._twin = weakref.ref(twin)
        return _PickedRows(twin, column, rows)

    def write(self, write: Write, origin: Origin | None = None) -> NoReturn:
        self.refuse_change()

    def refuse_change(self) -> NoReturn:
        raise RuntimeError(
            f"{self.root} was opened with rbstorage.open, so its rows cannot be changed. Change a "
            "sample or a .clone(), or write the rows to a buffer of your own."
        )

    def stats(self) -> Stats:
        return self._metadata.stats

    def close(self) -> None:
        """The files are let go once no copy of rows needs them."""
        self._arrays = None
        for name in ("_files", "_reader", "_checked_reader", "_checks"):
            vars(self).pop(name, None)


class _PickedRows(NamedTuple):
    """A `RowCopy` on a store that nobody closes."""

    store: ReadOnlyStore
    column: Column
    rows: np.ndarray

    @property
    def nbytes(self) -> int:
        return self.rows.nbytes

    def read(self, rows: np.ndarray, threads: int) -> np.ndarray:
        return self.store.read(self.rows[rows], [self.column], threads=threads)[0]

    def select(self, rows: np.ndarray) -> "_PickedRows":
        return self._replace(rows=self.rows[rows])


def _mapped(
    metadata: _Metadata, source: process.OpenFiles | OpenFile | None
) -> MappedFiles | MappedCopy:
    items = metadata.manifest.placed
    if metadata.offsets is not None and source is not None:
        return MappedCopy(metadata.root, metadata.offsets, items, source)
    assert not isinstance(source, OpenFile)
    return MappedFiles(metadata.root, metadata.state, items, source)


def _closed_error() -> RuntimeError:
    return RuntimeError("This storage is closed. Call rbstorage.open again.")


def _metadata_of(found: Finished, find_place: FindPlace) -> _Metadata:
    snapshot, survivors, steps = found.snapshot, found.survivors, found.steps_oldest_first
    stored, moved_from = snapshot.manifest, None
    if survivors is not None and survivors.must_move:
        moved_from, steps = survivors.rows, np.arange(len(steps))
        _check_memory(found.root, len(moved_from) * sum(c.row_bytes for c in found.columns))
    on_disk = tuple(record for record in stored.shards if not record.in_ram)
    described = (found.original or snapshot).manifest
    stats = stats_of(
        replace(described, shards=tuple(each for each in described.shards if not each.in_ram)),
        snapshot.state,
        disk_bytes=files.occupied_bytes(Directory(found.root)),
        ram_bytes=0,
    )
    checksums = stored.checksums if has_checksums(snapshot) else None
    shape = (len(steps), *stored.shape[1:])
    manifest = replace(stored, shape=shape, shards=on_disk, checksums=checksums)
    if survivors is not None or not snapshot.is_clean:
        # `Finished` has checked the columns already. Once rows are moved they fit neither
        # a digest nor a checksum, so both are dropped.
        manifest = manifest.with_columns(replace(c, digest=None) for c in manifest.columns)
    rows, redo, source = manifest.max_rows, snapshot.redo, snapshot.source
    columns = tuple(manifest.columns[column.number] for column in found.columns)
    return _Metadata(
        found.root,
        found.state,
        manifest,
        digested_rows=snapshot.tally.length,
        last_step=int(steps[-1]) if len(steps) else -1,
        rows_written=survivors.rows_written if survivors else snapshot.tally.rows_written,
        stats=replace(
            stats,
            rows=rows,
            max_rows=rows,
            logical_bytes=stats.logical_bytes * rows // max(stats.rows, 1),
            dense_bytes=rows * stored.stored_row_bytes,
        ),
        redo=(redo.rows, redo.values) if redo else (np.zeros(0, np.int64), {}),
        moved_from=moved_from,
        place=find_place(manifest.columns),
        before_gaps=None if survivors is None else found.before_gaps,
        readable=columns,
        shown=columns,
        offsets=source.offsets if isinstance(source, CopiedFiles) else None,
    )


def _check_memory(root: Path, size: int) -> None:
    if size > (available := memory.probe_memory().available_bytes) / 2:
        raise MemoryError(
            f"{root} has lost some rows, and closing the gaps takes {format_size(size)}, which is "
            f"over half of the {format_size(available)} of memory that is available. Make a "
            "checkpoint of it with the command `rbstorage convert`, and open that."
        )
