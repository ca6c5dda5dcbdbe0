"""Work between writes: reclaiming garbage, and moving RAM back to disk.

It also owns the choice that this work can change: the tier of new planes.

A sweep follows each 4% of growth, and the deadest shards are then compacted until under 8% of the
bytes are garbage. That bounds the space of a ring that turns for ever. Compacting only shards that
are mostly dead would not: frames that recur, such as reset screens, keep old shards alive.

That work is a *round*, and is spread over the writes of the next 4% of growth. It is done at once
only where room is short, or one write is a large part of that growth.

A round lives in the memory of one process, which leaves a new random *stamp* in the header each
time that it works. It may go on only while the header has its stamp. So a round is dropped for
good if it was cut off, or if anyone else has freed shards, and only one of a forked pair keeps it.
If its process stops writing, another starts afresh, with the same deadline.
"""

import contextlib
import secrets
from collections.abc import Container
from typing import Protocol

import numpy as np

from rbstorage.format.placement import DISK, RAM, Tier
from rbstorage.format.shards.record import ENTRY, ShardRecord
from rbstorage.pool import NoRoom, Placement, Pool, Usage, compact, finalize, sweep
from rbstorage.space.forecast import GARBAGE_SHARE, SWEEP_GROWTH
from rbstorage.store.capacity.barriers import Barriers
from rbstorage.store.capacity.budget import Budget
from rbstorage.store.capacity.rounds import Round, live_bytes_of, worth_compacting
from rbstorage.store.catalog import Catalog
from rbstorage.store.control import MaintenancePart, clear

# How often to look for shards that can be finalized, or can leave RAM.
_CHECKS_PER_LAP = 512
_MOST_ROWS_BETWEEN_CHECKS = 256
_MOST_BYTES_MOVED_AT_ONCE = 2**29
# Data leaves RAM only for a disk with room for this many shards, so that it does not bounce.
_SHARDS_OF_HEADROOM = 4
_DEAD_SHARE_WORTH_SEALING = 0.25
# Garbage also gathers while a round sweeps, and the two together must stay within SWEEP_GROWTH.
_ROUND_GROWTH = SWEEP_GROWTH / (1 + Round.SWEEP_SHARE)
_LEAST_LIVE_SHARE = (1 - GARBAGE_SHARE) / (1 + SWEEP_GROWTH)
# A round is taken over after this share of the growth that was left to it passes with no work.
_IDLE_SHARE = 0.25
# Runs that are resumed often might never finish a round, so each does its first at once.
_OVERDUE = -(2**62)


class IdColumns(Protocol):
    def id_columns(self) -> list[np.ndarray]:
        """Flat views of every plane id that a row holds."""


