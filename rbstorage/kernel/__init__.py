"""The loops over bytes. They do no I/O, and know nothing of files, ids or stores.

A *plane* is the unit that is stored once, usually one channel of one frame. The work is done by the
C code in `native/`, or where that was not built by `reference.py`, which gives the same bytes.
"""

from rbstorage.kernel.coding import DamageError, Source, encode, gather
from rbstorage.kernel.distinct import Distinct, digest_pairs, digests_of, find_distinct
from rbstorage.kernel.levels import LEVEL_DTYPES, from_levels, to_levels
from rbstorage.kernel.selection import is_compiled, select, selected, warn_if_not_compiled

__all__ = [
    "LEVEL_DTYPES",
    "DamageError",
    "Distinct",
    "Source",
    "digest_pairs",
    "digests_of",
    "encode",
    "find_distinct",
    "from_levels",
    "gather",
    "is_compiled",
    "select",
    "selected",
    "to_levels",
    "warn_if_not_compiled",
]
