"""Keeping the redo record of the write that is under way.

The record goes into a file whose space was taken in advance. On a full disk it goes into RAM, which
still survives the death of a worker but not that of the run. The state file then says that the
rows are *in doubt* until the write is over, so that `resume` goes by their checksums.
"""

import contextlib

from rbstorage.format.durability.redo import Change, record_bytes, unpack
from rbstorage.format.paths import REDO_FILE
from rbstorage.format.placement import DISK
from rbstorage.pool import NoRoom
from rbstorage.store.capacity.budget import Budget
from rbstorage.store.catalog import Catalog
from rbstorage.store.control import JournalPart
from rbstorage.system import io
from rbstorage.system.held_directory import HeldDirectory
from rbstorage.system.mmap import PAGE_BYTES
from rbstorage.units import round_up

NOWHERE, _ON_DISK, _IN_RAM = 0, 1, 2
_ALWAYS_KEPT_BYTES = 2**18


class Journal:
    """Callers hold the lock."""

    def __init__(
        self,
        own: JournalPart,
        ram_fd: int,
        directory: HeldDirectory,
        catalog: Catalog,
        budget: Budget,
    ) -> None:
        self._own, self.ram_fd, self._directory = own, ram_fd, directory
        self._catalog, self._budget = catalog, budget

    @property
    def _fd(self) -> int:
        return self._directory.kept_open(REDO_FILE)

    @property
    def most_kept_bytes(self) -> int:
        """A larger record's space is given back after its write."""
        column_bytes = sum(column.size for column in self._catalog.manifest.all_columns)
        return max(_ALWAYS_KEPT_BYTES, column_bytes // 8)

    def _reserve(self, size: int) -> None:
        if size > self._own.file_bytes:
            size = round_up(size, PAGE_BYTES)
            self._budget.claim(DISK, size - self._own.file_bytes, use_reserve=True)
            io.reserve(self._fd, size)
            self._own.file_bytes = size

    def prepare(self, size: int) -> None:
        """Take the space that a record of `size` bytes will need once the ring turns, if it can."""
        with contextlib.suppress(NoRoom, OSError):
            self._reserve(size)

    def make_room(self, size: int) -> bool:
        """Get the file ready for a record. False if the disk is full, and it must go to RAM."""
        try:
            self._reserve(size)
            self._directory.kept_open(REDO_FILE)
        except (NoRoom, OSError) as error:
            self.fall_back_on_ram(error)
            return False
        return True

    def fall_back_on_ram(self, error: NoRoom | OSError) -> None:
        """Raise `error` unless the disk is full. If so, say on disk that the rows are in doubt."""
        if isinstance(error, OSError) and not io.is_disk_full(error):
            raise error
        self._own.in_doubt = True
        self._catalog.persist()
        self._catalog.require_persisted()

    def record(self, change: Change) -> None:
        """From here on the change will land, even if this process is killed."""
        packed = change.packed()
        try:
            self._reserve(sum(map(len, packed)))
            io.write_at(self._fd, 0, packed)
            self._own.place = _ON_DISK
        except (NoRoom, OSError) as error:
            self.fall_back_on_ram(error)
            io.write_at(self.ram_fd, 0, packed)
            self._own.place = _IN_RAM

    @property
    def is_in_ram(self) -> bool:
        """Whether the write under way has had to fall back on RAM for its record."""
        return bool(self._own.in_doubt)

    def pending(self, commits: int) -> Change | None:
        """The recorded change, unless so many `commits` include it."""
        if self._own.place == NOWHERE:
            return None
        return unpack(self._read, commits, self._catalog.manifest)

    def _read(self, offset: int, size: int) -> bytes:
        return io.read_at(self._fd if self._own.place == _ON_DISK else self.ram_fd, offset, size)

    def clear(self) -> None:
        """Persist the state that follows the change, and give back what a large record took."""
        own = self._own
        was, own.place, own.in_doubt = own.place, NOWHERE, own.stays_in_doubt
        self._catalog.persist()
        if was == NOWHERE or (was == _ON_DISK and own.file_bytes <= self.most_kept_bytes):
            return
        with contextlib.suppress(OSError):
            if was == _IN_RAM:
                io.truncate(self.ram_fd, 0)
            else:
                self._catalog.require_persisted()  # Until then, `resume` needs the record.
                io.truncate(self._fd, _ALWAYS_KEPT_BYTES)
                own.file_bytes = _ALWAYS_KEPT_BYTES

    def discard(self) -> None:
        """Forget the record, because the rows that it changes are being dropped."""
        self._own.place = NOWHERE

    def set_in_doubt(self, in_doubt: bool) -> None:
        """For a change that takes many records. It shows on disk at the next `persist`."""
        self._own.in_doubt = self._own.stays_in_doubt = in_doubt

    def room(self) -> int:
        """The bytes of the largest record that the disk has room for."""
        spare = self._own.file_bytes + self._budget.spare(DISK) // 2
        return max(spare - record_bytes(0, len(self._catalog.manifest.all_columns), 0), 0)

    def sync(self) -> None:
        """Make the record apply after a power cut too."""
        if self._own.place == _ON_DISK:
            io.sync(self._fd)
        self._catalog.sync()

    def forget_file(self) -> None:
        """It is about to be moved away, with the rows that any record in it changes."""
        self._own.place, self._own.file_bytes = NOWHERE, 0

    def adopt_file(self) -> None:
        """Go on with the space that an earlier run took."""
        self._own.file_bytes = self._directory.size(REDO_FILE) or 0

    def remove_file(self) -> None:
        self._catalog.require_persisted()
        self._catalog.descriptions.clear()
        self._directory.close_kept_files()
        self._directory.remove(REDO_FILE)
        self._own.file_bytes = 0
