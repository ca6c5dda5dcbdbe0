"""`rbstorage.open` of a large closed store, against `resume` and the live storage's sampling."""

from __future__ import annotations

import functools
import math
import statistics
import time
from pathlib import Path

import torch
from torchrl.data import SamplerWithoutReplacement, SliceSampler, TensorDictReplayBuffer

import rbstorage
from benchmarks import machine, scenes
from benchmarks.checks import check_against_source
from benchmarks.contenders import Safe, fill
from benchmarks.recordings import record
from benchmarks.replay import BATCH_ROWS, Replay
from benchmarks.report import Report, Table, Target, number
from benchmarks.scale import Scale
from benchmarks.timing import Turns, speedup, take_turns

_OPENED, _LIVE = "`open`", "live"
_COLD, _WARM = "cold cache", "warm cache"
_STARTS = 3
_CHECKED_STRIDE = 100
_SLICE_STEPS = 8
_EPOCH_SCENES, _EPOCH_BATCHES = ("pong", "cartpole"), (32, 256)
# The least speed over the live storage. Only the first epoch checks the rows.
_EPOCH_TARGETS = {"first epoch": 0.7, "later epoch": 0.95}


def _start_seconds(capacity: int, directory: Path, case: str) -> tuple[float, float]:
    """Of `open`, and of `resume`."""
    evict = machine.evict if case == _COLD else lambda directory: None
    evict(directory)
    started = time.perf_counter()
    opened = rbstorage.open(directory)
    opening = time.perf_counter() - started
    opened.storage.close()
    live = Safe(capacity, directory)
    evict(directory)
    started = time.perf_counter()
    rbstorage.resume(live.buffer)
    resuming = time.perf_counter() - started
    live.close()
    return opening, resuming


def _slices(storage: object) -> TensorDictReplayBuffer:
    sampler = SliceSampler(slice_len=_SLICE_STEPS, end_key=("next", "done"))
    return TensorDictReplayBuffer(storage=storage, sampler=sampler)


def _epoch_seconds(capacity: int, store: Path, batch_rows: int) -> list[dict[str, float]]:
    """For each epoch, the time that each buffer takes for all its batches, drawn in turns."""
    opened, live = rbstorage.open(store), Safe(capacity, store)
    rbstorage.resume(live.buffer)
    calls = {
        who: TensorDictReplayBuffer(
            storage=storage, sampler=SamplerWithoutReplacement(), batch_size=batch_rows
        ).sample
        for who, storage in ((_OPENED, opened.storage), (_LIVE, live.storage))
    }
    batches, epochs = math.ceil(capacity / batch_rows), []
    for _ in _EPOCH_TARGETS:
        turns = Turns()
        for _ in range(batches):
            turns.play(calls)
        epochs.append({who: timing.mean * batches for who, timing in turns.timings().items()})
    opened.storage.close()
    live.close()
    return epochs


def _epochs(scale: Scale, directory: Path) -> tuple[Table, list[Target]]:
    capacity, lines, targets = scale.large_rows, [], []
    for scene, recording in scenes.load(scale, _EPOCH_SCENES):
        live = Safe(capacity, directory / scene)
        fill(live, Replay(recording), capacity)
        live.close()
        for size in _EPOCH_BATCHES:
            epochs = _epoch_seconds(capacity, directory / scene, size)
            for (epoch, least), seconds in zip(_EPOCH_TARGETS.items(), epochs, strict=True):
                name, ours, theirs = (
                    f"{epoch} of `sample({size})`",
                    seconds[_OPENED],
                    seconds[_LIVE],
                )
                lines.append([f"{scene}, {name}", number(ours), number(theirs)])
                name += ": speed over the live storage"
                targets.append(Target(name, theirs / ours, "at least", least, scene))
    return Table(f"Epochs of {capacity:,} steps", ["Seconds", _OPENED, _LIVE], lines), targets


def run(scale: Scale, directory: Path) -> Report:
    scene, capacity = scale.restart_scene, scale.restart_rows
    recording, store = record(scene, scale.steps[scene]), directory / "store"
    live = Safe(capacity, store)
    fill(live, Replay(recording), capacity)
    live.close()
    targets, starts = [], []
    for case in (_COLD, _WARM):
        times = [_start_seconds(capacity, store, case) for _ in range(_STARTS)]
        opening, resuming = map(statistics.median, zip(*times, strict=True))
        starts.append([case, number(opening), number(resuming)])
        targets.append(Target("time over `resume`", opening / resuming, "at most", 0.1, case))

    opened, live = rbstorage.open(store), Safe(capacity, store)
    rbstorage.resume(live.buffer)
    check_against_source("the opened buffer", opened.storage, recording, capacity, _CHECKED_STRIDE)
    # `_epochs` times the first read of a row. What follows here times later ones.
    for rows in torch.arange(capacity).split(BATCH_ROWS):
        for storage in (opened.storage, live.storage):
            storage.get(rows)
    calls = {
        "`sample(32)`": (opened, live.buffer, 32),
        "`sample(256)`": (opened, live.buffer, 256),
        "256 rows in slices": (_slices(opened.storage), _slices(live.storage), 256),
    }
    samples = []
    for name, (*buffers, size) in calls.items():
        turns = dict(zip((_OPENED, _LIVE), buffers, strict=True))
        turns = {who: functools.partial(rb.sample, size) for who, rb in turns.items()}
        timings = take_turns(turns, 20 * scale.rounds)
        samples.append([name, str(timings[_OPENED]), str(timings[_LIVE])])
        ratio = speedup(timings, _OPENED, _LIVE)
        targets.append(Target("speed over the live storage", ratio, "at least", 1, name))
    opened.storage.close()
    live.close()
    epochs, epoch_targets = _epochs(scale, directory)
    tables = [
        Table(f"{capacity:,} {scene} steps", ["Seconds", _OPENED, "`resume`"], starts),
        Table("Sampling", ["Milliseconds", _OPENED, _LIVE], samples),
        epochs,
    ]
    return Report(tables, targets + epoch_targets)
