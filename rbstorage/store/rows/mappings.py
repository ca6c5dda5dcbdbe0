"""One process's mappings of the columns, and keeping users' views of them harmless.

A view of an ordinary key is the column's own memory, and a user may keep it for any time. It must
never show another key's values, nor change a store that was closed.

- A column's file is only ever unlinked, so after a load its views keep the old values.
- A column in RAM is freed by a load. This process's views are first given a copy. Other processes'
  views read zeros, because that part of the arena is never used again.
- On closing, this process's views become copy-on-write. If other processes have views, the store
  gets new copies of its columns.
"""

import contextlib
import weakref

import numpy as np

from rbstorage.format.manifest import CHECKSUMS, Column, Manifest
from rbstorage.pool import Tiers
from rbstorage.system import locks, mmap


class ColumnMappings:
    """A process with views holds a shared lock on `signal_fd`, for the others to see."""

    def __init__(self, tiers: Tiers, signal_fd: int) -> None:
        self._tiers, self._signal_fd, self._has_views = tiers, signal_fd, False
        # A new key maps every column again, and views keep the earlier mappings alive.
        self._mapped: list[tuple[weakref.ref[np.ndarray], str, Column]] = []

    def map(self, column: Column, identity: str = "") -> np.ndarray:
        """An array with one row for each row of the ring, in the store of that `identity`."""
        shape = (column.rows, *column.row_shape)
        if not column.size:
            return np.zeros(shape, column.dtype)
        data = self._tiers.map(column, writable=True)
        if column.kind is None and column.number != CHECKSUMS:
            self._mapped.append((weakref.ref(data), identity, column))
        return data[: column.rows * column.row_bytes].view(column.dtype).reshape(shape)

    def forget_unused(self) -> None:
        self._mapped = [entry for entry in self._mapped if entry[0]() is not None]

    @property
    def are_alive(self) -> bool:
        return bool(self._mapped)

    def note_view(self) -> None:
        if not self._has_views:
            locks.share_records(self._signal_fd)
            self._has_views = True

    def after_fork(self) -> None:
        """A child inherits views, but no lock."""
        self.forget_unused()
        self._has_views = False
        if self._mapped:
            self.note_view()

    def others_have_views(self) -> bool:
        return locks.others_share_records(self._signal_fd)

    def _viewed(self, manifest: Manifest) -> list[tuple[np.ndarray, Column]]:
        """The mappings of `manifest`'s columns that outlive the table's own."""
        places = {(column.number, column.ram_offset) for column in manifest.columns}
        return [
            (data, column)
            for reference, identity, column in self._mapped
            if (data := reference()) is not None
            and identity == manifest.identity
            and (column.number, column.ram_offset) in places
        ]

    def detach_from_arena(self, manifest: Manifest) -> bool:
        """Give views of columns in RAM a copy. False if there was no memory for it."""
        try:
            for data, column in self._viewed(manifest):
                if column.in_ram:
                    mmap.replace_by_copy(data)
        except OSError:
            return False
        return True

    def detach_from_files(self, manifest: Manifest) -> None:
        for data, column in self._viewed(manifest):
            if not column.in_ram:
                try:
                    file = self._tiers.directory.open_to_read(column.name)
                    mmap.make_copy_on_write(data, file.fd)
                except FileNotFoundError:
                    pass  # There is no store left to damage.
                except OSError:
                    with contextlib.suppress(OSError):
                        mmap.replace_by_copy(data)
