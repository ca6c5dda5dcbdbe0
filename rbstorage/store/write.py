"""A write, as a front end hands it to the store."""

import contextlib
import ctypes
import functools
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from rbstorage import kernel
from rbstorage.format.schema import CARRIERS, Batch, Leaf
from rbstorage.store.rows.schema import Schema


class ValuesMovedError(RuntimeError):
    """Nothing was written. The caller makes the write again, from where the values are now."""


class Write:
    """Values for flat row numbers, which the caller has checked. Among duplicates the last wins.

    `step_shape` is the axes after the first, for a storage of more than one. If the rows are
    `whole`, keys that are missing become zero, and the length grows. Otherwise it is a patch.

    `data` is a batch, which the store then matches to its schema. A caller that has done so itself
    gives that `schema`, and a list with an array of the right dtype and shape for each column.
    Unless the schema has the column `rearranged`, the address of a contiguous one will do.

    Another thread can move a tensor's memory from under any array or address that was taken of it.
    So for each tensor, `addresses` has two entries: a method that says where it is, and where it
    was. The method also keeps the tensor alive. Python reads values only through `first_rows`.
    """

    # The last row becomes the store's last step, from which a resumed writer goes on.
    moves_cursor = False
    # If so, its receipt is a copy of what it replaced.
    is_undoable = False
    # An undoable first write has replaced an earlier run's store, whose files are still there.
    has_replaced_store = False

    def __init__(
        self,
        rows: np.ndarray | int,
        data: Batch | list[np.ndarray | int],
        step_shape: tuple[int, ...] = (),
        whole: bool = True,
        schema: Schema | None = None,
        addresses: list[Any] | None = None,
    ) -> None:
        self.step_shape, self.whole, self.schema = step_shape, whole, schema
        self.addresses = addresses or []
        # As the kernel takes them. `rows` has them as an array.
        self.row_or_rows = rows
        self.given_rows = 1 if isinstance(rows, int) else rows.size
        # By column number, with None for a key that a patch lacks.
        self.values: list[Any] = []
        if isinstance(data, list):
            self.values = data
        else:
            self.batch = data
        # The kernel adds one as the write lands, so that no Ctrl-C can come between the two.
        self.receipts: list[bytes | None] = []
        if not isinstance(rows, int):
            # A copy, since another thread could change the caller's once they are checked.
            self.row_or_rows = rows = rows.flatten()
            if not (rows[1:] > rows[:-1]).all():
                self._drop_repeats()

    @property
    def rows(self) -> np.ndarray:
        return np.atleast_1d(self.row_or_rows)

    @functools.cached_property
    def batch(self) -> Batch:
        """The values by key, for the rare steps that need arrays."""
        batch = {}
        for column in self.schema.columns if self.schema else ():
            field, values = column.field, self.values[column.number]
            if isinstance(values, int):
                memory = (ctypes.c_char * (self.given_rows * field.row_bytes)).from_address(values)
                shape = (self.given_rows, *field.shape)
                values = np.ndarray(shape, CARRIERS[field.dtype], memoryview(memory))
            if values is not None:
                batch[field.key] = Leaf(field, values)
        return batch

    def first_rows(self, most_bytes: int) -> Batch:
        """Return each key's first rows, which are at least as many as make up `most_bytes`."""
        batch = dict(self.batch)
        for key, (field, values) in batch.items() if self.addresses else ():
            if field.row_bytes:
                has_lead = values.ndim > len(field.shape)
                step_bytes = max(values[:1].nbytes, 1) if has_lead else 0
                values = values[: most_bytes // step_bytes + 2] if has_lead else values
                batch[key] = Leaf(field, _copy(values, self.addresses))
        return batch

    def _drop_repeats(self) -> None:
        rows = self.rows
        distinct, from_end = np.unique(rows[::-1], return_index=True)
        if len(distinct) < len(rows):
            kept = np.sort(len(rows) - 1 - from_end)
            given = self.first_rows(sys.maxsize).items()
            self.batch = {key: _select(leaf, len(rows), kept) for key, leaf in given}
            self.row_or_rows, self.schema = rows[kept], None


def _copy(values: np.ndarray, addresses: list[Any]) -> np.ndarray:
    copy = np.empty(values.shape, values.dtype)
    if copy.size and not kernel.copy_values(values, copy, addresses):
        raise ValuesMovedError
    return copy


def copy_of_tensor(address: Callable[[], int], as_array: Callable[[], np.ndarray]) -> np.ndarray:
    """Return a contiguous copy of a tensor that another thread may move, given two ways to it."""
    while True:
        with contextlib.suppress(ValuesMovedError):
            addresses = [address, address()]
            return _copy(as_array(), addresses)


def _select(leaf: Leaf, row_count: int, kept: np.ndarray) -> Leaf:
    lead = leaf.values.shape[: leaf.values.ndim - len(leaf.field.shape)] or (row_count,)
    return Leaf(leaf.field, leaf.values[np.unravel_index(kept, lead)])
