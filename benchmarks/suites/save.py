"""`rbstorage.save` of a full Pong buffer against the stock `dumps`, on the same file system."""

from __future__ import annotations

import functools
from pathlib import Path

import rbstorage
from benchmarks import machine
from benchmarks.checks import check_against_stock
from benchmarks.contenders import OURS, STOCK, TorchRL, line_up, write_to_all
from benchmarks.recordings import record
from benchmarks.replay import batches
from benchmarks.report import Report, Table, Target, number
from benchmarks.scale import Scale
from benchmarks.timing import Call, Turns, speedup
from rbstorage.units import format_size

_MOST_ROUNDS = 3
_CHECK_STRIDE = 97


def run(scale: Scale, directory: Path) -> Report:
    recording = record("pong", scale.save_rows)
    capacity, example = len(recording), recording.rows(0, 1)
    turns, added_bytes = Turns(), {}
    with line_up((*OURS, STOCK), capacity, example, directory) as contenders:
        for rows in batches(recording):
            write_to_all(contenders, rows)
        for contender in contenders.values():
            machine.flush(contender.directory)
        live_bytes = {name: machine.du(each.directory) for name, each in contenders.items()}

        for _ in range(min(scale.rounds, _MOST_ROUNDS)):
            for name, contender in contenders.items():
                # Removed at once, so that writing back the stock copy slows nobody's fsync.
                with machine.scratch(directory) as parent:
                    path = parent / "checkpoint"
                    turns.play({name: _saver(name, contender, path)})
                    added_bytes[name] = machine.du(contender.directory, path) - live_bytes[name]
                    if name != STOCK:
                        with line_up([name], capacity, example, directory) as loaded:
                            loaded[name].buffer.loads(path)
                            check_against_stock(loaded | {STOCK: contenders[STOCK]}, _CHECK_STRIDE)

    timings = turns.timings()
    added_percent = {name: 100 * added_bytes[name] / live_bytes[name] for name in timings}
    table = Table(
        f"Saving {capacity:,} Pong steps",
        ["Storage", "Milliseconds", "Speed ratio", "Buffer on disk", "Added by the checkpoint"],
        [
            [
                name,
                str(timing),
                number(speedup(timings, name, STOCK)),
                format_size(live_bytes[name]),
                f"{format_size(added_bytes[name])} ({number(added_percent[name])}%)",
            ]
            for name, timing in timings.items()
        ],
    )
    speed = speedup(timings, "default", STOCK)
    targets = [Target("speed over `dumps`", speed, "at least", 20, "default")]
    targets += [
        Target("disk added, % of the buffer", added_percent[name], "at most", 10, name)
        for name in ("default", "raw")
    ]
    return Report([table], targets)


def _saver(name: str, contender: TorchRL, path: Path) -> Call:
    if name == STOCK:
        return functools.partial(contender.buffer.dumps, path)
    return functools.partial(rbstorage.save, contender.buffer, path)
