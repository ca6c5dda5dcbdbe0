"""The temporary stores that dead runs have left behind."""

import contextlib
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from rbstorage.format import files
from rbstorage.format.paths import LOCK_FILE, MANIFEST_FILES, PRIVATE_DIR
from rbstorage.format.versions import MAX_MANIFEST_BYTES, load_manifest
from rbstorage.snapshot import Folder, manifest_in
from rbstorage.store.location import TEMPORARY_PREFIX, Location
from rbstorage.system import locks, paths
from rbstorage.system.directory import Directory

_AS_MKDTEMP_NAMES_IT = re.compile(rf"{TEMPORARY_PREFIX}[a-z0-9_]{{8}}")


def find_leftovers(places: Iterable[Path], *, remove: bool) -> Iterator[tuple[Path, int]]:
    """The path and disk bytes of each such store that is in one of `places`, or is one."""
    for directory in map(Directory, _candidates(places)):
        location = _acquire(directory)
        if location is None:
            continue
        try:
            disk_bytes = files.occupied_bytes(directory)
            if remove:
                location.remove_store()
        finally:
            location.lock.close()
        yield directory.path, disk_bytes


def _candidates(places: Iterable[Path]) -> Iterator[Path]:
    for place in places:
        names = []
        with contextlib.suppress(OSError):
            names = sorted(paths.names_in(place))
        for path in (place, *(place / name for name in names)):
            if path.name.startswith(TEMPORARY_PREFIX) and not _is_linked(path):
                yield path


def _is_linked(root: Path) -> bool:
    return paths.is_link(root) or paths.is_link(root / PRIVATE_DIR)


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


def _acquire(directory: Directory) -> Location | None:
    """Lock a dead run's temporary store. Without working locks, no run is known to be dead."""
    with contextlib.suppress(OSError):
        if _is_temporary(directory):
            lock = directory.open_lock(LOCK_FILE, create=False)
            # A run may have resumed it, and made it its own, since the first look.
            if (
                locks.try_flock(lock.fd, if_unsupported=False)
                and directory.is_still(LOCK_FILE, lock)
                and _is_temporary(directory)
            ):
                return Location(directory, lock, runs=1, is_new=True)
    return None
