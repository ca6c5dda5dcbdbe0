"""Work in the background. The threads are daemons, so none keeps a program from ending."""

import collections
import contextlib
import queue
import threading
from collections.abc import Callable
from concurrent.futures import CancelledError, Future
from typing import Any


class Job:
    """One call of `action`, which must be safe to repeat: a forked child has to make it again."""

    def __init__(self, action: Callable[[], None]) -> None:
        self._action, self._has_succeeded = action, False
        self._error: OSError | None = None
        self._thread: threading.Thread | None = None

    def start(self) -> None:
        """Make the call in a thread, if one can be had. Otherwise `finish` makes it."""
        if self._thread is None:
            self._thread = threading.Thread(target=self._run, name="rbstorage-job", daemon=True)
            with contextlib.suppress(RuntimeError):
                self._thread.start()

    def _run(self) -> None:
        try:
            self._action()
            self._has_succeeded = True
        except OSError as error:
            self._error = error

    @property
    def is_running(self) -> bool:
        return self._thread is not None and self._thread.is_alive()

    def finish(self) -> None:
        """Return once the call has been made, or raise its error."""
        if self._thread is not None and self.is_running:
            self._thread.join()
        if self._error is not None:
            raise self._error
        if not self._has_succeeded:
            self._action()


class Periodic:
    """Calls `action` every so many seconds, until it is stopped."""

    def __init__(self, name: str, seconds: float, action: Callable[[], None]) -> None:
        self._stopped = threading.Event()
        arguments = (min(seconds, threading.TIMEOUT_MAX), action)
        self._thread = threading.Thread(target=self._run, args=arguments, name=name, daemon=True)
        self._thread.start()

    def _run(self, seconds: float, action: Callable[[], None]) -> None:
        while not self._stopped.wait(seconds):
            action()

    @property
    def is_this_thread(self) -> bool:
        return threading.current_thread() is self._thread

    def stop(self) -> None:
        """A call that is under way goes on to its end."""
        self._stopped.set()


class Prefetcher:
    """Makes calls ahead of their use, in order. An executor's thread would hold up an exit."""

    def __init__(self, depth: int) -> None:
        self._depth, self._lock = depth, threading.Lock()
        self._futures: collections.deque[Future[Any]] = collections.deque()
        self._calls: queue.SimpleQueue[tuple[Future[Any], Callable[[], Any]] | None]
        self._calls = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._run, name="rbstorage-prefetch", daemon=True)
        self._is_stopped, self._calling = False, threading.Lock()
        if depth:
            self._thread.start()

    def _run(self) -> None:
        for future, call in iter(self._calls.get, None):
            with self._calling:
                if future.set_running_or_notify_cancel():
                    try:
                        future.set_result(call())
                    except BaseException as error:
                        future.set_exception(error)

    @property
    def is_this_thread(self) -> bool:
        return threading.current_thread() is self._thread

    def next(self, make_call: Callable[[], Callable[[], Any]]) -> Any:
        """The oldest call's result. `make_call` runs in this thread, to replace that call."""
        if self._depth and not self._is_stopped:
            try:
                return self._take_oldest(make_call).result()
            except CancelledError:
                pass
            except Exception:
                self._cancel_all()  # The later calls fail too, perhaps for a reason that will pass.
                raise
        return make_call()()

    def _take_oldest(self, make_call: Callable[[], Callable[[], Any]]) -> Future[Any]:
        with self._lock:
            while len(self._futures) <= self._depth:
                # In this order, an interruption leaves no future that nothing will answer.
                self._calls.put((future := Future[Any](), make_call()))
                self._futures.append(future)
            oldest = self._futures.popleft()
        if self._is_stopped:  # The thread may have ended before the call was queued.
            oldest.cancel()
        return oldest

    def _cancel_all(self) -> None:
        with self._lock:
            while self._futures:
                self._futures.pop().cancel()

    def drop(self) -> None:
        """Forget the calls that were made ahead. Returns once none is under way."""
        self._cancel_all()
        with self._calling:
            pass

    def stop(self) -> None:
        """A call that is under way goes on to its end. Later ones run in their caller's thread."""
        self._is_stopped = True
        for future in self._futures.copy():
            future.cancel()
        self._calls.put(None)
