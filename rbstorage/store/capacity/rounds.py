"""One round of reclaiming garbage, in steps that keep pace with the growth of the store.

A round sweeps, and then empties the shards that it chose, one at a time so that only one is ever
stored twice. Its clock is the raw bytes that writes have added, so each write pays for its share.
`Maintenance` decides when a round starts, and whether it may go on.
"""

from collections.abc import Container, Sequence

import numpy as np

from rbstorage.pool import Move, Placement, Pool, Sweep, Usage
from rbstorage.space.forecast import GARBAGE_SHARE
from rbstorage.store.capacity.barriers import Barriers

# Work is counted in ids checked. Copying a plane costs this many, and one more for each byte.
_WORK_PER_PLANE = 2000


def worth_compacting(
    usages: Sequence[Usage], open_serials: Container[int], garbage_share: float
) -> list[Usage]:
    """The deadest sealed shards with live planes, enough to bring garbage to `garbage_share`."""
    sealed = [usage for usage in usages if usage.record.serial not in open_serials]
    kept = [each for each in usages if each.dead_share < 1 or each.record.serial in open_serials]
    stored_bytes = float(sum(usage.stored_bytes for usage in kept))
    garbage_bytes = sum(usage.stored_bytes * usage.dead_share for usage in kept)
    chosen = []
    for usage in sorted(sealed, key=lambda usage: -usage.dead_share):
        if usage.dead_share == 1:
            continue
        if garbage_bytes <= garbage_share * stored_bytes or usage.dead_share <= garbage_share:
            break
        chosen.append(usage)
        garbage_bytes -= usage.stored_bytes * usage.dead_share
        stored_bytes -= usage.stored_bytes * usage.dead_share
    return chosen


def live_bytes_of(usages: Sequence[Usage]) -> int:
    return int(sum(usage.stored_bytes * (1 - usage.dead_share) for usage in usages))


class Round:
    """Callers hold the lock. After an exception it must not be continued."""

    # The share of a round's growth that its sweep takes.
    SWEEP_SHARE = 0.25

    def __init__(
        self, pool: Pool, barriers: Barriers, start_bytes: int, deadline_bytes: int
    ) -> None:
        self._pool, self._barriers = pool, barriers
        self._start_bytes, self._span_bytes = start_bytes, deadline_bytes - start_bytes
        shards = pool.catalog.manifest.shards
        self._open_serials = {record.serial for record in shards if not record.sealed}
        self._sweep: Sweep | None = Sweep(pool)
        # The first is the one that `_move` is emptying.
        self._chosen: list[Usage] = []
        self._move: Move | None = None
        self._total_work = self._finished_work = 0
        self._progress = 0.0
        # 0 until the sweep is over.
        self.live_bytes = 0

    @property
    def is_over(self) -> bool:
        return self._sweep is None and not self._chosen

    def is_behind(self, grown_bytes: int) -> bool:
        passed_bytes = grown_bytes - self._start_bytes
        # Writes go on while a barrier runs, and wait for it only once the round is overdue.
        barrier = self._move.barrier if self._move else None
        if barrier is not None and barrier.is_running and passed_bytes <= self._span_bytes:
            return False
        return passed_bytes > min(self._progress, 1) * self._span_bytes

    def due_bytes(self) -> int:
        """Return the growth up to which it is certain not to be behind."""
        return self._start_bytes + int(min(self._progress, 1) * self._span_bytes)

    def catch_up(
        self, grown_bytes: int, id_columns: Sequence[np.ndarray], placement: Placement
    ) -> None:
        """Do the steps that are due. Raises NoRoom."""
        id_count = sum(map(len, id_columns))
        while not self.is_over and self.is_behind(grown_bytes):
            if self._sweep is None:
                self._step_move(id_columns, placement)
            elif self._sweep.step(id_columns):
                self._progress = self.SWEEP_SHARE * self._sweep.cursor.passed_ids / id_count
            else:
                self._choose(self._sweep.usages(), id_count)

    def _choose(self, usages: list[Usage], id_count: int) -> None:
        sealed = (usage for usage in usages if usage.record.serial not in self._open_serials)
        self._chosen = [usage for usage in sealed if usage.dead_share == 1]
        self._chosen += worth_compacting(usages, self._open_serials, GARBAGE_SHARE)
        self._total_work = sum(
            id_count + int(np.count_nonzero(usage.live)) * self._plane_work(usage)
            for usage in self._chosen
        )
        self._sweep, self.live_bytes = None, live_bytes_of(usages)

    def _plane_work(self, usage: Usage) -> int:
        return _WORK_PER_PLANE + self._pool.catalog.manifest.kinds[usage.record.kind].plane_bytes

    def _step_move(self, id_columns: Sequence[np.ndarray], placement: Placement) -> None:
        usage = self._chosen[0]
        move = self._move = self._move or Move(usage, self._barriers)
        goes_on = move.step(self._pool, id_columns, placement)
        if move.barrier is not None:
            move.barrier.start()
        work = self._finished_work + move.cursor.passed_ids
        work += move.copied_planes * self._plane_work(usage)
        self._progress = self.SWEEP_SHARE + (1 - self.SWEEP_SHARE) * work / (self._total_work + 1)
        if not goes_on:
            self._finished_work, self._move = work, None
            del self._chosen[0]
