"""Replacing a store's rows with a checkpoint's, or with rows that another storage saved.

Everything that can be checked is checked first. The present rows are then set aside, and the caller
decides which store to keep (`store/replacement.py`). While it is filled, the new one has the role
"loading", so that half a checkpoint never passes for a whole one.
"""

import contextlib
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Protocol

import numpy as np

from rbstorage.errors import CorruptStoreError, StorageFullError, max_size_error, warn
from rbstorage.format import files
from rbstorage.format.backends import BACKENDS
from rbstorage.format.durability.checksums import NUMBER, numbers_in_ring_order
from rbstorage.format.history import History
from rbstorage.format.manifest import Column, Manifest, checksums_column
from rbstorage.format.placement import DISK
from rbstorage.format.schema import Batch, Key
from rbstorage.format.shards.record import ShardRecord
from rbstorage.format.shards.shard import PIECE_BYTES
from rbstorage.geometry import planes_per_row, ring_shape, sized, with_fields
from rbstorage.options import Options
from rbstorage.pool import NoRoom, Pool, RowDecoder, removed_error
from rbstorage.snapshot import Snapshot, stored_records, verify
from rbstorage.store.capacity.manager import SpaceManager
from rbstorage.store.catalog import Catalog
from rbstorage.store.replacement import Replacement
from rbstorage.store.rows.table import Table
from rbstorage.store.scratch.directory import ScratchDirectory
from rbstorage.store.write import Write
from rbstorage.store.writer import Writer
from rbstorage.terminal import progress_bar
from rbstorage.units import format_size

BATCH_BYTES = 2**24

Shape = tuple[int, ...]


class DenseRows(Protocol):
    """A ring of `shape` as plain arrays, of which the first `length` rows are written."""

    @property
    def shape(self) -> Shape: ...
    @property
    def length(self) -> int: ...
    @property
    def last_step(self) -> int: ...
    @property
    def rows_written(self) -> int: ...
    @property
    def step_bytes(self) -> int: ...

    def batch(self, steps: slice, columns: Mapping[Key, Column]) -> Batch:
        """Some time steps as flat rows, made to match `columns`."""


