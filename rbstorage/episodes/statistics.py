"""The statistics of one key over some rows, which are read a piece at a time."""

import math
import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from rbstorage.adapter.tree import to_tensor
from rbstorage.format.manifest import Column
from rbstorage.format.schema import JSON, show_key
from rbstorage.geometry import find_layout
from rbstorage.store import ReadOnlyStore

_NUMBERS_IN_A_PIECE = 2**18
# Quantiles need the numbers themselves. Past this many, they are those of a random sample.
_MOST_NUMBERS_KEPT = 2**24
_NEEDS_FLOAT64 = ("float64", "int32", "int64", "uint32", "uint64")


def statistics_of(
    store: ReadOnlyStore, rows: np.ndarray, column: Column, quantiles: Sequence[float]
) -> dict[str, Any]:
    """As `Episodes.statistics`. There must be some `rows`."""
    field = column.field
    if field.dtype == JSON or "complex" in field.dtype or not field.row_bytes:
        raise ValueError(f"{show_key(field.key)} holds no real numbers, so it has no statistics.")
    if not all(0 <= each <= 1 for each in quantiles):
        raise ValueError(f"quantiles must be from 0 to 1, such as 0.99, not {quantiles!r}.")
    layout = find_layout(field, None, find_images=True)
    pixel_axes = layout.order[-2:] if layout else ()
    shape = [1 if axis in pixel_axes else size for axis, size in enumerate(field.shape)]
    # A feature is what gets statistics of its own: an element of a value, or a channel.
    features, row_numbers = math.prod(shape), math.prod(field.shape)
    order = [1 + axis for axis in range(len(shape)) if axis not in pixel_axes]
    order += [0, *(1 + axis for axis in pixel_axes)]
    dtype = torch.float64 if field.dtype in _NEEDS_FLOAT64 else torch.float32

    total = len(rows) * row_numbers // features
    sample = _Sample(features, total, dtype)
    count, mean, squares = torch.zeros(3, features, dtype=torch.float64, device="cpu")
    low, high = torch.full_like(mean, math.inf), torch.full_like(mean, -math.inf)
    step = max(_NUMBERS_IN_A_PIECE // row_numbers, 1)
    for start in range(0, len(rows), step):
        (array,) = store.read(rows[start : start + step], [column])
        piece = to_tensor(array, field.dtype).permute(order)
        piece = piece.to(torch.float64, memory_format=torch.contiguous_format).reshape(features, -1)
        piece = piece.nan_to_num_(math.nan, math.nan, math.nan)
        low = low.minimum(piece.nan_to_num(math.inf).amin(1))
        high = high.maximum(piece.nan_to_num(-math.inf).amax(1))
        sample.add(piece, start * row_numbers // features)
        # Each piece is centred on its own mean, so that a large mean costs no precision.
        size, own_mean = (~piece.isnan()).sum(1), piece.nanmean(1).nan_to_num()
        share = size / (count + size).clamp(min=1)
        squares += piece.sub_(own_mean[:, None]).square_().nansum(1)
        squares += (own_mean - mean).square() * count * share
        mean, count = mean + (own_mean - mean) * share, count + size

    def shaped(values: torch.Tensor) -> torch.Tensor:
        return values.where(count > 0, math.nan).to(dtype).reshape(shape)

    found = zip(quantiles, sample.quantiles(quantiles), strict=True)
    return {
        "mean": shaped(mean),
        "std": shaped((squares / count).sqrt()),
        "min": shaped(low),
        "max": shaped(high),
        "quantiles": {level: shaped(values) for level, values in found},
    }


class _Sample:
    """All `total` numbers of each feature, or an equal share of each piece, drawn at random."""

    def __init__(self, features: int, total: int, dtype: torch.dtype) -> None:
        self._size = min(total, max(_MOST_NUMBERS_KEPT // features, 1))
        self._total, self._generator = total, np.random.default_rng(0)
        self._kept = torch.empty(features, self._size, dtype=dtype, device="cpu")

    def add(self, piece: torch.Tensor, start: int) -> None:
        """Take its share of `piece`, which comes after `start` numbers of each feature."""
        count = piece.shape[1]
        first, stop = (each * self._size // self._total for each in (start, start + count))
        if stop - first < count:
            piece = piece[:, torch.from_numpy(self._generator.integers(count, size=stop - first))]
        self._kept[:, first:stop] = piece

    def quantiles(self, levels: Sequence[float]) -> torch.Tensor:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", RuntimeWarning)  # A feature may have no number at all.
            found = np.nanquantile(self._kept.numpy(), levels, axis=1, overwrite_input=True)
        return torch.from_numpy(found)
