"""What `save` and `resume` do for every front end: where a checkpoint may go, and whether a run
goes on from its checkpoint or from its store."""

import abc
import contextlib
import functools
import os
import sys
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from rbstorage.errors import CorruptStoreError, fault_of, printable, warn
from rbstorage.format.durability.checksums import NUMBER, lead_in_latest_rows
from rbstorage.format.history import History
from rbstorage.format.paths import (
    BUFFER_DIGESTS_FILE,
    BUFFER_METADATA,
    PRIVATE_DIR,
    SNAPSHOT_DIR,
    TORCHRL_ENTRIES,
)
from rbstorage.snapshot import (
    Contents,
    LostStoreError,
    Snapshot,
    Survivors,
    contents_of,
    has_store_files,
    saved_rows_below,
    stored_records,
    stores_below,
)
from rbstorage.store import Store
from rbstorage.system import atomic_dir, paths

# What a checkpoint replaces in its directory, and where in it the rows are.
CHECKPOINT_ENTRIES = TORCHRL_ENTRIES | {BUFFER_DIGESTS_FILE}
ROWS_DIR = Path("storage", SNAPSHOT_DIR)

_BUFFERS = (Contents.BUFFER, Contents.STOCK_BUFFER)
_STORAGES = (Contents.STORAGE, Contents.STOCK_STORAGE)


class SavesItself(abc.ABC):
    """A buffer that is not torchrl's own. `save` and `resume` leave the work to it."""

    @abc.abstractmethod
    def save(self, path: paths.StrPath) -> None: ...

    @abc.abstractmethod
    def resume(
        self, checkpoint: paths.StrPath | None = None, *, truncate: bool | None = None
    ) -> int: ...


def check_target(path: Path, stores: Sequence[Store]) -> None:
    """Raise unless a checkpoint may replace what is at `path`."""
    holds_store = any(store.is_inside(path) for store in stores)
    if os.path.ismount(path) or holds_store or Path.cwd().is_relative_to(path):
        raise ValueError(
            f"A checkpoint replaces its whole directory, and {path} is a mount point or holds the "
            f"working directory or scratch_dir. Save to {path / 'checkpoint'} instead."
        )
    if not paths.is_present(path):
        return
    if not os.path.isdir(path):
        raise NotADirectoryError(f"{path} is a file, but a checkpoint is a directory.")
    names = set(os.listdir(path))
    if BUFFER_METADATA not in names and (taken := sorted(names & CHECKPOINT_ENTRIES)):
        raise FileExistsError(
            f"{path} is no checkpoint, yet has the entries {taken}, which one would replace. "
            "Remove them, or save to another path."
        )


def note_checkpoint(store: Store, path: Path) -> None:
    """Tell the store of a checkpoint that is now in its final place."""
    store.track_checkpoint(path)
    store.warn_if_ring_cannot_turn(path)


class SavedRows:
    """The rows of a buffer's checkpoint, as far as choosing between it and a store needs them."""

    def __init__(self, path: Path) -> None:
        self.path = path

    @functools.cached_property
    def snapshot(self) -> Snapshot:
        return Snapshot.open(self.path / ROWS_DIR)

    @functools.cached_property
    def history(self) -> History:
        """It is unknown for a stock checkpoint, or a damaged one."""
        with contextlib.suppress(CorruptStoreError, OSError):
            return self.snapshot.manifest.history
        return History()

    def numbers(self, width: int) -> np.ndarray:
        """Return the write number of each row."""
        return stored_records(self.snapshot)[:, NUMBER].astype(np.int64)

    def is_behind(self, found: Survivors) -> bool:
        """By their history, or else by which has more of the rows that a full ring would hold."""
        ours, theirs = found.snapshot.manifest.history, self.history
        if theirs.supersedes(ours):
            return False
        if ours.supersedes(theirs) and ours.times_emptied > theirs.times_emptied:
            return True
        if not found.kept_rows:
            return False
        try:
            numbers = self.numbers(found.width)
        except CorruptStoreError:
            return True
        capacity = found.snapshot.manifest.max_rows
        return lead_in_latest_rows(found.numbers, found.rows_written, numbers, capacity) >= 0

    def describe(self, found: Survivors) -> str:
        ours, theirs = found.snapshot.manifest.history, self.history
        rows = _count(found.kept_rows, found.rows_written)
        if ours.origin and theirs.origin and ours.origin != theirs.origin:
            return f"an unrelated run's {rows}"
        return f"an earlier run's {rows}" if theirs.started > ours.started else rows


