"""Giving columns their space, on disk or in RAM.

Columns are written through mappings, where a lack of space would be SIGBUS. So each takes all of
its space when it is made, and so lies wholly in one tier.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from rbstorage.format.manifest import CHECKSUMS, Column, Manifest, as_bytes, column_digest
from rbstorage.format.paths import RESERVATION_FILE
from rbstorage.format.placement import DISK, RAM, Tier
from rbstorage.pool import NoRoom, Tiers, no_space_as_no_room
from rbstorage.space.footprint import bookkeeping_bytes
from rbstorage.space.room import Room
from rbstorage.space.verdict import tiers_for
from rbstorage.store.capacity.budget import Budget
from rbstorage.units import round_up


def map_rows(column: Column, tiers: Tiers) -> np.ndarray:
    """A writable array on the column, with one row for each row of the ring."""
    shape = (column.rows, *column.row_shape)
    if not column.size:
        return np.zeros(shape, column.dtype)
    data = tiers.map(column, writable=True)
    return data[: column.rows * column.row_bytes].view(column.dtype).reshape(shape)


def _tiers_for(new: Sequence[Column], spare: Room, block_bytes: int) -> list[Tier] | None:
    """The checksums give way to the keys: without them, a killed run can be resumed in place."""
    sizes = [column.size for column in new]
    if new and new[-1].number == CHECKSUMS:
        tiers = tiers_for(sizes, spare, block_bytes)
        keys = tiers_for(sizes[:-1], spare, block_bytes)
        is_better = tiers and RAM in tiers[:-1] and keys and RAM not in keys
        return [*keys, RAM] if keys and is_better and sizes[-1] <= spare.ram_bytes else tiers
    return tiers_for(sizes, spare, block_bytes)


class ColumnAllocator:
    """For one change of the columns. The caller then publishes `manifest`."""

    def __init__(
        self, manifest: Manifest, budget: Budget, tiers: Tiers, unlisted_bytes: int = 0
    ) -> None:
        """`unlisted_bytes` are on disk, but not in the manifest that the budget goes by."""
        self._columns = {column.number: column for column in manifest.all_columns}
        self._manifest, self._budget, self._tiers = manifest, budget, tiers
        # By tier, what has been taken that the manifest does not show yet.
        self._unlisted_bytes = [unlisted_bytes, 0]

    @property
    def manifest(self) -> Manifest:
        return self._manifest.with_columns(self._columns.values())

    def add(self, wanted: Manifest) -> str | None:
        """Make the columns that `wanted` adds. Returns why some went to RAM, if any did."""
        budget = self._budget
        new = [column for column in wanted.all_columns if column.number not in self._columns]
        overhead = bookkeeping_bytes(wanted, budget.block_bytes)
        overhead -= bookkeeping_bytes(self._manifest, budget.block_bytes)
        budget.claim_addresses(DISK, sum(column.size for column in new), use_reserve=True)
        spare = Room(budget.spare(DISK, self._unlisted_bytes[DISK]) - overhead, budget.spare(RAM))
        tiers = _tiers_for(new, spare, budget.block_bytes)
        if tiers is None:
            size = sum(column.size for column in new)
            raise NoRoom(RAM, size, "one key's rows cannot be split between the disk and RAM")
        reason = budget.reason(DISK) if RAM in tiers else None
        self._manifest = wanted
        self._unlisted_bytes[DISK] += overhead
        for column, tier in zip(new, tiers, strict=True):
            if tier is DISK:
                try:
                    self._columns[column.number] = self._allocate(column)
                    continue
                except NoRoom as shortage:
                    reason = budget.explain(shortage)
            self._columns[column.number] = self._allocate(self._in_ram(column))
        return reason

    def move_to_ram(self, number: int, rows: np.ndarray) -> None:
        """`rows` are the column's first, as far as any was ever touched."""
        moved = self._columns[number] = self._allocate(self._in_ram(self._columns[number]))
        self._tiers.write(moved, [(0, [as_bytes(rows)])])

    def freeze(self, written: Sequence[np.ndarray]) -> None:
        """For closing: move each column to the disk, and note the digest of its `written` rows."""
        for column, rows in zip(self._manifest.all_columns, written, strict=True):
            if column.in_ram:
                self._move_to_disk(column, rows)
            number = column.number
            self._columns[number] = replace(self._columns[number], digest=column_digest(rows))

    def _move_to_disk(self, column: Column, rows: np.ndarray) -> None:
        """The column stays in RAM if the disk has no room for it."""
        moved = replace(column, ram_offset=None)
        try:
            self._allocate(moved)
            self._tiers.write(moved, [(0, [as_bytes(rows)])])
        except (NoRoom, OSError):
            self._tiers.directory.remove(moved.name)
        else:
            self._columns[column.number] = moved

    def rewrite(self, column: Column, rows: np.ndarray) -> bool:
        """Give a column on disk a new file, which no reader maps. False if there is no room."""
        directory = self._tiers.directory
        try:
            self._budget.claim(DISK, column.size, use_reserve=True)
            # It borrows the reservation's name, which `resume` removes if a kill leaves it.
            directory.create_allocated(RESERVATION_FILE, column.size)
            directory.write(RESERVATION_FILE, [(0, [as_bytes(rows)]), *column.trailer])
            directory.sync(RESERVATION_FILE)
            directory.move(RESERVATION_FILE, column.name)
        except (NoRoom, OSError):
            directory.remove(RESERVATION_FILE)
            return False
        return True

    def _in_ram(self, column: Column) -> Column:
        return replace(
            column, ram_offset=self._tiers.arena_offset(column.size, self._columns.values())
        )

    def _allocate(self, column: Column) -> Column:
        if not column.size:
            return column
        tier, size = column.tier, round_up(column.size, self._budget.block_bytes)
        self._budget.claim(tier, size, use_reserve=True, unlisted_bytes=self._unlisted_bytes[tier])
        with no_space_as_no_room(tier, size):
            try:
                self._tiers.reserve(column)
                self._tiers.write(column, column.trailer)
            except OSError:
                if tier is DISK:
                    self._tiers.directory.remove(column.name)
                raise
        self._unlisted_bytes[tier] += size
        return column
