"""The columns of a manifest: what they hold, and one process's mappings of them."""

import weakref
from collections.abc import Collection
from typing import NamedTuple

import numpy as np

from rbstorage.format.manifest import Column, Manifest
from rbstorage.pool import NoRoom, Tiers
from rbstorage.store.capacity.budget import Budget

_MOST_RUNS_PREPARED_APART = 64

# A new key maps every column again, and users' views keep the earlier mappings alive.
_MAPPED: "weakref.WeakValueDictionary[int, np.ndarray]" = weakref.WeakValueDictionary()


class Schema:
    """The keys of a store, and the shape of its ring."""

    def __init__(self, manifest: Manifest) -> None:
        self.identity, self.shape, self.width = manifest.identity, manifest.shape, manifest.width
        self.columns, self.kinds = manifest.columns, manifest.kinds
        self.by_key = {column.field.key: column for column in self.columns}
        self.with_values = [each for each in self.columns if not each.field.is_empty_container]


class Rows(NamedTuple):
    """Copies of rows that were picked in `shape`: a flat array for each of `schema.with_values`."""

    schema: Schema
    shape: tuple[int, ...]
    arrays: list[np.ndarray]


class Origin(NamedTuple):
    """It changes when a store is emptied or loaded, after which its row numbers mean other rows."""

    identity: str
    times_emptied: int


class View(NamedTuple):
    """The columns at their whole capacity, by number. `commits` changes with every write."""

    schema: Schema
    length: int
    arrays: list[np.ndarray]
    origin: Origin
    commits: int


class StaleViewError(RuntimeError):
    """The store was emptied or loaded after the view was taken."""


def map_column(column: Column, tiers: Tiers) -> np.ndarray:
    """An array with one row for each row of the ring."""
    shape = (column.rows, *column.row_shape)
    if not column.size:
        return np.zeros(shape, column.dtype)
    data = tiers.map(column, writable=True)
    _MAPPED[id(data)] = data
    return data[: column.rows * column.row_bytes].view(column.dtype).reshape(shape)


def is_in_a_column(array: np.ndarray) -> bool:
    mapped = (reference() for reference in _MAPPED.valuerefs())
    return any(data is not None and np.may_share_memory(array, data) for data in mapped)


def unwritable(
    view: list[tuple[Column, np.ndarray]],
    where: slice | np.ndarray,
    numbers: Collection[int],
    budget: Budget,
) -> dict[int, NoRoom]:
    """By number, the columns whose file system has no room to rewrite the rows `where`."""
    runs, stuck = [where] if isinstance(where, slice) else _runs(where), {}
    for column, array in view:
        if column.number in numbers and column.size and not column.in_ram:
            try:
                for run in runs:
                    budget.before_writing(array[run])
            except NoRoom as shortage:
                stuck[column.number] = shortage
    return stuck


def _runs(rows: np.ndarray) -> list[slice]:
    rows = np.sort(rows)
    ends = (np.diff(rows) > 1).nonzero()[0]
    if len(ends) > _MOST_RUNS_PREPARED_APART:
        ends = ends[:0]
    starts, stops = rows[np.r_[0, ends + 1]], rows[np.r_[ends, -1]] + 1
    return list(map(slice, starts.tolist(), stops.tolist()))
