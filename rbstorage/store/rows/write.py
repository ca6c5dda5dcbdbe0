"""A write as the adapter hands it over, and what can be worked out from it without the lock."""

from operator import attrgetter
from typing import NamedTuple

import numpy as np

from rbstorage.format.schema import Batch, Leaf, mismatch
from rbstorage.format.state import Tally
from rbstorage.kernel import Allocate, Distinct, find_distinct, find_distinct_texts, new_bytes
from rbstorage.store.rows.plan import WritePlan
from rbstorage.store.rows.schema import Schema

_FIELD, _VALUES = attrgetter("field"), attrgetter("values")


class Before(NamedTuple):
    """What it takes to undo a write."""

    tally: Tally
    # By column number, what its rows held. Empty if it replaced none.
    values: dict[int, np.ndarray]
    # How far compaction had got. Any more of it may free the planes that `values` refer to.
    upkeep: tuple[int, int]


class Write:
    """Values for flat row numbers. Among duplicates the last wins.

    `step_shape` is the axes after the first, for a storage of more than one. If the rows are
    `whole`, keys that are missing become zero, and the length grows. Otherwise it is a patch.
    """

    # The last row becomes the store's last step, from which a resumed writer goes on.
    moves_cursor = False
    # If so, the store notes in `before` what the write replaces.
    is_undoable = False
    before: Before | None = None
    # An undoable first write has replaced an earlier run's store, whose files are still there.
    has_replaced_store = False
    # Set once the write is certain to land, even if it then raises KeyboardInterrupt.
    landed = False

    def __init__(
        self, rows: np.ndarray, batch: Batch, step_shape: tuple[int, ...] = (), whole: bool = True
    ) -> None:
        self.rows = rows = rows.flatten().astype(np.int64, copy=False)
        self.batch, self.step_shape, self.whole = batch, step_shape, whole
        self.given_rows = count = len(rows)
        # The rows lie from `low` up to, but not including, `high`.
        self.low: int = rows.item(0) if count else 0
        self.high = self.low + count
        self.where: slice | np.ndarray = slice(self.low, self.high)
        if count > 1 and rows.tobytes() != np.arange(self.low, self.high).tobytes():
            self._scatter()

    def _scatter(self) -> None:
        rows = self.rows
        ordered, from_end = np.unique(rows[::-1], return_index=True)
        if len(ordered) < len(rows):
            kept = np.sort(len(rows) - 1 - from_end)
            self.batch = {key: _select(leaf, len(rows), kept) for key, leaf in self.batch.items()}
            self.rows = rows[kept]
        self.where, self.low, self.high = self.rows, int(ordered[0]), int(ordered[-1]) + 1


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
    # Fields that are the schema's own, as they usually are, compare at once.
    if (fields := list(map(_FIELD, batch.values()))) != plan.fields:
        for given, stored in zip(fields, plan.fields, strict=True):
            if (given.dtype, given.shape) != (stored.dtype, stored.shape):
                raise mismatch(stored, given.dtype, given.shape)
    by_kind = {}
    for kind in plan.kinds:
        arrays = []
        for column in kind.columns:
            values, layout = batch[column.field.key].values, column.layout
            arrays.append(layout.arrange(values, len(column.field.shape)) if layout else values)
        if kind.plane is None:
            by_kind[kind.number] = find_distinct_texts(arrays, rows)
            continue
        found = find_distinct(
            arrays, rows, kind.plane, kind.lags, plan.shares[kind.number], allocate
        )
        by_kind[kind.number] = found
        plan.shares[kind.number] = len(found.planes) / (found.which.size or 1)
    return Planes(plan, by_kind)


def column_values(
    write: Write, plan: WritePlan, ids: dict[int, np.ndarray]
) -> dict[int, np.ndarray]:
    """By column number, the rows to store. `ids` has, for each kind, those of each row's planes."""
    values = dict(zip(plan.numbers, map(_VALUES, write.batch.values()), strict=True))
    for number, ndim, shape in plan.dense:
        if values[number].ndim != ndim:
            values[number] = values[number].reshape(len(write.rows), *shape)
    for number, _, columns, parts, _ in plan.kinds:
        for column, part in zip(columns, parts, strict=True):
            values[column.number] = ids[number][:, part]
    return values
