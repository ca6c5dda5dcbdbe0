"""What row checksums and syncs in the background add to the time of writes.

Two buffers differ by more than that, through the pages that they happen to get. So one buffer is
timed with and without each.
"""

from __future__ import annotations

import contextlib
import itertools
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest import mock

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
_SYNCS = 2
_HEADER = [
    "Scene",
    "Checksums, filling, %",
    "Checksums, turning, %",
    "Syncs, %",
    "Median write, ms",
    "Worst beside a sync",
    "Worst otherwise",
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
                beside, quiet = _spells(ours, batches, scale.spell_seconds)
        syncs = 100 * (np.append(beside, quiet).mean() / quiet.mean() - 1)
        times = (1000 * each for each in (np.median(quiet), beside.max(), quiet.max()))
        rows.append([scene, *map(number, (filling, turning, syncs, *times))])
        total = float(max(filling, turning) + max(syncs, 0))
        targets.append(
            Target("checksums and syncs: % more time a write", total, "at most", 10, scene)
        )
    title = f"Time added to writes, with a sync every {2 * scale.spell_seconds:g} s"
    return Report([Table(title, _HEADER, rows)], targets)


def _replayed(name: str, steps: int) -> Iterator[TensorDict]:
    replay = Replay(record(name, steps))
    while True:
        yield replay.take()


def _without_checksums(storage: Any) -> contextlib.AbstractContextManager[Any]:
    """There is no option for this."""
    return mock.patch.multiple(
        storage._store._table._checksums,
        number_in_place=lambda *_: None,
        to_copy_on_the_way=lambda *_: {},
        copied_with_records=lambda _, values, __: {n: each.copy() for n, each in values.items()},
    )


def _seconds(ours: Safe, batches: Iterator[TensorDict]) -> float:
    write, started = ours.writer(next(batches)), time.perf_counter()
    write()
    return time.perf_counter() - started


def _cost_of_checksums(ours: Safe, batches: Iterator[TensorDict], writes: int) -> float:
    """In percent: the median over pairs of writes, one with checksums and one without."""
    ratios, random = [], np.random.default_rng(0)
    for _ in range(max(writes // 2, 1)):
        seconds = {}
        for is_off in random.permutation([False, True]).tolist():
            with _without_checksums(ours.storage) if is_off else contextlib.nullcontext():
                seconds[is_off] = _seconds(ours, batches)
        ratios.append(seconds[False] / seconds[True])
    return 100 * (float(np.median(ratios)) - 1)


def _spells(
    ours: Safe, batches: Iterator[TensorDict], spell_seconds: float
) -> tuple[np.ndarray, np.ndarray]:
    """The seconds of each write in spells that begin with a sync, and in those between them."""
    seconds: dict[bool, list[float]] = {False: [], True: []}
    for has_sync in itertools.islice(itertools.cycle([False, True]), 2 * _SYNCS):
        deadline = time.perf_counter() + spell_seconds
        syncing = threading.Thread(target=ours.storage._store._syncer.sync_in_background)
        if has_sync:
            syncing.start()
        while time.perf_counter() < deadline or syncing.is_alive():
            seconds[has_sync].append(_seconds(ours, batches))
    return np.array(seconds[True]), np.array(seconds[False])
