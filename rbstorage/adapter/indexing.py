"""From torch's indices and batch shapes to the store's row numbers.

The store numbers rows in C order over the storage's `ndim` axes, of which time is the first.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from tensordict import is_tensor_collection

from rbstorage.store import flat_rows, in_bounds

Shape = tuple[int, ...]
_INDEX_DTYPES = (torch.int64, torch.int32)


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
        if index.dtype not in _INDEX_DTYPES:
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
    lines, parts = _narrowed([_as_torch_index(part) for part in parts], shape)
    narrow_shape = [len(line) for line in lines]
    total = torch.zeros((), dtype=torch.int64, device="cpu")
    for axis, (size, line) in enumerate(zip(shape, lines, strict=True)):
        # Each coordinate is a view with no memory, so only what is picked gets made.
        coordinate = line.view(len(line), *[1] * (len(shape) - axis - 1)).expand(narrow_shape)
        total = total * size + coordinate[parts]
    return total.numpy()


def _narrowed(parts: list[Any], shape: Shape) -> tuple[list[torch.Tensor], tuple[Any, ...]]:
    """The coordinates that an index uses on each axis, and the same index into only those.

    Listing a whole axis would cost in proportion to the capacity. What is not understood here
    keeps its whole axis, and is left for torch to accept or refuse.
    """
    counts = [_axes_taken(part) for part in parts]
    lines: dict[int, torch.Tensor] = {}
    axis = 0
    for at, part in enumerate(parts):
        if part is Ellipsis:
            axis += max(len(shape) - sum(counts), 0)
        elif counts[at] and axis < len(shape):
            if isinstance(part, slice) and (part.step is None or part.step > 0):
                picked = range(shape[axis])[part]
                lines[axis] = torch.arange(len(picked), device="cpu") * picked.step + picked.start
                parts[at] = slice(None)
            elif (array := _integers(part)) is not None:
                lines[axis] = torch.tensor(
                    in_bounds(array, shape[axis], axis), device="cpu"
                ).ravel()
                parts[at] = torch.arange(array.size, device="cpu").view(array.shape)
        axis += counts[at]
    for axis, size in enumerate(shape):
        if axis not in lines:
            lines[axis] = torch.arange(size, device="cpu")
    return [lines[axis] for axis in range(len(shape))], tuple(parts)


def _axes_taken(part: Any) -> int:
    if part is None or part is Ellipsis or isinstance(part, bool):
        return 0
    is_mask = getattr(part, "dtype", None) in (torch.bool, torch.uint8, np.bool_, np.uint8)
    return int(part.ndim) if is_mask else 1


def _as_torch_index(part: Any) -> Any:
    if isinstance(part, range | list):
        return torch.as_tensor(list(part), device="cpu") if len(part) else torch.zeros(0).long()
    return part.cpu() if isinstance(part, torch.Tensor) else part


def is_integer(index: Any) -> bool:
    return isinstance(index, int) or getattr(index, "ndim", None) == 0
