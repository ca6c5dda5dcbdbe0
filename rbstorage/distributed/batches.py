"""Tensordicts as trees of numpy arrays, and joining the parts of a batch.

Ray pickles a tensor, which copies it several times. An array it puts in shared memory as it is, and
the receiver reads it there.
"""

import warnings
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from tensordict import TensorDict

from rbstorage.adapter.compat import tensordicts
from rbstorage.adapter.tree import copy_to_array, to_array, to_tensor
from rbstorage.adapter.tree.tensors import dtype_name
from rbstorage.errors import SchemaError
from rbstorage.format.schema import Key, show_key
from rbstorage.pool import Recycler


class _Array(NamedTuple):
    values: np.ndarray
    dtype: str


class _Tree(NamedTuple):
    batch_size: tuple[int, ...]
    names: list[Any] | None
    entries: dict[str, Any]


def pack(data: Any, key: Key = (), *, copies: bool = False) -> Any:
    """Whatever is no tensor and no plain tensordict, such as text, is left for Ray to pickle.

    A user's tensors need `copies`, since another thread may move them before Ray has read them.
    """
    if isinstance(data, torch.Tensor):
        dtype = dtype_name(key, data)
        # Ray pickles an array that is not contiguous.
        array = copy_to_array(data) if copies else np.asarray(to_array(data), order="C")
        return _Array(array, dtype)
    if type(data) is not TensorDict:
        return data.to("cpu") if hasattr(data, "to") else data
    items = tensordicts.entries(data).items()
    entries = {name: pack(each, (*key, name), copies=copies) for name, each in items}
    return _Tree(tuple(data.shape), data.names if tensordicts.has_names(data) else None, entries)


def unpack(packed: Any) -> Any:
    """For one thread at a time. The tensors may be in Ray's memory, and must not be written to."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The given NumPy array is not writable")
        return _unpack(packed)


def _unpack(packed: Any) -> Any:
    if isinstance(packed, _Array):
        return to_tensor(*packed)
    if not isinstance(packed, _Tree):
        return packed
    entries = {name: _unpack(each) for name, each in packed.entries.items()}
    return _tensordict(entries, packed.batch_size, packed.names)


def _tensordict(entries: dict[str, Any], shape: tuple[int, ...], names: Any) -> TensorDict:
    data = tensordicts.from_entries(entries, torch.Size(shape))
    if names:
        data.names = names
    return data


def length_of(packed: _Tree) -> int:
    return packed.batch_size[0]


class Joiner:
    """Makes one new tensordict of the packed parts that shards have sent."""

    def __init__(self, owners: np.ndarray, recycler: Recycler) -> None:
        """`owners` has the shard of each place in the batch."""
        self._length, self._recycler = len(owners), recycler
        self._places = {int(each): np.flatnonzero(owners == each) for each in np.unique(owners)}

    def join(self, parts: Mapping[int, Any], key: Key = ()) -> Any:
        (number, first), *others = parts.items()
        for other, part in others:
            if _describe(part) != _describe(first):
                raise SchemaError(
                    f"{show_key(key)} is {_describe(first)} in shard {number}, but "
                    f"{_describe(part)} in shard {other}. Write the same keys to every shard."
                )
        if isinstance(first, _Array):
            return to_tensor(self._join_arrays(parts, first.values), first.dtype)
        if not isinstance(first, _Tree):
            return self._join_others(parts, key)
        entries = {}
        for name in dict.fromkeys(name for part in parts.values() for name in part.entries):
            inner = {n: part.entries[name] for n, part in parts.items() if name in part.entries}
            entries[name] = self.join(inner, (*key, name))
        return _tensordict(entries, (self._length, *first.batch_size[1:]), first.names)

    def _join_arrays(self, parts: Mapping[int, _Array], first: np.ndarray) -> np.ndarray:
        shape = (self._length, *first.shape[1:])
        joined = np.ndarray(shape, first.dtype, self._recycler.empty(first[:1].nbytes * shape[0]))
        for number, places in self._places.items():
            # As in one buffer, a key that came late reads as zero where it was never written.
            joined[places] = parts[number].values if number in parts else 0
        return joined

    def _join_others(self, parts: Mapping[int, Any], key: Key) -> Any:
        if lacking := self._places.keys() - parts.keys():
            raise SchemaError(
                f"Shard {min(parts)} has {show_key(key)}, but shard {min(lacking)} does not. Write "
                "the same keys to every shard."
            )
        order = np.concatenate([self._places[number] for number in parts]).argsort()
        rows = [row for part in parts.values() for row in part.unbind(0)]
        return torch.stack([rows[at] for at in order])


def _describe(packed: Any) -> str:
    if isinstance(packed, _Array):
        return f"{packed.dtype} of shape {packed.values.shape[1:]}"
    return "a tensordict" if isinstance(packed, _Tree) else "no tensor"
