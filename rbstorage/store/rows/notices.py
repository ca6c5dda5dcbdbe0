"""The table's warnings. Those that each write could repeat are given once, for all processes."""

from collections.abc import Sequence
from pathlib import Path

from rbstorage.errors import warn
from rbstorage.format.manifest import Column
from rbstorage.format.schema import show_keys
from rbstorage.store.control import NoticesPart, clear
from rbstorage.units import format_size


class Notices:
    def __init__(self, own: NoticesPart) -> None:
        self._own = own

    def forget_rows(self) -> None:
        self._own.gap = self._own.metadata = False

    def forget_keys(self) -> None:
        clear(self._own)

    def gap(self, written_row: int, length: int) -> None:
        if not self._own.gap:
            self._own.gap = True
            warn(
                f"Row {written_row:,} is being written, but row {length:,} never was. The "
                f"length stays at {length:,} until the rows between are written."
            )

    def missing(self, columns: Sequence[Column]) -> None:
        warned = self._own.missing
        fresh = [c for c in columns if not warned[c.number] and not c.field.may_be_missing]
        for column in fresh:
            warned[column.number] = True
        if fresh:
            keys = show_keys(column.field.key for column in fresh)
            warn(f"{keys} is missing from this write, and reads as zero or None in its rows.")

    def metadata(self, root: Path) -> None:
        if not self._own.metadata:
            self._own.metadata = True
            warn(
                f"The metadata that rbstorage.resume needs cannot be written in {root}. The run "
                "goes on, but until there is room for it, the rows could not be reopened after a "
                "kill."
            )


def warn_of_ram(root: Path, columns: Sequence[Column], reason: str, for_how_long: str) -> None:
    keys, size = show_keys(c.field.key for c in columns), sum(c.size for c in columns)
    warn(
        f"{root} has no room for {keys} ({reason}), so {format_size(size)} go to "
        f"RAM{for_how_long}. Such a buffer cannot be resumed after a kill: use rbstorage.save."
    )
