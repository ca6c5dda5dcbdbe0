"""Reading, writing and allocating through file descriptors."""

import contextlib
import errno
import fcntl
import functools
import itertools
import operator
import os
import struct
import sys
import tempfile
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from rbstorage.system import libc
from rbstorage.system.paths import StrPath

# Anything with the buffer protocol whose `len` is its size in bytes.
Bytes = Any
# Buffers to lay end to end, from an offset.
Piece = tuple[int, Sequence[Bytes]]

_DISK_FULL = frozenset({errno.ENOSPC, errno.EDQUOT, errno.EFBIG})
_UNSUPPORTED = frozenset({errno.EOPNOTSUPP, errno.ENOTSUP, errno.ENOSYS, errno.EINVAL})
_MFD_CLOEXEC = 1
_IOV_MAX = 1024
# Linux moves at most 2 GB in one call.
_CALL_BYTES = 2**30
_KEEP_SIZE_AND_PUNCH_HOLE = 3
_SYNC_FILE_RANGE_WRITE = 2
_FS_IOC_SETFLAGS, _FS_NOCOW_FL = 0x40086602, 0x00800000


class OpenFile:
    """The descriptor that `opener(*arguments)` returns. It is closed when this is collected.

    Ctrl-C strikes only in Python code. None runs between the system call and this object's knowing
    of the descriptor, or in closing it, so an interruption leaks none.
    """

    def __init__(self, opener: Callable[..., int], *arguments: Any, **options: Any) -> None:
        self._fds: list[Any] = [None]
        self._close = functools.partial(list, map(os.close, iter(self._fds.pop, None)))
        self._fds.extend(itertools.starmap(functools.partial(opener, **options), [arguments]))
        self.fd: int = self._fds[1]

    # For an object whose `__init__` was interrupted at once.
    _close: Callable[[], Any] = tuple
    __del__ = property(operator.attrgetter("_close"))

    @property
    def is_open(self) -> bool:
        return len(self._fds) > 1

    def close(self) -> None:
        with contextlib.suppress(OSError):
            self._close()

    def __enter__(self) -> int:
        return self.fd

    def __exit__(self, *error: object) -> None:
        """Unlike `close`, it raises the errors that NFS reports only now."""
        self._close()


def is_disk_full(error: OSError) -> bool:
    return error.errno in _DISK_FULL


def is_no_space(error: OSError) -> bool:
    """On disk, in memory or among addresses."""
    return error.errno in _DISK_FULL or error.errno == errno.ENOMEM


def write_at(fd: int, offset: int, buffers: Sequence[Bytes]) -> None:
    """Write all of `buffers`, or raise.

    A call may write only a part, because of a signal as well as a full disk. So the rest is tried
    again, and it is that call which says what is wrong, if anything is.
    """
    size = sum(map(len, buffers))
    if len(buffers) > _IOV_MAX:
        for start in range(0, len(buffers), _IOV_MAX):
            write_at(fd, offset, group := buffers[start : start + _IOV_MAX])
            offset += sum(map(len, group))
    elif size > _CALL_BYTES:
        for buffer in (memoryview(each) for each in buffers):
            for at in range(0, len(buffer), _CALL_BYTES):
                write_at(fd, offset + at, [buffer[at : at + _CALL_BYTES]])
            offset += len(buffer)
    else:
        while size and (written := os.pwritev(fd, buffers, offset)) < size:
            buffers, offset, size = _rest(buffers, written), offset + written, size - written


def short_write_error() -> OSError:
    return OSError(errno.ENOSPC, "Short write")


def _rest(buffers: Sequence[Bytes], written: int) -> list[Bytes]:
    """Return what a short write has left of `buffers`. Raise if it took nothing at all."""
    if not written:
        raise short_write_error()
    whole = 0
    while written >= len(buffers[whole]):
        written, whole = written - len(buffers[whole]), whole + 1
    return [memoryview(buffers[whole])[written:], *buffers[whole + 1 :]]


def write_pieces(fd: int, pieces: Iterable[Piece], start: int = 0) -> None:
    for offset, buffers in pieces:
        write_at(fd, start + offset, buffers)


def append(fd: int, data: bytes) -> None:
    """Write all of `data` to a file that was opened for appending, or raise."""
    while (written := os.write(fd, data)) < len(data):
        (data,) = _rest([data], written)


def flush(fd: int) -> None:
    """Have a network file system send what was written, and report its errors, as closing does."""
    with OpenFile(os.dup, fd):
        pass


def read_at(fd: int, offset: int, size: int) -> bytes:
    """Read `size` bytes, or fewer where the file ends."""
    parts = []
    while size > 0 and (part := os.pread(fd, min(size, _CALL_BYTES), offset)):
        parts.append(part)
        offset, size = offset + len(part), size - len(part)
    return b"".join(parts)


def size_of(fd: int) -> int:
    return os.fstat(fd).st_size


def inode_of(fd: int) -> int:
    return os.fstat(fd).st_ino


def modified_at(fd: int) -> float:
    return os.fstat(fd).st_mtime


def touch(fd: int) -> None:
    """On NFS this goes to the server, and so also brings our view of the file up to date."""
    os.utime(fd)


def size_and_links(fd: int) -> tuple[int, int]:
    status = os.fstat(fd)
    return status.st_size, status.st_nlink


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
        write_zeros(fd, offset, size)


def write_zeros(fd: int, offset: int, size: int) -> None:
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
        if error.errno not in _UNSUPPORTED:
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
        if error.errno not in _UNSUPPORTED:  # Some network file systems cannot sync a directory.
            raise


def start_writeback(fd: int) -> None:
    """Send a finished file to the disk without waiting, so that a later fsync is quick."""
    with contextlib.suppress(OSError):
        libc.sync_file_range(fd, 0, 0, _SYNC_FILE_RANGE_WRITE)


def _has_memfd() -> bool:
    try:
        os.close(libc.memfd_create("rbstorage", _MFD_CLOEXEC))
    except OSError as error:
        return error.errno not in (errno.ENOSYS, errno.EPERM, errno.EACCES)
    return True


HAS_MEMFD = _has_memfd()


def memory_file(name: str) -> int:
    """A nameless file that child processes can share; in RAM wherever memfd exists.

    Elsewhere it is on a disk that may fill, so it needs `reserve` before it is mapped.
    """
    if HAS_MEMFD:
        return libc.memfd_create(f"rbstorage-{name}", _MFD_CLOEXEC)
    with tempfile.TemporaryFile() as file:
        return os.dup(file.fileno())


def punch(fd: int, offset: int, size: int) -> bool:
    """Free a range of a memfd, so that it reads as zeros. False in sandboxes that cannot."""
    try:
        if size > 0:
            libc.fallocate(fd, _KEEP_SIZE_AND_PUNCH_HOLE, offset, size)
    except OSError as error:
        if error.errno not in _UNSUPPORTED:
            raise
        return False
    return True


def remove(path: StrPath) -> None:
    with contextlib.suppress(FileNotFoundError):
        os.unlink(path)
