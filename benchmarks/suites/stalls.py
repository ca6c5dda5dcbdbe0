"""The worst write over the median, in CPU time, when rows are overwritten at random."""

from __future__ import annotations

import contextlib
import gc
import time
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from tensordict import TensorDict

from benchmarks.checks import check_rows
from benchmarks.contenders import DEFAULT, line_up
from benchmarks.recordings import SEED, STACK
from benchmarks.replay import BATCH_ROWS, stamp
from benchmarks.report import Report, Table, Target, number
from benchmarks.scale import Scale

_NOISE_SHAPE = (4096, 32, 32)
_OVERWRITES_A_ROW = 2
_CHECK_STRIDE = 97


class _Stream:
    """Steps of one endless episode of noise, which does not compress, so compaction moves most."""

    def __init__(self, capacity: int) -> None:
        self._noise = np.random.default_rng(SEED).integers(0, 256, _NOISE_SHAPE, np.uint8)
        self._written = 0
        self.step_of_row = np.zeros(capacity, np.int64)

    def rows(self, steps: np.ndarray) -> TensorDict:
        times = steps[:, None] + np.arange(STACK + 1)
        images = self._noise[times % len(self._noise)]
        stamp(images, times)
        stacks = torch.from_numpy(images)
        pixels = {"pixels": stacks[:, :-1], ("next", "pixels"): stacks[:, 1:]}
        return TensorDict(pixels, batch_size=[len(steps)])

    def write(self, storage: Any, batches: Iterable[np.ndarray]) -> np.ndarray:
        """Write the next steps at each batch of indices; the CPU milliseconds of each write."""
        seconds = []
        for indices in batches:
            steps = self._written + np.arange(len(indices))
            self._written += len(indices)
            self.step_of_row[indices] = steps
            rows = self.rows(steps)
            started = time.thread_time()
            storage.set(torch.from_numpy(indices), rows)
            seconds.append(time.thread_time() - started)
        return 1000 * np.array(seconds)


@contextlib.contextmanager
def _short_collections() -> Iterator[None]:
    """Hide torch's objects from Python's collector, whose walk over them would show as a stall."""
    was_frozen = gc.get_freeze_count() > 0
    gc.freeze()
    try:
        yield
    finally:
        if not was_frozen:
            gc.unfreeze()


def run(scale: Scale, directory: Path) -> Report:
    capacity, random = scale.stall_rows, np.random.default_rng(SEED)
    in_order = np.arange(capacity).reshape(-1, BATCH_ROWS)
    scattered = (
        random.choice(capacity, BATCH_ROWS, replace=False)
        for _ in range(_OVERWRITES_A_ROW * len(in_order))
    )
    stream = _Stream(capacity)
    example = stream.rows(np.arange(1))
    with _short_collections(), line_up([DEFAULT], capacity, example, directory) as contenders:
        storage = contenders[DEFAULT].storage
        filling = stream.write(storage, in_order)[1:]  # The first write creates the files.
        overwriting = stream.write(storage, scattered)
        for indices in torch.arange(0, capacity, _CHECK_STRIDE).split(BATCH_ROWS):
            check_rows(DEFAULT, storage, indices, stream.rows(stream.step_of_row[indices.numpy()]))

    table = Table(
        f"{capacity:,} rows: CPU milliseconds a write of {BATCH_ROWS}",
        ["Writes", "Median", "99th percentile", "Worst"],
        [
            [label, *map(number, np.percentile(times, [50, 99, 100]))]
            for label, times in (("filling", filling), ("scattered overwrites", overwriting))
        ],
    )
    ratio = float(overwriting.max() / np.median(overwriting))
    return Report([table], [Target("worst write over the median", ratio, "at most", 20, aim=5)])
