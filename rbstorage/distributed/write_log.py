"""The latest writes to a shard, so that one which is sent again after a kill lands only once.

A writer that gets no answer cannot know whether its rows landed. So each write has a *token*, which
is logged before the write, with the store's count of written rows. After a restart, a logged write
has landed exactly if that count has moved on.

The file starts with the name of the run, which tells this run's store from an earlier one's.
"""

import contextlib
import struct
from collections.abc import Iterator
from pathlib import Path

from rbstorage.format.paths import WRITE_LOG_FILE
from rbstorage.snapshot import Folder
from rbstorage.system.directory import Directory

_RUN_BYTES = 16
_ENTRY = struct.Struct("<16sq")
# A writer has one write under way at a time, so this is about the most writers to a shard.
_SLOTS = 1024
_BLANK = (bytes(16), 0)


class WriteLog:
    def __init__(self, root: Path, run: bytes) -> None:
        self._directory, self._run = Directory(root), run
        self._slots, self._next = [_BLANK] * _SLOTS, 0
        self.is_started = False

    def _read(self, offset: int, size: int) -> bytes:
        return Folder(self._directory).read(WRITE_LOG_FILE, offset, size)

    @property
    def is_of_this_run(self) -> bool:
        return self._read(0, _RUN_BYTES) == self._run

    def start(self, rows_written: int) -> None:
        """Call it once this run has the store. It forgets the writes that did not land."""
        stored = self._read(_RUN_BYTES, _SLOTS * _ENTRY.size) if self.is_of_this_run else b""
        entries = _ENTRY.iter_unpack(stored) if len(stored) == _SLOTS * _ENTRY.size else ()
        landed = sorted((e for e in entries if e[1] < rows_written), key=lambda entry: entry[1])
        self._slots, self._next = [_BLANK] * (_SLOTS - len(landed)) + landed, 0
        pieces = [(0, [self._run, *(_ENTRY.pack(*entry) for entry in self._slots)])]
        # In place if it can be, since a kill must not leave the store without the run's name.
        (self._directory.write if stored else self._directory.create)(WRITE_LOG_FILE, pieces)
        self._directory.sync_all([WRITE_LOG_FILE, ""])
        self.is_started = True

    def rows_before(self, token: bytes) -> int | None:
        """The count of written rows before that write; None unless it has landed."""
        return next((rows for known, rows in self._slots if known == token), None)

    @contextlib.contextmanager
    def recording(self, token: bytes, rows_written: int) -> Iterator[None]:
        slot, entry = self._next, (token, rows_written)
        # On a full disk the write goes on, into RAM, and a kill may then repeat it.
        with contextlib.suppress(OSError):
            offset = _RUN_BYTES + slot * _ENTRY.size
            self._directory.write(WRITE_LOG_FILE, [(offset, [_ENTRY.pack(*entry)])])
        yield
        self._slots[slot], self._next = entry, (slot + 1) % _SLOTS

    def remove(self) -> None:
        if self.is_started:
            self._directory.remove(WRITE_LOG_FILE)
