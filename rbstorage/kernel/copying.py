"""Copying planes from many buffers into a batch, with no pass through a temporary."""

import ctypes
from bisect import bisect_left, bisect_right
from collections import deque
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

# PyDLL keeps the GIL: giving it up for each plane would stall a prefetch thread each time.
_memcpy = ctypes.PyDLL(None).memcpy
_memcpy.argtypes = (ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t)
_memcpy.restype = None

_MOST_CHANNELS_COPIED_APART = 16


class Sources:
    """Numbered buffers of planes that lie end to end. None stands for planes yet to be decoded."""

    def __init__(self, buffers: Sequence[np.ndarray | None], plane_bytes: int) -> None:
        self._buffers, self.plane_bytes = buffers, plane_bytes
        self._addresses = np.array([0 if each is None else each.ctypes.data for each in buffers])
        self.is_pending = self._addresses == 0


def gather(
    sources: Sources,
    numbers: np.ndarray,
    places: np.ndarray,
    outs: Sequence[np.ndarray],
    scratch: np.ndarray | None = None,
    decoded: Iterable[int] = (),
) -> None:
    """Fill the contiguous `outs`, in order, with plane `places[i]` of source `numbers[i]`.

    A pending source's planes are read from `scratch` each time that `decoded` has put them there
    and yields its number. So they are copied out while they are still in the processor's cache.
    """
    size, starts = sources.plane_bytes, sources._addresses[numbers]
    groups = numbers * (starts == 0)
    if scratch is not None:
        starts[starts == 0] = scratch.ctypes.data
    copies = _Copies(starts + places * size, groups, size, outs)
    copies.run(0)
    for number in decoded:
        copies.run(number)


class _Copies:
    """Adjacent planes make one copy.

    Within a group, copies go in the order of their source, so that the planes which "pixels" and
    "next" share are read from memory once.
    """

    def __init__(
        self, addresses: np.ndarray, groups: np.ndarray, size: int, outs: Sequence[np.ndarray]
    ) -> None:
        if sum(out.nbytes for out in outs if out.flags.c_contiguous) != len(addresses) * size:
            raise ValueError("The output does not match the planes.")
        targets = np.concatenate([np.arange(0, out.nbytes, size) + out.ctypes.data for out in outs])
        is_edge = np.ones(len(addresses) + 1, bool)
        is_edge[1:-1] = (
            (addresses[1:] - addresses[:-1] != size)
            | (targets[1:] - targets[:-1] != size)
            | (groups[1:] != groups[:-1])
        )
        edges = is_edge.nonzero()[0]
        order = np.lexsort((addresses[edges[:-1]], groups[edges[:-1]]))
        starts = edges[order]
        self._groups = groups[starts].tolist()
        self._sources, self._targets = addresses[starts].tolist(), targets[starts].tolist()
        self._sizes = ((edges[order + 1] - starts) * size).tolist()

    def run(self, group: int) -> None:
        part = slice(bisect_left(self._groups, group), bisect_right(self._groups, group))
        deque(map(_memcpy, self._targets[part], self._sources[part], self._sizes[part]), maxlen=0)


def copy_planes(planes: np.ndarray, target: np.ndarray, plane_ndim: int) -> None:
    """Copy planes that lie end to end into the last `plane_ndim` axes of a strided `target`."""
    source = planes.view(target.dtype).reshape(target.shape)
    for axis, channels in enumerate(target.shape[:-plane_ndim]):
        if target.strides[axis] == target.itemsize and 1 < channels <= _MOST_CHANNELS_COPIED_APART:
            # numpy's inner loop would run over the few channels, which is several times slower.
            for channel in range(channels):
                where: tuple[Any, ...] = (*[slice(None)] * axis, channel)
                target[where] = source[where]
            return
    target[...] = source
