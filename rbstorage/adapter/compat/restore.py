"""Replacing a storage's rows while its buffer's writer and sampler stay in step with them.

`rb.loads` and `rb.load_state_dict` restore the storage first, and then the sampler and the writer
exactly as they were saved. A storage of another capacity renumbers its rows, so their saved state
would point at the wrong ones. torchrl has no hook after a load, so their own load methods are
wrapped, for one call, with the correction. If the load fails first, `buffer_methods` unwraps them.
"""

import json
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torchrl.data import (
    PrioritizedSampler,
    PrioritizedSliceSampler,
    RoundRobinWriter,
    TensorDictMaxValueWriter,
)

from rbstorage.adapter.compat import renumber, writers
from rbstorage.adapter.compat.buffers import (
    buffers_of,
    is_consuming,
    member_buffers,
)
from rbstorage.adapter.compat.caller import LoadMethod, calling_buffer
from rbstorage.adapter.compat.catch_up import index_column, show_every_row
from rbstorage.adapter.compat.priorities import read_priorities
from rbstorage.adapter.compat.storage_attrs import StoreBacked
from rbstorage.errors import damage_error, warn
from rbstorage.system import paths

# Told whether rows must keep their numbers; returns what `Store.load` does.
Load = Callable[[bool], np.ndarray | None]
_RESTORE_PREFETCHED = "_restore_prefetch_queue_locked"
_PRIORITY_FILES = (
    "sampler/sampler_metadata.json",
    "sampler/sumtree.memmap",
    "sampler/mintree.memmap",
)


