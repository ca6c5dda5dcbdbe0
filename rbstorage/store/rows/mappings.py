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
import math
import weakref
from collections.abc import Collection, Sequence

import numpy as np

from rbstorage.format.manifest import Column, Manifest
from rbstorage.pool import NoRoom, Tiers
from rbstorage.store.capacity.budget import Budget
from rbstorage.system import locks, mmap
from rbstorage.system.mmap import PAGE_BYTES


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
        if column.kind is None:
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


def unwritable(
    columns: Sequence[Column],
    arrays: Sequence[np.ndarray],
    where: slice | np.ndarray,
    numbers: Collection[int],
    budget: Budget,
) -> dict[int, NoRoom]:
    """By number, the columns whose file system has no room to rewrite the rows `where`."""
    stuck = {}
    for column in (columns[number] for number in sorted(numbers)):
        if column.size and not column.in_ram:
            try:
                for run in runs_of(where, PAGE_BYTES // column.row_bytes):
                    budget.before_writing(arrays[column.number][run])
            except NoRoom as shortage:
                stuck[column.number] = shortage
    return stuck


def assign_singly(array: np.ndarray, where: slice | np.ndarray, values: np.ndarray | int) -> None:
    """`array[where] = values`, an element at a time, so that no instruction stores to two pages.

    On a full btrfs, making one page writable flushes the others and protects them again. An
    instruction that needs two would fault on each in turn for ever. Alternate elements are not
    contiguous, so numpy does not use `memcpy` for them.
    """
    rows = len(array[where]) if isinstance(where, slice) else len(where)
    given, row_size = np.broadcast_to(values, (rows, *array.shape[1:])), math.prod(array.shape[1:])
    for part in (slice(0, None, 2), slice(1, None, 2)):
        if isinstance(where, slice):
            array[where].reshape(-1)[part] = given.reshape(-1)[part]
        else:
            array.reshape(len(array), row_size)[where, part] = given.reshape(rows, row_size)[
                :, part
            ]


def runs_of(where: slice | np.ndarray, gap: int) -> list[slice]:
    """Stretches that cover the rows `where`. Two are joined if at most `gap` rows lie between."""
    if isinstance(where, slice):
        return [where]
    rows = np.sort(where)
    if not len(rows):
        return []
    ends = (np.diff(rows) > gap + 1).nonzero()[0]
    starts, stops = rows[np.r_[0, ends + 1]], rows[np.r_[ends, -1]] + 1
    return list(map(slice, starts.tolist(), stops.tolist()))
