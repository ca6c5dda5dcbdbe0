"""Rows that are written but lie past the length, because a row before them is not."""

import numpy as np

from rbstorage.system import io, mmap

# How a row was written: in some keys only, whole by a writer, or whole by an assignment.
PARTLY, BY_WRITER, BY_PATCH = 0, 1, 2


class HiddenRows:
    """A shared byte for each row of the ring. Pages that are never touched take no memory."""

    def __init__(self, fd: int, max_rows: int) -> None:
        self._fd, self._max_rows = fd, max_rows
        self._mapped: np.ndarray | None = None

    @property
    def marks(self) -> np.ndarray:
        if self._mapped is None:
            if io.size_of(self._fd) < self._max_rows:
                (io.grow if io.HAS_MEMFD else io.reserve)(self._fd, self._max_rows)
            self._mapped = mmap.map_range(self._fd, 0, self._max_rows, writable=True)
        return self._mapped

    def mark(self, where: slice | np.ndarray, how: int) -> None:
        self.marks[where] = how

    def forget(self, where: slice | np.ndarray) -> None:
        if io.occupied_bytes(self._fd):
            self.marks[where] = PARTLY

    def unwritten(self, start: int, stop: int) -> np.ndarray:
        """The rows in that range that no writer has written."""
        rows = np.arange(start, stop)
        return rows[self.marks[start:stop] == PARTLY] if io.occupied_bytes(self._fd) else rows

    def first_unwritten(self, start: int, stop: int) -> int:
        """The first row from `start` that nothing has written whole; `stop` if there is none."""
        return start + int(np.append(self.marks[start:stop], PARTLY).argmin())
