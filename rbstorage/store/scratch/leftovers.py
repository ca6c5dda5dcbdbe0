"""The temporary stores that dead runs have left behind."""

import contextlib
import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from rbstorage.format import files, owners
from rbstorage.format.paths import LOCK_FILE, MANIFEST_FILES, PRIVATE_DIR
from rbstorage.format.versions import MAX_MANIFEST_BYTES, load_manifest
from rbstorage.snapshot import Folder, manifest_in
from rbstorage.store.scratch.location import TEMPORARY_PREFIX
from rbstorage.system import locks
from rbstorage.system.directory import Directory
from rbstorage.system.held_directory import HeldDirectory

_AS_MKDTEMP_NAMES_IT = re.compile(rf"{TEMPORARY_PREFIX}[a-z0-9_]{{8}}")


def find_leftovers(places: Iterable[Path], *, remove: bool) -> Iterator[tuple[Path, int]]:
    """The path and disk bytes of each such store that is in one of `places`, or is one."""
    for path in _candidates(places):
        directory = _acquire(path)
        if directory is None:
            continue
        with contextlib.closing(directory):
            disk_bytes = files.occupied_bytes(directory)
            if remove:
                files.remove_store(directory)
                directory.remove_lock(and_directory=True)
        yield path, disk_bytes


def _candidates(places: Iterable[Path]) -> Iterator[Path]:
    for place in places:
        names = []
        with contextlib.suppress(OSError):
            names = sorted(os.listdir(place))
        for path in (place, *(place / name for name in names)):
            if path.name.startswith(TEMPORARY_PREFIX) and not _is_linked(path):
                yield path


def _is_linked(root: Path) -> bool:
    return os.path.islink(root) or os.path.islink(root / PRIVATE_DIR)


def _is_temporary(directory: Directory) -> bool:
    if not files.our_files(directory):
        return _AS_MKDTEMP_NAMES_IT.fullmatch(directory.path.name) is not None
    if manifest := manifest_in(directory):
        return manifest.role == "temporary"
    # A run that dies on a full disk may leave manifests but no state.
    roles = set()
    for name in MANIFEST_FILES:
        with contextlib.suppress(ValueError):
            roles.add(load_manifest(Folder(directory).read(name, 0, MAX_MANIFEST_BYTES)).role)
    return roles == {"temporary"}


def _acquire(path: Path) -> HeldDirectory | None:
    """Lock a dead run's temporary store. Without working locks, no run is known to be dead."""
    with contextlib.suppress(OSError):
        if _is_temporary(Directory(path)):
            directory = HeldDirectory.open(path, LOCK_FILE, create=False)
            fd = directory.lock.fd
            owner = owners.possible_owner(fd, flock_works=True, is_shared=False)
            is_free = locks.try_flock(fd) and not owners.may_be_alive(fd, owner)
            # A run may have resumed it, and made it its own, since the first look.
            if is_free and not directory.is_lost() and _is_temporary(directory):
                return directory
    return None
