"""Making, mapping and freeing shards and columns, on disk or in the RAM arena."""

import contextlib
import os
from collections.abc import Callable, Iterable, Iterator

import numpy as np

from rbstorage.errors import CorruptStoreError
from rbstorage.format import files
from rbstorage.format.paths import serial_in
from rbstorage.format.placement import Placed, Tier, arena_extents, free_arena_offset
from rbstorage.kernel import SHORT_WRITE
from rbstorage.pool.protocols import ShardCatalog
from rbstorage.system import io, mmap
from rbstorage.system.held_directory import HeldDirectory
from rbstorage.system.io import OpenFile, Piece
from rbstorage.system.mmap import PAGE_BYTES
from rbstorage.units import round_up


class NoRoom(Exception):
    """A tier cannot take more bytes for now. Users see StorageFullError, once all else fails."""

    def __init__(self, tier: Tier, needed_bytes: int, reason: str) -> None:
        super().__init__(reason)
        self.tier, self.needed_bytes, self.reason = tier, needed_bytes, reason


@contextlib.contextmanager
def no_space_as_no_room(tier: Tier, size: int) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if not io.is_no_space(error):
            raise
        raise NoRoom(tier, size, f"a write failed: {error.strerror}") from error


def write_error(number: int) -> OSError:
    """Return the error for a write of the kernel's that has failed with that error number."""
    return io.short_write_error() if number == SHORT_WRITE else OSError(number, os.strerror(number))


class Tiers:
    """Callers hold the store's lock. `reads_end` waits for the reads outside it, or says False."""

    def __init__(
        self,
        directory: HeldDirectory,
        arena_fd: int,
        catalog: ShardCatalog,
        reads_end: Callable[[], bool],
    ) -> None:
        self._reads_end = reads_end
        self.directory, self.arena_fd, self._catalog = directory, arena_fd, catalog
        self._file_system = directory.file_system()
        self.is_on_network = self._file_system.network

    def label(self, item: Placed) -> str:
        is_file = item.ram_offset is None
        return self.directory.label(item.name) if is_file else f"{item.name} (in RAM)"

    def arena_offset(self, size: int, unlisted: Iterable[Placed] = ()) -> int:
        """Where `size` bytes can go, beside what the manifest lists and what it soon will."""
        items = [*self._catalog.manifest.placed, *unlisted]
        return free_arena_offset(size, items, self._catalog.arena_floor)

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
            is_clear = self._clear_extent(item.ram_offset, item.size)
            (io.allocate if is_clear else io.write_zeros)(self.arena_fd, item.ram_offset, item.size)

    def _clear_extent(self, offset: int, size: int) -> bool:
        io.grow(self.arena_fd, offset + size)
        return io.punch(self.arena_fd, offset, round_up(size, PAGE_BYTES))

    def write(self, item: Placed, pieces: Iterable[Piece]) -> None:
        if item.ram_offset is None:
            self.directory.write(item.name, pieces)
        else:
            io.write_pieces(self.arena_fd, pieces, item.ram_offset)

    def open_to_append(self, shard: Placed) -> OpenFile:
        try:
            return self.directory.open_to_write(shard.name)
        except FileNotFoundError:
            raise removed_error(self.label(shard)) from None

    def map(self, item: Placed, *, writable: bool) -> np.ndarray:
        if item.ram_offset is None:
            try:
                return self.directory.map(item.name, item.size, writable=writable)
            except FileNotFoundError:
                raise removed_error(self.label(item)) from None
        return mmap.map_range(self.arena_fd, item.ram_offset, item.size, writable=writable)

    def remove(self, shard: Placed) -> None:
        """Free an unlisted shard. Other processes may still map it."""
        if shard.ram_offset is None:
            self._catalog.require_persisted()
            self._remove_file(shard.name)
        elif not io.punch(self.arena_fd, shard.ram_offset, round_up(shard.size, PAGE_BYTES)):
            self.free_arena_except(self._catalog.manifest.placed)

    def _remove_file(self, name: str) -> None:
        """Emptying a shard frees its space at once, but would destroy a checkpoint that shares it.

        It would also kill a process that is still reading the shard. A column is never emptied,
        because a view may be reading it.
        """
        serial = serial_in(name)
        is_ours_alone = serial is not None and not self._catalog.was_linked(serial)
        if is_ours_alone and self._file_system.counts_links and self._reads_end():
            self.directory.remove_and_free(name)
        else:
            self.directory.remove(name)

    def remove_unlisted(self) -> None:
        listed = self._catalog.manifest.placed
        self.free_arena_except(listed)
        self._catalog.require_persisted()
        kept = {item.name for item in listed if item.ram_offset is None}
        for name in set(files.data_files(self.directory)) - kept:
            self._remove_file(name)

    def free_arena_except(self, items: Iterable[Placed]) -> None:
        """Where holes cannot be punched, only the end is freed, and the gaps wait to be reused."""
        offset = self._catalog.arena_floor
        for start, stop in arena_extents(items):
            io.punch(self.arena_fd, offset, start - offset)
            offset = max(offset, stop)
        size = io.size_of(self.arena_fd)
        if not io.punch(self.arena_fd, offset, round_up(size, PAGE_BYTES) - offset):
            io.truncate(self.arena_fd, min(offset, size))

    def arena_bytes(self) -> int:
        return io.occupied_bytes(self.arena_fd)


def removed_error(label: str) -> CorruptStoreError:
    return CorruptStoreError(
        f"{label} was removed while the run was using it. Nothing was written. Keep launchers and "
        "cleaners of temporary files away from a live scratch_dir. To keep the rows, call "
        "rbstorage.save now, in a process that can still sample them, and load that checkpoint "
        "into a new storage."
    )
