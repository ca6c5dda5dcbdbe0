"""One of our own checkpoints, or the scratch_dir of a run, whether it is alive or not."""

import contextlib
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from rbstorage.convert.source import ConvertError, Progress, Source, Values
from rbstorage.errors import CorruptStoreError, StorageWarning
from rbstorage.format.manifest import Column
from rbstorage.format.schema import Key
from rbstorage.geometry import find_layout
from rbstorage.options import FrameStack
from rbstorage.snapshot import Finished, Folder, check_still_finished, verify


class StoreSource(Source):
    def __init__(self, path: Path) -> None:
        with warnings.catch_warnings(record=True) as losses:
            warnings.simplefilter("always", StorageWarning)
            try:
                self._finished = finished = Finished.open(path, self._hold)
            except MemoryError as error:
                raise ConvertError(str(error)) from None
        self._snapshot, self._order = finished.snapshot, finished.steps_oldest_first
        manifest = self._snapshot.manifest
        self._columns = {column.field.key: column for column in manifest.columns}
        shape = (len(self._order), *manifest.shape[1:])
        super().__init__(path, shape, (column.field for column in manifest.columns))
        self.stacks, self.shares_all = declared_frames(manifest.columns)
        self.is_reordered = not np.array_equal(self._order, np.arange(self.steps))
        self.before_gaps = finished.before_gaps
        self.notes = [str(each.message) for each in losses if each.category is StorageWarning]

    def _hold(self, finished: Finished) -> Finished:
        self._is_held = finished.original is not None
        if self._is_held:
            return finished
        files, names = finished.snapshot.source, [item.name for item in finished.snapshot.on_disk]
        self._is_held = isinstance(files, Folder) and files.hold(names)
        check_still_finished(finished.root, finished.state)
        return finished

    def check(self, progress: Progress) -> None:
        with self._blaming_changes():
            verify(self._snapshot)

    def read(self, steps: range, keys: Sequence[Key], env: int | None = None) -> Values:
        rows = self.rows_of(self._order[steps.start : steps.stop], env)
        with self._blaming_changes():
            batch = self._snapshot.read(rows, [self._columns[key] for key in keys])
        return {key: leaf.values for key, leaf in batch.items()}

    @contextlib.contextmanager
    def _blaming_changes(self) -> Iterator[None]:
        """Where files are read by name, a save to the same path looks like damage."""
        try:
            yield
        except CorruptStoreError:
            self.check_unchanged()
            raise

    def check_unchanged(self) -> None:
        if not self._is_held:
            check_still_finished(self._finished.root, self._finished.state)


def declared_frames(columns: Sequence[Column]) -> tuple[dict[Key, FrameStack], bool]:
    """Return the stacks that `frames=` named when `columns` were made, and whether it was "all"."""
    stacks = {column.field.key: stack for column in columns if (stack := _declared(column))}
    shares_all = not stacks and any(
        column.layout and not find_layout(column.field, None, find_images=True)
        for column in columns
    )
    return stacks, shares_all


def _declared(column: Column) -> FrameStack | None:
    """The `FrameStack` that gave a column its layout, if one did."""
    layout, shape = column.layout, column.field.shape
    if layout is None or len(layout.view) == len(shape):
        return None
    for axis, frames in enumerate(layout.view[:-1]):
        if shape[axis] % frames == 0:
            stack = FrameStack(frames, axis - len(shape))
            if find_layout(column.field, stack, find_images=True) == layout:
                return stack
    return None
