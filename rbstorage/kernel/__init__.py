"""The loops over bytes. They do no I/O, and know nothing of files or stores.

A *plane* is the unit that is stored once, usually one channel of one frame. The work is done by the
C code in `native/`, or where that was not built by `reference/`, which gives the same bytes.
"""

from rbstorage.kernel.buckets import BUCKET, TAG_SHIFT, Buckets
from rbstorage.kernel.checksums import Summand, checksum_rows
from rbstorage.kernel.coding import DamageError, NewPlanes, ShardTable, encode, gather, shard_table
from rbstorage.kernel.digests import check_planes
from rbstorage.kernel.distinct import (
    Allocate,
    Distinct,
    digests_of,
    find_distinct,
    find_distinct_texts,
    new_bytes,
)
from rbstorage.kernel.index import file_entries, look_up
from rbstorage.kernel.levels import LEVEL_DTYPES, from_levels, to_levels
from rbstorage.kernel.marks import mark
from rbstorage.kernel.selection import (
    IMPLEMENTATIONS,
    is_compiled,
    select,
    selected,
    warn_if_not_compiled,
)
from rbstorage.kernel.source import DIGEST_BYTES, ENCODING_SHIFT, ENTRY, SIZE_MASK, Source

__all__ = [
    "BUCKET",
    "DIGEST_BYTES",
    "ENCODING_SHIFT",
    "ENTRY",
    "IMPLEMENTATIONS",
    "LEVEL_DTYPES",
    "SIZE_MASK",
    "TAG_SHIFT",
    "Allocate",
    "Buckets",
    "DamageError",
    "Distinct",
    "NewPlanes",
    "ShardTable",
    "Source",
    "Summand",
    "check_planes",
    "checksum_rows",
    "digests_of",
    "encode",
    "file_entries",
    "find_distinct",
    "find_distinct_texts",
    "from_levels",
    "gather",
    "is_compiled",
    "look_up",
    "mark",
    "new_bytes",
    "select",
    "selected",
    "shard_table",
    "to_levels",
    "warn_if_not_compiled",
]
