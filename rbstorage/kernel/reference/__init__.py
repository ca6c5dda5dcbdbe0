"""The kernel in numpy. It serves where the C code was not built, and is that code's oracle."""

from rbstorage.kernel.reference.batches import check_planes, find_distinct, gather
from rbstorage.kernel.reference.checksums import checksum_rows
from rbstorage.kernel.reference.encoder import encode
from rbstorage.kernel.reference.index import file_entries, look_up
from rbstorage.kernel.reference.shards import mark, shard_table

__all__ = [
    "check_planes",
    "checksum_rows",
    "encode",
    "file_entries",
    "find_distinct",
    "gather",
    "look_up",
    "mark",
    "shard_table",
]
