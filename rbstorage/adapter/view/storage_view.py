"""Reading a store as the structure that was written: copies of some rows, or a view of all.

A view has three kinds of leaves. Ordinary tensors share the columns' memory, so writes to them
land at once. Frames are `LazyFrames`, which go through the store for every read and write, and
raise once it has been emptied or loaded. Text is a decoded copy, kept until the next write.
"""

import contextlib
import math
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from tensordict import is_tensor_collection

from rbstorage.adapter.indexing import Shape
from rbstorage.adapter.tree import TORCH_DTYPES, Unflattener, to_array, to_tensor
from rbstorage.adapter.view.lazy_frames import lazy_frames
from rbstorage.format.manifest import Column
from rbstorage.format.schema import JSON, Leaf, show_key
from rbstorage.store import Schema, StaleViewError, Store, View, Write

# ToTensorImage makes a float32 copy, and divides it into another.
_FLOAT_COPIES_BYTES = 8


class StoreHandle:
    """The storage and its lazy frames each refer to this, and the store closes when none does."""

    def __init__(self, store: Store, has_transforms: Callable[[], bool]) -> None:
        self.store = store
        # Weak, or a view would keep the storage and its buffers alive.
        self._has_transforms = weakref.WeakMethod(has_transforms)

    def has_transforms(self) -> bool:
        method = self._has_transforms()
        return method is not None and method()


class _StoredFrames:
    """The rows of one key, as the `RowSource` of a lazy tensor."""

    def __init__(self, handle: StoreHandle, view: View, column: Column) -> None:
        self._handle, self._column = handle, column
        self._origin, self._step_shape = view.origin, view.schema.shape[1:]
        self.key, self.row_shape = show_key(column.field.key), column.field.shape
        self.dtype = TORCH_DTYPES[column.field.dtype]

    def read(self, rows: np.ndarray) -> torch.Tensor:
        will_grow = self._handle.has_transforms()
        growth = 1 + _FLOAT_COPIES_BYTES / self.dtype.itemsize if will_grow else 1
        try:
            (values,) = self._handle.store.read(rows, [self._column], self._origin, growth)
        except StaleViewError:
            raise self._stale_error() from None
        return to_tensor(values, self._column.field.dtype)

    def write(self, rows: np.ndarray, values: torch.Tensor) -> None:
        field = self._column.field
        batch = {field.key: Leaf(field, to_array(values))}
        write = Write(rows, batch, self._step_shape, whole=False)
        try:
            self._handle.store.write(write, self._origin)
        except StaleViewError:
            raise self._stale_error() from None

    def _stale_error(self) -> RuntimeError:
        return RuntimeError(
            f"This view of {self.key} was taken before the storage was emptied or loaded, so its "
            "frames are gone. Call .clone() on a view that must last."
        )


class RowReader:
    """The reads of one storage.

    It holds no lock, so threads may race to fill its caches. Each cache is one attribute that is
    replaced whole and says what it was made from, so a race costs only the work done twice.
    """

    def __init__(self, handle: StoreHandle) -> None:
        self._handle, self._store = handle, handle.store
        self._last_unflattener: Unflattener | None = None
        self._last_texts: tuple[Any, dict[int, Any]] = (None, {})

    def clear_caches(self) -> None:
        self._last_unflattener, self._last_texts = None, (None, {})

    def take(self, coordinates: Sequence[np.ndarray]) -> Any:
        """New dense tensors for the rows at `coordinates`."""
        schema, lead, arrays = self._store.take(coordinates)
        unflattener = self._unflattener(schema)
        leaves = unflattener.leaves(schema.with_values, arrays, lead, is_view=False)
        return unflattener.build(leaves, lead, len(schema.shape) - len(coordinates))

    def written_rows(self) -> Any:
        """A view of the time steps that are written whole."""
        return self._locked_view(whole_ring=False)

    def whole_ring(self) -> Any:
        """A view of every row, written or not."""
        return self._locked_view(whole_ring=True)

    def _locked_view(self, *, whole_ring: bool) -> Any:
        """Made anew each time, because a buffer's transforms change what they are given."""
        while True:
            # Another process may empty the store before the texts are read.
            with contextlib.suppress(StaleViewError):
                data = self.build_view(self._store.view(), whole_ring=whole_ring)
                return data.lock_() if is_tensor_collection(data) else data

    def build_view(self, view: View, *, whole_ring: bool) -> Any:
        schema, unflattener = view.schema, self._unflattener(view.schema)
        lead = schema.shape if whole_ring else (view.length // schema.width, *schema.shape[1:])
        dense = [column for column in schema.with_values if column.kind is None]
        arrays = [view.arrays[column.number][: math.prod(lead)] for column in dense]
        with torch.inference_mode(False):
            leaves = unflattener.leaves(dense, arrays, lead, is_view=True)
            leaves |= self._texts(view, unflattener, lead)
        for column in schema.with_values:
            if column.layout is not None:
                leaves[column.number] = lazy_frames(_StoredFrames(self._handle, view, column), lead)
        # torchrl's own checkpointers fill the whole ring with `update_`, which must not raise.
        return unflattener.build(leaves, lead, len(lead), guard_text=not whole_ring)

    def _texts(self, view: View, unflattener: Unflattener, lead: Shape) -> dict[int, Any]:
        columns = [column for column in view.schema.with_values if column.field.dtype == JSON]
        if not columns:
            return {}
        version = (unflattener, lead, view.commits)
        cached_version, leaves = self._last_texts
        if cached_version != version:
            arrays = self._store.read(np.arange(math.prod(lead)), columns, view.origin)
            leaves = unflattener.leaves(columns, arrays, lead, is_view=True)
            self._last_texts = (version, leaves)
        return leaves

    def _unflattener(self, schema: Schema) -> Unflattener:
        unflattener = self._last_unflattener
        if unflattener is None or unflattener.schema is not schema:
            unflattener = self._last_unflattener = Unflattener(schema)
        return unflattener
