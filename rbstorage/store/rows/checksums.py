"""Keeping the checksums of a live store's rows. `format/durability/checksums.py` says what for."""

from collections.abc import Mapping, Sequence

import numpy as np

from rbstorage import kernel
from rbstorage.format.durability.checksums import seed_of
from rbstorage.format.manifest import CHECKSUMS, Column
from rbstorage.pool import PlaneReader

# Smaller arrays are still in the processor's cache after they are copied.
_FEWEST_BYTES_TO_COPY_IN_KERNEL = 2**16

# By column number.
Values = Mapping[int, np.ndarray]


class Checksums:
    """For one mapping of the columns, whose `arrays` are by number. Callers hold the lock."""

    def __init__(
        self, columns: Sequence[Column], arrays: Sequence[np.ndarray], reader: PlaneReader
    ) -> None:
        self._arrays, self._reader = arrays, reader
        self._columns = [(c.number, seed_of(c), c.kind) for c in columns if c.row_bytes]
        self._dense = {c.number: c.row_bytes for c in columns if c.kind is None}
        self._widest_bytes = max(self._dense.values(), default=0)

    def _summands(self, stored: Values | Sequence[np.ndarray], sources: Values) -> tuple:
        """They are never kept, because they would keep removed shards mapped."""
        of_kind = self._reader.of_kind
        return tuple(
            [
                (stored[n], seed, None if kind is None else of_kind(kind).table, sources.get(n))
                for n, seed, kind in self._columns
            ]
        )

    def to_copy_on_the_way(self, values: Values, row_count: int) -> dict[int, np.ndarray]:
        """Those of a write's `values` that are best copied while their checksums are taken."""
        if row_count * self._widest_bytes < _FEWEST_BYTES_TO_COPY_IN_KERNEL:
            return {}
        return {
            number: array
            for number, array in values.items()
            if self._dense.get(number)
            and array.flags.c_contiguous
            and array.dtype == self._arrays[number].dtype
            and not np.may_share_memory(array, self._arrays[number])
        }

    def number_in_place(self, rows: np.ndarray, first_number: int, sources: Values) -> None:
        """Copy `sources` into `rows`, and give those their checksums and new write numbers.

        A `first_number` of 0 keeps the numbers.
        """
        parts = self._summands(self._arrays, sources)
        kernel.checksum_rows(parts, rows, self._arrays[CHECKSUMS], first_number)

    def copied_with_records(
        self, rows: np.ndarray | slice, values: Values, first_number: int = 0
    ) -> dict[int, np.ndarray]:
        """Private copies of new `values` for `rows`, and last the records that go with them."""
        old = values.get(CHECKSUMS, self._arrays[CHECKSUMS][rows])
        records = np.empty_like(old) if first_number else old.copy()
        sources = self.to_copy_on_the_way(values, len(records))
        copies = {
            number: np.empty_like(array) if number in sources else array.copy()
            for number, array in values.items()
        }
        stored = copies
        if len(copies) < len(self._arrays) - 1 + (CHECKSUMS in copies):
            stored = {number: self._arrays[number][rows] for number, *_ in self._columns} | copies
        parts = self._summands(stored, sources)
        kernel.checksum_rows(parts, np.arange(len(records)), records, first_number)
        copies[CHECKSUMS] = records
        return copies
