"""Finding room for new planes: reclaim garbage, move to RAM, and only then refuse."""

from collections.abc import Container, Iterator, Mapping
from typing import Protocol

import numpy as np

from rbstorage import trial
from rbstorage.errors import StorageFullError, warn
from rbstorage.format.manifest import Manifest
from rbstorage.format.placement import DISK, RAM, Tier
from rbstorage.format.schema import Batch, show_keys
from rbstorage.format.shards.record import ENTRY
from rbstorage.kernel import Distinct, NewPlanes
from rbstorage.options import Options
from rbstorage.pool import NoRoom, Placement, Pool
from rbstorage.space.verdict import ADDRESS_LIMIT
from rbstorage.store.capacity.barriers import Barriers, NumberedRows
from rbstorage.store.capacity.budget import Budget
from rbstorage.store.capacity.growth import Growth
from rbstorage.store.capacity.maintenance import IdColumns, Maintenance
from rbstorage.store.capacity.measurement import WrittenRows, totals_of
from rbstorage.store.capacity.outlook import Outlook, frame_keys
from rbstorage.store.capacity.preflight import Preflight
from rbstorage.store.catalog import Catalog
from rbstorage.store.control import Header
from rbstorage.system import io
from rbstorage.units import format_size

_GARBAGE_SHARE_WHEN_SHORT = 0.03

Shortages = dict[Tier, NoRoom]
# By kind.
Wanted = Mapping[int, Distinct]
# By kind, the planes of a write that `Growth` has yet to count, and all its new planes.
Uncounted = dict[int, tuple[int, int]]


class StoredRows(IdColumns, NumberedRows, WrittenRows, Protocol):
    """What this package reads of the table, which stands above it."""


