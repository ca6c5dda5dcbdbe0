"""What `storage.dumps` and `storage.loads` do. Pickled storages name this module.

A checkpoint is one subdirectory of the path, which is written aside and swapped in, so a kill or a
full disk leaves the earlier one. Under `rbstorage.save` the whole path is swapped instead.
"""

import contextvars
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from torchrl.data.replay_buffers.checkpointers import TensorStorageCheckpointer

from rbstorage.adapter.compat import buffers
from rbstorage.adapter.compat.restore import load_rows
from rbstorage.adapter.compat.storage_attrs import StoreBacked
from rbstorage.adapter.stock import Position, load_dense, read_stock
from rbstorage.adapter.tree import check_containers
from rbstorage.checkpoints import note_checkpoint
from rbstorage.errors import CorruptStoreError
from rbstorage.format.paths import BUFFER_METADATA, SNAPSHOT_DIR, STOCK_METADATA
from rbstorage.snapshot import Snapshot, no_checkpoint_error
from rbstorage.store import SaveRequest, Store
from rbstorage.system import atomic_dir, io, paths


@dataclass
class BufferSave:
    """A whole buffer is being written to `staging`, which will then take the place of `final`."""

    staging: Path
    final: Path
    other_bytes: int
    # Each store that was saved, and where its checkpoint will be.
    saved: list[tuple[Store, Path]] = field(default_factory=list)


# Set by `rbstorage.save`, since `rb.dumps` passes nothing but a path on to the checkpointer.
CURRENT_SAVE: contextvars.ContextVar[BufferSave | None] = contextvars.ContextVar(
    "current_save", default=None
)


def load_snapshot(storage: StoreBacked, snapshot: Snapshot) -> None:
    check_containers(snapshot)
    try:
        load_rows(storage, lambda keep: storage._store.load(snapshot, keep_order=keep))
    except CorruptStoreError:
        snapshot.check_unchanged()  # What looks like damage may be a save to the same path.
        raise


class Checkpointer(TensorStorageCheckpointer):
    """Writes one subdirectory of the path and no more; with a save hook, the stock format."""

    def dumps(self, storage: StoreBacked, path: Any) -> None:
        if buffers.save_hooks(self):
            super().dumps(storage, path)
            return
        save, store = CURRENT_SAVE.get(), storage._store
        target = paths.expanded(path) / SNAPSHOT_DIR
        if save is not None and target.is_relative_to(save.staging):
            final = save.final / target.relative_to(save.staging)
            paths.make_directories(target)
            store.save(target, SaveRequest(final, save.other_bytes))
            save.saved.append((store, final))
            return
        if not storage.initialized:
            raise RuntimeError("Cannot save a non-initialized storage.")
        if store.is_inside(paths.resolved(target)):
            raise ValueError(
                f"A checkpoint replaces the whole of {target}, which holds scratch_dir. Save to "
                "another path."
            )
        sizes = map(buffers.sampler_and_writer_bytes, buffers.buffers_of(storage))
        other_bytes = max(sizes, default=0)
        with atomic_dir.replacing(target) as staging:
            store.save(staging, SaveRequest(target, other_bytes))
        # A stock checkpoint that was here is out of date, and `loads` would prefer it.
        io.remove(target.with_name(STOCK_METADATA))
        note_checkpoint(store, target)

    def loads(self, storage: StoreBacked, path: Any) -> None:
        path = paths.expanded(path)
        ours, stock = path / SNAPSHOT_DIR, path / STOCK_METADATA
        for directory in (path.parent, ours):
            atomic_dir.put_back(directory)
        if paths.is_present(stock):
            data, length, position = read_stock(path, storage)
            self._load_through_hooks(storage, data, length, position)
        elif paths.is_present(ours):
            self._load_ours(storage, ours)
        elif paths.is_present(path / "checkpoint.h5"):
            raise ValueError(
                f"{path} was saved by an H5StorageCheckpointer. Give the buffer that checkpointer."
            )
        elif paths.is_present(path.parent / BUFFER_METADATA) and path.name == "storage":
            raise CorruptStoreError(f"{ours} is missing, so {path} holds no saved storage.")
        else:
            raise no_checkpoint_error(path)

    def _load_ours(self, storage: StoreBacked, path: Path) -> None:
        snapshot = Snapshot.open(path)
        if not buffers.load_hooks(self) or not snapshot.length:
            load_snapshot(storage, snapshot)
            storage._store.track_checkpoint(path)
            return
        check_containers(snapshot)
        tally, width = snapshot.tally, snapshot.manifest.width
        position = Position(tally.last_step + 1, tally.rows_written // width)
        with storage._temporary_ring(snapshot) as data:
            self._load_through_hooks(storage, data, snapshot.length, position)

    def _load_through_hooks(
        self, storage: StoreBacked, data: Any, length: int, position: Position
    ) -> None:
        for hook in buffers.load_hooks(self) if length else ():
            data = hook(data, out=None)
        load_dense(storage, data, length, position)
