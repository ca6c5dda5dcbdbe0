"""`save` and `resume`, which act on a whole replay buffer."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from torchrl.data import RoundRobinWriter

from rbstorage.adapter.checkpointer import CURRENT_SAVE, BufferSave, note_checkpoint
from rbstorage.adapter.compat import buffers
from rbstorage.adapter.compat.restore import continue_after_resume
from rbstorage.adapter.storage import SafeMemmapStorage
from rbstorage.adapter.tree import check_containers
from rbstorage.format.manifest import Column
from rbstorage.system import atomic_dir, paths

_BUFFER_METADATA = "buffer_metadata.json"
_WRITTEN_BY_DUMPS = frozenset(
    {"storage", "sampler", "writer", "rng_state", "transform.t", "prefetch", "prefetch.pkl"}
    | {_BUFFER_METADATA}
)
_END_FLAGS = ("truncated", "done")


def _storages(rb: Any, function: str) -> list[SafeMemmapStorage]:
    storage = getattr(rb, "storage", None) if buffers.is_local_buffer(rb) else None
    members = buffers.member_storages(storage)
    ours = [member for member in members if isinstance(member, SafeMemmapStorage)]
    if not ours:
        given = type(rb if storage is None else storage).__name__
        raise TypeError(
            f"rbstorage.{function} takes a replay buffer of this process whose storage is a "
            f"SafeMemmapStorage, not a {given}."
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
        StorageFullError: if the disk has no room for the checkpoint.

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
    storages = _storages(rb, "save")
    final = paths.resolved(paths.expanded(path))
    _check_target(final, storages)
    with atomic_dir.replacing(final, _WRITTEN_BY_DUMPS) as staging:
        current = BufferSave(staging, final, buffers.sampler_and_writer_bytes(rb))
        token = CURRENT_SAVE.set(current)
        try:
            with buffers.paused_for_saving(rb):
                rb.dumps(staging)
        finally:
            CURRENT_SAVE.reset(token)
    for store, checkpoint in current.saved:
        note_checkpoint(store, checkpoint)


def _check_target(path: Path, storages: list[SafeMemmapStorage]) -> None:
    holds_store = any(storage._store.is_inside(path) for storage in storages)
    if paths.is_mount_point(path) or holds_store or paths.working_directory().is_relative_to(path):
        raise ValueError(
            f"A checkpoint replaces its whole directory, and {path} is a mount point or holds the "
            f"working directory or scratch_dir. Save to {path / 'checkpoint'} instead."
        )
    if not paths.is_present(path):
        return
    if not paths.is_directory(path):
        raise NotADirectoryError(f"{path} is a file, but a checkpoint is a directory.")
    names = set(paths.names_in(path))
    if _BUFFER_METADATA not in names and (taken := sorted(names & _WRITTEN_BY_DUMPS)):
        raise FileExistsError(
            f"{path} is no checkpoint, yet has the entries {taken}, which one would replace. "
            "Remove them, or save to another path."
        )


def resume(rb: Any) -> int:
    """Reopen the rows that an earlier run left in `scratch_dir`, whether it closed or was killed.

    Call it before the first write, and before any collector is given the buffer. Writing goes on
    after the last row written. The sampler starts afresh, so priorities are not restored.

    Args:
        rb: a replay buffer with a round-robin writer, on a `SafeMemmapStorage` that has the
            earlier run's `scratch_dir`, `max_size`, `ndim` and `backend`.

    Returns:
        The number of rows, which is 0 if no run left any.

    Raises:
        TypeError: if `rb` is no such buffer, or is an ensemble.
        ValueError: if the storage has no `scratch_dir`, or differs from the earlier run's.
        RuntimeError: if the storage has been written to already.
        CorruptStoreError: if the files are damaged or may be incomplete. They are left unchanged.

    Examples:
        >>> from tempfile import TemporaryDirectory
        >>> import torch
        >>> from torchrl.data import ReplayBuffer
        >>> import rbstorage
        >>> with TemporaryDirectory() as directory:
        ...     for run in range(2):
        ...         with rbstorage.SafeMemmapStorage(100, scratch_dir=directory) as storage:
        ...             rb = ReplayBuffer(storage=storage)
        ...             print(rbstorage.resume(rb))
        ...             _ = rb.extend(torch.arange(5))
        0
        5
    """
    storage = _storages(rb, "resume")[0]
    if storage is not rb.storage:
        raise TypeError("Resume each buffer of an ensemble by itself.")
    if storage._options.scratch_dir is None:
        raise ValueError("rbstorage.resume needs a storage that was given a scratch_dir.")
    if not isinstance(rb.writer, RoundRobinWriter):
        raise TypeError(
            f"The state of a {type(rb.writer).__name__} is not in the store, so it cannot be "
            "resumed. Use rbstorage.save and rb.loads."
        )
    with buffers.locked(rb):
        resumed = storage._store.resume(check_containers, _end_flags)
        if resumed.rows:
            continue_after_resume(rb, storage, renumbered=resumed.renumbered)
    return resumed.rows


def _end_flags(columns: Sequence[Column]) -> list[Column]:
    """The columns by which torchrl's samplers tell that a trajectory ends at a row."""
    flags = [
        column
        for column in columns
        if column.kind is None and "".join(column.field.key[-1:]) in _END_FLAGS
    ]
    return [column for column in flags if column.field.key[0] == "next"] or flags