class SpaceManager:
    """The front of this package. Callers hold the lock."""

    def __init__(
        self,
        header: Header,
        catalog: Catalog,
        budget: Budget,
        pool: Pool,
        rows: StoredRows,
        options: Options,
    ) -> None:
        self.budget, self._catalog, self._pool, self._rows = budget, catalog, pool, rows
        self.barriers = Barriers(header.barriers, catalog, budget.directory, rows)
        self._maintenance = Maintenance(
            header.maintenance, catalog, budget, pool, rows, self.barriers, options
        )
        self._growth = growth = Growth(header.growth)
        self.outlook = Outlook(growth, budget, pool, rows, self._maintenance, options)
        self._preflight = Preflight(
            header.preflight, growth, self.outlook, budget, pool, rows, options
        )

    def maintain(self, row_count: int) -> None:
        """Before a write, do whatever work has come due."""
        self._pool.expect_rows(self._rows.tally.high)
        self._maintenance.before_write(row_count)

    def place(self, wanted: Wanted, row_count: int, overwrites: bool) -> dict[int, np.ndarray]:
        """Store the planes that are new. Returns, for each kind, the ids of each row's planes."""
        shortages: Shortages = {}
        self._pool.expect_rows(self._rows.tally.high + row_count)
        try:
            return self._place(wanted, row_count, overwrites, shortages)
        finally:
            shortages.clear()  # Their tracebacks hold this frame, the batch and some mappings.
            self.budget.reservation.refill()

    def check(self, row_count: int) -> None:
        """Before a write lands, refuse or warn if a full ring will not fit."""
        self._preflight.check(row_count)

    def count_rows(self, row_count: int) -> None:
        """After a write has landed."""
        self._growth.count_rows(row_count, self._catalog.manifest.max_rows)

    @property
    def round_stamp(self) -> int:
        """It changes whenever compaction has done some of a round's work."""
        return self._maintenance.round_stamp

    def expect_garbage(self) -> None:
        """Some planes may no longer be in any row."""
        self._maintenance.expect_garbage()

    def reset(self, *, drop_frames: bool = False) -> None:
        """Forget what was learned from rows that are now gone."""
        self._growth.reset()
        self._preflight.reset()
        self.barriers.reset()
        self._maintenance.reset()  # First, so that no round goes on over shards that are gone.
        if drop_frames:
            self._pool.retire(self._catalog.manifest.shards)

    def never_refuse(self) -> None:
        """For rows that exist already, which a forecast has no reason to refuse."""
        self._preflight.never_refuse()

    def take_up_shards(self) -> None:
        """Go on with shards that an earlier store wrote."""
        self._pool.rebuild_index()
        self._maintenance.take_up_shards()
        self._preflight.never_refuse()
        # Their rows count as the first write.
        self._growth.count_planes(*map(int, totals_of(self._pool)))
        self._growth.note_room(self.budget.room().total_bytes)
        length, max_rows = self._rows.tally.length, self._catalog.manifest.max_rows
        self._growth.count_rows(length, max_rows, is_one_write=False)

    def drop_garbage(self, spared: Container[int]) -> None:
        """All of it, but for that in the shards whose serials are `spared`."""
        self._pool.seal_all()
        if self._maintenance.may_have_garbage:
            self._maintenance.reclaim(0, spared=spared)

    def prepare_to_close(self, *, may_compact: bool) -> None:
        self._maintenance.use_tier(DISK)
        if may_compact:
            self._maintenance.shrink_what_is_in_ram()

    def finalize_shards(self) -> None:
        self._maintenance.finalize_all()

    def _place(
        self, wanted: Wanted, row_count: int, overwrites: bool, shortages: Shortages
    ) -> dict[int, np.ndarray]:
        uncounted: Uncounted = {}
        for placement in self._attempts(overwrites, shortages):
            # Reclaiming moves planes and frees this batch's own, so each attempt starts afresh.
            try:
                ids = {
                    kind: self._store(kind, wanted[kind], placement, uncounted) for kind in wanted
                }
            except NoRoom as shortage:
                shortages[shortage.tier] = shortage
                continue
            self._maintenance.use_tier(placement.tier)
            if placement.tier is RAM and DISK in shortages and self._maintenance.is_first_spill():
                self._warn_of_spill(shortages[DISK], row_count)
            return ids
        raise self.full_error(
            shortages, frame_keys(self._catalog.manifest), _placed_rows(uncounted, row_count)
        )

    def _store(
        self, kind: int, distinct: Distinct, placement: Placement, uncounted: Uncounted
    ) -> np.ndarray:
        ids, missing = self._pool.find(kind, distinct.digests)
        if len(missing):
            plane_bytes = self._catalog.manifest.kinds[kind].plane_bytes
            new = NewPlanes(distinct.planes, distinct.digests, distinct.likes, missing, ids)
            # However many attempts it takes, a plane counts once.
            left, _ = uncounted.setdefault(kind, (len(missing), len(missing)))
            for count, data_bytes in self._pool.append(kind, new, placement):
                self._maintenance.count_growth(count * (plane_bytes + ENTRY.itemsize))
                counted = min(count, left)
                stored_bytes = data_bytes * counted // count + counted * ENTRY.itemsize
                raw_bytes = (
                    counted * (plane_bytes + ENTRY.itemsize) if plane_bytes else stored_bytes
                )
                self._growth.count_planes(counted, raw_bytes, stored_bytes)
                left -= counted
                uncounted[kind] = (left, uncounted[kind][1])
        # The all-zero plane's position is -1, and `find` ends the ids with its id for that.
        return ids.take(distinct.which)

    def _attempts(self, overwrites: bool, shortages: Shortages) -> Iterator[Placement]:
        """Each placement is asked for only after the one before has failed."""
        work = self._maintenance
        tier = work.tier
        yield work.placement(tier)
        while tier is DISK and self._shrink_reservation(shortages[DISK]):
            yield work.placement(tier)
        if work.may_have_garbage and work.reclaim(_GARBAGE_SHARE_WHEN_SHORT):
            yield work.placement(tier)
        # Trying a tier seals the open shards of the other, so RAM is not tried if there is none.
        tiers = [each for each in (tier.other, tier) if each is DISK or self.budget.spare(RAM) > 0]
        yield work.placement(tiers[0])
        if work.reclaim(0, seal=True):
            yield from map(work.placement, tiers)
        if overwrites:
            # The rows that it replaces will give the reserve back.
            yield from (work.placement(each, use_reserve=True) for each in tiers)

    def _shrink_reservation(self, shortage: NoRoom) -> bool:
        write_failed = shortage.__cause__ is not None
        return write_failed and self.budget.reservation.make_more_room(shortage.needed_bytes)

    def _warn_of_spill(self, shortage: NoRoom, row_count: int) -> None:
        warn(
            f"{self.budget.directory.path} has no room for more frames "
            f"({self.budget.explain(shortage)}), so they go to RAM, where "
            f"{self.outlook.how_long_ram_lasts(row_count)}. Free some disk and they move back; "
            "until then, the rows in RAM would not survive a kill."
        )

    def full_error(
        self, shortages: Mapping[Tier, NoRoom], keys: str, pending_rows: int = 0
    ) -> StorageFullError:
        budget, held = self.budget, self.budget.held()
        disk_reason, ram_reason = (
            budget.explain(shortages[tier]) if tier in shortages else budget.reason(tier)
            for tier in (DISK, RAM)
        )
        if not io.HAS_MEMFD:
            ram_reason = "this system has none"
        size = max(shortage.needed_bytes for shortage in shortages.values())
        remedy = "Use another scratch_dir, larger budgets or a smaller max_size"
        if self._rows.tally.length:
            remedy = (
                "Sampling goes on. Free some disk and repeat the write, or save the buffer and "
                "load it with larger budgets or another scratch_dir"
            )
        if ADDRESS_LIMIT in disk_reason + ram_reason:
            remedy = "Sampling goes on. Raise that limit, or use a smaller max_size"
        return StorageFullError(
            f"There is no room for {format_size(size)} more of {keys}: {budget.directory.path} "
            f"holds {format_size(held.disk_bytes)} ({disk_reason}) and the RAM fallback "
            f"{format_size(held.ram_bytes)} ({ram_reason}). Nothing was written. {remedy}."
            + self.outlook.when_full(pending_rows)
        )

    def no_room_for_columns(
        self, wanted: Manifest, shortage: NoRoom, batch: Batch, row_count: int
    ) -> StorageFullError:
        """The error for the columns that `wanted` adds. The first get a forecast, if that helps."""
        known = len(self._catalog.manifest.columns)
        if not known and (
            message := self.outlook.no_room_for_columns(wanted, trial.first_rows(batch), row_count)
        ):
            return StorageFullError(message)
        keys = show_keys(column.field.key for column in wanted.columns[known:])
        return self.full_error({shortage.tier: shortage}, keys)


def _placed_rows(uncounted: Uncounted, row_count: int) -> int:
    """The share of a failed write's rows that the planes which did find room stand for."""
    left, new = (sum(each[at] for each in uncounted.values()) for at in (0, 1))
    return row_count * (new - left) // max(new, 1)
