"""Which rows lie under a strided view of a virtual dense array, and where it falls in them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np
import torch


class RowSource(Protocol):
    """The rows of one key, addressed by flat row number."""

    key: str
    """As users would type it, quotes included."""
    dtype: torch.dtype
    row_shape: tuple[int, ...]

    def read(self, rows: np.ndarray) -> torch.Tensor:
        """Return a new contiguous `(len(rows), *row_shape)` tensor, or raise `MemoryError`."""

    def write(self, rows: np.ndarray, values: torch.Tensor) -> None:
        """Replace whole rows. Among duplicates the last wins."""


@dataclass
class Window:
    """Some rows in memory, and a tensor that views them."""

    source: RowSource
    rows: np.ndarray
    values: torch.Tensor
    view: torch.Tensor

    def write_back(self) -> None:
        if len(self.rows):
            self.source.write(self.rows, self.values)


def row_bytes(source: RowSource) -> int:
    return math.prod(source.row_shape) * source.dtype.itemsize


def reach(shape: Sequence[int], strides: Sequence[int]) -> int:
    """The distance from a view's first element to its last."""
    return sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))


def row_steps(source: RowSource, layout: torch.Tensor) -> dict[int, int]:
    """Map each dim that steps over whole rows to its stride in rows, largest first.

    Empty when elements repeat or the other dims cross a row's end: a range of rows covers those.
    """
    if not layout.numel() or _overlaps(layout):
        return {}
    row_numel = row_bytes(source) // layout.itemsize
    steps, last = {}, layout.storage_offset() % row_numel
    for dim, (size, stride) in enumerate(zip(layout.shape, layout.stride(), strict=True)):
        if stride and stride % row_numel == 0:
            steps[dim] = stride // row_numel
        else:
            last += (size - 1) * stride
    return dict(sorted(steps.items(), key=lambda item: -item[1])) if last < row_numel else {}


def open_window(
    source: RowSource,
    layout: torch.Tensor,
    picks: dict[int, np.ndarray] | None = None,
    overwrite: bool = False,
) -> Window:
    """Load the rows under `layout`, a meta tensor, each of them once.

    `picks` replaces row dims by chosen offsets, in rows, and so changes their sizes.
    `overwrite` promises that all of the view will be set, so whole rows need not be read.
    """
    picks = picks or {}
    shape, strides = list(layout.shape), list(layout.stride())
    for dim, offsets in picks.items():
        shape[dim] = len(offsets)
    if 0 in shape:
        values = torch.empty((0, *source.row_shape), dtype=source.dtype)
        return Window(source, np.empty(0, np.int64), values, torch.empty(shape, dtype=layout.dtype))

    row_numel = row_bytes(source) // layout.itemsize
    first_row, offset = divmod(layout.storage_offset(), row_numel)
    steps = row_steps(source, layout)
    if steps:
        rows = np.array([first_row], np.int64)
        for dim in reversed(steps):
            strides[dim] = len(rows) * row_numel
            offsets = picks[dim] if dim in picks else np.arange(shape[dim]) * steps[dim]
            rows = np.add.outer(offsets, rows).ravel()
    else:
        row_count = (offset + reach(shape, strides)) // row_numel + 1
        rows = np.arange(first_row, first_row + row_count, dtype=np.int64)

    unexpanded_numel = math.prod(n for n, stride in zip(shape, strides, strict=True) if stride)
    if overwrite and unexpanded_numel == len(rows) * row_numel and not _overlaps(layout):
        values = torch.empty((len(rows), *source.row_shape), dtype=source.dtype)
    else:
        values = source.read(rows)
    flat = values.view(-1).view(torch.uint8).view(layout.dtype)
    view = flat.as_strided(shape, strides, flat.storage_offset() + offset)
    return Window(source, rows, values, view)


def _overlaps(layout: torch.Tensor) -> bool:
    """Whether elements may repeat, as after `unfold`. Expanded dims do not count."""
    last = 0
    for stride, size in sorted(zip(layout.stride(), layout.shape, strict=True)):
        if stride and size > 1:
            if stride <= last:
                return True
            last += (size - 1) * stride
    return False
