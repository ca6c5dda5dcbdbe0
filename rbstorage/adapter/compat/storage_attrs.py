"""The private attributes and methods that torchrl expects of a storage.

The stock storage keeps its length, shape and revision in semaphores, which leak, or in plain
attributes, which child processes cannot see. Here each is read from the store, so every process
sees the same. `LazyMemmapStorage.__init__` is never called, because it would make those.
"""

import abc
import time
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import numpy as np
import torch
from tensordict import TensorDict
from torchrl.data import LazyMemmapStorage

from rbstorage.adapter.compat.flat_storage import FlatStorage
from rbstorage.adapter.indexing import any_rows, lead_shape
from rbstorage.geometry import ring_shape
from rbstorage.options import Options
from rbstorage.snapshot import Snapshot
from rbstorage.store import ReadOnlyStore, Store, closed_error

_POLL_SECONDS = 0.01
# A collector may put these on a storage, and they cannot be pickled.
_INIT_PRIMITIVES = ("_init_lock", "_init_event")


class StoreReading(LazyMemmapStorage):
    """What samplers use. A subclass supplies `_store` and the abstract methods."""

    _store: Store | ReadOnlyStore
    _last_cursor: Any = None

    def __init__(self, ndim: int, *, compilable: bool = False, shared_init: bool = False) -> None:
        self.device, self.ndim = torch.device("cpu"), ndim
        self.shared_init, self._compilable = shared_init, compilable
        self.consolidated = self.cleanup_memmap = False
        self.checkpointer: Any = None
        self._attached_entities_list: list[Any] = []

    @abc.abstractmethod
    def _view_of_ring(self) -> Any:
        """Every row in place, whether it was written or not."""

    @abc.abstractmethod
    def _edit(self, action: Callable[[], Any]) -> Any:
        """Run `action`, which changes rows through views, as one edit."""

    def __getstate__(self) -> dict[str, Any]:
        state = {name: each for name, each in vars(self).items() if name not in _INIT_PRIMITIVES}
        state["_rng"] = None
        return state

    @property
    def initialized(self) -> bool:
        """Whether the keys of a row are known, from a first write or a load."""
        return self._store.has_schema

    @property
    def _ring_shape(self) -> tuple[int, ...] | None:
        if not self._store.has_schema or self._store.is_closed:
            return None
        return self._store.schema.shape

    @property
    def _width(self) -> int:
        """The rows in one time step."""
        return self._store.schema.width if self.ndim > 1 and self._ring_shape else 1

    @property
    def _total_shape(self) -> torch.Size | None:
        shape = self._ring_shape
        return None if shape is None else torch.Size(shape)

    @property
    def _storage(self) -> Any:
        return self._view_of_ring() if self.initialized else None

    @property
    def _storage_keys(self) -> None:
        """The stock storage drops keys that are not in this list."""
        return None

    @property
    def _mutation_revision(self) -> int:
        return self._store.revision

    @property
    def _last_cursor_index(self) -> int | None:
        step = self._store.last_step
        return None if step < 0 else step

    def _apply_conditional_patch(self, index: torch.Tensor, patch: dict[Any, Any]) -> None:
        cursor = tuple(index.unbind(-1)) if index.ndim > 1 else index
        self.set(cursor, TensorDict(patch, [len(index)]), set_cursor=False)

    def flatten(self) -> Any:
        """The written rows along one axis, with no copy."""
        if self.ndim == 1 or not self.initialized:
            return super().flatten()
        return FlatStorage(self, self._len_along_dim0)

    def _share_memory_(self) -> None:
        """Every byte is shared already."""

    def _fork_safe(self) -> bool:
        return True

    def _content_devices(self) -> set[torch.device]:
        return {torch.device("cpu")} if self.initialized else set()

    def __del__(self) -> None:
        """The store closes by itself. The inherited method would remove a whole directory."""


class FinishedStoreBacked(StoreReading):
    """The base of the storage that `rbstorage.open` makes. It is always full."""

    _store: ReadOnlyStore

    @property
    def max_size(self) -> int:
        return self._store.length

    _len = max_size

    @property
    def _last_cursor(self) -> int | None:
        return self._last_cursor_index

    def _empty(self) -> None:
        self._store.refuse_change()


class StoreBacked(StoreReading):
    """The base of `SafeMemmapStorage`, which supplies `_store` and the abstract methods."""

    _store: Store
    # Quicker to ask for than `isinstance`, which runs Python code for torchrl's abstract classes.
    _is_store_backed = True
    # One of torchrl's own checkpointers is filling the columns in place.
    _is_being_filled = False

    def __init__(self, options: Options, *, compilable: bool, shared_init: bool) -> None:
        self._options = options
        # The tensorclasses and named tuples that were written, as `tree/classes.py` keeps them.
        self._classes: dict[Any, type | None] = {}
        super().__init__(options.ndim, compilable=compilable, shared_init=shared_init)

    @abc.abstractmethod
    def _temporary_ring(self, snapshot: Snapshot) -> AbstractContextManager[Any]:
        """Every row of a checkpoint, in a view that can be changed without changing it."""

    @abc.abstractmethod
    def _set_schema(self, data: Any) -> None:
        """Fix the schema from one time step, and write no row."""

    @abc.abstractmethod
    def _keep_views(self) -> None:
        """Before a load: let the ordinary keys of this process's views stay readable."""

    @abc.abstractmethod
    def _show_restarts(self, rb: Any) -> None:
        """If `rb` reads episodes, mark the cuts of restarts at which no buffer did."""

    @property
    def max_size(self) -> int:
        """The capacity in rows, rounded up to whole time steps once their size is known."""
        width = self._width
        return -(-self._options.max_size // width) * width

    def _max_size_along_dim0(self, *, single_data: Any = None, batched_data: Any = None) -> int:
        if self.ndim == 1:
            return self._options.max_size
        if shape := self._ring_shape:
            return shape[0]
        if batched_data is None:
            step_shape = lead_shape(single_data, self.ndim - 1)
        elif isinstance(batched_data, list):
            step_shape = lead_shape(batched_data[0], self.ndim - 1)
        else:
            step_shape = lead_shape(batched_data, self.ndim)[1:]
        return ring_shape(self._options.max_size, [max(side, 1) for side in step_shape])[0]

    @property
    def _len(self) -> int:
        length = self._store.length
        return length if self.ndim == 1 else length // self._width * self._width

    @_len.setter
    def _len(self, length: int) -> None:
        if self.initialized:
            self._store.set_length(int(length), trust=self._is_being_filled)

    def _bump_mutation_revision(self) -> None:
        self._store.bump_revision()

    def _set_last_cursor(self, cursor: Any) -> None:
        self._last_cursor = cursor
        first_axis = cursor[0] if isinstance(cursor, tuple) else cursor
        size = (self._ring_shape or (self.max_size,))[0]
        steps = np.zeros(0) if cursor is None else any_rows(first_axis, (size,))
        self._store.set_last_step(int(steps.flat[-1]) if steps.size else -1)

    def _empty(self) -> None:
        self._store.empty()
        self._bump_mutation_revision()

    def _init(self, data: Any) -> None:
        self._set_schema(data)

    _init_standard = _init_coordinator = _init

    def _make_init_directory(self) -> None:
        """Any process may write first, so there is nothing to prepare."""

    def _wait_for_init(self) -> None:
        while not self.initialized:
            if self._store.is_closed:
                raise closed_error()
            time.sleep(_POLL_SECONDS)
