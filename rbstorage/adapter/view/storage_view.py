"""Reading a store as the structure that was written: copies of some rows, or a view of all.

The tensors of a view are `LazyRows`, and its text is `LazyText`. Both go through the store for
every read and every edit.
"""

import contextlib
import math
import weakref
from collections.abc import Sequence
from typing import Any, NoReturn

import numpy as np
import torch
from tensordict import is_tensor_collection
from torch.utils._pytree import tree_map

from rbstorage.adapter.indexing import Shape
from rbstorage.adapter.tree import GivenClasses, Unflattener
from rbstorage.adapter.view.lazy_rows import lazy_rows
from rbstorage.adapter.view.lazy_text import lazy_text, pytree_text
from rbstorage.adapter.view.read_only_tensor import ReadOnlyTensor
from rbstorage.adapter.view.sources import StoredTensor, StoredText, StoredValues, StoreHandle
from rbstorage.format.manifest import Column
from rbstorage.store import Schema, StaleViewError, View


class RowReader:
    """The reads of one storage.

    It holds no lock, so threads may race to fill its caches. Each cached value is
    replaced whole and says what it was made from, so a race costs only the work done twice.
    """

    def __init__(self, handle: StoreHandle, classes: GivenClasses) -> None:
        self.handle, self._store, self._classes = handle, handle.store, classes
        self._last_unflattener: Unflattener | None = None
        self._last_sources: tuple[Any, dict[int, StoredTensor]] = (None, {})
        # Those of ordinary keys that some view still uses.
        self._viewed_values: weakref.WeakSet[StoredValues] = weakref.WeakSet()

    def keep_views(self) -> None:
        """Before a load or a close: let the ordinary keys of this process's views stay readable."""
        self._last_unflattener, self._last_sources = None, (None, {})
        for source in list(self._viewed_values):
            source.keep()

    def take(self, coordinates: Sequence[np.ndarray]) -> Any:
        """New dense tensors for the rows at `coordinates`.

        Integers alone give a view in torch, so there an edit raises, or it would be lost.
        """
        schema, lead, arrays = self._store.take(coordinates, torch.get_num_threads())
        unflattener, own_axes = self._unflattener(schema), len(schema.shape) - len(coordinates)
        if len(lead) > own_axes:
            return unflattener.rows(arrays, lead, own_axes)
        leaves = unflattener.leaves(schema.with_values, arrays, lead)
        for number, leaf in leaves.items():
            if isinstance(leaf, torch.Tensor):
                leaves[number] = ReadOnlyTensor(leaf, _refuse_edit_of_one_row)
        return unflattener.build(leaves, lead, own_axes)

    def view_at(self, index: Any) -> Any:
        """Any index into a view of the time steps that are written whole."""
        if isinstance(index, slice):
            return self._view_at(index)
        # Another index may copy rows, and then all keys must be of one moment.
        return self._store.exclusively(lambda: self._view_at(index))

    def _view_at(self, index: Any) -> Any:
        view = self._locked_view(whole_ring=False)
        if isinstance(index, np.ndarray) and index.dtype == bool:
            index = torch.tensor(index)  # tensordict 0.13 cannot take a numpy mask.
        if is_tensor_collection(view):
            return view[index]
        return tree_map(
            lambda leaf: leaf if leaf is None else leaf[index], view, is_leaf=is_tensor_collection
        )

    def whole_ring(self) -> Any:
        """A view of every row, written or not."""
        return self._locked_view(whole_ring=True)

    def _locked_view(self, *, whole_ring: bool) -> Any:
        """Made anew each time, because a buffer's transforms change what they are given."""
        while True:
            # Another process may empty the store before a pytree's text is looked at.
            with contextlib.suppress(StaleViewError):
                data = self._build_view(self._store.view(), whole_ring=whole_ring)
                return data.lock_() if is_tensor_collection(data) else data

    def _build_view(self, view: View, *, whole_ring: bool) -> Any:
        schema, unflattener = view.schema, self._unflattener(view.schema)
        lead = schema.shape if whole_ring else (view.length // schema.width, *schema.shape[1:])
        sources, row_count, leaves = self._sources(view), math.prod(lead), {}
        for column in schema.with_values:
            source = sources.get(column.number)
            if source is None:
                leaves[column.number] = self._text(view, column, unflattener, lead)
                continue
            leaves[column.number] = lazy_rows(source, lead)
            if isinstance(source, StoredValues):
                source.row_count = max(source.row_count, row_count)
        return unflattener.build(leaves, lead, len(lead), is_view=True)

    def _sources(self, view: View) -> dict[int, StoredTensor]:
        """By column number, those of the tensors."""
        made_from, sources = self._last_sources
        if made_from != (view.schema, view.origin):
            sources = {}
            for column in view.schema.with_values:
                if column.kind is None:
                    sources[column.number] = values = StoredValues(self.handle, view, column)
                    self._viewed_values.add(values)
                elif column.layout is not None:
                    sources[column.number] = StoredTensor(self.handle, view, column)
            self._last_sources = ((view.schema, view.origin), sources)
        return sources

    def _text(self, view: View, column: Column, unflattener: Unflattener, lead: Shape) -> Any:
        source = StoredText(self.handle, view, column)
        parent = unflattener.parents[column.number]
        if parent is None or not parent.is_collection:
            return pytree_text(source, lead)
        return lazy_text(source, lead, parent.extra_shape, parent.is_tensorclass)

    def _unflattener(self, schema: Schema) -> Unflattener:
        unflattener = self._last_unflattener
        if (
            unflattener is None
            or unflattener.schema is not schema
            or unflattener.classes != self._classes
        ):
            unflattener = self._last_unflattener = Unflattener(schema, self._classes)
        return unflattener


def _refuse_edit_of_one_row() -> NoReturn:
    raise RuntimeError(
        "An integer index gives a copy of the row, so a change in place would not reach the "
        "buffer. To change the row, use rb.set_at_(key, value, index) or rb[index] = row. To "
        "change a copy, call .clone() first."
    )
