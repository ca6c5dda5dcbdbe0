"""From digests to the ids of stored planes, through the digest index."""

from typing import Any

import numpy as np

from rbstorage.kernel import selection
from rbstorage.kernel.buckets import Buckets
from rbstorage.kernel.coding import ShardTable
from rbstorage.kernel.source import DIGEST_BYTES


def look_up(
    index: Buckets, shards: ShardTable, leaving_id: int, end_id: int, digests: bytes
) -> tuple[np.ndarray, np.ndarray]:
    """The id of each digest or 0, then one more 0; and the positions of the digests that got 0.

    Each id is checked against the digest in its shard. None is from `end_id` on, or in the shard
    whose first id is `leaving_id`.
    """
    count = len(digests) // DIGEST_BYTES
    ids, missing = np.zeros(count + 1, np.int64), np.empty(count, np.int64)
    count = selection.functions.look_up(index, shards, leaving_id, end_id, digests, ids, missing)
    return ids, missing[:count]


def file_entries(index: Buckets, entries: Any, first_id: int) -> None:
    """File the digests in the bytes of table `entries`, under consecutive ids."""
    selection.functions.file_entries(index, entries, first_id)
