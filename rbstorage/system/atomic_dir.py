"""Replacing a directory in one step, so that a kill leaves either the old one or the new.

The new directory is filled and synced under a hidden name beside the old, and then the two are
exchanged by one system call. Where the file system cannot exchange, the old one is renamed aside
first, and `put_back` undoes that if the process dies before the second rename.
"""

import contextlib
import errno
import os
import re
import shutil
import uuid
from collections.abc import Collection, Iterator
from pathlib import Path

from rbstorage.errors import StorageFullError, warn
from rbstorage.system import io, libc
from rbstorage.system.locks import try_flock

_AT_FDCWD, _RENAME_NOREPLACE, _RENAME_EXCHANGE = -100, 1, 2
_CANNOT_EXCHANGE = (errno.EINVAL, errno.ENOSYS, errno.EOPNOTSUPP, errno.EPERM)
_NAME_BYTES_KEPT = 160


def _prefix(path: Path) -> str:
    return "." + os.fsdecode(os.fsencode(path.name)[:_NAME_BYTES_KEPT])


def _set_aside(path: Path) -> Path:
    return path.with_name(f"{_prefix(path)}.rbstorage-old")


def _whole_copy(path: Path) -> Path:
    return path.with_name(f"{_prefix(path)}.rbstorage-copy")


def _new_name(path: Path) -> Path:
    return path.with_name(f"{_prefix(path)}.{uuid.uuid4().hex[:8]}.rbstorage-new")


def put_back(path: Path) -> None:
    """Bring the old directory back to `path`, if a kill has left it under another name."""
    if not path.name:
        return
    if _whole_copy(path).is_dir():
        _remove_tree(path)  # It may be half removed already.
        os.rename(_whole_copy(path), path)
    if not os.path.lexists(path) and _set_aside(path).is_dir():
        os.rename(_set_aside(path), path)


def whereabouts(path: Path) -> Path:
    """Where the directory is that `put_back` would leave at `path`. It changes nothing."""
    if path.name and _whole_copy(path).is_dir():
        return _whole_copy(path)
    is_set_aside = path.name and not os.path.lexists(path) and _set_aside(path).is_dir()
    return _set_aside(path) if is_set_aside else path


def name_once_put_back(name: str) -> str:
    """For an entry of a folder. A very long name comes back shortened."""
    hidden = re.fullmatch(r"\.(.+)\.rbstorage-(old|copy)", name)
    return hidden[1] if hidden else name


def _exchange(first: Path, second: Path) -> bool:
    names = os.fsencode(first), os.fsencode(second)
    try:
        libc.renameat2(_AT_FDCWD, names[0], _AT_FDCWD, names[1], _RENAME_EXCHANGE)
    except OSError as error:
        if error.errno not in _CANNOT_EXCHANGE:
            raise OSError(error.errno, error.strerror, str(second)) from None
        return False
    return True


def _remove_tree(root: Path) -> None:
    """Even a checkpoint that was made read-only, which would hold its shards for ever."""
    for folder, _, _ in () if root.is_symlink() else os.walk(root):
        if not os.access(folder, os.W_OK):
            with contextlib.suppress(OSError):
                os.chmod(folder, 0o700)
    shutil.rmtree(root, ignore_errors=True)


def _remove_leftovers(path: Path) -> None:
    """What killed saves left; a save under way holds its directory."""
    pattern = re.compile(re.escape(_prefix(path)) + r"\.[0-9a-f]{8}\.rbstorage-new")
    for name in filter(pattern.fullmatch, os.listdir(path.parent)):
        with contextlib.suppress(OSError), _opened(path.parent / name) as fd:
            if try_flock(fd) is not False:
                _remove_tree(path.parent / name)
    _remove_tree(_set_aside(path))


def _opened(directory: Path) -> io.OpenFile:
    return io.OpenFile(os.open, directory, os.O_RDONLY | os.O_DIRECTORY)


def _sync(path: str | Path) -> None:
    with io.OpenFile(os.open, path, os.O_RDONLY) as fd:
        io.sync(fd)


def _sync_tree(root: Path) -> None:
    for folder, _, names in os.walk(root, topdown=False):
        for path in (Path(folder, name) for name in names):
            if path.is_file() and not path.is_symlink():
                _sync(path)
        _sync(folder)


def _link_or_copy(source: str | Path, target: str | Path) -> None:
    try:
        os.link(source, target, follow_symlinks=False)
    except OSError:
        shutil.copy2(source, target, follow_symlinks=False)


def _others(directory: Path, ours: Collection[str]) -> list[Path]:
    return [directory / name for name in os.listdir(directory) if name not in ours]


