"""A replay storage that keeps each frame once and never dies of a full disk."""

import importlib
import sys
from typing import TYPE_CHECKING, Any

from rbstorage.errors import CorruptStoreError, SchemaError, StorageFullError, StorageWarning

if TYPE_CHECKING:
    from rbstorage.adapter import SafeMemmapStorage
    from rbstorage.adapter import open as open
    from rbstorage.api import resume, save
    from rbstorage.arrays import ArrayBuffer
    from rbstorage.episodes import Episodes
    from rbstorage.options import FrameStack
    from rbstorage.planner.api import plan

# `open` is left out, or `from rbstorage import *` would hide Python's own.
__all__ = [
    "ArrayBuffer",
    "CorruptStoreError",
    "Episodes",
    "FrameStack",
    "SafeMemmapStorage",
    "SchemaError",
    "StorageFullError",
    "StorageWarning",
    "plan",
    "resume",
    "save",
]

# Imported on first use, so that the command line starts without torch.
_HOMES = {
    "ArrayBuffer": "rbstorage.arrays",
    "Episodes": "rbstorage.episodes",
    "FrameStack": "rbstorage.options",
    "SafeMemmapStorage": "rbstorage.adapter",
    "open": "rbstorage.adapter",
    "plan": "rbstorage.planner.api",
    "resume": "rbstorage.api",
    "save": "rbstorage.api",
}


class _Unsupported:
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        raise OSError("rbstorage needs Linux or macOS. On Windows, run it under WSL 2.")


def __getattr__(name: str) -> Any:
    if name in ("distributed", "sb3"):
        return importlib.import_module(f"rbstorage.{name}")
    if name == "__version__":  # pyproject.toml has it.
        return importlib.import_module("importlib.metadata").version("rbstorage")
    if name not in _HOMES:
        raise AttributeError(f"module 'rbstorage' has no attribute {name!r}")
    if sys.platform == "win32":
        return _Unsupported
    value = globals()[name] = getattr(importlib.import_module(_HOMES[name]), name)
    return value


def __dir__() -> list[str]:
    return [*__all__, "open"]
