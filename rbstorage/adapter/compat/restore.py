"""Replacing a storage's rows while its buffer's writer and sampler stay in step with them.

`rb.loads` and `rb.load_state_dict` restore the storage first, and then the sampler and the writer
exactly as they were saved. A storage of another capacity renumbers its rows, so their saved state
would point at the wrong ones. torchrl has no hook after a load, so their own load methods are
wrapped, for one call, with the correction.
"""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torchrl.data.replay_buffers.samplers import PrioritizedSampler
from torchrl.data.replay_buffers.writers import RoundRobinWriter

from rbstorage.adapter.compat import writers
from rbstorage.adapter.compat.buffers import buffers_of, is_consuming
from rbstorage.adapter.compat.caller import LoadMethod, calling_buffer
from rbstorage.adapter.compat.storage_attrs import StoreBacked
from rbstorage.system import paths

# Told whether rows must keep their numbers; returns what `Store.load` does.
Load = Callable[[bool], np.ndarray | None]


def replace_rows(storage: StoreBacked, load: Load, method: LoadMethod) -> None:
    """Run `load`, for a buffer that is in `method` or for a direct call on the storage."""
    call = calling_buffer(storage, method)
    caller = None if call is None else call.buffer
    buffers = buffers_of(storage) if caller is None else [caller]
    for buffer in buffers:
        for part in (buffer._writer, buffer._sampler):
            vars(part).pop(method, None)  # Left by a load that failed further on.
    keep_order = any(map(_needs_row_numbers, buffers))
    try:
        order = load(keep_order)
    except BaseException:
        for buffer in () if storage.initialized else buffers:
            writers.move_cursor(buffer._writer, 0)
        raise
    storage._last_cursor = storage._last_cursor_index
    if caller is not None:
        # torchrl 0.13 does not save this, and later versions go on to restore their own.
        writers.restore_write_count(caller._writer, storage)
    if caller is not None and isinstance(caller._sampler, PrioritizedSampler):
        _carry_priorities(caller._sampler, method, order)
    if order is None:
        return
    _renumber_index(storage)
    cursor = storage._len_along_dim0 % storage._max_size_along_dim0()
    for buffer in buffers:
        writers.move_cursor(buffer._writer, cursor)
    if caller is not None:

        def load_writer(load: Callable[[Any], None], source: Any) -> None:
            load(source)
            writers.move_cursor(caller._writer, cursor)

        _wrap_next_call(caller._writer, method, load_writer)


def continue_after_resume(rb: Any, storage: StoreBacked, *, renumbered: bool) -> None:
    """Bring a new writer and sampler to where they would be had they written the resumed rows."""
    writer, sampler = rb._writer, rb._sampler
    if renumbered:
        _renumber_index(storage)
    cursor = storage._len_along_dim0
    if storage._is_full:
        cursor = (storage._store.last_step + 1) % cursor
    writers.move_cursor(writer, cursor)
    writers.restore_write_count(writer, storage)
    steps = torch.arange(storage._len_along_dim0)
    if getattr(writer, "tracks_generations", False):
        writer._bump_generation(steps, None)
    index = writer._replicate_index(steps)
    sampler.extend(index)
    sampler.mark_update(index, storage=storage)
    storage._bump_mutation_revision()


def _needs_row_numbers(buffer: Any) -> bool:
    """Whether the saved writer or sampler refers to rows in a way that cannot be renumbered."""
    return not isinstance(buffer._writer, RoundRobinWriter) or is_consuming(buffer)


def _wrap_next_call(part: Any, method: str, wrapper: Callable[[Any, Any], None]) -> None:
    def once(source: Any) -> None:
        delattr(part, method)
        wrapper(getattr(part, method), source)

    setattr(part, method, once)


def _carry_priorities(sampler: Any, method: str, order: np.ndarray | None) -> None:
    """torchrl loads priorities only into a sampler of the same capacity that is still unused."""

    def load_sampler(load: Callable[[Any], None], source: Any) -> None:
        sampler._max_priority = None
        capacity = sampler._max_capacity
        if order is None or len(order) > capacity:
            load(source)
            return
        try:
            if method == "loads":
                saved = json.loads(paths.read_text(Path(source, "sampler_metadata.json")))
                sampler._max_capacity = int(saved["_max_capacity"])
                sampler._init()
            load(source)
            old_rows = torch.from_numpy(order).to(getattr(sampler, "device", "cpu"))
            sums, minima = sampler._sum_tree[old_rows], sampler._min_tree[old_rows]
            highest, row = sampler._max_priority
        finally:
            sampler._max_capacity = capacity
            sampler._init()
        rows = torch.arange(len(order), device=old_rows.device)
        sampler._sum_tree[rows], sampler._min_tree[rows] = sums, minima
        if highest is not None and len(order):
            sampler._max_priority = (highest, (old_rows == int(row)).int().argmax())

    _wrap_next_call(sampler, method, load_sampler)


def _renumber_index(storage: StoreBacked) -> None:
    """torchrl's writers keep each row's place in its "index" key."""
    column = storage._store.schema.by_key.get(("index",))
    if column is not None and column.kind is None and column.field.dtype == "int64":
        index = storage[:].get("index")
        index.copy_(torch.arange(len(index)).view(-1, *[1] * (index.ndim - 1)).expand_as(index))
