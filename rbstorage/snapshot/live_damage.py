"""The damage in a store, without what a running writer only makes look like damage."""

import contextlib
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from rbstorage.errors import CorruptStoreError, fault_of
from rbstorage.format.manifest import Column
from rbstorage.format.paths import CHECKSUMS_FILE, REDO_FILE
from rbstorage.snapshot.damage import Damage, Progress, column_damage, find_damage, rows_in_ram
from rbstorage.snapshot.discover import PAUSE_SECONDS, ChangedError, is_held, open_live, state_bytes
from rbstorage.snapshot.live import LiveRows, UnreadableRunError
from rbstorage.snapshot.row_checks import has_checksums
from rbstorage.snapshot.snapshot import Snapshot

_SECOND_LOOKS = 3
_MISMATCH = (
    "Some rows do not match their checksums. They are damaged or half written, or were edited in "
    "place through a view since the last sync."
)


@dataclass(frozen=True)
class Finding:
    # None for what was in RAM, and for a record that cannot be read.
    file: str | None
    error: str
    # None where they cannot be known.
    rows: np.ndarray | None


def findings(
    root: Path, snapshot: Snapshot, was_held: bool, progress: Progress
) -> Iterator[Finding]:
    """`was_held` is whether a run held the store just before `snapshot` was opened."""
    state, is_reported = state_bytes(root), np.zeros(snapshot.length, bool)
    for damage in find_damage(snapshot, progress):
        may_have_moved = was_held or is_held(root) or state_bytes(root) != state
        rows = _confirmed(root, snapshot, damage) if may_have_moved else damage.rows
        if rows is not None:
            is_reported[rows[rows < snapshot.length]] = True
            yield Finding(damage.name, fault_of(damage.error), rows)
    if not snapshot.is_clean and not is_reported.all():
        rows = _failing_rows(root, snapshot)
        if len(rows := rows[~is_reported[rows]]):
            yield Finding(CHECKSUMS_FILE, _MISMATCH, rows)
    if was_held:
        return
    if len(lost := rows_in_ram(snapshot)):
        yield Finding(None, "What was in the RAM fallback was lost when the run ended.", lost)
    if snapshot.is_in_doubt and not has_checksums(snapshot):
        error = "The run was killed while it overwrote or moved rows, so some may be half written."
        yield Finding(REDO_FILE, error, None)


def _failing_rows(root: Path, first: Snapshot) -> np.ndarray:
    """Return the rows that fail their checksums, and not only while they are being written."""
    # If a column is gone, the run has dropped it, or that is reported already.
    with contextlib.suppress(CorruptStoreError, ChangedError, UnreadableRunError):
        rows = LiveRows(root, first).damaged_rows
        return rows[rows < first.length]
    return np.zeros(0, np.int64)


def _ids(snapshot: Snapshot, column: Column, rows: np.ndarray) -> np.ndarray:
    with contextlib.suppress(CorruptStoreError):
        if column.kind is not None:
            return snapshot.stored_rows(column, rows)
    return np.zeros((len(rows), 1), np.int64)


def _confirmed(root: Path, first: Snapshot, damage: Damage) -> np.ndarray | None:
    """The rows that are still damaged on later looks; None if it was only the writer at work.

    A writer unlists a shard before it removes it, and never alters a frame. It does write ids that
    an older manifest lacks, so a row counts only if it keeps ids that no later manifest knows.
    """
    column = next((each for each in first.manifest.all_columns if each.name == damage.name), None)
    rows = damage.rows
    ids = _ids(first, column, rows) if column else None
    for _ in range(_SECOND_LOOKS):
        snapshot = open_live(root)
        if snapshot is None or snapshot.manifest.identity != first.manifest.identity:
            return None
        if column is None or ids is None:
            listed = (record.name for record in snapshot.manifest.shards if not record.in_ram)
            return rows if damage.name in listed else None
        is_listed = column in snapshot.manifest.all_columns
        again = column_damage(snapshot, column) if is_listed else None
        if again is None:
            return None
        kept = np.isin(rows, again.rows) & (_ids(snapshot, column, rows) == ids).all(axis=1)
        if len(rows) and not kept.any():
            return None
        rows, ids = rows[kept], ids[kept]
        time.sleep(PAUSE_SECONDS)
    return rows
