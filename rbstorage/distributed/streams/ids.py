"""Replacing the trajectory ids that would join one stream's episode to another's.

Every collector counts its ids from 0. An id is stored as it was given, unless the shard's sampler
would take it for that of another episode.
"""

import collections
import itertools
from typing import NamedTuple

import numpy as np

from rbstorage.format.schema import Key, show_key


def apart_from_neighbours(ids: np.ndarray, starts: np.ndarray, last: np.ndarray) -> np.ndarray:
    """Return ids that change along time exactly where `starts` is true.

    `ids` is `[time, envs, values]`, `starts` is `[time, envs]`, and `last` has the stored ids of
    the time step before. Two values are enough for this, so no type of id is too small.
    """
    stored = np.empty_like(ids)
    changes = (np.flatnonzero(starts[1:].any(1)) + 1).tolist()
    for start, stop in itertools.pairwise([0, *changes, len(ids)]):
        given = ids[start]
        own = np.where((given == last).all(-1, keepdims=True), _other_than(given), given)
        stored[start:stop] = last = np.where(starts[start, :, None], own, last)
    return stored


def _other_than(ids: np.ndarray) -> np.ndarray:
    """Return other ids of the same type, far from those that a collector gives next."""
    if ids.dtype.kind == "b":
        return ~ids
    if ids.dtype.kind in "iu":
        return ids ^ ids.dtype.type(1 << min(8 * ids.itemsize - 2, 30))
    return np.where(ids == 0, -1, -ids).astype(ids.dtype)


class _Episode(NamedTuple):
    stream: bytes
    given_id: int


class UniqueIds:
    """For `fragmented=True`, which joins all rows with one id, wherever they are in the shard."""

    def __init__(self, key: Key, stream: bytes, ids: np.ndarray, rows_written: int) -> None:
        """`ids` are those of the stored rows, oldest first, which count as rows of `stream`."""
        self._key, limits = key, np.iinfo(ids.dtype)
        self._spares = range(min(limits.max, 2**31 - 1), limits.min - 1, -1)
        self._next_spare = 0
        # By stored id: its episode, and the count of written rows after its newest row.
        self._uses = collections.OrderedDict[int, tuple[_Episode, int]]()
        self._stored_ids: dict[_Episode, int] = {}
        self._streams: set[bytes] = set()
        self.note_written(stream, ids, ids, rows_written, len(ids))

    def has_only(self, stream: bytes) -> bool:
        """Whether no other stream has ever written here, so that no id has been replaced."""
        return self._streams <= {stream}

    def choose(self, stream: bytes, ids: np.ndarray, replaced_rows: int) -> np.ndarray:
        """Return the ids to store. With this write, the ring will have replaced that many rows.

        Raises:
            ValueError: if the type of the ids has too few values for the shard's episodes.
        """
        distinct, places = np.unique(ids, return_inverse=True)
        chosen = {each: self._stored_ids.get(_Episode(stream, each)) for each in distinct.tolist()}
        taken = set(chosen.values())

        def is_free(stored: int) -> bool:
            is_held = stored in self._uses and self._uses[stored][1] > replaced_rows
            return not is_held and stored not in taken

        for given in [given for given, stored in chosen.items() if stored is None]:
            spares = (self._take_spare() for _ in range(len(self._uses) + len(taken) + 1))
            stored = next(filter(is_free, itertools.chain([given], spares)), None)
            if stored is None:
                raise ValueError(
                    f"{show_key(self._key)} is {ids.dtype}, which tells {len(self._spares):,} "
                    "episodes apart, but this shard would hold more. Nothing was written to it. "
                    "Use int64 ids, or more shards."
                )
            chosen[given] = stored
            taken.add(stored)
        return np.array(list(chosen.values()), ids.dtype)[places].reshape(ids.shape)

    def _take_spare(self) -> int:
        spare = self._spares[self._next_spare]
        self._next_spare = 0 if spare == self._spares[-1] else self._next_spare + 1
        return spare

    def note_written(
        self, stream: bytes, given: np.ndarray, stored: np.ndarray, rows_written: int, length: int
    ) -> None:
        """`rows_written` and `length` are the store's, after the write."""
        given, stored = given.reshape(-1)[::-1], stored.reshape(-1)[::-1]
        if len(given) and len(self._streams) < 2:
            self._streams.add(stream)
        for age in sorted(np.unique(stored, return_index=True)[1].tolist(), reverse=True):
            episode, stored_id = _Episode(stream, int(given[age])), int(stored[age])
            self._forget(stored_id)
            self._uses[stored_id] = episode, rows_written - age
            self._stored_ids[episode] = stored_id
        while self._uses and self._uses[next(iter(self._uses))][1] <= rows_written - length:
            self._forget(next(iter(self._uses)))

    def _forget(self, stored_id: int) -> None:
        if stored_id in self._uses:
            del self._stored_ids[self._uses.pop(stored_id)[0]]
