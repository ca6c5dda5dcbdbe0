"""Whole batches: finding their distinct planes, filling them from shards, and checking them."""

from collections.abc import Callable, Iterator, Sequence

import numpy as np

from rbstorage.kernel import DIGEST_BYTES, ENTRY
from tests.reference.bodies import Damaged
from tests.reference.decoder import Decoder
from tests.reference.shards import ShardTable


def _row_by_row(arrays: Sequence[np.ndarray], plane_ndim: int, rows: int) -> Iterator[bytes]:
    places = [list(np.ndindex(array.shape[:-plane_ndim])) for array in arrays]
    for row in range(rows):
        for array, own in zip(arrays, places, strict=True):
            count = len(own) // rows
            yield from (array[place].tobytes() for place in own[row * count : (row + 1) * count])


def find_distinct(
    arrays: Sequence[np.ndarray],
    plane_ndim: int,
    plane_bytes: int,
    lags: np.ndarray,
    which: np.ndarray,
    likes: np.ndarray,
) -> bytes:
    """Fill in what `Distinct` has, and return its planes end to end."""
    seen, positions, row_lags = {bytes(plane_bytes): -1}, [], lags.tolist()
    for index, data in enumerate(_row_by_row(arrays, plane_ndim, len(which))):
        count, place = len(seen) - 1, index % len(row_lags)
        position, lag = seen.setdefault(data, count), row_lags[place]
        positions.append(position)
        like = positions[index - lag] if 0 < lag <= index else -1
        if position == count or (lag <= place and 0 <= like < position):
            likes[position] = like
    which.reshape(-1)[:] = positions
    return b"".join(list(seen)[1:])


def gather(
    shards: ShardTable,
    shape: tuple[int, int, int],
    ids: np.ndarray,
    order: np.ndarray | None,
    outs: Sequence[np.ndarray],
    plane_ndim: int,
    threads: int,
) -> int:
    """Returns the first plane that could not be read, or -1."""
    order = ids.argsort() if order is None else order
    edges = np.cumsum([0, *(out.nbytes // shape[0] for out in outs)])
    owners = edges.searchsorted(order, "right") - 1
    for source, part in shards.runs(ids[order]):
        if source is None:
            return int(order[part.start])
        decoder = Decoder(source, shape)
        for plane, owner in zip(order[part].tolist(), owners[part].tolist(), strict=True):
            try:
                data = decoder.plane(int(ids[plane]) - source.first_id)
            except Damaged:
                return int(plane)
            out = outs[owner]
            target = out[np.unravel_index(plane - edges[owner], out.shape[:-plane_ndim])]
            target[...] = data.view(out.dtype).reshape(target.shape)
    return -1


def check_planes(
    shards: ShardTable,
    first_flags: np.ndarray,
    flags: np.ndarray,
    ids: np.ndarray,
    arrays: Sequence[np.ndarray],
    plane_ndim: int,
    plane_bytes: int,
    digest_of: Callable[[bytes], bytes],
) -> int:
    """Returns the first plane that differs from its digest, or -1."""
    planes = [each[place] for each in arrays for place in np.ndindex(each.shape[:-plane_ndim])]
    starts = dict(zip(shards.first_ids.tolist(), first_flags.tolist(), strict=True))
    for source, part in shards.runs(ids):
        if source is None:
            return int(part.start)
        for position, slot in enumerate((ids[part] - source.first_id).tolist(), part.start):
            flag = starts[source.first_id] + slot
            if not flags[flag] and source.table is not None:
                digest = bytes(source.table[slot * ENTRY.itemsize :][:DIGEST_BYTES])
                if digest_of(planes[position].tobytes()) != digest:
                    return position
                flags[flag] = True
    return -1
