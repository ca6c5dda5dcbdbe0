"""Size and sampling speed of depth, and of float images that were made from bytes."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch
from tensordict import TensorDict

from benchmarks import machine, scenes
from benchmarks.cameras import CAMERAS, shoot
from benchmarks.checks import check_rows
from benchmarks.contenders import DEFAULT, Safe
from benchmarks.replay import BATCH_ROWS
from benchmarks.report import ABSENT, Report, Table, Target, number
from benchmarks.scale import Scale
from benchmarks.suites.speed import COPY
from benchmarks.timing import speedup, take_turns
from benchmarks.video import VIDEO, png_bytes

_CLEAN, _NOISY, _FLOAT = "uint16", "uint16 with noise", "float32"
_NOISE_METRES = 0.002
# The scene that the targets were set on, and the least ratio to PNG's.
_TARGET_SCENE, _OVER_PNG = "walker", {_CLEAN: 0.75, _NOISY: 0.85}
_LEVELS = {"0 to 255": 1, "over 255": 255}


def run(scale: Scale, directory: Path) -> Report:
    report, rows = Report(), []
    for name in CAMERAS if scale.camera_frames else ():
        footage = shoot(name, scale.camera_frames)
        for form, frames in _forms(footage.depth, scale.speed_rows):
            rows.append([name, form, *_measure(report, name, form, frames, scale, directory)])
        if name == _TARGET_SCENE:
            report.targets += _level_targets(name, footage.colour, directory)
    for _, video in scenes.load(scale, [VIDEO]):
        report.targets += _level_targets(VIDEO, video.frames[: scale.camera_frames], directory)
    header = ["Scene", "Depth", "Times smaller than raw", "PNG", f"`sample(256)` over {COPY}"]
    report.tables.append(Table("Depth", header, rows))
    return report


def _forms(metres: np.ndarray, count: int) -> Iterator[tuple[str, np.ndarray]]:
    """`count` frames. Each replay of the footage is a millimetre further away, so none repeats."""
    laps, places = np.divmod(np.arange(count), len(metres))
    metres = metres[places] + (laps / 1000).astype(np.float32)[:, None, None]
    yield _CLEAN, _millimetres(metres)
    noise = np.random.default_rng(0).standard_normal(metres.shape, np.float32)
    yield _NOISY, _millimetres(metres + _NOISE_METRES * noise)
    yield _FLOAT, metres


def _millimetres(metres: np.ndarray) -> np.ndarray:
    """What is out of range is 0, as a sensor gives it."""
    rounded = np.rint(metres * 1000)
    return np.where((rounded > 0) & (rounded < 2**16), rounded, 0).astype(np.uint16)


@contextlib.contextmanager
def _stored(frames: np.ndarray, parent: Path) -> Iterator[tuple[Safe, float]]:
    """A full buffer with one frame a row, and the bytes on disk for each."""
    data = TensorDict(frame=torch.from_numpy(frames), batch_size=[len(frames)])
    with (
        machine.scratch(parent) as directory,
        contextlib.closing(Safe(len(frames), directory / DEFAULT)) as ours,
    ):
        for rows in data.split(BATCH_ROWS):
            ours.writer(rows)()
        for indices in torch.arange(len(frames)).split(BATCH_ROWS):
            check_rows(DEFAULT, ours.storage, indices, data[indices])
        yield ours, machine.du(directory / DEFAULT) / len(frames)


def _measure(
    report: Report, name: str, form: str, frames: np.ndarray, scale: Scale, directory: Path
) -> list[str]:
    with _stored(frames, directory) as (ours, size):
        batch = ours.sampler(256)()["frame"].numpy()
        calls = {
            DEFAULT: ours.sampler(256),
            COPY: functools.partial(np.copyto, batch.copy(), batch),
        }
        speed = speedup(take_turns(calls, 2 * scale.rounds), DEFAULT, COPY)
    raw, png = frames[0].nbytes, None if form == _FLOAT else png_bytes(frames)
    if name == _TARGET_SCENE:
        report.targets += [
            Target(
                f"{form} depth: times smaller than PNG",
                png / size,
                "at least",
                _OVER_PNG[form],
                name,
                1,
            )
            if png
            else Target(
                f"{form} depth: times smaller than raw", raw / size, "at least", 3, name, 4
            ),
            Target(f"sampling depth, over {COPY}", speed, "at least", 0.4, form, 0.8),
        ]
    return [number(raw / size), number(raw / png) if png else ABSENT, number(speed)]


def _level_targets(name: str, images: np.ndarray, directory: Path) -> Iterator[Target]:
    images = np.ascontiguousarray(np.moveaxis(images, -1, 1))
    with _stored(images, directory) as (_, as_bytes):
        pass
    for levels, divisor in _LEVELS.items():
        with _stored(images / np.float32(divisor), directory) as (_, size):
            label = "float32 images of 8-bit levels: size over their uint8"
            yield Target(label, size / as_bytes, "at most", 1.15, f"{name} {levels}", 1)
