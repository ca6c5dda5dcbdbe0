"""`rbstorage.open` of a large closed store, against `resume` and the live storage's sampling."""

from __future__ import annotations

import functools
import statistics
import time
from pathlib import Path

from torchrl.data import SliceSampler, TensorDictReplayBuffer

import rbstorage
from benchmarks import machine
from benchmarks.checks import check_against_source
from benchmarks.contenders import Safe, fill
from benchmarks.recordings import record
from benchmarks.replay import Replay
from benchmarks.report import Report, Table, Target, number
from benchmarks.scale import Scale
from benchmarks.timing import speedup, take_turns

_OPENED, _LIVE = "`open`", "live"
_COLD, _WARM = "cold cache", "warm cache"
_STARTS = 3
_CHECKED_STRIDE = 100
_SLICE_STEPS = 8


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
    calls = {
        "`sample(32)`": (opened, live.buffer, 32),
        "`sample(256)`": (opened, live.buffer, 256),
        "256 rows in slices": (_slices(opened.storage), _slices(live.storage), 256),
    }
    samples = []
    for name, (*buffers, size) in calls.items():
        turns = dict(zip((_OPENED, _LIVE), buffers, strict=True))
        turns = {who: functools.partial(rb.sample, size) for who, rb in turns.items()}
        take_turns(turns, 20 * scale.rounds)  # Each maps the pages that it touches.
        timings = take_turns(turns, 20 * scale.rounds)
        samples.append([name, str(timings[_OPENED]), str(timings[_LIVE])])
        ratio = speedup(timings, _OPENED, _LIVE)
        targets.append(Target("speed over the live storage", ratio, "at least", 1, name))
    opened.storage.close()
    live.close()
    tables = [
        Table(f"{capacity:,} {scene} steps", ["Seconds", _OPENED, "`resume`"], starts),
        Table("Sampling", ["Milliseconds", _OPENED, _LIVE], samples),
    ]
    return Report(tables, targets)
