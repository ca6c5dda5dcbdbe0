"""Giving one of torchrl's buffers the rows and the state that `rbstorage.resume` has chosen."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from rbstorage.adapter.compat import buffers, restore, samplers, writers
from rbstorage.adapter.compat.restore import ResumedRows, SavedSteps
from rbstorage.adapter.episodes import end_cut_episodes, readers_of
from rbstorage.adapter.stock import stock_numbers
from rbstorage.adapter.storage import SafeMemmapStorage
from rbstorage.adapter.tree import check_containers
from rbstorage.boundaries import end_flags
from rbstorage.checkpoints import Restart, SavedRows
from rbstorage.errors import CorruptStoreError, fault_of, warn
from rbstorage.format.durability.checksums import (
    CHECKSUM,
    NUMBER,
)
from rbstorage.format.history import History
from rbstorage.format.paths import STOCK_METADATA
from rbstorage.format.schema import INDEX_KEY, Key
from rbstorage.snapshot import (
    Snapshot,
    Survivors,
    stored_records,
    true_records,
)
from rbstorage.system import paths


class TorchRLRestart(Restart):
    def __init__(self, rb: Any, storage: SafeMemmapStorage, truncate: bool | None) -> None:
        super().__init__(storage._store, truncate)
        self._rb, self._storage = rb, storage

    def _check_rows(self, snapshot: Snapshot) -> None:
        check_containers(snapshot)

    def _saved_rows(self, checkpoint: Path) -> SavedRows:
        return _SavedBuffer(checkpoint)

    def _state_outside_rows(self) -> str | None:
        writer = self._rb.writer
        return None if writers.has_state_in_rows(writer) else type(writer).__name__

    def _load(self, checkpoint: Path) -> None:
        restore.load_and_then(
            self._rb, checkpoint, lambda: end_cut_episodes(self._rb, self._truncate)
        )

    def _go_on_with(self, found: Survivors, saved: SavedRows | None) -> bool:
        rb = self._rb

        def take_up_rows() -> None:
            self._store.take_up(found, buffers.index_column(found.snapshot.manifest.columns))
            end_cut_episodes(rb, self._truncate)  # Now, so that samplers see the ends.

        has_state = isinstance(saved, _SavedBuffer) and self._load_state(saved, found, take_up_rows)
        if not has_state:
            restore.show_rows(rb, take_up_rows)
        if self._truncate is not False:
            for each in buffers.buffers_of(self._storage):
                samplers.end_stream(each.sampler)
        return has_state

    def _load_state(
        self, saved: "_SavedBuffer", found: Survivors, take_up: Callable[[], None]
    ) -> bool:
        """False if the checkpoint is damaged."""
        try:
            change = saved.steps_of(found, _changing_keys(self._rb))
            restore.load_all_but_rows(self._rb, saved.path, ResumedRows(take_up, change))
        except CorruptStoreError as error:
            if self._store.has_files:
                raise
            warn(f"The sampler, the writer and the transforms start afresh: {fault_of(error)}")
            return False
        return True


def _changing_keys(rb: Any) -> set[Key]:
    """Those that a restart may change, beside the usual flags."""
    return {
        INDEX_KEY,
        *(key for each in readers_of(rb) for key in (*each.id_keys, *each.flag_keys)),
    }


class _SavedBuffer(SavedRows):
    """The checkpoint of one of torchrl's buffers, which may have been on a stock storage."""

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self._is_stock = paths.is_present(path / "storage" / STOCK_METADATA)
        if self._is_stock:
            self.history = History()

    def numbers(self, width: int) -> np.ndarray:
        if self._is_stock:
            return stock_numbers(self.path / "storage", width)
        return super().numbers(width)

    def steps_of(self, found: Survivors, changing: set[Key]) -> SavedSteps | None:
        """Where the checkpoint has each step that `found` will have. None if they are the same."""
        ours, theirs, width = found.snapshot.manifest, self.history, found.width
        numbers = self.numbers(width)
        rows_written = int(numbers.max(initial=0))
        if not self._is_stock:
            rows_written = self.snapshot.tally.rows_written
        own, saved = found.records[:, NUMBER].astype(np.int64), numbers
        if not self._is_stock and theirs != ours.history:
            # Another run may have given the same numbers to other rows.
            own = _identities(found.snapshot, found.records, changing)
            saved = _identities(self.snapshot, stored_records(self.snapshot), changing)
        steps = found.steps if found.must_move else np.sort(found.steps)
        earlier = np.full(len(steps), samplers.NEW)
        if self._is_stock or self.snapshot.manifest.shape[1:] == ours.shape[1:]:
            _, now, then = np.intersect1d(own[::width][steps], saved[::width], return_indices=True)
            earlier[now] = then
        is_same = np.array_equal(earlier, np.arange(len(numbers) // width))
        has_same_shape = not self._is_stock and self.snapshot.manifest.shape == ours.shape
        if is_same and has_same_shape and rows_written == found.rows_written:
            return None
        counts_on = not theirs.origin or theirs.times_emptied == ours.history.times_emptied
        return SavedSteps(earlier, rows_written if counts_on else None)


def _identities(snapshot: Snapshot, records: np.ndarray, changing: set[Key]) -> np.ndarray:
    """A checksum of each row and its write number, without the keys that a restart may change."""
    columns = snapshot.manifest.columns
    flags = end_flags(columns)
    lasting = [c for c in columns if c not in flags and c.field.key not in changing]
    return true_records(snapshot, records, lasting)[:, CHECKSUM]
