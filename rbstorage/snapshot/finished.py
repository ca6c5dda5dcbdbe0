"""The rows of a store that nothing writes to: a checkpoint, or what an ended run left.

Finding them writes nothing. Of a checkpoint or a closed store it reads only the metadata and the
sizes of the files. A store that was not closed is checked whole, and gives the rows that `resume`
would keep.
"""

import contextlib
import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

import numpy as np

from rbstorage.errors import CorruptStoreError, warn
from rbstorage.format import files
from rbstorage.format.durability.checksums import NUMBER, steps_before_gaps
from rbstorage.format.paths import PRIVATE_DIR
from rbstorage.snapshot.damage import check_size
from rbstorage.snapshot.discover import (
    Contents,
    contents_of,
    has_store_files,
    is_held,
    state_bytes,
    stores_below,
)
from rbstorage.snapshot.metadata import manifest_in
from rbstorage.snapshot.row_checks import stored_records
from rbstorage.snapshot.snapshot import Snapshot
from rbstorage.snapshot.survivors import Left, Survivors
from rbstorage.system import atomic_dir, paths
from rbstorage.system.directory import Directory

_OURS = (Contents.BUFFER, Contents.STORAGE, Contents.SNAPSHOT, Contents.SCRATCH_DIR)
# A save that swaps the directory while it is being opened costs one.
_ATTEMPTS = 5

T = TypeVar("T")


class ChangedError(RuntimeError):
    """The store was saved again, or resumed, while it was being read."""


@dataclass(frozen=True)
class Finished:
    root: Path
    snapshot: Snapshot
    # None if every row of the snapshot is kept, and lies where the run put it.
    survivors: Survivors | None
    # The state file, as it was before anything else was read.
    state: bytes

    @classmethod
    def open(cls, path: Path, hold: Callable[["Finished"], T]) -> T:
        """Find the store at a user's `path`, and return what `hold` makes of it.

        `hold` opens the files, and raises ChangedError if it came too late. Both then start again.
        """
        for _ in range(_ATTEMPTS - 1):
            with contextlib.suppress(ChangedError):
                return hold(cls._find(path))
        return hold(cls._find(path))

    @classmethod
    def _find(cls, path: Path) -> "Finished":
        before = paths.identity(path)
        try:
            root = _only_store(path)
        except (OSError, CorruptStoreError):
            if paths.identity(path) != before:
                raise _changed_error(path) from None
            raise
        state = state_bytes(root)
        refuse_if_live(root)
        try:
            snapshot, survivors = _rows_in(Directory(root))
        except CorruptStoreError:
            check_still_finished(root, state)  # A change looks like damage.
            raise
        check_still_finished(root, state)
        if survivors is not None and survivors.dropped_rows:
            warn(f"{survivors.describe_loss()}, and are left out.")
        return cls(root, snapshot, survivors, state)

    @property
    def steps_oldest_first(self) -> np.ndarray:
        """The time steps that are kept."""
        if self.survivors is not None:
            return self.survivors.steps
        width = self.snapshot.manifest.width
        return self.snapshot.oldest_first()[::width] // width

    @property
    def before_gaps(self) -> np.ndarray:
        """The positions in `steps_oldest_first` of those whose next step is lost."""
        if self.survivors is not None:
            return steps_before_gaps(
                self.survivors.numbers,
                self.survivors.rows_written,
                self.snapshot.manifest.history.restarts,
            )
        numbers = stored_records(self.snapshot)[:, NUMBER].reshape(-1, self.snapshot.manifest.width)
        return steps_before_gaps(
            numbers[self.steps_oldest_first],
            self.snapshot.tally.rows_written,
            self.snapshot.manifest.history.restarts,
        )


def refuse_if_live(root: Path) -> None:
    if is_held(root):
        raise RuntimeError(
            f"{root} is the scratch_dir of a run that is still alive, and its rows may change at "
            "any moment. Have the run call rbstorage.save(rb, path), and read that path. Or close "
            "its storage first."
        )


def check_still_finished(root: Path, state: bytes) -> None:
    """Raise unless all that was read by name since `state` belongs to one unchanged store."""
    refuse_if_live(root)
    if state_bytes(root) != state:
        raise _changed_error(root)


def _changed_error(path: Path) -> ChangedError:
    return ChangedError(f"{path} was written again while it was being read. Read it anew.")


def _only_store(given: Path) -> Path:
    path = atomic_dir.whereabouts(given)
    if not paths.is_present(path):
        raise FileNotFoundError(f"There is nothing at {given}.")
    if not os.path.isdir(path):
        raise NotADirectoryError(f"{given} is a file, but a checkpoint or store is a directory.")
    path = paths.resolved(path)
    path = path.parent if path.name == PRIVATE_DIR else path
    contents = contents_of(path)
    if contents not in (*_OURS, Contents.OTHER):
        raise ValueError(contents.describe(given))
    roots = [root for root in stores_below(path) if has_store_files(root) or is_held(root)]
    if len(roots) == 1 or path in roots:
        return roots[0]
    if roots:
        raise ValueError(
            f"{given} holds {len(roots):,} stores, such as {roots[0]}. Give one of them, or merge "
            "them: `rbstorage convert` takes several."
        )
    if contents is not Contents.OTHER:
        raise CorruptStoreError(f"The files of the rows in {given} are missing.")
    inside = (path / name for name in sorted(os.listdir(path)))
    found = [str(each) for each in inside if _may_be_meant(each)]
    hint = f" Try {' or '.join(found[:3])}." if found else ""
    raise FileNotFoundError(contents.describe(given) + hint)


def _may_be_meant(path: Path) -> bool:
    try:
        return not path.name.startswith(".") and contents_of(path) in _OURS
    except OSError:
        return False


def _rows_in(directory: Directory) -> tuple[Snapshot, Survivors | None]:
    if files.has_previous(directory):
        raise CorruptStoreError(
            f"A run was killed while it replaced the rows in {directory.path}. They are still "
            "there: rbstorage.resume puts them back."
        )
    manifest = manifest_in(directory)
    is_checkpoint = manifest is not None and manifest.role == "checkpoint"
    left = None if is_checkpoint else Left(directory)
    if left is not None and left.is_blank:
        raise _no_rows(directory)
    if left is None or left.is_closed_whole:
        snapshot, survivors = Snapshot.open(directory.path), None
        for item in snapshot.on_disk:
            check_size(snapshot, item)
    else:
        survivors = left.survivors()
        snapshot = survivors.snapshot
    if not snapshot.manifest.columns:
        raise _no_rows(directory)
    return snapshot, None if survivors is None or survivors.is_as_left else survivors


def _no_rows(directory: Directory) -> ValueError:
    return ValueError(f"{directory.path} has no rows to read: none had been written to the buffer.")
