"""Searching and adding to the digest index."""

from typing import Any

import numpy as np

from rbstorage.kernel.buckets import BUCKET, TAG_SHIFT, Buckets
from rbstorage.kernel.reference.shards import ShardTable
from rbstorage.kernel.source import ENTRY


def _places(index: Buckets, pairs: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The buckets, and for each digest the number of its own and its tag."""
    data, count, salt = index
    keys, half = pairs[:, 0].astype(np.int64) ^ salt, 1 << count.bit_length() - 1
    numbers = keys & 2 * half - 1
    numbers[numbers >= count] -= half
    return np.frombuffer(data, BUCKET), numbers, (keys >> TAG_SHIFT).astype(np.uint32)


def look_up(
    index: Buckets,
    shards: ShardTable,
    leaving_id: int,
    end_id: int,
    digests: Any,
    ids: np.ndarray,
    missing: np.ndarray,
) -> int:
    """Give each digest its id or 0, and list the positions of the zeros. Returns their count."""
    pairs = np.frombuffer(digests, "<u8").reshape(-1, 2)
    ids[: len(pairs)] = 0
    if index[1]:
        buckets, numbers, tags = _places(index, pairs)
        has_tag = buckets["tags"][numbers] == tags[:, None]
        newest = (buckets["ids"][numbers] * has_tag).max(axis=1)
        newest[newest >= end_id] = 0
        order = newest.argsort()
        for source, part in shards.runs(newest[order]):
            if source and source.table is not None and source.first_id != leaving_id:
                chosen = order[part]
                entries = np.frombuffer(source.table, ENTRY)[newest[chosen] - source.first_id]
                ids[chosen] = newest[chosen] * (entries["digest"] == pairs[chosen]).all(axis=1)
    zeros = np.flatnonzero(ids[: len(pairs)] == 0)
    missing[: len(zeros)] = zeros
    return len(zeros)


def file_entries(index: Buckets, entries: Any, first_id: int) -> None:
    """Put ids from `first_id` on over the oldest ids of their digests' buckets."""
    if not index[1]:
        return
    buckets, numbers, tags = _places(index, np.frombuffer(entries, ENTRY)["digest"])
    ids = first_id + np.arange(len(numbers))
    # Each pass takes the first that is left for each bucket.
    while len(ids):
        _, first = np.unique(numbers, return_index=True)
        places = numbers[first], buckets["ids"][numbers[first]].argmin(axis=1)
        buckets["ids"][places], buckets["tags"][places] = ids[first], tags[first]
        numbers, tags, ids = (np.delete(each, first) for each in (numbers, tags, ids))
