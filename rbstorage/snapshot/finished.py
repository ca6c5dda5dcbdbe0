"""Rows that no longer change: a checkpoint, what an ended run left, or a copy of a live run's.

Finding them writes nothing to their directory. Of a checkpoint or a closed store it reads only the
metadata and the sizes of the files. A store that was not closed is checked whole, and gives the
rows that `resume` would keep. One whose run is alive is copied, as `live.py` describes.
"""

import contextlib
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

import numpy as np

from rbstorage.errors import CorruptStoreError, warn
from rbstorage.format import files
from rbstorage.format.durability.checksums import NUMBER, steps_before_gaps
from rbstorage.format.manifest import Column
from rbstorage.format.paths import PRIVATE_DIR
from rbstorage.snapshot.damage import check_size
from rbstorage.snapshot.discover import (
    ChangedError,
    Contents,
    contents_of,
    has_store_files,
    is_held,
    open_live,
    state_bytes,
    stores_below,
)
from rbstorage.snapshot.live import ChooseColumns, ChooseRows, LiveCopy, every_row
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


@dataclass(frozen=True)
class Finished:
    root: Path
    snapshot: Snapshot
    # None if every row of the snapshot is kept, and lies where the run put it.
    survivors: Survivors | None
    # The state file, as it was before anything else was read.
    state: bytes
    # The columns that were asked for. A copy has no others.
    columns: Sequence[Column]
    # If `snapshot` is a copy, the store that it was made from. Only its metadata is of use.
    original: Snapshot | None = None

    @classmethod
    def open(cls, path: Path, hold: Callable[["Finished"], T], choose: ChooseColumns = tuple) -> T:
        """Find the store at a user's `path`, and return what `hold` makes of it.

        `hold` opens the files, and raises ChangedError if it came too late. Both then start again.
        """
        return _retried(lambda: hold(cls._find(path, choose)))

    @classmethod
    def _find(cls, path: Path, choose: ChooseColumns) -> "Finished":
        before = paths.identity(path)
        try:
            root = _only_store(path)
        except (OSError, CorruptStoreError):
            if paths.identity(path) != before:
                raise ChangedError.at(path) from None
            raise
        found = cls._copy(root, choose, every_row) if is_held(root) else cls._left(root, choose)
        if found.survivors is not None and found.survivors.dropped_rows:
            warn(f"{found.survivors.describe_loss()}, and are left out.")
        return found

    @classmethod
    def _left(cls, root: Path, choose: ChooseColumns) -> "Finished":
        state = state_bytes(root)
        try:
            snapshot, survivors = _rows_in(Directory(root))
        finally:
            check_still_finished(root, state)  # A change looks like damage.
        return cls(root, snapshot, survivors, state, choose(snapshot.manifest.columns))

    @classmethod
    def copy(
        cls, root: Path, choose: ChooseColumns = tuple, choose_rows: ChooseRows = every_row
    ) -> "Finished":
        """Copy some of the store in `root`, whose run may be alive. The other rows count as lost.

        Raises UnreadableRunError and MemoryError.
        """
        return _retried(lambda: cls._copy(root, choose, choose_rows))

    @classmethod
    def _copy(cls, root: Path, choose: ChooseColumns, choose_rows: ChooseRows) -> "Finished":
        first = open_live(root)
        if first is None or not first.manifest.columns or first.manifest.role == "loading":
            raise _no_rows(Directory(root))
        numbers = [column.number for column in choose(first.manifest.columns)]
        copy = LiveCopy(root, first, [first.manifest.columns[n] for n in numbers], choose_rows)
        survivors = copy.survivors()
        snapshot, kept = survivors.snapshot, None if survivors.is_as_left else survivors
        columns = [snapshot.manifest.columns[number] for number in numbers]
        return cls(root, snapshot, kept, snapshot.state.packed(), columns, copy.run)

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


def _retried(action: Callable[[], T]) -> T:
    for _ in range(_ATTEMPTS - 1):
        with contextlib.suppress(ChangedError):
            return action()
    return action()


def check_still_finished(root: Path, state: bytes) -> None:
    """Raise unless all that was read by name since `state` belongs to one unchanged store."""
    if is_held(root) or state_bytes(root) != state:
        raise ChangedError.at(root)


def _only_store(given: Path) -> Path:
    path = atomic_dir.whereabouts(given)
    if not paths.is_present(path):
        raise FileNotFoundError(f"There is nothing at {given}.")
    if not os.path.isdir(path):
        raise NotADirectoryError(
            f"{given} is a file, but a checkpoint or store is a directory. If it is a data set, "
            "import it with the command `rbstorage convert`."
        )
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
