"""What `rbstorage.resume` does: choose between the store and a checkpoint, and go on from it."""

import contextlib
import functools
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from rbstorage.adapter.compat import buffers, restore, samplers, writers
from rbstorage.adapter.compat.restore import ResumedRows, SavedSteps
from rbstorage.adapter.episodes import end_cut_episodes, readers_of
from rbstorage.adapter.stock import stock_numbers
from rbstorage.adapter.storage import SafeMemmapStorage
from rbstorage.adapter.tree import check_containers
from rbstorage.boundaries import end_flags
from rbstorage.errors import CorruptStoreError, fault_of, printable, warn
from rbstorage.format.durability.checksums import (
    CHECKSUM,
    NUMBER,
    lead_in_latest_rows,
)
from rbstorage.format.history import History
from rbstorage.format.paths import PRIVATE_DIR, SNAPSHOT_DIR, STOCK_METADATA
from rbstorage.format.schema import Key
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
    true_records,
)
from rbstorage.system import atomic_dir, paths

_BUFFERS = (Contents.BUFFER, Contents.STOCK_BUFFER)
_STORAGES = (Contents.STORAGE, Contents.STOCK_STORAGE)


class Restart:
    """One call of `resume`."""

    def __init__(self, rb: Any, storage: SafeMemmapStorage, truncate: bool | None) -> None:
        self._rb, self._storage, self._store, self._truncate = rb, storage, storage._store, truncate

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
        kept, saved = found.kept_rows if found else 0, _SavedRows(checkpoint)
        if is_saved and not (found and saved.is_behind(found)):
            try:
                self._load(checkpoint)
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
        return _count(len(self._storage), self._store.rows_written)

    def _survivors_if_usable(self, is_saved: bool) -> Survivors | None:
        # The sound rows of a damaged store may well be more than an old checkpoint has.
        found = self._survivors(salvage=is_saved, has_checkpoint=is_saved)
        if found is None or not found.kept_rows or writers.has_state_in_rows(self._rb.writer):
            return found
        reason = f"does not hold the state of a {type(self._rb.writer).__name__}."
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
            check_containers(found.snapshot)
        elif not self._store.has_files:
            _refuse_other_rows(root, has_checkpoint)
        return found

    def _load(self, checkpoint: Path) -> None:
        with self._store.replacing_earlier_store():
            restore.load_and_then(
                self._rb, checkpoint, lambda: end_cut_episodes(self._rb, self._truncate)
            )
            self._store.claim()  # A checkpoint of no rows has not done so.

    def _take_up(self, found: Survivors | None, saved: "_SavedRows | None" = None) -> bool:
        """Returns whether the buffer has got its state from `saved`."""
        rb, store = self._rb, self._store
        if found is None:
            if self._storage._options.scratch_dir is not None:
                store.claim()
            return False

        def take_up_rows() -> None:
            store.take_up(found, buffers.index_column(found.snapshot.manifest.columns))
            end_cut_episodes(rb, self._truncate)  # Now, so that samplers see the ends.

        try:
            has_state = saved is not None and self._load_state(saved, found, take_up_rows)
            if not has_state:
                restore.show_rows(rb, take_up_rows)
        except BaseException:
            if store.has_files:
                store.abandon()  # The writer does not know of the rows, and would overwrite them.
            raise
        if self._truncate is not False:
            for each in buffers.buffers_of(self._storage):
                samplers.end_stream(each.sampler)
        if found.dropped_rows:
            warn(_loss(found))
        return has_state

    def _load_state(
        self, saved: "_SavedRows", found: Survivors, take_up: Callable[[], None]
    ) -> bool:
        """False if the checkpoint is damaged."""
        try:
            change = saved.steps_of(found, _changing_keys(self._rb))
            restore.load_all_but_rows(self._rb, saved.path, ResumedRows(take_up, change))
        except CorruptStoreError as error:
            if self._store.has_files:
                raise
            warn(f"The sampler, the writer and the transforms start afresh: {fault_of(error)}")
            return False
        return True