class Maintenance:
    """Callers hold the lock. Each step can stop anywhere, and gives up quietly without room."""

    def __init__(
        self,
        own: MaintenancePart,
        catalog: Catalog,
        budget: Budget,
        pool: Pool,
        rows: IdColumns,
        barriers: Barriers,
    ) -> None:
        self._own, self._catalog, self._budget, self._pool = own, catalog, budget, pool
        self._rows, self._barriers = rows, barriers
        self._round: Round | None = None
        self._stamp = 0

    @property
    def tier(self) -> Tier:
        """Where new planes go first."""
        return RAM if self._own.spilled else DISK

    def use_tier(self, tier: Tier) -> None:
        self._own.spilled = tier is RAM

    def is_first_spill(self) -> bool:
        """True once, until the disk has had plenty of room again."""
        warned, self._own.warned_of_spill = self._own.warned_of_spill, True
        return not warned

    @property
    def may_have_garbage(self) -> bool:
        return bool(self._own.may_have_garbage)

    @property
    def live_bytes(self) -> int:
        """The stored bytes of the planes that rows used at the last sweep; 0 before the first."""
        return int(self._own.live_bytes)

    @property
    def round_stamp(self) -> int:
        return int(self._own.round_stamp)

    def expect_garbage(self) -> None:
        self._own.may_have_garbage = True

    def reset(self) -> None:
        self._drop_round()
        clear(self._own)

    def take_up_shards(self) -> None:
        """Sweep at the first write."""
        self._drop_round()
        self._own.may_have_garbage, self._own.sweep_after_bytes = True, _OVERDUE

    def before_write(self, row_count: int) -> None:
        """Do the work that is due, and tell the kernel when more will be."""
        own = self._own
        if not own.may_have_garbage:
            own.grown_bytes = 0
        elif own.round_stamp:
            self._continue_round()
        elif own.grown_bytes > max(own.sweep_after_bytes, 0):
            self._start_round()
        if not own.round_stamp:
            own.due_bytes = max(own.sweep_after_bytes, 0)
        elif self._round is not None and self._stamp == own.round_stamp:
            own.due_bytes = self._round.due_bytes()
        own.rows_until_due -= row_count
        if own.rows_until_due <= 0:
            interval = self._catalog.manifest.max_rows // _CHECKS_PER_LAP
            own.rows_until_due = min(interval, _MOST_ROWS_BETWEEN_CHECKS)
            with contextlib.suppress(NoRoom):
                for record in self._unfinished():
                    if not record.in_ram:
                        finalize(self._pool, record, self._barriers, use_reserve=True)
                self._leave_ram()

    def _start_round(self) -> None:
        own, manifest = self._own, self._catalog.manifest
        stored_bytes = sum(
            record.planes * (manifest.kinds[record.kind].plane_bytes + ENTRY.itemsize)
            for record in manifest.shards
        )
        span_bytes = int(stored_bytes * _LEAST_LIVE_SHARE * _ROUND_GROWTH)
        late_bytes = own.grown_bytes - own.sweep_after_bytes
        if 2 * late_bytes >= span_bytes:
            self.reclaim(GARBAGE_SHARE)
            return
        own.grown_bytes, own.sweep_after_bytes = late_bytes, 0
        own.deadline_bytes = span_bytes
        self._work_on(Round(self._pool, self._barriers, 0, span_bytes))

    def _would_leave_the_disk(self) -> bool:
        """Whether a round, which copies to the tier of new planes, could put synced ones in RAM."""
        return self.tier is RAM and self._barriers.has_promised_rows()

    def _continue_round(self) -> None:
        own = self._own
        if self._round is not None and self._stamp == own.round_stamp:
            if self._round.is_behind(own.grown_bytes):
                self._work_on(self._round)
            return
        self._round = None
        idle_bytes = own.grown_bytes - own.due_bytes
        if own.grown_bytes >= own.deadline_bytes:
            self.reclaim(GARBAGE_SHARE)
        elif idle_bytes > _IDLE_SHARE * (own.deadline_bytes - own.due_bytes):
            self._drop_round()
            self._work_on(Round(self._pool, self._barriers, own.grown_bytes, own.deadline_bytes))

    def _work_on(self, current: Round) -> None:
        if self._would_leave_the_disk():
            self.reclaim(GARBAGE_SHARE)
            return
        own, self._round = self._own, None
        own.round_stamp = self._stamp = secrets.randbits(63) + 1
        try:
            # The reserve is left whole, so that `reclaim` can always take over.
            current.catch_up(own.grown_bytes, self._rows.id_columns(), Placement(self.tier))
        except NoRoom:
            self.reclaim(GARBAGE_SHARE)
            return
        own.live_bytes = current.live_bytes or own.live_bytes
        if current.is_over:
            own.sweep_after_bytes, own.round_stamp = own.deadline_bytes, 0
        else:
            self._round = current

    def _drop_round(self) -> None:
        """In every process. Call it before freeing any shard: a round's copies look dead."""
        self._round, self._own.round_stamp, self._own.due_bytes = None, 0, -1
        self._catalog.set_leaving(0)

    def reclaim(
        self, garbage_share: float, *, seal: bool = False, spared: Container[int] = ()
    ) -> bool:
        """Free dead shards and compact the deadest, down to `garbage_share`. True if any went.

        Shards whose serials are `spared` are not compacted. Only with `seal`, which is the last
        resort before an error, may the planes of synced rows move from the disk to RAM.
        """
        self._drop_round()
        pool, shards = self._pool, self._catalog.manifest.shards
        usages = sweep(pool, self._rows.id_columns())
        self._own.live_bytes = live_bytes_of(usages)
        still_open = {record.serial: record for record in shards if not record.sealed}
        for usage in usages:
            is_open = usage.record.serial in still_open
            if seal and is_open and usage.dead_share > _DEAD_SHARE_WORTH_SEALING:
                pool.seal(still_open.pop(usage.record.serial))
        sealed = [usage for usage in usages if usage.record.serial not in still_open]
        freed = self._retire([usage.record for usage in sealed if usage.dead_share == 1])
        unspared = [usage for usage in usages if usage.record.serial not in spared]
        for usage in worth_compacting(unspared, still_open, garbage_share):
            is_promised = not usage.record.in_ram and self._barriers.has_promised_rows()
            if is_promised and not seal:
                freed |= self._compact(usage, [DISK])
            elif self._compact(usage, [self.tier, self.tier.other]):
                freed = True
            else:
                break
        self._own.grown_bytes = 0
        self._own.sweep_after_bytes = int(_ROUND_GROWTH * sum(map(self._live_raw_bytes, usages)))
        return freed

    def _retire(self, dead: list[ShardRecord]) -> bool:
        """They may be dead only because a move, which was then dropped, has replaced their ids."""
        try:
            self._barriers.wait(self._barriers.for_ids() if dead else None)
        except NoRoom:
            return False
        self._pool.retire(record for record in dead if record.planes)
        return bool(dead)

    def _live_raw_bytes(self, usage: Usage) -> int:
        plane_bytes = self._catalog.manifest.kinds[usage.record.kind].plane_bytes
        return int(np.count_nonzero(usage.live)) * (plane_bytes + ENTRY.itemsize)

    def _compact(self, usage: Usage, tiers: list[Tier]) -> bool:
        """Rewrite a shard's live planes, in the first of `tiers` that has room for them."""
        self._drop_round()
        size = usage.stored_bytes * (1 - usage.dead_share) + 4 * self._budget.block_bytes
        for tier in tiers:
            if size <= self._budget.spare(tier):
                with contextlib.suppress(NoRoom):
                    compact(
                        self._pool,
                        usage,
                        self._rows.id_columns(),
                        Placement(tier),
                        self._barriers,
                    )
                    return True
        return False

    def _unfinished(self) -> list[ShardRecord]:
        """The sealed shards that are in RAM, or not yet in the form that the backend keeps."""
        manifest = self._catalog.manifest
        return [each for each in manifest.shards if each.sealed and not manifest.is_final(each)]

    def _leave_ram(self) -> None:
        budget = self._budget
        in_ram = [record for record in self._catalog.manifest.shards if record.in_ram]
        if not self._own.spilled and not in_ram:
            return
        shard_bytes = max(*map(budget.reserve_bytes, Tier), 4 * budget.block_bytes)
        headroom = _SHARDS_OF_HEADROOM * shard_bytes
        if budget.spare(DISK) < headroom or not budget.reservation.can_allocate(headroom):
            return
        moved_bytes = 0
        for record in in_ram:
            if moved_bytes > _MOST_BYTES_MOVED_AT_ONCE or budget.spare(DISK) < headroom:
                return
            sealed = self._catalog.as_sealed(record)
            if not record.sealed:
                self._pool.seal(record)
            if sealed.planes:
                finalize(self._pool, sealed, self._barriers, use_reserve=False)
            moved_bytes += sealed.size
        self._own.spilled = False
        # A disk that is only just large enough would give the warning on every lap.
        if budget.spare(DISK) > budget.held().disk_bytes // 4:
            self._own.warned_of_spill = False

    def shrink_what_is_in_ram(self) -> None:
        """Drop garbage, so that more of it will fit on disk."""
        self._pool.seal_all()
        if self._own.may_have_garbage and any(each.in_ram for each in self._unfinished()):
            self.reclaim(GARBAGE_SHARE)

    def finalize_all(self) -> None:
        """Seal every shard, and put as many as fit on disk in their final form."""
        self._pool.seal_all()
        for record in self._unfinished():
            with contextlib.suppress(NoRoom):
                finalize(self._pool, record, self._barriers, use_reserve=True)
