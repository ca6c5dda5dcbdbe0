"""From torch's indices and batch shapes to the store's row numbers.

The store numbers rows in C order over the storage's `ndim` axes, of which time is the first.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from tensordict import is_tensor_collection

from rbstorage.store import flat_rows

Shape = tuple[int, ...]


def lead_shape(data: Any, ndim: int) -> Shape:
    """The first `ndim` axes of data, which may have fewer."""
    if isinstance(data, torch.Tensor | np.ndarray) or is_tensor_collection(data):
        return tuple(data.shape[:ndim])
    if isinstance(data, Mapping | list | tuple):
        parts = data.values() if isinstance(data, Mapping) else data
        return max((lead_shape(part, ndim) for part in parts), key=len, default=())
    return ()


def _integers(index: Any) -> np.ndarray | None:
    if isinstance(index, torch.Tensor):
        # torch takes uint8 for a mask.
        if index.dtype not in (torch.int64, torch.int32):
            return None
        return index.numpy() if index.is_cpu else index.cpu().numpy()
    if type(index) is list and index and all(type(each) is int for each in index):
        return np.array(index)
    if isinstance(index, bool) or not isinstance(index, int | np.integer | np.ndarray):
        return None
    array = np.asarray(index)
    return array if array.dtype.kind == "i" else None


def as_coordinates(index: Any, ndim: int) -> list[np.ndarray] | None:
    """An array for each indexed axis, if all are indexed by integers or arrays of them."""
    parts = index if isinstance(index, tuple) else (index,)
    if not 0 < len(parts) <= ndim:
        return None
    coordinates = []
    for part in parts:
        array = _integers(part)
        if array is None:
            return None
        coordinates.append(array)
    return coordinates


def any_rows(index: Any, shape: Shape) -> np.ndarray:
    """Rows for any index of the storage's own axes, by torch's rules."""
    coordinates = as_coordinates(index, len(shape))
    if coordinates is not None:
        return flat_rows(coordinates, shape)
    parts = index if isinstance(index, tuple) else (index,)
    parts = tuple(_as_torch_index(part) for part in parts)
    total = torch.zeros((), dtype=torch.int64, device="cpu")
    for axis, size in enumerate(shape):
        # Each coordinate is a view with no memory, so only what is picked gets made.
        line = torch.arange(size, device="cpu").view(size, *[1] * (len(shape) - axis - 1))
        total = total * size + line.expand(shape)[parts]
    return total.numpy()


def _as_torch_index(part: Any) -> Any:
    if isinstance(part, range | list):
        return torch.as_tensor(list(part), device="cpu") if len(part) else torch.zeros(0).long()
    return part.cpu() if isinstance(part, torch.Tensor) else part


def is_integer(index: Any) -> bool:
    return isinstance(index, int) or getattr(index, "ndim", None) == 0
