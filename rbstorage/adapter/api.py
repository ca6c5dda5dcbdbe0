"""`save`, `resume` and `open`, which act on a whole replay buffer."""

import abc
import os
from pathlib import Path
from typing import Any

from torchrl.data import ReplayBuffer, TensorDictReplayBuffer

from rbstorage.adapter.checkpointer import CURRENT_SAVE, BufferSave, note_checkpoint
from rbstorage.adapter.compat import buffer_methods, buffers, samplers, writers
from rbstorage.adapter.read_only import ReadOnlyStorage, ReadOnlyWriter
from rbstorage.adapter.restart import Restart, is_checkpoint
from rbstorage.adapter.storage import SafeMemmapStorage
from rbstorage.adapter.tree.containers import TENSORDICT
from rbstorage.format.paths import BUFFER_DIGESTS_FILE, BUFFER_METADATA, TORCHRL_ENTRIES
from rbstorage.system import atomic_dir, paths

_WRITTEN_BY_DUMPS = TORCHRL_ENTRIES | {BUFFER_DIGESTS_FILE}


class SavesItself(abc.ABC):
    """A buffer whose rows are in other processes. `save` and `resume` leave the work to it."""

    @abc.abstractmethod
    def save(self, path: paths.StrPath) -> None: ...

    @abc.abstractmethod
    def resume(
        self, checkpoint: paths.StrPath | None = None, *, truncate: bool | None = None
    ) -> int: ...


def _storages(rb: Any, function: str) -> list[SafeMemmapStorage]:
    storage = getattr(rb, "storage", None) if buffers.is_local_buffer(rb) else None
    members = buffers.member_storages(storage)
    ours = [member for member in members if isinstance(member, SafeMemmapStorage)]
    if not ours:
        given = f"a {type(rb).__name__}"
        if storage is not None:
            given = f"one on a {type(storage).__name__}"
        raise TypeError(
            f"rbstorage.{function} takes a replay buffer of this process whose storage is a "
            f"SafeMemmapStorage, not {given}."
        )
    return ours


def save(rb: Any, path: paths.StrPath) -> None:
    """Save the storage, sampler and writer as one checkpoint, which `rb.loads(path)` reads.

    Workers may be writing meanwhile. The checkpoint is written aside and swapped in, so a kill or
    a full disk leaves the one that was there before. Other files in `path` are kept.

    Args:
        rb: a replay buffer of this process on a `SafeMemmapStorage`, or an ensemble with one.
        path: the checkpoint's directory, which is made if it is missing.

    Raises:
        TypeError: if `rb` is no such buffer.
        ValueError: if `path` is a mount point, or holds the working directory or `scratch_dir`.
        NotADirectoryError: if `path` is a file.
        FileExistsError: if `path` is no checkpoint, but has entries that one would replace.
        StorageFullError: if the disk has no room for the checkpoint beside the one it replaces.
        RuntimeError: if a worker has died while it held torchrl's lock on the buffer.

    Examples:
        >>> from tempfile import TemporaryDirectory
        >>> import torch
        >>> from torchrl.data import ReplayBuffer
        >>> import rbstorage
        >>> rb = ReplayBuffer(storage=rbstorage.SafeMemmapStorage(100))
        >>> restored = ReplayBuffer(storage=rbstorage.SafeMemmapStorage(100))
        >>> _ = rb.extend(torch.arange(5))
        >>> with TemporaryDirectory() as directory:
        ...     rbstorage.save(rb, f"{directory}/checkpoint")
        ...     restored.loads(f"{directory}/checkpoint")
        >>> len(restored)
        5
    """
    if isinstance(rb, SavesItself):
        return rb.save(path)
    storages = _storages(rb, "save")
    final = paths.resolved(paths.expanded(path))
    _check_target(final, storages)
    with atomic_dir.replacing(final, _WRITTEN_BY_DUMPS) as staging:
        current = BufferSave(staging, final, buffers.sampler_and_writer_bytes(rb))
        token = CURRENT_SAVE.set(current)
        try:
            with buffer_methods.saving(rb):
                rb.dumps(staging)
        finally:
            CURRENT_SAVE.reset(token)
    for store, checkpoint in current.saved:
        note_checkpoint(store, checkpoint)


def _check_target(path: Path, storages: list[SafeMemmapStorage]) -> None:
    holds_store = any(storage._store.is_inside(path) for storage in storages)
    if os.path.ismount(path) or holds_store or Path.cwd().is_relative_to(path):
        raise ValueError(
            f"A checkpoint replaces its whole directory, and {path} is a mount point or holds the "
            f"working directory or scratch_dir. Save to {path / 'checkpoint'} instead."
        )
    if not paths.is_present(path):
        return
    if not os.path.isdir(path):
        raise NotADirectoryError(f"{path} is a file, but a checkpoint is a directory.")
    names = set(os.listdir(path))
    if BUFFER_METADATA not in names and (taken := sorted(names & _WRITTEN_BY_DUMPS)):
        raise FileExistsError(
            f"{path} is no checkpoint, yet has the entries {taken}, which one would replace. "
            "Remove them, or save to another path."
        )


