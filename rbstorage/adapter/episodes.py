"""The keys by which torchrl's samplers find episodes, and ending those that a restart cut off."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from rbstorage.adapter.compat import buffers, catch_up
from rbstorage.errors import warn
from rbstorage.format.manifest import Column
from rbstorage.store import RowMarks, Store

_END_FLAGS = ("truncated", "done")
# Any worker may write first, so the next id can be any that a collector reaches.
_FIRST_UNUSED_ID = 2**30


def end_flags(columns: Sequence[Column]) -> list[Column]:
    """The columns that say that a trajectory ends at a row. None do if a row has several steps."""
    flags = [
        column
        for column in columns
        if column.kind is None and "".join(column.field.key[-1:]) in _END_FLAGS
    ]
    flags = [column for column in flags if column.field.key[0] == "next"] or flags
    # A flag with many values in a nested key is one for each agent, and not for each step.
    outermost = (each for each in flags if each.field.key[:-1] in ((), ("next",)))
    return [] if any(math.prod(each.row_shape) > 1 for each in outermost) else flags


def marks_of(columns: Sequence[Column]) -> RowMarks:
    return RowMarks(end_flags(columns), catch_up.index_column(columns))


def end_cut_episodes(rb: Any, store: Store, truncate: bool | None) -> None:
    """After a restart, the collector's first episode follows the last row of each environment."""
    reads_trajectories = buffers.reads_trajectories(rb)
    if not (truncate or (truncate is None and reads_trajectories)):
        return
    schema, keys = store.schema, buffers.episode_keys(rb.sampler)
    id_columns, named = ([schema.by_key[k] for k in each if k in schema.by_key] for each in keys)
    last_step = store.last_step % (store.length // schema.width)
    last_rows = last_step * schema.width + np.arange(schema.width)
    groups = _groups_of_flags(end_flags(schema.columns), named)
    cut = [(flags, _unfinished(store, last_rows, flags)) for flags in groups]
    if not truncate:
        if not cut or any(len(rows) for _, rows in cut):
            warn(
                "The last episode in the buffer is unfinished, so a sampled slice may join it to "
                "the next one that is written. Pass truncate=True to rbstorage.resume to end it "
                "there. If your environments go on from where they were, pass truncate=False."
            )
        return
    for flags, rows in cut:
        store.patch_durably(rows, {c: np.ones((len(rows), *c.row_shape), c.dtype) for c in flags})
    if not cut:
        warn('truncate=True has nothing to mark: no "done" or "truncated" has one value a row.')
    ids = next(iter(id_columns), None)
    if reads_trajectories and ids and ids.field.dtype == "int64" and ids.row_bytes == 8:
        _relabel_last_trajectories(store, ids, last_step)


def _groups_of_flags(usual: list[Column], named: list[Column]) -> list[list[Column]]:
    """The usual end flags, and apart from them those that a sampler reads in their place.

    "terminated" is never set: it would tell a loss that no reward follows the row.
    """
    own = [c for c in named if math.prod(c.row_shape) == 1 and c.field.key[-1] != "terminated"]
    reads_usual = any(column in usual for column in own)
    return [flags for flags in (usual, [] if reads_usual else own) if flags]


def _unfinished(store: Store, rows: np.ndarray, flags: list[Column]) -> np.ndarray:
    done = [column for column in flags if column.field.key[-1] == "done"] or flags
    are_set = [values.reshape(len(rows), -1).all(axis=1) for values in store.read(rows, done)]
    return rows[~np.all(are_set, axis=0)]


def _relabel_last_trajectories(store: Store, column: Column, last_step: int) -> None:
    """A new collector counts its trajectories from 0 again, and equal ids make one trajectory."""
    width = store.schema.width
    rows = np.arange(store.length // width * width).reshape(-1, width)
    newest_first = np.roll(rows, -last_step - 1, axis=0)[::-1]
    ids = store.read(newest_first.reshape(-1), [column])[0].reshape(-1, width)
    may_recur = (
        np.logical_and.accumulate(ids == ids[0]) & (ids[0] >= 0) & (ids[0] < _FIRST_UNUSED_ID)
    )
    unused = np.broadcast_to(max(ids.max() + 1, _FIRST_UNUSED_ID) + np.arange(width), ids.shape)
    values = unused[may_recur].reshape(-1, *column.row_shape)
    store.patch_durably(newest_first[may_recur], {column: values})
