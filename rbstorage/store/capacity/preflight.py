"""Projecting the first steps to a full ring: to refuse or warn if it will not fit."""

from dataclasses import replace
from typing import Protocol

import numpy as np

from rbstorage.errors import StorageFullError, warn
from rbstorage.format.manifest import Manifest
from rbstorage.format.schema import Key, show_keys
from rbstorage.format.state import Tally
from rbstorage.geometry import likely_new_planes, planes_per_row
from rbstorage.options import Options
from rbstorage.pool import Pool
from rbstorage.space import forecast
from rbstorage.space.forecast import Need, need_for
from rbstorage.space.room import Room
from rbstorage.store.capacity.budget import Budget
from rbstorage.store.capacity.measurement import (
    compression_pays,
    compression_ratio,
    planes_that_slide_in,
    raw_plane_bytes,
)
from rbstorage.store.catalog import Catalog
from rbstorage.store.control import PreflightPart, clear
from rbstorage.system import io
from rbstorage.units import format_size

_FIRST_CHECK_ROWS = 128
_VERDICT_ROWS = 1000
_CHECKS_PER_LAP = 100
_FEWEST_PLANES_IN_A_STACK = 4
_POOR_SHARE = 0.75
# New environments may still be joining, each with a whole stack, for this many rows.
_MOST_START_UP_ROWS = 2**16
_START_UP_EXCESS = 1.25
# An estimate that grows by this little is no reason to doubt what was preallocated for it.
_WAVER = 1.02


def frame_keys(manifest: Manifest) -> str:
    keys = [column.field.key for column in manifest.columns if column.kind is not None]
    return show_keys(key for key in keys if key[:1] != ("next",) or key[1:] not in keys)


class WrittenRows(Protocol):
    tally: Tally

    def ids_by_key(self, kind: int) -> dict[Key, np.ndarray]: ...


