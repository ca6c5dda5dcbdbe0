"""A directory, and the files in it by their relative names."""

import contextlib
import os
import stat
import tempfile
from collections.abc import Iterable
from pathlib import Path

import numpy as np

from rbstorage.system import disk, io, locks, mmap
from rbstorage.system.io import OpenFile, Piece

_ABSENT = (FileNotFoundError, NotADirectoryError)


class _Opened:
    """A file for the length of a `with` block. Closing it makes NFS report its errors."""

    def __init__(self, fd: int) -> None:
        self._fd = fd

    def __enter__(self) -> int:
        return self._fd

    def __exit__(self, *error: object) -> None:
        os.close(self._fd)


class Directory:
    """Names have at most one folder before them, as in "rbstore/state"."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._prefix = f"{path}/"

    @classmethod
    def make_temporary(cls, parent: Path, prefix: str) -> "Directory":
        os.makedirs(parent, exist_ok=True)
        return cls(Path(tempfile.mkdtemp(prefix=prefix, dir=parent)))

    def label(self, name: str) -> str:
        """The file as messages name it."""
        return str(self.path / name)

    def _open(self, name: str, flags: int) -> int:
        return os.open(self._prefix + name, flags, 0o666)

    def _opened(self, name: str, flags: int = os.O_RDONLY) -> _Opened:
        return _Opened(self._open(name, flags))

    def _make_folder_for(self, name: str) -> None:
        with contextlib.suppress(FileExistsError):
            os.mkdir(self._prefix + os.path.dirname(name))

    def probe(self) -> disk.Disk:
        return disk.probe_disk(self.path)

    def file_system(self) -> disk.FileSystem:
        return disk.file_system(self.path)

    def device(self) -> int:
        """Equal for two directories on one volume."""
        return os.stat(self.path).st_dev

    def status(self, name: str, *, follow_links: bool = True) -> os.stat_result | None:
        try:
            return os.stat(self._prefix + name, follow_symlinks=follow_links)
        except _ABSENT:
            return None

    def exists(self, name: str) -> bool:
        return self.status(name) is not None

    def size(self, name: str) -> int | None:
        """None unless it is an ordinary file."""
        status = self.status(name)
        return status.st_size if status and stat.S_ISREG(status.st_mode) else None

    def _entries(self, folder: str) -> list[os.DirEntry[str]]:
        try:
            return list(os.scandir(self._prefix + folder))
        except _ABSENT:
            return []

    def names_in(self, folder: str) -> list[str]:
        return [f"{folder}/{entry.name}" for entry in self._entries(folder)]

    def folders(self) -> list[str]:
        """Without links to folders."""
        return [entry.name for entry in self._entries("") if entry.is_dir(follow_symlinks=False)]

    def open_to_read(self, name: str) -> OpenFile:
        return OpenFile(self._open(name, os.O_RDONLY))

    def read(self, name: str, offset: int, size: int) -> bytes:
        with self._opened(name) as fd:
            return io.read_at(fd, offset, size)

    def map(self, name: str, size: int, *, writable: bool) -> np.ndarray:
        with self._opened(name, os.O_RDWR if writable else os.O_RDONLY) as fd:
            return mmap.map_range(fd, 0, size, writable=writable)

    def write(self, name: str, pieces: Iterable[Piece], *, must_exist: bool = False) -> None:
        """Write in place."""
        fd = self._open(name, os.O_WRONLY if must_exist else os.O_WRONLY | os.O_CREAT)
        try:
            for offset, buffers in pieces:
                io.write_at(fd, offset, buffers)
        finally:
            os.close(fd)

    def create(self, name: str, pieces: Iterable[Piece], sparse_bytes: int = 0) -> None:
        """Write a new file, leaving none if that fails."""
        # A file of this name may be a checkpoint's too, so it is never truncated.
        self.remove(name)
        try:
            self._make_folder_for(name)
            self.write(name, pieces)
            if sparse_bytes:
                # XFS allocates ahead of appends, but not inside a file.
                self.truncate(name, sparse_bytes)
        except BaseException:
            self.remove(name)
            raise

    def create_allocated(self, name: str, size: int) -> None:
        """Make a new file of zeros whose blocks are taken."""
        self._make_folder_for(name)
        self.remove(name)
        self.reserve(name, size)

    def reserve(self, name: str, size: int) -> None:
        """Make the file `size` bytes long with every block allocated, or leave it as it was."""
        with self._opened(name, os.O_RDWR | os.O_CREAT) as fd:
            io.reserve(fd, size)

    def fill_holes(self, name: str, size: int) -> None:
        with self._opened(name, os.O_RDWR) as fd:
            io.fill_holes(fd, size)

    def truncate(self, name: str, size: int) -> None:
        os.truncate(self._prefix + name, size)

    def sync(self, name: str) -> None:
        with self._opened(name) as fd:
            io.sync(fd)

    def start_writeback(self, name: str) -> None:
        with self._opened(name) as fd:
            io.start_writeback(fd)

    def link(self, name: str, source: "Directory") -> bool:
        """Hard-link the file of that name in `source`; False if the file systems refuse."""
        self._make_folder_for(name)
        self.remove(name)
        try:
            os.link(os.path.realpath(source._prefix + name), self._prefix + name)
        except OSError:
            return False
        return True

    def remove(self, name: str) -> None:
        io.remove(self._prefix + name)

    def remove_and_free(self, name: str) -> None:
        """Unlink a file and free its blocks even though an idle process still maps it."""
        try:
            opened = self._opened(name, os.O_WRONLY | os.O_NOFOLLOW)
        except OSError:
            self.remove(name)
            return
        with opened as fd:
            os.unlink(self._prefix + name)
            if os.fstat(fd).st_nlink == 0:
                io.truncate(fd, 0)

    def remove_if_empty(self, folder: str = "") -> None:
        """With no `folder`, the directory itself."""
        with contextlib.suppress(OSError):
            os.rmdir(self._prefix + folder)

    def open_lock(self, name: str, *, create: bool) -> OpenFile:
        if not create:
            return OpenFile(self._open(name, os.O_RDWR | os.O_NOFOLLOW | os.O_NONBLOCK))
        os.makedirs(self._prefix + os.path.dirname(name), exist_ok=True)
        return OpenFile(self._open(name, os.O_RDWR | os.O_CREAT))

    def reopen_lock(self, name: str, lock: OpenFile) -> None:
        """Point `lock`'s own descriptor at the file that has the name now."""
        fresh = self.open_lock(name, create=True)
        os.dup2(fresh.fd, lock.fd, inheritable=False)
        fresh.close()

    def is_still(self, name: str, file: OpenFile) -> bool:
        """Whether `name` leads to `file`, and has not been removed or replaced."""
        status = self.status(name)
        return status is not None and os.path.samestat(os.fstat(file.fd), status)

    def is_locked(self, name: str) -> bool:
        try:
            opened = self._opened(name, os.O_RDONLY | os.O_NONBLOCK)
        except _ABSENT:
            return False
        with opened as fd:
            return not locks.try_flock(fd, shared=True)
