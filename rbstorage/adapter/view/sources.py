"""Where the lazy leaves of a view get their rows, and where their edits go.

Every edit is a write of the store, so it is checked, all or nothing, and as durable as any other.
"""

import contextlib
import weakref
from collections.abc import Callable, Iterator
from typing import TypeVar

import numpy as np
import torch

from rbstorage.adapter.tree import TORCH_DTYPES, cast, copy_to_array, to_tensor
from rbstorage.adapter.view.windows import Loan, RowSource
from rbstorage.format.manifest import Column
from rbstorage.format.schema import Key, Leaf, show_key
from rbstorage.store import (
    ReadOnlyStore,
    RowCopy,
    StaleViewError,
    Store,
    View,
    Write,
)

T = TypeVar("T")

# ToTensorImage makes a float32 copy, and divides it into another.
_FLOAT_COPIES_BYTES = 8
# A view is kept past a load or a close only if it takes at most this share of the free memory.
_MOST_KEPT_SHARE = 0.25


class StoreHandle:
    """The storage and its lazy leaves each refer to this, and the store closes when none does."""

    def __init__(self, store: Store | ReadOnlyStore, has_transforms: Callable[[], bool]) -> None:
        self.store = store
        # Weak, or a view would keep the storage and its buffers alive.
        self._has_transforms = weakref.WeakMethod(has_transforms)
        # Only the thread that holds the store's lock for an edit uses these two.
        self._is_editing = False
        self._held_back: tuple[Write, View] | None = None

    def has_transforms(self) -> bool:
        method = self._has_transforms()
        return method is not None and method()

    def edit(self, action: Callable[[], T]) -> T:
        """Run `action` with other writers kept out. Its writes to the same rows land as one."""
        if isinstance(self.store, ReadOnlyStore):
            self.store.refuse_change()
        if self._is_editing and self.store.is_in_call:
            return action()

        def locked() -> T:
            try:
                self._is_editing = True
                result = action()
                self._flush()
                return result
            finally:
                self._is_editing, self._held_back = False, None

        return self.store.exclusively(locked)

    def write(self, view: View, rows: np.ndarray, leaf: Leaf) -> None:
        """Inside `edit`. `view` is the one that is written through."""
        write = Write(rows, {leaf.field.key: leaf}, view.schema.shape[1:], whole=False)
        if self._held_back is not None:
            earlier, earlier_view = self._held_back
            if earlier_view.origin == view.origin and np.array_equal(earlier.rows, write.rows):
                earlier.batch |= write.batch
                return
            self._flush()
        self._held_back = (write, view)

    def before_reading(self, column: Column) -> None:
        """An edit must see its own earlier changes to a key."""
        held_back = self._held_back
        if held_back and self.store.is_in_call and column.field.key in held_back[0].batch:
            self._flush()

    def _flush(self) -> None:
        held_back, self._held_back = self._held_back, None
        if held_back is not None:
            write, view = held_back
            with _naming_the_key(next(iter(write.batch))):
                self.store.write(write, view.origin)


@contextlib.contextmanager
def _naming_the_key(key: Key) -> Iterator[None]:
    try:
        yield
    except StaleViewError:
        raise _stale_error(key) from None


def _stale_error(key: Key) -> StaleViewError:
    return StaleViewError(
        f"This view of {show_key(key)} was taken before the storage was emptied or loaded, so its "
        "rows are gone. Take a new view, or call .clone() on one that must last."
    )


class StoredColumn:
    """One key's rows, for as long as row numbers mean what they did when `view` was taken."""

    def __init__(self, handle: StoreHandle, view: View, column: Column) -> None:
        self.handle, self._view, self._column = handle, view, column

    def read_array(self, rows: np.ndarray, growth: float = 1) -> np.ndarray:
        self.handle.before_reading(self._column)
        with _naming_the_key(self._column.field.key):
            return self.handle.store.read(
                rows, [self._column], self._view.origin, growth, torch.get_num_threads()
            )[0]

    def write_array(self, rows: np.ndarray, values: np.ndarray) -> None:
        self.handle.edit(
            lambda: self.handle.write(self._view, rows, Leaf(self._column.field, values))
        )


class StoredText(StoredColumn):
    """The `TextSource` of a view."""

    def __init__(self, handle: StoreHandle, view: View, column: Column) -> None:
        super().__init__(handle, view, column)
        self.key = column.field.key

    read, write = StoredColumn.read_array, StoredColumn.write_array

    def edit(self, action: Callable[[], T]) -> T:
        return self.handle.edit(action)

    def version(self) -> int:
        view = self.handle.store.view()
        if view.origin != self._view.origin:
            raise _stale_error(self.key)
        return view.commits


