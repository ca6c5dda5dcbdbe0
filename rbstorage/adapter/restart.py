"""What `rbstorage.resume` does: choose between the store and a checkpoint, and go on from it."""

import contextlib
import sys
from pathlib import Path
from typing import Any

import numpy as np
from torchrl.data import RoundRobinWriter

from rbstorage.adapter.compat import buffers, catch_up
from rbstorage.adapter.compat.priorities import Priorities, has_priorities, saved_priorities
from rbstorage.adapter.episodes import end_flags, marks_of
from rbstorage.adapter.stock import stock_numbers
from rbstorage.adapter.storage import SafeMemmapStorage
from rbstorage.adapter.tree import check_containers
from rbstorage.errors import CorruptStoreError, fault_of, warn
from rbstorage.format.durability.checksums import CHECKSUM, NUMBER, lead_in_latest_rows
from rbstorage.format.history import History
from rbstorage.format.paths import PRIVATE_DIR, SNAPSHOT_DIR, STOCK_METADATA
from rbstorage.snapshot import (
    Contents,
    LostStoreError,
    Snapshot,
    Survivors,
    check_buffer_files,
    contents_of,
    stored_records,
    true_records,
)
from rbstorage.system import atomic_dir, paths

_BUFFERS = (Contents.BUFFER, Contents.STOCK_BUFFER)
_STORAGES = (Contents.STORAGE, Contents.STOCK_STORAGE)


class Restart:
    """One call of `resume`."""

    def __init__(self, rb: Any, storage: SafeMemmapStorage) -> None:
        self._rb, self._storage, self._store = rb, storage, storage._store

    def from_store(self) -> None:
        try:
            found = self._survivors()
        except CorruptStoreError as error:
            raise _refusal(error) from None
        self._take_up(found)

    def from_store_or(self, checkpoint: Path, is_saved: bool) -> None:
        found, why_not = None, ""
        try:
            found = self._survivors_if_usable(is_saved)
        except CorruptStoreError as error:
            if not is_saved and not isinstance(error, LostStoreError):
                raise _refusal(error) from None
            why_not = f" The store was of no use, and is replaced: {fault_of(error)}"
        kept = found.kept_rows if found else 0
        if is_saved and not (found and _store_is_ahead(found, checkpoint)):
            try:
                self._load(checkpoint)
            except CorruptStoreError as error:
                if not kept or self._store.has_files:
                    raise
                warn(f"The checkpoint cannot be loaded: {fault_of(error)}")
            else:
                if found and kept:
                    why_not = f" It replaces {_describe(found, checkpoint)} in {self._store.root}."
                _say(f"loaded {self._rows()} from the checkpoint {checkpoint}.{why_not}")
                return
            is_saved = False
        with self._store.replacing_earlier_store():
            restored = self._take_up(found, checkpoint if is_saved else None)
        if kept:
            _say(f"resumed {self._rows()} from {self._store.root}{restored}.")
        elif is_saved:
            _say(f"starts empty: the buffer was emptied after {checkpoint} was saved.")
        else:
            _say(f"found no rows, and no checkpoint at {checkpoint}, so it starts empty.{why_not}")

    def _rows(self) -> str:
        return _count(len(self._storage), self._store.rows_written)

    def _survivors_if_usable(self, is_saved: bool) -> Survivors | None:
        # The sound rows of a damaged store may well be more than an old checkpoint has.
        found = self._survivors(salvage=is_saved)
        if found is None or isinstance(self._rb.writer, RoundRobinWriter):
            return found
        reason = f"does not hold the state of a {type(self._rb.writer).__name__}."
        if not is_saved and found.kept_rows and found.snapshot.is_clean:
            # A run that ends in good order has saved, so the path is probably mistyped.
            raise RuntimeError(
                f"There is no checkpoint at that path, and {self._store.root} {reason} Nothing was "
                "changed. Correct the path, or remove that directory to start afresh."
            )
        raise LostStoreError(f"It {reason}")

    def _survivors(self, *, salvage: bool = False) -> Survivors | None:
        found, root = self._store.find_survivors(salvage=salvage), self._store.root
        if found is not None:
            check_containers(found.snapshot)
        elif not self._store.has_files:
            _refuse_other_rows(root)
        return found

    def _load(self, checkpoint: Path) -> None:
        with self._store.replacing_earlier_store():
            self._rb.loads(checkpoint)
            self._store.claim()  # A checkpoint of no rows has not done so.

    def _take_up(self, found: Survivors | None, checkpoint: Path | None = None) -> str:
        """Returns what was restored from the checkpoint, as the end of a sentence."""
        if found is None:
            if self._storage._options.scratch_dir is not None:
                self._store.claim()
            return ""
        rb, columns = self._rb, found.snapshot.manifest.columns
        marks, priorities = marks_of(columns), None
        if buffers.is_consuming(rb):
            # It replaces any rows, so a gap in their numbers is no loss.
            marks = marks._replace(end_flags=())
        if checkpoint is not None:
            priorities = self._restore_parts(found, checkpoint)
        with buffers.locked(rb):
            self._store.take_up(found, marks)
            if found.kept_rows:
                catch_up.continue_after_resume(rb, self._storage, priorities)
        if found.dropped_rows:
            warn(_loss(found))
        if priorities is None:
            return ""
        return f", with the priorities of {len(priorities.rows):,} from {checkpoint}"

    def _restore_parts(self, found: Survivors, checkpoint: Path) -> Priorities | None:
        """The state of the transforms, and the priorities of the rows that both hold."""
        try:
            check_buffer_files(checkpoint)
            catch_up.load_transforms(self._rb, checkpoint)
            is_ours = paths.is_present(checkpoint / "storage" / SNAPSHOT_DIR)
            if not is_ours or not has_priorities(self._rb.sampler, checkpoint):
                return None
            saved = _snapshot(checkpoint)
            theirs = _identities(saved, stored_records(saved), self._rb.sampler)
        except CorruptStoreError as error:
            warn(f"The priorities and transforms may not be as they were saved: {fault_of(error)}")
            return None
        ours = _identities(found.snapshot, found.records, self._rb.sampler)[found.rows]
        _, kept, saved_rows = np.intersect1d(ours, theirs, return_indices=True)
        rows = kept if found.must_move else found.rows[kept]
        return saved_priorities(self._rb.sampler, checkpoint, saved_rows, rows)


