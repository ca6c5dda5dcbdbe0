"""Replacing a storage's rows, while every buffer on it stays in step with them.

There is one rule, for loads and for `resume`. A buffer first gets whatever state was saved for it.
Its sampler and writer then keep what they know of each row that is still there, wherever that now
lies, and are shown every other row as if it were written now. If anything raises, the rows and all
that state are put back.
"""

import collections
import contextlib
import contextvars
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from torchrl.data import RoundRobinWriter

from rbstorage.adapter.compat import locks, samplers, writers
from rbstorage.adapter.compat.buffers import (
    buffers_of,
    episode_readers,
    index_column,
    is_consuming,
    member_buffers,
    member_storages,
    parts_of,
)
from rbstorage.adapter.compat.samplers import NEW, StepMap
from rbstorage.adapter.compat.storage_attrs import StoreBacked
from rbstorage.errors import warn
from rbstorage.format.durability.checksums import NUMBER
from rbstorage.store import Store, nested_call_error

LoadMethod = Literal["loads", "load_state_dict"]

# What a writer's count stays at through a load from torchrl 0.13, which does not save it.
_NOT_SAVED = -1


class SavedSteps(NamedTuple):
    """How a storage's rows differ from those that a buffer's state was saved with."""

    # For each time step, its place at the save, or NEW.
    earlier: np.ndarray
    # The store's count of written rows at the save. None if it has started counting anew since.
    rows_written: int | None


class ResumedRows(NamedTuple):
    """The rows that `resume` takes from a store, in the place of a checkpoint's."""

    take_up: Callable[[], None]
    # None if they are exactly the checkpoint's.
    change: SavedSteps | None


class _Load:
    """One load of some storages, by themselves or as a part of the buffer `rb`."""

    def __init__(self, storages: Sequence[StoreBacked], rb: Any = None, source: Any = None) -> None:
        """`source` is the path or the state dict that `rb` gets its own state from, if any."""
        self.storages, self.rb, self.source = storages, rb, source
        members = (rb, *member_buffers(rb)) if rb is not None else ()
        self._own = [each for each in members if any(each._storage is s for s in storages)]
        self.loading = [] if source is None else self._own
        # By the id of a storage. It has no entry if the rows are exactly the saved ones.
        self.changes: dict[int, SavedSteps] = {}
        self.without_state: list[Any] = []
        self.resumed: ResumedRows | None = None

    def buffers_on(self, storage: StoreBacked) -> list[Any]:
        own = [rb for rb in self._own if rb._storage is storage]
        return [*own, *(rb for rb in buffers_of(storage) if not any(rb is each for each in own))]

    def is_loading(self, rb: Any) -> bool:
        return any(rb is each for each in self.loading)

    def run(self, load: Callable[[], Any]) -> Any:
        buffers = [rb for storage in self.storages for rb in self.buffers_on(storage)]
        buffers += [] if self.rb is None else [self.rb]
        copies: list[_StateCopy] = []

        def action() -> Any:
            copies.append(_StateCopy(self.storages, buffers))
            before = [
                (each._store.records(), writers.generations_of(each)) for each in self.storages
            ]
            result = load()
            if self.resumed is not None:
                self.resumed.take_up()  # Last, since it cannot be undone.
            for storage, (records, generations) in zip(self.storages, before, strict=True):
                self._follow(storage, records, generations)
            _LAST_STEP.get()()
            return result

        def undo() -> None:
            for each in copies:
                each.put_back()

        token = _CURRENT.set(self)
        try:
            return Store.all_or_none([each._store for each in self.storages], action, undo)
        finally:
            _CURRENT.reset(token)

    def _follow(self, storage: StoreBacked, old_records: np.ndarray, old_generations: Any) -> None:
        """`old_records` and `old_generations` are from before the load."""
        store, width, records = storage._store, storage._width, storage._store.records()
        numbers = records[::width, NUMBER].astype(np.int64)
        places, change = np.arange(len(numbers)), self.changes.get(id(storage))
        unchanged = SavedSteps(np.where(_are_same(records, old_records, width), places, NEW), None)
        saved = change or SavedSteps(places, store.rows_written)
        storage._last_cursor = storage._last_cursor_index
        store.bump_revision()
        for rb in self.buffers_on(storage):
            for reader in episode_readers(rb):
                reader.read_truncation_too(store.schema.columns)
            storage._show_restarts(rb)
            known = saved if self.is_loading(rb) else unchanged
            _follow_writer(rb, storage, known, is_as_saved=self.is_loading(rb) and change is None)
            has_state = not any(rb._sampler is each for each in self.without_state)
            steps = StepMap(known.earlier if has_state else np.full_like(places, NEW), width)
            new = places[steps.earlier.numpy() == NEW]
            new = new[numbers[new].argsort()]
            samplers.follow(rb, storage, steps, new)
            samplers.give_stored_priorities(rb, storage, new)
            if self.is_loading(rb) and steps.moves_any:
                _renumber_prefetched(rb, steps)
        if writers.generations_of(storage) is old_generations:
            saved = unchanged
        # How often the ring has come round to each step since the state was saved.
        laps = (numbers - (saved.rows_written or 0) - 1) // storage.max_size + 1
        writers.count_rewrites(storage, np.where(saved.earlier == places, 0, laps.clip(1)))


