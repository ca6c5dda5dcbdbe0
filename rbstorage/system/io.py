"""Reading, writing and allocating through file descriptors."""

import contextlib
import errno
import fcntl
import os
import struct
import sys
import tempfile
import weakref
from collections.abc import Sequence
from typing import Any

from rbstorage.system import libc
from rbstorage.system.paths import StrPath

# Anything with the buffer protocol whose `len` is its size in bytes.
Bytes = Any
# Buffers to lay end to end, from an offset.
Piece = tuple[int, Sequence[Bytes]]

HAS_MEMFD = hasattr(os, "memfd_create")

_NO_SPACE = frozenset({errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.ENOMEM})
_IOV_MAX = 1024
# Linux moves at most 2 GB in one call.
_CALL_BYTES = 2**30
_KEEP_SIZE_AND_PUNCH_HOLE = 3
_SYNC_FILE_RANGE_WRITE = 2
_FS_IOC_SETFLAGS, _FS_NOCOW_FL = 0x40086602, 0x00800000


class OpenFile:
    """A descriptor that is closed when this object is collected, if `close` has not been called."""

    def __init__(self, fd: int) -> None:
        self.fd = fd
        self.close = weakref.finalize(self, _close, fd)
        # Storages are closed at exit too, and need their files until then.
        self.close.atexit = False

    @property
    def is_open(self) -> bool:
        return self.close.alive


def _close(fd: int) -> None:
    with contextlib.suppress(OSError):
        os.close(fd)


def is_no_space(error: OSError) -> bool:
    return error.errno in _NO_SPACE


def write_at(fd: int, offset: int, buffers: Sequence[Bytes]) -> None:
    """Write all of `buffers`; a short write means that the space ran out."""
    for start in range(0, len(buffers), _IOV_MAX):
        group = buffers[start : start + _IOV_MAX]
        size = sum(map(len, group))
        if size > _CALL_BYTES:
            for buffer in (memoryview(each) for each in group):
                for at in range(0, len(buffer), _CALL_BYTES):
                    write_at(fd, offset + at, [buffer[at : at + _CALL_BYTES]])
                offset += len(buffer)
        elif os.pwritev(fd, group, offset) < size:
            raise OSError(errno.ENOSPC, "Short write")
        else:
            offset += size


def read_at(fd: int, offset: int, size: int) -> bytes:
    """Read `size` bytes, or fewer where the file ends."""
    parts = []
    while size > 0 and (part := os.pread(fd, min(size, _CALL_BYTES), offset)):
        parts.append(part)
        offset, size = offset + len(part), size - len(part)
    return b"".join(parts)


def size_of(fd: int) -> int:
    return os.fstat(fd).st_size


def occupied_bytes(fd: int) -> int:
    return os.fstat(fd).st_blocks * 512


def reserve(fd: int, size: int) -> None:
    """Make the file `size` bytes long with every block allocated, or leave it as it was."""
    old_size = size_of(fd)
    if old_size == 0 and sys.platform == "linux":
        # On btrfs only files that are not copied on write keep their reservation.
        with contextlib.suppress(OSError):
            fcntl.ioctl(fd, _FS_IOC_SETFLAGS, struct.pack("l", _FS_NOCOW_FL))
    if size <= old_size:
        os.ftruncate(fd, size)
        return
    try:
        allocate(fd, old_size, size - old_size)
    except OSError:
        os.ftruncate(fd, old_size)  # ext4 keeps what a failed fallocate took.
        raise


def allocate(fd: int, offset: int, size: int) -> None:
    """Take the blocks of a range that holds no data yet."""
    if not _try_fallocate(fd, offset, size):
        zeros = memoryview(bytes(2**20))
        for at in range(0, size, len(zeros)):
            write_at(fd, offset + at, [zeros[: size - at]])


def fill_holes(fd: int, size: int) -> None:
    """Take the blocks that a sparse file lacks, where the file system can, and keep its data."""
    if occupied_bytes(fd) < size:
        _try_fallocate(fd, 0, size)


def _try_fallocate(fd: int, offset: int, size: int) -> bool:
    if not hasattr(os, "posix_fallocate"):
        return False
    try:
        os.posix_fallocate(fd, offset, size)
    except OSError as error:
        if error.errno not in (errno.EOPNOTSUPP, errno.EINVAL):
            raise
        return False
    return True


def grow(fd: int, size: int) -> None:
    if size_of(fd) < size:
        os.ftruncate(fd, size)


def truncate(fd: int, size: int) -> None:
    os.ftruncate(fd, size)


def sync(fd: int) -> None:
    try:
        os.fsync(fd)
    except OSError as error:
        if error.errno != errno.EINVAL:  # Some network file systems cannot sync a directory.
            raise


def start_writeback(fd: int) -> None:
    """Send a finished file to the disk without waiting, so that a later fsync is quick."""
    with contextlib.suppress(OSError):
        libc.sync_file_range(fd, 0, 0, _SYNC_FILE_RANGE_WRITE)


def memory_file(name: str) -> int:
    """A nameless file that child processes can share; in RAM wherever memfd exists."""
    if HAS_MEMFD:
        return os.memfd_create(f"rbstorage-{name}")
    with tempfile.TemporaryFile() as file:
        return os.dup(file.fileno())


def punch(fd: int, offset: int, size: int) -> None:
    """Free a range of a memfd; it reads as zeros afterwards."""
    if size > 0:
        libc.fallocate(fd, _KEEP_SIZE_AND_PUNCH_HOLE, offset, size)


def remove(path: StrPath) -> None:
    with contextlib.suppress(FileNotFoundError):
        os.unlink(path)
