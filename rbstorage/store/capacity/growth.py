"""A short history of what writes have added, from which the forecast takes its rates.

The totals are noted at *marks*. A mark is due after an eighth more rows, but at most 1% of the ring
and at least 125 rows, or a 32nd of a small ring. It is due sooner once a 64th of the room has been
used. So the last few span the recent past, whatever a row is.
"""

from rbstorage.space.forecast import Rate
from rbstorage.store.control import MARKS, GrowthPart, Totals, clear

_FEWEST_ROWS_A_MARK = 125
_FEWEST_MARKS_A_LAP, _MOST_MARKS_A_LAP = 32, 100
_MARKS_IN_THE_ROOM = 64
_ROWS_SO_FAR_A_MARK = 8


def _rate(earlier: Totals, later: Totals, pending_rows: int) -> Rate:
    rows = max(later.rows + pending_rows - earlier.rows, 1)
    names = ("planes", "raw_bytes", "stored_bytes")
    return Rate(*((getattr(later, name) - getattr(earlier, name)) / rows for name in names))


class Growth:
    """Callers hold the lock. `pending_rows` are those of a write whose planes are counted."""

    def __init__(self, own: GrowthPart) -> None:
        self._own, self._now = own, own.now

    def reset(self) -> None:
        clear(self._own)

    @property
    def rows(self) -> int:
        return int(self._now.rows)

    @property
    def largest_batch(self) -> int:
        return int(self._own.largest_batch)

    def count_planes(self, planes: int, raw_bytes: int, stored_bytes: int) -> None:
        now = self._now
        now.planes += planes
        now.raw_bytes += raw_bytes
        now.stored_bytes += stored_bytes

    def count_rows(self, rows: int) -> None:
        """For rows that an earlier run wrote. The kernel counts those of a write."""
        self._now.rows += rows

    def mark(self, max_rows: int) -> None:
        """After a write for which one was due. The first always gets one: it has whole stacks."""
        own, now = self._own, self._now
        own.marks[own.mark_count % MARKS] = now
        own.mark_count += 1
        fewest = min(_FEWEST_ROWS_A_MARK, max_rows // _FEWEST_MARKS_A_LAP)
        most = min(now.rows // _ROWS_SO_FAR_A_MARK, max_rows // _MOST_MARKS_A_LAP)
        own.due_rows = now.rows + max(fewest, most)
        own.due_bytes = now.stored_bytes + own.room_bytes // _MARKS_IN_THE_ROOM

    def note_room(self, room_bytes: int) -> None:
        self._own.room_bytes = room_bytes

    def is_mark_due(self, pending_rows: int) -> bool:
        own, now = self._own, self._now
        return bool(now.rows + pending_rows >= own.due_rows or now.stored_bytes > own.due_bytes)

    def overall_rate(self, pending_rows: int) -> Rate:
        return _rate(Totals(), self._now, pending_rows)

    def rates(self, pending_rows: int) -> tuple[Rate, Rate]:
        """Since the oldest mark, and since the latest that is far enough back to tell."""
        own, rows = self._own, self.rows + pending_rows
        kept = range(max(own.mark_count - MARKS, 0), own.mark_count)
        marks = [own.marks[number % MARKS] for number in kept]
        if marks and not self.is_mark_due(pending_rows):
            marks.pop()
        marks = [mark for mark in marks if mark.rows < rows] or [Totals()]
        return _rate(marks[0], self._now, pending_rows), _rate(marks[-1], self._now, pending_rows)
