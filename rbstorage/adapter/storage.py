"""`SafeMemmapStorage`: torchrl's storage interface on a store. Pickled storages name this module.

The storage has no rows of its own. They are all in the store, which child processes share, and
which stays open for as long as the storage or a view of its rows is in use.
"""

import contextlib
import math
import multiprocessing.context
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from types import TracebackType
from typing import Any, Literal, TypeVar

import torch
from torch.compiler import is_compiling

from rbstorage.adapter import state_dicts
from rbstorage.adapter.checkpointer import Checkpointer
from rbstorage.adapter.compat import buffer_methods, buffers, locks, restore
from rbstorage.adapter.compat.locks import CALLS
from rbstorage.adapter.compat.storage_attrs import StoreBacked
from rbstorage.adapter.episodes import end_cut_episodes
from rbstorage.adapter.indexing import as_coordinates
from rbstorage.adapter.tree import pickle_classes, unpickle_classes
from rbstorage.adapter.view import RowReader, StoreHandle
from rbstorage.adapter.writing import prepare_schema_write, prepare_write
from rbstorage.options import FrameStack, parse_flag, parse_options
from rbstorage.snapshot import Snapshot, Stats
from rbstorage.store import Store, ValuesMovedError, nested_call_error
from rbstorage.system.paths import StrPath, expanded
from rbstorage.units import format_size

Size = int | float | str | None
_THIS_PROCESS_ONLY = ("_store", "_reader", "_has_written")
_Storage = TypeVar("_Storage", bound="SafeMemmapStorage")

buffer_methods.install()