class Restart(abc.ABC):
    """One call of `resume`. A front end says how its buffer gets its rows and state."""

    def __init__(self, store: Store, truncate: bool | None) -> None:
        if truncate not in (None, True, False):
            raise ValueError(f"truncate must be True, False or None, not {truncate!r}.")
        self._store, self._truncate = store, truncate

    @abc.abstractmethod
    def _load(self, checkpoint: Path) -> None:
        """Give the buffer the checkpoint's rows and state, or raise and change nothing."""

    @abc.abstractmethod
    def _go_on_with(self, found: Survivors, saved: SavedRows | None) -> bool:
        """Have the store take `found` up. Return whether the buffer got its state from `saved`."""

    @abc.abstractmethod
    def _check_rows(self, snapshot: Snapshot) -> None:
        """Raise if the buffer cannot use such rows."""

    def _saved_rows(self, checkpoint: Path) -> SavedRows:
        return SavedRows(checkpoint)

    def _state_outside_rows(self) -> str | None:
        """Return the name of a part of the buffer whose state only a checkpoint has, if any."""
        return None

    def run(self, checkpoint: paths.StrPath | None) -> None:
        if checkpoint is not None and not paths.as_text(checkpoint):
            raise ValueError(f"checkpoint must be a path or None, not {checkpoint!r}.")
        if checkpoint is None and self._store.options.scratch_dir is None:
            raise ValueError(
                "rbstorage.resume needs a storage that was given a scratch_dir, or a checkpoint."
            )
        if checkpoint is None and (part := self._state_outside_rows()):
            raise TypeError(
                f"The state of a {part} is not in the store, so it cannot be resumed. Use "
                "rbstorage.save, and give rbstorage.resume the checkpoint."
            )
        try:
            if checkpoint is None:
                self._from_store()
            else:
                path = paths.resolved(paths.expanded(checkpoint))
                is_saved = _is_checkpoint(path)
                if not is_saved:
                    check_target(path, [self._store])  # Now, and not at the first save.
                self._from_store_or(path, is_saved)
        finally:
            self._store.let_others_in()

    def _from_store(self) -> None:
        try:
            found = self._survivors()
        except CorruptStoreError as error:
            raise _refusal(error) from None
        self._take_up(found)

    def _from_store_or(self, checkpoint: Path, is_saved: bool) -> None:
        found, why_not = None, ""
        try:
            found = self._survivors_if_usable(is_saved)
        except CorruptStoreError as error:
            if not is_saved and not isinstance(error, LostStoreError):
                raise _refusal(error) from None
            why_not = f" The store was of no use, and is replaced: {fault_of(error)}"
        kept, saved = found.kept_rows if found else 0, self._saved_rows(checkpoint)
        if is_saved and not (found and saved.is_behind(found)):
            try:
                with self._store.replacing_earlier_store():
                    self._load(checkpoint)
                    self._store.claim()  # A checkpoint of no rows has not done so.
            except CorruptStoreError as error:
                if not kept or self._store.has_files:
                    raise
                warn(f"The checkpoint cannot be loaded: {fault_of(error)}")
                found, is_saved = self._survivors(salvage=True), False
            else:
                if found and kept:
                    why_not = f" It replaces {saved.describe(found)} in {self._store.root}."
                _say(f"loaded {self._rows()} from the checkpoint {checkpoint}.{why_not}")
                return
        with self._store.replacing_earlier_store():
            has_state = self._take_up(found, saved if is_saved else None)
        if kept:
            state = f", with the rest of the buffer's state from {checkpoint}" * has_state
            _say(f"resumed {self._rows()} from {self._store.root}{state}.")
        elif is_saved:
            _say(f"starts empty: the buffer was emptied after {checkpoint} was saved.")
        else:
            _say(f"found no rows, and no checkpoint at {checkpoint}, so it starts empty.{why_not}")

    def _rows(self) -> str:
        store = self._store
        return _count(store.length - store.length % store.schema.width, store.rows_written)

    def _survivors_if_usable(self, is_saved: bool) -> Survivors | None:
        # The sound rows of a damaged store may well be more than an old checkpoint has.
        found = self._survivors(salvage=is_saved, has_checkpoint=is_saved)
        if found is None or not found.kept_rows or not (part := self._state_outside_rows()):
            return found
        reason = f"does not hold the state of a {part}."
        if not is_saved:
            raise RuntimeError(
                f"There is no checkpoint at that path, and {self._store.root} {reason} Nothing was "
                "changed. Correct the path, or remove that directory to start afresh."
            )
        raise LostStoreError(f"It {reason}")

    def _survivors(
        self, *, salvage: bool = False, has_checkpoint: bool = False
    ) -> Survivors | None:
        found, root = self._store.find_survivors(salvage=salvage), self._store.root
        if found is not None:
            self._check_rows(found.snapshot)
        elif not self._store.has_files:
            _refuse_other_rows(root, has_checkpoint)
        return found

    def _take_up(self, found: Survivors | None, saved: SavedRows | None = None) -> bool:
        """Returns whether the buffer has got its state from `saved`."""
        store = self._store
        if found is None:
            if store.options.scratch_dir is not None:
                store.claim()
            return False
        try:
            has_state = self._go_on_with(found, saved)
        except BaseException:
            if store.has_files:
                store.abandon()  # The buffer does not know of the rows, and would overwrite them.
            raise
        if found.dropped_rows:
            warn(_loss(found))
        return has_state


