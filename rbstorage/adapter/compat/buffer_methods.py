"""Wrappers around methods of torchrl's buffers and writers, for what has no hook.

- A write that raises is undone, whether it raises before, in or after the storage's `set`.
- A part that reads episodes is shown the cuts of earlier restarts, whenever it is added.
- A call that arrives inside another is refused.
- A load is all or nothing, and a save is of one moment. Both expand `~`, and keep checksums of
  torchrl's own files.
- `set_`, `set_at_` and `update_` are each one edit, however many keys they change.

They wrap the classes, since a storage is never told of an ensemble, or of a buffer that got it by
`set_storage`. A buffer with no storage of ours behaves as it does without them.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torchrl
from torch.compiler import is_compiling
from torchrl import data

from rbstorage.adapter.compat import buffers, locks, restore, writes
from rbstorage.adapter.compat.locks import CALLS
from rbstorage.adapter.compat.storage_attrs import StoreBacked, StoreReading
from rbstorage.errors import SchemaError
from rbstorage.format.paths import SNAPSHOT_DIR
from rbstorage.snapshot import (
    Contents,
    begin_buffer_files,
    check_buffer_files,
    contents_of,
    no_checkpoint_error,
    record_buffer_files,
)
from rbstorage.system import atomic_dir, paths

Method = Callable[..., Any]

_BUFFERS = (
    data.ReplayBuffer,
    data.PrioritizedReplayBuffer,
    data.TensorDictReplayBuffer,
    data.TensorDictPrioritizedReplayBuffer,
)
_WRITERS = (data.RoundRobinWriter, data.TensorDictRoundRobinWriter, data.TensorDictMaxValueWriter)
_BUFFER_ATTRIBUTES = ("_replay_lock", "_write_lock", "_futures_lock", "_sampler", "_transform")
_WRITER_ATTRIBUTES = ("_cursor", "_write_count")
_IS_WRAPPER = "_wraps_for_rbstorage"


def install() -> None:
    for kinds, names, wrap in (
        (_WRITERS, ("add", "extend", "write_at"), writes.wrap_writer_method),
        ((*_BUFFERS, data.ReplayBufferEnsemble), ("add", "extend"), writes.wrap_buffer_method),
        (_BUFFERS[:1], ("empty",), _finishing),
        (_BUFFERS, ("update_priority", "empty"), _refusing_nested),
        (
            _BUFFERS[:1],
            ("sample", "update_if_present", "state_dict"),
            _refusing_nested,
        ),
        (_BUFFERS[:1], ("set_", "set_at_", "update_", "__setitem__"), _editing),
        (_BUFFERS[:1], ("__init__", "share", "set_storage", "set_sampler"), _noticing_parts),
        (_BUFFERS[:1], ("append_transform", "insert_transform"), _noticing_parts),
        (_BUFFERS[:1], ("dumps",), _dumping),
        (_BUFFERS[:1], ("loads", "load_state_dict"), _loading),
    ):
        for kind in kinds:
            for name in (name for name in names if name in vars(kind)):
                wrapper = functools.wraps(vars(kind)[name])(wrap(vars(kind)[name], name))
                setattr(wrapper, _IS_WRAPPER, True)
                setattr(kind, name, wrapper)


def check_torchrl(storage: StoreBacked) -> None:
    """Raise unless a failed write could be undone, in each buffer on the storage."""
    for rb in buffers.buffers_of(storage):
        writer = rb._writer
        missing = [f"{type(rb).__name__}.{n}" for n in _BUFFER_ATTRIBUTES if not hasattr(rb, n)]
        if isinstance(writer, _WRITERS):
            name = type(writer).__name__
            missing += [f"{name}.{n}" for n in _WRITER_ATTRIBUTES if not hasattr(writer, n)]
            for method in ("add", "extend"):
                own = (vars(k).get(method) for k in type(writer).__mro__ if _is_torchrls(k))
                if not hasattr(next(filter(None, own), None), _IS_WRAPPER):
                    missing.append(f"the usual {name}.{method}")
        if missing:
            raise RuntimeError(
                f"torchrl {torchrl.__version__} lacks {', '.join(missing)}, so rbstorage could not "
                "undo a failed write. Nothing was written. Install torchrl 0.13 to 0.15, and patch "
                "its writers only before rbstorage is imported."
            )


def _is_torchrls(kind: type) -> bool:
    return kind.__module__.startswith("torchrl.")


def _our_storages(rb: Any) -> list[StoreBacked]:
    return [each for each in buffers.member_storages(rb.storage) if isinstance(each, StoreBacked)]


def _refusing_nested(method: Method, name: str) -> Method:
    def wrapper(self: Any, *args: Any, **kwargs: Any) -> Any:
        storage, depth = self.storage, CALLS.depth
        if not getattr(storage, "_is_store_backed", False) or is_compiling():
            return method(self, *args, **kwargs)
        if depth or storage._store.is_in_call:
            locks.refuse_nested_call(self, storage)
        try:
            CALLS.depth = depth + 1
            return method(self, *args, **kwargs)
        finally:
            CALLS.depth = depth

    return wrapper


@contextlib.contextmanager
def saving(rb: Any) -> Iterator[None]:
    """Hold the buffer still, in a state that torchrl can save."""
    if CALLS.paused is not rb:
        for storage in _our_storages(rb):
            locks.refuse_nested_call(rb, storage)
    with locks.paused(rb), contextlib.ExitStack() as held:
        for sampler in (each._sampler for each in (rb, *buffers.member_buffers(rb))):
            if getattr(sampler, "_max_priority", (0,))[0] is None:
                # torchrl cannot save "no priority yet", which acts as a highest priority of 1.
                sampler._max_priority = (1.0, 0)
                held.callback(setattr, sampler, "_max_priority", None)
        yield


def _dumping(method: Method, name: str) -> Method:
    def wrapper(self: Any, path: Any, *args: Any, **kwargs: Any) -> Any:
        if not _our_storages(self):
            return method(self, path, *args, **kwargs)
        with saving(self):
            begin_buffer_files(path := paths.expanded(path))
            result = method(self, path, *args, **kwargs)
        record_buffer_files(path)
        return result

    return wrapper


def _loading(method: Method, name: Any) -> Method:
    def wrapper(self: Any, *args: Any, **kwargs: Any) -> Any:
        if not (storages := _our_storages(self)) or len(args) + len(kwargs) != 1:
            return method(self, *args, **kwargs)
        for storage in storages:
            locks.refuse_nested_call(self, storage)
        (source,) = (*args, *kwargs.values())
        if name == "loads":
            atomic_dir.put_back(source := paths.expanded(source))
            if (
                not paths.is_present(source / "storage")
                and contents_of(source) is not Contents.BUFFER
            ):
                raise no_checkpoint_error(source)
            check_buffer_files(source)
            # Of any other kind of directory, the storage's checkpointer has more to say.
            if contents_of(source / "storage" / SNAPSHOT_DIR) is Contents.SNAPSHOT or (
                contents_of(source) is Contents.STOCK_BUFFER
            ):
                buffers.check_saved_parts(self, source)
        return restore.load_buffer(self, name, source, lambda: method(self, source))

    return wrapper


def _editing(method: Method, name: str) -> Method:
    def wrapper(self: Any, *args: Any, **kwargs: Any) -> Any:
        storage = self.storage
        # An index that is no key and no tuple goes to the storage's own `set`.
        is_set = name == "__setitem__" and not (
            isinstance(args[0], str) or (isinstance(args[0], tuple) and len(args[0]) > 1)
        )
        if not isinstance(storage, StoreReading) or is_set:
            return method(self, *args, **kwargs)
        if isinstance(storage, StoreBacked):
            locks.refuse_nested_call(self, storage)
        try:
            with self._replay_lock:
                return storage._edit(lambda: method(self, *args, **kwargs))
        except ValueError as error:
            # tensordict words a refusal as its own failure, with the whole tensordict in it.
            if isinstance(error.__cause__, SchemaError):
                raise error.__cause__ from None
            raise

    return wrapper


def _finishing(method: Method, name: str) -> Method:
    def wrapper(self: Any, *args: Any, **kwargs: Any) -> Any:
        try:
            return method(self, *args, **kwargs)
        except BaseException:
            if _our_storages(self):
                method(self, *args, **kwargs)  # Or the writer could be emptied, and not the rows.
            raise

    return wrapper


def _noticing_parts(method: Method, name: str) -> Method:
    def wrapper(self: Any, *args: Any, **kwargs: Any) -> Any:
        result = method(self, *args, **kwargs)
        if isinstance(storage := vars(self).get("_storage"), StoreBacked):
            locks.watch_write_lock(self)
            storage._show_restarts(self)
        return result

    return wrapper
