"""Encoding planes with the delta codec, and gathering planes into a batch."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from rbstorage.kernel import selection
from rbstorage.kernel.source import ENTRY, Source

# What `shard_table` returns. Only the kernel looks inside.
ShardTable = Any


class DamageError(Exception):
    """No shard has the plane `id`, or its stored bytes are not what the encoder wrote."""

    def __init__(self, id_: int) -> None:
        super().__init__("a frame cannot be decoded")
        self.id = id_


class NewPlanes(NamedTuple):
    """The planes at `positions` of `planes`, whose digests lie end to end in `digests`.

    For each plane, `likes` has a position in `ids`, or -1. The id there is that of a plane that it
    is like; a wrong one costs space, never correctness. Each plane that is encoded gets its own id
    at its own position in `ids`.
    """

    planes: Any
    digests: bytes
    likes: np.ndarray
    positions: np.ndarray
    ids: np.ndarray


def shard_table(sources: Sequence[Source]) -> ShardTable:
    """Sources in the order of their ids, made ready for any number of calls, from any threads."""
    return selection.functions.shard_table(tuple(sources))


def encode(
    shard: Source, shape: tuple[int, int, int], new: NewPlanes, offset: int, room: int
) -> tuple[np.ndarray, np.ndarray]:
    """Encode planes to follow those of `shard`, for as long as they fit in `room` bytes.

    `shape` is the bytes of a plane, the bytes of one of its rows, and the planes of a frame.
    Returns the bytes that are to lie from `offset` on, and those of their entries.
    """
    count = len(new.positions)
    out = np.empty(min(count * shape[0], room), np.uint8)
    entries = np.empty(count * ENTRY.itemsize, np.uint8)
    count, size = selection.functions.encode(shard, shape, new, offset, out, entries)
    if count < 0:
        raise DamageError(shard.first_id)
    return out[:size], entries[: count * ENTRY.itemsize]


def gather(
    shards: ShardTable,
    shape: tuple[int, int],
    ids: np.ndarray,
    order: np.ndarray,
    outs: Sequence[np.ndarray],
    plane_ndim: int,
    threads: int = 1,
) -> None:
    """Fill the planes of `outs`, which are their last `plane_ndim` axes and may be strided.

    `ids` has the id of each, counting through all of `outs`. Only those in `order` are filled. It
    is quickest sorted by id: each is then decoded once. A large batch uses up to `threads`.
    """
    failed = selection.functions.gather(shards, shape, ids, order, tuple(outs), plane_ndim, threads)
    if failed >= 0:
        raise DamageError(int(ids[failed]))
