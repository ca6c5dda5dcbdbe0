"""Memory mappings that hold no descriptor, unlike Python's, and last as long as any view."""

import contextlib
import ctypes
import functools
import mmap
import operator
import resource
from collections.abc import Iterable
from typing import Any

import numpy as np

from rbstorage.system import libc
from rbstorage.units import round_up

PAGE_BYTES = mmap.PAGESIZE

_WRITABLE = mmap.PROT_READ | mmap.PROT_WRITE
_MAP_NORESERVE = 0x4000
_THIS_THREAD = getattr(resource, "RUSAGE_THREAD", resource.RUSAGE_SELF)


class _Mapping:
    """It unmaps `size.value` bytes when it is collected."""

    def __init__(self, address: int, size: int, writable: bool) -> None:
        self.address, self.size = address, ctypes.c_size_t(size)
        self._unmap = functools.partial(libc.bare_munmap, address, self.size)
        self.__array_interface__ = {
            "version": 3,
            "typestr": "|u1",
            "shape": (size,),
            "data": (address, not writable),
        }

    # Not a method: Ctrl-C would be raised in its Python code, and Python ignores what that raises.
    __del__ = property(operator.attrgetter("_unmap"))


def _map(fd: int, offset: int, size: int, protection: int, flags: int) -> _Mapping:
    try:
        address = libc.mmap(None, size, protection, flags, fd, offset)
    except OSError as error:
        raise OSError(error.errno, f"Cannot map {size:,} bytes: {error.strerror}") from None
    return _Mapping(address, size, protection == _WRITABLE)


def map_range(fd: int, offset: int, size: int, *, writable: bool) -> np.ndarray:
    """The bytes of a file from a page boundary, shared with every process that maps them."""
    if size == 0:
        return np.zeros(0, np.uint8)
    protection = _WRITABLE if writable else mmap.PROT_READ
    return np.asarray(_map(fd, offset, size, protection, mmap.MAP_SHARED))


def map_private(fd: int, size: int, keeps_alive: object) -> np.ndarray:
    """The bytes of a file, which may be read-only. Writes to them stay in this process."""
    mapping = _map(fd, 0, size, _WRITABLE, mmap.MAP_PRIVATE | _MAP_NORESERVE)
    vars(mapping)["kept_alive"] = keeps_alive
    return np.asarray(mapping)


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


def _mapping_of(mapped: np.ndarray) -> _Mapping:
    base: Any = mapped
    while not isinstance(base, _Mapping):
        base = base.base
    return base


def shortened(mapped: np.ndarray, size: int) -> np.ndarray:
    """Give back the addresses after `size` bytes. No view may touch them again."""
    mapping, kept = _mapping_of(mapped), round_up(size, PAGE_BYTES)
    if 0 < kept < mapping.size.value:
        # In this order, Ctrl-C leaks the addresses. In the other, they could be unmapped twice.
        old_size, mapping.size.value = mapping.size.value, kept
        libc.munmap(mapping.address + kept, old_size - kept)
    return mapped[:size]


def spare_addresses() -> int | None:
    """The bytes that `ulimit -v` still lets this process map; None if there is no limit."""
    limit, _ = resource.getrlimit(resource.RLIMIT_AS)
    if limit == resource.RLIM_INFINITY:
        return None
    import psutil

    return int(limit - psutil.Process().memory_info().vms)
