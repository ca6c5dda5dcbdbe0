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

For a power cut that order must also hold on the disk. So the copies are synced before step 3, and
the ids before step 4. These two syncs are *barriers*.

`sweep` and `compact` do all that at once. `Sweep` and `Move` do it in small steps, between which
any process may write. A write can then use a plane that the sweep took for dead, so the sweep is
only a hint, and step 3 alone makes it safe to remove the shard:

- Before step 3 the shard is marked as *leaving*, and no write is given its ids from then on. So
  the rows that step 3 has passed stay free of them.
- A plane that step 3 meets, and step 1 did not copy, is copied then.

Until step 3 ends, no row may use the copies. So whoever else frees shards must first make sure
that the `Move` is never continued. Neither class holds a mapping between its steps.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from rbstorage.format.ids import ZERO_ID, first_id, serial_of, slot_of
from rbstorage.format.placement import DISK
from rbstorage.format.shards.record import ShardRecord
from rbstorage.format.shards.writing import final_copy
from rbstorage.kernel import NewPlanes, mark
from rbstorage.pool.pool import Placement, Pool
from rbstorage.pool.protocols import SpaceBudget, SyncBarriers
from rbstorage.pool.tiers import NoRoom, no_space_as_no_room
from rbstorage.system.io import Piece
from rbstorage.threads import Job

# Each step takes a fraction of a millisecond.
_IDS_AT_A_TIME = 2**16
_MOST_PLANES_IN_A_STEP = 256
_MOST_BYTES_IN_A_STEP = 2**20


@dataclass(frozen=True)
class Usage:
    """A shard, as if sealed, and which of its slots some row refers to."""

    record: ShardRecord
    live: np.ndarray

    @cached_property
    def dead_share(self) -> float:
        return 1 - np.count_nonzero(self.live) / len(self.live) if len(self.live) else 1.0

    @property
    def stored_bytes(self) -> int:
        return self.record.occupied_bytes(0)


class _Cursor:
    """A pass over the id columns, which may gain rows and columns on the way."""

    def __init__(self) -> None:
        self._column = self._offset = self.passed_ids = 0

    def next_piece(self, id_columns: Sequence[np.ndarray]) -> np.ndarray | None:
        while self._column < len(id_columns):
            ids = id_columns[self._column][self._offset : self._offset + _IDS_AT_A_TIME]
            if len(ids):
                self._offset += len(ids)
                self.passed_ids += len(ids)
                return ids
            self._column, self._offset = self._column + 1, 0
        return None


class Sweep:
    """Finds the usage of the planes that are stored when it starts."""

    def __init__(self, pool: Pool) -> None:
        shards = map(pool.catalog.as_sealed, pool.catalog.manifest.shards)
        self._records = records = sorted(shards, key=lambda record: record.serial)
        counts = np.array([record.planes for record in records], np.int64)
        first_ids = np.array([first_id(record.serial) for record in records], np.int64)
        self._ranges = np.column_stack([first_ids, counts, counts.cumsum() - counts])
        self._live = np.zeros(counts.sum(), bool)
        self.cursor = _Cursor()

    def step(self, id_columns: Sequence[np.ndarray]) -> bool:
        """False once every id has been read."""
        ids = self.cursor.next_piece(id_columns)
        if ids is not None:
            mark(ids, self._ranges, self._live)
        return ids is not None

    def usages(self) -> list[Usage]:
        extents = zip(self._records, self._ranges[:, 2].tolist(), strict=True)
        return [Usage(record, self._live[at : at + record.planes]) for record, at in extents]


def sweep(pool: Pool, id_columns: Sequence[np.ndarray]) -> list[Usage]:
    """The usage of every shard by the flat arrays of ids."""
    whole = Sweep(pool)
    while whole.step(id_columns):
        pass
    return whole.usages()


