"""A store as of its last write that landed."""

import struct
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from rbstorage.errors import CorruptStoreError
from rbstorage.format.durability import redo
from rbstorage.format.manifest import Column, Manifest, column_digest
from rbstorage.format.paths import MANIFEST_FILES, REDO_FILE, STATE_FILE
from rbstorage.format.schema import Batch, Leaf
from rbstorage.format.shards.record import ShardRecord
from rbstorage.format.shards.shard import Shard
from rbstorage.format.state import State, as_sealed
from rbstorage.pool import PlaneReader, RowDecoder
from rbstorage.snapshot.metadata import read_metadata
from rbstorage.snapshot.sources import FileView, Folder, InMemory, StoreFiles, damaged, whole_file
from rbstorage.system.directory import Directory
from rbstorage.system.io import Bytes

_MOST_ROWS_TAKEN_ON_TRUST = 2**24
_DIGEST_OF_NOTHING = column_digest(np.zeros(0, np.uint8))


class Snapshot:
    """Opening checks only the metadata: `verify` checks the rest.

    Every shard in `manifest` counts as sealed. If a kill cut a write off, `redo` is that write,
    and its rows are read in place of those in the columns.
    """

    def __init__(
        self,
        source: StoreFiles,
        state: State | None = None,
        manifest: Manifest | None = None,
        change: redo.Change | None = None,
    ) -> None:
        """The last three are for a store that was rebuilt. Otherwise they are read."""
        self.source, is_read = source, state is None
        if state is None or manifest is None:
            state, manifest = read_metadata(source)
            change = pending_change(source, state, manifest)
        self._manifest_name = MANIFEST_FILES[state.manifest_slot]
        self._packed_state = state.packed()
        self.is_clean, self.is_in_doubt = bool(state.clean), bool(state.in_doubt)
        self.redo = change
        self.state = state = change.state if change and is_read else state
        self.tally = tally = state.tally
        if not _agree(state, manifest):
            raise damaged(source, STATE_FILE, f"it does not match {self._manifest_name}")
        _check_length(source, manifest, tally.length)
        shards = [as_sealed(record, state.fills) for record in manifest.shards]
        self.length: int = manifest.in_whole_steps(tally.length)
        self.manifest = replace(
            manifest.with_first_columns(tally.columns),
            shards=tuple(record for record in shards if record.planes),
        )
        on_disk = replace(manifest, shards=tuple(r for r in self.manifest.shards if not r.in_ram))
        self._reader = PlaneReader(
            lambda: on_disk,
            lambda record: (FileView(source, record.name), source.label(record.name)),
            source.label(""),
        )

    @classmethod
    def open(cls, path: Path) -> "Snapshot":
        return cls(Folder(Directory(path)))

    @classmethod
    def from_memory(cls, contents: Mapping[str, Bytes]) -> "Snapshot":
        return cls(InMemory(contents))

    @property
    def directory(self) -> Directory | None:
        """None for a snapshot in memory."""
        return self.source.directory if isinstance(self.source, Folder) else None

    @property
    def on_disk(self) -> list[Column | ShardRecord]:
        """The columns and shards that have files. The others were in their run's RAM."""
        return [item for item in self.manifest.placed if not item.in_ram]

    def damaged(self, name: str, reason: str) -> CorruptStoreError:
        return damaged(self.source, name, reason)

    def manifest_damaged(self, reason: str) -> CorruptStoreError:
        return self.damaged(self._manifest_name, reason)

    def check_unchanged(self) -> None:
        """Files are opened by name, so a save to the same path would mix two checkpoints."""
        if self.source.read(STATE_FILE, 0, len(self._packed_state)) != self._packed_state:
            raise RuntimeError(
                f"{self.source.label('')} was saved again while it was being loaded. Load it anew."
            )

    @property
    def oldest_row(self) -> int:
        """If a round-robin writer wrote the rows."""
        if self.length < self.manifest.max_rows or not self.length:
            return 0
        return (self.tally.last_step + 1) * self.manifest.width % self.length

    def oldest_first(self) -> np.ndarray:
        """Every row, in the order that a round-robin writer wrote them."""
        return np.roll(np.arange(self.length), -self.oldest_row)

    def shard(self, record: ShardRecord, *, is_read_whole: bool = False) -> Shard:
        source = self.source
        content = whole_file(source, record) if is_read_whole else FileView(source, record.name)
        return Shard(record, self.manifest.kinds[record.kind], content, source.label(record.name))

    def stored_range(self, column: Column, start: int, stop: int) -> np.ndarray:
        """Values or plane ids."""
        data = FileView(self.source, column.name)[
            start * column.row_bytes : stop * column.row_bytes
        ]
        values = np.frombuffer(data, column.dtype).reshape(stop - start, *column.row_shape)
        if self.redo and column.number in self.redo.values:
            inside = (self.redo.rows >= start) & (self.redo.rows < stop)
            values = values.copy()
            values[self.redo.rows[inside] - start] = self.redo.values[column.number][inside]
        return values

    def stored_rows(self, column: Column, rows: np.ndarray) -> np.ndarray:
        runs = np.split(rows, (np.diff(rows) != 1).nonzero()[0] + 1) if len(rows) else []
        parts = [self.stored_range(column, int(run[0]), int(run[-1]) + 1) for run in runs]
        return np.concatenate(parts) if parts else self.stored_range(column, 0, 0)

    def read(self, rows: np.ndarray, columns: Sequence[Column] | None = None) -> Batch:
        """Whole rows, decoded."""
        columns = self.manifest.columns if columns is None else columns
        stored = [self.stored_rows(column, rows) for column in columns]
        arrays = RowDecoder(columns).prepare(stored, self._reader)()
        return {c.field.key: Leaf(c.field, array) for c, array in zip(columns, arrays, strict=True)}


