"""Finding the distinct planes of a batch, and their digests."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import xxhash

from rbstorage.kernel import selection

# Stacks of four with their "next" have one distinct plane in eight, and a few more at the start.
_LIKELY_SHARE, _ALWAYS_ROOM_BYTES = 4, 2**20


def digests_of(planes: Iterable[Any]) -> list[bytes]:
    return list(map(xxhash.xxh3_128_digest, planes))


def digest_pairs(digests: Iterable[bytes]) -> np.ndarray:
    """Each digest as two 64-bit words."""
    return np.frombuffer(b"".join(digests), "<u8").reshape(-1, 2)


class Distinct:
    """The distinct planes of a batch, but for the all-zero one.

    They are private copies, hashed after copying, so they match their digests even if another
    process was changing the batch. `which` has every plane's position among them, or -1.
    """

    def __init__(self, planes: list[Any], which: np.ndarray) -> None:
        self.planes, self.digests, self.which = planes, digests_of(planes), which

    def spread(self, numbers: Mapping[bytes, int]) -> np.ndarray:
        """From a number for each digest to one for every plane; 0 for the all-zero one."""
        return np.array([*map(numbers.__getitem__, self.digests), 0], np.int64)[self.which]


def find_distinct(arrays: Sequence[np.ndarray], plane_ndim: int, plane_bytes: int) -> Distinct:
    """The planes are the last `plane_ndim` axes of `arrays`, which may have any strides.

    With `plane_bytes` 0, the arrays hold `bytes` objects of any length, and each is a plane.
    """
    if not plane_bytes:
        seen: dict[bytes, int] = {}
        texts = (text for array in arrays for text in array.flat)
        positions = [seen.setdefault(text, len(seen)) if text else -1 for text in texts]
        return Distinct(list(seen), np.array(positions, np.int64))
    given = tuple(array if array.ndim > plane_ndim else array[None] for array in arrays)
    count = sum(array.nbytes for array in given) // plane_bytes
    which = np.empty(count, np.int64)
    for capacity in (min(count // _LIKELY_SHARE + _ALWAYS_ROOM_BYTES // plane_bytes, count), count):
        out = np.empty((capacity, plane_bytes), np.uint8)
        found = selection.functions.find_distinct(given, plane_ndim, plane_bytes, out, which)
        if found <= capacity:
            break
    return Distinct(list(out[:found]), which)
