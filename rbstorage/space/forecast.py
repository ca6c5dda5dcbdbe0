"""What a full ring will need, as a pure function of what was measured.

The live store and the planner both call `forecast`. A guess may stand in for a measurement that is
missing, but never overrides one.
"""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

from rbstorage.format.manifest import Manifest
from rbstorage.format.shards.record import MAX_SHARD_BYTES
from rbstorage.space.footprint import bookkeeping_bytes, index_bytes
from rbstorage.system.mmap import PAGE_BYTES

SHARDS_PER_BUFFER = 64
# A sweep follows each such share of growth, and compacts until this share is garbage.
SWEEP_GROWTH = 0.05
GARBAGE_SHARE = 0.08
# Garbage, growth until the next sweep, the open shard and the one being compacted.
_TURNOVER_SHARE = (1 + SWEEP_GROWTH) / (1 - GARBAGE_SHARE) - 1 + 3 / SHARDS_PER_BUFFER
# Later frames may compress this much worse than those that were measured.
_COMPRESSION_MARGIN = 1.25
# Where bytes a row are still rising, they are taken to go on doing so for this many laps.
_LAPS_OF_GROWTH = 4
# Rows that add this much more than they would in the best order may be shuffled.
_POOR_ORDER = 1.25
# Rates that differ by less than this are steady.
_STEADY = 1.15


class Rate(NamedTuple):
    """What one row adds to the shards: planes, and their bytes with their entries."""

    planes: float = 0.0
    raw_bytes: float = 0.0
    stored_bytes: float = 0.0

    def times(self, factor: float) -> "Rate":
        return Rate(*(each * factor for each in self))

    def plus(self, other: "Rate") -> "Rate":
        return Rate(*(mine + theirs for mine, theirs in zip(self, other, strict=True)))

    def compressed_worse(self, factor: float) -> "Rate":
        """No frame is stored in more bytes than it has raw."""
        most_bytes = max(self.raw_bytes, self.stored_bytes)
        return self._replace(stored_bytes=min(self.stored_bytes * factor, most_bytes))


