"""`ArrayBuffer` against cpprb, and our buffer for Stable-Baselines3 against that library's own."""

from __future__ import annotations

import functools
import importlib.util
import os
import statistics
import subprocess
import sys
from pathlib import Path
from typing import Any

import numpy as np
from gymnasium.spaces import Box, Discrete
from tensordict import TensorDict

import rbstorage
from benchmarks import machine, scenes
from benchmarks.contenders import CPPRB, SB3, Cpprb
from benchmarks.recordings import Recording
from benchmarks.replay import BATCH_ROWS, Replay
from benchmarks.report import ABSENT, Report, Table, Target, number
from benchmarks.scale import Scale
from benchmarks.timing import Call, Timing, Turns, speedup, take_turns

ARRAYS, OURS_FOR_SB3, EXTRA = "`ArrayBuffer`", "`rbstorage.sb3`", "sb3-extra-buffers"
ADD, SAMPLE_32, SAMPLE_256 = "`add`", "`sample(32)`", "`sample(256)`"
LOOP = "four `add` and a `sample(32)`"

_SCENES = ("pong", "cartpole")
_NAMES = (ARRAYS, CPPRB, OURS_FOR_SB3, SB3, EXTRA)
# Measure, our buffer, its peer, the least ratio of their speeds, and the aim.
_TARGETS = (
    (ADD, ARRAYS, CPPRB, 1.5, 3),
    (SAMPLE_32, ARRAYS, CPPRB, 1, 1.5),
    (SAMPLE_256, ARRAYS, CPPRB, 1.4, 2),
    (LOOP, OURS_FOR_SB3, SB3, 0.7, 1.2),
)
_FIRST_ADD = """
import sys, time
started = time.perf_counter()
import numpy as np, rbstorage
buffer = rbstorage.ArrayBuffer(1_000_000)
buffer.add({"obs": np.ones((4, 84, 84), np.uint8), "reward": 0.0})
print(time.perf_counter() - started, int("torch" in sys.modules))
"""

Measures = dict[str, dict[str, Timing]]


def run(scale: Scale, directory: Path) -> Report:
    rows, targets = [], []
    for scene, recording in scenes.load(scale, _SCENES):
        with machine.scratch(directory) as parent:
            measures = _against_cpprb(recording, scale, parent / "arrays")
            measures[LOOP] = _against_sb3(recording, scale, parent / "sb3")
        for place, (measure, timings) in enumerate(measures.items()):
            times = (number(1000 * timings[n].median) if n in timings else ABSENT for n in _NAMES)
            rows.append(["" if place else scene, measure, *times])
        for measure, ours, peer, least, aim in _TARGETS:
            if peer in measures[measure]:
                ratio, name = (
                    speedup(measures[measure], ours, peer),
                    f"{measure}: speed over {peer}",
                )
                targets.append(Target(name, ratio, "at least", least, scene, aim))
    starts = _first_adds(min(scale.rounds, 5), directory)
    seconds = statistics.median(float(each[0]) for each in starts)
    targets += [
        Target("seconds to import and to add a first step", seconds, "at most", 0.5),
        Target("imports of torch in that", sum(int(each[1]) for each in starts), "at most", 0),
    ]
    return Report([Table("Milliseconds a call", ["Scene", "Milliseconds", *_NAMES], rows)], targets)


def _first_adds(count: int, directory: Path) -> list[list[bytes]]:
    """An installed package has its bytecode, so a first run, which is not counted, writes that."""
    command = [sys.executable, "-c", _FIRST_ADD]
    with machine.scratch(directory) as cache:
        env = os.environ | {"PYTHONDONTWRITEBYTECODE": "", "PYTHONPYCACHEPREFIX": str(cache)}
        return [subprocess.check_output(command, env=env).split() for _ in range(1 + count)][1:]


def _arrays(rows: TensorDict) -> dict[str, np.ndarray]:
    keys = ("pixels", ("next", "pixels"), "action", ("next", "reward"), ("next", "done"))
    names = ("obs", "next_obs", "action", "reward", "done")
    return {name: rows[key].numpy() for name, key in zip(names, keys, strict=True)}


