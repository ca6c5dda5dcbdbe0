"""Loading the compiled kernel. It is a plain C library, which builds without Python's headers."""

import ctypes
import types
from pathlib import Path

_PATH = Path(__file__).with_name("libkernel.so")
if not _PATH.exists():
    raise ImportError(
        f"Python has found rbstorage's source in {_PATH.parents[2]}, where it is not built. Run "
        '"pip install -e ." there, or if it is installed already, work in another directory.'
    )
# Tests replace its `rbstorage_system_calls`.
LIBRARY = ctypes.PyDLL(str(_PATH))
LIBRARY.rbstorage_functions.restype = ctypes.py_object
functions = types.SimpleNamespace(**LIBRARY.rbstorage_functions())

# Those that this processor has, from the quickest to the slowest.
INSTRUCTION_SETS = tuple(
    name for name in ("avx512", "avx2", "neon", "portable") if functions.use(name) == name
)
_selected: str = functions.use(INSTRUCTION_SETS[0])


def selected() -> str:
    """Return which of `INSTRUCTION_SETS` the innermost loops use."""
    return _selected


def select(name: str) -> None:
    """Use the loops of that name, which is one of `INSTRUCTION_SETS`."""
    global _selected
    _selected = functions.use(name)
