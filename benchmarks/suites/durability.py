"""What row checksums and syncs in the background add to the time of writes.

Two buffers differ by more than that, through the pages that they happen to get. So all is timed
on one buffer.
"""

from __future__ import annotations

import threading
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from tensordict import TensorDict

from benchmarks import machine
from benchmarks.contenders import Safe
from benchmarks.recordings import record
from benchmarks.replay import Replay
from benchmarks.report import Report, Table, Target, number
from benchmarks.scale import Scale
from benchmarks.suites.wide import STATE_RING_FACTOR, state_steps

# Seconds. The suite starts each sync itself.
_NOT_BY_ITSELF = 10**6
_DEFAULT_SYNC_EVERY = 60
_HEADER = [
    "Scene",
    "Checksums, filling, %",
    "Checksums, turning, %",
    "Seconds lost to a sync",
    "Worst write beside it, ms",
    "Worst otherwise, ms",
]


def run(scale: Scale, directory: Path) -> Report:
    scenes = {
        name: (scale.large_rows, _replayed(name, steps))
        for name, steps in scale.lengths(("pong", "cartpole")).items()
    }
    state_rows = scale.env_count * scale.ring_steps * STATE_RING_FACTOR
    scenes[f"{scale.env_count:,} states"] = (state_rows, state_steps(scale.env_count))
    rows, targets = [], []
    for scene, (capacity, batches) in scenes.items():
        with machine.scratch(directory) as parent:
            ours = Safe(capacity, parent, sync_every=_NOT_BY_ITSELF, auto_cleanup=True)
            with ours.storage:
                ours.writer(first := next(batches))()
                lap = capacity // len(first)
                filling = _cost_of_checksums(ours, batches, lap - 1)
                turning = _cost_of_checksums(ours, batches, 2 * lap)
                syncs = [_cost_of_a_sync(ours, batches, lap) for _ in range(scale.syncs)]
        lost, beside, otherwise = np.median(syncs, axis=0).tolist()
        rows.append(
            [scene, *map(number, (filling, turning, lost, 1000 * beside, 1000 * otherwise))]
        )
        total = max(filling, turning) + 100 * max(lost, 0) / _DEFAULT_SYNC_EVERY
        targets.append(
            Target("checksums and syncs: % more time a write", total, "at most", 10, scene)
        )
    title = "Time added to writes"
    return Report([Table(title, _HEADER, rows)], targets)


def _replayed(name: str, steps: int) -> Iterator[TensorDict]:
    replay = Replay(record(name, steps))
    while True:
        yield replay.take()


def _seconds(ours: Safe, batches: Iterator[TensorDict]) -> float:
    write, started = ours.writer(next(batches)), time.perf_counter()
    write()
    return time.perf_counter() - started


def _cost_of_checksums(ours: Safe, batches: Iterator[TensorDict], writes: int) -> float:
    """In percent: the median time of taking a write's checksums again, over the rest of it."""
    ratios, checksums = [], ours.storage._store._table._checksums
    for _ in range(max(writes, 1)):
        write, started = ours.writer(next(batches)), time.perf_counter()
        rows = write().numpy()
        written = time.perf_counter()
        checksums.number_in_place(rows, 0)
        again = time.perf_counter() - written
        ratios.append(again / (written - started - again))
    return 100 * float(np.median(ratios))


def _cost_of_a_sync(
    ours: Safe, batches: Iterator[TensorDict], lap: int
) -> tuple[float, float, float]:
    """The seconds that writes lose to it, and the worst write beside it and otherwise.

    It goes on costing for a lap, as each page that it has cleaned is first written again.
    """
    quiet = [_seconds(ours, batches) for _ in range(lap)]
    syncing = threading.Thread(target=ours.storage._store._syncer.sync_in_background)
    syncing.start()
    beside = []
    while syncing.is_alive():
        beside.append(_seconds(ours, batches))
    beside += [_seconds(ours, batches) for _ in range(lap)]
    quiet += [_seconds(ours, batches) for _ in range(lap)]
    return sum(beside) - len(beside) * float(np.mean(quiet)), max(beside), max(quiet)
