"""Every error and warning that rbstorage raises under its own name."""

import sys
import warnings
from types import FrameType

_LIBRARIES = ("rbstorage", "torchrl", "tensordict", "torch", "pyvers", "contextlib")


class StorageFullError(OSError):
    """The data does not fit, or will not fit, in the disk and RAM at hand."""


class SchemaError(ValueError):
    """The data does not match what the storage holds, or cannot be stored."""


class CorruptStoreError(RuntimeError):
    """A file of a store or checkpoint is missing, cut short or altered."""


class StorageWarning(UserWarning):
    """The storage carries on, but not in the way that was probably intended."""


def damage_error(fault: str, remedy: str = "Use another checkpoint.") -> CorruptStoreError:
    """A caller that has a better remedy can get the `fault` back with `fault_of`."""
    error = CorruptStoreError(f"{fault} {remedy}")
    vars(error)["fault"] = fault
    return error


def fault_of(error: Exception) -> str:
    return str(vars(error).get("fault", error))


def max_size_error(message: str, needed: int) -> ValueError:
    """A caller whose `max_size` counts other rows can get `needed` back with `max_size_needed`."""
    error = ValueError(message)
    vars(error)["needed"] = needed
    return error


def max_size_needed(error: ValueError) -> int | None:
    return vars(error).get("needed")


def printable(text: str) -> str:
    """Return `text` with each character that is not printable spelled as its Python escape.

    Keys and paths come from other people's files, and a terminal obeys the control characters in
    them. Line breaks are escaped too, so that a name cannot pass for a line of its own.
    """
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def warn(message: str) -> None:
    """Give a StorageWarning that points at the user's own line."""
    frame: FrameType | None = sys._getframe()
    level = 1
    while frame and str(frame.f_globals.get("__name__")).partition(".")[0] in _LIBRARIES:
        frame, level = frame.f_back, level + 1
    warnings.warn(printable(message), StorageWarning, stacklevel=level)
