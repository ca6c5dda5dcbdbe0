"""From coordinates in the ring to flat row numbers."""

from collections.abc import Sequence
from typing import Any

import numpy as np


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
