"""Proving that the values and ids in a finished store's columns are those that were written.

There are two proofs. A row's checksum covers that row in every column, and a column's digest covers
all of its rows. A read takes whichever needs fewer bytes.

Only a digest can refuse a read. A row may fail its checksum and still be right: the damage may be
in another key or in the checksum itself, and a release that let views edit rows could save one with
its old checksum. The digest settles that, and tells which file is damaged. Version 1 has only
digests.
"""

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from rbstorage import kernel
from rbstorage.errors import damage_error
from rbstorage.format.durability.checksums import seed_of
from rbstorage.format.manifest import CHECKSUMS, Column, Manifest, column_digest
from rbstorage.format.shards.shard import PIECE_BYTES
from rbstorage.pool import PlaneReader
from rbstorage.system import mmap


class ColumnChecks:
    """Threads can share it. `written` has the rows that each column's digest covers, by number."""

    def __init__(
        self, root: Path, manifest: Manifest, written: Mapping[int, np.ndarray], reader: PlaneReader
    ) -> None:
        self._root, self._manifest, self._written = root, manifest, written
        self._shards = reader.shards
        self._summands = [
            (c.number, seed_of(c), None if c.kind is None else reader.of_kind(c.kind).table)
            for c in manifest.columns
            if c.row_bytes
        ]
        # The columns that are not yet proved whole. One with no digest has nothing to be held to.
        self._in_doubt = {c.number for c in manifest.columns if c.digest and c.size}
        self._sound_kinds: set[int] = set()

    def check(
        self, rows: np.ndarray, columns: Sequence[Column], copies: Mapping[int, np.ndarray]
    ) -> None:
        """Raise CorruptStoreError unless `rows` are as they were written in `columns`.

        `copies` has those rows of any columns that the caller has read already, by number.
        """
        columns = [column for column in columns if column.number in self._in_doubt]
        manifest, whole_bytes = self._manifest, sum(self._written[c.number].nbytes for c in columns)
        are_few = len(rows) * manifest.stored_row_bytes < whole_bytes
        if not (manifest.checksums and are_few and self._match_checksums(rows, copies)):
            for column in columns:
                self._check_whole(column)

    def _match_checksums(self, rows: np.ndarray, copies: Mapping[int, np.ndarray]) -> bool:
        written, step = self._written, max(PIECE_BYTES // self._manifest.stored_row_bytes, 1)
        for start in range(0, len(rows), step):
            piece = slice(start, start + step)
            some, parts = rows[piece], []
            for number, seed, table in self._summands:
                values = (
                    copies[number][piece] if number in copies else written[number].take(some, 0)
                )
                parts.append(kernel.Summand(values, seed, table))
            records = written[CHECKSUMS].take(some, 0)
            stored = records.tobytes()
            kernel.checksum_rows(tuple(parts), np.arange(len(records)), records)
            if records.tobytes() != stored:
                return False
        return True

    def _check_whole(self, column: Column) -> None:
        if column_digest(self._written[column.number]) != column.digest:
            raise damage_error(
                f"{self._root / column.name} is damaged: its checksum does not match."
            )
        if column.kind is not None and column.kind not in self._sound_kinds:
            # Unlike a row's checksum, the digest does not say which plane an id stands for. So each
            # shard must be the one that its name says, with its entries in their order.
            for shard in self._shards.values():
                if shard.record.kind == column.kind:
                    mmap.prefetch(shard.content, [(0, shard.record.table_end)])
                    shard.check_structure()
            self._sound_kinds.add(column.kind)
        self._in_doubt.discard(column.number)
