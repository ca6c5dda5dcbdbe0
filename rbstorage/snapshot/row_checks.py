"""Working out the checksums of a snapshot's rows from its files."""

import contextlib
from collections.abc import Callable, Sequence

import numpy as np

from rbstorage import kernel
from rbstorage.errors import CorruptStoreError
from rbstorage.format.durability.checksums import NUMBER, numbers_in_ring_order, seed_of
from rbstorage.format.ids import first_id
from rbstorage.format.manifest import Column
from rbstorage.snapshot.snapshot import Snapshot

# Small enough for the processor's cache.
_PIECE_BYTES = 2**20


def has_checksums(snapshot: Snapshot) -> bool:
    """False for version 1, and for a run that had them in RAM."""
    column = snapshot.manifest.checksums
    return column is not None and not column.in_ram


def stored_records(snapshot: Snapshot) -> np.ndarray:
    """A copy of each row's record. Without checksums, the write numbers follow from the ring."""
    length, column = snapshot.length, snapshot.manifest.checksums
    if column is not None and has_checksums(snapshot):
        return snapshot.stored_range(column, 0, length).copy()
    records, tally = np.zeros((length, 2), np.uint64), snapshot.tally
    records[:, NUMBER] = numbers_in_ring_order(length, snapshot.oldest_row, tally.rows_written)
    return records


class RowChecker:
    """Works out checksums over some `columns`, with the planes that `snapshot` has now."""

    def __init__(self, snapshot: Snapshot, columns: Sequence[Column]) -> None:
        kinds = {column.kind for column in columns} - {None}
        self._columns, self._tables = columns, {k: _digest_table(snapshot, k) for k in kinds}

    def true_records(self, stored: Sequence[np.ndarray], records: np.ndarray) -> np.ndarray:
        """Return `records`, with the checksums of the rows that are `stored` in the columns."""
        parts = tuple(
            kernel.Summand(rows, seed_of(column), self._tables.get(column.kind))
            for column, rows in zip(self._columns, stored, strict=True)
            if column.row_bytes
        )
        true = records.copy()
        kernel.checksum_rows(parts, np.arange(len(true)), true)
        return true


def true_records(
    snapshot: Snapshot,
    stored: np.ndarray,
    columns: Sequence[Column] | None = None,
    progress: Callable[[int], None] = lambda size: None,
) -> np.ndarray:
    """The `stored` records, with the checksums that the rows have now, over some `columns`."""
    columns = snapshot.manifest.columns if columns is None else columns
    checker, records = RowChecker(snapshot, columns), stored.copy()
    row_bytes = sum(column.row_bytes for column in columns)
    step = max(_PIECE_BYTES * len(columns) // max(row_bytes, 1), 1)
    for start in range(0, len(records), step):
        stop = min(start + step, len(records))
        rows = [snapshot.stored_range(column, start, stop) for column in columns]
        records[start:stop] = checker.true_records(rows, records[start:stop])
        progress((stop - start) * row_bytes)
    return records


def _digest_table(snapshot: Snapshot, kind: int | None) -> kernel.ShardTable:
    """A shard that cannot be read is left out, so that the rows which use it fail."""
    sources = []
    for record in sorted(snapshot.manifest.shards, key=lambda record: record.serial):
        if record.kind == kind and not record.in_ram:
            with contextlib.suppress(CorruptStoreError):
                table = snapshot.shard(record).view[record.table_offset : record.table_end]
                sources.append(
                    kernel.StoredPlanes(first_id(record.serial), record.planes, b"", table, False)
                )
    return kernel.shard_table(sources)
