"""Checking every size, digest and id of a snapshot."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np
import xxhash

from rbstorage.errors import CorruptStoreError
from rbstorage.format.ids import IdLookup, serial_of, slot_of
from rbstorage.format.manifest import Column, as_bytes
from rbstorage.format.shards.record import ShardRecord
from rbstorage.format.shards.shard import PIECE_BYTES
from rbstorage.snapshot.snapshot import Snapshot
from rbstorage.terminal import progress_bar

# Called with the bytes that have been dealt with since the last call.
Progress = Callable[[int], None]


@dataclass(frozen=True)
class Damage:
    """A faulty file, and the rows that cannot be trusted because of it."""

    name: str
    error: CorruptStoreError
    rows: np.ndarray


def verify(snapshot: Snapshot) -> None:
    """As `check_all`, with a progress bar."""
    with progress_bar("Checking", bytes_to_check(snapshot)) as advance:
        check_all(snapshot, advance)


def check_all(snapshot: Snapshot, progress: Progress) -> None:
    """Raise the first damage; sizes come first, because they cost nothing."""
    for item in snapshot.on_disk:
        check_size(snapshot, item)
    for damage in find_damage(snapshot, progress):
        raise damage.error


def find_damage(snapshot: Snapshot, progress: Progress = lambda size: None) -> Iterator[Damage]:
    for item in snapshot.on_disk:
        if isinstance(item, Column):
            damage = column_damage(snapshot, item, progress)
        else:
            damage = _shard_damage(snapshot, item, progress)
        if damage is not None:
            yield damage


def bytes_to_check(snapshot: Snapshot) -> int:
    return sum(
        snapshot.length * item.row_bytes if isinstance(item, Column) else item.size
        for item in snapshot.on_disk
    )


def rows_in_ram(snapshot: Snapshot) -> np.ndarray:
    """The rows of which some part was in the RAM fallback, and so is in no file."""
    if any(column.in_ram for column in snapshot.manifest.columns):
        return np.arange(snapshot.length)
    serials = [record.serial for record in snapshot.manifest.shards if record.in_ram]
    if not serials:
        return np.zeros(0, np.int64)
    return _rows_that_use(snapshot, lambda ids: np.isin(serial_of(ids), serials))


def check_size(snapshot: Snapshot, item: Column | ShardRecord) -> None:
    size = snapshot.source.size(item.name) or 0
    may_be_longer = isinstance(item, ShardRecord) and item.may_have_tail
    if size < item.size or (size > item.size and not may_be_longer):
        raise snapshot.damaged(item.name, f"it has {size:,} bytes, not {item.size:,}")


def column_pieces(snapshot: Snapshot, column: Column) -> Iterator[tuple[int, np.ndarray]]:
    """The first row of each piece, and its stored rows."""
    step, length = max(PIECE_BYTES // max(column.row_bytes, 1), 1), snapshot.tally.length
    for start in range(0, length, step):
        yield start, snapshot.stored_range(column, start, min(start + step, length))


def _rows_that_use(snapshot: Snapshot, test: Callable[[np.ndarray], np.ndarray]) -> np.ndarray:
    """The rows with a plane id that passes `test`, as far as the columns can be read."""
    found = [np.zeros(0, np.int64)]
    for column in snapshot.on_disk:
        if isinstance(column, Column) and column.kind is not None:
            try:
                for start, ids in column_pieces(snapshot, column):
                    found.append(start + np.flatnonzero(test(ids).any(axis=1)))
            except CorruptStoreError:
                continue
    return np.unique(np.concatenate(found))


def _shard_damage(snapshot: Snapshot, record: ShardRecord, progress: Progress) -> Damage | None:
    bad, error = None, None
    try:
        check_size(snapshot, record)
        shard = snapshot.shard(record, is_read_whole=True)
        shard.check_structure()
        bad = np.ones(record.planes, bool)
        for start in range(0, record.planes, shard.batch_planes):
            slots = np.arange(start, min(start + shard.batch_planes, record.planes))
            bad[slots] = ~shard.match_digests(slots)
        if bad.any():
            raise shard.damaged(f"{bad.sum():,} of its {len(bad):,} frames fail their checksum")
    except CorruptStoreError as found:
        error = found
    progress(record.size)
    if error is None:
        return None

    def is_bad(ids: np.ndarray) -> np.ndarray:
        is_here = serial_of(ids) == record.serial
        return is_here if bad is None else is_here & bad.take(slot_of(ids), mode="clip")

    return Damage(record.name, error, _rows_that_use(snapshot, is_bad))


def column_damage(
    snapshot: Snapshot, column: Column, progress: Progress = lambda size: None
) -> Damage | None:
    shards = (record for record in snapshot.manifest.shards if record.kind == column.kind)
    lookup = IdLookup(sorted((record.serial, record.planes) for record in shards))
    digest, astray = xxhash.xxh3_128(), []
    try:
        check_size(snapshot, column)
        for start, values in column_pieces(snapshot, column):
            digest.update(as_bytes(values).data)
            if column.kind is not None:
                astray += (start + np.flatnonzero(lookup.find(values)[1].any(axis=1))).tolist()
            progress(values.nbytes)
        if astray:
            reason = f"{len(astray):,} of its rows refer to frames that no shard holds"
            return Damage(column.name, snapshot.damaged(column.name, reason), np.array(astray))
        if column.digest not in (None, digest.hexdigest()):
            raise snapshot.damaged(column.name, "its checksum does not match")
        for offset, (trailer,) in column.trailer:
            if snapshot.source.read(column.name, offset, len(trailer)) != trailer:
                raise snapshot.damaged(column.name, "its index of chunks is altered")
    except CorruptStoreError as error:
        return Damage(column.name, error, np.arange(snapshot.length))
    return None
