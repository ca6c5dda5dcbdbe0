"""A directory, and the files in it by their relative names."""

import contextlib
import os
import stat
from collections.abc import Iterable
from pathlib import Path

import numpy as np

from rbstorage.system import disk, io, locks, mmap
from rbstorage.system.io import OpenFile, Piece

_ABSENT = (FileNotFoundError, NotADirectoryError)


class Directory:
    """Whatever directory is at `path` at each call. A live store uses `HeldDirectory` instead.

    Names have at most one folder before them, as in "rbstore/state".
    """

    _fd: int | None = None

    def __init__(self, path: Path) -> None:
        self.path = path

    def label(self, name: str) -> str:
        """The file as messages name it."""
        return str(self.path / name)

    def _at(self, name: str) -> str:
        """The file as system calls name it, together with `dir_fd=self._fd`."""
        return f"{self.path}/{name}"

    def _open(self, name: str, flags: int = os.O_RDONLY) -> OpenFile:
        return OpenFile(os.open, self._at(name), flags, 0o666, dir_fd=self._fd)

    def make_folder(self, folder: str) -> None:
        with contextlib.suppress(FileExistsError):
            os.mkdir(self._at(folder), dir_fd=self._fd)

    def _make_folder_for(self, name: str) -> None:
        self.make_folder(os.path.dirname(name))

    def probe(self) -> disk.Disk:
        return disk.probe_disk(self.path if self._fd is None else self._fd)

    def device(self) -> int:
        """Equal for two directories on one volume."""
        return os.stat(self.path if self._fd is None else self._fd).st_dev

    def status(self, name: str, *, follow_links: bool = True) -> os.stat_result | None:
        try:
            return os.stat(self._at(name), dir_fd=self._fd, follow_symlinks=follow_links)
        except _ABSENT:
            return None

    def exists(self, name: str) -> bool:
        return self.status(name) is not None

    def size(self, name: str) -> int | None:
        """None unless it is an ordinary file."""
        status = self.status(name)
        return status.st_size if status and stat.S_ISREG(status.st_mode) else None

    def _entries(self, folder: str) -> list[tuple[str, bool]]:
        """Each name, and whether it is a folder and not a link to one."""
        try:
            opened = self._open(folder, os.O_RDONLY | os.O_DIRECTORY)
        except _ABSENT:
            return []
        with opened as fd, os.scandir(fd) as entries:
            return [(entry.name, entry.is_dir(follow_symlinks=False)) for entry in entries]

    def names_in(self, folder: str) -> list[str]:
        return [f"{folder}/{name}" for name, _ in self._entries(folder)]

    def folders(self) -> list[str]:
        return [name for name, is_folder in self._entries("") if is_folder]

    def open_to_read(self, name: str) -> OpenFile:
        # A named pipe must not make us wait.
        return self._open(name, os.O_RDONLY | os.O_NONBLOCK)

    def open_to_write(self, name: str, *, create: bool = False) -> OpenFile:
        return self._open(name, os.O_RDWR | (os.O_CREAT if create else 0))

    def read(self, name: str, offset: int, size: int) -> bytes:
        with self._open(name) as fd:
            return io.read_at(fd, offset, size)

    def map(self, name: str, size: int, *, writable: bool) -> np.ndarray:
        with self._open(name, os.O_RDWR if writable else os.O_RDONLY) as fd:
            return mmap.map_range(fd, 0, size, writable=writable)

    def write(self, name: str, pieces: Iterable[Piece]) -> None:
        """Write into a file that exists."""
        with self._open(name, os.O_WRONLY) as fd:
            io.write_pieces(fd, pieces)

    def create(self, name: str, pieces: Iterable[Piece], sparse_bytes: int = 0) -> None:
        """Write a new file, leaving none if that fails."""
        # A file of this name may be a checkpoint's too, so it is never truncated.
        self.remove(name)
        try:
            self._make_folder_for(name)
            with self._open(name, os.O_WRONLY | os.O_CREAT) as fd:
                io.write_pieces(fd, pieces)
                if sparse_bytes:
                    # XFS allocates ahead of appends, but not inside a file.
                    io.truncate(fd, sparse_bytes)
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
        with self._open(name, os.O_RDWR | os.O_CREAT) as fd:
            io.reserve(fd, size)

    def fill_holes(self, name: str, size: int) -> None:
        with self._open(name, os.O_RDWR) as fd:
            io.fill_holes(fd, size)

    def truncate(self, name: str, size: int) -> None:
        with self._open(name, os.O_WRONLY) as fd:
            io.truncate(fd, size)

    def sync(self, name: str) -> None:
        with self._open(name) as fd:
            io.sync(fd)

    def sync_all(self, names: Iterable[str]) -> None:
        """Those that are missing are skipped."""
        for name in names:
            with contextlib.suppress(FileNotFoundError):
                self.sync(name)

    def is_locked(self, name: str) -> bool | None:
        """Whether any open file of that name has an `flock`; None if that cannot be told."""
        # NFS gives an exclusive lock only to a writer.
        with contextlib.suppress(OSError), self._open(name, os.O_RDWR) as fd:
            is_free = locks.try_flock(fd)
            return None if is_free is None else not is_free
        return None

    def start_writeback(self, name: str) -> None:
        with self._open(name) as fd:
            io.start_writeback(fd)

    def link(self, name: str, source: "Directory") -> bool:
        """Hard-link the file of that name in `source`; False if the file systems refuse."""
        self._make_folder_for(name)
        self.remove(name)
        try:
            # A checkpoint's file may be a symbolic link, and it is the target that is wanted.
            found = os.path.realpath(source._at(name)) if source._fd is None else source._at(name)
            os.link(found, self._at(name), src_dir_fd=source._fd, dst_dir_fd=self._fd)
        except OSError:
            return False
        return True

    def move(self, name: str, new_name: str) -> None:
        os.rename(self._at(name), self._at(new_name), src_dir_fd=self._fd, dst_dir_fd=self._fd)

    def remove(self, name: str) -> None:
        with contextlib.suppress(FileNotFoundError):
            os.unlink(self._at(name), dir_fd=self._fd)

    def remove_and_free(self, name: str) -> None:
        """Unlink a file and free its blocks even though an idle process still maps it.

        That empties the file for every name that it has, so the caller must know of no other.
        """
        try:
            opened = self._open(name, os.O_WRONLY | os.O_NOFOLLOW)
        except OSError:
            self.remove(name)
            return
        with opened as fd:
            self.remove(name)
            if not os.fstat(fd).st_nlink:
                io.truncate(fd, 0)

    def remove_if_empty(self, folder: str) -> None:
        with contextlib.suppress(OSError):
            os.rmdir(self._at(folder), dir_fd=self._fd)
