"""What a store holds and occupies."""

import contextlib
import os
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from rbstorage.format import files
from rbstorage.format.manifest import Manifest
from rbstorage.format.state import State, as_sealed
from rbstorage.snapshot.metadata import manifest_in
from rbstorage.system.directory import Directory

# The blocks of some files, by device and inode.
Blocks = dict[tuple[int, int], int]


@dataclass(frozen=True)
class Stats:
    """What `stats()` returns: a buffer's figures at the time of the call.

    Attributes:
        rows: the number of rows stored.
        max_rows: the capacity.
        logical_bytes: what the stored rows would take as plain tensors.
        disk_bytes: what the files take, as `du` counts it.
        ram_bytes: what the RAM fallback holds.
        pinned_bytes: frames that the buffer has dropped, but that a checkpoint which this process
            saved or loaded still keeps on the same volume.
        dense_bytes: all but the frames, with 16 bytes a row for checksums. It is allocated for
            all `max_rows` at the first write.
        frame_bytes: the size of the stored frames, with unused ones that are not yet freed.
        planes: their number, in which each channel of a frame counts as one.
        shards: the number of files that hold frames.
        ram_shards: how many of those are in RAM.
        compressed: whether any of them is compressed.
        saving: `logical_bytes` over what the frames and the written rows take. Metadata, and
            space that is allocated ahead, do not count.
    """

    rows: int
    max_rows: int
    logical_bytes: int
    disk_bytes: int
    ram_bytes: int
    pinned_bytes: int
    dense_bytes: int
    frame_bytes: int
    planes: int
    shards: int
    ram_shards: int
    compressed: bool

    @property
    def saving(self) -> float:
        """How many times smaller than dense arrays the written rows are."""
        stored_bytes = self.frame_bytes + self.dense_bytes * self.rows / max(self.max_rows, 1)
        return self.logical_bytes / stored_bytes if stored_bytes and self.logical_bytes else 1.0

    def as_dict(self) -> dict[str, Any]:
        """Return the figures as a dict, as a logger takes them."""
        return {**asdict(self), "saving": self.saving}


def stats_of(
    manifest: Manifest, state: State, *, disk_bytes: int, ram_bytes: int, pinned_bytes: int = 0
) -> Stats:
    rows = manifest.in_whole_steps(state.tally.length)
    shards = [as_sealed(record, state.fills) for record in manifest.shards]
    return Stats(
        rows=rows,
        max_rows=manifest.max_rows,
        logical_bytes=rows * sum(column.field.row_bytes for column in manifest.columns),
        disk_bytes=disk_bytes,
        ram_bytes=ram_bytes,
        pinned_bytes=pinned_bytes,
        dense_bytes=manifest.stored_row_bytes * manifest.max_rows,
        frame_bytes=sum(record.occupied_bytes(0) for record in shards),
        planes=sum(each.planes for each in shards if manifest.kinds[each.kind].plane_bytes),
        shards=len(shards),
        ram_shards=sum(record.in_ram for record in shards),
        compressed=any(record.compressed for record in shards),
    )


class PinnedShards:
    """The shards of the checkpoints that this process has saved or loaded.

    A checkpoint never changes, so its files are listed once. It can only be moved or replaced.
    """

    def __init__(self) -> None:
        # By checkpoint, what told its directory apart when it was listed, and its shards' blocks.
        self._listed: dict[Path, tuple[object, Blocks]] = {}
        self._all: Blocks | None = None
        self._total = 0

    def track(self, checkpoint: Path) -> None:
        self._listed[checkpoint] = "not listed yet", {}

    def size(self, store: Directory, identity: str) -> int:
        """The bytes of those that `store`, on the same volume, has dropped."""
        for path, (stamp, _) in list(self._listed.items()):
            if _stamp(path) != stamp:
                self._all = None
                del self._listed[path]
                with contextlib.suppress(OSError, StopIteration):
                    for now in [path] if _stamp(path) else _renamed(path, identity):
                        self._listed[now] = _stamp(now), _shard_blocks(Directory(now))
        if not self._listed:
            return 0
        if self._all is None:
            device, listed = store.device(), (blocks for _, blocks in self._listed.values())
            self._all = {f: n for blocks in listed for f, n in blocks.items() if f[0] == device}
            self._total = sum(self._all.values())
        return 512 * (self._total - sum(self._all.get(file, 0) for file in _shard_blocks(store)))


def _stamp(directory: Path) -> tuple[int, int] | None:
    try:
        status = directory.stat()
    except OSError:
        return None
    return status.st_ino, status.st_mtime_ns


def _shard_blocks(directory: Directory) -> Blocks:
    found = (directory.status(name, follow_links=False) for name in files.shard_files(directory))
    return {(status.st_dev, status.st_ino): status.st_blocks for status in found if status}


def _renamed(checkpoint: Path, identity: str) -> list[Path]:
    """Where a checkpoint that is gone may be: torchrl saves under one name, and then renames."""
    way_down = (*reversed(checkpoint.parents), checkpoint)
    gone = next(path for path in way_down if not os.path.exists(path))
    found = []
    for name in os.listdir(gone.parent):
        candidate = gone.parent / name / checkpoint.relative_to(gone)
        with contextlib.suppress(OSError):
            manifest = manifest_in(Directory(candidate))
            if manifest is not None and manifest.identity == identity:
                found.append(candidate)
    return found