class Preflight:
    """Callers hold the lock, and call it after a write's frames are stored but before it lands."""

    def __init__(
        self,
        own: PreflightPart,
        catalog: Catalog,
        budget: Budget,
        pool: Pool,
        rows: WrittenRows,
        options: Options,
    ) -> None:
        self._seen, self._catalog, self._budget, self._pool = own, catalog, budget, pool
        self._rows, self._options = rows, options

    def reset(self) -> None:
        clear(self._seen)

    def never_refuse(self) -> None:
        self._seen.passed = True

    def take_up_shards(self) -> None:
        """Count the rows that an earlier store wrote as the first write."""
        self.never_refuse()
        for record in self._catalog.manifest.shards:
            self._seen.first_planes[record.kind] += record.planes
        self._seen.first_rows = self._rows.tally.length

    def count_planes(self, kind: int, planes: int) -> None:
        seen = self._seen
        (seen.planes if seen.first_rows else seen.first_planes)[kind] += planes

    def count_rows(self, rows: int) -> None:
        if self._seen.first_rows:
            self._seen.rows += rows
        else:
            self._seen.first_rows = rows

    def _new_planes(self, pending_rows: int) -> list[float]:
        """For each kind, the planes that a row adds."""
        seen, kinds = self._seen, range(len(self._catalog.manifest.kinds))
        if seen.first_rows and seen.rows + pending_rows >= min(seen.first_rows, _FIRST_CHECK_ROWS):
            return [seen.planes[kind] / (seen.rows + pending_rows) for kind in kinds]
        rows = max(seen.first_rows + seen.rows + pending_rows, 1)
        return [(seen.first_planes[kind] + seen.planes[kind]) / rows for kind in kinds]

    def _plane_bytes(self, *, raw: bool = False) -> list[float]:
        compressed = self._options.compresses and not raw
        return [
            raw_plane_bytes(self._pool, kind)
            * (compression_ratio(self._pool, kind) if compressed else 1)
            for kind in range(len(self._catalog.manifest.kinds))
        ]

    def need(self, pending_rows: int, *, raw: bool = False) -> Need:
        sizes = self._plane_bytes(raw=raw)
        batch_rows = max(self._seen.largest_batch, pending_rows)
        return need_for(self._catalog.manifest, self._new_planes(pending_rows), sizes, batch_rows)

    def check(self, pending_rows: int) -> None:
        seen, manifest = self._seen, self._catalog.manifest
        seen.largest_batch = max(seen.largest_batch, pending_rows)
        rows = seen.first_rows + seen.rows + pending_rows
        if not manifest.kinds or self._rows.tally.length >= manifest.max_rows:
            return
        if not seen.first_rows:
            if self._options.preallocate:
                self._preallocate_a_guess(pending_rows)
            return
        if rows < max(seen.next_check, min(_FIRST_CHECK_ROWS, manifest.max_rows // 2)):
            return
        if rows <= min(_MOST_START_UP_ROWS, manifest.max_rows // 2):
            self._discount_start_up(pending_rows)
        room, need = self._budget.room(), self.need(pending_rows)
        if self._options.preallocate:
            self._preallocate(need)
        verdict_rows = min(_VERDICT_ROWS, manifest.max_rows // 4)
        if rows < verdict_rows:
            seen.next_check = min(2 * rows, verdict_rows)
            return
        if self._options.preflight != "off":
            self._judge(need, self.need(pending_rows, raw=True), room)
            self._check_sharing(self._new_planes(pending_rows))
        seen.passed = True
        seen.next_check = rows + max(_VERDICT_ROWS, manifest.max_rows // _CHECKS_PER_LAP)

    def _discount_start_up(self, pending_rows: int) -> None:
        """An environment's first row stores its whole stack, and its later rows do not."""
        seen, length = self._seen, self._rows.tally.length
        for kind in range(len(self._catalog.manifest.kinds)):
            planes = planes_that_slide_in(self._rows.ids_by_key(kind), length)
            for counts, rows in (
                (seen.first_planes, seen.first_rows),
                (seen.planes, seen.rows + pending_rows),
            ):
                if planes and counts[kind] > _START_UP_EXCESS * planes * rows:
                    counts[kind] = round(planes * rows)

    def _preallocate_a_guess(self, batch_rows: int) -> None:
        """Preallocate from shapes, unless that does not fit: a measured need may be far less."""
        manifest = self._catalog.manifest
        kinds = range(len(manifest.kinds))
        planes = [likely_new_planes(planes_per_row(manifest.columns, kind)) for kind in kinds]
        need = need_for(manifest, planes, self._plane_bytes(), batch_rows)
        if need.peak_bytes <= self._budget.room().disk_bytes:
            self._preallocate(need)

    def _preallocate(self, need: Need) -> None:
        self._budget.reservation.plan(need.peak_bytes, self._budget.room().disk_bytes)

    def _judge(self, need: Need, raw: Need, room: Room) -> None:
        verdict = forecast.judge(need, room)
        if verdict == "disk" or need.peak_bytes <= self._budget.reservation.planned_bytes * _WAVER:
            return
        message = self.explain(self._catalog.manifest, need, room)
        if need.frame_bytes < raw.frame_bytes:
            ratio = raw.frame_bytes / max(need.frame_bytes, 1)
            message += f" This counts on compression by {ratio:.1f}x, as measured so far."
        remedy = self.remedy(need, room.total_bytes if verdict == "no" else room.disk_bytes)
        hopeless = forecast.judge(need.with_frames_times(0.5), room) == "no"
        if hopeless and self._options.preflight == "raise" and not self._seen.passed:
            raise StorageFullError(f'{message} {remedy}; preflight="warn" starts anyway.')
        flag = "warned_of_no_fit" if verdict == "no" else "warned_of_ram"
        if not getattr(self._seen, flag):
            setattr(self._seen, flag, True)
            warn(f"{message} {remedy}.")

    def explain(self, manifest: Manifest, need: Need, room: Room) -> str:
        message = forecast.describe(
            need, room, str(self._budget.directory.path), frame_keys(manifest)
        )
        return message if io.HAS_MEMFD else f"{message} This system has no RAM fallback."

    def remedy(self, need: Need, room_bytes: int) -> str:
        limits, room = self._options.limits, self._budget.room()
        # A column cannot straddle the tiers.
        dense_steps = need.with_frames_times(0).max_steps(max(room.disk_bytes, room.ram_bytes))
        room_bytes = min(room_bytes, replace(need, steps=dense_steps).peak_bytes)
        return forecast.remedies(
            need,
            room_bytes,
            could_compress=self._options.compression == "none" and compression_pays(self._pool),
            budgeted=limits.disk_budget is not None or limits.ram_budget is not None,
        )

    def outlook(self) -> str:
        """A sentence for a ring that ran out of room while it filled and cannot fit, or none."""
        manifest, room = self._catalog.manifest, self._budget.room()
        if not self._seen.first_rows or self._rows.tally.length >= manifest.max_rows:
            return ""
        need = self.need(0)
        steps = forecast.round_steps(need.max_steps(room.total_bytes))
        if forecast.judge(need, room) != "no" or not steps:
            return ""
        size = format_size(need.peak_bytes)
        return f" The full buffer needs about {size}, and there is room for max_size={steps:_}."

    def _check_sharing(self, new_planes: list[float]) -> None:
        columns = self._catalog.manifest.columns
        for kind, planes in enumerate(new_planes):
            own = [c for c in columns if c.kind == kind and c.field.key[:1] != ("next",)]
            stacks = [c.field.key for c in own if c.row_shape[0] >= _FEWEST_PLANES_IN_A_STACK]
            total = planes_per_row(own, kind)
            is_poor = stacks and planes > _POOR_SHARE * total
            if is_poor and not self._seen.warned_of_sharing:
                self._seen.warned_of_sharing = True
                warn(
                    f"{show_keys(stacks)} shares few frames: each row adds {planes:.1f} of its "
                    f"{total} planes. If it is a stack, move normalisation, noise and "
                    "augmentation from after CatFrames to the buffer's transform, or name the "
                    "stacked axis with frames={key: FrameStack(n, dim)}."
                )