class StoredTensor(StoredColumn, RowSource):
    """The source of a lazy tensor: frames, or as `StoredValues` an ordinary key."""

    def __init__(self, handle: StoreHandle, view: View, column: Column) -> None:
        super().__init__(handle, view, column)
        self.key, self.row_shape = show_key(column.field.key), column.field.shape
        self.dtype, self.owner = TORCH_DTYPES[column.field.dtype], handle

    def read(self, rows: np.ndarray) -> torch.Tensor:
        will_grow = self._column.kind is not None and self.handle.has_transforms()
        growth = 1 + _FLOAT_COPIES_BYTES / self.dtype.itemsize if will_grow else 1
        return to_tensor(self.read_array(rows, growth), self._column.field.dtype)

    def write(self, rows: np.ndarray, values: torch.Tensor) -> None:
        self.write_array(rows, copy_to_array(values))

    def edit(self, action: Callable[[], T]) -> T:
        return self.handle.edit(action)

    def cast(self, values: torch.Tensor) -> torch.Tensor:
        field = self._column.field
        return cast(values, field, field.shape)

    def copy(self, rows: np.ndarray) -> RowSource | None:
        self.handle.before_reading(self._column)
        with _naming_the_key(self._column.field.key):
            copy = self.handle.store.copy_rows(rows, self._column, self._view.origin)
        return None if copy is None else CopiedRows(self._column, copy, len(rows))


class StoredValues(StoredTensor):
    """An ordinary key. Its values outlast emptying, and `keep` makes them outlast the store."""

    is_cheap_to_read = True

    def __init__(self, handle: StoreHandle, view: View, column: Column) -> None:
        super().__init__(handle, view._replace(origin=view.origin.of_any_rows), column)
        # How many rows the views of this source show.
        self.row_count = 0
        self._kept: np.ndarray | None = None

    def keep(self) -> None:
        """Copy the values, for reads after the load or the close that is about to happen."""
        with contextlib.suppress(RuntimeError, MemoryError):  # Those reads then raise.
            self._kept = super().read_array(np.arange(self.row_count), 1 / _MOST_KEPT_SHARE)

    def read_array(self, rows: np.ndarray, growth: float = 1) -> np.ndarray:
        try:
            return super().read_array(rows, growth)
        except RuntimeError as error:
            is_gone = isinstance(error, StaleViewError) or self.handle.store.is_closed
            if self._kept is None or not is_gone:
                raise
            return self._kept[rows]

    def borrow(self, rows: slice) -> Loan | None:
        store = self.handle.store
        self.handle.before_reading(self._column)
        try:
            lent = None if store.is_closed else store.borrow(self._column, rows, self._view.origin)
        except StaleViewError:
            return None
        if lent is None:
            return None
        array, commits = lent
        values = to_tensor(array, self._column.field.dtype)
        return Loan(values, lambda: store.view().commits == commits)


class CopiedRows(RowSource):
    """Rows that were copied without being decoded. The first edit decodes all of them."""

    def __init__(self, column: Column, copy: RowCopy, count: int) -> None:
        self.key, self.row_shape = show_key(column.field.key), column.field.shape
        self.dtype, self.nbytes = TORCH_DTYPES[column.field.dtype], copy.nbytes
        self._column, self._copy, self._count = column, copy, count
        self._values: torch.Tensor | None = None

    def read(self, rows: np.ndarray) -> torch.Tensor:
        if self._values is not None:
            return self._values[torch.from_numpy(rows)]
        return to_tensor(self._copy.read(rows, torch.get_num_threads()), self._column.field.dtype)

    def write(self, rows: np.ndarray, values: torch.Tensor) -> None:
        self.own_memory()[torch.from_numpy(rows)] = values

    def own_memory(self) -> torch.Tensor:
        if self._values is None:
            with torch.inference_mode(False):
                self._values = self.read(np.arange(self._count))
        return self._values

    def borrow(self, rows: slice) -> Loan | None:
        return None if self._values is None else Loan(self._values, lambda: True)

    def copy(self, rows: np.ndarray) -> RowSource | None:
        if self._values is not None:
            return None
        return CopiedRows(self._column, self._copy.select(rows), len(rows))
