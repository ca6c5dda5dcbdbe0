"""The storage and the writer of a buffer from `rbstorage.open`. Pickles name this module."""

import functools
import multiprocessing.context
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NoReturn

import torch
from torchrl.data import ImmutableDatasetWriter

from rbstorage.adapter.compat import buffers, samplers
from rbstorage.adapter.compat.storage_attrs import FinishedStoreBacked
from rbstorage.adapter.indexing import as_coordinates
from rbstorage.adapter.tree.checks import unsound_container
from rbstorage.adapter.view import RowReader, StoreHandle
from rbstorage.boundaries import END_FLAGS, Cuts, marks, rows_oldest_first
from rbstorage.errors import CorruptStoreError
from rbstorage.format.manifest import Column
from rbstorage.format.schema import Key, show_key, show_keys
from rbstorage.snapshot import Stats, keys_named
from rbstorage.store import Patch, ReadOnlyStore
from rbstorage.units import format_size

# Keys up to this size stay readable whichever are chosen, since a sampler may need them.
_LARGEST_ID_OR_FLAG_BYTES = 64


class ReadOnlyStorage(FinishedStoreBacked):
    """The rows of a checkpoint or of a run, with all their keys or only some `keys`."""

    def __init__(self, path: Path, keys: Any = None) -> None:
        store = _open(path, keys)
        schema = store.readable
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
            reader.read_truncation_too(store.readable.columns)
        if needed := self._left_out_for(rb):
            store.show_only({*store.schema.by_key, *needed})
        rows = rows_oldest_first(store)
        if (readers or store.has_lost_rows) and len(after := store.before_gaps()):
            store.show_patched(marks(store.readable, store.read, readers, Cuts(rows, after)))
        samplers.show_steps(rb, self, torch.from_numpy(rows[:, 0] // store.schema.width))

    def _left_out_for(self, rb: Any) -> list[Key]:
        """Return the keys that were not chosen, but by which `rb` would tell episodes apart."""
        store, needed = self._store, []
        if len(store.schema.columns) == len(store.stored_keys):
            return []
        for reader in buffers.episode_readers(rb):
            needed += [key for key in reader.id_keys if key in store.stored_keys][:1]
            # A slice sampler rewrites a sample's end flags, and would make up any that it lacks.
            flags = [(*key[:-1], name) for key in reader.flag_keys for name in END_FLAGS]
            needed += [*reader.flag_keys, *flags, *(("next", name) for name in END_FLAGS)]
            needed.append(("is_init",))
        return [
            key for key in store.stored_keys if key in needed and key not in store.schema.by_key
        ]

    def _refuse_to_join_episodes(self) -> None:
        """A sampler that came later would fall back on other keys without a word."""
        for rb in buffers.buffers_of(self):
            if keys := self._left_out_for(rb):
                raise ValueError(
                    f"The sampler or a transform tells episodes apart by {show_keys(keys)}, which "
                    "rbstorage.open was told to leave out. Add them to its keys."
                )

    @torch.compiler.disable
    def get(self, index: Any) -> Any:
        """As `SafeMemmapStorage.get`."""
        coordinates = as_coordinates(index, self.ndim)
        if coordinates is not None:
            return self._reader.take(coordinates)
        self._refuse_to_join_episodes()
        return self._reader.view_at(index)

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
            if store.is_copy:
                raise RuntimeError(
                    "A pickle of a buffer from rbstorage.open holds only its path, but the run in "
                    f"{store.root} was alive, and moves on. Give the buffer to a DataLoader or a "
                    "multiprocessing.Process, or keep its rows with `rbstorage convert`."
                )
            if len(store.schema.columns) < len(store.stored_keys):
                state["_keys"] = list(store.schema.by_key)
            state["_opened"] = (str(store.root), store.state)
            state["_patches"] = [(c.field.key, rows, values) for c, rows, values in store.patches]
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        store = state.pop("_store", None)
        if store is None:
            root, state_file = state.pop("_opened")
            store = _open(Path(root), state.pop("_keys", None))
            if store.state != state_file:
                raise RuntimeError(
                    f"A pickle of a buffer from rbstorage.open holds only its path, and {root} has "
                    "been written again since. Open it anew."
                )
            patches = state.pop("_patches", ())
            store.show_patched([Patch(store.readable.by_key[key], *rest) for key, *rest in patches])
        self.__dict__.update(state)
        self._use_store(store)


def _open(path: Path, keys: Any) -> ReadOnlyStore:
    if keys is None:
        return ReadOnlyStore.open(path, buffers.index_column)
    keys = list(keys) if isinstance(keys, Iterator) else keys
    store = ReadOnlyStore.open(path, buffers.index_column, functools.partial(_readable, keys))
    store.show_only(keys_named(keys, store.stored_keys))
    return store


def _readable(keys: Any, columns: Sequence[Column]) -> list[Column]:
    """Return the columns that `keys` name, and any that may hold ids or end flags."""
    chosen = keys_named(keys, [column.field.key for column in columns])
    _refuse_shifted_entries([column for column in columns if column.field.key in chosen])
    return [
        column
        for column in columns
        if column.field.key in chosen
        or (column.kind is None and column.row_bytes <= _LARGEST_ID_OR_FLAG_BYTES)
    ]


def _refuse_shifted_entries(chosen: Sequence[Column]) -> None:
    """In a tuple, a list or a lazy stack, an entry would take the place of one that is left out."""
    starts = {c.field.key[: n + 1] for c in chosen for n in range(len(c.field.key))}
    for field in (column.field for column in chosen):
        for depth, (name, tag) in enumerate(zip(field.key, field.containers, strict=False)):
            kind, _, details = tag.partition(" ")
            has_places = kind in ("tuple", "list") or '"stack":' in details
            if has_places and name.isdigit() and int(name):
                before = (*field.key[:depth], str(int(name) - 1))
                if before not in starts:
                    raise ValueError(
                        f"keys has {show_key(field.key)} but not {show_key(before)}, so the "
                        "entries of a tuple, list or stack would change places. Add that key."
                    )


class ReadOnlyWriter(ImmutableDatasetWriter):
    WRITING_ERR = (
        "A buffer from rbstorage.open cannot be written to. To add rows, load the checkpoint into "
        "a SafeMemmapStorage with rb.loads, or go on in the scratch_dir with rbstorage.resume."
    )

    def write_at(self, index: Any, data: Any) -> NoReturn:
        """A consuming sampler demands the method."""
        raise RuntimeError(self.WRITING_ERR)