def replace_rows(
    storage: StoreBacked, load: Load, method: LoadMethod, *, check_files: bool = True
) -> None:
    """Run `load`, for a buffer that is in `method` or for a direct call on the storage."""
    call = calling_buffer(storage, method)
    caller = None if call is None else call.buffer
    buffers = buffers_of(storage) if caller is None else [caller]
    for buffer in buffers:
        forget_corrections(buffer)
    if check_files and call is not None and call.path is not None:
        _check_other_parts(caller, call.path)
    keep_order = any(map(_needs_row_numbers, buffers))
    try:
        order = load(keep_order)
    except BaseException:
        for buffer in () if storage.initialized else buffers:
            writers.move_cursor(buffer._writer, 0)
        raise
    storage._last_cursor = storage._last_cursor_index
    if caller is not None:
        # torchrl 0.13 does not save this, and later versions go on to restore their own.
        writers.restore_write_count(caller._writer, storage)
        _correct_sampler(caller, storage, method, order)
    if order is None:
        return
    _renumber_index(storage)
    cursor = storage._len_along_dim0 % storage._max_size_along_dim0()
    for buffer in buffers:
        writers.move_cursor(buffer._writer, cursor)
    if caller is None:
        return
    moved = renumber.Renumbering(order, storage._width)

    def load_writer(load: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        load(*args, **kwargs)
        writers.move_cursor(caller._writer, cursor)
        moved.apply_to_writer(caller._writer)

    def load_prefetched(load: Callable[..., None], state: Any, **kwargs: Any) -> None:
        load(moved.prefetched(state), **kwargs)

    _Correction(caller._writer, method, load_writer)
    if hasattr(caller, _RESTORE_PREFETCHED) and caller._prefetch:
        _Correction(caller, _RESTORE_PREFETCHED, load_prefetched)


def forget_corrections(rb: Any) -> None:
    """Remove those that a failed load did not reach, which would spoil a later call or pickle."""
    for buffer in (rb, *member_buffers(rb)):
        for part in (buffer, getattr(buffer, "_writer", None), getattr(buffer, "_sampler", None)):
            for each in list(getattr(part, "__dict__", {}).values()):
                if type(each) is _Correction:
                    each.remove()


class _Correction:
    """Stands in for one call of a method of `part`. `wrapper` gets the method and its arguments."""

    def __init__(self, part: Any, method: str, wrapper: Callable[..., None]) -> None:
        self._part, self._method, self._wrapper = part, method, wrapper
        self._shadowed = vars(part).get(method)
        setattr(part, method, self)

    def __call__(self, *args: Any, **kwargs: Any) -> None:
        self.remove()
        self._wrapper(getattr(self._part, self._method), *args, **kwargs)

    def remove(self) -> None:
        if self._shadowed is None:
            delattr(self._part, self._method)
        else:
            setattr(self._part, self._method, self._shadowed)


def _check_other_parts(rb: Any, path: Path) -> None:
    """torchrl would miss these files only after the rows were replaced."""
    names = ["buffer_metadata.json"]
    if type(rb._writer).loads in (RoundRobinWriter.loads, TensorDictMaxValueWriter.loads):
        names.append("writer/metadata.json")
    if type(rb._sampler) in (PrioritizedSampler, PrioritizedSliceSampler):
        # With none of them, it was saved with another sampler.
        names += _PRIORITY_FILES if any(paths.exists(path / n) for n in _PRIORITY_FILES) else ()
    for name in names:
        if not paths.file_bytes(path / name):
            raise damage_error(
                f"{path / name} is missing or empty.",
                "Nothing was changed. Use another checkpoint, or load the rows alone with "
                f"rb.storage.loads({str(path / 'storage')!r}).",
            )
    is_ranking = type(rb._writer) is TensorDictMaxValueWriter
    if is_ranking and "rank_key" not in paths.read_text(path / "writer" / "metadata.json"):
        raise ValueError(
            f"{path} was saved with another writer, so it has no ranks for a "
            "TensorDictMaxValueWriter. Nothing was changed. Read it with rbstorage.open, and "
            "extend this buffer with its rows."
        )


def _needs_row_numbers(buffer: Any) -> bool:
    """Whether the saved writer or sampler refers to rows in a way that cannot be renumbered."""
    return not isinstance(buffer._writer, RoundRobinWriter) or is_consuming(buffer)


def _correct_sampler(rb: Any, storage: StoreBacked, method: str, order: np.ndarray | None) -> None:
    sampler = rb._sampler

    def load_sampler(load: Callable[..., None], source: Any, **kwargs: Any) -> None:
        try:
            if isinstance(sampler, PrioritizedSampler):
                folder = Path(source) if method == "loads" else None
                _carry_priorities(sampler, lambda: load(source, **kwargs), folder, order)
                return
            load(source, **kwargs)
        except (FileNotFoundError, KeyError):
            # That is all that torchrl's own samplers say of another's state.
            is_torchrls = getattr(type(sampler), method).__module__.startswith("torchrl.")
            if not is_torchrls or _saved_names(source) & sampler.state_dict().keys():
                raise
            sampler._empty()
            show_every_row(rb, storage)
            warn(
                f"The checkpoint has no state for a {type(sampler).__name__}, since it was saved "
                "with another sampler. The rows are loaded, and the sampler starts afresh."
            )
        else:
            if order is not None:
                renumber.Renumbering(order, storage._width).apply_to_sampler(sampler)

    _Correction(sampler, method, load_sampler)


def _saved_names(source: Any) -> set[str]:
    """Those in a sampler's state, which is a state dict or a folder."""
    if isinstance(source, Mapping):
        return set(source)
    files = (Path(source) / name for name in ("meta.json", "sampler_metadata.json"))
    return {
        name for file in files if paths.exists(file) for name in json.loads(paths.read_text(file))
    }


def _carry_priorities(
    sampler: Any, load: Callable[[], None], folder: Path | None, order: np.ndarray | None
) -> None:
    """torchrl loads priorities only into a sampler of the same capacity that is still unused."""
    if order is None or len(order) > sampler._max_capacity:
        sampler._max_priority = None
        load()
    else:
        read_priorities(sampler, load, folder, order, np.arange(len(order))).restore(sampler)


def _renumber_index(storage: StoreBacked) -> None:
    if index_column(storage._store.schema.columns) is not None:
        index = storage[:].get("index")
        index.copy_(torch.arange(len(index)).view(-1, *[1] * (index.ndim - 1)).expand_as(index))
        storage._store.renew_checksums()
