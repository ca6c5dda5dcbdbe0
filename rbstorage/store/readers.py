"""Letting reads decode outside the store's lock, side by side.

A read takes the lock only to copy its rows out of the columns, and to note that it is *under way*.
It then decodes from the shard files that were listed at that moment. Stored planes never change,
and a mapping outlasts the removal of its file, so only one thing could harm it: emptying a shard's
file, to get its space back at once. Whoever wants to do that first waits for the reads under way.
It holds the lock, so no new read can start, and it cannot be starved.

The wait is short, because a reader may be stopped, or in a signal handler that wants the lock.
After that the file is only removed, and its space comes back when no process maps it any more.

Other threads see a read by a thread lock of its own. Other processes see it by a shared record
lock on one byte, which the system frees if the reader dies.
"""

import threading
import time
from collections.abc import Callable
from typing import Any, TypeVar

from rbstorage.system import locks

T = TypeVar("T")

_LONGEST_WAIT_SECONDS, _LONGEST_WAIT_TO_CLOSE_SECONDS = 0.5, 60
_POLL_SECONDS = 0.0002


class Readers:
    """`signal_fd` is a shared file whose record locks serve nothing else."""

    def __init__(self, signal_fd: int) -> None:
        self._fd = signal_fd
        self.reset_after_fork()

    def reset_after_fork(self) -> None:
        # By thread, a lock that is held for as long as its latest read lasts.
        self.latest: dict[int, threading.Lock] = {}
        self._had_ended = True

    def read(self, hold: Callable[[Any], Any], prepare: Callable[[], Callable[[], T]]) -> T:
        """Have `hold` call `prepare` under the lock, and then call what that returns.

        This thread must not be reading already: both reads would use one byte's lock.
        """
        thread, this_read = threading.get_ident(), threading.Lock()
        share, unshare = locks.byte_sharer(self._fd, thread)

        def locked() -> Callable[[], T]:
            self.latest[thread] = this_read
            share()
            return prepare()

        with this_read:
            try:
                result: T = hold(locked)()
            finally:
                # Not `suppress`: Ctrl-C could strike in it, and leave the byte locked.
                try:  # noqa: SIM105
                    unshare()
                except OSError:
                    pass  # The store has been closed.
        return result

    def wait(self) -> bool:
        """Whether every read under way has ended, after a short wait. Callers hold the lock."""
        # A reader that was too slow for the last shard is not waited for again with each next one.
        seconds = _LONGEST_WAIT_SECONDS if self._had_ended else 0
        self._had_ended = self._poll(seconds, lambda: not locks.others_share_bytes(self._fd))
        return self._had_ended

    def wait_before_closing(self) -> bool:
        """Whether this process's reads have ended. Callers keep its threads from starting more."""
        return self._poll(_LONGEST_WAIT_TO_CLOSE_SECONDS, lambda: True)

    def _poll(self, seconds: float, others_have_ended: Callable[[], bool]) -> bool:
        deadline = time.monotonic() + seconds
        while True:
            self.latest = {thread: each for thread, each in self.latest.items() if each.locked()}
            if not self.latest and others_have_ended():
                return True
            # This thread's own read, which a signal handler has interrupted, cannot end meanwhile.
            if threading.get_ident() in self.latest or time.monotonic() >= deadline:
                return False
            time.sleep(_POLL_SECONDS)
