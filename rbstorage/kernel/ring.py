"""The kernel's `commit`, as Python sees it. native/commit.h says what it does and guarantees.

A *pool description* gives the kernel the shards of one manifest, and a *ring description* adds the
columns. Both hold on to the memory that they are given, and are made again for each manifest.
"""

import enum
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import xxhash

from rbstorage.kernel.library import functions
from rbstorage.kernel.planes import ByteShape, Index, ShardTable, StoredPlanes

NO_KIND = -1
# In the place of an error number: the file system took no byte, and gave no reason.
SHORT_WRITE = -1


class Reason(enum.IntEnum):
    """Why Python must step in. The order is that of native/append.h."""

    # Nothing is begun: the ring is stale, or recovery, the lease or upkeep is due.
    NOT_READY = 1
    # The kind's open shard is missing, full, or of another tier or codec.
    NEED_SHARD = enum.auto()
    # Claim `piece_bytes`, and open the shard's file.
    NEED_ROOM = enum.auto()
    # Encode as many of `planes` as fit in `amount` bytes.
    NEED_ENCODE = enum.auto()
    # With the error number `amount`.
    APPEND_FAILED = enum.auto()
    SHARD_REMOVED = enum.auto()
    SHARD_DAMAGED = enum.auto()
    # The planes are stored, but in another tier than those of the last write.
    TIER_CHANGED = enum.auto()
    FORECAST_DUE = enum.auto()
    # Some rows will lie past the length, which will be `amount`.
    GAP = enum.auto()
    # A column's file system has no room to rewrite the rows.
    UNWRITABLE = enum.auto()
    # The state file is behind, or not open.
    NEED_STATE = enum.auto()
    # The redo file lacks room for `amount` bytes, or is not open.
    NEED_JOURNAL = enum.auto()
    # With the error number `amount`.
    RECORD_FAILED = enum.auto()
    # The rows are in, but the state file or the redo file is left to Python.
    LANDED = enum.auto()
    # Another thread has moved some of the values in memory.
    MOVED = enum.auto()


class Step(enum.IntEnum):
    """How a call goes on from the last."""

    # Begin a write, unless that is NOT_READY.
    TRY = 0
    # Begin one for which Python has made everything ready.
    BEGIN = enum.auto()
    GO_ON = enum.auto()
    # Look every plane up again, since they may have moved, and put the new ones in that tier.
    PLACE_ON_DISK = enum.auto()
    PLACE_IN_RAM = enum.auto()
    RECORD_IN_RAM = enum.auto()


class Request(NamedTuple):
    """What a call returns, as a plain tuple, if it is not done."""

    reason: int
    kind: int = 0
    amount: int = 0
    # What the planes that are being appended take in their shard.
    piece_bytes: int = 0
    # Copies of the next planes to append.
    planes: Sequence[bytes] = ()
    # The share of the write's new planes that have found room.
    placed_share: float = 0


class HeaderPlaces(NamedTuple):
    """A store's header, and by "part.name" the offset and size of each of its fields."""

    memory: Any
    places: Mapping[str, tuple[int, int]]


class OpenShard(NamedTuple):
    """It lies in the file `fd` from `file_offset` on. That is -1 until it has been opened."""

    source: StoredPlanes
    table_offset: int
    data_offset: int
    most_bytes: int
    tier: int
    codec: int
    fd: int
    file_offset: int


class KindShards(NamedTuple):
    table: ShardTable
    byte_shape: ByteShape
    # 3 if the planes come in threes, as colours do; else 1.
    frame_planes: int
    open_shard: OpenShard | None


class KindColumns(NamedTuple):
    """The numbers of a kind's columns, and `lags` as `find_distinct` takes them for that order."""

    numbers: np.ndarray
    lags: np.ndarray
    plane_ndim: int


class ColumnRows(NamedTuple):
    rows: np.ndarray
    seed: int
    kind: int
    # Whether rewriting it may need new disk space.
    copies_on_write: bool


def describe_pool(
    header: HeaderPlaces,
    index: Index,
    kinds: Sequence[KindShards],
    codec: int,
    *,
    is_on_network: bool,
) -> Any:
    """Return the pool that `append` and `describe_ring` take. New planes are to have `codec`."""
    return functions.pool(*header, index, tuple(kinds), codec, is_on_network)


def describe_ring(
    pool: Any,
    columns: Sequence[ColumnRows],
    kinds: Sequence[KindColumns],
    *,
    hidden: np.ndarray,
    width: int,
    generation: int,
    files_epoch: int,
    version: int,
    state_fd: int,
    redo_fd: int,
    ram_redo_fd: int,
    lock_fd: int,
    most_kept_record_bytes: int,
    lease_seconds: float,
) -> Any:
    """Return the ring that `commit` takes. `Ring` in native/commit.h explains the arguments."""
    return functions.ring(
        pool,
        tuple(columns),
        tuple(kinds),
        hidden,
        width,
        (generation, files_epoch, version),
        (state_fd, redo_fd, ram_redo_fd, lock_fd),
        most_kept_record_bytes,
        lease_seconds,
        (xxhash.xxh3_128_digest, xxhash.xxh3_64_digest),
    )


# These are the C functions themselves, since a wrapper would cost a tenth of a small write.

# new_progress() gives the memory in which calls note how far they have got.
new_progress = functions.progress

# commit(ring, progress, rows, values, addresses, given_rows, is_whole, moves_cursor, is_undoable,
#        receipts, step=Step.TRY, answer=None) returns None or a `Request`. store/write.py has the
#        arguments.
# The answer to NEED_ENCODE is the planes' bytes end to end, and each one's size and encoding.
commit = functions.commit

# copy_values(array, out, addresses) copies as `commit` reads. It is false if the values have moved.
copy_values = functions.copy_values

# append(pool, progress, kind, new_planes, is_in_ram, step, answer) stores planes for compaction, as
# `commit` does those of a write.
append = functions.append

# can_write(part) makes a part of a mapped column writable now, while a full disk is not yet SIGBUS.
can_write = functions.can_write

# put_rows(column, row_bytes, rows, values) assigns rows in a way that cannot hang on a full btrfs.
put_rows = functions.put_rows