@dataclass(frozen=True)
class Need:
    """The bytes that a ring of `steps` rows takes."""

    steps: int
    # Of one row, in each of the columns.
    column_bytes: tuple[int, ...]
    rate: Rate
    # Frames beyond those of `rate`, such as the first stack of each environment.
    extra_frame_bytes: int = 0
    fixed_bytes: int = 0
    batch_steps: int = 1

    @property
    def dense_bytes(self) -> int:
        """It includes the redo record, which holds one batch."""
        row_bytes = sum(self.column_bytes)
        redo_bytes = min(self.batch_steps, self.steps // 8) * (row_bytes + 8)
        return self.steps * row_bytes + redo_bytes + self.fixed_bytes

    @property
    def frame_bytes(self) -> int:
        return math.ceil(self.steps * self.rate.stored_bytes) + self.extra_frame_bytes

    @property
    def stored_bytes(self) -> int:
        """With the ring just full."""
        return self.dense_bytes + self.frame_bytes

    @property
    def turnover_bytes(self) -> int:
        """A batch is stored before the rows that it replaces are freed."""
        batch_bytes = min(self.batch_steps, self.steps) * self.rate.stored_bytes
        return math.ceil(self.frame_bytes * _TURNOVER_SHARE + batch_bytes)

    @property
    def peak_bytes(self) -> int:
        """While the ring turns."""
        return self.stored_bytes + self.turnover_bytes

    @property
    def index_bytes(self) -> int:
        """The RAM for the digest index."""
        rows = self.steps * (1 + _TURNOVER_SHARE) + min(self.batch_steps, self.steps)
        return index_bytes(math.ceil(rows * self.rate.planes)) if self.rate.planes else 0

    @property
    def unfilled_bytes(self) -> int:
        """Addresses beyond the peak: an open shard is mapped as if its planes were all raw."""
        return min(int(self.steps * self.rate.raw_bytes / SHARDS_PER_BUFFER), MAX_SHARD_BYTES)

    def resized(self, steps: int) -> "Need":
        return replace(self, steps=steps)

    def with_frames_times(self, factor: float) -> "Need":
        extra_bytes = int(self.extra_frame_bytes * factor)
        return replace(self, rate=self.rate.times(factor), extra_frame_bytes=extra_bytes)

    def full_at_step(self, room_bytes: int) -> int | None:
        """The step at which `room_bytes` are used up, or None if the ring fills first."""
        if self.stored_bytes <= room_bytes:
            return None
        spare_bytes = room_bytes - self.dense_bytes - self.extra_frame_bytes
        # Dense columns are allocated whole, at the first write.
        return int(spare_bytes / self.rate.stored_bytes) if spare_bytes > 0 else 0


class Evidence(NamedTuple):
    """What is known of the rows so far."""

    # Over the last few writes, and over the very last of those.
    recent: Rate
    latest: Rate
    batch_rows: int
    # The rows that the rates were taken from or that the ring holds, and their frames' bytes.
    rows: int = 0
    frame_bytes: int = 0
    # The raw bytes that a row would add at least, in the best order, and at most, by itself.
    fewest_raw_bytes: float | None = None
    most_raw_bytes: float | None = None
    # Whether the rows that are kept will lie scattered in time, and so share few frames.
    scatters: bool = False
    # By how much the stored bytes of a row have grown each time that `rows` doubled.
    growth: float = 1.0
    # Over all the writes so far.
    overall: Rate | None = None
    # The share of their raw bytes that the very last planes take.
    last_stored_share: float = 0.0

    @property
    def seems_shuffled(self) -> bool:
        """Shuffled rows share more the more of them there are, so a smaller ring shares less.

        Short episodes also add more than the fewest planes, but they do so steadily.
        """
        if self.overall is None or self.fewest_raw_bytes is None:
            return False
        sizes = [rate.raw_bytes for rate in (self.recent, self.latest, self.overall)]
        is_poor = max(sizes[:2]) > _POOR_ORDER * self.fewest_raw_bytes
        return is_poor and max(sizes) > _STEADY * min(sizes)


class Forecast(NamedTuple):
    # If the data goes on as it has lately.
    expected: Need
    # If its rows came in the order that shares the most.
    least: Need
    # What advice and a plan's verdict go by.
    cautious: Need


def forecast(manifest: Manifest, evidence: Evidence) -> Forecast:
    """`manifest` gives the columns and the capacity."""
    recent, rows = evidence.recent, evidence.rows

    def need(rate: Rate) -> Need:
        # Each file wastes half a block.
        files = len(manifest.all_columns) + SHARDS_PER_BUFFER * len(manifest.kinds)
        return Need(
            manifest.max_rows,
            tuple(column.row_bytes for column in manifest.all_columns),
            rate,
            max(evidence.frame_bytes - math.ceil(rows * rate.stored_bytes), 0),
            bookkeeping_bytes(manifest, PAGE_BYTES) + files * PAGE_BYTES // 2,
            evidence.batch_rows,
        )

    def sharing(rate: Rate, raw_bytes: float | None) -> float:
        return 1 if raw_bytes is None or not rate.raw_bytes else raw_bytes / rate.raw_bytes

    def unshared(rate: Rate) -> Rate:
        return rate.times(max(sharing(rate, evidence.most_raw_bytes), 1))

    expected = need(unshared(recent) if evidence.scatters else recent)
    least = need(recent).with_frames_times(min(sharing(recent, evidence.fewest_raw_bytes), 1))
    worst = max(recent, evidence.latest, key=lambda rate: rate.stored_bytes)
    last_bytes = worst.raw_bytes * min(evidence.last_stored_share, 1)
    worst = worst._replace(stored_bytes=max(worst.stored_bytes, last_bytes))
    doublings = max(math.log2(_LAPS_OF_GROWTH * manifest.max_rows / max(rows, 1)), 0)
    if evidence.scatters or evidence.seems_shuffled:
        worst, extra_bytes = unshared(worst), 0
    else:
        extra_bytes = need(worst).extra_frame_bytes
    cautious = need(worst.compressed_worse(_COMPRESSION_MARGIN * evidence.growth**doublings))
    return Forecast(expected, least, replace(cautious, extra_frame_bytes=extra_bytes))
