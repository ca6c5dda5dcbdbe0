"""Writes and samples against the peers: warm, with a cold page cache, and with busy cores."""

from __future__ import annotations

import functools
import statistics
from collections import defaultdict
from pathlib import Path

import numpy as np
import torch
from torchrl.data import PrioritizedSampler, SliceSampler, TensorDictReplayBuffer

from benchmarks import machine
from benchmarks.contenders import (
    CPPRB,
    LIST,
    STOCK,
    Contender,
    TorchRL,
    check_against_stock,
    everyone,
    line_up,
    missing_peers,
    samplers,
    write_to_all,
    writers,
)
from benchmarks.recordings import record
from benchmarks.replay import BATCH_ROWS, Replay
from benchmarks.report import ABSENT, Report, Table, Target, number
from benchmarks.scale import MAIN_RECORDINGS, Scale
from benchmarks.timing import Call, Timing, Turns, busy_cores, speedup, take_turns
from rbstorage.units import format_size

COPY = "one plain copy"
EXTEND_1, EXTEND_250 = "`extend` 1", "`extend` 250"
SAMPLE_32, SAMPLE_256 = "`sample(32)`", "`sample(256)`"
SLICES, PRIORITIZED = "`SliceSampler`, 8 x 32", "prioritized `sample(256)`"
TURNING, COLD, BUSY = ", ring turning", ", cold cache", ", busy cores"

# Measure, our contenders, the peer, the least ratio of their speeds (for all recordings, or by
# name), and the aim.
_TARGETS = (
    (SAMPLE_32, ["default"], CPPRB, {"pong": 1, "cartpole": 1}, 2),
    (SAMPLE_256, ["default"], CPPRB, {"pong": 1, "cartpole": 1}, 2),
    (SAMPLE_256, ["default"], COPY, {"pong": 0.9, "cartpole": 1}, 1.4),
    (SAMPLE_256, ["default"], COPY, {"walker": 0.65}, 1),
    (EXTEND_250, ["default"], STOCK, 4, 8),
    (EXTEND_250 + TURNING, ["default"], STOCK, 4, 8),
    (EXTEND_1, ["default"], STOCK, 1.5, 2.5),
    (SAMPLE_256, ["raw"], STOCK, 3, None),
    (SAMPLE_256, ["raw"], CPPRB, 1, None),
    (SAMPLE_256, ["zstd"], STOCK, 1.5, 3),
    (SAMPLE_256, ["zarr"], STOCK, 1, None),
    (SAMPLE_256 + COLD, ["raw", "zstd"], STOCK, 3, 10),
    (EXTEND_250, ["raw", "zstd"], STOCK, 2, 4),
    (EXTEND_250 + TURNING, ["raw", "zstd"], STOCK, 2, 4),
    (EXTEND_1, ["raw", "zstd"], STOCK, 1, 2),
    (EXTEND_1 + TURNING, ["raw", "zstd"], STOCK, 1, 2),
    (SLICES, ["raw", "zstd"], STOCK, 2, 4),
)
_AIM_OVER_COPY = 0.9

Contenders = dict[str, Contender]
Measures = dict[str, dict[str, Timing]]


