"""Which shards get the rows that are written through the whole buffer.

Slices are taken within a shard, so rows that follow each other in time must do so there too. With
`ndim=1` the writer therefore changes shards only where an episode ends. With more, each environment
has one shard for good.
"""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch

from rbstorage.adapter.episodes import TRAJECTORY_IDS
from rbstorage.errors import SchemaError, warn

# Each piece stores its first stack of frames again.
_FEWEST_ROWS_IN_A_PIECE = 64


class Router:
    """`serving` gives the shards that would take a write now."""

    def __init__(self, shard_count: int, shard_rows: int, serving: Callable[[], list[int]]) -> None:
        self._shard_rows, self._serving = shard_rows, serving
        self._given = [0] * shard_count
        # The shard of the episode that is under way, and that episode's rows so far.
        self._current: int | None = None
        self._episode_rows, self._last_id = 0, None

    def by_episodes(self, rows: Any) -> Iterator[tuple[int, Any]]:
        """Each piece and its shard. A piece counts as written once the next is asked for."""
        ids = rows.get(TRAJECTORY_IDS, None)
        if ids is not None and len(rows) and self._last_id not in (None, ids[0].tolist()):
            self._current, self._episode_rows = None, 0
        ends, start = _episode_ends(rows), 0
        share = -(-len(rows) // len(self._given))
        most = max(share, min(_FEWEST_ROWS_IN_A_PIECE, self._shard_rows))
        while start < len(rows):
            later = ends[ends > start]
            within = later[later <= start + most]
            stop = int(within[-1] if len(within) else later[0] if len(later) else len(rows))
            if self._current is None:
                self._current = min(self._serving() or [0], key=self._given.__getitem__)
            yield self._current, rows[start:stop]
            self._given[self._current] += stop - start
            self._note_piece(stop - start, ends_episode=len(later) > 0)
            self._last_id, start = None if ids is None else ids[stop - 1].tolist(), stop

    def _note_piece(self, rows: int, *, ends_episode: bool) -> None:
        if ends_episode:
            self._current, self._episode_rows = None, 0
            return
        before, self._episode_rows = self._episode_rows, self._episode_rows + rows
        if before <= self._shard_rows < self._episode_rows and len(self._given) > 1:
            warn(
                f"An episode has gone on for over {self._shard_rows:,} rows. It stays in shard "
                f"{self._current}, and now overwrites itself there. To spread it, write to each of "
                "rb.shards in turn."
            )

    def by_environments(self, rows: Any) -> Iterator[tuple[int, Any]]:
        if len(rows) % len(self._given):
            raise SchemaError(
                f"{len(rows):,} environments cannot be divided evenly among {len(self._given)} "
                "shards. Nothing was written. Change shard_count, or write to rb.shards[number]."
            )
        return enumerate(rows.chunk(len(self._given), 0))


def _episode_ends(rows: Any) -> np.ndarray:
    """The positions after each episode's last row. Rows that tell of no episodes each are one."""
    done, ids = rows.get(("next", "done"), None), rows.get(TRAJECTORY_IDS, None)
    is_last = torch.full([len(rows)], done is None and ids is None)
    if done is not None and len(rows):
        is_last |= done.reshape(len(rows), -1).bool().all(-1).cpu()
    if ids is not None and len(rows) > 1:
        is_last[:-1] |= (ids[1:] != ids[:-1]).reshape(len(rows) - 1, -1).any(-1).cpu()
    return np.flatnonzero(is_last.numpy()) + 1
