"""Marking the seams of a shard, so that no slice crosses one.

A seam is marked by the write that makes it, in the key that the sampler reads: with another id
after it, or with an end flag before it. So the stored rows alone tell the episodes apart, in a
checkpoint too. Another writer, a write that failed and rows that a restart lost all make a seam in
the same way: the write does not follow the one that the shard's newest row came from.
"""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch

from rbstorage.adapter.compat import sharding
from rbstorage.adapter.tree import to_array, to_tensor
from rbstorage.adapter.tree.tensors import cast, dtype_name
from rbstorage.boundaries import set_end_flags, with_companions
from rbstorage.distributed.streams.ids import UniqueIds, apart_from_neighbours
from rbstorage.distributed.streams.log import LoggedWrite
from rbstorage.distributed.streams.stream import Token
from rbstorage.format.manifest import Column
from rbstorage.format.schema import Key, show_keys
from rbstorage.store import Store

_UNKNOWN_STREAM = b""


class IncomingRows:
    """The rows of a write, with each key as an array of `[time, envs, values]`."""

    def __init__(self, data: Any, ndim: int, *, is_one_step: bool) -> None:
        self._data, self._time_axis = data, ndim - 1
        self._shape = (*data.shape[: ndim - 1], 1) if is_one_step else tuple(data.shape[:ndim])
        self.steps, self.count = self._shape[-1], int(np.prod(self._shape))
        self.width = int(np.prod(self._shape[:-1]))

    def has(self, key: Key) -> bool:
        return isinstance(self._data.get(key, None), torch.Tensor)

    def get(self, key: Key, column: Column | None = None) -> np.ndarray:
        """Return the key's values. Given its column, they have the type that is stored."""
        tensor = self._data.get(key)
        if column and dtype_name(key, tensor) != column.field.dtype:
            self._data.set(key, tensor := cast(tensor, column.field, column.row_shape))
        by_time = to_array(tensor).reshape(*self._shape, -1).swapaxes(0, self._time_axis)
        return by_time.reshape(self.steps, self.width, -1)

    def set(self, key: Key, values: np.ndarray) -> None:
        """Replace the key's tensor, which may be in Ray's memory and must not be written to."""
        old, shape = self._data.get(key), list(self._shape)
        shape[0], shape[-1] = shape[-1], shape[0]
        array = values.reshape(*shape, -1).swapaxes(0, self._time_axis).reshape(old.shape)
        self._data.set(key, to_tensor(array.copy(), dtype_name(key, old)))


