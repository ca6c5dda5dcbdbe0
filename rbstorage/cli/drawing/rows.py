"""Which rows are drawn, and reading them."""

from collections.abc import Sequence

import numpy as np

from rbstorage.cli import values
from rbstorage.cli.output import UsageError
from rbstorage.format.ids import serial_of
from rbstorage.format.manifest import Column
from rbstorage.format.schema import Key
from rbstorage.snapshot import Snapshot

_ON_A_SHEET_UNASKED, _MOST_ON_A_SHEET = 8, 64
_ANIMATED_UNASKED, _MOST_ANIMATED = 200, 10_000
_MOST_HELD_BYTES = 2**28


def spread(count: int, most: int) -> list[int]:
    """Up to `most` indices below `count`, evenly apart."""
    return np.unique(np.linspace(0, count - 1, most).astype(int)).tolist()


def for_sheet(snapshot: Snapshot, typed: str | None) -> list[int]:
    if typed is None:
        return spread(snapshot.length, _ON_A_SHEET_UNASKED)
    ranges = values.row_ranges(typed, snapshot.length)
    if sum(map(len, ranges)) > _MOST_ON_A_SHEET:
        raise UsageError(f"--rows names more than the {_MOST_ON_A_SHEET} rows of one sheet.")
    return [row for each in ranges for row in each]


def for_animation(snapshot: Snapshot, typed: str | None) -> list[int]:
    """The rows of one environment, oldest first: that of the first row that was typed."""
    length, envs, oldest = snapshot.length, snapshot.manifest.width, snapshot.oldest_row
    if typed is None:
        return [(oldest + age) % length for age in range(0, length, envs)[-_ANIMATED_UNASKED:]]
    ranges = values.row_ranges(typed, length)
    ranges = [each[(ranges[0].start - each.start) % envs :: envs] for each in ranges]
    if sum(map(len, ranges)) > _MOST_ANIMATED:
        raise UsageError(f"--rows names more than the {_MOST_ANIMATED:,} steps of one animation.")
    return sorted({row for each in ranges for row in each}, key=lambda row: (row - oldest) % length)


def is_on_disk(snapshot: Snapshot, column: Column, row: int) -> bool:
    in_ram = [record.serial for record in snapshot.manifest.shards if record.in_ram]
    if column.in_ram or column.kind is None or not in_ram:
        return not column.in_ram
    return not np.isin(serial_of(snapshot.stored_range(column, row, row + 1)), in_ram).any()


def check_on_disk(snapshot: Snapshot, columns: Sequence[Column], rows: Sequence[int]) -> None:
    for row in rows:
        if not all(is_on_disk(snapshot, column, row) for column in columns):
            raise UsageError(
                f"Row {row:,} is in the RAM fallback, which only its run can read. Choose "
                "other --rows, or draw a checkpoint."
            )


def check_not_replaced(before: Snapshot, after: Snapshot | None, first_row: int) -> None:
    """Raise if a run has written over `first_row`, the oldest of an animation, since `before`."""
    if after is None:
        return
    written = after.tally.rows_written - before.tally.rows_written
    free = before.manifest.max_rows - before.length
    if written - free > (first_row - before.oldest_row) % before.length:
        raise UsageError(
            f"The run replaced row {first_row:,} while it was being drawn. Choose newer --rows, "
            "or draw a checkpoint."
        )


class Reader:
    """Reads single values of `snapshot`."""

    def __init__(self, snapshot: Snapshot) -> None:
        self.snapshot, self._held = snapshot, dict[tuple[Key, int], np.ndarray]()

    def hold(self, columns: Sequence[Column], rows: Sequence[int]) -> None:
        """Read these now, unless they are huge: a run may replace them faster than we draw."""
        if len(rows) * sum(column.field.row_bytes for column in columns) <= _MOST_HELD_BYTES:
            for key, leaf in self.snapshot.read(np.array(rows), columns).items():
                self._held |= {(key, row): leaf.values[at : at + 1] for at, row in enumerate(rows)}

    def read(self, column: Column, row: int) -> np.ndarray:
        """One row's value, with a first axis of length 1."""
        key = column.field.key
        if (value := self._held.get((key, row))) is None:
            value = self.snapshot.read(np.array([row]), [column])[key].values
        if column.field.dtype == "bfloat16":
            return (value.astype(np.uint32) << 16).view(np.float32)
        return value
