"""Plane ids. An id names a shard by its serial, and a slot in it.

Serials are never reused, so an id always means the same plane. The ids of one shard are
consecutive numbers, in the order of their slots.
"""

from collections.abc import Iterable, Iterator
from typing import TypeVar

import numpy as np

ID = np.dtype("<i8")
# An all-zero plane, or a missing value. It has no shard.
ZERO_ID = 0
SLOT_BITS = 24
MAX_SLOTS = 1 << SLOT_BITS
LAST_ID = 2**63 - 1

_PAST_EVERY_SERIAL = 2**62
Ids = TypeVar("Ids", int, np.ndarray)


def first_id(serial: int) -> int:
    return serial << SLOT_BITS


def serial_of(ids: Ids) -> Ids:
    return ids >> SLOT_BITS


def slot_of(ids: Ids) -> Ids:
    return ids & (MAX_SLOTS - 1)


def by_serial(sorted_ids: np.ndarray) -> Iterator[tuple[int, slice]]:
    """Each shard's serial, and its stretch of `sorted_ids`."""
    serials = serial_of(sorted_ids)
    if not len(serials):
        return
    starts = [0, *((serials[1:] != serials[:-1]).nonzero()[0] + 1).tolist()]
    yield from zip(
        serials[starts].tolist(), map(slice, starts, [*starts[1:], len(serials)]), strict=True
    )


class IdLookup:
    """Finds the shards of many ids at once. Shards count from 1, and 0 is the zero id's."""

    def __init__(self, serials_and_planes: Iterable[tuple[int, int]]) -> None:
        """The serials must ascend."""
        rows = [(0, 1), *serials_and_planes, (_PAST_EVERY_SERIAL, 0)]
        self._serials, self._planes = np.array(rows).T.copy()

    def find(self, ids: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The number of each id's shard, and whether the id is one that no shard holds."""
        serials = serial_of(ids)
        numbers = self._serials.searchsorted(serials)
        is_unknown = (self._serials[numbers] != serials) | (slot_of(ids) >= self._planes[numbers])
        return numbers, is_unknown