_CURRENT: contextvars.ContextVar[_Load | None] = contextvars.ContextVar("load", default=None)
_RESUMED: contextvars.ContextVar[ResumedRows | None] = contextvars.ContextVar(
    "resumed", default=None
)
_LAST_STEP: contextvars.ContextVar[Callable[[], None]] = contextvars.ContextVar(
    "last step", default=lambda: None
)


def _are_same(records: np.ndarray, old: np.ndarray, width: int) -> np.ndarray:
    """For each time step of `records`, whether it has the same rows in `old`."""
    same = np.zeros(len(records), bool)
    count = min(len(records), len(old))
    same[:count] = (records[:count] == old[:count]).all(axis=1)
    return np.logical_and.reduce(same.reshape(-1, width), axis=1)


def _follow_writer(rb: Any, storage: StoreBacked, known: SavedSteps, *, is_as_saved: bool) -> None:
    writer = rb._writer
    if not writers.has_state_in_rows(writer):
        return
    if isinstance(getattr(writer, "_rank_key", None), list):
        writer._rank_key = tuple(writer._rank_key)  # torchrl leaves a nested key as JSON has it.
    if not is_as_saved:
        writers.continue_after_newest(writer, storage)
    if known.rows_written is None or writer._write_count == _NOT_SAVED:
        writers.restore_write_count(writer, storage)
    else:
        later_rows = max(storage._store.rows_written - known.rows_written, 0)
        writer._write_count += later_rows // storage._width


def _renumber_prefetched(rb: Any, steps: StepMap) -> None:
    """Users hand the indices of these batches to `update_priority`."""
    for _ in range(len(rb._prefetch_queue)):
        data, info = rb._prefetch_queue.popleft().result()
        index = info["index"]
        first = steps.now(index[0] if isinstance(index, tuple) else index)
        if (first != NEW).all():
            index = (first, *index[1:]) if isinstance(index, tuple) else first
            rb._prefetch_queue.append(future := Future[Any]())
            future.set_result((data, {**info, "index": index}))


class _StateCopy:
    """The attributes of some storages and buffers, and of the buffers' parts."""

    def __init__(self, storages: Sequence[StoreBacked], buffers: Sequence[Any]) -> None:
        parts: list[Any] = [*storages, *(part for rb in buffers for part in parts_of(rb))]
        self._attributes = [(part, dict(vars(part))) for part in parts]
        values = [value for _, attributes in self._attributes for value in attributes.values()]
        self._refills = [refill for value in values if (refill := _refiller(value))]
        for transform in (rb._transform for rb in buffers):
            state = {name: _cloned(value) for name, value in transform.state_dict().items()}
            self._refills += [functools.partial(transform.load_state_dict, state)] * bool(state)

    def put_back(self) -> None:
        for part, attributes in self._attributes:
            vars(part).clear()
            vars(part).update(attributes)
        for refill in self._refills:
            refill()


def _cloned(value: Any) -> Any:
    return value.clone() if hasattr(value, "clone") else value


def _refiller(value: Any) -> Callable[[], Any] | None:
    """For a value that a load may change in place, a call that gives it its present content."""
    if hasattr(value, "get_lock"):
        return functools.partial(setattr, value, "value", value.value)
    if type(value) is torch.Tensor and not value.requires_grad and value.is_contiguous():
        return functools.partial(value.data.copy_, value.clone())
    if type(value) in (dict, list, collections.deque):
        content, add = value.copy(), value.update if type(value) is dict else value.extend
        return lambda: (value.clear(), add(content))
    return None


