"""The latest report of each suite, kept in the cache until the docs are written."""

from __future__ import annotations

import signal
import sys
from pathlib import Path

from benchmarks import machine
from benchmarks.recordings import CACHE_DIR
from benchmarks.report import Report

RESULTS_DIR = CACHE_DIR / "results"


def clean_up_on_sigterm() -> None:
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))


def publish(name: str, report: Report, command: str, directory: Path, *, trial: bool) -> None:
    """Print and keep a report. Trials are kept apart, so that the docs never show them."""
    report.machine = machine.describe(directory)
    origin = f"Measured by `python -m {command}` on {report.machine}."
    print(f"\n## {name}\n\n{report.markdown()}\n\n{origin}", flush=True)
    report.write((RESULTS_DIR / "trials" if trial else RESULTS_DIR) / f"{name}.json")


def kept() -> dict[str, Report]:
    return {path.stem: Report.read(path) for path in sorted(RESULTS_DIR.glob("*.json"))}
