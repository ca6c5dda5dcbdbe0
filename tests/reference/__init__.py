"""The kernel's functions on planes, in numpy. The C code must give the same bytes."""

from tests.reference.batches import check_planes, find_distinct, gather
from tests.reference.checksums import checksum_rows
from tests.reference.encoder import encode
from tests.reference.shards import mark, shard_table

__all__ = [
    "check_planes",
    "checksum_rows",
    "encode",
    "find_distinct",
    "gather",
    "mark",
    "shard_table",
]
