"""Stopping a run whose store another run has taken over.

A newcomer on another machine takes a store only after a long silence in the holder's heartbeat. A
holder that was merely suspended must then stop. So before a process uses the store, it makes sure
that the run has sent a heartbeat within the last few seconds, and still held the store after it.
"""

import contextlib
import time

import xxhash

from rbstorage.format import owners
from rbstorage.store.catalog import Catalog
from rbstorage.store.control import LeasePart
from rbstorage.system import io
from rbstorage.system.held_directory import HeldDirectory


class TakenOverError(RuntimeError):
    """The files now belong to another run."""


class Lease:
    """Callers hold the lock."""

    def __init__(self, own: LeasePart, directory: HeldDirectory, catalog: Catalog) -> None:
        self._own, self._directory, self._catalog = own, directory, catalog

    def begin(self) -> None:
        """The lock file names this run, or on a full disk still the one before it."""
        self._own.holder, self._own.confirmed_at = self._holder(), time.time()

    def _holder(self) -> int:
        return xxhash.xxh3_64_intdigest(ascii(owners.holder(self._directory.lock.fd)).encode())

    def check(self) -> None:
        """Raise TakenOverError if the store is no longer ours. It rarely needs a system call."""
        # Not the monotonic clock, which may stand still while the machine is suspended.
        if not 0 <= time.time() - self._own.confirmed_at < owners.HEARTBEAT_SECONDS:
            self.confirm()

    def check_before_change(self) -> None:
        """Also notices at once if someone has changed or removed the lock file."""
        with contextlib.suppress(OSError):
            if io.size_and_links(self._directory.lock.fd) == (self._own.lock_bytes, 1):
                return
        self.confirm()

    def confirm(self) -> None:
        own, fd, now = self._own, self._directory.lock.fd, time.time()
        if not own.is_taken_over:
            with contextlib.suppress(OSError):
                io.touch(fd)
            with contextlib.suppress(OSError):
                # If the directory was emptied, the files that we hold open are still ours alone.
                own.is_taken_over = self._directory.is_lost() and self._catalog.is_state_foreign()
                size = io.size_of(fd)
                own.is_taken_over |= self._holder() != own.holder
                own.lock_bytes = size
        own.confirmed_at = 0 if own.is_taken_over else now
        if own.is_taken_over:
            raise TakenOverError(
                f"Another run has taken over {self._directory.path}, because this one seemed to "
                "have ended. Nothing was written, and this storage can no longer be used. End "
                "this run, or give it another scratch_dir."
            )
