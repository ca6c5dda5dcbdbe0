"""Fill a full-size buffer while sampling, and check every row against a digest from its source."""

from __future__ import annotations

import argparse
import contextlib
import dataclasses
import functools
import itertools
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
import xxhash
from rich.progress import Progress
from tensordict import TensorDict
from torchrl.collectors import MultiSyncCollector

from benchmarks import machine, results
from benchmarks.contenders import Safe
from benchmarks.pong_env import make_pong
from benchmarks.recordings import CACHE_DIR, SEED, record
from benchmarks.replay import BATCH_ROWS, Replay
from benchmarks.report import ABSENT, Report, Table, Target, number
from benchmarks.scale import FULL
from benchmarks.timing import Timing, Turns
from rbstorage.units import format_size, parse_count

STEP_UNIT = 10 * BATCH_ROWS
_SAMPLE_ROWS = 256
_TIMED_BATCHES = 40
_WORKERS, _GAMES_PER_WORKER = 2, 25
_VOLUME_BYTES = 16 * 10**9
_OURS, _REFERENCE = "buffer", "reference"
_CALLS = ("`extend`", f"`sample({_SAMPLE_ROWS})`")


@dataclasses.dataclass(frozen=True)
class Milestone:
    rows: int
    disk_bytes: int
    fallback_bytes: int
    peak_private_bytes: int
    compressed: bool
    timings: dict[str, dict[str, Timing]]

    def relative_time(self, call: str) -> float:
        return self.timings[call][_OURS].median / self.timings[call][_REFERENCE].median


class Ledger:
    """A digest of every row, taken before the buffer sees it."""

    def __init__(self, capacity: int) -> None:
        self._digests = np.zeros(capacity, np.uint64)
        self._keys: list[Any] = []
        self.written = self.checked = self.wrong = 0

    def _digest(self, rows: TensorDict) -> np.ndarray:
        columns = [rows[key].contiguous().reshape(len(rows), -1).numpy() for key in self._keys]
        digests = [0] * len(rows)
        for column in columns:
            digests = list(map(xxhash.xxh3_64_intdigest, column, digests))
        return np.array(digests, np.uint64)

    def enter(self, rows: TensorDict) -> None:
        self._keys = self._keys or list(rows.keys(include_nested=True, leaves_only=True))
        self._digests[self.written : self.written + len(rows)] = self._digest(rows)
        self.written += len(rows)

    def check(self, rows: TensorDict, indices: torch.Tensor) -> None:
        self.checked += len(rows)
        self.wrong += int((self._digest(rows) != self._digests[indices.numpy()]).sum())


