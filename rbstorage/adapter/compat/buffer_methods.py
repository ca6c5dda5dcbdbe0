"""Wrappers around `ReplayBuffer.dumps`, `loads` and `load_state_dict`, for what has no hook.

The first two make their path absolute, and use it, before the storage is called, so only a wrapper
can expand `~`. And only a wrapper learns that a load has failed after the storage's part.

They wrap the class, since a storage is never told of an ensemble, or of a buffer that got it by
`set_storage`. A buffer with no storage of ours behaves as it does without them.
"""

import functools
from collections.abc import Callable
from typing import Any

from torchrl.data import ReplayBuffer

from rbstorage.adapter.compat.buffers import member_storages
from rbstorage.adapter.compat.restore import forget_corrections
from rbstorage.adapter.compat.storage_attrs import StoreBacked
from rbstorage.system import paths

Method = Callable[..., Any]


def install() -> None:
    ReplayBuffer.dumps = _expanding(ReplayBuffer.dumps)
    ReplayBuffer.loads = _expanding(_tidying(ReplayBuffer.loads))
    ReplayBuffer.load_state_dict = _tidying(ReplayBuffer.load_state_dict)


def _is_ours(storage: Any) -> bool:
    return any(isinstance(member, StoreBacked) for member in member_storages(storage))


def _expanding(method: Method) -> Method:
    @functools.wraps(method)
    def wrapper(self: Any, path: Any, *args: Any, **kwargs: Any) -> Any:
        if (paths.as_text(path) or "").startswith("~") and _is_ours(self.storage):
            path = paths.expanded(path)
        return method(self, path, *args, **kwargs)

    return wrapper


def _tidying(method: Method) -> Method:
    @functools.wraps(method)
    def wrapper(self: Any, *args: Any, **kwargs: Any) -> Any:
        try:
            return method(self, *args, **kwargs)
        finally:
            forget_corrections(self)

    return wrapper
