"""Finding the distinct planes of a batch, by their digests."""

import functools
import math
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import xxhash


def digests_of(planes: Iterable[Any]) -> list[bytes]:
    return list(map(xxhash.xxh3_128_digest, planes))


def digest_pairs(digests: Iterable[bytes]) -> np.ndarray:
    """Each digest as two 64-bit words."""
    return np.frombuffer(b"".join(digests), "<u8").reshape(-1, 2)


@functools.cache
def _zero_digest(plane_bytes: int) -> bytes:
    return digests_of([bytes(plane_bytes)])[0]


class Distinct:
    """`planes` maps the digest of each distinct plane, but the all-zero one, to its bytes."""

    def __init__(self, planes: list[Any], plane_bytes: int) -> None:
        self._zero, self._each = _zero_digest(plane_bytes), digests_of(planes)
        self.planes = dict(zip(self._each, planes, strict=True))
        self.planes.pop(self._zero, None)

    def spread(self, numbers: dict[bytes, int]) -> np.ndarray:
        """From a number for each distinct plane to one for every plane; 0 for the all-zero one."""
        numbers[self._zero] = 0
        return np.fromiter(map(numbers.__getitem__, self._each), np.int64, len(self._each))


def find_distinct(arrays: Sequence[np.ndarray], plane_ndim: int, plane_bytes: int) -> Distinct:
    """The planes are the last `plane_ndim` axes of `arrays`, which may have any strides.

    With `plane_bytes` 0, the arrays hold `bytes` objects of any length, and each is a plane.
    """
    planes: list[Any] = []
    for array in arrays:
        planes.extend(_split(array, plane_ndim) if plane_bytes and array.size else array.flat)
    return Distinct(planes, plane_bytes)


def _split(array: np.ndarray, plane_ndim: int) -> list[np.ndarray]:
    """The bytes of each plane, copied only if a plane is not contiguous."""
    outer, plane_size = array.shape[:-plane_ndim], math.prod(array.shape[-plane_ndim:])
    if array.flags.c_contiguous or not array[(0,) * len(outer)].flags.c_contiguous:
        return list(np.ascontiguousarray(array).reshape(-1, plane_size).view(np.uint8))
    parts = [array.reshape(*outer, plane_size).view(np.uint8)]
    for _ in outer:
        parts = [part for whole in parts for part in whole]
    return parts
