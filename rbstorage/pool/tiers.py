"""Making, mapping and freeing shards and columns, on disk or in the RAM arena."""

from collections.abc import Collection, Iterable

import numpy as np

from rbstorage.errors import CorruptStoreError
from rbstorage.format import files
from rbstorage.format.placement import Placed, Tier, arena_extents
from rbstorage.system import io, mmap
from rbstorage.system.directory import Directory
from rbstorage.system.io import Piece
from rbstorage.system.mmap import PAGE_BYTES
from rbstorage.units import round_up


class NoRoom(Exception):
    """A tier cannot take more bytes for now. Users see StorageFullError, once all else fails."""

    def __init__(self, tier: Tier, needed_bytes: int, reason: str) -> None:
        super().__init__(reason)
        self.tier, self.needed_bytes, self.reason = tier, needed_bytes, reason


class no_space_as_no_room:
    """A context manager. It is a class because every write enters one, and that is quicker."""

    def __init__(self, tier: Tier, size: int) -> None:
        self._tier, self._size = tier, size

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if isinstance(error, OSError) and io.is_no_space(error):
            raise NoRoom(self._tier, self._size, f"a write failed: {error.strerror}") from error


class Tiers:
    def __init__(self, directory: Directory, arena_fd: int) -> None:
        self.directory, self._arena_fd = directory, arena_fd

    def label(self, item: Placed) -> str:
        is_file = item.ram_offset is None
        return self.directory.label(item.name) if is_file else f"{item.name} (in RAM)"

    def _missing(self, item: Placed) -> CorruptStoreError:
        return CorruptStoreError(
            f"{self.label(item)} was removed while the run was using it. Keep cleaners of "
            "temporary files away from scratch_dir, and load a checkpoint into a new storage."
        )

    def create(self, item: Placed, pieces: Iterable[Piece], *, sparse: bool = False) -> None:
        if item.ram_offset is None:
            self.directory.create(item.name, pieces, item.size if sparse else 0)
        else:
            self._clear_extent(item.ram_offset, item.size)
            self.write(item, pieces)

    def reserve(self, item: Placed) -> None:
        """Create `item` as zeros, with its space taken, so that a mapping of it can be written."""
        if item.ram_offset is None:
            self.directory.create_allocated(item.name, item.size)
        elif item.size:
            self._clear_extent(item.ram_offset, item.size)
            io.allocate(self._arena_fd, item.ram_offset, item.size)

    def _clear_extent(self, offset: int, size: int) -> None:
        io.grow(self._arena_fd, offset + size)
        io.punch(self._arena_fd, offset, round_up(size, PAGE_BYTES))

    def write(self, item: Placed, pieces: Iterable[Piece]) -> None:
        if item.ram_offset is None:
            try:
                # A new file of the same name would not be the one that readers have mapped.
                self.directory.write(item.name, pieces, must_exist=True)
            except FileNotFoundError:
                raise self._missing(item) from None
        else:
            for offset, buffers in pieces:
                io.write_at(self._arena_fd, item.ram_offset + offset, buffers)

    def map(self, item: Placed, *, writable: bool) -> np.ndarray:
        if item.ram_offset is None:
            try:
                return self.directory.map(item.name, item.size, writable=writable)
            except FileNotFoundError:
                raise self._missing(item) from None
        return mmap.map_range(self._arena_fd, item.ram_offset, item.size, writable=writable)

    def remove(self, item: Placed) -> None:
        """Free a shard, even one that other processes still map: they no longer read it."""
        if item.ram_offset is None:
            self.directory.remove_and_free(item.name)
        else:
            io.punch(self._arena_fd, item.ram_offset, round_up(item.size, PAGE_BYTES))

    def remove_all_except(self, items: Collection[Placed]) -> None:
        self.free_arena_except(items)
        files.remove_data(self.directory, {item.name for item in items if item.ram_offset is None})

    def free_arena_except(self, items: Iterable[Placed]) -> None:
        end = round_up(io.size_of(self._arena_fd), PAGE_BYTES)
        offset = 0
        for start, stop in [*arena_extents(items), (end, end)]:
            io.punch(self._arena_fd, offset, start - offset)
            offset = max(offset, stop)

    def arena_bytes(self) -> int:
        return io.occupied_bytes(self._arena_fd)
