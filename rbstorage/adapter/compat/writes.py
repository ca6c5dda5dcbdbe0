"""Making a write through torchrl all or nothing.

A writer moves its cursor and its write count before it calls `storage.set`, and the buffer still
has work to do afterwards. If any of that raises, all of it is undone. Every row that a user adds
passes through these wrappers, so they call as little as they can until something fails.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch.compiler import is_compiling
from torchrl.data import RandomSampler, TensorDictMaxValueWriter

from rbstorage.adapter.compat import locks, samplers, writers
from rbstorage.adapter.compat.buffers import (
    buffers_of,
    is_consuming,
    member_buffers,
)
from rbstorage.adapter.compat.locks import CALLS
from rbstorage.adapter.compat.writers import GENERATIONS
from rbstorage.errors import warn
from rbstorage.store import Write

Method = Callable[..., Any]


def wrap_buffer_method(method: Method, name: str) -> Method:
    """For a buffer's `add` and `extend`: if it raises, undo the writer's calls that it has made."""

    def wrapper(self: Any, *args: Any, **kwargs: Any) -> Any:
        storage, calls = self.storage, CALLS
        is_ours = getattr(storage, "_is_store_backed", False)
        if not (is_ours or hasattr(storage, "_storages")) or is_compiling():
            return method(self, *args, **kwargs)
        depth, outer_rb, outer = calls.depth, calls.buffer, calls.attempts
        if is_ours and (depth or storage._store.is_in_call):
            locks.refuse_nested_call(self, storage)
        attempts: list[WriteAttempt] = []
        try:
            calls.depth, calls.buffer, calls.attempts = depth + 1, self, attempts
            result = method(self, *args, **kwargs)
        except BaseException:
            for attempt in reversed(attempts):
                buffers = (self, *member_buffers(self))
                with locks.locked(rb for rb in buffers if rb._writer is attempt.writer):
                    attempt.roll_back()
            raise
        finally:
            calls.depth, calls.buffer, calls.attempts = depth, outer_rb, outer
        if outer_rb is not None and any(self is rb for rb in (outer_rb, *member_buffers(outer_rb))):
            outer += attempts  # The call that this one is a part of may still fail.
        else:
            for attempt in attempts:
                if attempt.has_replaced_store:
                    attempt.storage._store.remove_earlier_store()
        return result

    return wrapper


def wrap_writer_method(method: Method, name: str) -> Method:
    """For a writer's `add`, `extend` and `write_at`. Callers hold the buffer's locks."""

    def wrapper(self: Any, *args: Any, **kwargs: Any) -> Any:
        if not getattr(self._storage, "_is_store_backed", False):
            return method(self, *args, **kwargs)
        if is_compiling():
            return eager_wrapper(self, *args, **kwargs)
        calls, attempt = CALLS, WriteAttempt(self)
        if name == "write_at":
            attempt.index = args[0] if args else kwargs["index"]
        outer = calls.running
        try:
            calls.running = attempt
            result = method(self, *args, **kwargs)
        except BaseException:
            attempt.roll_back()
            raise
        finally:
            calls.running = outer
        if attempt.write is not None:
            attempt.has_replaced_store = attempt.write.has_replaced_store
            if calls.buffer is not None:
                calls.attempts.append(attempt)
            elif attempt.has_replaced_store:
                attempt.storage._store.remove_earlier_store()
        return result

    eager_wrapper = torch.compiler.disable(wrapper)
    return wrapper


class WriteAttempt:
    """One call of a writer's, and what it takes to undo it."""

    # The writer's own write, which is its first. Any later one comes from a callback.
    write: Write | None = None
    has_replaced_store = False
    # What `write_at` was given. It passes `set_cursor=False`, but writes whole rows.
    index: Any = None

    def __init__(self, writer: Any) -> None:
        self.writer, self.storage = writer, writer._storage
        self._cursor, self._write_count = writer._cursor, writer._write_count
        self._last_cursor = self.storage._last_cursor
        self._undoers: list[Callable[[], None] | None] = []

    def prepare(self, write: Write) -> None:
        """Note what `write` is about to change in the samplers, and in the generations."""
        storage = self.storage
        self._generations = getattr(storage, GENERATIONS, None)
        self.write, write.is_undoable = write, True
        for each in storage._attached_entities_list:
            sampler = getattr(each, "_sampler", None)
            if type(sampler) is not RandomSampler:
                self._undoers.append(samplers.undoer(sampler, write.rows))
        if self._generations is not None:
            steps = torch.from_numpy(write.rows // storage._width)
            steps = steps[steps < len(self._generations)]
            before = self._generations[steps]
            self._undoers.append(lambda: getattr(storage, GENERATIONS).__setitem__(steps, before))

    def roll_back(self) -> None:
        """Undo the attempt. If the store has changed since, the rows stay, whole and counted."""
        writer, storage = self.writer, self.storage
        if self.write is not None and not storage._store.undo(self.write):
            warn("This write's rows stay in the buffer, whole: it has changed since they landed.")
            return
        for undo in filter(None, self._undoers):
            undo()
        storage._last_cursor = self._last_cursor
        if self.write is not None and self._generations is None:
            setattr(storage, GENERATIONS, None)
        # With no lock between processes another may have written, and a gap is the lesser harm.
        if not storage._store.is_maker and not any(rb.shared for rb in buffers_of(storage)):
            count = len(self.write.rows) // storage._width if self.write else None
            if count is not None and writer._write_count - self._write_count > count:
                return
        writer._cursor, writer._write_count = self._cursor, self._write_count
        store = storage._store
        if isinstance(writer, TensorDictMaxValueWriter) and not (
            store.is_closed or store.is_in_call
        ):
            writers.rank_rows(writer, storage)
        if self.index is not None:
            self._give_back_consumed(torch.as_tensor(self.index).flatten().tolist())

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
