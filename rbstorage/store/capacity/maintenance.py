"""Work between writes: reclaiming garbage, and moving RAM back to disk.

It also owns the choice that this work can change: the tier of new planes.

A sweep follows each 5% of growth, and the deadest shards are then compacted until under 8% of the
bytes are garbage. That bounds the space of a ring that turns for ever. Compacting only shards that
are mostly dead would not: frames that recur, such as reset screens, keep old shards alive.
"""

import contextlib
from typing import Protocol

import numpy as np

from rbstorage.format.placement import DISK, RAM, Tier
from rbstorage.format.shards.record import ENTRY, ShardRecord
from rbstorage.options import Options
from rbstorage.pool import NoRoom, Placement, Pool, Usage, compact, finalize, sweep
from rbstorage.space.forecast import GARBAGE_SHARE, SWEEP_GROWTH
from rbstorage.store.capacity.budget import Budget
from rbstorage.store.catalog import Catalog
from rbstorage.store.control import MaintenancePart, clear

_ROUNDS_PER_LAP = 512
_MOST_ROWS_BETWEEN_ROUNDS = 256
_MOST_BYTES_MOVED_AT_ONCE = 2**29
# Data leaves RAM only for a disk with room for this many shards, so that it does not bounce.
_SHARDS_OF_HEADROOM = 4
_DEAD_SHARE_WORTH_SEALING = 0.25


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
        options: Options,
    ) -> None:
        self._own, self._catalog, self._budget, self._pool = own, catalog, budget, pool
        self._rows, self._codec = rows, options.codec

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

    def placement(self, tier: Tier, *, use_reserve: bool = False) -> Placement:
        return Placement(tier, self._codec, use_reserve)

    @property
    def may_have_garbage(self) -> bool:
        return bool(self._own.may_have_garbage)

    def expect_garbage(self) -> None:
        self._own.may_have_garbage = True

    def count_growth(self, raw_bytes: int) -> None:
        self._own.grown_bytes += raw_bytes

    def reset(self) -> None:
        clear(self._own)

    def take_up_shards(self) -> None:
        """Sweep at the first write."""
        self._own.may_have_garbage, self._own.sweep_after_bytes = True, 0

    def before_write(self, row_count: int) -> None:
        own = self._own
        if own.may_have_garbage and own.grown_bytes > own.sweep_after_bytes:
            self.reclaim(GARBAGE_SHARE)
        own.rows_until_due -= row_count
        if own.rows_until_due <= 0:
            interval = self._catalog.manifest.max_rows // _ROUNDS_PER_LAP
            own.rows_until_due = min(interval, _MOST_ROWS_BETWEEN_ROUNDS)
            with contextlib.suppress(NoRoom):
                for record in self._unfinished():
                    if not record.in_ram:
                        finalize(self._pool, record, use_reserve=True)
                self._leave_ram()

    def reclaim(self, garbage_share: float, *, seal: bool = False) -> bool:
        """Free dead shards and compact the deadest, down to `garbage_share`. True if any went."""
        pool, shards = self._pool, self._catalog.manifest.shards
        usages = sweep(pool, self._rows.id_columns())
        still_open = {record.serial: record for record in shards if not record.sealed}
        for usage in usages:
            is_open = usage.record.serial in still_open
            if seal and is_open and usage.dead_share > _DEAD_SHARE_WORTH_SEALING:
                pool.seal(still_open.pop(usage.record.serial))
        sealed = [usage for usage in usages if usage.record.serial not in still_open]
        dead = [usage.record for usage in sealed if usage.dead_share == 1]
        pool.retire(record for record in dead if record.planes)
        kept = [usage for usage in usages if usage.record not in dead]
        stored_bytes = float(sum(usage.stored_bytes for usage in kept))
        garbage_bytes = sum(usage.stored_bytes * usage.dead_share for usage in kept)
        freed = bool(dead)
        for usage in sorted(sealed, key=lambda usage: -usage.dead_share):
            if usage.dead_share == 1:
                continue
            if garbage_bytes <= garbage_share * stored_bytes or usage.dead_share <= garbage_share:
                break
            if not self._compact(usage):
                break
            freed = True
            garbage_bytes -= usage.stored_bytes * usage.dead_share
            stored_bytes -= usage.stored_bytes * usage.dead_share
        self._own.grown_bytes = 0
        self._own.sweep_after_bytes = int(SWEEP_GROWTH * sum(map(self._live_raw_bytes, usages)))
        return freed

    def _live_raw_bytes(self, usage: Usage) -> int:
        plane_bytes = self._catalog.manifest.kinds[usage.record.kind].plane_bytes
        return int(np.count_nonzero(usage.live)) * (plane_bytes + ENTRY.itemsize)

    def _compact(self, usage: Usage) -> bool:
        """Rewrite a shard's live planes, in the other tier if this one has no room for them."""
        size = usage.stored_bytes * (1 - usage.dead_share) + 4 * self._budget.block_bytes
        for tier in (self.tier, self.tier.other):
            if size <= self._budget.spare(tier):
                with contextlib.suppress(NoRoom):
                    compact(self._pool, usage, self._rows.id_columns(), self.placement(tier))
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
                finalize(self._pool, sealed, use_reserve=False)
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
                finalize(self._pool, record, use_reserve=True)
