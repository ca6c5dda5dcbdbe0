"""How many bytes a storage may occupy, as a pure function of its limits and the machine."""

from dataclasses import dataclass

from rbstorage.format.placement import Tier
from rbstorage.system.disk import Disk, default_min_free
from rbstorage.system.memory import Memory

# A new shard, its rewritten copy and the bookkeeping files each take an inode.
_FEWEST_INODES = 4
_LEAST_MEMORY_MARGIN_BYTES = 500 * 10**6


@dataclass(frozen=True)
class Limits:
    """What the user allows. `runs` storages of the same kind share the machine."""

    disk_budget: int | None = None
    ram_budget: int | None = None
    min_free: int | None = None
    runs: int = 1
    # Those that share the disk, if that is another number.
    runs_on_disk: int | None = None


@dataclass(frozen=True)
class Room:
    """Bytes on disk and in the RAM fallback."""

    disk_bytes: int = 0
    ram_bytes: int = 0

    @property
    def total_bytes(self) -> int:
        return self.disk_bytes + self.ram_bytes

    def of(self, tier: Tier) -> int:
        return (self.disk_bytes, self.ram_bytes)[tier]

    def plus(self, tier: Tier, size: int) -> "Room":
        sizes = [self.disk_bytes, self.ram_bytes]
        sizes[tier] += size
        return Room(*sizes)


NOTHING = Room()


def room_for(
    limits: Limits, disk: Disk, memory: Memory, *, disk_is_ram: bool = False, held: Room = NOTHING
) -> Room:
    """The most that a storage may occupy, including what it has `held` so far."""
    disk_spare = (disk.free_bytes - min_free_of(limits, disk)) // (
        limits.runs_on_disk or limits.runs
    )
    if lacks_inodes(disk):
        disk_spare = min(disk_spare, 0)
    if limits.disk_budget is not None:
        disk_spare = min(disk_spare, limits.disk_budget - held.disk_bytes)

    memory_spare = spare_memory(memory) // limits.runs
    if disk_is_ram:
        disk_spare = min(disk_spare, memory_spare)
        memory_spare -= max(disk_spare, 0)

    ram_bytes = min(held.ram_bytes + memory_spare, ram_cap(limits, disk, memory))
    return Room(max(held.disk_bytes + disk_spare, 0), max(ram_bytes, 0))


def min_free_of(limits: Limits, disk: Disk) -> int:
    return default_min_free(disk.total_bytes) if limits.min_free is None else limits.min_free


def lacks_inodes(disk: Disk) -> bool:
    return disk.free_inodes is not None and disk.free_inodes < _FEWEST_INODES


def ram_cap(limits: Limits, disk: Disk, memory: Memory) -> int:
    """The most that the fallback may hold, however much memory is available."""
    budget = limits.ram_budget
    if budget is None:
        budget = memory.limit_bytes // 2 // limits.runs
    # The fallback is one file, so RLIMIT_FSIZE caps it.
    return budget if disk.max_file_bytes is None else min(budget, disk.max_file_bytes)


def spare_memory(memory: Memory) -> int:
    """Available memory, less a margin for the trainer to grow into; negative when it is short."""
    margin = min(max(memory.limit_bytes // 10, _LEAST_MEMORY_MARGIN_BYTES), memory.limit_bytes // 4)
    return memory.available_bytes - margin
