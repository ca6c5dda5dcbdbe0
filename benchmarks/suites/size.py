"""Size on disk by `du`, everything included, with the ring just full."""

from __future__ import annotations

import dataclasses
import statistics
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from benchmarks import machine
from benchmarks.contenders import OURS, STOCK, check_against_stock, line_up, write_to_all
from benchmarks.recordings import Recording, record
from benchmarks.replay import BATCH_ROWS, batches
from benchmarks.report import Report, Table, Target, number
from benchmarks.scale import MAIN_RECORDINGS, OTHER_GAMES, Scale

_NOISE = "noise"
_WRITTEN_ROW_BY_ROW = "cartpole"
_LEAST_SAVING = {
    "default": {"pong": 200, "cartpole": 140, "walker": 19},
    "zstd": {"pong": 150, "cartpole": 100, "walker": 20},
}
_LEAST_MEDIAN_SAVING = {"default": 130, "zstd": 100}
# Shares no factor with the batch size, so every position in a batch gets checked.
_CHECK_STRIDE = 7


@dataclasses.dataclass(frozen=True)
class Sizes:
    row_count: int
    frame_bytes: int
    bytes_per_step: dict[str, float]

    def frames_per_step(self, name: str) -> float:
        return self.bytes_per_step[name] / self.frame_bytes

    def saving(self, name: str) -> float:
        return self.bytes_per_step[STOCK] / self.bytes_per_step[name]


def run(scale: Scale, directory: Path) -> Report:
    sizes = {
        name: _measure(recording, 1 if name == _WRITTEN_ROW_BY_ROW else BATCH_ROWS, directory)
        for name, recording in _recordings(scale)
    }
    figures = {name: size.bytes_per_step for name, size in sizes.items()}
    return Report([_table(sizes)], list(_targets(sizes)), figures)


def _recordings(scale: Scale) -> Iterator[tuple[str, Recording]]:
    for name, steps in scale.lengths((*MAIN_RECORDINGS, *OTHER_GAMES)).items():
        yield name, record(name, steps)
    pong = record("pong", scale.noise_rows)
    noise = np.random.default_rng(0).integers(0, 256, pong.frames.shape, np.uint8)
    yield _NOISE, dataclasses.replace(pong, frames=noise)


def _measure(recording: Recording, batch_rows: int, directory: Path) -> Sizes:
    with line_up((STOCK, *OURS), len(recording), recording.rows(0, 1), directory) as contenders:
        for rows in batches(recording, batch_rows):
            write_to_all(contenders, rows)
        per_step = {
            name: machine.du(contender.directory) / len(recording)
            for name, contender in contenders.items()
        }
        check_against_stock(contenders, _CHECK_STRIDE)
    return Sizes(len(recording), recording.frames[0].nbytes, per_step)


def _table(sizes: dict[str, Sizes]) -> Table:
    rows = [
        [
            name,
            f"{size.row_count:,}",
            number(size.bytes_per_step[STOCK]),
            *(f"{size.bytes_per_step[ours]:,.0f} ({number(size.saving(ours))}x)" for ours in OURS),
            f"{size.frames_per_step('raw'):.3f}",
        ]
        for name, size in sizes.items()
    ]
    header = ["Recording", "Rows", STOCK, *OURS, "Frames a step, raw"]
    return Table("Bytes a step, and the saving", header, rows)


def _targets(sizes: dict[str, Sizes]) -> Iterator[Target]:
    for name in ("pong", "cartpole"):
        if name in sizes:
            frames = sizes[name].frames_per_step("raw")
            yield Target(f"{name}: frames a step, raw", frames, "at most", 1.05)
    noise = sizes[_NOISE].bytes_per_step
    for ours, bounds in _LEAST_SAVING.items():
        for name, bound in bounds.items():
            if name in sizes:
                saving = sizes[name].saving(ours)
                yield Target(f"{name}: saving with {ours}", saving, "at least", bound)
        if savings := [sizes[name].saving(ours) for name in OTHER_GAMES if name in sizes]:
            label = f"median of {len(savings)} other games: saving with {ours}"
            yield Target(label, statistics.median(savings), "at least", _LEAST_MEDIAN_SAVING[ours])
        yield Target(f"noise: size of {ours} over raw", noise[ours] / noise["raw"], "at most", 1.02)
