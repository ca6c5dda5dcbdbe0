"""What a write of some keys needs from the schema, worked out once for all such writes."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from rbstorage.format.manifest import Column, Manifest
from rbstorage.format.schema import is_next


class KindPlan(NamedTuple):
    """The keys whose planes are of one kind. Their planes, in this order, make one row of ids."""

    number: int
    # The axes and the bytes of a plane; None for text.
    plane: tuple[int, int] | None
    columns: list[Column]
    # For each column, its part of that row.
    parts: list[slice]
    # For `kernel.find_distinct`.
    lags: np.ndarray


class WritePlan:
    def __init__(self, columns: Sequence[Column], manifest: Manifest) -> None:
        """`columns` are in the order of the write's keys."""
        self.fields = [column.field for column in columns]
        self.numbers = [column.number for column in columns]
        # Of each column of values: its number, its axes, and the shape of a row.
        self.dense = [
            (c.number, len(c.row_shape) + 1, c.row_shape) for c in columns if c.kind is None
        ]
        numbers = sorted({column.kind for column in columns if column.kind is not None})
        self.kinds = [_plan_kind(number, columns, manifest) for number in numbers]
        # By kind, the share of the last write's planes that were distinct. It is only a hint.
        self.shares = dict.fromkeys(numbers, 0.25)


def _plan_kind(number: int, given: Sequence[Column], manifest: Manifest) -> KindPlan:
    """A step earlier, a plane under "next" was in the same row, under the key without "next".

    Any other was in its own place in the previous time step.
    """
    own = (column for column in given if column.kind == number)
    columns = sorted(own, key=lambda column: is_next(column.field.key))
    edges = np.cumsum([0, *(column.row_shape[0] for column in columns)]).tolist()
    parts = {c.field.key: slice(*edges[at : at + 2]) for at, c in enumerate(columns)}
    lags = np.full(edges[-1], manifest.width * edges[-1])
    for key, part in parts.items():
        earlier = parts.get(key[1:]) if is_next(key) else None
        if earlier and earlier.stop <= part.start and len(lags[earlier]) == len(lags[part]):
            lags[part] = part.start - earlier.start
    kind = manifest.kinds[number]
    plane = (len(kind.shape), kind.plane_bytes) if kind.plane_bytes else None
    return KindPlan(number, plane, columns, [*parts.values()], lags)
