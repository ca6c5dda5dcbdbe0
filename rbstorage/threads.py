"""Work in the background. The threads are daemons, so none keeps a program from ending."""

import contextlib
import threading
from collections.abc import Callable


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
