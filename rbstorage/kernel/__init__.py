"""The loops over bytes. They do no I/O, and know nothing of files, ids or stores.

A *plane* is the unit that is stored once, usually one channel of one frame. Memory addresses stay
inside this package: its callers pass arrays and numbers.
"""

from rbstorage.kernel.copying import Sources, copy_planes, gather
from rbstorage.kernel.distinct import Distinct, digest_pairs, digests_of, find_distinct
from rbstorage.kernel.levels import LEVEL_DTYPES, from_levels, to_levels

__all__ = [
    "LEVEL_DTYPES",
    "Distinct",
    "Sources",
    "copy_planes",
    "digest_pairs",
    "digests_of",
    "find_distinct",
    "from_levels",
    "gather",
    "to_levels",
]
