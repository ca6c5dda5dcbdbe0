"""Bytes a step and peak private memory of every contender, each in a process of its own."""

from __future__ import annotations

import dataclasses
import gc
import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from benchmarks import machine
from benchmarks.contenders import PEER_MODULES, everyone, line_up, write_to_all
from benchmarks.recordings import Recording, record
from benchmarks.replay import batches
from benchmarks.report import Report, Table
from benchmarks.scale import MAIN_RECORDINGS, Scale
from rbstorage.units import format_size

_SAMPLES = 3


@dataclasses.dataclass(frozen=True)
class Usage:
    disk_bytes: int
    ram_bytes: int
    peak_ram_bytes: int


def run(scale: Scale, directory: Path) -> Report:
    # Forking from a server saves importing torch each time, and inherits no freed memory to reuse.
    context = multiprocessing.get_context("forkserver")
    peers = [module for name, module in PEER_MODULES.items() if name in everyone()]
    context.set_forkserver_preload([__name__, "rbstorage.adapter.storage", *peers])
    report = Report()
    for name, steps in scale.lengths(MAIN_RECORDINGS).items():
        recording = record(name, min(steps, scale.memory_rows))
        usages: dict[str, Usage] = {}
        for contender in everyone():
            with ProcessPoolExecutor(1, mp_context=context) as process:
                measuring = process.submit(_measure, contender, recording, directory)
                usages[contender] = measuring.result()
        report.tables.append(_table(name, len(recording), usages))
        report.figures[name] = {
            contender: {
                "disk": usage.disk_bytes / len(recording),
                "ram": usage.ram_bytes / len(recording),
                "peak": usage.peak_ram_bytes,
            }
            for contender, usage in usages.items()
        }
    return report


def _measure(name: str, recording: Recording, directory: Path) -> Usage:
    gc.freeze()  # Collecting would otherwise walk, and so copy, all that the server imported.
    example = recording.rows(0, 2)
    # What a library loads on first use is not the buffer's.
    with line_up([name], 8, example, directory) as trial:
        write_to_all(trial, example)
        trial[name].sampler(2)()

    baseline = machine.settled_private_bytes()
    with (
        line_up([name], len(recording), example, directory) as contenders,
        machine.Peak(machine.private_bytes) as peak,
    ):
        contender = contenders[name]
        for rows in batches(recording):
            contender.writer(rows)()
            peak.look()
        del rows
        ram_bytes = machine.settled_private_bytes() - baseline
        for _ in range(_SAMPLES):
            batch = contender.sampler(256)()
            peak.look()
        del batch
        disk_bytes = machine.du(contender.directory) if contender.directory else 0
    return Usage(disk_bytes, max(ram_bytes, 0), peak.value - baseline)


def _table(name: str, row_count: int, usages: dict[str, Usage]) -> Table:
    return Table(
        f"{name}, {row_count:,} rows",
        ["Buffer", "Disk bytes a step", "RAM bytes a step", "Peak private memory"],
        [
            [
                contender,
                f"{usage.disk_bytes / row_count:,.0f}",
                f"{usage.ram_bytes / row_count:,.0f}",
                format_size(usage.peak_ram_bytes),
            ]
            for contender, usage in usages.items()
        ],
    )
