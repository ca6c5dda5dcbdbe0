"""`rbstorage.plan` on a live environment against `du` of a real fill and two more laps."""

from __future__ import annotations

import functools
from pathlib import Path

import torch

import rbstorage
from benchmarks import machine
from benchmarks.contenders import OPTIONS, line_up, write_to_all
from benchmarks.recordings import ENV_NAMES, SEED, Recording, record
from benchmarks.replay import BATCH_ROWS
from benchmarks.report import Report, Table, Target
from benchmarks.scale import MAIN_RECORDINGS, Scale
from rbstorage.demo.envs import make_env
from rbstorage.units import format_size

_LAPS = 3
_LARGEST_ERROR_PERCENT = {"default": 25, "raw": 5, "zstd": 25}


def run(scale: Scale, directory: Path) -> Report:
    rows, targets = [], []
    for name, steps in scale.lengths(MAIN_RECORDINGS).items():
        recording = record(name, steps)
        capacity = steps // _LAPS // BATCH_ROWS * BATCH_ROWS
        env = make_env(ENV_NAMES[name])
        for contender, bound in _LARGEST_ERROR_PERCENT.items():
            # Another seed, or the planner would see the very frames that are then stored.
            env.set_seed(SEED + 1)
            torch.manual_seed(SEED + 1)
            plan = rbstorage.plan(
                env,
                capacity,
                directory,
                rollout_steps=scale.plan_steps,
                frames_per_batch=BATCH_ROWS,
                **OPTIONS[contender],
            )
            full_bytes, peak_bytes = _turn(contender, recording, capacity, directory)
            sizes = (plan.stored_bytes, full_bytes, plan.peak_bytes, peak_bytes)
            rows.append([f"{name}, {contender}", f"{capacity:,}", *map(format_size, sizes)])
            error = 100 * abs(plan.stored_bytes / full_bytes - 1)
            peak_share = peak_bytes / plan.peak_bytes
            targets += [
                Target(f"{contender}: error of `stored_bytes`, %", error, "at most", bound, name),
                Target(f"{contender}: peak over `peak_bytes`", peak_share, "at most", 1, name),
            ]
        env.close()
    header = ["Buffer", "Rows", "`stored_bytes`", "`du`, just full", "`peak_bytes`", "`du`, peak"]
    return Report([Table(f"Plans against {_LAPS} laps of the ring", header, rows)], targets)


def _turn(name: str, recording: Recording, capacity: int, directory: Path) -> tuple[int, int]:
    """Bytes on disk with the ring just full, and the most at any moment."""
    with line_up([name], capacity, recording.rows(0, 1), directory) as contenders:
        on_disk = functools.partial(machine.du, contenders[name].directory)
        with machine.Peak(on_disk) as peak:
            for start in range(0, _LAPS * capacity, BATCH_ROWS):
                if start == capacity:
                    full_bytes = on_disk()
                write_to_all(contenders, recording.rows(start, start + BATCH_ROWS))
                peak.look()
    return full_bytes, peak.value
