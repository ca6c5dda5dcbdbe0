"""The lock file's record of who uses a store: one line of JSON for each of its processes.

It keeps a second run out where `flock` does not work. Lines are only appended, and the earliest
whose process is alive decides, so of two runs that start together exactly one wins.
"""

import json
from typing import NamedTuple

import msgspec

from rbstorage.system import io, locks
from rbstorage.system.process import Identity

_LONGEST_BYTES = 2**24


class _Line(msgspec.Struct):
    run: str
    has_flock: bool
    inode: int
    host: str
    boot: str
    namespace: str
    pid: int
    started: float


class Owner(NamedTuple):
    run: str
    process: Identity


def add_owner(lock_fd: int, run: str, process: Identity, *, has_flock: bool) -> None:
    """`has_flock` if the `flock` is held for as long as that process lives."""
    line = _Line(run, has_flock, io.inode_of(lock_fd), *process)
    # It starts a new line, in case a full disk cut the last one short.
    io.append(lock_fd, b"\n" + json.dumps(msgspec.structs.asdict(line)).encode())


def live_owner(lock_fd: int, *, flock_works: bool) -> Owner | None:
    """A process on another machine cannot be seen, and so counts as alive."""
    for text in io.read_at(lock_fd, 0, min(io.size_of(lock_fd), _LONGEST_BYTES)).splitlines():
        try:
            line = msgspec.convert(json.loads(text), _Line)
        except (ValueError, RecursionError):
            continue
        if line.has_flock and flock_works:
            continue  # The lock itself says whether that run is alive.
        process = Identity(line.host, line.boot, line.namespace, line.pid, line.started)
        is_alive = process.is_alive()
        # A line with another inode came here with a copy of the directory.
        if is_alive is None or (is_alive and line.inode == io.inode_of(lock_fd)):
            return Owner(line.run, process)
    return None


def is_in_use(lock_fd: int) -> bool:
    """For an onlooker, which must close `lock_fd` straight afterwards."""
    is_free = locks.try_flock(lock_fd, shared=True)
    return is_free is False or live_owner(lock_fd, flock_works=bool(is_free)) is not None
