"""Finding room for new planes: reclaim garbage, move to RAM, and only then refuse."""

from collections.abc import Container, Iterator, Mapping
from typing import Protocol

from rbstorage import trial
from rbstorage.errors import StorageFullError, warn
from rbstorage.format.manifest import Manifest
from rbstorage.format.placement import DISK, RAM, Tier
from rbstorage.format.schema import Batch, show_keys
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
            header.maintenance, catalog, budget, pool, rows, self.barriers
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

    def check(self, row_count: int) -> None:
        """Before a write lands, refuse or warn if a full ring will not fit."""
        self._preflight.check(row_count)

    def mark_growth(self) -> None:
        """After a write that was checked has landed."""
        self._growth.mark(self._catalog.manifest.max_rows)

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
        self._growth.count_rows(self._rows.tally.length)
        self.mark_growth()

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

    def attempts(self, overwrites: bool, shortages: Shortages) -> Iterator[Placement]:
        """Yield the placements to try, making room before each. Callers note the `shortages`."""
        work = self._maintenance
        tier = work.tier
        yield Placement(tier)
        while tier is DISK and self._shrink_reservation(shortages[DISK]):
            yield Placement(tier)
        if work.may_have_garbage and work.reclaim(_GARBAGE_SHARE_WHEN_SHORT):
            yield Placement(tier)
        # Trying a tier seals the open shards of the other, so RAM is not tried if there is none.
        tiers = [each for each in (tier.other, tier) if each is DISK or self.budget.spare(RAM) > 0]
        yield Placement(tiers[0])
        if work.reclaim(0, seal=True):
            yield from map(Placement, tiers)
        if overwrites:
            # The rows that it replaces will give the reserve back.
            yield from (Placement(each, use_reserve=True) for each in tiers)

    def _shrink_reservation(self, shortage: NoRoom) -> bool:
        write_failed = shortage.__cause__ is not None
        return write_failed and self.budget.reservation.make_more_room(shortage.needed_bytes)

    def change_tier(self, tier: Tier, shortages: Shortages, row_count: int) -> None:
        """A write's planes have found room in the other tier, which later ones then try first."""
        self._maintenance.use_tier(tier)
        if tier is RAM and DISK in shortages and self._maintenance.is_first_spill():
            warn(
                f"{self.budget.directory.path} has no room for more frames "
                f"({self.budget.explain(shortages[DISK])}), so they go to RAM, where "
                f"{self.outlook.how_long_ram_lasts(row_count)}. Free some disk and they move back; "
                "until then, the rows in RAM would not survive a kill."
            )

    def no_room_for_planes(self, shortages: Shortages, placed_rows: int) -> StorageFullError:
        """`placed_rows` are the share of the write that the planes which found room stand for."""
        return self.full_error(shortages, frame_keys(self._catalog.manifest), placed_rows)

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
