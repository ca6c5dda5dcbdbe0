"""The disk and memory that a plan is for: this machine's, or another's."""

from dataclasses import dataclass, replace

from rbstorage.format import files
from rbstorage.options import Options
from rbstorage.space.room import Limits, Room, room_for
from rbstorage.system import disk, io, memory, paths
from rbstorage.system.directory import Directory
from rbstorage.system.disk import Disk
from rbstorage.system.memory import Memory
from rbstorage.system.mmap import PAGE_BYTES
from rbstorage.system.ranks import current_rank


@dataclass(frozen=True)
class Machine:
    # None for another machine's disk.
    directory: str | None
    disk: Disk
    memory: Memory
    limits: Limits
    disk_is_ram: bool = False
    # An earlier run's store, which the new one resumes or replaces.
    held_bytes: int = 0

    def memory_beside(self, index_bytes: int) -> Memory:
        available_bytes = self.memory.available_bytes - self.limits.runs * index_bytes
        return replace(self.memory, available_bytes=available_bytes)

    def room(self, index_bytes: int) -> Room:
        return room_for(
            self.limits,
            self.disk,
            self.memory_beside(index_bytes),
            disk_is_ram=self.disk_is_ram,
            held=Room(self.held_bytes),
        )


def find_machine(
    options: Options, runs: int | None, disk_bytes: int | None, ram_bytes: int | None
) -> Machine:
    """Sizes that are given stand for an empty disk and idle memory."""
    rank = current_rank()
    limits = replace(options.limits, runs=runs or (rank.on_node if rank else 1))
    if ram_bytes is None and not io.HAS_MEMFD:
        limits = replace(limits, ram_budget=0)
    ram = memory.probe_memory() if ram_bytes is None else Memory(ram_bytes, ram_bytes)
    if disk_bytes is not None:
        return Machine(None, Disk(disk_bytes, disk_bytes, None, PAGE_BYTES, None), ram, limits)

    directory, held_bytes = options.scratch_dir or disk.temporary_root(), 0
    nearest = next(path for path in (directory, *directory.parents) if paths.exists(path))
    if not paths.is_directory(nearest):
        raise NotADirectoryError(f"{nearest} is a file, so {directory} cannot hold a store.")
    if not paths.can_write_in(nearest):
        raise PermissionError(f"{nearest} cannot be written. Choose another directory.")
    if options.scratch_dir is not None:
        own = rank.directory_in(directory) if rank else directory
        held_bytes = files.occupied_bytes(Directory(own))
    in_ram = disk.file_system(directory).in_ram
    return Machine(str(directory), disk.probe_disk(directory), ram, limits, in_ram, held_bytes)
