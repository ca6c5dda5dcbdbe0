"""The lock that every write to a live store holds, and every read while it picks its rows.

It guarantees that whoever holds it sees a store with no change half made.

Threads are kept apart by a thread lock, and processes by a record lock, which the system frees if
its holder dies. A holder can still be cut off in mid-change, by an exception, Ctrl-C or a kill. So
`change` sets a shared `dirty` flag before it starts, and clears it only when it is done. Whoever
takes the lock and finds the flag set runs recovery before anything else.

A signal handler runs in the thread that it interrupts, which no lock keeps out. So a thread that
holds the lock is refused if it asks again, unless it has lent the lock to a sequence of calls and
is between two of them.
"""

import contextlib
import threading
from collections.abc import Callable
from typing import Any, TypeVar

from rbstorage.store.control import Control, LockPart
from rbstorage.store.readers import Readers
from rbstorage.system import locks

T = TypeVar("T")


def closed_error() -> RuntimeError:
    return RuntimeError(
        "This storage is closed. To use what it left in its scratch_dir, make a new one and call "
        "rbstorage.resume(rb)."
    )


def nested_call_error(action: str = "used") -> RuntimeError:
    return RuntimeError(
        f"The storage cannot be {action} from inside one of its own calls, as by a signal "
        "handler. Nothing was changed. Let the handler set a flag, and act on that between calls."
    )


class StoreLock:
    """`recover` mends a change that was cut off.

    `join` and `refresh` bring this process up to date with the directory and the columns. `guard`
    may refuse a change.
    """

    def __init__(
        self,
        own: LockPart,
        control: Control,
        readers: Readers,
        recover: Callable[[], None],
        join: Callable[[], None],
        refresh: Callable[[], None],
        guard: Callable[[], None],
    ) -> None:
        self._own, self._control, self._recover, self._refresh = own, control, recover, refresh
        self._readers, self._join, self._guard = readers, join, guard
        self._lock_processes, self._unlock_processes = locks.record_locker(control.files.control)
        self.reset_after_fork()

    def reset_after_fork(self) -> None:
        """A forked child holds no record lock, and must not wait for its parent's threads."""
        self._thread_lock = threading.RLock()
        self._holder: int | None = None
        self._is_lent = self._is_closing = self._has_caught_up = False

    @property
    def is_closed(self) -> bool:
        return self._own.closed or not self._control.is_open

    @property
    def is_held_by_this_thread(self) -> bool:
        return self._holder == threading.get_ident()

    @property
    def is_in_call(self) -> bool:
        """Whether this thread holds the lock or is decoding, as a signal handler's may be."""
        thread = threading.get_ident()
        read = self._readers.latest.get(thread)
        return self._holder == thread or (read is not None and read.locked())

    def hold(self, action: Callable[..., T], *arguments: Any, catch_up: bool = True) -> T:
        """Call `action` under the lock.

        Not a context manager: Ctrl-C between its enter and exit methods would leave the lock held.
        """
        with self._thread_lock:
            if self._holder is not None:
                return self._borrow(lambda: action(*arguments))
            if not self._control.is_open:
                raise closed_error()
            try:
                self._holder, self._has_caught_up = threading.get_ident(), False
                try:
                    self._lock_processes()
                except OSError:
                    locks.lock_records(self._control.files.control)
                if catch_up:
                    self.catch_up()
                return action(*arguments)
            finally:
                self._holder, self._is_lent = None, False
                self._unlock_processes()

    def lend(self, action: Callable[[], T]) -> T:
        """For the holder: run `action`, whose own calls may take the lock in turn."""
        try:
            self._is_lent = True
            return action()
        finally:
            self._is_lent = False

    def _borrow(self, action: Callable[[], T]) -> T:
        if not self._is_lent:
            raise nested_call_error()
        try:
            self._is_lent = False
            return action()
        finally:
            self._is_lent = True

    def change(self, action: Callable[[], T]) -> T:
        """As `hold`, but if `action` is cut off, in any way, the store is put in order again."""
        return self.hold(lambda: self.change_while_held(action))

    def catch_up(self) -> None:
        """Take in what other processes have done, once for each time that the lock is taken."""
        if self._has_caught_up:
            return
        if self._own.closed:
            raise closed_error()
        self._join()
        if self._own.dirty:
            self._clean_up()
        self._refresh()
        self._has_caught_up = True

    def change_while_held(self, action: Callable[[], T]) -> T:
        if self._own.dirty:
            return action()  # Part of a larger change.
        self._guard()
        self._own.dirty = True
        try:
            result = action()
        except BaseException:
            with contextlib.suppress(OSError):  # The next holder of the lock tries again.
                self._clean_up()
            raise
        self._own.dirty = False
        return result

    def _clean_up(self) -> None:
        self._recover()
        self._own.dirty = False

    def run_close(self, close: Callable[[], bool]) -> bool:
        """Run `close`, unless this thread is already closing the store or holding its lock.

        A finalizer or a signal handler can get here in the middle of either, and must not close
        files that the interrupted code still uses. An interrupted close is left to finish, and
        this returns False. In the middle of any other locked call, this raises.
        """
        with self._thread_lock:
            if self._is_closing:
                return False
            if self._holder is not None:
                raise nested_call_error("closed")
            try:
                self._is_closing = True
                return close()
            finally:
                self._is_closing = False

    def mark_closed(self) -> None:
        """From now on, any process that takes the lock gets an error."""
        self._own.closed = True

    def release(self, let_go: Callable[[], None]) -> None:
        """Let go of the store in this process, once its other threads are out of it."""
        with self._thread_lock:
            if self._control.is_open:
                try:
                    let_go()
                finally:
                    self._control.close()
