"""The loop that adds one row at a time, and the shapes of data that are apt to be slow."""

from __future__ import annotations

import functools
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from tensordict import TensorDict

import rbstorage
from benchmarks import machine, scenes
from benchmarks.checks import check_against_stock
from benchmarks.contenders import (
    DEFAULT,
    STOCK,
    Safe,
    fill,
    line_up,
    samplers,
    write_to_all,
    writers,
)
from benchmarks.recordings import Recording
from benchmarks.replay import BATCH_ROWS, Replay
from benchmarks.report import Report, Target
from benchmarks.scale import MAIN_RECORDINGS, Scale
from benchmarks.suites.wide import state_steps
from benchmarks.timing import Call, Turns, speedup, take_turns

_PIXEL_KEYS = ("pixels", ("next", "pixels"))
_LATENT_ROWS, _LATENT_SHAPE = 1024, (32, 32)
_WRITES_A_ROUND = 20


def run(scale: Scale, directory: Path) -> Report:
    targets, writes = [], _WRITES_A_ROUND * scale.rounds
    for name, recording in scenes.load(scale, MAIN_RECORDINGS):
        one_row = functools.partial(Replay(recording).take, 1)
        speed = _over_stock(one_row, _adders, writes, scale, directory)
        files = _files_entered(one_row, scale, directory)
        targets += [
            Target("`add`: speed over stock", speed, "at least", 1.5, name, 2),
            Target("our Python files that `extend` 1 enters", files, "at most", 10, name, 5),
        ]
        if recording.rows(0, 1)["pixels"].shape[1:3] == (4, 3):
            ratio = _channels_last(recording, scale, directory)
            measure = "`sample(256)`: time of `(84, 84, 9)` over `(9, 84, 84)`"
            targets.append(Target(measure, ratio, "at most", 2, name, 1.2))
        if name == scale.restart_scene:
            size = _index_bytes(recording, scale.restart_rows, directory) / 1e6
            measure = f"MB of frame index for {scale.restart_rows:,} steps"
            targets.append(Target(measure, size, "at most", 70, name, 30))
    speed = _over_stock(state_steps(1).__next__, writers, writes, scale, directory)
    targets.append(Target("`extend` 1 of state: speed over stock", speed, "at least", 1.5, aim=2.5))
    measure = "overwriting a `(32, 32)` latent: time over the same flattened"
    targets.append(Target(measure, _latent(scale, directory), "at most", 5, aim=1.5))
    return Report(targets=targets)


def _adders(contenders: dict[str, Any], rows: TensorDict) -> dict[str, Call]:
    return {name: functools.partial(each.buffer.add, rows[0]) for name, each in contenders.items()}


def _over_stock(
    one_row: Callable[[], TensorDict],
    calls_for: Callable[..., dict[str, Call]],
    writes: int,
    scale: Scale,
    directory: Path,
) -> float:
    first, turns = one_row(), Turns()
    with line_up((DEFAULT, STOCK), scale.speed_rows, first, directory) as contenders:
        Turns().play(calls_for(contenders, first))
        for _ in range(writes):
            turns.play(calls_for(contenders, one_row()))
        check_against_stock(contenders)
    return speedup(turns.timings(), DEFAULT, STOCK)


def _files_entered(one_row: Callable[[], TensorDict], scale: Scale, directory: Path) -> int:
    """The median of some writes, since a few of them also do upkeep."""
    package, counts = f"{Path(rbstorage.__file__).parent}{os.sep}", []
    with line_up([DEFAULT], scale.speed_rows, one_row(), directory) as contenders:
        for _ in range(100):
            write, files = contenders[DEFAULT].writer(one_row()), set()
            sys.setprofile(lambda frame, *_, files=files: files.add(frame.f_code.co_filename))
            write()
            sys.setprofile(None)
            counts.append(sum(file.startswith(package) for file in files))
    return sorted(counts)[len(counts) // 2]


def _channels_last(recording: Recording, scale: Scale, directory: Path) -> float:
    replay = Replay(recording)
    with machine.scratch(directory) as parent:
        both = {name: Safe(scale.speed_rows, parent / name) for name in ("first", "last")}
        with both["first"].storage, both["last"].storage:
            for _ in range(scale.speed_rows // BATCH_ROWS):
                first = replay.take().select(*_PIXEL_KEYS).apply(lambda x: x[:, 1:].flatten(1, 2))
                both["last"].writer(first.apply(lambda x: x.movedim(1, -1).contiguous()))()
                both["first"].writer(first)()
            timings = take_turns(samplers(both, 256), 2 * scale.rounds)
    return speedup(timings, "first", "last")


def _index_bytes(recording: Recording, rows: int, directory: Path) -> int:
    with line_up([DEFAULT], rows, recording.rows(0, 1), directory) as contenders:
        fill(contenders[DEFAULT], Replay(recording, distinct=True), rows)
        return 512 * os.fstat(contenders[DEFAULT].storage._store._control.files.digests).st_blocks


def _latent(scale: Scale, directory: Path) -> float:
    """Dreamer samples rows of images, and writes back the state that it has inferred for them."""

    def latents(count: int) -> dict[str, TensorDict]:
        square = torch.randn(count, *_LATENT_SHAPE).softmax(-1)
        values = {"square": square, "flat": square.flatten(1)}
        return {name: TensorDict({"latent": each}, [count]) for name, each in values.items()}

    capacity, turns = scale.speed_rows, Turns()
    with machine.scratch(directory) as parent:
        both = {name: Safe(capacity, parent / name) for name in ("square", "flat")}
        with both["square"].storage, both["flat"].storage:
            for name, rows in latents(capacity).items():
                write_to_all({name: both[name]}, rows)
            for _ in range(4 * scale.rounds):
                index = torch.randperm(capacity)[:_LATENT_ROWS]
                turns.play(
                    {
                        name: functools.partial(both[name].storage.__setitem__, index, rows)
                        for name, rows in latents(len(index)).items()
                    }
                )
    return speedup(turns.timings(), "flat", "square")
