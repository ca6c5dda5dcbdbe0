"""Keeping the checksums of a live store's rows. `format/durability/checksums.py` says what for."""

from collections.abc import Callable, Mapping, Sequence

import numpy as np

from rbstorage import kernel
from rbstorage.format.durability.checksums import summands
from rbstorage.format.manifest import CHECKSUMS, Column
from rbstorage.pool import PlaneReader


class Checksums:
    """For one mapping of the columns, whose `arrays` are by number. Callers hold the lock."""

    def __init__(
        self, columns: Sequence[Column], arrays: Sequence[np.ndarray], reader: PlaneReader
    ) -> None:
        self._columns, self._arrays, self._reader = columns, arrays, reader
        self._dense = self._summands([c for c in columns if c.kind is None], self._whole)
        self._with_ids = [column for column in columns if column.kind is not None]

    def _whole(self, column: Column) -> np.ndarray:
        return self._arrays[column.number]

    def _summands(
        self, columns: Sequence[Column], stored: Callable[[Column], np.ndarray]
    ) -> tuple[kernel.Summand, ...]:
        """Those with ids are never kept, because they would keep removed shards mapped."""
        return summands(columns, stored, lambda kind: self._reader.of_kind(kind).table)

    def number_in_place(self, rows: np.ndarray, first_number: int) -> None:
        """Give the records of `rows` new numbers, or with 0 the same, and their checksums."""
        parts = self._dense + self._summands(self._with_ids, self._whole)
        kernel.checksum_rows(parts, rows, self._arrays[CHECKSUMS], first_number)

    def records_for(
        self, rows: np.ndarray | slice, values: Mapping[int, np.ndarray], first_number: int = 0
    ) -> np.ndarray:
        """The records that `rows` would have with these contiguous `values` in some columns."""

        def stored(column: Column) -> np.ndarray:
            given = values.get(column.number)
            return self._arrays[column.number][rows] if given is None else given

        records = values.get(CHECKSUMS, self._arrays[CHECKSUMS][rows]).copy()
        parts = self._summands(self._columns, stored)
        kernel.checksum_rows(parts, np.arange(len(records)), records, first_number)
        return records
