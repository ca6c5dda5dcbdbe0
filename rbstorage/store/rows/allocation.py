"""Giving columns their space, on disk or in RAM.

Columns are written through mappings, where a lack of space would be SIGBUS. So each takes all of
its space when it is made, and so lies wholly in one tier.
"""

from dataclasses import replace

import numpy as np

from rbstorage.format.manifest import Column, Manifest, as_bytes
from rbstorage.format.paths import RESERVATION_FILE
from rbstorage.format.placement import DISK, RAM
from rbstorage.pool import NoRoom, Tiers, no_space_as_no_room
from rbstorage.space.footprint import bookkeeping_bytes
from rbstorage.space.forecast import tiers_for
from rbstorage.space.room import Room
from rbstorage.store.capacity.budget import Budget
from rbstorage.units import round_up


class ColumnAllocator:
    """For one change of `manifest`. It makes `columns`, which the caller then publishes."""

    def __init__(self, manifest: Manifest, budget: Budget, tiers: Tiers) -> None:
        self.columns = list(manifest.columns)
        self._manifest, self._budget, self._tiers = manifest, budget, tiers
        # By tier, what has been taken that the manifest does not show yet.
        self._unlisted_bytes = [0, 0]

    def add(self, wanted: Manifest) -> str | None:
        """Make the columns that `wanted` adds. Returns why some went to RAM, if any did."""
        budget, new = self._budget, wanted.columns[len(self.columns) :]
        overhead = bookkeeping_bytes(wanted, budget.block_bytes)
        overhead -= bookkeeping_bytes(self._manifest, budget.block_bytes)
        budget.claim_addresses(DISK, sum(column.size for column in new), use_reserve=True)
        spare = Room(budget.spare(DISK) - overhead, budget.spare(RAM))
        tiers = tiers_for(new, spare, budget.block_bytes)
        if tiers is None:
            size = sum(column.size for column in new)
            raise NoRoom(RAM, size, "one key's rows cannot be split between the disk and RAM")
        reason = budget.reason(DISK) if RAM in tiers else None
        self._unlisted_bytes[DISK] += overhead
        for column, tier in zip(new, tiers, strict=True):
            if tier is DISK:
                try:
                    self.columns.append(self._allocate(column))
                    continue
                except NoRoom as shortage:
                    reason = budget.explain(shortage)
            self.columns.append(self._allocate(self._in_ram(column)))
        return reason

    def move_to_ram(self, number: int, rows: np.ndarray) -> None:
        """`rows` are the column's first, as far as any was ever touched."""
        moved = self.columns[number] = self._allocate(self._in_ram(self.columns[number]))
        self._tiers.write(moved, [(0, [as_bytes(rows)])])

    def move_to_disk(self, number: int, rows: np.ndarray) -> None:
        """The column stays in RAM if the disk has no room for it."""
        moved = replace(self.columns[number], ram_offset=None)
        try:
            self._allocate(moved)
            self._tiers.write(moved, [(0, [as_bytes(rows)])])
        except (NoRoom, OSError):
            self._tiers.directory.remove(moved.name)
        else:
            self.columns[number] = moved

    def rewrite(self, number: int, rows: np.ndarray) -> bool:
        """Give a column on disk a new file, which no view maps. False if there is no room."""
        column, directory = self.columns[number], self._tiers.directory
        try:
            self._budget.claim(DISK, column.size, use_reserve=True)
            # It borrows the reservation's name, which `resume` removes if a kill leaves it.
            directory.create_allocated(RESERVATION_FILE, column.size)
            directory.write(RESERVATION_FILE, [(0, [as_bytes(rows)]), *column.trailer])
            directory.move(RESERVATION_FILE, column.name)
        except (NoRoom, OSError):
            directory.remove(RESERVATION_FILE)
            return False
        return True

    def _in_ram(self, column: Column) -> Column:
        return replace(column, ram_offset=self._tiers.arena_offset(column.size, self.columns))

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
