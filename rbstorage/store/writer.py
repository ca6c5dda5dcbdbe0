"""One write, from start to end: calling the kernel's `commit`, and doing what it stops for.

Nearly every write is one call. For the rest the kernel returns a request, such as for a new shard
or for more room, and `_finish` deals with each and calls again.
"""

import contextlib
import ctypes
from dataclasses import replace
from typing import Any

import numpy as np

from rbstorage import kernel, trial
from rbstorage.errors import SchemaError, warn
from rbstorage.format.manifest import CHECKSUMS, Manifest
from rbstorage.format.paths import CHECKSUMS_FILE, STATE_FILE
from rbstorage.format.placement import DISK, RAM
from rbstorage.format.schema import CARRIERS, JSON, mismatch, next_key, show_keys
from rbstorage.format.state import Tally
from rbstorage.geometry import LAYOUT_TRIAL_BYTES, ring_shape, with_fields
from rbstorage.kernel import Reason, Request, Step
from rbstorage.options import Options
from rbstorage.pool import NoRoom, Pool, write_error
from rbstorage.store.capacity.manager import Shortages, SpaceManager
from rbstorage.store.catalog import Catalog
from rbstorage.store.lock import StoreLock
from rbstorage.store.replacement import Replacement, keep_if_done
from rbstorage.store.rows.journal import Journal
from rbstorage.store.rows.schema import Origin
from rbstorage.store.rows.table import Table
from rbstorage.store.scratch.directory import ScratchDirectory
from rbstorage.store.write import ValuesMovedError, Write

_NOT_READY: tuple[Any, ...] | None = (Reason.NOT_READY,)


class _Replaced(ctypes.Structure):
    """The start of an undoable write's receipt, as in kernel/native/commit.h."""

    _fields_ = (("tally", Tally), ("generation", ctypes.c_int64), ("round_stamp", ctypes.c_uint64))


# The memory of writes that forked children have inherited, and must never free.
_INHERITED: list[object] = []


