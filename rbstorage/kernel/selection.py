"""Which implementation of the kernel this process uses."""

import functools
import importlib
from typing import Any

from rbstorage.errors import warn
from rbstorage.kernel import reference

try:
    _native: Any = importlib.import_module("rbstorage.kernel._native")
except ImportError:
    _native = None

# From the quickest to the slowest.
IMPLEMENTATIONS = ("avx512", "avx2", "portable", "reference")

# A module with the functions that `reference` exports.
functions: Any = reference
_name = "reference"


def is_compiled() -> bool:
    return _native is not None


def selected() -> str:
    """One of `IMPLEMENTATIONS`."""
    return _name


def select(name: str) -> None:
    """Use the implementation of that name, or the next slower one that this machine has.

    A table of shards serves only the implementation that made it, so call this before any is made.
    """
    global functions, _name
    if _native is None or name == "reference":
        functions, _name = reference, "reference"
    else:
        functions, _name = _native, _native.use(name)


@functools.cache
def warn_if_not_compiled() -> None:
    if not is_compiled():
        warn(
            "rbstorage was installed without its compiled kernel, so writing and sampling frames "
            "are several times slower. To build it, install a C compiler and Python's headers, "
            "and then install rbstorage again."
        )


select(IMPLEMENTATIONS[0])
