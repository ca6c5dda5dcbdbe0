"""`save` and `resume`, for every kind of buffer. Only one of torchrl's makes them import torch."""

from typing import Any

from rbstorage.checkpoints import SavesItself
from rbstorage.system import paths


def save(rb: Any, path: paths.StrPath) -> None:
    """Save a buffer's rows and state as one checkpoint, which `resume` or `rb.loads` reads.

    Workers may be writing meanwhile. The checkpoint is written aside and swapped in, so a kill or
    a full disk leaves the one that was there before. Other files in `path` are kept.

    Args:
        rb: a replay buffer of this process on a `SafeMemmapStorage`, an ensemble with one, an
            `ArrayBuffer`, or a buffer of `rbstorage.sb3`.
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
    from rbstorage.adapter import save_buffer

    return save_buffer(rb, path)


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
        rb: a buffer as `save` takes it, with the earlier run's `scratch_dir`, `max_size`,
            `backend`, and `ndim` or `n_envs`.
        checkpoint: the path that the run gives to `save`, which need not exist yet. If it has more
            of the latest rows than `scratch_dir`, they replace those. A line on stderr says which.
        truncate: whether to end each environment's last episode, so that no sample of several
            steps joins it to the next run's first. None does, but changes a torchrl buffer's rows
            only if it draws such samples. Pass False if the environments go on where they were.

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
    from rbstorage.adapter import resume_buffer

    return resume_buffer(rb, checkpoint, truncate)
