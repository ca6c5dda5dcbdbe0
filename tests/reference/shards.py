"""Finding the shards of ids."""

from collections.abc import Iterator, Sequence

import numpy as np

from rbstorage.kernel import StoredPlanes


class ShardTable:
    def __init__(self, sources: Sequence[StoredPlanes]) -> None:
        self._sources = sources
        self.first_ids = np.array([source.first_id for source in sources], np.int64)

    def runs(self, ids: np.ndarray) -> Iterator[tuple[StoredPlanes | None, slice]]:
        """Each stretch of `ids` that is in one source, or in none."""
        numbers = self.first_ids.searchsorted(ids, "right") - 1
        ends = np.array([*(each.first_id + each.planes for each in self._sources), 0], np.int64)
        numbers[ids >= ends[numbers]] = -1
        starts = np.flatnonzero(np.diff(numbers, prepend=-2)).tolist()
        for start, stop in zip(starts, [*starts[1:], len(ids)], strict=False):
            yield self._sources[numbers[start]] if numbers[start] >= 0 else None, slice(start, stop)


def shard_table(sources: Sequence[StoredPlanes]) -> ShardTable:
    return ShardTable(sources)


def mark(ids: np.ndarray, ranges: np.ndarray, marks: np.ndarray) -> None:
    if len(ranges):
        first_ids, counts, first_marks = ranges[ranges[:, 0].searchsorted(ids, "right") - 1].T
        is_inside = (ids >= first_ids) & (ids - first_ids < counts)
        marks[(first_marks + ids - first_ids)[is_inside]] = True
