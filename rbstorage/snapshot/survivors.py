"""The rows of an earlier run's store that can be kept. Finding them changes nothing.

The state and the manifest are believed in two cases: the store was closed, or it was only killed,
on this boot and in these very files, so that the page cache has every write in order. Damage is
then an error. In any other case the store is *rebuilt* from its files, and damage costs only rows.

Either way each row must match its checksum, and a row in doubt is dropped with its time step.
The one exception is a believed store of an earlier release, whose views could edit rows unseen.
"""

import contextlib
from dataclasses import dataclass

import numpy as np

from rbstorage.errors import CorruptStoreError
from rbstorage.format import files
from rbstorage.format.durability.checksums import CHECKSUM, NUMBER
from rbstorage.format.durability.sync_files import fingerprint_of, schema_of
from rbstorage.format.manifest import Manifest
from rbstorage.format.paths import STATE_FILE
from rbstorage.format.schema import show_keys
from rbstorage.format.state import State
from rbstorage.snapshot.copied_files import CopiedFiles
from rbstorage.snapshot.damage import Progress, bytes_to_check, check_all, rows_in_ram
from rbstorage.snapshot.metadata import read_metadata, read_schema, read_state
from rbstorage.snapshot.rebuild import bytes_to_rebuild, rebuild
from rbstorage.snapshot.row_checks import has_checksums, stored_records, true_records
from rbstorage.snapshot.snapshot import Snapshot
from rbstorage.snapshot.sources import Folder
from rbstorage.system import process
from rbstorage.system.directory import Directory
from rbstorage.terminal import progress_bar


class LostStoreError(CorruptStoreError):
    """No file is damaged, but a whole key was in the RAM of a run that has ended."""


@dataclass(frozen=True)
class Survivors:
    snapshot: Snapshot
    # For each row of the snapshot, the record that it should have: zeros if it is dropped.
    records: np.ndarray
    # The time steps that are kept, oldest first.
    steps: np.ndarray
    is_rebuilt: bool
    # How many of the dropped rows had frames in RAM, where that is known.
    rows_in_ram: int

    @classmethod
    def among(
        cls,
        snapshot: Snapshot,
        records: np.ndarray,
        is_sound: np.ndarray,
        *,
        is_rebuilt: bool,
        rows_in_ram: int,
    ) -> "Survivors":
        """Keep the time steps whose rows are all sound, and zero the other `records`."""
        width = snapshot.manifest.width
        numbers = records[:, NUMBER].reshape(-1, width)
        is_kept = is_sound.reshape(-1, width).all(axis=1)
        if is_rebuilt:
            # Rows of two laps can each be sound, and still make no time step together.
            is_kept &= (np.diff(numbers) == 1).all(axis=1)
        steps = np.flatnonzero(is_kept)
        steps = steps[numbers[steps, 0].argsort(kind="stable")]
        if is_rebuilt and len(steps):
            # A `resume` that was cut off may have left a step in two places.
            steps = steps[np.append(True, np.diff(numbers[steps, 0]) > 0)]
        is_dropped = np.ones(len(numbers), bool)
        is_dropped[steps] = False
        records[np.repeat(is_dropped, width)] = 0
        return cls(snapshot, records, steps, is_rebuilt, rows_in_ram)

    @property
    def width(self) -> int:
        return self.snapshot.manifest.width

    @property
    def numbers(self) -> np.ndarray:
        """The write numbers of the kept rows, with a line for each of `steps`."""
        return self.records[:, NUMBER].reshape(-1, self.width)[self.steps].astype(np.int64)

    @property
    def rows(self) -> np.ndarray:
        """The kept rows, oldest first."""
        return (self.steps[:, None] * self.width + np.arange(self.width)).reshape(-1)

    @property
    def kept_rows(self) -> int:
        return len(self.steps) * self.width

    @property
    def dropped_rows(self) -> int:
        return self.snapshot.length - self.kept_rows

    @property
    def is_as_left(self) -> bool:
        """Whether the run's own state still describes the rows."""
        return not self.is_rebuilt and not self.dropped_rows

    @property
    def rows_written(self) -> int:
        return max(self.snapshot.tally.rows_written, int(self.records[:, NUMBER].max(initial=0)))

    @property
    def must_move(self) -> bool:
        """Whether the kept steps lie otherwise than a round-robin writer would have put them."""
        count = len(self.steps)
        if self.is_as_left or not count:
            return False
        oldest = self.steps[0] if count == self.snapshot.manifest.shape[0] else 0
        return not np.array_equal(self.steps, np.roll(np.arange(count), -oldest))

    def describe_loss(self) -> str:
        """The start of a sentence about the dropped rows."""
        cause = "had frames only in RAM"
        if not self.rows_in_ram:
            cause = "were not wholly on the disk, or fail their checksums"
            if isinstance(self.snapshot.source, CopiedFiles):
                cause = "were overwritten before they could be copied, or fail their checksums"
        root = self.snapshot.source.label("")
        return f"{self.dropped_rows:,} of the {self.snapshot.length:,} rows in {root} {cause}"


