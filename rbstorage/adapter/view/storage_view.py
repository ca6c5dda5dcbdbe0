"""Reading a store as the structure that was written: copies of some rows, or a view of all.

A view has three kinds of leaves. Ordinary tensors share the columns' memory, so writes to them
land at once; in a finished store they are `ReadOnlyTensor`s. Frames are `LazyFrames` and text is
`LazyText`. Both go through the store for every read and write, and raise once it has been emptied,
loaded or closed.
"""

import contextlib
import math
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from tensordict import is_tensor_collection
from torch.utils._pytree import tree_map

from rbstorage.adapter.indexing import Shape
from rbstorage.adapter.tree import TORCH_DTYPES, GivenClasses, Unflattener, to_array, to_tensor
from rbstorage.adapter.view.lazy_frames import lazy_frames
from rbstorage.adapter.view.lazy_text import all_equal, lazy_text, pytree_text
from rbstorage.adapter.view.read_only_tensor import ReadOnlyTensor
from rbstorage.format.manifest import Column
from rbstorage.format.schema import JSON, Leaf, show_key
from rbstorage.store import ReadOnlyStore, Schema, StaleViewError, Store, View, Write

# ToTensorImage makes a float32 copy, and divides it into another.
_FLOAT_COPIES_BYTES = 8
_MOST_TEXTS_COMPARED_AT_ONCE = 2**16

# By column number: the rows that were compared, and the text that they all had, if any.
_SharedTexts = dict[int, tuple[Any, bytes | None]]


class StoreHandle:
    """The storage and its lazy leaves each refer to this, and the store closes when none does."""

    def __init__(self, store: Store | ReadOnlyStore, has_transforms: Callable[[], bool]) -> None:
        self.store = store
        # Weak, or a view would keep the storage and its buffers alive.
        self._has_transforms = weakref.WeakMethod(has_transforms)

    def has_transforms(self) -> bool:
        method = self._has_transforms()
        return method is not None and method()


class _StoredColumn:
    """One key's rows, for as long as row numbers mean what they did when the view was taken."""

    def __init__(self, handle: StoreHandle, view: View, column: Column) -> None:
        self._handle, self._column = handle, column
        self._origin, self._step_shape = view.origin, view.schema.shape[1:]

    def _read(self, rows: np.ndarray, growth: float = 1) -> np.ndarray:
        try:
            (values,) = self._handle.store.read(
                rows, [self._column], self._origin, growth, torch.get_num_threads()
            )
        except StaleViewError:
            raise self._stale_error() from None
        return values

    def _write(self, rows: np.ndarray, values: np.ndarray) -> None:
        field = self._column.field
        write = Write(rows, {field.key: Leaf(field, values)}, self._step_shape, whole=False)
        try:
            self._handle.store.write(write, self._origin)
        except StaleViewError:
            raise self._stale_error() from None

    def _stale_error(self) -> StaleViewError:
        field = self._column.field
        return StaleViewError(
            f"This view of {show_key(field.key)} was taken before the storage was emptied or "
            f"loaded, so its {'text is' if field.dtype == JSON else 'frames are'} gone. Call "
            ".clone() on a view that must last."
        )


class _StoredFrames(_StoredColumn):
    """The `RowSource` of a lazy tensor."""

    def __init__(self, handle: StoreHandle, view: View, column: Column) -> None:
        super().__init__(handle, view, column)
        self.key, self.row_shape = show_key(column.field.key), column.field.shape
        self.dtype = TORCH_DTYPES[column.field.dtype]

    def read(self, rows: np.ndarray) -> torch.Tensor:
        will_grow = self._handle.has_transforms()
        growth = 1 + _FLOAT_COPIES_BYTES / self.dtype.itemsize if will_grow else 1
        return to_tensor(self._read(rows, growth), self._column.field.dtype)

    def write(self, rows: np.ndarray, values: torch.Tensor) -> None:
        self._write(rows, to_array(values))


