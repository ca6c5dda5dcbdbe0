"""Taking up the store that a closed or killed run left, in place.

`find` only reads, so a refusal leaves the files as they were. `take_up` can be cut off anywhere, by
a kill or a power cut, and the next one keeps the same rows:

1. Columns that `rbstorage.open` has mapped are replaced by copies. Then the columns are mended:
   the last write is finished, and dropped rows lose their checksums.
2. The new manifest is synced. If there is more to do, its state says that the rows are in doubt,
   so that a later `resume` would go by their checksums alone.
3. The kept rows are moved together. They keep their write numbers, which show where the gaps are.
"""

import uuid
from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np

from rbstorage.errors import StorageFullError, max_size_error
from rbstorage.format import files
from rbstorage.format.manifest import CHECKSUMS, FORMAT_VERSION, Column, Manifest, checksums_column
from rbstorage.format.paths import serial_in
from rbstorage.format.placement import DISK
from rbstorage.format.schema import show_key
from rbstorage.format.state import Tally
from rbstorage.geometry import ring_shape
from rbstorage.options import Options
from rbstorage.pool import NoRoom, Pool
from rbstorage.snapshot import Left, Snapshot, Survivors, has_checksums
from rbstorage.store.capacity.manager import SpaceManager
from rbstorage.store.catalog import Catalog
from rbstorage.store.rows.allocation import ColumnAllocator, map_rows
from rbstorage.store.rows.assigning import set_rows, zero_rows
from rbstorage.store.rows.table import Table
from rbstorage.store.scratch.directory import ScratchDirectory
from rbstorage.system import io, process
from rbstorage.terminal import progress_bar
from rbstorage.units import format_size

