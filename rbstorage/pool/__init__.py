"""From planes to ids and back: each distinct plane is stored once, in some shard."""

from rbstorage.pool.buffers import Recycler
from rbstorage.pool.compaction import Move, Sweep, Usage, compact, finalize, sweep
from rbstorage.pool.decode import RowDecoder
from rbstorage.pool.encoded_rows import EncodedRows
from rbstorage.pool.pool import Placement, Pool
from rbstorage.pool.reader import CheckedKindReader, PlaneReader
from rbstorage.pool.tiers import NoRoom, Tiers, no_space_as_no_room, removed_error, write_error

__all__ = [
    "CheckedKindReader",
    "EncodedRows",
    "Move",
    "NoRoom",
    "Placement",
    "PlaneReader",
    "Pool",
    "Recycler",
    "RowDecoder",
    "Sweep",
    "Tiers",
    "Usage",
    "compact",
    "finalize",
    "no_space_as_no_room",
    "removed_error",
    "sweep",
    "write_error",
]