class Loader:
    """Callers are inside `StoreLock.change`. It keeps no state of its own."""

    def __init__(
        self,
        scratch: ScratchDirectory,
        catalog: Catalog,
        table: Table,
        pool: Pool,
        space: SpaceManager,
        writer: Writer,
        replacement: Replacement,
        options: Options,
    ) -> None:
        self._scratch, self._catalog, self._table, self._pool = scratch, catalog, table, pool
        self._space, self._writer, self._options = space, writer, options
        self._replacement = replacement

    def load(self, checkpoint: Snapshot, keep_order: bool) -> np.ndarray | None:
        saved, length, tally = checkpoint.manifest, checkpoint.length, checkpoint.tally
        if saved.role != "checkpoint" or len(checkpoint.on_disk) < len(saved.placed):
            raise CorruptStoreError(
                f"{checkpoint.source.label('')} is a run's own store, not a checkpoint. Make it "
                "the scratch_dir of a new storage and call rbstorage.resume(rb)."
            )
        if not saved.columns:
            if self._table.tally.columns:
                self.load_no_rows()
            return None
        shape = self._ring_for(saved.shape, length)
        verify(checkpoint)
        adopts = self._should_adopt(checkpoint, shape)
        if message := self._shortfall(checkpoint, shape, saved.shards if adopts else ()):
            raise StorageFullError(message)
        self._check_addresses(checkpoint, shape)
        if not adopts:
            RowDecoder(saved.columns).check_memory(min(length, 1))
        moved = _new_order(saved.shape, shape, length, -1 if keep_order else tally.last_step)
        order = np.arange(length) if moved is None else moved
        copied_bytes = 0 if adopts and self._can_link(checkpoint) else _frame_bytes(saved.shards)
        with self._replacing_rows(saved.history, _column_bytes(saved, shape), copied_bytes):
            if adopts:
                self._adopt(checkpoint, shape, order)
            else:
                self._fill(_decoded(checkpoint, order), shape[1:])
            numbers = stored_records(checkpoint)[order, NUMBER]
            checkpoint.check_unchanged()
            last_step = tally.last_step if moved is None else length // saved.width - 1
            self._show(numbers, last_step, tally.rows_written)
            if adopts:
                self._space.take_up_shards()
        return moved

    def load_dense(self, rows: DenseRows, keep_order: bool) -> np.ndarray | None:
        shape, width = self._ring_for(rows.shape, rows.length), math.prod(rows.shape[1:])
        steps = rows.length // width
        order = _new_order(rows.shape, shape, rows.length, -1 if keep_order else rows.last_step)
        first_step = rows.batch(slice(0, 1), {})
        blank = replace(self._catalog.blank(), shape=shape)
        fields = [leaf.field for leaf in first_step.values()]
        wanted = with_fields(blank, fields, self._options, first_step)
        # Frames take at most their plain size.
        frame_bytes = rows.length * sum(c.field.row_bytes for c in wanted.columns if c.layout)
        with self._replacing_rows(History(), _column_bytes(wanted, shape), frame_bytes):
            first = 0 if order is None else int(order[0]) // width
            self._fill(self._in_batches(rows, first, steps), shape[1:])
            last_step = rows.last_step if order is None else steps - 1
            is_full = rows.length == math.prod(shape)
            oldest = (last_step + 1) * width if is_full else 0
            numbers = numbers_in_ring_order(rows.length, oldest, rows.rows_written)
            self._show(numbers, last_step, rows.rows_written)
        return order

    def load_no_rows(self) -> None:
        """Go on with a store that has the same keys, if any, and no rows."""
        old = self._catalog.manifest
        with self._replacing_rows(old.history.emptied(), _column_bytes(old, old.shape), 0):
            if old.columns:
                self._writer.add_columns(_resized(old, self._catalog.manifest, old.shape))
                self._show(np.zeros(0, np.int64), -1, 0)

    def _show(self, numbers: np.ndarray, last_step: int, rows_written: int) -> None:
        with self._no_room_as_error():
            self._table.show_loaded(numbers, last_step, rows_written)

    @contextlib.contextmanager
    def _no_room_as_error(self) -> Iterator[None]:
        try:
            yield
        except NoRoom as shortage:
            raise StorageFullError(
                f"The room for the checkpoint ran out while it was being loaded "
                f"({self._space.budget.explain(shortage)}), so the load was undone. Make room, "
                "or give the present rows up first with rb.empty()."
            ) from None

    def _in_batches(self, rows: DenseRows, first: int, steps: int) -> Iterator[Batch]:
        """From step `first` to the end, and then those before it."""
        count = max(BATCH_BYTES // rows.step_bytes, 1)
        with progress_bar("Loading", steps) as advance:
            for start, stop in ((first, steps), (0, first)):
                for at in range(start, stop, count):
                    yield rows.batch(slice(at, min(at + count, stop)), self._table.schema.by_key)
                    advance(min(count, stop - at))

    def _ring_for(self, saved_shape: Shape, length: int) -> Shape:
        """The shape of this store's ring, if it can take `length` rows of a saved one."""
        options = self._options
        if len(saved_shape) != options.ndim:
            raise ValueError(
                f"The saved storage has ndim={len(saved_shape)}, but this one has "
                f"ndim={options.ndim}. Pass ndim={len(saved_shape)}."
            )
        shape = ring_shape(options.max_size, saved_shape[1:])
        if length > math.prod(shape):
            raise max_size_error(
                f"The checkpoint holds {length:,} rows, but max_size is {options.max_size:,}. "
                f"Load it into a storage with max_size={length:_} or more.",
                length,
            )
        return shape

    def _should_adopt(self, checkpoint: Snapshot, shape: Shape) -> bool:
        """Whether to take the saved shards as they are, and not encode the rows again."""
        saved, options = checkpoint.manifest, self._options
        backend = BACKENDS[saved.backend]
        if saved.backend != options.backend or (shape != saved.shape and not backend.can_resize()):
            return False
        takes_any_codec = options.compression == "auto" and not backend.has_fixed_codec
        if not takes_any_codec and not backend.codecs_in(saved) <= {options.codec}:
            return False
        if options.compression == "auto" and _has_raw_frames(saved):
            # Raw frames that do not fit may do so once they are compressed.
            return not self._shortfall(checkpoint, shape, saved.shards)
        return True

    def _shortfall(
        self, checkpoint: Snapshot, shape: Shape, shards: Sequence[ShardRecord]
    ) -> str | None:
        """The error to give if the columns and `shards` cannot fit."""
        directory, frame_bytes = self._scratch.directory, _frame_bytes(shards)
        size = _column_bytes(checkpoint.manifest, shape) + frame_bytes
        room, budget = self._space.budget.room(), self._options.limits.disk_budget
        disk_bytes = room.disk_bytes + (frame_bytes if self._can_link(checkpoint) else 0)
        if not self._scratch.is_claimed:
            disk_bytes += files.bytes_freed_by_removal(directory)
        if size <= room.ram_bytes + (disk_bytes if budget is None else min(disk_bytes, budget)):
            return None
        return (
            f"The checkpoint needs {format_size(size, beside=room.total_bytes)} once loaded, but "
            f"{directory.path} has {format_size(room.disk_bytes, beside=size)} to spare and the "
            f"RAM fallback {format_size(room.ram_bytes, beside=size)}. Nothing was changed. Use "
            "another scratch_dir or larger budgets."
        )

    def _can_link(self, checkpoint: Snapshot) -> bool:
        """Linked shards take no new space."""
        source = checkpoint.directory
        return source is not None and source.device() == self._scratch.directory.device()

    def _check_addresses(self, checkpoint: Snapshot, shape: Shape) -> None:
        saved, mapped = checkpoint.manifest, self._catalog.manifest.placed
        size = _column_bytes(saved, shape)
        size += sum(record.size for record in saved.shards) - sum(item.size for item in mapped)
        try:
            self._space.budget.claim_addresses(DISK, size, use_reserve=True)
        except NoRoom as shortage:
            raise StorageFullError(
                f"The checkpoint needs {format_size(size)} more once loaded, but "
                f"{shortage.reason}. Nothing was changed. Raise that limit."
            ) from None

    @contextlib.contextmanager
    def _replacing_rows(
        self, history: History, column_bytes: int, frame_bytes: int
    ) -> Iterator[None]:
        catalog = self._catalog
        if self._scratch.is_claimed and self._scratch.directory.is_lost():
            raise removed_error(str(self._scratch.directory.path))
        self._replacement.begin(column_bytes, frame_bytes)
        role = catalog.manifest.role
        if role == "store":
            catalog.publish(replace(catalog.manifest, role="loading"))
        yield
        catalog.publish(replace(catalog.manifest, role=role, history=history.continued()))

    def _fill(self, batches: Iterable[Batch], step_shape: Shape) -> None:
        """Write batches of flat rows end to end."""
        self._space.never_refuse()
        for batch in batches:
            rows = self._table.tally.length + np.arange(len(next(iter(batch.values())).values))
            self._writer.write(Write(rows, batch, step_shape))

    def _adopt(self, checkpoint: Snapshot, shape: Shape, order: np.ndarray) -> None:
        """Take the shards as they are, so that ids stay the same."""
        saved = checkpoint.manifest
        self._catalog.expect_links(record.serial for record in saved.shards)
        self._writer.add_columns(_resized(saved, self._catalog.manifest, shape))
        with self._no_room_as_error():
            with progress_bar("Loading", sum(record.size for record in saved.shards)) as advance:
                for record in saved.shards:
                    self._adopt_shard(checkpoint, record)
                    advance(record.size)
            for column in (column for column in saved.columns if column.row_bytes):
                step = max(PIECE_BYTES // column.row_bytes, 1)
                for at in range(0, len(order), step):
                    stored = checkpoint.stored_rows(column, order[at : at + step])
                    self._table.load_rows(column.number, at, stored)
        if in_ram := sum(record.size for record in self._catalog.manifest.shards if record.in_ram):
            warn(
                f"{self._scratch.directory.path} has no room for {format_size(in_ram)} of the "
                "checkpoint's frames, so they are in RAM. Free some disk and they move back."
            )

    def _adopt_shard(self, checkpoint: Snapshot, record: ShardRecord) -> None:
        """A link takes no space on the volume, but it counts towards `disk_budget`."""
        budget, limit = self._space.budget, self._options.limits.disk_budget
        size = record.occupied_bytes(budget.block_bytes)
        may_link = limit is None or budget.held().disk_bytes + size <= limit
        self._pool.adopt(checkpoint.shard(record), checkpoint.directory if may_link else None)


def _new_order(saved_shape: Shape, shape: Shape, length: int, last_step: int) -> np.ndarray | None:
    """For another capacity, the saved row that each row gets, oldest first; else None."""
    if shape == saved_shape:
        return None
    has_wrapped = length == math.prod(saved_shape)
    return np.roll(np.arange(length), -(last_step + 1) * math.prod(shape[1:]) * has_wrapped)


def _column_bytes(saved: Manifest, shape: Shape) -> int:
    columns = (*saved.columns, checksums_column(0))
    return math.prod(shape) * sum(column.row_bytes for column in columns)


def _frame_bytes(shards: Iterable[ShardRecord]) -> int:
    return sum(record.occupied_bytes(0) for record in shards)


def _has_raw_frames(saved: Manifest) -> bool:
    return any(not each.compressed and saved.kinds[each.kind].plane_bytes for each in saved.shards)


def _resized(saved: Manifest, blank: Manifest, shape: Shape) -> Manifest:
    """`blank` with the kinds and columns of `saved`, for a ring of `shape`."""
    rows = math.prod(shape)
    kinds = tuple(
        kind if kind.has_fixed_slots else sized(kind, planes_per_row(saved.columns, number), rows)
        for number, kind in enumerate(saved.kinds)
    )
    columns = [replace(column, rows=rows, ram_offset=None, digest=None) for column in saved.columns]
    next_serial = max(saved.next_serial, blank.next_serial)
    resized = replace(blank, shape=shape, kinds=kinds, next_serial=next_serial)
    return resized.with_columns([*columns, checksums_column(rows)])


def _decoded(checkpoint: Snapshot, order: np.ndarray) -> Iterator[Batch]:
    row_bytes = max(sum(column.field.row_bytes for column in checkpoint.manifest.columns), 1)
    count = max(BATCH_BYTES // row_bytes, 1)
    with progress_bar("Loading", len(order)) as advance:
        for at in range(0, max(len(order), 1), count):
            yield checkpoint.read(order[at : at + count])
            advance(min(count, len(order) - at))