_MOST_BATCH_BYTES = 2**25
# Without room for a redo record, a kill costs one batch, so there are at least this many.
_FEWEST_UNRECORDED_BATCHES = 256
_FREE = -1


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

    def find(self, *, salvage: bool) -> Survivors | None:
        """None if no run left any keys. Unless it raises, the directory stays locked."""
        scratch = self._scratch
        if scratch.is_claimed:
            if self._table.tally.length:
                raise RuntimeError("rbstorage.resume must come before the storage's first write.")
            return None
        with scratch.acquired():
            scratch.refuse_checkpoint()
            if scratch.is_blank():
                return None
            left = Left(self._directory)
            self._check_options(left.schema)
            return left.survivors(salvage=salvage)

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
                message = (
                    f"{self._directory.path} holds a store with {name}={saved!r}, but this storage "
                    f"has {name}={given!r}. {remedy}"
                )
                if name == "max_size":
                    raise max_size_error(message, left.max_rows)
                raise ValueError(message)

    def take_up(self, found: Survivors, place: Column | None) -> None:
        """`place` is the column that holds the place of each row's time step in the ring."""
        if self._scratch.is_claimed:
            raise RuntimeError("rbstorage.resume must come before the storage's first write.")
        try:
            with self._scratch.acquired():
                self._scratch.location.take()
                manifest = self._mend(found)
            try:
                self._take_over(found, manifest)
                self._rearrange(found, place)
            except BaseException:
                self._abandon()  # It is half taken over. A new storage can try again.
                raise
        except (NoRoom, OSError) as error:
            if isinstance(error, OSError) and not io.is_no_space(error):
                raise
            raise StorageFullError(
                f"There is no room to take up {self._directory.path} ({error}). Make room, and "
                "resume again."
            ) from None

    def _mend(self, found: Survivors) -> Manifest:
        """It is safe to repeat. Returns the manifest, which now has checksums."""
        left, budget = found.snapshot, self._space.budget
        manifest, size = left.manifest, sum(item.size for item in left.on_disk)
        self._leave_readers_their_columns(left)
        for column in (item for item in left.on_disk if isinstance(item, Column)):
            # A copy of a store may have holes, and filling one on a full disk is SIGBUS.
            self._directory.fill_holes(column.name, column.size)
            if found.is_rebuilt and column.trailer:
                self._directory.write(column.name, column.trailer)
        budget.claim_addresses(DISK, size)
        if not has_checksums(left):
            manifest = replace(manifest, checksums=None)
            allocator = ColumnAllocator(manifest, budget, self._pool.tiers, unlisted_bytes=size)
            allocator.add(replace(manifest, checksums=checksums_column(manifest.max_rows)))
            manifest = allocator.manifest
        arrays = [map_rows(column, self._pool.tiers) for column in manifest.all_columns]
        for number, values in left.redo.values.items() if left.redo else ():
            set_rows(arrays[number], left.redo.rows, values, budget)  # type: ignore[union-attr]
        records, length = arrays[CHECKSUMS], left.length
        changed = np.flatnonzero((records[:length] != found.records).any(axis=1))
        set_rows(records, changed, found.records[changed], budget)
        zero_rows(records, length, manifest.max_rows, budget)
        # Hidden rows may refer to frames that were never recorded. Dropped rows keep their ids for
        # now: in a store that had no checksums, only those show that they are to be dropped.
        for ids in (arrays[each.number] for each in manifest.columns if each.kind is not None):
            zero_rows(ids, length, manifest.max_rows, budget)
        if left.redo:  # The next state skips past the record.
            self._directory.sync_all(
                c.name for c in manifest.all_columns if c.size and not c.in_ram
            )
        return manifest

    def _leave_readers_their_columns(self, left: Snapshot) -> None:
        """Where a reader's lock may not show, there is taken to be a reader."""
        directory, tiers = self._directory, self._pool.tiers
        allocator = ColumnAllocator(left.manifest, self._space.budget, tiers)
        columns = [column for column in left.manifest.columns if column.size]
        is_read = bool(columns) and directory.is_locked(columns[0].name)
        if is_read is False and not directory.file_system().network:
            return
        # The locked one comes last, so that a later try would still see the readers.
        for column in reversed(columns):
            rows = tiers.map(column, writable=False)[: left.tally.length * column.row_bytes]
            if not allocator.rewrite(column, rows):
                state = "is open" if is_read else "has no locks to tell whether it is open"
                remedy = "Close the readers, or make room" if is_read else "Make room"
                raise StorageFullError(
                    f"{directory.path} {state} in rbstorage.open, so it is resumed on a copy of "
                    f"its columns, and there is no room for the {format_size(column.size)} of "
                    f"{show_key(column.field.key)}. No row was changed. {remedy}."
                )
            directory.sync(column.name.partition("/")[0])

    def _take_over(self, found: Survivors, mended: Manifest) -> None:
        catalog, left = self._catalog, found.snapshot
        manifest = replace(
            mended.with_columns(replace(column, digest=None) for column in mended.all_columns),
            version=FORMAT_VERSION,
            identity=uuid.uuid4().hex,
            role=catalog.manifest.role,
            boot_id=process.boot_id(),
            history=mended.history.continued(),
            shards=tuple(record for record in mended.shards if not record.in_ram),
        )
        files.remove_backend_metadata(self._directory)
        self._space.budget.reservation.remove_file()
        catalog.adopt_files()
        # A checkpoint or a reader may have any of the files, even that of a shard that is dropped.
        catalog.expect_links(serial_in(name) or 0 for name in files.shard_files(self._directory))
        # The count of commits skips past the redo record that is on disk.
        length, last_step, commits = left.length, left.tally.last_step, left.tally.commits + 2
        tally = Tally(len(manifest.columns), length, length, last_step, found.rows_written, commits)
        self._table.take_over(manifest, tally, doubt=not found.is_as_left)
        self._scratch.mark_claimed()
        catalog.require_persisted()
        catalog.sync()  # After a power cut it must not say that it is clean.
        self._pool.tiers.remove_unlisted()

    def _rearrange(self, found: Survivors, place: Column | None) -> None:
        table, steps = self._table, found.steps
        if not found.is_as_left:
            if found.must_move:
                self._move_together(found, place)
                steps = np.arange(len(steps))
            table.end_doubt(found.kept_rows, last_step=int(steps[-1]) if len(steps) else -1)
        self._space.take_up_shards()
        self._space.barriers.take_up_rows()
        self._catalog.persist()

    def _rows_of(self, steps: np.ndarray) -> np.ndarray:
        width = self._table.schema.width
        return (steps[:, None] * width + np.arange(width)).reshape(-1)

    def _move_together(self, found: Survivors, place: Column | None) -> None:
        manifest, count = self._catalog.manifest, len(found.steps)
        step_bytes = manifest.width * (manifest.stored_row_bytes + np.dtype(np.int64).itemsize)
        batch_steps = min(self._table.room_for_redo(), _MOST_BATCH_BYTES) // (2 * step_bytes)
        fewest = min(count // _FEWEST_UNRECORDED_BATCHES, _MOST_BATCH_BYTES // (2 * step_bytes))
        batch_steps = max(batch_steps, fewest, 1)
        ring_steps = found.snapshot.length // manifest.width
        with progress_bar("Moving rows", count) as advance:
            for targets, sources in batches_of_moves(found.steps, ring_steps, batch_steps):
                rows = self._rows_of(targets)
                taken = self._table.take(self._rows_of(sources), manifest.all_columns)
                values = {
                    c.number: each for c, each in zip(manifest.all_columns, taken, strict=True)
                }
                if place is not None:
                    values[place.number].T[...] = rows // manifest.width
                self._table.replace_durably(rows, values)
                advance(batch_steps)


def batches_of_moves(
    steps: np.ndarray, ring_steps: int, batch_steps: int
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yield the targets and sources of each batch that moves `steps` to the start of the ring.

    A batch puts up to `batch_steps` in their final places, and the steps that were there into the
    places that this frees. So between two batches every kept step is whole somewhere in the ring,
    and a later `resume` can start again from there.
    """
    # Where the step is now that belongs in each place, and the reverse.
    place_of, belongs_in = steps.copy(), np.full(ring_steps, _FREE)
    belongs_in[steps] = np.arange(len(steps))
    for start in range(0, len(steps), batch_steps):
        stop = min(start + batch_steps, len(steps))
        targets, sources = np.arange(start, stop), place_of[start:stop]
        in_the_way = targets[belongs_in[targets] >= stop]
        freed = sources[sources >= stop]
        belongs_in[freed], refilled = _FREE, freed[: len(in_the_way)]
        belongs_in[refilled] = belongs_in[in_the_way]
        place_of[belongs_in[refilled]] = refilled
        targets, sources = np.append(targets, refilled), np.append(sources, in_the_way)
        if (moves := targets != sources).any():
            yield targets[moves], sources[moves]
