"""Writing to a mapped column, so that a full disk is an error and never a signal or a hang."""

from collections.abc import Collection, Sequence

import numpy as np

from rbstorage import kernel
from rbstorage.format.manifest import Column
from rbstorage.pool import NoRoom
from rbstorage.store.capacity.budget import Budget
from rbstorage.system.mmap import PAGE_BYTES

Where = slice | np.ndarray


def make_sure_of(array: np.ndarray, where: Where, budget: Budget) -> None:
    """Raise NoRoom unless the rows `where` can be written."""
    if array.size and not budget.rewrites_in_place:
        for run in runs_of(where, PAGE_BYTES // array[:1].nbytes):
            budget.before_writing(array[run])


def set_rows(array: np.ndarray, where: Where, values: np.ndarray | int, budget: Budget) -> None:
    """`array[where] = values`. Raises NoRoom, and has then changed nothing."""
    make_sure_of(array, where, budget)
    assign(array, where, values, budget)


def assign(array: np.ndarray, where: Where, values: np.ndarray | int, budget: Budget) -> None:
    """`array[where] = values`, once the space has been made sure of."""
    if budget.rewrites_in_place or not array.size:
        array[where] = values
        return
    rows = np.arange(*where.indices(len(array))) if isinstance(where, slice) else where
    given = np.broadcast_to(values, (len(rows), *array.shape[1:])).astype(array.dtype, order="C")
    kernel.put_rows(array, array[:1].nbytes, np.ascontiguousarray(rows, np.int64), given)


def zero_rows(array: np.ndarray, start: int, stop: int, budget: Budget) -> None:
    """Only rows that are not zero already are touched. Raises NoRoom."""
    used = start + np.flatnonzero(array[start:stop].any(axis=1))
    for run in runs_of(used, gap=0):
        set_rows(array, run, 0, budget)


def unwritable(
    columns: Sequence[Column],
    arrays: Sequence[np.ndarray],
    where: Where,
    numbers: Collection[int],
    budget: Budget,
) -> dict[int, NoRoom]:
    """By number, the columns whose file system has no room to rewrite the rows `where`."""
    stuck = {}
    for number in (number for number in sorted(numbers) if not columns[number].in_ram):
        try:
            make_sure_of(arrays[number], where, budget)
        except NoRoom as shortage:
            stuck[number] = shortage
    return stuck


def runs_of(where: Where, gap: int) -> list[slice]:
    """Stretches that cover the rows `where`. Two are joined if at most `gap` rows lie between."""
    if isinstance(where, slice):
        return [where]
    rows = np.sort(where)
    if not len(rows):
        return []
    ends = (np.diff(rows) > gap + 1).nonzero()[0]
    starts, stops = rows[np.r_[0, ends + 1]], rows[np.r_[ends, -1]] + 1
    return list(map(slice, starts.tolist(), stops.tolist()))
