"""What a buffer needs and whether it fits: the arithmetic of the planner and of preflight."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

from rbstorage.format.manifest import CHECKSUMS, Column, Manifest
from rbstorage.format.placement import DISK, RAM, Tier
from rbstorage.format.shards.record import ENTRY
from rbstorage.space.footprint import bookkeeping_bytes
from rbstorage.space.room import Room
from rbstorage.system.mmap import PAGE_BYTES
from rbstorage.units import format_size, round_up

SHARDS_PER_BUFFER = 64
# A sweep follows each such share of growth, and compacts until this share is garbage.
SWEEP_GROWTH = 0.05
GARBAGE_SHARE = 0.08
# Garbage, growth until the next sweep, the open shard and the one being compacted.
_TURNOVER_SHARE = (1 + SWEEP_GROWTH) / (1 - GARBAGE_SHARE) - 1 + 3 / SHARDS_PER_BUFFER

Verdict = Literal["disk", "ram", "no"]


@dataclass(frozen=True)
class Need:
    """The bytes that a ring of `steps` takes."""

    steps: int
    dense_bytes_per_step: float
    frame_bytes_per_step: float = 0.0
    fixed_bytes: int = 0
    batch_steps: int = 1

    @property
    def dense_bytes(self) -> int:
        return math.ceil(self.steps * self.dense_bytes_per_step) + self.fixed_bytes

    @property
    def frame_bytes(self) -> int:
        return math.ceil(self.steps * self.frame_bytes_per_step)

    @property
    def stored_bytes(self) -> int:
        """With the ring just full."""
        return self.dense_bytes + self.frame_bytes

    @property
    def turnover_bytes(self) -> int:
        """A batch is stored before the rows that it replaces are freed."""
        batch_bytes = min(self.batch_steps, self.steps) * self.frame_bytes_per_step
        return math.ceil(self.frame_bytes * _TURNOVER_SHARE + batch_bytes)

    @property
    def peak_bytes(self) -> int:
        """While the ring turns."""
        return self.stored_bytes + self.turnover_bytes

    def with_frames_times(self, factor: float) -> "Need":
        return replace(self, frame_bytes_per_step=self.frame_bytes_per_step * factor)

    def max_steps(self, room_bytes: int) -> int:
        """The largest ring that can turn in `room_bytes`."""
        low, high = 0, 2**48
        while low < high:
            middle = (low + high + 1) // 2
            if replace(self, steps=middle).peak_bytes <= room_bytes:
                low = middle
            else:
                high = middle - 1
        return low

    def full_at_step(self, room_bytes: int) -> int | None:
        """The step at which `room_bytes` are used up, or None if the ring fills first."""
        if self.stored_bytes <= room_bytes:
            return None
        if self.dense_bytes >= room_bytes:
            return 0  # Dense columns are allocated whole, at the first write.
        return int((room_bytes - self.dense_bytes) / self.frame_bytes_per_step)


def need_for(
    manifest: Manifest,
    new_planes: Sequence[float],
    plane_bytes: Sequence[float],
    batch_rows: int = 1,
) -> Need:
    """The need of a ring whose rows each add `new_planes[kind]`, of `plane_bytes[kind]` stored."""
    row_bytes = manifest.stored_row_bytes
    pairs = zip(new_planes, plane_bytes, strict=True)
    frame_bytes = sum(planes * (size + ENTRY.itemsize) for planes, size in pairs)
    # Each file wastes half a block, and the redo record holds one batch.
    files = len(manifest.all_columns) + SHARDS_PER_BUFFER * sum(map(bool, new_planes))
    fixed_bytes = bookkeeping_bytes(manifest, PAGE_BYTES) + files * PAGE_BYTES // 2
    fixed_bytes += min(batch_rows, manifest.max_rows // 8) * (row_bytes + 8)
    return Need(manifest.max_rows, row_bytes, frame_bytes, fixed_bytes, batch_rows)


def tiers_for(columns: Sequence[Column], spare: Room, block_bytes: int) -> list[Tier] | None:
    """Where each column goes, the largest on disk first; None if some column fits nowhere.

    The checksums come last: without them on disk, a killed run can still be resumed in place.
    """
    left, tiers = [spare.disk_bytes, spare.ram_bytes], {}
    for column in sorted(columns, key=lambda column: (column.number == CHECKSUMS, -column.size)):
        size = round_up(column.size, max(block_bytes, PAGE_BYTES))
        tier = tiers[column.number] = RAM if size > max(left[DISK], 0) else DISK
        left[tier] -= size
    return [tiers[column.number] for column in columns] if left[RAM] >= 0 else None


def judge(need: Need, room: Room) -> Verdict:
    if need.peak_bytes <= room.disk_bytes:
        return "disk"
    return "ram" if need.peak_bytes <= room.total_bytes else "no"


def round_steps(steps: int) -> int:
    """Round down to two significant digits."""
    unit = 10 ** max(len(str(steps)) - 2, 0)
    return steps // unit * unit


def describe(need: Need, room: Room, directory: str, frame_keys: str) -> str:
    """One sentence with the need, the room and the consequence."""
    parts = format_size(need.dense_bytes)
    if need.frame_bytes:
        parts = (
            f"{frame_keys}: {format_size(need.frame_bytes)}, other keys: {parts}, "
            f"room to turn over: {format_size(need.turnover_bytes)}"
        )
    else:
        parts = f"dense keys alone: {parts}"
    fits = judge(need, room) != "no"
    step = need.full_at_step(room.disk_bytes if fits else room.total_bytes)
    if step is None:
        when = "when it starts to overwrite its oldest rows"
    else:
        when = f"at about step {round_steps(step):,}" if step else "at the first write"
    outcome = "the buffer will move to RAM" if fits else "the buffer would be full"
    return (
        f"{need.steps:,} steps need about {format_size(need.peak_bytes)} ({parts}), "
        f"but {directory} has {format_size(room.disk_bytes)} to spare and the RAM fallback "
        f"{format_size(room.ram_bytes)}: {outcome} {when}."
    )


def remedies(need: Need, room_bytes: int, *, could_compress: bool, budgeted: bool) -> str:
    """What the user can change so that the ring turns in `room_bytes`."""
    choices = ['compression="zstd"'] if could_compress and need.frame_bytes else []
    choices.append("another scratch_dir")
    if budgeted:
        choices.append("larger budgets (disk_budget, ram_budget)")
    if steps := round_steps(need.max_steps(room_bytes)):
        choices.append(f"max_size={steps:_}")
    *others, last = choices
    return f"Use {', '.join(others)} or {last}" if others else f"Use {last}"