def _against_cpprb(recording: Recording, scale: Scale, directory: Path) -> Measures:
    """Both rings are full, and so turning."""
    replay, turns = Replay(recording), Turns()
    has_peer = importlib.util.find_spec("cpprb") is not None
    peers = {CPPRB: Cpprb(scale.speed_rows, recording.rows(0, 1))} if has_peer else {}
    with rbstorage.ArrayBuffer(scale.large_rows, scratch_dir=directory, seed=0) as buffer:
        for left in range(scale.large_rows, 0, -BATCH_ROWS):
            buffer.extend(_arrays(rows := replay.take()))
            for peer in peers.values() if left <= scale.speed_rows else ():
                peer.writer(rows)()
        for _ in range(40 * scale.rounds):
            rows = replay.take(1)
            step = {name: each[0] for name, each in _arrays(rows).items()}
            calls = {name: peer.writer(rows) for name, peer in peers.items()}
            turns.play({ARRAYS: functools.partial(buffer.add, step), **calls})
        newest = buffer[(replay.taken - 1) % scale.large_rows]
        if not all(np.array_equal(newest[name], each) for name, each in step.items()):
            raise AssertionError("The newest row is not the one that was added.")
        measures = {ADD: turns.timings()}
        for measure, size, rounds in ((SAMPLE_32, 32, 20), (SAMPLE_256, 256, 4)):
            calls = {name: peer.sampler(size) for name, peer in peers.items()}
            calls[ARRAYS] = functools.partial(buffer.sample, size)
            measures[measure] = take_turns(calls, rounds * scale.rounds)
    return measures


def _sb3_buffers(example: dict[str, np.ndarray], scale: Scale, directory: Path) -> dict[str, Any]:
    from stable_baselines3.common.buffers import ReplayBuffer

    pixels = Box(0, 255, example["obs"].shape[1:], np.uint8)
    action = example["action"][0]
    is_discrete = action.dtype.kind == "i" and not action.ndim
    spaces = (pixels, Discrete(18) if is_discrete else Box(-np.inf, np.inf, action.shape), "cpu")
    buffers = {
        OURS_FOR_SB3: rbstorage.sb3.ReplayBuffer(scale.large_rows, *spaces, scratch_dir=directory),
        SB3: ReplayBuffer(scale.speed_rows, *spaces),
    }
    if importlib.util.find_spec("sb3_extra_buffers"):
        from sb3_extra_buffers.compressed import CompressedReplayBuffer

        buffers[EXTRA] = CompressedReplayBuffer(
            scale.speed_rows, *spaces, compression_method="zstd-3"
        )
    return buffers


def _against_sb3(recording: Recording, scale: Scale, directory: Path) -> dict[str, Timing]:
    replay, turns = Replay(recording), Turns()
    buffers = _sb3_buffers(_arrays(recording.rows(0, 1)), scale, directory)

    def steps(count: int) -> list[tuple[Any, ...]]:
        arrays = [each[:, None] for each in _arrays(replay.take(count)).values()]
        obs, next_obs, action, reward, done = arrays
        return list(
            zip(obs, next_obs, action, reward[..., 0], done[..., 0], [[{}]] * count, strict=True)
        )

    def loop(buffer: Any, some: list[tuple[Any, ...]], samples: bool = True) -> Call:
        def call() -> object:
            for step in some:
                buffer.add(*step)
            return samples and buffer.sample(32)

        return call

    for left in range(scale.large_rows, 0, -BATCH_ROWS):
        some = steps(BATCH_ROWS)
        for name in buffers if left <= scale.speed_rows else [OURS_FOR_SB3]:
            loop(buffers[name], some, samples=False)()
    for _ in range(20 * scale.rounds):
        some = steps(4)
        turns.play({name: loop(buffer, some) for name, buffer in buffers.items()})
    buffers[OURS_FOR_SB3].close()
    return turns.timings()
