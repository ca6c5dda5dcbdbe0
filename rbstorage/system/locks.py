"""Locks on files. The kernel frees both kinds when their holder dies.

A *record lock* belongs to one process, so it keeps the workers of a run apart. An `flock` belongs
to an open file, which children share, so it keeps one run apart from the next.
"""

import errno
import fcntl
import functools
import time
from collections.abc import Callable

# Lustre without its flock option, and NFS without a lock daemon.
_NO_LOCKS = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP)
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


def record_unlocker(fd: int) -> Callable[[], object]:
    """Undoes `lock_records` without running any Python, so Ctrl-C cannot strike before it."""
    return functools.partial(fcntl.lockf, fd, fcntl.LOCK_UN)


def try_flock(fd: int, *, shared: bool = False, if_unsupported: bool = True) -> bool:
    """Whether the lock was taken; `if_unsupported` on a file system that has no locks."""
    return _flock(fd, fcntl.LOCK_SH if shared else fcntl.LOCK_EX, if_unsupported)


def release_flock(fd: int) -> None:
    _flock(fd, fcntl.LOCK_UN, True)


def _flock(fd: int, operation: int, if_unsupported: bool) -> bool:
    try:
        fcntl.flock(fd, operation | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    except OSError as error:
        if error.errno not in _NO_LOCKS:
            raise
        return if_unsupported
    return True
