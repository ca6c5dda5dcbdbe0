"""What a directory holds: its kind, its stores, and whether a run may be changing them."""

import contextlib
import enum
import os
import re
import time
import zipfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TypeVar

from rbstorage.errors import CorruptStoreError
from rbstorage.format import files, owners
from rbstorage.format.paths import (
    BUFFER_METADATA,
    LOCK_FILE,
    PRIVATE_DIR,
    SNAPSHOT_DIR,
    STATE_FILE,
    STOCK_METADATA,
    ZARR_METADATA,
)
from rbstorage.format.state import STATE_BYTES
from rbstorage.snapshot.metadata import manifest_in
from rbstorage.snapshot.snapshot import Snapshot
from rbstorage.snapshot.sources import Folder
from rbstorage.system import paths
from rbstorage.system.directory import Directory

T = TypeVar("T")

_RANK = re.compile(r"(rank|shard)-\d+")
# Ranks and shards, the parts of a buffer's checkpoint, and the members of an ensemble.
_ON_THE_WAY = re.compile(rf"{_RANK.pattern}|storage|{SNAPSHOT_DIR}|\d+")
_LONGEST_METADATA_BYTES = 2**22
_DEEPEST_SEARCH = 5
_ATTEMPTS = 200
_STILL_ATTEMPTS = 10
PAUSE_SECONDS = 0.01

_IMPORT = "Make a checkpoint of it with the command `rbstorage convert`"


class ChangedError(RuntimeError):
    """The store was saved again, resumed or replaced while it was being read."""

    @classmethod
    def at(cls, path: Path) -> "ChangedError":
        return cls(f"{path} was written again while it was being read. Read it anew.")


class Contents(enum.Enum):
    """The kinds of directory that users mix up. Each value says what it is, and what reads it."""

    BUFFER = (
        "is the checkpoint of a whole buffer. Load it with rb.loads or rbstorage.resume(rb, path), "
        "or read it with rbstorage.open"
    )
    STORAGE = (
        "holds a saved storage, but no sampler or writer. Load its rows with rb.storage.loads, or "
        "read them with rbstorage.open"
    )
    SNAPSHOT = (
        "is only the inner folder of a checkpoint. Load the directory that was saved to, or read "
        "this one with rbstorage.open"
    )
    SCRATCH_DIR = (
        "is a scratch_dir, not a checkpoint. To go on writing, make it the scratch_dir of a "
        "storage and call rbstorage.resume(rb). To read it, call rbstorage.open"
    )
    STOCK_BUFFER = (
        "is the checkpoint of a buffer on a stock storage. Load it with rb.loads, or make it one "
        "that rbstorage.open reads with the command `rbstorage convert`"
    )
    STOCK_STORAGE = (
        "holds a saved stock storage, but no sampler or writer. Load its rows with "
        "rb.storage.loads, or make it a checkpoint that rbstorage.open reads with the command "
        "`rbstorage convert`"
    )
    TENSORDICT = (
        f"holds a memory-mapped TensorDict. {_IMPORT}. If it is a stock scratch_dir, give len(rb) "
        "with --rows, or convert what rb.dumps wrote"
    )
    ZARR = f"is a Zarr group of other arrays than a store's. {_IMPORT}"
    OTHER = "holds no checkpoint and no store"

    def describe(self, path: Path) -> str:
        return f"{path} {self.value}."


def contents_of(path: Path) -> Contents:
    """By the names in it alone, so a damaged directory is still what it was."""

    def has(*names: str) -> bool:
        return any(paths.is_present(path / name) for name in names)

    if has(f"storage/{STOCK_METADATA}"):
        return Contents.STOCK_BUFFER
    if has(f"storage/{SNAPSHOT_DIR}", BUFFER_METADATA):
        return Contents.BUFFER
    if has(STOCK_METADATA):
        return Contents.STOCK_STORAGE
    if has(SNAPSHOT_DIR):
        return Contents.STORAGE
    if os.path.isdir(path) and any(map(has_store_files, stores_below(path))):
        manifest = manifest_in(Directory(path))
        is_saved = manifest.role == "checkpoint" if manifest else path.name == SNAPSHOT_DIR
        if is_saved or has(PRIVATE_DIR) or any(_RANK.fullmatch(n) for n in os.listdir(path)):
            return Contents.SNAPSHOT if is_saved else Contents.SCRATCH_DIR
    if b'"_type"' in Folder(Directory(path)).read("meta.json", 0, _LONGEST_METADATA_BYTES):
        return Contents.TENSORDICT
    return Contents.ZARR if has(ZARR_METADATA, ".zgroup") else Contents.OTHER


def no_checkpoint_error(path: Path) -> FileNotFoundError:
    """For a call that needs another kind of directory."""
    if not paths.is_present(path):
        return FileNotFoundError(f"There is no checkpoint at {path}.")
    return FileNotFoundError(contents_of(path).describe(path))


def saved_rows_below(path: Path) -> Path | None:
    """A checkpoint or a store at some depth in `path`, or an archive of torchrl's with a buffer."""
    folders = [path] if os.path.isdir(path) else []
    for _ in range(_DEEPEST_SEARCH):
        entries = [folder / name for folder in folders for name in sorted(_visible_names(folder))]
        for entry in entries:
            if entry.name in (BUFFER_METADATA, SNAPSHOT_DIR, STOCK_METADATA):
                return entry.parent
            if entry.name == PRIVATE_DIR and has_store_files(entry.parent):
                return entry.parent
            if os.path.isfile(entry) and _is_torchrl_archive(entry):
                return entry
        folders = [each for each in entries if os.path.isdir(each)]
    return None


def _visible_names(folder: Path) -> list[str]:
    """A save that was cut off leaves a hidden folder, which is no checkpoint."""
    with contextlib.suppress(OSError):
        return [name for name in os.listdir(folder) if not name.startswith(".")]
    return []


def _is_torchrl_archive(file: Path) -> bool:
    with contextlib.suppress(OSError, zipfile.BadZipFile), zipfile.ZipFile(file) as archive:
        return any(name.endswith(BUFFER_METADATA) for name in archive.namelist())
    return False


def has_store_files(root: Path) -> bool:
    """A storage that is made and never written to leaves only a lock file."""
    return bool(files.our_files(Directory(root))) or files.has_previous(Directory(root))


def stores_below(folder: Path) -> Iterator[Path]:
    if os.path.isdir(folder / PRIVATE_DIR):
        yield folder
    names = filter(_ON_THE_WAY.fullmatch, os.listdir(folder))
    for child in (folder / name for name in sorted(names, key=lambda name: (len(name), name))):
        if os.path.isdir(child) and not os.path.islink(child):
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
                if not before and (was_held or not has_store_files(root)):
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