def pending_change(source: StoreFiles, state: State, manifest: Manifest) -> redo.Change | None:
    """The write that the redo record holds, if it follows `state`."""
    if manifest.role == "checkpoint":
        return None
    try:
        change = redo.unpack(partial(source.read, REDO_FILE), state.tally.commits, manifest)
        if change is None or change.state.manifest_digest != state.manifest_digest:
            return None
        if ((change.rows >= 0) & (change.rows < manifest.max_rows)).all():
            return change
    except (ValueError, OverflowError, IndexError, struct.error):
        pass
    raise damaged(source, REDO_FILE, "it does not match the manifest")


def _agree(state: State, manifest: Manifest) -> bool:
    tally, columns = state.tally, manifest.all_columns
    if manifest.role == "checkpoint":
        is_whole = tally.columns == len(manifest.columns) and tally.length % manifest.width == 0
        if not is_whole or not all(c.digest and c.rows == tally.length for c in columns):
            return False
    elif any(column.rows != manifest.max_rows for column in columns):
        return False
    return (
        0 <= tally.columns <= len(manifest.columns)
        and 0 <= tally.length <= (manifest.max_rows if tally.columns else 0)
        and -1 <= tally.last_step < manifest.shape[0]
        and tally.rows_written >= 0
        and all(c.size or c.digest in (None, _DIGEST_OF_NOTHING) for c in columns)
        and all(_holds_its_fill(record, state) for record in manifest.shards)
    )


def _holds_its_fill(record: ShardRecord, state: State) -> bool:
    sealed = as_sealed(record, state.fills)
    return sealed.planes <= record.slots and sealed.size <= record.size


def _check_length(source: StoreFiles, manifest: Manifest, length: int) -> None:
    """Callers make arrays of `length` numbers, so a large one must match the size of some file."""
    if length <= _MOST_ROWS_TAKEN_ON_TRUST:
        return
    files = [column for column in manifest.columns if column.size and not column.in_ram]
    if files and all((source.size(column.name) or 0) < length for column in files):
        raise damaged(source, files[0].name, f"it is too short for {length:,} rows")
