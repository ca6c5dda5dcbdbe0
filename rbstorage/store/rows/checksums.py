"""Keeping the checksums of a live store's rows. `format/durability/checksums.py` says what for."""

from collections.abc import Mapping, Sequence

import numpy as np

from rbstorage import kernel
from rbstorage.format.durability.checksums import seed_of
from rbstorage.format.manifest import CHECKSUMS, Column
from rbstorage.pool import PlaneReader

# By column number.
Values = Mapping[int, np.ndarray]


class Checksums:
    """For one mapping of the columns, whose `arrays` are by number. Callers hold the lock."""

    def __init__(
        self, columns: Sequence[Column], arrays: Sequence[np.ndarray], reader: PlaneReader
    ) -> None:
        self._arrays, self._reader = arrays, reader
        self._columns = [(c.number, seed_of(c), c.kind) for c in columns if c.row_bytes]

    def _summands(self, stored: Values | Sequence[np.ndarray]) -> tuple[kernel.Summand, ...]:
        """They are never kept, because they would keep removed shards mapped."""
        of_kind = self._reader.of_kind
        return tuple(
            kernel.Summand(stored[number], seed, None if kind is None else of_kind(kind).table)
            for number, seed, kind in self._columns
        )

    def number_in_place(self, rows: np.ndarray, first_number: int) -> None:
        """Give `rows` their checksums and, unless `first_number` is 0, new write numbers."""
        parts = self._summands(self._arrays)
        kernel.checksum_rows(parts, rows, self._arrays[CHECKSUMS], first_number)

    def with_records(self, rows: np.ndarray, values: Values) -> dict[int, np.ndarray]:
        """Return new `values` for `rows`, and the records that go with them."""
        records = values.get(CHECKSUMS, self._arrays[CHECKSUMS][rows]).copy()
        stored = {
            number: np.ascontiguousarray(values[number])
            if number in values
            else self._arrays[number][rows]
            for number, *_ in self._columns
        }
        kernel.checksum_rows(self._summands(stored), np.arange(len(records)), records)
        return {**values, CHECKSUMS: records}