def resume(
    rb: Any, checkpoint: paths.StrPath | None = None, *, truncate: bool | None = None
) -> int:
    """Get back the rows of an earlier run, however it ended, and on any machine.

    Call it at every start, before the first write, and before any collector is given the buffer.
    It reopens the rows in `scratch_dir`. If the run did not close its storage, each row is checked,
    and those that are in doubt are dropped with a warning. The buffer gets the checkpoint's whole
    state, and then the later rows as if they were written now. So does any other buffer on the
    storage, for which every row is a later one.

    Args:
        rb: a replay buffer on a `SafeMemmapStorage` that has the earlier run's `scratch_dir`,
            `max_size`, `ndim` and `backend`.
        checkpoint: the path that the run gives to `save`, which need not exist yet. If it has more
            of the latest rows than `scratch_dir`, they replace those. A line on stderr says which.
        truncate: whether to end each environment's last episode, so that no sample of several
            steps joins it to the next run's first. None does so if a buffer on the storage draws
            such samples. Pass False if the environments go on from where they were.

    Returns:
        The number of rows, which is 0 if there are none to get back.

    Raises:
        TypeError: if `rb` is no such buffer, or is an ensemble.
        ValueError: if there is neither a `scratch_dir` nor a checkpoint, if the storage differs
            from the earlier run's, or if it would start empty beside rows that it cannot take.
        RuntimeError: if the storage has been written to already, if the earlier run is still
            alive, or if `scratch_dir` is a checkpoint.
        CorruptStoreError: if files are damaged, and there is nothing to fall back on. They are
            left unchanged.

    Examples:
        >>> from tempfile import TemporaryDirectory
        >>> import torch
        >>> from torchrl.data import ReplayBuffer
        >>> import rbstorage
        >>> with TemporaryDirectory() as directory:
        ...     for run in range(2):
        ...         with rbstorage.SafeMemmapStorage(100, scratch_dir=f"{directory}/rb") as storage:
        ...             rb = ReplayBuffer(storage=storage)
        ...             print(rbstorage.resume(rb, f"{directory}/checkpoint"))
        ...             _ = rb.extend(torch.arange(5))
        ...             rbstorage.save(rb, f"{directory}/checkpoint")
        0
        5
    """
    if isinstance(rb, SavesItself):
        return rb.resume(checkpoint, truncate=truncate)
    storage = _storages(rb, "resume")[0]
    _check_resumable(rb, storage, has_checkpoint=checkpoint is not None)
    if truncate not in (None, True, False):
        raise ValueError(f"truncate must be True, False or None, not {truncate!r}.")
    if checkpoint is not None and not paths.as_text(checkpoint):
        raise ValueError(f"checkpoint must be a path or None, not {checkpoint!r}.")
    restart = Restart(rb, storage, truncate)
    try:
        if checkpoint is None:
            restart.from_store()
        else:
            path = paths.resolved(paths.expanded(checkpoint))
            is_saved = is_checkpoint(path)
            if not is_saved:
                _check_target(path, [storage])  # Now, and not at the first save.
            restart.from_store_or(path, is_saved)
    finally:
        storage._store.let_others_in()
    return len(storage)


def _check_resumable(rb: Any, storage: SafeMemmapStorage, *, has_checkpoint: bool) -> None:
    if storage is not rb.storage:
        raise TypeError("Resume each buffer of an ensemble by itself.")
    if has_checkpoint:
        return
    if storage._options.scratch_dir is None:
        raise ValueError(
            "rbstorage.resume needs a storage that was given a scratch_dir, or a checkpoint."
        )
    if not writers.has_state_in_rows(rb.writer):
        raise TypeError(
            f"The state of a {type(rb.writer).__name__} is not in the store, so it cannot be "
            "resumed. Use rbstorage.save, and give rbstorage.resume the checkpoint."
        )


def open(path: paths.StrPath, **buffer_options: Any) -> ReplayBuffer:
    """Read a checkpoint, or the store of a run that has ended, as a read-only replay buffer.

    It copies nothing and writes nothing, and any number of processes can do so at once. The rows
    stay as they are even if `path` is saved to or resumed later. Each value is checked
    against its checksum the first time that a process reads it.

    Args:
        path: what was given to `save` or `dumps`, or as `scratch_dir`.
        **buffer_options: for torchrl's buffer, such as `batch_size`, `sampler` and `transform`.

    Returns:
        A `TensorDictReplayBuffer`, or a `ReplayBuffer` if the rows are tensors or pytrees.

    Raises:
        FileNotFoundError: if `path` holds no checkpoint and no store.
        ValueError: if it holds several stores, or another format, or was never written to.
        RuntimeError: if it is the `scratch_dir` of a run that is still alive.
        CorruptStoreError: if a file is missing or cut short, or the metadata is altered. A
            read raises it if a value is.

    Examples:
        >>> from tempfile import TemporaryDirectory
        >>> import torch
        >>> from torchrl.data import ReplayBuffer
        >>> import rbstorage
        >>> rb = ReplayBuffer(storage=rbstorage.SafeMemmapStorage(100))
        >>> _ = rb.extend(torch.arange(5))
        >>> with TemporaryDirectory() as directory:
        ...     rbstorage.save(rb, f"{directory}/checkpoint")
        ...     data = rbstorage.open(f"{directory}/checkpoint", batch_size=2)
        >>> len(data), data.sample().shape
        (5, torch.Size([2]))
    """
    if not paths.as_text(path):
        raise ValueError(f"path must be a path, not {path!r}.")
    if taken := sorted(buffer_options.keys() & {"storage", "writer"}):
        raise TypeError(f"rbstorage.open makes the {taken[0]} itself. Leave that argument out.")
    storage = ReadOnlyStorage(paths.expanded(path))
    tags = storage._store.schema.columns[0].field.containers
    is_tensordict = bool(tags) and tags[0].startswith(TENSORDICT)
    try:
        if callable(sampler := buffer_options.get("sampler")):
            buffer_options["sampler"] = sampler = sampler()
        samplers.check_capacity(sampler, len(storage))  # A new buffer fills its sampler at once.
        rb = (TensorDictReplayBuffer if is_tensordict else ReplayBuffer)(
            storage=storage, writer=ReadOnlyWriter(), **buffer_options
        )
        writers.restore_write_count(rb.writer, storage)
        storage._show_rows_to(rb)
    except BaseException:
        storage.close()
        raise
    return rb
