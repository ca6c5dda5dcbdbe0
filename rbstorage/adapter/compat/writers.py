"""Keeping torchrl's writers in step with the store when a write does not happen.

A writer moves its cursor and its write count before it calls `storage.set`. The store writes all
of the rows or none, so after a failure the writer is ahead of it, and must be moved back.
"""

import math
from typing import Any

import torch
from torchrl.data import (
    ImmutableDatasetWriter,
    RoundRobinWriter,
    TensorDictMaxValueWriter,
    TensorDictRoundRobinWriter,
)

from rbstorage.adapter.compat.buffers import buffers_of, is_consuming
from rbstorage.adapter.compat.caller import calling_writer
from rbstorage.adapter.compat.storage_attrs import StoreBacked, StoreReading
from rbstorage.geometry import ring_shape


class WriterWasAhead(RuntimeError):
    """The writer has been moved back, and nothing was written."""


def roll_back(storage: StoreBacked, cursor: Any, *, set_cursor: bool) -> None:
    """Undo what a writer did before the `set` that has failed."""
    writer, is_write_at = calling_writer(storage)
    # Of a writer's own calls, only that of `write_at` does not set the cursor.
    if writer is None or is_write_at == set_cursor:
        return
    steps = torch.as_tensor(cursor).reshape(-1).tolist()
    writer._write_count = max(writer._write_count - len(steps), 0)
    if isinstance(writer, TensorDictMaxValueWriter):
        _rank_again(writer, storage, set(steps))
    elif is_write_at:
        _give_back_consumed(writer, storage, steps)
    # In another process it may have moved on since, and then the gap is the lesser harm.
    elif steps and writer._cursor in (steps[-1] + 1, 0):
        writer._cursor = steps[0]


def close_gap(storage: StoreBacked, cursor: Any, step_shape: tuple[int, ...]) -> bool:
    """For a write that would start past the end: move it there, in place, if that is due.

    Ctrl-C can stop a writer after it has moved its cursor and before it calls `set`. The rows
    that follow would then stay hidden behind the gap for the rest of the lap.
    """
    writer, is_write_at = calling_writer(storage)
    if is_write_at or not isinstance(writer, RoundRobinWriter):
        return False
    store, width = storage._store, math.prod(step_shape)
    # Without a lock between processes, the gap may be another's write that is under way.
    if not store.is_maker and not any(getattr(rb, "shared", False) for rb in buffers_of(storage)):
        return False
    steps, end = torch.as_tensor(cursor).reshape(-1), store.length // width
    gap = int(steps[0]) - end
    counted = writer._write_count - len(steps) - gap
    # A subclass may put its cursor where it likes. Only an interrupted write counts the gap too.
    is_subclass = type(writer) not in (RoundRobinWriter, TensorDictRoundRobinWriter)
    if is_subclass and counted != store.rows_written // width:
        return False
    if not isinstance(cursor, torch.Tensor):
        # `add` would go on to return the old number, and to give it to the sampler.
        writer._cursor, writer._write_count = end, max(counted, 0)
        raise WriterWasAhead(
            f"An interrupted write left the writer at row {cursor:,} of a storage that has "
            f"{end:,}. The writer has been moved back, and nothing was written. Call add() again."
        )
    capacity = ring_shape(storage._options.max_size, step_shape)[0]
    writer._cursor = (writer._cursor - gap) % capacity
    writer._write_count = max(writer._write_count - gap, 0)
    # In place, because the writer goes on to give this tensor to the sampler.
    cursor.sub_(gap).remainder_(capacity)
    return True


def _rank_again(writer: Any, storage: StoreBacked, slots: set[int]) -> None:
    """The heap has the ranks of the rows that failed, in place of those that are stored."""
    ranks = [entry for entry in writer._current_top_values if entry[1] not in slots]
    for slot in (slot for slot in slots if slot < len(storage)):
        scratch = TensorDictMaxValueWriter(rank_key=writer._rank_key, reduction=writer._reduction)
        scratch._storage = storage
        scratch.get_insert_index(storage[slot])
        ranks.append((scratch._current_top_values[0][0], slot))
    writer._current_top_values = sorted(ranks)
    writer._cursor = len(storage) % storage.max_size


def _give_back_consumed(writer: Any, storage: StoreBacked, steps: list[int]) -> None:
    """A consuming buffer takes slots from its sampler's free list, then from the cursor."""
    for buffer in buffers_of(storage):
        if buffer._writer is not writer or not is_consuming(buffer):
            continue
        sampler, length = buffer._sampler, len(storage)
        live = sampler._live_mask
        freed = [step for step in steps if step < length and live is not None and not live[step]]
        if len(freed) < len(steps):
            writer._cursor = steps[len(freed)]
        if sampler._free_indices is not None:
            freed += sampler._free_indices[sampler._free_head :].tolist()
        if freed:
            sampler._free_indices, sampler._free_head = torch.tensor(freed), 0


def move_cursor(writer: Any, cursor: int) -> None:
    if isinstance(writer, RoundRobinWriter | TensorDictMaxValueWriter):
        writer._cursor = cursor


def restore_write_count(writer: Any, storage: StoreReading) -> None:
    if isinstance(writer, RoundRobinWriter | ImmutableDatasetWriter):
        writer._write_count = storage._store.rows_written // storage._width
