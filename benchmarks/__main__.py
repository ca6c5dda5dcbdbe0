"""Measure rbstorage against its peers, and print each target as met or missed."""

from __future__ import annotations

import argparse
import time
from pathlib import Path

from benchmarks import docs, machine, results
from benchmarks.recordings import CACHE_DIR
from benchmarks.scale import FULL, QUICK
from benchmarks.suites import (
    arrays,
    convert,
    depth,
    durability,
    loop,
    memory,
    opening,
    planner,
    readers,
    restart,
    save,
    sb3_runs,
    size,
    speed,
    stalls,
    wide,
    windows,
)

SUITES = {
    "speed": speed,
    "loop": loop,
    "arrays": arrays,
    "sb3": sb3_runs,
    "size": size,
    "depth": depth,
    "memory": memory,
    "readers": readers,
    "stalls": stalls,
    "wide": wide,
    "durability": durability,
    "restart": restart,
    "save": save,
    "open": opening,
    "convert": convert,
    "windows": windows,
    "planner": planner,
}


def _parse(argv: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks",
        description=__doc__,
        epilog="\n".join(f"{name:10} {suite.__doc__}" for name, suite in SUITES.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("suites", nargs="*", metavar="SUITE", help="default: all of them")
    mode = parser.add_mutually_exclusive_group()
    mode.add_argument("--quick", action="store_true", help="a small trial, too small to quote")
    mode.add_argument(
        "--docs",
        action="store_true",
        help="run only the suites named, if any, then write the docs from the kept results",
    )
    parser.add_argument("--dir", type=Path, default=CACHE_DIR, help="where the buffers go")
    arguments = parser.parse_args(argv)
    if unknown := [name for name in arguments.suites if name not in SUITES]:
        parser.error(f"unknown suite {unknown[0]!r}; choose from {', '.join(SUITES)}")
    if arguments.docs and not arguments.suites and not results.kept():
        parser.error("there are no results yet; run the suites first")
    return arguments


def main(argv: list[str] | None = None) -> None:
    arguments = _parse(argv)
    targets = []
    for name in arguments.suites or ([] if arguments.docs else SUITES):
        started = time.perf_counter()
        with machine.scratch(arguments.dir) as directory:
            report = SUITES[name].run(QUICK if arguments.quick else FULL, directory)
        command = f"benchmarks {name}{' --quick' * arguments.quick}"
        results.publish(name, report, command, arguments.dir, trial=arguments.quick)
        print(f"\n{name} took {time.perf_counter() - started:.0f} s.", flush=True)
        targets += report.targets
    if targets:
        print(f"\n{sum(target.met for target in targets)} of {len(targets)} targets met.")
    if arguments.docs:
        kept = results.kept()
        reports = {name: kept[name] for name in SUITES if name in kept} | kept
        docs.write(reports, docs.PAGE)
        print(f"Wrote {', '.join(reports)} into {docs.PAGE}.")


if __name__ == "__main__":
    results.clean_up_on_sigterm()
    main()
