"""Keeping torchrl's writers in step with the store, after a load or a resume."""

from typing import Any

import numpy as np
import torch
from torchrl.data import ImmutableDatasetWriter, RoundRobinWriter, TensorDictMaxValueWriter
from torchrl.data.replay_buffers.utils import _reduce

from rbstorage.adapter.compat.buffers import buffers_of
from rbstorage.adapter.compat.storage_attrs import StoreBacked, StoreReading

GENERATIONS = "_slot_generations"


def has_state_in_rows(writer: Any) -> bool:
    """Whether all that the writer remembers can be worked out from the store."""
    return isinstance(writer, RoundRobinWriter | TensorDictMaxValueWriter)


def rank_rows(writer: Any, storage: StoreBacked) -> None:
    """Make a max-value writer's heap that of the stored rows."""
    count, ranks = len(storage), []
    if count:
        values = storage[:].get(writer._rank_key).clone().reshape(count, -1)
        ranks = (
            (_reduce(values, writer._reduction, dim=1) if values.shape[1] > 1 else values)
            .flatten()
            .tolist()
        )
    writer._current_top_values = sorted(zip(ranks, range(count), strict=True))
    writer._cursor = count % storage.max_size


def continue_after_newest(writer: Any, storage: StoreBacked) -> None:
    """Put the writer where it would be if it had written the stored rows."""
    if isinstance(writer, TensorDictMaxValueWriter):
        rank_rows(writer, storage)
    elif isinstance(writer, RoundRobinWriter):
        steps = len(storage) // storage._width
        writer._cursor = (storage._store.last_step + 1) % steps if storage._is_full else steps


def restore_write_count(writer: Any, storage: StoreReading) -> None:
    if has_state_in_rows(writer) or isinstance(writer, ImmutableDatasetWriter):
        writer._write_count = storage._store.rows_written // storage._width


def generations_of(storage: StoreBacked) -> torch.Tensor | None:
    """How often each time step has been written, less one. All writers share them."""
    return getattr(storage, GENERATIONS, None)


def count_rewrites(storage: StoreBacked, times: np.ndarray) -> None:
    """Make the handles of `update_if_present` stale: each step was written so many more `times`."""
    saved = generations_of(storage)
    tracks = any(getattr(rb._writer, "tracks_generations", False) for rb in buffers_of(storage))
    if saved is None and not (tracks and len(times)):
        return
    saved = torch.zeros(0, dtype=torch.long) if saved is None else saved
    generations = torch.cat([saved, saved.new_full([max(len(times) - len(saved), 0)], -1)])
    generations[: len(times)] += torch.from_numpy(times)
    gone = generations[len(times) :]
    gone[gone >= 0] += 1
    setattr(storage, GENERATIONS, generations)
