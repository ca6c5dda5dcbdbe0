"""torchrl's locks on a buffer: taking them without waiting for ever, and refusing a nested call."""

import contextlib
import multiprocessing
import threading
import time
from collections.abc import Iterable, Iterator
from typing import Any

from rbstorage.adapter.compat.buffers import buffers_of, member_buffers
from rbstorage.store import nested_call_error
from rbstorage.system import process

_POLL_SECONDS, _WAIT_SECONDS = 0.5, 0.002
# A live process holds a counter, or a lock that it has not yet put its name to, for microseconds.
_LONGEST_BRIEF_HOLD_SECONDS = 20


class _Calls(threading.local):
    """What this thread is in the middle of."""

    # How many calls of buffers.
    depth = 0
    # The buffer that it holds still for a save.
    paused: Any = None
    # The buffer whose `add` or `extend` is under way, and its writers' calls that have succeeded.
    buffer: Any = None
    attempts: Any = None
    # The writer's call that is under way.
    running: Any = None


CALLS = _Calls()


def refuse_nested_call(rb: Any, storage: Any) -> None:
    """Raise if this thread is inside a call that the buffer's locks or the store's protect.

    A signal handler gets there, since a lock does not keep its own thread out. Transforms run
    outside the locks, so they may use the buffer.
    """
    if storage._store.is_in_call or (
        CALLS.depth and any(each._replay_lock._is_owned() for each in (rb, *buffers_of(storage)))
    ):
        raise nested_call_error()


class WriteLock:
    """A shared buffer's lock between processes. It raises if its holder has died."""

    def __init__(self, lock: Any) -> None:
        self._lock, self._holder = lock, multiprocessing.RawValue("q", 0)

    def __enter__(self) -> None:
        named_at = time.monotonic()
        while not self._lock.acquire(timeout=_POLL_SECONDS):
            if self._lock._semlock._is_mine():
                raise nested_call_error()
            if holder := self._holder.value:
                named_at = time.monotonic()
                if not process.is_running(holder) and self._holder.value == holder:
                    raise _dead_holder_error(f"Process {holder}")
            elif time.monotonic() > named_at + _LONGEST_BRIEF_HOLD_SECONDS:
                raise _dead_holder_error("A process")
        self._holder.value = process.current_id()

    def __exit__(self, *error: object) -> None:
        self._holder.value = 0
        self._lock.release()


class PolledCondition(WriteLock):
    """A shared buffer's condition. That of multiprocessing waits for ever for a dead waiter.

    torchrl tests its predicate again after each `wait`, so a short sleep will do.
    """

    def __exit__(self, *error: object) -> None:
        if self._lock._semlock._count() == 1:
            self._holder.value = 0
        self._lock.release()

    def wait(self, timeout: float | None = None) -> None:
        try:
            self.__exit__()
            time.sleep(_WAIT_SECONDS if timeout is None else min(timeout, _WAIT_SECONDS))
        finally:
            self.__enter__()

    def notify_all(self) -> None:
        """Waiters wake by themselves."""


def watch_write_lock(rb: Any) -> None:
    if getattr(rb, "shared", False) and not isinstance(rb._write_lock, WriteLock):
        rb._write_lock = WriteLock(rb._write_lock)
        if hasattr(rb, "_readiness_condition"):
            rb._readiness_condition = PolledCondition(rb._readiness_condition._lock)


def _dead_holder_error(who: str) -> RuntimeError:
    return RuntimeError(
        f"{who} died while it held torchrl's lock on this buffer, so the buffer can no longer be "
        "written, sampled or saved whole. No row is damaged. End the run and call "
        "rbstorage.resume, or keep the rows with rb.storage.dumps(path)."
    )


@contextlib.contextmanager
def locked(buffers: Iterable[Any]) -> Iterator[None]:
    """Keep other threads out of the buffers, and other processes too if they are shared."""
    with contextlib.ExitStack() as held:
        for rb in buffers:
            held.enter_context(rb._replay_lock)
            held.enter_context(rb._write_lock)
        yield


@contextlib.contextmanager
def paused(rb: Any) -> Iterator[None]:
    """Hold the buffer and its members still, so that a save or a load is of one moment."""
    if CALLS.paused is rb:
        yield
        return
    buffers, outer, depth = (rb, *member_buffers(rb)), CALLS.paused, CALLS.depth
    # Prefetch threads need the locks, so they must finish first.
    with rb._futures_lock:
        getattr(rb, "synchronize", lambda: None)()
        with locked(buffers):
            for buffer in buffers:
                _check_counters(buffer)
            try:
                CALLS.paused, CALLS.depth = rb, depth + 1
                yield
            finally:
                CALLS.paused, CALLS.depth = outer, depth


def _check_counters(rb: Any) -> None:
    """Each has a lock of its own, which a killed worker may have left held."""
    for value in (*vars(rb).values(), *vars(rb._writer).values()):
        if hasattr(value, "get_lock"):
            if not value.get_lock().acquire(timeout=_LONGEST_BRIEF_HOLD_SECONDS):
                raise _dead_holder_error("A process")
            value.get_lock().release()
