"""Giving columns their space, on disk or in RAM.

Columns are written through mappings, where a lack of space would be SIGBUS. So each takes all of
its space when it is made, and so lies wholly in one tier.
"""

from dataclasses import replace

import numpy as np

from rbstorage.format.manifest import Column, Manifest, as_bytes
from rbstorage.format.placement import DISK, RAM
from rbstorage.pool import NoRoom, Tiers, no_space_as_no_room
from rbstorage.space.footprint import bookkeeping_bytes
from rbstorage.space.forecast import tiers_for
from rbstorage.space.room import Room
from rbstorage.store.capacity.budget import Budget
from rbstorage.store.rows.columns import map_column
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
        map_column(moved, self._tiers)[: len(rows)] = rows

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

    def _in_ram(self, column: Column) -> Column:
        beside = replace(self._manifest, columns=tuple(self.columns))
        return replace(column, ram_offset=beside.arena_offset(column.size))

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