def _refuse_other_rows(scratch_dir: Path, has_checkpoint: bool) -> None:
    """Starting empty beside rows that the user has pointed at would look like their loss."""
    contents = contents_of(scratch_dir)
    if contents in _STORAGES and contents_of(scratch_dir.parent) in _BUFFERS:
        scratch_dir, contents = scratch_dir.parent, contents_of(scratch_dir.parent)
    if contents in (*_BUFFERS, *_STORAGES):
        raise RuntimeError(
            f"scratch_dir is a checkpoint, so choose another. {contents.describe(scratch_dir)}"
        )
    if has_checkpoint:
        return
    advice = "To start afresh, choose another scratch_dir."
    if contents is Contents.TENSORDICT:
        raise ValueError(f"No row can be resumed. {contents.describe(scratch_dir)} {advice}")
    # A run under torchrun has its store one folder further down than one that is started alone.
    top = scratch_dir.parent if scratch_dir.name.startswith("rank-") else scratch_dir
    for root in stores_below(top):
        is_this_layout = root.parent == scratch_dir.parent and root != top
        if root != scratch_dir and not is_this_layout and has_store_files(root):
            raise ValueError(
                f"{scratch_dir} has no rows, but {root} has those of a run that was started in "
                f"another way. Nothing was changed. Start this run in that way. {advice}"
            )


def _is_checkpoint(path: Path) -> bool:
    """False where nothing has been saved yet. Raises if `path` is something else."""
    atomic_dir.put_back(path)
    if paths.is_present(path) and not os.path.isdir(path):
        raise NotADirectoryError(f"{path} is a file, but a checkpoint is a directory.")
    contents = contents_of(path)
    if contents is Contents.OTHER and paths.is_present(path / PRIVATE_DIR):
        contents = Contents.SCRATCH_DIR  # Nothing is written yet, but a run will.
    if contents not in (*_BUFFERS, Contents.OTHER):
        raise ValueError(contents.describe(path))
    if contents is Contents.OTHER and (found := saved_rows_below(path)) is not None:
        raise ValueError(
            f"{path} is not a checkpoint of rbstorage.save, but {found} in it holds saved rows. "
            "Nothing was changed. If those are this buffer's, load them in the way that they were "
            "saved, or pass that directory. Otherwise choose another path."
        )
    return contents in _BUFFERS


def _count(rows: int, rows_written: int) -> str:
    return f"{rows:,} rows ({rows_written:,} written so far)"


def _refusal(error: CorruptStoreError) -> CorruptStoreError:
    return CorruptStoreError(
        f"{fault_of(error)} Nothing was changed. Give rbstorage.resume a checkpoint to fall back "
        "on, or start afresh in another scratch_dir."
    )


def _loss(found: Survivors) -> str:
    order = " and renumbered, oldest first" if found.must_move else ""
    others = f" The other {found.kept_rows:,} are kept{order}." if found.kept_rows else ""
    return f"{found.describe_loss()}, and are dropped.{others}"


def _say(sentence: str) -> None:
    print(printable(f"rbstorage {sentence}"), file=sys.stderr, flush=True)
