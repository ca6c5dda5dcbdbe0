"""Memory mappings that hold no descriptor, unlike Python's, and last as long as any view."""

import contextlib
import errno
import mmap
import resource
from collections.abc import Iterable

import numpy as np

from rbstorage.system import libc

PAGE_BYTES = mmap.PAGESIZE

_MADV_POPULATE_WRITE = 23
_THIS_THREAD = getattr(resource, "RUSAGE_THREAD", resource.RUSAGE_SELF)


class _Mapping:
    def __init__(self, address: int, size: int, writable: bool) -> None:
        # Kept here, because a module's names are gone by the time that the last mapping is.
        self._unmap, self._range = libc.munmap, (address, size)
        self.__array_interface__ = {
            "version": 3,
            "typestr": "|u1",
            "shape": (size,),
            "data": (address, not writable),
        }

    def __del__(self) -> None:
        self._unmap(*self._range)


def map_range(fd: int, offset: int, size: int, *, writable: bool) -> np.ndarray:
    """The bytes of a file from a page boundary, shared with every process that maps them."""
    if size == 0:
        return np.zeros(0, np.uint8)
    protection = mmap.PROT_READ | (mmap.PROT_WRITE if writable else 0)
    try:
        address = libc.mmap(None, size, protection, mmap.MAP_SHARED, fd, offset)
    except OSError as error:
        raise OSError(error.errno, f"Cannot map {size:,} bytes: {error.strerror}") from None
    return np.asarray(_Mapping(address, size, writable))


def _advise(address: int, size: int, advice: int) -> None:
    skew = address % PAGE_BYTES
    libc.madvise(address - skew, size + skew, advice)


def expect_random_reads(mapped: np.ndarray) -> None:
    """Stop the kernel from fetching megabytes around each page that is touched."""
    with contextlib.suppress(OSError):
        _advise(mapped.ctypes.data, mapped.nbytes, mmap.MADV_RANDOM)


def prefetch(mapped: np.ndarray, extents: Iterable[tuple[int, int]]) -> None:
    """Start reading ascending offsets and sizes of a mapping from the disk, without waiting."""
    runs: list[list[int]] = []
    for offset, size in extents:
        if runs and offset // PAGE_BYTES <= runs[-1][1] // PAGE_BYTES:
            runs[-1][1] = offset + size
        else:
            runs.append([offset, offset + size])
    address = mapped.ctypes.data
    with contextlib.suppress(OSError):
        for start, stop in runs:
            _advise(address + start, stop - start, mmap.MADV_WILLNEED)


def major_faults() -> int:
    """How often this thread has waited for the disk to fill a page."""
    return resource.getrusage(_THIS_THREAD).ru_majflt


def can_write(part: np.ndarray) -> bool:
    """Make a contiguous part of a mapping writable now, while a full disk is not yet SIGBUS."""
    try:
        _advise(part.ctypes.data, part.nbytes, _MADV_POPULATE_WRITE)
    except OSError as error:
        return error.errno not in (errno.EFAULT, errno.ENOMEM)
    return True
