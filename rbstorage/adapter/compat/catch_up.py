"""Bringing a new writer, sampler and transform up to rows that they did not see being written."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from rbstorage.adapter.compat import writers
from rbstorage.adapter.compat.buffers import (
    has_transforms,
)
from rbstorage.adapter.compat.priorities import Priorities
from rbstorage.adapter.compat.storage_attrs import StoreBacked, StoreReading
from rbstorage.format.manifest import Column
from rbstorage.system import paths


def continue_after_resume(rb: Any, storage: StoreBacked, saved: Priorities | None) -> None:
    """Bring a new writer and sampler to where they would be had they written the resumed rows.

    Rows that have no `saved` priority get the highest, as new rows do.
    """
    writer, sampler = rb._writer, rb._sampler
    if saved is not None:
        saved.restore_highest(sampler)
    cursor = storage._len_along_dim0
    if storage._is_full:
        cursor = (storage._store.last_step + 1) % cursor
    storage._last_cursor = storage._last_cursor_index
    writers.move_cursor(writer, cursor)
    writers.restore_write_count(writer, storage)
    steps = torch.arange(storage._len_along_dim0)
    if getattr(writer, "tracks_generations", False):
        writer._bump_generation(steps, None)
    show_every_row(rb, storage)
    if saved is not None:
        saved.restore(sampler)
    storage._bump_mutation_revision()


def check_capacity(sampler: Any, rows: int) -> None:
    """torchrl would write past the end of a prioritized sampler's trees, and corrupt the heap."""
    if getattr(sampler, "_max_capacity", rows) < rows:
        raise ValueError(
            f"The sampler has max_capacity={sampler._max_capacity:,}, but it must cover "
            f"{rows:,} rows. Pass max_capacity={rows:_} or more."
        )


def show_every_row(rb: Any, storage: StoreReading) -> None:
    """Tell a new sampler of the rows, as the writer would have."""
    sampler = rb.sampler
    check_capacity(sampler, len(storage))
    index = rb.writer._replicate_index(torch.arange(storage._len_along_dim0))
    sampler.extend(index)
    sampler.mark_update(index, storage=storage)


def load_transforms(rb: Any, checkpoint: Path) -> None:
    """As `rb.loads` does."""
    if has_transforms(rb) and paths.is_present(file := checkpoint / "transform.t"):
        rb._transform.load_state_dict(torch.load(file))


def index_column(columns: Sequence[Column]) -> Column | None:
    """torchrl's writers keep each row's place in its "index" key."""
    named = (column for column in columns if column.field.key == ("index",))
    return next((c for c in named if c.kind is None and c.field.dtype == "int64"), None)
