"""Deciding when to say that the full ring will not fit, and whether to refuse.

A shortfall is told at once if it is *clear*. Two things can make it doubtful, and it is then told
only once a good share of the room is used:

- The first row of each environment brings a whole stack, and thousands may start together. That
  looks like clips, or shuffled rows, until their second steps come.
- The recent rows may be a noisy spell in data that is mostly quieter.

A first write that takes much of the room is judged alone, since the second may be too late.

Only the first verdict refuses, and only if no order of the rows could make them fit.
"""

from rbstorage.errors import StorageFullError, warn
from rbstorage.options import Options
from rbstorage.pool import Pool
from rbstorage.space.forecast import Evidence, Forecast, Need, Rate
from rbstorage.space.verdict import Machine
from rbstorage.store.capacity import measurement
from rbstorage.store.capacity.budget import Budget
from rbstorage.store.capacity.growth import Growth
from rbstorage.store.capacity.measurement import WrittenRows
from rbstorage.store.capacity.outlook import Outlook
from rbstorage.store.control import MARKS, PreflightPart, clear

# The first verdict comes after so many rows, a quarter of the ring, or this share of the room.
_VERDICT_ROWS, _VERDICT_SHARE = 1000, 0.125
# New environments may still be joining for this many rows, or this many writes.
_MOST_START_UP_ROWS, _MOST_START_UP_WRITES = 2**16, 256
# The shares of the room at which a doubtful shortfall is told, for each kind of doubt.
_START_UP_SHARE, _NOISY_SPELL_SHARE = 0.45, 0.75
# A rate is still rising if the latest is this much higher than the recent.
_RISING = 1.25
# A look takes a millisecond, so it is rare while the disk would hold this many times the frames.
_AMPLE = 2
# A full ring is looked at again once it seems this much larger.
_NOTICEABLE = 1.03
# An estimate that grows by this little is no reason to doubt what was preallocated for it.
_WAVER = 1.02


