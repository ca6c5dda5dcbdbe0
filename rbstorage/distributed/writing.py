"""Writing through the whole buffer: which shards get the rows, each of them once.

Slices are taken within a shard, so rows that follow each other in time must do so there too. With
`ndim=1` each episode therefore has one shard, from its first row to its last, in however many
writes they come. With more, each environment has one shard for good.

A *run* is the rows of one episode that lie next to each other in a write.
"""

import collections
import itertools
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch

from rbstorage.distributed import batches
from rbstorage.distributed.sampling import Indices
from rbstorage.distributed.shard import ShardBuffer, results_of
from rbstorage.distributed.streams.stream import Stream, Token
from rbstorage.errors import SchemaError, warn
from rbstorage.format.schema import Key

# Rows that tell of no episodes are cut into runs, and each stores its first stack of frames again.
_FEWEST_ROWS_IN_A_RUN = 64
# Without end flags every episode seems unfinished, so the oldest are forgotten.
_MOST_UNFINISHED = 2**16


class TrajectoryRun(NamedTuple):
    rows: range
    # Its trajectory id, or None if the rows have none.
    episode: bytes | None
    is_last: bool


class _Unfinished(NamedTuple):
    shard: int
    rows: int


class Router:
    """For `ndim=1`. `route` plans a write, and `note_written` counts the parts that landed."""

    def __init__(
        self,
        shard_count: int,
        shard_rows: int,
        keys: tuple[list[Key], list[Key]],
        serving: Callable[[], list[int]],
    ) -> None:
        """`keys` are those of ids and of end flags. `serving` gives the shards that answer now."""
        self._shard_rows, self._serving = shard_rows, serving
        self._id_keys, self._flag_keys = keys
        self._given = [0] * shard_count
        # For each shard, the id of its last episode and the rows that it has of it.
        self._last_episodes: list[bytes | None] = [None] * shard_count
        self._last_lengths = [0] * shard_count
        self._previous_shard: int | None = None
        self._unfinished = collections.OrderedDict[bytes | None, _Unfinished]()

    @property
    def keys(self) -> list[Key]:
        return self._id_keys + self._flag_keys

    def runs_of(self, rows: Any) -> list[TrajectoryRun]:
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
            TrajectoryRun(
                range(start, stop), ids[0][start].tobytes() if ids else None, is_last[stop - 1]
            )
            for start, stop in zip([0, *stops], stops, strict=False)
        ]

    def route(self, rows: Any) -> dict[int, list[TrajectoryRun]]:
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
                choice = self._shards_for(run, serving, last_episodes)
                shard_of[run.episode] = min(choice, key=lambda n: (busy[n], given[n]))
                busy[shard_of[run.episode]] += 1
            number = self._previous_shard = shard_of[run.episode]
            routed[number].append(run)
            given[number], last_episodes[number] = given[number] + len(run.rows), run.episode
            if run.is_last:
                busy[shard_of.pop(run.episode)] -= 1
        return dict(routed)

    def _shards_for(
        self, run: TrajectoryRun, serving: Sequence[int], last_episodes: list[bytes | None]
    ) -> Sequence[int]:
        """Neighbouring rows with one id are one trajectory to a sampler, whatever their flags.

        So if the previous run had this id, use its shard. Otherwise avoid the shards whose last
        rows have this id.
        """
        if run.episode is None:
            return serving
        if self._previous_shard is not None and last_episodes[self._previous_shard] == run.episode:
            return [self._previous_shard]
        return [number for number in serving if last_episodes[number] != run.episode] or serving

    def note_written(self, number: int, runs: list[TrajectoryRun]) -> None:
        for run in runs:
            earlier, rows_before = self._unfinished.get(run.episode), 0
            if earlier is not None and earlier.shard == number:
                rows_before = self._unfinished.pop(run.episode).rows
            elif run.episode is not None and run.episode == self._last_episodes[number]:
                rows_before = self._last_lengths[number]
            rows = rows_before + len(run.rows)
            self._given[number] += len(run.rows)
            self._last_episodes[number], self._last_lengths[number] = run.episode, rows
            if not run.is_last:
                self._unfinished[run.episode] = _Unfinished(number, rows)
            if not run.is_last or run.episode is not None:
                self._warn_if_too_long(number, rows_before, rows)
        while len(self._unfinished) > _MOST_UNFINISHED:
            self._unfinished.popitem(last=False)

    def note_resumed(self, number: int, rows: int, latest: Any) -> None:
        """`latest` has `keys` for the last of the shard's `rows`."""
        self.note_written(number, self.runs_of(latest))
        self._given[number] = rows

    def _warn_if_too_long(self, number: int, rows_before: int, rows: int) -> None:
        if rows_before <= self._shard_rows < rows and len(self._given) > 1:
            warn(
                f"An episode has gone on for over {self._shard_rows:,} rows. It stays in shard "
                f"{number}, and now overwrites itself there. To spread the rows, end it "
                "with a flag or a new id."
            )


