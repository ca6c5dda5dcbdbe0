"""Where a store lives: making its directory, and locking it against other runs."""

import gc
import time
from pathlib import Path

from rbstorage.errors import StorageFullError
from rbstorage.format import files
from rbstorage.format.paths import LOCK_FILE, PRIVATE_DIR
from rbstorage.options import Options
from rbstorage.system import io, locks, paths
from rbstorage.system.directory import Directory
from rbstorage.system.disk import temporary_root
from rbstorage.system.io import OpenFile
from rbstorage.system.ranks import current_rank

TEMPORARY_PREFIX = "rbstorage-"

_PATIENCE_SECONDS = (0, 0.02, 0.1)


class Location:
    """Children share the open lock file, so the lock lasts while any process of the run does.

    `runs` storages share the machine with this one. `is_new` if this run made the directory.
    """

    def __init__(self, directory: Directory, lock: OpenFile, runs: int, is_new: bool) -> None:
        self.directory, self.lock, self.runs, self._is_new = directory, lock, runs, is_new

    @classmethod
    def open(cls, options: Options) -> "Location":
        rank, root = current_rank(), options.scratch_dir
        made: Directory | None = None
        try:
            if root is None:
                directory = made = Directory.make_temporary(temporary_root(), TEMPORARY_PREFIX)
            else:
                root = rank.directory_in(root) if rank else root
                directory = Directory(root)
                made = None if paths.exists(root) else directory
            lock = directory.open_lock(LOCK_FILE, create=True)
        except OSError as error:
            if made is not None:
                made.remove_if_empty(PRIVATE_DIR)
                made.remove_if_empty()
            kind = StorageFullError if io.is_no_space(error) else type(error)
            reason = "it is a file" if isinstance(error, FileExistsError) else error.strerror
            raise kind(
                f"scratch_dir {root or temporary_root()} cannot be created or written: {reason}. "
                "Choose another scratch_dir."
            ) from None
        location = cls(directory, lock, rank.on_node if rank else 1, made is not None)
        if options.scratch_dir is None:
            location.acquire()  # Or `rbstorage clean` would take it for a dead run's.
        return location

    @classmethod
    def inherit(cls, root: Path, lock_fd: int, runs: int) -> "Location":
        return cls(Directory(root), OpenFile(lock_fd), runs, is_new=False)

    def reopened(self) -> "Location":
        lock = self.directory.open_lock(LOCK_FILE, create=True)
        return Location(self.directory, lock, self.runs, self._is_new)

    def try_acquire(self) -> bool:
        if not locks.try_flock(self.lock.fd):
            return False
        if self.directory.is_still(LOCK_FILE, self.lock):
            return True
        # Another storage has cleaned the directory up since this one was made.
        self.directory.reopen_lock(LOCK_FILE, self.lock)
        return locks.try_flock(self.lock.fd)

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
            "or choose another scratch_dir."
        )

    def release(self) -> None:
        locks.release_flock(self.lock.fd)

    def remove_store(self) -> None:
        """Remove our files. The caller has acquired the directory."""
        files.remove_store(self.directory)
        self.lock.close()  # NFS keeps a deleted file that is still open, under another name.
        self.directory.remove_if_empty(PRIVATE_DIR)
        if self._is_new:
            self.directory.remove_if_empty()
