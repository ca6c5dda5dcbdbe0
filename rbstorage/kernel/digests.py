"""Comparing planes that have been gathered with the digests in their shards' tables."""

from collections.abc import Sequence

import numpy as np
import xxhash

from rbstorage.kernel import selection
from rbstorage.kernel.coding import ShardTable


def check_planes(
    shards: ShardTable,
    first_flags: np.ndarray,
    flags: np.ndarray,
    ids: np.ndarray,
    arrays: Sequence[np.ndarray],
    plane: tuple[int, int],
) -> int:
    """Return the position of the first plane that differs from the digest of its id, or -1.

    The planes are the last axes of `arrays`, and `plane` is the number of those axes, and their
    bytes. Each source has a flag for each of its planes, from its place in `first_flags` on. A
    plane that matches gets its flag set, and one whose flag is set is skipped. So are those of a
    source with no table.
    """
    failed: int = selection.functions.check_planes(
        shards, first_flags, flags, ids, tuple(arrays), *plane, xxhash.xxh3_128_digest
    )
    return failed
