"""The storage and the writer of a buffer from `rbstorage.open`. Pickles name this module."""

import multiprocessing.context
from collections.abc import Callable
from pathlib import Path
from typing import Any, NoReturn

import torch
from torchrl.data import ImmutableDatasetWriter

from rbstorage.adapter.compat import buffers, samplers
from rbstorage.adapter.compat.storage_attrs import FinishedStoreBacked
from rbstorage.adapter.indexing import as_coordinates
from rbstorage.adapter.tree.checks import unsound_container
from rbstorage.adapter.view import RowReader, StoreHandle
from rbstorage.boundaries import Cuts, marks, rows_oldest_first
from rbstorage.errors import CorruptStoreError
from rbstorage.format.schema import show_key
from rbstorage.snapshot import Stats
from rbstorage.store import Patch, ReadOnlyStore
from rbstorage.units import format_size


class ReadOnlyStorage(FinishedStoreBacked):
    """The rows of a checkpoint, or of a run that has ended."""

    def __init__(self, path: Path) -> None:
        store = ReadOnlyStore.open(path, buffers.index_column)
        schema = store.schema
        key = unsound_container([column.field for column in schema.columns], len(schema.shape))
        if key is not None:
            raise CorruptStoreError(
                f"The manifest in {store.root} has an impossible container for {show_key(key)}."
            )
        super().__init__(len(schema.shape))
        self._use_store(store)

    def _use_store(self, store: ReadOnlyStore) -> None:
        self._store, self._reader = store, RowReader(StoreHandle(store, self._has_transforms), {})

    def _has_transforms(self) -> bool:
        return any(map(buffers.has_transforms, buffers.buffers_of(self)))

    @torch.compiler.disable
    def _view_of_ring(self) -> Any:
        return self._reader.whole_ring()

    def _edit(self, action: Callable[[], Any]) -> NoReturn:
        self._store.refuse_change()

    def _show_rows_to(self, rb: Any) -> None:
        """Tell a new buffer's sampler of the rows, and of any gaps between them."""
        store, readers = self._store, buffers.episode_readers(rb)
        for reader in readers:
            reader.read_truncation_too(store.schema.by_key)
        rows = rows_oldest_first(store)
        if (readers or store.has_lost_rows) and len(after := store.before_gaps()):
            store.show_patched(marks(store.schema, store.read, readers, Cuts(rows, after)))
        samplers.show_steps(rb, self, torch.from_numpy(rows[:, 0] // store.schema.width))

    @torch.compiler.disable
    def get(self, index: Any) -> Any:
        """As `SafeMemmapStorage.get`."""
        coordinates = as_coordinates(index, self.ndim)
        return (
            self._reader.view_at(index) if coordinates is None else self._reader.take(coordinates)
        )

    def set(self, *args: Any, **kwargs: Any) -> NoReturn:
        self._store.refuse_change()

    loads = load_state_dict = set

    def dumps(self, *args: Any) -> NoReturn:
        raise RuntimeError(
            f"The rows of a buffer from rbstorage.open stay in {self._store.root}, and are not "
            "saved again. Copy them with the command `rbstorage convert`, and save the rest with "
            "rb.sampler.state_dict()."
        )

    state_dict = dumps

    def stats(self) -> Stats:
        """As `SafeMemmapStorage.stats`."""
        return self._store.stats()

    def __repr__(self) -> str:
        stats, state = self.stats(), "closed, " if self._store.is_closed else ""
        return (
            f"{type(self).__name__}({state}rows={stats.rows:,}, "
            f"logical={format_size(stats.logical_bytes)}, disk={format_size(stats.disk_bytes)}, "
            f"path={str(self._store.root)!r})"
        )

    def close(self) -> None:
        """Let go of the files. Those that have been removed meanwhile free their space."""
        self._reader.keep_views()
        self._store.close()

    def cleanup(self) -> bool:
        """Close the storage. It never removes a file."""
        self.close()
        return False

    def __enter__(self) -> "ReadOnlyStorage":
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def __getstate__(self) -> dict[str, Any]:
        """A child that is being started gets the same files. Anything else gets their path."""
        state = super().__getstate__()
        del state["_reader"]
        if multiprocessing.context.get_spawning_popen() is None:
            store = state.pop("_store")
            state["_opened"] = (str(store.root), store.state)
            state["_patches"] = [(c.field.key, rows, values) for c, rows, values in store.patches]
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        store = state.pop("_store", None)
        if store is None:
            root, state_file = state.pop("_opened")
            store = ReadOnlyStore.open(Path(root), buffers.index_column)
            if store.state != state_file:
                raise RuntimeError(
                    f"A pickle of a buffer from rbstorage.open holds only its path, and {root} has "
                    "been written again since. Open it anew."
                )
            patches = state.pop("_patches", ())
            store.show_patched([Patch(store.schema.by_key[key], *rest) for key, *rest in patches])
        self.__dict__.update(state)
        self._use_store(store)


class ReadOnlyWriter(ImmutableDatasetWriter):
    WRITING_ERR = (
        "A buffer from rbstorage.open cannot be written to. To add rows, load the checkpoint into "
        "a SafeMemmapStorage with rb.loads, or go on in the scratch_dir with rbstorage.resume."
    )

    def write_at(self, index: Any, data: Any) -> NoReturn:
        """A consuming sampler demands the method."""
        raise RuntimeError(self.WRITING_ERR)
