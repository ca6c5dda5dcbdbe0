"""Where the files of a snapshot are read from: a directory, or memory."""

import contextlib
from collections.abc import Mapping, Sequence
from typing import Protocol

import numpy as np

from rbstorage.errors import CorruptStoreError, damage_error
from rbstorage.format.shards.codecs import CODECS
from rbstorage.format.shards.record import ShardRecord
from rbstorage.format.shards.shard import PIECE_BYTES
from rbstorage.system import io, locks, process
from rbstorage.system.directory import Directory
from rbstorage.system.io import Bytes, OpenFile

_MOST_BYTES_AT_ONCE = 2**27


class StoreFiles(Protocol):
    def label(self, name: str) -> str: ...

    def size(self, name: str) -> int | None:
        """None if there is no such file."""

    def read(self, name: str, offset: int, size: int) -> bytes:
        """Fewer bytes where the file ends, and none if it is missing."""

    def read_part(self, name: str, offset: int, size: int) -> bytes:
        """As `read`, for one of many reads of a file, which need not notice its replacement."""


class Folder:
    """Reads with pread, never through a mapping: a file that shrinks must not be a signal."""

    def __init__(self, directory: Directory) -> None:
        self.directory = directory
        # Only the latest file stays open, because a store may have thousands.
        self._latest: tuple[str, OpenFile] | None = None
        self._held: dict[str, OpenFile] = {}

    def hold(self, names: Sequence[str]) -> bool:
        """Keep these files open, so that a save to the directory does not change what is read.

        The first is a store's first column, whose shared `flock` makes `resume` work on copies.
        False, with nothing held, if descriptors are short or the lock cannot be had.
        """
        if not names or 2 * len(names) >= process.spare_descriptors():
            return False
        with contextlib.suppress(FileNotFoundError):
            held = {name: self.directory.open_to_read(name) for name in names}
            if locks.try_flock(held[names[0]].fd, shared=True):
                self._held = held
        return bool(self._held)

    def label(self, name: str) -> str:
        return self.directory.label(name)

    def size(self, name: str) -> int | None:
        held = self._held.get(name)
        return io.size_of(held.fd) if held else self.directory.size(name)

    def read(self, name: str, offset: int, size: int) -> bytes:
        size = min(size, (self.size(name) or 0) - offset)
        if held := self._held.get(name):
            return io.read_at(held.fd, offset, size)
        with contextlib.suppress(FileNotFoundError):
            return self.directory.read(name, offset, size) if size > 0 else b""
        return b""

    def read_part(self, name: str, offset: int, size: int) -> bytes:
        if name in self._held:
            return self.read(name, offset, size)
        if self._latest is None or self._latest[0] != name:
            self._latest = None
            with contextlib.suppress(FileNotFoundError):
                if self.size(name) is not None:
                    self._latest = (name, self.directory.open_to_read(name))
            if self._latest is None:
                return b""
        fd = self._latest[1].fd
        return io.read_at(fd, offset, min(size, io.size_of(fd) - offset))


class InMemory:
    """The files of a checkpoint, as a state dict or pickle holds them."""

    def __init__(self, contents: Mapping[str, Bytes]) -> None:
        self._contents = contents

    def label(self, name: str) -> str:
        return f"{name} (in a state dict or pickle)"

    def size(self, name: str) -> int | None:
        return len(self._contents[name]) if name in self._contents else None

    def read(self, name: str, offset: int, size: int) -> bytes:
        return bytes(self._contents.get(name, b"")[offset : offset + size])

    read_part = read


class FileView:
    """Slices like a memoryview of a file, and reads `ahead_bytes` at a time."""

    def __init__(self, source: StoreFiles, name: str, ahead_bytes: int = 0) -> None:
        self._source, self._name, self._ahead_bytes = source, name, ahead_bytes
        self._start, self._window = 0, memoryview(b"")

    def __getitem__(self, part: slice) -> memoryview:
        size = part.stop - part.start
        if not self._start <= part.start <= part.stop <= self._start + len(self._window):
            # A step back, to a plane's base, leaves the window where reading will go on.
            is_back = part.start < self._start
            wanted = size if is_back else max(size, self._ahead_bytes)
            data = self._source.read_part(self._name, part.start, wanted)
            if len(data) < size:
                raise damaged(self._source, self._name, "it is cut short")
            if is_back:
                return memoryview(data)
            self._start, self._window = part.start, memoryview(data)
        return self._window[part.start - self._start : part.stop - self._start]


def whole_file(source: StoreFiles, record: ShardRecord) -> Bytes:
    """For reading all of a shard. One that is in memory is decoded several times as fast."""
    if record.size > _MOST_BYTES_AT_ONCE or not CODECS[record.codec].has_bases:
        return FileView(source, record.name, PIECE_BYTES)
    return np.frombuffer(FileView(source, record.name)[0 : record.size], np.uint8)


def damaged(source: StoreFiles, name: str, reason: str) -> CorruptStoreError:
    verb = "is missing" if source.size(name) is None else f"is damaged: {reason}"
    return damage_error(f"{source.label(name)} {verb}.")
