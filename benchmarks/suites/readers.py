"""Two processes that sample one storage against one process, and a writer beside the two."""

from __future__ import annotations

import contextlib
import multiprocessing
import statistics
import time
from collections.abc import Iterator
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import torch
from torchrl.data import TensorDictReplayBuffer

from benchmarks import machine
from benchmarks.checks import check_against_source
from benchmarks.contenders import DEFAULT, Contender, fill, line_up
from benchmarks.recordings import record
from benchmarks.replay import BATCH_ROWS, Replay
from benchmarks.report import Report, Target, number
from benchmarks.scale import Scale

_SAMPLE_ROWS = 256
_WRITING_TURNS = 10  # The writer runs for this many times `Scale.turn_seconds`.
_CHECK_STRIDE = 7


def run(scale: Scale, directory: Path) -> Report:
    scene, capacity, seconds = scale.readers_scene, scale.large_rows, scale.turn_seconds
    recording = record(scene, scale.steps[scene])
    replay = Replay(recording)
    with line_up([DEFAULT], capacity, recording.rows(0, 1), directory) as contenders:
        ours = contenders[DEFAULT]
        fill(ours, replay, capacity)
        machine.flush(ours.directory)
        with _reader(ours.storage) as first, _reader(ours.storage) as second:
            both = [first, second]
            _rows_a_second(both, 2 * seconds)  # Not counted: each maps the files as it meets them.
            turns = [
                (_rows_a_second([both[turn % 2]], seconds), _rows_a_second(both, seconds))
                for turn in range(scale.rounds)
            ]
            writes = _write_beside(both, ours, replay, _WRITING_TURNS * seconds)
        check_against_source(DEFAULT, ours.storage, recording, replay.taken, _CHECK_STRIDE)

    one, two = map(statistics.median, zip(*turns, strict=True))
    note = (
        f"One process samples {one:,.0f} rows a second, and two {two:,.0f}. Beside the two, "
        f"`extend` {BATCH_ROWS} takes a median of {number(1000 * statistics.median(writes))} ms, "
        f"and at worst {number(1000 * max(writes))} ms."
    )
    target = Target("two sampling processes over one", two / one, "at least", 1.5, scene, aim=1.9)
    return Report(targets=[target], notes=[note])


@contextlib.contextmanager
def _reader(storage: Any) -> Iterator[Connection]:
    """A process that samples for as many seconds as it is sent, and answers in rows a second."""
    context = multiprocessing.get_context("forkserver")
    near, far = context.Pipe()
    process = context.Process(target=_serve, args=(storage, far), daemon=True)
    process.start()
    far.close()  # If the process dies, `recv` then raises and does not wait for ever.
    try:
        yield near
    finally:
        near.close()
        process.join()


def _serve(storage: Any, parent: Connection) -> None:
    torch.set_num_threads(1)
    torch.seed()  # Forked from one server, the readers would otherwise draw the same rows.
    # Without shared=True, so that torchrl's own lock does not make the readers take turns.
    buffer = TensorDictReplayBuffer(storage=storage, batch_size=_SAMPLE_ROWS)
    with contextlib.suppress(EOFError, ConnectionError):
        while True:
            seconds = parent.recv()
            rows, elapsed, started = 0, 0.0, time.perf_counter()
            while elapsed < seconds:
                rows += len(buffer.sample())
                elapsed = time.perf_counter() - started
            parent.send(rows / elapsed)


def _rows_a_second(readers: list[Connection], seconds: float) -> float:
    for reader in readers:
        reader.send(seconds)
    return sum(reader.recv() for reader in readers)


def _write_beside(
    readers: list[Connection], contender: Contender, replay: Replay, seconds: float
) -> list[float]:
    """The seconds that each write took, waits included, until a reader stopped."""
    for reader in readers:
        reader.send(seconds)
    writes: list[float] = []
    while not writes or not any(reader.poll() for reader in readers):
        write = contender.writer(replay.take())
        started = time.perf_counter()
        write()
        writes.append(time.perf_counter() - started)
    for reader in readers:
        reader.recv()
    return writes