def run(scale: Scale, directory: Path) -> Report:
    report = Report(notes=[f"{name} is not installed, so left out." for name in missing_peers()])
    for name, steps in scale.lengths(MAIN_RECORDINGS).items():
        capacity = min(steps, scale.speed_rows)
        recording = record(name, min(steps, 2 * capacity))
        with line_up(everyone(), capacity, recording.rows(0, 1), directory) as contenders:
            replay = Replay(recording)
            measures = _writes(contenders, replay, capacity, scale.rounds)
            check_against_stock(contenders)
            measures |= _samples(contenders, scale.rounds)
            measures |= _busy(contenders, replay, scale.rounds)
            # These attach more buffers to each storage, which every later write would notify.
            measures |= _other_samplers(contenders, capacity, scale.rounds)
            measures[SAMPLE_256 + COLD], read_bytes = _cold(contenders, (scale.rounds + 1) // 2)
        title = f"{name}, {capacity:,} rows: milliseconds a call"
        report.tables.append(_table(title, measures, read_bytes))
        report.targets += _targets(name, measures)
        report.figures[name] = {
            measure: {contender: timing.median for contender, timing in timings.items()}
            for measure, timings in measures.items()
        }
    shares = (
        f"{name} {number(seconds[SAMPLE_256][COPY] / seconds[SAMPLE_256]['raw'])}"
        for name, seconds in report.figures.items()
    )
    report.notes.append(
        f"Speed of a raw {SAMPLE_256} over {COPY} (aim {_AIM_OVER_COPY}): {', '.join(shares)}."
    )
    return report


def _extend(contenders: Contenders, replay: Replay, rows: int, rounds: int) -> dict[str, Timing]:
    turns = Turns()
    for _ in range(rounds):
        turns.play(writers(contenders, replay.take(rows)))
    return turns.timings()


def _on_disk(contenders: Contenders) -> Contenders:
    return {name: contender for name, contender in contenders.items() if contender.directory}


def _writes(contenders: Contenders, replay: Replay, capacity: int, rounds: int) -> Measures:
    single_rows = min(10 * rounds, BATCH_ROWS - 1)
    write_to_all(contenders, replay.take(BATCH_ROWS - single_rows))
    filling_batch = _extend(contenders, replay, BATCH_ROWS, capacity // BATCH_ROWS - 1)
    filling_row = _extend(contenders, replay, 1, single_rows)
    # A ring of a real size has been written back by the time it comes round.
    for contender in _on_disk(contenders).values():
        machine.flush(contender.directory)
    return {
        EXTEND_1: filling_row,
        EXTEND_250: filling_batch,
        EXTEND_1 + TURNING: _extend(contenders, replay, 1, single_rows),
        EXTEND_250 + TURNING: _extend(contenders, replay, BATCH_ROWS, rounds),
    }


def _samplers_and_copy(contenders: Contenders, batch_size: int) -> dict[str, Call]:
    batch = contenders[STOCK].sampler(batch_size)()
    pixels = np.stack([batch["pixels"].numpy(), batch["next", "pixels"].numpy()])
    copy = functools.partial(np.copyto, pixels.copy(), pixels)
    return samplers(contenders, batch_size) | {COPY: copy}


def _samples(contenders: Contenders, rounds: int) -> Measures:
    return {
        SAMPLE_32: take_turns(_samplers_and_copy(contenders, 32), 3 * rounds),
        SAMPLE_256: take_turns(_samplers_and_copy(contenders, 256), rounds),
    }


def _busy(contenders: Contenders, replay: Replay, rounds: int) -> Measures:
    with busy_cores():
        return {
            SAMPLE_256 + BUSY: take_turns(_samplers_and_copy(contenders, 256), rounds),
            EXTEND_250 + BUSY: _extend(contenders, replay, BATCH_ROWS, (rounds + 1) // 2),
        }


def _other_samplers(contenders: Contenders, capacity: int, rounds: int) -> Measures:
    slices, prioritized = {}, {}
    for name, contender in contenders.items():
        if not isinstance(contender, TorchRL) or name == LIST:
            continue
        over_storage = functools.partial(
            TensorDictReplayBuffer, storage=contender.storage, batch_size=256
        )
        by_slice = SliceSampler(num_slices=8, traj_key=("collector", "traj_ids"))
        slices[name] = over_storage(sampler=by_slice).sample
        buffer = over_storage(sampler=PrioritizedSampler(capacity, alpha=0.6, beta=0.4))
        buffer.update_priority(torch.arange(capacity), torch.linspace(0.1, 1, capacity))
        prioritized[name] = buffer.sample
    return {SLICES: take_turns(slices, rounds), PRIORITIZED: take_turns(prioritized, rounds)}


def _cold(contenders: Contenders, rounds: int) -> tuple[dict[str, Timing], dict[str, float]]:
    """Times, and the bytes that a call read from the disk, which show that the cache was cold."""
    turns, read_bytes = Turns(), defaultdict(list)
    for _ in range(rounds):
        for name, contender in _on_disk(contenders).items():
            machine.evict(contender.directory)
            before = machine.bytes_read_from_disk()
            turns.play({name: contender.sampler(256)})
            read_bytes[name].append(machine.bytes_read_from_disk() - before)
    return turns.timings(), {name: statistics.median(read) for name, read in read_bytes.items()}


def _table(title: str, measures: Measures, read_bytes: dict[str, float]) -> Table:
    cells = {
        measure: {name: str(timing) for name, timing in timings.items()}
        for measure, timings in measures.items()
    }
    cells["read from disk by a cold call"] = {
        name: format_size(size) for name, size in read_bytes.items()
    }
    cells[f"mean of {EXTEND_250}{TURNING}"] = {
        name: number(timing.mean * 1000) for name, timing in measures[EXTEND_250 + TURNING].items()
    }
    names = [*everyone(), COPY]
    rows = [[label, *(row.get(name, ABSENT) for name in names)] for label, row in cells.items()]
    return Table(title, ["Call", *names], rows)


def _targets(case: str, measures: Measures) -> list[Target]:
    return [
        Target(
            f"{measure}: speed of {name} over {peer}",
            speedup(measures[measure], name, peer),
            "at least",
            bound[case] if isinstance(bound, dict) else bound,
            case,
            aim,
        )
        for measure, names, peer, bound, aim in _TARGETS
        for name in names
        if peer in measures[measure] and (not isinstance(bound, dict) or case in bound)
    ]
