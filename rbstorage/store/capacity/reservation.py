"""Keeping disk space from other programs, for `preallocate=True`.

A file of no data occupies the planned bytes that the store does not use yet. It shrinks just
before the store grows, and grows again when the store frees something.
"""

import contextlib
from collections.abc import Callable

from rbstorage.format.paths import RESERVATION_FILE
from rbstorage.store.control import ReservationPart
from rbstorage.system.directory import Directory

_MOST_PIECES = 256
_SMALLEST_PIECE_BYTES = 2**16
# A file system wants some blocks beyond those that a write fills, and XFS wants many.
_SLACK_BYTES = 2**18


class Reservation:
    """Callers hold the lock. Resizing goes as far as the file system allows, and never raises."""

    def __init__(
        self,
        own: ReservationPart,
        directory: Directory,
        block_bytes: int,
        copy_on_write: bool,
        bytes_in_use: Callable[[], int],
    ) -> None:
        self._own, self._directory, self._bytes_in_use = own, directory, bytes_in_use
        self._block_bytes, self._copy_on_write = block_bytes, copy_on_write

    @property
    def size(self) -> int:
        return int(self._own.file_bytes)

    @property
    def planned_bytes(self) -> int:
        """What the store and this file are to occupy together."""
        return int(self._own.planned_bytes)

    def plan(self, planned_bytes: int, room_bytes: int) -> None:
        """From now on occupy `planned_bytes` in all, or as much of that as the disk allows."""
        granted_bytes = min(self.planned_bytes, planned_bytes)
        self._own.planned_bytes = min(planned_bytes, room_bytes)
        self._shrink_to(self._unused_bytes())
        self.refill()
        missing_bytes = self._unused_bytes() - self.size
        if missing_bytes > max(self._unit_bytes, _SLACK_BYTES):
            # A quota, say, has refused the increase.
            self._own.planned_bytes = max(self.planned_bytes - missing_bytes, granted_bytes)

    def release(self) -> None:
        self._own.planned_bytes = 0
        self._shrink_to(0)

    def lend(self) -> None:
        """Let a checkpoint have the space. `refill` takes back what is left of it."""
        self._shrink_to(0)

    def remove_file(self) -> None:
        self._directory.remove(RESERVATION_FILE)
        self._own.planned_bytes = self._own.file_bytes = 0

    def make_room(self, size: int) -> None:
        """Let go of what a write of `size` bytes is about to take."""
        if self._own.file_bytes:
            self._shrink_to(self._unused_bytes() - size - _SLACK_BYTES)

    def make_more_room(self, size: int) -> bool:
        """Shrink again, because others took what `make_room` freed. False if nothing is left."""
        before = self.size
        self._shrink_to(before - size - _SLACK_BYTES)
        return self.size < before

    def refill(self) -> None:
        if self._own.planned_bytes:
            self._grow_to(self._unused_bytes())

    def can_allocate(self, size: int) -> bool:
        """Quotas show only when they are hit, so ask for the bytes and give them back."""
        before, size = self.size, min(size, self._directory.probe().max_file_bytes or size)
        try:
            if size > before:
                self._resize(size)
                self._resize(before)
        except OSError:
            return False
        return True

    def _unused_bytes(self) -> int:
        return self.planned_bytes - self._bytes_in_use()

    @property
    def _unit_bytes(self) -> int:
        """btrfs frees an extent only as a whole, so there the file is made of small ones."""
        if not self._copy_on_write:
            return self._block_bytes
        return max(1 << (self.planned_bytes // _MOST_PIECES).bit_length(), _SMALLEST_PIECE_BYTES)

    def _shrink_to(self, size: int) -> None:
        size = max(size, 0) // self._unit_bytes * self._unit_bytes
        if size < self.size:
            with contextlib.suppress(OSError):
                self._resize(size)

    def _grow_to(self, size: int) -> None:
        unit = self._unit_bytes
        if size // unit * unit <= self.size:
            return
        with contextlib.suppress(OSError):
            volume = self._directory.probe()
            size = min(size, volume.max_file_bytes or size)
            if self._copy_on_write:
                # What was just freed shows as free only later, but can be had now.
                for units in range(self.size // unit + 1, size // unit + 1):
                    self._resize(units * unit)
            else:
                self._grow_by(min(size - self.size, volume.free_bytes) // unit, unit)

    def _grow_by(self, units: int, unit: int) -> None:
        """XFS refuses a request for its last few blocks whole, so then ask for less."""
        step = units
        while step and units:
            try:
                self._resize(self.size + min(step, units) * unit)
                units -= min(step, units)
            except OSError:
                step //= 2

    def _resize(self, size: int) -> None:
        self._directory.reserve(RESERVATION_FILE, size)
        self._own.file_bytes = size
