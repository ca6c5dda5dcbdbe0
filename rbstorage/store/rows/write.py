"""A write as the adapter hands it over, and what can be worked out from it without the lock."""

from collections.abc import Iterable
from dataclasses import dataclass, field

import numpy as np

from rbstorage.format.schema import Batch, Key, Leaf, mismatch
from rbstorage.kernel import Distinct, find_distinct
from rbstorage.store.rows.schema import Schema

# By kind, the distinct planes of a write and what `_predecessors` says of them.
Planes = dict[int, tuple[Distinct, list[int]]]


@dataclass
class Write:
    """Values for flat row numbers. Among duplicates the last wins."""

    rows: np.ndarray
    batch: Batch
    # The axes after the first, for a storage of more than one.
    step_shape: tuple[int, ...] = ()
    # Whole rows: keys that are missing become zero, and the length grows. Else a patch.
    whole: bool = True
    # The last row becomes the store's last step, from which a resumed writer goes on.
    moves_cursor: bool = False
    # torchrl counts a write through a view by itself.
    is_revision: bool = False
    # Set once the write is certain to land, even if it then raises KeyboardInterrupt.
    landed: bool = field(default=False, init=False)

    def __post_init__(self) -> None:
        rows = self.rows = np.array(self.rows, np.int64)
        self.given_rows = len(rows)
        self.where = _as_run(rows)
        if not isinstance(self.where, slice):
            ordered, from_end = np.unique(rows[::-1], return_index=True)
            if len(ordered) < len(rows):
                kept = np.sort(len(rows) - 1 - from_end)
                self.batch = {
                    key: _select(leaf, len(rows), kept) for key, leaf in self.batch.items()
                }
                self.rows = self.where = rows[kept]
        # The rows lie from `low` up to, but not including, `high`.
        if isinstance(self.where, slice):
            self.low, self.high = self.where.start, self.where.stop
        else:
            self.low, self.high = int(rows.min()), int(rows.max()) + 1


def _as_run(rows: np.ndarray) -> slice | np.ndarray:
    if len(rows) <= 1 or (np.diff(rows) == 1).all():
        start = int(rows[0]) if len(rows) else 0
        return slice(start, start + len(rows))
    return rows


def _select(leaf: Leaf, row_count: int, kept: np.ndarray) -> Leaf:
    lead = leaf.values.shape[: leaf.values.ndim - len(leaf.field.shape)] or (row_count,)
    return Leaf(leaf.field, leaf.values[np.unravel_index(kept, lead)])


def find_planes(write: Write, schema: Schema) -> Planes | None:
    """The distinct planes of each kind; None if the batch has a key that `schema` lacks."""
    arrays: dict[int, dict[Key, np.ndarray]] = {}
    for key, (given, values) in write.batch.items():
        column = schema.by_key.get(key)
        if column is None:
            return None
        stored = column.field
        if given is not stored and (given.dtype, given.shape) != (stored.dtype, stored.shape):
            raise mismatch(stored, given.dtype, given.shape)
        if column.kind is not None:
            arranged = column.layout.arrange(values, len(given.shape)) if column.layout else values
            arrays.setdefault(column.kind, {})[key] = arranged
    planes = {}
    for number, by_key in arrays.items():
        kind = schema.kinds[number]
        distinct = find_distinct(list(by_key.values()), len(kind.shape), kind.plane_bytes)
        planes[number] = distinct, _predecessors(distinct, by_key, len(write.rows), schema)
    return planes


def _predecessors(distinct: Distinct, keys: Iterable[Key], rows: int, schema: Schema) -> list[int]:
    """For each distinct plane, the position of the one in its place a step earlier, or -1.

    Under "next" that is in the same row, under the key without "next". Otherwise it is in the
    previous time step.
    """
    # The last entry takes what is assigned to the all-zero plane.
    found, parts, start = np.full(len(distinct.planes) + 1, -1), {}, 0
    for key in keys:
        row_planes = schema.by_key[key].row_shape[0]
        # Reversed, so that of several assignments to one plane, its first occurrence's wins.
        part = parts[key] = distinct.which[start : start + rows * row_planes][::-1]
        start += len(part)
        if rows > schema.width:
            found[part[: -schema.width * row_planes]] = part[schema.width * row_planes :]
    for key, part in parts.items():
        if key[:1] == ("next",) and len(parts.get(key[1:], ())) == len(part):
            found[part] = parts.get(key[1:], part)
    return list(found[:-1].tolist())


def column_values(
    write: Write, schema: Schema, ids: dict[int, np.ndarray]
) -> dict[int, np.ndarray]:
    """By column number, the rows to store. `ids` are in the order that `find_planes` went in."""
    count, values, taken = len(write.rows), {}, dict.fromkeys(ids, 0)
    for key, leaf in write.batch.items():
        column, array = schema.by_key[key], leaf.values
        if column.kind is not None:
            start = taken[column.kind]
            stop = taken[column.kind] = start + count * column.row_shape[0]
            array = ids[column.kind][start:stop]
        shape = (count, *column.row_shape)
        values[column.number] = array if array.shape == shape else array.reshape(shape)
    return values