class SeamMarker:
    def __init__(self, rb: Any, store: Store, capacity: int) -> None:
        self._rb, self._store, self._capacity = rb, store, capacity
        # The store's count of written rows after the last write that came through here.
        self._rows_seen: int | None = None
        # The ids of that write's last time step, as they were given.
        self._last_given: np.ndarray | None = None
        self._unique_ids: UniqueIds | None = None
        self._next_write_goes_on = False

    def let_next_write_go_on(self) -> None:
        """Take the next write, whoever makes it, to continue the rows that were resumed."""
        self._next_write_goes_on = True

    @contextlib.contextmanager
    def marking(
        self, rows: IncomingRows, token: Token, gaps: Sequence[int], latest: LoggedWrite | None
    ) -> Iterator[bool]:
        """Mark the seams for the write inside. It yields `LoggedWrite.has_own_ids`.

        `gaps` are the time steps of `rows` that do not follow the one before in their stream.

        Raises:
            ValueError: if a seam cannot be marked. Nothing has been changed then.
        """
        store, keys = self._store, sharding.boundary_keys(self._rb.sampler)
        # The store refuses another number of environments, and says why.
        if keys is None or not rows.count or (store.length and rows.width != store.schema.width):
            yield True
            return
        if self._rows_seen != store.rows_written:
            self._last_given = self._unique_ids = None
            latest = latest if latest and latest.has_own_ids else None
        seams = np.zeros(rows.steps, bool)
        seams[list(gaps)] = True
        follows = self._next_write_goes_on or (latest is not None and token.follows(latest.token))
        seams[0] = store.length > 0 and (seams[0] or not follows)

        id_key = next((key for key in keys.ids if rows.has(key) or self._column(key)), None)
        if id_key is None:
            marking = self._ending_episodes(rows, keys.flags, seams)
        elif not rows.has(id_key):
            raise ValueError(
                f"The sampler tells episodes apart by {show_keys([id_key])}, which these rows "
                "lack. Nothing was written to this shard. Give every write that key."
            )
        elif keys.is_fragmented:
            owner = latest.token.stream if latest else _UNKNOWN_STREAM
            owner = token.stream if self._next_write_goes_on else owner
            marking = self._making_ids_unique(rows, id_key, token.stream, owner)
        else:
            marking = self._changing_ids(rows, id_key, seams)
        with marking as has_own_ids:
            if seams[0] and not keys.is_fragmented:
                sharding.end_stream(self._rb)
            yield has_own_ids
        self._rows_seen, self._next_write_goes_on = store.rows_written, False

    def _column(self, key: Key) -> Column | None:
        column = self._store.schema.by_key.get(key) if self._store.length else None
        return column if column and column.kind is None else None

    def _newest_rows(self, count: int) -> np.ndarray:
        """Return the numbers of the newest `count` rows, oldest first."""
        stop = (self._store.last_step + 1) * self._store.schema.width
        return np.arange(stop - count, stop) % self._store.length

    def _newest(self, key: Key, count: int, like: np.ndarray) -> np.ndarray:
        """Return `[count, values]` of a key. One that no row has had yet reads as zero."""
        if (column := self._column(key)) is None:
            return np.zeros((count, like.shape[-1]), like.dtype)
        return self._store.read(self._newest_rows(count), [column])[0].reshape(count, -1)

    @contextlib.contextmanager
    def _changing_ids(self, rows: IncomingRows, key: Key, seams: np.ndarray) -> Iterator[bool]:
        stored = given = rows.get(key, self._column(key))
        last = self._newest(key, rows.width, given) if self._store.length else given[0]
        last_given = last if self._last_given is None else self._last_given
        # The store refuses ids of another shape.
        if last.shape == given[0].shape and (seams.any() or (last != last_given).any()):
            before = np.concatenate([last_given[None], given[:-1]])
            stored = apart_from_neighbours(given, (given != before).any(-1) | seams[:, None], last)
            rows.set(key, stored)
        yield np.array_equal(stored[-1], given[-1])
        self._last_given = given[-1].copy()

    @contextlib.contextmanager
    def _making_ids_unique(
        self, rows: IncomingRows, key: Key, stream: bytes, owner: bytes
    ) -> Iterator[bool]:
        """Rows that were written before this actor started count as those of `owner`."""
        store, given = self._store, rows.get(key, self._column(key))
        if given.dtype.kind not in "iu" or given.shape[-1] != 1:
            raise ValueError(
                f"With fragmented=True, {show_keys([key])} must have one integer for each row, not "
                f"{given.shape[-1]} of {given.dtype}. Nothing was written to this shard."
            )
        ids = self._unique_ids
        if ids is None:
            held = self._newest(key, store.length, given)
            ids = UniqueIds(key, owner, held, store.rows_written)
        stored = ids.choose(stream, given, store.rows_written + rows.count - self._capacity)
        rows.set(key, stored)
        yield ids.has_only(stream)
        ids.note_written(stream, given, stored, store.rows_written, store.length)
        self._unique_ids = ids

    @contextlib.contextmanager
    def _ending_episodes(
        self, rows: IncomingRows, named: list[Key], seams: np.ndarray
    ) -> Iterator[bool]:
        """Set end flags on the rows before the seams, where their episodes have not ended."""
        store, keys = self._store, with_companions(named)
        if seams[1:].any():
            flags = {key: rows.get(key).copy() for key in keys if rows.has(key)}
            is_cut = np.append(seams[1:], False)[:, None] & np.ones(rows.width, bool)
            for key in set_end_flags(flags, named, is_cut):
                rows.set(key, flags[key])
        before: dict[Column, np.ndarray] = {}
        if seams[0]:
            last_rows = self._newest_rows(rows.width)
            columns = {key: column for key in keys if (column := self._column(key))}
            stored = dict(zip(columns, store.read(last_rows, list(columns.values())), strict=True))
            flags = {key: each.reshape(rows.width, -1).copy() for key, each in stored.items()}
            changed = set_end_flags(flags, named, np.ones(rows.width, bool))
            if before := {columns[key]: stored[key] for key in changed}:
                after = {columns[key]: flags[key].reshape(stored[key].shape) for key in changed}
                store.patch_durably(last_rows, after)
        rows_written = store.rows_written
        try:
            yield True
        finally:
            if before and store.rows_written == rows_written:
                store.patch_durably(last_rows, before)
