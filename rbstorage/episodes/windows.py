"""A torch `Dataset` with a window of steps around each step of some episodes."""

from collections.abc import Mapping
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from torch.utils.data import Dataset, get_worker_info

from rbstorage.adapter.tree import to_tensor
from rbstorage.adapter.tree.json_values import decode_value
from rbstorage.boundaries import EpisodeRows
from rbstorage.episodes.batches import Samples, Texts
from rbstorage.episodes.sending import SHARED_FILES
from rbstorage.episodes.steps import StepReader, positions
from rbstorage.format.manifest import Column
from rbstorage.format.schema import JSON, MAX_ROWS, Key, show_key
from rbstorage.pool import Recycler

_MASKS = "is_pad"


class _Episodes(Protocol):
    """`Episodes`, whose pickle leaves out the rows."""

    _reader: StepReader
    _rows: EpisodeRows


class _Request(NamedTuple):
    """Keys that have the same offsets. They are read together, since they may share frames."""

    # With no axis for a single offset.
    offsets: np.ndarray
    columns: list[Column]


class Windows(Dataset):
    """What `Episodes.windows` returns."""

    def __init__(self, episodes: _Episodes, offsets: Mapping[Any, Any]) -> None:
        if not isinstance(offsets, Mapping) or not offsets:
            raise ValueError(
                'windows takes a dict of keys and their offsets, such as {"pixels": [-1, 0], '
                f'"action": range(16)}}, not {offsets!r:.80}.'
            )
        requests: dict[str, _Request] = {}
        self._keys: list[Key] = []
        for name, given in offsets.items():
            columns, steps = episodes._reader.columns_under(name), _parse_offsets(name, given)
            for key in (column.field.key for column in columns):
                if key in self._keys or key[0] == _MASKS:
                    fault = "is named twice" if key in self._keys else "has the name of the masks"
                    raise ValueError(f"{show_key(key)} {fault}, so it has no place in a window.")
                self._keys.append(key)
            requests.setdefault(str(steps.tolist()), _Request(steps, [])).columns.extend(columns)
        self._episodes, self._requests = episodes, list(requests.values())

    def __len__(self) -> int:
        return len(self._episodes._rows.rows)

    def __repr__(self) -> str:
        return f"Windows({len(self):,} of {', '.join(map(show_key, self._keys))})"

    def __getitem__(self, index: Any) -> dict[str, Any]:
        """Return the window of one step, or for several indices their batch, in one read."""
        return self._read(index)

    def __getitems__(self, indices: Any) -> Samples:
        """Return a window for each index, from one read. A `DataLoader` calls this."""
        recycler = None if get_worker_info() is None else SHARED_FILES
        return Samples.of(self._read(list(indices), recycler), len(indices))

    def _read(self, index: Any, recycler: Recycler | None = None) -> dict[str, Any]:
        store, (rows, edges) = self._episodes._reader.store, self._episodes._rows
        steps = positions(index, len(rows), "windows")
        following = edges.searchsorted(steps, side="right")
        firsts, lasts = edges[following - 1], edges[following] - 1
        values, masks = {}, {}
        for offsets, columns in self._requests:
            widened = (..., *[None] * offsets.ndim)
            wanted = np.add.outer(steps, offsets)
            inside = np.clip(wanted, firsts[widened], lasts[widened])
            arrays = store.read(
                rows[inside.reshape(-1)],
                columns,
                threads=torch.get_num_threads(),
                recycler=recycler,
            )
            for column, array in zip(columns, arrays, strict=True):
                field = column.field
                array = array.reshape(inside.shape + field.shape)
                if field.dtype == JSON:
                    values[field.key] = _parsed(array, offsets.ndim)
                else:
                    values[field.key] = to_tensor(array, field.dtype)
                masks[field.key] = torch.from_numpy(np.asarray(inside != wanted))
        return self._nested(values) | {_MASKS: self._nested(masks)}

    def _nested(self, values: Mapping[Key, Any]) -> dict[str, Any]:
        root: dict[str, Any] = {}
        for key in self._keys:
            node = root
            for name in key[:-1]:
                node = node.setdefault(name, {})
            node[key[-1]] = values[key]
        return root


def _parse_offsets(name: Any, given: Any) -> np.ndarray:
    offsets = np.asarray(given)
    is_whole = offsets.dtype.kind in "iu" and offsets.ndim <= 1 and offsets.size
    if not is_whole or offsets.min() < -MAX_ROWS or offsets.max() > MAX_ROWS:
        raise ValueError(
            f"The offsets of {name!r} count steps, so they must be one or more whole numbers, such "
            f"as 0, [-1, 0] or range(16), not {given!r:.80}."
        )
    return offsets.astype(np.int64)


def _parsed(texts: np.ndarray, window_ndim: int) -> Any:
    """Return the values of JSON texts, in a list for each axis."""
    if texts.ndim > window_ndim:
        return [_parsed(texts[place, ...], window_ndim) for place in range(len(texts))]
    return Texts(map(decode_value, texts)) if window_ndim else decode_value(texts.item())