@dataclass
class _Write:
    token: Token
    # By shard: its places on the batch's first axis, its runs, and its indices once it has them.
    places: dict[int, slice | torch.Tensor]
    runs: dict[int, list[TrajectoryRun]]
    indices: dict[int, torch.Tensor] = field(default_factory=dict)
    # By shard: the places in its part where a row does not follow the stream's row before it.
    gaps: dict[int, list[int]] = field(default_factory=dict)

    @property
    def last_shard(self) -> int | None:
        """The shard that gets the last row, where `ndim` is 1."""
        return max(self.runs, key=lambda number: self.runs[number][-1].rows.stop, default=None)


class _LastWrite(threading.local):
    write: _Write | None = None


class ShardWriter:
    """If a write fails and the next has the same rows, that one finishes it and repeats no part."""

    def __init__(self, shards: Sequence[ShardBuffer], indices: Indices, router: Router) -> None:
        self._shards, self._indices, self._router = shards, indices, router
        self._lock, self._stream, self._last = threading.Lock(), Stream(), _LastWrite()

    def extend(self, data: Any, options: dict[str, Any]) -> torch.Tensor:
        with self._lock, self._stream.writing(data) as token:
            write = self._last.write
            if write is None or write.token != token:
                write = self._plan(data, token, write)
            if 0 not in data.shape:
                self._last.write = write
            self._send(write, data, options)
        return self._index_of(write, data)

    def _plan(self, data: Any, token: Token, previous: _Write | None) -> _Write:
        if self._indices.ndim > 1:
            return _Write(token, _places_of_environments(len(data), len(self._shards)), {})
        runs = self._router.route(data)
        write = _Write(token, {number: _places_of(each) for number, each in runs.items()}, runs)
        for number, each in runs.items():
            write.gaps[number] = _gaps_in(each, previous is None or previous.last_shard == number)
        return write

    def _send(self, write: _Write, data: Any, options: dict[str, Any]) -> None:
        calls = {
            number: self._shards[number].submit_write(
                "extend", data[places], options, write.token, write.gaps.get(number, ())
            )
            for number, places in write.places.items()
            if number not in write.indices
        }
        for number, index in results_of(calls):
            write.indices[number] = self._indices.shifted(index, number)
            self._router.note_written(number, write.runs.get(number, []))

    def _index_of(self, write: _Write, data: Any) -> torch.Tensor:
        if (ndim := self._indices.ndim) > 1:
            # As torchrl orders them: by time step, and then by environment.
            parts = [write.indices[n].view(data.shape[ndim - 1], -1, ndim) for n in write.places]
            return torch.cat(parts, 1).flatten(0, 1)
        index = torch.zeros(len(data), dtype=torch.int64)
        for number, places in write.places.items():
            index[places] = write.indices[number]
        return index

    def find_unfinished_episodes(self) -> None:
        """Tell the router how the resumed shards end, so that episodes go on where they were."""
        if self._indices.ndim > 1:
            return
        arguments = ("latest_rows", self._router.keys, _MOST_UNFINISHED)
        calls = {number: shard.submit(*arguments) for number, shard in enumerate(self._shards)}
        with self._lock:
            for number, (rows, latest) in results_of(calls):
                self._router.note_resumed(number, rows, batches.unpack(latest))


def _gaps_in(runs: list[TrajectoryRun], has_previous_row: bool) -> list[int]:
    """Return the places in a shard's part before which rows have gone to another shard.

    `has_previous_row` says whether this shard got the last row of the write before.
    """
    places = itertools.accumulate((len(run.rows) for run in runs), initial=0)
    stops = [0 if has_previous_row else None, *(run.rows.stop for run in runs)]
    triples = zip(places, stops, runs, strict=False)
    return [place for place, stop, run in triples if run.rows.start != stop]


def _places_of(runs: list[TrajectoryRun]) -> slice | torch.Tensor:
    """A slice where it can be, since that copies nothing."""
    first, stop = runs[0].rows.start, runs[-1].rows.stop
    if sum(len(run.rows) for run in runs) == stop - first:
        return slice(first, stop)
    return torch.tensor([row for run in runs for row in run.rows])


def _places_of_environments(count: int, shard_count: int) -> dict[int, slice | torch.Tensor]:
    share, rest = divmod(count, shard_count)
    if rest:
        raise SchemaError(
            f"{count:,} environments cannot be divided evenly among {shard_count} shards. "
            "Nothing was written. Change shard_count, or write to rb.shards[number]."
        )
    return {number: slice(number * share, (number + 1) * share) for number in range(shard_count)}


def _values(rows: Any, keys: list[Key]) -> list[np.ndarray]:
    """Of the keys that are present as tensors, with one axis for the rows and one for the rest."""
    found = [each for key in keys if isinstance(each := rows.get(key, None), torch.Tensor)]
    wide = (each.double() if each.is_floating_point() else each.long() for each in found)
    return [each.detach().reshape(len(rows), -1).cpu().numpy() for each in wide]
