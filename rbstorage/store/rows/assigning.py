"""Writing to a mapped column, so that a full disk is an error and never a signal or a hang."""

import math
import operator
from collections.abc import Callable, Collection, Sequence

import numpy as np

from rbstorage.format.manifest import Column
from rbstorage.pool import NoRoom
from rbstorage.store.capacity.budget import Budget
from rbstorage.system.mmap import PAGE_BYTES

Where = slice | np.ndarray


def assigner(budget: Budget) -> Callable[..., None]:
    """How to set rows now, once their space has been made sure of."""
    return assign_singly if budget.is_full_and_copies_on_write() else operator.setitem


def make_sure_of(array: np.ndarray, where: Where, budget: Budget) -> None:
    """Raise NoRoom unless the rows `where` can be written."""
    if array.size and not budget.rewrites_in_place:
        for run in runs_of(where, PAGE_BYTES // array[:1].nbytes):
            budget.before_writing(array[run])


def set_rows(array: np.ndarray, where: Where, values: np.ndarray | int, budget: Budget) -> None:
    """`array[where] = values`. Raises NoRoom, and has then changed nothing."""
    make_sure_of(array, where, budget)
    assigner(budget)(array, where, values)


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


def assign_singly(array: np.ndarray, where: Where, values: np.ndarray | int) -> None:
    """`array[where] = values`, an element at a time, so that no instruction stores to two pages.

    On a full btrfs, making one page writable flushes the others and protects them again. An
    instruction that needs two would fault on each in turn for ever. Alternate elements are not
    contiguous, so numpy does not use `memcpy` for them.
    """
    rows = len(array[where]) if isinstance(where, slice) else len(where)
    given, row_size = np.broadcast_to(values, (rows, *array.shape[1:])), math.prod(array.shape[1:])
    for part in (slice(0, None, 2), slice(1, None, 2)):
        if isinstance(where, slice):
            array[where].reshape(-1)[part] = given.reshape(-1)[part]
        else:
            array.reshape(len(array), row_size)[where, part] = given.reshape(rows, row_size)[
                :, part
            ]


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
