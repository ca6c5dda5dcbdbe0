"""The memory of the digest index, which all the processes share. kernel/native/index.h explains it.

The file starts with the number of buckets in use, and the number that it is growing to. A mapping
may reach past the end of the file, but buckets are written before they are counted as in use.
"""

import contextlib
from collections.abc import Iterator

import numpy as np

from rbstorage import kernel
from rbstorage.kernel import BUCKET_BYTES, FEWEST_BUCKETS
from rbstorage.space.footprint import buckets_for, index_file_bytes
from rbstorage.system import io, mmap

_IN_USE, _WANTED = 0, 1


@contextlib.contextmanager
def _unless_no_space() -> Iterator[None]:
    """A small index, or a part of one, shares less and is still right."""
    try:
        yield
    except OSError as error:
        if not io.is_no_space(error):
            raise


class DigestIndex:
    """Callers hold the store's lock."""

    def __init__(self, fd: int) -> None:
        self._fd = fd
        # The head, and then the buckets.
        self._words = np.zeros((1, BUCKET_BYTES // 8), np.int64)

    @property
    def _mapped(self) -> int:
        return len(self._words) - 1

    @property
    def buckets(self) -> int:
        """How many are in use, of those that this process has mapped."""
        return min(self._words.item(_IN_USE), self._mapped)

    def for_kernel(self, newest_serial: int) -> kernel.Index:
        """Map the index again if any process has raised the size that it grows to."""
        with _unless_no_space():
            if not self._mapped and io.size_of(self._fd):
                self._map(FEWEST_BUCKETS)
            if self._mapped < self._words.item(_WANTED):
                self._map(self._words.item(_WANTED))
        return self._words, self._fd, newest_serial

    def _map(self, buckets: int) -> None:
        data = mmap.map_range(self._fd, 0, index_file_bytes(buckets), writable=True)
        self._words = data.view(np.int64).reshape(1 + buckets, -1)

    def expect(self, planes: int) -> None:
        """Grow to the size for `planes`, as planes are added. It never shrinks: others map it."""
        with _unless_no_space():
            if not self.buckets:
                self._allocate(FEWEST_BUCKETS)
                self._map(FEWEST_BUCKETS)
            head = self._words[0]
            head[_IN_USE] = max(head[_IN_USE], FEWEST_BUCKETS)
            head[_WANTED] = max(head[_WANTED], buckets_for(planes))

    def reset(self, planes: int) -> None:
        """Forget everything, and make room for `planes` at once."""
        self.expect(planes)
        self.for_kernel(0)
        self._words[1 : 1 + self.buckets] = 0
        with _unless_no_space():
            self._allocate(self._mapped)
            self._words[1 + self.buckets :] = 0
            self._words[0, _IN_USE] = max(self._words[0, _IN_USE], self._mapped)

    def _allocate(self, buckets: int) -> None:
        if buckets and io.size_of(self._fd) < index_file_bytes(buckets):
            io.reserve(self._fd, index_file_bytes(buckets))
