"""Wrappers around methods of `ReplayBuffer`, for what has no hook.

- `dumps` and `loads` make their path absolute, and use it, before the storage is called, so only a
  wrapper can expand `~`. They also write and read files that we keep checksums of.
- Only a wrapper learns that `loads` or `load_state_dict` has failed after the storage's part.
- `set_`, `set_at_` and `update_` edit rows in place, which then need new checksums.

They wrap the class, since a storage is never told of an ensemble, or of a buffer that got it by
`set_storage`. A buffer with no storage of ours behaves as it does without them.
"""

import contextlib
import functools
import inspect
from collections.abc import Callable
from typing import Any

from torchrl.data import ReplayBuffer

from rbstorage.adapter.compat.buffers import member_storages
from rbstorage.adapter.compat.restore import forget_corrections
from rbstorage.adapter.compat.storage_attrs import FinishedStoreBacked, StoreBacked
from rbstorage.adapter.indexing import any_rows
from rbstorage.snapshot import (
    Contents,
    check_buffer_files,
    contents_of,
    no_checkpoint_error,
    record_buffer_files,
)
from rbstorage.system import atomic_dir, paths

Method = Callable[..., Any]


def install() -> None:
    ReplayBuffer.dumps = _dumping(ReplayBuffer.dumps)
    ReplayBuffer.loads = _loading(_tidying(ReplayBuffer.loads))
    ReplayBuffer.load_state_dict = _tidying(ReplayBuffer.load_state_dict)
    for name in ("set_", "set_at_", "update_"):
        setattr(ReplayBuffer, name, _renewing(getattr(ReplayBuffer, name)))


def _is_ours(rb: Any) -> bool:
    return any(isinstance(member, StoreBacked) for member in member_storages(rb.storage))


def _dumping(method: Method) -> Method:
    @functools.wraps(method)
    def wrapper(self: Any, path: Any, *args: Any, **kwargs: Any) -> Any:
        if not _is_ours(self):
            return method(self, path, *args, **kwargs)
        result = method(self, path := paths.expanded(path), *args, **kwargs)
        record_buffer_files(path)
        return result

    return wrapper


def _loading(method: Method) -> Method:
    @functools.wraps(method)
    def wrapper(self: Any, path: Any, *args: Any, **kwargs: Any) -> Any:
        if not _is_ours(self):
            return method(self, path, *args, **kwargs)
        atomic_dir.put_back(path := paths.expanded(path))
        if not paths.is_present(path / "storage") and contents_of(path) is not Contents.BUFFER:
            raise no_checkpoint_error(path)
        check_buffer_files(path)
        batch_size, result = self._batch_size, method(self, path, *args, **kwargs)
        # A checkpoint that `convert` made has none, and `sample()` must go on working.
        self._batch_size = self._batch_size or batch_size
        return result

    return wrapper


def _tidying(method: Method) -> Method:
    @functools.wraps(method)
    def wrapper(self: Any, *args: Any, **kwargs: Any) -> Any:
        try:
            return method(self, *args, **kwargs)
        finally:
            forget_corrections(self)

    return wrapper


def _renewing(method: Method) -> Method:
    signature = inspect.signature(method)

    @functools.wraps(method)
    def wrapper(self: Any, *args: Any, **kwargs: Any) -> Any:
        if isinstance(storage := self.storage, FinishedStoreBacked):
            storage._store.refuse_change()  # tensordict would word the refusal as its own failure.
        result = method(self, *args, **kwargs)
        if isinstance(storage, StoreBacked):
            index, rows = signature.bind(self, *args, **kwargs).arguments.get("index"), None
            # An index may reach into the rows' own axes. Then every row is renewed.
            with contextlib.suppress(IndexError):
                rows = None if index is None else any_rows(index, storage._written_shape).ravel()
            storage._store.renew_checksums(rows)
        return result

    return wrapper
