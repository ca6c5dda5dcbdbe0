"""The steps of a finished store: their keys, and some of them as a tensordict."""

import json
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from tensordict import TensorDict

from rbstorage.adapter.tree import Unflattener, to_tensor
from rbstorage.adapter.tree.containers import TENSORDICT
from rbstorage.adapter.view.lazy_rows import lazy_rows
from rbstorage.adapter.view.lazy_text import lazy_text
from rbstorage.adapter.view.sources import CopiedRows
from rbstorage.format.manifest import Column, Manifest
from rbstorage.format.schema import JSON, WRITER_KEY, Key, show_keys
from rbstorage.snapshot import keys_under
from rbstorage.store import ReadOnlyStore, Schema

# A key that takes more in one episode is read only when it is used, as frames are.
_MOST_BYTES_READ_AT_ONCE = 2**20


class StepReader:
    """Whatever structure was written, it reads tensordicts, and leaves out the writer's number."""

    def __init__(self, store: ReadOnlyStore) -> None:
        self.store = store
        if () in store.schema.by_key:
            raise ValueError(
                f"The rows in {store.root} are bare tensors, but the steps of an episode have "
                "keys. Read them with rbstorage.open."
            )
        own = [c for c in store.schema.columns if c.field.key != WRITER_KEY]
        self.columns = {c.field.key: c for c in own if not c.field.is_empty_container}
        manifest = Manifest("", "", "", "", columns=tuple(map(_in_tensordicts, own)))
        self._unflattener = Unflattener(Schema(manifest), {})

    def columns_under(self, given: Any) -> list[Column]:
        """Return the column of the key that a user has named, or all those nested under it."""
        if keys := keys_under(given, self.columns):
            return [self.columns[key] for key in keys]
        raise KeyError(f"The steps have no {given!r}. They have {show_keys(self.columns, 20)}.")

    def tensordict(self, rows: np.ndarray) -> TensorDict:
        """Return a copy of `rows`, in which frames and text stay encoded until they are used."""
        store, lead, leaves = self.store, rows.shape, dict[int, Any]()
        small = []
        for column in self.columns.values():
            is_large = len(rows) * column.field.row_bytes > _MOST_BYTES_READ_AT_ONCE
            if column.layout is not None or is_large:
                copy = store.copy_rows(rows, column, store.view().origin)
                leaves[column.number] = lazy_rows(CopiedRows(column, copy, len(rows)), lead)
            else:
                small.append(column)
        for column, values in zip(small, store.read(rows, small), strict=True):
            if column.field.dtype == JSON:
                parent = self._unflattener.parents[column.number]
                texts = _CopiedTexts(column.field.key, values)
                leaves[column.number] = lazy_text(texts, lead, parent.extra_shape if parent else ())
            else:
                leaves[column.number] = to_tensor(values, column.field.dtype)
        return self._unflattener.build(leaves, lead, 0, is_view=True)


def _in_tensordicts(column: Column) -> Column:
    """Return it with a plain tensordict for each container. Batch axes within a step remain."""
    tags = []
    for tag in column.field.containers:
        details = json.loads(tag.partition(" ")[2] or "{}")
        kept = {name: details[name] for name in ("batch", "stack") if name in details}
        tags.append(f"{TENSORDICT} {json.dumps(kept)}")
    return replace(column, field=replace(column.field, containers=tuple(tags)))


@dataclass
class _CopiedTexts:
    """The `TextSource` of an episode. Parsing every step's text at once would be slow."""

    key: Key
    texts: np.ndarray
    writes: int = 0

    def read(self, rows: np.ndarray) -> np.ndarray:
        return self.texts[rows]

    def write(self, rows: np.ndarray, texts: np.ndarray) -> None:
        self.texts[rows] = texts
        self.writes += 1

    def version(self) -> int:
        return self.writes

    def edit(self, action: Callable[[], None]) -> None:
        action()


def positions(index: Any, count: int, what: str) -> np.ndarray:
    """Return the numbers, from 0, that an integer, a list, a slice or a mask picks of `count`."""
    if isinstance(index, slice):
        return np.arange(*index.indices(count))
    array = np.asarray(None if isinstance(index, tuple) else index)
    if array.dtype == bool and array.shape == (count,):
        return np.flatnonzero(array)
    if array.dtype.kind not in "iu" and array.size:
        raise IndexError(
            f"An index of {what} must be an integer, a list of them, a slice, or a mask of length "
            f"{count:,}, not {index!r:.80}."
        )
    if (is_outside := (array < -count) | (array >= count)).any():
        raise IndexError(f"The index is {array[is_outside][0]:,}, but there are {count:,} {what}.")
    return np.asarray(array.astype(np.int64) % max(count, 1))
