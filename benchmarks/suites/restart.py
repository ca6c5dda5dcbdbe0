"""Resuming a large ring after a reboot, against reading and hashing its files once."""

from __future__ import annotations

import mmap
import multiprocessing
import os
import time
import warnings
from collections.abc import Callable
from pathlib import Path
from unittest import mock

import torch
import xxhash

import rbstorage
from benchmarks import machine
from benchmarks.checks import check_rows
from benchmarks.contenders import Safe, fill
from benchmarks.recordings import Recording, record
from benchmarks.replay import BATCH_ROWS, Replay
from benchmarks.report import Report, Table, Target, number
from benchmarks.scale import Scale
from rbstorage.system import process
from rbstorage.units import format_size

_WHOLE, _WITH_LOSS = "nothing lost", "rows lost and moved"
_PIECE_BYTES = 2**22
# Of the ring: what is written after it is full, and then again after the last sync.
_FURTHER_SHARE = 0.05
_CHECKED_BATCHES = 20


def _further_rows(capacity: int) -> int:
    return max(int(capacity * _FURTHER_SHARE) // BATCH_ROWS, 1) * BATCH_ROWS


def _write_and_die(recording: Recording, capacity: int, directory: Path) -> None:
    multiprocessing.set_start_method("fork", force=True)  # Its semaphores have no names to leak.
    ours, replay = Safe(capacity, directory), Replay(recording)
    rbstorage.resume(ours.buffer)
    replay.skip_to(ours.buffer.write_count)
    fill(ours, replay, capacity - len(ours.buffer) + _further_rows(capacity))
    ours.storage.sync()
    fill(ours, replay, _further_rows(capacity))
    os._exit(0)


def _hash_files(directory: Path) -> None:
    piece, digest = bytearray(_PIECE_BYTES), xxhash.xxh3_64()
    for path in filter(Path.is_file, directory.rglob("*")):
        with path.open("rb", buffering=0) as file:
            while size := file.readinto(piece):
                digest.update(memoryview(piece)[:size])


def _cold_seconds(directory: Path, action: Callable[[], object]) -> float:
    machine.evict(directory)
    started = time.perf_counter()
    action()
    return time.perf_counter() - started


def _check(ours: Safe, recording: Recording) -> None:
    """The newest rows, which lie just before the cursor."""
    replay, count = Replay(recording), min(_CHECKED_BATCHES * BATCH_ROWS, len(ours.buffer) // 10)
    replay.skip_to(ours.buffer.write_count - count)
    indices = (ours.buffer.writer._cursor - count + torch.arange(count)) % len(ours.buffer)
    check_rows("the resumed buffer", ours.storage, indices, replay.take(count))


def run(scale: Scale, directory: Path) -> Report:
    scene, capacity = scale.restart_scene, scale.restart_rows
    recording, rows, targets = record(scene, scale.steps[scene]), [], []
    for case in (_WHOLE, _WITH_LOSS):
        arguments = (recording, capacity, directory)
        writer = multiprocessing.get_context("forkserver").Process(
            target=_write_and_die, args=arguments
        )
        writer.start()
        writer.join()
        if case == _WITH_LOSS:
            with next(directory.glob("rbstore/*_index.column")).open("r+b") as column:
                column.write(bytes(min(mmap.PAGESIZE, capacity // 2)))
        reading = _cold_seconds(directory, lambda: _hash_files(directory))
        ours = Safe(capacity, directory)
        with (
            mock.patch.object(process, "boot_id", lambda case=case: case),
            warnings.catch_warnings(),
        ):
            warnings.simplefilter("ignore", rbstorage.StorageWarning)
            seconds = _cold_seconds(directory, lambda ours=ours: rbstorage.resume(ours.buffer))
        _check(ours, recording)
        rows.append([case, number(len(ours.buffer)), number(seconds), number(reading)])
        targets.append(
            Target("time over reading and hashing", seconds / reading, "at most", 3, case)
        )
        ours.close()
    title = f"{capacity:,} {scene} steps in {format_size(machine.du(directory))}, from a cold cache"
    header = ["After a reboot", "Rows kept", "`resume`, s", "Reading and hashing, s"]
    return Report([Table(title, header, rows)], targets)