class SafeMemmapStorage(StoreBacked):
    """A `LazyMemmapStorage` that stores each frame once, and never dies of a full disk.

    Arguments may be as YAML gives them, such as `1e6`, `off`, or `{n: 4}` for a `FrameStack`.

    Args:
        max_size: the capacity in rows. With `ndim` above 1, it is rounded up to whole time steps.
        scratch_dir: where the files go. None is a new temporary directory, removed on close.
            Under torchrun, each rank uses a folder `rank-N` inside it.
        device: it must be the CPU. The data that is written may be on any device.
        ndim: the number of batch dimensions that are stored. Use 2 for `[envs, time]` batches.
        compilable: accepted as in torchrl. `set` and `get` run eagerly either way.
        shared_init: allow the storage to be passed to worker processes before its first write.
        existsok: let the first write replace a store that an earlier run left in `scratch_dir`.
        auto_cleanup: remove our files on close. By default, only those of a temporary directory.
        backend: "memmap", or "zarr" for a directory that other tools can read.
        compression: how frames are stored, always without loss: "delta", "zstd" or "none". "auto"
            is delta, or zstd for the zarr backend, and may change between releases.
        frames: which keys hold frames. "auto" finds images by their shape, "all" adds every
            other key of 256 bytes or more a row, and None stores every tensor in full.
            A dict such as `{"state": FrameStack(n=4, dim=-1)}` declares more
            keys than "auto" finds, each together with its `("next", key)`. None in it leaves
            a key out.
        disk_budget: the most disk to use, in bytes or as text such as "200GB".
        ram_budget: the most RAM to fall back on. None is half the memory limit; 0 is no fallback.
        min_free: the disk to leave for others. None is 2% of the volume, and at most 2 GB.
        preflight: "raise", "warn" or "off", if the first steps show that max_size will not fit.
        preallocate: take the planned disk space at the start, so that no other run can.
        sync_every: the seconds between two calls of `sync` in the background; None for never.

    Raises:
        ValueError: if an argument has a wrong type or value, or `device` is not the CPU.

    Examples:
        >>> import torch
        >>> from tensordict import TensorDict
        >>> from torchrl.data import TensorDictReplayBuffer
        >>> from rbstorage import SafeMemmapStorage
        >>> pixels = torch.zeros(10, 4, 84, 84, dtype=torch.uint8)
        >>> with SafeMemmapStorage(100) as storage:
        ...     rb = TensorDictReplayBuffer(storage=storage, batch_size=2)
        ...     _ = rb.extend(TensorDict(pixels=pixels, batch_size=[10]))
        ...     rb.sample()["pixels"].shape
        torch.Size([2, 4, 84, 84])
    """

    _default_checkpointer = Checkpointer
    _has_written = False

    def __init__(
        self,
        max_size: int | float | str,
        *,
        scratch_dir: StrPath | None = None,
        device: torch.device | str = "cpu",
        ndim: int = 1,
        existsok: bool = False,
        compilable: bool = False,
        shared_init: bool = False,
        auto_cleanup: bool | None = None,
        backend: Literal["memmap", "zarr"] = "memmap",
        compression: Literal["auto", "none", "zstd", "delta"] = "auto",
        frames: Literal["auto", "all"]
        | Mapping[Any, FrameStack | Mapping[Any, Any]]
        | None = "auto",
        disk_budget: Size = None,
        ram_budget: Size = None,
        min_free: Size = None,
        preflight: Literal["raise", "warn", "off"] = "raise",
        preallocate: bool = False,
        sync_every: float | None = 60.0,
    ) -> None:
        options = parse_options(
            max_size,
            scratch_dir=scratch_dir,
            ndim=ndim,
            existsok=existsok,
            auto_cleanup=auto_cleanup,
            backend=backend,
            compression=compression,
            frames=frames,
            disk_budget=disk_budget,
            ram_budget=ram_budget,
            min_free=min_free,
            preflight=preflight,
            preallocate=preallocate,
            sync_every=sync_every,
        )
        if device not in (None, "auto") and str(device).partition(":")[0] != "cpu":
            raise ValueError(
                f"Memory map device other than CPU isn't supported, and device is {device}. Move "
                "samples instead, with rb.append_transform(lambda batch: batch.to(device))."
            )
        super().__init__(
            options,
            compilable=parse_flag("compilable", compilable or False),
            shared_init=parse_flag("shared_init", shared_init or False),
        )
        self._use_store(Store.create(options))

    def _use_store(self, store: Store) -> None:
        handle = StoreHandle(store, self._has_transforms)
        self._store, self._reader = store, RowReader(handle, self._classes)
        store.close_with(handle)

    def _has_transforms(self) -> bool:
        return any(map(buffers.has_transforms, buffers.buffers_of(self)))

    @torch.compiler.disable
    def _view_of_ring(self) -> Any:
        return self._reader.whole_ring()

    def _edit(self, action: Callable[[], Any]) -> Any:
        return self._reader.handle.edit(action)

    def _keep_views(self) -> None:
        self._store.raise_background_failure()  # Or copying the views would meet it, and drop it.
        self._reader.keep_views()

    def _show_restarts(self, rb: Any) -> None:
        if self.initialized and buffers.episode_readers(rb) and self._store.restarts():
            end_cut_episodes(rb, truncate=False)

    def attach(self, buffer: Any) -> None:
        """Note a buffer that is built on this storage. torchrl calls it."""
        super().attach(buffer)
        locks.watch_write_lock(buffer)

    @contextlib.contextmanager
    def _temporary_ring(self, snapshot: Snapshot) -> Iterator[Any]:
        shape = snapshot.manifest.shape
        with SafeMemmapStorage(
            math.prod(shape),
            ndim=len(shape),
            backend="zarr" if snapshot.manifest.backend == "zarr" else "memmap",
            preflight="off",
        ) as temporary:
            temporary._store.load(snapshot)
            yield temporary._view_of_ring()

    def _set_schema(self, data: Any) -> None:
        self._store.write(prepare_schema_write(self._store.schema, self.ndim, data, self._classes))

    @property
    def existsok(self) -> bool:
        """Whether the first write may replace a store that an earlier run left."""
        return self._options.existsok

    @property
    def scratch_dir(self) -> str | None:
        """The directory of the files. A temporary one is None until the first write."""
        is_known = self._options.scratch_dir is not None or self._store.has_files
        return f"{self._store.root}/" if is_known else None

    def set(self, cursor: Any, data: Any, *, set_cursor: bool = True) -> None:
        """Write rows, all or none. If it fails, the torchrl writer that called it is moved back.

        Args:
            cursor: which rows, as any index of the storage's axes.
            data: a tensordict, tensorclass, tensor or pytree, or a list with one for each row.
            set_cursor: False changes only the keys that `data` has, as `storage[index] = data`.

        Raises:
            SchemaError: if `data` does not match the earlier rows, or cannot be stored.
            StorageFullError: if the rows fit neither on the disk nor in the RAM fallback.

        Examples:
            >>> with SafeMemmapStorage(10) as storage:
            ...     storage.set(torch.arange(3), torch.ones(3, 2))
            ...     len(storage)
            3
        """
        if is_compiling():
            return _set_eagerly(self, cursor, data, set_cursor=set_cursor)
        store, attempt = self._store, CALLS.running
        if store.is_in_call:
            raise nested_call_error()
        if not self._has_written:
            self._check_buffers()
        if attempt is not None and (attempt.storage is not self or attempt.write is not None):
            attempt = None
        is_whole = set_cursor or (attempt is not None and attempt.index is not None)
        while True:
            try:
                write = prepare_write(
                    store.schema, self._options, cursor, data, is_whole, self._classes
                )
                write.moves_cursor = set_cursor
                if attempt is not None:
                    attempt.prepare(write)
                store.write(write)
                break
            except ValuesMovedError:
                continue  # A tensor moves to shared memory only once, so this ends.
        if set_cursor:
            # For this process's samplers. A writer makes its cursor on the device of the data.
            self._last_cursor = cursor if getattr(cursor, "is_cpu", True) else cursor.cpu()
        return None

    def _check_buffers(self) -> None:
        buffer_methods.check_torchrl(self)
        if buffers.has_ranking_writer(self):
            self._store.expect_ranking_writer()
        self._has_written = True

    @torch.compiler.disable
    def get(self, index: Any) -> Any:
        """Read rows.

        Args:
            index: any index of the storage's axes.

        Returns:
            The structure that was written. A tensor of integers gives new tensors, and an integer
            a read-only copy. A slice gives a view, whose rows are read only when they are used.

        Raises:
            IndexError: if a row has not been written.
            MemoryError: if the decoded rows would not fit in the memory that is available.

        Examples:
            >>> with SafeMemmapStorage(10) as storage:
            ...     storage.set(torch.arange(3), torch.tensor([5, 6, 7]))
            ...     storage.get(torch.tensor([2, 0]))
            tensor([7, 5])
        """
        # In the midst of a load by another thread or process, there are no keys for a while.
        if not self.initialized and not self._store.has_schema_between_changes():
            if not self.shared_init:
                raise RuntimeError("Cannot get elements out of a non-initialized storage.")
            self._wait_for_init()
        coordinates = as_coordinates(index, self.ndim)
        if coordinates is not None:
            return self._reader.take(coordinates)
        return self._reader.view_at(index)

    def stats(self) -> Stats:
        """Count the rows, bytes and files.

        Returns:
            A read-only record of the figures now, or at closing if the storage is closed.

        Examples:
            >>> with SafeMemmapStorage(10) as storage:
            ...     storage.set(torch.arange(3), torch.ones(3, 2))
            ...     storage.stats().rows, storage.stats().logical_bytes
            (3, 24)
        """
        return self._store.stats()

    def __repr__(self) -> str:
        name = type(self).__name__
        if self._store.is_closed:
            return f"{name}(closed, max_size={self._options.max_size:_})"
        stats = self.stats()
        in_ram = f", ram={format_size(stats.ram_bytes)}" if stats.ram_bytes else ""
        stored_bytes = round(stats.logical_bytes / stats.saving)
        return (
            f"{name}(rows={stats.rows:,} of {stats.max_rows:,}, "
            f"logical={format_size(stats.logical_bytes)}, stored={format_size(stored_bytes)}, "
            f"saving={stats.saving:.1f}x, "
            f"reserved={format_size(max(stats.disk_bytes + stats.ram_bytes - stored_bytes, 0))}, "
            f"disk={format_size(stats.disk_bytes)}{in_ram}, scratch_dir={self.scratch_dir!r})"
        )

    def sync(self) -> None:
        """Make all that is written so far survive a power cut. Writes go on meanwhile.

        A temporary directory is never synced. Rows that are in RAM cannot be, and get a warning.

        Raises:
            OSError: if the disk reports an error.

        Examples:
            >>> from tempfile import TemporaryDirectory
            >>> with TemporaryDirectory() as run, SafeMemmapStorage(9, scratch_dir=run) as storage:
            ...     storage.set(0, torch.tensor(1))
            ...     storage.sync()
        """
        self._store.sync()

    def close(self) -> None:
        """Sync the files and close them; with `auto_cleanup`, remove them.

        In a worker process, it closes only that worker's access. A second call does nothing.

        Raises:
            StorageFullError: once, if rows that are not saved are in RAM and the disk is full.

        Examples:
            >>> storage = SafeMemmapStorage(10)
            >>> storage.close()
            >>> storage
            SafeMemmapStorage(closed, max_size=10)
        """
        self._store.refuse_to_lose_rows()
        self._close()

    def _close(self, *, remove: bool = False) -> bool:
        try:
            self._keep_views()
        finally:
            is_removed = self._store.close(remove=remove)
        return is_removed

    def cleanup(self) -> bool:
        """Close the storage, and remove its own files and no others.

        Returns:
            Whether there were any to remove.

        Examples:
            >>> storage = SafeMemmapStorage(10)
            >>> storage.set(0, torch.ones(2))
            >>> storage.cleanup()
            True
        """
        return self._close(remove=True)

    def __enter__(self: _Storage) -> _Storage:
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        if error is None:
            self.close()
        else:
            self._close()  # A refusal would hide the block's own error.

    def dumps(self, path: StrPath) -> None:
        """Save the rows alone. `rbstorage.save` saves a whole buffer.

        Args:
            path: a directory, which is made if it is missing. Other files in it are kept.

        Raises:
            RuntimeError: if nothing has been written yet.
            ValueError: if `scratch_dir` is in the subdirectory that the checkpoint replaces.
            StorageFullError: if the disk has no room for the checkpoint.

        Examples:
            >>> from tempfile import TemporaryDirectory
            >>> with TemporaryDirectory() as path, SafeMemmapStorage(10) as storage:
            ...     storage.set(0, torch.tensor(1))
            ...     storage.dumps(path)
            ...     storage.loads(path)
            ...     len(storage)
            1
        """
        super().dumps(expanded(path))

    def loads(self, path: StrPath) -> None:
        """Replace the rows with those that `dumps` saved, of this storage or of a stock one.

        If it raises or is interrupted, the storage keeps the rows that it had.

        Args:
            path: the directory that was given to `dumps`.

        Raises:
            FileNotFoundError: if there is nothing at `path`.
            CorruptStoreError: if a file is missing, truncated or altered.
            ValueError: if the checkpoint has another `ndim`, or more rows than `max_size`.
            StorageFullError: if its rows do not fit.

        Examples:
            >>> from tempfile import TemporaryDirectory
            >>> with TemporaryDirectory() as path, SafeMemmapStorage(10) as storage:
            ...     storage.set(0, torch.tensor(1))
            ...     storage.dumps(path)
            ...     storage.set(0, torch.tensor(2))
            ...     storage.loads(path)
            ...     storage[0]
            tensor(1)
        """
        restore.load_storage(self, lambda: self._load_with_checkpointer(expanded(path)))

    def _load_with_checkpointer(self, path: Path) -> None:
        """torchrl's own checkpointers fill the ring through a view, so they get an empty one."""
        if isinstance(self.checkpointer, Checkpointer):
            self.checkpointer.loads(self, path)
            return
        self._store.load_no_rows()
        try:
            self._is_being_filled = True
            self.checkpointer.loads(self, path)
        finally:
            self._is_being_filled = False

    def state_dict(self) -> dict[str, Any]:
        """Copy the rows into memory, with frames still shared and compressed.

        Returns:
            A dict for `load_state_dict`, which has an example.
        """
        return state_dicts.state_dict(self)

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Replace the rows with those of a state dict.

        Args:
            state_dict: what `state_dict` returned, on this storage or on a stock one.

        Raises:
            CorruptStoreError, ValueError, StorageFullError: as for `loads`.

        Examples:
            >>> with SafeMemmapStorage(10) as storage, SafeMemmapStorage(20) as larger:
            ...     storage.set(0, torch.tensor(1))
            ...     larger.load_state_dict(storage.state_dict())
            ...     larger[0]
            tensor(1)
        """
        restore.load_storage(self, lambda: state_dicts.load_state_dict(self, state_dict))

    def __getstate__(self) -> dict[str, Any]:
        """A child that is being started shares the store. Anything else gets a copy."""
        attributes = super().__getstate__().items()
        state = {name: value for name, value in attributes if name not in _THIS_PROCESS_ONLY}
        state["_classes"] = pickle_classes(self._classes)
        if multiprocessing.context.get_spawning_popen() is not None:
            if not self.initialized and not self.shared_init:
                raise RuntimeError(
                    "A storage cannot be shared between processes if it has not been initialized "
                    "yet. Write to it first, or pass shared_init=True to let a worker write first."
                )
            state["_store"] = self._store
            if isinstance(self._last_cursor, torch.Tensor):
                # A tensor goes by a descriptor, which a write could close before the child starts.
                state["_last_cursor"] = self._last_cursor_index
        elif self.initialized:
            state["_files"] = self._store.save_to_memory()
            state["_revision"] = self._store.revision
            state["_options"] = self._options.for_copy().arguments()
        else:
            state["_options"] = self._options.arguments()
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        store, contents, revision = (state.pop(n, None) for n in ("_store", "_files", "_revision"))
        if isinstance(state["_options"], dict):
            state["_options"] = parse_options(**state["_options"])
        self.__dict__.update(state, _classes=unpickle_classes(state.get("_classes", {})))
        self._use_store(store or Store.create(self._options))
        if contents is not None:
            self._store.load(Snapshot.from_memory(contents))
            self._store.set_revision(revision)


_set_eagerly = torch.compiler.disable(SafeMemmapStorage.set)
