"""A directory that a run holds for days, while others may move, remove or reuse its path.

It guarantees that the run never touches another run's files. Names are looked up from a descriptor
of the directory, so moving it, or repointing a link to it, changes nothing. Someone may also empty
it and start another run there. That removes our lock file, so every use of a name first checks that
the lock file which we hold open is still the one in the directory. Files that are already open or
mapped stay ours whatever happens.
"""

import contextlib
import errno
import os
import tempfile
from pathlib import Path

from rbstorage.system import disk
from rbstorage.system.directory import Directory
from rbstorage.system.io import OpenFile


class DirectoryLostError(FileNotFoundError):
    """The directory was removed or emptied. To most callers it simply looks empty."""


def make_temporary(parent: Path, prefix: str) -> Path:
    os.makedirs(parent, exist_ok=True)
    return Path(tempfile.mkdtemp(prefix=prefix, dir=parent))


def remove_if_empty(path: Path) -> None:
    with contextlib.suppress(OSError):
        os.rmdir(path)


class _OpenDirectory(Directory):
    def __init__(self, path: Path, handle: OpenFile) -> None:
        super().__init__(path)
        self._handle, self._fd = handle, handle.fd

    def _at(self, name: str) -> str:
        return name or "."


class HeldDirectory(Directory):
    """`path` is where it was found, and serves only messages and `reopen`."""

    def __init__(self, path: Path, handle: OpenFile, lock_name: str, lock: OpenFile) -> None:
        super().__init__(path)
        self.handle, self.lock, self._lock_name = handle, lock, lock_name
        self._fd = handle.fd
        self._kept: dict[str, OpenFile] = {}

    @classmethod
    def open(cls, path: Path, lock_name: str, *, create: bool) -> "HeldDirectory":
        """With `create`, make the directory and its lock file if they are missing."""
        if create:
            os.makedirs((path / lock_name).parent, exist_ok=True)
        handle = OpenFile(os.open, path, os.O_RDONLY | os.O_DIRECTORY)
        flags = os.O_RDWR | os.O_APPEND | (os.O_CREAT if create else os.O_NOFOLLOW | os.O_NONBLOCK)
        lock = OpenFile(os.open, lock_name, flags, 0o666, dir_fd=handle.fd)
        return cls(path, handle, lock_name, lock)

    def switch_to(self, other: "HeldDirectory") -> None:
        """Become `other`, under the same descriptors."""
        for source, target in ((other.handle, self.handle), (other.lock, self.lock)):
            os.dup2(source.fd, target.fd, inheritable=False)
        other.close()

    def close(self) -> None:
        self.close_kept_files()
        self.lock.close()
        self.handle.close()

    def duplicate(self) -> Directory:
        """The same directory, for another thread, which may still use it after `close`."""
        return _OpenDirectory(self.path, OpenFile(os.dup, self.handle.fd))

    def lock_identity(self) -> tuple[int, int]:
        status = os.fstat(self.lock.fd)
        return status.st_dev, status.st_ino

    def is_lost(self) -> bool:
        if not self.lock.is_open:
            return True
        try:
            found = os.stat(self._lock_name, dir_fd=self._fd)
            return (found.st_dev, found.st_ino) != self.lock_identity()
        except OSError as error:
            # NFS says ESTALE of what another machine has removed.
            if error.errno not in (errno.ENOENT, errno.ENOTDIR, errno.ESTALE):
                raise
            return True

    def _at(self, name: str) -> str:
        if self.is_lost():
            raise DirectoryLostError(errno.ENOENT, "The directory was removed", self.label(name))
        return name or "."

    def file_system(self) -> disk.FileSystem:
        return disk.file_system(self._present_path())

    def _present_path(self) -> Path:
        link = f"/proc/self/fd/{self._fd}"
        return Path(os.path.realpath(link) if os.path.exists(link) else self.path)

    def is_inside(self, path: Path, folder: str) -> bool:
        """Whether our `folder` now lies at or under `path`, which has no symbolic links."""
        return not self.is_lost() and (self._present_path().resolve() / folder).is_relative_to(path)

    def kept_open(self, name: str) -> int:
        """A descriptor for a file that is written often, and never removed while it is in use."""
        if name not in self._kept:
            self._kept[name] = self.open_to_write(name, create=True)
        return self._kept[name].fd

    def kept_fd(self, name: str) -> int:
        """Return the descriptor that `kept_open` has given, or -1 if it has given none."""
        return self._kept[name].fd if name in self._kept else -1

    def close_kept_files(self) -> None:
        while self._kept:
            self._kept.popitem()[1].close()

    def remove_lock(self, *, and_directory: bool) -> None:
        """The last step of removing a store. Folders go only if they are empty."""
        if self.is_lost():
            return
        self.close_kept_files()
        self.remove(self._lock_name)
        self.lock.close()  # NFS keeps a deleted file that is still open, under another name.
        with contextlib.suppress(OSError):
            os.rmdir(os.path.dirname(self._lock_name), dir_fd=self._fd)
            if and_directory and os.path.samestat(os.fstat(self.handle.fd), os.stat(self.path)):
                os.rmdir(self.path)