class Left:
    """The metadata of what a run left in a directory. Raises CorruptStoreError if there is none."""

    def __init__(self, directory: Directory) -> None:
        self._source = source = Folder(directory)
        self._state: State | None = None
        # Whether the run synced every row to its files, and changed nothing afterwards.
        self.is_closed_whole = False
        schema = read_schema(source)
        try:
            state, manifest = read_metadata(source)
        except CorruptStoreError:
            if schema is None:
                self._refuse_if_stateless()
                raise
            with contextlib.suppress(CorruptStoreError):
                self._state = read_state(source)
            self.schema, self._is_believed = schema, False
            return
        is_current = schema is None or schema.identity == manifest.identity
        self._state = state if is_current else None
        self._is_believed = is_current and _is_believable(state, manifest, directory)
        is_on_disk = not any(item.in_ram for item in manifest.placed)
        self.is_closed_whole = self._is_believed and bool(state.clean) and is_on_disk
        if self._is_believed or schema is None:
            schema = schema_of(manifest.with_first_columns(state.tally.columns))
        self.schema = schema

    def _refuse_if_stateless(self) -> None:
        if not self._source.size(STATE_FILE):
            raise CorruptStoreError(
                f"{self._source.label(STATE_FILE)} is missing or empty: it was removed, or the run "
                "ended while the disk had no room for it."
            ) from None

    @property
    def is_blank(self) -> bool:
        """Whether no write ever landed."""
        return not self.schema.columns or self.schema.role == "loading"

    def survivors(self, *, salvage: bool = False) -> Survivors:
        """With `salvage`, damage costs only rows in a believed store too."""
        self._refuse_if_lost()
        if self._is_believed:
            try:
                return self._as_believed()
            except CorruptStoreError:
                if not salvage or not _can_check(self.schema):
                    raise
        return self._rebuilt()

    def _as_believed(self) -> Survivors:
        snapshot = Snapshot(self._source)
        row_bytes = snapshot.length * self.schema.stored_row_bytes
        with progress_bar("Checking", bytes_to_check(snapshot) + row_bytes) as advance:
            check_all(snapshot, advance)
            return _check_rows(snapshot, advance, is_rebuilt=False)

    def _rebuilt(self) -> Survivors:
        source = self._source
        size = bytes_to_rebuild(source) + sum(column.size for column in self.schema.columns)
        with progress_bar("Checking", size) as advance:
            snapshot = rebuild(source, self.schema, self._state, advance)
            return _check_rows(snapshot, advance, is_rebuilt=True)

    def _refuse_if_lost(self) -> None:
        schema = self.schema
        kind = CorruptStoreError
        if in_ram := [column.field.key for column in schema.columns if column.in_ram]:
            kind, reason = LostStoreError, f"the run kept {show_keys(in_ram)} in RAM"
        elif self._is_believed or _can_check(schema):
            return
        elif self._state is not None and self._state.in_doubt:
            reason = (
                "the run ended while it changed rows with no redo record, and it has no row "
                "checksums on disk, so some may be half written"
            )
        else:
            reason = (
                "it was not closed, the machine has restarted since or is another one, and it has "
                "no row checksums on disk, so some writes may never have reached the disk"
            )
        raise kind(f"{self._source.directory.path} cannot be resumed or read: {reason}.")


def is_blank(directory: Directory) -> bool:
    """Whether no write ever landed in the directory."""
    with contextlib.suppress(CorruptStoreError):
        return Left(directory).is_blank
    return not files.has_data(directory)


def _can_check(manifest: Manifest) -> bool:
    return manifest.checksums is not None and not manifest.checksums.in_ram


def _is_believable(state: State, manifest: Manifest, directory: Directory) -> bool:
    if state.in_doubt:
        return False
    if state.clean:
        return True
    # Without checksums, a copy on the same boot is trusted: nothing better can be done with it.
    is_original = manifest.fingerprint == fingerprint_of(directory)
    return manifest.boot_id == process.boot_id() and (is_original or not _can_check(manifest))


def _check_rows(snapshot: Snapshot, progress: Progress, *, is_rebuilt: bool) -> Survivors:
    stored = stored_records(snapshot)
    records = true_records(snapshot, stored, progress=progress)
    is_sound = stored[:, NUMBER] > 0
    may_be_edited = snapshot.state.has_views and bool(snapshot.manifest.fingerprint)
    if has_checksums(snapshot) and not may_be_edited and not snapshot.is_clean:
        is_sound &= records[:, CHECKSUM] == stored[:, CHECKSUM]
    in_ram = rows_in_ram(snapshot)
    is_sound[in_ram := in_ram[in_ram < snapshot.length]] = False
    return Survivors.among(
        snapshot, records, is_sound, is_rebuilt=is_rebuilt, rows_in_ram=len(in_ram)
    )
