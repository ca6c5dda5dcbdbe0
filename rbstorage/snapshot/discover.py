"""Finding the stores under a directory, and reading one that a run may be changing."""

import contextlib
import re
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TypeVar

from rbstorage.errors import CorruptStoreError
from rbstorage.format import files, owners
from rbstorage.format.paths import LOCK_FILE, PRIVATE_DIR, SNAPSHOT_DIR, STATE_FILE
from rbstorage.format.state import STATE_BYTES
from rbstorage.snapshot.snapshot import Snapshot
from rbstorage.snapshot.sources import Folder
from rbstorage.system import paths
from rbstorage.system.directory import Directory

T = TypeVar("T")

# Ranks, the parts of a buffer's checkpoint, and the members of an ensemble.
_ON_THE_WAY = re.compile(rf"rank-\d+|storage|{SNAPSHOT_DIR}|\d+")
_ATTEMPTS = 200
_STILL_ATTEMPTS = 10
PAUSE_SECONDS = 0.01


def stores_below(folder: Path) -> Iterator[Path]:
    if paths.is_directory(folder / PRIVATE_DIR):
        yield folder
    names = filter(_ON_THE_WAY.fullmatch, paths.names_in(folder))
    for child in (folder / name for name in sorted(names, key=lambda name: (len(name), name))):
        if paths.is_directory(child) and not paths.is_link(child):
            yield from stores_below(child)


def is_held(root: Path) -> bool:
    """Whether a live run holds the store in `root`."""
    try:
        lock = Directory(root).open_to_read(LOCK_FILE)
    except (FileNotFoundError, NotADirectoryError):
        return False
    with contextlib.closing(lock):
        return owners.is_in_use(lock.fd)


def state_bytes(root: Path) -> bytes:
    """They differ after every write, and whenever a shard comes or goes."""
    return Folder(Directory(root)).read(STATE_FILE, 0, STATE_BYTES)


def read_live(root: Path, action: Callable[[Snapshot], T]) -> T | None:
    """`action` on the store as it is; None if it has no metadata yet, or none just now.

    A reader takes no lock, so a failure is believed only when nothing moves, or when it persists.
    """
    still = 0
    for attempts_left in reversed(range(_ATTEMPTS)):
        before, was_held = state_bytes(root), is_held(root)
        try:
            return action(Snapshot.open(root))
        except CorruptStoreError:
            still = still + 1 if state_bytes(root) == before else 0
            if still >= (_STILL_ATTEMPTS if was_held else 1) or not attempts_left:
                if not before and (was_held or not files.our_files(Directory(root))):
                    break
                raise
        time.sleep(PAUSE_SECONDS)
    return None


def open_live(root: Path) -> Snapshot | None:
    return read_live(root, lambda snapshot: snapshot)


def status_of(root: Path, snapshot: Snapshot | None) -> str:
    if snapshot is not None and snapshot.manifest.role == "checkpoint":
        return "checkpoint"
    if is_held(root):
        return "live"
    if snapshot is None:
        return "unwritten"
    return "closed" if snapshot.is_clean else "interrupted"
