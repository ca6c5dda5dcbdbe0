"""Where a store lives: making its directory, and locking it against other runs.

The lock is an `flock`, backed by a record of the owner for file systems where that does not work.
"""

import contextlib
import gc
import time
import uuid
from pathlib import Path
from typing import NamedTuple

from rbstorage.errors import StorageFullError
from rbstorage.format import files, owners
from rbstorage.format.paths import LOCK_FILE, PRIVATE_DIR
from rbstorage.options import Options
from rbstorage.system import held_directory, io, locks, paths
from rbstorage.system.disk import temporary_root
from rbstorage.system.held_directory import HeldDirectory
from rbstorage.system.io import OpenFile
from rbstorage.system.process import Identity
from rbstorage.system.ranks import current_rank

TEMPORARY_PREFIX = "rbstorage-"

_PATIENCE_SECONDS = (0, 0.02, 0.1)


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
                is_new = not paths.exists(root)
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
        handle, lock = map(OpenFile, descriptors)
        return cls(HeldDirectory(root, handle, LOCK_FILE, lock), run, is_new=False)

    def reopened(self, *, create: bool) -> "Location":
        """Whatever directory is at the path now."""
        directory = HeldDirectory.open(self.directory.path, LOCK_FILE, create=create)
        return Location(directory, self.run, is_new=self._is_new)

    def try_acquire(self) -> bool:
        if self.directory.is_lost():
            # Another storage has cleaned the directory up since this one was made.
            self.directory.switch_to(self.reopened(create=True).directory)
            self._is_recorded, self._was_remade = False, True
        fd = self.directory.lock.fd
        is_locked = locks.try_flock(fd)
        if is_locked is False:
            return False
        flock_works = is_locked is not None
        owner = owners.live_owner(fd, flock_works=flock_works)
        if owner is None and not flock_works:
            self.record_owner()
            owner = owners.live_owner(fd, flock_works=False)
        is_ours = flock_works if owner is None else owner.run == self.run.name
        if is_ours and not self.directory.is_lost():
            return True
        locks.release_flock(fd)
        self._is_recorded = False
        return False

    def acquire(self) -> None:
        for seconds in _PATIENCE_SECONDS:
            time.sleep(seconds)
            if self.try_acquire():
                return
            # A buffer and its storage refer to each other, so a dropped one may linger.
            gc.collect()
        raise RuntimeError(
            f"{self.directory.path} is held by a live storage, and not even existsok=True or "
            "rbstorage.resume takes it over. Close that storage or end its run, workers included, "
            f"or choose another scratch_dir.{self._owner_in_words()}"
        )

    def _owner_in_words(self) -> str:
        owner = owners.live_owner(self.directory.lock.fd, flock_works=False)
        if owner is None:
            return ""
        words = f" The run is process {owner.process.pid} on {owner.process.host}."
        if owner.process.is_alive() is None:
            words += (
                " It cannot be seen from here. If you are sure that it has ended, remove "
                f"{self.directory.label(LOCK_FILE)}."
            )
        return words

    def record_owner(self) -> None:
        """Name this process in the lock file, and the maker too, which may be waiting for it."""
        if self._is_recorded:
            return
        fd, run, this = self.directory.lock.fd, self.run, Identity.current()
        has_flock = bool(locks.try_flock(fd))
        owners.add_owner(fd, run.name, this, has_flock=has_flock)
        if this.pid != run.maker.pid:
            owners.add_owner(fd, run.name, run.maker, has_flock=has_flock and not self._was_remade)
        self._is_recorded = True

    def join(self) -> None:
        """For a process that starts to use a directory which another of its run has acquired."""
        fd = self.directory.lock.fd
        if self.directory.is_lost() or locks.try_flock(fd):
            return
        owner = owners.live_owner(fd, flock_works=False)
        if owner is not None and owner.run != self.run.name:
            raise RuntimeError(
                f"Another run has taken {self.directory.path} since this one's other processes "
                f"ended, so its rows are gone.{self._owner_in_words()}"
            )
        with contextlib.suppress(OSError):
            owners.add_owner(fd, self.run.name, Identity.current(), has_flock=False)

    def release(self, *, was_claimed: bool = False) -> None:
        """Let the next run in. `was_claimed` if any process of this run has taken the directory."""
        fd = self.directory.lock.fd
        # A run that only looked at an earlier run's store leaves the file as it was.
        if was_claimed or self._is_recorded:
            with contextlib.suppress(OSError):
                io.truncate(fd, 0)
        self._is_recorded = False
        locks.release_flock(fd)

    def remove_store(self) -> None:
        """Remove our files. The caller has acquired the directory."""
        self.directory.close_kept_files()
        files.remove_store(self.directory)
        self.directory.remove_lock(and_directory=self._is_new)
