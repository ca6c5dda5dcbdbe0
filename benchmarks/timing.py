"""Timing contenders in turns, so that each meets the same noise."""

from __future__ import annotations

import contextlib
import dataclasses
import os
import random
import subprocess
import sys
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping

import numpy as np
import torch

from benchmarks.report import number

Call = Callable[[], object]

# Ends with its parent, even if that is killed.
_SPIN = """
import os, sys
print(flush=True)
while os.getppid() == int(sys.argv[1]):
    sum(range(100_000))
"""


@dataclasses.dataclass(frozen=True)
class Timing:
    """Seconds a call. `spread` is half the interquartile range, as a share of the median."""

    median: float
    spread: float
    mean: float

    @classmethod
    def of(cls, seconds: list[float]) -> Timing:
        low, median, high = np.percentile(seconds, [25, 50, 75]).tolist()
        return cls(median, (high - low) / 2 / median, float(np.mean(seconds)))

    def __str__(self) -> str:
        return f"{number(self.median * 1000)} ±{self.spread:.0%}"


class Turns:
    """Each round calls every contender once, in a new order: a call inherits the last's caches."""

    def __init__(self) -> None:
        self._seconds: dict[str, list[float]] = defaultdict(list)
        self._order = random.Random(0)

    def play(self, calls: Mapping[str, Call]) -> None:
        for name in self._order.sample(list(calls), len(calls)):
            started = time.perf_counter()
            calls[name]()
            self._seconds[name].append(time.perf_counter() - started)

    def timings(self) -> dict[str, Timing]:
        return {name: Timing.of(seconds) for name, seconds in self._seconds.items()}


def take_turns(calls: Mapping[str, Call], rounds: int) -> dict[str, Timing]:
    """Time `rounds` rounds, after one that is not counted."""
    Turns().play(calls)
    turns = Turns()
    for _ in range(rounds):
        turns.play(calls)
    return turns.timings()


def speedup(timings: Mapping[str, Timing], name: str, peer: str) -> float:
    return timings[peer].median / timings[name].median


@contextlib.contextmanager
def busy_cores() -> Iterator[None]:
    """Keep one process spinning for each core, as environments do in training."""
    with contextlib.ExitStack() as stack:
        for _ in os.sched_getaffinity(0):
            command = [sys.executable, "-c", _SPIN, str(os.getpid())]
            spinner = stack.enter_context(subprocess.Popen(command, stdout=subprocess.PIPE))
            stack.callback(spinner.kill)
            spinner.stdout.readline()
        yield


@contextlib.contextmanager
def one_torch_thread() -> Iterator[None]:
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)
