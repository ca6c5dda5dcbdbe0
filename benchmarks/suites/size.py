"""Size on disk by `du`, everything included, with the ring just full."""

from __future__ import annotations

import dataclasses
import statistics
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from benchmarks import machine, scenes
from benchmarks.checks import check_against_stock
from benchmarks.contenders import DEFAULT, OURS, STOCK, line_up, write_to_all
from benchmarks.recordings import FLOAT_PONG, Recording, record
from benchmarks.replay import BATCH_ROWS, batches
from benchmarks.report import Report, Table, Target, number
from benchmarks.scale import MAIN_RECORDINGS, OTHER_GAMES, Scale
from benchmarks.video import VIDEO, png_bytes

_NOISE = "noise"
_WRITTEN_ROW_BY_ROW = "cartpole"
_GAMES = "median of the other games"
# The least saving over the stock storage, and the aim.
_SAVINGS: dict[str, dict[str, tuple[int, int | None]]] = {
    DEFAULT: {
        "pong": (200, 300),
        _GAMES: (130, 200),
        "cartpole": (140, 200),
        "walker": (19, 30),
        FLOAT_PONG: (450, 700),
    },
    "zstd": {
        "pong": (150, None),
        _GAMES: (100, None),
        "cartpole": (100, None),
        "walker": (20, None),
    },
}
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
    report, sizes = Report(), {}
    for name, recording in _recordings(scale):
        batch_rows = 1 if name == _WRITTEN_ROW_BY_ROW else BATCH_ROWS
        sizes[name] = size = _measure(recording, batch_rows, directory)
        report.figures[name] = size.bytes_per_step
        if name == VIDEO:
            png = png_bytes(recording.frames)
            report.targets.append(_video_target(size, png))
            report.notes.append(
                f"A frame of the video takes {size.frame_bytes:,} bytes raw, and {png:,.0f} as PNG."
            )
    report.tables.append(_table(sizes))
    report.targets += _targets(sizes)
    return report


def _recordings(scale: Scale) -> Iterator[tuple[str, Recording]]:
    yield from scenes.load(scale, (*MAIN_RECORDINGS, *OTHER_GAMES, FLOAT_PONG, VIDEO))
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
        ]
        for name, size in sizes.items()
    ]
    header = ["Scene", "Rows", STOCK, *OURS]
    return Table("Bytes a step, and the saving", header, rows)


def _video_target(size: Sizes, png: float) -> Target:
    saving, as_png = 1 / size.frames_per_step(DEFAULT), round(size.frame_bytes / png, 2)
    name = f"{DEFAULT}: times smaller than raw frames (the aim is PNG)"
    return Target(name, saving, "at least", 2, VIDEO, as_png)


def _targets(sizes: dict[str, Sizes]) -> Iterator[Target]:
    for ours, goals in _SAVINGS.items():
        savings = {name: size.saving(ours) for name, size in sizes.items()}
        if games := [savings[name] for name in OTHER_GAMES if name in savings]:
            savings[_GAMES] = statistics.median(games)
        for name, (bound, aim) in goals.items():
            if name in savings:
                label = f"{ours}: times smaller than {STOCK}"
                yield Target(label, savings[name], "at least", bound, name, aim)
    for name in ("pong", "cartpole"):
        if name in sizes:
            frames = sizes[name].frames_per_step("raw")
            yield Target("raw: frames a step", frames, "at most", 1.05, name)
    noise = sizes[_NOISE].bytes_per_step
    for ours in _SAVINGS:
        yield Target("noise: size over raw", noise[ours] / noise["raw"], "at most", 1.02, ours)