def _changing_keys(rb: Any) -> set[Key]:
    """Those that a restart may change, beside the usual flags."""
    return {
        ("index",),
        *(key for each in readers_of(rb) for key in (*each.id_keys, *each.flag_keys)),
    }


class _SavedRows:
    """The rows of a buffer's checkpoint, as far as choosing between it and a store needs them."""

    def __init__(self, path: Path) -> None:
        self.path, self._is_stock = path, paths.is_present(path / "storage" / STOCK_METADATA)

    @functools.cached_property
    def _snapshot(self) -> Snapshot:
        return Snapshot.open(self.path / "storage" / SNAPSHOT_DIR)

    @functools.cached_property
    def _history(self) -> History:
        """It is unknown for a stock checkpoint, or a damaged one."""
        with contextlib.suppress(CorruptStoreError, OSError):
            return History() if self._is_stock else self._snapshot.manifest.history
        return History()

    def _numbers(self, width: int) -> np.ndarray:
        if self._is_stock:
            return stock_numbers(self.path / "storage", width)
        return stored_records(self._snapshot)[:, NUMBER].astype(np.int64)

    def is_behind(self, found: Survivors) -> bool:
        """By their history, or else by which has more of the rows that a full ring would hold."""
        ours, theirs = found.snapshot.manifest.history, self._history
        if theirs.supersedes(ours):
            return False
        if ours.supersedes(theirs) and ours.times_emptied > theirs.times_emptied:
            return True
        if not found.kept_rows:
            return False
        try:
            numbers = self._numbers(found.width)
        except CorruptStoreError:
            return True
        capacity = found.snapshot.manifest.max_rows
        return lead_in_latest_rows(found.numbers, found.rows_written, numbers, capacity) >= 0

    def describe(self, found: Survivors) -> str:
        ours, theirs = found.snapshot.manifest.history, self._history
        rows = _count(found.kept_rows, found.rows_written)
        if ours.origin and theirs.origin and ours.origin != theirs.origin:
            return f"an unrelated run's {rows}"
        return f"an earlier run's {rows}" if theirs.started > ours.started else rows

    def steps_of(self, found: Survivors, changing: set[Key]) -> SavedSteps | None:
        """Where the checkpoint has each step that `found` will have. None if they are the same."""
        ours, theirs, width = found.snapshot.manifest, self._history, found.width
        numbers = self._numbers(width)
        rows_written = int(numbers.max(initial=0))
        if not self._is_stock:
            rows_written = self._snapshot.tally.rows_written
        own, saved = found.records[:, NUMBER].astype(np.int64), numbers
        if not self._is_stock and theirs != ours.history:
            # Another run may have given the same numbers to other rows.
            own = _identities(found.snapshot, found.records, changing)
            saved = _identities(self._snapshot, stored_records(self._snapshot), changing)
        steps = found.steps if found.must_move else np.sort(found.steps)
        earlier = np.full(len(steps), samplers.NEW)
        if self._is_stock or self._snapshot.manifest.shape[1:] == ours.shape[1:]:
            _, now, then = np.intersect1d(own[::width][steps], saved[::width], return_indices=True)
            earlier[now] = then
        is_same = np.array_equal(earlier, np.arange(len(numbers) // width))
        has_same_shape = not self._is_stock and self._snapshot.manifest.shape == ours.shape
        if is_same and has_same_shape and rows_written == found.rows_written:
            return None
        counts_on = not theirs.origin or theirs.times_emptied == ours.history.times_emptied
        return SavedSteps(earlier, rows_written if counts_on else None)


def _identities(snapshot: Snapshot, records: np.ndarray, changing: set[Key]) -> np.ndarray:
    """A checksum of each row and its write number, without the keys that a restart may change."""
    columns = snapshot.manifest.columns
    flags = end_flags(columns)
    lasting = [c for c in columns if c not in flags and c.field.key not in changing]
    return true_records(snapshot, records, lasting)[:, CHECKSUM]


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


def is_checkpoint(path: Path) -> bool:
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