def load_buffer(rb: Any, method: LoadMethod, source: Any, load: Callable[[], Any]) -> Any:
    """Run `load`, which is torchrl's `method` of `rb` on `source`."""
    members = {id(each): each for each in member_storages(rb._storage)}.values()
    current = _Load([each for each in members if isinstance(each, StoreBacked)], rb, source)

    def with_samplers_watched() -> Any:
        batch_size = rb._batch_size
        with contextlib.ExitStack() as watching:
            for sampler in (each._sampler for each in current.loading):
                watching.enter_context(_noting_missing_state(current, sampler, method))
            result = load()
        # A checkpoint that `convert` made has none, and `sample()` must go on working.
        rb._batch_size = rb._batch_size or batch_size
        return result

    with locks.paused(rb):
        result = current.run(with_samplers_watched)
    for sampler in current.without_state:
        warn(
            f"The checkpoint has no state for a {type(sampler).__name__}, since it was saved "
            "with another sampler. The rows are loaded, and the sampler starts afresh."
        )
    return result


@contextlib.contextmanager
def _noting_missing_state(current: _Load, sampler: Any, method: LoadMethod) -> Iterator[None]:
    original = getattr(sampler, method)

    def load_sampler(source: Any, **options: Any) -> None:
        if not samplers.load_state(sampler, lambda: original(source, **options), source):
            sampler._empty()
            current.without_state.append(sampler)

    with overriding(sampler, method, load_sampler):
        yield


@contextlib.contextmanager
def overriding(part: Any, name: str, method: Callable[..., Any]) -> Iterator[None]:
    """Replace a method of one object for a while, where torchrl has no hook."""
    shadowed = {name: vars(part)[name]} if name in vars(part) else {}
    try:
        setattr(part, name, method)
        yield
    finally:
        vars(part).pop(name, None)
        vars(part).update(shadowed)


def load_storage(storage: StoreBacked, load: Callable[[], None]) -> None:
    """Run `load`, which replaces the storage's rows, as a part of a buffer's load or by itself."""
    current = _CURRENT.get()
    if current is None or not any(storage is each for each in current.storages):
        if storage._store.is_in_call:
            raise nested_call_error()
        _Load([storage]).run(lambda: load_storage(storage, load))
        return
    current.resumed = resumed = _RESUMED.get()
    if resumed is None:
        storage._keep_views()
        load()
    elif resumed.change is not None:
        current.changes[id(storage)] = resumed.change
    for rb in current.loading:
        if rb._storage is storage and writers.has_state_in_rows(rb._writer):
            rb._writer._write_count = _NOT_SAVED


def load_rows(storage: StoreBacked, load: Callable[[bool], np.ndarray | None]) -> None:
    """Inside `load_storage`. `load` is as `Store.load`, and is told whether to `keep_order`."""
    current = _CURRENT.get()
    assert current is not None
    buffers = current.buffers_on(storage)
    order = load(
        any(not isinstance(rb._writer, RoundRobinWriter) or is_consuming(rb) for rb in buffers)
    )
    if order is None:
        return
    width = storage._width
    current.changes[id(storage)] = SavedSteps(order[::width] // width, storage._store.rows_written)
    if index_column(storage._store.schema.columns) is not None:
        index = storage[:].get("index")
        index.copy_(torch.arange(len(index)).view(-1, *[1] * (index.ndim - 1)).expand_as(index))


def writer_state(storage: StoreBacked) -> Mapping[str, Any]:
    """The writer's part of the state dict that the storage's own buffer is loading, if any."""
    current = _CURRENT.get()
    if current and isinstance(current.source, Mapping) and current.rb._storage is storage:
        return current.source.get("_writer", {})
    return {}


def load_all_but_rows(rb: Any, checkpoint: Any, rows: ResumedRows) -> None:
    """For `resume`: load a checkpoint, but with `rows` in the place of its own.

    Batches that were fetched ahead for another `prefetch` are dropped, where torchrl would raise.
    """
    read_batches = getattr(rb, "_load_prefetch_state", None)

    def read_fitting_batches(path: Any) -> Any:
        state = read_batches(path) if read_batches else None
        return state if state and state.get("capacity") == rb._prefetch_cap else None

    token = _RESUMED.set(rows)
    try:
        with overriding(rb, "_load_prefetch_state", read_fitting_batches):
            rb.loads(checkpoint)
    finally:
        _RESUMED.reset(token)


def load_and_then(rb: Any, checkpoint: Any, last_step: Callable[[], None]) -> None:
    """For `resume`: load a checkpoint. If `last_step` raises, the load is undone."""
    token = _LAST_STEP.set(last_step)
    try:
        rb.loads(checkpoint)
    finally:
        _LAST_STEP.reset(token)


def is_keeping_resumed_rows() -> bool:
    """Whether the `loads` that is under way comes from `load_all_but_rows`."""
    return _RESUMED.get() is not None


def show_rows(rb: Any, take_up_rows: Callable[[], Any]) -> None:
    """For `resume` with no saved state: after `take_up_rows`, every row is new to every buffer."""
    with locks.paused(rb):
        _Load([rb._storage], rb).run(take_up_rows)
