"""The mapped files of a finished store, which keep their bytes whatever happens to its directory.

A mapping outlasts the removal of its file, and a sealed shard is never rewritten. That leaves the
columns, which `resume` would go on to overwrite. So the first column has a shared `flock` for as
long as any is mapped, and `resume` then replaces them all by copies.

A child that is spawned later cannot find removed files by their names. So the files are also kept
open, and the child opens them through this process. So it is with the copy of a live run, which is
one file that never had a name.
"""

import contextlib
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from rbstorage.errors import CorruptStoreError
from rbstorage.format.manifest import Column
from rbstorage.format.shards.record import ShardRecord
from rbstorage.snapshot import ChangedError, check_still_finished
from rbstorage.system import io, locks, mmap, process
from rbstorage.system.directory import Directory
from rbstorage.system.io import OpenFile

Items = Sequence[Column | ShardRecord]

_COPY = "copy"


class MappedFiles:
    """`mapped` has the bytes of each file, by its name. Writes to a column stay in this process."""

    def __init__(
        self, root: Path, state: bytes, items: Items, parent: process.OpenFiles | None = None
    ) -> None:
        """`items` start with the columns. Raises ChangedError unless `state` is still current."""
        self._directory = Directory(root)
        # It comes first, so that it is also closed first when this object is collected.
        self._token = process.new_token()
        self.mapped: dict[str, np.ndarray] = {}
        self._kept: dict[str, OpenFile] = {}
        self._locked: OpenFile | None = None
        # The rest of the program needs descriptors too.
        self._keeps_open = 2 * len(items) < process.spare_descriptors()
        if parent is None or not self._map_from(parent, items):
            self.mapped = {}
            try:
                for item in items:
                    self._map(item, self._open(item.name))
            finally:
                check_still_finished(root, state)

    def _open(self, name: str) -> OpenFile:
        try:
            return self._directory.open_to_read(name)
        except FileNotFoundError:
            raise CorruptStoreError(f"{self._directory.label(name)} is missing.") from None

    def _map_from(self, parent: process.OpenFiles, items: Items) -> bool:
        """False if the parent has not kept the files, or has closed them since."""
        with contextlib.suppress(OSError, KeyError, CorruptStoreError, ChangedError):
            for item in items if parent.are_still_open() else ():
                self._map(item, parent.reopen(item.name))
            return parent.are_still_open()
        return False

    def _map(self, item: Column | ShardRecord, file: OpenFile) -> None:
        label = self._directory.label(item.name)
        # Reading past the end of a mapped file would be SIGBUS.
        if (size := io.size_of(file.fd)) < item.size:
            raise CorruptStoreError(
                f"{label} is damaged: it has {size:,} bytes, not {item.size:,}."
            )
        if isinstance(item, Column):
            if not self.mapped:
                if locks.try_flock(file.fd, shared=True) is False:
                    raise ChangedError(f"{label} is being taken up by another run.")
                self._locked = file
            self.mapped[item.name] = mmap.map_private(file.fd, item.size, keeps_alive=self._locked)
        else:
            self.mapped[item.name] = mmap.map_range(file.fd, 0, item.size, writable=False)
            mmap.expect_random_reads(self.mapped[item.name])
        if self._keeps_open:
            self._kept[item.name] = file

    def for_child(self) -> process.OpenFiles:
        return process.OpenFiles.of(self._kept, self._token)


class MappedCopy:
    """As `MappedFiles`, for the copy of a live run. `offsets` says where each file lies in it."""

    def __init__(
        self,
        root: Path,
        offsets: Mapping[str, int],
        items: Items,
        source: OpenFile | process.OpenFiles,
    ) -> None:
        """`source` is the copy, or the files of a process that has it."""
        self._token = process.new_token()
        self._file = source if isinstance(source, OpenFile) else _copy_of(source, root)
        whole = mmap.map_private(self._file.fd, io.size_of(self._file.fd), keeps_alive=None)
        mmap.expect_random_reads(whole)
        self.mapped = {item.name: whole[offsets[item.name] :][: item.size] for item in items}

    def for_child(self) -> process.OpenFiles:
        return process.OpenFiles.of({_COPY: self._file}, self._token)


def _copy_of(parent: process.OpenFiles, root: Path) -> OpenFile:
    with contextlib.suppress(OSError):
        if parent.are_still_open():
            file = parent.reopen(_COPY)
            if parent.are_still_open():
                return file
    raise RuntimeError(
        f"These rows were copied from the live run in {root} by a process that has closed them, or "
        "is on another machine. Keep them with the command `rbstorage convert`, and open that."
    )
