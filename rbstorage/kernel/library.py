"""Loading the compiled kernel. It is a plain C library, which builds without Python's headers."""

import ctypes
import types
from pathlib import Path

# From the quickest to the slowest.
INSTRUCTION_SETS = ("avx512", "avx2", "portable")

# Tests replace its `rbstorage_system_calls`.
LIBRARY = ctypes.PyDLL(str(Path(__file__).with_name("libkernel.so")))
LIBRARY.rbstorage_functions.restype = ctypes.py_object
functions = types.SimpleNamespace(**LIBRARY.rbstorage_functions())

_selected: str = functions.use(INSTRUCTION_SETS[0])


def selected() -> str:
    """Return which of `INSTRUCTION_SETS` the innermost loops use."""
    return _selected


def select(name: str) -> None:
    """Use the loops of that name, or the next slower ones that this processor can run."""
    global _selected
    _selected = functions.use(name)
