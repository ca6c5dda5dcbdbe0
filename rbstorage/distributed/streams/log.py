"""The last write of each stream to a shard, so that one which is sent again lands only once.

A writer that gets no answer cannot know whether its rows landed, and sends them again. A stream has
one write under way at a time, so only its last can come again. That one is remembered for as long
as the shard holds any of its rows.

The file starts with the name of the run, which tells this run's store from an earlier one's. Slot 0
follows, where each write is logged before it is made. After a restart, that write has landed
exactly if the store's count of written rows has moved on. The other slots each belong to a stream.
"""

import collections
import contextlib
import struct
from collections.abc import Iterator
from typing import NamedTuple

from rbstorage.distributed.streams.stream import Token
from rbstorage.format.paths import WRITE_LOG_FILE
from rbstorage.snapshot import Folder
from rbstorage.store import Store
from rbstorage.system.directory import Directory

_RUN_BYTES = 16
_ENTRY = struct.Struct("<16sqqq?")
# These are made at the start, so that they are there when the disk is full.
_FIRST_SLOTS = 512


class LoggedWrite(NamedTuple):
    token: Token
    # The store's count of written rows.
    rows_before: int
    rows_after: int
    # Whether the stream can go on from the stored ids, with no memory of which ones were replaced.
    has_own_ids: bool

    def packed(self) -> bytes:
        return _ENTRY.pack(*self.token, self.rows_before, self.rows_after, self.has_own_ids)


class WriteLog:
    def __init__(self, store: Store, run: bytes) -> None:
        self._store, self._directory, self._run = store, Directory(store.root), run
        # Each stream's slot and last write. The stream that wrote last comes last.
        self._landed = collections.OrderedDict[bytes, tuple[int, LoggedWrite]]()
        self.is_started = False

    def _read(self, offset: int, size: int) -> bytes:
        return Folder(self._directory).read(WRITE_LOG_FILE, offset, size)

    @property
    def is_of_this_run(self) -> bool:
        return self._read(0, _RUN_BYTES) == self._run

    def _stored_writes(self) -> Iterator[LoggedWrite]:
        offset = _RUN_BYTES
        while chunk := self._read(offset, _FIRST_SLOTS * _ENTRY.size):
            offset += len(chunk)
            whole = chunk[: len(chunk) - len(chunk) % _ENTRY.size]
            for stream, serial, *others in _ENTRY.iter_unpack(whole):
                yield LoggedWrite(Token(stream, serial), *others)

    def start(self) -> None:
        """Call it once this run has the store. It forgets the writes whose rows are not there."""
        is_ours, rows_written = self.is_of_this_run, self._store.rows_written
        stored = list(self._stored_writes()) if is_ours else []
        self._landed.clear()
        for write in sorted(stored, key=lambda write: write.rows_after):
            if write.rows_before < min(write.rows_after, rows_written):
                self._note_landed(write)
        slots = [bytes(_ENTRY.size)] * max(len(stored), _FIRST_SLOTS, len(self._landed) + 1)
        for slot, write in self._landed.values():
            slots[slot] = write.packed()
        # In place if it can be, since a kill must not leave the store without the run's name.
        put = self._directory.write if is_ours else self._directory.create
        put(WRITE_LOG_FILE, [(0, [self._run + b"".join(slots)])])
        self._directory.sync_all([WRITE_LOG_FILE, ""])
        self.is_started = True

    def rows_before(self, token: Token) -> int | None:
        """Return the count of written rows before that write, or None unless it has landed."""
        _, write = self._landed.get(token.stream, (0, None))
        return write.rows_before if write and write.token == token else None

    @property
    def latest(self) -> LoggedWrite | None:
        """The write that the shard's newest row came from, if that is known."""
        _, write = next(reversed(self._landed.values()), (0, None))
        return write if write and write.rows_after == self._store.rows_written else None

    @contextlib.contextmanager
    def recording(self, token: Token, rows: int, has_own_ids: bool) -> Iterator[None]:
        before = self._store.rows_written
        write = LoggedWrite(token, before, before + rows, has_own_ids)
        self._put(0, write.packed())
        try:
            yield
        finally:
            if self._store.rows_written == before:
                self._put(0, bytes(_ENTRY.size))
            else:
                self._put(self._note_landed(write), write.packed())

    def _put(self, slot: int, entry: bytes) -> None:
        # A full disk that cannot even overwrite a slot must not stop a write that RAM can take.
        with contextlib.suppress(OSError):
            self._directory.write(WRITE_LOG_FILE, [(_RUN_BYTES + slot * _ENTRY.size, [entry])])

    def _note_landed(self, write: LoggedWrite) -> int:
        """Return its slot: its stream's, that of a write whose rows are gone, or a new one."""
        landed, slot = self._landed, len(self._landed) + 1
        if write.token.stream in landed:
            slot, _ = landed.pop(write.token.stream)
        elif len(landed) >= _FIRST_SLOTS - 1:
            _, oldest = next(iter(landed.values()))
            if oldest.rows_after <= self._store.rows_written - self._store.length:
                slot, _ = landed.pop(oldest.token.stream)
        landed[write.token.stream] = slot, write
        return slot

    def remove(self) -> None:
        if self.is_started:
            self._directory.remove(WRITE_LOG_FILE)
