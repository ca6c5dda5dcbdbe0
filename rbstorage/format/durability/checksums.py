"""Row checksums, by which a store that was never closed proves each of its rows.

Each row has a *record*: its write number, and a checksum of that number and the row's values. The
*write number* is the row's place, from 1, among all the rows ever written. It is 0 for no row.

Planes count by their digests and not their ids, so compaction leaves checksums alone. A value of
zeros counts for nothing, so neither does adding a key.
"""

import json
from collections.abc import Sequence

import numpy as np
import xxhash

from rbstorage.format.manifest import Column

# The two words of a record.
NUMBER, CHECKSUM = 0, 1


def seed_of(column: Column) -> int:
    """It ties the bytes to their meaning, so that they fail under another key, dtype or shape."""
    kept = vars(column)  # A column is frozen, so its seed can be kept on it.
    if "_seed" not in kept:
        field = column.field
        text = json.dumps([field.key, field.dtype, field.shape], separators=(",", ":"))
        kept["_seed"] = xxhash.xxh3_64_intdigest(text.encode())
    return int(kept["_seed"])


def numbers_in_ring_order(length: int, first_row: int, rows_written: int) -> np.ndarray:
    """Write numbers for rows that have none, of which `first_row` is the oldest."""
    return np.roll(np.arange(length) + max(rows_written - length, 0) + 1, first_row)


def steps_before_gaps(
    numbers: np.ndarray, rows_written: int, restarts: Sequence[int]
) -> np.ndarray:
    """The places of the time steps whose next step is lost, or was written after a restart.

    `numbers` has a line for each step, oldest first. Unless they rise throughout, the rows were not
    written in turn, and a missing number is no loss.
    """
    numbers = numbers.astype(np.int64)
    if not numbers.size or (np.diff(numbers.reshape(-1)) <= 0).any():
        return np.zeros(0, np.int64)
    last = numbers[:, -1]
    is_lost = np.append(numbers[1:, 0], rows_written + 1) > last + 1
    return np.flatnonzero(is_lost | np.isin(last, restarts))


def lead_in_latest_rows(
    numbers: np.ndarray, rows_written: int, others: np.ndarray, capacity: int
) -> int:
    """How many more of a store's `numbers` than of `others` a ring with no loss would hold."""
    too_old = max(rows_written, int(others.max(initial=0)), capacity) - capacity
    return int(np.count_nonzero(numbers > too_old)) - int(np.count_nonzero(others > too_old))
