"""Endless rows from a recording."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator

import numpy as np
import torch
from tensordict import TensorDict

from benchmarks.recordings import Recording

BATCH_ROWS = 250


def stamp(images: np.ndarray, numbers: np.ndarray | int) -> None:
    """Write a number into the first 8 pixels of each plane; `numbers` broadcasts over planes."""
    images[..., 0, :8] = np.asarray(numbers, "<i8")[..., None].view(np.uint8)


def batches(recording: Recording, batch_rows: int = BATCH_ROWS) -> Iterator[TensorDict]:
    for start in range(0, len(recording), batch_rows):
        yield recording.rows(start, min(start + batch_rows, len(recording)))


class Replay:
    """Plays a recording lap after lap, each ending an episode.

    Later laps are stamped with their number, or a deduplicating storage would write nothing.
    All frames of a lap get the same stamp, so they differ from each other as the real ones do.
    With `distinct`, every plane gets a number of its own, so no two are equal even within a lap.
    """

    def __init__(self, recording: Recording, *, distinct: bool = False) -> None:
        truncated = recording.truncated.copy()
        truncated[-1] = True
        self._recording = dataclasses.replace(
            recording, frames=recording.frames.copy(), truncated=truncated
        )
        self._distinct = distinct
        self._start_lap(0)

    def _start_lap(self, lap: int) -> None:
        self._lap, self._position = lap, 0
        frames = self._recording.planes()
        if self._distinct:
            planes = np.arange(frames[..., 0, 0].size).reshape(frames.shape[:-2])
            stamp(frames, lap * planes.size + planes)
        elif lap:
            stamp(frames, lap)

    @property
    def taken(self) -> int:
        """The rows played or skipped so far."""
        return self._lap * len(self._recording) + self._position

    def skip_to(self, row: int) -> None:
        """Go forward to `row`, counted from the start of the first lap."""
        lap, position = divmod(row, len(self._recording))
        if lap != self._lap:
            self._start_lap(lap)
        self._position = position

    def take(self, row_count: int = BATCH_ROWS) -> TensorDict:
        if self._position == len(self._recording):
            self._start_lap(self._lap + 1)
        start, self._position = (
            self._position,
            min(self._position + row_count, len(self._recording)),
        )
        rows = self._recording.rows(start, self._position)
        rows["collector", "traj_ids"] += self._lap * (int(self._recording.episode[-1]) + 1)
        if len(rows) < row_count:
            return torch.cat([rows, self.take(row_count - len(rows))])
        return rows
