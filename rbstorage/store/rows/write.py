"""A write as the adapter hands it over, and what can be worked out from it without the lock."""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from rbstorage.format.schema import Batch, Leaf, mismatch
from rbstorage.kernel import Allocate, Distinct, find_distinct, find_distinct_texts, new_bytes
from rbstorage.store.rows.plan import WritePlan
from rbstorage.store.rows.schema import Schema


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
    if len(rows) <= 1 or rows.tobytes() == np.arange(rows[0], rows[0] + len(rows)).tobytes():
        start = int(rows[0]) if len(rows) else 0
        return slice(start, start + len(rows))
    return rows


def _select(leaf: Leaf, row_count: int, kept: np.ndarray) -> Leaf:
    lead = leaf.values.shape[: leaf.values.ndim - len(leaf.field.shape)] or (row_count,)
    return Leaf(leaf.field, leaf.values[np.unravel_index(kept, lead)])


class Planes(NamedTuple):
    """The plan of a write, and by kind its distinct planes."""

    plan: WritePlan
    by_kind: dict[int, Distinct]


def find_planes(write: Write, schema: Schema, allocate: Allocate = new_bytes) -> Planes | None:
    """None if the batch has a key that `schema` lacks. `allocate` gives memory for the planes."""
    batch, rows = write.batch, len(write.rows)
    plan = schema.plan_for(tuple(batch))
    if plan is None:
        return None
    for (given, _), stored in zip(batch.values(), plan.fields, strict=True):
        if given is not stored and (given.dtype, given.shape) != (stored.dtype, stored.shape):
            raise mismatch(stored, given.dtype, given.shape)
    by_kind = {}
    for number, plane, columns, _, lags in plan.kinds:
        arrays = []
        for column in columns:
            values, layout = batch[column.field.key].values, column.layout
            arrays.append(layout.arrange(values, len(column.field.shape)) if layout else values)
        if plane[1]:
            by_kind[number] = find_distinct(arrays, rows, plane, lags, allocate)
        else:
            by_kind[number] = find_distinct_texts(arrays, rows)
    return Planes(plan, by_kind)


def column_values(
    write: Write, plan: WritePlan, ids: dict[int, np.ndarray]
) -> dict[int, np.ndarray]:
    """By column number, the rows to store. `ids` has, for each kind, those of each row's planes."""
    count, values = (len(write.rows),), {}
    for (given, array), column in zip(write.batch.values(), plan.columns, strict=True):
        if column.kind is None:
            is_flat = array.ndim == len(given.shape) + 1
            values[column.number] = array if is_flat else array.reshape(count + given.shape)
    for number, _, columns, parts, _ in plan.kinds:
        for column, part in zip(columns, parts, strict=True):
            values[column.number] = ids[number][:, part]
    return values
