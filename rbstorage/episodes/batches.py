"""Getting a batch that was read at once through a `DataLoader`, which thinks in single samples.

The loader asks for a list of samples, and gives it to a collate function. `Samples` is that list,
but cuts the batch up only when it is used. torch's default function takes just the first sample,
whose type leads it to `_collate`. If nothing else was taken, no sample can have been changed, and
the batch is returned as it is.
"""

import functools
from collections import UserList
from collections.abc import Sequence
from typing import Any

from torch.utils import _pytree
from torch.utils.data import get_worker_info
from torch.utils.data._utils.collate import collate, default_collate_fn_map

from rbstorage.episodes.sending import WorkersBatch


class Texts(list):
    """The text of one window. Unlike lists, which torch transposes, they collate as tensors do."""


class _FirstSample(dict):
    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)


class Samples(UserList):
    """The samples of a batch, as dicts of views."""

    batch: dict[str, Any]
    _count: int
    _first: _FirstSample | None = None

    @classmethod
    def of(cls, batch: dict[str, Any], count: int) -> "Samples":
        samples = cls.__new__(cls)  # The constructor is for slices and sums, and sets `data`.
        samples.batch, samples._count = batch, count
        return samples

    @property
    def is_cut_up(self) -> bool:
        return "data" in vars(self)

    @functools.cached_property
    def data(self) -> list[Any]:  # type: ignore[override]
        first = [] if self._first is None else [self._first]
        return first + [_sample(self.batch, at) for at in range(len(first), self._count)]

    def __len__(self) -> int:
        return len(self.data) if self.is_cut_up else self._count

    def __getitem__(self, index: Any) -> Any:
        if index == 0 and self._first is None and not self.is_cut_up and self._count:
            self._first = _FirstSample(_sample(self.batch, 0))
            return self._first
        return self.data[index]

    def __reduce__(self) -> tuple[Any, ...]:
        return list, (self.data,)

    def __copy__(self) -> Any:
        return self[:]


def _sample(batch: Any, place: int) -> Any:
    if isinstance(batch, dict):
        return {name: _sample(value, place) for name, value in batch.items()}
    return batch[place]


def _collate(samples: Sequence[Any], *, collate_fn_map: Any = None) -> dict[str, Any]:
    if not isinstance(samples, Samples) or samples.is_cut_up:
        return collate(list(map(dict, samples)), collate_fn_map=collate_fn_map)
    return samples.batch if get_worker_info() is None else WorkersBatch(samples.batch)


default_collate_fn_map[_FirstSample] = _collate
default_collate_fn_map[Texts] = lambda texts, *, collate_fn_map=None: list(texts)
# torchvision's transforms and `tree_map` go by exact types, and would pass these over.
_pytree.register_pytree_node(
    Samples, lambda samples: (list(samples), None), lambda values, _: list(values)
)
for _kind in (_FirstSample, WorkersBatch):
    _pytree.register_pytree_node(
        _kind,
        lambda values: (list(values.values()), list(values)),
        lambda values, names: dict(zip(names, values, strict=True)),
    )
