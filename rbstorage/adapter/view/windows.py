"""Which rows lie under a strided view of a virtual dense array, and where it falls in them."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

import numpy as np
import torch

T = TypeVar("T")


class Loan(NamedTuple):
    """A source's own memory, with a place for every row. It must only be read."""

    values: torch.Tensor
    # Whether no row has changed since the loan. If one has, what was read may be torn.
    is_unchanged: Callable[[], bool]


class RowSource:
    """The rows of one key, addressed by flat row number. Subclasses supply `read` and `write`."""

    key: str
    """As users would type it, quotes included."""
    dtype: torch.dtype
    row_shape: tuple[int, ...]
    owner: object = None
    """Sources that have the same can be changed in one `edit`."""
    is_cheap_to_read = False
    """Whether its values need no decoding."""
    nbytes = 0
    """The size of its pickle, if it comes from `copy`."""

    def read(self, rows: np.ndarray) -> torch.Tensor:
        """Return a new contiguous `(len(rows), *row_shape)` tensor, or raise `MemoryError`."""
        raise NotImplementedError

    def write(self, rows: np.ndarray, values: torch.Tensor) -> None:
        """Replace whole rows. Among duplicates the last wins."""
        raise NotImplementedError

    def edit(self, action: Callable[[], T]) -> T:
        """Run `action`, which reads rows and writes them back, with nobody writing in between."""
        return action()

    def cast(self, values: torch.Tensor) -> torch.Tensor:
        """Return values of another dtype in this one, or raise if they do not belong here."""
        return values.to(self.dtype)

    def borrow(self, rows: slice) -> Loan | None:
        """Lend the memory of the values, if they have any. Only `rows` may be read from it."""
        return None

    def copy(self, rows: np.ndarray) -> "RowSource | None":
        """Return a source of a copy of `rows`, if that can be made without reading them."""
        return None

    def own_memory(self) -> torch.Tensor | None:
        """Return all the values, if an edit to that tensor is an edit to the source."""
        return None


class WindowPlan(NamedTuple):
    """Where a view lies in `rows`, once those are laid end to end."""

    rows: np.ndarray
    shape: list[int]
    strides: list[int]
    offset: int

    def view_of(self, values: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
        return strided(values, dtype, self.shape, self.strides, self.offset)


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
    """Map each dim that steps over whole rows to its stride in rows.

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
    return steps if last < row_numel else {}


def strided(
    values: torch.Tensor,
    dtype: torch.dtype,
    shape: Sequence[int],
    strides: Sequence[int],
    offset: int,
) -> torch.Tensor:
    """A view into contiguous `values`, whose bytes are taken as `dtype`."""
    if values.dtype is not dtype:
        values = values.view(-1).view(torch.uint8).view(dtype)
    return values.as_strided(shape, strides, values.storage_offset() + offset)


def row_span(source: RowSource, layout: torch.Tensor) -> slice:
    """The rows from that of the first element of `layout`, which has some, to that of its last."""
    row_numel, first = row_bytes(source) // layout.itemsize, layout.storage_offset()
    return slice(
        first // row_numel, (first + reach(layout.shape, layout.stride())) // row_numel + 1
    )


def plan_window(
    source: RowSource, layout: torch.Tensor, picks: dict[int, np.ndarray] | None = None
) -> WindowPlan:
    """Find the rows under `layout`, a meta tensor.

    `picks` replaces row dims by chosen offsets, in rows, and so changes their sizes.
    """
    picks = picks or {}
    shape, strides = list(layout.shape), list(layout.stride())
    for dim, offsets in picks.items():
        shape[dim] = len(offsets)
    if 0 in shape:
        return WindowPlan(np.empty(0, np.int64), shape, strides, 0)
    row_numel, span = row_bytes(source) // layout.itemsize, row_span(source, layout)
    steps = row_steps(source, layout)
    rows = np.arange(span.start, span.start + 1 if steps else span.stop)
    for dim in reversed(steps):
        strides[dim] = len(rows) * row_numel
        offsets = picks[dim] if dim in picks else np.arange(shape[dim]) * steps[dim]
        rows = np.add.outer(offsets, rows).ravel()
    return WindowPlan(rows, shape, strides, layout.storage_offset() % row_numel)


def covers_whole_rows(source: RowSource, layout: torch.Tensor, plan: WindowPlan) -> bool:
    sizes = (size for size, stride in zip(plan.shape, plan.strides, strict=True) if stride)
    is_as_large = math.prod(sizes) * layout.itemsize == len(plan.rows) * row_bytes(source)
    return is_as_large and not _overlaps(layout)


def open_window(
    source: RowSource,
    layout: torch.Tensor,
    picks: dict[int, np.ndarray] | None = None,
    overwrite: bool = False,
) -> Window:
    """Load the rows that `plan_window` finds.

    `overwrite` promises that all of the view will be set, so whole rows need not be read.
    """
    plan = plan_window(source, layout, picks)
    if not len(plan.rows):
        values = torch.empty((0, *source.row_shape), dtype=source.dtype)
        return Window(source, plan.rows, values, torch.empty(plan.shape, dtype=layout.dtype))
    if overwrite and covers_whole_rows(source, layout, plan):
        values = torch.empty((len(plan.rows), *source.row_shape), dtype=source.dtype)
    else:
        values = source.read(plan.rows)
    return Window(source, plan.rows, values, plan.view_of(values, layout.dtype))


def _overlaps(layout: torch.Tensor) -> bool:
    """Whether elements may repeat, as after `unfold`. Expanded dims do not count."""
    last = 0
    for stride, size in sorted(zip(layout.stride(), layout.shape, strict=True)):
        if stride and size > 1:
            if stride <= last:
                return True
            last += (size - 1) * stride
    return False
