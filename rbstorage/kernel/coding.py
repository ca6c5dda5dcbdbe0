"""Encoding planes with the delta codec, and gathering planes into a batch."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from rbstorage.kernel import selection

# The bytes of a shard, and a 64-bit *place* for each slot: the offset in its low half, and above
# that the size and, in the top two bits, the encoding. Without places, raw planes end to end.
Source = tuple[Any, Any]


class DamageError(Exception):
    """The stored bytes of the source `number` are not what the encoder wrote."""

    def __init__(self, number: int) -> None:
        super().__init__("a frame cannot be decoded")
        self.number = number


def encode(
    shard: Source, shape: tuple[int, int], planes: Sequence[Any], bases: Sequence[int], room: int
) -> tuple[memoryview, list[int]]:
    """Encode planes that are to follow those of `shard`, for as long as they fit in `room` bytes.

    `shape` is the bytes of a plane and of one of its rows. `bases` suggests an earlier slot for
    each plane to be a patch on. Returns the bytes, and the upper half of each one's place.
    """
    out, sizes = np.empty(min(len(planes) * shape[0], room), np.uint8), np.empty(len(planes), "u4")
    joined, suggested = b"".join(planes), np.array(bases, np.int64)
    count = selection.functions.encode(shard, *shape, joined, suggested, out, sizes)
    if count < 0:
        raise DamageError(0)
    return out.data, sizes[:count].tolist()


def gather(
    sources: tuple[Source, ...],
    shape: tuple[int, int],
    planes: tuple[np.ndarray, np.ndarray],
    order: np.ndarray,
    outs: Sequence[np.ndarray],
    plane_ndim: int,
) -> None:
    """Fill the planes of `outs`, which are their last `plane_ndim` axes and may be strided.

    `planes` has the source and the slot of each, counting through all of `outs`. Only those in
    `order` are filled. It is quickest sorted by source and slot: each is then decoded once.
    """
    damaged = selection.functions.gather(sources, *shape, *planes, order, tuple(outs), plane_ndim)
    if damaged >= 0:
        raise DamageError(damaged)