class Move:
    """Empties one sealed shard and retires it. After an exception it must not be continued."""

    def __init__(self, usage: Usage, barriers: SyncBarriers) -> None:
        self._record, self._uncopied = usage.record, usage.live.nonzero()[0]
        self._new_ids = np.zeros(usage.record.planes, np.int64)
        self.cursor, self.copied_planes = _Cursor(), 0
        self._barriers, self._has_new_copies, self._has_passed_ids = barriers, False, False
        # What the next step will first wait for. The caller may start it meanwhile.
        self.barrier: Job | None = None

    def step(self, pool: Pool, id_columns: Sequence[np.ndarray], placement: Placement) -> bool:
        """False once the shard is gone. Raises NoRoom."""
        barrier, self.barrier = self.barrier, None
        self._barriers.wait(barrier)
        if len(self._uncopied):
            plane_bytes = pool.catalog.manifest.kinds[self._record.kind].plane_bytes
            count = min(_MOST_BYTES_IN_A_STEP // (plane_bytes + 1) + 1, _MOST_PLANES_IN_A_STEP)
            self.copy(pool, placement, count)
        elif self._has_new_copies:
            self.barrier, self._has_new_copies = self._barrier_for_copies(pool), False
        elif not self._has_passed_ids:
            # Not earlier: by now the index leads writes to the copies, so they share as before.
            pool.catalog.set_leaving(self._record.serial)
            if (ids := self.cursor.next_piece(id_columns)) is not None:
                self._replace_ids(pool, ids, placement)
            else:
                self.barrier, self._has_passed_ids = self._barriers.for_ids(), True
        else:
            # The shard may have left RAM since the sweep, so its record is looked up again.
            pool.retire([pool.reader.shards[self._record.serial].record])
            pool.catalog.set_leaving(0)
            return False
        return True

    def _barrier_for_copies(self, pool: Pool) -> Job | None:
        pool.catalog.persist()
        first = serial_of(int(self._new_ids[self._new_ids != ZERO_ID].min()))
        shards = (each for each in pool.catalog.manifest.shards if each.serial >= first)
        return self._barriers.for_shards(each for each in shards if each.kind == self._record.kind)

    def _replace_ids(self, pool: Pool, ids: np.ndarray, placement: Placement) -> None:
        moved = (serial_of(ids) == self._record.serial).nonzero()[0]
        if not len(moved):
            return
        slots = slot_of(ids[moved])
        if len(missed := slots[self._new_ids[slots] == ZERO_ID]):
            _copy(pool, self._record, np.unique(missed), self._new_ids, placement)
            self._barriers.wait(self._barrier_for_copies(pool))
        pool.catalog.require_persisted()
        pool.budget.before_writing(ids)
        self._barriers.note_moving_ids()
        ids[moved] = self._new_ids[slots]

    def copy(self, pool: Pool, placement: Placement, count: int) -> None:
        """Append up to `count` more of the live planes."""
        slots, self._uncopied = self._uncopied[:count], self._uncopied[count:]
        _copy(pool, self._record, slots, self._new_ids, placement)
        self.copied_planes += len(slots)
        self._has_new_copies |= len(slots) > 0


def compact(
    pool: Pool,
    usage: Usage,
    id_columns: Sequence[np.ndarray],
    placement: Placement,
    barriers: SyncBarriers,
) -> None:
    """Append a sealed shard's live planes again, point the rows at them, and retire it."""
    move, placement = Move(usage, barriers), placement._replace(use_reserve=True)
    move.copy(pool, placement, usage.record.planes)
    while move.step(pool, id_columns, placement):
        pass


def _copy(
    pool: Pool, record: ShardRecord, wanted: np.ndarray, new_ids: np.ndarray, placement: Placement
) -> None:
    """Append the planes in the ascending slots `wanted` again, and note their ids by slot."""
    shard = pool.reader.shards[record.serial]
    for slots, planes in shard.batches(wanted):
        # Each is like its old base, if that is moving with it or has moved already.
        bases, positions = shard.bases(slots), np.arange(len(slots))
        among_these = slots.searchsorted(bases)
        likes = np.where(slots[among_these] == bases, among_these, len(slots) + positions)
        ids = np.concatenate([np.zeros_like(positions), new_ids.take(bases, mode="clip")])
        new = NewPlanes(planes, shard.digests(slots).tobytes(), likes, positions, ids)
        pool.append(record.kind, new, placement)
        new_ids[slots] = ids[: len(slots)]


def finalize(pool: Pool, record: ShardRecord, barriers: SyncBarriers, *, use_reserve: bool) -> None:
    """Rewrite a sealed shard on disk, in the form that its backend keeps. Its ids stay the same."""
    pool.budget.claim_addresses(DISK, record.size, use_reserve=True)
    copy = final_copy(pool.reader.shards[record.serial], record)
    with no_space_as_no_room(DISK, record.size):
        pool.tiers.create(copy.record, _claimed(pool.budget, copy.pieces(), use_reserve))
    try:
        barriers.wait(None if record.in_ram else barriers.for_shards([copy.record]))
    except (NoRoom, OSError):
        pool.tiers.remove(copy.record)
        raise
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
