"""Real Pong into the stock storage and ours, side by side."""

import contextlib
import logging
import statistics
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import torchrl.collectors
from torchrl.data import LazyMemmapStorage, TensorDictReplayBuffer

from rbstorage.adapter import SafeMemmapStorage
from rbstorage.demo.envs import make_env
from rbstorage.errors import StorageFullError
from rbstorage.space.room import Limits, room_for
from rbstorage.system import disk, memory
from rbstorage.units import format_size

ENV_NAME = "ALE/Pong-v5"
BATCH_ROWS = 256
STOCK = "LazyMemmapStorage"

_FRAMES_PER_BATCH = 250
_CHECKED_BATCHES = 10
_TIMED_BATCHES = 30
# Two stacks of four frames, and each frame once more for each of our storages.
_MOST_BYTES_PER_STEP = 10 * 84 * 84


@dataclass(frozen=True)
class Result:
    storage: str
    disk_bytes: int
    sample_seconds: float
    # Sampled rows that were compared with the stock storage's, and those that differed.
    checked_rows: int
    wrong_rows: int


def _check_room(root: Path, steps: int) -> None:
    """The stock storage would die of SIGBUS."""
    machine, in_ram = (disk.probe_disk(root), memory.probe_memory()), disk.file_system(root).in_ram
    spare = room_for(Limits(), *machine, disk_is_ram=in_ram).disk_bytes
    if (size := steps * _MOST_BYTES_PER_STEP) > spare:
        raise StorageFullError(
            f"{steps:,} steps need {format_size(size, beside=spare)}, mostly for "
            f"{STOCK}, but {root} has {format_size(spare, beside=size)} to spare. Use fewer steps."
        )


def _collect(env: Any, steps: int, buffers: list[Any], report: Callable[[float], None]) -> None:
    collector = torchrl.collectors.Collector(env, frames_per_batch=min(_FRAMES_PER_BATCH, steps))
    done = 0
    try:
        for batch in collector:
            batch = batch[: steps - done]
            for rb in buffers:
                rb.extend(batch.copy())
            done += len(batch)
            report(done / steps)
            if done == steps:
                break
    finally:
        collector.shutdown(close_env=False)


def count_wrong_rows(sample: Any, stock: Any) -> int:
    """The rows of `sample` that differ, in any key, from the same rows of the stock buffer."""
    wrong = torch.zeros(len(sample), dtype=torch.bool)
    for key, expected in stock[sample["index"]].items(include_nested=True, leaves_only=True):
        wrong |= (sample[key] != expected).reshape(len(sample), -1).any(dim=1)
    return int(wrong.sum())


def _sample_seconds(buffers: dict[str, Any]) -> dict[str, float]:
    """In turns, so that each meets the same noise."""
    seconds: dict[str, list[float]] = {name: [] for name in buffers}
    for _ in range(_TIMED_BATCHES):
        for name, rb in buffers.items():
            started = time.perf_counter()
            rb.sample()
            seconds[name].append(time.perf_counter() - started)
    return {name: statistics.median(times) for name, times in seconds.items()}


def _disk_bytes(storage: Any) -> int:
    return sum(path.lstat().st_blocks * 512 for path in Path(storage.scratch_dir).rglob("*"))


def compare(steps: int, report: Callable[[float], None]) -> list[Result]:
    """The stock storage comes first. `report` is told what share of the steps is collected."""
    root = disk.temporary_root()
    _check_room(root, steps)
    with contextlib.ExitStack() as stack:
        logger = logging.getLogger("torchrl")
        stack.callback(logger.setLevel, logger.level)
        logger.setLevel(logging.WARNING)
        env = make_env(ENV_NAME)
        stack.callback(env.close)
        root.mkdir(parents=True, exist_ok=True)
        directory = stack.enter_context(tempfile.TemporaryDirectory(prefix="demo-", dir=root))
        storages = {
            STOCK: LazyMemmapStorage(steps, scratch_dir=directory, auto_cleanup=False),
            "SafeMemmapStorage": stack.enter_context(SafeMemmapStorage(steps)),
            "SafeMemmapStorage, raw": stack.enter_context(
                SafeMemmapStorage(steps, compression="none")
            ),
        }
        buffers = {
            name: TensorDictReplayBuffer(storage=storage, batch_size=BATCH_ROWS)
            for name, storage in storages.items()
        }
        _collect(env, steps, list(buffers.values()), report)
        seconds, results = _sample_seconds(buffers), []
        for name, rb in buffers.items():
            batches = 0 if name == STOCK else _CHECKED_BATCHES
            wrong = sum(count_wrong_rows(rb.sample(), buffers[STOCK]) for _ in range(batches))
            disk_bytes = _disk_bytes(storages[name])
            results.append(Result(name, disk_bytes, seconds[name], batches * BATCH_ROWS, wrong))
        return results
