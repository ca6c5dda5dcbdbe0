"""The checksums of rows, which docs/format.md defines."""

from typing import NamedTuple

import numpy as np

from rbstorage.kernel import selection
from rbstorage.kernel.coding import ShardTable


class Summand(NamedTuple):
    """The contiguous rows of one column. With `shards` they hold ids, which count as digests.

    With a `source`, which is contiguous too, the rows that are asked for are first copied from it.
    That takes hardly longer than the copy alone. It is not for ids.
    """

    rows: np.ndarray
    seed: int
    shards: ShardTable | None
    source: np.ndarray | None = None


def checksum_rows(
    columns: tuple[Summand, ...], rows: np.ndarray, records: np.ndarray, first_number: int = 0
) -> None:
    """Set the checksums of `rows` in `records`, which has a write number and a checksum a row.

    Each column has as many rows as `records`. Given a `first_number`, the rows are numbered from
    it. Otherwise they keep their numbers.
    """
    selection.functions.checksum_rows(columns, rows, records, first_number)
