"""Finding the distinct planes of a batch, and their digests."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
import xxhash

from rbstorage.kernel import selection

# A larger batch first gets room for only the planes that it is likely to have, and a few more.
_ALWAYS_ROOM_BYTES, _MARGIN = 2**26, 1.25

# Gives so many bytes, of any content.
Allocate = Callable[[int], np.ndarray]


def digests_of(planes: Iterable[Any]) -> bytes:
    """End to end."""
    return b"".join(map(xxhash.xxh3_128_digest, planes))


class Distinct(NamedTuple):
    """The distinct planes of a batch but for the all-zero one, in the order of its rows.

    They are private copies, hashed after copying, so they match their digests even if another
    process was changing the batch.
    """

    planes: Any
    digests: bytes
    # For each row of the batch, its planes' positions among these; -1 for the all-zero one.
    which: np.ndarray
    # For each of these, the position of the plane that was in its place a step earlier, or -1.
    likes: np.ndarray


def new_bytes(size: int) -> np.ndarray:
    return np.empty(size, np.uint8)


def find_distinct(
    arrays: Sequence[np.ndarray],
    rows: int,
    plane: tuple[int, int],
    lags: np.ndarray,
    likely_share: float = 1,
    allocate: Allocate = new_bytes,
) -> Distinct:
    """The planes are the last axes of `arrays`, which each hold `rows` rows, with any strides.

    `plane` is the number of those axes, and their bytes. A row's planes are those of each array in
    turn. For each of them, `lags` says how many planes back it was a step earlier. A lag that stays
    within the row is trusted over one that does not. If far more than `likely_share` of the planes
    are distinct, a large batch is read twice.
    """
    (plane_ndim, plane_bytes), given = plane, tuple(arrays)
    which = np.empty((rows, len(lags)), np.int64)
    likely = int(which.size * likely_share * _MARGIN)
    capacity = min(which.size, max(_ALWAYS_ROOM_BYTES // plane_bytes, likely))
    while True:
        out = allocate(capacity * plane_bytes).reshape(capacity, plane_bytes)
        likes = np.empty(capacity, np.int64)
        found = selection.functions.find_distinct(
            given, plane_ndim, plane_bytes, lags, out, which, likes
        )
        if found <= capacity:
            planes = out[:found]
            return Distinct(planes, digests_of(planes), which, likes[:found])
        capacity = which.size


def find_distinct_texts(arrays: Sequence[np.ndarray], rows: int) -> Distinct:
    """Each array holds a `bytes` object for each row. The empty one stands for the zero plane."""
    seen: dict[bytes, int] = {}
    texts = (text for array in arrays for text in array.flat)
    positions = [seen.setdefault(text, len(seen)) if text else -1 for text in texts]
    which = np.array(positions, np.int64).reshape(len(arrays), rows).T
    return Distinct(list(seen), digests_of(seen), which, np.full(len(seen), -1))
