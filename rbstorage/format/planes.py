"""How the values of a key are cut into planes, and the kinds of planes that there are."""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from rbstorage.format.schema import dense_bytes

# The planes of a colour frame.
COLOURS = 3


@dataclass(frozen=True)
class PlaneKind:
    """Planes of one dtype and shape. A shard holds one kind, in up to `slots` planes."""

    dtype: str
    shape: tuple[int, ...]
    slots: int
    # In a zarr store, the planes in a chunk and whether chunks are compressed; else 0 and False.
    chunk_planes: int = 0
    chunk_zstd: bool = False

    @cached_property
    def plane_bytes(self) -> int:
        """0 for JSON."""
        return dense_bytes(self.dtype, self.shape)

    @cached_property
    def byte_shape(self) -> tuple[int, int, int]:
        """The bytes of a plane, of one of its rows, and of one value."""
        row_bytes = dense_bytes(self.dtype, self.shape[-1:])
        return self.plane_bytes, row_bytes, dense_bytes(self.dtype, ())

    @property
    def chunk_codec(self) -> str:
        return "zstd" if self.chunk_zstd else "none"

    @property
    def unit_planes(self) -> int:
        """The planes that a finished shard encodes together."""
        return self.chunk_planes or 1

    @property
    def has_fixed_slots(self) -> bool:
        """A zarr array gives all its shards one size, which it keeps for life."""
        return self.chunk_planes > 0


@dataclass(frozen=True)
class Layout:
    """`row.reshape(view).transpose(order)` ends in the `plane_ndim` axes of a plane."""

    view: tuple[int, ...]
    order: tuple[int, ...]
    plane_ndim: int

    @cached_property
    def arranged(self) -> tuple[int, ...]:
        return tuple(self.view[axis] for axis in self.order)

    @cached_property
    def plane_shape(self) -> tuple[int, ...]:
        return self.arranged[-self.plane_ndim :]

    @cached_property
    def planes(self) -> int:
        return math.prod(self.arranged[: -self.plane_ndim])

    @cached_property
    def in_order(self) -> bool:
        """Whether a row is its planes end to end."""
        moved = [axis for axis in self.order if self.view[axis] > 1]
        return moved == sorted(moved)

    def arrange(self, values: np.ndarray, row_ndim: int) -> np.ndarray:
        """A view of rows, of `row_ndim` axes each, whose last axes are those of a plane."""
        if self.in_order and values.flags.c_contiguous:
            return values.reshape(-1, *self.plane_shape)
        lead = values.shape[: values.ndim - row_ndim]
        axes = (*range(len(lead)), *(len(lead) + axis for axis in self.order))
        return values.reshape(*lead, *self.view).transpose(axes)