def _store_is_ahead(found: Survivors, checkpoint: Path) -> bool:
    """By their history, or else by which has more of the rows that a full ring would now hold."""
    ours, theirs = found.snapshot.manifest.history, _history(checkpoint)
    if theirs.supersedes(ours):
        return False
    if ours.supersedes(theirs) and ours.times_emptied > theirs.times_emptied:
        return True
    if not found.kept_rows:
        return False
    try:
        if paths.is_present(checkpoint / "storage" / STOCK_METADATA):
            saved = stock_numbers(checkpoint / "storage", found.width)
        else:
            saved = stored_records(_snapshot(checkpoint))[:, NUMBER]
    except CorruptStoreError:
        return True
    capacity = found.snapshot.manifest.max_rows
    return lead_in_latest_rows(found.numbers, found.rows_written, saved, capacity) >= 0


def _history(checkpoint: Path) -> History:
    """It is unknown for a stock checkpoint, or a damaged one."""
    with contextlib.suppress(CorruptStoreError, OSError):
        return _snapshot(checkpoint).manifest.history
    return History()


def _describe(found: Survivors, checkpoint: Path) -> str:
    ours, theirs = found.snapshot.manifest.history, _history(checkpoint)
    rows = _count(found.kept_rows, found.rows_written)
    if ours.origin and theirs.origin and ours.origin != theirs.origin:
        return f"an unrelated run's {rows}"
    return f"an earlier run's {rows}" if theirs.started > ours.started else rows


def _identities(snapshot: Snapshot, records: np.ndarray, sampler: Any) -> np.ndarray:
    """A checksum for each row, without the keys that a restart may have changed."""
    columns = snapshot.manifest.columns
    changing = [*end_flags(columns), catch_up.index_column(columns)]
    ids, flags = buffers.episode_keys(sampler)
    lasting = [c for c in columns if c not in changing and c.field.key not in (*ids, *flags)]
    return true_records(snapshot, records, lasting)[:, CHECKSUM]


def _snapshot(checkpoint: Path) -> Snapshot:
    return Snapshot.open(checkpoint / "storage" / SNAPSHOT_DIR)


def _refuse_other_rows(scratch_dir: Path) -> None:
    """Starting empty beside rows that the user has pointed at would look like their loss."""
    contents = contents_of(scratch_dir)
    if contents in _STORAGES and contents_of(scratch_dir.parent) in _BUFFERS:
        scratch_dir, contents = scratch_dir.parent, contents_of(scratch_dir.parent)
    if contents in (*_BUFFERS, *_STORAGES):
        raise RuntimeError(
            f"scratch_dir is a checkpoint, so choose another. {contents.describe(scratch_dir)}"
        )
    if contents is Contents.TENSORDICT:
        warn(f"No row is resumed. {contents.describe(scratch_dir)}")


def is_checkpoint(path: Path) -> bool:
    """False where nothing has been saved yet. Raises if `path` is something else."""
    atomic_dir.put_back(path)
    if paths.is_present(path) and not paths.is_directory(path):
        raise NotADirectoryError(f"{path} is a file, but a checkpoint is a directory.")
    contents = contents_of(path)
    if contents is Contents.OTHER and paths.is_present(path / PRIVATE_DIR):
        contents = Contents.SCRATCH_DIR  # Nothing is written yet, but a run will.
    if contents not in (*_BUFFERS, Contents.OTHER):
        raise ValueError(contents.describe(path))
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
    print(f"rbstorage {sentence}", file=sys.stderr, flush=True)