class Writer:
    """Callers hold the lock. All methods except `write` also run inside `StoreLock.change`."""

    def __init__(
        self,
        lock: StoreLock,
        scratch: ScratchDirectory,
        catalog: Catalog,
        table: Table,
        journal: Journal,
        pool: Pool,
        space: SpaceManager,
        replacement: Replacement,
        options: Options,
    ) -> None:
        self._lock, self._scratch, self._catalog, self._options = lock, scratch, catalog, options
        self._table, self._journal, self._pool = table, journal, pool
        self._space, self._replacement = space, replacement
        self._descriptions = catalog.descriptions
        self.free_memory()

    def free_memory(self) -> None:
        """The kernel keeps the memory of one write for the next."""
        self._progress = kernel.new_progress()

    def reset_after_fork(self) -> None:
        """A thread of the parent's may have been resizing that memory, so it is never freed."""
        _INHERITED.append(self._progress)
        self.free_memory()

    def write(self, write: Write, origin: Origin | None = None) -> None:
        """The holder of the lock need not have caught up: the kernel finds out if it must."""
        if origin is not None:
            self._lock.catch_up()
            self._table.check_origin(origin)
        ring, request = self._descriptions.get("ring"), _NOT_READY
        if ring is not None and write.schema is self._table.schema:
            request = self._commit(ring, write)
        if request is not None:
            self._lock.catch_up()
            try:
                self._lock.change_while_held(lambda: self._step_in(write, Request(*request)))
            except BaseException:
                self.free_memory()  # The kernel trims it only when a write lands.
                raise

    def append(self, write: Write) -> None:
        """As `write`, for rows that count from the time step after the last."""
        schema = self._table.schema
        if schema.columns:
            start = (self._table.tally.last_step + 1) * schema.width
            write.row_or_rows = (write.row_or_rows + start) % schema.max_rows
        self.write(write)

    def _commit(self, ring: Any, write: Write, *step_and_answer: Any) -> tuple[Any, ...] | None:
        values, schema = write.values, self._table.schema
        if schema.rearranged:
            values = values.copy()
            for number, layout in schema.rearranged.items():
                if values[number] is not None:
                    row_ndim = len(schema.columns[number].field.shape)
                    values[number] = layout.arrange(values[number], row_ndim)
        return kernel.commit(
            ring,
            self._progress,
            write.row_or_rows,
            values,
            write.addresses,
            write.given_rows,
            write.whole,
            write.moves_cursor,
            write.is_undoable,
            write.receipts,
            *step_and_answer,
        )

    def _call(self, write: Write, step: Step, answer: Any = None) -> Request | None:
        if "ring" not in self._descriptions:
            self._descriptions["ring"] = self._table.for_kernel()
        request = self._commit(self._descriptions["ring"], write, step, answer)
        return None if request is None else Request(*request)

    def _step_in(self, write: Write, request: Request) -> None:
        if request.reason != Reason.NOT_READY:
            self._finish(write, request)
        elif self._scratch.is_claimed:
            self._begin(write)
        elif not self._scratch.has_earlier_store():
            self._scratch.claim()
            self._begin(write)
        elif len(write.rows):
            self._replace_earlier_store(write)
        else:
            self._scratch.location.release()

    def _replace_earlier_store(self, write: Write) -> None:
        wanted, replacement = self._with_new_keys(write), self._replacement
        rows = trial.first_rows(write.first_rows(trial.MOST_BYTES))
        rate = trial.trial_rate(wanted, rows, self._options.codec)
        column_bytes = sum(column.size for column in wanted.all_columns)

        def fill() -> None:
            replacement.begin(column_bytes, int(rate.stored_bytes * len(write.rows)))
            self._begin(write)

        keep_if_done([replacement], fill, undo=write.receipts.clear)
        write.has_replaced_store = write.is_undoable
        replacement.end(keeps_files=write.is_undoable)

    def _begin(self, write: Write) -> None:
        table, known = self._table, self._table.schema.by_key
        for key, (field, _) in write.batch.items() if write.schema is not table.schema else ():
            stored = known[key].field if key in known else field
            if (field.dtype, field.shape) != (stored.dtype, stored.shape):
                raise mismatch(stored, field.dtype, field.shape)
        if table.tally.columns:
            self._check_step_shape(write)
            self._space.maintain(len(write.rows))
        if write.schema is not table.schema:
            if not write.batch.keys() <= known.keys():
                self._add_keys(write)
            self._match(write)
        self._finish(write, self._call(write, Step.BEGIN))

    def _match(self, write: Write) -> None:
        """Put the write's values in the order of the columns."""
        schema, batch = self._table.schema, write.batch
        write.values = [batch[key].values if key in batch else None for key in schema.by_key]
        write.schema = schema
        missing = [c for c in schema.columns if c.field.key not in batch] if write.whole else []
        for column in missing:
            field = column.field
            zero = (
                np.array(b"", object)
                if field.dtype == JSON
                else np.zeros((), CARRIERS[field.dtype])
            )
            write.values[column.number] = np.broadcast_to(zero, (len(write.rows), *field.shape))
        self._table.notices.missing(missing)

    def _finish(self, write: Write, request: Request | None) -> None:
        """Deal with each request of the kernel's, until the write has landed."""
        space, count, high = self._space, len(write.rows), self._table.tally.high
        overwrites, is_checked = bool(count and write.rows.min() < high), False
        shortages: Shortages = {}
        attempts = space.attempts(overwrites, shortages)
        placement = next(attempts)
        self._pool.expect_rows(high + count)
        try:
            while request is not None and request.reason != Reason.LANDED:
                step, answer = Step.GO_ON, None
                if request.reason == Reason.MOVED:
                    raise ValuesMovedError
                if request.reason == Reason.TIER_CHANGED:
                    space.change_tier(placement.tier, shortages, count)
                elif request.reason == Reason.FORECAST_DUE:
                    space.check(count)
                    is_checked = True
                elif request.reason > Reason.FORECAST_DUE:
                    step = self._prepare_to_land(write, request, overwrites)
                else:
                    try:
                        answer = self._pool.provide(request, placement)
                    except NoRoom as shortage:
                        shortages[shortage.tier] = shortage
                        step = Step.PLACE_ON_DISK
                if step == Step.PLACE_ON_DISK:
                    if (following := next(attempts, None)) is None:
                        raise space.no_room_for_planes(shortages, int(count * request.placed_share))
                    placement = following
                    step = Step.PLACE_IN_RAM if placement.tier is RAM else step
                request = self._call(write, step, answer)
            if request is not None:
                self._journal.clear()
            if is_checked:
                space.mark_growth()
        finally:
            shortages.clear()  # Their tracebacks hold this frame, the batch and some mappings.
            space.budget.reservation.refill()

    def _prepare_to_land(self, write: Write, request: Request, overwrites: bool) -> Step:
        table, reason, is_in_ram = self._table, request.reason, False
        if reason == Reason.GAP:
            table.notices.gap(int(write.rows.max()), request.amount)
        elif reason == Reason.UNWRITABLE:
            numbers = [number for number, each in enumerate(write.values) if each is not None]
            try:
                table.make_writable(write.rows, [*numbers, CHECKSUMS])
            except NoRoom as shortage:
                raise self._space.full_error({DISK: shortage}, show_keys(write.batch)) from None
        elif reason == Reason.NEED_STATE:
            self._catalog.require_persisted()
            if not self._catalog.is_persisted:
                table.notices.metadata(self._scratch.directory.path)
        elif reason == Reason.NEED_JOURNAL and overwrites:
            is_in_ram = not self._journal.make_room(request.amount)
        elif reason == Reason.NEED_JOURNAL:
            self._journal.prepare(request.amount)
        elif self._journal.is_in_ram:
            raise write_error(request.amount)
        else:
            self._journal.fall_back_on_ram(write_error(request.amount))
            is_in_ram = True
        self._descriptions.pop("ring", None)  # A file may have been opened.
        return Step.RECORD_IN_RAM if is_in_ram else Step.GO_ON

    def undo(self, write: Write) -> None:
        """Have recovery take back a write that has landed, unless the store has changed since."""
        (receipt,) = write.receipts
        if receipt is None:
            return
        before = _Replaced.from_buffer_copy(receipt)
        # Any work of compaction's could have freed the planes of the rows that it replaced.
        now = self._table.tally.commits - 1, self._catalog.generation, self._space.round_stamp
        if (before.tally.commits, before.generation, before.round_stamp) != now:
            return
        if not (write.has_replaced_store and self._replacement.reverse()):
            replaced = memoryview(receipt)[ctypes.sizeof(before) :]
            self._table.undo(write.rows, before.tally, replaced)
        write.receipts.clear()

    def _check_step_shape(self, write: Write) -> None:
        step_shape = self._table.schema.shape[1:]
        if write.step_shape != step_shape:
            raise SchemaError(
                f"Each time step holds {step_shape} rows, but received {write.step_shape}. "
                "Nothing was written. Keep the number of environments fixed."
            )

    def _with_new_keys(self, write: Write) -> Manifest:
        manifest, options, known = self._catalog.manifest, self._options, self._table.schema.by_key
        fields = [leaf.field for key, leaf in write.batch.items() if key not in known]
        if not known:
            manifest = replace(manifest, shape=ring_shape(options.max_size, write.step_shape))
        return with_fields(manifest, fields, options, write.first_rows(LAYOUT_TRIAL_BYTES))

    def _add_keys(self, write: Write) -> None:
        wanted, known = self._with_new_keys(write), self._table.schema.columns
        fields, stacks = (
            [column.field for column in wanted.columns[len(known) :]],
            self._options.stacks,
        )
        if not known:
            keys = [field.key for field in fields]
            if absent := [key for key in stacks if not {key, next_key(key, keys)} & {*keys}]:
                warn(f"frames= names {show_keys(absent)}, but the data has {show_keys(keys, 12)}.")
        self.add_columns(wanted, write)
        late = [field.key for field in fields if not field.may_be_missing]
        if late and (length := self._table.tally.length):
            warn(
                f"{show_keys(late)} first appeared after {length:,} rows. It is stored from here "
                "on, and reads as zero in the earlier rows."
            )

    def add_columns(self, wanted: Manifest, write: Write | None = None) -> None:
        """Create the columns that `wanted` adds to the current manifest."""
        try:
            self._table.add_columns(wanted)
        except NoRoom as shortage:
            batch, rows = (
                (write.first_rows(trial.MOST_BYTES), len(write.rows)) if write else ({}, 1)
            )
            raise self._space.no_room_for_columns(wanted, shortage, batch, rows) from None

    def empty(self) -> None:
        """Drop the rows and their frames, and keep the schema."""
        if self._table.tally.columns:
            self._space.reset(drop_frames=self._table.empty())
            if not self._options.is_temporary:
                manifest = self._catalog.manifest
                self._catalog.publish(replace(manifest, history=manifest.history.emptied()))
                # Or a power cut could bring old rows back among the new ones.
                with contextlib.suppress(OSError):
                    self._scratch.directory.sync_all([CHECKSUMS_FILE, STATE_FILE])
