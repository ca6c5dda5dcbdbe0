"""What a store holds and occupies."""

import contextlib
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from rbstorage.format import files
from rbstorage.format.manifest import Manifest
from rbstorage.format.state import State, as_sealed
from rbstorage.snapshot.metadata import manifest_in
from rbstorage.system import paths
from rbstorage.system.directory import Directory


@dataclass(frozen=True)
class Stats:
    """What `SafeMemmapStorage.stats` returns. docs/api.md describes each field."""

    rows: int
    max_rows: int
    # What the rows would take as dense arrays.
    logical_bytes: int
    disk_bytes: int
    ram_bytes: int
    # Shards that only this run's checkpoints still hold, on the same volume.
    pinned_bytes: int
    # Columns are allocated for all `max_rows` at once.
    dense_bytes: int
    frame_bytes: int
    # Stored planes, counting those that wait to be reclaimed.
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


def pinned_bytes(store: Directory, identity: str, checkpoints: set[Path]) -> int:
    """The bytes of shards that only `checkpoints` hold. It also brings that set up to date."""
    for path in [path for path in checkpoints if not paths.exists(path)]:
        checkpoints.remove(path)
        with contextlib.suppress(OSError, StopIteration):
            checkpoints.update(_renamed(path, identity))
    held = {}
    for path in checkpoints:
        held.update(_shard_blocks(Directory(path)))
    if not held:
        return 0
    device, live = store.device(), _shard_blocks(store)
    return 512 * sum(n for file, n in held.items() if file[0] == device and file not in live)


def _shard_blocks(directory: Directory) -> dict[tuple[int, int], int]:
    """By device and inode."""
    found = (directory.status(name, follow_links=False) for name in files.shard_files(directory))
    return {(status.st_dev, status.st_ino): status.st_blocks for status in found if status}


def _renamed(checkpoint: Path, identity: str) -> list[Path]:
    """Where a checkpoint that is gone may be: torchrl saves under one name, and then renames."""
    way_down = (*reversed(checkpoint.parents), checkpoint)
    gone = next(path for path in way_down if not paths.exists(path))
    found = []
    for name in paths.names_in(gone.parent):
        candidate = gone.parent / name / checkpoint.relative_to(gone)
        with contextlib.suppress(OSError):
            manifest = manifest_in(Directory(candidate))
            if manifest is not None and manifest.identity == identity:
                found.append(candidate)
    return found
