"""Saving, resuming and opening a whole replay buffer of torchrl's."""

from typing import Any

from torchrl.data import ReplayBuffer, TensorDictReplayBuffer

from rbstorage.adapter.checkpointer import CURRENT_SAVE, BufferSave
from rbstorage.adapter.compat import buffer_methods, buffers, samplers, writers
from rbstorage.adapter.read_only import ReadOnlyStorage, ReadOnlyWriter
from rbstorage.adapter.restart import TorchRLRestart
from rbstorage.adapter.storage import SafeMemmapStorage
from rbstorage.adapter.tree.containers import TENSORDICT
from rbstorage.checkpoints import CHECKPOINT_ENTRIES, check_target, note_checkpoint
from rbstorage.system import atomic_dir, paths


def _storages(rb: Any, function: str) -> list[SafeMemmapStorage]:
    storage = getattr(rb, "storage", None) if buffers.is_local_buffer(rb) else None
    members = buffers.member_storages(storage)
    ours = [member for member in members if isinstance(member, SafeMemmapStorage)]
    if not ours:
        given = f"a {type(rb).__name__}"
        if isinstance(rb, SafeMemmapStorage):
            given = "the storage itself"
        elif storage is not None:
            given = f"one on a {type(storage).__name__}"
        raise TypeError(
            f"rbstorage.{function} takes an ArrayBuffer, a buffer of rbstorage.sb3, or a replay "
            f"buffer of this process whose storage is a SafeMemmapStorage, not {given}."
        )
    return ours


def save_buffer(rb: Any, path: paths.StrPath) -> None:
    storages = _storages(rb, "save")
    final = paths.resolved(paths.expanded(path))
    check_target(final, [storage._store for storage in storages])
    with atomic_dir.replacing(final, CHECKPOINT_ENTRIES) as staging:
        current = BufferSave(staging, final, buffers.sampler_and_writer_bytes(rb))
        token = CURRENT_SAVE.set(current)
        try:
            with buffer_methods.saving(rb):
                rb.dumps(staging)
        finally:
            CURRENT_SAVE.reset(token)
    for store, checkpoint in current.saved:
        note_checkpoint(store, checkpoint)


def resume_buffer(rb: Any, checkpoint: paths.StrPath | None, truncate: bool | None) -> int:
    storage = _storages(rb, "resume")[0]
    if storage is not rb.storage:
        raise TypeError("Resume each buffer of an ensemble by itself.")
    TorchRLRestart(rb, storage, truncate).run(checkpoint)
    return len(storage)


def open(path: paths.StrPath, *, keys: Any = None, **buffer_options: Any) -> ReplayBuffer:
    """Read a checkpoint, or the store of a run, as a read-only replay buffer.

    It writes nothing to `path`, and any number of processes can do so at once. The rows stay as
    they are even if `path` is saved to or resumed later. Each value is checked against its checksum
    the first time that a process reads it. Only a run that is alive is copied, to a temporary file:
    the buffer has its rows as they were at one moment, and the run does not wait.

    Args:
        path: what was given to `save` or `dumps`, or as `scratch_dir`.
        keys: the only keys to give and decode, such as `["pixels", ("next", "reward")]`. A key
            such as `"next"` stands for all those under it. The ids and end flags that a `sampler`
            or `transform` reads are added.
        **buffer_options: for torchrl's buffer, such as `batch_size`, `sampler` and `transform`.

    Returns:
        A `TensorDictReplayBuffer`, or a `ReplayBuffer` if the rows are tensors or pytrees.

    Raises:
        FileNotFoundError: if `path` holds no checkpoint and no store.
        ValueError: if it holds several stores, or another format, or was never written to, or
            lacks one of `keys`.
        RuntimeError: if it is the `scratch_dir` of a run that is alive and keeps a key in RAM.
        MemoryError: if there is no room for the copy of a run that is alive.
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
    storage = ReadOnlyStorage(paths.expanded(path), keys)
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
