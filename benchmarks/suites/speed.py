"""Writes and samples against the peers: warm, with a cold page cache, and with busy cores."""

from __future__ import annotations

import functools
import statistics
from collections import defaultdict
from pathlib import Path

import numpy as np
import torch
from torchrl.data import PrioritizedSampler, SliceSampler, TensorDictReplayBuffer

from benchmarks import machine, scenes
from benchmarks.checks import check_against_source, check_against_stock
from benchmarks.contenders import (
    DEFAULT,
    LIST,
    STOCK,
    Contender,
    TorchRL,
    everyone,
    fill,
    line_up,
    missing_peers,
    samplers,
    write_to_all,
    writers,
)
from benchmarks.recordings import Recording
from benchmarks.replay import BATCH_ROWS, Replay
from benchmarks.report import ABSENT, Report, Table, Target, number
from benchmarks.scale import MAIN_RECORDINGS, Scale
from benchmarks.timing import Call, Timing, Turns, busy_cores, one_torch_thread, speedup, take_turns
from benchmarks.video import VIDEO
from rbstorage.units import format_size

COPY = "one plain copy"
EXTEND_1, EXTEND_250 = "`extend` 1", "`extend` 250"
SAMPLE_32, SAMPLE_256 = "`sample(32)`", "`sample(256)`"
SLICES, PRIORITIZED = "`SliceSampler`, 8 x 32", "prioritized `sample(256)`"
TURNING, COLD, BUSY = ", ring turning", ", cold cache", ", busy cores"
ONE_THREAD = ", one thread"

# Measure, our contenders, the peer, the least ratio of their speeds (for each main recording,
# or by scene), and the aim.
_TARGETS = (
    (EXTEND_1, [DEFAULT], STOCK, 2, 3),
    (EXTEND_1 + TURNING, [DEFAULT], STOCK, 1.8, 3),
    (EXTEND_250, [DEFAULT], STOCK, {"pong": 5}, 8),
    (EXTEND_250, [DEFAULT], STOCK, {"cartpole": 7}, 10),
    (EXTEND_250, [DEFAULT], STOCK, {"walker": 4}, 6),
    (SAMPLE_32, [DEFAULT], STOCK, {"pong": 3.3}, 5),
    (SAMPLE_32, [DEFAULT], STOCK, {"cartpole": 4.8}, 7),
    (SAMPLE_32, [DEFAULT], STOCK, {"walker": 3.8}, 5),
    (SAMPLE_256, [DEFAULT], COPY, {"pong": 1.1}, 1.4),
    (SAMPLE_256, [DEFAULT], COPY, {"cartpole": 1}, 1.4),
    (SAMPLE_256, [DEFAULT], COPY, {"walker": 0.75}, 1),
)
_VIDEO_PEERS = ("raw", "zstd", STOCK)  # cpprb is set up for stacks, which the video lacks.

Contenders = dict[str, Contender]
Measures = dict[str, dict[str, Timing]]


def run(scale: Scale, directory: Path) -> Report:
    report = Report(notes=[f"{name} is not installed, so left out." for name in missing_peers()])
    for name, recording in scenes.load(scale, (*MAIN_RECORDINGS, VIDEO)):
        small = min(len(recording), scale.speed_rows)
        if name == VIDEO:
            large, peers = scale.large_video_rows, list(_VIDEO_PEERS)
        else:
            large, peers = scale.large_rows, [peer for peer in everyone() if peer != DEFAULT]
        example = recording.rows(0, 1)
        with (
            line_up([DEFAULT], large, example, directory) as ours,
            line_up(peers, small, example, directory) as others,
        ):
            measures, read_bytes = _measure(ours | others, recording, scale.rounds)
        title = f"{name}, {large:,} rows for the default and {small:,} for the rest: ms a call"
        report.tables.append(_table(title, measures, read_bytes))
        report.targets += _targets(name, measures)
        report.figures[name] = {
            measure: {contender: timing.median for contender, timing in timings.items()}
            for measure, timings in measures.items()
        }
    return report


def _measure(
    contenders: Contenders, recording: Recording, rounds: int
) -> tuple[Measures, dict[str, float]]:
    """The timings, and the bytes that a cold call read from the disk."""
    replay, ours = Replay(recording), contenders[DEFAULT]
    small = contenders[STOCK].storage.max_size
    # With this head start, every ring takes the same timed rows and is full at the same moment.
    fill(ours, replay, ours.storage.max_size - small)
    measures = _writes(contenders, replay, small, rounds)
    check_against_source(DEFAULT, ours.storage, recording, replay.taken)
    check_against_stock({name: each for name, each in contenders.items() if name != DEFAULT})
    measures |= _samples(contenders, rounds)
    with one_torch_thread():
        measures[SAMPLE_256 + ONE_THREAD] = take_turns(_samplers_and_copy(contenders, 256), rounds)
    measures |= _busy(contenders, replay, (rounds + 1) // 2)
    # These attach more buffers to each storage, which every later write would notify.
    measures |= _other_samplers(contenders, rounds)
    measures[SAMPLE_256 + COLD], read_bytes = _cold(contenders, (rounds + 2) // 3)
    return measures, read_bytes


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
        SAMPLE_32: take_turns(_samplers_and_copy(contenders, 32), 8 * rounds),
        SAMPLE_256: take_turns(_samplers_and_copy(contenders, 256), 2 * rounds),
    }


def _busy(contenders: Contenders, replay: Replay, rounds: int) -> Measures:
    with busy_cores():
        return {
            SAMPLE_256 + BUSY: take_turns(_samplers_and_copy(contenders, 256), rounds),
            EXTEND_250 + BUSY: _extend(contenders, replay, BATCH_ROWS, rounds),
        }


def _other_samplers(contenders: Contenders, rounds: int) -> Measures:
    slices, prioritized = {}, {}
    for name, contender in contenders.items():
        if not isinstance(contender, TorchRL) or name == LIST:
            continue
        over_storage = functools.partial(
            TensorDictReplayBuffer, storage=contender.storage, batch_size=256
        )
        by_slice = SliceSampler(num_slices=8, traj_key=("collector", "traj_ids"))
        slices[name] = over_storage(sampler=by_slice).sample
        capacity = contender.storage.max_size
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
    names = [name for name in (*everyone(), COPY) if name in measures[SAMPLE_32]]
    rows = [[label, *(row.get(name, ABSENT) for name in names)] for label, row in cells.items()]
    return Table(title, ["Call", *names], rows)


def _targets(case: str, measures: Measures) -> list[Target]:
    return [
        Target(
            f"{measure}: {name} over {peer}",
            speedup(measures[measure], name, peer),
            "at least",
            bound[case] if isinstance(bound, dict) else bound,
            case,
            aim,
        )
        for measure, names, peer, bound, aim in _TARGETS
        for name in names
        if peer in measures[measure]
        and case in (bound if isinstance(bound, dict) else MAIN_RECORDINGS)
    ]
