"""The kernel's functions on planes: finding the distinct ones, coding, gathering and checking."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
import xxhash

from rbstorage.kernel import library

DIGEST_BYTES = 16
# One slot of a shard's table. `size` holds the encoding in its top two bits.
ENTRY = np.dtype([("digest", "<u8", 2), ("offset", "<u4"), ("size", "<u4")])
ENCODING_SHIFT = 30
SIZE_MASK = (1 << ENCODING_SHIFT) - 1
# A bucket of the digest index, and the fewest that it may have.
BUCKET_BYTES, FEWEST_BUCKETS = 256, 256

# What `shard_table` returns. Only the kernel looks inside.
ShardTable = Any
# The bytes of a plane, of one of its rows, and of one value. All are 0 for text.
ByteShape = tuple[int, int, int]
# The mapping of the digest index, its descriptor, and a serial that no shard's is above.
Index = tuple[Any, int, int]


class StoredPlanes(NamedTuple):
    """The ids of its `planes` follow from `first_id`, and `table` has the bytes of their entries.

    Unless it `has_patches`, `data` is raw planes end to end, and `table` may be None.
    """

    first_id: int
    planes: int
    data: Any
    table: Any
    has_patches: bool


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


class Distinct(NamedTuple):
    """The distinct planes of a batch but for the all-zero one, in the order of its rows."""

    planes: np.ndarray
    # For each row of the batch, its planes' positions among these; -1 for the all-zero one.
    which: np.ndarray
    # For each of these, the position of the plane that was in its place a step earlier, or -1.
    likes: np.ndarray


class Summand(NamedTuple):
    """The contiguous rows of one column. With `shards` they hold ids, which count as digests.

    With a `source`, which is contiguous too, the rows that are asked for are first copied from it.
    That takes hardly longer than the copy alone. It is not for ids.
    """

    rows: np.ndarray
    seed: int
    shards: ShardTable | None
    source: np.ndarray | None = None


def digests_of(planes: Iterable[Any]) -> bytes:
    """Return the digests of some planes, end to end."""
    return b"".join(map(xxhash.xxh3_128_digest, planes))


def find_distinct(
    arrays: Sequence[np.ndarray], rows: int, plane: tuple[int, int], lags: np.ndarray
) -> Distinct:
    """Find the distinct planes among the last axes of `arrays`, which each hold `rows` rows.

    `plane` is the number of those axes, and their bytes. A row's planes are those of each array in
    turn. For each of them, `lags` says how many planes back it was a step earlier. A lag that stays
    within the row is trusted over one that does not.
    """
    which, likes = np.empty((rows, len(lags)), np.int64), np.empty(rows * len(lags), np.int64)
    found = library.functions.find_distinct(tuple(arrays), *plane, lags, which, likes)
    planes = np.frombuffer(found, np.uint8).reshape(-1, plane[1])
    return Distinct(planes, which, likes[: len(planes)])


def shard_table(sources: Sequence[StoredPlanes]) -> ShardTable:
    """Sources in the order of their ids, made ready for any number of calls, from any threads."""
    return library.functions.shard_table(tuple(sources))


def encode(
    shard: StoredPlanes, shape: ByteShape, frame_planes: int, new: NewPlanes, offset: int, room: int
) -> tuple[np.ndarray, np.ndarray]:
    """Encode planes to follow those of `shard`, for as long as they fit in `room` bytes.

    `frame_planes` is 3 if they come in threes, as colours do, and otherwise 1.
    Returns the bytes that are to lie from `offset` on, and those of their entries.
    """
    count = len(new.positions)
    out = np.empty(min(count * shape[0], room), np.uint8)
    entries = np.empty(count * ENTRY.itemsize, np.uint8)
    count, size = library.functions.encode(shard, shape, frame_planes, new, offset, out, entries)
    if count < 0:
        raise DamageError(shard.first_id)
    return out[:size], entries[: count * ENTRY.itemsize]


def take(columns: list[np.ndarray], rows: np.ndarray, length: int) -> list[np.ndarray] | None:
    """Return copies of `rows` of each column, or None unless all lie from 0 up to `length`."""
    # Another thread may change the caller's rows once they are checked.
    rows, lead = rows.astype(np.int64, order="C"), (rows.size,)
    outs = [np.empty(lead + column.shape[1:], column.dtype) for column in columns]
    return outs if library.functions.take(columns, rows, length, outs) else None


def gather(
    shards: ShardTable,
    shape: ByteShape,
    ids: np.ndarray,
    order: np.ndarray | None,
    outs: Sequence[np.ndarray],
    plane_ndim: int,
    threads: int = 1,
) -> None:
    """Fill the planes of `outs`, which are their last `plane_ndim` axes and may be strided.

    `ids` has the id of each, counting through all of `outs`. Given an `order`, only those in it
    are filled; it is quickest sorted by id. A large batch uses up to `threads`.
    """
    failed = library.functions.gather(shards, shape, ids, order, tuple(outs), plane_ndim, threads)
    if failed >= 0:
        raise DamageError(int(ids[failed]))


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
    failed: int = library.functions.check_planes(
        shards, first_flags, flags, ids, tuple(arrays), *plane, xxhash.xxh3_128_digest
    )
    return failed


def checksum_rows(
    columns: tuple[Summand, ...], rows: np.ndarray, records: np.ndarray, first_number: int = 0
) -> None:
    """Set the checksums of `rows` in `records`, which has a write number and a checksum a row.

    Each column has as many rows as `records`. Given a `first_number`, the rows are numbered from
    it. Otherwise they keep their numbers.
    """
    library.functions.checksum_rows(columns, rows, records, first_number)


def mark(ids: np.ndarray, ranges: np.ndarray, marks: np.ndarray) -> None:
    """Set the mark of each id that is in a range.

    Each row of `ranges` has a first id, a count of ids, and the position of the first one's mark.
    The rows are in the order of their ids.
    """
    library.functions.mark(ids, ranges, marks)


def look_up(
    index: Index, kind: int, shards: ShardTable, leaving_id: int, end_id: int, digests: bytes
) -> np.ndarray:
    """Return the id of each digest, or 0. native/index.h says which ids may be given."""
    ids, missing = np.zeros((2, len(digests) // DIGEST_BYTES), np.int64)
    library.functions.look_up(index, kind, shards, leaving_id, end_id, digests, ids, missing)
    return ids


def file_entries(index: Index, kind: int, entries: Any, first_id: int) -> None:
    """File the digests in the bytes of table `entries`, under consecutive ids."""
    library.functions.file_entries(index, kind, entries, first_id)
