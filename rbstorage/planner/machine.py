"""The disk and memory that a plan is for: this machine's, or another's."""

import os
from dataclasses import replace

from rbstorage.format import files
from rbstorage.options import Options
from rbstorage.space.room import Room
from rbstorage.space.verdict import Machine
from rbstorage.system import disk, io, memory, mmap, paths
from rbstorage.system.directory import Directory
from rbstorage.system.disk import Disk
from rbstorage.system.memory import Memory
from rbstorage.system.mmap import PAGE_BYTES
from rbstorage.system.ranks import current_rank

# The directory, which is None for another machine's disk, and that machine.
Place = tuple[str | None, Machine]


def find_place(
    options: Options, runs: int | None, disk_bytes: int | None, ram_bytes: int | None
) -> Place:
    """Sizes that are given stand for an empty disk and idle memory."""
    rank = current_rank()
    limits = replace(options.limits, runs=runs or (rank.on_node if rank else 1))
    if ram_bytes is None and not io.HAS_MEMFD:
        limits = replace(limits, ram_budget=0)
    ram = memory.probe_memory() if ram_bytes is None else Memory(ram_bytes, ram_bytes)
    if disk_bytes is not None:
        return None, Machine(limits, Disk(disk_bytes, disk_bytes, None, PAGE_BYTES, None), ram)

    directory, held_bytes = options.scratch_dir or disk.temporary_root(), 0
    nearest = next(path for path in (directory, *directory.parents) if os.path.exists(path))
    if not os.path.isdir(nearest):
        raise NotADirectoryError(f"{nearest} is a file, so {directory} cannot hold a store.")
    if not paths.can_write_in(nearest):
        raise PermissionError(f"{nearest} cannot be written. Choose another directory.")
    if options.scratch_dir is not None:
        own = rank.directory_in(directory) if rank else directory
        held_bytes = files.occupied_bytes(Directory(own))
    in_ram = disk.file_system(directory).in_ram
    # An earlier run's store counts as ours, because the new one resumes or replaces it.
    machine = Machine(limits, disk.probe_disk(directory), ram, in_ram, Room(held_bytes))
    return str(directory), replace(machine, spare_addresses=mmap.spare_addresses())
