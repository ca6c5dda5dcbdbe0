"""Thousands of environments a step, with pixels and with state only."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch
from tensordict import TensorDict

from benchmarks import machine
from benchmarks.checks import check_against_stock
from benchmarks.contenders import STOCK, line_up, samplers, writers
from benchmarks.recordings import STACK, record
from benchmarks.replay import stamp
from benchmarks.report import Report, Table, Target, number
from benchmarks.scale import Scale
from benchmarks.timing import Timing, Turns, speedup, take_turns

_OURS = "default"
_FILLING, _TURNING = "`extend`", "`extend`, ring turning"
_SMALL_SAMPLE, _LARGE_SAMPLE = "`sample(256)`", "`sample(4096)`"
_STATE_FLOATS, _ACTION_FLOATS = 48, 12
STATE_RING_FACTOR = 16
_CHECK_STRIDE = 7

Measures = dict[str, dict[str, Timing]]


def run(scale: Scale, directory: Path) -> Report:
    envs = scale.env_count
    pong = record("pong", min(scale.steps["pong"], 2 * envs)).frames
    pixels, disk_bytes = _measure(
        _pixel_steps(pong, envs), scale.ring_steps, scale.rounds, directory
    )
    long_ring = STATE_RING_FACTOR * scale.ring_steps
    state, _ = _measure(state_steps(envs), long_ring, 10 * scale.rounds, directory)

    least_speeds = {
        "pixels": (pixels, {_FILLING: 1, _TURNING: 1}),
        "state": (
            state,
            {_FILLING: 1 / 2, _TURNING: 1 / 2, _SMALL_SAMPLE: 1 / 1.1, _LARGE_SAMPLE: 1 / 1.1},
        ),
    }
    targets = [
        Target(
            f"{data}: speed over {STOCK}",
            speedup(measures[call], _OURS, STOCK),
            "at least",
            bound,
            call,
        )
        for data, (measures, bounds) in least_speeds.items()
        for call, bound in bounds.items()
    ]
    tables = [
        _table(f"Pixels, {envs:,} environments by {scale.ring_steps} steps", pixels),
        _table(f"State only, {envs:,} environments by {long_ring} steps", state),
    ]
    frames = disk_bytes / pong[0].nbytes / (envs * scale.ring_steps)
    ideal = (scale.ring_steps + STACK) / scale.ring_steps
    note = f"The full pixel ring took {frames:.2f} frames a step; {ideal:.2f} were distinct."
    return Report(tables, targets, notes=[note])


def _transition(key: str, before: torch.Tensor, after: torch.Tensor) -> TensorDict:
    envs = len(before)
    return TensorDict(
        {
            key: before,
            "action": torch.randn(envs, _ACTION_FLOATS),
            ("next", key): after,
            ("next", "reward"): torch.randn(envs, 1),
            ("next", "done"): torch.zeros(envs, 1, dtype=torch.bool),
        },
        batch_size=[envs],
    )


def _pixel_steps(frames: np.ndarray, env_count: int) -> Iterator[TensorDict]:
    """Each environment plays `frames` from its own offset, stamped so that none shares a frame."""
    envs = np.arange(env_count)[:, None]

    def stacks(step: int) -> torch.Tensor:
        times = step + np.arange(STACK)
        images = frames[(envs + times) % len(frames)]
        stamp(images, times * env_count + envs)
        return torch.from_numpy(images)

    for before, after in itertools.pairwise(map(stacks, itertools.count())):
        yield _transition("pixels", before, after)


def state_steps(env_count: int) -> Iterator[TensorDict]:
    while True:
        yield _transition("observation", *torch.randn(2, env_count, _STATE_FLOATS))


def _measure(
    steps: Iterator[TensorDict], ring_steps: int, rounds: int, directory: Path
) -> tuple[Measures, int]:
    """The timings, and our size on disk with the ring just full."""
    rows = next(steps)
    with line_up((_OURS, STOCK), ring_steps * len(rows), rows, directory) as contenders:
        Turns().play(writers(contenders, rows))
        filling, turning = Turns(), Turns()
        for rows in itertools.islice(steps, ring_steps - 1):
            filling.play(writers(contenders, rows))
        for contender in contenders.values():
            machine.flush(contender.directory)
        disk_bytes = machine.du(contenders[_OURS].directory)
        for rows in itertools.islice(steps, ring_steps):
            turning.play(writers(contenders, rows))
        check_against_stock(contenders, _CHECK_STRIDE)
        measures = {
            _FILLING: filling.timings(),
            _TURNING: turning.timings(),
            _SMALL_SAMPLE: take_turns(samplers(contenders, 256), rounds),
            _LARGE_SAMPLE: take_turns(samplers(contenders, 4096), rounds),
        }
    return measures, disk_bytes


def _table(title: str, measures: Measures) -> Table:
    rows = [
        [call, str(timings[_OURS]), str(timings[STOCK]), number(speedup(timings, _OURS, STOCK))]
        for call, timings in measures.items()
    ]
    header = ["Call", "SafeMemmapStorage", STOCK, "Speed ratio"]
    return Table(f"{title}: milliseconds a call", header, rows)
