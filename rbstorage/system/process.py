"""Processes: telling one from another, and passing descriptors to a child."""

import errno
import functools
import os
import resource
import socket
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from rbstorage.system.io import OpenFile

_CLOCK_SLACK_SECONDS = 2
_LONGEST_START_SECONDS, _PAUSE_SECONDS = 120, 0.05


def current_id() -> int:
    return os.getpid()


@functools.cache
def boot_id() -> str:
    """Text that differs between machines, and after each restart of one."""
    try:
        return Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    except OSError:
        import psutil

        return str(round(psutil.boot_time()))


class Identity(NamedTuple):
    """One process among all that any machine ever ran."""

    host: str
    boot: str
    # A container numbers its processes apart from the others on the machine.
    namespace: str
    pid: int
    started: float

    @classmethod
    def current(cls) -> "Identity":
        pid = os.getpid()
        return cls(socket.gethostname(), boot_id(), _pid_namespace(), pid, _start_time(pid) or 0)

    @property
    def is_on_this_boot(self) -> bool:
        return self.boot == boot_id()

    def is_alive(self, *, hosts_may_share_names: bool) -> bool | None:
        """None where that cannot be seen from here."""
        if not self.is_on_this_boot:
            has_restarted = self.host == socket.gethostname() and not hosts_may_share_names
            return False if has_restarted else None
        if self.namespace != _pid_namespace():
            return None
        started = _start_time(self.pid)
        return started is not None and abs(started - self.started) < _CLOCK_SLACK_SECONDS


def _pid_namespace() -> str:
    link = "/proc/self/ns/pid"
    return os.readlink(link) if os.path.islink(link) else ""


def _start_time(pid: int) -> float | None:
    """Seconds after the boot, which setting the clock does not change. None once it has ended."""
    import psutil

    try:
        found = psutil.Process(pid)
        if found.status() == psutil.STATUS_ZOMBIE:
            return None
        return round(found.create_time() - psutil.boot_time(), 2)
    except psutil.NoSuchProcess:
        return None


def is_running(pid: int) -> bool:
    """False for a process that has ended, even if its parent has yet to wait for it."""
    return _start_time(pid) is not None


def call_in_forked_children(function: Callable[[], None]) -> None:
    os.register_at_fork(after_in_child=function)


def call_before_forking(function: Callable[[], None]) -> None:
    os.register_at_fork(before=function)


def core_count() -> int:
    """Return how many this process may run on."""
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1


def spare_descriptors() -> int:
    """How many more files this process may open."""
    limit, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    return limit - len(os.listdir("/dev/fd"))


def new_token() -> OpenFile:
    """A file that no other can be mistaken for. Unlike a disk's, a pipe's inode is not reused."""
    reader, writer = os.pipe()
    os.close(writer)
    return OpenFile(int, reader)


class OpenFiles(NamedTuple):
    """Files that a process has open, which its children can open too, even once they are removed.

    The process closes its token before any of them. So while it has that, their numbers hold.
    """

    pid: int
    fds: dict[str, int]
    token_fd: int
    token_inode: int

    @classmethod
    def of(cls, files: Mapping[str, OpenFile], token: OpenFile) -> "OpenFiles":
        fds = {name: file.fd for name, file in files.items()}
        return cls(os.getpid(), fds, token.fd, os.fstat(token.fd).st_ino)

    def reopen(self, name: str) -> OpenFile:
        """It is the right file only if `are_still_open` says so afterwards."""
        return OpenFile(os.open, self._link(self.fds[name]), os.O_RDONLY | os.O_NONBLOCK)

    def are_still_open(self) -> bool:
        return os.readlink(self._link(self.token_fd)) == f"pipe:[{self.token_inode}]"

    def _link(self, fd: int) -> str:
        return f"/proc/{self.pid}/fd/{fd}"


def pack_descriptors(fds: Sequence[int]) -> OpenFile:
    """One socket that carries all of `fds`: forkserver passes a child only about 250 in all."""
    sender, receiver = socket.socketpair()
    with sender, receiver:
        deadline = time.monotonic() + _LONGEST_START_SECONDS
        while True:
            try:
                socket.send_fds(sender, [b"."], fds)
                return OpenFile(receiver.detach)
            except OSError as error:
                # Those that earlier children have yet to take count against the user's ulimit -n.
                if error.errno != errno.ETOOMANYREFS:
                    raise
                if time.monotonic() > deadline:
                    raise OSError(
                        "Too many workers are starting at once. Raise ulimit -n."
                    ) from None
                time.sleep(_PAUSE_SECONDS)


def unpack_descriptors(handle: Any, count: int) -> list[int]:
    """The descriptors in the socket that `multiprocessing` has passed as `handle`."""
    with socket.socket(fileno=handle.detach()) as receiver:
        _, fds, _, _ = socket.recv_fds(receiver, 1, count)
    for fd in fds:
        os.set_inheritable(fd, False)
    if len(fds) < count:
        raise OSError("A worker could not open the storage's files. Raise ulimit -n.")
    return fds
