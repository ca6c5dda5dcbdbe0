"""What the table hands out (its schema, copies of rows, and views), and how rows are numbered."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from rbstorage import kernel
from rbstorage.format.manifest import Column, Manifest
from rbstorage.format.schema import is_next, without_next
from rbstorage.pool import RowDecoder


class Schema:
    """The keys of a store, and the shape of its ring, while its table has `epoch`."""

    def __init__(self, manifest: Manifest, epoch: int = 0) -> None:
        self.epoch = epoch
        self.identity, self.shape, self.width = manifest.identity, manifest.shape, manifest.width
        self.columns, self.kinds = manifest.columns, manifest.kinds
        self.max_rows = manifest.max_rows
        self.by_key = {column.field.key: column for column in self.columns}
        self.with_values = [each for each in self.columns if not each.field.is_empty_container]
        self.decoder = RowDecoder(self.with_values)
        # By column number, the layouts whose planes are not simply the last axes of a value.
        self.rearranged = {
            column.number: layout
            for column in self.columns
            if (layout := column.layout)
            and (layout.view, layout.order) != (column.field.shape, tuple(range(len(layout.view))))
        }

    @functools.cached_property
    def columns_by_kind(self) -> list[kernel.KindColumns]:
        return [self._columns_of(number) for number in range(len(self.kinds))]

    def _columns_of(self, kind: int) -> kernel.KindColumns:
        """Order a kind's columns, and choose where each plane's delta base is looked for.

        For a plane under "next", that is the same row, under the key without "next". For any other,
        it is the plane's own place in the previous time step.
        """
        own = (column for column in self.columns if column.kind == kind)
        columns = sorted(own, key=lambda column: is_next(column.field.key))
        edges = np.cumsum([0, *(column.row_shape[0] for column in columns)]).tolist()
        parts = {c.field.key: slice(*edges[at : at + 2]) for at, c in enumerate(columns)}
        lags = np.full(edges[-1], self.width * edges[-1])
        for key, part in parts.items():
            earlier = parts.get(without_next(key)) if is_next(key) else None
            if earlier and earlier.stop <= part.start and len(lags[earlier]) == len(lags[part]):
                lags[part] = part.start - earlier.start
        numbers = np.array([column.number for column in columns], np.int64)
        return kernel.KindColumns(numbers, lags, len(self.kinds[kind].shape))


class Rows(NamedTuple):
    """Copies of rows that were picked in `shape`: a flat array for each of `schema.with_values`."""

    schema: Schema
    shape: tuple[int, ...]
    arrays: list[np.ndarray]


class Patch(NamedTuple):
    """New values for some distinct rows of an ordinary key."""

    column: Column
    rows: np.ndarray
    values: np.ndarray


class RowCopy(Protocol):
    """Some rows of one key, unread. It outlasts any change to the store, and can be pickled."""

    @property
    def nbytes(self) -> int:
        """About the size of its pickle."""

    def read(self, rows: np.ndarray, threads: int) -> np.ndarray:
        """`rows` count through the copy. Raises MemoryError."""

    def select(self, rows: np.ndarray) -> "RowCopy": ...


class Origin(NamedTuple):
    """It changes when a store is emptied or loaded, after which its row numbers mean other rows."""

    identity: str
    times_emptied: int | None

    @property
    def of_any_rows(self) -> "Origin":
        """One that outlasts emptying, as the values of ordinary keys do."""
        return Origin(self.identity, None)


class View(NamedTuple):
    """What a view needs to know of a store. `commits` changes with every write."""

    schema: Schema
    length: int
    origin: Origin
    commits: int


class StaleViewError(RuntimeError):
    """The store was emptied or loaded after the view was taken."""


def flat_rows(coordinates: Sequence[np.ndarray], shape: Sequence[int]) -> np.ndarray:
    """`coordinates` are integer arrays for the first axes of `shape`. The rest are taken whole."""
    rows: Any = None
    for axis, array in enumerate(coordinates):
        array = in_bounds(array, shape[axis], axis)
        rows = array if rows is None else rows * shape[axis] + array
    rows = np.asarray(rows)
    for size in shape[len(coordinates) :]:
        rows = rows[..., None] * size + np.arange(size)
    return rows


def in_bounds(array: np.ndarray, size: int, axis: int) -> np.ndarray:
    """Coordinates on one axis, with negative ones counted from its end. Raises IndexError."""
    array = array.astype(np.int64, copy=False)
    if not array.size:
        return array
    # Quicker than `min` and `max`, whose set-up takes longer than a batch of indices does.
    low, high = array.item(array.argmin()), array.item(array.argmax())
    if low < -size or high >= size:
        wrong = high if high >= size else low
        raise IndexError(f"index {wrong} is out of bounds for dimension {axis} with size {size}")
    return array % size if low < 0 else array
