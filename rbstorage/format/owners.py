"""The lock file's record of who uses a store: one line of JSON for each of its processes.

It keeps a second run out where `flock` does not work, or holds on one machine only. The run that
has the store is the *holder*. A new run appends a line that names the holder which it replaces, and
that line counts only if nobody else has replaced that holder first. So of two runs that start
together exactly one wins.

A process on another machine cannot be seen. So a live holder also renews the time of the file,
which is its *heartbeat*.
"""

import json
import time
from typing import NamedTuple

import msgspec

from rbstorage.system import io, locks
from rbstorage.system.process import Identity

HEARTBEAT_SECONDS = 2.0
# A holder is taken for dead after this long without a heartbeat. sshfs caches times for 20 s.
SILENCE_SECONDS = 30.0
# How far the clocks of two machines may differ.
_SKEW_SECONDS = 300.0
_LONGEST_BYTES = 2**24


class _Line(msgspec.Struct):
    run: str
    replaces: str
    has_flock: bool
    inode: int
    host: str
    boot: str
    namespace: str
    pid: int
    started: float


class Owner(NamedTuple):
    """A process of the holder. Unless it `is_seen` to be alive, only the heartbeat can tell."""

    run: str
    process: Identity
    is_seen: bool


def add_owner(lock_fd: int, run: str, process: Identity, *, replaces: str, has_flock: bool) -> None:
    """`has_flock` if the `flock` is held for as long as that process lives."""
    line = _Line(run, replaces, has_flock, io.inode_of(lock_fd), *process)
    # It starts a new line, in case a full disk cut the last one short.
    io.append(lock_fd, b"\n" + json.dumps(msgspec.structs.asdict(line)).encode())


def _lines_of_holder(lock_fd: int) -> list[_Line]:
    lines: list[_Line] = []
    for text in io.read_at(lock_fd, 0, min(io.size_of(lock_fd), _LONGEST_BYTES)).splitlines():
        try:
            line = msgspec.convert(json.loads(text), _Line)
        except (ValueError, RecursionError):
            continue
        if not lines or line.run == lines[0].run:
            lines.append(line)
        elif line.replaces == lines[0].run:
            lines = [line]
    return lines


def holder(lock_fd: int) -> str:
    """The name of the run, or "" if there is none."""
    return next((line.run for line in _lines_of_holder(lock_fd)), "")


def possible_owner(lock_fd: int, *, flock_works: bool, is_shared: bool) -> Owner | None:
    """A process of the holder that is alive, or else one that may be. The caller has the `flock`.

    `is_shared` if the file is on a network file system.
    """
    unseen = None
    for line in _lines_of_holder(lock_fd):
        process = Identity(line.host, line.boot, line.namespace, line.pid, line.started)
        if process.is_on_this_boot and line.has_flock and flock_works:
            continue  # The lock itself says that it has ended.
        is_alive = process.is_alive(hosts_may_share_names=is_shared)
        # A line with another inode came here with a copy of the directory.
        if is_alive and line.inode == io.inode_of(lock_fd):
            return Owner(line.run, process, is_seen=True)
        if is_alive is None:
            unseen = unseen or Owner(line.run, process, is_seen=False)
    return unseen


def seconds_to_listen(lock_fd: int) -> float:
    """How long the heartbeat must still stay as it is before the holder counts as dead."""
    age = time.time() - io.modified_at(lock_fd)
    return min(max(SILENCE_SECONDS + _SKEW_SECONDS - age, 0), SILENCE_SECONDS)


def may_be_alive(lock_fd: int, owner: Owner | None) -> bool:
    """For a caller that cannot wait for a heartbeat."""
    return owner is not None and (owner.is_seen or seconds_to_listen(lock_fd) > 0)


def is_in_use(lock_fd: int) -> bool:
    """For an onlooker, which must close `lock_fd` straight afterwards."""
    is_free = locks.try_flock(lock_fd, shared=True)
    if is_free is False:
        return True
    owner = possible_owner(lock_fd, flock_works=bool(is_free), is_shared=False)
    return may_be_alive(lock_fd, owner)
