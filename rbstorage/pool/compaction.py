"""Finding the planes that rows still use, and moving them so that shards can be freed.

There are no reference counts. A *sweep* reads every id in the columns and marks its slot as live.
*Compaction* then empties a shard in four steps, under the store's lock:

1. Its live planes are appended again, to the open shard.
2. The catalog is written to disk, so that the new ids are good there too.
3. Each id in the columns is replaced by its new one.
4. The old shard is unlisted, and then removed.

Every row reads the same at every moment, even after a kill, with no redo record. That holds
because the old and the new id of a plane are both good from step 2 until step 4, and because an
id is one aligned word, which cannot be half written. Stopping early leaves only duplicates.
"""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from rbstorage.format.ids import first_id, serial_of, slot_of
from rbstorage.format.placement import DISK
from rbstorage.format.shards.record import ShardRecord
from rbstorage.format.shards.writing import final_copy
from rbstorage.pool.pool import Placement, Pool
from rbstorage.pool.protocols import SpaceBudget
from rbstorage.pool.tiers import no_space_as_no_room
from rbstorage.system.io import Piece

_IDS_AT_A_TIME = 2**16


@dataclass(frozen=True)
class Usage:
    """A shard, as if sealed, and which of its slots some row refers to."""

    record: ShardRecord
    live: np.ndarray

    @property
    def dead_share(self) -> float:
        return 1 - np.count_nonzero(self.live) / len(self.live) if len(self.live) else 1.0

    @property
    def stored_bytes(self) -> int:
        return self.record.occupied_bytes(0)


def _pieces(id_columns: Sequence[np.ndarray]) -> Iterator[np.ndarray]:
    for column in id_columns:
        for start in range(0, len(column), _IDS_AT_A_TIME):
            yield column[start : start + _IDS_AT_A_TIME]


def sweep(pool: Pool, id_columns: Sequence[np.ndarray]) -> list[Usage]:
    """The usage of every shard by the flat arrays of ids."""
    shards = map(pool.catalog.as_sealed, pool.catalog.manifest.shards)
    records = sorted(shards, key=lambda record: record.serial)
    first_ids = np.array([0, *(first_id(record.serial) for record in records)])
    edges = np.cumsum([0, 1, *(record.planes for record in records)])
    shifts = edges[:-1] - first_ids
    live = np.zeros(edges[-1], bool)
    for ids in _pieces(id_columns):
        live[ids + shifts[first_ids.searchsorted(ids, "right") - 1]] = True
    return [Usage(record, live[edges[at] : edges[at + 1]]) for at, record in enumerate(records, 1)]


def compact(
    pool: Pool, usage: Usage, id_columns: Sequence[np.ndarray], placement: Placement
) -> None:
    """Append a sealed shard's live planes again, point the rows at them, and retire it."""
    record = usage.record
    shard = pool.reader.shards[record.serial]
    new_ids = np.zeros(record.planes, np.int64)
    placement = placement._replace(use_reserve=True)
    for slots, planes in shard.batches(usage.live.nonzero()[0]):
        digests = shard.digests(slots).view("V16").reshape(-1).tolist()
        bases = _bases_after_move(slots, shard.bases(slots), new_ids)
        stored = pool.append(record.kind, planes, digests, bases, placement)
        new_ids[slots] = list(itertools.chain.from_iterable(stored))
    if usage.live.any():
        pool.catalog.persist()
        pool.catalog.require_persisted()
        for ids in _pieces(id_columns):
            moved = (serial_of(ids) == record.serial).nonzero()[0]
            if len(moved):
                pool.budget.before_writing(ids)
                ids[moved] = new_ids[slot_of(ids[moved])]
    pool.retire([record])


def _bases_after_move(slots: np.ndarray, bases: np.ndarray, new_ids: np.ndarray) -> list[int]:
    """For `Pool.append`: each plane's old base, if that is moving with it or has moved already."""
    positions = slots.searchsorted(bases)
    is_moving = slots[positions] == bases
    steps_back = positions - np.arange(len(slots))
    return list(np.where(is_moving, steps_back, new_ids.take(bases, mode="clip")).tolist())


def finalize(pool: Pool, record: ShardRecord, *, use_reserve: bool) -> None:
    """Rewrite a sealed shard on disk, in the form that its backend keeps. Its ids stay the same."""
    pool.budget.claim_addresses(DISK, record.size, use_reserve=True)
    copy = final_copy(pool.reader.shards[record.serial], record)
    with no_space_as_no_room(DISK, record.size):
        pool.tiers.create(copy.record, _claimed(pool.budget, copy.pieces(), use_reserve))
    pool.publish_new(copy.record)
    pool.tiers.remove(record)


def _claimed(budget: SpaceBudget, pieces: Iterable[Piece], use_reserve: bool) -> Iterator[Piece]:
    """`pieces` of a new file, each let through only if the disk has room for it."""
    written = 3 * budget.block_bytes
    budget.claim(DISK, written, use_reserve=use_reserve)
    for offset, buffers in pieces:
        size = sum(map(len, buffers))
        budget.claim(DISK, size, use_reserve=use_reserve, unlisted_bytes=written)
        written += size
        yield offset, buffers
