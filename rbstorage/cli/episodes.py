"""What `rbstorage inspect` says about a store's episodes."""

import math
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from rbstorage.boundaries import UnknownEpisodesError, find_episodes, is_end_flag
from rbstorage.errors import CorruptStoreError, StorageWarning
from rbstorage.format.manifest import Column
from rbstorage.format.schema import Field, show_key
from rbstorage.snapshot import ChangedError, Finished, Snapshot, UnreadableRunError, is_held
from rbstorage.store import ReadOnlyStore

# A step's own reward is under "next". The same name outside it may be that of the step before.
_REWARD_KEYS = (("next", "reward"), ("next", "rewards"), ("reward",), ("rewards",))
_NO_NUMBERS = ("complex", "float8")


def as_numbers(values: np.ndarray, field: Field) -> np.ndarray:
    """Return `values`, with bfloat16, of which numpy has only the bits, as float32."""
    if field.dtype == "bfloat16":
        return (values.astype(np.uint32) << 16).view(np.float32)
    return values


def describe_episodes(root: Path, snapshot: Snapshot) -> dict[str, Any] | None:
    """Return their number, lengths and returns; None if those could only be guessed."""
    outermost = (c for c in snapshot.manifest.columns if c.field.key[:-1] in ((), ("next",)))
    if any(is_end_flag(c.field) and math.prod(c.field.shape) > 1 for c in outermost):
        return None  # A row may hold several steps.
    unreadable = (CorruptStoreError, ChangedError, UnreadableRunError, MemoryError)
    try:
        store = _open(root, snapshot)
        try:
            return _describe(store)
        finally:
            store.close()
    except (*unreadable, UnknownEpisodesError):
        return None


def _open(root: Path, snapshot: Snapshot) -> ReadOnlyStore:
    """A copy of the small keys is also the quick way into a killed run: it decodes no frame."""
    is_on_disk = not any(item.in_ram for item in snapshot.manifest.placed)
    if snapshot.is_clean and is_on_disk and not is_held(root):
        return ReadOnlyStore.open(root, lambda columns: None, _flags_and_numbers)
    return ReadOnlyStore.of(Finished.copy(root, _flags_and_numbers), lambda columns: None)


def _flags_and_numbers(columns: Sequence[Column]) -> list[Column]:
    plain = (column for column in columns if column.kind is None)
    return [c for c in plain if math.prod(c.row_shape) == 1 or is_end_flag(c.field)]


def _describe(store: ReadOnlyStore) -> dict[str, Any] | None:
    with warnings.catch_warnings(record=True) as doubts:
        warnings.simplefilter("always", StorageWarning)
        episodes = find_episodes(store)
    if not len(episodes.rows) or any(each.category is StorageWarning for each in doubts):
        return None
    columns = (store.schema.by_key.get(key) for key in _REWARD_KEYS if key in store.stored_keys)
    column, returns = next(columns, None), None
    if column is not None and not column.field.dtype.startswith(_NO_NUMBERS):
        rewards = as_numbers(store.read(episodes.rows, [column])[0], column.field).reshape(-1)
        with np.errstate(all="ignore"):
            returns = _spread(np.add.reduceat(rewards, episodes.edges[:-1], dtype=np.float64))
    return {
        "count": len(episodes.lengths),
        "steps": len(episodes.rows),
        "lengths": _spread(episodes.lengths),
        "reward_key": column.field.key if column and returns else None,
        "returns": returns,
    }


def _spread(values: np.ndarray) -> dict[str, float | None]:
    """JSON has no number that is not finite."""
    found = {"min": values.min(), "mean": values.mean(), "max": values.max()}
    return {name: each.item() if np.isfinite(each) else None for name, each in found.items()}


def episode_lines(episodes: dict[str, Any] | None, rows: int) -> list[str]:
    """Return what `describe_episodes` found in a store of so many `rows`, as text."""
    if episodes is None:
        return []
    count, steps = episodes["count"], episodes["steps"]
    where = f" in {steps:,} of the rows" if steps < rows else ""
    lines = [
        f"{count:,} episode{'s' * (count > 1)}{where}, counting any that lack their start or end",
        "Lengths: {} to {} steps, mean {}".format(*_shown(episodes["lengths"])),
    ]
    if episodes["returns"]:
        low, high, mean = _shown(episodes["returns"])
        lines.append(
            f"Returns: {low} to {high}, mean {mean}, of {show_key(episodes['reward_key'])}"
        )
    return lines


def _shown(spread: dict[str, float | None]) -> list[str]:
    values = (spread[name] for name in ("min", "max", "mean"))
    return [
        "not finite" if each is None else format(each, "," if isinstance(each, int) else ",.6g")
        for each in values
    ]
