"""Copies of a store's files, laid end to end in one file that has no name.

So nothing is left behind however this process ends, and a worker needs only one descriptor. The
file is sparse: what is never copied takes no space.
"""

import os
import tempfile
from collections.abc import Iterable
from pathlib import Path

from rbstorage.space.room import Limits, room_for, spare_memory
from rbstorage.system import disk, io, memory
from rbstorage.system.directory import Directory
from rbstorage.system.io import OpenFile, Piece
from rbstorage.system.mmap import PAGE_BYTES
from rbstorage.units import format_size, round_up


class CopiedFiles:
    """A `StoreFiles` on the temporary disk or else in memory, which takes at most half of either.

    The store in `root` is expected to give `size` bytes, and to grow by `growth_bytes` itself.
    Raises MemoryError if there is no room.
    """

    def __init__(self, root: Path, size: int, growth_bytes: int) -> None:
        self._root, self._folder = root, disk.temporary_root()
        self._folder.mkdir(parents=True, exist_ok=True)
        machine, in_ram = memory.probe_memory(), disk.file_system(self._folder).in_ram
        volume = disk.probe_disk(self._folder)
        on_disk = room_for(Limits(), volume, machine, disk_is_ram=in_ram).disk_bytes
        if Directory(self._folder).device() == Directory(root).device():
            on_disk -= growth_bytes
        self._disk_bytes = max(on_disk, 0) // 2
        self._memory_bytes = max(spare_memory(machine), 0) // 2 if io.HAS_MEMFD else 0
        if size <= self._disk_bytes:
            with tempfile.TemporaryFile(dir=self._folder) as file:
                self.file, self._most_bytes = OpenFile(os.dup, file.fileno()), self._disk_bytes
        elif size <= self._memory_bytes:
            self.file, self._most_bytes = OpenFile(io.memory_file, "copy"), self._memory_bytes
        else:
            raise self._no_room(size)
        # By name, where each file starts, and its size.
        self.offsets: dict[str, int] = {}
        self._sizes: dict[str, int] = {}

    def _no_room(self, size: int) -> MemoryError:
        return MemoryError(
            f"The run in {self._root} is alive, so its rows must be copied, which takes about "
            f"{format_size(size)}. But {self._folder} can spare {format_size(self._disk_bytes)}, "
            f"and the memory {format_size(self._memory_bytes)}. Set TMPDIR to a larger disk, or "
            "have the run call rbstorage.save and read that. rbstorage.open copies only its keys=."
        )

    def add(self, name: str, most_bytes: int) -> None:
        """Make a file of zeros, in place of any with that name."""
        self.offsets[name], self._sizes[name] = io.size_of(self.file.fd), most_bytes
        io.grow(self.file.fd, self.offsets[name] + round_up(most_bytes, PAGE_BYTES))

    def write(self, name: str, pieces: Iterable[Piece]) -> None:
        io.write_pieces(self.file.fd, pieces, self.offsets[name])
        if (size := io.occupied_bytes(self.file.fd)) > self._most_bytes:
            raise self._no_room(size)

    def label(self, name: str) -> str:
        return str(self._root / name)

    def size(self, name: str) -> int | None:
        return self._sizes.get(name)

    def read(self, name: str, offset: int, size: int) -> bytes:
        size = min(size, self._sizes.get(name, 0) - offset)
        return io.read_at(self.file.fd, self.offsets.get(name, 0) + offset, size)

    read_part = read
