"""Writing a checkpoint of our own: the rows go into a live store of their size, which is saved.

The store lies inside the target, so the checkpoint links its shards, and copies only its columns.
"""

import contextlib
import warnings
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from torchrl.data import ReplayBuffer

from rbstorage.adapter.compat import writers
from rbstorage.adapter.storage import SafeMemmapStorage
from rbstorage.convert.source import Progress, Source, Values
from rbstorage.errors import StorageWarning
from rbstorage.format.durability.checksums import NUMBER
from rbstorage.format.ids import ID
from rbstorage.format.manifest import checksums_column
from rbstorage.format.schema import Leaf
from rbstorage.geometry import SMALLEST_SHARED_BYTES, find_layout, stack_for
from rbstorage.snapshot import record_buffer_files
from rbstorage.store import Write
from rbstorage.system import io
from rbstorage.system.directory import Directory

_SCRATCH = "scratch"


class CheckpointTarget:
    def __init__(self, source: Source) -> None:
        self._source = source

    def expected_bytes(self, directory: Path) -> int:
        """Return what the rows take at the rate of a few samples, which are really stored."""
        source, keys, rows = self._source, list(self._source.fields), 0
        with self._storage(directory) as storage:
            for sample in source.samples(keys):
                for steps, values in source.batches(keys, within=sample):
                    self._put(storage, rows, values)
                    rows += len(steps) * source.width
            stats = storage.stats()
        return stats.dense_bytes + stats.frame_bytes * source.rows // rows

    def least_bytes(self) -> int:
        """The columns, twice. The store forecasts its frames from the first rows."""
        source, size = self._source, checksums_column(rows=1).row_bytes
        for key, field in source.fields.items():
            layout = find_layout(field, stack_for(key, source.stacks), find_images=True)
            is_shared = layout or (source.shares_all and field.row_bytes >= SMALLEST_SHARED_BYTES)
            size += ID.itemsize if is_shared else field.row_bytes
        return 2 * size * source.rows

    def write(self, directory: Path, progress: Progress) -> None:
        source = self._source
        with self._storage(directory) as storage:
            for steps, values in source.batches(list(source.fields)):
                self._put(storage, steps.start * source.width, values)
                progress(steps.stop / source.steps)
            save_checkpoint(storage, directory, (source.before_gaps + 1) * source.width - 1)

    @contextlib.contextmanager
    def _storage(self, directory: Path) -> Iterator[SafeMemmapStorage]:
        source = self._source
        with warnings.catch_warnings():
            # They advise on a run that goes on writing, and on options that are not the user's.
            warnings.simplefilter("ignore", StorageWarning)
            with SafeMemmapStorage(
                source.rows,
                scratch_dir=directory / _SCRATCH,
                ndim=len(source.shape),
                frames=source.stacks or ("all" if source.shares_all else "auto"),
                auto_cleanup=True,
                ram_budget=0,
                sync_every=None,
            ) as storage:
                yield storage
        Directory(directory).remove_if_empty(_SCRATCH)

    def _put(self, storage: SafeMemmapStorage, first_row: int, values: Values) -> None:
        source = self._source
        rows = first_row + np.arange(len(next(iter(values.values()))))
        batch = {key: Leaf(field, values[key]) for key, field in source.fields.items()}
        write = Write(rows, batch, source.shape[1:])
        write.moves_cursor = True
        storage._store.write(write)


def save_checkpoint(storage: SafeMemmapStorage, directory: Path, before_cuts: np.ndarray) -> None:
    """Fill `directory` with the files of a plain buffer, whose cuts follow these rows."""
    store = storage._store
    store.set_restarts(tuple(store.records()[before_cuts, NUMBER].tolist()))
    rb = ReplayBuffer(storage=storage)
    writers.restore_write_count(rb.writer, storage)
    rb.dumps(directory)
    # It is a pickle of no batches, which `loads` does without.
    io.remove(directory / "prefetch.pkl")
    record_buffer_files(directory)
