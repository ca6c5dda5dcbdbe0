"""Questions about paths that users give, outside any store's own directory."""

import os
from pathlib import Path

StrPath = str | os.PathLike[str]


def absolute(path: StrPath) -> Path:
    return Path(path).absolute()


def expanded(path: StrPath) -> Path:
    """`path` made absolute, with a leading `~` replaced by the home directory."""
    return absolute(os.path.expanduser(path))


def as_text(path: object) -> str | None:
    """None for what is no path."""
    return os.fsdecode(path) if isinstance(path, str | bytes | os.PathLike) else None


def resolved(path: StrPath) -> Path:
    """`path` with every symbolic link followed."""
    return Path(os.path.realpath(path))


def is_present(path: StrPath) -> bool:
    """Whether it exists. A directory on the way that may not be searched is an error."""
    return Path(path).exists()


def identity(path: StrPath) -> tuple[int, int] | None:
    """It changes when another directory takes the path. None if there is none."""
    try:
        status = os.stat(path)
    except OSError:
        return None
    return status.st_ino, status.st_ctime_ns


def can_write_in(directory: StrPath) -> bool:
    return os.access(directory, os.W_OK | os.X_OK)


def file_bytes(path: StrPath) -> int:
    """0 for what is missing or no file."""
    return os.stat(path).st_size if os.path.isfile(path) else 0


def read_text(path: StrPath) -> str:
    return Path(path).read_text()


def make_directories(path: StrPath) -> None:
    os.makedirs(path, exist_ok=True)