class Soak:
    """One buffer as it fills, timed beside a reference that holds only the latest batches."""

    def __init__(
        self, buffer: Safe, batches: Iterator[TensorDict], progress: Progress, write_rows: int
    ) -> None:
        self._write_rows = write_rows
        self._buffer, self._batches, self._progress = buffer, batches, progress
        self._steps = buffer.storage.max_size
        self._window = min(self._steps // STEP_UNIT // 2, _TIMED_BATCHES)
        self._task = progress.add_task("Filling", total=self._steps)
        self.ledger = Ledger(self._steps)

    def _advance(self, buffers: dict[str, Safe], batch_count: int) -> dict[str, dict[str, Timing]]:
        extends, samples = Turns(), Turns()
        drawn: dict[str, TensorDict] = {}

        def draw(name: str) -> None:
            drawn[name] = buffers[name].buffer.sample(_SAMPLE_ROWS)

        for rows in itertools.islice(self._batches, batch_count):
            self.ledger.enter(rows)
            for part in rows.split(self._write_rows):
                extends.play({name: buffer.writer(part) for name, buffer in buffers.items()})
            samples.play({name: functools.partial(draw, name) for name in buffers})
            self.ledger.check(drawn[_OURS], drawn[_OURS]["index"])
            drawn.clear()
            self._progress.advance(self._task, len(rows))
        return dict(zip(_CALLS, (extends.timings(), samples.timings()), strict=True))

    def fill_to(self, row_count: int, peak: machine.Peak, directory: Path) -> Milestone:
        """Time the last batches before `row_count`; a new reference starts just before them."""
        remaining = (row_count - self.ledger.written) // BATCH_ROWS
        self._advance({_OURS: self._buffer}, remaining - 2 * self._window)
        storage = self._buffer.storage
        with machine.scratch(directory) as place:
            # The same capacity gives it the same shard size, and no turning of the ring.
            reference = Safe(self._steps, place, preflight="off")
            with contextlib.closing(reference):
                both = {_OURS: self._buffer, _REFERENCE: reference}
                self._advance(both, self._window)
                timings = self._advance(both, self._window)
        peak.look()
        stats, disk_bytes = storage.stats(), machine.du(self._buffer.directory)
        return Milestone(
            stats.rows, disk_bytes, stats.ram_bytes, peak.value, stats.compressed, timings
        )

    def check_every_row(self) -> None:
        indices = torch.arange(self._steps).split(_SAMPLE_ROWS)
        for part in self._progress.track(indices, description="Checking"):
            self.ledger.check(self._buffer.storage[part], part)


def run(
    batches: Iterator[TensorDict],
    steps: int,
    place: Path,
    directory: Path,
    write_rows: int = BATCH_ROWS,
    **options: Any,
) -> tuple[Report, int]:
    """The report and the count of wrong rows. The buffer goes in `place`."""
    with (
        contextlib.closing(Safe(steps, place / "buffer", **options)) as buffer,
        machine.Peak(machine.private_bytes) as peak,
        Progress(transient=True, refresh_per_second=1) as progress,
    ):
        soak = Soak(buffer, batches, progress, write_rows)
        early = soak.fill_to(steps // 10, peak, directory)
        started = time.perf_counter()
        late = soak.fill_to(steps, peak, directory)
        rate = (late.rows - early.rows) / (time.perf_counter() - started)
        soak.check_every_row()
    ledger = soak.ledger
    targets = [
        Target("wrong rows", ledger.wrong, "at most", 0),
        Target("peak private memory, GB", peak.value / 1e9, "at most", 2),
    ]
    for call in _CALLS:
        name = f"{call}: slowdown from {early.rows:,} to {late.rows:,} rows"
        growth = late.relative_time(call) / early.relative_time(call)
        targets.append(Target(name, growth, "at most", 1.5))
    note = (
        f"{ledger.checked:,} rows checked: every sample, then the whole buffer. "
        f"{rate:,.0f} steps a second, with the source, sampling and checking."
    )
    figures = {
        "Rows a write": str(write_rows),
        "Disk, by `du`": format_size(late.disk_bytes),
        "RAM fallback": format_size(late.fallback_bytes),
        **{f"{call}, ms": str(timings[_OURS]) for call, timings in late.timings.items()},
        "Rows checked": f"{ledger.checked:,}",
        "Limit": "`disk_budget`" if "disk_budget" in options else _limit(place),
    }
    return Report([_table(early, late)], targets, figures, [note]), ledger.wrong


def _limit(place: Path) -> str:
    return "volume" if place.is_mount() else ABSENT


def _table(*milestones: Milestone) -> Table:
    columns = [
        {
            "Disk, by `du`": format_size(milestone.disk_bytes),
            "RAM fallback": format_size(milestone.fallback_bytes),
            "Peak private memory": format_size(milestone.peak_private_bytes),
            "Frames": "compressed" if milestone.compressed else "raw",
        }
        | {
            f"{call}, {label}": cell
            for call, timings in milestone.timings.items()
            for label, cell in (
                ("ms", str(timings[_OURS])),
                ("ms of the reference", str(timings[_REFERENCE])),
                ("over the reference", number(milestone.relative_time(call))),
            )
        }
        for milestone in milestones
    ]
    return Table(
        "As the buffer fills",
        ["Rows", *(f"{milestone.rows:,}" for milestone in milestones)],
        [[label, *(column[label] for column in columns)] for label in columns[0]],
    )


def _pong(steps: int, directory: Path) -> tuple[Report, int]:
    makers = [
        functools.partial(make_pong, _GAMES_PER_WORKER, SEED + worker * _GAMES_PER_WORKER)
        for worker in range(_WORKERS)
    ]
    # Synchronous, so that the workers rest while a call is timed.
    collector = MultiSyncCollector(makers, frames_per_batch=BATCH_ROWS, total_frames=steps)
    try:
        batches = (batch.reshape(-1) for batch in collector)
        report, wrong = run(batches, steps, directory, directory)
    finally:
        collector.shutdown()
    report.notes.append(
        f"Collected live by `MultiSyncCollector`: {_WORKERS} workers of {_GAMES_PER_WORKER} games "
        "each. The workers' memory is not counted."
    )
    return report, wrong


def _cartpole(steps: int, directory: Path) -> tuple[Report, int]:
    recording = record("cartpole", min(steps, FULL.steps["cartpole"]))
    replay = Replay(recording, distinct=True)
    notes = [
        f"{len(recording):,} recorded steps are replayed, with a serial number written into 8 "
        "pixels of each plane so that no frame recurs."
    ]
    del recording
    options: dict[str, Any] = {"ram_budget": "4GB"}
    place = directory / "volume"
    with contextlib.ExitStack() as stack:
        try:
            stack.enter_context(_volume(place))
            room = f"a {format_size(_VOLUME_BYTES)} ext4 loop volume"
        except (OSError, subprocess.CalledProcessError) as error:
            print(f"Cannot mount a volume, so a disk budget stands in: {error}", file=sys.stderr)
            options["disk_budget"] = _VOLUME_BYTES
            room = f'`disk_budget="{format_size(_VOLUME_BYTES)}"`, for want of a volume,'
        batches = (replay.take() for _ in itertools.count())
        report, wrong = run(batches, steps, place, directory, write_rows=1, **options)
    report.notes += [*notes, f'The buffer has {room} and `ram_budget="4GB"`.']
    return report, wrong


@contextlib.contextmanager
def _volume(mount_point: Path) -> Iterator[None]:
    image = mount_point.with_suffix(".img")
    mount_point.mkdir()
    with image.open("wb") as file:
        file.truncate(_VOLUME_BYTES)
    subprocess.run(["mkfs.ext4", "-q", "-m0", image], check=True)
    subprocess.run(["mount", "-o", "loop", image, mount_point], check=True)
    try:
        yield
    finally:
        subprocess.run(["umount", "--lazy", mount_point], check=False)


def main() -> None:
    sources = {"pong": _pong, "cartpole": _cartpole}
    parser = argparse.ArgumentParser(prog="python -m benchmarks.million", description=__doc__)
    parser.add_argument("source", choices=sources)
    parser.add_argument("--steps", default="1M", help="fewer make a trial, which the docs ignore")
    parser.add_argument("--dir", type=Path, default=CACHE_DIR, help="where the buffer goes")
    arguments = parser.parse_args()
    try:
        steps = parse_count(arguments.steps, "--steps")
    except ValueError as error:
        parser.error(str(error))
    if steps < 2 * STEP_UNIT or steps % STEP_UNIT:
        parser.error(f"--steps must be a multiple of {STEP_UNIT:,}, from {2 * STEP_UNIT:,}")

    results.clean_up_on_sigterm()
    with machine.scratch(arguments.dir) as directory:
        report, wrong = sources[arguments.source](steps, directory)
    trial = steps != 10**6
    command = f"benchmarks.million {arguments.source}{f' --steps {steps}' * trial}"
    results.publish(f"million-{arguments.source}", report, command, arguments.dir, trial=trial)
    if wrong:
        sys.exit(f"{wrong:,} rows differ from their source.")


if __name__ == "__main__":
    main()
