"""What a new run resumes from, and what a restarted actor is told.

The shards of one buffer share an *origin* in their stores' `History`, and hand it on to the runs
that resume them. By it, a `shard-N` folder that another run left behind is never mixed in. A folder
that no sharded buffer wrote, or whose history is damaged, goes with any origin.
"""

import collections
import sys
from collections.abc import Mapping
from typing import NamedTuple

from rbstorage.distributed.actor import (
    NOWHERE,
    ORIGIN_PREFIX,
    ActorRestart,
    Config,
    Report,
    Sharing,
)
from rbstorage.distributed.placement import SavedPart
from rbstorage.errors import printable, warn
from rbstorage.format.history import History


class Found(NamedTuple):
    """The `shard-N` folders in one directory that have rows."""

    directory: str | None
    histories: Mapping[int, History]

    def newest_origin(self) -> str | None:
        sharded = (h for h in self.histories.values() if h.origin.startswith(ORIGIN_PREFIX))
        newest = max(sharded, key=lambda history: history.started, default=None)
        return None if newest is None else newest.origin

    def of_other_runs(self, origin: str) -> set[int]:
        return {
            number
            for number, history in self.histories.items()
            if history.origin.startswith(ORIGIN_PREFIX) and history.origin != origin
        }

    def of_run(self, origin: str) -> set[int]:
        return self.histories.keys() - self.of_other_runs(origin)

    def refusal(self, numbers: set[int]) -> ValueError:
        folders = ", ".join(f"shard-{number}" for number in sorted(numbers))
        return ValueError(
            f"In {self.directory}, another run than the one to resume has written {folders}. "
            "Nothing was changed. Move that away, or use another path."
        )


class ShardRecovery:
    """Only its methods change it. The supervisor's thread reads it, through `restart_of`."""

    def __init__(self, config: Config) -> None:
        self._shard_count, self._origin = config.shard_count, config.origin
        self._checkpoints: dict[int, SavedPart | None] = {}
        self._has_chosen_run = False
        self._resumed: dict[int, Report] = {}
        self._highest_priority: float | None = None

    def restart_of(self, number: int, has_moved: bool, sharing: Sharing) -> ActorRestart:
        checkpoint, has_resumed = self._checkpoints.get(number), number in self._resumed
        return ActorRestart(
            self._origin, checkpoint, has_resumed, has_moved, sharing, self._highest_priority
        )

    @property
    def highest_priority(self) -> float | None:
        return self._highest_priority

    def note_priority(self, priority: float) -> bool:
        """Returns whether it is the highest so far."""
        if is_highest := priority > (self._highest_priority or 0):
            self._highest_priority = priority
        return is_highest

    def note_saving(self, checkpoint: str) -> None:
        """A first save may land without an answer. A restart then knows where to look."""
        for number in range(self._shard_count):
            if self._checkpoints.get(number) is None:
                self._checkpoints[number] = SavedPart(checkpoint, None)

    def note_saved(self, number: int, checkpoint: SavedPart) -> None:
        self._checkpoints[number] = checkpoint

    @property
    def _not_resumed(self) -> list[int]:
        """A `resume` that failed in some shards leaves only those to the next."""
        return [number for number in range(self._shard_count) if number not in self._resumed]

    def still_to_resume(self, reports: list[Report]) -> list[int]:
        """The shards to ask. One may have rows already, from a `resume` that timed out."""
        numbers = self._not_resumed
        sources = {reports[number].source for number in numbers if reports[number].rows}
        if not numbers or NOWHERE in sources or (sources and not self._has_chosen_run):
            raise RuntimeError("Call resume only once, and before the first write.")
        return numbers

    def choose_run(self, stores: Found, saved: Found, has_rows: bool) -> tuple[str, set[int]]:
        """The origin to go on with, and the shards whose store is an older, unrelated run's.

        Once a shard has rows from a `resume`, a later call can only go on with the same run.
        """
        origin = saved.newest_origin() or stores.newest_origin() or self._origin
        if has_rows:
            origin = self._origin
        count = max(stores.of_run(origin) | saved.of_run(origin), default=0) + 1
        if count > self._shard_count:
            raise ValueError(
                f"The earlier run had {count} shards or more, but this buffer has "
                f"{self._shard_count}. Nothing was changed. Resume with shard_count={count}."
            )
        if others := saved.of_other_runs(origin).intersection(self._not_resumed):
            raise saved.refusal(others)
        others = stores.of_other_runs(origin).intersection(self._not_resumed)
        stale = {
            number
            for number in others & saved.histories.keys()
            if stores.histories[number].started < saved.histories[number].started
        }
        if others != stale:
            raise stores.refusal(others - stale)
        self._origin, self._has_chosen_run = origin, True
        return origin, stale

    def note_resumed(self, number: int, checkpoint: SavedPart | None, report: Report) -> None:
        self._checkpoints[number], self._resumed[number] = checkpoint, report

    def tell_of_resume(self) -> int:
        """Returns the rows."""
        by_source = collections.defaultdict(list)
        for number, report in sorted(self._resumed.items()):
            by_source[report.source].append(number)
        empty = by_source.pop(NOWHERE, [])
        parts = [f"shards {numbers} from their {source}" for source, numbers in by_source.items()]
        rows = sum(report.rows for report in self._resumed.values())
        line = f"resumed {rows:,} rows: {', '.join(parts)}" if parts else "found no rows to resume"
        print(printable(f"rbstorage {line}."), file=sys.stderr, flush=True)
        if parts and empty:
            warn(f"Shards {empty} start empty: their nodes see no rows of theirs.")
        return rows
