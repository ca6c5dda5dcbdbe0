"""Keeping torchrl's writers in step with the store: after a failed write, a load or a resume.

A writer moves its cursor and its write count before it calls `storage.set`, and the buffer still
has work to do afterwards. If any of that raises, all of it is undone.
"""

import threading
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torchrl.data import ImmutableDatasetWriter, RoundRobinWriter, TensorDictMaxValueWriter
from torchrl.data.replay_buffers.utils import _reduce

from rbstorage.adapter.compat import samplers
from rbstorage.adapter.compat.buffers import buffers_of, is_consuming
from rbstorage.adapter.compat.storage_attrs import StoreBacked, StoreReading
from rbstorage.errors import warn
from rbstorage.store import Write

_GENERATIONS = "_slot_generations"


class WriteAttempt:
    """One call of a writer's `add`, `extend` or `write_at`. Callers hold the buffer's locks."""

    def __init__(self, writer: Any, is_write_at: bool) -> None:
        self.storage: StoreBacked = writer._storage
        self.writer, self.is_write_at = writer, is_write_at
        self._cursor, self._write_count = writer._cursor, writer._write_count
        # The writer's own write, which is its first. Any later one comes from a callback.
        self.write: Write | None = None
        self._undoers: list[Callable[[], None] | None] = []
        self._index: Any = None

    def run(self, method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        outer = ATTEMPTS.running
        if self.is_write_at:
            self._index = args[0] if args else kwargs.get("index")
        try:
            ATTEMPTS.running = self
            result = method(self.writer, *args, **kwargs)
        except BaseException:
            self.roll_back()
            raise
        finally:
            ATTEMPTS.running = outer
        if ATTEMPTS.buffer is None:
            self.settle()
        elif self.write is not None:
            ATTEMPTS.finished.append(self)
        return result

    def settle(self) -> None:
        """The call has succeeded, so its write will not be undone."""
        if self.write is not None and self.write.has_replaced_store:
            self.storage._store.remove_earlier_store()

    def prepare(self, write: Write) -> None:
        """Note what `write` is about to change."""
        storage = self.storage
        self.write, write.is_undoable = write, True
        for rb in buffers_of(storage):
            self._undoers.append(samplers.undoer(rb._sampler, write.rows, write.high))
        last_cursor, generations = storage._last_cursor, getattr(storage, _GENERATIONS, None)
        self._undoers.append(lambda: setattr(storage, "_last_cursor", last_cursor))
        if generations is None:
            self._undoers.append(lambda: setattr(storage, _GENERATIONS, None))
        else:
            steps = torch.from_numpy(write.rows // storage._width)
            steps = steps[steps < len(generations)]
            before = generations[steps]
            self._undoers.append(lambda: getattr(storage, _GENERATIONS).__setitem__(steps, before))

    def roll_back(self) -> None:
        """Undo the attempt. If the store has changed since, the rows stay, whole and counted."""
        writer, storage = self.writer, self.storage
        if self.write is not None and not storage._store.undo(self.write):
            warn("This write's rows stay in the buffer, whole: it has changed since they landed.")
            return
        for undo in filter(None, self._undoers):
            undo()
        # With no lock between processes another may have written, and a gap is the lesser harm.
        if not storage._store.is_maker and not any(rb.shared for rb in buffers_of(storage)):
            count = len(self.write.rows) // storage._width if self.write else None
            if count is not None and writer._write_count - self._write_count > count:
                return
        writer._cursor, writer._write_count = self._cursor, self._write_count
        if isinstance(writer, TensorDictMaxValueWriter) and not storage._store.is_closed:
            rank_rows(writer, storage)
        if self.is_write_at:
            self._give_back_consumed(torch.as_tensor(self._index).flatten().tolist())

    def _give_back_consumed(self, steps: list[int]) -> None:
        """A consuming buffer takes slots from its sampler's free list, then from the cursor."""
        for rb in buffers_of(self.storage):
            if rb._writer is not self.writer or not is_consuming(rb):
                continue
            sampler, length = rb._sampler, len(self.storage)
            live = sampler._live_mask
            freed = [
                step for step in steps if step < length and live is not None and not live[step]
            ]
            if len(freed) < len(steps):
                self.writer._cursor = steps[len(freed)]
            if sampler._free_indices is not None:
                freed += sampler._free_indices[sampler._free_head :].tolist()
            if freed:
                sampler._free_indices, sampler._free_head = torch.tensor(freed), 0


class _Attempts(threading.local):
    running: WriteAttempt | None = None
    # The buffer whose `add` or `extend` is under way, and its attempts that have succeeded so far.
    buffer: Any = None
    finished: list[WriteAttempt] = []  # noqa: RUF012


ATTEMPTS = _Attempts()


def attempt_awaiting(storage: StoreBacked) -> WriteAttempt | None:
    """This thread's attempt on `storage`, if it has yet to make its write."""
    attempt = ATTEMPTS.running
    return attempt if attempt and attempt.storage is storage and attempt.write is None else None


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
    return getattr(storage, _GENERATIONS, None)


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
    setattr(storage, _GENERATIONS, generations)
