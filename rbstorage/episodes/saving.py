"""Writing episodes as a new data set: they go into a live store inside the target, which is saved.

No value changes to keep the episodes apart. They get ids if they have none, and the store notes a
cut after each one whose own ids or flags would join it to the next.
"""

import contextlib
import math
import shutil
import warnings
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from tensordict import is_tensor_collection

from rbstorage.adapter import Flattener, SafeMemmapStorage
from rbstorage.boundaries import ADDED_IDS, USUAL_ID_KEYS, unmarked_ends
from rbstorage.convert.sources.store import declared_frames
from rbstorage.convert.targets.checkpoint import save_checkpoint
from rbstorage.errors import SchemaError, StorageWarning
from rbstorage.format.manifest import Column
from rbstorage.format.schema import JSON, MAX_ROWS, Batch, Field, Key, Leaf, show_key
from rbstorage.snapshot import Snapshot
from rbstorage.store import SaveRequest, Write
from rbstorage.system import atomic_dir

_PIECE_BYTES = 2**23
_MOST_PIECE_ROWS = 2**14
_SCRATCH = "scratch"


def save_episodes(
    episodes: Iterable[Any], path: Path, likely_rows: int, columns: Mapping[Key, Column]
) -> None:
    """Write some `episodes`, all or none. `columns` are those of the store that they came from."""
    with atomic_dir.creating(path) as staging:
        with contextlib.closing(_GrowingStore(staging / _SCRATCH, likely_rows, columns)) as target:
            first: dict[Key, Field] = {}
            last_rows = []
            for number, episode in enumerate(episodes):
                for count, batch in _pieces(episode, number):
                    first = first or {key: leaf.field for key, leaf in batch.items()}
                    _check_alike(first, batch, number)
                    target.append(count, {k: Leaf(first[k], batch[k].values) for k in first})
                last_rows.append(target.length - 1)
            target.save(staging, np.array(last_rows[:-1], np.int64))
        shutil.rmtree(staging / _SCRATCH)


def _pieces(episode: Any, number: int) -> Iterator[tuple[int, Batch]]:
    """Yield the steps a few megabytes at a time, with their count. Frames are decoded only here."""
    if not is_tensor_collection(episode) or not episode.ndim or not len(episode):
        is_collection = is_tensor_collection(episode)
        found = f"batch size {list(episode.shape)}" if is_collection else type(episode).__name__
        raise ValueError(
            "transform must return a tensordict whose first axis has one or more steps, but for "
            f"episode {number:,} it gave {found}. To leave episodes out, use where()."
        )
    if not list(episode.keys()):
        raise ValueError(f"transform must keep some key, but left episode {number:,} with none.")
    start, count = 0, 1
    while start < len(episode):
        piece = episode[start : start + count]
        count = len(piece)
        batch = Flattener({}, 1, is_patch=False).flatten(piece, (count,), as_items=False)
        ids = (batch[key].field for key in batch.keys() & USUAL_ID_KEYS)
        if not any(field.dtype != JSON and math.prod(field.shape) == 1 for field in ids):
            key = next(key for key in (ADDED_IDS, *USUAL_ID_KEYS[::-1]) if key not in batch)
            root = next(iter(batch.values())).field.containers[:1]
            batch[key] = Leaf(Field(key, "int64", (), root), np.full(count, number))
        yield count, batch
        row_bytes = sum(leaf.field.row_bytes for leaf in batch.values())
        start, count = start + count, min(_PIECE_BYTES // row_bytes + 1, _MOST_PIECE_ROWS)


def _check_alike(first: Mapping[Key, Field], batch: Batch, number: int) -> None:
    """A store would fill a missing key with zeros, and cast another dtype."""

    def described(field: Field | None) -> str:
        return "missing" if field is None else f"{field.dtype} of shape {field.shape}"

    for key in {**first, **batch}:
        ours, theirs = first.get(key), batch[key].field if key in batch else None
        if ours != theirs and described(ours) != described(theirs):
            raise SchemaError(
                f"{show_key(key)} is {described(ours)} in episode 0, but {described(theirs)} in "
                f"episode {number:,}. Nothing was saved. Have transform give every episode the "
                "same keys, dtypes and shapes."
            )


class _GrowingStore:
    """A transform may lengthen episodes, so a store that is full is loaded into a larger one."""

    def __init__(self, directory: Path, capacity: int, columns: Mapping[Key, Column]) -> None:
        self._directory, self._capacity, self._columns = directory, capacity, columns
        self._storage: Any = None
        self.length = 0

    def append(self, count: int, batch: Batch) -> None:
        write = Write(np.arange(self.length, self.length + count), batch)
        write.moves_cursor = True
        with _quietly():
            if self._storage is None or self.length + count > self._capacity:
                self._grow(self.length + count, batch)
            self._storage._store.write(write)
        self.length += count

    def _grow(self, needed: int, batch: Batch) -> None:
        if needed > self._capacity:
            self._capacity = max(min(2 * needed, MAX_ROWS), needed)
        kept = [
            column
            for key, column in self._columns.items()
            if key in batch and batch[key].field.shape == column.field.shape
        ]
        stacks, shares_all = declared_frames(kept)
        rows = self._directory / "rows"
        if has_rows := self._storage is not None:
            rows.mkdir()
            self._storage._store.save(rows, SaveRequest(rows, 0))
            self.close()
        self._storage = SafeMemmapStorage(
            self._capacity,
            scratch_dir=self._directory / str(self._capacity),
            frames=stacks or ("all" if shares_all else "auto"),
            auto_cleanup=True,
            ram_budget=0,
            sync_every=None,
            preflight="off",  # The capacity is only a guess.
        )
        if has_rows:
            self._storage._store.load(Snapshot.open(rows))
            shutil.rmtree(rows)

    def save(self, directory: Path, last_rows: np.ndarray) -> None:
        """`last_rows` end all the episodes but the last."""
        before_cuts = unmarked_ends(self._storage._store, last_rows)
        with _quietly():
            save_checkpoint(self._storage, directory, before_cuts)

    def close(self) -> None:
        if self._storage is not None:
            self._storage.cleanup()


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    """A store's warnings advise on a run that goes on, and on options that are not the user's."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", StorageWarning)
        yield
