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


def working_directory() -> Path:
    return Path(os.getcwd())


def exists(path: StrPath) -> bool:
    return os.path.exists(path)


def is_present(path: StrPath) -> bool:
    """As `exists`, but a directory on the way that may not be searched is an error, not a no."""
    return Path(path).exists()


def identity(path: StrPath) -> tuple[int, int] | None:
    """It changes when another directory takes the path. None if there is none."""
    try:
        status = os.stat(path)
    except OSError:
        return None
    return status.st_ino, status.st_ctime_ns


def is_file(path: StrPath) -> bool:
    return os.path.isfile(path)


def is_directory(path: StrPath) -> bool:
    return os.path.isdir(path)


def is_link(path: StrPath) -> bool:
    return os.path.islink(path)


def is_mount_point(path: StrPath) -> bool:
    return os.path.ismount(path)


def can_write_in(directory: StrPath) -> bool:
    return os.access(directory, os.W_OK | os.X_OK)


def names_in(directory: StrPath) -> list[str]:
    return os.listdir(directory)


def file_bytes(path: StrPath) -> int:
    """0 for what is missing or no file."""
    return os.stat(path).st_size if is_file(path) else 0


def read_text(path: StrPath) -> str:
    return Path(path).read_text()


def make_directories(path: StrPath) -> None:
    os.makedirs(path, exist_ok=True)
