"""Keeping synced rows safe from a power cut while compaction moves their planes.

A row is *promised* if it was written before the latest sync began. While the ring has no such row,
which is always so before the first sync, no barrier is needed.
"""

import functools
from collections.abc import Iterable
from typing import Protocol

from rbstorage.format.placement import DISK
from rbstorage.format.shards.record import ShardRecord
from rbstorage.format.state import Tally
from rbstorage.pool import no_space_as_no_room
from rbstorage.store.catalog import Catalog
from rbstorage.store.control import BarriersPart
from rbstorage.system.held_directory import HeldDirectory
from rbstorage.threads import Job


class NumberedRows(Protocol):
    tally: Tally

    def oldest_number(self) -> int:
        """The lowest write number of any row."""


class Barriers:
    """The pool's `SyncBarriers`. Callers hold the lock, but a barrier may run without it."""

    def __init__(
        self, own: BarriersPart, catalog: Catalog, directory: HeldDirectory, rows: NumberedRows
    ) -> None:
        self._own, self._catalog, self._directory, self._rows = own, catalog, directory, rows
        # The latest barrier for ids, and the moves that it covers.
        self._for_ids: tuple[Job | None, int] = (None, 0)

    def promise_rows(self) -> None:
        """Call it before a sync begins."""
        self._own.promised_rows = self._rows.tally.rows_written

    def take_up_rows(self) -> None:
        """An earlier run may have synced any of them, and been killed while it moved ids."""
        self.promise_rows()
        self.note_moving_ids()

    def reset(self) -> None:
        self._own.promised_rows = 0

    def has_promised_rows(self) -> bool:
        promised, tally = self._own.promised_rows, self._rows.tally
        if not promised or not tally.length:
            return False
        if tally.rows_written - promised < tally.length or self._rows.oldest_number() <= promised:
            return True
        self.reset()
        return False

    def _barrier(self, names: list[str]) -> Job | None:
        if not names or not self.has_promised_rows():
            return None
        return Job(functools.partial(self._directory.duplicate().sync_all, names))

    def for_shards(self, shards: Iterable[ShardRecord]) -> Job | None:
        names = [record.name for record in shards if not record.in_ram]
        return self._barrier([*names, *{name.partition("/")[0] for name in names}])

    def note_moving_ids(self) -> None:
        self._own.moves += 1

    def for_ids(self) -> Job | None:
        if self._own.moves == self._own.synced_moves:
            return None
        columns = (each for each in self._catalog.manifest.columns if each.kind is not None)
        barrier = self._barrier([column.name for column in columns if not column.in_ram])
        self._for_ids = (barrier, self._own.moves)
        return barrier

    def wait(self, barrier: Job | None) -> None:
        if barrier is None:
            return
        with no_space_as_no_room(DISK, 0):  # A network file system may only now find out.
            barrier.finish()
        if barrier is self._for_ids[0]:
            self._own.synced_moves, self._for_ids = self._for_ids[1], (None, 0)
