"""Peak memory of `rbstorage convert` for some Pong steps, and for ten times as many."""

from __future__ import annotations

import subprocess
import sys
import time
from pathlib import Path

from torchrl.data import ReplayBuffer

import rbstorage
from benchmarks import machine
from benchmarks.recordings import record
from benchmarks.replay import batches
from benchmarks.report import Report, Table, Target, number
from benchmarks.scale import Scale
from rbstorage.units import format_size

# Each conversion reads what the one before it wrote.
_STAGES = (("rbstorage", "zarr"), ("zarr", "memmap"), ("memmap", "rbstorage"))
_COMMAND = """
import sys
from benchmarks import machine
from rbstorage.cli.main import main
with machine.Peak(machine.private_bytes) as peak:
    status = main(sys.argv[1:])
print(peak.value)
sys.exit(status)
"""


def run(scale: Scale, directory: Path) -> Report:
    small, large = scale.save_rows // 10, scale.save_rows
    few, many = _measure(small, directory), _measure(large, directory)
    rows, targets = [], []
    for stage, (few_bytes, _), (many_bytes, seconds) in zip(_STAGES, few, many, strict=True):
        name = " to ".join(stage)
        rows.append([name, format_size(few_bytes), format_size(many_bytes), number(seconds)])
        ratio = many_bytes / few_bytes
        targets.append(Target("memory for ten times the rows", ratio, "at most", 1.1, name))
    headings = ["Conversion", f"Peak, {small:,} steps", f"Peak, {large:,} steps", "Seconds"]
    return Report([Table("Converting Pong", headings, rows)], targets)


def _measure(steps: int, directory: Path) -> list[tuple[int, float]]:
    """For each stage, the peak of the private memory, and the seconds."""
    results = []
    with machine.scratch(directory) as parent:
        source = parent / "source"
        with rbstorage.SafeMemmapStorage(steps, scratch_dir=source) as storage:
            rb = ReplayBuffer(storage=storage)
            for rows in batches(record("pong", steps)):
                rb.extend(rows)
        for _, name in _STAGES:
            command = [sys.executable, "-c", _COMMAND, "convert", source, parent / name]
            started = time.perf_counter()
            printed = subprocess.check_output([*command, "--to", name], text=True)
            results.append((int(printed.split()[-1]), time.perf_counter() - started))
            source = parent / name
    return results
