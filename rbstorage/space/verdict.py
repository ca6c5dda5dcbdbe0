"""Whether a need fits on a machine, and the sentences that say so."""

import bisect
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Literal

from rbstorage.format.placement import DISK, RAM, Tier
from rbstorage.format.schema import MAX_ROWS
from rbstorage.space.forecast import Need
from rbstorage.space.room import NOTHING, Limits, Room, room_for
from rbstorage.system.disk import Disk
from rbstorage.system.memory import Memory
from rbstorage.system.mmap import PAGE_BYTES
from rbstorage.units import format_size, round_up

ADDRESS_LIMIT = "ulimit -v"
# Under that limit, sampling needs some addresses to go on.
KEPT_ADDRESS_BYTES = 2**26

Verdict = Literal["disk", "ram", "no"]


@dataclass(frozen=True)
class Machine:
    """The disk and the memory as they were probed, and what one storage has of them already."""

    limits: Limits
    disk: Disk
    memory: Memory
    disk_is_ram: bool = False
    held: Room = NOTHING
    held_index_bytes: int = 0
    # What was preallocated stays ours when others go on to fill the volume.
    preallocated_bytes: int = 0
    # What the process may still map, or None if there is no limit.
    spare_addresses: int | None = None

    def _memory_beside(self, need: Need) -> Memory:
        growth = max(need.index_bytes - self.held_index_bytes, 0)
        available_bytes = self.memory.available_bytes - self.limits.runs * growth
        return replace(self.memory, available_bytes=available_bytes)

    def _addresses_for(self, need: Need) -> int | None:
        if self.spare_addresses is None:
            return None
        others = max(need.index_bytes - self.held_index_bytes, 0) + need.unfilled_bytes
        return max(self.held.total_bytes + self.spare_addresses - KEPT_ADDRESS_BYTES - others, 0)

    def room(self, need: Need) -> Room:
        """For the columns and shards of such a ring, beside its digest index."""
        memory, addresses = self._memory_beside(need), self._addresses_for(need)
        room = room_for(
            self.limits, self.disk, memory, disk_is_ram=self.disk_is_ram, held=self.held
        )
        disk_bytes = max(room.disk_bytes, self.preallocated_bytes)
        if addresses is None:
            return Room(disk_bytes, room.ram_bytes)
        return Room(min(disk_bytes, addresses), min(room.ram_bytes, max(addresses - disk_bytes, 0)))

    def lacks_addresses(self, need: Need) -> bool:
        addresses = self._addresses_for(need)
        return addresses is not None and need.peak_bytes > addresses

    def lacks_memory_for_index(self, need: Need) -> bool:
        return (
            need.index_bytes > self.held_index_bytes
            and self._memory_beside(need).available_bytes < 0
        )

    def can_start(self, need: Need) -> bool:
        """A column cannot straddle the tiers."""
        room, sizes = self.room(need), [need.steps * each for each in need.column_bytes]
        return need.dense_bytes <= room.disk_bytes or bool(tiers_for(sizes, room, PAGE_BYTES))

    def judge(self, need: Need) -> Verdict:
        room = self.room(need)
        if self.lacks_memory_for_index(need) or need.peak_bytes > room.total_bytes:
            return "no"
        if need.peak_bytes <= room.disk_bytes:
            return "disk"
        return "ram" if self.can_start(need) else "no"

    def max_steps(self, need_of: Callable[[int], Need], *, on_disk: bool, width: int = 1) -> int:
        """The largest ring that can turn, in whole time steps of `width` rows."""
        good = ("disk",) if on_disk else ("disk", "ram")
        sizes = range(width, MAX_ROWS + 1, width)
        return width * bisect.bisect(
            sizes, False, key=lambda rows: self.judge(need_of(rows)) not in good
        )


def tiers_for(sizes: Sequence[int], spare: Room, block_bytes: int) -> list[Tier] | None:
    """Where columns of these sizes go, the largest on disk first; None if one fits nowhere."""
    left, tiers = [spare.disk_bytes, spare.ram_bytes], [DISK] * len(sizes)
    for at in sorted(range(len(sizes)), key=lambda at: -sizes[at]):
        size = round_up(sizes[at], max(block_bytes, PAGE_BYTES))
        tiers[at] = RAM if size > max(left[DISK], 0) else DISK
        left[tiers[at]] -= size
    return tiers if left[RAM] >= 0 else None


def round_steps(steps: int) -> int:
    """Round down to two significant digits."""
    unit = 10 ** max(len(str(steps)) - 2, 0)
    return steps // unit * unit


def describe(need: Need, machine: Machine, directory: str, frame_keys: str, length: int = 0) -> str:
    """One sentence with the need, the room and the consequence, for a ring of that `length`."""
    room, parts = machine.room(need), f"dense keys alone: {format_size(need.dense_bytes)}"
    if need.frame_bytes:
        parts = (
            f"{frame_keys}: {format_size(need.frame_bytes)}, "
            f"other keys: {format_size(need.dense_bytes)}, "
            f"room to turn over: {format_size(need.turnover_bytes)}"
        )
    fits = machine.judge(need) != "no"
    peak, limit = need.peak_bytes, room.disk_bytes if fits else room.total_bytes
    needs = f"{need.steps:,} steps need about {format_size(peak, beside=limit)} ({parts})"
    if machine.lacks_memory_for_index(need):
        index, available = need.index_bytes, machine.memory.available_bytes
        return (
            f"{needs} and {format_size(index, beside=available)} of RAM for the frame index, but "
            f"{format_size(available, beside=index)} of memory is available."
        )
    step = need.full_at_step(limit)
    when = f"at about step {round_steps(step):,}" if step else "at the first write"
    if step and step < length:
        when = "soon"
    elif step is None:
        when = "as it overwrites its rows" if machine.can_start(need) else "at the first write"
    has = (
        f"{directory} has {format_size(room.disk_bytes, beside=peak)} to spare and the RAM "
        f"fallback {format_size(room.ram_bytes, beside=peak)}"
    )
    if machine.lacks_addresses(need):
        has = f"{ADDRESS_LIMIT} leaves {format_size(room.total_bytes, beside=peak)} to map for them"
    outcome = "the buffer will move to RAM" if fits else "the buffer would be full"
    return f"{needs}, but {has}: {outcome} {when}."


def remedies(need: Need, machine: Machine, options: Sequence[str], *, on_disk: bool) -> str:
    """What the user can change so that the ring turns. `options` would make it smaller."""
    limits, choices = machine.limits, list(options)
    if machine.lacks_addresses(need):
        choices.append(f"a higher {ADDRESS_LIMIT}")
    elif machine.lacks_memory_for_index(need):
        choices.append("more memory")
    else:
        choices.append("another scratch_dir")
        if limits.disk_budget is not None or limits.ram_budget is not None:
            choices.append("larger budgets (disk_budget, ram_budget)")
    if steps := round_steps(machine.max_steps(need.resized, on_disk=on_disk)):
        choices.append(f"max_size={steps:_}")
    *others, last = choices
    return f"Use {', '.join(others)} or {last}" if others else f"Use {last}"
