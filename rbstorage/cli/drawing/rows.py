"""Which rows are drawn, and reading them."""

from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np

from rbstorage.cli import values
from rbstorage.cli.episodes import as_numbers
from rbstorage.cli.output import UsageError
from rbstorage.format.ids import serial_of
from rbstorage.format.manifest import Column
from rbstorage.snapshot import Finished, Snapshot, UnreadableRunError

_ON_A_SHEET_UNASKED, _MOST_ON_A_SHEET = 8, 64
_ANIMATED_UNASKED, _MOST_ANIMATED = 200, 10_000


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
            raise _in_ram_error(row)


def _in_ram_error(row: int) -> UsageError:
    return UsageError(
        f"Row {row:,} is in the RAM fallback, which only its run can read. Choose other --rows, or "
        "draw a checkpoint."
    )


def copy_of(root: Path, choose: Callable[[Snapshot], list[int]]) -> Snapshot:
    """Return a copy of a live run, with the rows that `choose` gives for it and the steps after."""

    def whole_steps(run: Snapshot) -> np.ndarray:
        width = run.manifest.width
        firsts = np.array(choose(run), np.int64) // width * width
        return np.unique((firsts[:, None] + np.arange(2 * width)) % max(run.length, 1))

    try:
        copy = Finished.copy(root, choose_rows=whole_steps)
    except (UnreadableRunError, MemoryError) as error:
        raise UsageError(str(error)) from None
    kept = copy.survivors
    for row in np.setdiff1d(choose(copy.snapshot), kept.rows).tolist() if kept else ():
        if kept and kept.rows_in_ram:
            raise _in_ram_error(row)
        raise UsageError(
            f"Row {row:,} is damaged, or the run overwrites it faster than it can be read. Draw a "
            "checkpoint, or see what `rbstorage verify` finds."
        )
    return copy.snapshot


class Reader:
    """Reads single values of `snapshot`."""

    def __init__(self, snapshot: Snapshot) -> None:
        self.snapshot = snapshot

    def read(self, column: Column, row: int) -> np.ndarray:
        """One row's value, with a first axis of length 1."""
        value = self.snapshot.read(np.array([row]), [column])[column.field.key].values
        return as_numbers(value, column.field)
