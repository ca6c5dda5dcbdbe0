"""Locks on files. The kernel frees both kinds when their holder dies.

A *record lock* belongs to one process, so it keeps the workers of a run apart. An `flock` belongs
to an open file, which children share, so it keeps one run apart from the next.
"""

import contextlib
import errno
import fcntl
import functools
import time
from collections.abc import Callable

_DEADLOCK_PAUSE_SECONDS = 0.001


def lock_records(fd: int) -> None:
    while True:
        try:
            fcntl.lockf(fd, fcntl.LOCK_EX)
            return
        except OSError as error:
            # The kernel sees a deadlock where two threads merely use two storages.
            if error.errno != errno.EDEADLK:
                raise
            time.sleep(_DEADLOCK_PAUSE_SECONDS)


def _try_lock_records(fd: int) -> bool:
    try:
        fcntl.lockf(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except (BlockingIOError, PermissionError):
        return False
    return True


def record_locker(fd: int) -> tuple[Callable[[], object], Callable[[], object]]:
    """Return one attempt at `lock_records`, and a call that undoes that.

    Neither runs any Python, so Ctrl-C cannot strike before the lock is given back.
    """
    return (
        functools.partial(fcntl.lockf, fd, fcntl.LOCK_EX),
        functools.partial(fcntl.lockf, fd, fcntl.LOCK_UN),
    )


def byte_sharer(fd: int, offset: int) -> tuple[Callable[[], object], Callable[[], object]]:
    """Calls that take a shared lock on one byte, and give it back. They run no Python either."""
    return (
        functools.partial(fcntl.lockf, fd, fcntl.LOCK_SH, 1, offset),
        functools.partial(fcntl.lockf, fd, fcntl.LOCK_UN, 1, offset),
    )


def others_share_bytes(fd: int) -> bool:
    """Whether another process has a lock on any byte. It drops this one's own."""
    try:
        return not _try_lock_records(fd)
    finally:
        fcntl.lockf(fd, fcntl.LOCK_UN)


def try_flock(fd: int, *, shared: bool = False) -> bool | None:
    """Whether the lock was taken; None where locks do not work.

    Lustre, NFS and Cray's DVS each say that with an error of their own.
    """
    try:
        fcntl.flock(fd, (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    except OSError:
        return None
    return True


def release_flock(fd: int) -> None:
    with contextlib.suppress(OSError):
        fcntl.flock(fd, fcntl.LOCK_UN)
