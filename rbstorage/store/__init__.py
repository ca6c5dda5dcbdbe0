"""A live store: the rows of one storage, shared by all its processes.

`Store` is the only way in. docs/internals/architecture.md shows who owns what behind it.
`ReadOnlyStore` reads a finished store in the same way.
"""

import sys

from rbstorage import options, snapshot
from rbstorage.store.lifecycle.load import DenseRows
from rbstorage.store.lifecycle.save import SaveRequest
from rbstorage.store.lock import closed_error, nested_call_error
from rbstorage.store.read_only.store import ReadOnlyStore
from rbstorage.store.rows.schema import (
    Origin,
    Patch,
    RowCopy,
    Rows,
    Schema,
    StaleViewError,
    View,
    flat_rows,
    in_bounds,
)
from rbstorage.store.scratch.leftovers import find_leftovers
from rbstorage.store.store import Store
from rbstorage.store.write import ValuesMovedError, Write, copy_of_tensor

__all__ = [
    "DenseRows",
    "Origin",
    "Patch",
    "ReadOnlyStore",
    "RowCopy",
    "Rows",
    "SaveRequest",
    "Schema",
    "StaleViewError",
    "Store",
    "ValuesMovedError",
    "View",
    "Write",
    "closed_error",
    "copy_of_tensor",
    "find_leftovers",
    "flat_rows",
    "in_bounds",
    "nested_call_error",
]

# Pickles from the first release name `FrameStack`, `Options` and `Stats` under these modules.
sys.modules.update({f"{__name__}.options": options, f"{__name__}.stats": snapshot})
