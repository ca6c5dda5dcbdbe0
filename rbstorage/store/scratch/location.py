"""Where a store lives: making its directory, and locking it against other runs.

The lock is an `flock`, backed by a record of the holder and its heartbeat (`format/owners.py`), for
file systems where that does not work or holds on one machine only.
"""

import contextlib
import functools
import gc
import math
import os
import time
import uuid
from pathlib import Path
from typing import NamedTuple

from rbstorage.errors import StorageFullError, printable
from rbstorage.format import files, owners
from rbstorage.format.paths import LOCK_FILE, PRIVATE_DIR
from rbstorage.options import Options
from rbstorage.system import held_directory, io, locks
from rbstorage.system.disk import temporary_root
from rbstorage.system.held_directory import HeldDirectory
from rbstorage.system.io import OpenFile
from rbstorage.system.process import Identity
from rbstorage.system.ranks import current_rank
from rbstorage.terminal import progress_bar

TEMPORARY_PREFIX = "rbstorage-"

_PATIENCE_SECONDS = (0, 0.02, 0.1)
_LOOKS_PER_HEARTBEAT = 8


class Run(NamedTuple):
    """The same in all the processes of one storage."""

    name: str
    maker: Identity
    # The storages that share the machine, this one included.
    on_machine: int


class Location:
    """Children share the open lock file, so the lock lasts while any process of the run does."""

    def __init__(self, directory: HeldDirectory, run: Run, *, is_new: bool) -> None:
        self.directory, self.run, self._is_new = directory, run, is_new
        self._is_recorded = self._was_remade = False
        # The holder that was found to have ended.
        self._replaced = ""

    @classmethod
    def open(cls, options: Options) -> "Location":
        rank, root, is_new = current_rank(), options.scratch_dir, False
        try:
            if root is None:
                root, is_new = (
                    held_directory.make_temporary(temporary_root(), TEMPORARY_PREFIX),
                    True,
                )
            else:
                root = rank.directory_in(root) if rank else root
                is_new = not os.path.exists(root)
            directory = HeldDirectory.open(root, LOCK_FILE, create=True)
        except OSError as error:
            for path in (root / PRIVATE_DIR, root) if root and is_new else ():
                held_directory.remove_if_empty(path)
            kind = StorageFullError if io.is_no_space(error) else type(error)
            reason = "it is a file" if isinstance(error, FileExistsError) else error.strerror
            raise kind(
                f"scratch_dir {root or temporary_root()} cannot be created or written: {reason}. "
                "Choose another scratch_dir."
            ) from None
        run = Run(uuid.uuid4().hex, Identity.current(), rank.on_node if rank else 1)
        location = cls(directory, run, is_new=is_new)
        if options.scratch_dir is None:
            location.acquire()  # Or `rbstorage clean` would take it for a dead run's.
        return location

    @property
    def descriptors(self) -> tuple[int, int]:
        return self.directory.handle.fd, self.directory.lock.fd

    @classmethod
    def inherit(cls, root: Path, descriptors: list[int], run: Run) -> "Location":
        handle, lock = (OpenFile(int, fd) for fd in descriptors)
        return cls(HeldDirectory(root, handle, LOCK_FILE, lock), run, is_new=False)

    def reopened(self, *, create: bool) -> "Location":
        """Whatever directory is at the path now."""
        directory = HeldDirectory.open(self.directory.path, LOCK_FILE, create=create)
        return Location(directory, self.run, is_new=self._is_new)

    def try_acquire(self, *, listen: bool = False) -> bool:
        """With `listen`, wait to learn whether a holder that cannot be seen has a heartbeat."""
        if self.directory.is_lost():
            # Another storage has cleaned the directory up since this one was made.
            self.directory.switch_to(self.reopened(create=True).directory)
            self._is_recorded, self._was_remade = False, True
        fd = self.directory.lock.fd
        is_locked = locks.try_flock(fd)
        if is_locked is False:
            return False
        if self._is_free(listen, flock_works=bool(is_locked)) and not self.directory.is_lost():
            return True
        locks.release_flock(fd)
        self._is_recorded = False
        return False

    def _is_free(self, listen: bool, *, flock_works: bool) -> bool:
        """Where `flock` alone cannot keep others out, this run becomes the holder at once."""
        fd = self.directory.lock.fd
        self._replaced = owners.holder(fd)
        if self._replaced == self.run.name:
            return True
        owner = self._possible_owner(flock_works=flock_works)
        if owner is None and flock_works:
            return True
        may_be_alive = owners.may_be_alive(fd, owner)
        if owner and may_be_alive and (owner.is_seen or not listen or not self._is_silent(owner)):
            return False
        self._record_owner()
        if may_be_alive:
            time.sleep(owners.HEARTBEAT_SECONDS)  # If it has just woken up, it has noticed by then.
        return owners.holder(fd) == self.run.name

    def _possible_owner(self, *, flock_works: bool) -> owners.Owner | None:
        is_shared = self.directory.file_system().network
        fd = self.directory.lock.fd
        return owners.possible_owner(fd, flock_works=flock_works, is_shared=is_shared)

    def _is_silent(self, owner: owners.Owner) -> bool:
        def heartbeat() -> float:
            # Opening the file makes NFS ask the server.
            with contextlib.closing(self.directory.open_to_read(LOCK_FILE)) as file:
                return io.modified_at(file.fd)

        first, pause = heartbeat(), owners.HEARTBEAT_SECONDS / _LOOKS_PER_HEARTBEAT
        looks = math.ceil(owners.seconds_to_listen(self.directory.lock.fd) / pause)
        with progress_bar(
            f"Waiting for a sign of life from {printable(owner.process.host)}", looks
        ) as advance:
            for _ in range(looks):
                time.sleep(pause)
                if heartbeat() != first:
                    return False
                advance(1)
        return True

    def acquire(self) -> None:
        for seconds in _PATIENCE_SECONDS:
            time.sleep(seconds)
            if self.try_acquire(listen=seconds == _PATIENCE_SECONDS[-1]):
                return
            # A buffer and its storage refer to each other, so a dropped one may linger.
            gc.collect()
        raise self._held_error()

    def _held_error(self) -> RuntimeError:
        owner = self._possible_owner(flock_works=False)
        who = f" The run is process {owner.process.pid} on {owner.process.host}." if owner else ""
        return RuntimeError(
            f"{self.directory.path} is held by a live storage, and not even existsok=True or "
            "rbstorage.resume takes it over. Close that storage or end its run, workers included, "
            f"or choose another scratch_dir.{who}"
        )

    def take(self) -> None:
        """After `acquire`, and before the first change: become the holder, unless another has."""
        with contextlib.suppress(OSError):
            self._record_owner()
        if owners.holder(self.directory.lock.fd) not in (self.run.name, self._replaced):
            raise self._held_error()

    def _record_owner(self) -> None:
        """Name this process in the lock file, and the maker too, which may be waiting for it."""
        if self._is_recorded:
            return
        fd, run, this = self.directory.lock.fd, self.run, Identity.current()
        add = functools.partial(owners.add_owner, fd, run.name, replaces=self._replaced)
        has_flock = bool(locks.try_flock(fd))
        add(this, has_flock=has_flock)
        if this.pid != run.maker.pid:
            add(run.maker, has_flock=has_flock and not self._was_remade)
        self._is_recorded = True

    def join(self) -> None:
        """For a process that starts to use a directory which another of its run has acquired."""
        fd = self.directory.lock.fd
        if not self.directory.is_lost() and not locks.try_flock(fd):
            with contextlib.suppress(OSError):
                this = Identity.current()
                owners.add_owner(fd, self.run.name, this, replaces="", has_flock=False)

    def send_heartbeat(self) -> None:
        """Any thread may call it, without the store's lock."""
        lock = self.directory.lock
        with contextlib.suppress(OSError):
            if lock.is_open and owners.holder(lock.fd) == self.run.name:
                io.touch(lock.fd)

    def release(self) -> None:
        """Let the next run in."""
        fd = self.directory.lock.fd
        # A run that only looked at an earlier run's store leaves the file as it was.
        with contextlib.suppress(OSError):
            if owners.holder(fd) == self.run.name:
                io.truncate(fd, 0)
        self._is_recorded = False
        locks.release_flock(fd)

    def remove_store(self) -> None:
        """Remove our files. The caller has acquired the directory."""
        self.directory.close_kept_files()
        files.remove_store(self.directory)
        self.directory.remove_lock(and_directory=self._is_new)
