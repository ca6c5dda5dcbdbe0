"""Which shards get the rows that are written through the whole buffer.

Slices are taken within a shard, so rows that follow each other in time must do so there too. With
`ndim=1` each episode therefore has one shard, from its first row to its last, in however many
writes they come. With more, each environment has one shard for good.

A *run* is the rows of one episode that lie next to each other in a write.
"""

import collections
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from rbstorage.errors import SchemaError, warn
from rbstorage.format.schema import Key

# Rows that tell of no episodes are cut into runs, and each stores its first stack of frames again.
_FEWEST_ROWS_IN_A_RUN = 64
# Without end flags every episode seems unfinished, so the oldest are forgotten.
MOST_UNFINISHED = 2**16


class Run(NamedTuple):
    rows: range
    # Its trajectory id, or None if the rows have none.
    episode: bytes | None
    is_last: bool


class _Unfinished(NamedTuple):
    shard: int
    rows: int


class Router:
    """For `ndim=1`. Only `note_written` changes it, so a write that fails can be made again."""

    def __init__(
        self,
        shard_count: int,
        shard_rows: int,
        keys: tuple[Sequence[Any], Sequence[Any]],
        serving: Callable[[], list[int]],
    ) -> None:
        """`keys` are those of ids and of end flags. `serving` gives the shards that answer now."""
        self._shard_rows, self._serving = shard_rows, serving
        self._id_keys, self._flag_keys = ([_as_tuple(key) for key in each] for each in keys)
        self._given = [0] * shard_count
        self._last_episodes: list[bytes | None] = [None] * shard_count
        self._unfinished = collections.OrderedDict[bytes | None, _Unfinished]()

    @property
    def keys(self) -> list[Key]:
        return self._id_keys + self._flag_keys

    def runs_of(self, rows: Any) -> list[Run]:
        if not (count := len(rows)):
            return []
        ids, flags = _values(rows, self._id_keys)[:1], _values(rows, self._flag_keys)
        is_last = np.zeros(count, bool)
        for flag in flags:
            is_last |= flag.all(-1)
        if not ids and not flags:
            share = -(-count // len(self._given))
            length = max(share, min(_FEWEST_ROWS_IN_A_RUN, self._shard_rows))
            is_last[length - 1 :: length] = is_last[-1] = True
        ends_run = is_last.copy()
        ends_run[-1] = True
        for each in ids:
            ends_run[:-1] |= (each[1:] != each[:-1]).any(-1)
        stops = (np.flatnonzero(ends_run) + 1).tolist()
        return [
            Run(range(start, stop), ids[0][start].tobytes() if ids else None, is_last[stop - 1])
            for start, stop in zip([0, *stops], stops, strict=False)
        ]

    def route(self, rows: Any) -> dict[int, list[Run]]:
        """The runs for each shard.

        A new episode goes to the shard that has the fewest of this write's unfinished episodes,
        which are environments that will go on writing. Among equals, to that with the fewest rows.
        """
        runs, routed = self.runs_of(rows), collections.defaultdict(list)
        given, last_episodes = self._given.copy(), self._last_episodes.copy()
        serving = self._serving() or range(len(given))
        known = (run.episode for run in runs if run.episode in self._unfinished)
        shard_of = {episode: self._unfinished[episode].shard for episode in known}
        busy = collections.Counter(shard_of.values())
        for run in runs:
            if run.episode not in shard_of:
                # Next to an earlier episode with the same id, it would look like a part of it.
                apart = [n for n in serving if not run.episode or last_episodes[n] != run.episode]
                shard_of[run.episode] = min(apart or serving, key=lambda n: (busy[n], given[n]))
                busy[shard_of[run.episode]] += 1
            number = shard_of[run.episode]
            routed[number].append(run)
            given[number], last_episodes[number] = given[number] + len(run.rows), run.episode
            if run.is_last:
                busy[shard_of.pop(run.episode)] -= 1
        return dict(routed)

    def note_written(self, number: int, runs: list[Run]) -> None:
        for run in runs:
            self._given[number] += len(run.rows)
            self._last_episodes[number] = run.episode
            earlier, rows_before = self._unfinished.get(run.episode), 0
            if earlier is not None and earlier.shard == number:
                rows_before = self._unfinished.pop(run.episode).rows
            if not run.is_last:
                self._unfinished[run.episode] = _Unfinished(number, rows_before + len(run.rows))
                self._warn_if_too_long(number, rows_before, rows_before + len(run.rows))
        while len(self._unfinished) > MOST_UNFINISHED:
            self._unfinished.popitem(last=False)

    def note_resumed(self, number: int, rows: int, latest: Any) -> None:
        """`latest` has `keys` for the last of the shard's `rows`."""
        self.note_written(number, self.runs_of(latest))
        self._given[number] = rows

    def _warn_if_too_long(self, number: int, rows_before: int, rows: int) -> None:
        if rows_before <= self._shard_rows < rows and len(self._given) > 1:
            warn(
                f"An episode has gone on for over {self._shard_rows:,} rows. It stays in shard "
                f"{number}, and now overwrites itself there. To spread it, write to each of "
                "rb.shards in turn."
            )


def places_of(runs: list[Run]) -> slice | torch.Tensor:
    """A slice where it can be, since that copies nothing."""
    first, stop = runs[0].rows.start, runs[-1].rows.stop
    if sum(len(run.rows) for run in runs) == stop - first:
        return slice(first, stop)
    return torch.tensor([row for run in runs for row in run.rows])


def by_environments(rows: Any, shard_count: int) -> dict[int, Any]:
    if len(rows) % shard_count:
        raise SchemaError(
            f"{len(rows):,} environments cannot be divided evenly among {shard_count} shards. "
            "Nothing was written. Change shard_count, or write to rb.shards[number]."
        )
    return dict(enumerate(rows.chunk(shard_count, 0)))


def _as_tuple(key: Any) -> Key:
    return (key,) if isinstance(key, str) else tuple(key)


def _values(rows: Any, keys: list[Key]) -> list[np.ndarray]:
    """Of the keys that are present as tensors, with one axis for the rows and one for the rest."""
    found = [each for key in keys if isinstance(each := rows.get(key, None), torch.Tensor)]
    wide = (each.double() if each.is_floating_point() else each.long() for each in found)
    return [each.detach().reshape(len(rows), -1).cpu().numpy() for each in wide]