def _link_others(old: Path, new: Path, ours: Collection[str]) -> None:
    """Before the swap, so that no kill loses what users keep beside the checkpoint."""
    for entry in _others(old, ours):
        if entry.is_symlink() or not entry.is_dir():
            _link_or_copy(entry, new / entry.name)
            continue
        for folder, _, _ in os.walk(entry):
            if os.path.ismount(folder):
                raise ValueError(
                    f"A checkpoint replaces its whole directory, and {old} holds the mount point "
                    f"{folder}. Save to {old / 'checkpoint'} instead."
                )
        shutil.copytree(entry, new / entry.name, symlinks=True, copy_function=_link_or_copy)


def _move_others(old: Path, new: Path, ours: Collection[str]) -> None:
    """After the swap the entries themselves follow, with whatever was written to them meanwhile."""
    for entry in _others(old, ours):
        copy = new / entry.name
        if copy.is_symlink() or not copy.is_dir():
            os.replace(entry, copy)
        elif not _exchange(entry, copy):
            _move_others(entry, copy, ())


@contextlib.contextmanager
def replacing(path: Path, ours: Collection[str] | None = None) -> Iterator[Path]:
    """Yield an empty directory, which is synced and takes the place of `path` if all goes well.

    Given `ours`, the other entries of `path` are kept.
    """
    staging = _new_name(path)
    try:
        os.makedirs(path.parent, exist_ok=True)
        put_back(path)
        _remove_leftovers(path)
        os.mkdir(staging)
        with _opened(staging) as fd:
            try_flock(fd)
            yield staging
            _sync_tree(staging)
            if ours is not None and path.exists():
                ours = {*ours, *os.listdir(staging)}
                _link_others(path, staging, ours)
                _sync(staging)
        old = _swap(staging, path)
    except BaseException as error:
        _remove_tree(staging)
        if not isinstance(error, OSError):
            raise
        put_back(path)
        if not io.is_no_space(error):
            raise
        raise StorageFullError(
            f"The disk filled up while saving to {path} ({error.strerror}), and nothing has "
            "taken the place of any earlier checkpoint there. Free some disk, or save to another."
        ) from None
    # The new directory is in place, so nothing from here on may make the caller think otherwise.
    try:
        if old is not None and ours is not None:
            _move_others(old, path, ours)
        _sync(path.parent)
    except OSError as error:
        warn(f"{path} is saved, but tidying and syncing its parent directory failed: {error}.")
    finally:
        if old is not None:
            _remove_tree(old)


@contextlib.contextmanager
def creating(path: Path) -> Iterator[Path]:
    """Yield an empty directory, which is synced and becomes `path` if all goes well.

    Raises FileExistsError if anything is at `path`, now or by then.
    """
    os.makedirs(path.parent, exist_ok=True)
    put_back(path)
    if os.path.lexists(path):
        raise FileExistsError(errno.EEXIST, os.strerror(errno.EEXIST), str(path))
    _remove_leftovers(path)
    staging = _new_name(path)
    try:
        os.mkdir(staging)
        with _opened(staging) as fd:
            try_flock(fd)
            yield staging
            _sync_tree(staging)
            _rename_unless_taken(staging, path)
    except BaseException:
        _remove_tree(staging)
        raise
    with contextlib.suppress(OSError):  # The directory is in place, and whole.
        _sync(path.parent)


def _rename_unless_taken(staging: Path, path: Path) -> None:
    names = os.fsencode(staging), os.fsencode(path)
    try:
        libc.renameat2(_AT_FDCWD, names[0], _AT_FDCWD, names[1], _RENAME_NOREPLACE)
        return
    except OSError as error:
        if error.errno not in _CANNOT_EXCHANGE:
            raise OSError(error.errno, error.strerror, str(path)) from None
    # A plain rename replaces an empty directory, so make sure that it is our own.
    os.mkdir(path)
    try:
        os.rename(staging, path)
    except BaseException:
        with contextlib.suppress(OSError):
            os.rmdir(path)
        raise


def _swap(staging: Path, path: Path) -> Path | None:
    """Put `staging` at `path`. Returns where the old directory is now, if there was one."""
    if not os.path.lexists(path):
        os.rename(staging, path)
        return None
    with contextlib.suppress(OSError):
        shutil.copymode(path, staging)
    try:
        return _exchange_or_rename(staging, path)
    except OSError as error:
        if error.errno != errno.EXDEV or os.path.ismount(path):
            raise
    _make_movable(path)
    return _exchange_or_rename(staging, path)


def _exchange_or_rename(staging: Path, path: Path) -> Path:
    if _exchange(staging, path):
        return staging
    os.rename(path, _set_aside(path))
    os.rename(staging, path)
    return _set_aside(path)


def _make_movable(path: Path) -> None:
    """overlayfs cannot rename a directory of an image's layer, so put a copy in its place."""
    copy = _new_name(path)
    shutil.copytree(path, copy, symlinks=True, copy_function=_link_or_copy)
    _sync_tree(copy)
    os.rename(copy, _whole_copy(path))
    put_back(path)
