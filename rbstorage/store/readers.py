"""Letting reads decode outside the store's lock, side by side.

A read takes the lock only to copy its rows out of the columns, and to note that it is *under way*.
It then decodes from the shard files that were listed at that moment. Stored planes never change,
and a mapping outlasts the removal of its file, so only one thing could harm it: emptying a shard's
file, to get its space back at once. Whoever wants to do that first waits for the reads under way.
It holds the lock, so no new read can start, and it cannot be starved.

The wait is short, because a reader may be stopped, or in a signal handler that wants the lock.
After that the file is only removed, and its space comes back when no process maps it any more.

Other threads see a read by a thread lock of its own. Other processes see it by a shared record
lock on one byte, which the kernel frees if the reader dies.
"""

import threading
import time
from collections.abc import Callable
from typing import Any, TypeVar

from rbstorage.system import locks

T = TypeVar("T")

_LONGEST_WAIT_SECONDS = 0.5


class Readers:
    """`signal_fd` is a shared file whose record locks serve nothing else."""

    def __init__(self, signal_fd: int) -> None:
        self._fd = signal_fd
        self.reset_after_fork()

    def reset_after_fork(self) -> None:
        # By thread, a lock that is held for as long as its latest read lasts.
        self._latest: dict[int, threading.Lock] = {}

    def read(self, hold: Callable[[Any], Any], prepare: Callable[[], Callable[[], T]]) -> T:
        """Have `hold` call `prepare` under the lock, and then call what that returns."""
        thread, this_read = threading.get_ident(), threading.Lock()
        if (outer := self._latest.get(thread)) is not None and outer.locked():
            # In a signal handler. The interrupted read still needs this thread's locks.
            inner: T = hold(lambda: prepare()())
            return inner
        share, unshare = locks.byte_sharer(self._fd, thread)

        def locked() -> Callable[[], T]:
            self._latest[thread] = this_read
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
        deadline = time.monotonic() + _LONGEST_WAIT_SECONDS
        return self.wait_for_threads(deadline) and locks.wait_for_sharers(self._fd, deadline)

    def wait_for_threads(self, deadline: float | None = None) -> bool:
        """The same for this process alone. Callers keep its threads from starting new reads."""
        deadline = deadline or time.monotonic() + _LONGEST_WAIT_SECONDS
        for thread, latest in list(self._latest.items()):
            if latest.locked():
                seconds = 0 if thread == threading.get_ident() else deadline - time.monotonic()
                if not latest.acquire(timeout=max(seconds, 0)):
                    return False
            del self._latest[thread]
        return True