class Preflight:
    """Callers hold the lock, and call it after a write's frames are stored but before it lands."""

    def __init__(
        self,
        own: PreflightPart,
        growth: Growth,
        outlook: Outlook,
        budget: Budget,
        pool: Pool,
        rows: WrittenRows,
        options: Options,
    ) -> None:
        self._own, self._growth, self._outlook, self._budget = own, growth, outlook, budget
        self._pool, self._catalog, self._rows, self._options = pool, pool.catalog, rows, options

    def reset(self) -> None:
        clear(self._own)

    def never_refuse(self) -> None:
        self._own.passed = True

    def check(self, pending_rows: int) -> None:
        if not self._growth.is_mark_due(pending_rows) or not self._catalog.manifest.kinds:
            return
        if not self._growth.rows:
            self._before_any_measurement(pending_rows)
            self._judge_first_write(pending_rows)
            return
        can_skip = self._outlook.is_full or self._growth.rows < self._own.ample_until_rows
        if not can_skip or self._seems_larger(pending_rows):
            self._look(pending_rows)

    def _before_any_measurement(self, batch_rows: int) -> None:
        """Preallocate from shapes, unless that does not fit: a measured need may be far less."""
        room = self._budget.room()
        self._growth.note_room(room.total_bytes)
        if self._options.preallocate:
            need = self._outlook.guess(self._catalog.manifest, Rate(), batch_rows).expected
            if need.peak_bytes <= room.disk_bytes:
                self._budget.reservation.plan(need.peak_bytes, room.disk_bytes)

    def _judge_first_write(self, rows: int) -> None:
        """Warn if a second write like it would be too late. One write is too little to refuse."""
        if self._options.preflight == "off" or self._own.warned_of_no_fit:
            return
        machine, evidence = self._outlook.machine(), self._outlook.evidence(rows)
        need = self._outlook.forecast(evidence).expected
        room_bytes = machine.room(need).total_bytes
        if machine.judge(need) == "no" and not _can_start_up(
            need, 2 * evidence.frame_bytes, room_bytes
        ):
            self._own.warned_of_no_fit = True
            warn(
                f"{self._outlook.shortfall(evidence, machine)}. This goes by the first write "
                "alone: if its rows are the first of many environments, later rows will take less."
            )

    def _seems_larger(self, pending_rows: int) -> bool:
        """It takes no system call, so that a ring which turns steadily costs nothing."""
        own, (rate, latest) = self._own, self._growth.rates(pending_rows)
        size = max(self._catalog.manifest.max_rows * rate.stored_bytes, self._outlook.frame_bytes())
        if size <= _NOTICEABLE * own.largest_bytes and not own.is_in_doubt:
            return latest.stored_bytes > _RISING * rate.stored_bytes
        own.largest_bytes = max(own.largest_bytes, int(size))
        return True

    def _look(self, pending_rows: int) -> None:
        own, machine = self._own, self._outlook.machine()
        evidence = self._outlook.evidence(pending_rows)
        found = self._outlook.forecast(evidence)
        if _cannot_wait(found.expected, evidence, machine):
            evidence = evidence._replace(recent=evidence.latest)
            found = self._outlook.forecast(evidence)
        room = machine.room(found.expected)
        self._growth.note_room(max(room.total_bytes - found.expected.dense_bytes, 0))
        if self._options.preallocate:
            self._budget.reservation.plan(found.expected.peak_bytes, self._budget.room().disk_bytes)
            machine = self._outlook.machine()
        rows = self._growth.rows + pending_rows
        is_early = rows < min(_VERDICT_ROWS, found.expected.steps // 4)
        frame_room = room.total_bytes - found.expected.dense_bytes
        is_roomy = evidence.frame_bytes + _batch_bytes(evidence) < _VERDICT_SHARE * frame_room
        is_settled = own.has_checked_sharing or self._options.preflight == "off"
        is_ample = machine.judge(found.cautious.with_frames_times(_AMPLE)) == "disk"
        own.ample_until_rows = 2 * rows if is_settled and is_ample else 0
        if self._options.preflight == "off" or (is_early and is_roomy):
            return
        own.is_in_doubt = False
        is_starting = rows <= self._start_up_rows(evidence)
        self._judge(found, evidence, machine, is_starting)
        own.passed = True
        if not own.has_checked_sharing and not is_early and self._rows.tally.length:
            self._check_sharing(evidence)

    def _start_up_rows(self, evidence: Evidence) -> int:
        by_writes = _MOST_START_UP_WRITES * evidence.batch_rows
        return min(_MOST_START_UP_ROWS, by_writes, self._catalog.manifest.max_rows // 2)

    def _judge(
        self, found: Forecast, evidence: Evidence, machine: Machine, is_starting: bool
    ) -> None:
        own, need = self._own, found.expected
        verdict = machine.judge(need)
        if verdict != "no" and not own.passed:
            own.warned_of_no_fit = False  # The first write misled, so a real shortfall is news.
        if verdict == "ram" and any(each.in_ram for each in self._catalog.manifest.shards):
            return  # The move to RAM has had its own warning.
        flag = "warned_of_no_fit" if verdict == "no" else "warned_of_ram"
        is_preallocated = need.peak_bytes <= self._budget.reservation.planned_bytes * _WAVER
        if verdict == "disk" or is_preallocated or (getattr(own, flag) and own.passed):
            return
        is_hopeless = machine.judge(found.least.with_frames_times(0.5)) == "no"
        if is_hopeless and self._options.preflight == "raise" and not own.passed:
            message = self._outlook.shortfall(evidence, machine)
            raise StorageFullError(f'{message}; preflight="warn" starts anyway.')
        if getattr(own, flag):
            return
        room = machine.room(need)
        room_bytes = room.total_bytes if verdict == "no" else room.disk_bytes
        soon_bytes = evidence.frame_bytes + 2 * _batch_bytes(evidence)
        if is_starting and machine.judge(found.least) == "disk":
            own.is_in_doubt = _can_start_up(need, soon_bytes, room_bytes)
        elif _is_rising(evidence) or machine.judge(_as_on_average(need, evidence)) == "disk":
            own.is_in_doubt = need.dense_bytes + soon_bytes < _NOISY_SPELL_SHARE * room_bytes
        if not own.is_in_doubt:
            setattr(own, flag, True)
            warn(f"{self._outlook.shortfall(evidence, machine)}.")

    def _check_sharing(self, evidence: Evidence) -> None:
        self._own.has_checked_sharing = self._rows.tally.length >= 2 * evidence.batch_rows
        if self._own.has_checked_sharing and (
            advice := measurement.sharing_advice(self._pool, self._rows, evidence.batch_rows)
        ):
            warn(advice)


def _batch_bytes(evidence: Evidence) -> float:
    return evidence.batch_rows * evidence.latest.stored_bytes


def _can_start_up(need: Need, frame_bytes: float, room_bytes: int) -> bool:
    """Whether so many frames leave time to see if they are only first stacks."""
    # Columns may take half of the room by themselves.
    return need.dense_bytes + frame_bytes < _START_UP_SHARE * room_bytes or (
        frame_bytes < _VERDICT_SHARE * (room_bytes - need.dense_bytes)
    )


def _is_rising(evidence: Evidence) -> bool:
    """Advice that was given now would be for a mix of the old data and the new."""
    return evidence.latest.stored_bytes > _RISING * evidence.recent.stored_bytes


def _cannot_wait(need: Need, evidence: Evidence, machine: Machine) -> bool:
    """Whether the room may run out before the recent rate has caught up with the latest."""
    if not _is_rising(evidence):
        return False
    soon_bytes = evidence.frame_bytes + MARKS * _batch_bytes(evidence)
    return need.dense_bytes + need.turnover_bytes + soon_bytes > machine.room(need).total_bytes


def _as_on_average(need: Need, evidence: Evidence) -> Need:
    """If later rows are like all those in the ring, but take at least half of the recent ones."""
    if evidence.scatters or not evidence.recent.stored_bytes:
        return need
    share = evidence.frame_bytes / (evidence.rows * evidence.recent.stored_bytes)
    return need.with_frames_times(min(max(share, 0.5), 1))
