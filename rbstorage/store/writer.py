"""One write, from start to end: find its distinct planes, place them, and commit the rows."""

import contextlib
from dataclasses import replace
from typing import cast

from rbstorage import trial
from rbstorage.errors import SchemaError, warn
from rbstorage.format.manifest import Manifest
from rbstorage.format.paths import CHECKSUMS_FILE, STATE_FILE
from rbstorage.format.placement import DISK
from rbstorage.format.schema import show_keys
from rbstorage.geometry import ring_shape, with_fields
from rbstorage.options import Options
from rbstorage.pool import NoRoom
from rbstorage.store.capacity.manager import SpaceManager
from rbstorage.store.catalog import Catalog
from rbstorage.store.replacement import Replacement, keep_if_done
from rbstorage.store.rows.table import Table
from rbstorage.store.rows.write import Planes, Write, column_values, find_planes
from rbstorage.store.scratch.directory import ScratchDirectory


class Writer:
    """Callers are inside `StoreLock.change`. It keeps no state of its own."""

    def __init__(
        self,
        scratch: ScratchDirectory,
        catalog: Catalog,
        table: Table,
        space: SpaceManager,
        replacement: Replacement,
        options: Options,
    ) -> None:
        self._scratch, self._catalog, self._options = scratch, catalog, options
        self._table, self._space, self._replacement = table, space, replacement

    def write(self, write: Write, planes: Planes | None = None) -> None:
        """`planes` is what `find_planes` gave for the current schema, if that was done ahead."""
        if self._scratch.is_claimed:
            self._write(write, planes)
        elif not self._scratch.has_earlier_store():
            self._scratch.claim()
            self._write(write, planes)
        elif len(write.rows):
            self._replace_earlier_store(write)
        else:
            self._scratch.location.release()

    def _replace_earlier_store(self, write: Write) -> None:
        wanted, replacement = self._with_new_keys(write), self._replacement
        rate = trial.trial_rate(wanted, trial.first_rows(write.batch), self._options.codec)
        column_bytes = sum(column.size for column in wanted.all_columns)

        def fill() -> None:
            replacement.begin(column_bytes, int(rate.stored_bytes * len(write.rows)))
            self._write(write, None)

        keep_if_done([replacement], fill, undo=lambda: setattr(write, "landed", False))
        write.has_replaced_store = write.is_undoable
        replacement.end(keeps_files=write.is_undoable)

    def _write(self, write: Write, planes: Planes | None) -> None:
        table, space, count = self._table, self._space, len(write.rows)
        if planes is None:
            planes = find_planes(write, table.schema)
        if table.tally.columns:
            self._check_step_shape(write)
            space.maintain(count)
        if planes is None:
            self._add_keys(write)
            planes = cast(Planes, find_planes(write, table.schema))
        overwrites = table.overwrites(write)
        ids = space.place(planes.by_kind, count, overwrites) if planes.by_kind else {}
        if write.whole and count:
            space.check(count)
        if overwrites:
            space.expect_garbage()
        if write.is_undoable:
            write.before = table.before(write, self._upkeep_count())
        try:
            table.commit(write, column_values(write, planes.plan, ids))
        except NoRoom as shortage:
            raise space.full_error({DISK: shortage}, show_keys(write.batch)) from None
        if write.whole:
            space.count_rows(count)

    def undo(self, write: Write) -> bool:
        """Take back a write that has landed. False if anything has changed the store since."""
        if write.before is None or write.before.upkeep != self._upkeep_count():
            return False
        is_last = self._table.tally.commits == write.before.tally.commits + 1
        if write.has_replaced_store and is_last and self._replacement.reverse():
            write.landed = False
            return True
        try:
            return self._table.undo(write, write.before)
        except NoRoom:
            return False

    def _upkeep_count(self) -> tuple[int, int]:
        """It differs after any work that could free the planes of replaced rows."""
        return self._catalog.generation, self._space.round_stamp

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
        return with_fields(manifest, fields, options, write.batch)

    def _add_keys(self, write: Write) -> None:
        wanted, known = self._with_new_keys(write), self._table.schema.columns
        fields, stacks = (
            [column.field for column in wanted.columns[len(known) :]],
            self._options.stacks,
        )
        if not known:
            keys = [field.key for field in fields]
            if absent := [key for key in stacks if not {key, ("next", *key)} & {*keys}]:
                warn(f"frames= names {show_keys(absent)}, but the data has {show_keys(keys, 12)}.")
        self.add_columns(wanted, write)
        late = [field.key for field in fields if not field.is_empty_container]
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
            batch, rows = (write.batch, len(write.rows)) if write else ({}, 1)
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