class _StoredText(_StoredColumn):
    """The `TextSource` of a view of the first `count` rows."""

    def __init__(
        self, handle: StoreHandle, view: View, column: Column, count: int, shared: _SharedTexts
    ) -> None:
        super().__init__(handle, view, column)
        self.key, self._count, self._shared = column.field.key, count, shared

    def read(self, rows: np.ndarray) -> np.ndarray:
        return self._read(rows)

    def write(self, rows: np.ndarray, texts: np.ndarray) -> None:
        self._write(rows, texts)

    def version(self) -> int:
        view = self._handle.store.view()
        if view.origin != self._origin:
            raise self._stale_error()
        return view.commits

    def shared_text(self) -> bytes | None:
        rows = (self._origin, self.version(), self._count)
        known_rows, text = self._shared.get(self._column.number, (None, None))
        if known_rows != rows:
            text = self._find_shared_text()
            self._shared[self._column.number] = (rows, text)
        return text

    def _find_shared_text(self) -> bytes | None:
        """In growing pieces, because text that varies at all seldom stays the same for long."""
        if not self._count:
            return b""
        (first,), start = self._read(np.zeros(1, np.int64)), 1
        while start < self._count:
            stop = min(start + min(start, _MOST_TEXTS_COMPARED_AT_ONCE), self._count)
            if not all_equal(self._read(np.arange(start, stop)), first):
                return None
            start = stop
        return first


class RowReader:
    """The reads of one storage.

    It holds no lock, so threads may race to fill its caches. Each cached value is
    replaced whole and says what it was made from, so a race costs only the work done twice.
    """

    def __init__(self, handle: StoreHandle, classes: GivenClasses) -> None:
        self._handle, self._store, self._classes = handle, handle.store, classes
        self._last_unflattener: Unflattener | None = None
        self._shared_texts: _SharedTexts = {}

    def clear_caches(self) -> None:
        self._last_unflattener, self._shared_texts = None, {}

    def take(self, coordinates: Sequence[np.ndarray]) -> Any:
        """New dense tensors for the rows at `coordinates`."""
        schema, lead, arrays = self._store.take(coordinates, torch.get_num_threads())
        return self._unflattener(schema).rows(arrays, lead, len(schema.shape) - len(coordinates))

    def view_at(self, index: Any) -> Any:
        """Any index into a view of the time steps that are written whole."""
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
                data = self.build_view(self._store.view(), whole_ring=whole_ring)
                return data.lock_() if is_tensor_collection(data) else data

    def build_view(self, view: View, *, whole_ring: bool) -> Any:
        schema, unflattener = view.schema, self._unflattener(view.schema)
        lead = schema.shape if whole_ring else (view.length // schema.width, *schema.shape[1:])
        dense = [column for column in schema.with_values if column.kind is None]
        arrays = [view.arrays[column.number][: math.prod(lead)] for column in dense]
        with torch.inference_mode(False):
            leaves = unflattener.leaves(dense, arrays, lead)
            if isinstance(store := self._store, ReadOnlyStore):
                leaves = {
                    n: ReadOnlyTensor(each, store.refuse_change) for n, each in leaves.items()
                }
        for column in schema.with_values:
            if column.layout is not None:
                leaves[column.number] = lazy_frames(_StoredFrames(self._handle, view, column), lead)
            elif column.kind is not None:
                leaves[column.number] = self._text(view, column, unflattener, lead)
        return unflattener.build(leaves, lead, len(lead), is_view=True)

    def _text(self, view: View, column: Column, unflattener: Unflattener, lead: Shape) -> Any:
        source = _StoredText(self._handle, view, column, math.prod(lead), self._shared_texts)
        parent = unflattener.parents[column.number]
        if parent is None or not parent.is_collection:
            return pytree_text(source, lead)
        return lazy_text(source, lead, parent.extra_shape)

    def _unflattener(self, schema: Schema) -> Unflattener:
        unflattener = self._last_unflattener
        if (
            unflattener is None
            or unflattener.schema is not schema
            or unflattener.classes != self._classes
        ):
            unflattener = self._last_unflattener = Unflattener(schema, self._classes)
        return unflattener
